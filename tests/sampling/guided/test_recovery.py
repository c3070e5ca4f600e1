"""A guided campaign keeps its protocol and model through a copy, a kill and a full disk."""

import resource
import shutil
import signal
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import ops_committor_xai as ocx
from benchmarks.reference import campaigns
from ops_committor_xai.sampling.guided import extending
from ops_committor_xai.sampling.guided.logbook import get_logbook_path
from ops_committor_xai.utils.full_disk import DiskFullError
from ops_committor_xai.utils.progress import CommittorWarning
from tests.io.conftest import run_script

SUFFIXES = [".nc", ".db"]


def run_extension(*arguments, **options):
    return ocx.extend_campaign(*arguments, seed=0, progress=False, **options)


def read_logbook(path):
    return ocx.CommittorSelector.from_campaign(path).logbook


def assert_same_protocol(extension, expected):
    logbook = read_logbook(extension.path)
    assert logbook.model.to_bytes() == expected.model.to_bytes()
    assert logbook.origin["options"]["max_length"] == 60
    assert len(logbook.initial_data) == len(expected.initial_data)
    assert all(shot.model_frozen for shot in logbook.shots)


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.fixture(scope="module")
def frozen_parts(tmp_path_factory):
    """Alanine campaigns by suffix, each extended by two steps with a frozen model and a cap."""
    directory = tmp_path_factory.mktemp("frozen")
    run_script(campaigns.__file__, directory, ".db", "alanine:20")
    campaigns.run_campaign("alanine", directory / "alanine.nc", 20)
    options = {"features": ["phi", "ends"], "freeze": True, "max_length": 60}
    yield {s: run_extension(directory / f"alanine{s}", 2, **options).path for s in SUFFIXES}
    shutil.rmtree(directory)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("logbook_size", [None, 100, -5], ids=["absent", "cut short", "stale"])
def test_extend_resumes_from_the_campaign_file_alone(frozen_parts, tmp_path, suffix, logbook_size):
    original = frozen_parts[suffix]
    copy = Path(shutil.copy(original, tmp_path / f"renamed{suffix}"))
    if logbook_size:
        get_logbook_path(copy).write_bytes(get_logbook_path(original).read_bytes()[:logbook_size])
    expected = read_logbook(original)
    assert read_logbook(copy).shots == expected.shots
    if logbook_size is None:
        extension = run_extension(copy, 1)
        assert_same_protocol(extension, expected)
        assert [shot.step for shot in read_logbook(extension.path).shots] == [21, 22, 23]


def test_embedded_logbook_has_model_trained_after_last_step(frozen_parts, tmp_path):
    extension = run_extension(frozen_parts[".db"], 20, tmp_path / "learning.db", freeze=False)
    get_logbook_path(extension.path).unlink()
    logbook = read_logbook(extension.path)
    assert logbook.model.to_bytes() == extension.model.to_bytes()
    assert logbook.schedule.trained_on > len(logbook) - 20


def test_extend_requires_logbook_of_file_without_embedded_copy(frozen_parts, tmp_path):
    original = frozen_parts[".db"]
    copy = Path(shutil.copy(original, tmp_path))
    with closing(sqlite3.connect(copy)) as connection, connection:
        connection.execute("DELETE FROM details WHERE json LIKE '%ops_committor_xai_logbook%'")
    with pytest.raises(FileNotFoundError, match=r"was guided.*part2\.db\.logbook"):
        run_extension(copy, 1)
    shutil.copy(get_logbook_path(original), tmp_path)
    assert_same_protocol(run_extension(copy, 1), read_logbook(original))


def test_extend_restart_changes_features_and_keeps_options(frozen_parts, tmp_path):
    arguments = frozen_parts[".db"], 1, tmp_path / "new.db"
    with pytest.raises(ValueError, match=r"guided with the features.*--restart"):
        run_extension(*arguments, features=["phi"])
    with pytest.raises(ValueError, match=r"temperature.*is 330.*at 300"):
        run_extension(*arguments, temperature=330)
    logbook = read_logbook(run_extension(*arguments, features=["phi"], restart=True).path)
    assert (logbook.features.names, logbook.origin["options"]["max_length"]) == (["phi"], 60)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_extend_resumes_after_file_size_limit(frozen_parts, tmp_path, suffix):
    source, output_path = frozen_parts[suffix], tmp_path / f"limited{suffix}"
    with (
        limit_file_size(source.stat().st_size + 100_000),
        pytest.raises(DiskFullError, match=r"size limit.*on the disk.*extend that file"),
    ):
        run_extension(source, 500, output_path)
    last_step = ocx.read_shots(output_path).table["step"].max()
    extension = run_extension(output_path, 1)
    assert extension.first_step == last_step + 1 > 23
    assert_same_protocol(extension, read_logbook(source))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("written_bytes", [0, 5000])
def test_same_call_continues_after_kill_at_creation(
    frozen_parts, tmp_path, monkeypatch, suffix, written_bytes
):
    source, output_path = frozen_parts[suffix], tmp_path / "run" / f"killed{suffix}"
    output_path.parent.mkdir()

    def create_partly(path, _):
        """Copy the directory as a kill would leave it, before any cleanup can run."""
        with source.open("rb") as file:
            path.write_bytes(file.read(written_bytes))
        shutil.copytree(path.parent, tmp_path / "after kill")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(extending, "create_storage", create_partly)
        with pytest.raises(KeyboardInterrupt, match="repeat the call"):
            run_extension(source, 1, output_path)
    output_path.parent.rmdir()
    (tmp_path / "after kill").rename(output_path.parent)
    assert_same_protocol(run_extension(source, 1, output_path), read_logbook(source))


def test_same_call_keeps_shots_and_backup_of_destroyed_file(frozen_parts, tmp_path):
    source, output_path = frozen_parts[".db"], tmp_path / "destroyed.db"
    run_extension(source, 3, output_path)
    output_path.write_bytes(damaged := output_path.read_bytes()[:5000])
    with pytest.warns(CommittorWarning, match=r"No step of|is kept as destroyed.db.bak"):
        extension = run_extension(source, 1, output_path)
    assert (extension.first_step, len(read_logbook(output_path).shots)) == (23, 6)
    assert (tmp_path / "destroyed.db.bak").read_bytes() == damaged


def test_extend_does_not_replace_other_files(frozen_parts, tmp_path):
    (tmp_path / "notes.db").write_text("not a campaign")
    for output_path in (tmp_path / "notes.db", frozen_parts[".db"]):
        with pytest.raises(FileExistsError, match="was not modified"):
            run_extension(frozen_parts[".db"].with_name("alanine.db"), 1, output_path)
