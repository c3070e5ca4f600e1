"""An append-only file of checksummed records that stays readable if its writer is killed."""

from __future__ import annotations

import os
import struct
import time
import weakref
import zlib
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from ops_committor_xai.utils.atomic_files import require_writable
from ops_committor_xai.utils.exceptions import CorruptFileError, UnsupportedVersionError
from ops_committor_xai.utils.file_locks import try_lock
from ops_committor_xai.utils.types import FilePath

type Record = tuple[bytes, bytes]
"""A four-byte record kind and a payload."""

_RECORD_HEADER = struct.Struct("<4sQI")  # kind, payload size, payload checksum
# Detects a corrupt payload size before it is used.
_HEADER_CHECKSUM = struct.Struct("<I")
_SYNC_INTERVAL_SECONDS = 1.0
_BLOCK_SIZE = 2**22


class RecordLocation(NamedTuple):
    """The byte offset, size and CRC-32 of a payload in its file."""

    start: int
    size: int
    checksum: int


class Records:
    """A reader of complete records. It takes no lock, so a writer may be appending.

    The file stays open, so that ``records[location]`` works after it is moved or deleted.
    """

    def __init__(self, path: FilePath, magic: bytes) -> None:
        self._path, self._magic_size = path, len(magic)
        self._file = Path(path).expanduser().open("rb")
        weakref.finalize(self, self._file.close)
        if not magic.startswith(self._file.read(len(magic))):
            raise ValueError(
                f"{path} exists, but is not a file of this kind: it does not begin with {magic!r}. "
                "It was not modified. Choose another path."
            )

    def __iter__(self) -> Iterator[Record]:
        return ((kind, payload) for kind, payload, _ in self.iter_with_locations())

    def __getitem__(self, location: RecordLocation) -> bytes:
        payload = os.pread(self._file.fileno(), location.size, location.start)
        if zlib.crc32(payload) != location.checksum:
            raise CorruptFileError(
                f"{self._path} was overwritten after it was read. Read it again."
            )
        return payload

    def iter_blocks(self, location: RecordLocation, block_size: int) -> Iterator[tuple[int, bytes]]:
        """Yield a payload in blocks, each with its offset in the file."""
        end = location.start + location.size
        for offset in range(location.start, end, block_size):
            yield offset, os.pread(self._file.fileno(), min(block_size, end - offset), offset)

    def iter_with_locations(
        self, deferred_kinds: Container[bytes] | None = ()
    ) -> Iterator[tuple[bytes, bytes, RecordLocation]]:
        """Yield each record's kind, payload and location. Only the last may be truncated.

        A large payload of one of ``deferred_kinds`` (None for all) is verified, but yielded empty.
        """
        file, file_size = self._file, os.fstat(self._file.fileno()).st_size
        offset, record_count = file.seek(self._magic_size), 0
        while (
            len(header := file.read(_RECORD_HEADER.size + _HEADER_CHECKSUM.size))
            == _RECORD_HEADER.size + _HEADER_CHECKSUM.size
        ):
            kind, size, checksum = _RECORD_HEADER.unpack_from(header)
            start = end = offset + len(header)
            if _HEADER_CHECKSUM.unpack_from(header, _RECORD_HEADER.size)[0] == zlib.crc32(
                header[: _RECORD_HEADER.size]
            ):
                end += size
                if end > file_size:
                    return
                location, payload, actual_checksum = RecordLocation(start, size, checksum), b"", 0
                if size > _BLOCK_SIZE and (deferred_kinds is None or kind in deferred_kinds):
                    for _, block in self.iter_blocks(location, _BLOCK_SIZE):
                        actual_checksum = zlib.crc32(block, actual_checksum)
                else:
                    actual_checksum = zlib.crc32(payload := file.read(size))
                if actual_checksum == checksum:
                    yield kind, payload, location
                    offset, record_count = file.seek(end), record_count + 1
                    continue
            # A power failure can zero the last writes. Any other mismatch is corruption.
            file.seek(end - 1)
            if any(block.strip(b"\0") for block in iter(partial(file.read, 2**20), b"")):
                raise CorruptFileError(
                    f"{self._path} is damaged after its first {record_count:,} records. Restore it "
                    "from a backup, or recover those records by copying all but the last "
                    f"{file_size - offset} bytes to a new file."
                )
            return


def read_records(path: FilePath, magic: bytes) -> list[Record]:
    """Read all complete records into memory."""
    return list(Records(path, magic))


