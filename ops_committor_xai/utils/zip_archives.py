"""Validated reading of zip-based formats: NumPy archives and workbooks."""

from __future__ import annotations

import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from ops_committor_xai.utils.exceptions import CorruptFileError
from ops_committor_xai.utils.types import FilePath

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError)
"""The exceptions that ``zipfile`` raises for a damaged archive."""


def read_npz(path: FilePath) -> dict[str, np.ndarray]:
    """Read all arrays. Unlike ``numpy.load``, read each to its end, which verifies its checksum."""
    arrays = {}
    with Path(path).open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            for member in archive.infolist():
                with archive.open(member) as stream:
                    array = np.lib.format.read_array(stream, allow_pickle=False)
                    # A damaged directory can hide later arrays in a comment.
                    if stream.read(1) or member.comment:
                        raise ValueError(f"{member.filename} has the wrong size")
                arrays[member.filename.removesuffix(".npy")] = array
        except (*ZIP_ERRORS, ValueError, MemoryError, SyntaxError, tokenize.TokenError) as error:
            raise CorruptFileError(
                f"Cannot read {path}: it is damaged or holds pickled objects, which could run code "
                f"({error}). Restore it, or save plain numbers or strings with numpy.savez."
            ) from error
    return arrays
