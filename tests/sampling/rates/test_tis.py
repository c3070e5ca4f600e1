"""reweight_paths on stock TIS campaigns, against OPS's own analysis."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import ops_committor_xai as ocx
from benchmarks.reference import rate_tis
from benchmarks.reference.rate_toys import X
from ops_committor_xai.utils.exceptions import UnsupportedSourceError
from tests.cli.commands import read_summary, run_command

pytestmark = pytest.mark.filterwarnings("ignore::ops_committor_xai.utils.progress.CommittorWarning")

N_STEPS = 200


@pytest.fixture(scope="module", params=[".nc", ".db"])
def campaign(request, tmp_path_factory):
    """A campaign, and its rates by StandardTISAnalysis."""
    path = tmp_path_factory.mktemp("tis") / f"tis{request.param}"
    if path.suffix == ".nc":
        expected = rate_tis.analyze_short_campaign(path, N_STEPS)
    else:
        command = [sys.executable, "-m", "benchmarks.reference.rate_tis", str(path), str(N_STEPS)]
        subprocess.run(command, check=True, cwd=Path(__file__).parents[3])
        expected = json.loads(Path(f"{path}.json").read_text())
    yield path, expected
    path.unlink()


def test_rates_match_stock_analysis(campaign):
    path, expected = campaign
    paths = ocx.reweight_paths(path, progress=False)
    for states in ("AB", "BA"):
        assert paths.get_rate(*states).value == pytest.approx(expected[states], rel=0.3)
    assert paths.kT == 1


def test_rate_with_given_flux_matches_plain_counts(campaign):
    path, expected = campaign
    paths = ocx.reweight_paths(path, flux={"A": 2.0, "B": 3.0}, discard=1, progress=False)
    assert paths.get_rate("A", "B").value == pytest.approx(2 * expected["probability A"], rel=1e-5)
    assert paths.get_rate("B", "A").value == pytest.approx(3 * expected["probability B"], rel=1e-5)
    table = paths.compute_crossing_probability("B", [-0.5, 9.0])
    assert table.index.name == "minus_x"
    assert table["probability"].tolist() == pytest.approx([1, expected["probability B"]], rel=1e-5)


def test_cv_object_and_stored_name_give_the_same_profile(campaign):
    paths = ocx.reweight_paths(campaign[0], progress=False)
    by_name, by_object = (ocx.free_energy(paths, cv, bins=7).values for cv in ("x", X))
    assert by_name == pytest.approx(by_object, abs=1e-4)


def test_command_reweights_without_sampling(campaign, tmp_path):
    assert run_command("rate", campaign[0], "--out", tmp_path).exit_code == 0
    assert read_summary(tmp_path)["quantities"]["rate B → A"]["value"] > 0
    assert not (tmp_path / "run.rates").exists()


def test_tps_campaign_is_refused(alanine_campaign):
    with pytest.raises(UnsupportedSourceError, match=r"no TIS steps.*RateSampler"):
        ocx.reweight_paths(alanine_campaign, progress=False)
