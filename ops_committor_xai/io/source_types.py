"""Typed sources. Each implements the read operations that its content allows."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, override, runtime_checkable

import numpy as np
import pandas as pd

from ops_committor_xai.cvs.features import Features
from ops_committor_xai.cvs.volumes import (
    StatesLike,
    compute_state_key,
    get_state_names,
    probe_state_cvs,
)
from ops_committor_xai.data.committor_data import CommittorData, find_column_indices
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.data.stored_cv import CampaignCVs
from ops_committor_xai.frames.composition import TopologyLike
from ops_committor_xai.frames.frames import Frames, FramesLike
from ops_committor_xai.io.ops.opening import CampaignLike, get_file_path, open_ops
from ops_committor_xai.io.ops.outcomes import read_ops_shots
from ops_committor_xai.io.ops.trajectories import iter_trajectory_chunks
from ops_committor_xai.io.paths import TransitionPaths, read_paths
from ops_committor_xai.io.rate_file import RateStore, is_rate_file
from ops_committor_xai.io.shot_file import read_shot_file
from ops_committor_xai.io.tables.reader import parse_table, read_feature_columns, read_table
from ops_committor_xai.io.trajectory_files import iter_frames
from ops_committor_xai.utils.exceptions import UnsupportedSourceError

type Content = Literal["shots", "outcomes", "frames", "transition_paths", "features"]

_REQUIREMENTS: dict[Content, tuple[str, str]] = {
    "shots": ("shots with their coordinates", "an OPS file, a shot file or Shots"),
    "outcomes": (
        "the outcomes of shots",
        "an OPS file, a shot file, a table, Shots or CommittorData. To shoot from frames, use "
        "CommittorCollector (committor-xai collect --from). To find states in them, use "
        "TSDARTrainer (committor-xai states)",
    ),
    "frames": ("coordinates", "frames, a trajectory file, an OPS file or a shot file"),
    "transition_paths": ("transition paths", "a TPS or TIS campaign, or TransitionPaths"),
    "features": ("feature values", "an array, a DataFrame, a table or CommittorData"),
}


@dataclass(frozen=True)
class SourceOptions:
    """How sources are read. Each source uses the options that apply to it.

    Attributes
    ----------
    states : sequence of Volume or str, optional
        The states that label or order the outcomes. By default, those of the source.
    trust : bool
        Whether code stored in an OPS file may run.
    top : path or topology, optional
        The topology of trajectory files that store none.
    stride : int
        Read every ``stride``-th frame of each trajectory, or row of each feature table.
    randomizers : collection of str
        Class names of user-defined snapshot modifiers that redraw all velocities.
    table : mapping
        Keyword arguments of `read_table`, for table files.
    progress : bool
        Whether to show progress.
    """

    states: StatesLike | None = None
    trust: bool = False
    top: TopologyLike | None = None
    stride: int = 1
    randomizers: Collection[str] = ()
    table: Mapping[str, Any] = field(default_factory=dict)
    progress: bool = True

    def __post_init__(self) -> None:
        if self.stride < 1:
            raise ValueError(f"stride must be at least 1, got {self.stride}.")


class SourceShots(NamedTuple):
    """A source's shots, if any, its stored CVs, and messages on the moves that were excluded."""

    shots: Shots | None
    campaigns: Sequence[CampaignCVs] = ()
    omissions: Sequence[str] = ()


class FrameChunk(NamedTuple):
    """Consecutive frames, each with its trajectory's index in the source and its path id or -1."""

    frames: Frames
    trajectory_indices: np.ndarray
    path_ids: np.ndarray | int = -1


class WeightedPath(NamedTuple):
    """A transition path with its id and its Monte Carlo weight."""

    frames: Frames
    path_id: int
    weight: float


class FeatureValues(NamedTuple):
    """Feature values, with the column names where the source has them."""

    values: np.ndarray
    names: list[str] | None = None

    def select_columns(self, names: Sequence[str] | None) -> FeatureValues:
        """Select columns by name. Unnamed columns are assumed to be in the requested order."""
        if names is None or self.names is None or list(names) == self.names:
            return self
        return FeatureValues(self.values[:, find_column_indices(self.names, names)], list(names))


