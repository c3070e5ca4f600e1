"""Fresh Maxwell–Boltzmann velocities for the snapshots of any OPS engine."""

from __future__ import annotations

from typing import Any

import numpy as np
import openmm
import openpathsampling as paths
from openmm import unit
from openpathsampling.engines import BaseSnapshot, DynamicsEngine
from openpathsampling.engines.gromacs.engine import GromacsEngine
from openpathsampling.engines.openmm.engine import OpenMMEngine

from ops_committor_xai.data.engines import gromacs
from ops_committor_xai.data.engines.contexts import read_context_vectors
from ops_committor_xai.data.engines.openmm_settings import get_current_integrator
from ops_committor_xai.sampling.engines.temperature import (
    resolve_temperature,
    uses_kelvin,
)
from ops_committor_xai.utils.types import QuantityLike
from ops_committor_xai.utils.units import BOLTZMANN, strip_units

_LEAPFROG_INTEGRATORS = (
    openmm.LangevinIntegrator,
    openmm.LangevinMiddleIntegrator,
    openmm.VerletIntegrator,
    openmm.NoseHooverIntegrator,
    openmm.DrudeIntegrator,
    *([openmm.DPDIntegrator] if hasattr(openmm, "DPDIntegrator") else []),
)
_VELOCITY_TOLERANCE = 1e-5
_NM_PER_PS = unit.nanometer / unit.picosecond


class MaxwellBoltzmann:
    """Draws velocities at an engine's temperature.

    Virtual sites and fixed atoms stay at rest, and no velocity has a part along a constraint.
    Leapfrog integrators hold velocities half a step behind the positions, so negating those does
    not reverse a path. Velocities v are therefore drawn on the step, and OpenMM is handed
    ±v − F Δt / 2m for the two directions.

    Parameters
    ----------
    engine : DynamicsEngine
    temperature : float or Quantity, optional
        In K, or kT for an engine in reduced units. By default the thermostat's.
    validate : bool
        Whether to compare ``temperature`` with the thermostat's.
    """

    def __init__(
        self,
        engine: DynamicsEngine,
        temperature: QuantityLike | None = None,
        *,
        validate: bool = True,
    ) -> None:
        self.engine = engine
        self.temperature = (
            resolve_temperature(engine, temperature)
            if validate or temperature is None
            else strip_units(temperature)
        )
        self.masses = _get_masses(engine)
        self.kT = self.temperature * (BOLTZMANN if uses_kelvin(engine) else 1.0)
        inverse_masses = np.divide(
            1, self.masses, out=np.zeros_like(self.masses), where=self.masses > 0
        )
        self._standard_deviations = np.sqrt(self.kT * inverse_masses)
        is_openmm = isinstance(engine, OpenMMEngine)
        integrator: Any = get_current_integrator(engine.integrator) if is_openmm else None
        self._is_drude = _is_drude_integrator(integrator)
        self._half_kick_factor = None
        if isinstance(integrator, _LEAPFROG_INTEGRATORS):
            self._half_kick_factor = inverse_masses * strip_units(integrator.getStepSize()) / 2
        self._rng = np.random.Generator(np.random.Philox(key=0))
        self._initial_rng_state: Any = self._rng.bit_generator.state

    def draw_velocities(self, seed: int) -> np.ndarray:
        """Draw on-step velocities, shape (n_atoms, n_dimensions), without constraints."""
        # Each Philox key is an independent stream, and setting it is much faster than creating a
        # generator.
        self._initial_rng_state["state"]["key"][0] = seed
        self._rng.bit_generator.state = self._initial_rng_state
        return self._standard_deviations * self._rng.standard_normal(
            self._standard_deviations.shape
        )

    def compute_half_kick(self, context: openmm.Context) -> np.ndarray | float:
        """Compute F Δt / 2m at the context's positions, or 0 for a non-leapfrog integrator."""
        if self._half_kick_factor is None:
            return 0.0
        groups = get_current_integrator(context.getIntegrator()).getIntegrationForceGroups()
        return self._half_kick_factor * read_context_vectors(context, openmm.State.Forces, groups)

    def compute_kinetic_energy(self, velocities: np.ndarray) -> np.ndarray:
        """Compute the kinetic energy of one frame's velocities, or of each frame's."""
        return np.square(velocities).reshape(*velocities.shape[:-2], -1) @ self.masses.ravel() / 2

    def set_context_velocities(
        self,
        context: openmm.Context,
        seed: int,
        direction: int = 1,
        half_kick: np.ndarray | float | None = None,
    ) -> None:
        """Set the velocities of an OpenMM context whose positions are set.

        One ``seed`` with ``direction`` +1 and −1 gives the two halves of one path. Passing
        ``half_kick``, the result of `compute_half_kick` for these positions, saves a force
        evaluation.
        """
        if self._is_drude:
            # Drude pairs have a second, low temperature, which only their integrator stores.
            context.setVelocitiesToTemperature(self.temperature, seed % (2**31 - 1) + 1)
            if direction < 0:
                context.setVelocities(-read_context_vectors(context, openmm.State.Velocities))
            return
        velocities = direction * self.draw_velocities(seed)
        velocities -= self.compute_half_kick(context) if half_kick is None else half_kick
        context.setVelocities(velocities)
        context.applyVelocityConstraints(_VELOCITY_TOLERANCE)

    def randomize_snapshot(
        self, snapshot: BaseSnapshot, seed: int, direction: int = 1
    ) -> paths.BaseSnapshot:
        """Copy ``snapshot`` with new velocities, to be integrated forward in time."""
        if isinstance(self.engine, OpenMMEngine):
            context = self.engine.simulation.context
            if snapshot.box_vectors is not None:
                context.setPeriodicBoxVectors(*strip_units(snapshot.box_vectors))
            context.setPositions(np.asarray(snapshot.xyz, dtype=float))
            self.engine._changed()
            self.set_context_velocities(context, seed, direction)
            velocities = read_context_vectors(context, openmm.State.Velocities) * _NM_PER_PS
        else:
            velocities = direction * self.draw_velocities(seed)
            if unit.is_quantity(snapshot.velocities):
                velocities = velocities * _NM_PER_PS
        if hasattr(snapshot, "internalize"):
            # A frame in an external file cannot be given other velocities.
            snapshot = snapshot.internalize()
        return snapshot.copy_with_replacement(velocities=velocities)

    def draw_snapshot_pair(
        self, snapshot: BaseSnapshot, rng: np.random.Generator
    ) -> tuple[paths.BaseSnapshot, paths.BaseSnapshot]:
        """Draw the initial snapshots of the forward and backward halves of one path.

        Integrate both forward in time. The second half, reversed, precedes ``snapshot``.
        """
        seed = int(rng.integers(2**63))
        return self.randomize_snapshot(snapshot, seed, +1), self.randomize_snapshot(
            snapshot, seed, -1
        )


