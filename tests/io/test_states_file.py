"""States from the user's Python file, on campaigns whose stored code cannot be run."""

import os
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest
from click.testing import CliRunner

import ops_committor_xai as ocx
from ops_committor_xai.cli.main import main
from ops_committor_xai.io.states_file import load_states_file
from ops_committor_xai.utils.exceptions import IncompatibleDataError, UntrustedCodeError
from tests.io.conftest import HERE, decompress_fixture, read_engine_log
from tests.io.ops.test_reading import count_engine_outcomes, count_read_outcomes
from tests.io.ops.test_stored_code import CallOnUnpickling, replace_code

USER_SCRIPT = HERE / "python311_campaign.py"
TEMPLATE = """
import openpathsampling as paths
x = paths.FunctionCV({cv_name!r}, lambda snapshot: {scale} * snapshot.xyz[0][0])
left = paths.CVDefinedVolume(x, -float("inf"), {left_edge})
right = paths.CVDefinedVolume(x, 0.6, float("inf"))
"""


@pytest.fixture
def write_states(tmp_path):
    def write(suffix="", cv_name="x", scale=1, left_edge=-0.6):
        file = tmp_path / "states.py"
        file.write_text(TEMPLATE.format(cv_name=cv_name, scale=scale, left_edge=left_edge) + suffix)
        return file

    return write


@pytest.fixture
def cached_campaign(tmp_path):
    return decompress_fixture("python311.db", tmp_path)


@pytest.fixture
def uncached_campaign(tmp_path):
    (tmp_path / "uncached").mkdir()
    file = decompress_fixture("python311.db", tmp_path / "uncached")
    with closing(sqlite3.connect(file)) as database, database:
        (table,) = database.execute("SELECT uuid FROM storable_functions").fetchone()
        database.execute(f'DELETE FROM "{table}"')
    return file


@pytest.mark.parametrize(
    ("suffix", "names", "expected_names"),
    [
        ("", None, ["left", "right"]),
        ("", ["right", "left"], ["right", "left"]),
        ("states = [left.named('L'), right.named('R')]", None, ["L", "R"]),
        ("states = [left.named('L'), right.named('R')]", ["R", "left"], ["R", "L"]),
        (
            "a, b = left.named('left'), right.named('right'); del left, right",
            None,
            ["left", "right"],
        ),
    ],
)
def test_load_states_file_selects_states(
    write_states, cached_campaign, suffix, names, expected_names
):
    states = load_states_file(write_states(suffix), [cached_campaign], names)
    assert [state.name for state in states] == expected_names


@pytest.mark.parametrize(
    ("suffix", "names", "message"),
    [
        ("", None, r"no list of OPS volumes `states`.*\['left', 'right'\]"),
        ("", ["left", "up"], "no volume named 'up'"),
        ("states = [left]", None, "At least two states"),
        ("1 / 0", None, "line 6: ZeroDivisionError"),
        ("def (", None, "SyntaxError"),
    ],
)
def test_load_states_file_reports_invalid_file(write_states, suffix, names, message):
    with pytest.raises(ValueError, match=message):
        load_states_file(write_states(suffix), names=names)


@pytest.mark.parametrize("module", ["openpathsampling", "openpathsampling.experimental.storage"])
def test_load_states_file_does_not_let_script_overwrite_campaign(
    write_states, cached_campaign, module
):
    content = cached_campaign.read_bytes()
    script = write_states(f"from {module} import Storage; Storage({str(cached_campaign)!r}, 'w')")
    with pytest.raises(ValueError, match=r"may not open .* for writing"):
        load_states_file(script, [cached_campaign])
    assert cached_campaign.read_bytes() == content


@pytest.mark.parametrize(
    ("is_cached", "options", "message"),
    [
        (
            True,
            {"scale": 10},
            r"frame \d+ .*step \d+.*CV 'x' of the state 'left' is .*stored value",
        ),
        (True, {"left_edge": -0.5}, r"frame \d+ .*inside the state 'left'.*x = -0\.5.*outside"),
        (False, {"left_edge": -0.5}, r"frame \d+ .*state 'left'.*x = -0\.5.*did not stop"),
        (False, {"left_edge": -0.7}, r"frame \d+ .*trial end.*outside the state 'left'.*x = -0\.6"),
        (False, {"scale": -1}, r"frame 0 .*path start.*outside the state 'left'.*x = 0\.9"),
    ],
)
def test_load_states_file_rejects_contradicting_states(
    write_states, cached_campaign, uncached_campaign, is_cached, options, message
):
    with pytest.raises(IncompatibleDataError, match=message):
        load_states_file(
            write_states(**options), [cached_campaign if is_cached else uncached_campaign]
        )


