from dataclasses import replace

import numpy as np
import pytest

import ops_committor_xai as ocx
from benchmarks.reference import tilted
from ops_committor_xai.analysis.crossings import measure_crossings
from ops_committor_xai.analysis.rates import compute_rate_from_crossings
from ops_committor_xai.frames.frames import Frames

U, X = tilted.Projection("u", tilted.U), tilted.Projection("x", tilted.X)


@pytest.fixture(scope="module")
def shots(equilibrium):
    starts = equilibrium.samples.starting_frames("u", -tilted.EDGE, tilted.EDGE, 3000)
    collector = ocx.CommittorCollector(
        tilted.build_engine(), tilted.build_states(), seed=0, progress=False
    )
    return collector.run(starts, 2, pairs=True)


@pytest.fixture(scope="module")
def brute_force_rate():
    return tilted.compute_brute_force_rate()


def test_tst_rate_bound_matches_closed_form(equilibrium):
    u = np.linspace(-0.3, 0, 3001)
    weight = np.exp(-tilted.compute_energy(u / 2**0.5, u / 2**0.5) / tilted.KT)
    exact = np.sqrt(tilted.KT / (2 * np.pi * tilted.MASS)) * weight[-1] / (weight.sum() * 1e-4)
    rate = ocx.tst_rate(equilibrium, U, 0.0, tilted.build_engine(), width=0.02, progress=False)
    for bound in (rate.upward, rate.downward):
        assert bound.value == pytest.approx(exact, abs=3.5 * bound.error)
        assert bound.error < 0.2 * exact
    assert rate.transmission is None


def test_tst_rate_matches_brute_force_for_good_and_poor_coordinates(
    equilibrium, shots, brute_force_rate
):
    good, poor = (
        ocx.tst_rate(
            equilibrium, cv, 0.0, tilted.build_engine(), width=0.02, shots=shots, progress=False
        )
        for cv in (U, X)
    )
    for rate in (good, poor):
        row = rate.to_frame().loc["upward"]
        error = np.hypot(row["rate_error"], brute_force_rate[1])
        assert row["rate"] == pytest.approx(brute_force_rate[0], abs=3 * error)
    assert poor.upward.value > 1.3 * good.upward.value
    assert poor.transmission.value < good.transmission.value < 1


def test_transmission_interval_holds_value_of_finished_shots(equilibrium, shots):
    engine = tilted.build_engine()
    crossings = measure_crossings(equilibrium.samples, U, 0.0, 0.02, engine, shots, progress=False)
    expected = compute_rate_from_crossings(equilibrium, crossings, "u").transmission.value
    outcome = np.where(np.arange(len(crossings.outcome)) % 3, crossings.outcome, np.nan)
    with pytest.warns(ocx.CommittorWarning, match="33% of the shots entered no state"):
        rate = compute_rate_from_crossings(equilibrium, replace(crossings, outcome=outcome), "u")
    assert rate.transmission.value < 0.8 * expected < expected < rate.transmission.interval[1]
    assert rate.to_frame().eval("rate_low < rate < rate_high < bound_high * 2").all()


def test_tst_rate_transmission_is_higher_along_learned_q(equilibrium, shots):
    features = [X, tilted.Projection("y", tilted.Y)]
    model = ocx.CommittorTrainer(features, "linear", progress=False).fit(shots, validate=False)
    options = {"engine": tilted.build_engine(), "shots": shots, "progress": False}
    along_q = ocx.tst_rate(equilibrium, model, 0.0, width=0.6, **options)
    along_x = ocx.tst_rate(equilibrium, X, 0.0, width=0.02, **options)
    assert along_q.name == "q"
    assert along_q.transmission.value > along_x.transmission.value + 0.15
    assert abs(ocx.free_energy(equilibrium, model).highest(-2, 2)) < 0.6


def test_map_shots_half_contour_matches_separatrix(equilibrium, shots):
    y = tilted.Projection("y", tilted.Y)
    shot_map = ocx.map_shots(shots, X, y)
    u = np.add.outer(*shot_map.grid) / 2**0.5
    assert np.nanmax(shot_map.committor[u < -0.01]) < 0.5 < np.nanmin(shot_map.committor[u > 0.01])
    ax = ocx.plot_surface(ocx.free_energy(equilibrium, X, y), shot_map)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x", "y")


def test_tst_rate_rejects_unrelated_shots_and_empty_slab(equilibrium):
    collector = ocx.CommittorCollector(tilted.build_engine(), tilted.build_states(), progress=False)
    unrelated_shots = collector.run(Frames(np.full((1, 1, 3), 0.001)), 2)
    with pytest.raises(ValueError, match="not in equilibrium"):
        ocx.tst_rate(equilibrium, U, 0.0, tilted.build_engine(), width=0.02, shots=unrelated_shots)
    with pytest.raises(ValueError, match="No sample lies within"):
        ocx.tst_rate(equilibrium, U, 5.0, tilted.build_engine(), width=0.02)
