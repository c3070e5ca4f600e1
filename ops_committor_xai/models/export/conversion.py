"""Conversion of a trained model into a `Coordinate` that computes only the features it uses."""

from __future__ import annotations

import copy
import dataclasses

import numpy as np
from torch import nn

from ops_committor_xai.cvs.base import NoGradientError
from ops_committor_xai.cvs.features import Features
from ops_committor_xai.models.export.coordinate import Coordinate, Head
from ops_committor_xai.models.export.network_heads import (
    AutogradHead,
    Layer,
    PerceptronHead,
    tabulate_scaler,
)
from ops_committor_xai.models.networks import get_branches
from ops_committor_xai.models.scaling import Scaler

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def build_coordinate(
    features: Features, scaler: Scaler, network: nn.Module, state: int
) -> Coordinate:
    """Build the q of `state`, or raise `NoGradientError` if a feature that it uses has none."""
    branches = _convert_branches(network)
    is_used = np.ones(len(scaler.gain), bool)
    if branches is not None:
        has_weight = np.any([branch[0].weight.any(axis=0) for branch in branches], axis=0)
        is_used = has_weight & (scaler.gain != 0)
        is_used[0] |= not is_used.any()
    used_features, columns = features.select_columns(is_used)
    if used_features.nondifferentiable_names:
        raise NoGradientError(features.nondifferentiable_names)
    scaling = tabulate_scaler(scaler, columns)
    head: Head
    if branches is None:
        head = AutogradHead(scaling, copy.deepcopy(network).double().requires_grad_(False), state)
    else:
        for branch in branches:
            branch[0] = dataclasses.replace(branch[0], weight=branch[0].weight[:, columns])
        head = PerceptronHead(scaling, branches, state)
    return Coordinate(used_features, head)


def _convert_branches(network: nn.Module) -> list[list[Layer]] | None:
    """Return the layers of each additive branch, or None if the network has other modules."""
    branches = [_convert_layers(branch) for branch in get_branches(network) or ()]
    return [branch for branch in branches if branch] if branches and all(branches) else None


def _convert_layers(branch: nn.Sequential) -> list[Layer] | None:
    layers: list[Layer] = []
    input_scale = 1.0  # SELU is a scaled ELU, and the next linear layer absorbs its scale.
    for module in branch:
        if type(module) is nn.Linear:
            weight = input_scale * module.weight.detach().double().numpy()
            bias = (
                np.zeros(len(weight))
                if module.bias is None
                else module.bias.detach().double().numpy()
            )
            layers.append(Layer(weight, bias))
            input_scale = 1.0
        elif layers[-1].activation == "identity" and (activation := _identify_activation(module)):
            layers[-1] = Layer(layers[-1].weight, layers[-1].bias, *activation)
            input_scale = _SELU_SCALE if type(module) is nn.SELU else 1.0
        else:
            return None
    return layers if input_scale == 1 else None


def _identify_activation(module: nn.Module) -> tuple[str, float] | None:
    if not type(module).__module__.startswith("torch.nn."):  # A subclass may compute anything.
        return None
    match module:
        case nn.Tanh():
            return "tanh", 0.0
        case nn.ReLU():
            return "leaky_relu", 0.0
        case nn.LeakyReLU(negative_slope=slope):
            return "leaky_relu", slope
        case nn.Softplus(beta=beta, threshold=threshold) if threshold >= 20 and beta > 0:
            return "softplus", beta
        case nn.ELU(alpha=alpha):
            return "elu", alpha
        case nn.SELU():
            return "elu", _SELU_ALPHA
    return None
