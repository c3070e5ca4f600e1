"""Validating starting frames against an engine."""

from __future__ import annotations

from itertools import islice

import mdtraj as md
import numpy as np
import openmm
from openpathsampling.engines import DynamicsEngine
from openpathsampling.engines.openmm.engine import OpenMMEngine

from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.data.engines.openmm_settings import find_rest_lengths
from ops_committor_xai.data.path_frames import PathFrames
from ops_committor_xai.frames.frames import (
    Frames,
    FramesLike,
    as_frames,
    get_chunk_size,
    iter_chunks,
)
from ops_committor_xai.frames.lazy_frames import LazyFrames
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.units import strip_units

_MAX_CHECKED_BONDS = 1000
_TYPICAL_BOND_LENGTH = 0.12
_ANGSTROM_RATIOS = (6.0, 16.0)


def prepare_starting_frames(
    frames: FramesLike | PathFrames, engine: DynamicsEngine, dynamics: Dynamics | None = None
) -> tuple[Frames, np.ndarray]:
    """Return validated frames for ``engine``, and their source path IDs (-1 if unknown)."""
    source_paths, dynamics = None, dynamics or Dynamics.from_engine(engine)
    if isinstance(frames, PathFrames):
        source_paths, frames = frames.source_path, frames.frames
    frames = as_frames(frames)
    if not len(frames):
        raise ValueError("frames is empty: there are no frames to shoot from.")
    if engine.descriptor and frames.shape[1:] != (engine.n_atoms, engine.n_spatial):
        raise IncompatibleDataError(
            "The frames do not match the engine's topology: their (atoms, dimensions) are "
            f"{frames.shape[1:]}, but the engine has {engine.n_atoms, engine.n_spatial}. Pass "
            "frames of the whole system, including solvent and virtual sites."
        )
    topology = getattr(engine, "topology", None)
    _require_same_atoms(frames.topology, getattr(topology, "mdtraj", None))
    frames = frames.replace(topology=topology, is_periodic=dynamics.is_periodic)
    _require_valid_coordinates(frames, engine, dynamics)
    if isinstance(engine, OpenMMEngine):
        frames = _prepare_for_openmm(frames, engine.system, dynamics)
    return frames, np.full(len(frames), -1) if source_paths is None else np.asarray(source_paths)


def _require_same_atoms(
    frame_topology: md.Topology | None, engine_topology: md.Topology | None
) -> None:
    if engine_topology is None or frame_topology is engine_topology:
        return
    if not isinstance(frame_topology, md.Topology):
        return
    for frame_atom, engine_atom in zip(frame_topology.atoms, engine_topology.atoms, strict=True):
        has_elements = all(atom.element and atom.element.mass for atom in (frame_atom, engine_atom))
        if (
            has_elements
            and frame_atom.element.symbol != engine_atom.element.symbol
            and frame_atom.name != engine_atom.name
        ):
            raise IncompatibleDataError(
                f"The frames do not match the engine's topology: atom {engine_atom.index} is "
                f"{frame_atom} in the frames and {engine_atom} in the engine. Reorder the atoms to "
                "match the engine."
            )


def _prepare_for_openmm(frames: Frames, system: openmm.System, dynamics: Dynamics) -> Frames:
    lacks_box = ~frames.get_box_or_zeros().any(axis=(1, 2))
    if not dynamics.is_periodic:
        # The engine's snapshots have this box even in vacuum, and MDTraj's functions use it.
        box = np.where(
            lacks_box[:, None, None], _get_default_box(system), frames.get_box_or_zeros()
        )
        return frames.replace(box=box)
    if lacks_box.any():
        raise IncompatibleDataError(
            "The system is periodic, but the frames have no box. Pass frames with box vectors."
        )
    if len(frames) <= get_chunk_size(frames.n_atoms):
        return dynamics.make_molecules_whole(frames)
    return LazyFrames(
        lambda rows: dynamics.make_molecules_whole(frames[rows]).xyz,
        frames.shape,
        frames.box,
        frames.topology,
        frames.is_periodic,
    )


def _require_valid_coordinates(frames: Frames, engine: DynamicsEngine, dynamics: Dynamics) -> None:
    """Check that the coordinates are finite and in nm."""
    bonds, bond_lengths = _find_reference_bonds(engine, dynamics)
    reference_box, offset = _find_reference_box(engine, dynamics), 0
    for chunk in iter_chunks(frames):
        if (rows := np.flatnonzero(~np.isfinite(chunk.xyz).all(axis=(1, 2)))).size:
            raise ValueError(
                f"Frame {offset + rows[0]} has coordinates that are not finite. Remove it from "
                "frames."
            )
        ratios, subject = np.ones(len(chunk)), "box"
        if len(bonds):
            vectors = chunk.xyz[:, bonds[:, 0]] - chunk.xyz[:, bonds[:, 1]]
            if dynamics.is_periodic and chunk.box is not None:
                vectors = vectors - np.round(vectors @ np.linalg.pinv(chunk.box)) @ chunk.box
            ratios = np.median(np.linalg.norm(vectors, axis=2) / bond_lengths, axis=1)
            subject = "bonds"
        elif reference_box is not None and chunk.box is not None:
            ratios = np.cbrt(np.linalg.det(chunk.box) / np.linalg.det(reference_box))
        is_in_angstroms = (ratios > _ANGSTROM_RATIOS[0]) & (ratios < _ANGSTROM_RATIOS[1])
        if (rows := np.flatnonzero(is_in_angstroms)).size:
            raise IncompatibleDataError(
                f"Frame {offset + rows[0]} has {ratios[rows[0]]:.1f} times the size of the "
                f"engine's {subject}, so it is in Å (angstroms). Pass coordinates and boxes in nm: "
                "divide them by 10."
            )
        offset += len(chunk)


def _find_reference_bonds(
    engine: DynamicsEngine, dynamics: Dynamics
) -> tuple[np.ndarray, np.ndarray]:
    """Return a sample of bonded pairs with their expected lengths."""
    if dynamics.kind == "openmm":
        return find_rest_lengths(dynamics.definition["system"], _MAX_CHECKED_BONDS)
    topology = getattr(getattr(engine, "topology", None), "mdtraj", None)
    sample = islice(topology.bonds, _MAX_CHECKED_BONDS) if topology else ()
    bonds = np.array([(a.index, b.index) for a, b in sample], dtype=int).reshape(-1, 2)
    return bonds, np.full(len(bonds), _TYPICAL_BOND_LENGTH)


def _find_reference_box(engine: DynamicsEngine, dynamics: Dynamics) -> np.ndarray | None:
    if not dynamics.is_periodic:
        return None
    if dynamics.kind == "gromacs":
        boxes = as_frames(engine.template).box
        return None if boxes is None else boxes[0]
    box = _get_default_box(engine.system)
    return None if np.array_equal(box, 2 * np.eye(3)) else box  # OpenMM's placeholder


def _get_default_box(system: openmm.System) -> np.ndarray:
    return np.array([strip_units(vector) for vector in system.getDefaultPeriodicBoxVectors()])