class Source:
    """A resolved input. An operation that its content does not allow raises an error.

    The ``has_*`` flags state the content, and with it the operations that a subclass overrides.
    """

    has_shots = has_outcomes = has_frames = has_transition_paths = has_features = False
    description: str

    def require(self, content: Content) -> None:
        """Raise `UnsupportedSourceError` unless the source has ``content``."""
        if not getattr(self, f"has_{content}"):
            raise self._make_error(content)

    def read_shots(self) -> SourceShots:
        """Read the shots with their configurations."""
        raise self._make_error("shots")

    def read_committor_data(self) -> CommittorData:
        """Read precomputed features with their outcome counts."""
        raise self._make_error("outcomes")

    def iter_frames(self, chunk_size: int | None = None) -> Iterator[FrameChunk]:
        """Yield all frames in chunks, by default of about a million atom positions."""
        raise self._make_error("frames")

    def read_transition_paths(self) -> TransitionPaths:
        """Read the index of the transition paths, without their frames."""
        raise self._make_error("transition_paths")

    def read_features(self, names: Sequence[str] | None = None) -> FeatureValues:
        """Read the precomputed features ``names``, by default all."""
        raise self._make_error("features")

    def iter_transition_paths(self) -> Iterator[WeightedPath]:
        """Yield each transition path."""
        paths = self.read_transition_paths()
        return map(WeightedPath, paths, paths.ids, paths.weights)

    def compute_features(self, features: Features) -> np.ndarray:
        """Compute ``features`` on all frames, in the single precision of stored coordinates."""
        parts = [features.compute(chunk.frames).astype(np.float32) for chunk in self.iter_frames()]
        return np.concatenate(parts) if parts else np.empty((0, len(features.columns)), np.float32)

    def _make_error(self, content: Content) -> UnsupportedSourceError:
        requirement, hint = _REQUIREMENTS[content]
        return UnsupportedSourceError(
            f"{self.description}, but this call requires {requirement}. Pass {hint}."
        )


@runtime_checkable
class SourceProvider(Protocol):
    """A result of a later stage, such as `Trajectories`, that can be an input again."""

    def _as_source(self) -> Source: ...


class CampaignSource(Source):
    """An OPS file or open storage. Its frames are those of all stored trajectories."""

    has_shots = has_outcomes = has_frames = True

    def __init__(self, campaign: CampaignLike, options: SourceOptions) -> None:
        self.campaign, self.options = campaign, options
        self.description = f"{get_file_path(campaign)} is an OPS file"

    @cached_property
    def has_transition_paths(self) -> bool:  # type: ignore[override]
        """Whether the file has steps, unlike one that holds only an initial trajectory."""
        with open_ops(self.campaign) as file:
            return bool(file.read_rows("steps", []))

    @override
    def read_shots(self) -> SourceShots:
        options = self.options
        result = read_ops_shots(
            self.campaign, options.states, options.trust, options.randomizers, options.progress
        )
        return SourceShots(result.shots, [result.campaign], result.omissions)

    @override
    def iter_frames(self, chunk_size: int | None = None) -> Iterator[FrameChunk]:
        with open_ops(self.campaign) as file:
            for chunk in iter_trajectory_chunks(file, None, self.options.stride, chunk_size):
                yield FrameChunk(*chunk)

    @override
    def read_transition_paths(self) -> TransitionPaths:
        return read_paths(self.campaign, self.options.states, self.options.trust)


class ShotsSource(Source):
    """`Shots` or a shot file. Its frames are the shooting points."""

    has_shots = has_outcomes = has_frames = True

    def __init__(self, shots: Shots | Path, options: SourceOptions) -> None:
        self._shots, self.options = shots, options
        self.path = shots if isinstance(shots, Path) else None
        self.description = f"{self.path or 'The source'} holds shots"

    @override
    def read_shots(self) -> SourceShots:
        # Without their trajectories, shots cannot be relabeled: states can only reorder them.
        shots, states = self._load_shots(), self.options.states
        if states is None:
            return SourceShots(shots)
        names = _resolve_state_names(states)
        if any(isinstance(state, str) for state in states) or not shots.state_keys:
            return SourceShots(shots.with_state_order(names))
        keys, probes = [*map(compute_state_key, states)], probe_state_cvs(states, shots.frames)
        return SourceShots(shots.with_states(names, keys, probes))

    @override
    def iter_frames(self, chunk_size: int | None = None) -> Iterator[FrameChunk]:
        shots = self._load_shots()
        path_ids = np.full(len(shots), -1)
        np.maximum.at(path_ids, shots.table["configuration"], shots.table["source_path"].to_numpy())
        return FramesSource(shots.frames, self.options, path_ids).iter_frames(chunk_size)

    @override
    def compute_features(self, features: Features) -> np.ndarray:
        shots = replace(self._load_shots(), state_frames=None, state_labels=np.empty(0, int))
        return shots.featurize(features).x[:: self.options.stride]

    def _load_shots(self) -> Shots:
        if not isinstance(self._shots, Path):
            return self._shots
        return read_shot_file(self._shots, RateStore if is_rate_file(self._shots) else None)


class TransitionPathsSource(Source):
    """The result of `read_paths`. Each path is one trajectory."""

    has_frames = has_transition_paths = True
    description = "The source holds transition paths"

    def __init__(self, paths: TransitionPaths, options: SourceOptions) -> None:
        self._paths, self.options = paths, options

    @override
    def iter_frames(self, chunk_size: int | None = None) -> Iterator[FrameChunk]:
        for index, path in enumerate(self.iter_transition_paths()):
            for frames in iter_frames(path.frames, None, chunk_size, self.options.stride):
                yield FrameChunk(frames, np.full(len(frames), index), path.path_id)

    @override
    def read_transition_paths(self) -> TransitionPaths:
        return self._paths


