"""Forward selection among many strongly correlated columns, by averages of the best ones.

With few shots, the best single column is mostly the luckiest one. An average of the columns that
predict nearly as well has less variance, and costs one weight.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special

_MAX_COMBINATIONS = 12
_MAX_COLUMNS_PER_COMBINATION = 48
# A column's weight in an average falls by a factor of e for this loss in log-evidence, or else for
# this fraction of the best column's gain. A column without any gain is then below the minimum.
_MAX_EVIDENCE_SCALE, _GAIN_FRACTION = 30.0, 0.3
_MIN_WEIGHT = 0.05
# The score test ranks columns poorly if their effect is large, so the leading ones are fitted.
_FITTED_COLUMNS_FIRST, _FITTED_COLUMNS_LATER = 96, 32
_PRIOR_VARIANCE = 9.0


class _LogisticFit(NamedTuple):
    weights: np.ndarray
    precision: np.ndarray
    log_evidence: float


def select_combinations(z: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Select sparse combinations of the standardized columns ``z`` that predict ``counts``.

    Return their weights, with shape (n_columns, n_combinations). Each has unit variance. With more
    than two states, each state is predicted against the others.
    """
    states = range(counts.shape[1]) if counts.shape[1] > 2 else [1]
    z, totals = z.astype(float), counts.sum(axis=1)
    return np.hstack([_select_for_state(z, counts[:, state], totals) for state in states])


def _select_for_state(z: np.ndarray, successes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    design = np.ones((len(z), 1))
    combinations: list[np.ndarray] = []
    fit = _fit_logistic(design, successes, totals, np.zeros(1))
    while len(combinations) < _MAX_COMBINATIONS:
        p = special.expit(design @ fit.weights)
        variance = totals * p * (1 - p)
        overlap = (design.T * variance) @ z
        information = np.einsum("i,ij,ij->j", variance, z, z)
        information -= (overlap * np.linalg.solve(fit.precision, overlap)).sum(axis=0)
        scores = ((successes - totals * p) @ z) ** 2 / (information + 1)
        fitted_count = _FITTED_COLUMNS_LATER if combinations else _FITTED_COLUMNS_FIRST
        columns = np.argsort(-scores, kind="stable")[:fitted_count]
        start = np.append(fit.weights, 0)
        trials = [
            _fit_logistic(np.column_stack([design, z[:, column]]), successes, totals, start)
            for column in columns
        ]
        gains = np.array([trial.log_evidence for trial in trials]) - fit.log_evidence
        # The prior probability of a further column is divided among all columns.
        if combinations and gains.max() < np.log(z.shape[1]):
            break
        scale = np.clip(_GAIN_FRACTION * gains.max(), 1.0, _MAX_EVIDENCE_SCALE)
        weights = np.exp((gains - gains.max()) / scale)
        weights[np.argsort(-gains, kind="stable")[_MAX_COLUMNS_PER_COMBINATION:]] = 0
        weights[weights < _MIN_WEIGHT] = 0
        combination = np.zeros(z.shape[1])
        combination[columns] = weights * np.sign([trial.weights[-1] for trial in trials])
        combinations.append(combination / ((z @ combination).std() or 1.0))
        design = np.column_stack([design, z @ combinations[-1]])
        fit = _fit_logistic(design, successes, totals, start)
    return np.transpose(combinations)


def _fit_logistic(
    design: np.ndarray, successes: np.ndarray, totals: np.ndarray, weights: np.ndarray
) -> _LogisticFit:
    """Fit by Newton's method from ``weights``, with the evidence in Laplace's approximation."""
    prior_precision = np.eye(len(weights)) / _PRIOR_VARIANCE
    for _ in range(30):
        p = special.expit(design @ weights)
        precision = (design.T * (totals * p * (1 - p))) @ design + prior_precision
        gradient = (successes - totals * p) @ design - prior_precision @ weights
        step = np.linalg.solve(precision, gradient)
        step_size = np.abs(step).max()
        weights = weights + step / max(step_size / 2, 1.0)
        if step_size < 1e-3:
            break
    logits = design @ weights
    log_likelihood = successes @ logits - totals @ np.logaddexp(0, logits)
    occam = weights @ prior_precision @ weights + np.linalg.slogdet(_PRIOR_VARIANCE * precision)[1]
    return _LogisticFit(weights, precision, float(log_likelihood - occam / 2))
