"""The headline, on shots whose relevant features are known."""

import numpy as np
import pytest

import ops_committor_xai as ocx
from tests.models.committor.planted import draw_points, draw_shots


def analyze_weights(weights, row_count=600, shot_count=5, seed=0):
    data = draw_shots(lambda x: x[:, : len(weights)] @ weights, row_count, shot_count, 12, seed)
    return ocx.analyze(data, progress=False)


def test_headline_names_separated_features_and_converges():
    analysis = analyze_weights([1.0, 0.5])
    assert (analysis.headline.features, analysis.headline.is_converged) == (("x0", "x1"), True)
    assert analysis.finding.startswith("x0 and x1 do most")
    assert "ranking has converged" in analysis.finding


def test_headline_names_tied_features_together():
    assert sorted(analyze_weights([0.6] * 4).headline.features) == ["x0", "x1", "x2", "x3"]


def test_headline_names_no_feature_among_many_equal_ones():
    analysis = analyze_weights([0.4] * 12)
    assert analysis.model.validation.has_signal
    assert (analysis.headline.features, analysis.headline.is_converged) == ((), False)
    assert "ranking has not converged" in analysis.finding


@pytest.mark.parametrize("seed", range(5))
def test_headline_omits_noise_with_few_shots(seed):
    assert set(analyze_weights([1.2], 60, 2, seed).headline.features) <= {"x0"}


def test_headline_requires_outcomes(curved_model):
    with pytest.raises(ValueError, match="held-out outcomes"):
        ocx.Explainer(curved_model, draw_points(50), progress=False).headline()


def test_importance_error_covers_with_slow_hidden_coordinate():
    generator, deviations = np.random.default_rng(0), []
    paths = np.repeat(np.arange(30), 10)
    for _ in range(12):
        x, hidden = generator.normal(size=(2, 30))[:, paths]
        x += 0.1 * generator.normal(size=300)
        hits = generator.binomial(4, (1 + np.tanh(x + 0.4 * hidden)) / 2)
        data = ocx.CommittorData(x, np.column_stack([4 - hits, hits]))
        model = ocx.CommittorTrainer(preset="linear", progress=False).fit(data)
        row = ocx.Explainer(model, data, progress=False).ranking().iloc[0]
        # The hidden coordinate flattens the slope by (1 + (0.4 · 2 / 1.7)²)^(-1/2).
        deviations.append((row["importance"] - 0.905 * np.sqrt(2 / np.pi)) / row["error"])
    assert 0.4 < np.sqrt(np.mean(np.square(deviations))) < 1.3
