"""Alanine dipeptide in vacuum: the isomerization about φ."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import mdtraj as md
import numpy as np
import openmm
import openpathsampling as paths
from openmm import app
from openpathsampling.engines import openmm as ops_openmm

from ops_committor_xai.systems.system import System

STRUCTURE = Path(__file__).with_name("alanine.pdb")
"""An energy-minimized configuration on the barrier at φ = 0."""

DIHEDRALS = {"phi": [4, 6, 8, 14], "psi": [6, 8, 14, 16], "theta": [5, 4, 6, 8]}


@dataclass(frozen=True, repr=False)
class Alanine(System):
    """Alanine dipeptide, with its three backbone dihedrals as stock CVs, in radians."""

    phi: paths.CollectiveVariable
    psi: paths.CollectiveVariable
    theta: paths.CollectiveVariable

    @classmethod
    def from_engine(cls, engine: ops_openmm.Engine) -> Alanine:
        """Define the reaction on an engine whose first 22 atoms are the peptide's.

        The engine's current snapshot becomes the barrier configuration.
        """
        cvs = {
            name: paths.MDTrajFunctionCV(
                name, md.compute_dihedrals, engine.topology, indices=[atoms]
            )
            for name, atoms in DIHEDRALS.items()
        }
        state_a = paths.CVDefinedVolume(cvs["phi"], *np.radians([-180, -30]).tolist()).named("A")
        state_b = paths.CVDefinedVolume(cvs["phi"], *np.radians([30, 130]).tolist()).named("B")
        temperature = engine.integrator.getTemperature()
        return cls(engine, (state_a, state_b), engine.current_snapshot, temperature, **cvs)


def alanine_dipeptide(
    *,
    temperature: float = 300.0,
    n_steps_per_frame: int = 10,
    platform: str = "Reference",
    seed: int | None = None,
) -> Alanine:
    """Build capped alanine in vacuum, with ff14SB, a friction of 1/ps and a 2 fs time step.

    State A is φ ≤ -30° and state B is 30° ≤ φ ≤ 130°. B ends there because unbiased dynamics
    crosses ±180° without a barrier.

    Parameters
    ----------
    temperature : float
        Temperature of the thermostat, in K.
    n_steps_per_frame : int
        Number of integration steps between frames.
    platform : str
        Name of the OpenMM platform. For 22 atoms, Reference is several times as fast as CPU.
    seed : int, optional
        Random seed of the thermostat. By default OpenMM chooses one.

    Returns
    -------
    Alanine
        The engine, the states, a snapshot on the barrier, and the CVs ``phi``, ``psi`` and
        ``theta``.

    Examples
    --------
    >>> alanine = ocx.alanine_dipeptide(seed=0)
    >>> alanine.run_tps("tps.nc", 200, seed=0)
    """
    pdb = app.PDBFile(str(STRUCTURE))
    system = app.ForceField("amber14/protein.ff14SB.xml").createSystem(
        pdb.topology, constraints=app.HBonds, removeCMMotion=False
    )
    integrator = openmm.LangevinMiddleIntegrator(temperature, 1.0, 0.002)
    if seed is not None:
        integrator.setRandomNumberSeed(seed + 1)  # For seed 0, OpenMM chooses a random seed.
    topology = paths.engines.MDTrajTopology(md.Topology.from_openmm(pdb.topology))
    options = {"n_steps_per_frame": n_steps_per_frame, "n_frames_max": 1000}
    engine = ops_openmm.Engine(topology, system, integrator, options=options).named("engine")
    engine.initialize(platform)
    engine.simulation.context.setPositions(pdb.positions)
    engine.simulation.context.applyConstraints(1e-6)
    return Alanine.from_engine(engine)
