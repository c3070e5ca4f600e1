"""Cross-validation folds for testing results that are derived from a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.explain.dataset import ExplanationDataset
from ops_committor_xai.io.sources import resolve_sources
from ops_committor_xai.io.trajectories import Trajectories
from ops_committor_xai.models.classifier.trainer import ClassifierTrainer
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.models.committor.trainer import CommittorTrainer, fit_without_validation
from ops_committor_xai.models.model import Model
from ops_committor_xai.utils.block_series import compute_block_series_mean
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.splits import sample_rows, split_blocks

_MAX_FOLDS = 4
_MAX_ROWS = 6000


@dataclass(frozen=True, eq=False)
class Fold:
    """Training and test row indices, with the model to evaluate on the test rows."""

    model: Model
    train: np.ndarray
    test: np.ndarray


@dataclass(frozen=True, eq=False)
class CrossValidationFolds:
    """Folds with disjoint test rows, and a note on how to interpret their losses."""

    folds: tuple[Fold, ...]
    note: str

    @classmethod
    def from_dataset(
        cls,
        dataset: ExplanationDataset,
        seed: int,
        fitted_folds: Sequence[tuple[Model, np.ndarray]] = (),
    ) -> CrossValidationFolds:
        """Split the dataset by block, and refit the model per fold if it was trained on the rows.

        ``fitted_folds`` avoids the refits: it holds refitted models and their held-out row indices.
        """
        model, data = dataset.model, dataset.data
        usable_indices = (
            np.arange(len(dataset)) if data is None else np.flatnonzero(data.counts.sum(axis=1))
        )
        usable_indices = usable_indices[sample_rows(len(usable_indices), _MAX_ROWS, seed)]
        n_folds = int(np.clip(len(np.unique(dataset.blocks[usable_indices])), 2, _MAX_FOLDS))
        parts = [
            usable_indices[p]
            for p in split_blocks(dataset.blocks[usable_indices], [1] * n_folds, seed)
        ]
        splits = [(np.setdiff1d(usable_indices, part), part) for part in parts]
        if data is None or not isinstance(model, CommittorModel):
            note = (
                "Without shots or labels, losses are against the model's own predictions."
                if data is None
                else "The model itself may have been trained on the rows that are held out here."
            )
            return cls(tuple(Fold(model, *split) for split in splits), note)

        is_refitted = model.preset in ("default", "linear")
        training_indices = model.find_training_rows(dataset.x[usable_indices])
        is_unseen = training_indices < 0
        if not is_refitted and model.validation is not None:
            is_unseen |= np.isin(training_indices, model.validation.rows)
        if is_unseen.mean() > 0.5 or (is_unseen.any() and not is_refitted):
            folds = [
                Fold(model, train, np.intersect1d(test, usable_indices[is_unseen]))
                for train, test in splits
            ]
            note = (
                f"Losses are on {is_unseen.sum():,} configurations that were not used for training."
            )
            return cls(tuple(fold for fold in folds if len(fold.test)), note)
        if not is_refitted:
            raise InsufficientDataError(
                "The model was trained on all shots in source, so no held-out shots remain for "
                "testing. Give the Explainer other shots, or train with validate=True."
            )
        note = (
            f"Losses are cross-validated by block: in each of {n_folds} folds the model was "
            "refitted and the selection repeated, without the test shots."
        )
        fitted_folds = fitted_folds if len(dataset) <= _MAX_ROWS else ()
        folds = [
            Fold(fitted, np.setdiff1d(usable_indices, test), test) for fitted, test in fitted_folds
        ]
        folds = folds or [
            Fold(refit_model(model, data[train], seed), train, test) for train, test in splits
        ]
        return cls(tuple(folds), note)

    @property
    def test_indices(self) -> np.ndarray:
        """The concatenated test row indices of all folds."""
        return np.concatenate([fold.test for fold in self.folds])


def refit_model(model: Model, data: CommittorData, seed: int) -> Model:
    """Train a fast model of the same kind on other rows or columns."""
    try:
        if isinstance(model, CommittorModel):
            preset = "linear" if model.preset == "linear" else "default"
            trainer = CommittorTrainer(preset=preset, link=model.link, seed=seed)
            return fit_without_validation(trainer, data)
        return _refit_classifier(data, seed)
    except InsufficientDataError as error:
        raise InsufficientDataError(
            f"Cannot refit the model with one fold held out. {error}"
        ) from error


def _refit_classifier(data: CommittorData, seed: int) -> Model:
    labels = np.array(data.state_names)[data.counts.argmax(axis=1)]
    frames = Trajectories(
        data.x,
        np.array([len(data)]),
        np.array([0]),
        data.columns,
        None,
        tuple(resolve_sources(data.x)),
    )
    return ClassifierTrainer(seed=seed, progress=False).fit(frames, labels, data.blocks)


def build_gain_table(
    losses: np.ndarray,
    full_losses: np.ndarray,
    constant_losses: np.ndarray,
    weights: np.ndarray,
    blocks: np.ndarray,
) -> pd.DataFrame:
    """Tabulate the mean of each column of ``losses``, and the fraction of the gain that it keeps.

    The gain is the loss of a constant minus the loss of the full model. If it is not positive, the
    fraction is NaN.
    """
    loss, loss_error = compute_block_series_mean(losses, blocks, weights)
    gain = constant_losses - full_losses
    gain_fraction, gain_fraction_error = compute_block_series_mean(
        constant_losses[:, None] - losses, blocks, gain if gain.sum() > 0 else np.nan * gain
    )
    return pd.DataFrame(
        {
            "loss": loss,
            "loss_error": loss_error,
            "kept": gain_fraction,
            "kept_error": gain_fraction_error,
        }
    )
