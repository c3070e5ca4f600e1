import hashlib
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ops_committor_xai as ocx
from tests.cli.commands import read_page, read_summary, run_command

MARKUP_NAME = "<script>alert(1)</script> $\\frac{$ {{7*7}}"


def write_table(path, weights, row_count=300, shot_count=4):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, len(weights))), columns=list(weights))
    b_counts = rng.binomial(shot_count, expit(table @ pd.Series(weights)))
    table.assign(n_A=shot_count - b_counts, n_B=b_counts).to_csv(path)
    return table


def test_analyze_recovers_table_ranking_and_escapes_names(tmp_path):
    weights = {"a": 0, "second": 1.5, "b": 0, MARKUP_NAME: 3, "c": 0}
    table = write_table(tmp_path / "shots.csv", weights)
    assert run_command("analyze", tmp_path / "shots.csv", "--out", tmp_path).exit_code == 0

    summary = read_summary(tmp_path)
    assert summary["n_shots"] == 1200
    assert summary["ranking"][:2] == [MARKUP_NAME, "second"]
    p = expit(table @ pd.Series(weights))
    entropy = -(p * np.log(p) + (1 - p) * np.log(1 - p)).mean()
    assert summary["held_out_loss"] == pytest.approx(entropy, abs=0.04)
    assert np.abs(ocx.load_model(tmp_path / "model.ocx").committor(table) - p).mean() < 0.03

    page = read_page(tmp_path)
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "is omitted" not in page
    assert set(re.findall(r'src="(\w+)', page)) == {"data"}
    assert set(re.findall(r'href="(.*?)"', page)) == {f.name for f in tmp_path.glob("figure_*")}


def test_analyze_does_not_rank_noise(tmp_path):
    write_table(tmp_path / "shots.csv", dict.fromkeys("xyz", 0))
    result = run_command("analyze", tmp_path / "shots.csv", "--out", tmp_path)
    assert "No signal" in result.output
    assert read_summary(tmp_path)["ranking"] == []
    assert "Feature importance" not in read_page(tmp_path)


def test_analyze_modifies_campaign_only_with_write_cv(tmp_path, alanine_campaign):
    campaign = shutil.copy(alanine_campaign, tmp_path / "my tps é.nc")
    original_digest = hashlib.sha1(campaign.read_bytes()).digest()
    arguments = ["analyze", campaign, "--out", tmp_path, "--feature", "phi", "--preset", "linear"]
    assert run_command(*arguments).exit_code == 0
    assert hashlib.sha1(campaign.read_bytes()).digest() == original_digest

    assert run_command(*arguments, "--write-cv", "q").exit_code == 0
    frames = ocx.read_shots(campaign).frames
    expected = ocx.load_model(tmp_path / "model.ocx").q(frames)
    np.testing.assert_allclose(ocx.load_cv(campaign, "q").compute(frames)[:, 0], expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("few.csv", "x,n_A,n_B\n0.1,1,0\n0.2,0,1\n", "Too few shots"),
        ("one.csv", "x,n_A,n_B\n" + "".join(f"0.{i},3,0\n" for i in range(30)), "single outcome"),
        ("nan.csv", "x,n_A,n_B\n0.1,1,0\nnan,0,1\n0.3,1,0\n", "NaN in line 3"),
        ("other.nc", "not a campaign", "OPS"),
    ],
)
def test_analyze_reports_invalid_input(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    result = run_command("analyze", tmp_path / name, "--out", tmp_path / "out")
    assert result.exit_code == 1
    assert message in result.output
    assert not (tmp_path / "out" / "report.html").exists()
