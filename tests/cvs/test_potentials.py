"""Solvent potentials, compared with OpenMM's energies."""

import copy

import mdtraj as md
import numpy as np
import openmm
import pytest
from numpy.testing import assert_allclose
from openmm import app

import ops_committor_xai as ocx
from benchmarks.reference.solutions import BOXES, MOVES, build_solution
from ops_committor_xai.cvs.automatic import choose_features
from ops_committor_xai.cvs.force_field import UnsupportedForceFieldError
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.systems.alanine import STRUCTURE
from ops_committor_xai.utils.units import strip_units


def build_solvated_alanine(water="tip3p", box="cubic", **options):
    force_field = app.ForceField("amber14/protein.ff14SB.xml", f"amber14/{water}.xml")
    pdb = app.PDBFile(str(STRUCTURE))
    model = app.Modeller(pdb.topology, pdb.positions)
    vectors = 1.6 * BOXES[box]
    model.addSolvent(force_field, water, boxVectors=[openmm.Vec3(*v) for v in vectors])
    system = force_field.createSystem(model.topology, **options)
    xyz = np.array(strip_units(model.positions))[None]
    return Frames(xyz, vectors[None], md.Topology.from_openmm(model.topology)), system


def compute_energy(system, frames):
    platform = openmm.Platform.getPlatformByName("Reference")
    context = openmm.Context(system, openmm.VerletIntegrator(0.001), platform)
    context.setPositions(frames.xyz[0])
    return strip_units(context.getState(getEnergy=True).getPotentialEnergy())


def build_probe_system(system, atom, charge, keep_epsilon):
    """Copy `system` so that `atom` is the only solute atom with nonbonded interactions."""
    system = copy.deepcopy(system)
    [force] = (f for f in system.getForces() if isinstance(f, openmm.NonbondedForce))
    force.setUseDispersionCorrection(False)
    for index in range(22):
        _, sigma, epsilon = force.getParticleParameters(index)
        is_probe = index == atom
        force.setParticleParameters(
            index, charge * is_probe, sigma, epsilon * (is_probe and keep_epsilon)
        )
    return system


@pytest.mark.parametrize(
    ("water", "box", "options"),
    [
        ("tip3p", "cubic", {"nonbondedMethod": app.CutoffPeriodic, "switchDistance": 0.6}),
        ("tip4pew", "triclinic", {"nonbondedMethod": app.CutoffPeriodic}),
        ("tip3p", "cubic", {"nonbondedMethod": app.NoCutoff}),
    ],
)
def test_solvent_potentials_match_openmm_probe_energy(water, box, options):
    frames, system = build_solvated_alanine(water, box, nonbondedCutoff=0.75, **options)
    cv = ocx.SolventPotentialsCV("solvent", frames.topology, system)
    values = cv.compute(frames)[0]
    assert len(values) == 44
    baseline = compute_energy(build_probe_system(system, 0, 0.0, False), frames)
    for atom in (5, 17):
        charged = compute_energy(build_probe_system(system, atom, 1.0, False), frames)
        neutral = compute_energy(build_probe_system(system, atom, 0.0, True), frames)
        assert_allclose(
            values[[atom, 22 + atom]], [charged - baseline, neutral - baseline], atol=1e-6
        )
    assert cv.column("Lennard-Jones ACE1:O")(frames) == values[27]
    if system.usesPeriodicBoundaryConditions():
        for transform in MOVES:
            assert_allclose(cv(transform(frames, np.random.default_rng(0)))[0], values, atol=1e-8)


def test_solvent_potentials_read_tabulated_charmm_terms():
    frames = build_solution("none", n_frames=1, side=3)
    frames.topology.create_standard_bonds()
    system = app.ForceField("charmm36/water.xml").createSystem(frames.topology.to_openmm())
    cv = ocx.SolventPotentialsCV("solvent", frames.topology, system, atoms=[0], solvent="all")
    [force] = (f for f in system.getForces() if isinstance(f, openmm.CustomNonbondedForce))
    full_energy = compute_energy(system, frames)
    unknown_force = copy.deepcopy(force)
    for other in range(1, frames.n_atoms):
        force.addExclusion(0, other)
    assert cv(frames)[0, 1] == pytest.approx(full_energy - compute_energy(system, frames), abs=1e-6)

    unknown_force.setEnergyFunction("1/r^4")
    system.addForce(unknown_force)
    with pytest.raises(UnsupportedForceFieldError, match="lennard_jones=False"):
        ocx.SolventPotentialsCV("solvent", frames.topology, system, atoms=[0])


def test_choose_features_uses_potentials_with_system_and_hydration_without():
    frames, system = build_solvated_alanine(nonbondedMethod=app.PME, nonbondedCutoff=0.75)
    assert len(ocx.Features(choose_features(frames, system)).names) == 48 + 2 * 16
    assert ocx.Features(choose_features(frames)).names[48:] == [
        f"waters at {atom}" for atom in ("ACE1:O", "ALA2:N", "ALA2:O", "NME3:N")
    ]
    with pytest.raises(ValueError, match="different molecules"):
        ocx.SolventPotentialsCV("solvent", frames.topology, system, atoms=[0], solvent="all")
    with pytest.raises(ValueError, match="particles"):
        ocx.SolventPotentialsCV("solvent", build_solution().topology, system)
