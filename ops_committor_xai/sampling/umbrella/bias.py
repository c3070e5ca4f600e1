"""Harmonic bias forces in an OpenMM System and Context."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np
import openmm

from ops_committor_xai.data.umbrella_windows import wrap_offsets
from ops_committor_xai.sampling.umbrella.coordinates import BiasCoordinate


def build_restrained_system(
    system: openmm.System, restraints: Sequence[openmm.Force]
) -> openmm.System:
    """Copy ``system``, and add the restraints."""
    restrained = copy.deepcopy(system)
    for force in restraints:
        restrained.addForce(_copy_force(system, force))
    return restrained


def build_biased_system(
    system: openmm.System, coordinates: Sequence[BiasCoordinate]
) -> openmm.System:
    """Copy ``system``, and add the bias force with zero stiffness."""
    terms = []
    for i, coordinate in enumerate(coordinates):
        offset = f"(x{i} - umbrella_center{i})"
        if period := coordinate.period:
            offset = f"({offset} - {period!r} * floor({offset} / {period!r} + 0.5))"
        terms.append(f"umbrella_stiffness{i} / 2 * {offset}^2")
    bias_force = openmm.CustomCVForce(" + ".join(terms))
    for i, coordinate in enumerate(coordinates):
        bias_force.addGlobalParameter(f"umbrella_center{i}", 0.0)
        bias_force.addGlobalParameter(f"umbrella_stiffness{i}", 0.0)
        source = coordinate.force
        is_force = isinstance(source, openmm.Force)
        force = _copy_force(system, source) if is_force else source.to_openmm(system)
        bias_force.addCollectiveVariable(f"x{i}", force)
    biased = copy.deepcopy(system)
    biased.addForce(bias_force)
    return biased


def set_bias_parameters(context: openmm.Context, center: np.ndarray, stiffness: np.ndarray) -> None:
    """Set the bias center and stiffness in a context of `build_biased_system`."""
    for i, (x, k) in enumerate(zip(center, stiffness, strict=True)):
        context.setParameter(f"umbrella_center{i}", x)
        context.setParameter(f"umbrella_stiffness{i}", k)


def read_coordinate_values(context: openmm.Context) -> np.ndarray:
    """Evaluate the biased coordinates at the context's positions."""
    return np.array(context.getSystem().getForces()[-1].getCollectiveVariableValues(context))


def pull_to_target(
    context: openmm.Context,
    target: np.ndarray,
    stiffness: np.ndarray,
    n_steps: int,
    periods: np.ndarray | float = 0.0,
) -> None:
    """Move the bias center to ``target`` gradually, since a jump would be unstable."""
    n_stages = max(n_steps // 10, 1)
    start = target + wrap_offsets(read_coordinate_values(context) - target, periods)
    for center in np.linspace(start, target, n_stages + 1)[1:]:
        set_bias_parameters(context, center, stiffness)
        context.getIntegrator().step(n_steps // n_stages)


def _copy_force(system: openmm.System, force: openmm.Force) -> openmm.Force:
    """Copy a force, made nonperiodic in vacuum, where OpenMM would apply its default box."""
    force_copy = copy.deepcopy(force)
    is_periodic = system.usesPeriodicBoundaryConditions()
    if not is_periodic and hasattr(force_copy, "setUsesPeriodicBoundaryConditions"):
        force_copy.setUsesPeriodicBoundaryConditions(False)
    return force_copy
