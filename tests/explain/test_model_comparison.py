"""compare_models, on committors with planted differences and with none."""

import mdtraj as md
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ops_committor_xai as ocx
from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from tests.cli.commands import read_page, read_summary, run_command
from tests.models.committor.planted import draw_counts, draw_points, fit_model

MEAN_ABSOLUTE_NORMAL = np.sqrt(2 / np.pi)


def explain(weights, seed, offset=0.0, names=None, x=None, **keywords):
    x = draw_points(800, len(weights), seed) if x is None else x
    counts = draw_counts(expit(2 * (x @ weights + offset)), 4, seed)
    data = ocx.CommittorData(x, counts, names or [*"abcd"][: len(weights)], **keywords)
    return ocx.Explainer(fit_model(data, "linear"), data, progress=False)


def get_significant(table):
    return set(table[table["significant"]].index.get_level_values("feature"))


def build_peptide(sequence, ion):
    topology = md.Topology()
    chain = topology.add_chain()
    for number, name in enumerate(sequence.split(), 1):
        topology.add_atom("CA", md.element.carbon, topology.add_residue(name, chain, number))
    element = md.element.get_by_symbol(ion)
    topology.add_atom(ion.upper(), element, topology.add_residue(ion.upper(), chain, 99))
    return topology


@pytest.fixture(scope="module")
def reference():
    return explain([1, 0.5, 0, 0], seed=0)


def test_compare_models_finds_planted_importance(reference):
    comparison = ocx.compare_models({"wt": reference, "mutant": explain([1, 0.5, 0.6, 0], seed=1)})
    assert get_significant(comparison.importance) == {"c"}
    row = comparison.importance.loc["mutant", "c"]
    assert row["low"] < 0.6 * MEAN_ABSOLUTE_NORMAL < row["high"]
    assert not get_significant(comparison.transition_state)
    assert comparison.transfer["significant"].all()
    assert "the importance changes for c by +0." in comparison.finding


def test_compare_models_finds_planted_shift_and_its_excess_loss(reference):
    mutant = explain([1, 0.5, 0, 0], seed=2, offset=0.5)
    comparison = ocx.compare_models({"wt": reference, "mutant": mutant})
    # For standard normal features, the mean on the plane w·x + c = 0 is -c w / |w|².
    expected = pd.Series([-0.4, -0.2, 0, 0], [*"abcd"])
    shifts = comparison.transition_state.loc["mutant"].sort_index()
    assert ((shifts["difference"] - expected).abs() < 2.5 * shifts["error"]).all()
    assert shifts.loc["a", "significant"]
    assert not get_significant(comparison.importance)
    q = mutant.dataset.x @ [1, 0.5, 0, 0]
    p, wrong_p = expit(2 * q + 1), expit(2 * q)
    divergence = np.mean(p * np.log(p / wrong_p) + (1 - p) * np.log((1 - p) / (1 - wrong_p)))
    row = comparison.transfer.loc["wt", "mutant"]
    assert row["q_shift"] == pytest.approx(0.5, abs=0.1)
    assert "The dividing surface moves" in comparison.finding
    assert row["excess_loss"] == pytest.approx(divergence, abs=0.025)


def test_compare_models_intervals_cover_zero_for_identical_systems():
    explainers = [explain([1, 0.5, 0.2, 0], seed) for seed in range(10, 26)]
    comparisons = [
        ocx.compare_models({"first": first, "second": second})
        for first, second in zip(explainers[::2], explainers[1::2], strict=True)
    ]
    for field in ("importance", "transition_state"):
        table = pd.concat(getattr(comparison, field) for comparison in comparisons)
        assert (table["low"] * table["high"] < 0).mean() > 0.87
        assert table["significant"].sum() <= 1
    transfer = pd.concat(comparison.transfer for comparison in comparisons)
    assert transfer["significant"].sum() <= 2
    assert (transfer["q_shift"].abs() < 1.96 * transfer["q_shift_error"]).mean() >= 0.75


def test_compare_models_joins_features_that_correlate_in_either_system(reference):
    x = draw_points(800, 4, seed=3)
    x[:, 2] = x[:, 0] + 0.02 * x[:, 2]
    comparison = ocx.compare_models({"wt": reference, "twin": explain([0, 0.5, 1, 0], 3, x=x)})
    assert set(comparison.importance.loc["twin"].index) == {"a", "b", "d"}
    assert not get_significant(comparison.importance)


