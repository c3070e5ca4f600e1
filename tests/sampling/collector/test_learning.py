import numpy as np
import pytest

from ops_committor_xai import CommittorCollector, read_shots
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.sampling.collector.allocation import allocate_evenly, allocate_proportionally
from ops_committor_xai.sampling.collector.recorder import ShotRecorder
from ops_committor_xai.systems.toys import two_wells


@pytest.fixture(scope="module")
def toy():
    toy = two_wells(n_spectators=0)
    toy.engine.integ.__init__(dt=0.003, temperature=1.0, D=1.0)
    return toy


@pytest.fixture(scope="module")
def candidates():
    """Frames across the whole region between the states, so that most are uninformative."""
    return Frames(np.random.default_rng(0).uniform(-0.75, 0.75, (600, 1, 2)))


def make_collector(toy, path=None):
    return CommittorCollector(toy.engine, toy.states, path, seed=0)


@pytest.fixture(scope="module")
def learned(toy, candidates):
    return make_collector(toy).learn(candidates, shots=901)


def test_learn_spends_exact_budget_and_finds_exact_committor(toy, candidates, learned):
    assert (len(learned.shots.table), learned.stopped_by) == (901, "shots")
    assert learned.history.shots.tolist() == [300, 600, 900, 901]
    errors = learned.model.committor(candidates) - toy.compute_exact_committor(candidates.xyz)
    assert np.sqrt(np.mean(errors**2)) < 0.04
    assert abs(errors.mean()) < 0.025


def test_learn_allocates_to_barrier_and_fixes_held_out_set(toy, candidates, learned):
    def compute_barrier_fraction(result):
        shots, trained = result.shots, ~result.held_out
        near = np.abs(shots.coordinates[:, 0, 0]) < 0.3
        return shots.counts[trained & near].sum() / shots.counts[trained].sum()

    even = make_collector(toy).learn(candidates, shots=901, choose=False)
    assert compute_barrier_fraction(learned) > compute_barrier_fraction(even) + 0.2
    adaptive_shots, uniform_shots = (
        r.shots.table[r.held_out[r.shots.table.configuration]] for r in (learned, even)
    )
    assert adaptive_shots.seed.tolist() == uniform_shots.seed.tolist()
    assert (adaptive_shots.pair == -1).all()
    assert (learned.model.find_training_rows(learned.shots.frames)[learned.held_out] == -1).all()


def test_learn_stops_at_target_error_or_timeout(toy, candidates):
    reached = make_collector(toy).learn(candidates, shots=100_000, target_error=0.2)
    assert reached.stopped_by == "target_error"
    assert reached.error.value < 0.2
    assert len(reached.shots.table) < 2000
    with pytest.raises(ValueError, match="Too few shots"):
        make_collector(toy).learn(candidates, hours=1e-12)
    with pytest.raises(ValueError, match="Pass a budget"):
        make_collector(toy).learn(candidates, target_error=0.1)
    with pytest.raises(ValueError, match="Only 30 frames"):
        make_collector(toy).learn(candidates[:30], shots=100)


def run_until_interrupt(call, monkeypatch, task_count):
    """Run ``call``, and interrupt it after it has recorded ``task_count`` tasks."""
    record, calls = ShotRecorder.record_shots, iter(range(task_count, -1, -1))

    def record_or_stop(recorder, *arguments):
        if not next(calls):
            raise KeyboardInterrupt
        record(recorder, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ShotRecorder, "record_shots", record_or_stop)
        call()


def test_learn_resumes_interrupted_batch(toy, candidates, learned, tmp_path, monkeypatch):
    path = tmp_path / "a.shots"
    run_until_interrupt(
        lambda: make_collector(toy, path).learn(candidates, shots=901), monkeypatch, task_count=2
    )
    assert 0 < len(read_shots(path).table) < 300
    assert (
        make_collector(toy, path)
        .learn(candidates, shots=901)
        .shots.table.equals(learned.shots.table)
    )


def test_aimless_stays_near_barrier(wells, tmp_path, monkeypatch):
    path, starts = (
        tmp_path / "a.shots",
        wells.build_snapshots([[0.2, y] for y in (-0.5, 0, 0.5, 1)]),
    )
    run_until_interrupt(
        lambda: make_collector(wells, path).aimless(starts, 300), monkeypatch, task_count=10
    )
    shots = make_collector(wells, path).aimless(starts, 300)
    assert shots.pairs.sum() == 150
    assert len(shots) > 30
    assert len(np.unique(shots.blocks)) >= 4
    assert np.abs(shots.coordinates[:, 0, 0]).mean() < 0.25
    assert 0.3 < shots.counts[:, 1].sum() / 300 < 0.7


def test_aimless_warns_if_no_chain_moves(wells):
    with pytest.warns(UserWarning, match="No chain has moved"):
        make_collector(wells).aimless(wells.build_snapshots([[0.7, 0]]), 6)


@pytest.mark.parametrize("seed", range(20))
def test_allocation_sums_to_total_and_is_balanced(seed):
    rng = np.random.default_rng(seed)
    completed_counts, n = rng.integers(9, size=rng.integers(1, 30)), int(rng.integers(100))
    added = allocate_evenly(completed_counts, n)
    assert added.sum() == n
    assert ((completed_counts + added)[added > 0] <= (completed_counts + added).min() + 1).all()
    weights = rng.random(len(completed_counts))
    allocation = allocate_proportionally(weights, n, rng)
    assert allocation.sum() == n
    assert np.abs(allocation - n * weights / weights.sum()).max() < 1
