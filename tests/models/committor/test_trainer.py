from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special
from sklearn.linear_model import LogisticRegression
from torch import nn

import ops_committor_xai as ocx
from ops_committor_xai.models.committor.presets import MAGNESIUM, REVIEW
from ops_committor_xai.utils.exceptions import InsufficientDataError
from tests.models.committor.planted import (
    compute_linear_q,
    compute_nonlinear_q,
    compute_rms_error,
    draw_counts,
    draw_points,
    draw_shots,
    fit_model,
)

SMALL_PRESET = ocx.NetworkPreset(hidden=(16,), learning_rate=0.02, epochs=40)


def test_linear_preset_matches_logistic_regression():
    data = draw_shots(compute_linear_q, 3000, 1)
    reference = LogisticRegression().fit(data.x, data.counts[:, 1])
    model = fit_model(data, "linear")
    np.testing.assert_allclose(2 * model.q(data.x), reference.decision_function(data.x), 0.02, 0.03)
    np.testing.assert_allclose(model.committor(data.x), (1 + np.tanh(model.q(data.x))) / 2)


@pytest.mark.parametrize("preset", ["default", SMALL_PRESET])
def test_erfc_link_recovers_true_coordinate(preset):
    x = draw_points(1000, 2)
    model = fit_model(
        ocx.CommittorData(x, draw_counts(special.erfc(-x[:, 0]) / 2, 50)), preset, link="erfc"
    )
    barrier_points = x[np.abs(x[:, 0]) < 1]
    assert np.std(model.q(barrier_points) - barrier_points[:, 0]) < 0.05
    np.testing.assert_allclose(model.committor(x), special.erfc(-model.q(x)) / 2, atol=1e-12)


def test_published_presets_have_published_layers():
    def get_layers(preset, layer_type):
        return [layer for layer in preset.build_network(90, 1) if isinstance(layer, layer_type)]

    assert [x.out_features for x in get_layers(REVIEW, nn.Linear)] == [400, 200, 400, 200, 400, 1]
    assert [x.negative_slope for x in get_layers(REVIEW, nn.LeakyReLU)] == [0.01] * 5
    assert [x.p for x in get_layers(REVIEW, nn.Dropout)] == [0.5] * 5
    assert [x.out_features for x in get_layers(MAGNESIUM, nn.Linear)] == [256] * 5 + [1]
    assert (
        [x.p for x in get_layers(MAGNESIUM, nn.Dropout)]
        == [MAGNESIUM.build_network(90, 1)[-2].p]
        == [0.3]
    )


@pytest.mark.parametrize(("preset", "n_tested"), [("review", 120), ("magnesium", 60)])
def test_published_presets_fit_and_hold_out_test_fraction(preset, n_tested):
    model = fit_model(draw_shots(compute_linear_q, 300, 5), preset)
    assert compute_rms_error(model, compute_linear_q) < 0.12
    assert len(model.validation.rows) == n_tested
    with pytest.raises(ValueError, match="no uncertainty"):
        model.uncertainty(draw_points(3))


def test_network_preset_fits_three_states():
    x = draw_points(600, 3)
    exact = special.softmax(2 * x, axis=1)
    model = fit_model(
        ocx.CommittorData(x, np.random.default_rng(0).multinomial(10, exact)), SMALL_PRESET
    )
    assert np.std(model.committor(x) - exact) < 0.04


class Parabola(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(2, 4))

    def forward(self, z):
        return z @ self.weights[0] + z**2 @ self.weights[1]


def test_custom_module_is_copied_and_required_on_load(tmp_path):
    module, x = Parabola(), draw_points(10)
    model = fit_model(draw_shots(compute_linear_q, 500, 10), replace(SMALL_PRESET, module=module))
    assert compute_rms_error(model, compute_linear_q) < 0.04
    assert not module.weights.any()
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="your own torch module Parabola"):
        ocx.load_model(tmp_path / "model")
    np.testing.assert_array_equal(ocx.load_model(tmp_path / "model", [module]).q(x), model.q(x))


@pytest.mark.parametrize("module", [nn.Linear(7, 1), nn.Linear(4, 2)])
def test_fit_rejects_module_with_wrong_shape(module):
    with pytest.raises(ValueError, match=r"\(rows, 4\) to \(rows, 1\)"):
        fit_model(draw_shots(compute_linear_q), module)


def test_warm_start_improves_initial_model(curved_data):
    initial_model = fit_model(curved_data[:40], validate=False)
    assert initial_model.validation is None
    refitted_model = fit_model(
        curved_data.select(curved_data.names[::-1]), warm_start=initial_model, validate=False
    )
    assert compute_rms_error(refitted_model, compute_nonlinear_q) < min(
        0.04, compute_rms_error(initial_model, compute_nonlinear_q) / 2
    )


def test_warm_start_resumes_network_and_tests_only_on_new_rows():
    data, one_epoch = (
        draw_shots(compute_linear_q, 600, 10),
        replace(SMALL_PRESET, epochs=1, learning_rate=1e-3),
    )
    refitted_model = fit_model(data, one_epoch, warm_start=fit_model(data[:400], SMALL_PRESET))
    assert refitted_model.validation.rows.min() >= 400
    assert (
        compute_rms_error(refitted_model, compute_linear_q)
        < 0.05
        < 0.2
        < compute_rms_error(fit_model(data, one_epoch), compute_linear_q)
    )


def test_warm_start_rejects_different_preset_or_features(curved_data, curved_model):
    with pytest.raises(ValueError, match="preset 'default'"):
        fit_model(curved_data, "review", warm_start=curved_model)
    with pytest.raises(ValueError, match="differ in 3 feature"):
        fit_model(curved_data.select(["x0"]), warm_start=curved_model)


def test_q_matches_features_by_name_and_rejects_invalid_input(curved_data, curved_model):
    table, expected = curved_data.to_frame(), curved_model.q(curved_data.x)
    np.testing.assert_array_equal(curved_model.q(table.iloc[:, ::-1]), expected)
    np.testing.assert_array_equal(
        curved_model.q(curved_data.select(curved_data.names[::-1])), expected
    )
    for invalid_input, message in [
        (table.drop(columns="x2"), "lacks, such as 'x2'"),
        (draw_points(3, 5), r"shape \(rows, 4\)"),
        ([[0, np.nan, 0, 0]], "'x1' is nan in row 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            curved_model.q(invalid_input)
    assert curved_model.q(np.empty((0, 4))).shape == (0,)


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [(np.eye(2)[[0, 1] * 4], "Too few shots"), ([[0, 3]] * 50, "one state, B")],
)
def test_fit_rejects_insufficient_shots(outcomes, message):
    with pytest.raises(InsufficientDataError, match=message):
        fit_model(ocx.CommittorData(draw_points(len(outcomes)), outcomes))


def test_fit_skips_rows_without_shots():
    data = draw_shots(compute_linear_q)
    data.counts[::2] = 0
    assert fit_model(data).validation.rows.tolist() == list(range(1, 600, 2))


def test_fit_warns_and_skips_validation_for_single_block():
    with pytest.warns(UserWarning, match="not validated"):
        model = fit_model(draw_shots(compute_linear_q, blocks=np.zeros(600)))
    assert model.validation is None
    assert compute_rms_error(model, compute_linear_q) < 0.04
