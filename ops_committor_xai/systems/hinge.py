"""A coarse-grained protein with a hinge, which can be simulated in seconds."""

from __future__ import annotations

from itertools import combinations

import mdtraj as md
import numpy as np
import openmm

from ops_committor_xai.systems.planted import villin
from ops_committor_xai.utils.progress import create_progress_bar

HINGE_INDEX = 22
"""The index of the residue about which the last helix rotates."""

_CONTACT_DISTANCE = 0.95
_STEPS_PER_FRAME = 100


def simulate_hinge(n_frames: int, seed: int = 0, progress: bool = True) -> md.Trajectory:
    """Run Langevin dynamics of villin's Cα atoms, whose last helix detaches reversibly.

    Harmonic bonds hold the native distances on each side of the hinge. Across it, native contacts
    are shallow wells, and all other pairs repel.
    """
    protein = villin()
    beads = protein.atom_slice(protein.topology.select("name CA"))
    xyz = beads.xyz[0].astype(float)
    system, harmonic_bonds = openmm.System(), openmm.HarmonicBondForce()
    contacts = openmm.CustomBondForce("-depth * exp(-((r - r0) / 0.2)^2) + 3 * (0.45 / r)^12")
    contacts.addPerBondParameter("depth")
    contacts.addPerBondParameter("r0")
    for _ in xyz:
        system.addParticle(110.0)
    for i, j in combinations(range(len(xyz)), 2):
        native_distance = float(np.linalg.norm(xyz[i] - xyz[j]))
        if i < HINGE_INDEX < j:
            if native_distance < 1.4:
                contacts.addBond(
                    i, j, [2.6 * (native_distance < _CONTACT_DISTANCE), native_distance]
                )
        elif native_distance < 1.2:
            harmonic_bonds.addBond(i, j, native_distance, 600.0)
    system.addForce(harmonic_bonds)
    system.addForce(contacts)

    integrator = openmm.LangevinMiddleIntegrator(300.0, 0.1, 0.04)
    integrator.setRandomNumberSeed(seed + 1)  # For seed 0, OpenMM chooses a random seed.
    context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName("Reference"))
    context.setPositions(xyz)
    frames = np.empty((n_frames, *xyz.shape))
    for frame_index in create_progress_bar(
        range(n_frames), label="Simulating", show=progress, unit="frame"
    ):
        integrator.step(_STEPS_PER_FRAME)
        state = context.getState(getPositions=True)
        frames[frame_index] = state.getPositions(asNumpy=True)
    return md.Trajectory(frames, beads.topology)
