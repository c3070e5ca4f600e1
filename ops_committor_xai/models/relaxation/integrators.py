"""Leapfrog integration of an engine's potential, without noise or friction."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import openmm
from openpathsampling.engines import toy

from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.data.engines.contexts import read_context_vectors, set_configuration
from ops_committor_xai.data.engines.openmm_settings import get_current_integrator
from ops_committor_xai.utils.exceptions import UnsupportedSourceError
from ops_committor_xai.utils.units import strip_units

_CONSTRAINT_TOLERANCE = 1e-8
_SINGLE_PRECISION_CONSTRAINT_TOLERANCE = 1e-6
_VARIABLE_INTEGRATOR_TIME_STEP = 0.001
_COUPLING_FORCES = re.compile("Barostat|Thermostat|CMMotionRemover")


class Leapfrog(Protocol):
    """An integrator whose velocities are half a step behind its positions.

    Attributes
    ----------
    masses : ndarray
        Broadcasts to the positions. It is 0 for virtual sites and frozen atoms.
    is_double_precision : bool
        Whether the forces are computed in double precision.
    max_speed : float
        The speed above which a run is unstable.
    """

    time_step: float
    masses: np.ndarray
    is_double_precision: bool
    max_speed: float

    def start_at_rest(self, positions: np.ndarray, box: np.ndarray) -> None:
        """Constrain ``positions``, and set velocities that are zero on the step."""

    def set_state(self, positions: np.ndarray, box: np.ndarray, velocities: np.ndarray) -> None:
        """Set the state without applying constraints."""

    def step(self, step_count: int) -> None:
        """Advance by ``step_count`` steps."""

    def get_positions(self) -> np.ndarray:
        """Return a copy of the positions."""

    def get_velocities(self) -> np.ndarray:
        """Return a copy of the velocities."""

    def add_momentum(self, momentum: np.ndarray) -> None:
        """Add ``momentum``. That of a virtual site goes to the atoms that define it."""

    def constrain_velocities(self) -> None:
        """Project the velocities onto the tangent space of the constraints."""


def get_time_step(dynamics: Dynamics) -> float:
    """Return the time step of a relaxation, or raise if the engine is not supported."""
    if dynamics.kind == "openmm":
        return _get_openmm_time_step(dynamics.create_integrator())
    integrator = dynamics.definition.get("integrator") or {}
    if (
        dynamics.kind != "generic"
        or "potential" not in dynamics.definition
        or "dt" not in integrator
    ):
        cause = {
            "gromacs": "these dynamics are those of GROMACS",
            "digest": "a version 1 shot file does not store its engine",
        }.get(dynamics.kind, f"the engine is a {dynamics.definition.get('class')}")
        raise UnsupportedSourceError(
            f"A relaxation requires an OpenMM engine or OPS's toy engine, but {cause}. Pass one "
            "as engine=, or add the campaign's OPS file to the sources."
        )
    return float(integrator["dt"])


def create_leapfrog(dynamics: Dynamics, potential: toy.PES | None = None) -> Leapfrog:
    """Create the integrator. A toy's ``potential`` is rebuilt from ``dynamics`` if it is None."""
    if dynamics.kind == "openmm":
        return _OpenMMLeapfrog(dynamics)
    potential = potential or _build_potential(dynamics.definition["potential"])
    return _ToyLeapfrog(potential, np.array(dynamics.definition["masses"]), get_time_step(dynamics))


