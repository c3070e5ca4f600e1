"""A model's scaler and network as a `Head`, in double precision."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ops_committor_xai.kernels.compilation import compile_cached
from ops_committor_xai.models.export.program import InexpressibleError, Program, format_number
from ops_committor_xai.models.scaling import MAX_ABS_Z, Scaler

if TYPE_CHECKING:
    from torch import nn

# For each activation: its expression in x and its parameter a.
ACTIVATIONS = {
    "identity": "{x}",
    "tanh": "tanh({x})",
    "leaky_relu": "select(step({x}),{x},{a}*{x})",
    "softplus": "select(step({x}),{x}+log(1+exp(-{a}*abs({x})))/{a},log(1+exp(-{a}*abs({x})))/{a})",
    "elu": "select(step({x}),{x},{a}*(exp(min({x},0))-1))",
}


@dataclass(frozen=True, eq=False)
class Layer:
    """activation(weight @ inputs + bias)."""

    weight: np.ndarray
    bias: np.ndarray
    activation: str = "identity"
    parameter: float = 0.0


def tabulate_scaler(scaler: Scaler, columns: np.ndarray) -> np.ndarray:
    """Return the rows center, width, warped, shift and gain of the scaler's `columns`."""
    rows = (scaler.center, scaler.width, scaler.warped, scaler.shift, scaler.gain)
    return np.ascontiguousarray(np.array(rows, float)[:, columns])


