"""The number of whole frames in a trajectory file, from the file's structure.

MDTraj's readers stop silently at damage, or return zeros for bytes that are missing. These
functions read only headers and line ends, and say how many frames a reader must return.
"""

from __future__ import annotations

import gzip
import math
import mmap
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

_XTC_MAGIC_NUMBERS, _TRR_MAGIC_NUMBER = (1995, 2023), 1993
_NETCDF_TYPE_SIZES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), start=1))
_SECTOR_BYTES = 512


@dataclass(frozen=True)
class FrameCount:
    """The whole frames of a file.

    Attributes
    ----------
    count : int
        The number of whole frames that have coordinates.
    is_truncated : bool
        Whether an incomplete frame follows them.
    offsets : list of int, optional
        The byte offset of each frame, where frames differ in size.
    """

    count: int
    is_truncated: bool
    offsets: list[int] | None = None


def count_dcd_frames(path: Path) -> FrameCount:
    """Count by the file size. The count in a DCD header is often stale."""
    with _map_file(path) as data:
        marker_size = 4 if data[4:8] == b"CORD" else 8
        order = "<" if data[0] else ">"
        offset = 0

        def read_record() -> bytes:
            nonlocal offset
            (size,) = struct.unpack_from(order + "iq"[marker_size == 8], data, offset)
            start, offset = offset + marker_size, offset + size + 2 * marker_size
            return data[start : start + size]

        records = [read_record() for _ in ("control", "title", "atom count")]
        control = struct.unpack_from(f"{order}20i", records[0], 4)
        (atom_count,) = struct.unpack(f"{order}i", records[2])
        fixed_count, is_charmm = control[8], control[19] != 0
        if fixed_count:
            read_record()  # The indices of the free atoms, which alone are in later frames.
        box_size = 48 + 2 * marker_size if is_charmm and control[10] else 0
        axis_count = 4 if is_charmm and control[11] == 1 else 3
        first_size, frame_size = (
            box_size + axis_count * (4 * count + 2 * marker_size)
            for count in (atom_count, atom_count - fixed_count)
        )
        later_count, remainder = divmod(len(data) - offset - first_size, frame_size)
    return FrameCount(max(later_count + 1, 0), remainder > 0)


def count_netcdf_frames(path: Path) -> FrameCount | None:
    """Count the records of a classic netCDF file. HDF5-based files detect truncation themselves."""
    with path.open("rb") as file:
        if file.read(3) != b"CDF":
            return None
        header_count, start, record_size = _read_netcdf_layout(file)
    stored_count = (path.stat().st_size - start) / record_size
    # The netCDF library cannot read a record that the writer has not yet counted in the header.
    if stored_count >= header_count + 2:
        raise ValueError(
            f"its header counts {header_count} frames, but it has space for {int(stored_count)}"
        )
    return FrameCount(max(min(header_count, int(stored_count)), 0), stored_count != header_count)


def _read_netcdf_layout(file: BinaryIO) -> tuple[int, int, int]:
    """Read the record count, the offset of the first record and the record size."""
    version = file.read(1)[0]
    count_size, offset_size = 8 if version == 5 else 4, 4 if version == 1 else 8

    def read_integer(size: int = count_size) -> int:
        return struct.unpack(">Q" if size == 8 else ">I", file.read(size))[0]

    def skip_array(item_size: int = 1) -> None:
        file.seek(4 * math.ceil(read_integer() * item_size / 4), 1)

    def iter_named_items() -> Iterator[None]:
        read_integer(4)  # The tag of the list.
        for _ in range(read_integer()):
            skip_array()
            yield

    def skip_attributes() -> None:
        for _ in iter_named_items():
            skip_array(_NETCDF_TYPE_SIZES[read_integer(4)])

    record_count = read_integer()
    lengths = [read_integer() for _ in iter_named_items()]
    skip_attributes()
    starts, record_size = [], 0
    for _ in iter_named_items():
        shape = [lengths[read_integer()] for _ in range(read_integer())]
        skip_attributes()
        _, size, start = read_integer(4), read_integer(), read_integer(offset_size)
        if shape[:1] == [0]:  # The unlimited dimension has length 0.
            starts.append(start)
            record_size += size
    return record_count, min(starts), record_size


