"""Sampled excursions between states, with the stays in between."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ops_committor_xai.cvs.scalars import CoordinateLike

FREE = 0
"""The index of the unbiased ensemble: excursions of plain runs, or the innermost TIS ensemble."""

EXCURSION = np.dtype(
    [
        ("segment", "i8"),
        ("start", "i2"),
        ("end", "i2"),
        ("ensemble", "i4"),
        ("chain", "i4"),
        ("step", "i8"),
        ("lineage", "i8"),
        ("count", "f8"),
    ]
)
"""A path that was sampled ``count`` times in one ensemble, from the chain's ``step`` on.

``start`` and ``end`` are state indices, negative where the path reached no state. ``lineage`` is
constant while the ensemble keeps one replica.
"""

STAY = np.dtype(
    [("segment", "i8"), ("state", "i2"), ("chain", "i4"), ("step", "i8"), ("n_exits", "i8")]
)
"""The frames of a plain run that belong to none of its ``n_exits`` free excursions."""


@dataclass(frozen=True, eq=False)
class Excursions:
    """The input of the rate estimator. It refers to frames by segment, and holds no coordinates.

    Attributes
    ----------
    state_names : tuple of str
    rows : ndarray of EXCURSION
        In sampling order within each chain.
    sums : ndarray, shape (n_rows, n_ensembles)
        The bias of each path in each ensemble. Column `FREE` is 1.
    stays : ndarray of STAY
    offsets : ndarray, shape (n_segments + 1,)
        The first frame of each segment. An excursion's segment omits its two ends.
    coordinate : ndarray, shape (n_frames,)
        The coordinate along which the ensembles are ordered.
    coordinate_names : tuple of str
        Its name for the paths from each state.
    directions : tuple of int
        For each state, +1 if that coordinate increases on leaving it, and otherwise -1.
    evaluate_cv : callable
        Returns the value of a CV, or of a CV's name, in every frame.
    cv_names : tuple of str
        The names that ``evaluate_cv`` accepts.
    frame_time, kT : float
        In ps and kJ/mol, or in the engine's reduced units.
    is_two_way : bool
        Whether the biased ensembles hold paths of every type, which count in both time directions.
    fluxes : mapping of int to float
        Known rates of free excursions by state index, which replace the stays.
    notes : tuple of str
        Messages from reading the source.
    """

    state_names: tuple[str, ...]
    rows: np.ndarray
    sums: np.ndarray
    stays: np.ndarray
    offsets: np.ndarray
    coordinate: np.ndarray
    coordinate_names: tuple[str, ...]
    directions: tuple[int, ...]
    evaluate_cv: Callable[[CoordinateLike | str], np.ndarray]
    cv_names: tuple[str, ...]
    frame_time: float
    kT: float
    is_two_way: bool
    fluxes: Mapping[int, float]
    notes: tuple[str, ...] = ()

    @cached_property
    def segment_lengths(self) -> np.ndarray:
        """The number of frames in each segment."""
        return np.diff(self.offsets)

    @cached_property
    def lengths(self) -> np.ndarray:
        """The number of frames of each row."""
        return self.segment_lengths[self.rows["segment"]]

    @cached_property
    def is_complete(self) -> np.ndarray:
        """Whether both ends of each row lie in a state."""
        return (self.rows["start"] >= 0) & (self.rows["end"] >= 0)

    @cached_property
    def is_transition(self) -> np.ndarray:
        """Whether each row joins two different states."""
        return self.is_complete & (self.rows["start"] != self.rows["end"])

    @cached_property
    def n_chains(self) -> int:
        """The number of independent Markov chains."""
        return int(self.rows["chain"].max(initial=0)) + 1

    @cached_property
    def n_steps(self) -> int:
        """The number of steps of the longest chain."""
        return int(max(self.rows["step"].max(initial=0), self.stays["step"].max(initial=0))) + 1

    def compute_times(self, samples: np.ndarray) -> np.ndarray:
        """Compute the position of rows or stays, from 0 to 1, with the chains end to end."""
        return (samples["chain"] + (samples["step"] + 0.5) / self.n_steps) / self.n_chains

    def compute_peaks(self, state: int) -> np.ndarray:
        """Compute each row's maximum of the coordinate times the direction of ``state``.

        The peak of a transition is infinite, so that it crosses every level.
        """
        progress = np.append(self.directions[state] * self.coordinate, -np.inf)
        peaks = np.maximum.reduceat(progress, self.offsets[:-1])[self.rows["segment"]]
        return np.where(self.is_transition, np.inf, peaks)

    def get_frame_indices(self, segments: np.ndarray) -> np.ndarray:
        """Return the frame indices of ``segments``, concatenated."""
        lengths = self.segment_lengths[segments]
        shifts = self.offsets[segments] - (np.cumsum(lengths) - lengths)
        return np.arange(lengths.sum()) + np.repeat(shifts, lengths)

    def select_steps(self, first_step: int, stop_step: int) -> Excursions:
        """Keep the steps from ``first_step`` up to ``stop_step``, and renumber them from 0."""
        is_row_kept, is_stay_kept = (
            (first_step <= samples["step"]) & (samples["step"] < stop_step)
            for samples in (self.rows, self.stays)
        )
        rows, stays = self.rows[is_row_kept], self.stays[is_stay_kept]
        rows["step"] -= first_step
        stays["step"] -= first_step
        return replace(self, rows=rows, sums=self.sums[is_row_kept], stays=stays)
