"""Descriptors of ions in water: comparison with reference sums, and invariances."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ops_committor_xai as ocx
from benchmarks.reference import plain_sums
from benchmarks.reference.solutions import BOXES, MOVES, build_solution, build_topology
from ops_committor_xai.frames.frames import Frames

PAIR = {"cation": "element Na", "anion": "element Cl"}


@pytest.fixture(
    scope="module",
    params=[("cubic", 3), ("triclinic", 4), ("dodecahedron", 3), ("none", 4)],
    ids=str,
)
def frames(request):
    box, sites = request.param
    return build_solution(box, sites=sites)


def compute_reference(function, frames, **options):
    return plain_sums.map_frames(
        function, frames, 0, 1, plain_sums.get_waters(frames.topology), **options
    )


def build_all_descriptors(topology):
    return [
        ocx.ACSFCV.ion_pair("acsf", topology, **PAIR),
        ocx.WaterDensityCV("rho", topology, **PAIR),
        ocx.BridgingWatersCV("N_B", topology, **PAIR),
        ocx.HydrationDistanceCV("s6", topology, ion=0),
        ocx.ExchangeCoordinateCV("lambda", topology, ion=0, ligand=1),
        ocx.ExchangeAngleCV("alpha", topology, ion=0, ligand=1),
        ocx.HydrationShellCV("shell", topology, ion=0, ligand=1),
        ocx.CoordinationCV("n", topology, [0, 1], "water and element O", radius=0.32),
        ocx.DistancesCV("r", topology, [(0, 1)]),
    ]


def test_ion_pair_acsf_matches_double_sum_with_cutoff_above_half_box(frames):
    expected = compute_reference(plain_sums.compute_ion_pair_functions, frames)
    values = ocx.ACSFCV.ion_pair("acsf", frames.topology, **PAIR).compute(frames)
    assert values.shape == (2, 1296)
    assert (abs(values - expected) <= plain_sums.compute_ion_pair_tolerance(expected)).all()


def test_water_density_and_bridging_waters_match_reference(frames):
    density = ocx.WaterDensityCV("rho", frames.topology, **PAIR).compute(frames)
    assert_allclose(density, compute_reference(plain_sums.compute_water_density, frames), rtol=1e-9)
    bridges = ocx.BridgingWatersCV("N_B", frames.topology, **PAIR).compute(frames)
    assert_allclose(bridges, compute_reference(plain_sums.count_bridging_waters, frames), atol=1e-7)
    assert bridges.min() > 1e-3


@pytest.mark.parametrize("water", [None, 1, 100], ids=["sixth", "named near", "named far"])
def test_exchange_coordinates_match_reference(frames, water):
    topology = frames.topology
    site = {"ion": 0, "exchanging": None if water is None else f"resid {water + 2}"}
    cvs = [
        ocx.HydrationDistanceCV("s6", topology, **site),
        ocx.ExchangeCoordinateCV("lambda", topology, ligand=1, **site),
        ocx.ExchangeAngleCV("alpha", topology, ligand=1, **site),
    ]
    expected = compute_reference(plain_sums.compute_exchange_coordinates, frames, exchanging=water)
    assert_allclose(ocx.Features(cvs).compute(frames), expected, rtol=1e-9)


def test_hydration_shell_matches_reference(frames):
    cv = ocx.HydrationShellCV("shell", frames.topology, ion=0, ligand=1)
    expected = compute_reference(plain_sums.compute_hydration_shell, frames)
    assert_allclose(cv.compute(frames), expected, atol=1e-9)
    assert expected[:, -4:].any()


def test_coordination_numbers_count_every_image_but_not_the_center(frames):
    oxygens = plain_sums.get_waters(frames.topology)[:, 0]

    def count_neighbors(x, box):
        displacements = (
            plain_sums.find_neighbors_within(x, box, center, oxygens, 1.5)
            for center in oxygens[:30]
        )
        return [
            plain_sums.compute_switch(plain_sums.compute_norm(d), radius=0.9).sum()
            for d in displacements
        ]

    expected = plain_sums.map_frames(count_neighbors, frames)
    arguments = frames.topology, oxygens[:30], oxygens, 0.9
    assert_allclose(ocx.CoordinationCV("n", *arguments)(frames), expected, atol=1e-6)
    assert_allclose(ocx.CoordinationCV("n", *arguments, total=True)(frames), expected.sum(axis=1))


def test_descriptors_are_invariant_to_rigid_motion_wrapping_and_water_permutation(frames):
    features = ocx.Features(build_all_descriptors(frames.topology))
    expected = features.compute(frames)
    tolerance = np.full(expected.shape, 1e-8)
    tolerance[:, :1296] = 2 * plain_sums.compute_ion_pair_tolerance(expected[:, :1296])
    rng = np.random.default_rng(1)
    for transform in MOVES * 3:
        assert (abs(features.compute(transform(frames, rng)) - expected) <= tolerance).all(), (
            transform.__name__
        )


@pytest.mark.parametrize("box", BOXES)
def test_descriptors_return_nan_only_for_nan_frame(box):
    frames = build_solution(box, n_frames=3)
    features = ocx.Features(build_all_descriptors(frames.topology))
    expected = features.compute(frames)
    frames.xyz[1] = np.nan
    values = features.compute(frames)
    assert np.isnan(values[1]).all()
    assert_allclose(values[[0, 2]], expected[[0, 2]])


def test_extracted_column_matches_full_descriptor():
    frames = build_solution("triclinic")
    for cv in build_all_descriptors(frames.topology):
        all_values = cv.compute(frames)
        tolerance = 1e-5 * abs(all_values).max() if cv.name == "acsf" else 1e-12
        for index in range(0, len(cv.names), 1 + len(cv.names) // 60):
            assert_allclose(
                cv.column(cv.names[index])(frames), all_values[:, index], atol=tolerance
            )


def test_steinhardt_parameters_of_octahedron_match_closed_form():
    water = ("HOH", [("O", "O")])
    topology = build_topology([("MG", [("MG", "Mg")])] + [water] * 12)
    corners = np.vstack([np.eye(3), -np.eye(3)])
    frames = Frames(np.vstack([[0, 0, 0], 0.2 * corners, 0.45 * corners])[None], None, topology)
    cv = ocx.HydrationShellCV("shell", topology, "element Mg", n_waters=6, shells=(6, 6))
    values = dict(zip(cv.names, cv.compute(frames)[0], strict=True))
    order_parameters = [values[f"q{degree} Mg first shell"] for degree in (3, 4, 6)]
    assert_allclose(order_parameters, [0, (7 / 12) ** 0.5, (1 / 8) ** 0.5], atol=1e-7)
    assert values["s6 Mg"] == pytest.approx(1.2)
    assert not any("H-bonds" in name for name in cv.names)


def test_descriptor_does_not_depend_on_thread_count(monkeypatch):
    frames = build_solution(n_frames=60)
    cv = ocx.ACSFCV.ion_pair("acsf", frames.topology, **PAIR)
    monkeypatch.setattr("ops_committor_xai.kernels.compilation.get_thread_count", lambda: 1)
    expected = cv.compute(frames)
    monkeypatch.setattr("ops_committor_xai.kernels.compilation.get_thread_count", lambda: 3)
    assert (cv.compute(frames) == expected).all()
