"""Statistical tests of a study's learned q and its conventional coordinates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.models.committor.calibration import monotone_validation
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.models.committor.trainer import CommittorTrainer
from ops_committor_xai.models.committor.validation import Validation
from ops_committor_xai.utils.uncertainty import (
    Z_95,
    compute_series_mean,
    make_estimate,
    sum_by_label,
)
from ops_committor_xai.workflows.studies.data import StudyData

LEARNED_Q = "learned q"


def compare_with_q(
    study: StudyData,
    model: CommittorModel,
    coordinates: Sequence[str],
    alternatives: Mapping[str, CommittorData] | None = None,
    *,
    stage: str = "survey",
    seed: int = 0,
) -> pd.DataFrame:
    """Compare other coordinates with the model's q, on the same held-out shots.

    Everything is fitted to all shots of other blocks, and scored on those of one stage alone: the
    configurations of the histogram tests were chosen with a coordinate, which would bias the score.

    Parameters
    ----------
    coordinates : names in ``study.configurations``
        Each gets its best monotone calibration.
    alternatives : dict of CommittorData
        Other sets of features for the study's rows, each of which gets the default model.

    Returns
    -------
    DataFrame
        Each coordinate's ``loss`` per shot, and its ``excess`` over that of q, with the limits
        ``low`` and ``high`` of a 95% interval. A positive excess means that q is better.
    """
    data = study.shots
    validations = {LEARNED_Q: model.validate(data)}
    for name in coordinates:
        validations[name] = monotone_validation(data, study.configurations[name], name, seed)
    for name, features in (alternatives or {}).items():
        validations[name] = (
            CommittorTrainer(seed=seed, progress=False).fit(features).validate(features)
        )
    scored = {
        name: restrict_to_stage(study, validation, stage)
        for name, validation in validations.items()
    }
    learned, rows = scored[LEARNED_Q], {}
    for name, validation in scored.items():
        excess = make_estimate(
            *_compute_mean_over_blocks(
                validation.row_losses - learned.row_losses,
                study.time_indices[learned.rows],
                learned.shots,
            )
        )
        rows[name] = (validation.loss.value, excess.value, *excess.interval)
    columns = ["loss", "excess", "low", "high"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("coordinate")


def restrict_to_stage(study: StudyData, validation: Validation, stage: str) -> Validation:
    """Restrict ``validation`` to the shots of one stage."""
    counts = study.get_stage_counts(stage)
    restricted = validation.select_rows(np.flatnonzero(counts.any(axis=1)))
    return replace(restricted, counts=counts[restricted.rows], pairs=0 * restricted.pairs)


def build_coordinate_data(
    study: StudyData, names: Sequence[str], extra_columns: Mapping[str, np.ndarray] | None = None
) -> CommittorData:
    """Return the study's shots, with conventional coordinates as the features."""
    shots = study.shots
    x = study.configurations[list(names)].assign(**(extra_columns or {}))
    return CommittorData(x, shots.counts, blocks=shots.blocks, pairs=shots.pairs)


def compute_histogram_statistics(study: StudyData, stages: Mapping[str, str]) -> pd.DataFrame:
    """Estimate the mean and spread of the true committors on each dividing surface.

    ``spread`` is their standard deviation with shot noise removed: 0 for a perfect coordinate,
    0.29 for a flat histogram and more for two peaks.
    """
    rows = {}
    for label, stage in stages.items():
        counts = study.get_stage_counts(stage)
        is_tested = counts.sum(axis=1) > 1
        shot_counts = counts[is_tested].sum(axis=1)
        p = counts[is_tested, 1] / shot_counts
        variances = (p - p.mean()) ** 2 - p * (1 - p) / (shot_counts - 1)
        (mean, variance), (mean_error, variance_error) = _compute_mean_over_blocks(
            np.column_stack([p, variances]), study.time_indices[is_tested], np.ones(len(p))
        )
        low, spread, high = np.sqrt((variance + Z_95 * variance_error * np.arange(-1, 2)).clip(0))
        rows[label] = (len(p), mean, mean_error, spread, max(high - spread, spread - low) / Z_95)
    columns = ["configurations", "mean", "mean_error", "spread", "spread_error"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("surface")


def _compute_mean_over_blocks(
    values: np.ndarray, blocks: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute Σ values / Σ weights and its error. Consecutive blocks may be correlated."""
    return compute_series_mean(sum_by_label(values, blocks), weights=sum_by_label(weights, blocks))
