"""Faithfulness of a ranking: the fraction of the fit that its leading features retain."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.explain.attributor import Attributor
from ops_committor_xai.explain.cross_validation import (
    CrossValidationFolds,
    Fold,
    build_gain_table,
    refit_model,
)
from ops_committor_xai.explain.grouping import Level
from ops_committor_xai.explain.importance import ROWS_PER_STATE, Importances
from ops_committor_xai.models.committor.likelihood import compute_row_losses
from ops_committor_xai.models.model import Model
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.progress import create_progress_bar
from ops_committor_xai.utils.splits import sample_rows


@dataclass(frozen=True, eq=False, repr=False)
class Faithfulness(DisplayMixin):
    """The held-out fit of models retrained on the k leading features.

    Attributes
    ----------
    table : DataFrame
        For each k: the ``added`` features, the ``loss`` per shot, and the fraction ``kept`` of the
        full model's gain over a constant, with standard errors. The last row has all features.
    notes : tuple of str
        How the held-out losses were obtained.
    """

    table: pd.DataFrame
    notes: tuple[str, ...]

    def find_sufficient_size(self, fraction: float = 0.95) -> int:
        """Find the smallest tested number of features that keeps a fraction of the gain.

        Parameters
        ----------
        fraction : float
            Required fraction of the full model's gain over a constant.

        Returns
        -------
        int
            The feature count, or the total count if no tested size reaches `fraction`.
        """
        sufficient_sizes = self.table.index[self.table["kept"] >= fraction]
        return int(sufficient_sizes[0] if len(sufficient_sizes) else self.table.index[-1])

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        return [self.table, *self.notes]


def compute_faithfulness(
    importances: Importances,
    cross_validation: CrossValidationFolds,
    sizes: Sequence[int],
    method: str,
    by: Level,
    progress: bool,
) -> Faithfulness:
    """Retrain on the leading features for each size, in each fold."""
    dataset, model, units = importances.dataset, importances.model, importances.get_grouping(by)
    dataset.require_states("Faithfulness")
    if min(sizes, default=0) < 1:
        raise ValueError(f"sizes={list(sizes)} must be feature counts of at least 1.")
    data = dataset.data or _build_predicted_data(importances)
    sizes = [*sorted({size for size in sizes if size < len(units)}), len(units)]
    ranked_names = list(
        importances.build_table(method, importances.representative_indices, by).index
    )
    # One fold suffices for a classifier, which has many rows and is slower to train.
    folds = cross_validation.folds if model.kind == "committor" else cross_validation.folds[:1]

    losses, constant_losses = [], []
    for fold in create_progress_bar(folds, label="retraining", show=progress):
        train, test = data[fold.train], data[fold.test]
        if fold.model is model:
            order = np.array([units.names.index(name) for name in ranked_names])
        else:
            order = _rank_units_in_fold(fold, importances, method, by)
        fold_losses = []
        for size in sizes:
            names = np.array(model.names)[np.isin(units.index, order[:size])]
            is_already_fitted = size == len(units) and fold.model is not model
            fitted = (
                fold.model
                if is_already_fitted
                else refit_model(model, train.select(names), importances.seed)
            )
            fold_losses.append(_compute_losses(fitted, test))
        losses.append(np.column_stack(fold_losses))
        constant_losses.append(
            compute_row_losses(test.counts, train.counts.sum(axis=0) / train.counts.sum())
        )

    test_indices, all_losses = np.concatenate([fold.test for fold in folds]), np.concatenate(losses)
    shots = data.counts[test_indices].sum(axis=1)
    table = build_gain_table(
        all_losses,
        all_losses[:, -1],
        np.concatenate(constant_losses),
        shots,
        dataset.blocks[test_indices],
    )
    added = [", ".join(ranked_names[a:b]) for a, b in zip([0, *sizes], sizes[:-1], strict=False)]
    table.insert(0, "added", [*added, "all the rest" if added else ", ".join(ranked_names)])
    return Faithfulness(table.set_axis(pd.Index(sizes, name="k")), (cross_validation.note,))


def _rank_units_in_fold(fold: Fold, importances: Importances, method: str, by: Level) -> np.ndarray:
    """Rank the units with the fold's model, so that the test rows do not affect the order."""
    seed = importances.seed
    x = importances.dataset.x[fold.train[sample_rows(len(fold.train), ROWS_PER_STATE, seed)]]
    attributor = Attributor(fold.model, None, seed, progress=False)
    values = importances.attribute_rows(method, fold.model.scaler(x), by, attributor)
    return np.argsort(-np.abs(values).mean(axis=(0, 2)), kind="stable")


def _build_predicted_data(importances: Importances) -> CommittorData:
    dataset, model = importances.dataset, importances.model
    return CommittorData(
        dataset.x,
        dataset.probabilities,
        model.columns,
        dataset.blocks,
        state_names=model.state_names,
    )


def _compute_losses(model: Model, data: CommittorData) -> np.ndarray:
    p = np.exp(model.compute_log_probabilities(model.compute_outputs(data)))
    # A classifier has its own class order, and lacks the classes absent from its training rows.
    probabilities = pd.DataFrame(p, columns=model.state_names)
    return compute_row_losses(
        data.counts, probabilities.reindex(columns=data.state_names, fill_value=1e-6).to_numpy()
    )