def _is_drude_integrator(integrator: object) -> bool:
    if isinstance(integrator, openmm.NoseHooverIntegrator):
        # A DrudeNoseHooverIntegrator that was read from a file has its base class in Python.
        return "DrudeNoseHooverIntegrator" in openmm.XmlSerializer.serialize(integrator)
    return isinstance(integrator, openmm.DrudeIntegrator)


def _get_masses(engine: DynamicsEngine) -> np.ndarray:
    """Return the mass of each coordinate, with shape (n_atoms, n_dimensions)."""
    topology: Any = getattr(engine, "topology", None)
    if isinstance(engine, OpenMMEngine):
        system = engine.system
        masses = [
            0.0 if system.isVirtualSite(atom) else strip_units(system.getParticleMass(atom))
            for atom in range(system.getNumParticles())
        ]
    elif isinstance(engine, GromacsEngine):
        masses = gromacs.read_masses(engine)
    elif isinstance(engine, paths.engines.toy.Engine):
        return np.ones((1, topology.n_spatial)) * engine.mass
    elif hasattr(engine, "masses") or hasattr(topology, "masses"):
        masses = strip_units(engine.masses if hasattr(engine, "masses") else topology.masses)
    elif hasattr(topology, "mdtraj"):
        masses = [atom.element.mass for atom in topology.mdtraj.atoms]
    else:
        raise ValueError(
            f"Drawing velocities requires masses, but this {type(engine).__name__} has none. Set "
            "its `masses` attribute to one mass per atom."
        )
    column = np.asarray(masses, dtype=float).reshape(engine.n_atoms, -1)
    return column * np.ones((1, engine.n_spatial))
