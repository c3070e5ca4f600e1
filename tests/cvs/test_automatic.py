"""Automatic feature selection."""

import pickle

import mdtraj as md
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ops_committor_xai as ocx
from benchmarks.reference import plain_sums
from benchmarks.reference.solutions import (
    build_peptide,
    build_solution,
    build_topology,
    rotate_frames,
)
from ops_committor_xai.cvs.automatic import MAX_COLUMNS, describe_choice
from ops_committor_xai.frames.frames import Frames, as_frames
from ops_committor_xai.systems.planted import villin


def choose_checked_features(frames):
    features = ocx.Features(ocx.choose_features(frames))
    assert len(features.names) <= MAX_COLUMNS
    assert np.isfinite(features.compute(frames)).all()
    return features


def join_systems(first, second):
    box = first.box if first.box is not None else second.box
    topology = first.topology.join(second.topology)
    return Frames(np.hstack([first.xyz, second.xyz]), box, topology)


def test_choose_features_uses_coordinates_for_toy_system():
    frames = Frames(np.arange(8.0).reshape(2, 1, 4))
    assert choose_checked_features(frames).names == ["x0", "x1", "x2", "x3"]
    assert_allclose(
        choose_checked_features(frames).compute(frames.to_snapshots()), frames.xyz[:, 0]
    )


def test_choose_features_uses_dihedrals_for_small_molecule(alanine):
    sentence = describe_choice(ocx.choose_features(alanine))
    assert sentence == "Features chosen automatically: dihedrals (48 columns)."


def test_choose_features_describes_nearest_ion_pair():
    frames = build_solution()
    distant_ion = Frames(np.zeros((2, 1, 3)), None, build_topology([("CL", [("CL", "Cl")])]))
    names = choose_checked_features(join_systems(distant_ion, frames)).names
    assert names[0] == "distance Na-Cl#2"
    assert {"bridging waters", "O-Na-O, 0.2 nm, λ=-1, ζ=1"} <= set(names)


def test_choose_features_describes_metal_shell_around_leaving_ligand(alanine):
    water = build_solution(n_frames=5, cation="Mg")
    xyz = alanine.xyz - alanine.xyz[:, 15:16]
    outward = -xyz[:, 14] / np.linalg.norm(xyz[:, 14], axis=1, keepdims=True)
    xyz += (water.xyz[:, 0] - np.linspace(0.2, 0.4, 5)[:, None] * outward)[:, None]
    frames = join_systems(Frames(xyz, None, alanine.topology), water)
    names = choose_checked_features(frames).names
    assert {"angle ALA2:O-Mg-water 1", "s6 Mg", "sin phi ALA2"} <= set(names)

    # The solute's hydrogen bonds with water, against a plain count.
    waters = plain_sums.get_waters(frames.topology)

    def count_bonds(x, box):
        donated = plain_sums.count_donated_bonds(x, box, [[6, 7], [16, 17]], waters[:, 0])
        return donated + plain_sums.count_donated_bonds(x, box, waters, [5, 6, 15, 16])

    expected = plain_sums.map_frames(count_bonds, frames)[:, 0]
    assert expected.any()
    assert_allclose(
        choose_checked_features(frames).compute(frames)[:, names.index("H-bonds solute-water")],
        expected,
    )


def test_choose_features_omits_unbound_salt(alanine):
    frames = join_systems(
        Frames(alanine.xyz - alanine.xyz[:, 8:9], None, alanine.topology),
        build_solution(n_frames=5),
    )
    assert not any("Na" in name for name in choose_checked_features(frames).names)


def test_choose_features_limits_protein_columns_to_highest_variance():
    frames = build_peptide([150, 150], n_frames=6)
    frames.xyz[:, 750:, 0] += np.linspace(0, 1, 6)[:, None]
    features = choose_checked_features(frames)
    distances = [name for name in features.names if name.startswith("distance")]
    assert len(distances) == 120
    assert all("A:" in name and "B:" in name for name in distances)
    assert all("phi" in name or "psi" in name for name in features.names[:160])
    moved = rotate_frames(frames, np.random.default_rng(0))
    assert_allclose(features.compute(moved), features.compute(frames), atol=1e-9)


def test_choose_features_ignores_placeholder_box():
    frames = build_peptide([40])
    boxed = Frames(frames.xyz, np.tile(2 * np.eye(3), (3, 1, 1)), frames.topology)
    assert_allclose(
        choose_checked_features(boxed).compute(boxed),
        choose_checked_features(frames).compute(frames),
    )


@pytest.fixture(scope="module")
def villin_frames():
    structure = villin()
    noise = np.random.default_rng(0).normal(0, 0.01, (4, structure.n_atoms, 3))
    return Frames(structure.xyz[:1] + noise, None, structure.topology)


