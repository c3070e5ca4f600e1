import copy

import mdtraj as md
import numpy as np
import openmm
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.frames.frames import as_frames
from ops_committor_xai.systems.solvated import get_nonbonded_force


def compute_forces(system, positions):
    context = openmm.Context(system, openmm.VerletIntegrator(0.001))
    context.setPositions(positions)
    return context.getState(getForces=True).getForces(asNumpy=True)._value


@pytest.mark.parametrize(
    "build_system", [ocx.nacl_in_water, ocx.alanine_in_water, ocx.magnesium_rna]
)
def test_solvated_system_is_neutral_and_on_barrier_with_converged_pme(build_system):
    reaction = build_system()
    system, positions = reaction.engine.system, reaction.snapshot.coordinates
    assert not any(state(reaction.snapshot) for state in reaction.states)
    atoms = range(system.getNumParticles())
    charges = [get_nonbonded_force(system).getParticleParameters(i)[0]._value for i in atoms]
    assert sum(charges) == pytest.approx(0, abs=1e-4)
    mass = sum(system.getParticleMass(i)._value for i in atoms)
    assert 0.97 < mass / np.linalg.det(reaction.snapshot.box_vectors._value) / 602.2 < 1.1

    reference_system = copy.deepcopy(system)
    get_nonbonded_force(reference_system).setPMEParameters(5.0, 64, 64, 64)
    reference = compute_forces(reference_system, positions)
    error = np.linalg.norm(compute_forces(system, positions) - reference)
    assert error < 0.005 * np.linalg.norm(reference)


def test_magnesium_rna_has_d_ribose_chirality():
    frame = as_frames(ocx.magnesium_rna().snapshot).to_mdtraj()
    signs = {"C1' O4' N9 C2'": -1, "C2' C1' O2' C3'": 1, "C3' C2' O3' C4'": 1, "C4' C3' O4' C5'": 1}
    for residue in list(frame.topology.residues)[:2]:
        atoms = [[residue.atom(name).index for name in names.split()] for names in signs]
        assert np.sign(md.compute_dihedrals(frame, atoms)[0]).tolist() == list(signs.values())
