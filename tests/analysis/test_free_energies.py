import numpy as np
import pymbar
import pytest
from scipy.special import logsumexp

import ops_committor_xai as ocx
from benchmarks.reference import tilted
from benchmarks.reference.correlated import check_free_energy_intervals, draw_windows
from ops_committor_xai.analysis import mbar
from ops_committor_xai.data.umbrella_samples import UmbrellaSamples
from ops_committor_xai.data.umbrella_windows import Windows


def compute_z_scores(result, exact):
    """Compute the deviations from the exact free energy, in standard errors."""
    exact = exact - exact.flat[np.nanargmin(result.values)]
    has_error = result.errors > 0
    return (result.values - exact)[has_error] / result.errors[has_error]


def test_free_energy_along_unbiased_cv_matches_quadrature(equilibrium):
    edges = np.linspace(-0.12, 0.12, 17)
    profile = ocx.free_energy(equilibrium, tilted.Projection("x", tilted.X), bins=edges)
    assert profile.names == ("x",)
    assert np.abs(compute_z_scores(profile, tilted.compute_exact_free_energy(edges))).max() < 4
    assert np.nanmax(profile.errors) < 0.8


def test_free_energy_along_biased_cv_matches_barrier(equilibrium):
    profile = ocx.free_energy(equilibrium, bins=np.linspace(-0.145, 0.145, 30))
    well, top = profile.lowest(-0.15, 0), profile.highest(-0.1, 0.1)
    assert (well, top) == pytest.approx((-tilted.WELL, 0), abs=0.011)
    barrier = profile.difference(well, top)
    assert barrier.value == pytest.approx(tilted.BARRIER, abs=4 * barrier.error)
    assert list(profile.to_frame()) == ["u", "free_energy", "error"]
    assert ocx.plot_profile(profile).get_xlabel() == "u"


def test_state_difference_matches_quadrature(equilibrium):
    u = np.linspace(-0.3, 0.3, 6001)
    density = np.exp(-tilted.compute_energy(u / 2**0.5, u / 2**0.5) / tilted.KT)
    exact = tilted.KT * np.log(density[u < -tilted.EDGE].sum() / density[u > 0.12].sum())
    is_far = equilibrium.evaluate_cv("u") > 0.12
    difference = equilibrium.compute_state_difference(tilted.build_states()[0], is_far)
    assert difference.value == pytest.approx(exact, abs=2.5 * difference.error)
    assert difference.error < 0.6


def test_free_energy_surface_matches_quadrature():
    grid = np.linspace(-0.09, 0.09, 5)
    centers = [(x, y) for x in grid for y in grid if abs(x - y) < 0.05]
    samples = tilted.sample_windows(centers, 500, on="xy", stiffness=4000)
    edges = np.linspace(-0.1, 0.1, 9)
    surface = ocx.free_energy(samples, bins=edges)
    assert (
        np.sqrt(
            np.mean(compute_z_scores(surface, tilted.compute_exact_free_energy(edges, edges)) ** 2)
        )
        < 2
    )
    assert np.isnan(surface.values[0, -1]), "an unsampled bin must be NaN"
    assert len(ocx.plot_windows(samples).collections) == len(centers)


