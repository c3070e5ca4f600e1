"""The values of finished relaxations, in memory and optionally in a file."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice

import numpy as np

from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.formats import require_version, to_json
from ops_committor_xai.utils.journal import JournalStore, RecordLocation
from ops_committor_xai.utils.types import FilePath

VERSION = 1
_KEY_SIZE = 16
_MAX_ROWS_IN_MEMORY = 100_000


def compute_key(content: bytes) -> bytes:
    """Hash the definition of a CV, or a frame."""
    return hashlib.blake2b(content, digest_size=_KEY_SIZE).digest()


def compute_frame_keys(frames: Frames) -> list[bytes]:
    """Hash the exact coordinates and the box of each frame."""
    rows = np.hstack(
        [frames.xyz.reshape(len(frames), -1), frames.get_box_or_zeros().reshape(-1, 9)], dtype="<f8"
    )
    return [compute_key(row.tobytes()) for row in rows + 0.0]  # Adding zero turns -0.0 into 0.0.


class RelaxationCache:
    """The rows of values of one `RelaxationCV`, by frame key.

    Attributes
    ----------
    rows : dict
        The values of each frame, oldest first.
    path : path or None
        The file, which may also hold the rows of other definitions.
    """

    def __init__(self) -> None:
        self.rows: dict[bytes, np.ndarray] = {}
        self.path: FilePath | None = None
        self._file: _CacheFile | None = None
        self._definition_key = b""
        self._capacity = _MAX_ROWS_IN_MEMORY

    @contextmanager
    def open(self, compute_definition_key: Callable[[], bytes]) -> Iterator[None]:
        """Load the file's rows for this definition, and append to the file inside the block."""
        if self.path is None:
            yield
            return
        self._definition_key = compute_definition_key()
        header = to_json({"version": VERSION}).encode()
        with closing(_CacheFile.open(self.path, header)) as self._file:
            try:
                self.rows |= self._file.tables.pop(self._definition_key, {})
                self._file.tables.clear()
                yield
            finally:
                self._file = None

    def add(self, keys: Sequence[bytes], values: np.ndarray) -> None:
        """Store a row of ``values`` for each of ``keys``."""
        self.rows.update(zip(keys, values, strict=True))
        if self._file is not None and keys:
            parts = self._definition_key, len(keys).to_bytes(4, "little"), *keys
            self._file.append(b"VALS", b"".join([*parts, values.astype("<f8").tobytes()]))
            self._file.tables.clear()

    def trim(self, frame_count: int) -> None:
        """Drop the oldest rows, keeping enough for another call on ``frame_count`` frames."""
        self._capacity = max(self._capacity, 2 * frame_count)
        for key in list(islice(self.rows, max(len(self.rows) - self._capacity, 0))):
            del self.rows[key]


class _CacheFile(JournalStore):
    """A record holds the key of a definition, a row count, the frame keys, and the values."""

    magic = b"ops_committor_xai relaxations\n"
    file_description = "a cache of relaxations"

    def __init__(self) -> None:
        super().__init__()
        self.tables: dict[bytes, dict[bytes, np.ndarray]] = {}

    def _apply_record(self, kind: bytes, payload: bytes, location: RecordLocation | None) -> None:
        if kind == b"HEAD":
            self.header = json.loads(payload)
            require_version(self.header["version"], VERSION, "it")
            return
        start = _KEY_SIZE + 4
        row_count = int.from_bytes(payload[_KEY_SIZE:start], "little")
        stop = start + row_count * _KEY_SIZE
        values = np.frombuffer(payload, "<f8", offset=stop).reshape(row_count, -1)
        keys = [payload[offset : offset + _KEY_SIZE] for offset in range(start, stop, _KEY_SIZE)]
        self.tables.setdefault(payload[:_KEY_SIZE], {}).update(zip(keys, values, strict=True))
