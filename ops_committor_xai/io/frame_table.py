"""Rows of coordinates in a journal, which stay on disk once they are many."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import numpy as np

from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.frames.lazy_frames import LazyFrames
from ops_committor_xai.utils.journal import RecordLocation, Records

MAX_RESIDENT_BYTES = 8_000_000
"""The size of the first rows of a table, which are kept in memory."""

_VECTOR_FIELDS = ("xyz", "velocities")


class GrowableArray:
    """An array with amortized constant-time appends."""

    def __init__(self, dtype: np.dtype) -> None:
        self.filled = self._buffer = np.empty(0, dtype)

    def extend(self, rows: np.ndarray) -> None:
        """Append ``rows``."""
        start = len(self.filled)
        if start + len(rows) > len(self._buffer):
            self._buffer = np.empty(2 * start + len(rows), self._buffer.dtype)
            self._buffer[:start] = self.filled
        self._buffer[start : start + len(rows)] = rows
        self.filled = self._buffer[: start + len(rows)]


class FrameTable:
    """Rows of ``dtype``, which has the fields ``box`` and ``xyz``. ``records`` is their file."""

    def __init__(self, dtype: np.dtype, records: Records | None) -> None:
        self.dtype, self._records = dtype, records
        self._index_fields = [name for name in dtype.names or () if name not in _VECTOR_FIELDS]
        self._index = GrowableArray(np.dtype([(name, dtype[name]) for name in self._index_fields]))
        self._resident_rows = GrowableArray(dtype)
        self._locations: list[RecordLocation] = []

    def __len__(self) -> int:
        return len(self.index)

    @property
    def index(self) -> np.ndarray:
        """All rows, without their coordinates and velocities."""
        return self._index.filled

    def encode(self, frames: Frames, **fields: object) -> bytes:
        """Encode ``frames`` with the values of the other fields, as the payload of a record."""
        rows = np.empty(len(frames), self.dtype)
        for name, value in {"box": frames.get_box_or_zeros(), "xyz": frames.xyz, **fields}.items():
            rows[name] = value
        return rows.tobytes()

    def extend(self, payload: bytes, location: RecordLocation | None) -> None:
        """Add the rows of a record. A payload that was too large to load is read in parts."""
        for offset, rows in self._iter_parts(payload, location):
            self._index.extend(rows[self._index_fields])
            if location is None or len(self) * self.dtype.itemsize <= MAX_RESIDENT_BYTES:
                self._resident_rows.extend(rows)
            else:
                size = self.dtype.itemsize
                self._locations += [
                    RecordLocation(offset + i * size, size, zlib.crc32(row.tobytes()))
                    for i, row in enumerate(rows)
                ]

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return whole rows, in the order of ``indices``."""
        resident = self._resident_rows.filled
        rows, is_resident = np.empty(len(indices), self.dtype), indices < len(resident)
        rows[is_resident] = resident[indices[is_resident]]
        for row in np.flatnonzero(~is_resident):
            assert self._records is not None
            payload = self._records[self._locations[indices[row] - len(resident)]]
            rows[row : row + 1] = np.frombuffer(payload, self.dtype)
        return rows

    def get_frames(self, topology: object, is_periodic: bool | None) -> Frames:
        """Return all rows as frames, which are lazy if some are on disk only."""
        box = self.index["box"] if self.index["box"][:1].any() else None
        if not self._locations:
            return Frames(self._resident_rows.filled["xyz"], box, topology, is_periodic)
        shape = (len(self), *self.dtype["xyz"].shape)
        return LazyFrames(self._read_coordinates, shape, box, topology, is_periodic)

    def _read_coordinates(self, indices: np.ndarray) -> np.ndarray:
        return self.read_rows(indices)["xyz"]

    def _iter_parts(
        self, payload: bytes, location: RecordLocation | None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield rows, with the offset in the file of the first."""
        if location is None or location.size == len(payload):
            yield location.start if location else 0, np.frombuffer(payload, self.dtype)
            return
        assert self._records is not None
        step = max(MAX_RESIDENT_BYTES // self.dtype.itemsize, 1) * self.dtype.itemsize
        for offset, block in self._records.iter_blocks(location, step):
            yield offset, np.frombuffer(block, self.dtype)
