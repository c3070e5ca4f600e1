"""Robustness of explanations to input noise, and stability across seeds and backgrounds."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ops_committor_xai.explain.grouping import Level
from ops_committor_xai.explain.importance import Importances
from ops_committor_xai.utils.block_series import compute_block_series_mean


def build_reliability_table(
    importances: Importances, methods: Sequence[str], by: Level, noise: float, n_rows: int
) -> pd.DataFrame:
    """Tabulate mean cosine similarities between explanations of each row's largest output."""
    dataset, model = importances.dataset, importances.model
    row_indices = dataset.sample_representative_rows(n_rows, importances.seed)
    z = dataset.get_standardized_rows(row_indices)
    jitter = np.random.default_rng(importances.seed).normal(0, noise, z.shape)
    noisy_z = (z + jitter * (model.scaler.gain > 0)).astype(np.float32)
    output_selector = (
        np.arange(len(row_indices)),
        slice(None),
        dataset.outputs[row_indices].argmax(axis=1),
    )
    resampled_attributor = importances.attributor.copy_with_new_background()

    table = {}
    for method in methods:
        original = importances.get_attributions(method, row_indices, by)[output_selector]
        repeats = {
            "robustness": importances.attribute_rows(method, noisy_z, by)[output_selector],
            "stability": importances.attribute_rows(method, z, by, resampled_attributor)[
                output_selector
            ],
        }
        entries: dict[str, float] = {}
        for name, repeat in repeats.items():
            mean, error = compute_block_series_mean(
                _compute_cosines(original, repeat), dataset.blocks[row_indices]
            )
            entries |= {name: float(mean), f"{name}_error": float(error)}
        table[method] = entries
    return pd.DataFrame.from_dict(table, orient="index").rename_axis("method")


def _compute_cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute the cosine similarity of corresponding rows. It is 1 for two zero rows."""
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    is_equal = np.all(first == second, axis=1).astype(float)
    return np.divide(np.sum(first * second, axis=1), norms, out=is_equal, where=norms > 0)
