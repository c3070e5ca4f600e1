"""Mg²⁺ at the phosphate of an RNA dinucleotide: a water replaces a phosphate oxygen."""

from __future__ import annotations

import math
from dataclasses import dataclass

import mdtraj as md
import numpy as np
import openmm
import openpathsampling as paths
from openmm import app

from ops_committor_xai.cvs.exchange import (
    ExchangeAngleCV,
    ExchangeCoordinateCV,
    HydrationDistanceCV,
)
from ops_committor_xai.cvs.geometry import DistancesCV
from ops_committor_xai.sampling.umbrella.coordinates import BiasCoordinate, hydration_restraint
from ops_committor_xai.systems import solvated
from ops_committor_xai.systems.system import System

FORCE_FIELDS = ("amber14/RNA.OL3.xml", "amber14/tip3p.xml")
ION, LIGAND = "element Mg", "name OP1"

# σ in nm and ε in kJ/mol, from Mamatkulov and Schwierz, J. Chem. Phys. 148, 074504 (2018), as the
# authors give them in example/ff_ions.itp of github.com/bio-phys/Force-fields-for-metal-cations.
_MAGNESIUM = (0.161939, 0.604036)
_CHLORIDE = (0.440939, 0.283829)
_MAGNESIUM_CHLORIDE = (0.497374, 0.414057)


@dataclass(frozen=True, repr=False)
class MagnesiumRNA(System):
    """The exchange, with its CVs: r and s6 in nm, λ and the exchange angle in radians."""

    r: paths.CollectiveVariable
    s6: paths.CollectiveVariable
    lam: paths.CollectiveVariable
    angle: paths.CollectiveVariable


def magnesium_rna(*, platform: str | None = None, seed: int | None = None) -> MagnesiumRNA:
    """Build the dinucleotide GG with one Mg²⁺ and one Cl⁻ in 262 TIP3P waters, at 300 K.

    State A is inner-sphere binding to the phosphate's OP1: λ ≥ 1.3 and s6 ≥ 1.29 nm. State B is
    outer-sphere binding: λ < 0.2 and r ≥ 0.33 nm.

    Parameters
    ----------
    platform : str, optional
        Name of the OpenMM platform. By default the fastest available one.
    seed : int, optional
        Random seed of the thermostat. By default OpenMM chooses one.

    Returns
    -------
    MagnesiumRNA
        The engine, the states, a snapshot on the barrier, and the CVs ``r``, ``s6``, ``lam`` and
        ``angle``.
    """
    structure = solvated.read_structure("magnesium")
    system = build_magnesium_system(structure.topology)
    engine = solvated.build_solvated_engine(structure, system, platform, seed)
    topology = engine.topology
    lam = ExchangeCoordinateCV("lambda", topology, ION, LIGAND)
    r, s6 = DistancesCV("r", topology, [(ION, LIGAND)]), HydrationDistanceCV("s6", topology, ION)
    # λ is an angle about a point near the barrier, so a range of λ alone would reach the barrier.
    inner = paths.CVDefinedVolume(lam, 1.3, math.pi) & paths.CVDefinedVolume(s6, 1.29, math.inf)
    outer = paths.CVDefinedVolume(lam, -math.pi, 0.2) & paths.CVDefinedVolume(r, 0.33, math.inf)
    return MagnesiumRNA(
        engine,
        (inner.named("A"), outer.named("B")),
        engine.current_snapshot,
        solvated.TEMPERATURE,
        r=r,
        s6=s6,
        lam=lam,
        angle=ExchangeAngleCV("angle", topology, ION, LIGAND),
    )


def build_magnesium_system(topology: app.Topology) -> openmm.System:
    """Build the OpenMM System: OL3, TIP3P, and the ion parameters of Mamatkulov and Schwierz."""
    system = solvated.build_solvated_system(topology, *FORCE_FIELDS)
    force = solvated.get_nonbonded_force(system)
    atom_indices = {atom.element.symbol: atom.index for atom in topology.atoms()}
    force.setParticleParameters(atom_indices["Mg"], 2.0, *_MAGNESIUM)
    force.setParticleParameters(atom_indices["Cl"], -1.0, *_CHLORIDE)
    force.addException(atom_indices["Mg"], atom_indices["Cl"], -2.0, *_MAGNESIUM_CHLORIDE)
    force.setExceptionsUsePeriodicBoundaryConditions(True)
    return system


@dataclass(frozen=True)
class ExchangeAtoms:
    """The atoms of one exchange: the ion, its ligand, and the water oxygens, nearest first."""

    ion: int
    ligand: int
    oxygens: tuple[int, ...]

    @classmethod
    def from_frame(cls, frame: md.Trajectory) -> ExchangeAtoms:
        """Order the water oxygens by their distance from the ion in ``frame``."""
        (ion,), (ligand,) = frame.topology.select(ION), frame.topology.select(LIGAND)
        oxygens = frame.topology.select("water and element O")
        distances = md.compute_distances(frame, [(ion, oxygen) for oxygen in oxygens])[0]
        return cls(int(ion), int(ligand), tuple(oxygens[np.argsort(distances)].tolist()))

    @property
    def coordinates(self) -> list[BiasCoordinate]:
        """The bias coordinates r and s6."""
        return [
            BiasCoordinate.distance("r", self.ion, self.ligand),
            BiasCoordinate.hydration_distance("s6", self.ion, self.oxygens[:5], self.oxygens[5]),
        ]

    @property
    def restraints(self) -> list[openmm.Force]:
        """The restraints that keep the first six ``oxygens`` nearest to the ion."""
        return hydration_restraint(self.ion, self.oxygens[:5], self.oxygens[5], self.oxygens)
