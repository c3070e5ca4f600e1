"""A `Program` as OpenMM's own custom forces, which run on every platform."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import cast

import numpy as np
import openmm

from ops_committor_xai.frames.vacuum import get_default_box
from ops_committor_xai.models.export.program import (
    Geometry,
    InexpressibleError,
    LinearCombination,
    OrderStatistic,
    PairSum,
    Program,
    find_variables,
    format_number,
)

_FUNCTIONS = {2: "distance", 3: "angle", 4: "dihedral"}
_MAX_VARIABLES = 32  # The limit of CustomCVForce.
_MAX_PAIRS = 200_000
# OpenMM inlines all definitions, and compiles the result once per derivative. The product of those
# two counts is the work of creating a Context, of which the maximum takes a few seconds.
_MAX_WORK = 10_000
# One force for all atoms has three derivatives per atom, so it suits only short expressions.
_MAX_WORK_OF_SINGLE_FORCE = 600


def build_native_force(
    program: Program, system: openmm.System, energy: str
) -> openmm.CustomCompoundBondForce | openmm.CustomCVForce:
    """Build a force whose energy is `energy`, an expression in q, or raise `InexpressibleError`."""
    geometries, pair_sums = program.get_definitions(Geometry), program.get_definitions(PairSum)
    points = {point for geometry in geometries.values() for point in geometry.points}
    if program.get_definitions(OrderStatistic) or not all(isinstance(p, int) for p in points):
        raise InexpressibleError
    if program.links and _may_split_molecules(system):
        raise InexpressibleError
    expressions = {
        name: str(item)
        for item, name in program.names.items()
        if isinstance(item, str | LinearCombination)
    }
    size = _count_inlined_variables(program.result, expressions)
    definitions = [energy, f"q={program.result}"]
    definitions += [f"{name}={text}" for name, text in reversed(expressions.items())]

    is_periodic = system.usesPeriodicBoundaryConditions()
    periodicities = {is_periodic and item.images == "minimum" for item in geometries.values()}
    variable_count = len(geometries) + len(pair_sums)
    max_work = _MAX_WORK if variable_count > _MAX_VARIABLES else _MAX_WORK_OF_SINGLE_FORCE
    if not pair_sums and len(periodicities) == 1 and 3 * len(points) * size <= max_work:
        return _build_geometry_force(definitions, geometries, system)
    if variable_count > _MAX_VARIABLES or variable_count * size > _MAX_WORK:
        raise InexpressibleError
    force = openmm.CustomCVForce("; ".join(definitions))
    for name, geometry in geometries.items():
        force.addCollectiveVariable(name, _build_variable_force(name, geometry, system))
    for name, pair_sum in pair_sums.items():
        force.addCollectiveVariable(name, _build_pair_sum_force(pair_sum, system))
    return force


def _may_split_molecules(system: openmm.System) -> bool:
    """Return whether bonds are periodic. Otherwise OpenMM needs whole molecules, and keeps them."""
    return any(
        isinstance(force, openmm.HarmonicBondForce) and force.usesPeriodicBoundaryConditions()
        for force in system.getForces()
    )


def _count_inlined_variables(result: str, expressions: dict[str, str]) -> int:
    sizes: dict[str, int] = {}
    for name, text in (*expressions.items(), ("q", result)):
        sizes[name] = sum(sizes.get(variable, 1) for variable in find_variables(text))
    return sizes["q"]


def _build_geometry_force(
    definitions: list[str], geometries: dict[str, Geometry], system: openmm.System
) -> openmm.CustomCompoundBondForce:
    tuples = {name: cast("tuple[int, ...]", item.points) for name, item in geometries.items()}
    atoms = sorted({atom for points in tuples.values() for atom in points})
    uses_box = any(geometry.images == "minimum" for geometry in geometries.values())
    is_periodic = system.usesPeriodicBoundaryConditions()
    definitions = list(definitions)
    for name, geometry in geometries.items():
        particles = [atoms.index(atom) + 1 for atom in tuples[name]]
        if geometry.images == "minimum" and not is_periodic:
            definitions.append(_format_folded_geometry(name, particles, get_default_box(system)))
        else:
            arguments = ",".join(f"p{particle}" for particle in particles)
            definitions.append(f"{name}={_FUNCTIONS[len(particles)]}({arguments})")
    force = openmm.CustomCompoundBondForce(len(atoms), "; ".join(definitions))
    force.addBond(atoms, [])
    force.setUsesPeriodicBoundaryConditions(uses_box and is_periodic)
    return force


def _build_variable_force(name: str, geometry: Geometry, system: openmm.System) -> openmm.Force:
    uses_box = geometry.images == "minimum"
    if len(geometry.points) < 4 or (uses_box and not system.usesPeriodicBoundaryConditions()):
        return _build_geometry_force([name], {name: geometry}, system)
    force = openmm.CustomTorsionForce("theta")  # Several times as fast as a compound bond.
    force.addTorsion(*geometry.points)
    force.setUsesPeriodicBoundaryConditions(uses_box)
    return force


def _format_folded_geometry(name: str, particles: Sequence[int], box: np.ndarray) -> str:
    """Apply the constant box of a nonperiodic System, as MDTraj does to its frames.

    A periodic force would make the whole System periodic.
    """
    if np.tril(box, -1).any():
        raise InexpressibleError
    points = [[f"{axis}{particles[0]}" for axis in "xyz"]]
    for particle in particles[1:]:
        lengths = map(format_number, box.diagonal())
        points.append(
            [
                f"({axis}{particle}-{length}*floor(({axis}{particle}-{previous})/{length}+0.5))"
                for axis, length, previous in zip("xyz", lengths, points[-1], strict=True)
            ]
        )
    arguments = ",".join(itertools.chain.from_iterable(points))
    return f"{name}=point{_FUNCTIONS[len(particles)]}({arguments})"


def _build_pair_sum_force(pair_sum: PairSum, system: openmm.System) -> openmm.Force:
    uses_box = pair_sum.images == "minimum"
    # The descriptors sum over all images, and OpenMM takes the nearest one.
    if len(pair_sum.centers) * len(pair_sum.neighbors) > _MAX_PAIRS or (
        uses_box
        and (
            not system.usesPeriodicBoundaryConditions()
            or 2 * pair_sum.cutoff > get_default_box(system).diagonal().min()
        )
    ):
        raise InexpressibleError
    function = re.sub(r"\bx\b", "r", pair_sum.function)
    force = openmm.CustomCompoundBondForce(
        2, f"step({format_number(pair_sum.cutoff)}-r)*({function}); r=distance(p1,p2)"
    )
    for pair in itertools.product(pair_sum.centers, pair_sum.neighbors):
        if pair[0] != pair[1]:
            force.addBond(pair, [])
    force.setUsesPeriodicBoundaryConditions(uses_box)
    return force
