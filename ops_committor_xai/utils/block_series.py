"""Means over blocks that may be correlated with their neighbors, such as the paths of one chain."""

from __future__ import annotations

import numpy as np

from ops_committor_xai.utils.uncertainty import (
    Estimate,
    compute_series_mean,
    make_estimate,
    sum_by_label,
)


def compute_block_series_mean(
    values: np.ndarray, blocks: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Compute Σ values / Σ weights and its error, with the blocks in ascending order of label."""
    weights = np.ones(len(values)) if weights is None else weights
    return compute_series_mean(sum_by_label(values, blocks), None, sum_by_label(weights, blocks))


def estimate_series_ratio(
    numerators: np.ndarray, denominators: np.ndarray, blocks: np.ndarray
) -> Estimate:
    """Estimate Σ numerators / Σ denominators, as `compute_block_series_mean` does."""
    return make_estimate(*compute_block_series_mean(numerators, blocks, denominators))
