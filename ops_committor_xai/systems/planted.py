"""Trajectories of a real structure in which a few known residues distinguish the states."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import mdtraj as md
import numpy as np
from openmm import app
from scipy.signal import lfilter
from scipy.spatial.transform import Rotation

from ops_committor_xai.utils.display import DisplayMixin

_FRAMES_PER_VISIT = 20
_SLOW_MODE_COUNT = 10


@dataclass(frozen=True, repr=False)
class LabeledTrajectory(DisplayMixin):
    """A trajectory, and each frame's class: ``common``, or the rare ``left`` or ``right``."""

    trajectory: md.Trajectory
    labels: np.ndarray


def villin() -> md.Trajectory:
    """Load the villin headpiece, 35 residues, from the structure bundled with OpenMM."""
    solvated = md.load(Path(app.__file__).parent / "data" / "test.pdb")
    protein = solvated.atom_slice(solvated.topology.select("protein"))
    return md.Trajectory(protein.xyz, protein.topology)


def plant_motion(
    structure: md.Trajectory,
    residues: Sequence[int],
    n_frames: int,
    *,
    shift: float = 0.2,
    noise: float = 0.05,
    rare: float = 0.05,
    seed: int | None = None,
) -> LabeledTrajectory:
    """Displace ``residues`` in opposite directions in two rare classes.

    Every residue also has independent noise, the protein bends along slow collective modes, and
    each frame has a random position and orientation.

    Parameters
    ----------
    structure : mdtraj.Trajectory
        The reference structure, in its first frame.
    residues : sequence of int
        Indices of the displaced residues.
    n_frames : int
        Number of frames to generate.
    shift, noise : float
        Length of the displacement, and standard deviation per axis of both the residue noise and
        the bending, in nm.
    rare : float
        Fraction of frames in each rare class. Classes change only every 20 frames.
    seed : int, optional
        Random seed.

    Returns
    -------
    LabeledTrajectory
        The ``trajectory`` and its ``labels``.
    """
    generator = np.random.default_rng(seed)
    n_visits = -(-n_frames // _FRAMES_PER_VISIT)
    signs = np.zeros(n_visits, dtype=int)
    n_rare = round(rare * n_visits)
    signs[: 2 * n_rare] = np.repeat([-1, 1], n_rare)
    signs = generator.permutation(signs).repeat(_FRAMES_PER_VISIT)[:n_frames]

    xyz = structure.xyz[0] - structure.xyz[0].mean(axis=0)
    residue_indices = np.array([atom.residue.index for atom in structure.topology.atoms])
    centers = np.array(
        [xyz[residue_indices == r].mean(axis=0) for r in range(structure.n_residues)]
    )
    phases = centers @ generator.normal(size=(3, 3 * _SLOW_MODE_COUNT))
    modes = np.cos(phases + generator.uniform(0, 2 * np.pi, 3 * _SLOW_MODE_COUNT))
    modes = modes.T.reshape(_SLOW_MODE_COUNT, 3, -1).swapaxes(1, 2) * np.sqrt(2 / _SLOW_MODE_COUNT)
    amplitudes = lfilter(
        [0.44], [1, -0.9], generator.normal(size=(n_frames, _SLOW_MODE_COUNT)), axis=0
    )
    direction = Rotation.random(1, generator).apply([shift, 0, 0])

    frames = np.empty((n_frames, len(xyz), 3), dtype=np.float32)
    for rows in np.array_split(np.arange(n_frames), -(-n_frames // 1000)):
        bending = np.tensordot(amplitudes[rows], modes, axes=1)
        displacements = noise * (bending + generator.normal(size=bending.shape))
        displacements[:, residues] += signs[rows, None, None] * direction
        rotations = Rotation.random(len(rows), generator).as_matrix()
        translations = generator.normal(size=(len(rows), 1, 3))
        frames[rows] = (xyz + displacements[:, residue_indices]) @ rotations + translations
    labels = np.array(["left", "common", "right"])[signs + 1]
    return LabeledTrajectory(md.Trajectory(frames, structure.topology), labels)
