import numpy as np
import pytest
from scipy import stats

from benchmarks.reference.correlated import draw_autoregressive
from ops_committor_xai.utils.smoothing import fit_local_linear
from ops_committor_xai.utils.uncertainty import (
    Estimate,
    compute_block_mean,
    compute_fraction_error,
    compute_jackknife_error,
    compute_perturbation_error,
    compute_series_mean,
    estimate_ratio,
    make_perturbations,
)


def test_block_intervals_match_student_interval_of_block_means():
    rng = np.random.default_rng(0)
    values, blocks = rng.normal(size=60), rng.permutation(np.repeat(list("abcdef"), 10))
    means = np.array([values[blocks == b].mean() for b in "abcdef"])
    estimate = estimate_ratio(values, np.ones(60), blocks)
    assert estimate.interval == pytest.approx(stats.ttest_1samp(means, 0).confidence_interval())
    assert compute_jackknife_error((means.sum() - means) / 5) == pytest.approx(estimate.error)


def test_compute_block_mean_covers_with_unequal_blocks():
    sizes = np.array([40, 10, 5, 3, 2, 1, 1])
    values = np.repeat(np.random.default_rng(0).normal(size=(7, 2000)), sizes, axis=0)
    mean, error = compute_block_mean(values, np.repeat(np.arange(7), sizes))
    assert 0.93 < np.mean(np.abs(mean) < 1.96 * error) < 0.995


@pytest.mark.parametrize(
    "n_chains, length, inefficiency, noise",
    [
        (1, 200, 1, 0),
        (1, 300, 66, 0),
        (6, 56, 66, 0),
        (2, 100, 100, 0),
        (1, 400, 60, 2),
        (3, 1, 1, 0),
    ],
)
def test_compute_series_mean_covers_slowly_mixing_chains(n_chains, length, inefficiency, noise):
    rng = np.random.default_rng(0)
    values = draw_autoregressive(rng, (length, n_chains, 1000), inefficiency).reshape(-1, 1000)
    values += noise * rng.normal(size=values.shape)
    mean, error = compute_series_mean(values, np.tile(np.arange(n_chains), length))
    assert 0.9 < np.mean(np.abs(mean) < 1.96 * error) < 0.99
    assert np.median(error) < 2.1 * mean.std()


def test_compute_perturbation_error_of_mean_matches_series_error():
    values = draw_autoregressive(np.random.default_rng(0), (500, 3), 20)
    weights = np.vstack([np.ones(500), make_perturbations((np.arange(500) + 0.5) / 500)])
    error = compute_perturbation_error(weights @ values / weights.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(error, compute_series_mean(values)[1], rtol=1e-3)


@pytest.mark.parametrize("successes", [0, 3, 20])
def test_compute_fraction_error_reaches_wilson_interval(successes):
    interval = stats.binomtest(successes, 20).proportion_ci(method="wilson")
    expected = np.abs(np.subtract(interval, successes / 20)).max() / stats.norm.ppf(0.975)
    assert compute_fraction_error(successes / 20, 20) == pytest.approx(expected)


def test_estimate_from_log_has_geometric_interval():
    estimate = Estimate.from_log(np.log(3.0), np.log(2) / stats.norm.ppf(0.975))
    assert estimate.interval == pytest.approx((1.5, 6.0))
    assert Estimate.from_log(0.0, np.nan).interval == (0, np.inf)


def test_estimate_ratio_has_infinite_error_for_one_block():
    assert estimate_ratio(np.arange(4.0), np.ones(4), np.zeros(4)).error == np.inf


@pytest.mark.parametrize("slopes", [[2.0], [2.0, -3.0]])
def test_fit_local_linear_reproduces_plane_including_boundary(slopes):
    points = np.random.default_rng(0).uniform(size=(2000, len(slopes)))
    smooth = fit_local_linear(points, points @ slopes, 9)
    nodes = np.stack(np.meshgrid(*smooth.grid, indexing="ij"), axis=-1)
    np.testing.assert_allclose(smooth.values, nodes @ slopes, atol=0.01)
