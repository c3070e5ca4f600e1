"""The grade and the intervals on flawed data, against committors that are known in closed form."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import ops_committor_xai as ocx
from benchmarks import verdict as benchmark
from benchmarks.reference.known_committors import SYNTHETIC_FAMILIES, Design, make_synthetic_problem
from ops_committor_xai.models.committor.latent import compute_outcome_covariance
from tests.models.committor.planted import draw_counts, draw_points, fit_model


def fit_design(design, seed=1, preset="default"):
    problem = make_synthetic_problem(design, np.random.default_rng(seed))
    return fit_model(problem.source, preset), problem


def compute_barrier_error(model, problem):
    p = model.committor(problem.x)
    return np.sqrt(np.mean((p - problem.exact[:, 1])[np.abs(p - 0.5) <= 0.3] ** 2))


def compute_coverage(model, problem):
    low, high = model.interval(problem.x)
    return np.mean((low <= problem.exact[:, 1]) & (problem.exact[:, 1] <= high))


@pytest.mark.parametrize("correlation", [-0.8, 0.0, 0.5])
def test_outcome_covariance_matches_bivariate_normal(correlation):
    both = stats.multivariate_normal(cov=[[1, correlation], [correlation, 1]]).cdf(
        [stats.norm.ppf(0.3)] * 2
    )
    covariance = compute_outcome_covariance(np.array([0.3]), correlation)
    assert covariance[0] == pytest.approx(both - 0.09, abs=1e-4)


@pytest.mark.parametrize("shot_count", [3, 4, 10])
def test_grade_is_good_for_sound_model_with_undeclared_independent_shots(shot_count):
    model, _ = fit_design(Design(row_count=1500, shot_count=shot_count))
    assert model.validation.grade == "good"
    assert not model.validation.has_undeclared_pairs


def test_two_shots_count_as_pair_unless_declared_independent():
    design = Design(row_count=5000, shot_count=2)
    undeclared = fit_design(design)[0].validation
    assert (undeclared.grade, undeclared.error) == ("untested", None)
    assert "pairs=False (--no-pairs)" in undeclared.verdict
    assert fit_design(replace(design, declared_pairs=False))[0].validation.grade == "good"


@pytest.mark.parametrize("declared_pairs", [None, True])
@pytest.mark.parametrize("shot_count", [4, 10])
def test_barrier_error_allows_for_unmatched_pairs(shot_count, declared_pairs):
    design = Design(
        hidden=0.5,
        row_count=2000,
        shot_count=shot_count,
        pair_correlation=-0.9,
        declared_pairs=declared_pairs,
    )
    model, problem = fit_design(design)
    expected = compute_barrier_error(model, problem)
    assert model.validation.barrier_error.value == pytest.approx(expected, abs=0.025)
    assert model.validation.grade == "poor"
    assert model.validation.has_undeclared_pairs == (declared_pairs is None)
    assert 0.9 < compute_coverage(model, problem) < 0.99


def test_barrier_error_is_not_diluted_by_committed_rows():
    model, problem = fit_design(Design((12.0,), hidden=0.8, row_count=3000, shot_count=5))
    low, high = model.validation.barrier_error.interval
    assert model.validation.error.value < 0.1 < 0.15 < low
    assert low < compute_barrier_error(model, problem) < high
    assert model.validation.grade == "poor"


@pytest.mark.parametrize("structure", ["paths", "shuffled paths", "series"])
def test_grade_is_no_signal_for_slow_noise_without_declared_blocks(structure):
    design = Design((0.0,), 1.0, 960, 4, 10, path_length=80, structure=structure)
    assert fit_design(design)[0].validation.grade == "no signal"


def test_grade_is_untested_when_few_shots_allow_large_error():
    q = 0.3 * draw_points(40, 1)
    data = ocx.CommittorData(q, draw_counts((1 + np.tanh(q[:, 0])) / 2, 3))
    validation = ocx.Validation.from_outputs(data, np.arange(40), q)
    assert validation.barrier_error.interval[1] > 0.15
    assert validation.grade != "good"


@pytest.mark.parametrize("preset", ["default", "linear"])
def test_capped_shots_leave_estimate_unbiased_and_widen_interval(preset, tmp_path):
    model, problem = fit_design(Design(row_count=1000, capped_fractions=(0.0, 0.5)), preset=preset)
    # The committed shots alone give 1/3 at the barrier.
    assert model.committor(np.zeros((1, 8)))[0] == pytest.approx(0.5, abs=0.03)
    low, high = model.interval(np.zeros((1, 8)))[:, 0]
    assert (low, high) == pytest.approx((0.25, 0.5), abs=0.04)
    assert (model.validation.grade, model.validation.error) == ("untested", None)
    assert "entered no state" in model.validation.verdict
    model.save(tmp_path / "model.ocx")
    loaded = ocx.load_model(tmp_path / "model.ocx")
    np.testing.assert_array_equal(loaded.interval(problem.x), model.interval(problem.x))
    assert loaded.validation.verdict == model.validation.verdict


def test_capped_shots_are_corrected_with_three_states():
    model, problem = fit_design(Design(row_count=1000, state_count=3, capped_fractions=(0, 0.5, 0)))
    assert np.abs((model.probabilities(problem.x) - problem.exact).mean(axis=0)).max() < 0.02


def test_benchmark_sample_meets_targets():
    results = benchmark.run_problems(range(20_000, 20_022), SYNTHETIC_FAMILIES)
    figures = benchmark.summarize_results(results)["fraction"]
    assert figures["good, with a true error above 0.15 or no signal"] == 0
    assert figures["good, with a true error below 0.06 and the requested shots"] >= 0.85
    assert figures["an irrelevant feature in the headline"] == 0
    assert figures["coverage of p_B, with repeated shots"] > 0.9
    assert figures["coverage of importances"] > 0.85
