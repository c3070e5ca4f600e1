"""Cluster, folding and binding descriptors against MDTraj and plain sums, and their selection."""

import pickle

import mdtraj as md
import numpy as np
import pytest
from numpy.testing import assert_allclose
from openmmtools.testsystems import get_data_filename
from scipy.spatial.distance import pdist

import ops_committor_xai as ocx
from benchmarks.reference import collective
from benchmarks.reference.collective import build_fcc_crystal, compute_switch
from benchmarks.reference.reactions import collect_lj7_shots
from benchmarks.reference.solutions import build_peptide, build_topology, wrap_atoms
from ops_committor_xai.cvs.binding import BindingPoseCV, CavityWatersCV
from ops_committor_xai.cvs.clusters import (
    CoordinationMomentsCV,
    LargestClusterCV,
    SortedDistancesCV,
    SteinhardtCV,
)
from ops_committor_xai.cvs.folding import (
    RMSDCV,
    BackboneHydrogenBondsCV,
    NativeContactsCV,
    RadiusOfGyrationCV,
)
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.systems.planted import villin
from tests.cvs.test_gradients import assert_matches_finite_differences


def split_molecules(frames):
    return wrap_atoms(frames, np.random.default_rng(0))


def perturb_structure(structure, noise, box_length):
    xyz = structure.xyz[0] + np.random.default_rng(0).normal(0, noise, (3, structure.n_atoms, 3))
    return Frames(xyz, np.tile(box_length * np.eye(3), (3, 1, 1)), structure.topology)


def choose_invariant_features(frames, order):
    """Choose features, and assert that they survive renumbering, wrapping and serialization."""
    features = ocx.Features(ocx.choose_features(frames))
    renumbered = split_molecules(Frames(frames.xyz[:, order], frames.box, frames.topology))
    restored = ocx.Features.from_spec(features.to_spec())
    assert_allclose(restored.compute(renumbered), features.compute(frames), atol=1e-6)
    return features


@pytest.fixture(scope="module")
def protein():
    return villin()


@pytest.fixture(scope="module")
def host_guest():
    """Cucurbit[7]uril (atoms 0 to 125) with its guest (126 to 155) and the nearest waters."""
    prefix = "data/cb7-b2/complex-explicit"
    structure = md.load_restrt(
        get_data_filename(f"{prefix}.inpcrd"), top=get_data_filename(f"{prefix}.prmtop")
    )
    distances = np.linalg.norm(structure.xyz[0, 156::3] - structure.xyz[0, :126].mean(0), axis=1)
    waters = 156 + 3 * np.sort(np.argsort(distances)[:40])[:, None] + np.arange(3)
    return perturb_structure(structure.atom_slice([*range(156), *waters.ravel()]), 0.01, 3.0)


def test_sorted_distances_and_coordination_moments_match_plain_sums():
    frames = build_fcc_crystal(3, 0.05)
    distances = SortedDistancesCV("d", frames.topology, range(30)).compute(frames)
    moments = CoordinationMomentsCV("n", frames.topology, "all", 0.42).compute(frames)
    for k, (xyz, box) in enumerate(zip(frames.xyz, frames.box, strict=True)):
        matrix = collective.compute_pair_vectors(xyz[:30], box)[1]
        assert_allclose(distances[k], np.sort(matrix[np.triu_indices(30, 1)]))
        expected = collective.compute_coordination_moments(xyz, box, 0.42)
        assert_allclose(moments[k], expected, atol=1e-6)


def test_steinhardt_order_of_fcc_matches_published_values():
    frames = build_fcc_crystal(1, 0.0)
    values = SteinhardtCV("q", frames.topology, "all", 0.45).compute(frames)
    assert_allclose(values[0], [0.19094] * 3 + [0.57452] * 3, atol=1e-5)


@pytest.mark.parametrize(("cutoff", "degree"), [(0.3, 3), (0.45, 6), (0.7, 12)])
def test_steinhardt_order_matches_spherical_harmonics(cutoff, degree):
    frames = build_fcc_crystal(3, 0.05)
    adjacency, rows = collective.compute_harmonics(frames.xyz[0], frames.box[0], cutoff, degree)
    counts = adjacency.sum(axis=1, keepdims=True)
    vectors = rows, (rows + adjacency @ rows) / (counts + 1), counts.T @ rows / counts.sum()
    cv = SteinhardtCV("q", frames.topology, "all", cutoff, degrees=[degree])
    assert_allclose(cv(frames)[0], [np.linalg.norm(v, axis=1).mean() for v in vectors], atol=1e-5)


