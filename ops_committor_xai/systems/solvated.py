"""The dynamics of the three solvated systems: small boxes, short cutoffs, long time steps."""

from __future__ import annotations

import math
from pathlib import Path

import mdtraj as md
import numpy as np
import openmm
import openpathsampling as paths
from openmm import app, unit
from openpathsampling.engines import openmm as ops_openmm

from ops_committor_xai.utils.units import strip_units

TEMPERATURE = 300 * unit.kelvin
TIME_STEP = 0.004
CUTOFF = 0.7

_EWALD_ALPHA = 3.5  # 1/nm: the direct sum has fallen to 5e-4 at the cutoff.
_GRID_SPACING = 0.13


def read_structure(name: str) -> app.PDBFile:
    """Read an equilibrated barrier configuration, written by ``tools/build_structures.py``."""
    return app.PDBFile(str(Path(__file__).with_name(f"{name}.pdb")))


def build_solvated_system(topology: app.Topology, *force_fields: str) -> openmm.System:
    """Build a System with PME, a 0.7 nm cutoff, rigid water, and constrained 2 u solute H."""
    system = app.ForceField(*force_fields).createSystem(
        topology,
        nonbondedMethod=app.PME,
        nonbondedCutoff=CUTOFF,
        constraints=app.HBonds,
        hydrogenMass=2 * unit.dalton,
        removeCMMotion=False,
    )
    edges = np.linalg.norm(strip_units(topology.getPeriodicBoxVectors()), axis=1)
    grid = [2 * math.ceil(edge / _GRID_SPACING / 2) for edge in edges]
    get_nonbonded_force(system).setPMEParameters(_EWALD_ALPHA, *grid)
    return system


def get_nonbonded_force(system: openmm.System) -> openmm.NonbondedForce:
    """Return the force that holds the charges and Lennard-Jones parameters."""
    return next(force for force in system.getForces() if isinstance(force, openmm.NonbondedForce))


def build_langevin_integrator(seed: int | None = None) -> openmm.Integrator:
    """Build a Langevin integrator at 300 K, with a friction of 1/ps and a 4 fs time step."""
    integrator = openmm.LangevinMiddleIntegrator(TEMPERATURE, 1.0, TIME_STEP)
    if seed is not None:
        integrator.setRandomNumberSeed(seed + 1)  # For seed 0, OpenMM chooses a random seed.
    return integrator


def build_solvated_engine(
    structure: app.PDBFile, system: openmm.System, platform: str | None, seed: int | None
) -> ops_openmm.Engine:
    """Build an engine at ``structure``, with frames 20 fs apart and paths of at most 5 ps."""
    topology = paths.engines.MDTrajTopology(md.Topology.from_openmm(structure.topology))
    options = {"n_steps_per_frame": 5, "n_frames_max": 250}
    engine = ops_openmm.Engine(
        topology, system, build_langevin_integrator(seed), options=options
    ).named("engine")
    engine.initialize(platform)
    context = engine.simulation.context
    context.setPositions(structure.positions)
    context.applyConstraints(1e-6)
    return engine