@pytest.mark.parametrize("seed", range(3))
def test_mbar_weights_and_resamples_match_pymbar(seed):
    rng = np.random.default_rng(seed)
    centers = np.column_stack(np.divmod(np.arange(24), 2)) * 1.5  # 12 periodic × 2 windows.
    windows = Windows(("x", "y"), centers, rng.uniform(4, 12, (24, 2)), np.array([18.0, 0]))
    window = np.arange(24).repeat(rng.integers(30, 90, 24))
    values = centers[window] + rng.normal(0.2, 0.6, (len(window), 2))
    values[:, 0] %= 18
    samples = UmbrellaSamples(windows, window, values, 300.0, 1.0)
    mixture = mbar.Mixture.solve(samples, rng.normal(0, 30, 24))
    offsets = values - centers[:, None]
    offsets[..., 0] = (offsets[..., 0] + 9) % 18 - 9
    biases = (windows.stiffness[:, None] * offsets**2).sum(axis=2) / 2 / tilted.KT
    resample_counts = rng.integers(3, size=len(window))
    for multiplicities, actual in (
        (resample_counts * 0 + 1, mixture.log_weights),
        (resample_counts, mixture.solve_resample(resample_counts)),
    ):
        drawn_rows = np.arange(len(window)).repeat(multiplicities)
        sizes = np.bincount(window[drawn_rows])
        energies = pymbar.MBAR(biases[:, drawn_rows], sizes, solver_protocol="robust").f_k
        expected = -logsumexp(energies[:, None] - biases, b=sizes[:, None], axis=0)
        assert np.ptp(actual - expected) < 1e-3


@pytest.mark.filterwarnings("ignore::ops_committor_xai.CommittorWarning")
def test_free_energy_and_average_intervals_cover_for_slow_windows():
    rng = np.random.default_rng(0)
    coverage = np.mean([check_free_energy_intervals(rng, 4, 200, 15) for _ in range(60)], axis=0)
    assert (coverage >= 0.88).all() and coverage.mean() < 1


def test_reweight_reports_windows_without_overlap():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match=r"between window 1 \(x = 1\) and window 2 \(x = 12\), so"):
        ocx.reweight(draw_windows(rng, [0, 1, 12, 13], 400))
    with pytest.warns(ocx.CommittorWarning, match=r"window 1 \(x = 1\) and window 2 \(x = 5.5\)"):
        poorly_overlapping = ocx.reweight(draw_windows(rng, [0, 1, 5.5], 400), n_resamples=2)
    assert "Add windows" in ocx.free_energy(poorly_overlapping).notes[0]


def test_reweight_where_restricts_equilibrium(equilibrium):
    u = equilibrium.samples.evaluate_cv("u")
    with pytest.warns(ocx.CommittorWarning, match=r"trapped .* window 0 \(u = -0.15\)"):
        right = ocx.reweight(equilibrium, where=u > 0, n_resamples=3)
        band = ocx.reweight(right, where=u < 0.1, n_resamples=3)
    assert right.average("u").value == pytest.approx(0.096, abs=0.003)
    assert np.array_equal(band.weights[0] > 0, band.is_selected)
    assert u[band.is_selected].min() > 0 and u[band.is_selected].max() < 0.1


def test_reweight_where_ignores_window_trapped_in_excluded_region():
    # Window 2 runs in another channel, whose free energy has a steep slope.
    samples = draw_windows(np.random.default_rng(0), [0, 1.5, 2.2, 3, 4.5], 2000)
    is_trapped = samples.window == 2
    samples.values[is_trapped] += 1.5
    with pytest.warns(ocx.CommittorWarning, match=r"1 window\(s\) are trapped .* window 2 "):
        equilibrium = ocx.reweight(samples, where=~is_trapped)
        samples.values[is_trapped] -= 4
        assert np.array_equal(ocx.reweight(samples, where=~is_trapped).weights, equilibrium.weights)
    assert equilibrium.table.index.tolist() == [0, 1, 3, 4]
    low, high = ocx.free_energy(equilibrium, bins=np.arange(-0.5, 5)).difference(0, 4).interval
    assert -0.8 < low < 0 < high < 0.8


def test_free_energy_rejects_invalid_arguments(equilibrium):
    with pytest.raises(ValueError, match="biased coordinates are u"):
        ocx.free_energy(equilibrium, "r")
    with pytest.raises(ValueError, match="one value for each"):
        ocx.free_energy(equilibrium, np.zeros(5))
    with pytest.raises(ValueError, match="Too few samples lie at 3"):
        ocx.free_energy(equilibrium).difference(0, 3)
