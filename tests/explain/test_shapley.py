import numpy as np
import pytest
import shap
import torch
from torch import nn

import ops_committor_xai as ocx
from ops_committor_xai.models.networks import Sum
from tests.explain.planted import (
    FunctionModule,
    build_random_network,
    compute_reference_shapley,
    create_explainer,
    sample_normal,
)

PAIRED = [ocx.Column(f"x{i}", group="abacbd"[i]) for i in range(6)]
PAIRS = [[0, 2], [1, 4], [3], [5]]


@pytest.mark.parametrize("n_outputs", [1, 3])
def test_shap_matches_definition_for_grouped_players(n_outputs):
    explainer = create_explainer(build_random_network([6, 12, n_outputs]), PAIRED)
    x = sample_normal(2, 6)
    result = explainer.shap(x)
    model, background = explainer.model, explainer.background
    expected = [
        compute_reference_shapley(model.compute_outputs, row, background, PAIRS) for row in x
    ]
    assert result.feature_names == list("abcd")
    np.testing.assert_allclose(result.values, np.squeeze(expected), atol=1e-6)
    assert not result.error_std.any()


def test_shap_enumeration_matches_shap_package():
    explainer = create_explainer(
        build_random_network([7, 12, 1], nn.ReLU), 7, background=sample_normal(9, 7, 1)
    )
    peer = shap.KernelExplainer(
        lambda x: explainer.model.compute_outputs(x)[:, 0], explainer.background
    )
    x = sample_normal(2, 7)
    expected = peer.shap_values(x, l1_reg=0, silent=True)
    np.testing.assert_allclose(explainer.shap(x, exact=True).values, expected, atol=1e-5)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
def test_shap_samples_match_enumeration_within_standard_errors(activation):
    network, x, background = (
        build_random_network([13, 16, 1], activation),
        sample_normal(4, 13),
        sample_normal(25, 13, 1),
    )
    exact = create_explainer(network, 13, background=background).shap(x, exact=True).values
    runs = [create_explainer(network, 13, background=background, seed=s).shap(x) for s in range(4)]
    errors = np.array([run.values - exact for run in runs])
    assert np.sqrt(np.mean(errors**2) / np.mean(exact**2)) < 0.04
    z_scores = errors / np.array([run.error_std for run in runs])
    assert 0.6 < np.sqrt(np.mean(z_scores**2)) < 1.5


@pytest.mark.parametrize("n_outputs", [1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_shap_samples_satisfy_efficiency_and_null_player(n_outputs, seed):
    explainer = create_explainer(
        build_random_network([60, 16, n_outputs], used_count=40, seed=seed), 60
    )
    x, model = sample_normal(3, 60, seed), explainer.model
    result = explainer.shap(x)
    mean = model.compute_outputs(explainer.background).mean(axis=0)
    np.testing.assert_allclose(
        result.values.sum(axis=1), np.squeeze(model.compute_outputs(x) - mean), atol=1e-5
    )
    np.testing.assert_allclose(result.base_values[0], mean.squeeze(), atol=1e-6)
    assert not result.values[:, 40:].any()


def test_shap_matches_closed_form_for_linear_model():
    network = build_random_network([30, 1])
    explainer, x = create_explainer(network, 30), sample_normal(5, 30)
    expected = network[0].weight.detach().numpy() * (x - explainer.background.mean(axis=0))
    np.testing.assert_allclose(explainer.shap(x).values, expected, atol=1e-6)


def test_shap_is_exact_for_linear_path_with_small_core():
    columns = [ocx.Column(f"x{i}", group=f"g{i % 7}") for i in range(28)]
    network = Sum(build_random_network([28, 2]), build_random_network([28, 8, 2], used_count=4))
    explainer, x = create_explainer(network, columns), sample_normal(2, 28)
    groups = [list(range(first, 28, 7)) for first in range(7)]
    model, background = explainer.model, explainer.background
    expected = [
        compute_reference_shapley(model.compute_outputs, row, background, groups) for row in x
    ]
    np.testing.assert_allclose(explainer.shap(x).values, expected, atol=1e-5)
    assert not explainer.shap(x, by="column").error_std.any()


def test_shap_attributes_step_functions_with_zero_gradient():
    network = FunctionModule(lambda *x: sum(torch.tanh(15 * column) for column in x))
    explainer, x = create_explainer(network, 20), sample_normal(3, 20)
    expected = np.tanh(15 * x) - np.tanh(15 * explainer.background).mean(axis=0)
    np.testing.assert_allclose(explainer.shap(x).values, expected, atol=1e-4)
    with pytest.warns(ocx.CommittorWarning, match="Raise passes="):
        explainer.shap(x, passes=400)


def test_shap_is_zero_for_row_equal_to_background():
    x = sample_normal(1, 20)
    result = create_explainer(build_random_network([20, 8, 1]), 20, background=x).shap(x)
    np.testing.assert_allclose(result.values, 0, atol=1e-6)


def test_shap_is_reproducible_with_seed():
    network, x = build_random_network([20, 8, 1]), sample_normal(2, 20)
    first, repeated, other = (
        create_explainer(network, 20, seed=s).shap(x).values for s in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("kind", ["tree", "forest"])
def test_shap_matches_definition_for_trees(kind):
    x = sample_normal(400, 6)
    labels = (x[:, 0] + x[:, 1] * x[:, 2] > 0).astype(int) + (x[:, 3] > 0.7)
    model = ocx.ClassifierTrainer(model=kind, progress=False).fit(x, labels)
    explainer = ocx.Explainer(model, x, x[:12], progress=False)
    result = explainer.shap(x[20:22], by={column.name: column.group for column in PAIRED})
    expected = [
        compute_reference_shapley(model.compute_outputs, row, x[:12], PAIRS) for row in x[20:22]
    ]
    np.testing.assert_allclose(result.values, expected, atol=1e-6)
    assert explainer.methods == ("shap", "lime")
    with pytest.raises(ValueError, match="requires a differentiable model"):
        explainer.lrp()


def test_shap_exact_rejects_too_many_players():
    with pytest.raises(ValueError, match="Omit exact=True"):
        create_explainer(build_random_network([30, 4, 1]), 30).shap(exact=True)
