"""TS-DAR's states and candidates in real OPS sampling."""

import numpy as np
import openpathsampling as paths
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.systems.system import System
from ops_committor_xai.systems.toys import two_wells


@pytest.fixture(scope="module")
def toy():
    return two_wells(barrier=3.0, n_spectators=0)


@pytest.fixture(scope="module")
def data(toy):
    """Simulate 40 walkers on the toy's potential, vectorized."""
    generator = np.random.default_rng(0)
    position = np.stack([generator.choice([-1.0, 1.0], 40), np.zeros(40)], axis=1)
    steps = []
    for _ in range(4000):
        x, y = position.T
        gradient = np.stack([12 * x * (x * x - 1), 2 * y], axis=1)
        position = position - 0.004 * gradient + np.sqrt(0.008) * generator.normal(size=(40, 2))
        steps.append(position)
    trajectories = np.array(steps[::4]).swapaxes(0, 1)[:, :, None]
    return ocx.read_trajectories(
        [Frames(w, None, toy.topology) for w in trajectories], progress=False
    )


@pytest.fixture(scope="module")
def model(data):
    return ocx.TSDARTrainer(2, lag=5, progress=False).fit(data)


def test_to_cv_supports_every_output(model, data, toy):
    snapshots = paths.Trajectory(toy.build_snapshots(data.x[:3]))
    for output in model.cv_outputs:
        expected = getattr(model, output)(data.x[:3])
        np.testing.assert_allclose(model.to_cv(output, output)(snapshots), expected, atol=1e-5)
    assert model.to_cv("score")(snapshots[0]) == pytest.approx(
        model.ood_score(snapshots)[0], abs=1e-5
    )


def test_volumes_contain_requested_fraction_and_exclude_barrier(model, data, toy):
    points = data.x[::40]
    cores = model.volumes(0.7)
    inside = np.array(
        [[core(snapshot) for core in cores] for snapshot in toy.build_snapshots(points)]
    )
    assert inside.sum(axis=1).max() == 1
    assert inside.any(axis=1).mean() == pytest.approx(0.7, abs=0.06)
    assert np.abs(points[inside.any(axis=1), 0]).min() > 0.5


def test_check_candidates_confirms_only_transition_states(model, data, toy):
    rows = [*model.transition_states(data, n=4).index, *np.argsort(model.ood_score(data))[:2]]
    frames = data.frames(rows)
    collector = ocx.CommittorCollector(toy.engine, model.volumes(), seed=0, progress=False)
    check = ocx.check_candidates(collector.run(frames, 40))
    assert np.abs(toy.compute_exact_committor(frames.xyz[:4]) - 0.5).max() < 0.15
    assert check.table["confirmed"][:4].sum() >= 3
    assert not check.table["confirmed"][4:].any()
    assert f"{check.n_confirmed} of 6 candidates" in repr(check)


def test_volumes_define_storable_tps_campaign(model, toy, tmp_path):
    assert len(model.tps_network().sampling_ensembles) == 1
    system = System(toy.engine, tuple(model.volumes()), toy.snapshot, 1.0)
    system.run_tps(tmp_path / "tps.nc", 3, seed=0, progress=False)
    shots = ocx.read_shots(tmp_path / "tps.nc")
    assert shots.state_names == ("S0", "S1")
    assert shots.counts.sum() >= 3
