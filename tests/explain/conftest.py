import pytest

import ops_committor_xai as ocx
from tests.explain.planted import sample_normal, sample_shots


@pytest.fixture(scope="session")
def correlated_data():
    """q = 1.5 a - 0.8 b + 0.6 b c, with a correlated copy of a and eight irrelevant features."""
    x = sample_normal(900, 12)
    x[:, 3] = x[:, 0] + 0.05 * x[:, 3]
    q = 1.5 * x[:, 0] - 0.8 * x[:, 1] + 0.6 * x[:, 1] * x[:, 2]
    return sample_shots(x, q, names=["a", "b", "c", "a copy", *(f"noise{i}" for i in range(8))])


@pytest.fixture(scope="session")
def correlated_explainer(correlated_data):
    model = ocx.CommittorTrainer(progress=False).fit(correlated_data, validate=False)
    return ocx.Explainer(model, correlated_data, progress=False)
