"""Conversion of attributions to a ``shap.Explanation``, with accuracy checks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ops_committor_xai.explain.attributor import Attributor
from ops_committor_xai.explain.grouping import Grouping, compute_group_values
from ops_committor_xai.utils.progress import emit_warning

if TYPE_CHECKING:
    from shap import Explanation


def build_explanation(
    attributor: Attributor, method: str, x: np.ndarray, units: Grouping, options: dict[str, Any]
) -> Explanation:
    """Compute one method's attributions of the raw features ``x``."""
    from shap import Explanation  # Imported lazily: it takes seconds to load.

    model = attributor.model
    values, errors = attributor(method, model.scaler(x), units, **options)
    base = np.tile(attributor.compute_base_values(method), (len(x), 1))
    if method == "lrp" and options["epsilon"] < 1e-6:
        _check_conservation(values.sum(axis=1), model.compute_outputs(x) - base)
    if method == "shap":
        _check_precision(values, errors)
    is_multi_output = len(model.output_names) > 1
    outputs = slice(None) if is_multi_output else 0
    return Explanation(
        values[..., outputs],
        base_values=base[..., outputs],
        data=compute_group_values(x, model.columns, units, model.background),
        feature_names=list(units.names),
        output_names=list(model.output_names) if is_multi_output else None,
        error_std=errors[..., outputs],
    )


def _check_conservation(total: np.ndarray, expected: np.ndarray) -> None:
    deficit = np.linalg.norm(total - expected)
    if deficit > 0.01 * np.linalg.norm(expected) + 1e-4 * expected.size**0.5:
        emit_warning(
            f"LRP lost {deficit / np.linalg.norm(expected):.0%} of the relevance, because the "
            "network uses an operation that has no propagation rule. Use method='shap'."
        )


def _check_precision(values: np.ndarray, errors: np.ndarray) -> None:
    size, error = np.linalg.norm(values), np.linalg.norm(errors)
    if error > 0.15 * size + 1e-5:
        emit_warning(
            f"The Shapley values have a relative standard error of {error / size:.0%} (see "
            "error_std). Raise passes=, or explain fewer rows per call."
        )
