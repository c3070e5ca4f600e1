"""Stock OPS works on this Python, in fresh processes that never import the package."""

import json
import subprocess
import sys
import types
from importlib.metadata import version
from pathlib import Path

import numpy as np
import openpathsampling as paths
import pandas as pd
import pytest

import _ops_compatibility

STOCK_SAMPLING = Path(__file__).with_name("stock_sampling.py")


def run_python(*arguments, cwd=None):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", cwd=cwd)


def run_and_parse_json(*arguments, cwd=None):
    process = run_python(*arguments, cwd=cwd)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


@pytest.mark.parametrize("suffix", [".nc", ".db"])
def test_stock_tps_and_tis_run_and_reload_in_both_formats(tmp_path, suffix):
    result = run_and_parse_json(STOCK_SAMPLING, suffix, cwd=tmp_path)
    assert result["tps_step_count"] == 11
    assert result["tps_paths_join_states"]
    assert 0 < result["crossing_probability"] < 1
    # The rate is the product of the flux and the probabilities, and the flux is set to 2.
    expected_rate = 2 * result["crossing_probability"] * result["conditional_probability"]
    assert result["rate"] == pytest.approx(expected_rate)
    assert result["rate"] > 0
    assert result["standard_deviation"] == pytest.approx(1.0)


def test_script_that_leaves_storage_open_exits_cleanly(alanine_campaign):
    script = (
        "import sys, openpathsampling as paths; storage = paths.Storage(sys.argv[1], 'r');"
        "path = storage.steps[-1].active[0].trajectory; print(len(storage.steps))"
    )
    assert run_and_parse_json("-c", script, alanine_campaign) == 201


def test_patches_apply_in_spawned_workers(tmp_path):
    script = (
        "import concurrent.futures as f, multiprocessing as m;"
        "pool = f.ProcessPoolExecutor(1, m.get_context('spawn'));"
        "pool.submit(exec, 'import openpathsampling').result(); print(1)"
    )
    assert run_and_parse_json("-c", script, cwd=tmp_path) == 1


def test_openpathsampling_command_opens_a_campaign(alanine_campaign):
    process = run_python(
        Path(sys.executable).with_name("openpathsampling"), "contents", alanine_campaign
    )
    assert process.returncode == 0, process.stderr
    assert "Steps: 201" in process.stdout


def test_startup_imports_only_the_hook(tmp_path):
    listing = "import json, sys; print(json.dumps([*sys.modules]))"
    assert "_ops_compatibility" in run_and_parse_json("-c", listing, cwd=tmp_path)
    script = (
        "import sys; before = {*sys.modules}; import _ops_compatibility;"
        "print(len({*sys.modules} - before))"
    )
    assert run_and_parse_json("-S", "-c", script, cwd=Path(_ops_compatibility.__file__).parent) == 1


@pytest.mark.skipif(version("openpathsampling") != "1.7.0", reason="Only OPS 1.7.0 is patched.")
def test_only_broken_modules_are_patched():
    patched = {name.rpartition(".")[2] for name in _ops_compatibility.patched_modules}
    assert ("base" in patched) == ("netcdfplus" in patched) == (sys.version_info >= (3, 13))
    assert ("wham" in patched) == (not hasattr(pd.DataFrame, "applymap"))
    if sys.version_info < (3, 13) and np.__version__ < "2" and pd.__version__ < "3":
        assert patched <= {"range_logic"}  # That one is patched only where bytecode is missing.


def test_later_ops_release_is_not_patched(monkeypatch):
    later_version = types.SimpleNamespace(short_version="1.7.1.dev0")
    monkeypatch.setitem(sys.modules, "openpathsampling.version", later_version)
    for name in _ops_compatibility._PATCHES:
        directory = Path(paths.__file__).parents[1].joinpath(*name.split(".")[:-1])
        assert _ops_compatibility._PatchingFinder.find_spec(name, [str(directory)]) is None


def test_first_import_without_bytecode_has_no_syntax_warning(tmp_path):
    script = (
        "import sys, types, openpathsampling as paths; sys.pycache_prefix = sys.argv[1];"
        "del sys.modules['openpathsampling.range_logic']; import warnings;"
        "warnings.simplefilter('error'); import openpathsampling.range_logic; print(1)"
    )
    assert run_and_parse_json("-c", script, tmp_path) == 1


def test_missing_ops_error_gives_install_command():
    script = "import sys; sys.modules['openpathsampling'] = None; import ops_committor_xai"
    assert "pip install --no-deps openpathsampling" in run_python("-c", script).stderr
