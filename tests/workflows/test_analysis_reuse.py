"""The report reuses the fits of the model's own cross-validation."""

import numpy as np
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.models.committor.learning_curve import compute_learning_curve
from tests.models.committor.planted import compute_linear_q, draw_shots


@pytest.fixture(scope="module")
def analysis():
    data = draw_shots(compute_linear_q, 300, blocks=np.arange(300) // 5)
    data.counts[::7] = 0
    return ocx.analyze(data, preset="linear", progress=False)


def test_learning_curve_is_unchanged_by_reused_validation(analysis):
    data, trainer = analysis.data, analysis.trainer
    reused, recomputed = (
        compute_learning_curve(data, trainer, analysis.model.validation),
        ocx.learning_curve(data, trainer),
    )
    np.testing.assert_allclose(reused.table, recomputed.table, atol=1e-5)


def test_faithfulness_on_all_features_equals_held_out_loss(analysis):
    loss = analysis.explainer.faithfulness([1]).table["loss"].iloc[-1]
    assert loss == pytest.approx(analysis.model.validation.loss.value)
