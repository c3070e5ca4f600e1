"""Each defect of the sampling prevents a finite interval, and its message names the fix."""

from dataclasses import replace

import numpy as np
import pytest

import ops_committor_xai as ocx
from benchmarks.reference.rate_toys import CompiledSampler, RateToy, X
from ops_committor_xai.data.excursions import FREE
from ops_committor_xai.utils.progress import CommittorWarning


def sample(system, n_shots, first_path=None, coordinate=X, **options):
    sampler = CompiledSampler(system, coordinate=coordinate, seed=0, **options)
    with pytest.warns(CommittorWarning):
        return sampler.run(first_path or system.build_path(), n_shots)


def get_message(paths, kind):
    with pytest.warns(CommittorWarning, match="not reliable"):
        rate = paths.get_rate("A", "B")
    assert (rate.error, rate.interval) == (np.inf, (0, np.inf))
    assert np.isinf(paths.to_frame()["error"]).all()
    assert "NOT RELIABLE" in repr(paths)
    return {problem.kind: problem.message for problem in paths.problems}[kind]


def test_missing_windows_are_reported_as_gap():
    system = RateToy(barrier=16.0, friction=5.0)
    excursions = (
        CompiledSampler(system, coordinate=X, seed=0).run(system.build_path(), 2000)._excursions
    )
    peaks = excursions.compute_peaks(0)
    is_kept = (excursions.rows["ensemble"] == FREE) | (peaks > -0.2)
    for ensemble in np.unique(excursions.rows["ensemble"][~is_kept]):
        is_member = excursions.rows["ensemble"] == ensemble
        is_kept[is_member] = is_kept[is_member].mean() > 0.8
    paths = ocx.ReweightedPaths(
        replace(excursions, rows=excursions.rows[is_kept], sums=excursions.sums[is_kept])
    )
    assert "from A have a gap at q = -0." in get_message(paths, "gap")
    assert np.isfinite(paths.get_rate("A", "B", force=True).error)


def test_state_that_is_seldom_left_is_reported():
    paths = sample(RateToy(barrier=16.0, boundary=0.4, friction=5.0), 600)
    assert "smaller core" in get_message(paths, "few exits")


def test_intermediate_is_reported_as_third_basin():
    paths = sample(RateToy(barrier=5.0, trap=6.0, friction=5.0), 400)
    message = get_message(paths, "third basin")
    assert float(message.partition("x = ")[2].partition(". ")[0]) == pytest.approx(0, abs=0.1)


def test_paths_beyond_max_length_are_reported():
    paths = sample(RateToy(barrier=5.0), 600, max_length=110)
    assert "raise max_length=" in get_message(paths, "third basin")


def test_run_stops_when_most_shots_reach_no_state():
    system = RateToy(barrier=5.0)
    sampler = CompiledSampler(system, coordinate=X, max_length=5, seed=0)
    with pytest.raises(RuntimeError, match=r"reached no state.*max_length="):
        sampler.run(system.build_path(), 1000)


def test_replica_that_never_exchanges_is_reported_as_trapped(tilted_run):
    excursions = tilted_run[1]._excursions
    rows = excursions.rows.copy()
    rows["lineage"][(rows["chain"] == 2) & (rows["ensemble"] == rows["ensemble"].max() - 4)] = 7
    paths = ocx.ReweightedPaths(replace(excursions, rows=rows))
    assert "Chain 2 is trapped near q = " in get_message(paths, "trapped chain")


def test_chain_with_another_rate_is_reported(tilted_run):
    excursions = tilted_run[1]._excursions
    is_lost = excursions.is_transition & (excursions.rows["chain"] == 1)
    rows = excursions.rows.copy()
    rows["end"][is_lost] = rows["start"][is_lost]
    paths = ocx.ReweightedPaths(replace(excursions, rows=rows))
    assert "different channels" in get_message(paths, "chains disagree")


def test_frames_that_skip_the_barrier_are_reported():
    paths = sample(RateToy(barrier=4.0, steps_per_frame=400), 500)
    assert "n_steps_per_frame" in get_message(paths, "coarse frames")


def test_tiny_budget_is_reported():
    assert "n_shots=" in get_message(sample(RateToy(), 60), "few transitions")
