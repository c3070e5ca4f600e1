"""Trajectories from any source, streamed into one array of features."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, override

import numpy as np
import pandas as pd

from ops_committor_xai.cvs.automatic import choose_features, describe_choice
from ops_committor_xai.cvs.columns import Column, as_columns
from ops_committor_xai.cvs.features import Features, FeaturesLike, as_features
from ops_committor_xai.frames.composition import TopologyLike
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.source_types import (
    FeatureArraySource,
    FeatureValues,
    FrameChunk,
    Source,
    SourceOptions,
)
from ops_committor_xai.io.sources import SourceLike, resolve_sources
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import (
    IncompatibleDataError,
    InsufficientDataError,
    UnsupportedSourceError,
)
from ops_committor_xai.utils.progress import create_progress_bar, log_info

type TrajectoriesLike = Trajectories | SourceLike
"""Any sources of frames or feature values, or the result of `read_trajectories`."""

_NO_FRAMES_MESSAGE = "trajectories has no frames. Pass at least one non-empty trajectory."


@dataclass(frozen=True, eq=False, repr=False)
class Trajectories(DisplayMixin):
    """The concatenated features of several trajectories, with access to their frames.

    `read_trajectories` creates it.

    Attributes
    ----------
    x : ndarray, shape (n_frames, n_columns)
        The feature values.
    lengths : ndarray of int, shape (n_trajectories,)
        The number of frames in each trajectory.
    origins : ndarray of int, shape (n_trajectories,)
        Each trajectory's index in ``sources``. An OPS file contains many trajectories.
    columns : tuple of Column
        The description of each column of ``x``.
    features : Features or None
        The features that computed ``x``, or None for plain arrays.
    sources : tuple
        The sources, from which frames are read again on demand.
    stride : int
        The number of source frames per row of ``x``.
    """

    x: np.ndarray
    lengths: np.ndarray
    origins: np.ndarray
    columns: tuple[Column, ...]
    features: Features | None
    sources: tuple[Source, ...]
    stride: int = 1

    def __len__(self) -> int:
        return len(self.x)

    @override
    def _get_display_parts(self) -> list[str]:
        return [
            f"<Trajectories: {len(self.lengths)} with {len(self):,} frames in all, "
            f"{len(self.columns)} features>"
        ]

    def _as_source(self) -> Source:
        return _TrajectoriesSource(self)

    @property
    def names(self) -> list[str]:
        """The name of each column."""
        return [column.name for column in self.columns]

    @property
    def has_frames(self) -> bool:
        """Whether the sources have coordinates, as opposed to feature values alone."""
        return self.sources[0].has_frames

    @property
    def has_column_names(self) -> bool:
        """Whether ``names`` identify the features, as opposed to numbering an array's columns."""
        source = self.sources[0]
        is_unnamed = isinstance(source, FeatureArraySource) and not source.has_column_names
        return self.features is not None or not is_unnamed

    @property
    def starts(self) -> np.ndarray:
        """The row index of each trajectory's first frame."""
        return np.cumsum(self.lengths) - self.lengths

    def locate_rows(self, rows: np.ndarray) -> pd.DataFrame:
        """Map rows of ``x`` to frames of the source trajectories.

        Parameters
        ----------
        rows : ndarray of int
            Row indices into ``x``.

        Returns
        -------
        DataFrame
            For each row, the zero-based ``trajectory`` and its ``frame`` before any stride.
        """
        trajectory = np.searchsorted(self.starts, rows, side="right") - 1
        frame = (rows - self.starts[trajectory]) * self.stride
        return pd.DataFrame({"trajectory": trajectory, "frame": frame}, pd.Index(rows, name="row"))

    def iter_chunks(self) -> Iterator[Frames]:
        """Read all frames again, in chunks.

        Yields
        ------
        Frames
            Consecutive frames, in the order of the rows of ``x``.

        Raises
        ------
        UnsupportedSourceError
            If the sources are feature arrays.
        """
        if not self.has_frames:
            raise UnsupportedSourceError(
                "These trajectories are feature arrays, which hold no coordinates. Pass frames or "
                "trajectory files instead."
            )
        for source in self.sources:
            yield from (chunk.frames for chunk in source.iter_frames())

    def compute(self, cvs: FeaturesLike) -> np.ndarray:
        """Compute other CVs on the same frames.

        Parameters
        ----------
        cvs : Features, CV or list of CVs
            The CVs to evaluate.

        Returns
        -------
        ndarray, shape (n_frames, n_columns)
        """
        features = as_features(cvs)
        return np.concatenate([features.compute(chunk) for chunk in self.iter_chunks()])

    def frames(self, rows: Sequence[int] | np.ndarray | pd.Index) -> Frames:
        """Read the configurations of selected rows.

        Parameters
        ----------
        rows : sequence of int
            Row indices into ``x``.

        Returns
        -------
        Frames
            The configurations, in the order of ``rows``.

        Raises
        ------
        ValueError
            If ``rows`` is empty or out of range.
        """
        indices, order = np.unique(np.asarray(rows, dtype=int), return_inverse=True)
        if not len(indices) or indices[0] < 0 or indices[-1] >= len(self):
            raise ValueError(f"rows must have at least one index, each from 0 to {len(self) - 1}.")
        parts, stop = [], 0
        for chunk in self.iter_chunks():
            start, stop = stop, stop + len(chunk)
            parts.append(chunk[indices[(indices >= start) & (indices < stop)] - start])
            if stop > indices[-1]:
                break
        return Frames.concatenate(parts)[order]


