"""Transition paths, their weights, and the objects that continue a campaign."""

from collections import Counter

import numpy as np
import openpathsampling as paths
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.io.ops.opening import open_ops
from ops_committor_xai.io.ops.trajectories import iter_trajectory_frames
from ops_committor_xai.utils.units import strip_units
from tests.io.conftest import read_engine_log


@pytest.mark.parametrize("name", ["tps.nc", "one_way.nc", "alanine.nc", "tis.nc"])
def test_read_paths_matches_stock_ops(get_campaign, name, monkeypatch):
    monkeypatch.setattr("ops_committor_xai.frames.frames.ATOMS_PER_CHUNK", 50)
    actual = ocx.read_paths(get_campaign(name))
    read = Counter()
    for frames, weight in zip(actual, actual.weights, strict=True):
        read[frames.xyz.tobytes()] += weight
    with open_ops(get_campaign(name)) as file:
        n_stored = sum(
            1 for _ in iter_trajectory_frames(file, [*file.read_rows("trajectories", [])])
        )

    storage = paths.Storage(str(get_campaign(name)), "r")
    final = storage.networks[0].final_states[0]
    current = (sample.trajectory for step in storage.steps for sample in step.active)
    stock = Counter(path.xyz.astype("f4").tobytes() for path in current if final(path[-1]))
    assert n_stored == len(storage.trajectories)
    storage.close()
    assert read == stock


@pytest.mark.parametrize("name", ["tps.db", "one_way.db"])
def test_path_weights_give_mean_length_of_run(get_campaign, name):
    actual = ocx.read_paths(get_campaign(name))
    lengths = [7] + [step["active"][0] for step in read_engine_log(get_campaign(name))]
    assert np.average(actual.lengths, weights=actual.weights) == pytest.approx(np.mean(lengths))
    assert len(actual[-1]) == lengths[-1]


@pytest.mark.parametrize("name", ["one_way.db", "tps.db"])
def test_sample_draws_distinct_interior_frames(get_campaign, name):
    actual = ocx.read_paths(get_campaign(name))
    interior_keys = {key for frames in actual for key in frames[1:-1].compute_fingerprints()}
    assert sorted(actual.sample(10_000).frames.compute_fingerprints()) == sorted(interior_keys)
    sample = actual.sample(5, seed=1)
    assert (sample.frames.xyz == actual.sample(5, seed=1).frames.xyz).all()
    for key, path in zip(sample.frames.compute_fingerprints(), sample.source_path, strict=True):
        assert key in actual[actual.ids.tolist().index(path)].compute_fingerprints()


def test_read_paths_rejects_committor_run(get_campaign):
    with pytest.raises(ValueError, match="no transition paths"):
        ocx.read_paths(get_campaign("committor.db"))


def test_load_setup_matches_stock_ops(get_campaign):
    setup = ocx.load_setup(get_campaign("alanine.nc"))
    storage = paths.Storage(str(get_campaign("alanine.nc")), "r")
    last = storage.steps[-1]
    assert (setup.step, setup.state_names) == (last.mccycle, ("A", "B"))
    assert setup.network.__uuid__ == storage.networks[0].__uuid__
    assert setup.engine.to_dict()["system_xml"] == storage.engines["engine"].to_dict()["system_xml"]
    for actual, stock in zip(setup.active[0].trajectory, last.active[0].trajectory, strict=True):
        assert actual.__uuid__ == stock.__uuid__
        assert np.array_equal(actual.xyz, stock.xyz)
        assert np.array_equal(actual.velocities._value, stock.velocities._value)
    storage.close()


@pytest.mark.parametrize("name", ["alanine.db", "tis.db"])
def test_load_setup_runs_simstore_objects_without_patching_ops(get_campaign, name):
    stock = paths.TPSNetwork.from_dict
    setup = ocx.load_setup(get_campaign(name), trust=name == "tis.db")
    setup.active.sanity_check()
    assert [len(s.trajectory) for s in setup.active] == read_engine_log(get_campaign(name))[-1][
        "active"
    ]
    start = setup.randomizer(setup.active[0].trajectory[1])
    outside = paths.AllOutXEnsemble(paths.join_volumes(setup.states))
    end = setup.engine.generate(start, [outside.can_append])[-1]
    assert sum(state(end) for state in setup.states) == 1
    assert paths.TPSNetwork.from_dict == stock


@pytest.mark.parametrize("name", ["tps", "alanine"])
def test_read_snapshots_gives_equal_velocities_in_both_formats(get_campaign, name):
    """The same seed makes the same campaign, whose backward halves are stored reversed."""
    velocities = []
    for suffix in (".nc", ".db"):
        with open_ops(get_campaign(name + suffix)) as file:
            trajectories = [
                file.parse_references(ids)
                for (ids,) in file.read_rows("trajectories", ["snapshots"]).values()
            ]
            velocities.append(
                {file.read_snapshots(ids).velocities.tobytes() for ids in trajectories}
            )
    assert velocities[0] == velocities[1]


def test_read_paths_allows_reopening_during_iteration(get_campaign):
    """Two netCDF handles on one file crash the process once either is closed."""
    file = get_campaign("tps.nc")
    x = ocx.read_shots(file).featurize(["x"]).features
    storage = paths.Storage(str(file), "r")
    for close_storage in (True, False):
        for frames in ocx.read_paths(file):
            assert np.allclose(x.compute(frames)[:, 0], frames.xyz[:, 0, 0])
        if close_storage:
            storage.close()


@pytest.mark.parametrize("name", ["tps.nc", "alanine.nc"])
def test_to_trajectory_equals_stock_trajectory_and_starts_sampling(get_campaign, name, tmp_path):
    file = get_campaign(name)
    transition_paths, setup = ocx.read_paths(file, trust=True), ocx.load_setup(file, trust=True)
    trajectory = transition_paths.to_trajectory(-1, setup.engine)
    storage = paths.Storage(str(file), "r")
    expected = storage.steps[-1].active[0].trajectory
    for actual, stored in zip(trajectory, expected, strict=True):
        for field in ("coordinates", "velocities"):
            assert np.allclose(*(strip_units(getattr(s, field)) for s in (actual, stored)))
    storage.close()

    if hasattr(setup.engine, "system"):
        setup.engine.initialize("Reference")
    without_engine = transition_paths.to_trajectory(-1)
    assert len(setup.engine.generate(without_engine[1], [lambda t, trusted=False: len(t) < 3])) == 3
    scheme = paths.OneWayShootingMoveScheme(setup.network, engine=setup.engine)
    output = paths.Storage(str(tmp_path / "continued.nc"), "w", template=trajectory[0])
    sampler = paths.PathSampling(
        output, scheme, scheme.initial_conditions_from_trajectories(trajectory)
    )
    sampler.allow_refresh = False
    sampler.run(2)
    assert len(output.steps) == 3
    output.close()


@pytest.mark.parametrize("name", ["tps.db", "alanine.db"])
def test_to_trajectory_from_simstore_is_in_path_ensemble(get_campaign, name):
    setup = ocx.load_setup(get_campaign(name), trust=True)
    trajectory = ocx.read_paths(get_campaign(name), trust=True).to_trajectory(0, setup.engine)
    assert setup.network.sampling_ensembles[0](trajectory)
    assert np.any(strip_units(trajectory[1].velocities))
