"""Campaigns whose frames are in GROMACS's own files."""

import os
import shutil
from pathlib import Path

import mdtraj as md
import numpy as np
import openpathsampling as paths
import pytest

import ops_committor_xai as ocx
from benchmarks.reference import campaigns
from ops_committor_xai.io.ops.external import read_external_frames
from ops_committor_xai.io.ops.modifiers import find_exclusion_reason
from ops_committor_xai.io.ops.records import Record
from ops_committor_xai.utils.progress import CommittorWarning
from tests.io.conftest import read_engine_log, run_script

requires_gromacs = pytest.mark.skipif(not shutil.which("gmx"), reason="needs GROMACS")
INPUTS = {
    "a.top": "[ defaults ]\n1 2\n[ atomtypes ]\nC 6 30 0 A 0 0\n[ moleculetype ]\nM 1\n[ atoms ]\n"
    "1 C 1 MOL C 1\n[ system ]\ntwo free atoms\n[ molecules ]\nM 2\n",
    "a.gro": "two free atoms\n2\n    1MOL      C    1   1.000   1.000   1.000\n"
    "    2MOL      C    2   1.800   1.000   1.000\n 3 3 3\n",
    "a.mdp": "integrator = sd\ndt = 0.002\nnsteps = 20000\nnstxout = 10\nnstvout = 10\n"
    "comm-mode = none\ntc-grps = System\ntau-t = 50\nref-t = 300\ngen-vel = yes\ngen-temp = 300\n",
}


@pytest.fixture
def run_directory(tmp_path, monkeypatch):
    directory = tmp_path / "cluster"
    directory.mkdir()
    monkeypatch.chdir(directory)
    for name, text in INPUTS.items():
        (directory / name).write_text(text)
    return directory


def compute_distance_in_box(snapshot):
    vector, width = snapshot.xyz[0] - snapshot.xyz[1], snapshot.box_vectors[0][0]
    return float(np.linalg.norm(vector - width * np.round(vector / width)))


@requires_gromacs
@pytest.mark.parametrize("suffix", [".nc", ".db"])
def test_read_shots_finds_trajectory_files_of_moved_campaign(run_directory, monkeypatch, suffix):
    run_script(campaigns.__file__, run_directory, suffix, "gromacs_committor:3")
    setup = ocx.load_setup(run_directory / f"gromacs_committor{suffix}", trust=True)
    assert "gen-vel" in setup.engine.mdp_contents
    monkeypatch.chdir(run_directory.parent)
    file = run_directory.rename(run_directory.with_name("laptop")) / f"gromacs_committor{suffix}"

    shots = ocx.read_shots(file)
    halves = [step["halves"][0] for step in read_engine_log(file)]
    assert shots.table["outcome"].tolist() == ["A" if "0.78" in h["state"] else "B" for h in halves]
    assert shots.table["length"].tolist() == [half["frames"] - 1 for half in halves]
    assert shots.featurize(["r"]).x.ravel() == pytest.approx([0.8])

    # GROMACS's snapshots hold plain arrays, on which a user's CV does arithmetic.
    cv = paths.CoordinateFunctionCV("in box", compute_distance_in_box)
    states = [paths.CVDefinedVolume(cv, 0, 0.78), paths.CVDefinedVolume(cv, 0.82, 2)]
    assert ocx.read_shots(file, states).counts.tolist() == shots.counts.tolist()
    assert shots.featurize([cv]).x.ravel() == pytest.approx([0.8])

    distance = ocx.DistancesCV("d", shots.topology, [[0, 1]])
    assert ocx.write_cv(file, distance) == file
    with pytest.raises(ValueError, match="shell commands"):
        ocx.load_setup(file)

    shutil.rmtree(file.with_name(f"{suffix[1:]}_trr"))
    with pytest.raises(FileNotFoundError, match=r"external files.*\.trr is missing"):
        ocx.write_cv(file, ocx.DistancesCV("again", shots.topology, [[0, 1]]))


