"""Alanine dipeptide in water: the same isomerization about φ, coupled to the solvent."""

from __future__ import annotations

from ops_committor_xai.systems import solvated
from ops_committor_xai.systems.alanine import Alanine

FORCE_FIELDS = ("amber14/protein.ff14SB.xml", "amber14/tip3p.xml")


def alanine_in_water(*, platform: str | None = None, seed: int | None = None) -> Alanine:
    """Build capped alanine with ff14SB in 155 TIP3P waters, at 300 K.

    The states and CVs are those of `alanine_dipeptide`.

    Parameters
    ----------
    platform : str, optional
        Name of the OpenMM platform. By default the fastest available one.
    seed : int, optional
        Random seed of the thermostat. By default OpenMM chooses one.

    Returns
    -------
    Alanine
        The engine, the states, a snapshot on the barrier, and the backbone dihedrals as CVs.
    """
    structure = solvated.read_structure("alanine_water")
    system = solvated.build_solvated_system(structure.topology, *FORCE_FIELDS)
    return Alanine.from_engine(solvated.build_solvated_engine(structure, system, platform, seed))
