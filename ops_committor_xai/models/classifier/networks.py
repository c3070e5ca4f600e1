"""Construction and training of the classifier networks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd
import torch
from torch import nn

from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.models.classifier.balancing import BalancedData, sample_rows_per_class
from ops_committor_xai.models.networks import build_mlp, seed_torch
from ops_committor_xai.models.training import Schedule, select_device, train_network

_DEFAULT_STEP_COUNT = 500
_BATCH_SIZE = 256
_HIDDEN_WIDTHS = (32, 32)
_CHANNEL_COUNT = 8


def fit_network(
    architecture: str,
    data: BalancedData,
    prior_scales: np.ndarray,
    columns: Sequence[Column],
    *,
    epochs: int | None,
    seed: int | None,
    progress: bool,
) -> nn.Sequential:
    """Train a ``linear``, ``mlp`` or ``cnn`` network from standardized inputs to logits."""
    n_classes = len(data.weights)
    with seed_torch(seed):
        if architecture == "cnn":
            network = _build_cnn(columns, n_classes)
        else:
            network = build_mlp(
                [len(columns), *(_HIDDEN_WIDTHS if architecture == "mlp" else ()), n_classes]
            )
    # A convolution shares its weights among residues, so it cannot take one scale for each.
    input_scales = np.ones_like(prior_scales) if architecture == "cnn" else prior_scales
    scales, weights = (
        torch.as_tensor(array, dtype=torch.float32, device=select_device())
        for array in (input_scales, data.weights)
    )

    def compute_loss(network: nn.Module, z: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(network(z * scales), codes, weights)

    epochs = epochs or max(math.ceil(_DEFAULT_STEP_COUNT / math.ceil(len(data.z) / _BATCH_SIZE)), 4)
    learning_rate = 3e-3 if architecture == "cnn" else 3e-2
    schedule = Schedule(epochs, _BATCH_SIZE, learning_rate, weight_decay=0.1, cosine=True)
    arrays = [data.z, data.codes.astype(np.int64)]
    train_network(network, compute_loss, arrays, schedule=schedule, seed=seed, progress=progress)
    if architecture != "cnn":
        next(network.parameters()).data *= scales.cpu()
    return network


def compute_prior_scales(z: np.ndarray, codes: np.ndarray, columns: Sequence[Column]) -> np.ndarray:
    """Compute how much each column's group differs between the classes, from near 0 to 1.

    The result is the prior width of the column's weights. Correlated residues then get similar
    weights, where a lasso would select one, and hundreds of irrelevant ones add little noise.
    """
    rows = sample_rows_per_class(codes, 5000, np.random.default_rng(0))
    class_rows = [z[rows[codes[rows] == code]] for code in np.unique(codes)]
    moments = [(part.mean(axis=0), part.std(axis=0)) for part in class_rows]
    group_indices = pd.factorize(np.array([column.group for column in columns]))[0]
    prior_scales = np.full(group_indices.max() + 1, 1 / (group_indices.max() + 1))
    # Compare pairwise, so that a large motion in one class does not mask a small one in another.
    for (mean_a, std_a), (mean_b, std_b) in combinations(moments, 2):
        squared_distance = np.bincount(group_indices, (mean_a - mean_b) ** 2 + (std_a - std_b) ** 2)
        variance = np.bincount(group_indices, std_a**2 + std_b**2) / 2
        # A flexible loop differs by chance, but little relative to its variance.
        effect_size = squared_distance**2 / (squared_distance + variance + 1e-30)
        # If no single group differs, a combination may, so every group keeps a nonzero scale.
        effect_size += 0.005 * np.median(variance)
        prior_scales = np.maximum(prior_scales, effect_size / (effect_size.max() + 1e-30))
    return prior_scales[group_indices]


def _build_cnn(columns: Sequence[Column], n_classes: int) -> nn.Sequential:
    """Build two convolutions along the sequence, the first over five residues, and an MLP."""
    n_groups = len({column.group for column in columns})
    width = len(columns) // n_groups if len(columns) % n_groups == 0 else 1
    length = math.ceil(len(columns) // width / 2)
    return nn.Sequential(
        nn.Unflatten(1, (1, len(columns))),
        nn.Conv1d(1, _CHANNEL_COUNT, 5 * width, stride=width, padding=2 * width),
        nn.ReLU(),
        nn.Conv1d(_CHANNEL_COUNT, _CHANNEL_COUNT, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        *build_mlp([_CHANNEL_COUNT * length, _HIDDEN_WIDTHS[0], n_classes]),
    )
