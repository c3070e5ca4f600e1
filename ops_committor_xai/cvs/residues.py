"""Residue positions that are invariant to translation and rotation of the system."""

from __future__ import annotations

import itertools
from functools import cached_property
from typing import Any

import mdtraj as md
import numpy as np
from mdtraj.core.topology import Atom

from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.descriptor import KernelCV, prepare_kernel_inputs, scatter_columns
from ops_committor_xai.frames.composition import (
    as_topology,
    describe_composition,
    find_solute,
    get_element_symbol,
)
from ops_committor_xai.frames.frames import FramesLike, as_frames
from ops_committor_xai.frames.labels import Labels
from ops_committor_xai.frames.selections import AtomSelection, select_atoms

_MAX_LINK_LENGTH = 0.8
"""Consecutive residues whose first atoms are further apart than this, in nm, are not bonded."""
_CONTACT_CUTOFF = 1.2
"""Components whose first atoms are within this distance, in nm, are joined by a k-d tree search."""


class ResiduePositionsCV(KernelCV):
    """Each residue's center of mass, in nm, after superposing the frame on a reference.

    Molecules that the box has split, or whose chains it has wrapped apart, are made whole first.
    The x, y and z of a residue are a group named like ``A:ARG131``. All columns share one scale,
    so that a residue that barely moves does not look as important as one that does.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    reference : FramesLike
        Frames whose first frame is the reference, and whose topology is the CV's.
    selection : AtomSelection, optional
        Atoms whose residues get columns. By default, all atoms except water and ions.
    align : AtomSelection, optional
        Atoms to superpose, with equal weights. By default, ``selection``.

    Raises
    ------
    ValueError
        If fewer than three atoms are superposed, or the reference is not finite.

    Examples
    --------
    >>> cv = ocx.ResiduePositionsCV("positions", trajectory, "protein", align="name CA")
    """

    def __init__(
        self,
        name: str,
        reference: FramesLike,
        selection: AtomSelection | None = None,
        align: AtomSelection | None = None,
    ) -> None:
        from ops_committor_xai.kernels.superposition import make_molecules_whole

        frame = as_frames(reference)[:1]
        topology = as_topology(frame.topology)
        solute = find_solute(topology)
        atoms = solute if selection is None else select_atoms(topology, selection, "selection")
        fitted = atoms if align is None else select_atoms(topology, align, "align")
        if len(fitted) < 3:
            raise ValueError(
                "Superposition requires at least three atoms, but align or selection has "
                f"{len(fitted)}. {describe_composition(topology)}"
            )
        xyz = np.array(frame.xyz[0], np.float64)
        if not np.isfinite(xyz).all():
            raise ValueError("reference has NaN or infinite coordinates. Pass another frame.")

        # Links pass through unselected residues, so selected ones can be any distance apart.
        _, cells = prepare_kernel_inputs(frame)
        links = _build_spanning_links(
            _group_by_residue(topology, [*solute, *atoms, *fitted]), xyz, cells
        )
        unwrapped = np.zeros_like(xyz)
        make_molecules_whole(xyz, cells[0], links, unwrapped)

        labels = Labels(topology)
        columns, terms = [], []
        residues: list[list[Any]] = []
        for members in _group_by_residue(topology, atoms):
            masses = np.array([_get_mass(topology.atom(atom)) for atom in members])
            masses = masses if masses.any() else np.ones(len(members))  # coarse-grained beads
            group = labels.get_residue_label(topology.atom(members[0]).residue, with_chain=True)
            for axis, letter in enumerate("xyz"):
                label = f"{group} {letter}"
                columns.append(Column(label, group, atoms=tuple(members), shared_scale=name))
                terms.append([len(residues), axis])
            residues.append([members, (masses / masses.sum()).tolist()])
        fit = {"links": links, "fitted": fitted, "target": unwrapped[fitted]}
        super().__init__(name, topology, columns, terms, residues=residues, **fit)

    @cached_property
    def _kernel_arguments(self) -> tuple[tuple[Any, ...], np.ndarray]:
        """The kernel's arguments, and the index of each column in its result."""
        parameters, terms = self.parameters, np.array(self.terms)
        used_residues, residue_indices = np.unique(terms[:, 0], return_inverse=True)
        members, mass_fractions = zip(
            *(parameters["residues"][residue] for residue in used_residues), strict=True
        )
        fitted, atoms = (
            self._validate_indices(parameters["fitted"]),
            self._validate_indices(np.concatenate(members)),
        )
        arguments = (
            self._validate_indices(parameters["links"]).reshape(-1, 2),
            fitted,
            np.array(parameters["target"], float).reshape(len(fitted), 3),
            atoms,
            np.concatenate(mass_fractions, dtype=float).reshape(len(atoms)),
            np.cumsum([0, *map(len, members)]),
        )
        return arguments, 3 * residue_indices + terms[:, 1]

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        from ops_committor_xai.kernels.superposition import compute_superposed_centers

        arguments, order = self._kernel_arguments
        centers = compute_superposed_centers(xyz, cells, *arguments)
        return centers.reshape(len(xyz), -1).take(order, axis=1)

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        from ops_committor_xai.kernels.superposition import compute_superposed_centers

        arguments, order = self._kernel_arguments
        scattered = scatter_columns(cotangents, order, 3 * (len(arguments[-1]) - 1))
        compute_superposed_centers(
            xyz, cells, *arguments, cotangents=scattered.reshape(len(xyz), -1, 3), gradient=gradient
        )


