"""The leading features of a ranking whose lead survives resampling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from ops_committor_xai.explain.attributor import Attributor
from ops_committor_xai.explain.cross_validation import Fold
from ops_committor_xai.explain.importance import Importances
from ops_committor_xai.models.committor.metrics import compute_design_effect, is_significant
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.splits import sample_rows

# The candidates are the first features that together have 80% of the attribution, up to three.
_MAX_CANDIDATES = 3
_SUFFICIENT_SHARE = 0.8
_MIN_RELATIVE_SHARE = 0.2
# Features that tie with the last candidate may be named with it.
_MAX_NAMED = 5
_MIN_LEAD_IN_ERRORS = 1.645
_ROWS_PER_FOLD = 60
_SHUFFLE_COUNT = 4


@dataclass(frozen=True, repr=False)
class Headline(DisplayMixin):
    """The features that can be named as leading, as `Explainer.headline` returns them.

    Attributes
    ----------
    features : tuple of str
        The first features of the ranking that help to predict held-out shots, and stay ahead of
        all others when the model is refitted. It may be empty.
    is_converged : bool
        Whether they include all of the first features that have 80% of the attribution, up to
        three.
    """

    features: tuple[str, ...] = ()
    is_converged: bool = False

    def _get_display_parts(self) -> list[str]:
        if self.is_converged:
            return ["The ranking has converged: this lead survives resampling of the shots."]
        subject = "further" if self.features else "single"
        return [
            f"The ranking has not converged: no {subject} feature keeps its lead when the shots "
            "are resampled. Collect shots from more independent configurations."
        ]


def select_headline(importances: Importances, folds: Sequence[Fold]) -> Headline:
    """Select the largest set of candidates that is relevant and separated from the other features.

    ``folds`` supply the refitted models and their held-out rows.
    """
    if not folds:
        return Headline()
    ranking = importances.build_ranking("shap", "cluster", None)
    names = list(ranking.index)
    shares, importance, error = ranking[["share", "importance", "error"]].to_numpy(float).T
    is_major = shares > _MIN_RELATIVE_SHARE * shares[0]
    is_candidate = is_major & (shares.cumsum() - shares < _SUFFICIENT_SHARE)
    candidate_count = int(is_candidate[:_MAX_CANDIDATES].sum())
    index_of_name = {name: index for index, name in enumerate(importances.clusters.names)}
    units = np.array([index_of_name[name] for name in names])
    relevant_count = _count_relevant_units(importances, folds, units[is_major][:_MAX_NAMED])
    if not relevant_count:
        return Headline()
    by_fold = np.array([_compute_fold_importances(importances, fold)[units] for fold in folds])

    def is_separated(count: int) -> bool:
        margin = _MIN_LEAD_IN_ERRORS * np.hypot(error[:count, None], error[count:])
        return bool(
            (importance[:count, None] - importance[count:] > margin).all()
            and (by_fold[:, :count].min(axis=1) > by_fold[:, count:].max(axis=1, initial=0)).all()
        )

    for count in (*range(candidate_count, _MAX_NAMED + 1), *range(candidate_count - 1, 0, -1)):
        if count <= relevant_count and is_separated(count):
            return Headline(tuple(names[:count]), count >= candidate_count)
    return Headline()


def _compute_fold_importances(importances: Importances, fold: Fold) -> np.ndarray:
    """Compute each cluster's importance in a fold's model, over the same rows for all folds."""
    rows = importances.representative_indices
    full = importances.compute_magnitudes("shap", rows, "cluster")
    if fold.model is importances.model:
        return full.mean(axis=0)
    sample = sample_rows(len(rows), _ROWS_PER_FOLD, importances.seed)
    attributor = Attributor(fold.model, importances.attributor.background, importances.seed, False)
    z = fold.model.scaler(importances.dataset.x[rows[sample]])
    values = np.abs(importances.attribute_rows("shap", z, "cluster", attributor)).mean(axis=2)
    # The difference from the full model on the same rows has little sampling noise.
    return full.mean(axis=0) + (values - full[sample]).mean(axis=0)


def _count_relevant_units(
    importances: Importances, folds: Sequence[Fold], units: np.ndarray
) -> int:
    """Count the first ``units`` whose shuffling significantly raises the held-out loss."""
    dataset, clusters = importances.dataset, importances.clusters
    assert dataset.data is not None
    rows = np.concatenate([fold.test for fold in folds])
    counts, blocks = dataset.data.counts[rows], dataset.blocks[rows]
    generator = np.random.default_rng(importances.seed)

    def predict_shuffled(columns: np.ndarray) -> np.ndarray:
        """Compute the held-out log probabilities, with ``columns`` taken from random rows."""
        parts = []
        for fold in folds:
            x = dataset.x[fold.test]
            x[:, columns] = dataset.x[np.ix_(generator.choice(rows, len(x)), columns)]
            parts.append(fold.model.compute_log_probabilities(fold.model.compute_outputs(x)))
        return np.concatenate(parts)

    intact = predict_shuffled(np.zeros(0, dtype=int))
    design_effect = compute_design_effect(counts, np.exp(intact), blocks)
    for count, unit in enumerate(units):
        # Averaging the probabilities marginalizes over the unit, as a model without it would.
        shuffled = [predict_shuffled(clusters.members[unit]) for _ in range(_SHUFFLE_COUNT)]
        marginal = special.logsumexp(shuffled, axis=0, b=1 / _SHUFFLE_COUNT)
        gains = (counts * (intact - marginal)).sum(axis=1)
        if not is_significant(gains, counts.sum(axis=1), blocks, design_effect):
            return count
    return len(units)
