"""Cross-validated monotone calibration of a scalar coordinate against shot outcomes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special
from sklearn.isotonic import IsotonicRegression

from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.models.committor.validation import Validation
from ops_committor_xai.utils.splits import split_blocks

_MAX_FOLDS = 10
_SEGMENT_COUNTS = (1, 2, 4, 8)

type _Calibration = Callable[[np.ndarray], np.ndarray]


def monotone_validation(
    data: CommittorData, values: ArrayLike, name: str = "coordinate", seed: int | None = 0
) -> Validation:
    """Validate a scalar coordinate under its best monotone mapping to the committor.

    The candidate mappings are isotonic regression and piecewise linear logits with 1, 2, 4 or 8
    segments, each cross-validated over ten folds of blocks. The one with the lowest held-out loss
    is selected. This selection slightly favors the coordinate, so it is a conservative baseline
    for a trained model.

    Parameters
    ----------
    data : CommittorData
        Shot outcomes for two states.
    values : array_like, shape (n_configurations,)
        Value of the coordinate for each configuration, in any unit.
    name : str
        Label of the coordinate in tables and plots.
    seed : int or None
        Seed of the assignment of blocks to folds.

    Returns
    -------
    Validation
        Held-out predictions of the selected mapping.

    Raises
    ------
    ValueError
        If ``data`` does not have two states, or ``values`` has the wrong shape or is not finite.
    InsufficientDataError
        If all shots belong to one block.
    """
    x = np.asarray(values, dtype=float)
    if len(data.state_names) != 2:
        raise ValueError(f"data must have exactly 2 states, got {list(data.state_names)}.")
    if x.shape != (len(data),) or not np.isfinite(x).all():
        raise ValueError(
            f"values must have one finite value for each of the {len(data)} configurations, got "
            f"shape {x.shape} with {np.count_nonzero(~np.isfinite(x))} non-finite value(s)."
        )
    rows = np.flatnonzero(data.counts.any(axis=1))
    x, counts, blocks = x[rows], data.counts[rows], data.blocks[rows]
    residuals = counts[:, 1] - counts.sum(axis=1) * counts[:, 1].sum() / counts.sum()
    x = x if x @ residuals >= 0 else -x
    folds = split_blocks(blocks, [1] * np.clip(len(np.unique(blocks)), 2, _MAX_FOLDS), seed)
    fit_functions: list[Callable[..., _Calibration]] = [
        partial(_fit_piecewise_linear, n_segments=n) for n in _SEGMENT_COUNTS
    ]
    fit_functions.append(_fit_isotonic)
    candidates = []
    for fit_function in fit_functions:
        logits = np.empty(len(rows))
        for fold in folds:
            logits[fold] = fit_function(np.delete(x, fold), np.delete(counts, fold, axis=0))(
                x[fold]
            )
        candidates.append(Validation.from_outputs(data, rows, logits[:, None] / 2))
    return replace(min(candidates, key=lambda candidate: candidate.loss.value), name=name)


def _fit_isotonic(x: np.ndarray, counts: np.ndarray) -> _Calibration:
    shots = counts.sum(axis=1)
    # A prediction of exactly 0 or 1 could give an infinite held-out loss.
    margin = 1 / np.sqrt(shots.sum() + 4) / 4
    regression = IsotonicRegression(y_min=margin, y_max=1 - margin, out_of_bounds="clip")
    regression.fit(x, counts[:, 1] / shots, sample_weight=shots)
    return lambda values: special.logit(regression.predict(values))


def _fit_piecewise_linear(x: np.ndarray, counts: np.ndarray, n_segments: int) -> _Calibration:
    knots = np.unique(np.quantile(x, np.linspace(0, 1, n_segments + 1)))

    def build_design_matrix(values: np.ndarray) -> np.ndarray:
        ramps = np.clip((values[:, None] - knots[:-1]) / np.diff(knots), 0, 1)
        return np.column_stack([np.ones(len(values)), ramps - 0.5])

    design, shots = build_design_matrix(x), counts.sum(axis=1)

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ weights
        value = shots @ np.logaddexp(0, logits) - counts[:, 1] @ logits
        return value, (shots * special.expit(logits) - counts[:, 1]) @ design

    bounds = [(None, None), *[(0, 30)] * (len(knots) - 1)]
    weights = optimize.minimize(compute_loss, np.zeros(len(knots)), jac=True, bounds=bounds).x
    return lambda values: build_design_matrix(values) @ weights
