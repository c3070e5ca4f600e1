"""Dividing a batch of shots among configurations."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ops_committor_xai.models.networks import evaluate_network

if TYPE_CHECKING:
    from ops_committor_xai.models.committor.model import CommittorModel


def allocate_evenly(completed_counts: np.ndarray, shot_count: int) -> np.ndarray:
    """Allocate ``shot_count`` shots, to the configurations with the fewest shots first."""
    level = (completed_counts.sum() + shot_count) // len(completed_counts) + 1
    while np.maximum(level - completed_counts, 0).sum() > shot_count:
        level -= 1
    added = np.maximum(level - completed_counts, 0)
    added[np.flatnonzero(completed_counts + added == level)[: shot_count - added.sum()]] += 1
    return added


def allocate_proportionally(
    weights: np.ndarray, shot_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Allocate ``shot_count`` shots in proportion to ``weights``, by systematic sampling."""
    edges = np.floor(shot_count * np.cumsum(weights) / weights.sum() + rng.random()).clip(
        max=shot_count
    )
    edges[-1] = shot_count
    return np.diff(edges, prepend=0).astype(int)


def estimate_error_reduction(model: CommittorModel, x: np.ndarray) -> np.ndarray:
    """Estimate how much one shot from each row lowers the mean squared error over all rows.

    An outcome y at row i moves the prediction p at row j by cov(p_j, p_i) / var(y), which removes
    cov(p_j, p_i)² / var(y) from its variance. With the deviations D (draws, rows) of posterior
    draws, the sum over j is D_i · (D Dᵀ) D_i, so no matrix of rows by rows is needed.
    """
    z = model.scaler(x)
    draws = np.exp(
        [model.compute_log_probabilities(evaluate_network(member, z)) for member in model.members]
    )
    p = draws.mean(axis=0)
    deviations = (draws - p).reshape(len(draws), -1) / np.sqrt(len(draws))
    squares = (deviations * (deviations @ deviations.T @ deviations)).sum(axis=0).reshape(p.shape)
    return (squares / np.maximum(p, 1e-9)).sum(axis=1) / len(x)
