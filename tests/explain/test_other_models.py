"""The Explainer on classifiers, TS-DAR models, three states and network presets."""

import numpy as np
import pytest
from scipy.special import softmax

import ops_committor_xai as ocx
from tests.explain.planted import sample_normal, sample_shots


@pytest.fixture(scope="module")
def labeled_data():
    """Two rare classes, each of which shifts one feature."""
    labels = np.random.default_rng(0).choice(["rest", "lid", "hinge"], 600, p=[0.8, 0.1, 0.1])
    x = sample_normal(600, 10)
    x[labels == "lid", 2] += 6
    x[labels == "hinge", 7] -= 6
    return x, labels


@pytest.mark.parametrize("kind", ["mlp", "cnn", "forest"])
def test_explainer_finds_feature_of_each_class(labeled_data, kind):
    x, labels = labeled_data
    model = ocx.ClassifierTrainer(model=kind, epochs=20, progress=False).fit(x, labels)
    explainer = ocx.Explainer(model, x, labels=labels, progress=False)
    assert explainer.shap(x[:2]).shape == (2, 10, 3)
    for state, feature in {"lid": "x2", "hinge": "x7"}.items():
        assert explainer.ranking(state=state).index[0] == feature
        assert explainer.relevance(state=state).index[0] == feature
    assert {"x2", "x7"} <= set(explainer.consensus(["shap", "lime"]).common)
    if kind == "forest":
        assert explainer.distill(1, state="lid").best.names == ["x2"]
        assert explainer.faithfulness([2]).table["kept"][2] > 0.95


def test_explainer_supports_score_model_without_states():
    rng = np.random.default_rng(0)
    x = sample_normal(3000, 5)
    wells = np.convolve(np.repeat(rng.choice([-1, 1], 75), 40), np.ones(5) / 5, "same")
    x[:, 3] = wells + 0.15 * x[:, 3]
    model = ocx.TSDARTrainer(2, 3, progress=False).fit(x)
    explainer = ocx.Explainer(model, x, progress=False)
    for method in explainer.methods:
        assert explainer.ranking(method).index[0] == "x3"
    assert explainer.relevance().index[0] == "x3"
    formula = explainer.distill(1).best
    assert formula.text.startswith("score = ")
    assert formula.names == ["x3"]
    with pytest.raises(ValueError, match="needs a model of states"):
        explainer.by_region()


def test_explainer_gives_region_and_formula_for_three_states():
    x = sample_normal(600, 4)
    p = softmax(3 * np.column_stack([x[:, 0], x[:, 1], 0 * x[:, 0]]), axis=1)
    data = ocx.CommittorData(x, np.random.default_rng(0).multinomial(10, p))
    model = ocx.CommittorTrainer(preset="linear", progress=False).fit(data, validate=False)
    explainer = ocx.Explainer(model, data, progress=False)
    regions = explainer.by_region()
    assert list(regions.index.unique("region")) == ["near A", "near B", "near C", "barrier"]
    assert [regions.loc[f"near {state}"].index[0] for state in "AB"] == ["x0", "x1"]
    formula = explainer.distill(3, state="A")[3]
    assert np.abs(formula.committor(x) - p[:, 0]).mean() < 0.04


def test_distill_evaluates_network_on_held_out_shots():
    x = sample_normal(400, 4)
    data = sample_shots(x, x[:, 0] - x[:, 1])
    preset = ocx.NetworkPreset(hidden=(16,), epochs=20, learning_rate=0.01)
    model = ocx.CommittorTrainer(preset=preset, progress=False).fit(data)
    result = ocx.Explainer(model, data, progress=False).distill(2)
    assert result.model_loss == pytest.approx(model.validation.loss.value)
    training_indices = np.setdiff1d(np.arange(400), model.validation.rows)
    with pytest.raises(ValueError, match="Give the Explainer other shots"):
        ocx.Explainer(model, data[training_indices], progress=False).distill(2)
