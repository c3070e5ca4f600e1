"""Model files of format version 1 load and give unchanged predictions."""

from pathlib import Path

import numpy as np
import pytest

import ops_committor_xai as ocx


@pytest.mark.parametrize("kind", ["tsdar", "cnn", "forest"])
def test_load_model_reproduces_version_1_predictions(kind):
    model = ocx.load_model(next(Path(__file__).parent.rglob(f"{kind}_v1.ocx")))
    probabilities = model.probabilities(np.array([[1.0, 0.0], [-1.0, 0.0]]))
    np.testing.assert_allclose(probabilities, np.eye(2), atol=0.05)
    assert "held" in repr(model)
