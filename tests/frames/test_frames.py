"""Conversion of frames to and from OPS, MDTraj and trajectory files."""

import gc
from contextlib import closing

import mdtraj as md
import numpy as np
import openpathsampling as paths
import pytest
from numpy.testing import assert_allclose
from openmm import unit
from openpathsampling.engines import openmm as ops_openmm

import ops_committor_xai as ocx
from benchmarks.reference.solutions import BOXES, build_solution
from ops_committor_xai.frames.frames import Frames, as_frames
from ops_committor_xai.frames.proxies import read_proxies
from ops_committor_xai.io.trajectory_files import iter_frames


@pytest.mark.parametrize("box", BOXES)
def test_frames_round_trip_through_snapshots_and_mdtraj(box):
    frames = build_solution(box, side=3)
    trajectory = frames.to_mdtraj()
    stock = md.Trajectory(
        trajectory.xyz,
        frames.topology,
        None,
        trajectory.unitcell_lengths,
        trajectory.unitcell_angles,
    )
    for other in (frames.to_snapshots(), trajectory, stock):
        converted = as_frames(other)
        assert_allclose(converted.xyz, frames.xyz, atol=1e-6)
        assert_allclose(converted.get_box_or_zeros(), frames.get_box_or_zeros(), atol=1e-6)
        assert converted.topology is frames.topology
    if box != "none":
        assert_allclose(trajectory.unitcell_vectors, stock.unitcell_vectors, atol=1e-6)


@pytest.mark.parametrize("kind", ["triclinic", "none", "toy"])
def test_read_proxies_matches_snapshots_loaded_by_ops(kind, tmp_path):
    if kind == "toy":
        snapshots = ocx.two_wells().build_snapshots(np.random.default_rng(0).random((6, 8)))
    else:
        snapshots = build_solution(kind, n_frames=6, side=3).to_snapshots()
    storage = paths.Storage(str(tmp_path / "a.nc"), "w")
    storage.save(paths.Trajectory(snapshots))
    storage.save(paths.Trajectory([snapshots[k] for k in (4, 0, 4, 3)]).reversed)
    storage.close()
    del snapshots, storage
    gc.collect()  # Otherwise OPS reuses the proxies of the closed storage.
    with closing(paths.Storage(str(tmp_path / "a.nc"), "r")) as storage:
        for trajectory in storage.trajectories:
            assert read_proxies(trajectory.as_proxies()) is not None
            bulk_read, loaded = as_frames(trajectory), as_frames(list(trajectory))
            assert np.array_equal(bulk_read.xyz, trajectory.xyz)
            assert (
                np.array_equal(bulk_read.box, loaded.box) and bulk_read.topology is loaded.topology
            )


def test_as_frames_converts_angstrom_to_nm():
    snapshot = ops_openmm.Snapshot.construct(
        coordinates=np.ones((2, 3)) * unit.angstrom, box_vectors=20 * np.eye(3) * unit.angstrom
    )
    frames = as_frames(snapshot)
    assert_allclose(frames.xyz, 0.1)
    assert_allclose(frames.box[0], 2 * np.eye(3))


def test_toy_frames_have_one_atom_of_any_dimension():
    frames = Frames(np.arange(10.0).reshape(2, 1, 5))
    assert_allclose(as_frames(frames.to_snapshots()).xyz, frames.xyz)
    assert_allclose(Frames.concatenate([frames[1], frames[:1]]).xyz, frames.xyz[::-1])
    with pytest.raises(TypeError, match="Expected frames"):
        as_frames(frames.xyz)


@pytest.mark.parametrize("suffix", ["xtc", "dcd", "trr", "pdb"])
@pytest.mark.parametrize("stride", [1, 3])
def test_iter_frames_yields_chunks_with_stride(tmp_path, suffix, stride):
    trajectory = build_solution(n_frames=11, side=2).to_mdtraj()
    path = tmp_path / f"run.{suffix}"
    trajectory.save(str(path))
    for source in (path, trajectory, as_frames(trajectory).to_snapshots()):
        chunks = list(iter_frames(source, trajectory.topology, chunk=2, stride=stride))
        assert max(map(len, chunks)) == 2
        assert_allclose(Frames.concatenate(chunks).xyz, trajectory.xyz[::stride], atol=1e-3)


def test_iter_frames_rejects_missing_or_mismatched_topology(tmp_path, alanine):
    alanine.save(str(tmp_path / "run.xtc"))
    with pytest.raises(ValueError, match="top="):
        next(iter_frames(tmp_path / "run.xtc"))
    with pytest.raises(ValueError, match="topology belongs to it"):
        next(iter_frames(tmp_path / "run.xtc", build_solution().topology))


def test_iter_frames_suppresses_dcd_stdout(tmp_path, alanine, capfd):
    alanine.save(str(tmp_path / "run.dcd"))
    capfd.readouterr()
    assert sum(map(len, iter_frames(tmp_path / "run.dcd", alanine, chunk=2))) == 5
    print("still here")
    assert capfd.readouterr().out == "still here\n"
