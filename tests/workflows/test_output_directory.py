"""An output directory holds one complete result, through kills, full disks and other commands."""

import errno
import json
import os
import shutil
import sqlite3
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import mdtraj as md
import netCDF4
import numpy as np
import pytest

from ops_committor_xai.io.structure_files import save_trajectory
from ops_committor_xai.utils.full_disk import DiskFullError, detect_full_disk
from ops_committor_xai.workflows import file_analysis
from ops_committor_xai.workflows.reports.report import Report, prepare_output_directory
from tests.cli.commands import run_command

resource = pytest.importorskip("resource")


def make_report(text, *names, command="states"):
    attachments = {name: partial(Path.write_text, data=text) for name in names}
    return Report(text, None, text, text, command=command, attachments=attachments)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def list_names(directory):
    return {path.name for path in directory.iterdir()}


@contextmanager
def limit_file_size(byte_count):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.fixture
def directory(tmp_path):
    make_report("old", "shared.csv", "old.csv").write(tmp_path / "out")
    (tmp_path / "out" / "notes.txt").write_text("the user's file")
    return tmp_path / "out"


def test_report_write_shows_old_or_new_result_at_every_step(directory, tmp_path, monkeypatch):
    """A copy of the directory before a system call is what a kill at that call leaves behind."""
    old_files, copies, is_copying = read_files(directory), [], False

    def copy_and_call(function, *arguments, **keywords):
        nonlocal is_copying
        if not is_copying:
            is_copying = True
            copies.append(shutil.copytree(directory, tmp_path / str(len(copies)), symlinks=True))
            is_copying = False
        return function(*arguments, **keywords)

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "symlink", "mkdir", "rmdir", "fsync"):
            patch.setattr(os, name, partial(copy_and_call, getattr(os, name)))
        make_report("new", "shared.csv", "new.csv").write(directory)
    new_files = read_files(directory)
    assert set(new_files) == {"report.html", "summary.json", "shared.csv", "new.csv", "notes.txt"}
    results = [read_files(copy) for copy in copies]
    old_count = results.count(old_files)
    assert 5 < old_count < len(results) - 5
    assert results[old_count:] == [new_files] * (len(results) - old_count)
    for copy, expected in zip([*copies, directory], [*results, new_files], strict=True):
        prepare_output_directory(copy, "states")
        assert read_files(copy) == expected
        assert all(path.is_file() and not path.is_symlink() for path in copy.iterdir())


def test_report_write_works_without_symbolic_links(directory, monkeypatch):
    def refuse_link(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "symlink", refuse_link)
    make_report("new", "new.csv").write(directory)
    assert list_names(directory) == {"report.html", "summary.json", "new.csv", "notes.txt"}


def test_report_write_keeps_old_result_on_full_disk(directory):
    old_files = read_files(directory)
    with pytest.raises(DiskFullError) as error, limit_file_size(1000):
        make_report("new", "shared.csv").write(directory)
    assert f"Cannot write {directory}: " in str(error.value)
    assert "on the disk mounted at /" in str(error.value)
    assert read_files(directory) == old_files
    assert list_names(directory) == set(old_files)


def write_netcdf(path):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("n", 100_000)
        file.createVariable("x", "f8", "n")[:] = 1


def write_sqlite(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("create table t as select zeroblob(500000)")


def write_frames(path):
    topology = md.Topology()
    topology.add_atom("C", md.element.carbon, topology.add_residue("UNK", topology.add_chain()))
    save_trajectory(md.Trajectory(np.ones((3000, 1, 3)), topology), path)


@pytest.mark.parametrize(
    ("write", "name"),
    [(write_netcdf, "a.nc"), (write_sqlite, "a.db")]
    + [(write_frames, f"a.{suffix}") for suffix in ("dcd", "xtc", "pdb")],
)
def test_detect_full_disk_converts_library_errors(tmp_path, write, name):
    with pytest.raises(DiskFullError), limit_file_size(50_000), detect_full_disk(tmp_path / name):
        write(tmp_path / name)


def test_detect_full_disk_leaves_other_errors(tmp_path):
    with pytest.raises(RuntimeError, match="unstable"), detect_full_disk(tmp_path):
        raise RuntimeError("unstable")


def test_command_reports_full_disk_in_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(file_analysis, "analyze", lambda *_, **__: write_netcdf(tmp_path / "a.nc"))
    (tmp_path / "shots.csv").write_text("x,n_A,n_B\n")
    with limit_file_size(50_000):
        result = run_command("analyze", tmp_path / "shots.csv", "--out", tmp_path)
    assert result.exit_code == 1
    (message,) = result.output.splitlines()
    assert "size limit (ulimit -f) on the disk mounted at /" in message


@pytest.mark.parametrize("arguments", ["analyze FILE", "classify FILE --labels FILE", "demo nacl"])
def test_other_command_refuses_directory(directory, tmp_path, arguments):
    old_files, table = read_files(directory), tmp_path / "shots.csv"
    table.write_text("x,n_A,n_B\n")
    words = [table if word == "FILE" else word for word in arguments.split()]
    result = run_command(*words, "--out", directory)
    assert "holds the result of `committor-xai states`" in result.output
    assert read_files(directory) == old_files


def test_report_write_recognizes_version_1_result(tmp_path):
    (tmp_path / "summary.json").write_text(json.dumps({"verdict": "", "held_out_vamp2": 2}))
    (tmp_path / "candidates.dcd").touch()
    with pytest.raises(FileExistsError, match="committor-xai states"):
        make_report("new", command="analyze").write(tmp_path)
    make_report("new").write(tmp_path)
    assert list_names(tmp_path) == {"report.html", "summary.json"}


def test_report_write_refuses_foreign_summary(tmp_path):
    (tmp_path / "summary.json").write_text("[1, 2]")
    with pytest.raises(FileExistsError, match="another program"):
        make_report("new").write(tmp_path)
