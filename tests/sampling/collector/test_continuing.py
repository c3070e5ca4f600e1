import numpy as np
import openpathsampling as paths
import pytest
from openpathsampling.engines import toy
from scipy import stats

from ops_committor_xai import CommittorCollector, read_shots
from ops_committor_xai.io.shot_file import MAGIC
from ops_committor_xai.utils.journal import Journal, read_records

pytestmark = pytest.mark.filterwarnings("ignore:.*entered no state")


def build_free_particle(integrator):
    """Free motion from 0, with A at -0.3 and B at 0.7."""
    topology = toy.Topology(1, [1.0], toy.LinearSlope(np.zeros(1), 0.0))
    engine = toy.Engine({"integ": integrator, "n_steps_per_frame": 1}, topology)
    x = paths.CoordinateFunctionCV("x", lambda snapshot: snapshot.xyz[0][0])
    states = [paths.CVDefinedVolume(x, -np.inf, -0.3), paths.CVDefinedVolume(x, 0.7, np.inf)]
    start = toy.Snapshot(coordinates=np.zeros((1, 1)), velocities=np.zeros((1, 1)), engine=engine)
    return engine, states, [start]


def remove_checkpoints(path):
    records = [record for record in read_records(path, MAGIC) if record[0] != b"CAPS"]
    path.unlink()
    journal = Journal(path, MAGIC)
    for record in records:
        journal.append(*record)
    journal.close()


def test_continued_diffusion_matches_closed_form(tmp_path):
    integrator = toy.integrators.OverdampedLangevinIntegrator(dt=0.005, temperature=1.0, D=1.0)
    engine, states, start = build_free_particle(integrator)
    options = {"path": tmp_path / "a.shots", "max_failures": 1, "seed": 0}
    capped = CommittorCollector(engine, states, max_length=12, **options).run(start, 600)
    shots = CommittorCollector(engine, states, max_length=2000, **options).run(start, 600)
    # Discrete steps of width 0.1 move each boundary outward by 0.5826 widths.
    expected = (0.3 + 0.058) / (1 + 2 * 0.058)
    assert stats.binomtest(capped.counts[0, 1], capped.n_shots, expected).pvalue < 1e-6
    assert shots.n_shots == len(shots.table) == 600
    assert stats.binomtest(shots.counts[0, 1], 600, expected).pvalue > 0.01
    was_committed = capped.outcomes >= 0
    assert shots.table[was_committed].equals(capped.table[was_committed])
    assert read_shots(tmp_path / "a.shots").table.equals(shots.table)
    assert (capped + shots).table[["outcome", "length"]].equals(shots.table[["outcome", "length"]])


def test_default_limit_is_raised_while_many_shots_reach_it():
    integrator = toy.integrators.OverdampedLangevinIntegrator(dt=0.005, temperature=1.0, D=1.0)
    engine, states, start = build_free_particle(integrator)
    engine.options["n_frames_max"] = 30
    shots = CommittorCollector(engine, states, seed=0).run(start, 200)
    assert (shots.table["length"] > 30).mean() > 0.2
    assert shots.uncommitted.sum() <= 4
    assert not shots.notes


def test_continued_deterministic_shots_equal_uncapped_shots():
    engine, states, start = build_free_particle(toy.LeapfrogVerletIntegrator(0.1))
    options = {"temperature": 1, "max_failures": 1, "seed": 0}
    collector = CommittorCollector(engine, states, max_length=3, **options)
    assert collector.run(start, 30, pairs=True).uncommitted.sum() > 10
    collector.continue_capped_shots(6)
    expected = CommittorCollector(engine, states, max_length=50, **options).run(
        start, 30, pairs=True
    )
    assert collector.continue_capped_shots(50).table.equals(expected.table)


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_continued_openmm_shots_have_uncapped_lengths(
    peptide, peptide_frames, tmp_path, has_checkpoints
):
    path, frames = tmp_path / "a.shots", peptide_frames[:1]
    expected = CommittorCollector(peptide.engine, peptide.states, seed=1).run(frames, 300)
    cap = int(expected.table["length"].median())
    options = {"max_length": cap, "max_failures": 1, "seed": 0}
    capped = CommittorCollector(peptide.engine, peptide.states, path, **options).run(frames, 300)
    if not has_checkpoints:
        remove_checkpoints(path)
    shots = CommittorCollector(peptide.engine, peptide.states, path).continue_capped_shots(5000)
    assert capped.uncommitted.sum() > 75
    assert shots.n_shots >= 299
    assert (shots.table["length"][(capped.outcomes < 0) & (shots.outcomes >= 0)] > cap).all()
    assert stats.mannwhitneyu(shots.table["length"], expected.table["length"]).pvalue > 1e-3
    assert stats.fisher_exact([shots.counts[0], expected.counts[0]]).pvalue > 1e-3


