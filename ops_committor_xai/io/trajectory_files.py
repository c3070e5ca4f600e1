"""Streaming frames out of trajectory files."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import override

import mdtraj as md
import numpy as np
import openpathsampling as paths

from ops_committor_xai.frames.composition import TopologyLike, as_topology
from ops_committor_xai.frames.frames import (
    FrameIndex,
    Frames,
    FramesLike,
    as_frames,
    get_chunk_size,
    iter_chunks,
)
from ops_committor_xai.frames.molecules import MoleculeJoiner, find_links
from ops_committor_xai.io.trajectory_formats import (
    SUFFIXES_WITH_TOPOLOGY,
    get_trajectory_suffix,
    iter_file_chunks,
)
from ops_committor_xai.utils.exceptions import CorruptFileError
from ops_committor_xai.utils.types import FilePath

_MAX_COORDINATE = 1e12
"""In nm. Larger values are netCDF's fill value, or the result of damage or unstable dynamics."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _JoinedFrames(Frames):
    """Frames with joined molecules, which a `TableCV` still identifies as the file's frames."""

    stored: Frames | None = None

    @override
    def __getitem__(self, index: FrameIndex) -> Frames:
        part = super().__getitem__(index)
        stored = self.stored and self.stored[index]
        return _JoinedFrames(part.xyz, part.box, part.topology, stored=stored)

    @override
    def compute_fingerprints(self) -> list[str]:
        return self.stored.compute_fingerprints() if self.stored else super().compute_fingerprints()


def iter_frames(
    source: FilePath | FramesLike,
    top: TopologyLike | None = None,
    chunk: int | None = None,
    stride: int = 1,
) -> Iterator[Frames]:
    """Iterate over the frames of one trajectory, in chunks.

    Parameters
    ----------
    source : path or FramesLike
        Frames, or a file in any format that MDTraj reads. A file's molecules are made whole.
    top : path or topology, optional
        The topology, for formats that store none, such as XTC and DCD.
    chunk : int, optional
        The number of frames per chunk. By default, a chunk has about a million atom positions.
    stride : int
        Read every ``stride``-th frame.
    """
    if stride < 1 or (chunk is not None and chunk < 1):
        raise ValueError(f"stride and chunk must be at least 1, got {stride} and {chunk}.")
    if isinstance(source, str | os.PathLike):
        return _iter_whole_chunks(Path(source).expanduser(), top, chunk, stride)
    if stride > 1 and not isinstance(source, paths.BaseSnapshot):
        source = (as_frames(source) if isinstance(source, md.Trajectory) else source)[::stride]
    return iter_chunks(source, chunk)


def _iter_whole_chunks(
    path: Path, top: TopologyLike | None, chunk: int | None, stride: int
) -> Iterator[Frames]:
    if not path.exists():
        raise FileNotFoundError(f"There is no trajectory file {path}.")
    if get_trajectory_suffix(path) in SUFFIXES_WITH_TOPOLOGY:
        top = path
    elif top is None:
        raise ValueError(
            f"{path.name} stores no topology. Pass one with top= (--top), such as a PDB file."
        )
    joiner = None
    for frames in _iter_checked_chunks(path, as_topology(top), chunk, stride):
        if frames.box is None:
            yield frames
            continue
        joiner = joiner or MoleculeJoiner(frames.n_atoms, find_links(frames))
        joined = joiner.join(frames)
        if joined is not frames:
            joined = _JoinedFrames(joined.xyz, joined.box, joined.topology, stored=frames)
        yield joined


def _iter_checked_chunks(
    path: Path, topology: md.Topology, chunk: int | None, stride: int
) -> Iterator[Frames]:
    chunk_size = chunk or get_chunk_size(topology.n_atoms)
    try:
        for number, frames in enumerate(iter_file_chunks(path, topology, chunk_size, stride)):
            is_valid = np.abs(frames.xyz).max(axis=(1, 2)) < _MAX_COORDINATE
            if not is_valid.all():
                index = (number * chunk_size + is_valid.argmin()) * stride
                raise ValueError(f"frame {index} has missing or infinite coordinates")
            yield frames
    except (ImportError, PermissionError, MemoryError, Warning):
        raise
    except Exception as error:  # MDTraj's parsers raise many different exception types.
        raise CorruptFileError(
            f"Cannot read {path.name} as a trajectory of {topology.n_atoms} atoms: {error}. "
            "Check that the file is complete and that the topology belongs to it."
        ) from error
