"""Models with known attributions, and reference implementations to compare with."""

from itertools import combinations
from math import comb

import numpy as np
import torch
from scipy.special import expit
from torch import nn

import ops_committor_xai as ocx
from ops_committor_xai.models.committor import likelihood
from ops_committor_xai.models.model import Model
from ops_committor_xai.models.networks import build_mlp, seed_torch
from ops_committor_xai.models.scaling import Scaler


class PlantedModel(Model):
    """A network of raw inputs, with a standard normal background."""

    kind = "planted"

    def __init__(self, network, names, members=()):
        names = [f"x{i}" for i in range(names)] if isinstance(names, int) else names
        zeros, ones = np.zeros(len(names)), np.ones(len(names))
        n_outputs = network(torch.zeros(1, len(names))).numel()
        super().__init__(
            columns=names,
            scaler=Scaler(zeros, ones, zeros > 0, zeros, ones),
            network=network,
            members=members,
            output_names=["q"] if n_outputs == 1 else "ABCDE"[:n_outputs],
            background=sample_normal(200, len(names), seed=99),
        )

    @property
    def state_names(self):
        return ("A", "B") if len(self.output_names) == 1 else self.output_names

    def compute_log_probabilities(self, outputs):
        return likelihood.compute_log_probabilities(outputs)


class FunctionModule(nn.Module):
    """A module that calls `function` with one argument per column."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, z):
        return self.function(*z.T)


def sample_normal(n_rows, width, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, width))


def build_random_network(sizes, activation=nn.Tanh, used_count=None, seed=0):
    """Build a strongly nonlinear network that ignores all inputs from index `used_count` on."""
    with seed_torch(seed):
        network = build_mlp(sizes, activation)
    network[0].weight.data *= 2.5
    network[0].weight.data[:, used_count or sizes[0] :] = 0
    return network


def create_explainer(network, names, x=None, **options):
    return ocx.Explainer(PlantedModel(network, names), x, progress=False, **options)


def sample_shots(x, q, n_shots=10, names=None, seed=0, **options):
    b_counts = np.random.default_rng(seed).binomial(n_shots, expit(2 * q))
    return ocx.CommittorData(x, np.column_stack([n_shots - b_counts, b_counts]), names, **options)


def compute_reference_shapley(function, row, background, players):
    """Sum over all coalitions. `players` lists the column indices of each player."""
    n, coalition_values = len(players), {}
    for size in range(n + 1):
        for coalition in combinations(range(n), size):
            mixed = background.copy()
            for player in coalition:
                mixed[:, players[player]] = row[players[player]]
            coalition_values[frozenset(coalition)] = function(mixed).mean(axis=0)
    return np.array(
        [
            sum(
                (coalition_values[s | {i}] - coalition_values[s]) / (n * comb(n - 1, len(s)))
                for s in coalition_values
                if i not in s
            )
            for i in range(n)
        ]
    )