@dataclass(eq=False)
class PerceptronHead:
    """The q of ``state`` from a sum of perceptrons on standardized inputs. It needs no torch."""

    scaling: np.ndarray
    branches: Sequence[Sequence[Layer]]
    state: int
    _arrays: tuple[np.ndarray, np.ndarray] = field(init=False)

    def __post_init__(self) -> None:
        weights: list[np.ndarray] = []
        table = []
        for branch in self.branches:
            for layer in branch:
                weights += [layer.weight.ravel(), layer.bias, np.array([layer.parameter])]
                activation = list(ACTIVATIONS).index(layer.activation)
                table.append([*layer.weight.shape, activation, layer is branch[0]])
        self._arrays = np.concatenate(weights, dtype=float), np.array(table, np.int64)

    def differentiate(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _differentiate_perceptrons(x, self.scaling, *self._arrays, self.state)

    def translate(self, program: Program, columns: Sequence[str]) -> str:
        inputs = [
            program.define(_format_scaling(column, *row)) if row[-1] else ""
            for column, row in zip(columns, self.scaling.T, strict=True)
        ]
        branch_outputs = []
        for branch in self.branches:
            values = inputs
            for layer in branch:
                values = _translate_layer(program, layer, values)
            branch_outputs.append(values)
        outputs = [
            "+".join(filter(None, terms)) or "0" for terms in zip(*branch_outputs, strict=True)
        ]
        if len(outputs) == 1:
            return outputs[0]
        own = outputs.pop(self.state)
        return f"-log({'+'.join(f'exp({output}-({own}))' for output in outputs)})/2"


@dataclass(eq=False)
class AutogradHead:
    """The q of ``state`` from any float64 torch module on standardized inputs."""

    scaling: np.ndarray
    network: nn.Module
    state: int

    def differentiate(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        import torch

        z, slopes = _standardize(x, self.scaling)
        with torch.enable_grad():
            inputs = torch.from_numpy(z).requires_grad_()
            outputs = self.network(inputs).reshape(len(z), -1)
            q, cotangents = _reduce_outputs(outputs.detach().contiguous().numpy(), self.state)
            (gradient,) = torch.autograd.grad(outputs, inputs, torch.from_numpy(cotangents))
        return q, gradient.numpy() * slopes

    def translate(self, program: Program, columns: Sequence[str]) -> str:
        raise InexpressibleError


def _format_scaling(
    column: str, center: float, width: float, warped: float, shift: float, gain: float
) -> str:
    value = f"(({column})-{format_number(center)})/{format_number(width)}"
    if warped:  # asinh, without cancellation at negative arguments
        root = f"sqrt(({value})^2+1)"
        value = f"select(step({value}),log({root}+{value}),-log({root}-{value}))"
    if shift or gain != 1:
        value = f"{format_number(gain)}*({value}-{format_number(shift)})"
    return f"max(-{MAX_ABS_Z},min({MAX_ABS_Z},{value}))"


def _translate_layer(program: Program, layer: Layer, inputs: list[str]) -> list[str]:
    outputs = []
    for row, bias in zip(layer.weight, layer.bias, strict=True):
        coefficients: dict[str, float] = {}
        for name, weight in zip(inputs, row, strict=True):
            if name:  # Equal definitions share a name, so a name may repeat.
                coefficients[name] = coefficients.get(name, 0.0) + float(weight)
        argument = f"({program.define_sum(coefficients)}+{format_number(bias)})"
        expression = ACTIVATIONS[layer.activation].format(
            x=argument, a=format_number(layer.parameter)
        )
        outputs.append(program.define(expression))
    return outputs


@compile_cached
def _standardize(x: np.ndarray, scaling: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the map of `Scaler` without its rounding to single precision, and its derivative."""
    z, slopes = np.empty(x.shape), np.empty(x.shape)
    for row in range(len(x)):
        for k in range(x.shape[1]):
            t, slope = (x[row, k] - scaling[0, k]) / scaling[1, k], scaling[4, k] / scaling[1, k]
            if scaling[2, k]:
                t, slope = math.asinh(t), slope / math.sqrt(1 + t * t)
            value = scaling[4, k] * (t - scaling[3, k])
            if abs(value) > MAX_ABS_Z:
                value, slope = math.copysign(MAX_ABS_Z, value), 0.0
            z[row, k], slopes[row, k] = value, slope
    return z, slopes


@compile_cached
def _reduce_outputs(outputs: np.ndarray, state: int) -> tuple[np.ndarray, np.ndarray]:
    """Compute q, which for several logits is half the log odds of `state`, and its derivatives."""
    q, cotangents = outputs[:, 0].copy(), np.ones(outputs.shape)
    if outputs.shape[1] > 1:
        for row in range(len(outputs)):
            others = outputs[row].copy()
            others[state] = -np.inf
            weights = np.exp(others - others.max())
            q[row] = (outputs[row, state] - others.max() - math.log(weights.sum())) / 2
            for k in range(len(weights)):
                cotangents[row, k] = 0.5 if k == state else -0.5 * weights[k] / weights.sum()
    return q, cotangents


@compile_cached
def _activate(x: float, activation: int, a: float) -> tuple[float, float]:
    """Compute the activation with that index in `ACTIVATIONS`, and its derivative."""
    if activation == 1:
        value = math.tanh(x)
        return value, 1 - value * value
    if activation == 3:
        tail = math.exp(-a * abs(x))
        return max(x, 0.0) + math.log1p(tail) / a, (1.0 if x > 0 else tail) / (1 + tail)
    if activation == 0 or x > 0:
        return x, 1.0
    return (a * x, a) if activation == 2 else (a * math.expm1(x), a * math.exp(x))


@compile_cached
def _differentiate_perceptrons(
    x: np.ndarray, scaling: np.ndarray, weights: np.ndarray, table: np.ndarray, state: int
) -> tuple[np.ndarray, np.ndarray]:
    """Run the layers forward and backward.

    A row of `table` is a layer's outputs, inputs, activation, and whether it starts a branch.
    `weights` has each layer's matrix, bias and activation parameter.
    """
    z, scaler_slopes = _standardize(x, scaling)
    outputs = np.zeros((len(x), table[-1, 0]))
    tape, values, start = [], z, 0
    for index in range(len(table)):
        size, input_size, activation, is_first = table[index]
        end = start + size * input_size
        matrix = weights[start:end].reshape(size, input_size)
        values = np.dot(z if is_first else values, matrix.T)
        slopes = np.empty_like(values)
        for row in range(len(values)):
            for k in range(size):
                argument = values[row, k] + weights[end + k]
                values[row, k], slopes[row, k] = _activate(
                    argument, activation, weights[end + size]
                )
        tape.append((matrix, slopes))
        start = end + size + 1
        if index + 1 == len(table) or table[index + 1, 3]:
            outputs += values

    q, output_cotangents = _reduce_outputs(outputs, state)
    gradient, cotangents = np.zeros_like(z), output_cotangents
    for index in range(len(table) - 1, -1, -1):
        matrix, slopes = tape[index]
        cotangents = np.dot(cotangents * slopes, matrix)
        if table[index, 3]:
            gradient += cotangents
            cotangents = output_cotangents
    return q, gradient * scaler_slopes
