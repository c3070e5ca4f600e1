"""Frames that OPS's GROMACS engine keeps in trajectory files beside the storage."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import mdtraj as md
import numpy as np

from ops_committor_xai.utils.exceptions import (
    CorruptFileError,
)


def read_external_frames(
    names: Sequence[str], indices: Sequence[int], directory: Path
) -> tuple[np.ndarray, np.ndarray]:
    """Read coordinates and box vectors of frames, given by file name and frame index."""
    indices_by_file = defaultdict(set)
    for name, index in zip(names, indices, strict=True):
        indices_by_file[name].add(int(index))
    frames_by_key: dict[tuple[str, int], tuple[np.ndarray, np.ndarray]] = {}
    for name, file_indices in indices_by_file.items():
        sorted_indices = sorted(file_indices)
        frames = _iter_file_frames(_find_trajectory_file(name, directory), sorted_indices)
        frames_by_key.update(zip([(name, index) for index in sorted_indices], frames, strict=True))
    xyz, box = zip(
        *(frames_by_key[frame] for frame in zip(names, indices, strict=True)), strict=True
    )
    return np.array(xyz, dtype=np.float32), np.array(box, dtype=np.float32)


def read_gro_topology(contents: str) -> md.Topology:
    """Parse the topology in the text of a .gro file."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        structure = Path(temporary_directory, "system.gro")
        structure.write_text(contents)
        return md.load(structure).topology


def _find_trajectory_file(name: str, directory: Path) -> Path:
    """Find the file at its stored path or, if the campaign has moved, next to the storage."""
    stored = Path(name)
    for candidate in (directory / stored, stored, directory / stored.parent.name / stored.name):
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(
        f"This campaign keeps its frames in external files, and {name} is missing. Put the "
        f"engine's trajectory directory back into {directory}, beside the OPS file."
    )


def _iter_file_frames(path: Path, indices: list[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if path.suffix != ".trr":
        structure = md.load(path)
        yield from ((structure.xyz[i], structure.unitcell_vectors[i]) for i in indices)
        return
    with md.formats.TRRTrajectoryFile(str(path)) as trr:
        try:
            is_seekable = indices[-1] < len(trr)
        except IndexError:  # OPS kills mdrun, and MDTraj may fail to index a partial last frame.
            is_seekable = False
        if is_seekable:
            for index in indices:
                trr.seek(index)
                xyz, _, _, box, _ = trr.read(n_frames=1)
                yield xyz[0], box[0]
            return
    yield from _iter_frames_sequentially(path, indices)


def _iter_frames_sequentially(
    path: Path, indices: list[int]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    selected = set(indices)
    with md.formats.TRRTrajectoryFile(str(path)) as trr:
        for index in range(indices[-1] + 1):
            xyz = box = np.empty(0)
            with suppress(RuntimeError):
                xyz, _, _, box, _ = trr.read(n_frames=1)
            if not len(xyz):
                raise CorruptFileError(
                    f"{path} has {index} frames, but the campaign refers to frame "
                    f"{indices[-1] + 1}. It was truncated or overwritten: restore it from a backup."
                )
            if index in selected:
                yield xyz[0], box[0]