@pytest.mark.parametrize(
    ("cutoff", "min_neighbors", "min_product"), [(0.3, 0, None), (0.37, 5, None), (0.45, 6, 0.7)]
)
def test_largest_cluster_matches_connected_components(cutoff, min_neighbors, min_product):
    frames = build_fcc_crystal(3, 0.045)
    adjacency, rows = collective.compute_harmonics(frames.xyz[0], frames.box[0], cutoff, 6)
    bonds = adjacency
    if min_product:
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        bonds = adjacency & ((rows @ rows.conj().T).real > min_product)
    expected = collective.compute_largest_component(adjacency, bonds.sum(axis=1) >= min_neighbors)
    assert 1 < expected < frames.n_atoms
    cv = LargestClusterCV(
        "n", frames.topology, "all", cutoff, min_neighbors=min_neighbors, min_q6_product=min_product
    )
    assert cv(frames)[0] == expected


def test_folding_descriptors_match_mdtraj_for_split_protein(protein):
    frames = perturb_structure(protein, 0.1, 4.0)
    trajectory, split = md.Trajectory(frames.xyz, protein.topology), split_molecules(frames)
    heavy = protein.topology.select("not element H")
    reference = split_molecules(perturb_structure(protein, 0, 4.0))

    expected = md.rmsd(trajectory.atom_slice(heavy), protein.atom_slice(heavy))
    assert_allclose(RMSDCV("rmsd", reference)(split), expected, atol=1e-5)
    assert_allclose(RMSDCV("rmsd", reference)(reference), 0, atol=1e-5)
    expected = md.compute_rg(trajectory.atom_slice(heavy))
    assert_allclose(RadiusOfGyrationCV("rg", protein)(split), expected, atol=1e-5)

    residues = np.array([atom.residue.index for atom in protein.topology.atoms])
    pairs = heavy[np.transpose(np.triu_indices(len(heavy), 1))]
    pairs = pairs[(np.ptp(residues[pairs], axis=1) > 3) & (pdist(protein.xyz[0, heavy]) < 0.45)]
    excess = md.compute_distances(trajectory, pairs) - 1.8 * md.compute_distances(protein, pairs)
    expected = (1 / (1 + np.exp(50 * excess))).mean(axis=1)
    assert_allclose(NativeContactsCV("Q", reference)(split), expected, atol=1e-5)

    pairs = protein.topology.select_pairs("name O and resid < 34", "name N and not resname PRO")
    is_oxygen_first = np.isin(pairs[:, 0], protein.topology.select("name O"))
    offsets = np.diff(residues[pairs])[:, 0] * np.where(is_oxygen_first, 1, -1)
    bonds = compute_switch(md.compute_distances(trajectory, pairs), 0.35, 40)
    expected = np.transpose([bonds[:, mask].sum(1) for mask in (abs(offsets) > 2, offsets == 4)])
    assert_allclose(BackboneHydrogenBondsCV("hb", protein)(split), expected, atol=1e-4)


def test_rmsd_does_not_superpose_mirror_image(protein):
    mirrored = md.Trajectory(-protein.xyz, protein.topology)
    actual = RMSDCV("rmsd", protein, "all")(mirrored)
    assert_allclose(actual, md.rmsd(mirrored, protein[:]), atol=1e-5)


def test_binding_descriptors_match_plain_sums_for_split_molecules(host_guest):
    topology, split = host_guest.topology, split_molecules(host_guest)
    pose = BindingPoseCV("pose", topology, range(126), range(126, 156))(split)
    waters = CavityWatersCV("waters", topology, range(126), 0.7)(split)
    for k, (xyz, box) in enumerate(zip(host_guest.xyz, host_guest.box, strict=True)):
        assert_allclose(pose[k], collective.compute_pose(xyz[:126], xyz[126:156], box))
        distances = np.linalg.norm(xyz[156::3] - xyz[:126].mean(axis=0), axis=1)
        assert_allclose(waters[k], compute_switch(distances, 0.7).sum())


GRADIENT_CVS = {
    "sorted": lambda f: SortedDistancesCV("d", f, "water", by_molecule=True).take([5, 0, 90], "d"),
    "moments": lambda f: CoordinationMomentsCV("n", f, "water", 0.35, by_molecule=True),
    "pose": lambda f: BindingPoseCV("pose", f, range(126), range(156, 162)),
    "atom pose": lambda f: BindingPoseCV("pose", f, range(126), 156).take([1, 0], "pose"),
    "cavity": lambda f: CavityWatersCV("waters", f, range(126), 0.7),
}