def assert_invariant(features, frames, swaps):
    """Assert that exchanging the atoms of all pairs in `swaps` changes no feature."""
    order = np.arange(frames.n_atoms)
    for first, second in swaps:
        order[[first, second]] = order[[second, first]]
    renumbered = Frames(frames.xyz[:, order], frames.box, frames.topology)
    assert_allclose(features.compute(renumbered), features.compute(frames), atol=1e-9)


def test_default_features_are_invariant_to_methyl_hydrogens():
    system = ocx.alanine_in_water()
    frames = as_frames(system.snapshot)
    features = ocx.Features(ocx.choose_features(frames, system.engine))
    assert {"sin phi ALA2", "cos theta ALA2", "electrostatic potential NME3:H"} <= {*features.names}
    hydrogens = {}
    for bond in frames.topology.bonds:
        hydrogen, carbon = sorted(bond, key=lambda atom: atom.element.mass)
        if (hydrogen.element.symbol, carbon.element.symbol) == ("H", "C"):
            hydrogens.setdefault(carbon, []).append(hydrogen.index)
    methyls = [atoms for atoms in hydrogens.values() if len(atoms) == 3]
    assert len(methyls) == 3
    for a, b, c in methyls:
        assert_invariant(features, frames, [(a, b)])
        assert_invariant(features, frames, [(a, b), (b, c)])


@pytest.mark.parametrize(
    ("residue_name", "swaps"),
    [
        ("ASP", "OD1-OD2"),
        ("ASP", "HB2-HB3"),
        ("PHE", "CD1-CD2 CE1-CE2 HD1-HD2 HE1-HE2"),
        ("VAL", "CG1-CG2 HG11-HG21 HG12-HG22 HG13-HG23"),
    ],
)
@pytest.mark.parametrize("neighbor_count", [0, 2])
def test_default_features_are_invariant_to_side_chain_symmetry(
    villin_frames, residue_name, swaps, neighbor_count
):
    index = next(r.index for r in villin_frames.topology.residues if r.name == residue_name)
    atoms = villin_frames.topology.select(f"resid {index} to {index + neighbor_count}")
    frames = as_frames(villin_frames.to_mdtraj().atom_slice(atoms))
    indices = {atom.name: atom.index for atom in frames.topology.residue(0).atoms}
    pairs = [[indices[name] for name in pair.split("-")] for pair in swaps.split()]
    features = choose_checked_features(frames)
    assert_invariant(features, frames, pairs)


def test_default_features_resolve_rotation_of_carboxylate(villin_frames):
    aspartate = next(r for r in villin_frames.topology.residues if r.name == "ASP")
    trajectory = villin_frames.to_mdtraj().atom_slice([atom.index for atom in aspartate.atoms])
    indices = {atom.name: atom.index for atom in trajectory.topology.atoms}
    axis = [indices[name] for name in ("CA", "CB", "CG")]
    angles = md.compute_dihedrals(trajectory, [[*axis, indices[name]] for name in ("OD1", "OD2")])
    (cv,) = ocx.choose_features(trajectory)
    name = next(name for name in cv.names if name.startswith("cos 2×") and ":CA-CB-CG-" in name)
    assert_allclose(cv.column(name)(trajectory), np.cos(2 * angles).mean(axis=1), atol=1e-5)
    assert_allclose(pickle.loads(pickle.dumps(cv))(trajectory), cv(trajectory))


@pytest.mark.parametrize("side", [2, 5])
def test_default_features_of_metal_site_are_invariant_to_carboxylate_oxygens(villin_frames, side):
    aspartate = next(r for r in villin_frames.topology.residues if r.name == "ASP")
    solute = villin_frames.to_mdtraj().atom_slice([atom.index for atom in aspartate.atoms])
    oxygens = solute.topology.select("name OD1 OD2")
    water = build_solution("none", n_frames=4, side=side, cation="Mg")
    xyz = solute.xyz - solute.xyz[:, oxygens[:1]] + water.xyz[:, :1] + [0.2, 0, 0]
    frames = join_systems(Frames(xyz, None, solute.topology), water)
    features = choose_checked_features(frames)
    assert any("Mg" in name and "OD" in name for name in features.names)
    assert_invariant(features, frames, [oxygens])


def test_default_features_distinguish_both_ends_of_symmetric_chain():
    topology = build_topology([("PEN", [(f"C{k}", "C") for k in range(5)])])
    for k in range(4):
        topology.add_bond(topology.atom(k), topology.atom(k + 1))
    frames = Frames(np.random.default_rng(0).normal(0, 0.1, (2, 5, 3)), None, topology)
    atoms = {column.atoms for column in choose_checked_features(frames).columns}
    assert atoms == {(0, 1, 2, 3), (1, 2, 3, 4)}


def test_choose_features_rejects_frames_without_solute_or_topology():
    water = as_frames(build_solution().to_mdtraj().atom_slice(range(2, 371)))
    for frames in (water, Frames(water.xyz)):
        with pytest.raises(ValueError, match="features="):
            ocx.choose_features(frames)