class FramesSource(Source):
    """One trajectory in memory, optionally with the id of each frame's source path."""

    has_frames = True
    description = "The source holds frames"

    def __init__(
        self, frames: FramesLike, options: SourceOptions, path_ids: np.ndarray | None = None
    ) -> None:
        self._frames, self.options = frames, options
        self._path_ids = None if path_ids is None else path_ids[:: options.stride]

    @override
    def iter_frames(self, chunk_size: int | None = None) -> Iterator[FrameChunk]:
        stop = 0
        for frames in iter_frames(self._frames, None, chunk_size, self.options.stride):
            start, stop = stop, stop + len(frames)
            path_ids = -1 if self._path_ids is None else self._path_ids[start:stop]
            yield FrameChunk(frames, np.zeros(len(frames), int), path_ids)

    @override
    def compute_features(self, features: Features) -> np.ndarray:
        if self.options.stride > 1:
            return super().compute_features(features)
        return features.compute(self._frames)


class TrajectoryFileSource(Source):
    """A file in any format that MDTraj reads."""

    has_frames = True

    def __init__(self, path: Path, options: SourceOptions) -> None:
        self.path, self.options = path, options
        is_amber = path.suffix.lower() == ".nc"
        self.description = f"{path} holds frames" + (
            " (it is an AMBER trajectory, not an OPS file)" if is_amber else ""
        )

    @override
    def iter_frames(self, chunk_size: int | None = None) -> Iterator[FrameChunk]:
        for frames in iter_frames(self.path, self.options.top, chunk_size, self.options.stride):
            yield FrameChunk(frames, np.zeros(len(frames), int))


class TableSource(Source):
    """A file that `read_table` reads."""

    has_outcomes = has_features = True

    def __init__(self, path: Path, options: SourceOptions) -> None:
        self.path, self.options = path, options
        self.description = (
            f"{path} is not an OPS file, a shot file or a trajectory file, so it is read as a table"
        )

    @override
    def read_committor_data(self) -> CommittorData:
        return _reorder_states(read_table(self.path, **self.options.table), self.options.states)

    @override
    def read_features(self, names: Sequence[str] | None = None) -> FeatureValues:
        keywords = {key: self.options.table.get(key) for key in ("names", "sheet", "decimal")}
        values, column_names = read_feature_columns(self.path, names, **keywords)
        return FeatureValues(values[:: self.options.stride], column_names)


class CommittorDataSource(Source):
    """Features and outcome counts in memory."""

    has_outcomes = has_features = True
    description = "The source is CommittorData, without coordinates"

    def __init__(self, data: CommittorData, options: SourceOptions) -> None:
        self._data, self.options = data, options

    @override
    def read_committor_data(self) -> CommittorData:
        return _reorder_states(self._data, self.options.states)

    @override
    def read_features(self, names: Sequence[str] | None = None) -> FeatureValues:
        values = self._data.x[:: self.options.stride]
        return FeatureValues(values, self._data.names).select_columns(names)


class FeatureArraySource(Source):
    """An array or a DataFrame of feature values. A DataFrame may also have outcome columns."""

    has_features = True
    description = "The source holds feature values"

    def __init__(self, values: np.ndarray | pd.DataFrame, options: SourceOptions) -> None:
        self._values, self.options = values, options

    @property
    def has_column_names(self) -> bool:
        """Whether the columns are named."""
        return isinstance(self._values, pd.DataFrame)

    @override
    def read_committor_data(self) -> CommittorData:
        if not isinstance(self._values, pd.DataFrame):
            return super().read_committor_data()
        table = self._values.rename(columns=str).reset_index(drop=True).rename_axis("row")
        return _reorder_states(parse_table(table, "the DataFrame"), self.options.states)

    @override
    def read_features(self, names: Sequence[str] | None = None) -> FeatureValues:
        stride = self.options.stride
        if not isinstance(self._values, pd.DataFrame):
            return FeatureValues(self._values[::stride] if stride > 1 else self._values)
        table = self._values.rename(columns=str)
        if names is not None:
            table = table.iloc[:, find_column_indices(list(table.columns), names)]
        return FeatureValues(table.to_numpy(dtype=float)[::stride], list(table.columns))


def _resolve_state_names(states: StatesLike) -> list[str]:
    volume_names = iter(get_state_names([state for state in states if not isinstance(state, str)]))
    return [state if isinstance(state, str) else next(volume_names) for state in states]


def _reorder_states(data: CommittorData, states: StatesLike | None) -> CommittorData:
    return data if states is None else data.with_state_order(_resolve_state_names(states))
