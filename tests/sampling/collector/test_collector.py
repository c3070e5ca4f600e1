import io
from dataclasses import replace

import mdtraj as md
import numpy as np
import openpathsampling as paths
import pandas as pd
import pytest
from openmm import unit
from scipy import stats

from ops_committor_xai import CommittorCollector, read_shots
from ops_committor_xai.frames.frames import Frames, as_frames
from ops_committor_xai.systems.toys import two_wells
from ops_committor_xai.utils.progress import CommittorWarning
from ops_committor_xai.utils.seeding import seed_ops


def make_collector(system, *args, **options):
    return CommittorCollector(system.engine, system.states, *args, **{"seed": 0, **options})


def test_run_matches_committor_simulation(peptide, peptide_frames):
    steps = []
    stock_simulation = paths.CommittorSimulation(
        None, peptide.engine, list(peptide.states), peptide.randomizer, peptide_frames[:1], 1
    )
    stock_simulation.output_stream = io.StringIO()
    stock_simulation.attach_hook(lambda results, **_: steps.append(results), hook_for="after_step")
    with seed_ops(0):
        stock_simulation.run(80)
    trials = [step.change.canonical.trials[0].trajectory for step in steps]
    count_in_b = sum(peptide.states[1](trial[-1]) for trial in trials)

    shots = make_collector(peptide).run(peptide_frames[:1], 500)
    assert stats.fisher_exact([shots.counts[0], [80 - count_in_b, count_in_b]]).pvalue > 1e-3
    assert stats.mannwhitneyu(shots.table.length, [len(t) - 1 for t in trials]).pvalue > 1e-3


def test_run_matches_exact_overdamped_committor():
    toy = two_wells(n_spectators=0)
    points = np.array([[-0.12, 0.0], [0.0, 0.3], [0.15, -0.2]])
    shots = make_collector(toy).run(toy.build_snapshots(points), 200)
    for n_b, exact in zip(shots.counts[:, 1], toy.compute_exact_committor(points), strict=True):
        assert stats.binomtest(n_b, 200, exact).pvalue > 1e-3


def test_seed_reproduces_run_and_preserves_global_state(peptide, peptide_frames, wells):
    before = np.random.get_state()[1].copy(), peptide.engine.current_snapshot
    for system, frames in ((peptide, peptide_frames), (wells, [wells.snapshot])):
        first, repeated, other = (
            make_collector(system, seed=s).run(frames, 25).table for s in (3, 3, 4)
        )
        pd.testing.assert_frame_equal(first, repeated)
        assert not first.length.equals(other.length)
    assert (np.random.get_state()[1] == before[0]).all()
    assert peptide.engine.current_snapshot is before[1]


def test_run_orders_result_by_frames_and_counts_stored_shots(wells, well_frames, tmp_path):
    path = tmp_path / "wells.shots"
    first = make_collector(wells, path).run(well_frames[:3], 3)
    frames = [well_frames[3], well_frames[1], well_frames[3]]
    second = make_collector(wells, path).run(frames, 5)
    assert second.coordinates.tolist() == as_frames(frames[:2]).xyz.tolist()
    assert second.counts.sum(axis=1).tolist() == [5, 5]
    assert first.table.seed.isin(second.table.seed).sum() == 3
    assert read_shots(path).counts.sum(axis=1).tolist() == [3, 5, 3, 5]


def test_run_without_file_makes_new_shots_per_call(wells, well_frames):
    collector = make_collector(wells)
    assert (collector.run(well_frames, 2) + collector.run(well_frames, 2)).n_shots == 16


def test_paired_shots_are_anticorrelated(peptide, peptide_frames):
    shots = make_collector(peptide).run(peptide_frames[:1], 201, pairs=True)
    p = shots.counts[0, 1] / 201
    assert shots.pairs.sum() == 100
    assert shots.pairs[0, 0, 1] + shots.pairs[0, 1, 0] > 100 * 2 * p * (1 - p) + 10


def test_composite_volumes_match_equivalent_ranges(peptide, peptide_frames):
    atoms, edge = [[4, 6, 8, 14]], np.radians(30)
    by_snapshot = paths.FunctionCV("f", lambda s: md.compute_dihedrals(s.md, atoms)[0, 0])
    in_degrees = paths.MDTrajFunctionCV(
        "d", lambda t: np.degrees(md.compute_dihedrals(t, atoms)), peptide.topology
    )

    class Positive(paths.Volume):
        def __call__(self, snapshot):
            return peptide.phi(snapshot) > 0

    wrapped = paths.PeriodicCVDefinedVolume(in_degrees, 180, 300, 0, 360)
    state_a = wrapped | paths.CVDefinedVolume(by_snapshot, -2.0, -edge)
    state_b = Positive() - ~paths.CVDefinedVolume(by_snapshot, edge, np.radians(130))
    composite_system = replace(peptide, states=(state_a.named("A"), state_b.named("B")))
    plain = make_collector(peptide).run(peptide_frames, 4).table
    pd.testing.assert_frame_equal(
        make_collector(composite_system).run(peptide_frames, 4).table, plain
    )


