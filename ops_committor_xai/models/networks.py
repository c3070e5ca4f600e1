"""Networks of simple layers, which model files and attribution methods can traverse."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import torch
from torch import nn


class Sum(nn.Module):
    """The sum of ``branches``, each applied to the same input."""

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, z: torch.Tensor) -> torch.Tensor:
        first, *rest = (branch(z) for branch in self.branches)
        return sum(rest, first)


class UnitNorm(nn.Module):
    """A layer that normalizes each row to unit length."""

    def forward(self, z: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(z, dim=-1)


class Stereographic(nn.Module):
    """A layer that maps C memberships that sum to 1 onto the unit sphere in C dimensions.

    One-hot memberships map to a regular simplex on the equator, and uniform ones to the pole.
    """

    def forward(self, memberships: torch.Tensor) -> torch.Tensor:
        n_states = memberships.shape[-1]
        plane = (memberships - 1 / n_states) * (n_states / (n_states - 1)) ** 0.5
        squares = (plane * plane).sum(-1, keepdim=True)
        return (2 * plane + (1 - squares) / n_states**0.5) / (1 + squares)


@contextmanager
def seed_torch(seed: int | None) -> Iterator[None]:
    """Seed torch inside the block, and restore the previous random state afterward.

    Layers draw their initial weights and dropout masks only from torch's global generator, so
    networks must be built and trained inside this block.
    """
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(int(np.random.default_rng(seed).integers(2**63)))
        yield


def build_mlp(sizes: Sequence[int], activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    """Build a perceptron with ``sizes`` = (inputs, hidden widths..., outputs) and linear output."""
    layers: list[nn.Module] = []
    for n_in, n_out in pairwise(sizes):
        layers += [nn.Linear(n_in, n_out), activation()]
    return nn.Sequential(*layers[:-1])


def build_linear_layer(weight: np.ndarray, bias: np.ndarray) -> nn.Linear:
    """Build a linear layer from ``weight``, of shape (n_outputs, n_inputs), and ``bias``."""
    # nn.Linear.__init__ draws random weights, which is ten times as slow and advances torch's RNG.
    layer = nn.Linear.__new__(nn.Linear)
    nn.Module.__init__(layer)
    layer.out_features, layer.in_features = weight.shape
    layer.weight = nn.Parameter(torch.from_numpy(np.array(weight, np.float32, order="C")))
    layer.bias = nn.Parameter(torch.from_numpy(np.array(bias, np.float32)))
    return layer


def get_branches(network: nn.Module) -> list[nn.Sequential] | None:
    """Decompose ``network`` into additive branches that each start with a linear layer.

    Return None if that is impossible. Dropout is omitted, as in evaluation mode.
    """
    if type(network) is Sum:
        parts = [get_branches(branch) for branch in network.branches]
        return [branch for part in parts if part for branch in part] if all(parts) else None
    layers = list(network) if type(network) is nn.Sequential else [network]
    layers = [layer for layer in layers if type(layer) not in (nn.Dropout, nn.AlphaDropout)]
    return [nn.Sequential(*layers)] if layers and type(layers[0]) is nn.Linear else None


def evaluate_network(network: nn.Module, z: np.ndarray, chunk_size: int = 2048) -> np.ndarray:
    """Compute the outputs, of shape (n_rows, n_outputs), in chunks of ``chunk_size`` rows."""
    z = np.require(z, np.float32, ["C", "W"])
    with torch.inference_mode():
        parts = [
            network(torch.from_numpy(z[start : start + chunk_size])).numpy()
            for start in range(0, max(len(z), 1), chunk_size)
        ]
    outputs = np.concatenate(parts, dtype=np.float64)
    return outputs[:, None] if outputs.ndim == 1 else outputs
