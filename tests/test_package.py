import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import ops_committor_xai as ocx
from ops_committor_xai.utils.extras import import_optional

IMPORT_AND_HELP = """
import sys
import mdtraj, openpathsampling as paths
from openpathsampling.netcdfplus import ObjectJSON
before = dict(vars(paths)), list(ObjectJSON.safe_modules), set(sys.modules)
from ops_committor_xai.cli.main import main
main(["--help"], standalone_mode=False)
assert all(vars(paths)[name] is value for name, value in before[0].items())
assert ObjectJSON.safe_modules == before[1]
assert not {"torch", "numba", "shap", "sklearn"} & (set(sys.modules) - before[2])
"""


def test_import_and_help_load_no_heavy_library_and_do_not_modify_ops():
    command = [sys.executable, "-c", IMPORT_AND_HELP]
    process = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    for name in ("demo", "analyze", "collect", "extend", "states", "classify"):
        assert name in process.stdout


def test_api_reference_lists_every_public_name():
    api = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in ocx.__all__ if not getattr(ocx, name).__doc__] == []
    assert [name for name in ocx.__all__ if f"   {name}\n" not in api] == []


def test_openpathsampling_command_lists_our_commands():
    from paths_cli.cli import main

    assert "committor-xai" in CliRunner().invoke(main, ["--help"]).output
    assert "--write-cv" in CliRunner().invoke(main, ["committor-xai", "analyze", "--help"]).output


def test_import_optional_names_the_missing_extra():
    with pytest.raises(ImportError, match=r'pip install "ops_committor_xai\[tuning\]"'):
        import_optional("nonexistent_library", extra="tuning")
