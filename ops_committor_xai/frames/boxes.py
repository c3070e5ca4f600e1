"""Conversion between box vectors and MDTraj's lengths and angles.

MDTraj's own conversion checks each frame in a Python loop, which costs more than most descriptors.
"""

from __future__ import annotations

import mdtraj as md
import numpy as np


def compute_box_vectors(trajectory: md.Trajectory) -> np.ndarray | None:
    """Compute the ``unitcell_vectors`` of a trajectory in double precision."""
    lengths, angles = trajectory.unitcell_lengths, trajectory.unitcell_angles
    if lengths is None or angles is None:
        return None
    cosines = np.sin(np.radians(90 - angles.astype(float)))  # exactly zero at a right angle
    bc, ac, ab = cosines.T
    unit_vectors = np.zeros((len(lengths), 3, 3))
    unit_vectors[:, 0, 0], unit_vectors[:, 1, 0], unit_vectors[:, 2, 0] = 1, ab, ac
    unit_vectors[:, 1, 1] = np.sqrt(1 - ab**2)
    unit_vectors[:, 2, 1] = (bc - ac * ab) / unit_vectors[:, 1, 1]
    unit_vectors[:, 2, 2] = np.sqrt(1 - ac**2 - unit_vectors[:, 2, 1] ** 2)
    return unit_vectors * lengths[:, :, None]


def as_trajectory(
    xyz: np.ndarray, box: np.ndarray | None, topology: md.Topology | None
) -> md.Trajectory:
    """Build an MDTraj trajectory from a copy of `xyz` and the box vectors `box`."""
    xyz = xyz.astype(np.float32)
    if box is None or not box.any():
        return md.Trajectory(xyz, topology)
    products = box @ box.swapaxes(1, 2)
    lengths = np.sqrt(products.diagonal(axis1=1, axis2=2))
    first, second = [1, 0, 0], [2, 2, 1]
    cosines = products[:, first, second] / (lengths[:, first] * lengths[:, second])
    return _VectorizedBoxTrajectory(xyz, topology, None, lengths, np.degrees(np.arccos(cosines)))


class _VectorizedBoxTrajectory(md.Trajectory):
    @md.Trajectory.unitcell_vectors.getter
    def unitcell_vectors(self) -> np.ndarray | None:
        box = compute_box_vectors(self)
        return None if box is None else box.astype(np.float32)
