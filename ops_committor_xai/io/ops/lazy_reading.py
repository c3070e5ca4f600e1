"""Stored snapshots as frames whose coordinates stay in the OPS file."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

import numpy as np

from ops_committor_xai.frames.frames import Frames, get_chunk_size
from ops_committor_xai.frames.lazy_frames import LazyFrames
from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.io.ops.opening import is_simstore, open_ops
from ops_committor_xai.utils.file_locks import get_revision


def read_lazy_frames(file: OpsFile, ids: Sequence[str]) -> Frames:
    """Read these snapshots, leaving their coordinates in the file if they exceed one chunk."""
    if len(ids) <= get_chunk_size(file.n_atoms):
        return file.read_frames(ids)
    boxes = [file.read_boxes(chunk) for chunk in file.iter_id_chunks(ids)]
    return _create_lazy_frames(file, ids, np.concatenate(boxes))


class DistinctFrames:
    """Collects the distinct configurations among snapshots, one chunk at a time.

    Attributes
    ----------
    ids_by_key : dict
        The first snapshot of each configuration by its fingerprint, in the order of `get_frames`.
    """

    def __init__(self, file: OpsFile) -> None:
        self._file = file
        self.ids_by_key: dict[str, str] = {}
        self._rows: dict[str, int] = {}
        self._boxes: list[np.ndarray] = []
        self._parts: list[Frames] = []

    def __len__(self) -> int:
        return len(self._rows)

    def add_snapshots(self, ids: Sequence[str]) -> list[int]:
        """Add snapshots, and return the row of each one's configuration."""
        rows_by_id = {}
        for chunk in self._file.iter_id_chunks(list(dict.fromkeys(ids))):
            frames, new_indices = self._file.read_frames(chunk), []
            for index, key in enumerate(frames.compute_fingerprints()):
                if key not in self._rows:
                    self._rows[key], self.ids_by_key[key] = len(self), chunk[index]
                    new_indices.append(index)
                rows_by_id[chunk[index]] = self._rows[key]
            self._boxes.append(frames.get_box_or_zeros()[new_indices])
            if len(self) <= get_chunk_size(self._file.n_atoms):
                self._parts.append(frames[new_indices])
            else:
                self._parts.clear()
        return [rows_by_id[id] for id in ids]

    def get_frames(self) -> Frames:
        """Return the configurations, in memory only if they fit in one chunk."""
        if self._parts:
            return Frames.concatenate(self._parts)
        ids, box = [*self.ids_by_key.values()], np.concatenate(self._boxes)
        return _create_lazy_frames(self._file, ids, box, [*self.ids_by_key])


def _create_lazy_frames(
    file: OpsFile, ids: Sequence[str], box: np.ndarray, fingerprints: list[str] | None = None
) -> Frames:
    first = file.read_frames(ids[:1])
    frames = LazyFrames(
        _CoordinateReader(file, ids), (len(ids), *first.shape[1:]), fingerprints=fingerprints
    )
    return frames.replace(**{**first.get_attributes(), "box": box if box.any() else None})


class _CoordinateReader:
    """Reads snapshots by their locations, since indexing a file's UUIDs takes long."""

    def __init__(self, file: OpsFile, ids: Sequence[str]) -> None:
        self._path, self._ids = file.path.resolve(), ids
        self._revision = get_revision(self._path)
        self._locations = file.locate_coordinates(ids)
        # SQLite locks nothing between queries. An open netCDF file would block every writer.
        self._database: OpsFile | None = None
        if is_simstore(self._path):
            stack = ExitStack()
            self._database = stack.enter_context(open_ops(self._path))
            weakref.finalize(self, stack.close)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        with self._open() as file:
            if not self._database and (revision := get_revision(self._path)) != self._revision:
                self._locations, self._revision = file.locate_coordinates(self._ids), revision
            return file.read_locations([self._locations[row] for row in rows.tolist()])

    def _open(self) -> AbstractContextManager[OpsFile]:
        if self._database:
            return nullcontext(self._database)
        if not self._path.exists():
            raise FileNotFoundError(
                f"The coordinates of these frames are in {self._path}, which has been moved or "
                "deleted. Restore it, or read it from its new path."
            )
        return open_ops(self._path)
