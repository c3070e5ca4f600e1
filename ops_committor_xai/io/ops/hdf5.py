"""The header of the HDF5 file underlying a ``.nc`` file, which reveals a killed run.

HDF5 writes the header last. After a kill in the middle of saving, it may state an end that lies
before data of earlier steps, and HDF5 refuses to read past that end.
"""

from __future__ import annotations

import mmap
import struct
from pathlib import Path

# Signature, version, sizes of offsets and lengths, flags, base, extension, end and root addresses.
_HEADER = struct.Struct("<8sBBBBQQQQ")
_FLAGS, _END = 4, 7
_WORD_MASK = 0xFFFFFFFF


def was_left_open(path: Path) -> bool:
    """Return whether the last process that wrote the file did not close it."""
    header = _read_header(path)
    return bool(header and header[_FLAGS] & 1)


def map_file(path: Path) -> mmap.mmap:
    """Memory-map the file read-only."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def map_repaired_file(path: Path) -> mmap.mmap | None:
    """Map the file with its true end address in the header, or return None if it has that.

    The repair is made in a private mapping, and never reaches the disk.
    """
    header = _read_header(path)
    size = path.stat().st_size
    if not (header and header[_FLAGS] & 1 and header[_END] < size):
        return None
    header[_END] = size
    packed = _HEADER.pack(*header)
    with path.open("rb") as file:
        image = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    image.write(packed + struct.pack("<I", compute_checksum(packed)))
    return image


def compute_checksum(data: bytes) -> int:
    """Compute Bob Jenkins's lookup3 hash, the checksum of an HDF5 header."""
    blocks = list(struct.iter_unpack("<III", data.ljust(-(-len(data) // 12) * 12, b"\0")))
    state = [0xDEADBEEF + len(data)] * 3
    for number, block in enumerate(blocks, start=1):
        state = [(old + new) & _WORD_MASK for old, new in zip(state, block, strict=True)]
        if number < len(blocks):
            for i, bits in enumerate((4, 6, 8, 16, 19, 4)):
                a, b, c = i % 3, (i + 1) % 3, (i + 2) % 3
                state[a] = ((state[a] - state[c]) & _WORD_MASK) ^ _rotate_left(state[c], bits)
                state[c] = (state[c] + state[b]) & _WORD_MASK
    for i, bits in enumerate((14, 11, 25, 16, 4, 14, 24)):
        a, b = (i + 2) % 3, (i + 1) % 3
        state[a] = ((state[a] ^ state[b]) - _rotate_left(state[b], bits)) & _WORD_MASK
    return state[2]


def _rotate_left(word: int, bits: int) -> int:
    return (word << bits | word >> (32 - bits)) & _WORD_MASK


def _read_header(path: Path) -> list | None:
    """Read the fields of a version 2 header, which is what netCDF writes."""
    with path.open("rb") as file:
        fields = list(_HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0")))
    return fields if fields[1:4] == [2, 8, 8] else None