@pytest.mark.parametrize(
    "name",
    [
        *[f"{name}.nc" for name in ("tps", "committor", "capped", "fixed", "both_ways", "tis")],
        *[f"{name}.db" for name in ("one_way", "mstis", "blowing_up", "three_states")],
    ],
)
def test_load_states_file_accepts_true_states(get_campaign, write_states, name):
    assert len(load_states_file(write_states(), [get_campaign(name)], ["left", "right"])) == 2


@pytest.mark.parametrize("name", ["tps.nc", "tps.db"])
@pytest.mark.parametrize("cv_name", ["x", "renamed"])
def test_user_states_replace_stored_code(get_campaign, copy_campaign, write_states, name, cv_name):
    file = copy_campaign(name)
    marker = file.with_name("ran")
    replace_code(file, CallOnUnpickling(os.mkdir, str(marker)))
    states = load_states_file(write_states(cv_name=cv_name), [file])
    log = read_engine_log(get_campaign(name))
    assert count_read_outcomes(ocx.read_shots(file, states)) == count_engine_outcomes(log)
    for trust in (False, True):
        setup = ocx.load_setup(file, states, trust)
        assert setup.network.initial_states[0] is states[0] is setup.states[0]
        assert setup.active[0].ensemble is setup.network.sampling_ensembles[0]
        assert len(setup.active[0].trajectory) == log[-1]["active"][0]
        setup.active.sanity_check()
    assert not marker.exists()


def test_load_setup_rejects_states_that_invalidate_paths(write_states, cached_campaign):
    states = load_states_file(write_states(left_edge=-5), names=["left", "right"])
    with pytest.raises(IncompatibleDataError, match="not in their ensembles"):
        ocx.load_setup(cached_campaign, states)


@pytest.mark.parametrize("read", [ocx.read_shots, ocx.load_setup])
def test_python311_bytecode_error_names_states_file(uncached_campaign, read):
    with pytest.raises(UntrustedCodeError, match="--states-file"):
        read(uncached_campaign)
    with pytest.raises(ValueError, match=r"Python version.*--states-file"):
        read(uncached_campaign, trust=True)


def test_python311_campaign_is_read_and_written(cached_campaign, uncached_campaign):
    states = load_states_file(USER_SCRIPT, [cached_campaign, uncached_campaign])
    shots = ocx.read_shots(uncached_campaign, states)
    assert shots.table.equals(ocx.read_shots(cached_campaign).table)
    assert ocx.read_paths(uncached_campaign, states).weights.sum() == 61
    ocx.write_cv(uncached_campaign, ocx.CoordinatesCV("position", 2), progress=False)
    values = ocx.read_shots(uncached_campaign, states).featurize(["position"]).x
    assert np.allclose(values, shots.coordinates[:, 0])


def run_command(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--states-file", str(USER_SCRIPT)])
    assert result.exit_code == 0, (result.output, result.exception)


def test_collect_command_uses_states_file(uncached_campaign):
    run_command("collect", uncached_campaign, "--frames", 3, "--shots", 2)
    shots = ocx.read_shots(uncached_campaign.with_suffix(".shots"))
    assert (shots.n_shots, shots.state_names) == (6, ("left", "right"))


@pytest.mark.parametrize(("suffix", "last_step"), [(".nc", 33), (".db", 63)])
def test_extend_command_uses_states_file(uncached_campaign, copy_campaign, suffix, last_step):
    file = uncached_campaign
    if suffix == ".nc":
        file = copy_campaign("tps.nc")
        replace_code(file, CallOnUnpickling(sys.exit, "Stored code was loaded."))
    output = file.with_stem("extended")
    run_command("extend", file, "--steps", 3, "--out", output)
    states = load_states_file(USER_SCRIPT, [output])
    assert ocx.load_setup(output, states).step == last_step
