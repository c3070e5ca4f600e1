"""Selection of the features whose mean attribution is an outlier."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ops_committor_xai.explain.grouping import Level
from ops_committor_xai.explain.importance import Importances

# Minimum absolute mean, as a fraction of the largest. A sparse model attributes exactly zero to
# most features, so the interquartile range is zero and any nonzero mean would be an outlier.
_MIN_FRACTION = 0.02


def build_selection_table(
    importances: Importances, method: str, by: Level, state: int | None
) -> pd.DataFrame:
    """Tabulate each feature's mean attribution over a state's rows, and flag the outliers."""
    names = importances.dataset.state_names
    is_multi_output = len(importances.model.output_names) > 1
    state_indices = range(len(names))
    means = {}
    for index in (
        [state] if state is not None else state_indices if is_multi_output else state_indices[-1:]
    ):
        values = importances.get_attributions(
            method, importances.sample_state_indices(index), by
        ).mean(axis=0)
        # A single output is q, which decreases toward the first state.
        is_negated = not is_multi_output and index == 0 and len(names) == 2 and method != "saliency"
        means[names[index]] = values[:, index if is_multi_output else 0] * (-1 if is_negated else 1)
    table = pd.DataFrame(means, pd.Index(importances.get_grouping(by).names, name="feature"))
    relevant = np.any(
        [find_outliers(mean, method != "saliency") for mean in means.values()], axis=0
    )
    order = np.argsort(-table.abs().max(axis=1).to_numpy(), kind="stable")
    return table.add_prefix("mean ").assign(relevant=relevant).iloc[order]


def find_outliers(means: np.ndarray, signed: bool = True) -> np.ndarray:
    """Flag means 1.5 interquartile ranges beyond the quartiles; only above, if not ``signed``."""
    lower, upper = np.quantile(means, [0.25, 0.75])
    margin = 1.5 * (upper - lower)
    is_outlier = (means > upper + margin) | (signed & (means < lower - margin))
    return is_outlier & (np.abs(means) > _MIN_FRACTION * np.abs(means).max())
