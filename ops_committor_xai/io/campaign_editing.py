"""Changing a campaign's file so that no kill, full disk or running simulation loses anything."""

from __future__ import annotations

import glob
import itertools
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ops_committor_xai.io.ops.simstore import get_journal_path
from ops_committor_xai.utils.atomic_files import replace_atomically
from ops_committor_xai.utils.file_locks import find_writing_processes, get_revision, is_locked
from ops_committor_xai.utils.full_disk import DiskFullError
from ops_committor_xai.utils.progress import emit_warning

_COMPANION_HINT = "write a small companion file instead, with write_cv(..., out=) in Python"


@dataclass
class Edit:
    """The copy to change, and afterwards the name under which the original was kept."""

    copy: Path
    backup: Path | None = None


def _require_not_in_use(path: Path) -> None:
    """Raise if a run has the file open. It would go on writing to the replaced file."""
    writers = find_writing_processes(path)
    if os.getpid() in writers:
        raise ValueError(f"{path} is still open in this session. Call storage.close() first.")
    if writers or is_locked(path):
        writer = f"process {writers[0]}" if writers else "another process"
        raise ValueError(
            f"{path} is still open in {writer}, and a run's later steps would be lost. Wait for it "
            f"to end, or {_COMPANION_HINT}."
        )


def require_editable(path: Path) -> None:
    """Raise if the file is read-only or in use."""
    original = path.resolve()
    if not (os.access(original, os.W_OK) and os.access(original.parent, os.W_OK)):
        raise PermissionError(
            f"{path} or its directory is read-only. Change that, or {_COMPANION_HINT}."
        )
    _require_not_in_use(original)


@contextmanager
def _suggest_companion_on_full_disk() -> Iterator[None]:
    try:
        yield
    except DiskFullError as error:
        error.args = (f"{error} The file is unchanged. You can also {_COMPANION_HINT}.",)
        raise


@contextmanager
def edit_copy(path: Path, *, backup: bool = True) -> Iterator[Edit]:
    """Yield a copy of the file, which replaces it atomically if the block succeeds."""
    original = path.resolve()
    require_editable(path)
    _roll_back_journal(original)
    _remove_abandoned_copies(original)
    revision, size = get_revision(original), original.stat().st_size
    if (free_bytes := shutil.disk_usage(original.parent).free) < size:
        raise OSError(
            f"{path} is changed in a copy, which needs {size / 1e6:,.0f} MB, and its "
            f"disk has {free_bytes / 1e6:,.0f} MB free. Free some space, or {_COMPANION_HINT}."
        )
    with _suggest_companion_on_full_disk(), replace_atomically(original) as copy:
        copy.touch(mode=0o600)
        shutil.copyfile(original, copy)
        edit = Edit(copy)
        yield edit
        _copy_ownership(original, copy)
        _require_not_in_use(original)
        if get_revision(original) != revision:
            raise ValueError(
                f"{path} changed while it was being copied, so a run is still writing it. It was "
                f"left as it is. Wait for the run to end, or {_COMPANION_HINT}."
            )
        if backup:
            edit.backup = create_backup(original)
    if edit.backup and edit.backup.stat().st_nlink > 1:
        emit_warning(f"Other hard links to {path} still lead to the original. Link them again.")


def _roll_back_journal(path: Path) -> None:
    """Let SQLite undo a killed write, as any opening would. Later it would undo the new file."""
    if get_journal_path(path).exists():
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("SELECT count(*) FROM sqlite_master").fetchall()


def _remove_abandoned_copies(path: Path) -> None:
    """Delete the temporary copies that interrupted writes left and no process has open."""
    pattern = f".{glob.escape(path.stem)}.{'[0-9a-f]' * 8}.partial{glob.escape(path.suffix)}"
    for abandoned_copy in path.parent.glob(pattern):
        if not find_writing_processes(abandoned_copy):
            abandoned_copy.unlink()


def _copy_ownership(original: Path, copy: Path) -> None:
    """Carry over the owner, the group and access lists, as far as this user may."""
    status = original.stat()
    for owner in (-1, status.st_uid) if hasattr(os, "chown") else ():
        with suppress(PermissionError):
            os.chown(copy, owner, status.st_gid)
    shutil.copystat(original, copy)
    os.utime(copy)


def create_backup(original: Path) -> Path:
    """Create the backup as a hard link, to which a run on another machine keeps writing."""
    names = (f"{original.name}.bak{number if number > 1 else ''}" for number in itertools.count(1))
    candidates = map(original.with_name, names)
    backup = next(p for p in candidates if not os.path.lexists(p) or _is_hard_link(p, original))
    if not backup.exists():
        try:
            os.link(original, backup)
        except OSError:  # This file system has no hard links.
            with replace_atomically(backup) as copy:
                shutil.copy2(original, copy)
    return backup


def _is_hard_link(candidate: Path, original: Path) -> bool:
    return candidate.is_file() and not candidate.is_symlink() and candidate.samefile(original)
