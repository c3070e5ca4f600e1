"""Importances per atom and per residue, as a table or as the B-factors of a PDB file."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import mdtraj as md
import numpy as np
import pandas as pd

from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.frames.frames import Frames, FramesLike
from ops_committor_xai.frames.labels import Labels
from ops_committor_xai.io.structure_files import save_trajectory
from ops_committor_xai.io.trajectories import read_first_frame
from ops_committor_xai.utils.exceptions import IncompatibleDataError, UnsupportedSourceError
from ops_committor_xai.utils.progress import emit_warning
from ops_committor_xai.utils.types import FilePath

# MDTraj writes B-factors below 100 only.
_MAX_B_FACTOR = 99.0


def build_atom_table(
    importance: pd.Series, columns: Sequence[Column], topology: md.Topology
) -> pd.DataFrame:
    """Distribute the ``importance`` of families over atoms, and sum it per residue.

    An atom's weight in a family is the number of the family's columns that refer to it.
    """
    family_atoms: dict[str, list[int]] = defaultdict(list)
    for column in columns:
        family_atoms[column.family] += column.atoms
    if not any(family_atoms.values()):
        raise IncompatibleDataError(
            "The model's features name no atoms, so they cannot be mapped to a structure. Train "
            "it on this package's CVs, or pass names=[Column(name, atoms=...), ...] to "
            "CommittorData."
        )
    if (
        max_atom_index := max(max(atoms, default=0) for atoms in family_atoms.values())
    ) >= topology.n_atoms:
        raise IncompatibleDataError(
            f"The features use atom {max_atom_index}, but this structure has {topology.n_atoms} "
            "atoms. Pass a frame of the system that the model was trained on."
        )
    per_atom, unmapped = np.zeros(topology.n_atoms), {}
    for family, value in importance.items():
        if atoms := family_atoms[str(family)]:
            np.add.at(per_atom, atoms, value / len(atoms))
        else:
            unmapped[family] = value
    if sum(unmapped.values()) > 0.05 * importance.sum():
        emit_warning(
            f"{sum(unmapped.values()) / importance.sum():.0%} of the importance is not mapped to "
            "the structure: it belongs to features without atoms, such as "
            f"{next(iter(unmapped))!r}."
        )
    labels = Labels(topology)
    residue_indices = np.array([atom.residue.index for atom in topology.atoms])
    return pd.DataFrame(
        {
            "name": [atom.name for atom in topology.atoms],
            "residue": [labels.get_residue_label(atom.residue) for atom in topology.atoms],
            "importance": per_atom,
            "residue_importance": np.bincount(residue_indices, per_atom)[residue_indices],
        }
    ).rename_axis("atom")


def read_structure(source: FramesLike | FilePath) -> Frames:
    """Read the first frame of a structure file, a snapshot or a trajectory."""
    frame = read_first_frame(source)
    if not isinstance(frame.topology, md.Topology):
        raise UnsupportedSourceError(
            "frame has no molecular topology. Pass an MDTraj frame or the path of a PDB file."
        )
    return frame


def write_b_factors(path: FilePath, frame: Frames, values: np.ndarray) -> Path:
    """Write a PDB file whose B-factors are ``values``, scaled so that the largest is 99."""
    if not os.fspath(path).lower().endswith(".pdb"):
        raise ValueError(
            f"path={str(path)!r} must end in .pdb, because B-factors require a PDB file."
        )
    scaled = values * _MAX_B_FACTOR / (values.max() or 1)
    save_trajectory(frame.to_mdtraj(), path, bfactors=scaled)
    return Path(path)
