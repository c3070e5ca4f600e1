"""Descriptors that do not change when equivalent atoms are renumbered."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import mdtraj as md
import numpy as np

from ops_committor_xai.cvs.base import PullBack, find_package_cv_class
from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.descriptor import KernelCV
from ops_committor_xai.cvs.dihedrals import DihedralsCV
from ops_committor_xai.cvs.geometry import DistancesCV
from ops_committor_xai.frames.equivalence import AtomEquivalence, Orbit

_SUFFIX = " (symmetrized)"
# As in NMR, the mean of r⁻⁶ follows the nearest of several equivalent atoms, and is smooth.
_DISTANCE_POWER = -6


class SymmetrizedCV(KernelCV):
    """The power mean (Σ v^p / n)^(1/p) of each group of another descriptor's columns.

    `choose_features` uses it to average over equivalent atoms. Each of its terms is a list of the
    other descriptor's terms.

    Parameters
    ----------
    cv : KernelCV
        The descriptor, whose name this CV takes.
    groups : Sequence[Sequence[int]]
        For each new column, the indices of the columns of ``cv``. Groups must not overlap.
    power : int
        p. A negative power requires positive values.

    Raises
    ------
    ValueError
        If a group is empty, groups overlap, or ``power`` is zero.
    """

    def __init__(self, cv: KernelCV, groups: Sequence[Sequence[int]], power: int = 1) -> None:
        indices = [index for group in groups for index in group]
        if not power or len(set(indices)) < len(indices) or not all(map(len, groups)):
            raise ValueError(
                f"groups must be nonempty and disjoint, and power nonzero, got power={power} and "
                f"groups={groups!r:.80}."
            )
        columns = [_merge_columns([cv.columns[index] for index in group]) for group in groups]
        terms = [[cv.terms[index] for index in group] for group in groups]
        parameters = cv.parameters | {"descriptor": type(cv).__name__, "power": power}
        self._set_definition(cv.name, cv._elements, columns, terms, parameters)

    @cached_property
    def members(self) -> KernelCV:
        """The descriptor that has a column for each member of each group."""
        cv_class = find_package_cv_class(self.parameters["descriptor"])
        if cv_class is None or not issubclass(cv_class, KernelCV) or cv_class is SymmetrizedCV:
            raise LookupError(self.parameters["descriptor"])
        terms = list(itertools.chain.from_iterable(self.terms))
        cv = cv_class.__new__(cv_class)
        columns = [Column(str(index)) for index in range(len(terms))]
        cv._set_definition(self.name, self._elements, columns, terms, self.parameters)
        return cv

    @cached_property
    def _groups(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The first member and the size of each group, and the group of each member."""
        sizes = np.array(list(map(len, self.terms)))
        return np.cumsum(sizes) - sizes, sizes, np.repeat(np.arange(len(sizes)), sizes)

    def _average(self, values: np.ndarray) -> np.ndarray:
        (starts, sizes, _), power = self._groups, self.parameters["power"]
        if power == 1:
            return np.add.reduceat(values, starts, axis=1) / sizes
        return (np.add.reduceat(values**power, starts, axis=1) / sizes) ** (1 / power)

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        return self._average(self.members._run_kernel(xyz, cells))

    def _differentiate_kernel(
        self, xyz: np.ndarray, cells: np.ndarray
    ) -> tuple[np.ndarray, PullBack]:
        values, pull_back_members = self.members._differentiate_kernel(xyz, cells)
        means, (_, sizes, groups) = self._average(values), self._groups

        def pull_back(cotangents: np.ndarray, gradient: np.ndarray) -> None:
            member_cotangents = (cotangents / sizes).take(groups, axis=1)
            if (power := self.parameters["power"]) != 1:
                member_cotangents *= (values / means.take(groups, axis=1)) ** (power - 1)
            pull_back_members(member_cotangents, gradient)

        return means, pull_back


def build_symmetric_distances(
    name: str, topology: md.Topology, pairs: Sequence[Sequence[int]], equivalence: AtomEquivalence
) -> KernelCV:
    """Build the distances of `pairs`, each averaged with those of equivalent atoms."""
    orbits = equivalence.find_orbits(pairs)
    cv = DistancesCV(name, topology, list(itertools.chain.from_iterable(orbits)))
    return _average_columns(cv, _enumerate_members(orbits), _DISTANCE_POWER)


