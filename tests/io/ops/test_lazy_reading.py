"""Campaigns whose shooting points exceed one chunk, and so stay on disk."""

import pickle
import shutil
import tracemalloc

import numpy as np
import openpathsampling as paths
import pytest

import ops_committor_xai as ocx
from benchmarks.reference.large_campaign import write_campaign
from ops_committor_xai.frames import frames as frames_module
from ops_committor_xai.frames.frames import Frames

ATOM_COUNT, POINT_COUNT = 3002, 1000


@pytest.fixture
def small_chunks(monkeypatch):
    return lambda atom_count: monkeypatch.setattr(frames_module, "ATOMS_PER_CHUNK", atom_count)


def test_read_and_featurize_need_a_fraction_of_the_coordinates(tmp_path, small_chunks):
    distances, b_counts = write_campaign(file := tmp_path / "tps.nc", POINT_COUNT, ATOM_COUNT)
    small_chunks(10 * ATOM_COUNT)
    ocx.read_shots(file, progress=False).featurize(["r"])  # This imports and compiles.
    tracemalloc.start()
    try:
        shots = ocx.read_shots(file, progress=False)
        data = shots.featurize(["r"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < POINT_COUNT * ATOM_COUNT * 12 / 2
    assert np.allclose(data.x[:, 0], distances, atol=1e-6)
    assert np.array_equal(data.counts[:, 1], b_counts)

    storage = paths.Storage(str(file), "r")
    expected = storage.steps[-1].change.details.shooting_snapshot.xyz
    storage.close()
    assert np.array_equal(shots.frames[-1].xyz[0], expected)


@pytest.mark.parametrize("name", ["alanine.nc", "alanine.db", "tps.nc"])
def test_lazy_frames_equal_those_in_memory(get_campaign, small_chunks, name):
    def read_frames():
        shots, transitions = ocx.read_shots(get_campaign(name)), ocx.read_paths(get_campaign(name))
        sample = transitions.sample(5, seed=0).frames
        return [shots.frames, shots.state_frames, sample, Frames.concatenate(transitions)]

    in_memory = read_frames()
    small_chunks(in_memory[0].n_atoms)
    for lazy, expected in zip(read_frames(), in_memory, strict=True):
        assert lazy.is_lazy
        assert not expected.is_lazy
        assert np.array_equal(pickle.loads(pickle.dumps(lazy[::-1])).xyz, expected.xyz[::-1])
        assert np.array_equal(lazy.box, expected.box)
        assert lazy.is_periodic is expected.is_periodic
        assert lazy.topology.n_atoms == expected.n_atoms


@pytest.mark.parametrize("suffix", [".nc", ".db"])
def test_lazy_frames_survive_edit_but_not_overwriting(
    copy_campaign, get_campaign, small_chunks, suffix
):
    file = copy_campaign(f"tps{suffix}")
    expected = ocx.read_shots(file).coordinates
    small_chunks(4)
    frames = ocx.read_shots(file).frames
    ocx.write_cv(file, ocx.CoordinatesCV("position", 2), progress=False)
    assert np.array_equal(frames[:].xyz, expected)

    frames = ocx.read_shots(file).frames
    shutil.copyfile(get_campaign(f"committor{suffix}"), file)
    with pytest.raises(ValueError, match=r"frames that it does not hold|overwritten|damaged"):
        frames.to_snapshots()
