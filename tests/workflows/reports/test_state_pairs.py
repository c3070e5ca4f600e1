import json

import numpy as np
import pytest
from scipy.special import softmax

import ops_committor_xai as ocx
from ops_committor_xai.cvs.coordinates import CoordinatesCV
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.workflows.reports.report import Report
from ops_committor_xai.workflows.reports.state_pairs import add_pair_sections

# The logits of A, B and C are 0, 3 x0 and 3 x1.
WEIGHTS = np.array([[0, 3, 0], [0, 0, 3], [0, 0, 0]])


@pytest.fixture(scope="module")
def analysis():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(400, 3))
    counts = generator.multinomial(7, softmax(x @ WEIGHTS, axis=1))
    features = ocx.Features([CoordinatesCV("position", 3)])
    return ocx.analyze(
        ocx.CommittorData(x, counts, features=features), preset="linear", progress=False
    )


def test_to_cvs_gives_half_log_odds_of_each_pair(analysis):
    x = np.random.default_rng(1).normal(0, 0.5, (50, 3))
    snapshots = Frames(x[:, None]).to_snapshots()
    cvs = {cv.name: cv for cv in analysis.to_cvs("q")}
    assert list(cvs) == ["q", "q_A_to_B", "q_A_to_C", "q_B_to_C"]
    logits = dict(zip("ABC", (x @ WEIGHTS).T, strict=True))
    for first, second in analysis.pairs:
        actual = cvs[f"q_{first}_to_{second}"](snapshots)
        np.testing.assert_allclose(actual, (logits[second] - logits[first]) / 2, atol=0.3)


def test_add_pair_sections_explains_each_pair_and_notes_missing_ones(analysis, tmp_path):
    report = Report("title", None, "finding", "verdict")
    add_pair_sections(
        report, "ABC", {pair: analysis.pairs[pair] for pair in [("A", "B"), ("A", "C")]}
    )
    page = report.write(tmp_path).read_text()
    entries = json.loads((tmp_path / "summary.json").read_text())["pairs"]
    assert [entry["ranking"][0] for entry in entries] == analysis.data.names[:2]
    assert ocx.load_model(tmp_path / entries[1]["model"]).state_names == ("A", "C")
    assert "B against C is omitted" in page


def test_select_states_keeps_shots_of_selected_states():
    data = ocx.CommittorData([1.0, 2.0, 3.0], [[1, 2, 3], [0, 4, 0], [5, 0, 0]], blocks=[7, 8, 9])
    selected = data.select_states(["C", "A"])
    assert selected.counts.tolist() == [[3, 1], [0, 5]]
    assert selected.blocks.tolist() == [7, 9]
    for names in (["A"], ["A", "A"], ["A", "X"]):
        with pytest.raises(ValueError, match="two or more of"):
            data.select_states(names)
