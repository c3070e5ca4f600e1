"""Reading every trajectory format of MDTraj through one interface.

MDTraj only decodes frames here. Its ``stride`` differs between formats, and so does its behavior at
the end of a truncated file, so the frame indices and the frame count are determined separately.
"""

from __future__ import annotations

import gzip
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import batched, islice
from pathlib import Path
from typing import Any

import mdtraj as md
import numpy as np
from mdtraj.formats.registry import FormatRegistry

from ops_committor_xai.frames.frames import Frames, as_frames
from ops_committor_xai.io import frame_counts
from ops_committor_xai.io.frame_counts import FrameCount
from ops_committor_xai.utils.progress import emit_warning
from ops_committor_xai.utils.silencing import suppress_c_stdout

_NETCDF_SUFFIXES = (".nc", ".ncdf", ".netcdf")
_HDF5_SUFFIXES = (".h5", ".hdf5")
_MDCRD_SUFFIXES = (".crd", ".mdcrd")
_PDB_SUFFIXES = (".pdb", ".pdb.gz")
SUFFIXES_WITH_TOPOLOGY = (
    *_PDB_SUFFIXES,
    *_HDF5_SUFFIXES,
    *(f".{name}{ending}" for name in ("cif", "mmcif", "pdbx") for ending in ("", ".gz")),
    *(".gro", ".arc", ".lh5", ".mol2", ".gsd", ".hoomdxml"),
)
BINARY_COUNTERS: dict[str, Callable[[Path], FrameCount | None]] = {
    ".dcd": frame_counts.count_dcd_frames,
    ".xtc": frame_counts.count_xtc_frames,
    ".trr": frame_counts.count_trr_frames,
    **dict.fromkeys(_NETCDF_SUFFIXES, frame_counts.count_netcdf_frames),
    **dict.fromkeys(_HDF5_SUFFIXES, lambda _path: None),
}
_TEXT_SUFFIXES = (".gro", ".xyz", ".xyz.gz", ".lammpstrj", ".arc", *_MDCRD_SUFFIXES)
_NON_ATOM_LINE_COUNTS = {".gro": 3, ".xyz": 2, ".xyz.gz": 2, ".lammpstrj": 9}
_ZERO_RUN_LENGTH = 64
"""Half a disk sector of float32 values."""


def get_trajectory_suffix(path: Path) -> str | None:
    """Return the suffix by which MDTraj knows the format of ``path``, in lower case."""
    name = path.name.lower()
    return next((suffix for suffix in FormatRegistry.loaders if name.endswith(suffix)), None)


def iter_file_chunks(
    path: Path, topology: md.Topology, chunk_size: int, stride: int
) -> Iterator[Frames]:
    """Yield the frames 0, ``stride``, 2 ``stride``, ... as they are stored."""
    suffix = get_trajectory_suffix(path)
    if suffix in BINARY_COUNTERS:
        return _iter_binary_chunks(path, suffix, topology, chunk_size, stride)
    if suffix in _TEXT_SUFFIXES:
        frames = islice(_iter_text_frames(path, suffix, topology), 0, None, stride)
        return map(Frames.concatenate, batched(frames, chunk_size))
    return _iter_loaded_chunks(path, suffix, topology, chunk_size, stride)


def _iter_binary_chunks(
    path: Path, suffix: str, topology: md.Topology, chunk_size: int, stride: int
) -> Iterator[Frames]:
    frame_count = BINARY_COUNTERS[suffix](path)
    with suppress_c_stdout() if suffix == ".dcd" else nullcontext():
        file = FormatRegistry.fileobjects[suffix](str(path))
    with file:
        count, offsets = (
            (frame_count.count, frame_count.offsets) if frame_count else (len(file), None)
        )
        if offsets is not None:
            file.offsets = np.array(offsets, dtype=np.int64)
        # A TRR file may have frames without coordinates between two that are read.
        is_sequential = stride == 1 and suffix != ".trr"
        read_frames = partial(_read_binary_frames, file, suffix, topology)
        reference = None
        for indices in batched(range(0, count, stride), chunk_size):
            if suffix == ".xtc" and offsets:
                frame_counts.check_compressed_frames(path, offsets, indices)
            if is_sequential:
                frames = read_frames(indices[0], len(indices))
            else:
                frames = Frames.concatenate(read_frames(index, 1) for index in indices)
            if suffix not in (".xtc", *_HDF5_SUFFIXES):
                reference = frames.xyz[0].copy() if reference is None else reference
                _check_zero_runs(frames.xyz, reference, indices, is_axis_major=suffix == ".dcd")
            yield frames
    if frame_count is not None:
        _report_truncation(path, frame_count)


