"""The base class of the descriptors of whole groups of atoms."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import mdtraj as md
import numpy as np

from ops_committor_xai.cvs.descriptor import KernelCV
from ops_committor_xai.frames.bond_paths import find_group_links


class AtomGroupsCV(KernelCV):
    """A descriptor of the disjoint ``parameters["groups"]``, whose molecules are made whole."""

    @cached_property
    def _groups(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The links, the atoms of all groups, and the size of each group."""
        groups, links = self.parameters["groups"], self.parameters["links"]
        atoms = self._validate_indices(np.concatenate(groups))
        return self._validate_indices(links).reshape(-1, 2), atoms, np.array([*map(len, groups)])

    def _gather_positions(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        from ops_committor_xai.kernels.groups import gather_whole_positions

        return gather_whole_positions(xyz, cells, *self._groups[:2])

    def _compute_centers(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Compute the centroids (frames, groups, 3)."""
        _, atoms, sizes = self._groups
        if len(atoms) == len(sizes):
            return xyz.take(atoms, axis=1).astype(float)
        sums = np.add.reduceat(self._gather_positions(xyz, cells), np.cumsum(sizes) - sizes, axis=1)
        return np.ascontiguousarray(sums / sizes[:, None])

    def _add_center_gradient(self, center_gradient: np.ndarray, gradient: np.ndarray) -> None:
        _, atoms, sizes = self._groups
        gradient[:, atoms] += (center_gradient / sizes[:, None]).repeat(sizes, axis=1)


def define_groups(topology: md.Topology, groups: list[list[int]]) -> dict[str, Any]:
    """Return the parameters of an `AtomGroupsCV`."""
    return {"groups": groups, "links": find_group_links(topology, groups)}


def build_pair_legs(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the pairs, ``is_whole`` and links that make a kernel use minimum images."""
    pairs = np.ascontiguousarray(pairs, np.int64).reshape(-1, 2)
    return pairs, np.zeros((len(pairs), 1), bool), np.empty((0, 2), np.int64)
