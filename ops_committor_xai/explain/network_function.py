"""A network as a function of arrays, with its gradient."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn

from ops_committor_xai.models.networks import Sum, build_linear_layer, get_branches
from ops_committor_xai.models.training import select_device

_CHUNK_ROWS = 2048
# The cost of computing and storing one activation, in multiply-adds of a matrix product.
_ACTIVATION_COST = 60
_AFFINE_LAYERS = (nn.Linear, nn.Sequential, nn.ModuleList, nn.Identity, nn.Dropout, Sum)


@dataclass(frozen=True, eq=False)
class NetworkParts:
    """A network as a linear path plus a nonlinear ``core`` that reads only ``columns``.

    ``slopes`` (outputs, width) is the gradient of the linear path. A linear network has no core.
    """

    slopes: np.ndarray
    columns: np.ndarray
    core: NetworkFunction | None


class NetworkFunction:
    """A frozen copy of a network, from standardized rows (n, width) to outputs (n, outputs)."""

    def __init__(self, network: nn.Module, width: int) -> None:
        self.width = width
        self.device = select_device()
        self.network = copy.deepcopy(network).eval().requires_grad_(False).to(self.device)

    def __call__(self, z: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            return torch.cat([self.forward(chunk) for chunk in self.split_chunks(z)]).cpu().numpy()

    def forward(self, z: torch.Tensor) -> torch.Tensor:
        """Evaluate the network on a tensor, and return shape (n, outputs)."""
        return self.network(z).reshape(len(z), -1)

    def split_chunks(self, z: np.ndarray) -> tuple[torch.Tensor, ...]:
        """Move the rows ``z`` to the network's device, in chunks that fit the CPU cache."""
        rows = torch.from_numpy(np.require(z, np.float32, ["C", "W"]))
        return rows.to(self.device).split(_CHUNK_ROWS)

    def evaluate_with_gradient(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs (n, outputs) and their gradients (outputs, n, width)."""
        values, gradients = [], []
        with torch.enable_grad():
            for chunk in self.split_chunks(z):
                chunk = chunk.detach().requires_grad_()
                outputs = self.forward(chunk)
                values.append(outputs.detach())
                gradients.append(compute_output_gradients(outputs, chunk))
        return torch.cat(values).cpu().numpy(), torch.cat(gradients, dim=1).cpu().numpy()

    @cached_property
    def parts(self) -> NetworkParts:
        """The linear path, whose attributions have a closed form, and the nonlinear core."""
        origin = np.zeros((1, self.width))
        slopes = np.zeros((self(origin).shape[1], self.width))
        branches = get_branches(self.network)
        nonlinear_branches = []
        for branch in branches or [nn.Sequential(self.network)]:
            if all(type(layer) in _AFFINE_LAYERS for layer in branch.modules()):
                slopes += NetworkFunction(branch, self.width).evaluate_with_gradient(origin)[1][
                    :, 0
                ]
            else:
                nonlinear_branches.append(branch)
        if not nonlinear_branches or not branches:
            return NetworkParts(slopes, np.arange(self.width), self if nonlinear_branches else None)
        input_layers = [get_input_layer(branch) for branch in nonlinear_branches]
        is_read = np.vstack([weight for weight, _ in input_layers]).any(axis=0)
        columns = np.flatnonzero(is_read) if is_read.any() else np.zeros(1, dtype=int)
        core_branches = [
            nn.Sequential(build_linear_layer(weight[:, columns], bias), *list(branch)[1:])
            for branch, (weight, bias) in zip(nonlinear_branches, input_layers, strict=True)
        ]
        return NetworkParts(slopes, columns, NetworkFunction(Sum(*core_branches), len(columns)))

    @cached_property
    def cost(self) -> int:
        """The approximate multiply-adds per row: a deterministic measure for work budgets."""
        sizes = [self.width]
        layers = [layer for layer in self.network.modules() if not any(layer.children())]
        hooks = [
            layer.register_forward_hook(lambda _, __, out: sizes.append(out[0].numel()))
            for layer in layers
        ]
        self(np.zeros((1, self.width)))
        for hook in hooks:
            hook.remove()
        weights = sum(parameter.numel() for parameter in self.network.parameters())
        return weights + _ACTIVATION_COST * sum(sizes)


def get_input_layer(branch: nn.Sequential) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight and the bias of a branch's first layer, which must be linear."""
    layer = branch[0]
    assert isinstance(layer, nn.Linear)
    weight = layer.weight.detach().cpu().numpy()
    bias = np.zeros(len(weight)) if layer.bias is None else layer.bias.detach().cpu().numpy()
    return weight, bias


def compute_output_gradients(outputs: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
    """Compute the gradients (outputs, n, width), in one pass per output: rows are independent."""
    return torch.stack(
        [torch.autograd.grad(total, z, retain_graph=True)[0] for total in outputs.sum(dim=0)]
    )
