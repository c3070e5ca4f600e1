"""write_cv: compatibility with stock OPS, and safety of the campaign file."""

import filecmp
import json

import numpy as np
import openpathsampling as paths
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.cvs.coordinates import CoordinatesCV
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.progress import CommittorWarning
from tests.io.conftest import decompress_fixture, read_engine_log, run_script, start_script

FORMATS = pytest.mark.parametrize("name", ["tps.nc", "tps.db"])


def create_position_cv(name="position"):
    return CoordinatesCV(name, 2)


@pytest.fixture(scope="module")
def model(get_campaign):
    return ocx.CommittorTrainer(preset="linear", progress=False).fit(
        get_campaign("tps.nc"), validate=False
    )


def test_write_cv_output_is_readable_by_stock_ops(copy_campaign, model):
    toy_files = [copy_campaign("tps.nc"), copy_campaign("tps.db")]
    entries, expected = [], []
    for file in toy_files:
        companion = ocx.write_cv(file, model.to_cv("q"), out=file.with_stem("companion"))
        entries += [f"{file}:{companion}", str(file)]
        expected += 2 * [lambda xyz: model.q(Frames(xyz))]
    for file in toy_files:
        ocx.write_cv(file, create_position_cv("first"))
        assert ocx.write_cv(file, model.to_cv("q")) == file
    dihedrals = ocx.DihedralsCV("q", ocx.read_shots(copy_campaign("alanine.db")).topology)
    for name, index in (("alanine.nc", 0), ("alanine.db", len(entries) + 1)):
        entries.insert(index, str(ocx.write_cv(copy_campaign(name), dihedrals)))
        expected.insert(index, lambda xyz: dihedrals.compute(Frames(xyz)))

    results = json.loads(run_script("stock_reader.py", "q", *entries))
    assert [result["steps"] for result in results] == [13, 31, 31, 31, 31, 13]
    for result, compute_expected in zip(results, expected, strict=True):
        assert np.allclose(result["values"], compute_expected(np.array(result["xyz"])), atol=1e-4)


@FORMATS
def test_load_cv_evaluates_new_frames(copy_campaign, model, name):
    file, new_frames = copy_campaign(name), Frames(np.random.default_rng(0).normal(size=(5, 1, 2)))
    companion = file.with_stem("companion")
    ocx.write_cv(file, create_position_cv(), out=companion)
    for target in (
        ocx.write_cv(file, model.to_cv("q"), companion),
        ocx.write_cv(file, model.to_cv("q")),
    ):
        assert np.allclose(ocx.load_cv(target, "q")(new_frames), model.q(new_frames))
    assert np.allclose(ocx.load_cv(companion, "position")(new_frames), new_frames.xyz[:, 0])
    assert "q" not in ocx.read_shots(file).featurize().names
    with pytest.raises(ValueError, match=r"no CV named 'p'.*\['q', 'x'\]"):
        ocx.load_cv(file, "p")


@FORMATS
def test_write_cv_again_gives_name_to_new_cv_and_keeps_earlier_ones(copy_campaign, model, name):
    file, frames = copy_campaign(name), Frames(np.random.default_rng(0).normal(size=(5, 1, 2)))
    for cv in (create_position_cv("q"), model.to_cv("q", "committor"), model.to_cv("q")):
        ocx.write_cv(file, cv, progress=False)
    assert np.allclose(ocx.load_cv(file, "q")(frames), model.q(frames))
    assert np.allclose(ocx.load_cv(file, "q_v1")(frames), frames.xyz[:, 0])
    assert ocx.load_cv(file, "q_v2").name == "q_v2"
    for cv_name, compute_expected in (("q", model.q), ("q_v2", model.committor)):
        (result,) = json.loads(run_script("stock_reader.py", cv_name, file))
        assert np.allclose(
            result["values"], compute_expected(Frames(np.array(result["xyz"]))), atol=1e-4
        )


def test_write_cv_output_supports_continued_sampling(copy_campaign, model):
    file = ocx.write_cv(copy_campaign("tps.nc"), model.to_cv("q"))
    storage = paths.Storage(str(file), "a")
    run = paths.PathSampling(
        storage, storage.schemes[0], storage.steps[-1].active, initialize=False
    )
    run.step, run.allow_refresh = 30, False
    run.run(3)
    with pytest.raises(ValueError, match=r"open in this session.*close"):
        ocx.write_cv(file, create_position_cv())
    storage.close()
    storage = paths.Storage(str(file), "r")
    assert len(storage.steps) == 34
    assert storage.cvs["q"](storage.snapshots[len(storage.snapshots) - 1]) is None
    storage.close()
    assert ocx.load_cv(file, "q").name == "q"


