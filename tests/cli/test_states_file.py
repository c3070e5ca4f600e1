"""--states-file makes a campaign usable without running the code that it stores."""

import shutil

import numpy as np
import pytest

import ops_committor_xai as ocx
from tests.cli.commands import read_summary, run_command

STATES_FILE = """
import openpathsampling as paths

u = paths.CoordinateFunctionCV("u", lambda snapshot: float(snapshot.xyz[0][0]))
A = paths.CVDefinedVolume(u, float("-inf"), -{boundary}).named("A")
B = paths.CVDefinedVolume(u, {boundary}, float("inf")).named("B")
"""


@pytest.fixture(scope="module")
def toy_campaign(tmp_path_factory):
    """A campaign whose states are stored as bytecode."""
    path = tmp_path_factory.mktemp("toy") / "tps.nc"
    ocx.two_wells(n_spectators=0).run_tps(path, 40, seed=0, progress=False)
    return path


@pytest.fixture(autouse=True)
def working_directory(toy_campaign, tmp_path, monkeypatch):
    shutil.copy(toy_campaign, tmp_path)
    for name, boundary in (("states.py", 0.8), ("other_states.py", 0.3)):
        (tmp_path / name).write_text(STATES_FILE.format(boundary=boundary))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", ["collect --frames 3", "extend --steps 2"])
def test_states_file_replaces_trust(command):
    arguments = [*command.split(), "tps.nc", "--no-progress"]
    assert "--trust" in run_command(*arguments).output
    result = run_command(*arguments, "--states-file", "states.py")
    assert result.exit_code == 0, result.output


def test_state_option_orders_states_of_states_file(tmp_path):
    options = "--states-file states.py --state B --state A --preset linear --out results"
    result = run_command("analyze", "tps.nc", *options.split())
    assert result.exit_code == 0, result.output
    summary = read_summary(tmp_path / "results")
    assert summary["states"] == ["B", "A"]
    assert summary["n_shots"] == np.sum(ocx.read_shots("tps.nc").counts)


@pytest.mark.parametrize(
    "command", ["analyze --out results", "collect", "extend --steps 2", "classify --out results"]
)
def test_states_file_that_contradicts_campaign_is_refused(command, tmp_path):
    result = run_command(*command.split(), "tps.nc", "--states-file", "other_states.py")
    assert result.exit_code == 1
    assert "other_states.py" in result.output
    assert not [*tmp_path.glob("*.shots"), *tmp_path.glob("*part2*"), *tmp_path.rglob("*.ocx")]
