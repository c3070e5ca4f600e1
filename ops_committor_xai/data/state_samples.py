"""Feature values of frames inside the states, whose committor is known without a shot."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ops_committor_xai.cvs.features import Features
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.exceptions import IncompatibleDataError, UntrustedCodeError


@dataclass(frozen=True, eq=False)
class StateSamples:
    """Features of frames that lie inside a state, in time order.

    They have no shots, so they are neither held-out evidence nor rows of an explanation.

    Attributes
    ----------
    x : ndarray, shape (n_frames, n_columns)
        Raw feature values.
    labels : ndarray of int, shape (n_frames,)
        Index of each frame's state.

    Raises
    ------
    ValueError
        If the shapes disagree, or a feature value is not finite.
    """

    x: np.ndarray
    labels: np.ndarray

    def __post_init__(self) -> None:
        object.__setattr__(self, "x", np.asarray(self.x, dtype=float))
        object.__setattr__(self, "labels", np.asarray(self.labels, dtype=np.int64))
        if self.x.ndim != 2 or self.labels.shape != (len(self.x),):
            raise ValueError(
                f"x has shape {self.x.shape} and labels {self.labels.shape}. Pass one row of "
                "features and one state index per frame."
            )
        if not np.isfinite(self.x).all():
            raise ValueError("x has NaN or infinite feature values. Drop those frames.")

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: np.ndarray) -> StateSamples:
        return StateSamples(self.x[rows], self.labels[rows])

    def thin(self, max_per_state: int) -> StateSamples:
        """Select evenly spaced frames of each state.

        Parameters
        ----------
        max_per_state : int
            Maximum number of frames of one state.

        Returns
        -------
        StateSamples
        """
        by_state = [np.flatnonzero(self.labels == label) for label in np.unique(self.labels)]
        rows = [
            indices[np.linspace(0, len(indices) - 1, min(len(indices), max_per_state)).astype(int)]
            for indices in by_state
        ]
        return self[np.concatenate(rows)] if rows else self


def compute_state_samples(
    features: Features, frames: Frames | None, labels: np.ndarray
) -> StateSamples | None:
    """Compute ``features`` on frames inside the states, omitting frames where one is undefined."""
    if not frames:
        return None
    try:
        x = features.compute(frames)
    except (IncompatibleDataError, UntrustedCodeError):  # A stored CV has no values for them.
        return None
    is_finite = np.isfinite(x).all(axis=1)
    return StateSamples(x[is_finite], labels[is_finite])


def concatenate_state_samples(parts: Sequence[StateSamples | None]) -> StateSamples | None:
    """Concatenate the samples that are not None or empty. Return None if there are none."""
    samples = [part for part in parts if part]
    if not samples:
        return None
    return StateSamples(
        np.concatenate([part.x for part in samples]),
        np.concatenate([part.labels for part in samples]),
    )
