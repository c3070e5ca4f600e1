"""Recognizing and opening an OPS file, with a specific error for each failure."""

from __future__ import annotations

import json
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import netCDF4
import openpathsampling as paths

from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.io.ops.hdf5 import map_file, map_repaired_file
from ops_committor_xai.io.ops.netcdf import NetCDFFile
from ops_committor_xai.io.ops.simstore import SimStoreFile
from ops_committor_xai.utils.exceptions import (
    CorruptFileError,
    UnsupportedSourceError,
)
from ops_committor_xai.utils.file_locks import is_locked, is_open_here
from ops_committor_xai.utils.types import FilePath

_HDF5 = b"\x89HDF\r\n\x1a\n"
_AMBER = b"CDF"
_SQLITE = b"SQLite format 3\0"


type CampaignLike = FilePath | paths.Storage
"""The path of an OPS ``.nc`` or ``.db`` file, or an open storage of either format."""


def is_ops_file(source: object) -> bool:
    """Return whether ``source`` is an open OPS storage, or a path to an apparent OPS file."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, netCDF4.Dataset) or hasattr(source, "backend")
    path = get_file_path(source)
    signature = _read_signature(path) if path.is_file() else b""
    return signature == _SQLITE or (has_ops_name(path) and not signature.startswith(_AMBER))


def has_ops_name(path: object) -> bool:
    """Return whether a path is named like an OPS file, or like the backup of one."""
    return re.search(r"(?i)\.(nc|db)(\.bak\d*)?$", str(path)) is not None


def is_simstore(source: CampaignLike) -> bool:
    """Return whether a path or an open storage is in SQLite's format."""
    path = get_file_path(source)
    return path.is_file() and _read_signature(path) == _SQLITE


def get_file_path(source: CampaignLike) -> Path:
    """Return the file of a path or an open OPS storage."""
    if isinstance(source, str | os.PathLike):
        return Path(source).expanduser()
    if is_ops_file(source):
        return Path(
            source.filename if isinstance(source, netCDF4.Dataset) else source.backend.filename
        )
    raise TypeError(
        f"Expected the path of an OPS file or an open storage, not {type(source).__name__}."
    )


@contextmanager
def open_ops(source: CampaignLike) -> Iterator[OpsFile]:
    """Open a path, or the file of an open storage, for reading. Nothing in it is run or changed."""
    path = get_file_path(source)
    try:
        with _open_reader(source, path) as file:
            yield file
    except (sqlite3.DatabaseError, json.JSONDecodeError, UnicodeError) as error:
        raise _create_read_error(path, error) from error
    except RuntimeError as error:
        if "NetCDF" not in str(error):
            raise
        raise _create_read_error(path, error) from error


def _open_reader(source: CampaignLike, path: Path) -> OpsFile:
    if isinstance(source, netCDF4.Dataset) and source.isopen():
        return NetCDFFile(path, source, borrowed=True)
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Check its name and directory.")
    signature = _read_signature(path)
    if signature == _SQLITE:
        database = SimStoreFile(path)
        if database.is_ops:
            return database
        database.close()
        kind = "an SQLite database without SimStore's tables"
    elif signature.startswith(_HDF5):
        dataset = _open_dataset(path)
        if {"steps_change", "snapshots_uuid"} <= dataset.variables.keys():
            return NetCDFFile(path, dataset)
        dataset.close()
        kind = "a netCDF or HDF5 file without OPS's stores"
    elif signature.startswith(_AMBER):
        kind = "a classic netCDF file, such as an AMBER trajectory"
    else:
        kind = "neither netCDF nor SQLite" if signature else "empty"
    raise UnsupportedSourceError(
        f"{path} is not an OPS file: it is {kind}. Pass the .nc or .db storage that the "
        "simulation wrote."
    )


def _open_dataset(path: Path) -> netCDF4.Dataset:
    try:
        if is_open_here(path):
            # Handles on one file share HDF5's state, and netCDF crashes once one of them is closed.
            image: Any = map_repaired_file(path) or map_file(path)
        else:
            image = None if is_locked(path) else map_repaired_file(path)
        dataset = netCDF4.Dataset(path) if image is None else netCDF4.Dataset("image", memory=image)
    except OSError as error:
        if is_locked(path) and not is_open_here(path):
            raise ValueError(
                f"A run is still writing {path}, and netCDF lets no one read it meanwhile. Wait "
                "for the run to end, or read a copy of the file."
            ) from error
        raise _create_read_error(path, error) from error
    dataset.set_auto_maskandscale(False)
    return dataset


def _read_signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(_SQLITE))


def _create_read_error(path: Path, error: Exception) -> ValueError:
    if "locked" in str(error):
        return ValueError(
            f"Another program has kept {path} locked for minutes. Try again, or read a copy."
        )
    return CorruptFileError(
        f"{path} is damaged or cut short ({error}). If it was copied, copy it again; otherwise "
        "restore it from a backup."
    )