def count_xtc_frames(path: Path) -> FrameCount:
    """Follow the chain of frame headers."""
    with _map_file(path) as data:
        return _follow_headers(data, _measure_xtc_frame)


def count_trr_frames(path: Path) -> FrameCount:
    """Follow the chain of frame headers, and omit frames of only velocities or forces."""
    with _map_file(path) as data:
        return _follow_headers(data, _measure_trr_frame)


def check_compressed_frames(path: Path, offsets: list[int], indices: Iterable[int]) -> None:
    """Reject XTC frames with a zeroed sector, which would decode to arbitrary coordinates."""
    with _map_file(path) as data:

        def has_zeroed_sector(index: int) -> bool:
            stop = offsets[index + 1] if index + 1 < len(offsets) else len(data)
            return data.find(bytes(_SECTOR_BYTES), offsets[index], stop) >= 0

        # Coinciding atoms compress to zeros too, but then in every frame.
        damaged_index = next(filter(has_zeroed_sector, indices), None)
        if damaged_index is not None and not all(map(has_zeroed_sector, (0, len(offsets) - 1))):
            raise ValueError(f"it is damaged by a run of zeros in frame {damaged_index}")


def _follow_headers(
    data: mmap.mmap, measure_frame: Callable[[mmap.mmap, int], tuple[int, bool] | None]
) -> FrameCount:
    offsets: list[int] = []
    offset = 0
    while offset < len(data):
        try:
            frame = measure_frame(data, offset)
        except struct.error:
            break
        if frame is None or frame[0] <= 0:
            raise ValueError(f"it is damaged at byte {offset}, after {len(offsets)} frames")
        size, has_coordinates = frame
        if offset + size > len(data):
            break
        if has_coordinates:
            offsets.append(offset)
        offset += size
    # A damaged size field also points past the end, but then more frames follow it.
    if 0 < offset < len(data) and data.find(data[:8], offset + 8) >= 0:
        raise ValueError(f"it is damaged at byte {offset}, after {len(offsets)} frames")
    return FrameCount(len(offsets), offset < len(data), offsets)


def _measure_xtc_frame(data: mmap.mmap, offset: int) -> tuple[int, bool] | None:
    magic_number, atom_count = struct.unpack_from(">2i", data, offset)
    if magic_number not in _XTC_MAGIC_NUMBERS:
        return None
    if atom_count <= 9:  # These frames are not compressed.
        return 56 + 12 * atom_count, True
    size_format = ">i" if magic_number == _XTC_MAGIC_NUMBERS[0] else ">q"
    (size,) = struct.unpack_from(size_format, data, offset + 88)
    return 88 + struct.calcsize(size_format) + 4 * math.ceil(size / 4), True


def _measure_trr_frame(data: mmap.mmap, offset: int) -> tuple[int, bool] | None:
    magic_number, *sizes, atom_count = struct.unpack_from(">i20x11i", data, offset)
    if magic_number != _TRR_MAGIC_NUMBER or atom_count <= 0:
        return None
    box_size, vector_sizes = sizes[2], sizes[7:]
    real_size = box_size // 9 or max(vector_sizes) // (3 * atom_count)
    return 76 + 2 * real_size + sum(sizes), vector_sizes[0] > 0


def count_text_frames(path: Path, lines_per_frame: int, header_lines: int = 0) -> FrameCount:
    """Count by lines. A last line without a line end may have lost digits of its last number."""
    line_count, last_line, reference_line = 0, b"", b""
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        for line_number, line in enumerate(file, start=1 - header_lines):
            if not line.isspace():
                line_count, last_line = line_number, line
                if line_number == lines_per_frame:
                    reference_line = line
    count, remainder = divmod(line_count, lines_per_frame)
    if not (remainder or last_line.endswith(b"\n")):
        # The first frame shows how many numbers that line has, and how many decimals.
        formats = {
            (len(line.split()), len(line.rstrip().rpartition(b".")[2]))
            for line in (last_line, reference_line)
        }
        if len(formats) > 1:
            return FrameCount(count - 1, True)
    return FrameCount(max(count, 0), remainder > 0)


@contextmanager
def _map_file(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data
