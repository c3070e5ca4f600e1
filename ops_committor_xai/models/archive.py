"""The model file container: a zip archive of JSON data and arrays, without executable code."""

from __future__ import annotations

import io
import json
import math
import zipfile
import zlib
from typing import Any, BinaryIO

import numpy as np

from ops_committor_xai.utils.exceptions import CorruptFileError
from ops_committor_xai.utils.formats import require_version

FORMAT = "ops_committor_xai model"
VERSION = 2
MAX_BYTES = {"model.json": 64 << 20, "arrays.bin": 1 << 30}
# Parsing time and memory follow the number of JSON items, which the size in bytes hardly limits.
# For each kind of item: its delimiters, the count that is always allowed, and the additional count
# per compressed byte. Names and numbers do not compress to less.
_JSON_ITEM_LIMITS = {"lists and objects": (b"[{", 250_000, 1), "values": (b",", 2_000_000, 4)}


def pack_archive(content: dict[str, Any]) -> bytes:
    """Serialize nested JSON data and arrays to an archive. The output is deterministic."""
    arrays = io.BytesIO()

    def encode_array(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
            raise TypeError(f"A model file can store only numbers and text, got {value!r:.60}.")
        dtype = value.dtype.newbyteorder("<")
        entry = {"dtype": dtype.str, "shape": value.shape, "offset": arrays.tell()}
        arrays.write(value.astype(dtype, copy=False).tobytes())
        return {"__array__": entry}

    text = json.dumps({"format": FORMAT, "version": VERSION, **content}, default=encode_array)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in (("model.json", text.encode()), ("arrays.bin", arrays.getvalue())):
            _check_size(name, len(data), "This model")
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, compresslevel=1)
        _check_item_count(archive, text.encode(), "This model")
    return packed.getvalue()


def unpack_archive(file: BinaryIO, label: str) -> dict[str, Any]:
    """Deserialize the content of an archive. ``label`` identifies the file in error messages."""
    try:
        with zipfile.ZipFile(file) as archive:
            text = _read_member(archive, "model.json", label)
            _check_item_count(archive, text, label)
            arrays = _read_member(archive, "arrays.bin", label)
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError, OSError) as error:
        raise create_corrupt_file_error(label, error) from error

    remaining_bytes = len(arrays)

    def decode_array(entry: dict[str, Any]) -> object:
        nonlocal remaining_bytes
        if "__array__" not in entry:
            return entry
        header = entry["__array__"]
        dtype, shape = np.dtype(header["dtype"]), [int(length) for length in header["shape"]]
        remaining_bytes -= math.prod(shape) * dtype.itemsize
        if dtype.kind not in "biuf" or min(shape, default=0) < 0 or remaining_bytes < 0:
            raise ValueError("an array has an invalid dtype or shape")
        return (
            np.frombuffer(arrays, dtype, math.prod(shape), header["offset"]).reshape(shape).copy()
        )

    try:
        content = json.loads(text, object_hook=decode_array)
        if content["format"] != FORMAT:
            raise ValueError("the format field does not match")
        version = int(content["version"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise create_corrupt_file_error(label, error) from error
    require_version(version, VERSION, label)
    return content


def create_corrupt_file_error(label: str, cause: object) -> CorruptFileError:
    """Create the error for a file that is not a valid model file."""
    return CorruptFileError(
        f"{label} is not a model file, or is damaged ({cause!s:.120}). Pass a file written by "
        "model.save(), or restore this one from a backup."
    )


def _read_member(archive: zipfile.ZipFile, name: str, label: str) -> bytes:
    member = archive.getinfo(name)
    _check_size(name, member.file_size, label)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise create_corrupt_file_error(label, "unknown compression")
    with archive.open(member) as stream:
        return stream.read(member.file_size)


def _check_item_count(archive: zipfile.ZipFile, text: bytes, label: str) -> None:
    """Bound the number of items in ``model.json`` by counting delimiters, without parsing it."""
    compressed_size = archive.getinfo("model.json").compress_size
    for kind, (delimiters, base_count, count_per_byte) in _JSON_ITEM_LIMITS.items():
        limit = base_count + count_per_byte * compressed_size
        if (count := sum(map(text.count, delimiters))) > limit:
            raise CorruptFileError(
                f"{label} holds {count:,} {kind} in model.json, over the limit of {limit:,} for a "
                "model file of its size. Pass a file written by model.save(), or use a smaller "
                "model."
            )


def _check_size(name: str, size: int, label: str) -> None:
    if size > MAX_BYTES[name]:
        raise ValueError(
            f"{label} holds {size >> 20} MB in {name}, over the limit of {MAX_BYTES[name] >> 20} "
            "MB for a model file. Use a smaller model."
        )