def test_write_cv_uses_cached_values_of_stored_features(copy_campaign):
    file = copy_campaign("tps.nc")
    trainer = ocx.CommittorTrainer(ocx.Features(["x"]), preset="linear", progress=False)
    model = trainer.fit(file, validate=False)
    ocx.write_cv(file, model.to_cv("q"))
    with pytest.raises(ValueError, match=r"'x'.*cvs="):
        ocx.load_cv(file, "q")
    x = paths.CoordinateFunctionCV("x", lambda snapshot: snapshot.xyz[0][0])
    frames = ocx.read_shots(file).frames
    assert np.allclose(ocx.load_cv(file, "q", cvs=[x])(frames), model.q(frames), atol=1e-5)


def test_write_cv_stores_only_values_of_user_cv(copy_campaign):
    file = copy_campaign("tps.db")
    ocx.write_cv(file, paths.FunctionCV("y", lambda snapshot: snapshot.xyz[0][1]))
    shots = ocx.read_shots(file)
    assert np.allclose(shots.featurize(["y"]).x[:, 0], shots.coordinates[:, 0, 1])
    with pytest.raises(ValueError, match="values alone"):
        ocx.load_cv(file, "y")
    with pytest.raises(ValueError, match="velocities are reversed"):
        ocx.write_cv(file, paths.FunctionCV("v", lambda snapshot: snapshot.velocities[0][0]))


@FORMATS
def test_write_cv_preserves_links_permissions_and_original(get_campaign, copy_campaign, name):
    file = copy_campaign(name)
    file.chmod(0o640)
    link = file.with_stem("link")
    link.symlink_to(file.name)
    ocx.write_cv(link, create_position_cv())
    ocx.write_cv(link, create_position_cv("again"))
    assert link.is_symlink()
    assert file.stat().st_mode & 0o777 == 0o640
    assert {p.name for p in file.parent.iterdir()} == {
        name,
        link.name,
        name + ".bak",
        name + ".bak2",
    }
    assert filecmp.cmp(file.with_name(name + ".bak"), get_campaign(name), shallow=False)


def test_write_cv_warns_about_hard_links(copy_campaign):
    file = copy_campaign("tps.db")
    file.with_stem("other").hardlink_to(file)
    with pytest.warns(CommittorWarning, match="hard links"):
        ocx.write_cv(file, create_position_cv())


@FORMATS
def test_write_cv_rejects_duplicate_name_and_unrelated_output(get_campaign, copy_campaign, name):
    file = copy_campaign(name)
    with pytest.raises(ValueError, match="already has a CV named 'x'"):
        ocx.write_cv(file, create_position_cv("x"))
    with pytest.raises(FileExistsError, match="no companion"):
        ocx.write_cv(file, create_position_cv(), out=file)
    assert [*file.parent.iterdir()] == [file]
    assert filecmp.cmp(file, get_campaign(name), shallow=False)


@pytest.mark.parametrize("suffix", [".nc", ".db"])
def test_write_cv_rejects_file_of_paused_run(tmp_path, suffix):
    file = tmp_path / f"live{suffix}"
    with start_script("kills.py", file) as run:
        assert run.stdout.readline() == "paused\n"
        with pytest.raises(ValueError, match=f"still open in process {run.pid}"):
            ocx.write_cv(file, create_position_cv())
        if suffix == ".nc":
            with pytest.raises(ValueError, match="still writing"):
                ocx.read_shots(file)
        else:
            assert ocx.write_cv(file, create_position_cv(), out=tmp_path / "companion.db").exists()
        run.communicate("3\n")
    assert run.returncode == 0
    assert ocx.read_shots(file).table["step"].max() == 8
    file.unlink()


def test_write_cv_detects_concurrent_modification(copy_campaign):
    file = copy_campaign("tps.db")

    def touch_file(snapshot):
        file.touch()
        return 0.0

    with pytest.raises(ValueError, match="changed while"):
        ocx.write_cv(file, paths.FunctionCV("zero", touch_file))
    assert [*file.parent.iterdir()] == [file]


@pytest.mark.parametrize(("name", "stride"), [("tps.nc", 34), ("tps.db", 8)])
def test_write_cv_preserves_original_on_kill_or_full_disk(copy_campaign, name, stride):
    file = copy_campaign(name)
    results = json.loads(run_script("interrupted_writes.py", file, stride))
    assert results["full"] == 2 * [[1, "original"]]
    assert len(results["kills"]) > 4
    assert results["kills"][-1] == [0, "complete"]
    assert not [*file.parent.glob(".*")], "The last attempt removes what the killed ones left."


def test_write_cv_accepts_file_of_killed_run(tmp_path):
    run_script("kills.py", tmp_path, ".db", 4)
    for file in tmp_path.glob("*.db"):
        before = ocx.read_shots(file).table
        ocx.write_cv(file, create_position_cv())
        assert ocx.read_shots(file).table.equals(before)
        assert before["step"].max() >= len(read_engine_log(file))


@pytest.mark.parametrize("name", ["companion_v1.nc", "companion_v1.db"])
def test_load_cv_reads_version_1_companion(tmp_path, name):
    file = decompress_fixture(name, tmp_path)
    assert ocx.load_cv(file, "position")(Frames(np.array([[[1.0, 2.0]]]))).tolist() == [[1, 2]]
