"""LIME: a linear fit to the model in the neighborhood of each sample."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from scipy import linalg

from ops_committor_xai.explain.grouping import Grouping
from ops_committor_xai.explain.shapley import RowEstimate


def check_lime_options(n_players: int, n_samples: int | None = None, width: float = 0.5) -> None:
    """Raise ValueError if the options cannot give a least-squares fit."""
    if n_samples is not None and n_samples // 2 <= n_players:
        raise ValueError(
            f"n_samples={n_samples} is too small to fit {n_players} players. Pass at least "
            f"{2 * n_players + 2}, or reduce the player count with by=."
        )
    if not width > 0:
        raise ValueError(f"width={width} must be positive.")


def compute_lime_values(
    function: Callable[[np.ndarray], np.ndarray],
    z: np.ndarray,
    background: np.ndarray,
    players: Grouping,
    *,
    rng: np.random.Generator,
    n_samples: int | None = None,
    width: float = 0.5,
) -> Iterator[RowEstimate]:
    """Yield each row's fitted slopes, per step of a player from the background mean to the row.

    Each player is displaced along its step by a Gaussian fraction with standard deviation
    ``width``. Sampling from the proximity kernel is equivalent to weighting by it, and wastes no
    samples. Antithetic pairs remove the curvature from the noise. All rows use the same samples, so
    the least-squares problem is factorized once.
    """
    n_players, reference = len(players), background.mean(axis=0)
    n_pairs = max(500, 2 * n_players) if n_samples is None else n_samples // 2
    fractions = np.float32(width) * rng.standard_normal((n_pairs, n_players), dtype=np.float32)
    inverse = linalg.inv(fractions.T @ fractions).astype(float)
    displacements = np.ascontiguousarray(fractions[:, players.index])
    points = np.empty((2, *displacements.shape), dtype=np.float32)
    for row in z:
        np.multiply(displacements, row - reference, out=points[1])
        np.add(row, points[1], out=points[0])
        np.subtract(row, points[1], out=points[1])
        forward_outputs, backward_outputs = np.split(function(points.reshape(-1, len(row))), 2)
        differences = ((forward_outputs - backward_outputs) / 2).astype(np.float32)
        slopes = inverse @ (fractions.T @ differences)
        residuals = differences - fractions @ slopes.astype(np.float32)
        residual_variance = np.sum(residuals**2, axis=0) / (n_pairs - n_players)
        yield slopes, np.sqrt(np.outer(np.diag(inverse), residual_variance))
