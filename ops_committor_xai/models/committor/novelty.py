"""Detection of frames that lie outside the training data, and lookup of training rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import nn

from ops_committor_xai.models.scaling import Scaler

_RANGE_MARGIN = 0.25
_DISTANCE_MARGIN = 1.25
_FINGERPRINT_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Domain:
    """The region of feature space that the training data cover.

    A frame is outside if a feature is out of range, or if the frame is far from every reference
    row. Distance is measured with uniform weights and also with weights from the model's
    gradient, since many irrelevant inputs would mask a displacement along the few relevant ones.

    Attributes
    ----------
    low, high : ndarray, shape (n_columns,)
        Training range of each raw feature, widened by a quarter on either side.
    metrics : ndarray, shape (2, n_columns)
        Weights of the standardized inputs in each distance.
    limits : ndarray, shape (2,)
        The 99.5th percentile of each distance over the training rows, plus a margin.
    """

    low: np.ndarray
    high: np.ndarray
    metrics: np.ndarray
    limits: np.ndarray

    @classmethod
    def fit(
        cls, x: np.ndarray, scaler: Scaler, network: nn.Module, reference: np.ndarray
    ) -> Domain:
        """Fit the domain of the training rows ``x``, of which ``reference`` is a sample."""
        extrema = np.array([x.min(axis=0), x.max(axis=0)], dtype=float)
        low, high = scaler(extrema).astype(float)
        margin = _RANGE_MARGIN * (high - low)
        low, high = scaler.inverse(np.array([low - margin, high + margin]))
        tolerance = (scaler.gain == 0) * (
            extrema[1] - extrema[0] + 1e-4 * np.abs(extrema[1]) + 1e-6
        )
        low, high = (
            np.minimum(low, extrema[0] - tolerance),
            np.maximum(high, extrema[1] + tolerance),
        )

        z = scaler(reference)
        metrics = np.array(
            [np.ones(z.shape[1]), _compute_sensitivity(network, z)], dtype=np.float32
        )
        sample = scaler(x[:: -(-len(x) // 1000)])
        # The nearest reference row may be the row itself, so use the second nearest.
        distances = [_compute_neighbor_distances(sample, z, metric, 1) for metric in metrics]
        limits = _DISTANCE_MARGIN * np.quantile(distances, 0.995, axis=1) + 0.1
        return cls(low, high, metrics, limits)

    def is_outside(self, x: np.ndarray, scaler: Scaler, reference: np.ndarray) -> np.ndarray:
        """Return whether each row of the raw features ``x`` lies outside the domain."""
        z_reference = scaler(reference)

        def is_far(z: np.ndarray) -> np.ndarray:
            return np.any(
                [_compute_neighbor_distances(z, z_reference, metric, 0) for metric in self.metrics]
                > self.limits[:, None],
                0,
            )

        return ((x < self.low) | (x > self.high)).any(axis=1) | scaler.apply_in_chunks(is_far, x)


def compute_fingerprints(x: np.ndarray, scaler: Scaler) -> np.ndarray:
    """Compute three fixed projections of each row, which are insensitive to round-off."""
    directions = np.sin(np.outer(np.arange(1, x.shape[1] + 1) ** 2, [1.0, 2.1, 3.7]))
    directions = (directions / np.linalg.norm(directions, axis=0)).astype(np.float32)
    return scaler.apply_in_chunks(lambda z: z @ directions, x)


def find_rows(queries: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Find the index of each fingerprint of ``queries`` in ``reference``, or -1 if absent."""
    distance, rows = KDTree(reference).query(queries, distance_upper_bound=_FINGERPRINT_TOLERANCE)
    rows = np.where(np.isfinite(distance), rows, -1)
    # Duplicate rows keep their own index if the query is in the order of the training data.
    row_count = min(len(queries), len(reference))
    aligned_rows = np.flatnonzero(
        np.linalg.norm(queries[:row_count] - reference[:row_count], axis=1) < _FINGERPRINT_TOLERANCE
    )
    rows[aligned_rows] = aligned_rows
    return rows


def _compute_sensitivity(network: nn.Module, z: np.ndarray) -> np.ndarray:
    """Compute the RMS gradient with respect to each input, normalized to unit length."""
    with torch.enable_grad():
        inputs = torch.from_numpy(z).requires_grad_()
        gradients = [
            torch.autograd.grad(output.sum(), inputs, retain_graph=True)[0].numpy()
            for output in network(inputs).reshape(len(z), -1).T
        ]
    rms_gradient = np.sqrt(np.mean(np.square(gradients), axis=(0, 1)))
    return rms_gradient / (np.linalg.norm(rms_gradient) + 1e-30)


def _compute_neighbor_distances(
    z: np.ndarray, reference: np.ndarray, metric: np.ndarray, skip: int
) -> np.ndarray:
    """Compute each row's distance to the nearest reference row, skipping the ``skip`` nearest."""
    z, reference = z * metric, reference * metric
    squares = (-2 * reference) @ z.T
    squares += np.einsum("ij,ij->i", reference, reference)[:, None]
    nearest = np.partition(squares, skip, axis=0)[skip] if skip else squares.min(axis=0)
    return np.sqrt(np.maximum(nearest + np.einsum("ij,ij->i", z, z), 0))
