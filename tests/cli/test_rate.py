"""The rate command, and the section on rates in the report of analyze."""

import pytest

from benchmarks.reference.rate_toys import CompiledSampler, RateToy, X
from ops_committor_xai import read_shots, two_wells
from tests.cli.commands import read_page, read_summary, run_command


def test_rate_samples_from_tps_campaign_and_resumes(tmp_path):
    campaign, output_directory = tmp_path / "tps.nc", tmp_path / "tps_rates"
    toy = two_wells(barrier=4.0, n_spectators=0, friction=5.0)
    toy.run_tps(campaign, 3, seed=0, progress=False)
    for n_shots in (70, 110):
        options = ["--shots", n_shots, "--coordinate", "u", "--trust", "--seed", 0]
        result = run_command("rate", campaign, *options)
        assert result.exit_code == 0, result.output
        assert read_shots(output_directory / "run.rates").n_shots == 2 * n_shots
    campaign.unlink()
    summary = read_summary(output_directory)
    assert not summary["is_reliable"]
    assert summary["quantities"]["rate A → B"]["high"] is None
    assert "do not determine a reliable rate" in read_page(output_directory)


@pytest.fixture(scope="module")
def rate_file(tmp_path_factory):
    path, system = tmp_path_factory.mktemp("rate") / "toy.rates", RateToy(barrier=4.0, friction=5.0)
    paths = CompiledSampler(system, path, coordinate=X, seed=0).run(system.build_path(), 800)
    return path, paths.get_rate("A", "B")


def test_rate_reports_rate_file(rate_file, tmp_path):
    path, expected = rate_file
    result = run_command("rate", path, "--out", tmp_path)
    assert f"{expected.value:.3g}" in result.output
    row = read_summary(tmp_path)["quantities"]["rate A → B"]
    assert (row["low"], row["high"]) == pytest.approx(expected.interval)
    assert read_page(tmp_path).count("<img") == 6
    assert "pass the campaign" in run_command("rate", path, "--shots", 900).output


def test_analyze_reports_rates_of_rate_file(rate_file, tmp_path):
    path, expected = rate_file
    options = ["--preset", "linear", "--no-relaxation", "--out", tmp_path]
    assert run_command("analyze", path, *options).exit_code == 0
    assert f"<td>{expected.value:.3g}</td>" in read_page(tmp_path)
