"""Seeding, writing and reading OpenMM contexts."""

from __future__ import annotations

import threading

import numpy as np
import openmm
from openmm import _openmm
from openmm.app.internal.unitcell import reducePeriodicBoxVectors

GLOBAL_RANDOM_LOCK = threading.Lock()
"""Held while dynamics draws from a generator that all threads of the process share."""


def seed_reference_platform(seed: int) -> None:
    """Seed the generator that all Reference contexts share, which requires a new context."""
    system = openmm.System()
    system.addParticle(1.0)
    integrator = openmm.LangevinMiddleIntegrator(1.0, 1.0, 1.0)
    integrator.setRandomNumberSeed(seed)
    openmm.Context(system, integrator, openmm.Platform.getPlatformByName("Reference"))


def set_configuration(context: openmm.Context, positions: np.ndarray, box: np.ndarray) -> None:
    """Set a context's positions and box. A box of zeros leaves the box unchanged."""
    if box.any():
        context.setPeriodicBoxVectors(*reducePeriodicBoxVectors(box.astype(float)))
    context.setPositions(positions.astype(float))


def read_context_vectors(context: openmm.Context, data_type: int, groups: int = -1) -> np.ndarray:
    """Read a context's positions, velocities or forces into a new array, without units."""
    vectors = np.empty((context._system.getNumParticles(), 3))
    read_context(context, {data_type: vectors}, groups)
    return vectors


def read_context(context: openmm.Context, buffers: dict[int, np.ndarray], groups: int = -1) -> None:
    """Fill ``buffers``, keyed by data types such as ``openmm.State.Positions``, without units.

    ``groups`` is the bit mask of the force groups that contribute to the forces.
    For a small molecule, OpenMM's conversion to quantities would cost more than a time step.
    """
    state = _openmm.Context_getState(context, sum(buffers), False, groups)
    for data_type, array in buffers.items():
        _openmm.State__getVectorAsNumpy(state, data_type, array)
