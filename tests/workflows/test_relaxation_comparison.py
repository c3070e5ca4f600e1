import json
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import ops_committor_xai as ocx
from ops_committor_xai.cli.main import main
from ops_committor_xai.systems import toys
from ops_committor_xai.workflows import analysis as analysis_module
from ops_committor_xai.workflows.relaxation import compare_with_relaxation
from ops_committor_xai.workflows.reports.relaxation import add_relaxation_section
from ops_committor_xai.workflows.reports.report import Report
from tests.models.relaxation.saddle import Saddle


@pytest.fixture(scope="module")
def diffusive_shot_file(tmp_path_factory):
    path, system = tmp_path_factory.mktemp("toy") / "toy.shots", toys.two_wells(n_spectators=0)
    starts = system.build_snapshots(system.sample_transition_points(60, 0))
    ocx.CommittorCollector(system.engine, system.states, path, seed=0, progress=False).run(
        starts, 3
    )
    return path


def test_analyze_compares_models_on_the_same_shots(tmp_path):
    saddle = Saddle()
    shots = saddle.draw_shots(200, 2, seed=0)
    analysis = ocx.analyze(shots, saddle.visible_cv, engine=saddle.engine, progress=False)
    comparison = analysis.relaxation
    structural, relaxed = comparison.validations.values()
    assert analysis.model.preset == "default" and np.array_equal(structural.rows, relaxed.rows)
    assert comparison.gain.value == pytest.approx(structural.loss.value - relaxed.loss.value)
    assert comparison.is_better and "predicts better" in str(analysis)

    report = Report("Title", analysis.model, "", "")
    add_relaxation_section(report, comparison)
    assert "Cost per frame" in report.write(tmp_path).read_text()
    assert json.loads((tmp_path / "summary.json").read_text())["relaxation"]["is_better"]
    assert ocx.load_model(tmp_path / "relaxation.ocx").preset == "relaxation"


def test_comparison_says_that_relaxation_does_not_help_diffusive_dynamics(diffusive_shot_file):
    shots = ocx.read_shots(diffusive_shot_file)
    model = ocx.CommittorTrainer(progress=False).fit(shots)
    comparison = compare_with_relaxation(shots, model, progress=False)
    assert not comparison.is_better and "does not help" in comparison.verdict


def test_analyze_without_engine_skips_relaxation_unless_requested():
    shots = Saddle().draw_shots(50, 1, seed=0)
    assert ocx.analyze(shots, progress=False).relaxation is None
    with pytest.raises(ValueError, match="stores no engine"):
        ocx.analyze(shots, relaxation=True, progress=False)


def test_slow_relaxation_gives_a_command_that_fits_it(diffusive_shot_file, tmp_path, monkeypatch):
    monkeypatch.setattr(analysis_module, "MAX_AUTOMATIC_SECONDS", 0.0)
    monkeypatch.setattr(analysis_module, "add_committor_sections", lambda *_: None)
    output_directory = tmp_path / "my results"
    arguments = ["analyze", str(diffusive_shot_file), "--out", str(output_directory)]
    output = CliRunner().invoke(main, arguments, catch_exceptions=False).output
    assert "It would take about" in output and not (output_directory / "relaxation.ocx").exists()
    command = output.split("on one worker: run `")[1].split("`")[0]
    CliRunner().invoke(main, shlex.split(command)[1:], catch_exceptions=False)
    assert {"relaxation.ocx", "relaxations.cache"} <= {p.name for p in output_directory.iterdir()}
