"""The commands on a read-only disk, after Ctrl-C, and with invalid arguments, and their output."""

import logging
import os
import shutil
import subprocess
import warnings
from pathlib import Path

import matplotlib
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.workflows import file_analysis
from tests.cli.commands import run_command, run_python

READ_ONLY_SCRIPT = """
import os
import ops_committor_xai as ocx
from click.testing import CliRunner
from ops_committor_xai.cli.main import main
from kernels import double_value

assert not os.access(".", os.W_OK)
assert double_value(2) == 4
assert len(ocx.read_shots(["tps.nc"])) and len(ocx.read_shots("version_1.shots"))
for command in [
    "analyze tps.nc --out .",
    "analyze tps.nc --out results",
    "analyze tps.nc --out .. --write-cv q",
    "collect tps.nc",
    "collect tps.nc --out version_1.shots",
]:
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code == 1, command
    assert "read-only" in result.output or "Permission denied" in result.output, result.output
"""

KERNEL_MODULE = """
from ops_committor_xai.kernels.compilation import compile_cached

@compile_cached
def double_value(x):
    return 2 * x
"""


def test_commands_read_but_refuse_to_write_read_only_disk(alanine_campaign, tmp_path):
    # Root ignores file permissions unless it drops CAP_DAC_OVERRIDE.
    command_prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if command_prefix and (
        not shutil.which("setpriv") or subprocess.run([*command_prefix, "true"]).returncode
    ):
        pytest.skip("CAP_DAC_OVERRIDE cannot be dropped.")
    (disk := tmp_path / "disk").mkdir()
    shutil.copy(alanine_campaign, disk)
    shutil.copy(Path(__file__).parents[1] / "io" / "version_1.shots", disk)
    (disk / "kernels.py").write_text(KERNEL_MODULE)
    for path in [*disk.iterdir(), disk]:
        path.chmod(0o555)
    caches = dict.fromkeys(["XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(disk))
    environment = os.environ | caches | {"MPLCONFIGDIR": matplotlib.get_cachedir()}
    try:
        run_python("-c", READ_ONLY_SCRIPT, prefix=command_prefix, cwd=disk, env=environment)
    finally:
        disk.chmod(0o755)
        shutil.rmtree(disk)
    assert list(tmp_path.iterdir()) == []


def test_kernels_enable_cache_only_through_compilation_module():
    files = Path(ocx.__file__).parent.rglob("*.py")
    assert [f.name for f in files if "cache=True" in f.read_text("utf-8")] == ["compilation.py"]


def test_keyboard_interrupt_exits_with_one_line(tmp_path, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(file_analysis, "analyze", raise_interrupt)
    (tmp_path / "shots.csv").write_text("x,n_A,n_B\n")
    result = run_command("analyze", tmp_path / "shots.csv", "--out", tmp_path)
    assert result.exit_code == 130
    assert result.output.strip().startswith("Stopped. Your files are intact")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("analyze CAMPAIGN --out o --write-cv phi", "already has a CV named 'phi'"),
        ("analyze CAMPAIGN --out o --state A,B", "--state A --state B"),
        ("analyze junk.pdb --out o", "committor-xai collect --from"),
        ("states junk.pdb --lag 1 --out o", "Cannot read junk.pdb as a topology"),
        ("collect CAMPAIGN --frames 1 --out a.shots --fixed-length", "(--max-length)"),
    ],
)
def test_invalid_arguments_report_cause_and_fix(
    arguments, message, alanine_campaign, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("junk.pdb").write_text("hello\n")
    result = run_command(
        *[alanine_campaign if word == "CAMPAIGN" else word for word in arguments.split()]
    )
    assert message in result.output
    assert not Path("o/model.ocx").exists()


def test_command_and_workers_print_no_library_output(alanine_campaign, tmp_path):
    # Matplotlib logs a warning on import if MPLCONFIGDIR is not a directory, and then builds its
    # font cache as on a first run.
    (tmp_path / "file").touch()
    environment = os.environ | {"MPLCONFIGDIR": str(tmp_path / "file" / "matplotlib")}
    command = ["collect", alanine_campaign, "--out", tmp_path / "a.shots", "--frames", 2]
    options = ["--shots", 1, "--workers", 2, "--no-progress"]
    process = run_python("-m", "ops_committor_xai", *command, *options, env=environment)
    assert process.stderr == ""
    expected = repr(ocx.read_shots(tmp_path / "a.shots")).splitlines()
    assert process.stdout.splitlines()[:-1] == expected


def test_command_shows_only_committor_warnings(tmp_path, monkeypatch, caplog):
    def emit_warnings(*_, **__):
        warnings.simplefilter("always", RuntimeWarning)
        warnings.warn("from a library", RuntimeWarning, stacklevel=1)
        logging.getLogger("library").warning("banner")
        warnings.warn("from the package", ocx.CommittorWarning, stacklevel=1)

    monkeypatch.setattr(file_analysis, "analyze_files", emit_warnings)
    (tmp_path / "shots.csv").touch()
    original_settings = os.environ.get("PYTHONWARNINGS"), logging.root.manager.disable
    result = run_command("analyze", tmp_path / "shots.csv", "--out", tmp_path)
    assert result.stderr == "Warning: from the package\n"
    assert caplog.records == []
    assert (os.environ.get("PYTHONWARNINGS"), logging.root.manager.disable) == original_settings
