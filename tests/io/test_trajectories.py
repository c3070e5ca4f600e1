import numpy as np
import openpathsampling as paths
import pandas as pd
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.frames import frames as frames_module
from ops_committor_xai.frames.frames import as_frames


def read_quietly(*arguments, **options):
    return ocx.read_trajectories(*arguments, progress=False, **options)


@pytest.fixture(scope="module")
def trajectories(planted):
    return [planted.trajectory[:23], planted.trajectory[23:40]]


@pytest.fixture(scope="module")
def features(trajectories):
    return ocx.Features([ocx.DistancesCV("d", trajectories[0].topology, [(0, 200), (5, 400)])])


@pytest.mark.parametrize("suffix", ["dcd", "nc"])
def test_read_trajectories_streams_files_like_frames_in_memory(
    trajectories, features, tmp_path, monkeypatch, suffix
):
    monkeypatch.setattr(frames_module, "ATOMS_PER_CHUNK", 4 * trajectories[0].n_atoms)
    files = [tmp_path / f"{i}.{suffix}" for i in range(2)]
    for trajectory, file in zip(trajectories, files, strict=True):
        trajectory.save(str(file))
    data = read_quietly(files, features, top=trajectories[0].topology, stride=2)
    assert data.lengths.tolist() == [12, 9]
    expected = np.concatenate([features.compute(trajectory[::2]) for trajectory in trajectories])
    np.testing.assert_allclose(data.x, expected, atol=1e-5)
    assert data.locate_rows(np.array([14, 3])).to_numpy().tolist() == [[1, 4], [0, 6]]
    expected = [trajectories[1].xyz[4], trajectories[0].xyz[6]]
    np.testing.assert_allclose(data.frames([14, 3]).xyz, expected, atol=1e-5)


def test_read_trajectories_reads_ops_trajectories_and_storage(
    trajectories, features, tmp_path, monkeypatch
):
    monkeypatch.setattr(frames_module, "ATOMS_PER_CHUNK", 2 * trajectories[0].n_atoms)
    stored = [
        paths.Trajectory(as_frames(trajectory[:5]).to_snapshots()) for trajectory in trajectories
    ]
    expected = np.concatenate([features.compute(trajectory[:5]) for trajectory in trajectories])
    storage = paths.Storage(str(tmp_path / "md.nc"), "w", template=stored[0][0])
    storage.save(stored)
    storage.close()
    for source in (stored, [list(trajectory) for trajectory in stored], tmp_path / "md.nc"):
        data = read_quietly(source, features)
        assert data.lengths.tolist() == [5, 5]
        np.testing.assert_allclose(data.x, expected, atol=1e-5)
        np.testing.assert_allclose(
            read_quietly(source, features, stride=2).x, data.x[[0, 2, 4, 5, 7, 9]]
        )


def test_read_trajectories_matches_table_columns_by_name():
    table = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
    data = read_quietly([table, table[["b", "a"]]])
    assert data.names == ["a", "b"]
    assert data.x[:, 0].tolist() == [1, 2, 1, 2]


def test_read_trajectories_rejects_invalid_arrays():
    with_nan = np.zeros((9, 2))
    with_nan[7, 1] = np.nan
    with pytest.raises(ValueError, match="'x1' is nan in frame 7 of trajectory 1"):
        read_quietly([np.zeros((5, 2)), with_nan])
    with pytest.raises(ValueError, match="the same features"):
        read_quietly([np.zeros((5, 2)), np.zeros((5, 3))])
    with pytest.raises(ValueError, match="hold no coordinates"):
        read_quietly(np.zeros((5, 2))).frames([0])
