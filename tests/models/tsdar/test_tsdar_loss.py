import numpy as np
import pytest
import torch
from deeptime.decomposition.deep import vamp_score

from ops_committor_xai.models.networks import seed_torch
from ops_committor_xai.models.tsdar import loss, network, pairs


def make_lagged_probabilities(n_states, seed=0):
    generator = torch.Generator().manual_seed(seed)
    logits, noise = torch.randn(2, 300, n_states, generator=generator, dtype=torch.float64)
    return (2 * logits).softmax(dim=1), (2 * logits + noise).softmax(dim=1)


@pytest.mark.parametrize("n_states", [2, 3, 6])
def test_vamp2_and_its_gradient_match_deeptime(n_states):
    sides = [side.requires_grad_() for side in make_lagged_probabilities(n_states)]
    actual, expected = (
        loss.compute_vamp2(*sides),
        vamp_score(*sides, method="VAMP2", mode="regularize"),
    )
    assert actual.item() == pytest.approx(expected.item(), abs=1e-8)
    gradients = [torch.autograd.grad(3 * score, sides) for score in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("n_states", [2, 3, 5])
def test_dispersion_is_minimal_for_regular_simplex(n_states):
    minimum = -1 / (0.1 * (n_states - 1))
    assert loss.compute_dispersion(
        torch.tensor(network.build_simplex(n_states)), 0.1
    ) == pytest.approx(minimum)
    random_prototypes = np.random.default_rng(0).normal(size=(20, n_states, n_states))
    random_prototypes /= np.linalg.norm(random_prototypes, axis=2, keepdims=True)
    assert all(
        loss.compute_dispersion(prototypes, 0.1) > minimum
        for prototypes in torch.tensor(random_prototypes)
    )


def test_update_prototypes_matches_running_average_and_skips_absent_states():
    old_prototypes, frames = torch.eye(3), torch.tensor([[0.0, 0.6, 0.8]] * 7)
    running_average = old_prototypes[0]
    for frame in frames:
        running_average = 0.9 * running_average + 0.1 * frame
    updated = loss.update_prototypes(old_prototypes, frames, torch.zeros(7, dtype=int), 0.9)
    torch.testing.assert_close(
        updated,
        torch.stack(
            [running_average / running_average.norm(), old_prototypes[1], old_prototypes[2]]
        ),
    )


def test_dispersion_gradient_reaches_encoder():
    with seed_torch(0):
        encoder, z = network.build_encoder(2, [8], 2), torch.randn(200, 2)
    states = (z[:, 0] > 0).long()
    optimizer = torch.optim.SGD(encoder.parameters(), lr=0.1)
    losses = []
    for _ in range(40):
        prototypes = loss.update_prototypes(torch.eye(2), encoder(z), states, 0.9)
        optimizer.zero_grad()
        losses.append(loss.compute_dispersion(prototypes, 0.1))
        losses[-1].backward()
        optimizer.step()
    assert losses[0] > 9
    assert losses[-1] < -5


@pytest.mark.parametrize("seed", range(20))
def test_lag_chains_stay_within_one_trajectory_and_split_part(seed):
    generator = np.random.default_rng(seed)
    lag = int(generator.integers(1, 12))
    lengths = np.append(generator.integers(1, 400, size=generator.integers(0, 6)), 600)
    trajectory = np.arange(len(lengths)).repeat(lengths)
    rows_per_part = []
    for segments in pairs.split_segments(lengths, lag, seed):
        chains = pairs.build_lag_chains(segments, lag)
        assert np.all(np.diff(chains) == lag)
        assert np.all(trajectory[chains] == trajectory[chains[:, :1]])
        assert set(chains[:, :-1].ravel()) == set(pairs.get_pair_starts(segments, lag))
        rows_per_part.append(set(chains.ravel()))
    assert not rows_per_part[0] & rows_per_part[1]
