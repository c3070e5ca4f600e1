"""Dihedrals, distances, angles and residue positions, against MDTraj."""

import json
import pickle

import mdtraj as md
import numpy as np
import openmm
import openpathsampling as paths
import pytest
from numpy.testing import assert_allclose

import ops_committor_xai as ocx
from benchmarks.reference.solutions import (
    BOXES,
    build_peptide,
    build_solution,
    rotate_frames,
    scatter_images,
    translate_frames,
    wrap_atoms,
)
from ops_committor_xai.frames.frames import Frames, as_frames
from ops_committor_xai.frames.labels import Labels


def test_dihedrals_of_alanine_are_41_propers_and_4_impropers_matching_mdtraj(alanine):
    cv = ocx.DihedralsCV("dihedrals", alanine.topology)
    assert len(cv.names) == 90
    assert sum(name.startswith("sin improper") for name in cv.names) == 4
    angles = md.compute_dihedrals(alanine, [column.atoms for column in cv.columns[::2]])
    assert_allclose(cv(alanine)[:, ::2], np.sin(angles), atol=1e-5)
    assert_allclose(cv(alanine)[:, 1::2], np.cos(angles), atol=1e-5)


@pytest.mark.parametrize(
    ("angle", "atoms", "family_size"),
    [("phi", (4, 6, 8, 14), 6), ("psi", (6, 8, 14, 16), 6), ("theta", (5, 4, 6, 8), 4)],
)
def test_dihedrals_use_backbone_name_only_for_canonical_atoms(alanine, angle, atoms, family_size):
    columns = ocx.DihedralsCV("dihedrals", alanine.topology).columns
    assert [c.atoms for c in columns if angle in c.name or angle in c.group] == [atoms, atoms]
    assert sum(angle in column.family for column in columns) == 2 * family_size


def test_dihedrals_are_invariant_to_triclinic_images(alanine):
    boxes = np.tile(2 * BOXES["triclinic"], (5, 1, 1))
    frames = Frames(alanine.xyz, boxes, alanine.topology)
    cv = ocx.DihedralsCV("dihedrals", alanine.topology)
    assert_allclose(cv(scatter_images(frames, np.random.default_rng(0))), cv(alanine), atol=1e-9)


def test_dihedrals_reject_topology_without_bonds():
    with pytest.raises(ValueError, match="file with bonds"):
        ocx.DihedralsCV("dihedrals", build_solution().topology)


@pytest.mark.parametrize("box", BOXES)
def test_distances_and_angles_match_mdtraj(box):
    trajectory = wrap_atoms(build_solution(box), np.random.default_rng(0)).to_mdtraj()
    triples = np.random.default_rng(0).permutation(trajectory.n_atoms)[:300].reshape(-1, 3)
    distances = ocx.DistancesCV("r", trajectory.topology, triples[:, :2])
    assert_allclose(distances(trajectory), md.compute_distances(trajectory, triples[:, :2]), 1e-5)
    angles = ocx.AnglesCV("a", trajectory.topology, triples)
    assert_allclose(angles(trajectory), md.compute_angles(trajectory, triples), atol=1e-4)


def test_residue_positions_match_mdtraj_superposition():
    trajectory = rotate_frames(build_peptide([12, 9]), np.random.default_rng(0)).to_mdtraj()
    reference = build_peptide([12, 9], seed=1).to_mdtraj()
    values = ocx.ResiduePositionsCV("positions", reference, align="name CA").compute(trajectory)
    trajectory.superpose(reference, atom_indices=reference.topology.select("name CA"))
    expected = [md.compute_center_of_mass(trajectory, f"resid {k}") for k in range(21)]
    assert_allclose(values, np.hstack(expected), atol=1e-5)


@pytest.mark.parametrize("box", ["cubic", "triclinic"])
def test_residue_positions_are_invariant_to_wrapping_of_long_chains(box):
    unwrapped = build_peptide([25, 20, 25])
    frames = Frames(unwrapped.xyz, np.tile(5 * BOXES[box], (3, 1, 1)), unwrapped.topology)
    rng = np.random.default_rng(0)
    cv = ocx.ResiduePositionsCV("positions", frames)
    for transform in (rotate_frames, translate_frames, wrap_atoms, scatter_images):
        assert_allclose(cv(transform(frames, rng)), cv(unwrapped), atol=1e-9)
    # A wrapped reference gives the same shape, shifted.
    shift = ocx.ResiduePositionsCV("positions", wrap_atoms(frames, rng))(frames) - cv(unwrapped)
    assert shift.reshape(-1, 3).std(axis=0).max() < 1e-9


def test_residue_positions_distinguish_mirror_images():
    frames = build_peptide([12])
    cv = ocx.ResiduePositionsCV("positions", frames)
    assert abs(cv(Frames(-frames.xyz, None, frames.topology)) - cv(frames)).max() > 0.1


def test_residue_positions_have_chain_labels_and_shared_scale():
    frames = build_peptide([3, 2])
    cv = ocx.ResiduePositionsCV("positions", frames)
    assert [c.group for c in cv.columns[::3]] == ["A:ALA1", "A:ALA2", "A:ALA3", "B:ALA1", "B:ALA2"]
    assert {column.shared_scale for column in cv.columns} == {"positions"}
    assert_allclose(cv.column("B:ALA1 y")(frames), cv(frames)[:, 10])


