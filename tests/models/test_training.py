import numpy as np
import pytest
import torch

from ops_committor_xai.models.networks import build_mlp, evaluate_network, seed_torch
from ops_committor_xai.models.training import Schedule, train_network


def compute_squared_error(network, z, y):
    return ((network(z)[:, 0] - y) ** 2).mean()


def make_regression_data(n_rows, seed):
    generator = np.random.default_rng(seed)
    z = generator.normal(size=(n_rows, 3)).astype("f4")
    return z, (z @ [1, -2, 0] + generator.normal(size=n_rows)).astype("f4")


def train_mlp(sizes, training, validation=None, **schedule):
    with seed_torch(0):
        network = build_mlp(sizes)
    options = {"schedule": Schedule(**schedule), "progress": False}
    return network, train_network(network, compute_squared_error, training, validation, **options)


def test_train_network_reaches_least_squares_solution():
    z, y = make_regression_data(256, 0)
    network, _ = train_mlp([3, 1], (z, y), epochs=100, learning_rate=0.1, cosine=True)
    exact = np.linalg.lstsq(np.column_stack([z, np.ones(256)]), y, rcond=None)[0]
    np.testing.assert_allclose(network[0].weight.detach()[0], exact[:3], atol=0.01)


def test_early_stopping_restores_best_epoch():
    z, y = make_regression_data(200, 1)
    network, history = train_mlp(
        [3, 200, 1], make_regression_data(20, 0), (z, y), learning_rate=0.02
    )
    losses = history["validation_loss"]
    assert len(losses) == losses.idxmin() + 11
    assert np.mean((evaluate_network(network, z)[:, 0] - y) ** 2) == pytest.approx(
        losses.min(), rel=1e-5
    )


def test_train_network_is_reproducible_and_preserves_random_state():
    before = torch.get_rng_state()
    first, second = (
        train_mlp([3, 8, 1], make_regression_data(300, 0), epochs=2)[1] for _ in range(2)
    )
    assert first.equals(second)
    assert torch.equal(before, torch.get_rng_state())


def test_train_network_raises_on_divergence():
    z, y = make_regression_data(20, 0)
    with pytest.raises(ValueError, match="diverged"):
        train_mlp([3, 1], (z, y * np.nan))
