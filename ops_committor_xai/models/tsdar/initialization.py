"""Initialization of the states from slow coordinates.

From random weights, a softmax often converges with two basins in one state. Unbounded outputs have
no such local minimum, and their slow combinations map the metastable states to the vertices of a
simplex (Deuflhard and Weber's PCCA+). Training therefore starts from those vertices.
"""

from __future__ import annotations

import numpy as np
import torch
from scipy.linalg import eigh
from torch import nn

_LOGIT_SCALE = 3.0
_K_MEDIANS_ITERATIONS = 6


def initialize_state_logits(
    layer: nn.Linear, instantaneous: np.ndarray, lagged: np.ndarray
) -> float:
    """Recombine the C outputs of ``layer`` into logits that each favor one state.

    ``instantaneous`` and ``lagged`` are its current outputs on time-lagged pairs. Returns the
    spectral gap: the fastest resolved timescale divided by the slowest unresolved one.
    """
    n_states = instantaneous.shape[1]
    mean = instantaneous.mean(axis=0)
    instantaneous, lagged = instantaneous - mean, lagged - mean
    covariance = (instantaneous.T @ instantaneous + lagged.T @ lagged) / len(instantaneous)
    lagged_covariance = (instantaneous.T @ lagged + lagged.T @ instantaneous) / len(instantaneous)
    ridge = (1e-9 * covariance.trace() + 1e-30) * np.eye(n_states)
    eigenvalues, eigenvectors = eigh(lagged_covariance, covariance + ridge)
    slow_modes = eigenvectors[:, 1:]
    vertices = np.hstack(
        [_find_cluster_centers(instantaneous @ slow_modes), np.ones((n_states, 1))]
    )
    barycentric = _LOGIT_SCALE * np.linalg.pinv(vertices)
    mixing = torch.from_numpy(slow_modes @ barycentric[:-1])
    with torch.no_grad():
        layer.weight.copy_(mixing.T @ layer.weight.double())
        centered_bias = layer.bias.double() - torch.from_numpy(mean)
        layer.bias.copy_(centered_bias @ mixing + torch.from_numpy(barycentric[-1]))
    unresolved_log_eigenvalue, resolved_log_eigenvalue = np.log(
        eigenvalues[:2].clip(1e-3, 1 - 1e-9)
    )
    return float(unresolved_log_eigenvalue / resolved_log_eigenvalue)


def _find_cluster_centers(points: np.ndarray) -> np.ndarray:
    """Find cluster centers by k-medians, starting from the simplex's outermost points."""
    vertex_indices = [np.square(points).sum(axis=1).argmax()]
    residuals = points - points[vertex_indices[0]]
    for _ in range(points.shape[1]):
        vertex_indices.append(np.square(residuals).sum(axis=1).argmax())
        edge = residuals[vertex_indices[-1]]
        residuals = residuals - np.outer(residuals @ edge, edge) / (edge @ edge + 1e-30)
    centers = points[vertex_indices]
    for _ in range(_K_MEDIANS_ITERATIONS):
        nearest = (points @ centers.T - np.square(centers).sum(axis=1) / 2).argmax(axis=1)
        for state in np.unique(nearest):
            centers[state] = np.median(points[nearest == state], axis=0)
    return centers
