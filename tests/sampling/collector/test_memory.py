import tracemalloc

import mdtraj as md
import numpy as np
import openmm
import openpathsampling as paths
import pytest
from openpathsampling.engines import openmm as ops_openmm

from ops_committor_xai import CommittorCollector, DistancesCV, read_shots, starting_points
from ops_committor_xai.frames import frames as frames_module
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io import frame_table
from ops_committor_xai.io.shot_file import MAGIC
from ops_committor_xai.sampling.collector import openmm_shooter
from ops_committor_xai.utils import journal
from ops_committor_xai.utils.exceptions import CorruptFileError

ATOM_COUNT = 1000


@pytest.fixture
def gas(monkeypatch):
    """An ideal gas, with the limits on memory scaled down to a few of its frames."""
    monkeypatch.setattr(frames_module, "ATOMS_PER_CHUNK", 10 * ATOM_COUNT)
    monkeypatch.setattr(frame_table, "MAX_RESIDENT_BYTES", 100_000)
    monkeypatch.setattr(journal, "_BLOCK_SIZE", 100_000)
    monkeypatch.setattr(openmm_shooter, "_MAX_HALF_KICK_CACHE_BYTES", 100_000)
    system, topology = openmm.System(), md.Topology()
    residue = topology.add_residue("AR", topology.add_chain())
    for _ in range(ATOM_COUNT):
        system.addParticle(40)
        topology.add_atom("AR", md.element.argon, residue)
    integrator = openmm.VerletIntegrator(0.01)
    options = {"n_steps_per_frame": 1}
    engine = ops_openmm.Engine(
        paths.engines.MDTrajTopology(topology), system, integrator, options=options
    )
    r = paths.MDTrajFunctionCV("r", md.compute_distances, engine.topology, atom_pairs=[[0, 1]])
    return engine, [paths.CVDefinedVolume(r, 0, 0.4999), paths.CVDefinedVolume(r, 0.5001, 9)]


def generate_coordinates(frame_count):
    xyz = np.random.default_rng(frame_count).random((frame_count, ATOM_COUNT, 3), np.float32)
    xyz[:, 1] = xyz[:, 0] + [0.5, 0, 0]
    return xyz


def collect(gas, frames, path):
    return CommittorCollector(*gas, path, temperature=300, platform="Reference", seed=0).run(
        frames, 1
    )


def test_peak_memory_does_not_follow_the_coordinates(gas, tmp_path):
    topology, peaks = gas[0].topology.mdtraj, {}
    for frame_count in (2, 30, 300):
        xyz, stem = generate_coordinates(frame_count), tmp_path / str(frame_count)
        md.Trajectory(xyz, topology).save(f"{stem}.trr")
        tracemalloc.start()
        collect(gas, starting_points(f"{stem}.trr", frame_count, top=topology), f"{stem}.shots")
        shots = read_shots([f"{stem}.shots", f"{stem}.shots"])
        data = shots.featurize(DistancesCV("r", topology, [(2, 3)]))
        peaks[frame_count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        np.testing.assert_array_equal(shots.coordinates, xyz)
        np.testing.assert_allclose(
            data.x[:, 0], np.linalg.norm(xyz[:, 2] - xyz[:, 3], axis=1), atol=1e-6
        )
    assert peaks[300] - peaks[30] < 0.25 * 270 * xyz[0].nbytes


def test_one_large_record_is_read_in_parts_and_verified(gas, tmp_path):
    xyz, path = generate_coordinates(40), tmp_path / "one_record.shots"
    collect(gas, Frames(xyz), tmp_path / "a.shots")
    header, *records = journal.read_records(tmp_path / "a.shots", MAGIC)
    writer = journal.Journal(path, MAGIC)
    writer.append(*header)
    for kind in (b"CONF", b"SHOT"):  # Version 1 wrote all frames of a call as one record.
        writer.append(kind, b"".join(payload for other, payload in records if other == kind))
    writer.close()
    np.testing.assert_array_equal(read_shots(path).coordinates, xyz)
    shots = read_shots(path)
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(CorruptFileError, match="overwritten"):
        shots.frames[-1].xyz.sum()
