"""Samples from umbrella windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ops_committor_xai.cvs.scalars import CoordinateLike, compute_cv_values
from ops_committor_xai.data.path_frames import PathFrames
from ops_committor_xai.data.umbrella_windows import Windows
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError, UnsupportedSourceError

BLOCKS_PER_WINDOW = 10


@dataclass(frozen=True, eq=False, repr=False)
class UmbrellaSamples(DisplayMixin):
    """Equilibrium samples of each window, in order of window and then of time.

    Attributes
    ----------
    windows : Windows
        The centers and force constants of the windows.
    window : ndarray of int, shape (n_samples,)
        Each sample's window index.
    values : ndarray, shape (n_samples, n_coordinates)
        The biased coordinates.
    temperature : float
        The temperature, in K.
    interval : float
        The time between a window's samples, in ps.
    frames : Frames or None
        The configurations, which reweighting onto other CVs and rates need.
    replica : ndarray of int, shape (n_samples,), or None
        The continuous trajectory that each sample belongs to, if windows exchanged replicas.
    """

    windows: Windows
    window: np.ndarray
    values: np.ndarray
    temperature: float
    interval: float
    frames: Frames | None = None
    replica: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.window)

    def _get_display_parts(self) -> list[str]:
        return [
            f"<UmbrellaSamples: {len(self):,} in {len(self.windows)} windows on "
            f"{', '.join(self.windows.names)}; {len(self) * self.interval:,.4g} ps>"
        ]

    @property
    def counts(self) -> np.ndarray:
        """The number of samples in each window."""
        return np.bincount(self.window, minlength=len(self.windows))

    @property
    def blocks(self) -> np.ndarray:
        """A label for each sample, shared by the correlated samples in a tenth of a trajectory."""
        block_in_window = BLOCKS_PER_WINDOW * self._indices_in_window // self.counts[self.window]
        trajectory = self.window if self.replica is None else self.replica
        return BLOCKS_PER_WINDOW * trajectory + block_in_window

    @property
    def relative_times(self) -> np.ndarray:
        """The position of each sample in its window's run, between 0 and 1."""
        return (self._indices_in_window + 0.5) / self.counts[self.window]

    @property
    def _indices_in_window(self) -> np.ndarray:
        return np.arange(len(self)) - (np.cumsum(self.counts) - self.counts)[self.window]

    @property
    def table(self) -> pd.DataFrame:
        """One row per sample: its window, time in ps, the biased coordinates and any replica."""
        time = (self._indices_in_window + 1) * self.interval
        values = dict(zip(self.windows.names, self.values.T, strict=True))
        replica = {} if self.replica is None else {"replica": self.replica}
        return pd.DataFrame({"window": self.window, "time": time, **values, **replica})

    def evaluate_cv(self, cv: str | CoordinateLike | ArrayLike) -> np.ndarray:
        """Evaluate a scalar coordinate on every sample.

        Parameters
        ----------
        cv : str, CV, CommittorModel or array_like
            The name of a biased coordinate, a CV, a model for its q, or one value per sample.

        Returns
        -------
        ndarray, shape (n_samples,)

        Raises
        ------
        ValueError
            If no biased coordinate has that name, or the number of values is wrong.
        """
        if isinstance(cv, str):
            if cv not in self.windows.names:
                raise ValueError(
                    f"The biased coordinates are {', '.join(self.windows.names)}, not {cv!r}. "
                    "For any other coordinate, pass the CV itself."
                )
            return self.values[:, self.windows.names.index(cv)]
        is_array = isinstance(cv, Sequence) or hasattr(type(cv), "__array__")
        values = np.asarray(cv, float) if is_array else compute_cv_values(cv, self.require_frames())
        if values.shape != (len(self),):
            raise ValueError(
                f"cv must have one value for each of {len(self)} samples, got shape {values.shape}."
            )
        return values

    def require_frames(self) -> Frames:
        """Return the configurations, which must be present.

        Returns
        -------
        Frames

        Raises
        ------
        UnsupportedSourceError
            If only the values of the biased coordinates are known.
        """
        if self.frames is None:
            raise UnsupportedSourceError(
                "These samples have no configurations. Read them with read_umbrella."
            )
        return self.frames

    def starting_frames(
        self, cv: str | CoordinateLike | ArrayLike, low: float, high: float, n: int | None = None
    ) -> PathFrames:
        """Select shooting points with ``low <= cv < high``, evenly spaced in time.

        Parameters
        ----------
        cv : str, CV, CommittorModel or array_like
            The coordinate, as in ``evaluate_cv``.
        low, high : float
            The range, in the units of ``cv``.
        n : int, optional
            The maximum number of frames. By default, all in the range.

        Returns
        -------
        PathFrames
            Their ``source_path`` is their entry in ``blocks``, so that correlated frames stay on
            one side when the shots are split for training and testing.

        Raises
        ------
        InsufficientDataError
            If no sample lies in the range.
        """
        values = self.evaluate_cv(cv)
        rows_in_range = np.flatnonzero((values >= low) & (values < high))
        if not len(rows_in_range):
            raise InsufficientDataError(
                f"No sample lies between low={low:g} and high={high:g}: the values range from "
                f"{values.min():.4g} to {values.max():.4g}. Choose a range within that, or add "
                "windows."
            )
        rows = select_evenly_spaced(rows_in_range, n)
        return PathFrames(self.require_frames()[rows], self.blocks[rows])


def select_evenly_spaced(rows: np.ndarray, n: int | None) -> np.ndarray:
    """Select at most ``n`` of ``rows``, at equal intervals."""
    return rows if n is None or n >= len(rows) else rows[np.arange(n) * len(rows) // n]