class Journal:
    """The exclusive writer of a file. It creates it, or appends after the last whole record."""

    def __init__(self, path: FilePath, magic: bytes) -> None:
        self.path = Path(path).expanduser()
        require_writable(path, in_place=True)
        self._file = self.path.open("a+b", buffering=0)
        _OPEN_JOURNALS.add(self)
        try:
            self._acquire_lock()
            records = Records(path, magic).iter_with_locations(deferred_kinds=None)
            locations = (location for _, _, location in records)
            self._end = max((location.start + location.size for location in locations), default=0)
        except BaseException:
            self._file.close()
            raise
        self._pending_magic = b"" if self._end else magic
        self._needs_truncation = True
        self._last_sync_time = time.monotonic()

    def append(self, kind: bytes, payload: bytes) -> RecordLocation:
        """Append a record. It survives a kill at once, and a power failure after a sync."""
        header = _RECORD_HEADER.pack(kind, len(payload), checksum := zlib.crc32(payload))
        data = b"".join(
            [self._pending_magic, header, _HEADER_CHECKSUM.pack(zlib.crc32(header)), payload]
        )
        try:
            if self._needs_truncation:
                self._file.truncate(self._end)
            self._needs_truncation, written = True, 0
            while written < len(data):
                written += self._file.write(memoryview(data)[written:])
            self._end, self._pending_magic, self._needs_truncation = self._end + written, b"", False
            self.sync()
        except OSError as error:
            raise OSError(
                error.errno,
                (
                    f"Cannot write to {self.path}: {error.strerror}. Its existing records are "
                    "intact. Free disk space or restore the disk, and repeat the call to resume."
                ),
            ) from error
        return RecordLocation(self._end - len(payload), len(payload), checksum)

    def sync(self) -> None:
        """Flush the journal to disk with ``fsync``, at most once per second."""
        if time.monotonic() - self._last_sync_time >= _SYNC_INTERVAL_SECONDS:
            os.fsync(self._file.fileno())
            self._last_sync_time = time.monotonic()

    def close(self) -> None:
        """Flush the journal to disk and release its lock."""
        with self._file:
            os.fsync(self._file.fileno())

    def _acquire_lock(self) -> None:
        if not try_lock(self._file):
            raise BlockingIOError(
                f"Another run is writing to {self.path}. Wait for it to finish, or use another "
                "path: several files can be read as one source."
            )


class JournalStore:
    """In-memory state that is built from records, and optionally persisted in a journal.

    A subclass defines the file format with `magic`, `file_description` and `_apply_record`.

    Attributes
    ----------
    header : dict
        The decoded ``HEAD`` record. It is empty until that record has been applied.
    """

    magic: ClassVar[bytes]
    file_description: ClassVar[str]
    deferred_kinds: ClassVar[tuple[bytes, ...]] = ()
    """Kinds whose large payloads `_apply_record` receives empty, and reads by their location."""

    def __init__(self) -> None:
        self.header: dict[str, Any] = {}
        self._records: Records | None = None
        self._journal: Journal | None = None

    @classmethod
    def read(cls, path: FilePath) -> Self:
        """Read the complete records of a file, which may have an active writer."""
        store = cls()
        store._records = Records(path, cls.magic)
        kind = None
        for kind, payload, location in store._records.iter_with_locations(cls.deferred_kinds):
            with cls._wrap_format_errors(path):
                store._apply_record(kind, payload, location)
        if kind is not None:
            with cls._wrap_format_errors(path):
                store._validate()
        return store

    @classmethod
    def open(cls, path: FilePath | None, header: bytes) -> Self:
        """Lock and read a file for appending, and write ``header`` if it has none.

        With ``path=None``, the store exists in memory only.
        """
        if path is None:
            store = cls()
            store.append(b"HEAD", header)
            return store
        journal = Journal(path, cls.magic)
        try:
            store = cls.read(path)
            store._journal = journal
            if not store.header:
                store.append(b"HEAD", header)
        except BaseException:
            journal.close()
            raise
        return store

    @property
    def path(self) -> Path | None:
        """The file that is open for appending, if any."""
        return self._journal.path if self._journal else None

    def append(self, kind: bytes, payload: bytes) -> None:
        """Write a record to the journal, if there is one, and then apply it."""
        location = self._journal.append(kind, payload) if self._journal else None
        self._apply_record(kind, payload, location)

    def sync(self) -> None:
        """Flush the journal to disk with ``fsync``, at most once per second."""
        if self._journal:
            self._journal.sync()

    def close(self) -> None:
        """Flush the journal and release its lock. The store stays readable."""
        journal, self._journal = self._journal, None
        if journal:
            journal.close()

    def _apply_record(self, kind: bytes, payload: bytes, location: RecordLocation | None) -> None:
        """Update the in-memory state. ``location`` is None for a store without a file."""
        raise NotImplementedError

    def _validate(self) -> None:
        """Raise ValueError if the records that were read are inconsistent."""

    @classmethod
    @contextmanager
    def _wrap_format_errors(cls, path: FilePath) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            is_newer = isinstance(error, UnsupportedVersionError)
            raise (UnsupportedVersionError if is_newer else CorruptFileError)(
                f"{path} cannot be read as {cls.file_description}: {str(error).rstrip('.')}."
            ) from error


def _close_inherited_journals() -> None:
    # A forked worker shares its parent's lock, and would keep it after the parent is killed.
    for journal in _OPEN_JOURNALS:
        with suppress(OSError):
            journal._file.close()


_OPEN_JOURNALS: weakref.WeakSet[Journal] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_journals)
