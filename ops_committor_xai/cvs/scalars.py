"""Evaluation of a CV or a committor model as one value per frame."""

from __future__ import annotations

from typing import Protocol

import numpy as np
import openpathsampling as paths

from ops_committor_xai.cvs.features import as_features
from ops_committor_xai.frames.frames import Frames, FramesLike


class CommittorLike(Protocol):
    """A model that gives the reaction coordinate q of frames, such as a `CommittorModel`."""

    def q(self, x: FramesLike, /) -> np.ndarray:
        """Compute q for each frame."""


type CoordinateLike = paths.CollectiveVariable | CommittorLike
"""A scalar OPS CV, or a committor model, whose q is used."""


def compute_cv_values(cv: CoordinateLike, frames: Frames) -> np.ndarray:
    """Compute one value per frame from a scalar OPS CV, or q from a committor model."""
    values = np.asarray(
        cv.q(frames) if hasattr(cv, "q") else as_features(cv).compute(frames), float
    )
    if values.size != len(frames):
        raise ValueError(
            f"A scalar CV is required, but {getattr(cv, 'name', cv)!r} has "
            f"{values.size // len(frames)} values per frame. Choose one of its columns."
        )
    return values.reshape(-1)


def get_cv_name(cv: CoordinateLike | str | None, default: str = "cv") -> str:
    """Return the label of a coordinate for tables and plots."""
    if isinstance(cv, str):
        return cv
    return "q" if hasattr(cv, "q") else str(getattr(cv, "name", None) or default)