def test_storage_counts_a_continued_shot_once(wells, well_frames, tmp_path):
    storage = paths.Storage(str(tmp_path / "shots.nc"), "w", template=wells.snapshot)
    options = {"max_length": 3, "max_failures": 1, "storage": storage, "seed": 0}
    collector = CommittorCollector(wells.engine, wells.states, **options)
    assert collector.run(well_frames, 2).uncommitted.sum() > 0
    expected = collector.continue_capped_shots(5000)
    storage.close()
    shots = read_shots(tmp_path / "shots.nc", states=wells.states)
    assert len(shots.table) == shots.n_shots == 8
    assert sorted(shots.table["length"]) == sorted(expected.table["length"])
    (tmp_path / "shots.nc").unlink()


def test_learn_trains_on_state_frames(wells):
    frames = wells.build_snapshots([[x, 0.0] for x in np.linspace(-0.3, 0.3, 120)])
    result = CommittorCollector(wells.engine, wells.states, seed=0).learn(frames, shots=300)
    assert set(result.model.state_samples.labels) == {0, 1}
    is_in_b = result.model.committor(result.shots.state_frames) > 0.5
    np.testing.assert_array_equal(is_in_b, result.shots.state_labels)


def test_continue_capped_shots_requires_shots(wells, tmp_path):
    collector = CommittorCollector(wells.engine, wells.states, tmp_path / "a.shots")
    with pytest.raises(ValueError, match="no shots to continue"):
        collector.continue_capped_shots(10)


def test_state_frames_cover_both_states_within_a_tenth_of_the_dynamics(
    wells, well_frames, tmp_path, monkeypatch
):
    frame_count, generate = 0, toy.Engine.generate_next_frame

    def count_frame(engine):
        nonlocal frame_count
        frame_count += 1
        return generate(engine)

    monkeypatch.setattr(toy.Engine, "generate_next_frame", count_frame)
    collector = CommittorCollector(wells.engine, wells.states, tmp_path / "a.shots", seed=0)
    collector.run(well_frames, 50)
    shots = collector.run(well_frames, 100)
    assert 0.08 < frame_count / shots.table["length"].sum() - 1 <= 0.1
    snapshots = shots.state_frames.to_snapshots()
    assert all(wells.states[i](s) for i, s in zip(shots.state_labels, snapshots, strict=True))
    for label in (0, 1):
        # The minima are at |x| = 1: frames lie on both sides of them, not only at the boundary.
        depths = np.abs(shots.state_frames.xyz[shots.state_labels == label, 0, 0])
        assert len(depths) > 50
        assert 0.25 < np.mean(depths > 1) < 0.75
    merged = read_shots(tmp_path / "a.shots").with_state_order(["B", "A"]) + shots
    np.testing.assert_array_equal(merged.state_labels, 1 - shots.state_labels)
    np.testing.assert_array_equal(merged.state_frames.xyz, shots.state_frames.xyz)


def test_state_fraction_zero_runs_only_shots(wells, well_frames):
    collector = CommittorCollector(wells.engine, wells.states, state_fraction=0, seed=0)
    assert collector.run(well_frames, 20).state_frames is None
