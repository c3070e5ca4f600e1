"""A coordinate as an OpenMM force: native where possible, and otherwise a ``PythonForce``."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import openmm

from ops_committor_xai.cvs.base import NoGradientError
from ops_committor_xai.cvs.descriptor import DescriptorCV, KernelCV
from ops_committor_xai.cvs.features import Features
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.frames.vacuum import get_default_box, has_placeholder_box
from ops_committor_xai.models.export.coordinate import Coordinate
from ops_committor_xai.models.export.native_force import build_native_force
from ops_committor_xai.models.export.program import InexpressibleError
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.types import QuantityLike
from ops_committor_xai.utils.units import strip_units


@dataclass(frozen=True, eq=False)
class ForceCallback:
    """The function of a ``PythonForce``. OpenMM copies and serializes it by pickling.

    ``constant_box`` is the box of a nonperiodic System, whose states have none.
    """

    coordinate: Coordinate
    constant_box: np.ndarray | None

    def __call__(self, state: openmm.State) -> tuple[float, np.ndarray]:
        xyz, box = state.getPositions(asNumpy=True)._value, self.constant_box
        if box is None:
            box = state.getPeriodicBoxVectors(asNumpy=True)._value
        values, gradient = self.coordinate(
            Frames(xyz[None], box[None], None, self.constant_box is None)
        )
        return float(values[0]), -gradient[0]


def build_openmm_force(
    coordinate: Coordinate,
    system: openmm.System,
    energy: str,
    parameters: Mapping[str, QuantityLike],
    *,
    native: bool = True,
) -> openmm.Force:
    """Build a force whose energy is `energy`, an expression in q and global `parameters`."""
    require_system(system)
    coordinate = dataclasses.replace(
        coordinate, features=_bind_features(coordinate.features, system)
    )
    if native:
        with contextlib.suppress(InexpressibleError):
            native_force = build_native_force(coordinate.build_program(), system, energy)
            return add_parameters(native_force, parameters)
    is_periodic = system.usesPeriodicBoundaryConditions()
    callback = ForceCallback(coordinate, None if is_periodic else get_default_box(system))
    force = openmm.PythonForce(callback)
    force.setUsesPeriodicBoundaryConditions(is_periodic)
    if energy == "q" and not parameters:
        return force
    bias = openmm.CustomCVForce(energy)
    bias.addCollectiveVariable("q", force)
    return add_parameters(bias, parameters)


def require_system(system: openmm.System) -> None:
    """Raise `TypeError` unless `system` is an OpenMM System."""
    if not isinstance(system, openmm.System):
        raise TypeError(
            f"system must be an openmm.System, such as engine.system, got {type(system).__name__}."
        )


def add_parameters(
    force: openmm.CustomCompoundBondForce | openmm.CustomCVForce,
    parameters: Mapping[str, QuantityLike],
) -> openmm.Force:
    """Add global parameters with their default values to `force`, and return it."""
    for name, default in parameters.items():
        force.addGlobalParameter(name, float(strip_units(default)))
    return force


def _bind_features(features: Features, system: openmm.System) -> Features:
    """Check `features` against `system`, and make them ignore its box wherever their CVs would."""
    if names := features.nondifferentiable_names:
        raise NoGradientError(names)
    cvs = []
    for cv, _ in features.iter_column_ranges():
        if isinstance(cv, DescriptorCV) and cv.atom_count not in (0, system.getNumParticles()):
            raise IncompatibleDataError(
                f"The feature {cv.name!r} is defined on {cv.atom_count} atoms, but system has "
                f"{system.getNumParticles()} particles. Pass the system of the training data."
            )
        is_vacuum = isinstance(cv, KernelCV) and not system.usesPeriodicBoundaryConditions()
        if is_vacuum and (cv.uses_box(False) is False or has_placeholder_box(system)):
            cv = cv.ignoring_box()
        cvs.append(cv)
    return Features(cvs)
