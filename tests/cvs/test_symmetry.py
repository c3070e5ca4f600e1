"""Symmetry functions of any centers, species and parameters."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ops_committor_xai as ocx
from benchmarks.reference import plain_sums
from benchmarks.reference.solutions import build_solution
from ops_committor_xai.frames.frames import Frames


def test_ion_pair_acsf_has_published_column_order():
    cv = ocx.ACSFCV.ion_pair(
        "acsf", build_solution().topology, cation="element Na", anion="element Cl"
    )
    assert cv.names[57] == "O-Na-O, 0.2 nm, λ=-1, ζ=1"
    assert cv.names[1216] == "Na-Cl-O, 0.4 nm, λ=+1, ζ=16"
    assert cv.columns[57].shell == "O-Na-O, 0.2 nm"
    assert cv.names[0] == "Na-O, 0.1 nm"


@pytest.mark.parametrize("box", ["cubic", "triclinic", "none"])
def test_acsf_without_shift_matches_dscribe(box):
    ase = pytest.importorskip("ase")
    dscribe = pytest.importorskip("dscribe.descriptors")
    frames = build_solution(box, n_frames=1, side=4)
    g2, g5 = [(200, 0.3), (10, 0.6)], list(itertools.product([5, 20], [0], [1, -1], [1, 4, 64]))
    cv = ocx.ACSFCV("acsf", frames.topology, [0, 5], ["H", "O"], g2=g2, g5=g5, cutoff=0.8)
    values = cv.compute(frames)[0]

    peer = dscribe.ACSF(
        8.0,
        g2_params=[(eta / 100, 10 * shift) for eta, shift in g2],
        g5_params=[(eta / 100, zeta, sign) for eta, _, sign, zeta in g5],
        species=["H", "O", "Na", "Cl"],
        periodic=box != "none",
    )
    cell = None if box == "none" else 10 * frames.box[0]
    symbols = [atom.element.symbol for atom in frames.topology.atoms]
    atoms = ase.Atoms(symbols, 10 * frames.xyz[0], cell=cell, pbc=box != "none")
    expected = peer.create(atoms, centers=[0, 5])
    assert_allclose(values[:8], expected[:, [1, 2, 4, 5]].ravel(), rtol=1e-6)
    triples = expected[:, 12 : 12 + 3 * len(g5)].reshape(2, 3, 2, 6)
    errors = abs(values[8:].reshape(triples.shape) - triples)
    assert (errors <= 1e-5 * triples.max(axis=3, keepdims=True)).all()


@pytest.mark.parametrize("seed", range(12))
def test_acsf_is_accurate_for_random_parameters_and_clustered_atoms(seed):
    rng = np.random.default_rng(seed)
    frames = build_solution("none", n_frames=1, side=4)
    # From dilute to nearly collinear neighbors, for which the series errors accumulate.
    scaled_xyz = (frames.xyz - frames.xyz[:, :1]) * rng.choice([0.01, 0.3, 1, 2.5], 3)
    frames = Frames(abs(scaled_xyz) if seed % 2 else scaled_xyz, None, frames.topology)
    zetas = rng.choice([0.5, 1, 2.5, 3, 17, 64, 100, 500], 3, replace=False)
    shifts, eta = rng.uniform(0, 1, 4), rng.choice([0, 10, 400])
    g5 = list(itertools.product([eta], shifts, rng.choice([1, -1, 0.5], 2, replace=False), zetas))
    oxygens = plain_sums.get_waters(frames.topology)[:, 0]
    values = ocx.ACSFCV("acsf", frames.topology, 0, {"O": oxygens}, g2=[], g5=g5)(frames)
    expected = plain_sums.map_frames(
        plain_sums.compute_g5, frames, 0, oxygens, oxygens, g5
    ).reshape(4, 6)
    tolerance = np.maximum(1e-5 * expected.max(axis=1, keepdims=True), 1e-7)
    assert (abs(values.reshape(4, 6) - expected) <= tolerance).all()


def test_acsf_column_resolution_exceeds_numerical_error():
    frames = build_solution(n_frames=4)
    cv = ocx.ACSFCV.ion_pair("acsf", frames.topology, 0, 1)
    waters = plain_sums.get_waters(frames.topology)
    errors = cv(frames) - plain_sums.map_frames(
        plain_sums.compute_ion_pair_functions, frames, 0, 1, waters
    )
    assert (errors.std(axis=0) < [column.resolution for column in cv.columns]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"g5": [(120, 0.2, 1)]}, "η, R_s, λ, ζ"),
        ({"g5": [(120, 0.2, 4, 1)]}, "λ"),
        ({"g2": [(200, 0.2), (200, 0.2)]}, "twice"),
        ({"cutoff": -1}, "positive"),
        ({"cutoff": 10}, "Give it in nm"),
        ({"species": {"all": "water", "O": "element O"}}, "share atoms"),
    ],
)
def test_acsf_rejects_invalid_parameters(options, message):
    frames = build_solution()
    with pytest.raises(ValueError, match=message):
        ocx.ACSFCV("acsf", frames.topology, 0, **{"species": ["O"], **options})(frames)
