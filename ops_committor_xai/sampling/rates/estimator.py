"""MBAR over the ensembles of excursions that start in one state.

Path i has the count c_i and the bias S_ik in ensemble k. With g_k = ln(N_k / Z_k), its weight is
proportional to c_i / Σ_k exp(g_k) S_ik. The responsibilities R_ik are the normalized terms of that
sum, and g solves Σ_i c_i R_ik = N_k. Changes of the counts are treated to first order, which gives
replicates and influences without solving again.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ops_committor_xai.data.excursions import FREE, Excursions

_MAX_ITERATIONS = 200
_MAX_NEWTON_STEP = 8.0
_MIN_STEP_FRACTION = 1e-4
_TOLERANCE = 1e-7
"""Tolerance of each ensemble's total responsibility, relative to its count."""
_MIN_CURVATURE = 1e-9
"""Keeps the Hessian invertible when an ensemble overlaps no other."""


def compute_counts(excursions: Excursions, state: int) -> np.ndarray:
    """Compute how often each row counts as a path from ``state``."""
    rows = excursions.rows
    is_from_state = (rows["start"] == state).astype(float)
    if excursions.is_two_way:
        both_directions = (is_from_state + (rows["end"] == state)) / 2
        is_from_state = np.where(rows["ensemble"] == FREE, is_from_state, both_directions)
    return rows["count"] * is_from_state * excursions.is_complete


class StateEnsemble:
    """The equilibrium ensemble of the excursions from one state, which needs a free excursion.

    Attributes
    ----------
    indices : ndarray of int
        The rows that are paths from the state. The other arrays have one entry for each.
    weights : ndarray
        Equilibrium probabilities, which sum to 1.
    targets : ndarray of int
        The state in which each path ends.
    """

    def __init__(self, excursions: Excursions, state: int) -> None:
        counts = compute_counts(excursions, state)
        self.indices = np.flatnonzero(counts)
        rows, self._counts = excursions.rows[self.indices], counts[self.indices]
        self.targets = np.where(rows["start"] == state, rows["end"], rows["start"])
        ensembles, self._columns = np.unique(rows["ensemble"], return_inverse=True)
        sums = excursions.sums[np.ix_(self.indices, ensembles)].astype(float)
        factors = _solve_factors(sums, self._counts, np.bincount(self._columns, self._counts))
        denominators = sums @ factors
        self._responsibilities = sums * factors / denominators[:, None]
        self.weights = self._counts / denominators
        self.weights /= self.weights.sum()

    def compute_replicates(self, multiplicities: np.ndarray) -> np.ndarray:
        """Compute `weights` for each row of ``multiplicities``, which are close to 1."""
        shifts = -((multiplicities - 1) * self._counts) @ self._residuals @ self._inverse_hessian
        shifts = shifts.clip(-_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)
        weights = multiplicities * self.weights / (np.exp(shifts) @ self._responsibilities.T)
        return weights / weights.sum(axis=1, keepdims=True)

    def compute_influences(self, gradient: np.ndarray) -> np.ndarray:
        """Convert derivatives by each ln(weight) to total derivatives by each ln(count)."""
        gradient = gradient - self.weights * gradient.sum()
        response = self._inverse_hessian @ (gradient @ self._responsibilities)
        return gradient + self._counts * (self._residuals @ response)

    @cached_property
    def _residuals(self) -> np.ndarray:
        residuals = self._responsibilities.copy()
        residuals[np.arange(len(residuals)), self._columns] -= 1
        return residuals

    @cached_property
    def _inverse_hessian(self) -> np.ndarray:
        return _invert_hessian(self._responsibilities, self._counts)


def _invert_hessian(responsibilities: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Invert the Hessian by g, with g of the first ensemble held constant."""
    overlap = (responsibilities.T * counts) @ responsibilities
    np.fill_diagonal(overlap, 0)
    hessian = np.diag(overlap.sum(axis=1) + _MIN_CURVATURE) - overlap
    inverse = np.zeros_like(hessian)
    inverse[1:, 1:] = np.linalg.inv(hessian[1:, 1:])
    return inverse


def _solve_factors(sums: np.ndarray, counts: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return exp(g) at the minimum of the convex MBAR objective, by damped Newton steps."""

    def compute_objective(log_factors: np.ndarray) -> float:
        return counts @ np.log(sums @ np.exp(log_factors)) - totals @ log_factors

    log_factors = np.zeros(len(totals))
    for _ in range(_MAX_ITERATIONS):
        # A self-consistent step also moves an ensemble whose curvature is still negligible.
        log_factors = np.log(totals / ((counts / (sums @ np.exp(log_factors))) @ sums))
        log_factors -= log_factors[0]
        responsibilities = sums * np.exp(log_factors)
        responsibilities /= responsibilities.sum(axis=1, keepdims=True)
        gradient = counts @ responsibilities - totals
        if np.abs(gradient / totals).max() < _TOLERANCE:
            break
        step = -_invert_hessian(responsibilities, counts) @ gradient
        fraction = _MAX_NEWTON_STEP / max(np.abs(step).max(), _MAX_NEWTON_STEP)
        objective, min_fraction = compute_objective(log_factors), fraction * _MIN_STEP_FRACTION
        while fraction > min_fraction:
            if compute_objective(log_factors + fraction * step) <= objective:
                log_factors = log_factors + fraction * step
                break
            fraction /= 4
    return np.exp(log_factors)
