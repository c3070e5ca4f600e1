"""Atomic file replacement: a killed process or a full disk leaves the previous file intact."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ops_committor_xai.utils.full_disk import detect_full_disk
from ops_committor_xai.utils.types import FilePath


def require_writable(path: FilePath, *, in_place: bool = False) -> None:
    """Raise `OSError` if ``path`` is not writable, before any long computation starts.

    With ``in_place=True``, an existing file may be in a read-only directory.
    """
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {path}: the directory {target.parent} does not exist. Create it first."
        )
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Pass the path of a file.")
    required_paths = [target] if target.exists() else []
    if not (required_paths and in_place):
        required_paths.append(target.parent)
    for required_path in required_paths:
        if not os.access(required_path, os.W_OK):
            subject = "it" if required_path == target else f"its directory {required_path}"
            raise PermissionError(
                f"Cannot write {path}: {subject} is read-only. Change its permissions, or choose "
                "another output path (--out)."
            )


def make_directory(path: FilePath) -> Path:
    """Create an output directory and its parents if they do not exist."""
    directory = Path(path).expanduser()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise type(error)(
            f"Cannot create the directory {path}: {error.strerror}. Choose a writable output path "
            "(--out)."
        ) from error
    return directory


def sync_file(path: FilePath) -> None:
    """Flush a file to the disk. A network file system may report a full disk only now."""
    with Path(path).open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def replace_atomically(path: FilePath) -> Iterator[Path]:
    """Yield a temporary path next to ``path``, which replaces ``path`` if the block succeeds.

    A symbolic link keeps pointing at the new file, and an existing file's permissions carry over.
    """
    target = Path(path).expanduser().resolve()
    require_writable(path)
    temporary_path = target.with_name(
        f".{target.stem}.{secrets.token_hex(4)}.partial{target.suffix}"
    )
    try:
        with detect_full_disk(path):
            yield temporary_path
            sync_file(temporary_path)
            if target.exists():
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
