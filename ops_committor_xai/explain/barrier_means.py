"""The mean of each feature over a model's transition states, with its error."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ops_committor_xai.explain.dataset import ExplanationDataset
from ops_committor_xai.models.committor import likelihood
from ops_committor_xai.models.networks import evaluate_network
from ops_committor_xai.utils.block_series import compute_block_series_mean
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.uncertainty import compute_student_factor

_BANDWIDTH = 0.5
_MAX_ABS_Q = 3 * _BANDWIDTH
_MIN_ROWS_PER_SIDE = 5


def compute_barrier_means(
    dataset: ExplanationDataset, angle_centers: Mapping[str, float]
) -> pd.DataFrame:
    """Tabulate each feature's ``mean`` at q = 0, its ``error``, and its ``spread`` there.

    A local linear fit in q removes the bias from unequal sampling of the two sides. The error
    includes that of the surface q = 0 itself. A sine and cosine count as one angle in radians,
    within π of its entry in ``angle_centers``, or else of its circular mean.
    """
    model, q = dataset.model, likelihood.compute_q(dataset.outputs)[:, -1]
    rows = np.flatnonzero(np.abs(q) < _MAX_ABS_Q)
    if min((q[rows] < 0).sum(), (q[rows] > 0).sum()) < _MIN_ROWS_PER_SIDE:
        raise InsufficientDataError(
            f"Fewer than {_MIN_ROWS_PER_SIDE} configurations lie on each side of q = 0, within "
            f"|q| < {_MAX_ABS_Q}."
        )
    weights = _compute_kernel(q[rows])
    table = _combine_angles(dataset, rows, weights, angle_centers)
    values = table.to_numpy()
    projection = _compute_projection(q[rows])
    mean, slope = projection @ values
    residuals = values - mean - q[rows, None] * slope
    contributions = weights[:, None] * mean + weights.sum() * projection[0, :, None] * residuals
    error = compute_block_series_mean(contributions, dataset.blocks[rows], weights)[1]
    if len(model.members) > 1:
        z = dataset.get_standardized_rows(rows)
        member_means = [
            _compute_projection(likelihood.compute_q(evaluate_network(member, z))[:, -1])[0]
            @ values
            for member in model.members
        ]
        effects = getattr(model, "design_effects", None)
        variance = np.mean(np.square(member_means - mean), axis=0)
        variance *= 1 if effects is None else effects.max()
        error = np.hypot(error, np.sqrt(variance) * compute_student_factor(len(model.members)))
    spread = np.sqrt(np.average((values - mean) ** 2, axis=0, weights=weights))
    return pd.DataFrame({"mean": mean, "error": error, "spread": spread}, index=table.columns)


def _compute_kernel(q: np.ndarray) -> np.ndarray:
    return np.exp(-0.5 * (q / _BANDWIDTH) ** 2)


def _compute_projection(q: np.ndarray) -> np.ndarray:
    """Return the matrix (2, rows) that maps values to their intercept and slope at q = 0."""
    root_weights = np.sqrt(_compute_kernel(q))
    return np.linalg.pinv(np.stack([root_weights, root_weights * q], axis=1)) * root_weights


def _combine_angles(
    dataset: ExplanationDataset,
    rows: np.ndarray,
    weights: np.ndarray,
    angle_centers: Mapping[str, float],
) -> pd.DataFrame:
    columns, x = dataset.model.columns, dataset.x[rows].astype(float)
    sines, cosines = (
        {column.group: index for index, column in enumerate(columns) if column.kind == kind}
        for kind in ("sin_dihedral", "cos_dihedral")
    )
    features = {}
    for index, column in enumerate(columns):
        group = column.group
        if not (group in sines and group in cosines):
            features[column.name] = x[:, index]
        elif group not in features:
            phases = x[:, cosines[group]] + 1j * x[:, sines[group]]
            center = angle_centers.get(group, np.angle(weights @ phases))
            features[group] = center + np.angle(phases * np.exp(-1j * center))
    return pd.DataFrame(features)
