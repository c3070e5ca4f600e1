import numpy as np
import pandas as pd
import pytest
import shap
import torch
from captum.attr import LRP, DeepLift
from torch import nn

import ops_committor_xai as ocx
from ops_committor_xai.explain.attributor import METHODS
from ops_committor_xai.explain.lrp import RULES
from ops_committor_xai.models.networks import (
    Stereographic,
    Sum,
    UnitNorm,
    build_linear_layer,
    seed_torch,
)
from tests.explain.planted import (
    FunctionModule,
    build_random_network,
    create_explainer,
    sample_normal,
    sample_shots,
)


def _build_networks():
    with seed_torch(0):
        shared = nn.ReLU(inplace=True)
        return {
            "perceptron": build_random_network([12, 16, 16, 1], nn.LeakyReLU),
            "branches": Sum(nn.Linear(12, 3), build_random_network([12, 8, 3])),
            "reused activation": nn.Sequential(
                nn.Linear(12, 9), shared, nn.Linear(9, 9), shared, nn.Linear(9, 1)
            ),
            "convolution": nn.Sequential(
                *(nn.Unflatten(1, (1, 12)), nn.Conv1d(1, 4, 3, padding=1), nn.SELU()),
                *(nn.MaxPool1d(2), nn.Flatten(), nn.Linear(24, 3)),
            ),
            "softmax": nn.Sequential(
                nn.Linear(12, 3), nn.Softmax(-1), Stereographic(), nn.Linear(3, 1)
            ),
            "unit vector": nn.Sequential(nn.Linear(12, 3), UnitNorm(), nn.Linear(3, 1)),
            "product": FunctionModule(lambda a, b, c, *_: a * b + torch.sin(c) / (2 + a**2)),
        }  # fmt: skip


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", _build_networks())
def test_lrp_conserves_relevance(name, rule):
    explainer, x = create_explainer(_build_networks()[name], 12), sample_normal(6, 12)
    result, model = explainer.lrp(x, rule=rule), explainer.model
    output_change = model.compute_outputs(x) - model.compute_outputs(
        explainer.background.mean(axis=0)
    )
    np.testing.assert_allclose(result.values.sum(axis=1), output_change.squeeze(), atol=2e-4)
    total = result.values.sum(axis=1) + result.base_values
    np.testing.assert_allclose(total, model.compute_outputs(x).squeeze(), atol=2e-4)


def test_lrp_without_biases_matches_captum():
    network, x = build_random_network([8, 10, 10, 1], nn.ReLU), sample_normal(5, 8)
    for layer in network[::2]:
        layer.bias.data.zero_()
    actual = create_explainer(network, 8, background=np.zeros((1, 8))).lrp(x).values
    expected = LRP(network).attribute(torch.tensor(x, dtype=torch.float32, requires_grad=True))
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)


@pytest.mark.filterwarnings("ignore:Setting forward, backward hooks")
def test_lrp_with_biases_matches_captum_rescale_rule():
    network, x, reference = (
        build_random_network([8, 10, 10, 1]),
        sample_normal(5, 8),
        sample_normal(1, 8, 1),
    )
    actual = create_explainer(network, 8, background=reference).lrp(x).values
    inputs = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    expected = DeepLift(network).attribute(inputs, torch.tensor(reference, dtype=torch.float32))
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [3, 1, -2]),
        ({"epsilon": 2}, [1.5, 0.5, -1]),
        ({"rule": "gamma", "gamma": 1}, [2, 2 / 3, -2 / 3]),
        ({"rule": "zplus"}, [1.5, 0.5, 0]),
    ],
)
def test_lrp_rules_match_closed_form(options, expected):
    explainer = create_explainer(
        build_linear_layer(np.array([[3, 1, -2]]), [5]), 3, background=np.zeros((1, 3))
    )
    np.testing.assert_allclose(explainer.lrp(np.ones(3), **options).values[0], expected, atol=1e-6)


def test_lrp_warns_on_unsupported_operation():
    with pytest.warns(ocx.CommittorWarning, match="LRP lost"):
        create_explainer(FunctionModule(lambda a, b: torch.sinh(2 * a) + b), 2).lrp()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("n_outputs", [1, 3])
def test_attribution_is_zero_for_irrelevant_inputs(method, n_outputs):
    explainer = create_explainer(
        build_random_network([15, 10, n_outputs], used_count=4), 15, sample_normal(10, 15)
    )
    result = getattr(explainer, method)()
    sizes = np.abs(result.values).reshape(10, 15, -1).mean(axis=(0, 2))
    assert result.shape == (10, 15, 3)[: 2 + (n_outputs > 1)]
    assert sizes[4:].max() <= (0.03 * sizes[:4].min() if method == "lime" else 0)


