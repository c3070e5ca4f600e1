import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.workflows.studies import run
from ops_committor_xai.workflows.studies.data import StudyData
from ops_committor_xai.workflows.studies.evidence import (
    LEARNED_Q,
    compare_with_q,
    compute_histogram_statistics,
)
from ops_committor_xai.workflows.studies.stages import StageRunner


@pytest.mark.parametrize("name", run.STUDIES)
def test_bundled_study_is_consistent_and_below_size_limit(name):
    study = ocx.load_study(name)
    stages = [column[:-2] for column in study.configurations if column.endswith(" A")]
    assert np.array_equal(sum(map(study.get_stage_counts, stages)), study.shots.counts)
    assert study.shots.n_shots >= 5000
    assert len(study.sample_values) == len(study.samples)
    assert (Path(run.__file__).parent / name.replace("-", "_") / "data.npz").stat().st_size < 5e6


def test_load_study_lists_valid_names_for_unknown_name():
    with pytest.raises(ValueError, match="nacl, alanine-water, magnesium-rna"):
        ocx.load_study("salt")


def test_study_data_round_trips_within_quantization_error(tmp_path):
    study = ocx.load_study("nacl")
    subset = study[np.arange(len(study.shots)) < 40]
    subset.save(tmp_path / "subset.npz")
    loaded = ocx.load_study("nacl", tmp_path / "subset.npz")
    assert (
        np.abs(loaded.shots.x - subset.shots.x) <= 1e-5 * np.ptp(subset.shots.x, axis=0) + 1e-12
    ).all()
    pd.testing.assert_frame_equal(loaded.configurations, subset.configurations)
    assert np.array_equal(loaded.crossings["r"].velocity, study.crossings["r"].velocity)


def build_study(p, n_shots, rng, **coordinates):
    n_b = rng.binomial(n_shots, p)
    table = pd.DataFrame({**coordinates, "survey A": n_shots - n_b, "survey B": n_b})
    table["source_path"] = np.arange(len(table))
    shots = ocx.CommittorData(table[list(coordinates)], table[["survey A", "survey B"]])
    return StudyData(shots, table, None, None)


def test_histogram_spread_matches_true_committors():
    rng = np.random.default_rng(0)
    study = build_study(rng.uniform(0.3, 0.7, 2000), 10, rng, x=np.zeros(2000))
    row = compute_histogram_statistics(study, {"flat": "survey"}).loc["flat"]
    assert row["spread"] == pytest.approx(0.4 / 12**0.5, abs=3 * row["spread_error"])


def test_compare_with_q_detects_incomplete_but_not_true_coordinate():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 600))
    study = build_study((1 + np.tanh(x + y)) / 2, 2, rng, x=x, y=y)
    model = ocx.CommittorTrainer(preset="linear", progress=False).fit(study.shots)
    study = dataclasses.replace(
        study, configurations=study.configurations.assign(true=(x + y) ** 3)
    )
    table = compare_with_q(study, model, ["x", "true"])
    assert table.loc["x", "low"] > 0.1
    assert table.loc["true", "low"] < 0.005
    assert table.loc[LEARNED_Q, "excess"] == 0


def test_stage_runner_resumes_from_files(tmp_path):
    system, runner = ocx.alanine_dipeptide(), StageRunner(tmp_path, effort=0.5, progress=False)
    phi = ocx.BiasCoordinate.dihedral("phi", [4, 6, 8, 14])

    def run_stages(distance):
        samples = runner.run_windows(system, [phi], [(0.0, 500, 12)], 10)
        survey = runner.run_survey(system, "survey", samples, np.arange(6))
        return survey, runner.run_histogram_test(system, "test", survey, distance, 4)

    survey, test = run_stages(np.arange(6.0))
    assert (len(survey.table), len(test.table)) == (12, 20)
    assert np.array_equal(test.coordinates, survey.coordinates[:2])
    pd.testing.assert_frame_equal(run_stages(6 - np.arange(6.0))[1].table, test.table)