def build_symmetric_dihedrals(
    name: str,
    topology: md.Topology,
    quadruples: Sequence[Sequence[int]],
    equivalence: AtomEquivalence,
) -> KernelCV | None:
    """Build sines and cosines of `quadruples`, each averaged with those of equivalent atoms.

    About the axis of an n-fold rotor the mean of sin θ measures only its distortion, so sin nθ and
    cos nθ are added. Methyl rotors are omitted unless the molecule has no other dihedral: they turn
    slowly and independently of a reaction, so they identify a path and not its progress.

    Return None if no dihedral remains.
    """
    orbits = _remove_redundant_impropers(equivalence.find_orbits(quadruples), equivalence)
    if not orbits:
        return None
    orbits = [o for o in orbits if not _is_methyl_rotor(o[0], equivalence)] or orbits
    members = DihedralsCV(name, topology, quadruples=list(itertools.chain.from_iterable(orbits)))
    columns, groups = [], []
    terms: list[list[int]] = []
    for orbit, indices in zip(orbits, _enumerate_members(orbits), strict=True):
        multiplicities = sorted({1, _find_multiplicity(orbit, equivalence)})
        for multiplicity, is_cosine in itertools.product(multiplicities, (0, 1)):
            groups.append(range(len(terms), len(terms) + len(indices)))
            for index in indices:
                column, term = (
                    members.columns[2 * index + is_cosine],
                    members.terms[2 * index + is_cosine],
                )
                if multiplicity > 1:
                    group = f"{multiplicity}×{column.group}"
                    label = f"{'cos' if is_cosine else 'sin'} {group}"
                    column = dataclasses.replace(column, name=label, group=group, kind="")
                    term = [*term, multiplicity]
                columns.append(column)
                terms.append(term)
    cv = DihedralsCV.__new__(DihedralsCV)
    cv._set_definition(name, members._elements, columns, terms, members.parameters)
    return _average_columns(cv, groups)


def symmetrize_centers(cv: KernelCV, equivalence: AtomEquivalence) -> KernelCV:
    """Average the columns of equivalent atoms, in a descriptor with one atom per column.

    The descriptor's columns are one or more consecutive runs over the same atoms.
    """
    groups: dict[tuple[int, tuple[int, ...]], list[int]] = {}
    center_count = len({column.atoms for column in cv.columns})
    for index, column in enumerate(cv.columns):
        key = index // center_count, min(equivalence.find_orbit(column.atoms))
        groups.setdefault(key, []).append(index)
    return _average_columns(cv, list(groups.values()))


def _average_columns(cv: KernelCV, groups: Sequence[Sequence[int]], power: int = 1) -> KernelCV:
    return cv if len(groups) == len(cv.columns) else SymmetrizedCV(cv, groups, power)


def _enumerate_members(orbits: Sequence[Orbit]) -> list[range]:
    ends = itertools.accumulate(map(len, orbits), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def _merge_columns(columns: Sequence[Column]) -> Column:
    first = columns[0]
    if len(columns) == 1:
        return first
    family = first.family + _SUFFIX * (first.family == first.name)
    return Column(
        first.name + _SUFFIX,
        first.group + _SUFFIX,
        family,
        atoms=tuple(dict.fromkeys(atom for column in columns for atom in column.atoms)),
        resolution=first.resolution,
    )


def _remove_redundant_impropers(orbits: list[Orbit], equivalence: AtomEquivalence) -> list[Orbit]:
    """Keep one improper per atom, and none whose sign depends on the numbering of its neighbors."""
    kept = []
    seen_centers: set[int] = set()
    for orbit in orbits:
        if orbit[0][0] not in equivalence.bond_graph[orbit[0][1]]:
            centers = {atoms[2] for atoms in orbit}
            if len(centers) < len(orbit) or centers & seen_centers:
                continue
            seen_centers |= centers
        kept.append(orbit)
    return kept


def _is_methyl_rotor(atoms: tuple[int, ...], equivalence: AtomEquivalence) -> bool:
    graph, hydrogens = equivalence.bond_graph, equivalence.hydrogens
    return any(
        outer in hydrogens and len(hydrogens.intersection(graph[inner])) == 3
        for outer, inner in (atoms[:2], atoms[:1:-1])
    )


def _find_multiplicity(orbit: Orbit, equivalence: AtomEquivalence) -> int:
    """Return the rotational symmetry about the central bond of a dihedral."""
    graph, axis = equivalence.bond_graph, orbit[0][1:3]
    coaxial = [atoms for member in orbit for atoms in (member, member[::-1]) if atoms[1:3] == axis]
    substituents = [{atoms[0] for atoms in coaxial}, {atoms[3] for atoms in coaxial}]
    return math.lcm(
        *(
            len(atoms) if atoms == set(graph[inner]) - set(axis) else 1
            for atoms, inner in zip(substituents, axis, strict=True)
        )
    )
