"""Selection of the frames that the 3-D view shows: transition states and one path."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.frames.frames import Frames, FramesLike, as_frames
from ops_committor_xai.io.source_types import Source
from ops_committor_xai.models.committor.histogram import BARRIER_HALF_WIDTH
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.utils.exceptions import (
    IncompatibleDataError,
    InsufficientDataError,
    UntrustedCodeError,
)

_MAX_TRANSITION_STATES, _MAX_PATH_FRAMES, _MIN_FRAMES = 20, 100, 5
_MAX_POSITIONS_PER_SCENE = 1_000_000
# At a transition state between two states, the other states together are less probable than this.
_MAX_OTHER_PROBABILITY = 1 / 3


@dataclass(frozen=True, eq=False)
class Scene:
    """Frames with their ``indices`` in their source, and their ``q`` between two ``states``."""

    name: str
    frames: Frames
    indices: np.ndarray
    q: np.ndarray
    states: tuple[str, str]
    is_path: bool = False
    is_transition_state: bool = False


def select_scenes(
    model: CommittorModel,
    data: CommittorData,
    frames: Frames,
    sources: Sequence[Source],
    path: FramesLike | None,
) -> list[Scene]:
    """Select each pair of states' transition states among ``frames``, the rows of ``data``.

    The last scene is ``path``, or else a path of ``sources``, or else ``frames`` in order of q.
    """
    outputs = model.compute_outputs(data)
    scenes = list(_iter_transition_state_scenes(model, outputs, frames))
    if path is not None:
        return [*scenes, _build_path_scene(model, as_frames(path), "Path")]
    for source in sources:
        # A committor simulation has no paths, and a stored CV may have no values along them.
        with suppress(IncompatibleDataError, InsufficientDataError, UntrustedCodeError):
            if source.has_transition_paths:
                paths = source.read_transition_paths()
                order = np.argsort(paths.lengths, kind="stable")
                weights = np.cumsum(paths.weights[order])
                median_path = paths[int(order[np.searchsorted(weights, weights[-1] / 2)])]
                return [*scenes, _build_path_scene(model, median_path, "Transition path")]
    pair = (0, len(model.state_names) - 1)
    q = _compute_pair_q(outputs, pair)
    rows = np.argsort(q)[_subsample_indices(len(q), _MAX_PATH_FRAMES, frames)]
    name, states = "Shooting points in order of q", _get_pair_names(model, pair)
    return [*scenes, Scene(name, frames[rows], rows, q[rows], states)]


def _iter_transition_state_scenes(
    model: CommittorModel, outputs: np.ndarray, frames: Frames
) -> Iterator[Scene]:
    p = np.exp(model.compute_log_probabilities(outputs))
    for pair in combinations(range(len(model.state_names)), 2):
        q, states = _compute_pair_q(outputs, pair), _get_pair_names(model, pair)
        is_between = 1 - p[:, pair].sum(axis=1) < _MAX_OTHER_PROBABILITY
        rows = np.flatnonzero((np.abs(q) < BARRIER_HALF_WIDTH) & is_between)
        if len(rows):
            rows = rows[_subsample_indices(len(rows), _MAX_TRANSITION_STATES, frames)]
            name = "Transition states" + (f", {' to '.join(states)}" if p.shape[1] > 2 else "")
            yield Scene(name, frames[rows], rows, q[rows], states, is_transition_state=True)


def _build_path_scene(model: CommittorModel, frames: Frames, name: str) -> Scene:
    rows = _subsample_indices(len(frames), _MAX_PATH_FRAMES, frames)
    outputs = model.compute_outputs(frames[rows])
    start_log_p, end_log_p = model.compute_log_probabilities(outputs[[0, -1]])
    start = int(start_log_p.argmax())
    end = next(int(state) for state in np.argsort(-end_log_p) if state != start)
    pair = (min(start, end), max(start, end))
    q, states = _compute_pair_q(outputs, pair), _get_pair_names(model, pair)
    return Scene(name, frames[rows], rows, q, states, is_path=True)


def _compute_pair_q(outputs: np.ndarray, pair: tuple[int, ...]) -> np.ndarray:
    """Return q itself, or for the logits of several states, half the log odds of the pair."""
    return (
        outputs[:, 0] if outputs.shape[1] == 1 else (outputs[:, pair[1]] - outputs[:, pair[0]]) / 2
    )


def _get_pair_names(model: CommittorModel, pair: tuple[int, ...]) -> tuple[str, str]:
    return model.state_names[pair[0]], model.state_names[pair[1]]


def _subsample_indices(count: int, max_count: int, frames: Frames) -> np.ndarray:
    """Return evenly spaced indices below ``count``, and fewer for a large system."""
    limit = np.clip(_MAX_POSITIONS_PER_SCENE // frames.n_atoms, _MIN_FRAMES, max_count)
    return np.linspace(0, count - 1, min(count, limit)).round().astype(int)
