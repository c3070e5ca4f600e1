"""The model inside the states, on an angle that the shots cover only at the barrier."""

import numpy as np
import pytest
from scipy import special

import ops_committor_xai as ocx
from ops_committor_xai.data.state_samples import StateSamples
from tests.models.committor.planted import draw_counts, fit_model

STATE_RANGES = ((-1.8, -1.0), (1.8, 4.0))


def build_features(angles, generator):
    return np.column_stack(
        [np.sin(angles), np.cos(angles), generator.normal(size=(len(angles), 20))]
    )


def draw_state_samples(count, seed):
    generator = np.random.default_rng(seed)
    angles = np.concatenate([generator.uniform(*bounds, count) for bounds in STATE_RANGES])
    return StateSamples(build_features(angles, generator), np.repeat([0, 1], count))


def draw_data(state_samples=None):
    generator = np.random.default_rng(0)
    angles = 0.25 * generator.normal(size=400)
    counts = draw_counts(special.expit(6 * angles), 10)
    return ocx.CommittorData(build_features(angles, generator), counts, state_samples=state_samples)


@pytest.fixture(scope="module")
def models():
    """Models without and with frames inside the states."""
    return fit_model(draw_data()), fit_model(draw_data(draw_state_samples(200, 1)))


def test_model_is_on_correct_side_throughout_both_states(models):
    samples = draw_state_samples(2000, 2)
    uncorrected, corrected = ((m.committor(samples.x) > 0.5) == samples.labels for m in models)
    assert uncorrected.mean() < 0.9
    assert corrected.all()
    assert models[1].validation.grade == "good"


def test_state_samples_change_neither_barrier_nor_validation_nor_ranking(models):
    data = draw_data()
    assert np.sqrt(np.mean((models[0].committor(data) - models[1].committor(data)) ** 2)) < 0.005
    assert models[0].validation.to_series().equals(models[1].validation.to_series())
    shares = [ocx.Explainer(m, data, progress=False).ranking()["share"] for m in models]
    assert (shares[0] - shares[1]).abs().max() < 0.02


def test_linear_preset_is_checked_but_not_corrected():
    model = fit_model(draw_data(draw_state_samples(200, 1)).select(["x0"]), "linear")
    assert model.validation.misclassified_fraction == pytest.approx((4 - np.pi) / 2.2, abs=0.1)
    assert model.validation.grade == "fair"
    assert "wrong side of ½" in model.validation.verdict


def test_features_that_cannot_identify_state_keep_barrier_and_lower_grade():
    data = draw_data(draw_state_samples(200, 1)).select(["x0"])
    model = fit_model(data)
    uncorrected = fit_model(draw_data().select(["x0"]))
    assert np.abs(model.committor(data) - uncorrected.committor(data)).mean() < 0.003
    assert model.validation.grade == "fair"


def test_correction_handles_three_states():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(500, 3))
    logits = np.column_stack([x[:, 0], -x[:, 0], x[:, 1]])
    counts = generator.multinomial(10, special.softmax(logits, axis=1))
    inside = generator.normal(size=(600, 3)) + np.array([0, 0, 9])
    samples = StateSamples(inside[:200], np.full(200, 2))
    model = fit_model(ocx.CommittorData(x, counts, state_samples=samples))
    assert (model.probabilities(inside[200:])[:, 2] > 0.5).all()
    assert np.abs(model.probabilities(x) - special.softmax(logits, axis=1)).mean() < 0.02


def test_model_file_keeps_correction_and_state_samples(models, tmp_path):
    models[1].save(tmp_path / "model.ocx")
    loaded = ocx.load_model(tmp_path / "model.ocx")
    x = models[1].state_samples.x
    np.testing.assert_array_equal(loaded.state_samples.x, x)
    np.testing.assert_array_equal(loaded.interval(x), models[1].interval(x))
