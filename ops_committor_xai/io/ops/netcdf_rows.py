"""Finding and reading scattered rows of netCDF variables quickly."""

from __future__ import annotations

from collections.abc import Sequence

import netCDF4
import numpy as np

_SLAB_BYTES = 16_000_000
_SLAB_STRINGS = 8192

# One call into netCDF costs as much as reading about this much within a call.
_BYTES_PER_CALL = 200_000
_STRINGS_PER_CALL = 100
_CHUNKS_PER_CALL = 12

_WITHOUT_LAST_BIT = np.arange(256, dtype=np.uint8)
_WITHOUT_LAST_BIT[list(b"13579bdf")] = list(b"02468ace")


def read_rows(variable: netCDF4.Variable, rows: np.ndarray) -> np.ndarray:
    """Read ``variable[rows]`` in few calls: netCDF4 itself makes one per row."""
    shape = variable.shape[1:]
    is_text = variable.dtype is str
    if not len(rows):
        return np.empty((0, *shape), dtype=object if is_text else variable.dtype)
    if is_text:
        max_gap, slab_size = _STRINGS_PER_CALL, _SLAB_STRINGS
    else:
        size = variable.dtype.itemsize * int(np.prod(shape))
        chunking = variable.chunking()
        per_chunk = chunking[0] if isinstance(chunking, list) else len(variable)
        max_gap = max(min(_BYTES_PER_CALL // size, _CHUNKS_PER_CALL * per_chunk), 1)
        # HDF5 needs some kilobytes for each chunk that one call touches.
        slab_size = max(min(_SLAB_BYTES // size, 1024 * per_chunk), 1)
    unique_rows, order = np.unique(rows, return_inverse=True)
    breaks = (
        np.flatnonzero((np.diff(unique_rows) > max_gap) | (np.diff(unique_rows // slab_size) > 0))
        + 1
    )
    runs = np.split(unique_rows, breaks)
    if len(runs) == 1 and np.array_equal(rows, np.arange(rows[0], rows[0] + len(rows))):
        return read_slab(variable, rows[0], rows[0] + len(rows))
    values = np.empty((len(unique_rows), *shape), dtype=object if is_text else variable.dtype)
    for start, run in zip([0, *breaks], runs, strict=True):
        values[start : start + len(run)] = read_slab(variable, run[0], run[-1] + 1)[run - run[0]]
    return values if np.array_equal(rows, unique_rows) else values[order]


def find_unwritten_frames(variable: netCDF4.Variable, rows: np.ndarray) -> np.ndarray:
    """Return whether each row of coordinates is absent, unreadable or unwritten at its end."""
    is_unwritten = np.ones(len(rows), dtype=bool)
    is_present = (rows >= 0) & (rows < len(variable))
    if is_present.any():
        start, stop = rows[is_present].min(), rows[is_present].max() + 1
        is_unwritten[is_present] = _test_frame_ends(variable, start, stop)[rows[is_present] - start]
    return is_unwritten


def _test_frame_ends(variable: netCDF4.Variable, start: int, stop: int) -> np.ndarray:
    try:
        ends = np.asarray(variable[start:stop, -2:]).reshape(stop - start, -1)
    except RuntimeError:
        if stop - start == 1:
            return np.ones(1, dtype=bool)
        middle = (start + stop) // 2
        return np.append(
            _test_frame_ends(variable, start, middle), _test_frame_ends(variable, middle, stop)
        )
    # A failed write leaves a hole of zeros. One particle may be at the origin, but not two.
    is_hole = ~ends.any(axis=1) & (variable.shape[1] > 1)
    return is_hole | (ends == variable.get_fill_value()).any(axis=1)


def read_slab(variable: netCDF4.Variable, start: int, stop: int) -> np.ndarray:
    """Read ``variable[start:stop]``. An entry that a kill corrupted counts as unwritten."""
    try:
        return np.asarray(variable[start:stop])
    except (RuntimeError, UnicodeError):
        stop = min(stop, len(variable))
        if variable.ndim > 1:
            raise
        if stop - start > 1:
            middle = (start + stop) // 2
            return np.append(read_slab(variable, start, middle), read_slab(variable, middle, stop))
        if variable.dtype is str:
            return np.array([""], dtype=object)
        return np.full(1, variable.get_fill_value())


class UuidIndex:
    """The row of each UUID in a variable. A snapshot and its reverse have the same row."""

    def __init__(self, variable: netCDF4.Variable) -> None:
        starts = range(0, len(variable), _SLAB_STRINGS)
        slabs = [
            _encode_keys(read_slab(variable, start, start + _SLAB_STRINGS)) for start in starts
        ]
        keys = np.concatenate(
            [*slabs, _encode_keys(["~"])]
        )  # The last entry sorts after every UUID.
        self._rows = np.argsort(keys, kind="stable")
        self._keys = keys[self._rows]

    def find(self, ids: Sequence[str]) -> np.ndarray:
        """Find the rows of these UUIDs, with -1 for those that are absent."""
        keys = _encode_keys(ids)
        indices = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        return np.where((self._keys[indices] == keys) & (keys != b""), self._rows[indices], -1)


def _encode_keys(ids: Sequence[str] | np.ndarray) -> np.ndarray:
    keys = np.array(ids, dtype="S36")
    last = keys.view(np.uint8).reshape(-1, 36)[:, -1]
    last[:] = _WITHOUT_LAST_BIT[last]
    return keys
