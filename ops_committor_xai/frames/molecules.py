"""Joining molecules that the periodic box has split."""

from __future__ import annotations

import mdtraj as md
import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array, csgraph
from scipy.spatial import KDTree

from ops_committor_xai.frames.frames import Frames

_MAX_BOND_LENGTH, _MAX_X_H_LENGTH = 0.22, 0.14
"""Of covalent bonds, in nm. They include S–S, C–I and S–H, and exclude hydrogen bonds."""
_MAX_LINK_LENGTH = 0.8
"""In nm. It includes coarse-grained bonds. MDTraj also bonds the ends of unmarked chains."""


class MoleculeJoiner:
    """Makes molecules whole around their first atom, along a spanning tree of ``bonds``."""

    def __init__(self, atom_count: int, bonds: ArrayLike) -> None:
        bonds = np.asarray(bonds, dtype=np.int32).reshape(-1, 2)
        roots = np.unique(_label_molecules(atom_count, bonds), return_index=True)[1]
        # One search reaches all molecules from an extra vertex that is linked to their roots.
        edges = np.vstack([bonds, np.column_stack([roots, np.full(len(roots), atom_count)])])
        order, parents = csgraph.breadth_first_order(
            _build_graph(atom_count + 1, edges), atom_count, directed=False
        )
        atoms = order[1 + len(roots) :]
        self._links = np.column_stack([atoms, parents[atoms]]).astype(np.int64)

    def join(self, frames: Frames) -> Frames:
        """Return frames with whole molecules, or ``frames`` itself if none is split."""
        if frames.box is None or not len(self._links):
            return frames
        xyz, box = np.array(frames.xyz, order="C"), np.ascontiguousarray(frames.box, dtype=float)
        # The pseudoinverse of a frame without a box is zero, which moves nothing.
        from ops_committor_xai.kernels.lattice_shifts import shift_linked_atoms  # Imports numba.

        if not shift_linked_atoms(xyz, box, np.linalg.pinv(box), self._links):
            return frames
        return Frames(xyz, frames.box, frames.topology, frames.is_periodic)


def find_links(frame: Frames) -> np.ndarray:
    """Return the topology's bonds, and close pairs within a residue for atoms that have none.

    PDB and GRO files have no bonds for ligands, lipids or virtual sites. Lengths are those of the
    first frame.
    """
    topology, box = frame.topology, frame.get_box_or_zeros()[0]
    bonds = np.array([(a.index, b.index) for a, b in topology.bonds], dtype=int).reshape(-1, 2)
    residues = np.array([atom.residue.index for atom in topology.atoms])
    is_unbonded = np.bincount(bonds.ravel(), minlength=len(residues)) == 0
    atoms = np.flatnonzero(np.isin(residues, residues[is_unbonded]))
    inverse = np.linalg.pinv(box)

    def compute_lengths(pairs: np.ndarray) -> np.ndarray:
        steps = frame.xyz[0, pairs[:, 0]] - frame.xyz[0, pairs[:, 1]]
        return np.linalg.norm(steps - np.rint(steps @ inverse) @ box, axis=1)

    bonds = bonds[compute_lengths(bonds) < _MAX_LINK_LENGTH]
    if not len(atoms) or not np.linalg.det(box):
        return bonds
    # The tree is periodic in fractional coordinates. Its last axis keeps the residues apart.
    fractional = frame.xyz[0, atoms] @ inverse % 1 % 1
    radius = min(_MAX_BOND_LENGTH * np.linalg.norm(inverse, 2), 0.9)
    tree = KDTree(np.column_stack([fractional, residues[atoms]]), boxsize=[1, 1, 1, 0])
    pairs = atoms[tree.query_pairs(radius, output_type="ndarray")]
    is_hydrogen = np.array([atom.element is md.element.hydrogen for atom in topology.atoms])
    limits = np.where(is_hydrogen[pairs].any(axis=1), _MAX_X_H_LENGTH, _MAX_BOND_LENGTH)
    return np.vstack(
        [bonds, pairs[(compute_lengths(pairs) < limits) & is_unbonded[pairs].any(axis=1)]]
    )


def _build_graph(vertex_count: int, edges: np.ndarray) -> coo_array:
    indices = tuple(edges.T.astype(np.int32))
    return coo_array((np.ones(len(edges)), indices), shape=(vertex_count, vertex_count))


def _label_molecules(atom_count: int, bonds: np.ndarray) -> np.ndarray:
    return csgraph.connected_components(_build_graph(atom_count, bonds), directed=False)[1]
