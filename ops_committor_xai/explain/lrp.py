"""Layer-wise relevance propagation, by the ε, γ and z⁺ rules, through any torch network.

Every activation is measured from its value at a reference input. Biases then cancel instead of
absorbing relevance, and the inputs' relevances sum to the output minus the reference's output.
For a ReLU network without biases and a reference of zero, these are the textbook rules.

A rule is a modified gradient such that relevance = gradient × (activation - its reference). The
rules intercept torch's functions as the network calls them, so they support any architecture,
including modules that are called twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ops_committor_xai.explain.network_function import NetworkFunction, compute_output_gradients

RULES = ("epsilon", "gamma", "zplus")

_WEIGHTED = {"linear", "conv1d", "conv2d", "matmul", "mm", "bmm", "addmm", "baddbmm"}
_POINTWISE = {
    *("relu", "leaky_relu", "prelu", "relu6", "elu", "selu", "celu", "gelu", "silu", "mish"),
    *("tanh", "sigmoid", "softplus", "softsign", "hardtanh", "clamp", "abs", "erf"),
    *("exp", "log", "log1p", "sin", "cos", "asinh", "sqrt", "square", "pow"),
}
_MULTIVARIATE = {
    *("softmax", "log_softmax", "logsumexp", "normalize", "norm", "layer_norm", "amax", "amin"),
    *("max_pool1d", "max_pool2d", "adaptive_max_pool1d", "maximum", "minimum"),
}
_PRODUCTS = {"mul", "div"}
_PATH_NODES = 24
_CHUNK_ROWS = 256

type Operation = Callable[..., Tensor]


def compute_lrp_values(
    function: NetworkFunction,
    z: np.ndarray,
    reference: np.ndarray,
    *,
    rule: str = "epsilon",
    epsilon: float = 1e-9,
    gamma: float = 0.25,
) -> Iterator[np.ndarray]:
    """Yield the relevance (columns, outputs) of each row of ``z``."""
    if rule not in RULES:
        raise ValueError(f"rule={rule!r} is unknown. Use one of {list(RULES)}.")
    if not (epsilon > 0 and gamma >= 0):
        raise ValueError(f"epsilon={epsilon} must be positive, and gamma={gamma} non-negative.")
    # The z⁺ rule is the γ rule's limit, in which only supporting contributions count.
    support_weight = {"epsilon": 0.0, "gamma": gamma / (1 + gamma), "zplus": 1.0}[rule]
    for start in range(0, len(z), _CHUNK_ROWS):
        (rows,) = function.split_chunks(z[start : start + _CHUNK_ROWS])
        rows = rows.detach().requires_grad_()
        reference_rows = (
            torch.as_tensor(reference).to(rows).expand_as(rows).clone().requires_grad_()
        )
        with torch.enable_grad():
            with _PropagationRules(epsilon, support_weight) as rules:
                function.forward(reference_rows)
                rules.start_replay()
                outputs = function.forward(rows)
            relevance = compute_output_gradients(outputs, rows) * (rows - reference_rows).detach()
        yield from relevance.permute(1, 2, 0).cpu().numpy()


class _PropagationRules(TorchFunctionMode):
    """Records each operation's inputs at the reference, then applies the rules to the sample.

    The network is frozen, so the tensors that require a gradient are its activations.
    """

    def __init__(self, epsilon: float, support_weight: float) -> None:
        super().__init__()
        self.epsilon, self.support_weight = epsilon, support_weight
        self._recorded: list[list[Tensor]] = []
        self._references: Iterator[list[Tensor]] | None = None

    def start_replay(self) -> None:
        self._references = iter(self._recorded)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").strip("_").replace("truediv", "div")
        activation_indices = [
            i for i, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad
        ]
        supported_names = (
            _WEIGHTED
            | _POINTWISE
            | _MULTIVARIATE
            | (_PRODUCTS if len(activation_indices) > 1 else set())
        )
        if not activation_indices or name not in supported_names:
            return func(*args, **kwargs)
        if self._references is None:
            self._recorded.append([args[i].detach().clone() for i in activation_indices])
            return func(*args, **kwargs)

        def apply_operation(*activations: Tensor, absolute: bool = False) -> Tensor:
            arguments = [a.abs() if absolute and isinstance(a, Tensor) else a for a in args]
            for index, activation in zip(activation_indices, activations, strict=True):
                arguments[index] = activation.clone()  # The function may work in place.
            return func(*arguments, **kwargs)

        activations, references = [args[i] for i in activation_indices], next(self._references)
        value = apply_operation(*(activation.detach() for activation in activations))
        output_change = value - apply_operation(*references)
        if len(activation_indices) > 1 or name in _MULTIVARIATE:
            surrogate = _propagate_along_path(
                apply_operation, activations, references, output_change
            )
        elif name in _POINTWISE:
            step = activations[0] - references[0]
            surrogate = step * _divide_or_zero(output_change, step.detach())
        else:
            surrogate = self._propagate_weighted(
                apply_operation, activations[0] - references[0], output_change
            )
        return value + (surrogate - surrogate.detach())

    def _propagate_weighted(
        self, operation: Operation, step: Tensor, output_change: Tensor
    ) -> Tensor:
        """Distribute each unit's output change over its inputs, favoring those of equal sign."""
        zero = torch.zeros_like(step)
        total = operation(step) - operation(zero)
        sign = torch.ones_like(output_change).copysign(total.detach())
        if self.support_weight:
            magnitudes = operation(step.abs(), absolute=True) - operation(zero, absolute=True)
            supporting = (total + sign * magnitudes) / 2
            mixed = (1 - self.support_weight) * total + self.support_weight * supporting
            return mixed * _divide_or_zero(total.detach(), mixed.detach())
        return total * _divide_or_zero(total.detach(), total.detach() + sign * self.epsilon)


def _propagate_along_path(
    operation: Operation, activations: list[Tensor], references: list[Tensor], output_change: Tensor
) -> Tensor:
    """Propagate by the mean Jacobian along the line from the reference, for other operations."""
    steps = [a - r for a, r in zip(activations, references, strict=True)]
    nodes, weights = np.polynomial.legendre.leggauss(_PATH_NODES)

    def integrate_path(*offsets: Tensor) -> Tensor:
        total = torch.zeros_like(output_change)
        for t, weight in zip((nodes + 1) / 2, weights / 2, strict=True):
            parts = zip(references, steps, offsets, strict=True)
            total = total + weight * operation(*(r + t * s.detach() + m for r, s, m in parts))
        return total

    def multiply_jacobian(vectors: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the Jacobian-vector product, and a tensor that has its gradient."""
        fixed = tuple(vector.detach() for vector in vectors)
        value = torch.autograd.functional.jvp(integrate_path, tuple(0 * v for v in fixed), fixed)[1]
        return value, integrate_path(*(vector - vector.detach() for vector in vectors))

    # The quadrature is inexact at kinks. To conserve relevance exactly, add the smallest
    # correction along the steps and their absolute values, which do not cancel where the steps do.
    integral, surrogate = multiply_jacobian(steps)
    magnitude, magnitude_surrogate = multiply_jacobian([step.abs() for step in steps])
    correction = _divide_or_zero(output_change - integral, integral**2 + magnitude**2).clamp(
        -1e12, 1e12
    )
    return surrogate + correction * (integral * surrogate + magnitude * magnitude_surrogate)


def _divide_or_zero(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide elementwise, with a result of 0 where the denominator is 0."""
    return torch.where(
        denominator == 0, 0.0, numerator / torch.where(denominator == 0, 1.0, denominator)
    )
