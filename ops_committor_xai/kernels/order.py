"""Orientational order of a few neighbors about a center."""

from __future__ import annotations

import numpy as np
from scipy.special import eval_legendre

_SIX_PAIRS = np.triu_indices(4, 1)


def compute_steinhardt_order(vectors: np.ndarray, degree: int) -> np.ndarray:
    """Compute q_l of neighbors given as (..., neighbors, 4): x, y, z and distance.

    By the addition theorem, q_l² is the mean of P_l(cos θ_jk) over all j and k, so no spherical
    harmonic is needed.
    """
    return np.sqrt(
        np.maximum(eval_legendre(degree, _compute_cosines(vectors)).mean(axis=(-2, -1)), 0)
    )


def compute_tetrahedral_order(vectors: np.ndarray) -> np.ndarray:
    """Compute 1 - 3/8 Σ (cos θ_jk + 1/3)² over the six pairs of neighbors, of shape (..., 4, 4)."""
    j, k = _SIX_PAIRS
    return 1 - 3 / 8 * ((_compute_cosines(vectors)[..., j, k] + 1 / 3) ** 2).sum(axis=-1)


def compute_angles_to_axis(vectors: np.ndarray, axis: np.ndarray) -> np.ndarray:
    """Compute the angles of `vectors` (frames, neighbors, 4) to `axis` (frames, 1, 4)."""
    a, b = vectors[..., :3], axis[..., :3]
    return np.arctan2(np.linalg.norm(np.cross(a, b), axis=-1), (a * b).sum(axis=-1))


def _compute_cosines(vectors: np.ndarray) -> np.ndarray:
    directions = vectors[..., :3] / vectors[..., 3:]
    return directions @ np.swapaxes(directions, -2, -1)
