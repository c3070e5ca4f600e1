"""``committor-xai run`` and collect_and_analyze, from campaigns that lack committor shots."""

import filecmp
import re
import shlex
import shutil

import numpy as np
import openpathsampling as paths
import pytest

import ops_committor_xai as ocx
from benchmarks.reference import campaigns
from ops_committor_xai.io.shot_file import ShotStore
from ops_committor_xai.utils.exceptions import UnsupportedSourceError
from ops_committor_xai.workflows import budgeted_analysis
from tests.cli.commands import read_page, read_summary, run_command
from tests.io.conftest import run_script
from tests.workflows.tutorial_campaign import write_one_way_campaign


def parse_advised_command(text):
    return shlex.split(re.findall("`committor-xai (.*?)`", text)[-1])


@pytest.fixture(scope="module")
def campaign_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("campaigns")
    run_script(campaigns.__file__, directory, ".nc", "tps", "tis")
    yield directory
    shutil.rmtree(directory)


@pytest.fixture
def stop_after_batches(monkeypatch):
    """End a run by a count of graded batches, since a time budget depends on the machine."""

    def set_count(count):
        monkeypatch.setattr(budgeted_analysis, "has_plateaued", lambda looks: len(looks) >= count)

    return set_count


def test_advised_run_command_turns_one_way_campaign_into_report(
    tmp_path, monkeypatch, stop_after_batches
):
    monkeypatch.chdir(tmp_path)
    write_one_way_campaign("one way.nc", 40)
    shutil.copy("one way.nc", "original.nc")
    refusal = run_command("analyze", "one way.nc", "--out", "my report")
    arguments = parse_advised_command(refusal.output)
    assert arguments == ["run", "one way.nc", "--out", "my report", "--hours", "1"]

    stop_after_batches(2)
    result = run_command(*arguments)
    assert result.exit_code == 0, result.output
    summary = read_summary(tmp_path / "my report")
    assert summary["states"] == ["C_7eq", "C_7ax"]
    assert "phi" in summary["ranking"][0]
    assert summary["grade"] != "untested"
    assert "The histogram test" in read_page(tmp_path / "my report")
    assert filecmp.cmp("one way.nc", "original.nc", shallow=False)
    assert "finished" in run_command("status", "my report").output

    refusal = run_command("analyze", "one way.nc", "--out", "my report")
    assert parse_advised_command(refusal.output)[:3] == [
        "analyze",
        "one way.nc",
        "my report/run.shots",
    ]


def test_file_with_only_a_path_stops_at_good_grade_and_resumes_without_shots(tmp_path):
    toy = ocx.two_wells(n_spectators=1, friction=5.0)
    file, first_path = tmp_path / "first.nc", toy.initial_path(seed=0)
    storage = paths.Storage(str(file), "w", template=first_path[0])
    for item in (first_path, *toy.states):
        storage.save(item)
    storage.close()
    options = {"trust": True, "progress": False}
    analysis = ocx.collect_and_analyze(file, tmp_path / "out", **options)
    assert (analysis.grade, read_summary(tmp_path / "out")["stopped_by"]) == ("good", "good")
    assert analysis.model.validation.histogram.sharp
    assert len(analysis.data) > 3 * len(first_path)
    assert "committor-xai" not in analysis.verdict

    shots = ShotStore.read(tmp_path / "out" / "run.shots").shots
    ocx.collect_and_analyze(file, tmp_path / "out", **options)
    assert np.array_equal(ShotStore.read(tmp_path / "out" / "run.shots").shots, shots)


@pytest.mark.parametrize("name", ["tps.nc", "tis.nc"])
def test_run_adds_shots_to_two_way_and_tis_campaigns(
    campaign_directory, name, tmp_path, stop_after_batches
):
    stop_after_batches(2)
    analysis = ocx.collect_and_analyze(
        campaign_directory / name, tmp_path, trust=True, progress=False
    )
    collected = ocx.read_shots(tmp_path / "run.shots")
    assert analysis.data.n_shots > collected.n_shots >= 500
    assert analysis.ranking.index[0] == "x0"


def test_spent_budget_names_command_that_continues(campaign_directory, tmp_path):
    arguments = ["run", str(campaign_directory / "tis.nc"), "--trust", "--out", str(tmp_path)]
    assert run_command(*arguments, "--hours", "1e-9").exit_code == 0
    summary = read_summary(tmp_path)
    assert summary["stopped_by"] == "hours"
    assert parse_advised_command(summary["verdict"]) == [*arguments, "--hours", "2e-09"]


def test_run_rejects_bad_input_before_shooting(tmp_path):
    toy = ocx.two_wells()
    shots = ocx.CommittorCollector(toy.engine, toy.states, progress=False).run([toy.snapshot], 2)
    with pytest.raises(UnsupportedSourceError, match="Pass the campaign too"):
        ocx.collect_and_analyze(shots, tmp_path / "out")
    with pytest.raises(ValueError, match="--hours"):
        ocx.collect_and_analyze(shots, tmp_path / "out", hours=float("nan"))
    assert not (tmp_path / "out").exists()