def _get_mass(atom: Atom) -> float:
    symbol = get_element_symbol(atom)
    return md.element.get_by_symbol(symbol).mass if symbol else 0.0


def _group_by_residue(topology: md.Topology, atoms: list[int]) -> list[list[int]]:
    ordered = sorted((topology.atom(atom).residue.index, atom) for atom in set(atoms))
    return [[atom for _, atom in run] for _, run in itertools.groupby(ordered, lambda p: p[0])]


def _build_spanning_links(
    residues: list[list[int]], xyz: np.ndarray, cells: np.ndarray
) -> np.ndarray:
    """Build a spanning tree of short links, as rows (atom, earlier atom).

    Links follow the sequence, and connect its fragments where those are closest in `xyz`.
    """
    from scipy.sparse import coo_matrix, csgraph

    from ops_committor_xai.kernels.geometry import compute_distances

    first_atoms = np.array([members[0] for members in residues], np.int64)

    def compute_lengths(first: np.integer | np.ndarray, second: np.ndarray) -> np.ndarray:
        pairs = np.column_stack(np.broadcast_arrays(first_atoms[first], first_atoms[second]))
        return compute_distances(xyz[None], cells, pairs)[0]

    all_residues, shape = np.arange(len(first_atoms)), (len(first_atoms),) * 2
    first, second = _find_contacts(xyz[first_atoms], cells[0])
    contact_lengths = compute_lengths(first, second)
    costs = np.where(
        (second == first + 1) & (contact_lengths < _MAX_LINK_LENGTH), 1, 2 + contact_lengths
    )
    forest = csgraph.minimum_spanning_tree(coo_matrix((costs, (first, second)), shape).tocsr())
    edges = list(zip(*forest.nonzero(), strict=True))
    components = csgraph.connected_components(forest, directed=False)[1]

    # Prim's algorithm joins the remaining components, one at a time.
    min_distances, anchors = np.full(len(first_atoms), np.inf), np.zeros(len(first_atoms), int)
    newest, outside = 0, all_residues
    while len(outside := outside[components[outside] != components[newest]]):
        for residue in np.flatnonzero(components == components[newest]):
            distances = compute_lengths(residue, outside)
            anchors[outside[distances < min_distances[outside]]] = residue
            min_distances[outside] = np.minimum(min_distances[outside], distances)
        newest = outside[np.argmin(min_distances[outside])]
        edges.append((anchors[newest], newest))

    ends = np.array(edges, int).reshape(-1, 2).T
    tree = coo_matrix((np.ones(len(edges)), tuple(ends)), shape)
    order, parents = csgraph.breadth_first_order(tree.tocsr(), 0, directed=False)
    links: list[tuple[int, int]] = []
    for residue in order:
        members = residues[residue]
        links += zip(members, [first_atoms[max(parents[residue], 0)], *members[:-1]], strict=True)
    return np.array(links, np.int64)


def _find_contacts(points: np.ndarray, cell: np.ndarray) -> np.ndarray:
    """Find the index pairs (2, contacts) of `points` within the cutoff, lower index first."""
    from scipy.spatial import KDTree

    lattice, reciprocal = cell[:3], cell[3:6]
    points = points - np.floor(points @ reciprocal.T) @ lattice
    shifts = np.unique((np.indices((3, 3, 3)).reshape(3, -1).T - 1) @ lattice, axis=0)
    images = KDTree((points + shifts[:, None]).reshape(-1, 3))
    neighbor_pairs = KDTree(points).sparse_distance_matrix(
        images, _CONTACT_CUTOFF, output_type="ndarray"
    )
    pairs = np.array([neighbor_pairs["i"], neighbor_pairs["j"] % len(points)])
    return np.unique(pairs[:, pairs[1] > pairs[0]], axis=1)
