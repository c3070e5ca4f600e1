"""Estimates from compiled toy dynamics, against exact solutions and brute force."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import integrate

import ops_committor_xai as ocx
from benchmarks.reference.rate_toys import CompiledSampler, LinearCoordinate, RateToy, X, Y
from ops_committor_xai.cvs.coordinates import CoordinatesCV
from ops_committor_xai.data.excursions import FREE
from ops_committor_xai.sampling.rates.estimator import StateEnsemble, compute_counts
from ops_committor_xai.sampling.rates.kinetics import Kinetics
from ops_committor_xai.utils.exceptions import InsufficientDataError


def assert_rates_match(paths, expected_rates, max_log_error):
    assert paths.problems == ()
    for states, expected in zip(("AB", "BA"), expected_rates, strict=True):
        rate = paths.get_rate(*states)
        assert rate.error / rate.value < max_log_error
        assert abs(np.log(rate.value / expected)) < 3 * rate.error / rate.value
        assert rate.interval[0] < rate.value < rate.interval[1]


def test_rates_match_exact_solution(tilted_toy, tilted_run):
    _, paths = tilted_run
    exact_rates = tilted_toy.compute_exact_rates()
    assert_rates_match(paths, exact_rates, 0.25)
    difference = paths.get_free_energy_difference("A", "B")
    expected = -np.log(exact_rates[0] / exact_rates[1])
    assert difference.value == pytest.approx(expected, abs=3 * difference.error)
    assert difference.value == pytest.approx(
        -np.log(paths.get_rate("A", "B").value / paths.get_rate("B", "A").value)
    )


def test_free_energy_matches_potential(tilted_run):
    _, paths = tilted_run
    profile = ocx.free_energy(paths, X, bins=np.linspace(-1.3, 1.2, 51))
    (x,) = profile.centers
    deviations = profile.values - (7 * (x**2 - 1) ** 2 + x)
    assert np.abs(deviations - deviations.mean()).max() < 0.4
    assert 0.02 < np.median(profile.errors) < 0.4
    spectator = ocx.free_energy(paths, "y", bins=np.linspace(-1, 1, 6))
    assert np.ptp(spectator.values - spectator.centers[0] ** 2) < 0.4
    assert ocx.free_energy(paths, "q", Y).values.shape == (30, 30)


def test_crossing_probability_matches_committor(tilted_run):
    """In one dimension, the probability of reaching x falls as 1 / ∫ exp(V) dx."""
    _, paths = tilted_run
    levels = [-0.3, 0.0, 0.7]
    table = paths.compute_crossing_probability("A", levels)
    integrals = [
        integrate.quad(lambda x: np.exp(7 * (x**2 - 1) ** 2 + x), -0.8, level + 0.052)[0]
        for level in levels  # Frames 0.004 apart miss crossings by 0.58 sqrt(2 D Δt).
    ]
    assert np.ptp(np.log(table["probability"] * integrals)) < 0.25
    assert (table["low"] < table["probability"]).all()
    assert (table["probability"] < table["high"]).all()
    assert paths.compute_crossing_probability("B")["probability"].is_monotonic_decreasing


@pytest.mark.parametrize(
    ("system", "slope"),
    [
        (RateToy(barrier=5.0, friction=1.0), 0.0),
        (RateToy(barrier=5.0, steps_per_frame=25), 0.0),
        (RateToy(barrier=5.0, friction=5.0), 0.2),
        (RateToy(barrier=1.0, friction=5.0), 0.0),
    ],
    ids=["inertial", "coarse frames", "poor model", "frequent transitions"],
)
def test_rates_and_path_time_match_brute_force(system, slope):
    expected_rates, expected_time, _, _ = system.run_brute_force(
        12_000_000 // system.steps_per_frame
    )
    sampler = CompiledSampler(system, coordinate=LinearCoordinate(slope), seed=1)
    paths = sampler.run(system.build_path(), 3000)
    assert_rates_match(paths, expected_rates, 0.35)
    assert paths.get_transition_path_time("A", "B").value == pytest.approx(expected_time, rel=0.12)


def test_sampler_finds_channel_that_first_path_lacks():
    system = RateToy(barrier=4.0, bump=6.0, friction=5.0)
    expected_rates, _, expected_share, _ = system.run_brute_force(1_500_000)
    sampler = CompiledSampler(system, coordinate=X, cvs=[Y], seed=0)
    paths = sampler.run(system.build_path(y=1.0), 6000)
    assert_rates_match(paths, expected_rates, 0.25)
    shares = paths.compute_mechanism_shares(Y, {"lower": (-np.inf, 0.15)})
    assert shares.index.tolist() == ["lower", "other"]
    assert shares["share"].sum() == pytest.approx(1)
    assert shares.loc["lower", "share"] == pytest.approx(expected_share, abs=0.15)
    assert shares.loc["lower", "low"] < expected_share < shares.loc["lower", "high"]
    assert paths.notes == ()
    with pytest.raises(ValueError, match="disjoint"):
        paths.compute_mechanism_shares(Y, {"one": (0, 2), "other one": (1, 3)})


def test_weights_satisfy_self_consistency_equations(tilted_run):
    excursions = tilted_run[1]._excursions
    ensemble = StateEnsemble(excursions, 1)
    counts, sums = (
        compute_counts(excursions, 1)[ensemble.indices],
        excursions.sums[ensemble.indices],
    )
    totals = np.bincount(excursions.rows["ensemble"][ensemble.indices], counts, sums.shape[1])
    expected = counts / (sums @ (totals / (ensemble.weights @ sums)))
    assert (sums[:, FREE] == 1).all()
    np.testing.assert_allclose(ensemble.weights, expected, rtol=1e-4)


def test_influences_match_finite_differences(tilted_run):
    excursions = tilted_run[1]._excursions
    kinetics = Kinetics(excursions)
    rows, changes = excursions.rows.copy(), np.sin(excursions.rows["step"] / 9.0) * 1e-3
    rows["count"] *= 1 + changes
    log_rates = [
        np.log(item.probabilities[0, 0, 1] / item.periods[0, 0])
        for item in (kinetics, Kinetics(replace(excursions, rows=rows)))
    ]
    expected = log_rates[1] - log_rates[0]
    assert kinetics.compute_influences(0)[0] @ changes == pytest.approx(expected, rel=0.02)


def test_cv_is_recognized_by_values_and_not_by_name(tilted_run):
    _, paths = tilted_run
    x_named_y = CoordinatesCV("xy", 2).take([0], "y")
    np.testing.assert_array_equal(paths.evaluate_cv(x_named_y), paths.evaluate_cv("x"))
    for cv in (LinearCoordinate(3.0), "z"):
        with pytest.raises(InsufficientDataError, match=r"not recorded.*cvs=.*trajectories=True"):
            ocx.free_energy(paths, cv, LinearCoordinate(1.0))


def test_get_rate_rejects_unknown_state(tilted_run):
    with pytest.raises(ValueError, match=r"two different states out of \['A', 'B'\]"):
        tilted_run[1].get_rate("A", "C")


def test_convergence_ends_at_the_estimate_with_smaller_intervals(tilted_run):
    _, paths = tilted_run
    convergence = ocx.compute_convergence(paths)
    forward = convergence.table[convergence.table["item"] == "A → B"]
    assert forward["value"].iloc[-1] == pytest.approx(paths.get_rate("A", "B").value)
    widths = np.log(forward["high"] / forward["low"]).to_numpy()
    assert widths[-1] < widths[0] / 1.5
    assert len(ocx.plot_convergence(convergence).lines) == 2
    for quantity, n_lines in [
        (lambda part: ocx.free_energy(part, X), 3),
        (lambda part: part.compute_crossing_probability("A"), 3),
        (lambda part: part.compute_mechanism_shares(Y, {"lower": (-9, 0)}), 2),
        (lambda part: part.get_transition_path_time("A", "B"), 1),
    ]:
        assert len(ocx.plot_convergence(ocx.compute_convergence(paths, quantity)).lines) == n_lines