def test_compare_models_reports_shift_of_angle_across_pi():
    explainers = {}
    for seed, (name, center) in enumerate({"first": np.pi - 0.1, "second": 0.1 - np.pi}.items()):
        progress, noise = draw_points(800, 2, seed).T
        angle = center + 0.3 * noise
        columns = ["s", *(Column(f"{f} phi", "phi", kind=f"{f}_dihedral") for f in ("sin", "cos"))]
        x = np.column_stack([progress, np.sin(angle), np.cos(angle)])
        explainers[name] = explain([1, 0, 0], seed, names=columns, x=x)
    row = ocx.compare_models(explainers).transition_state.loc["second", "phi"]
    assert row["difference"] == pytest.approx(0.2, abs=0.05)


def test_compare_models_matches_substituted_residue_by_number():
    first = explain([1, 0.5, 0], 0, names=["phi ALA2", "phi SER3", "chi1 SER3"])
    second = explain([0.5, 1], 1, names=["phi GLY3", "phi ALA2"])
    comparison = ocx.compare_models({"wt": first, "S3G": second})
    assert set(comparison.importance.loc["S3G"].index) == {"phi ALA2", "phi SER3"}
    assert not comparison.transfer["significant"].any()
    assert any("S3G lacks" in note and "chi1 SER3" in note for note in comparison.notes)


def test_compare_models_matches_insertion_and_ion_by_alignment():
    first = explain([1, 0.5, 0], 0, names=["phi ALA2", "distance Na-ALA3:CA", "phi TRP4"])
    names = ["phi ALA2", "phi ALA4", "distance K-ALA5:CA", "phi PHE6"]
    second = explain([0, 1, 0.5, 0], 1, names=names)
    topologies = {
        "wt": build_peptide("MET ALA ALA TRP LYS", "Na"),
        "insertion": build_peptide("GLY ALA MET ALA ALA PHE LYS", "K"),
    }
    comparison = ocx.compare_models({"wt": first, "insertion": second}, topologies=topologies)
    assert set(comparison.importance.loc["insertion"].index) == set(first.model.names)
    assert not get_significant(comparison.importance)
    assert not comparison.transfer["significant"].any()


def test_compare_models_without_shots_omits_transfer(reference):
    without_shots = ocx.Explainer(reference.model, progress=False)
    comparison = ocx.compare_models({"first": without_shots, "second": without_shots})
    assert comparison.transfer.empty
    assert "has no shots" in repr(comparison)


def test_compare_models_rejects_unusable_input(reference):
    with pytest.raises(ValueError, match="two or more"):
        ocx.compare_models({"wt": reference})
    with pytest.raises(TypeError, match=r"explainers\['mutant'\]"):
        ocx.compare_models({"wt": reference, "mutant": reference.model})
    with pytest.raises(IncompatibleDataError, match="share no feature"):
        ocx.compare_models({"wt": reference, "mutant": explain([1], 1, names=["z"])})
    with pytest.raises(IncompatibleDataError, match="same order"):
        ocx.compare_models({"wt": reference, "mutant": explain([1], 1, state_names=["B", "A"])})


def test_compare_command_writes_report(tmp_path):
    for seed, (name, weights) in enumerate({"wt": [1, 0], "mutant": [1, 0.7]}.items()):
        x = draw_points(500, 2, seed)
        values = np.column_stack([x, draw_counts(expit(2 * x @ weights), 4, seed)])
        table = pd.DataFrame(values, columns=["a", "<b>", "n_A", "n_B"])
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    files = [tmp_path / "wt.csv", f"A5G={tmp_path / 'mutant.csv'}"]
    result = run_command("compare", *files, "--out", tmp_path / "out")
    assert "From wt to A5G, the importance changes for <b> by +0." in result.output
    assert read_summary(tmp_path / "out")["importance"][0]["feature"] == "<b>"
    assert "<b>" not in read_page(tmp_path / "out")
    assert run_command("compare", files[0], "--out", tmp_path / "out").exit_code == 2
