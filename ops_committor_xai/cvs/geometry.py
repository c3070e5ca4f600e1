"""Distances, angles and coordination numbers."""

from __future__ import annotations

from functools import cached_property

import mdtraj as md
import numpy as np

from ops_committor_xai.cvs.atom_tuples import AtomTuplesCV
from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.descriptor import KernelCV, require_positive
from ops_committor_xai.frames.bond_paths import find_whole_legs
from ops_committor_xai.frames.composition import TopologyLike, as_topology
from ops_committor_xai.frames.labels import Labels
from ops_committor_xai.frames.selections import (
    AtomSelection,
    AtomTuples,
    select_atoms,
    select_tuples,
)
from ops_committor_xai.utils.types import QuantityLike


class DistancesCV(AtomTuplesCV):
    """Distances between pairs of atoms, in nm.

    Within a molecule, a distance is that of the whole molecule, also if it exceeds half the box.
    Between molecules it is the minimum image.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    pairs : AtomTuples
        Each pair is two indices or MDTraj selections of one atom. One pair gives a scalar CV.
    minimum_image : bool
        If True, use the minimum image within a molecule too. That suits a network that is bonded
        to its own periodic images, such as a crystal.

    Raises
    ------
    ValueError
        If a pair does not consist of two distinct atoms.

    Examples
    --------
    >>> r = ocx.DistancesCV("r", topology, [("element Na", "element Cl")])
    """

    def __init__(
        self, name: str, topology: TopologyLike, pairs: AtomTuples, *, minimum_image: bool = False
    ) -> None:
        topology = as_topology(topology)
        terms = select_tuples(topology, pairs, 2, "pairs")
        columns = _build_columns(name, topology, terms, "distance")
        legs = {} if minimum_image else find_whole_legs(topology, terms)
        super().__init__(name, topology, columns, terms, **legs)

    @cached_property
    def _legs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._build_legs(self.terms, 2)

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        from ops_committor_xai.kernels.geometry import compute_distance_terms

        return compute_distance_terms(xyz, cells, *self._legs, None, None)

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        from ops_committor_xai.kernels.geometry import compute_distance_terms

        compute_distance_terms(xyz, cells, *self._legs, cotangents, gradient)


class AnglesCV(AtomTuplesCV):
    """Angles at the middle atom of atom triples, in radians.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    triples : AtomTuples
        Each is three indices or MDTraj selections of one atom. One triple gives a scalar CV.

    Raises
    ------
    ValueError
        If a triple does not consist of three distinct atoms.
    """

    def __init__(self, name: str, topology: TopologyLike, triples: AtomTuples) -> None:
        topology = as_topology(topology)
        terms = select_tuples(topology, triples, 3, "triples")
        columns = _build_columns(name, topology, terms, "angle")
        super().__init__(name, topology, columns, terms, **find_whole_legs(topology, terms))

    @cached_property
    def _legs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._build_legs(self.terms, 3)

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        from ops_committor_xai.kernels.geometry import compute_angle_terms

        return compute_angle_terms(xyz, cells, *self._legs, None, None)

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        from ops_committor_xai.kernels.geometry import compute_angle_terms

        compute_angle_terms(xyz, cells, *self._legs, cotangents, gradient)


class CoordinationCV(KernelCV):
    """Smooth number of neighbors, Σ_j [1 - tanh(a (r_j - b))]/2, over all periodic images.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    centers : AtomSelection
        Each of these atoms gets a column. One atom gives a scalar CV.
    neighbors : AtomSelection
        The atoms to count. A center never counts itself.
    radius : QuantityLike
        b, the distance at which a neighbor counts one half, in nm.
    steepness : QuantityLike
        a, in nm⁻¹.
    total : bool
        If True, return one column with the sum over the centers.

    Raises
    ------
    ValueError
        If a selection is empty, or ``radius`` or ``steepness`` is not positive.

    Examples
    --------
    >>> cv = ocx.CoordinationCV("n", topology, "element Na", "water and element O", radius=0.32)
    """

    def __init__(
        self,
        name: str,
        topology: TopologyLike,
        centers: AtomSelection,
        neighbors: AtomSelection,
        radius: QuantityLike,
        *,
        steepness: QuantityLike = 30.0,
        total: bool = False,
    ) -> None:
        topology = as_topology(topology)
        atoms = select_atoms(topology, centers, "centers")
        if total or len(atoms) == 1:
            terms, names = [atoms], [name]
        else:
            labels = Labels(topology)
            terms = [[atom] for atom in atoms]
            names = [f"{name} {labels.get_atom_label(atom)}" for atom in atoms]
        super().__init__(
            name,
            topology,
            [Column(n, atoms=tuple(t), resolution=1e-7) for n, t in zip(names, terms, strict=True)],
            terms,
            neighbors=select_atoms(topology, neighbors, "neighbors"),
            radius=require_positive(radius, "radius"),
            steepness=require_positive(steepness, "steepness"),
        )

    @cached_property
    def _kernel_arguments(self) -> tuple[tuple[np.ndarray, np.ndarray, float, float], np.ndarray]:
        """The kernel's arguments, and the number of centers of each column."""
        arguments = (
            self._validate_indices(np.concatenate(self.terms)),
            self._validate_indices(self.parameters["neighbors"]),
            require_positive(self.parameters["radius"], "radius"),
            require_positive(self.parameters["steepness"], "steepness"),
        )
        return arguments, np.array(list(map(len, self.terms)))

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        from ops_committor_xai.kernels.contacts import compute_coordination

        arguments, sizes = self._kernel_arguments
        counts = compute_coordination(xyz, cells, *arguments)
        return np.add.reduceat(counts, np.cumsum(sizes) - sizes, axis=1)

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        from ops_committor_xai.kernels.contacts import compute_coordination

        arguments, sizes = self._kernel_arguments
        compute_coordination(xyz, cells, *arguments, cotangents.repeat(sizes, axis=1), gradient)


def _build_columns(
    name: str, topology: md.Topology, terms: list[tuple[int, ...]], kind: str
) -> list[Column]:
    labels = Labels(topology)
    return [
        Column(
            name if len(terms) == 1 else f"{kind} {labels.get_path_label(atoms)}",
            atoms=atoms,
            kind=kind,
            resolution=1e-5,
        )
        for atoms in terms
    ]
