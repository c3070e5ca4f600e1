"""The water between two ions."""

from __future__ import annotations

from functools import cached_property

import mdtraj as md
import numpy as np

from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.descriptor import KernelCV, require_positive
from ops_committor_xai.frames.composition import TopologyLike, as_topology, require_waters
from ops_committor_xai.frames.selections import AtomSelection, select_atom
from ops_committor_xai.utils.types import QuantityLike


def select_ion_pair(
    topology: md.Topology, cation: AtomSelection, anion: AtomSelection
) -> tuple[int, int]:
    """Return the atom indices of `cation` and `anion`, which must differ."""
    pair = select_atom(topology, cation, "cation"), select_atom(topology, anion, "anion")
    if pair[0] == pair[1]:
        raise ValueError(
            f"cation and anion both select {topology.atom(pair[0])}. Select two distinct atoms."
        )
    return pair


class _IonPairCV(KernelCV):
    def __init__(
        self,
        name: str,
        topology: TopologyLike,
        cation: AtomSelection,
        anion: AtomSelection,
        **parameters: float,
    ) -> None:
        topology = as_topology(topology)
        pair = select_ion_pair(topology, cation, anion)
        waters = require_waters(topology, hydrogens=True)
        column = Column(name, atoms=pair, resolution=1e-7)
        super().__init__(name, topology, [column], [pair], waters=waters, **parameters)

    @cached_property
    def _atoms(self) -> tuple[int, int, np.ndarray]:
        cation, anion = self._validate_indices(self.terms[0]).tolist()
        return (
            cation,
            anion,
            self._validate_indices(self.parameters["waters"]).reshape(-1, 3).T.copy(),
        )


class WaterDensityCV(_IonPairCV):
    """Density of water between two ions, ρ, in nm⁻³.

    With m the ions' midpoint, σ half their distance and c_w a water's center of mass,
    ``ρ = (2πσ²)^(-3/2) Σ_w exp(-|c_w - m|² / 2σ²)``.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    cation : AtomSelection
        An MDTraj selection of exactly one atom, or that atom's index.
    anion : AtomSelection
        An MDTraj selection of exactly one atom, or that atom's index.

    Raises
    ------
    ValueError
        If the selections are not two distinct atoms, or the topology lacks water or its hydrogens.

    Examples
    --------
    >>> rho = ocx.WaterDensityCV("rho", topology, cation="element Na", anion="element Cl")
    """

    def __init__(
        self, name: str, topology: TopologyLike, cation: AtomSelection, anion: AtomSelection
    ) -> None:
        super().__init__(name, topology, cation, anion)

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        from ops_committor_xai.kernels.ion_pair import compute_water_density

        return compute_water_density(xyz, cells, *self._atoms, None, None)

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        from ops_committor_xai.kernels.ion_pair import compute_water_density

        compute_water_density(xyz, cells, *self._atoms, cotangents, gradient)


class BridgingWatersCV(_IonPairCV):
    """Number of waters that coordinate both ions at once, N_B.

    With s(r) = [1 - tanh(a (r - b))]/2, a water counts the lesser of s at its oxygen's distance
    to the cation and s at its nearer hydrogen's distance to the anion.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    cation : AtomSelection
        An MDTraj selection of exactly one atom, or that atom's index.
    anion : AtomSelection
        An MDTraj selection of exactly one atom, or that atom's index.
    radius : QuantityLike
        b, the distance at which a contact counts one half, in nm.
    steepness : QuantityLike
        a, in nm⁻¹.

    Raises
    ------
    ValueError
        If the selections are not two distinct atoms, the topology lacks water or its hydrogens, or
        ``radius`` or ``steepness`` is not positive.
    """

    def __init__(
        self,
        name: str,
        topology: TopologyLike,
        cation: AtomSelection,
        anion: AtomSelection,
        *,
        radius: QuantityLike = 0.32,
        steepness: QuantityLike = 30.0,
    ) -> None:
        radius, steepness = (
            require_positive(radius, "radius"),
            require_positive(steepness, "steepness"),
        )
        super().__init__(name, topology, cation, anion, radius=radius, steepness=steepness)

    @property
    def _switch(self) -> tuple[float, float]:
        return self.parameters["radius"], self.parameters["steepness"]

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        from ops_committor_xai.kernels.ion_pair import count_bridging_waters

        return count_bridging_waters(xyz, cells, *self._atoms, *self._switch, None, None)

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        from ops_committor_xai.kernels.ion_pair import count_bridging_waters

        count_bridging_waters(xyz, cells, *self._atoms, *self._switch, cotangents, gradient)