@pytest.mark.parametrize("name", GRADIENT_CVS)
def test_cluster_and_binding_vjp_matches_finite_differences(host_guest, name):
    assert_matches_finite_differences(GRADIENT_CVS[name](host_guest), split_molecules(host_guest))


@pytest.mark.parametrize(
    "cv_class", [RMSDCV, RadiusOfGyrationCV, NativeContactsCV, BackboneHydrogenBondsCV]
)
def test_folding_vjp_matches_finite_differences(protein, cv_class):
    cv = pickle.loads(pickle.dumps(cv_class("cv", protein)))
    assert_matches_finite_differences(cv, split_molecules(perturb_structure(protein, 0.1, 4.0)))


@pytest.mark.parametrize("atom_count", [7, 108])
@pytest.mark.parametrize("is_one_residue", [False, True])
def test_default_features_are_invariant_to_identical_atoms(atom_count, is_one_residue):
    crystal, atom = build_fcc_crystal(3, 0.02), ("Ar", "Ar")
    residues = [("Ar", [atom] * atom_count)] if is_one_residue else [("Ar", [atom])] * atom_count
    frames = Frames(crystal.xyz[:, :atom_count].copy(), crystal.box, build_topology(residues))
    features = choose_invariant_features(frames, np.random.default_rng(0).permutation(atom_count))
    values = dict(zip(features.names, features.compute(frames)[0], strict=True))
    if atom_count == 7:
        assert "sorted distance 16" in values
        assert not features.nondifferentiable_names
    else:
        assert values["largest crystallite"] == 108
        assert 11 < values["coordination mean"] < 12.5
    frames.xyz[0, 3] = np.nan
    assert np.isnan(features.compute(frames)[0]).all()


@pytest.mark.parametrize("chain_count", [2, 3, 8])
def test_default_features_are_invariant_to_identical_molecules(chain_count):
    frames = build_peptide([4] * chain_count)
    frames = Frames(frames.xyz, np.tile(20 * np.eye(3), (3, 1, 1)), frames.topology)
    order = np.roll(np.arange(frames.n_atoms), 20)
    names = choose_invariant_features(frames, order).names
    assert ("dimer separation" if chain_count == 2 else "sorted distance 1") in names


def test_default_features_of_host_and_guest_omit_labeled_host_atoms(host_guest):
    order = np.r_[:156, np.roll(np.arange(156, host_guest.n_atoms), 3)]
    features = choose_invariant_features(host_guest, order)
    for label in ("separation", "guest orientation", "contacts", "waters in site"):
        assert any(label in name for name in features.names)
    assert all(len(column.atoms) >= 84 for column in features.columns if min(column.atoms) < 126)


def test_default_features_of_protein_use_most_compact_frame_as_reference(protein):
    frames = md.Trajectory(protein.xyz * np.array([1.5, 1, 1.2])[:, None, None], protein.topology)
    features = ocx.Features(ocx.choose_features(frames))
    values = dict(zip(features.names, features.compute(frames).T, strict=True))
    assert values["RMSD from compact frame"][1] < 1e-5
    assert values["native contacts of compact frame"].round().tolist()[:2] == [0, 1]
    assert values["backbone H-bonds helical"][1] > 10


def test_default_features_resolve_committor_of_lj7():
    shots, _ = collect_lj7_shots(frame_count=100)
    data = shots.featurize()
    committors = shots.counts[:, 1] / shots.counts.sum(axis=1)
    for name in ("coordination third moment", "sorted distance 16"):
        assert abs(np.corrcoef(data.x[:, data.names.index(name)], committors)[0, 1]) > 0.4


@pytest.mark.parametrize(
    ("build_cv", "message"),
    [
        (lambda p: SortedDistancesCV("d", p, "all"), "limit is 200"),
        (lambda p: SteinhardtCV("q", p, "all", 0.4, by_molecule=True), "one molecule"),
        (lambda p: SteinhardtCV("q", p, "all", 0.4, degrees=[4.5]), "degrees"),
        (lambda p: LargestClusterCV("n", p, "all", 0.4, min_q6_product=0.7), "min_neighbors"),
        (lambda p: NativeContactsCV("Q", p, "resid 0 to 2"), "no atoms within cutoff"),
        (lambda p: BackboneHydrogenBondsCV("hb", p, "name CA"), "named N and O"),
        (lambda p: BindingPoseCV("pose", p, [0, 1], [1, 2]), "disjoint"),
        (lambda p: CavityWatersCV("waters", p, "all"), "water"),
    ],
)
def test_invalid_arguments_are_rejected(protein, build_cv, message):
    with pytest.raises(ValueError, match=message):
        build_cv(protein)