def test_lime_recovers_local_slopes_of_quadratic():
    explainer, x = (
        create_explainer(FunctionModule(lambda a, b, c: a * b + 2 * c), 3),
        sample_normal(4, 3),
    )
    slopes = np.column_stack([x[:, 1], x[:, 0], np.full(4, 2)])
    expected = slopes * (x - explainer.background.mean(axis=0))
    np.testing.assert_allclose(explainer.lime(x).values, expected, atol=1e-5)


def test_lime_standard_errors_match_variation_between_seeds():
    network, x, background = (
        build_random_network([40, 16, 1]),
        sample_normal(5, 40),
        sample_normal(50, 40, 1),
    )
    first, second = (
        create_explainer(network, 40, background=background, seed=s).lime(x) for s in (0, 1)
    )
    assert np.corrcoef(first.values.ravel(), second.values.ravel())[0, 1] > 0.99
    z_scores = (first.values - second.values) / np.hypot(first.error_std, second.error_std)
    assert 0.8 < z_scores.std() < 1.25


def test_saliency_equals_gradient_norm_over_group():
    columns = [ocx.Column("a", "ab"), ocx.Column("b", "ab"), ocx.Column("c")]
    explainer, x = (
        create_explainer(FunctionModule(lambda a, b, c: a * b - c**2), columns),
        sample_normal(4, 3),
    )
    expected = np.column_stack([np.hypot(x[:, 0], x[:, 1]), 2 * np.abs(x[:, 2])])
    np.testing.assert_allclose(explainer.saliency(x).values, expected, rtol=1e-5)
    np.testing.assert_allclose(
        explainer.saliency(x, by="column").values[:, 0], abs(x[:, 1]), rtol=1e-5
    )


def test_attribution_is_invariant_to_feature_units():
    x = sample_normal(300, 3)
    results = []
    for units in ([1, 1, 1], [1000, 0.01, 1]):
        data = sample_shots(x * units, x[:, 0] - x[:, 1])
        model = ocx.CommittorTrainer(preset="linear", progress=False).fit(data, validate=False)
        explainer = ocx.Explainer(model, data, progress=False)
        results.append([getattr(explainer, method)().values for method in METHODS])
    np.testing.assert_allclose(*results, atol=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_explanation_is_accepted_by_shap_plots(correlated_explainer, correlated_data):
    result = correlated_explainer.shap(correlated_data.x[:20])
    for ax in (shap.plots.bar(result, show=False), shap.plots.waterfall(result[0], show=False)):
        assert any(label.get_text().endswith("b") for label in ax.get_yticklabels())
    shap.plots.beeswarm(result, show=False)
    multi_output = create_explainer(build_random_network([4, 5, 3]), 4).lrp()
    np.testing.assert_array_equal(multi_output[:, :, "B"].values, multi_output.values[..., 1])


def test_explainer_matches_dataframe_columns_by_name(correlated_explainer, correlated_data):
    table = pd.DataFrame(correlated_data.x[:3], columns=correlated_data.names).iloc[:, ::-1]
    np.testing.assert_allclose(
        correlated_explainer.lrp(table).values, correlated_explainer.lrp(correlated_data[:3]).values
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.shap(np.zeros((2, 5))), "shape"),
        (lambda e: e.shap(np.full((1, 12), np.nan)), "'a' is nan"),
        (lambda e: e.shap(by="residue"), "by='residue' is unknown"),
        (lambda e: e.ranking(by={"z": "label"}), "names the group 'z'"),
        (lambda e: e.ranking("SHAP"), "method='SHAP' is unknown"),
        (lambda e: e.ranking(state="C"), "none of this model's"),
        (lambda e: e.lime(n_samples=10), "Pass at least 26"),
        (lambda e: e.lrp(rule="alpha"), "rule='alpha' is unknown"),
        (lambda e: e.plane(["a", "z"]), "two of the model's groups"),
        (lambda e: ocx.Explainer(e.model, np.zeros((0, 12))), "nothing to explain"),
        (lambda e: ocx.Explainer(e.model, background=np.zeros((20_000, 12))), "sample of 50"),
        (lambda e: ocx.Explainer(e.model, np.zeros((2, 12)), labels=["A", "Z"]), "label Z"),
        (lambda e: ocx.Explainer(e.model, np.zeros((2, 12)), blocks=[1]), "one label for each"),
    ],
)
def test_explainer_rejects_invalid_arguments(correlated_explainer, call, message):
    with pytest.raises(ValueError, match=message):
        call(correlated_explainer)
