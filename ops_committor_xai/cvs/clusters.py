"""Descriptors of clusters and nucleation, which do not depend on the numbering of particles."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, cached_property

import mdtraj as md
import numpy as np

from ops_committor_xai.cvs.atom_groups import AtomGroupsCV, build_pair_legs, define_groups
from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.descriptor import require_positive
from ops_committor_xai.frames.bond_paths import find_molecules
from ops_committor_xai.frames.composition import TopologyLike, as_topology
from ops_committor_xai.frames.selections import AtomSelection, select_atoms
from ops_committor_xai.utils.types import QuantityLike

_MAX_SORTED_PARTICLES = 200
_MAX_DEGREE = 20
_DISTANCES_PER_BATCH = 100_000
_STEINHARDT_KINDS = ("local", "averaged", "global")


class SortedDistancesCV(AtomGroupsCV):
    """All minimum-image distances among a set of particles, in ascending order, in nm.

    Parameters
    ----------
    name : str
        Name of the CV, and the prefix of its columns ``<name> 1``, ``<name> 2`` and so on.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    atoms : AtomSelection
        The particles, at most 200.
    by_molecule : bool
        If True, a particle is the centroid of the selected atoms of one molecule.

    Raises
    ------
    ValueError
        If there are fewer than 2 or more than 200 particles.
    """

    def __init__(
        self, name: str, topology: TopologyLike, atoms: AtomSelection, *, by_molecule: bool = False
    ) -> None:
        topology = as_topology(topology)
        particles = _define_particles(topology, atoms, by_molecule)
        if (count := len(particles["groups"])) > _MAX_SORTED_PARTICLES:
            raise ValueError(
                f"atoms selects {count} particles, and the limit is {_MAX_SORTED_PARTICLES}. "
                "Narrow the selection, or use CoordinationMomentsCV."
            )
        ranks = range(count * (count - 1) // 2)
        columns = [Column(f"{name} {rank + 1}", shell=name, resolution=1e-5) for rank in ranks]
        super().__init__(name, topology, columns, ranks, **particles)

    @cached_property
    def _legs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return build_pair_legs(np.transpose(np.triu_indices(len(self.parameters["groups"]), 1)))

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        from ops_committor_xai.kernels.groups import compute_all_squared_distances

        values = np.empty((len(xyz), len(self.terms)))
        batch_size = _DISTANCES_PER_BATCH // len(self._legs[0])
        for start in range(0, len(xyz), batch_size):
            rows = slice(start, start + batch_size)
            centers = self._compute_centers(xyz[rows], cells[rows])
            squares = compute_all_squared_distances(centers, cells[rows])
            squares.sort(axis=1)
            squares[np.isnan(squares[:, -1])] = np.nan
            np.sqrt(squares.take(self.terms, axis=1), out=values[rows])
        return values

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        from ops_committor_xai.kernels.geometry import compute_distance_terms

        centers = self._compute_centers(xyz, cells)
        distances = compute_distance_terms(centers, cells, *self._legs, None, None)
        pair_cotangents, center_gradient = np.zeros_like(distances), np.zeros_like(centers)
        np.put_along_axis(pair_cotangents, distances.argsort(axis=1)[:, self.terms], cotangents, 1)
        compute_distance_terms(centers, cells, *self._legs, pair_cotangents, center_gradient)
        self._add_center_gradient(center_gradient, gradient)


class CoordinationMomentsCV(AtomGroupsCV):
    """The mean and the second and third central moments of the particles' coordination numbers.

    Parameters
    ----------
    name : str
        Name of the CV, and the prefix of its columns.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    atoms : AtomSelection
        The particles, which are both centers and neighbors.
    radius : QuantityLike
        The distance at which a neighbor counts one half, in nm.
    steepness : QuantityLike
        As in `CoordinationCV`, in nm⁻¹.
    by_molecule : bool
        If True, a particle is the centroid of the selected atoms of one molecule.

    Raises
    ------
    ValueError
        If there are fewer than two particles, or ``radius`` or ``steepness`` is not positive.
    """

    def __init__(
        self,
        name: str,
        topology: TopologyLike,
        atoms: AtomSelection,
        radius: QuantityLike,
        *,
        steepness: QuantityLike = 30.0,
        by_molecule: bool = False,
    ) -> None:
        topology = as_topology(topology)
        labels = ("mean", "variance", "third moment")
        super().__init__(
            name,
            topology,
            [Column(f"{name} {label}", shell=name, resolution=1e-6) for label in labels],
            (1, 2, 3),
            radius=require_positive(radius, "radius"),
            steepness=require_positive(steepness, "steepness"),
            **_define_particles(topology, atoms, by_molecule),
        )

    def _count_neighbors(
        self, centers: np.ndarray, cells: np.ndarray, *gradient_arguments: np.ndarray
    ) -> np.ndarray:
        from ops_committor_xai.kernels.contacts import compute_coordination

        indices = np.arange(centers.shape[1])
        switch = (require_positive(self.parameters[key], key) for key in ("radius", "steepness"))
        return compute_coordination(centers, cells, indices, indices, *switch, *gradient_arguments)

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        counts = self._count_neighbors(self._compute_centers(xyz, cells), cells)
        deviations = counts - counts.mean(axis=1, keepdims=True)
        powers = (counts if order == 1 else deviations**order for order in self.terms)
        return np.column_stack([power.mean(axis=1) for power in powers])

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        centers = self._compute_centers(xyz, cells)
        counts = self._count_neighbors(centers, cells)
        deviations = counts - counts.mean(axis=1, keepdims=True)
        count_cotangents, center_gradient = np.zeros_like(counts), np.zeros_like(centers)
        for order, cotangent in zip(self.terms, cotangents.T, strict=True):
            slopes = order * deviations ** (order - 1)
            if order > 1:
                slopes -= slopes.mean(axis=1, keepdims=True)
            count_cotangents += cotangent[:, None] * slopes / counts.shape[1]
        self._count_neighbors(centers, cells, count_cotangents, center_gradient)
        self._add_center_gradient(center_gradient, gradient)


class NeighborListCV(AtomGroupsCV):
    """A descriptor of the particles within ``parameters["cutoff"]`` of each other."""

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        from ops_committor_xai.kernels.clusters import build_neighbor_list

        centers = self._compute_centers(xyz, cells)
        cutoff = require_positive(self.parameters["cutoff"], "cutoff")
        values = np.full((len(xyz), len(self.terms)), np.nan)
        is_finite = (np.abs(centers) < 1e8).all(axis=(1, 2)) & np.isfinite(cells[:, :6]).all((1, 2))
        for frame in np.flatnonzero(is_finite):
            neighbor_list = build_neighbor_list(centers[frame], cells[frame], cutoff)
            values[frame] = list(self._iter_values(*neighbor_list))
        return values

    def _iter_values(
        self, starts: np.ndarray, neighbors: np.ndarray, directions: np.ndarray
    ) -> Iterator[float]:
        """Yield the value of each column for the neighbor list of one frame."""
        raise NotImplementedError


class SteinhardtCV(NeighborListCV):
    """Bond-orientational order of a set of particles. It has no gradient.

    Each degree l has three columns. ``local`` is the mean of the particles' q_l. ``averaged`` is
    the same after q_lm is averaged over each particle and its neighbors (Lechner and Dellago,
    2008). ``global`` is Q_l of all bonds. A particle without neighbors has q_lm = 0.

    Parameters
    ----------
    name : str
        Name of the CV, and the prefix of its columns, such as ``<name> local q6``.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    atoms : AtomSelection
        The particles.
    cutoff : QuantityLike
        The largest distance between neighbors, in nm.
    degrees : Sequence[int]
        The values of l, from 1 to 20.
    by_molecule : bool
        If True, a particle is the centroid of the selected atoms of one molecule.

    Raises
    ------
    ValueError
        If there are fewer than two particles, or ``cutoff`` or a degree is out of range.
    """

    def __init__(
        self,
        name: str,
        topology: TopologyLike,
        atoms: AtomSelection,
        cutoff: QuantityLike,
        *,
        degrees: Sequence[int] = (4, 6),
        by_molecule: bool = False,
    ) -> None:
        topology = as_topology(topology)
        for degree in degrees:
            _get_harmonic_constants(degree)
        terms = [[int(degree), kind] for degree in degrees for kind in _STEINHARDT_KINDS]
        super().__init__(
            name,
            topology,
            [Column(f"{name} {kind} q{n}", shell=name, resolution=1e-6) for n, kind in terms],
            terms,
            cutoff=require_positive(cutoff, "cutoff"),
            **_define_particles(topology, atoms, by_molecule),
        )

    def _iter_values(
        self, starts: np.ndarray, neighbors: np.ndarray, directions: np.ndarray
    ) -> Iterator[float]:
        from ops_committor_xai.kernels import clusters

        harmonics = {
            n: clusters.compute_mean_harmonics(starts, directions, *_get_harmonic_constants(n))
            for n in {degree for degree, _ in self.terms}
        }
        for degree, kind in self.terms:
            rows = harmonics[degree]
            if kind == "averaged":
                rows = clusters.average_over_neighbors(starts, neighbors, rows)
            elif kind == "global":
                rows = np.diff(starts)[None] @ rows / max(len(neighbors), 1)
            yield _compute_row_norms(rows).mean()


class LargestClusterCV(NeighborListCV):
    """The number of particles in the largest connected cluster. It has no gradient.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    atoms : AtomSelection
        The particles.
    cutoff : QuantityLike
        The largest distance between neighbors, in nm.
    min_neighbors : int
        Only particles with at least this many neighbors belong to a cluster. 5 selects droplets.
    min_q6_product : float, optional
        If given, a neighbor counts toward ``min_neighbors`` only if the dot product of the two
        normalized q_6m vectors exceeds it. 0.7 with ``min_neighbors=6`` selects crystallites.
    by_molecule : bool
        If True, a particle is the centroid of the selected atoms of one molecule.

    Raises
    ------
    ValueError
        If there are fewer than two particles, or another argument is out of range.
    """

    def __init__(
        self,
        name: str,
        topology: TopologyLike,
        atoms: AtomSelection,
        cutoff: QuantityLike,
        *,
        min_neighbors: int = 0,
        min_q6_product: float | None = None,
        by_molecule: bool = False,
    ) -> None:
        topology = as_topology(topology)
        if min_q6_product is not None and not (-1 < min_q6_product < 1 and min_neighbors > 0):
            raise ValueError(
                "min_q6_product must be between -1 and 1 and requires min_neighbors > 0, got "
                f"min_q6_product={min_q6_product} and min_neighbors={min_neighbors}."
            )
        super().__init__(
            name,
            topology,
            [Column(name)],
            [[min_neighbors, min_q6_product]],
            cutoff=require_positive(cutoff, "cutoff"),
            **_define_particles(topology, atoms, by_molecule),
        )

    def _iter_values(
        self, starts: np.ndarray, neighbors: np.ndarray, directions: np.ndarray
    ) -> Iterator[float]:
        from ops_committor_xai.kernels import clusters

        ((min_neighbors, min_product),) = self.terms
        counts = np.diff(starts)
        if min_product is not None:
            rows = clusters.compute_mean_harmonics(starts, directions, *_get_harmonic_constants(6))
            rows /= np.maximum(_compute_row_norms(rows), 1e-12)[:, None]
            counts = clusters.count_aligned_bonds(starts, neighbors, rows, float(min_product))
        yield clusters.compute_largest_cluster_size(starts, neighbors, counts >= min_neighbors)


def _define_particles(topology: md.Topology, selection: AtomSelection, by_molecule: bool) -> dict:
    atoms = select_atoms(topology, selection, "atoms")
    groups = find_molecules(topology, atoms) if by_molecule else [[atom] for atom in atoms]
    if len(groups) < 2:
        raise ValueError(
            f"atoms={selection!r:.80} selects one {'molecule' if by_molecule else 'atom'}. Select "
            "at least two."
        )
    return define_groups(topology, groups)


@cache
def _get_harmonic_constants(degree: int) -> tuple[np.ndarray, np.ndarray]:
    from ops_committor_xai.kernels.harmonics import compute_recurrence

    if degree not in range(1, _MAX_DEGREE + 1):
        raise ValueError(f"degrees must be integers from 1 to {_MAX_DEGREE}, got {degree}.")
    return compute_recurrence(int(degree) + 1)


def _compute_row_norms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))
