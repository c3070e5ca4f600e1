"""Atomic replacement of a set of files in a directory that may hold other files too.

A rename replaces only one name. So each name first becomes a symbolic link through one shared link,
``current``, which points at the old files. Renaming a new ``current`` over it switches all names at
once. The files that ``current`` points at then replace the links.
"""

from __future__ import annotations

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ops_committor_xai.utils.atomic_files import require_writable, sync_file
from ops_committor_xai.utils.file_locks import try_lock
from ops_committor_xai.utils.full_disk import detect_full_disk

type FileWriter = Callable[[Path], object]
"""Writes one file to the path that it receives."""

_UPDATE_DIRECTORY = ".committor-xai-update"
_LOCK_POLL_SECONDS = 0.05


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Wait for other updates of ``directory``, and finish one that was interrupted."""
    descriptor = os.open(directory, os.O_RDONLY) if os.name == "posix" else None
    try:
        while descriptor is not None and not try_lock(descriptor):
            time.sleep(_LOCK_POLL_SECONDS)
        _finish_update(directory)
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def replace_files(
    directory: Path, writers: Mapping[str, FileWriter], old_names: Iterable[str]
) -> None:
    """Replace the files ``old_names`` by those of ``writers``, inside `lock_directory`.

    After a kill or an error at any point, ``directory`` shows all old files or all new files.
    """
    update = directory / _UPDATE_DIRECTORY
    names = list(dict.fromkeys([*old_names, *writers]))
    for name in names:
        require_writable(directory / name)
    try:
        with detect_full_disk(directory):
            for version in ("old", "new"):
                (update / version).mkdir(parents=True)
            for name, write in writers.items():
                write(update / "new" / name)
                sync_file(update / "new" / name)
                if (directory / name).exists():
                    shutil.copymode(directory / name, update / "new" / name)
            _switch_files(directory, names)
    finally:
        _finish_update(directory)


def _switch_files(directory: Path, names: list[str]) -> None:
    update = directory / _UPDATE_DIRECTORY
    try:
        (update / "current").symlink_to("old")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        # Without symbolic links, as on FAT, a kill can leave some files missing, but none mixed.
        for name in names:
            (directory / name).unlink(missing_ok=True)
        for path in list((update / "new").iterdir()):
            path.replace(directory / path.name)
        return
    for name in names:
        if (directory / name).exists():
            sync_file(shutil.copy2(directory / name, update / "old" / name))
        _replace_by_link(directory / name, Path(_UPDATE_DIRECTORY, "current", name), update)
    _replace_by_link(update / "current", Path("new"), update)


def _replace_by_link(path: Path, target: Path, update: Path) -> None:
    (update / "link").symlink_to(target)
    (update / "link").replace(path)


def _finish_update(directory: Path) -> None:
    """Replace each link by the file that it shows, and delete the update directory."""
    update = directory / _UPDATE_DIRECTORY
    if not update.exists():
        return
    for path in list(directory.iterdir()):
        if path.is_symlink() and path.readlink() == Path(_UPDATE_DIRECTORY, "current", path.name):
            if path.exists():
                (update / "current" / path.name).replace(path)
            else:
                path.unlink()
    shutil.rmtree(update)
