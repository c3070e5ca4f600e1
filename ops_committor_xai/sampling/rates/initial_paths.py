"""The configurations from which the chains start."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import openpathsampling as paths

from ops_committor_xai.cvs.volumes import get_state_names
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.source_types import SourceOptions
from ops_committor_xai.io.sources import SourceLike, resolve_sources
from ops_committor_xai.sampling.collector.locator import StateLocator
from ops_committor_xai.utils.exceptions import IncompatibleDataError

_MAX_FRAMES_PER_PATH = 50


def read_initial_paths(
    source: SourceLike, states: Sequence[paths.Volume], max_count: int
) -> list[Frames]:
    """Read whole trajectories, and at most ``max_count`` paths from each campaign."""
    return list(_iter_paths(source, states, max_count))


def select_transition(frames: Frames, locator: StateLocator) -> Frames:
    """Select the first transition, from A to B, with both ends and at most 50 frames."""
    labels = locator.locate(frames.xyz, frames.box)
    visits = np.flatnonzero(labels >= 0)
    changes = np.flatnonzero((np.diff(labels[visits]) != 0) & (np.diff(visits) > 1))
    if not len(changes):
        first, second = get_state_names(locator.states)
        raise IncompatibleDataError(
            f"first_path must join {first} and {second} through frames outside both, but of its "
            f"{len(frames)} frames, {np.sum(labels == 0)} lie in {first} and {np.sum(labels == 1)} "
            f"in {second}. Pass a path that reaches these states, from TPS or from a run at a "
            "higher temperature."
        )
    start, stop = visits[changes[0] : changes[0] + 2]
    indices = np.unique(np.linspace(start, stop, _MAX_FRAMES_PER_PATH).round().astype(int))
    return frames[indices if labels[start] == 0 else indices[::-1]]


def _iter_paths(
    source: SourceLike, states: Sequence[paths.Volume], max_count: int
) -> Iterator[Frames]:
    for item in resolve_sources(source, SourceOptions(states, progress=False)):
        if item.has_transition_paths:
            campaign = item.read_transition_paths()
            # The later half of a campaign has had time to relax.
            positions = np.linspace(len(campaign) - 1, len(campaign) // 2, max_count)
            yield from (campaign[index] for index in dict.fromkeys(positions.astype(int).tolist()))
        else:
            yield Frames.concatenate(chunk.frames for chunk in item.iter_frames())
