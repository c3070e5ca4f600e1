"""Search spaces and protocols of the two published hyperparameter searches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ops_committor_xai.models.committor.presets import MAGNESIUM, REVIEW, NetworkPreset

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

_L2_GRID = np.geomspace(1e-4, 0.1, 20)


@dataclass(frozen=True)
class Search:
    """The space and protocol of a hyperparameter search.

    Attributes
    ----------
    suggest_preset : callable
        Returns the preset of a trial, given the trial and the maximum layer width.
    base : NetworkPreset
        Preset whose ``split`` determines the final test set.
    sampler : str
        Class name of an Optuna sampler.
    max_width : int
        Default maximum layer width.
    split : tuple of float
        Relative sizes of the sets for training and for ranking the trials, outside the test set.
    trial_epochs : int
        Maximum number of epochs per trial.
    n_finalists : int
        Number of best trials that are fully trained before one is selected.
    """

    suggest_preset: Callable[[BaseTrial, int], NetworkPreset]
    base: NetworkPreset
    sampler: str
    max_width: int
    split: tuple[float, float]
    trial_epochs: int
    n_finalists: int


def _suggest_review(trial: BaseTrial, max_width: int) -> NetworkPreset:
    depth = trial.suggest_int("layers", 2, 5)
    # Every trial suggests all five layers, because the Gaussian process requires a fixed space.
    hidden = [
        trial.suggest_int(f"width_{i}", 100, max_width // 100 * 100, step=100) for i in range(5)
    ]
    l2 = [float(_L2_GRID[trial.suggest_int(f"l2_step_{i}", 0, 19)]) for i in range(5)]
    return replace(
        REVIEW,
        hidden=tuple(hidden[:depth]),
        l2=tuple(l2[:depth]),
        dropout=REVIEW.dropout[: depth + 1],
        patience=5,
    )


def _suggest_magnesium(trial: BaseTrial, max_width: int) -> NetworkPreset:
    depth = trial.suggest_int("layers", 1, 6)
    max_width = max_width // 32 * 32
    hidden = tuple(trial.suggest_int(f"width_{i}", 32, max_width, step=32) for i in range(depth))
    dropout_indices = {"none": None, "input": 0, "middle": (depth + 1) // 2, "output": depth}
    dropout_index = dropout_indices[
        str(trial.suggest_categorical("dropout_at", list(dropout_indices)))
    ]
    rate = 0.0 if dropout_index is None else trial.suggest_float("dropout", 0.0, 0.4)
    return replace(
        MAGNESIUM,
        hidden=hidden,
        activation=str(trial.suggest_categorical("activation", ["relu", "selu"])),
        dropout=tuple(rate if i == dropout_index else 0.0 for i in range(depth + 1)),
        learning_rate=trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True),
    )


SEARCHES = {
    "review": Search(_suggest_review, REVIEW, "GPSampler", 5000, (8, 2), 1000, 1),
    "magnesium": Search(_suggest_magnesium, MAGNESIUM, "RandomSampler", 256, (72, 8), 50, 3),
}
