"""One error for a write that failed for lack of space, whichever library reported it."""

from __future__ import annotations

import errno
import math
import os
import shutil
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ops_committor_xai.utils.types import FilePath

_CAUSES = {
    errno.ENOSPC: "{disk} is full. Free some space",
    errno.EDQUOT: "your quota on {disk} is exhausted. Free some space",
    errno.EFBIG: "a file has reached the size limit (ulimit -f) on {disk}. Raise the limit",
}
# A failed write can leave this much space unused, because libraries write whole blocks.
_MARGIN_BYTES = 4 << 20


class DiskFullError(OSError):
    """A write to ``path`` failed because of a full disk, a quota or a file size limit."""

    path = Path()


@contextmanager
def detect_full_disk(path: FilePath) -> Iterator[None]:
    """Convert a failure for lack of space at ``path``, a file or directory, to `DiskFullError`."""
    try:
        yield
    except Exception as error:
        target = Path(path).expanduser().resolve()
        chain = list(_iter_chain(error))
        inner_error = next((item for item in chain if isinstance(item, DiskFullError)), None)
        # The inner error is more specific, unless it names a temporary path.
        if inner_error and not any(
            part.startswith(".") for part in set(inner_error.path.parts) - set(target.parts)
        ):
            raise inner_error from inner_error.__cause__
        error_number = next(filter(None, (_get_error_number(item, target) for item in chain)), None)
        if error_number is None:
            raise
        mount_point = next(filter(os.path.ismount, (target, *target.parents)), target.anchor)
        reason = _CAUSES[error_number].format(disk=f"the disk mounted at {mount_point}")
        disk_error = DiskFullError(
            f"Cannot write {path}: {reason}, or write to another disk (--out)."
        )
        disk_error.errno, disk_error.path = error_number, target
        raise disk_error from error


def require_free_space(path: FilePath, byte_count: int) -> None:
    """Raise `DiskFullError` unless the file ``path`` can grow by ``byte_count``."""
    with detect_full_disk(path):
        if shutil.disk_usage(path).free < byte_count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if Path(path).stat().st_size + byte_count > _get_size_limit():
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))


def _iter_chain(error: BaseException | None) -> Iterator[BaseException]:
    visited_ids = set()
    while error is not None and id(error) not in visited_ids:
        visited_ids.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _get_error_number(error: BaseException, target: Path) -> int | None:
    """Return the key of `_CAUSES` that explains ``error``, or None."""
    if isinstance(error, OSError) and error.errno in _CAUSES:
        return error.errno
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
        return errno.ENOSPC
    # netCDF, SQLite and MDTraj's C writers discard errno, so the disk itself is inspected.
    is_library_error = type(error) in (OSError, RuntimeError, sqlite3.OperationalError)
    if not (is_library_error or "NetCDF" in str(error)):
        return None
    directory = next(path for path in (target, *target.parents) if path.is_dir())
    if shutil.disk_usage(directory).free < _MARGIN_BYTES:
        return errno.ENOSPC
    return errno.EFBIG if _has_file_at_size_limit(directory) else None


def _has_file_at_size_limit(directory: Path) -> bool:
    limit = _get_size_limit()
    return limit <= _MARGIN_BYTES or any(
        0 <= limit - path.lstat().st_size < _MARGIN_BYTES for path in directory.iterdir()
    )


def _get_size_limit() -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit
