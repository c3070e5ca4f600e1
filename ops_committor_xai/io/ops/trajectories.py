"""The frames of stored trajectories, read in chunks whatever the trajectories' lengths."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

import numpy as np

from ops_committor_xai.frames.frames import Frames, get_chunk_size
from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.io.ops.lazy_reading import read_lazy_frames

_TRAJECTORIES_PER_BATCH = 500


def iter_trajectory_snapshots(file: OpsFile, ids: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each nonempty trajectory's id with the ids of its snapshots."""
    for start in range(0, len(ids), _TRAJECTORIES_PER_BATCH):
        batch = ids[start : start + _TRAJECTORIES_PER_BATCH]
        rows = file.read_rows("trajectories", ["snapshots"], batch)
        for id in batch:
            if id in rows and (snapshots := file.parse_references(rows[id][0])):
                yield id, snapshots


def iter_trajectory_chunks(
    file: OpsFile, ids: Sequence[str] | None = None, stride: int = 1, size: int | None = None
) -> Iterator[tuple[Frames, np.ndarray]]:
    """Yield chunks of these trajectories, or of all, with each frame's trajectory index."""
    trajectories = iter_trajectory_snapshots(
        file, [*file.read_rows("trajectories", [])] if ids is None else ids
    )
    frames = (
        (id, index)
        for index, (_, snapshot_ids) in enumerate(trajectories)
        for id in snapshot_ids[::stride]
    )
    while chunk := list(islice(frames, size or get_chunk_size(file.n_atoms))):
        yield file.read_frames([id for id, _ in chunk]), np.array([index for _, index in chunk])


def iter_trajectory_frames(file: OpsFile, ids: Sequence[str]) -> Iterator[Frames]:
    """Yield these trajectories one at a time. One longer than a chunk stays in the file."""
    batch: list[list[str]] = []
    frame_count, size = 0, get_chunk_size(file.n_atoms)
    for _, snapshots in iter_trajectory_snapshots(file, ids):
        if batch and frame_count + len(snapshots) > size:
            yield from _read_batch(file, batch)
            batch, frame_count = [], 0
        batch.append(snapshots)
        frame_count += len(snapshots)
    yield from _read_batch(file, batch)


def _read_batch(file: OpsFile, trajectories: list[list[str]]) -> Iterator[Frames]:
    frames = read_lazy_frames(file, [id for snapshots in trajectories for id in snapshots])
    bounds = np.cumsum([0, *map(len, trajectories)]).tolist()
    return (frames[start:stop] for start, stop in pairwise(bounds))
