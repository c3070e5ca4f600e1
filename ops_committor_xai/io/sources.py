"""The input boundary: `resolve_sources`, and the readers of shots that are built on it."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path

import numpy as np
import pandas as pd

from ops_committor_xai.cvs.features import Features, FeaturesLike, as_features
from ops_committor_xai.cvs.volumes import StatesLike
from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.data.path_frames import PathFrames
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.data.umbrella_samples import UmbrellaSamples
from ops_committor_xai.frames.frames import FramesLike, is_frames
from ops_committor_xai.io.ops.opening import CampaignLike, has_ops_name, is_ops_file
from ops_committor_xai.io.paths import TransitionPaths
from ops_committor_xai.io.rate_file import is_rate_file
from ops_committor_xai.io.shot_file import is_shot_file
from ops_committor_xai.io.source_types import (
    CampaignSource,
    CommittorDataSource,
    FeatureArraySource,
    FramesSource,
    ShotsSource,
    Source,
    SourceOptions,
    SourceProvider,
    TableSource,
    TrajectoryFileSource,
    TransitionPathsSource,
)
from ops_committor_xai.io.tables.arrays import read_npy
from ops_committor_xai.io.trajectory_formats import get_trajectory_suffix
from ops_committor_xai.utils.exceptions import InsufficientDataError, UnsupportedSourceError
from ops_committor_xai.utils.progress import emit_warning, log_info

type SingleSourceLike = (
    CampaignLike
    | Shots
    | CommittorData
    | TransitionPaths
    | PathFrames
    | UmbrellaSamples
    | FramesLike
    | np.ndarray
    | pd.DataFrame
    | Source
    | SourceProvider
)
type SourceLike = SingleSourceLike | Sequence[SingleSourceLike]
"""A file path, an open OPS storage, shots, paths, frames or feature values, or a list of them."""

_HDF5_SIGNATURE = b"\x89HDF"


def resolve_sources(source: SourceLike, options: SourceOptions | None = None) -> list[Source]:
    """Determine the type of each input. No data are read yet.

    A list of snapshots is one trajectory, nested lists of numbers are one array, and a
    three-dimensional array is a list of feature arrays. Any other list is a list of sources.

    Parameters
    ----------
    source : SourceLike
        The user's argument. A `Source` is returned unchanged, with the options that it has.
    options : SourceOptions, optional
        How the sources will be read.

    Returns
    -------
    list of Source
        At least one source, in the order of ``source``.

    Raises
    ------
    UnsupportedSourceError
        If an item has none of the supported types.
    FileNotFoundError
        If a path does not exist. For an OPS file, this is raised when it is read.
    """
    options = options or SourceOptions()
    # The exact type matters: an OPS trajectory is a subclass of list.
    if type(source) in (list, tuple):
        assert isinstance(source, list | tuple)
        if not source:
            raise ValueError("source is an empty list, with no frames or shots. Pass at least one.")
        if _contains_numbers(source):
            return resolve_sources(np.asarray(source, dtype=float), options)
        if not is_frames(source):
            return [resolved for item in source for resolved in resolve_sources(item, options)]
    if isinstance(source, np.ndarray) and source.ndim == 3:
        return resolve_sources(list(source), options)
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".npy":
        return resolve_sources(read_npy(Path(source).expanduser()), options)
    return [_resolve_object(source, options)]


def _contains_numbers(value: object) -> bool:
    while isinstance(value, list | tuple) and type(value) in (list, tuple) and value:
        value = value[0]
    return isinstance(value, Real)


def _resolve_object(item: object, options: SourceOptions) -> Source:
    match item:
        case Source():
            return item
        case str() | os.PathLike():
            return _resolve_path(Path(item).expanduser(), options)
        case Shots():
            return ShotsSource(item, options)
        case CommittorData():
            return CommittorDataSource(item, options)
        case TransitionPaths():
            return TransitionPathsSource(item, options)
        case PathFrames():
            return FramesSource(item.frames, options, item.source_path)
        case UmbrellaSamples():
            return FramesSource(item.require_frames(), options, item.blocks)
        case pd.DataFrame():
            return FeatureArraySource(item, options)
        case _ if is_frames(item):
            return FramesSource(item, options)
        case _ if hasattr(type(item), "__array__"):
            return FeatureArraySource(np.asarray(item), options)
        case SourceProvider():
            return item._as_source()
        case _ if is_ops_file(item):
            return CampaignSource(item, options)
    raise UnsupportedSourceError(
        f"A source of type {type(item).__name__} is not supported. Pass a file path, an open OPS "
        "storage, Shots, CommittorData, TransitionPaths, frames, feature values, or a list of them."
    )


def _resolve_path(path: Path, options: SourceOptions) -> Source:
    if is_shot_file(path) or is_rate_file(path):
        return ShotsSource(path, options)
    if is_ops_file(path):
        return CampaignSource(path, options)
    if path.exists() and get_trajectory_suffix(path):
        return TrajectoryFileSource(path, options)
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Check its name and directory.")
    with path.open("rb") as file:  # A netCDF campaign may have any suffix.
        is_hdf5 = file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE
    if is_hdf5 or has_ops_name(path):
        return CampaignSource(path, options)
    return TableSource(path, options)


def read_shots(
    path: SourceLike,
    states: StatesLike | None = None,
    trust: bool = False,
    *,
    randomizers: Collection[str] = (),
    progress: bool = True,
) -> Shots:
    """Read the committor shots in OPS files and in the collector's shot files.

    Committor simulations and two-way shooting with redrawn velocities count, including rejected
    trials. Other moves are excluded, with a warning. The files are not modified.

    Parameters
    ----------
    path : path, open OPS storage or Shots, or a list of them
        Several sources are merged, provided that their states have the same definitions.
    states : sequence of Volume or str, optional
        OPS volumes, or names of stored ones. By default the campaign's, with the final state last.
        The last of two is B.
    trust : bool
        Whether code stored in the file may run, in a subprocess, where the states cannot be
        evaluated without it.
    randomizers : collection of str
        Class names of user-defined snapshot modifiers that redraw all velocities.
    progress : bool
        Whether to show a progress bar.

    Returns
    -------
    Shots
        The shooting points, and the outcome of each shot.

    Raises
    ------
    InsufficientDataError
        If no source has a usable shot.
    IncompatibleDataError
        If the sources differ in their states or topologies.
    UnsupportedSourceError
        If a source is a table or a plain trajectory.

    Examples
    --------
    >>> shots = ocx.read_shots(["tps.nc", "barrier.shots"])
    >>> n_A, n_B = shots.counts.T
    """
    options = SourceOptions(states, trust, randomizers=randomizers, progress=progress)
    results = [source.read_shots() for source in resolve_sources(path, options)]
    parts = [result.shots for result in results if result.shots is not None]
    omissions = [omission for result in results for omission in result.omissions]
    if not parts:
        raise InsufficientDataError(
            f"There are no usable shots. {' '.join(omissions)} Committor data come from a "
            "CommittorSimulation, from two-way shooting with RandomVelocities, or from "
            "collect_and_analyze or CommittorCollector, which shoot from any campaign's paths."
        )
    for omission in omissions:
        emit_warning(omission)
    shots = Shots.merge(parts)
    campaigns = [campaign for result in results for campaign in result.campaigns]
    return replace(
        shots, campaigns=(*campaigns, *shots.campaigns), remarks=(*shots.remarks, *omissions)
    )


def load_data(
    source: SourceLike,
    features: FeaturesLike | None = None,
    states: StatesLike | None = None,
    trust: bool = False,
    progress: bool = True,
) -> CommittorData:
    """Load features and outcome counts from any sources that have outcomes.

    ``features`` are computed on shots, and selected by name from tables. By default they are those
    of a `CommittorData` among the sources, or else chosen automatically.
    """
    sources = resolve_sources(source, SourceOptions(states, trust, progress=progress))
    tables = [item.read_committor_data() for item in sources if not item.has_shots]
    if features is not None:
        features = as_features(features)
        tables = [_select_features(table, features) for table in tables]
    if not (shot_sources := [item for item in sources if item.has_shots]):
        return CommittorData.concatenate(tables)

    shots = read_shots(shot_sources)
    features = features or next((table.features for table in tables if table.features), None)
    data = shots.featurize(features)
    for note in data.notes[len(shots.notes) :]:
        log_info(note, show=progress)
    return CommittorData.concatenate([data, *tables])


def load_columns(
    source: SourceLike,
    columns: FeaturesLike | np.ndarray | pd.Series | pd.DataFrame | None,
    states: StatesLike | None = None,
    trust: bool = False,
) -> CommittorData:
    """Load data as `load_data` does. ``columns`` may also be values, one row per configuration."""
    if not isinstance(columns, np.ndarray | pd.Series | pd.DataFrame):
        return load_data(source, columns, states, trust, progress=False)
    sources = resolve_sources(source, SourceOptions(states, trust, progress=False))
    parts: list[Shots | CommittorData]
    parts = [item.read_committor_data() for item in sources if not item.has_shots]
    if shot_sources := [item for item in sources if item.has_shots]:
        parts.insert(0, read_shots(shot_sources))
    stops = np.cumsum([len(part) for part in parts])
    if len(columns) != stops[-1]:
        raise ValueError(
            f"There are {len(columns)} values for {stops[-1]} configurations. Pass one row per "
            "configuration, in the order of the source."
        )
    names = getattr(columns, "columns", None)
    return CommittorData.concatenate(
        [
            part.with_values(x, names)
            if isinstance(part, CommittorData)
            else CommittorData(
                x,
                part.counts,
                names,
                part.blocks,
                state_names=part.state_names,
                uncommitted=part.uncommitted,
                pairs=part.pairs,
            )
            for x, part in zip(np.split(np.asarray(columns), stops[:-1]), parts, strict=True)
        ]
    )


def _select_features(table: CommittorData, features: Features) -> CommittorData:
    """Select the columns of ``features``, and attach ``features`` if they can be computed."""
    if table.features is features:
        return table
    if features.names == table.names and features.unresolved_names:
        return table
    names, column_names = [], set(table.names)
    for name in features.names:
        # A user's vector CV counts as one column until it is first called.
        candidates = [] if name in column_names else table.names
        names.extend([column for column in candidates if column.startswith(f"{name}[")] or [name])
    return table.select(names, features=None if features.unresolved_names else features)
