"""Link functions from model outputs to state probabilities, and the likelihood of shots."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

if TYPE_CHECKING:
    import torch

LINKS = ("tanh", "erfc")
#: The probit Φ⁻¹(p) per unit of q: exact for erfc, and the best uniform approximation for tanh.
PROBIT_SLOPES = {"tanh": 2 / 1.702, "erfc": 2**0.5}


def compute_log_probabilities[Array: (np.ndarray, torch.Tensor)](
    outputs: Array, link: str = "tanh", library: ModuleType = special
) -> Array:
    """Compute the log probability of each state, with shape (n_rows, n_states).

    A single output is q, with p_B = (1 + tanh q) / 2 or erfc(-q) / 2. Multiple outputs are the
    logits of a softmax. For tensors, pass ``library=torch.special``.
    """
    if outputs.shape[1] > 1:
        return library.log_softmax(outputs, 1)
    # The closed form is four times as fast in the most common case.
    if link == "tanh" and isinstance(outputs, np.ndarray):
        q = outputs[:, 0]
        abs_q = np.abs(q)
        correction = np.log1p(np.exp(-2 * abs_q))
        return np.stack(
            [np.minimum(-2 * q, 0) - correction, np.minimum(2 * q, 0) - correction], axis=1
        )
    logits = outputs[:, [0, 0]]
    logits[:, 0] *= -1
    return library.log_ndtr(2**0.5 * logits) if link == "erfc" else library.log_softmax(logits, 1)


def compute_probabilities(outputs: np.ndarray, link: str = "tanh") -> np.ndarray:
    """Compute the probability of each state, with shape (n_rows, n_states)."""
    return np.exp(compute_log_probabilities(outputs, link))


def compute_row_losses(counts: np.ndarray, p: np.ndarray) -> np.ndarray:
    """Compute the negative log-likelihood of each row's shots under the probabilities ``p``."""
    return -special.xlogy(counts, np.maximum(p, np.finfo(float).tiny)).sum(axis=1)


def compute_log_two_cosh(q: np.ndarray) -> np.ndarray:
    """Compute ln(2 cosh q), the normalization of the tanh link, without overflow."""
    abs_q = np.abs(q)
    return abs_q + np.log1p(np.exp(-2 * abs_q))


def compute_q(outputs: np.ndarray) -> np.ndarray:
    """Return q as a column or, for more than two states, the one-versus-rest q of each state."""
    if outputs.shape[1] == 1:
        return outputs
    other_logits = [np.delete(outputs, state, axis=1) for state in range(outputs.shape[1])]
    return (outputs - special.logsumexp(other_logits, axis=2).T) / 2
