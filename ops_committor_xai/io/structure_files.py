"""Writing frames to files for molecular viewers."""

from __future__ import annotations

import copy
import os
import struct
from typing import Any

import mdtraj as md
import numpy as np
import pandas as pd

from ops_committor_xai.frames.composition import find_ions, find_solute
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.frames.selections import select_atoms
from ops_committor_xai.io.trajectory_formats import BINARY_COUNTERS
from ops_committor_xai.utils.atomic_files import replace_atomically
from ops_committor_xai.utils.types import FilePath


def prepare_for_viewing(frames: Frames, align: str | None = None) -> md.Trajectory:
    """Make molecules whole, and superpose the frames on ``align`` or else on the solute."""
    topology = frames.topology
    if not isinstance(topology, md.Topology):
        return _make_placeholder_trajectory(frames.xyz)
    xyz, box, solute = frames.xyz, frames.box, find_solute(topology)
    if box is not None and np.linalg.det(box).all():
        xyz = _image_molecules(xyz, box, topology, solute)
    trajectory = Frames(xyz, box, _copy_writable_topology(topology)).to_mdtraj()
    atoms = solute if align is None else select_atoms(topology, align, "align")
    if len(atoms) >= 3:
        trajectory.superpose(trajectory, atom_indices=atoms)
        trajectory.unitcell_vectors = None  # The box does not rotate with the frames.
    return trajectory


def save_trajectory(trajectory: md.Trajectory, path: FilePath, **options: Any) -> None:
    """Write a file in the format that its suffix names. ``options`` go to MDTraj's writer."""
    trajectory = copy.copy(trajectory)
    trajectory.topology = _copy_writable_topology(trajectory.topology)
    with replace_atomically(path) as temporary_path:
        suffix = temporary_path.suffix
        if suffix not in (".dcd", ".xtc", ".trr"):
            trajectory.save(os.fspath(temporary_path), **options)
            return
        # When the disk is full, MDTraj's C writers raise a TypeError or report nothing.
        try:
            trajectory.save(os.fspath(temporary_path), **options)
            frame_count = BINARY_COUNTERS[suffix](temporary_path)
        except (TypeError, struct.error) as error:
            raise OSError(f"MDTraj could not write {path}: {error}") from error
        if frame_count is None or frame_count.count != len(trajectory):
            raise OSError(f"MDTraj did not write all {len(trajectory)} frames of {path}.")


def _copy_writable_topology(topology: md.Topology) -> md.Topology:
    """Copy without the formal charges that OPS restores as NA, on which MDTraj fails."""
    topology = topology.subset(range(topology.n_atoms))
    for atom in topology.atoms:
        if pd.isna(getattr(atom, "formal_charge", None)):
            atom.formal_charge = None
    return topology


def _image_molecules(
    xyz: np.ndarray, box: np.ndarray, topology: md.Topology, solute: list[int]
) -> np.ndarray:
    """Make every molecule whole, in its periodic image nearest to the solute or the first ion.

    Successive atoms of a residue or a chain lie close together, so no bonds are needed.
    """
    in_solute = np.isin(np.arange(topology.n_atoms), solute)
    labels = [
        atom.residue.chain.index if in_solute[atom.index] else -1 - atom.residue.index
        for atom in topology.atoms
    ]
    starts = np.flatnonzero(np.diff(labels, prepend=np.nan))
    sizes = np.diff(starts, append=len(labels))
    fractional = xyz @ np.linalg.inv(box)
    fractional[:, 1:] -= np.cumsum(np.rint(np.diff(fractional, axis=1)), axis=1)
    centers = np.add.reduceat(fractional, starts, axis=1) / sizes[:, None]
    anchor = np.searchsorted(starts, [*solute, *find_ions(topology), 0][0], side="right") - 1
    shifts = np.rint(centers - centers[:, [anchor]]) + centers[:, [anchor]] - 0.5
    return (fractional - np.repeat(shifts, sizes, axis=1)) @ box


def _make_placeholder_trajectory(xyz: np.ndarray) -> md.Trajectory:
    topology = md.Topology()
    residue = topology.add_residue("UNK", topology.add_chain())
    for _ in range(xyz.shape[1]):
        topology.add_atom("X", md.element.argon, residue)
    xyz = np.pad(xyz[..., :3], ((0, 0), (0, 0), (0, max(0, 3 - xyz.shape[2]))))
    return md.Trajectory(xyz, topology)
