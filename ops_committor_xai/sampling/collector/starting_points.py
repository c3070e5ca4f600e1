"""Choosing configurations to shoot from."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from ops_committor_xai.cvs.features import Features
from ops_committor_xai.cvs.scalars import CoordinateLike, compute_cv_values
from ops_committor_xai.cvs.volumes import StatesLike
from ops_committor_xai.data.path_frames import PathFrames
from ops_committor_xai.frames.composition import TopologyLike
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.frames.lazy_frames import LazyFrames
from ops_committor_xai.frames.spooling import FrameSpool
from ops_committor_xai.io.source_types import Source, SourceOptions
from ops_committor_xai.io.sources import SourceLike, resolve_sources
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.progress import create_progress_bar, emit_warning
from ops_committor_xai.utils.types import QuantityLike
from ops_committor_xai.utils.units import strip_units

type Window = tuple[CoordinateLike, QuantityLike, QuantityLike]


def starting_points(
    source: SourceLike,
    n: int,
    *,
    window: Window | None = None,
    top: TopologyLike | None = None,
    states: StatesLike | None = None,
    trust: bool = False,
    seed: int | None = 0,
    progress: bool = True,
) -> PathFrames:
    """Draw ``n`` distinct frames at random, as shooting points for a `CommittorCollector`.

    Parameters
    ----------
    source : SourceLike
        Any sources with coordinates. From a TPS or TIS campaign, including one-way shooting, the
        interior frames of the transition paths are drawn by their Monte Carlo weight. Trajectory
        files are streamed.
    n : int
        The number of frames. If the sources have fewer, all are returned, with a warning.
    window : (CV, low, high), optional
        Draw only frames with ``low <= CV < high``, in nm or radians.
    top : path or topology, optional
        The topology of trajectory files that store none.
    states, trust
        As in `read_paths`.
    seed : int or None
        The random seed. It is fixed by default, so that a resumed script draws the same frames.
    progress : bool
        Whether to show a progress bar.

    Returns
    -------
    PathFrames
        The frames, and the id of each frame's source path, or -1 where it is unknown.

    Raises
    ------
    InsufficientDataError
        If the sources have no frames, or none within ``window``.
    UnsupportedSourceError
        If a source has no coordinates.

    Examples
    --------
    >>> frames = ocx.starting_points("tps.nc", 20, window=(phi, -0.2, 0.2))
    >>> shots = collector.run(frames, 10)
    """
    if n < 1:
        raise ValueError(f"n must be at least 1, got {n}. Request at least one frame.")
    sources = resolve_sources(source, SourceOptions(states, trust, top, progress=progress))
    if window is None and len(sources) == 1 and sources[0].has_transition_paths:
        sample = sources[0].read_transition_paths().sample(n, seed)
    else:
        reservoir = _Reservoir(n, window, np.random.default_rng(seed))
        with create_progress_bar(label="Choosing frames", show=progress, unit=" frames") as bar:
            for item in sources:
                for frames, path_ids, weight in _iter_candidates(item):
                    reservoir.add_frames(frames, path_ids, weight)
                    bar.update(len(frames))
        sample = reservoir.get_sample()
    if len(sample) < n:
        emit_warning(f"There are only {len(sample):,} frames to choose from, fewer than n={n:,}.")
    return sample


def _iter_candidates(source: Source) -> Iterator[tuple[Frames, np.ndarray | int, float]]:
    """Yield chunks of frames, with their path ids and their weight."""
    if source.has_transition_paths:
        for frames, path_id, weight in source.iter_transition_paths():
            yield frames[1:-1], path_id, weight
    else:
        for chunk in source.iter_frames():
            yield chunk.frames, chunk.path_ids, 1.0


class _Reservoir:
    """One-pass weighted sampling without replacement: keeps the smallest keys Exp(1) / weight."""

    def __init__(self, size: int, window: Window | None, rng: np.random.Generator) -> None:
        self.size, self.rng = size, rng
        self.cv = None if window is None else Features([window[0]])
        self.bounds = None if window is None else (strip_units(window[1]), strip_units(window[2]))
        self.min_value, self.max_value = math.inf, -math.inf
        self.threshold = math.inf
        self.parts: list[tuple[Frames, np.ndarray, np.ndarray]] = []
        self.frame_count = 0
        self.spool = FrameSpool()

    def add_frames(self, frames: Frames, path_ids: np.ndarray | int, weight: float) -> None:
        keys = self.rng.exponential(1 / weight, len(frames))
        rows = np.flatnonzero(keys < self.threshold)
        if len(rows):
            rows = rows[self._is_in_window(frames[rows])]
        if len(rows):
            path_ids = np.broadcast_to(path_ids, len(frames))
            self.parts.append((self.spool.store(frames[rows]), keys[rows], path_ids[rows]))
            self.frame_count += len(rows)
        if self.frame_count > 2 * self.size:
            self._discard_excess()

    def get_sample(self) -> PathFrames:
        if self.parts:
            self._discard_excess()
            frames, _, path_ids = self.parts[0]
            frames = frames.load_if_small() if isinstance(frames, LazyFrames) else frames
            return PathFrames(frames, path_ids)
        if self.bounds is None or self.min_value > self.max_value:
            raise InsufficientDataError("source has no frames to shoot from.")
        raise InsufficientDataError(
            f"No frame lies in the window from {self.bounds[0]:g} to {self.bounds[1]:g}: the CV's "
            f"values run from {self.min_value:g} to {self.max_value:g}. Units are nm and radians."
        )

    def _is_in_window(self, frames: Frames) -> np.ndarray:
        if self.cv is None or self.bounds is None:
            return np.ones(len(frames), dtype=bool)
        values = compute_cv_values(self.cv, frames)
        self.min_value = min(self.min_value, values.min())
        self.max_value = max(self.max_value, values.max())
        return (self.bounds[0] <= values) & (values < self.bounds[1])

    def _discard_excess(self) -> None:
        frames = Frames.concatenate(part[0] for part in self.parts)
        keys = np.concatenate([part[1] for part in self.parts])
        path_ids = np.concatenate([part[2] for part in self.parts])
        order = np.argsort(keys)
        # One-way shooting leaves the same frame in many paths.
        is_duplicate = pd.Index(frames.compute_fingerprints())[order].duplicated()
        rows = np.sort(order[~is_duplicate][: self.size])
        self.parts, self.frame_count = [(frames[rows], keys[rows], path_ids[rows])], len(rows)
        if len(rows) == self.size:
            self.threshold = keys[rows].max()