def _read_binary_frames(
    file: Any, suffix: str, topology: md.Topology, start: int, count: int
) -> Frames:
    if suffix == ".trr" or file.tell() != start:
        file.seek(start)
    if suffix in _HDF5_SUFFIXES:  # Its read_as_traj parses the topology in every call.
        data = file.read(count)
        trajectory = md.Trajectory(
            data.coordinates, topology, None, data.cell_lengths, data.cell_angles
        )
    else:
        trajectory = file.read_as_traj(topology, n_frames=count)
    if len(trajectory) < count:
        raise ValueError(f"it is damaged at or before frame {start + len(trajectory)}")
    return as_frames(trajectory)


def _check_zero_runs(
    xyz: np.ndarray, reference: np.ndarray, indices: tuple[int, ...], *, is_axis_major: bool
) -> None:
    """Reject runs of zeros, in file order, where the frame ``reference`` has coordinates."""
    length = min(_ZERO_RUN_LENGTH, reference.size)
    if len(reference) == 1:
        return
    axes = (1, 0) if is_axis_major else (0, 1)
    for row in np.flatnonzero(np.count_nonzero(xyz == 0, axis=(1, 2)) >= length):
        zero_counts, reference_zero_counts = (
            np.convolve(x.transpose(axes).ravel() == 0, np.ones(length), "valid")
            for x in (xyz[row], reference)
        )
        if np.any((zero_counts == length) & (2 * reference_zero_counts < length)):
            raise ValueError(f"it is damaged by a run of zeros in frame {indices[row]}")


def _iter_text_frames(path: Path, suffix: str, topology: md.Topology) -> Iterator[Frames]:
    atom_count = topology.n_atoms
    options = {"n_atoms": atom_count} if suffix in _MDCRD_SUFFIXES else {}
    with FormatRegistry.fileobjects[suffix](str(path), **options) as file:
        is_scaled = suffix == ".lammpstrj" and _has_scaled_coordinates(path)

        def read_frame() -> Frames:
            if suffix == ".gro":  # Its read_as_traj ignores n_frames.
                xyz, _, box = file.read(n_frames=1)
                return Frames(xyz, box if box.any() else None, topology)
            arguments = () if suffix == ".arc" else (topology,)
            frame = as_frames(file.read_as_traj(*arguments, n_frames=1))
            if len(frame) != 1 or frame.n_atoms != atom_count:
                raise ValueError("a frame is incomplete, or has another number of atoms")
            # MDTraj converts fractional coordinates from Å to nm, as if they were lengths.
            xyz = (10 * frame.xyz @ frame.box).astype(np.float32) if is_scaled else frame.xyz
            return Frames(xyz, frame.box, topology)

        first_frame = read_frame()
        has_box = first_frame.box is not None
        if suffix in _MDCRD_SUFFIXES:
            line_counts = math.ceil(3 * atom_count / 10) + has_box, 1
        else:
            line_counts = atom_count + _NON_ATOM_LINE_COUNTS.get(suffix, 1 + has_box), 0
        frame_count = frame_counts.count_text_frames(path, *line_counts)
        for index in range(frame_count.count):
            yield read_frame() if index else first_frame
    _report_truncation(path, frame_count)


def _has_scaled_coordinates(path: Path) -> bool:
    """Return whether MDTraj takes fractional columns, the default of LAMMPS's ``dump atom``."""
    with path.open() as file:
        columns = next(islice(file, 8, None), "").split()
    return next((name for name in ("x", "xs", "xu", "xsu") if name in columns), "") in ("xs", "xsu")


def _iter_loaded_chunks(
    path: Path, suffix: str | None, topology: md.Topology, chunk_size: int, stride: int
) -> Iterator[Frames]:
    """Read a format that MDTraj can only load as a whole, such as PDB, mmCIF or a restart file."""
    if suffix is None:
        raise ValueError(f"MDTraj has no reader for the suffix {path.suffix!r}")
    options = {} if suffix in SUFFIXES_WITH_TOPOLOGY else {"top": topology}
    trajectory = FormatRegistry.loaders[suffix](str(path), **options)
    if suffix in _PDB_SUFFIXES and trajectory.unitcell_lengths is not None:
        _assign_model_boxes(trajectory, path)
    frames = as_frames(trajectory)[::stride]
    for start in range(0, len(frames), chunk_size):
        chunk = frames[start : start + chunk_size]
        yield Frames(chunk.xyz, chunk.box, topology)


def _assign_model_boxes(trajectory: md.Trajectory, path: Path) -> None:
    """Give each model of a PDB file its own CRYST1 record. MDTraj gives the last one to all."""
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        records = [line for line in file if line.startswith(b"CRYST1")]
    if len(records) == len(trajectory) > 1:
        cells = np.genfromtxt(records, delimiter=(6, 9, 9, 9, 7, 7, 7))[:, 1:].astype(np.float32)
        trajectory.unitcell_lengths, trajectory.unitcell_angles = cells[:, :3] / 10, cells[:, 3:]


def _report_truncation(path: Path, frame_count: FrameCount) -> None:
    if not frame_count.count:
        raise ValueError("it has no whole frame with coordinates")
    if frame_count.is_truncated:
        emit_warning(
            f"{path} is truncated, or is still being written. Only its {frame_count.count} whole "
            "frames are read."
        )