class _TrajectoriesSource(Source):
    """`Trajectories` as an input: its feature values, and the frames of its sources."""

    has_features = True
    description = "The source holds the features of trajectories"

    def __init__(self, data: Trajectories) -> None:
        self._data, self.has_frames = data, data.has_frames

    @override
    def read_features(self, names: Sequence[str] | None = None) -> FeatureValues:
        column_names = self._data.names if self._data.has_column_names else None
        return FeatureValues(self._data.x, column_names).select_columns(names)

    @override
    def iter_frames(self, chunk_size: int | None = None) -> Iterator[FrameChunk]:
        for index, source in enumerate(self._data.sources):
            offset = np.searchsorted(self._data.origins, index)
            for chunk in source.iter_frames(chunk_size):
                yield chunk._replace(trajectory_indices=chunk.trajectory_indices + offset)


def read_trajectories(
    trajectories: TrajectoriesLike,
    features: FeaturesLike | None = None,
    *,
    top: TopologyLike | None = None,
    stride: int = 1,
    progress: bool = True,
    choose: Callable[[Frames], FeaturesLike] = choose_features,
    observe: Callable[[Frames], None] | Callable[[np.ndarray], None] | None = None,
) -> Trajectories:
    """Compute features in chunks, so that only the feature values are held in memory.

    Parameters
    ----------
    trajectories : trajectory or list of trajectories
        Each is an MDTraj or OPS trajectory, a trajectory file, an OPS file or storage, the result
        of `read_paths`, or precomputed features: an array, a DataFrame or a table file. A
        `Trajectories` is returned unchanged.
    features : Features or list of CVs, optional
        By default, the result of ``choose``. For arrays, these describe the columns.
    top : path or topology, optional
        The topology of trajectory files that store none.
    stride : int
        Read every ``stride``-th frame.
    progress : bool
        Whether to show a progress bar and the chosen features.
    choose : callable
        Returns the features for the first chunk of frames, where ``features`` is None.
    observe : callable, optional
        Called with each chunk of frames, or once with the values of precomputed features.

    Returns
    -------
    Trajectories
        The features of all frames, concatenated.

    Raises
    ------
    IncompatibleDataError
        If the trajectories have different features, or only some have coordinates.
    ValueError
        If a feature value is not finite.

    Examples
    --------
    >>> data = ocx.read_trajectories(["run1.xtc", "run2.xtc"], top="system.pdb")
    >>> model = ocx.TSDARTrainer(3, lag=10).fit(data)
    """
    callback: Callable[[Any], None] = observe or (lambda _chunk: None)
    if isinstance(trajectories, Trajectories):
        if observe and trajectories.has_frames:
            for chunk in trajectories.iter_chunks():
                callback(chunk)
        else:
            callback(trajectories.x)
        return trajectories
    sources = tuple(resolve_sources(trajectories, SourceOptions(top=top, stride=stride)))
    features = None if features is None else as_features(features)
    if all(source.has_frames for source in sources):
        return _check_finite(_stream_frames(sources, features, stride, progress, choose, callback))
    if any(source.has_frames for source in sources):
        raise IncompatibleDataError(
            "trajectories is a mixture of feature arrays and frames. Pass only one of the two."
        )
    data = _check_finite(_concatenate_arrays(sources, features, stride))
    callback(data.x)
    return data


