"""Rules that assign a class to each frame: thresholds on a CV, OPS volumes, or a model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Protocol

import numpy as np
import openpathsampling as paths
import pandas as pd

from ops_committor_xai.cvs.features import Features
from ops_committor_xai.cvs.scalars import compute_cv_values
from ops_committor_xai.cvs.volumes import evaluate_volumes, get_state_names
from ops_committor_xai.frames.frames import Frames, FramesLike, as_frames
from ops_committor_xai.models.state_model import StatesModel
from ops_committor_xai.utils.exceptions import UnsupportedSourceError
from ops_committor_xai.utils.sequences import ensure_list
from ops_committor_xai.utils.types import QuantityLike
from ops_committor_xai.utils.units import strip_units


class Rule(Protocol):
    """Maps each frame to an index into ``classes``, or to −1 if it has no class."""

    classes: tuple[str, ...]

    def __call__(self, frames: FramesLike | np.ndarray) -> np.ndarray: ...


class Thresholds:
    """Define classes as ranges of one CV.

    Parameters
    ----------
    cv : openpathsampling.CollectiveVariable
        Scalar CV. Frames where it is NaN have no class.
    edges : QuantityLike or iterable of QuantityLike
        Class boundaries in ascending order, in the CV's units (nm for a distance). The first
        class includes the first edge, and the last class includes the last edge.
    names : sequence of str, optional
        Class names, one more than there are edges. By default they state the ranges.

    Raises
    ------
    ValueError
        If ``edges`` is not finite and ascending, or ``names`` has duplicates or the wrong length.

    Examples
    --------
    >>> labels = ocx.Thresholds(distance, [0.85, 1.4], ["inactive", "intermediate", "active"])
    >>> model = ocx.ClassifierTrainer().fit(frames, labels)
    """

    def __init__(
        self,
        cv: paths.CollectiveVariable,
        edges: QuantityLike | Iterable[QuantityLike],
        names: Sequence[str] | None = None,
    ) -> None:
        self._features = Features([cv])
        self.edges = [float(strip_units(edge)) for edge in ensure_list(strip_units(edges))]
        if not self.edges or not all(a < b for a, b in pairwise([-np.inf, *self.edges, np.inf])):
            raise ValueError(f"edges= (--edge) must be finite and ascending, got {self.edges}.")
        inner_names = [f"{low:g} to {high:g}" for low, high in pairwise(self.edges)]
        self.classes = tuple(
            names or [f"≤ {self.edges[0]:g}", *inner_names, f"≥ {self.edges[-1]:g}"]
        )
        if not len(self.classes) == len(set(self.classes)) == len(self.edges) + 1:
            raise ValueError(
                f"{len(self.edges)} edge(s) define {len(self.edges) + 1} classes, so "
                f"names= (--name) must have that many distinct names, got {list(self.classes)}."
            )

    def __call__(self, frames: FramesLike | np.ndarray) -> np.ndarray:
        values = compute_cv_values(self._features, _require_frames(frames))
        codes = np.searchsorted(self.edges, values)
        codes[(values >= self.edges[-1]) & (values > self.edges[0])] = len(self.edges)
        return np.where(np.isnan(values), -1, codes)


class InVolumes:
    """Define classes as OPS volumes.

    Passing a list of volumes as the labels is equivalent to ``InVolumes(volumes)``.

    Parameters
    ----------
    volumes : sequence of openpathsampling.Volume
        Disjoint volumes, whose names become the class names.
    rest : str or None
        Class of the frames outside all volumes, if any. None excludes those frames.

    Raises
    ------
    ValueError
        If two classes have the same name.

    Examples
    --------
    >>> model = ocx.ClassifierTrainer().fit(frames, ocx.InVolumes([state_a, state_b], rest=None))
    """

    def __init__(self, volumes: Sequence[paths.Volume], rest: str | None = "other") -> None:
        self.volumes, self.rest = list(volumes), rest
        self.classes = (*get_state_names(self.volumes), *([] if rest is None else [rest]))
        if len(set(self.classes)) < len(self.classes):
            raise ValueError(
                f"volumes and rest must have distinct names, got {list(self.classes)}."
            )

    def __call__(self, frames: FramesLike | np.ndarray) -> np.ndarray:
        inside = evaluate_volumes(self.volumes, _require_frames(frames))
        if (inside.sum(axis=1) > 1).any():
            overlapping_names = np.array(self.classes)[
                np.flatnonzero(inside[inside.sum(axis=1).argmax()])
            ]
            raise ValueError(
                f"The volumes {' and '.join(overlapping_names)} overlap, so a frame has "
                "several classes. Subtract one from the other."
            )
        outside_code = -1 if self.rest is None else len(self.volumes)
        return np.where(inside.any(axis=1), inside.argmax(axis=1), outside_code)


class _ModelRule:
    def __init__(self, model: StatesModel) -> None:
        self.model, self.classes = model, model.state_names

    def __call__(self, frames: FramesLike | np.ndarray) -> np.ndarray:
        return self.model.probabilities(frames).argmax(axis=1)


def _require_frames(frames: FramesLike | np.ndarray) -> Frames:
    if isinstance(frames, np.ndarray):
        raise UnsupportedSourceError(
            "Labeling by CVs or volumes requires coordinates, but the input is a feature array. "
            "Pass frames or trajectory files, or one label per frame."
        )
    return as_frames(frames)


def as_rule(labels: object) -> Rule | None:
    """Convert ``labels`` to a rule, or return None if it contains explicit labels."""
    if isinstance(labels, Thresholds | InVolumes):
        return labels
    if isinstance(labels, StatesModel):
        return _ModelRule(labels)
    if isinstance(labels, list | tuple) and labels and isinstance(labels[0], paths.Volume):
        return InVolumes(labels)
    return None


def convert_rule_codes(rule: Rule, codes: np.ndarray) -> pd.Categorical:
    """Convert a rule's codes to categories, dropping the ``rest`` class if it is empty."""
    classes = rule.classes
    if isinstance(rule, InVolumes) and not np.any(codes == len(rule.volumes)):
        classes = classes[: len(rule.volumes)]
    return pd.Categorical.from_codes(codes, pd.Index(classes))