def test_run_supports_velocity_dependent_states(peptide, peptide_frames):
    speed = paths.FunctionCV("v", lambda s: s.velocities[0][0] / (unit.nanometer / unit.picosecond))
    states = [paths.CVDefinedVolume(speed, -99, -1e-9), paths.CVDefinedVolume(speed, 1e-9, 99)]
    shots = CommittorCollector(peptide.engine, states, seed=0).run(peptide_frames, 8)
    assert (shots.table.length == 1).all()
    assert (shots.counts.sum(axis=0) > 2).all()


def test_run_skips_dynamics_for_frame_inside_state(wells):
    shots = make_collector(wells).run(wells.build_snapshots([[1.0, 0.0]]), 3)
    assert shots.counts.tolist() == [[0, 3]]
    assert "inside a state" in shots.notes[0]


def test_run_records_uncommitted_shots(wells):
    with pytest.warns(CommittorWarning, match="entered no state"):
        shots = make_collector(wells, max_length=7).run([wells.snapshot], 40)
    stopped = shots.table[shots.table.outcome == "uncommitted"]
    assert 0 < len(stopped) == shots.uncommitted.sum() < 40
    assert (stopped.length == 7).all()


@pytest.mark.filterwarnings("ignore:.*entered no state")
@pytest.mark.parametrize("platform", ["Reference", "CPU"])
def test_run_records_unstable_shots_and_continues(peptide, peptide_frames, platform):
    xyz = as_frames(peptide_frames).xyz.copy()
    xyz[1, 18] = xyz[1, 1] + 0.01
    shots = make_collector(peptide, platform=platform).run(Frames(xyz), 3)
    assert shots.uncommitted.tolist() == [0, 3, 0]
    assert (shots.table.outcome == "failed").sum() == 3


def test_run_stops_above_max_failures_and_reports_cause(peptide, wells, tmp_path):
    with pytest.raises(RuntimeError, match="never committed to a state in 1 frames"):
        make_collector(wells, tmp_path / "a.shots", max_length=1).run([wells.snapshot], 10_000)
    assert 20 <= len(read_shots(tmp_path / "a.shots").table) < 1000
    with pytest.raises(RuntimeError, match="shots were numerically unstable"):
        make_collector(peptide).run(Frames(3 * peptide.snapshot.xyz[None]), 10_000)


@pytest.mark.filterwarnings("ignore:.*entered no state")
@pytest.mark.parametrize("name", ["peptide", "wells"])
def test_stored_steps_match_shooting_point_analysis(name, request, tmp_path):
    system, path = request.getfixturevalue(name), str(tmp_path / "whole.nc")
    storage = paths.Storage(path, "w", template=system.snapshot)
    options = {"max_length": 7, "fixed_length": True, "storage": storage}
    shots = make_collector(system, **options).run([system.snapshot], 12)
    storage.close()
    assert 0 < shots.uncommitted.sum() < 12

    storage = paths.Storage(path, "r")
    states = [storage.volumes[state] for state in "AB"]
    (state_counts,) = paths.ShootingPointAnalysis(storage.steps, states).values()
    assert [state_counts[state] for state in states] == shots.counts[0].tolist()
    changes = [step.change for step in storage.steps]
    trajectories = [getattr(c.details, "full_trajectory", c.trials[0].trajectory) for c in changes]
    assert [len(trajectory) for trajectory in trajectories] == [8] * 12
    storage.close()
    assert read_shots([path, shots], system.states).counts.tolist() == shots.counts.tolist()


def test_max_length_accepts_time(peptide):
    assert make_collector(peptide, max_length=1 * unit.picosecond).config.max_length == 50


def test_collector_rejects_invalid_input(peptide, wells):
    with pytest.raises(ValueError, match="do not match the engine's topology"):
        make_collector(peptide).run([wells.snapshot], 1)
    with pytest.raises(ValueError, match="no platform 'Abacus'"):
        make_collector(peptide, platform="Abacus").run([peptide.snapshot], 1)
    with pytest.raises(ValueError, match="no frames"):
        make_collector(wells).run([], 1)
    with pytest.raises(ValueError, match="n_shots must be a positive integer"):
        make_collector(wells).run([wells.snapshot], 2.5)
    with pytest.raises(ValueError, match="Frame 0 has coordinates that are not finite"):
        make_collector(wells).run(wells.build_snapshots([[np.nan, 0]]), 1)
    with pytest.raises(ValueError, match="two or more OPS volumes"):
        CommittorCollector(wells.engine, wells.states[0])
    everywhere = paths.CVDefinedVolume(wells.states[0].collectivevariable, -9, 9).named("all")
    with pytest.raises(ValueError, match="lies in both B and all"):
        CommittorCollector(wells.engine, [wells.states[1], everywhere]).run(
            wells.build_snapshots([[1, 0]]), 1
        )


def test_run_trims_simstore_cv_cache(wells, monkeypatch):
    from openpathsampling.experimental.storage.collective_variables import CollectiveVariable

    monkeypatch.setattr("ops_committor_xai.sampling.collector.locator._MAX_CACHED_VALUES", 5)
    x = CollectiveVariable(lambda snapshot: snapshot.xyz[0][0]).named("x")
    states = [paths.CVDefinedVolume(x, -9, -0.8), paths.CVDefinedVolume(x, 0.8, 9)]
    collector = CommittorCollector(wells.engine, states, seed=0)
    lengths = [collector.run([wells.snapshot], 1).table.length[0] for _ in range(5)]
    assert len(x.local_cache) == lengths[-1]