def test_labels_keep_fusion_protein_in_one_chain_with_distinct_residues():
    topology = as_frames(build_peptide([6])).topology
    for residue, number in zip(topology.residues, [1, 2, 1001, 3, 4, 4], strict=True):
        residue.resSeq = number
    labels = Labels(topology)
    assert set(labels.chains.values()) == {"A"}
    assert len({labels.get_residue_label(residue) for residue in topology.residues}) == 6


def test_distances_between_molecules_ignore_placeholder_box():
    unwrapped = build_peptide([25, 25])
    frames = Frames(unwrapped.xyz, np.tile(2 * np.eye(3), (3, 1, 1)), unwrapped.topology)
    cv = ocx.DistancesCV("length", unwrapped.topology, [(0, 249)])
    expected = np.linalg.norm(unwrapped.xyz[:, 249] - unwrapped.xyz[:, 0], axis=1)
    assert_allclose(cv(frames), expected)
    for periodic_frames in (
        Frames(unwrapped.xyz % 2, frames.box, unwrapped.topology),
        Frames(unwrapped.xyz, frames.box * 0.99, unwrapped.topology),
        Frames(unwrapped.xyz, frames.box, unwrapped.topology, is_periodic=True),
    ):
        assert (cv(periodic_frames) < 1.8).all()
    assert_allclose(cv.ignoring_box()(periodic_frames), expected)


def load_as_version_1(cv):
    """Return the CV that version 1 stored for the same arguments."""
    definition = json.loads(cv.to_dict()["definition"]) | {"version": 1, "parameters": {}}
    return type(cv).from_dict({"name": cv.name, "definition": json.dumps(definition)})


@pytest.mark.parametrize("box", ["cubic", "triclinic"])
@pytest.mark.parametrize("atoms", ["all", "name CA"])
def test_geometry_within_molecule_is_that_of_whole_molecule(box, atoms):
    whole = build_peptide([30, 30]).to_mdtraj()
    whole = whole.atom_slice(whole.topology.select(atoms))
    rng, size = np.random.default_rng(0), whole.n_atoms // 2
    frames = Frames(whole.xyz, np.tile(2.5 * BOXES[box], (3, 1, 1)), whole.topology)
    split = scatter_images(wrap_atoms(frames, rng), rng)
    terms = np.array([size * (k % 2) + rng.permutation(size)[:4] for k in range(8)])
    distances = ocx.DistancesCV("r", whole.topology, terms[:, :2])
    expected = md.compute_distances(whole, terms[:, :2])
    assert expected.max() > 2
    assert_allclose(distances(split), expected, atol=1e-5)
    assert_allclose(distances.column(3)(split), expected[:, 3], atol=1e-5)
    angles = ocx.AnglesCV("a", whole.topology, terms[:, :3])
    assert_allclose(angles(split), md.compute_angles(whole, terms[:, :3]), atol=1e-3)
    dihedrals = ocx.DihedralsCV("d", whole.topology, quadruples=terms)
    assert_allclose(dihedrals(split)[:, ::2], np.sin(md.compute_dihedrals(whole, terms)), atol=1e-3)

    folded = md.compute_distances(frames.to_mdtraj(), terms[:, :2])
    minimum_image = ocx.DistancesCV("r", whole.topology, terms[:, :2], minimum_image=True)
    for cv in (minimum_image, pickle.loads(pickle.dumps(load_as_version_1(distances)))):
        assert_allclose(cv(split), folded, atol=1e-5)
    between = ocx.DistancesCV("r", whole.topology, [(0, 2 * size - 1)])
    expected = md.compute_distances(frames.to_mdtraj(), [(0, 2 * size - 1)])
    assert_allclose(between.compute(split), expected, atol=1e-5)


def test_distance_between_chains_ignores_peptide_bond_that_mdtraj_invents():
    chains = build_peptide([30, 30])
    chains.topology.create_standard_bonds()
    assert any({a.index, b.index} == {147, 150} for a, b in chains.topology.bonds)
    frames = Frames(chains.xyz, np.tile(6 * np.eye(3), (3, 1, 1)), chains.topology)
    cv = ocx.DistancesCV("r", chains.topology, [(0, 150)])
    assert_allclose(cv(frames), np.linalg.norm(chains.xyz[:, 150] - chains.xyz[:, 0], axis=1))


def test_descriptors_ignore_box_of_nonperiodic_system():
    droplet = build_solution("none", n_frames=1, side=3)
    droplet.xyz[0, 1] = droplet.xyz[0, 0] + [1.3, 0, 0]
    system = openmm.System()
    for _ in range(droplet.n_atoms):
        system.addParticle(1)
    topology = paths.engines.MDTrajTopology(droplet.topology)
    engine = paths.engines.openmm.Engine(topology, system, openmm.VerletIntegrator(0.001))
    engine.initialize("Reference")
    engine.simulation.context.setPositions(droplet.xyz[0])
    snapshot = engine.current_snapshot
    r = ocx.DistancesCV("r", topology, [(0, 1)])
    assert r(snapshot) == pytest.approx(1.3)
    assert load_as_version_1(r)(snapshot) == pytest.approx(0.7)
    automatic = ocx.Features(ocx.choose_features(snapshot))
    assert_allclose(automatic.compute(snapshot), automatic.compute(droplet), atol=1e-6)
    assert automatic.compute(as_frames(snapshot).to_mdtraj())[0, 0] == pytest.approx(1.3)
