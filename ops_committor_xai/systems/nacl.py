"""A sodium chloride pair in water: from the contact pair to the solvent-separated pair."""

from __future__ import annotations

import math
from dataclasses import dataclass

import mdtraj as md
import openpathsampling as paths

from ops_committor_xai.systems import solvated
from ops_committor_xai.systems.system import System

FORCE_FIELDS = ("amber14/tip4pew.xml",)
CONTACT, SEPARATED = 0.32, 0.43  # The state boundaries in r, in nm.


@dataclass(frozen=True, repr=False)
class IonPair(System):
    """The ion pair, with the distance between the ions as a stock CV, in nm."""

    r: paths.CollectiveVariable


def nacl_in_water(*, platform: str | None = None, seed: int | None = None) -> IonPair:
    """Build Na⁺ and Cl⁻, with Joung–Cheatham parameters, in 198 TIP4P-Ew waters, at 300 K.

    State A is r < 0.32 nm, and state B is r > 0.43 nm. The ions are atoms 0 and 1.

    Parameters
    ----------
    platform : str, optional
        Name of the OpenMM platform. By default the fastest available one.
    seed : int, optional
        Random seed of the thermostat. By default OpenMM chooses one.

    Returns
    -------
    IonPair
        The engine, the states, a snapshot on the barrier, and the ion distance ``r`` as a CV.
    """
    structure = solvated.read_structure("nacl")
    system = solvated.build_solvated_system(structure.topology, *FORCE_FIELDS)
    engine = solvated.build_solvated_engine(structure, system, platform, seed)
    r = paths.MDTrajFunctionCV("r", md.compute_distances, engine.topology, atom_pairs=[[0, 1]])
    contact = paths.CVDefinedVolume(r, 0.0, CONTACT).named("A")
    separated = paths.CVDefinedVolume(r, SEPARATED, math.inf).named("B")
    return IonPair(engine, (contact, separated), engine.current_snapshot, solvated.TEMPERATURE, r)
