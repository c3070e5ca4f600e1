"""Detecting external trajectory files that a restarted engine has overwritten."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress

import numpy as np

from ops_committor_xai.cvs.base import FramesCV
from ops_committor_xai.cvs.library import LibraryCV
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.ops.records import Record
from ops_committor_xai.io.ops.tables import Location, OpsTables

# Equal frames give cached and recomputed values that differ only by rounding.
_TOLERANCE = 1e-3
# OPS counts UUIDs upward from a random start in each process.
_MAX_UUIDS_PER_PROCESS = 1 << 40


class OverwriteDetector:
    """Compares external frames with the CV values that were cached when they were generated.

    Parameters
    ----------
    cvs : sequence of tuple
        Each stored CV, with its rebuilt form or None.
    locate : callable
        Finds the locations of snapshots' coordinates.
    """

    def __init__(
        self,
        tables: OpsTables,
        cvs: Sequence[tuple[Record, FramesCV | None]],
        locate: Callable[[Sequence[str]], list[Location]],
    ) -> None:
        self._tables, self._cvs, self._locate = tables, cvs, locate

    def __call__(self, ids: Sequence[str], frames: Frames) -> np.ndarray:
        """Return whether each of ``frames`` differs from the one that its snapshot had."""
        is_overwritten = np.zeros(len(ids), dtype=bool)
        for record, cv in self._cvs:
            if isinstance(cv, LibraryCV):
                cached = self._tables.read_cached_values(record, ids, unitless=True)
                if len(rows := np.flatnonzero(~np.isnan(cached).any(axis=1))):
                    is_overwritten[rows] |= _are_different(cv.compute(frames[rows]), cached[rows])
        for row, location in enumerate(self._locate(ids) if self._rewritten_files else ()):
            if first_uuid := self._rewritten_files.get(location.container):
                offset = (self._tables.parse_uuid(ids[row]) | 1) - first_uuid
                is_overwritten[row] |= (
                    location.row != 0 and not 0 <= offset < _MAX_UUIDS_PER_PROCESS
                )
        return is_overwritten

    @cached_property
    def _rewritten_files(self) -> dict[str, int]:
        """The files whose first new frame is cached with two values, with its later UUID.

        This needs no CV to be evaluated, so it also covers those that are stored as code.
        """
        ids_by_file = defaultdict(list)
        for batch in self._tables.iter_snapshot_ids():
            ids = [*compress(batch, self._tables.find_snapshot_tables(batch))]
            for id, location in zip(ids, self._locate(ids), strict=True):
                if location.is_external and location.row == 1:
                    ids_by_file[location.container].append(id)
        first_uuids = {}
        for name, ids in ids_by_file.items():
            for record, _ in self._cvs if len(ids) > 1 else ():
                values = self._tables.read_cached_values(record, ids)
                if len(changes := np.flatnonzero(_are_different(values[1:], values[:-1]))):
                    first_uuids[name] = self._tables.parse_uuid(ids[changes[-1] + 1])
        return first_uuids


def _are_different(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    difference = abs(first - second)
    # Rounding can move an angle across ±π.
    return (np.minimum(difference, abs(difference - 2 * np.pi)) > _TOLERANCE).any(axis=1)
