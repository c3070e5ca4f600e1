"""MDTraj's geometry kernels without input validation, for states tested at every frame."""

from __future__ import annotations

from collections.abc import Callable

import mdtraj as md
import numpy as np
import openpathsampling as paths
from mdtraj.geometry import _geometry

_KERNELS = {
    md.compute_distances: ("atom_pairs", 2, _geometry._dist_mic),
    md.compute_angles: ("angle_indices", 3, _geometry._angle_mic),
    md.compute_dihedrals: ("indices", 4, _geometry._dihedral_mic),
}


def build_direct_kernel(
    cv: paths.CollectiveVariable, n_atoms: int
) -> Callable[[np.ndarray, np.ndarray], np.ndarray] | None:
    """Build a function of positions and boxes that equals ``cv``, or None if unsupported.

    It supports one distance, angle or dihedral, and saves MDTraj's overhead of 0.3 ms per call.
    """
    if type(cv) is not paths.MDTrajFunctionCV or cv.f not in _KERNELS:
        return None
    keyword, atoms_per_term, kernel = _KERNELS[cv.f]
    if cv.kwargs.keys() - {"periodic"} != {keyword} or not cv.kwargs.get("periodic", True):
        return None
    atoms = np.array(cv.kwargs[keyword], dtype=np.int32)
    if atoms.shape != (1, atoms_per_term) or atoms.min() < 0 or atoms.max() >= n_atoms:
        return None
    local_indices = np.arange(atoms_per_term, dtype=np.int32)[None]

    def evaluate(xyz: np.ndarray, box: np.ndarray) -> np.ndarray:
        values = np.empty((len(xyz), 1), dtype=np.float32)
        is_rectangular = np.count_nonzero(box) == 3 * len(box)
        columns = box.swapaxes(1, 2).astype(np.float32, order="C")
        kernel(
            xyz[:, atoms[0]].astype(np.float32, order="C"),
            local_indices,
            columns,
            values,
            is_rectangular,
        )
        return values

    return evaluate
