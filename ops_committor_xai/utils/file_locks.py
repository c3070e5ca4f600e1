"""Detection of files that a process on this machine has open or locked."""

from __future__ import annotations

import os
from pathlib import Path
from typing import IO

import psutil


def try_lock(file: IO[bytes] | int, *, shared: bool = False) -> bool:
    """Lock ``file`` until it is closed. Return False if another handle holds the lock.

    Windows and some network file systems do not support ``flock``. There, the result is True.
    """
    try:
        import fcntl

        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except (OSError, ModuleNotFoundError) as error:
        return not isinstance(error, BlockingIOError)
    return True


def is_locked(path: Path) -> bool:
    """Return whether ``path`` has the lock that HDF5 holds while a file is open for writing."""
    with path.open("rb") as file:
        return not try_lock(file, shared=True)


def is_open_here(path: Path) -> bool:
    """Return whether this process has ``path`` open, in any mode."""
    return any(_is_same_file(file.path, path.stat()) for file in psutil.Process().open_files())


def find_writing_processes(path: Path) -> list[int]:
    """Return the IDs of the visible processes that have ``path`` open for writing."""
    target = path.stat()
    process_ids = []
    for process in psutil.process_iter():
        try:
            writable_files = [
                file for file in process.open_files() if getattr(file, "mode", "") != "r"
            ]
        except (psutil.Error, OSError):
            continue
        if any(_is_same_file(file.path, target) for file in writable_files):
            process_ids.append(process.pid)
    return process_ids


def _is_same_file(name: str, target: os.stat_result) -> bool:
    try:
        return os.path.samestat(Path(name).stat(), target)
    except OSError:
        return False


def get_revision(path: Path) -> tuple[int, int, int]:
    """Return a value that changes whenever the file is written to or replaced."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
