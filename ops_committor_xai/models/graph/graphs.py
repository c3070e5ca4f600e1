"""The graphs of frames: which atoms are nodes, their types, and their neighbor lists."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mdtraj as md
import numpy as np

from ops_committor_xai.frames.composition import find_solute, get_element_symbol, is_water
from ops_committor_xai.frames.equivalence import AtomEquivalence


class Graphs(NamedTuple):
    """The padded graphs of several frames. The first nodes are the centers.

    Attributes
    ----------
    types : array (frames, nodes)
        The type of each node, or 0 for padding.
    kinds : array (frames, nodes, neighbors)
        The kind of each neighbor, or 0 for padding.
    vectors : array (frames, nodes, neighbors, 3)
        The displacement from each node to each neighbor.
    senders : array (frames, centers, neighbors)
        The node index of each center's neighbors, or -1 for those that are not nodes.
    """

    types: np.ndarray
    kinds: np.ndarray
    vectors: np.ndarray
    senders: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence[Graphs]) -> Graphs:
        """Concatenate graphs, padding them to the same size."""
        joined = []
        for arrays, padding in zip(zip(*parts, strict=True), (0, 0, 0, -1), strict=True):
            shape = np.max([array.shape[1:] for array in arrays], axis=0)
            joined.append(np.full((sum(map(len, arrays)), *shape), padding, arrays[0].dtype))
            start = 0
            for array in arrays:
                joined[-1][start : start + len(array), *map(slice, array.shape[1:])] = array
                start += len(array)
        return cls(*joined)


@dataclass(frozen=True, eq=False)
class GraphLayout:
    """The atoms that a network sees. Equivalent atoms have the same type and kind.

    Attributes
    ----------
    centers : ndarray of int
        The atoms at the reaction. Their neighbors, except for hydrogens, are the other nodes.
    types : ndarray of int, shape (n_atoms,)
        The type of each atom as a node, or 0 if it is never one.
    kinds : ndarray of int, shape (n_atoms,)
        The kind of each atom as a neighbor, by element and by whether it is in water. It is 0 for
        a virtual site.
    cutoff : float
        The largest distance of a neighbor, in nm.
    """

    centers: np.ndarray
    types: np.ndarray
    kinds: np.ndarray
    cutoff: float

    @classmethod
    def from_topology(
        cls, topology: md.Topology, centers: Iterable[int], cutoff: float
    ) -> GraphLayout:
        """Lay out the graph around ``centers`` and the atoms that are equivalent to them."""
        atoms = list(topology.atoms)
        symbols = list(map(get_element_symbol, atoms))
        kinds: list[Hashable] = [
            symbol and (symbol, is_water(atom.residue))
            for atom, symbol in zip(atoms, symbols, strict=True)
        ]
        types = [
            None if symbol == "H" else kind for kind, symbol in zip(kinds, symbols, strict=True)
        ]
        equivalence, all_centers = AtomEquivalence(topology, find_solute(topology)), set()
        for center in (center for center in centers if symbols[center]):
            orbit = [atom for (atom,) in equivalence.find_orbit([center])]
            name = min(atoms[atom].name for atom in orbit)
            is_bonded = bool(equivalence.bond_graph.get(center))
            for atom in orbit:
                types[atom] = (
                    "center",
                    kinds[atom],
                    is_bonded and (atoms[center].residue.name, name),
                )
            all_centers.update(orbit)
        return cls(
            np.array(sorted(all_centers)), _encode_labels(types), _encode_labels(kinds), cutoff
        )

    def build_graphs(
        self, xyz: np.ndarray, cells: np.ndarray, dtype: type[np.floating] = np.float64
    ) -> tuple[Graphs, np.ndarray, np.ndarray]:
        """Build the graphs, and return the atom indices of their nodes and neighbors, or -1."""
        from ops_committor_xai.kernels.graph import fill_graphs

        arguments = (
            xyz,
            cells,
            np.flatnonzero(self.kinds),
            self.centers,
            self.types > 0,
            self.cutoff,
        )
        capacity = len(self.centers) + 48, 96
        while True:
            nodes = np.full((len(xyz), capacity[0]), -1)
            neighbors = np.full((len(xyz), *capacity), -1)
            vectors = np.zeros((len(xyz), *capacity, 3))
            senders = np.full((len(xyz), len(self.centers), capacity[1]), -1, np.int32)
            node_count, neighbor_count = fill_graphs(*arguments, nodes, neighbors, vectors, senders)
            if node_count <= capacity[0] and neighbor_count <= capacity[1]:
                break
            capacity = node_count, neighbor_count
        nodes, neighbors = nodes[:, :node_count], neighbors[:, :node_count, :neighbor_count]
        graphs = Graphs(
            np.append(self.types, 0).astype(np.int16)[nodes],
            np.append(self.kinds, 0).astype(np.int8)[neighbors],
            vectors[:, :node_count, :neighbor_count].astype(dtype),
            senders[:, :, :neighbor_count].copy(),
        )
        return graphs, nodes, neighbors


def _encode_labels(labels: Sequence[Hashable]) -> np.ndarray:
    """Number the distinct labels from 1, and the empty ones 0."""
    codes: dict[Hashable, int] = {}
    return np.array([codes.setdefault(label, len(codes) + 1) if label else 0 for label in labels])
