"""Detection of OpenMM's placeholder box for systems in vacuum or implicit solvent."""

from __future__ import annotations

from functools import cached_property

import mdtraj as md
import numpy as np
import openmm

from ops_committor_xai.frames.composition import is_water
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.units import strip_units

_PLACEHOLDER_BOX = 2 * np.eye(3)
_MAX_MOLECULES = 10
_MAX_BOND_LENGTH = 1.0


def get_default_box(system: openmm.System) -> np.ndarray:
    """Return the default box vectors of `system` as rows, in nm."""
    return np.array([strip_units(vector) for vector in system.getDefaultPeriodicBoxVectors()])


def has_placeholder_box(system: openmm.System) -> bool:
    """Return whether `VacuumDetector` takes the box of this System's frames for the placeholder."""
    if (get_default_box(system) != _PLACEHOLDER_BOX).any():
        return False
    platform = openmm.Platform.getPlatformByName("Reference")
    molecules = openmm.Context(system, openmm.VerletIntegrator(0.001), platform).getMolecules()
    return len(molecules) <= min(_MAX_MOLECULES, system.getNumParticles() - 1)


class VacuumDetector:
    """Detector of frames whose box is only a placeholder, for one topology.

    OpenMM assigns a nonperiodic system a cubic box of exactly 2 nm, which trajectory files store.
    Such a box counts as a placeholder if the system has few molecules, no water, and no bond that
    crosses a box face.
    """

    def __init__(self, topology: md.Topology) -> None:
        self.topology = topology

    def __call__(self, frames: Frames) -> np.ndarray:
        """Return whether the box of each frame is the placeholder."""
        is_placeholder = (frames.get_box_or_zeros() == _PLACEHOLDER_BOX).all(axis=(1, 2))
        if is_placeholder.any():
            if self._bonds is None:
                return np.zeros_like(is_placeholder)
            first, second = self._bonds
            max_extent = np.abs(frames.xyz[:, first] - frames.xyz[:, second]).max(axis=(1, 2))
            is_placeholder &= max_extent < _MAX_BOND_LENGTH
        return is_placeholder

    @cached_property
    def _bonds(self) -> np.ndarray | None:
        """The bonded atoms (2, bonds), or None for a system that could fill a box."""
        from scipy.sparse import coo_matrix, csgraph

        if not self.topology.n_bonds or any(map(is_water, self.topology.residues)):
            return None
        bonds = np.array([(a.index, b.index) for a, b in self.topology.bonds]).T
        graph = coo_matrix((np.ones(bonds.shape[1]), tuple(bonds)), (self.topology.n_atoms,) * 2)
        n_molecules, _ = csgraph.connected_components(graph, directed=False)
        return bonds if n_molecules <= _MAX_MOLECULES else None
