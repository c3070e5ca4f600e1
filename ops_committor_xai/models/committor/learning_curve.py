"""Learning curves, which indicate whether more shots or better features would help."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from ops_committor_xai.cvs.volumes import StatesLike
from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.io.sources import SourceLike, load_data
from ops_committor_xai.models.committor.trainer import (
    CommittorTrainer,
    fit_without_validation,
    select_rows_with_shots,
)
from ops_committor_xai.models.committor.validation import Validation
from ops_committor_xai.utils.block_series import estimate_series_ratio
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.progress import create_progress_bar
from ops_committor_xai.utils.splits import split_blocks

_TRAINING_FRACTIONS = (1, 1 / 2, 1 / 4, 1 / 8)
# Above this row count per fold, one fold is precise enough and the other three are skipped.
_SINGLE_FOLD_ROW_COUNT = 1500
# A loss per shot that does not justify more shots. It equals about 0.03 in the committor.
_NEGLIGIBLE_LOSS = 0.003


@dataclass(frozen=True, eq=False, repr=False)
class LearningCurve(DisplayMixin):
    """Held-out results of models trained on increasing fractions of the shots.

    `learning_curve` returns it.

    Attributes
    ----------
    shots : tuple of float
        Mean number of training shots at each size, in ascending order.
    validations : tuple of Validation
        Results at each size, all on the same rows.
    """

    shots: tuple[float, ...]
    validations: tuple[Validation, ...]

    @property
    def table(self) -> pd.DataFrame:
        """``loss`` by training ``shots``, and ``error`` where the shots allow it.

        ``change_se`` is the standard error of the difference from the largest size.
        """
        largest = self.validations[-1]
        table = pd.DataFrame([validation.to_series() for validation in self.validations])
        table["change_se"] = [
            estimate_series_ratio(
                validation.row_losses - largest.row_losses, largest.shots, largest.blocks
            ).error
            for validation in self.validations
        ]
        table.index = pd.Index(np.rint(self.shots).astype(int), name="shots")
        return table[["loss", "change_se", "error", "error_se"]].dropna(axis=1, how="all")

    @property
    def reducible_loss(self) -> float:
        """Estimated loss per shot that additional shots could remove.

        An excess loss that falls as 1/n equals the gain from the last doubling of the shots. That
        gain is estimated as the Kullback–Leibler divergence between the predictions at the two
        largest sizes, which has the same mean as their loss difference but no test shot noise.
        """
        half, full = self.validations[-2:]
        divergence = special.rel_entr(full.probabilities, half.probabilities.clip(1e-12))
        return float(np.average(divergence.sum(axis=1), weights=full.shots))

    @property
    def needs(self) -> str:
        """The limiting factor: ``shots``, ``features``, ``either`` or ``nothing``."""
        largest = self.validations[-1]
        if not largest.has_signal:
            return "either"
        if largest.noise_floor is None:
            return "shots" if self.reducible_loss > _NEGLIGIBLE_LOSS else "features"
        excess_loss = largest.loss.value - largest.noise_floor
        assert largest.error is not None
        if self.reducible_loss > max(_NEGLIGIBLE_LOSS, excess_loss / 3):
            return "shots"
        return "features" if largest.error.value - 2 * largest.error.error > 0.03 else "nothing"

    @property
    def advice(self) -> str:
        """Text that explains `needs`, with the supporting numbers."""
        largest = self.validations[-1]
        gain = f"could lower the loss by about {self.reducible_loss:.3f} per shot"
        if self.needs == "either":
            return (
                "No signal is detected at any number of shots. Either the features omit the "
                "reaction coordinate, or its effect is too weak for this many shots."
            )
        if self.needs == "nothing":
            return f"The model is close to the noise floor. More shots {gain}."
        if largest.noise_floor is None:
            if self.needs == "shots":
                return f"More shots would help: they {gain}."
            return (
                f"More shots would help little: they {gain}. Any larger gain must come from better "
                "features; two or more shots per configuration would show if one is possible."
            )
        excess_loss = (
            f"and {largest.loss.value - largest.noise_floor:.3f} is left above the noise floor"
        )
        if self.needs == "shots":
            return (
                f"More shots would help, best from new configurations: they {gain}, {excess_loss}."
            )
        return f"Better features would help more than more shots: shots {gain}, {excess_loss}."

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        return [self.advice, self.table]


def learning_curve(
    source: SourceLike,
    trainer: CommittorTrainer | None = None,
    states: StatesLike | None = None,
    trust: bool = False,
) -> LearningCurve:
    """Train on 1/8, 1/4, 1/2 and all of the training shots, and validate each model.

    Parameters
    ----------
    source : SourceLike
        A file path, an OPS storage, `Shots`, `CommittorData`, or a list of them.
    trainer : CommittorTrainer, optional
        Supplies the features, preset, seed and progress setting. Defaults to
        ``CommittorTrainer()``. For a single CV, pass ``CommittorTrainer([cv])``.
    states : StatesLike, optional
        OPS volumes or names of stored ones. Defaults to the states of ``source``.
    trust : bool
        Whether to execute code that is stored in an OPS file.

    Returns
    -------
    LearningCurve
        The two smallest sizes are omitted if they have too few shots to train on.

    Raises
    ------
    InsufficientDataError
        If there are too few shots, or fewer than four blocks.

    Examples
    --------
    >>> curve = ocx.learning_curve("run.shots")
    >>> print(curve.advice)
    """
    trainer = trainer or CommittorTrainer()
    data = load_data(source, trainer.features, states, trust, trainer.progress)
    return compute_learning_curve(data, trainer)


def compute_learning_curve(
    data: CommittorData, trainer: CommittorTrainer, full_validation: Validation | None = None
) -> LearningCurve:
    """Compute the learning curve of ``trainer`` on ``data``.

    ``full_validation`` is the validation of ``trainer.fit(data)``, if available. A seeded trainer
    cross-validates on the same folds, so it replaces the largest fits.
    """
    generator = np.random.default_rng(trainer.seed)
    rows = select_rows_with_shots(data)
    folds = [rows[part] for part in split_blocks(data.blocks[rows], [1] * 4, generator)]
    is_cross_validated = trainer.preset in ("default", "linear")
    if len(folds[0]) > _SINGLE_FOLD_ROW_COUNT or not is_cross_validated:
        folds = folds[:1]
    test_rows = np.concatenate(folds)
    block_rank = generator.permutation(len(data))[np.unique(data.blocks, return_inverse=True)[1]]
    training_pools = [np.setdiff1d(rows, fold) for fold in folds]
    training_pools = [pool[np.argsort(block_rank[pool], kind="stable")] for pool in training_pools]

    shots, validations = [], []
    for fraction in create_progress_bar(
        _TRAINING_FRACTIONS, label="Learning curve", show=trainer.progress
    ):
        parts = [pool[: round(fraction * len(pool))] for pool in training_pools]
        if fraction < 1 / 2 and not all(_can_train_on(data[part]) for part in parts):
            break
        if (
            fraction == 1
            and full_validation is not None
            and is_cross_validated
            and trainer.seed is not None
        ):
            outputs = full_validation.outputs[np.searchsorted(full_validation.rows, test_rows)]
        else:
            pairs = zip(parts, folds, strict=True)
            outputs = np.vstack(
                [
                    fit_without_validation(trainer, data[training_rows]).compute_outputs(
                        data.x[fold_rows]
                    )
                    for training_rows, fold_rows in pairs
                ]
            )
        shots.append(float(np.mean([data.counts[part].sum() for part in parts])))
        validations.append(Validation.from_outputs(data, test_rows, outputs, trainer.link))
    return LearningCurve(tuple(shots[::-1]), tuple(validations[::-1]))


def _can_train_on(data: CommittorData) -> bool:
    try:
        select_rows_with_shots(data)
    except InsufficientDataError:
        return False
    return len(np.unique(data.blocks)) > 1
