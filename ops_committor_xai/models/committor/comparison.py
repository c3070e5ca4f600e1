"""Comparison of trained models and user-defined CVs on the same held-out shots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pandas as pd

from ops_committor_xai.cvs.features import FeaturesLike
from ops_committor_xai.cvs.volumes import StatesLike
from ops_committor_xai.io.sources import SourceLike, load_columns, load_data
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.models.committor.trainer import CommittorTrainer
from ops_committor_xai.models.committor.validation import Validation
from ops_committor_xai.models.cv import ModelCV
from ops_committor_xai.utils.block_series import estimate_series_ratio
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.progress import create_progress_bar
from ops_committor_xai.utils.uncertainty import Estimate

type Candidate = CommittorModel | FeaturesLike | np.ndarray | pd.Series | pd.DataFrame
"""A candidate reaction coordinate: a model, CVs, column names, or values per configuration."""

type Candidates = Candidate | Sequence[Candidate] | Mapping[str, Candidate]
"""One candidate reaction coordinate, a list of them, or a mapping from labels to them."""


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(DisplayMixin):
    """Validations of several coordinates on the same held-out shots.

    `validate` returns it. ``comparison[name]`` is the `Validation` of one coordinate.

    Attributes
    ----------
    validations : tuple of Validation
        One per coordinate, in ascending order of loss.
    """

    validations: tuple[Validation, ...]

    def __getitem__(self, name: str) -> Validation:
        return {validation.name: validation for validation in self.validations}[name]

    def compute_loss_difference(self, name: str) -> Estimate:
        """Compute the loss of a coordinate minus that of the best coordinate.

        The difference is paired, so the shot noise common to both cancels in its error.

        Parameters
        ----------
        name : str
            Label of the coordinate.

        Returns
        -------
        Estimate
            Difference in log loss per shot, with its standard error.
        """
        best = self.validations[0]
        return estimate_series_ratio(
            self[name].row_losses - best.row_losses, best.shots, best.blocks
        )

    @property
    def table(self) -> pd.DataFrame:
        """Metrics with one row per coordinate. Metrics that cannot be estimated are omitted."""
        table = pd.DataFrame([validation.to_series() for validation in self.validations])
        differences = [self.compute_loss_difference(name) for name in table.index]
        table.insert(2, "behind_best", [difference.value for difference in differences])
        table.insert(3, "behind_best_se", [difference.error for difference in differences])
        # The noise floor is a property of the shots, and the best coordinate estimates it best.
        table["noise_floor"] = table["noise_floor"].iloc[0]
        table["grade"] = [validation.grade for validation in self.validations]
        return table.dropna(axis=1, how="all").rename_axis("coordinate")

    @property
    def verdict(self) -> str:
        """Text that names the best coordinate and compares the others with it."""
        best, *others = self.validations
        if not others:
            return best.verdict
        if not any(validation.has_signal for validation in self.validations):
            return "None of these coordinates predicts the outcomes better than a constant."
        sentences = [f"{best.name} predicts the held-out shots best."]
        for other in others:
            difference = self.compute_loss_difference(other.name)
            if not other.has_signal:
                sentences.append(f"{other.name} carries no signal.")
            elif difference.value <= 2 * difference.error:
                sentences.append(f"{other.name} is as good, within error.")
            else:
                gain_fraction = other.gain.value / best.gain.value
                sentences.append(
                    f"{other.name} has {gain_fraction:.0%} of its gain over a constant."
                )
        return " ".join(sentences)

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        return [self.verdict, self.table.T]


def validate(
    source: SourceLike,
    coordinates: Candidates,
    states: StatesLike | None = None,
    trust: bool = False,
    *,
    seed: int | None = 0,
    progress: bool = True,
) -> Comparison:
    """Compare reaction coordinates by how well they predict held-out shots.

    A CV needs no scale or threshold: its mapping to the committor is learned and
    cross-validated. A model is tested only on predictions from fits that excluded those shots.

    Parameters
    ----------
    source : SourceLike
        Shots to test on: a file path, an OPS storage, `Shots`, `CommittorData`, or a list of them.
    coordinates : coordinate, list of coordinates, or dict of str to coordinate
        Each is a `CommittorModel` or its CV; an OPS CV; the name of a stored CV or of a table
        column; `Features` or a list of CVs or names, used jointly; or an array with one value per
        configuration. The keys of a dict are the labels.
    states : StatesLike, optional
        OPS volumes or names of stored ones. Defaults to the states of ``source``.
    trust : bool
        Whether to execute code that is stored in an OPS file.
    seed : int or None
        Seed of the cross-validation.
    progress : bool
        Whether to show a progress bar.

    Returns
    -------
    Comparison
        Validations on the configurations that are held out from all coordinates.

    Raises
    ------
    ValueError
        If ``coordinates`` is empty.
    InsufficientDataError
        If too few shots are held out from all coordinates.

    Examples
    --------
    >>> comparison = ocx.validate("run.shots", {"model": model, "phi": phi})
    >>> comparison.table[["loss", "grade"]]
    """
    candidates = _label_candidates(coordinates)
    trainer = CommittorTrainer(seed=seed, progress=False)
    validations: list[Validation] = []
    for name, coordinate in create_progress_bar(
        candidates.items(), label="Validating", show=progress
    ):
        if isinstance(coordinate, ModelCV) and isinstance(coordinate.model, CommittorModel):
            coordinate = coordinate.model
        if isinstance(coordinate, CommittorModel):
            data = load_data(source, coordinate.features or coordinate.names, states, trust, False)
            validation: Validation | None = coordinate.validate(data)
        else:
            data = load_columns(source, coordinate, states, trust)
            validation = trainer.fit(data).validation
        if validation is None:
            raise InsufficientDataError(
                f"Cannot validate {name!r}: all shots belong to one block, so none can be held "
                "out. Add shots from other paths."
            )
        validations.append(replace(validation, name=name))
    common_rows = reduce(np.intersect1d, (validation.rows for validation in validations))
    if len(common_rows) < 2:
        raise InsufficientDataError(
            f"Only {len(common_rows)} configuration(s) are held out from all models. Compare "
            "them on new shots, or train them with the same seed and preset."
        )
    validations = [validation.select_rows(common_rows) for validation in validations]
    return Comparison(tuple(sorted(validations, key=lambda validation: validation.loss.value)))


def _label_candidates(coordinates: Candidates) -> dict[str, Candidate]:
    if not isinstance(coordinates, Mapping):
        candidates = coordinates if isinstance(coordinates, list | tuple) else [coordinates]
        names = [_get_default_label(coordinate) for coordinate in candidates]
        names = [f"{n} {i + 1}" if names.count(n) > 1 else n for i, n in enumerate(names)]
        coordinates = dict(zip(names, candidates, strict=True))
    if not coordinates:
        raise ValueError("coordinates is empty. Pass a model, a CV or a column name.")
    return {str(name): coordinate for name, coordinate in coordinates.items()}


def _get_default_label(coordinate: Candidate) -> str:
    if isinstance(coordinate, str):
        return coordinate
    if isinstance(coordinate, list | tuple):
        return " + ".join(map(_get_default_label, coordinate))
    if isinstance(coordinate, CommittorModel):
        return "model" if coordinate.preset == "default" else f"{coordinate.preset} model"
    return str(getattr(coordinate, "name", None) or "coordinate")