class _OpenMMLeapfrog:
    max_speed = 100.0  # nm/ps, which a hydrogen atom has at 400,000 K.

    def __init__(self, dynamics: Dynamics) -> None:
        system, original = dynamics.create_system(), dynamics.create_integrator()
        for index, force in reversed(list(enumerate(system.getForces()))):
            is_integrated = original.getIntegrationForceGroups() >> force.getForceGroup() & 1
            if not is_integrated or _COUPLING_FORCES.search(type(force).__name__):
                system.removeForce(index)
        self.time_step = _get_openmm_time_step(original)
        # That integrator is a leapfrog too, and it keeps the Drude particles at their minimum.
        is_scf = isinstance(original, openmm.DrudeSCFIntegrator)
        integrator = original if is_scf else openmm.VerletIntegrator(self.time_step)
        self._context = _select_available_platform(dynamics).create_context(1, system, integrator)
        self._integrator = self._context.getIntegrator()

        platform = self._context.getPlatform()
        precision = "double" if platform.getName() == "Reference" else "mixed"
        if "Precision" in platform.getPropertyNames():
            precision = platform.getPropertyValue(self._context, "Precision")
        self.is_double_precision = precision == "double"
        self._tolerance = (
            _SINGLE_PRECISION_CONSTRAINT_TOLERANCE
            if precision == "single"
            else _CONSTRAINT_TOLERANCE
        )
        self._integrator.setConstraintTolerance(self._tolerance)

        atoms = range(system.getNumParticles())
        self.masses = np.array([[strip_units(system.getParticleMass(atom))] for atom in atoms])
        self._inverse_masses = 1 / np.where(self.masses > 0, self.masses, np.inf)
        self._virtual_sites = [atom for atom in atoms if system.isVirtualSite(atom)]
        self._default_box = np.array(list(map(strip_units, system.getDefaultPeriodicBoxVectors())))
        self._system, self._box = system, self._default_box

    def start_at_rest(self, positions: np.ndarray, box: np.ndarray) -> None:
        self._set_configuration(positions, box)
        self._context.applyConstraints(self._tolerance)
        forces = read_context_vectors(self._context, openmm.State.Forces)
        self._context.setVelocities(-self.time_step / 2 * self._inverse_masses * forces)

    def set_state(self, positions: np.ndarray, box: np.ndarray, velocities: np.ndarray) -> None:
        self._set_configuration(positions, box)
        self._context.setVelocities(velocities)

    def step(self, step_count: int) -> None:
        self._integrator.step(step_count)

    def get_positions(self) -> np.ndarray:
        return read_context_vectors(self._context, openmm.State.Positions)

    def get_velocities(self) -> np.ndarray:
        return read_context_vectors(self._context, openmm.State.Velocities)

    def add_momentum(self, momentum: np.ndarray) -> None:
        if momentum[self._virtual_sites].any():
            momentum = momentum + self._distribute_from_virtual_sites(momentum)
        self._context.setVelocities(self.get_velocities() + self._inverse_masses * momentum)

    def constrain_velocities(self) -> None:
        self._context.applyVelocityConstraints(self._tolerance)

    def _set_configuration(self, positions: np.ndarray, box: np.ndarray) -> None:
        self._box = box if box.any() else self._default_box
        set_configuration(self._context, positions, self._box)
        self._context.setTime(0.0)

    def _distribute_from_virtual_sites(self, vectors: np.ndarray) -> np.ndarray:
        """Apply the sites' ``vectors`` as forces, which OpenMM passes on to their parent atoms."""
        force, context = self._site_context
        for index, atom in enumerate(self._virtual_sites):
            force.setParticleParameters(index, atom, vectors[atom].tolist())
        force.updateParametersInContext(context)
        set_configuration(context, self.get_positions(), self._box)
        return read_context_vectors(context, openmm.State.Forces)

    @cached_property
    def _site_context(self) -> tuple[openmm.CustomExternalForce, openmm.Context]:
        system = openmm.XmlSerializer.clone(self._system)
        while system.getNumForces():
            system.removeForce(0)
        force = openmm.CustomExternalForce("-(fx*x + fy*y + fz*z)")
        for name in ("fx", "fy", "fz"):
            force.addPerParticleParameter(name)
        for atom in self._virtual_sites:
            force.addParticle(atom, [0.0, 0.0, 0.0])
        system.addForce(force)
        platform = openmm.Platform.getPlatformByName("Reference")
        return force, openmm.Context(system, openmm.VerletIntegrator(self.time_step), platform)


