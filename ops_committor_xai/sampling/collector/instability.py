"""Detecting numerical instability in a shot's dynamics."""

from __future__ import annotations

import numpy as np
import openmm
import openpathsampling as paths
from openpathsampling.engines import DynamicsEngine

from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.data.engines.openmm_settings import get_current_integrator
from ops_committor_xai.sampling.engines.temperature import uses_kelvin
from ops_committor_xai.sampling.engines.velocities import MaxwellBoltzmann
from ops_committor_xai.utils.units import BOLTZMANN


def get_max_kinetic_energy(maxwell: MaxwellBoltzmann, dynamics: Dynamics) -> float:
    """Return the kinetic energy above which a shot is numerically unstable, which may be infinite.

    An unstable shot may pass through a state before it reaches NaN. The limit is 20 times the
    thermal energy, plus 500 kT that a few particles may gain from the potential, and is never below
    the limit at 300 K.
    """
    if not _has_thermal_velocities(maxwell.engine, dynamics):
        return np.inf
    return max(maxwell.kT, 300 * BOLTZMANN) * (10 * maxwell.masses.size + 500)


def _has_thermal_velocities(engine: DynamicsEngine, dynamics: Dynamics) -> bool:
    """Return False where velocities may be displacements per time step, as in Brownian dynamics."""
    if dynamics.kind == "gromacs":
        return dynamics.definition["mdp"].get("integrator", "md").lower() != "bd"
    if dynamics.kind != "openmm":
        return uses_kelvin(engine)
    integrator = get_current_integrator(engine.integrator)
    if isinstance(integrator, openmm.CustomIntegrator):
        return type(integrator).__module__.startswith(("openmmtools.", "openmm.mts"))
    return not isinstance(integrator, openmm.BrownianIntegrator)


def is_instability_error(error: Exception) -> bool:
    """Return whether an engine's error is a numerical instability of the current shot."""
    words = str(error).lower().replace(".", " ").split()
    numerical_errors = FloatingPointError | OverflowError | paths.engines.EngineNaNError
    return isinstance(error, numerical_errors) or "nan" in words