@requires_gromacs
@pytest.mark.filterwarnings("ignore:The default FilenameSetter")
@pytest.mark.parametrize("is_cv_code", [False, True])
def test_readers_detect_overwritten_trajectory_file(run_directory, is_cv_code):
    system = campaigns.Gromacs(".nc")
    cv = system.states[0].collectivevariable
    if is_cv_code:
        cv = paths.CoordinateFunctionCV(
            "r", lambda s: float(sum((s.xyz[0] - s.xyz[1]) ** 2) ** 0.5)
        )
    cv.with_diskcache()
    system.states = [paths.CVDefinedVolume(cv, 0, 0.7), paths.CVDefinedVolume(cv, 0.9, 2)]
    storage = paths.Storage("run.nc", "w", template=system.points[0])

    def shoot(point):
        campaigns.run_quietly(campaigns.create_committor_run(system, storage, [point])[0], 1)

    shoot(system.points[0])
    # Stock OPS may fail on a partial last frame, which it leaves by killing mdrun.
    system.engine.write_frame_to_file("one.trr", system.points[0])
    size = (trr := Path(system.engine.output_file)).stat().st_size
    os.truncate(trr, size - size % Path("one.trr").stat().st_size)
    shoot(point := system.engine.read_frame_from_file(str(trr), 1))
    assert len(ocx.read_shots(storage).table) == 2

    # A restarted engine writes other frames under the same name.
    new_frame = point.internalize().copy_with_replacement(coordinates=point.xyz * 1.05)
    system.engine.write_frame_to_file("new.trr", new_frame)
    Path(point.file_name).write_bytes(Path("new.trr").read_bytes() * 2000)
    if is_cv_code:
        storage.save(system.engine.read_frame_from_file(point.file_name, 1))
    storage.close()
    with pytest.warns(CommittorWarning, match=r"1 moves in run\.nc were skipped.*overwritten"):
        assert ocx.read_shots("run.nc").coordinates[:, 1, 0] == pytest.approx([1.8])
    with pytest.raises(ValueError, match=rf"{trr.name} does not hold the frames"):
        ocx.read_trajectories("run.nc", progress=False)


def test_read_external_frames_ignores_partial_last_frame(tmp_path):
    xyz = np.random.default_rng(0).random((5, 2, 3), dtype=np.float32)
    with md.formats.TRRTrajectoryFile(str(file := tmp_path / "a.trr"), "w") as trr:
        trr.write(xyz, box=np.tile(np.eye(3, dtype=np.float32), (5, 1, 1)))
    os.truncate(file, file.stat().st_size - 10)
    assert np.array_equal(read_external_frames(["a.trr"] * 2, [3, 1], tmp_path)[0], xyz[[3, 1]])
    with pytest.raises(ValueError, match="has 4 frames"):
        read_external_frames(["a.trr"], [4], tmp_path)


@pytest.mark.parametrize(
    ("mdp", "expected"),
    [
        ("integrator = bd\nld-seed = 1993", "ld-seed = 1993"),
        ("Integrator = SD\ngen_vel = yes\nLD_SEED=7 ; fixed", "ld-seed = 7"),
        ("gen-vel = yes\ngen_seed = 173529", "gen-seed = 173529"),
        ("integrator = sd\n; gen-vel = yes", "unchanged velocities"),
        ("integrator = bd\nld-seed = -1\ngen-vel = yes\ngen-seed = 1", None),
        ("integrator = md\nld-seed = 1993\ngen-vel = yes\n; gen-seed = 1", None),
    ],
)
def test_find_exclusion_reason_names_fixed_gromacs_seed(mdp, expected):
    reason = find_exclusion_reason(None, None, Record("GromacsEngine", {"mdp_contents": mdp}), ())
    assert reason is None if expected is None else expected in reason