class _ToyLeapfrog:
    is_double_precision, max_speed = True, np.inf

    def __init__(self, potential: toy.PES, masses: np.ndarray, time_step: float) -> None:
        self.masses, self.time_step, self._potential = masses, time_step, potential
        self._particle = SimpleNamespace(mass=masses)  # The argument of a toy potential.

    def start_at_rest(self, positions: np.ndarray, box: np.ndarray) -> None:
        self.set_state(positions, box, np.zeros_like(positions))
        self._particle.velocities -= self._compute_velocity_change() / 2

    def set_state(self, positions: np.ndarray, box: np.ndarray, velocities: np.ndarray) -> None:
        self._particle.positions = np.array(positions[0], dtype=float)
        self._particle.velocities = np.array(velocities[0], dtype=float)

    def step(self, step_count: int) -> None:
        with np.errstate(all="ignore"):
            for _ in range(step_count):
                self._particle.velocities += self._compute_velocity_change()
                self._particle.positions += self.time_step * self._particle.velocities

    def get_positions(self) -> np.ndarray:
        return np.array([self._particle.positions])

    def get_velocities(self) -> np.ndarray:
        return np.array([self._particle.velocities])

    def add_momentum(self, momentum: np.ndarray) -> None:
        self._particle.velocities += momentum[0] / self.masses

    def constrain_velocities(self) -> None:
        """Do nothing, because the toy engine has no constraints."""

    def _compute_velocity_change(self) -> np.ndarray:
        return -self.time_step / self.masses * self._potential.dVdx(self._particle)


def _get_openmm_time_step(integrator: openmm.Integrator) -> float:
    """Return the integrator's time step, or the innermost one if it has several."""
    integrator = get_current_integrator(integrator)
    if hasattr(integrator, "getErrorTolerance"):  # Its step size changes with the configuration.
        return _VARIABLE_INTEGRATOR_TIME_STEP
    substep_count = 1
    if isinstance(integrator, openmm.CustomIntegrator):
        # A multiple-time-step scheme applies the force group of its inner loop twice per substep.
        steps = map(integrator.getComputationStep, range(integrator.getNumComputations()))
        groups = Counter(re.findall(r"\bf\d+\b", " ".join(step[2] for step in steps)))
        substep_count = max(max(groups.values(), default=0) // 2, 1)
    return strip_units(integrator.getStepSize()) / substep_count


def _select_available_platform(dynamics: Dynamics) -> Dynamics:
    """Drop a platform that this machine lacks, since a saved model may come from another one."""
    platforms = map(openmm.Platform.getPlatform, range(openmm.Platform.getNumPlatforms()))
    if dynamics.platform in (None, *(platform.getName() for platform in platforms)):
        return dynamics
    return replace(dynamics, platform=None)


def _build_potential(description: Mapping[str, Any] | None) -> toy.PES:
    """Rebuild a toy potential from its fields and a class that is already imported."""
    fields = dict(description or {})
    name = fields.pop("class", None)
    if "summands" in fields:
        first, *others = map(_build_potential, fields["summands"])
        return sum(others, first)
    classes = [cls for cls in toy.PES.descendants() if cls.__name__ == name]
    if not classes or None in fields.values():
        raise UnsupportedSourceError(
            f"The toy potential {name} cannot be rebuilt from data. Import the module that defines "
            "its class, or pass the engine: engine= of the trainer, or configure(engine=) of the "
            "RelaxationCV."
        )
    return classes[-1].from_dict({key: _build_field(value) for key, value in fields.items()})


def _build_field(value: Any) -> Any:
    if isinstance(value, dict) and "class" in value:
        return _build_potential(value)
    return np.array(value) if isinstance(value, list) else value