def read_first_frame(trajectories: TrajectoriesLike, top: TopologyLike | None = None) -> Frames:
    """Read the first frame of any sources that have coordinates."""
    for source in resolve_sources(trajectories, SourceOptions(top=top)):
        for chunk in source.iter_frames(chunk_size=1):
            return chunk.frames
    raise InsufficientDataError(_NO_FRAMES_MESSAGE)


def _stream_frames(
    sources: tuple[Source, ...],
    features: Features | None,
    stride: int,
    progress: bool,
    choose: Callable[[Frames], FeaturesLike],
    observe: Callable[[Frames], None],
) -> Trajectories:
    parts, lengths = [], []
    with create_progress_bar(label="Reading frames", show=progress, unit="frame") as bar:
        for source in sources:
            trajectory_indices = [np.empty(0, int)]
            for chunk in source.iter_frames():
                if features is None:
                    features = as_features(choose(chunk.frames))
                    log_info(describe_choice(list(features.cvs)), show=progress)
                parts.append(features.compute(chunk.frames).astype(np.float32))
                trajectory_indices.append(chunk.trajectory_indices)
                observe(chunk.frames)
                bar.update(len(chunk.frames))
            lengths.append(np.bincount(np.concatenate(trajectory_indices), minlength=1))
    if features is None or not parts:
        raise InsufficientDataError(_NO_FRAMES_MESSAGE)
    x, origins = np.concatenate(parts), np.repeat(range(len(sources)), list(map(len, lengths)))
    return Trajectories(
        x, np.concatenate(lengths), origins, features.columns, features, sources, stride
    )


def _concatenate_arrays(
    sources: tuple[Source, ...], features: Features | None, stride: int
) -> Trajectories:
    tables = [source.read_features() for source in sources]
    headers = [table.names for table in tables if table.names is not None]
    if len({frozenset(header) for header in headers}) > 1:
        raise IncompatibleDataError(
            "The tables in trajectories differ in their columns. Pass the same columns in each."
        )
    names = headers[0] if headers else None
    if features is not None and set(features.names) <= set(names or ()):
        names = features.names
    arrays = [table.select_columns(names).values for table in tables]
    arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
    shapes = {array.shape[1:] for array in arrays}
    if len(shapes) > 1 or arrays[0].ndim != 2:
        raise IncompatibleDataError(
            "Each trajectory must be an array of shape (n_frames, n_features) with the same "
            f"features, got frames of the shapes {sorted(shapes)}."
        )
    x = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    if features is None:
        columns = as_columns(names or [f"x{i}" for i in range(x.shape[1])])
    else:
        columns = features.columns
    if len(columns) != x.shape[1]:
        raise IncompatibleDataError(
            f"The array has {x.shape[1]} columns, but the features have {len(columns)}. Pass "
            "features.compute(frames), or the frames themselves."
        )
    lengths = np.array([len(array) for array in arrays])
    return Trajectories(x, lengths, np.arange(len(arrays)), columns, features, sources, stride)


def _check_finite(data: Trajectories) -> Trajectories:
    is_finite = np.isfinite(data.x)
    if not is_finite.all():
        row, column = np.argwhere(~is_finite)[0]
        trajectory, frame = data.locate_rows(np.array([row])).iloc[0]
        raise ValueError(
            f"The feature {data.names[column]!r} is {data.x[row, column]} in frame {frame} of "
            f"trajectory {trajectory}. Correct that frame, or truncate the trajectory before it."
        )
    return data
