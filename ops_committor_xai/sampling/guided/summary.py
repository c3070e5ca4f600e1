"""Efficiency statistics of guided shooting, computed from the logbook's shots."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from ops_committor_xai.data.shots import UNCOMMITTED
from ops_committor_xai.sampling.guided.logbook import Shot
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.uncertainty import compute_series_mean

_WARNING_FRACTION = 0.05


@dataclass(frozen=True, repr=False)
class GuidedSummary(DisplayMixin):
    """Statistics of guided shots.

    Attributes
    ----------
    n_shots : int
        Number of two-way shots.
    paths_per_shot, paths_per_shot_error : float
        Fraction of shots whose halves ended in different states, and its standard error.
    acceptance, acceptance_error : float
        Fraction of steps that changed the active path, and its standard error.
    loss, loss_error : float
        Log loss per half, of predictions made before each shot, and its standard error. Always
        predicting ½ gives 0.693.
    notes : tuple of str
        Warnings about trials that were too long or uncommitted.
    """

    n_shots: int
    paths_per_shot: float
    paths_per_shot_error: float
    acceptance: float
    acceptance_error: float
    loss: float
    loss_error: float
    notes: tuple[str, ...]

    def _get_display_parts(self) -> list[str]:
        loss = "no predictions yet"
        if not math.isnan(self.loss):
            loss = f"loss on shots predicted beforehand {self.loss:.3f} ± {self.loss_error:.3f}"
        statistics = (
            f"{self.n_shots:,} shots: {self.paths_per_shot:.2f} ± "
            f"{self.paths_per_shot_error:.2f} transition paths per shot, acceptance "
            f"{self.acceptance:.2f} ± {self.acceptance_error:.2f}, {loss}."
        )
        return [" ".join([statistics, *self.notes])]


def compute_shot_loss(outcomes: Sequence[int], predicted: Sequence[float] | None) -> float:
    """Compute the mean -ln p over a shot's committed halves, or NaN if it is undefined."""
    committed_outcomes = [outcome for outcome in outcomes if outcome >= 0]
    if predicted is None or not committed_outcomes:
        return math.nan
    return -sum(math.log(max(predicted[outcome], 1e-7)) for outcome in committed_outcomes) / len(
        committed_outcomes
    )


def build_shot_table(shots: Sequence[Shot]) -> pd.DataFrame:
    """Build a table with one row per shot."""
    columns = ["step", "model_version", "model_frozen", "accepted", "too_long"]
    table = pd.DataFrame([vars(shot) for shot in shots], columns=columns)
    table["reactive"] = [min(shot.outcomes) >= 0 and len(set(shot.outcomes)) == 2 for shot in shots]
    table["uncommitted"] = [shot.outcomes.count(UNCOMMITTED) for shot in shots]
    table["frames"] = [sum(shot.lengths) for shot in shots]
    table["loss"] = [compute_shot_loss(shot.outcomes, shot.predicted) for shot in shots]
    return table


def summarize_shots(shots: Sequence[Shot]) -> GuidedSummary:
    """Compute the statistics of ``shots``. Errors allow for the correlation of their steps."""
    table, notes = build_shot_table(shots), []
    if (fraction := table["too_long"].mean()) > _WARNING_FRACTION:
        notes.append(
            f"{fraction:.0%} of trials exceeded the length limit, so the ensemble lacks its "
            "longest paths: raise max_length= (--max-length) and the engine's n_frames_max."
        )
    if (fraction := table["uncommitted"].mean() / 2) > _WARNING_FRACTION:
        notes.append(
            f"{fraction:.0%} of halves entered no state. Longer paths would make more of the "
            "dynamics count as committor data."
        )
    (paths, paths_error), (acceptance, acceptance_error), (loss, loss_error) = (
        _estimate_mean(table[name]) for name in ("reactive", "accepted", "loss")
    )
    return GuidedSummary(
        len(table), paths, paths_error, acceptance, acceptance_error, loss, loss_error, tuple(notes)
    )


def _estimate_mean(column: pd.Series) -> tuple[float, float]:
    values = column.astype(float).dropna().to_numpy()
    if len(values) < 2:
        return float(values[0]) if len(values) else math.nan, math.nan
    mean, error = compute_series_mean(values)
    return float(mean), float(error)
