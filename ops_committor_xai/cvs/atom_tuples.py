"""The base class of the descriptors of fixed atom tuples: distances, angles and dihedrals."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ops_committor_xai.cvs.descriptor import KernelCV
from ops_committor_xai.frames.bond_paths import trace_links


class AtomTuplesCV(KernelCV):
    """A descriptor of the vectors, or legs, between consecutive atoms of tuples.

    The legs in ``parameters["whole_legs"]`` are those of the whole molecule, and all others are
    minimum images. Definitions of version 1 have no whole legs.
    """

    def _build_legs(self, tuples: Any, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the kernel's atoms (terms, size), ``is_whole`` (terms, size - 1) and links."""
        atoms = self._validate_indices(tuples).reshape(-1, size)
        whole_legs = set(map(frozenset, self.parameters.get("whole_legs", ())))
        is_whole = np.zeros((len(atoms), size - 1), bool)
        linked_atoms: list[int] = []
        if whole_legs:
            for row, term in enumerate(atoms.tolist()):
                for column, leg in enumerate(itertools.pairwise(term)):
                    if frozenset(leg) in whole_legs:
                        is_whole[row, column] = True
                        linked_atoms += leg
        links = trace_links(dict(self.parameters.get("links", ())), linked_atoms)
        return atoms, is_whole, self._validate_indices(links).reshape(-1, 2)
