"""Nonparametric smoothing of values over one or two coordinates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

_ROWS_PER_CHUNK = 2000


@dataclass(frozen=True, eq=False)
class Smoothed:
    """Smoothed ``values`` on a ``grid``, with the kernel-weighted point count as ``support``."""

    grid: tuple[np.ndarray, ...]
    values: np.ndarray
    support: np.ndarray

    def mask_unsupported(self, min_support: float) -> np.ndarray:
        """Return the values, with NaN where the support is below ``min_support``."""
        return np.where(self.support >= min_support, self.values, np.nan)


def fit_local_linear(points: np.ndarray, values: np.ndarray, n_ticks: int) -> Smoothed:
    """Fit a linear function at each node of a grid over ``points``, of shape (rows, 1 or 2).

    The kernel is Gaussian, with the bandwidth of Scott's rule. Unlike a local mean, the fit has no
    boundary bias.
    """
    grid = tuple(np.linspace(axis.min(), axis.max(), n_ticks) for axis in points.T)
    bandwidths = points.std(axis=0) * len(points) ** (-1 / 6) + 1e-30
    chunks = (
        slice(start, start + _ROWS_PER_CHUNK) for start in range(0, len(points), _ROWS_PER_CHUNK)
    )
    sums: Any = sum(
        _compute_normal_equations(points[rows], values[rows], grid, bandwidths) for rows in chunks
    )
    sums = np.moveaxis(sums, (0, 1), (-2, -1))
    normal, target = sums[..., :-1], sums[..., -1:]
    fit = np.linalg.solve(normal + np.diag([1e-9] + [0.01] * len(grid)), target)
    return Smoothed(grid, fit[..., 0, 0], normal[..., 0, 0])


def _compute_normal_equations(
    points: np.ndarray, values: np.ndarray, grid: tuple[np.ndarray, ...], bandwidths: np.ndarray
) -> np.ndarray:
    """Compute the normal equations, of shape ``(terms, terms + 1, *grid)``, right side last."""
    offsets = [
        (p - ticks[:, None]) / w for p, ticks, w in zip(points.T, grid, bandwidths, strict=True)
    ]
    kernels = [np.exp(-(offset**2) / 2) for offset in offsets]

    def compute_moment(powers: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """Sum kernel × offsets^powers × factor as a matrix product: the kernel is separable."""
        first, *second = (k * d**n for k, d, n in zip(kernels, offsets, powers, strict=True))
        return (first * factor) @ second[0].T if second else first @ factor

    terms, ones = np.eye(len(grid) + 1, dtype=int)[:, 1:], np.ones(len(points))
    return np.array(
        [[*(compute_moment(a + b, ones) for b in terms), compute_moment(a, values)] for a in terms]
    )
