"""The two terms of the TS-DAR loss: the VAMP-2 score and the dispersion of the prototypes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

RIDGE = 1e-6
"""Regularization of both covariances, which are singular for probabilities that sum to one."""


def compute_vamp2(instantaneous: torch.Tensor, lagged: torch.Tensor) -> torch.Tensor:
    """Compute the VAMP-2 score of time-lagged pairs, from tensors of shape (n_pairs, n_outputs).

    The score is 1 + tr(C₀₀⁻¹ C₀ₜ Cₜₜ⁻¹ Cₜ₀) on mean-free outputs, where the 1 accounts for the
    constant function. For C state probabilities it is at most C.
    """
    return _Vamp2.apply(instantaneous, lagged)


class _Vamp2(torch.autograd.Function):
    """The score with its gradient in closed form: autograd is slow on such small matrices.

    With M = C₀₀⁻¹ C₀ₜ Cₜₜ⁻¹, the derivatives with respect to C₀ₜ, C₀₀ and Cₜₜ are 2M,
    −M Cₜ₀ C₀₀⁻¹ and −Mᵀ C₀ₜ Cₜₜ⁻¹.
    """

    @staticmethod
    def forward(ctx: Any, instantaneous: torch.Tensor, lagged: torch.Tensor) -> torch.Tensor:
        n_pairs, n = instantaneous.shape
        # In float32, the round-off of the covariances would be comparable to RIDGE.
        outputs = np.vstack([side.detach().cpu().numpy().T for side in (instantaneous, lagged)])
        outputs = outputs.astype(float, order="C")
        outputs -= outputs.mean(axis=1, keepdims=True)
        covariance = outputs @ outputs.T / (n_pairs - 1) + RIDGE * np.eye(2 * n)
        inverse_instantaneous, inverse_lagged = np.linalg.inv(
            [covariance[:n, :n], covariance[n:, n:]]
        )
        cross_covariance = covariance[:n, n:]
        m = inverse_instantaneous @ cross_covariance @ inverse_lagged
        derivatives = np.block(
            [
                [-m @ cross_covariance.T @ inverse_instantaneous, m],
                [m.T, -m.T @ cross_covariance @ inverse_lagged],
            ]
        )
        ctx.gradient = torch.from_numpy(2 / (n_pairs - 1) * derivatives @ outputs).to(instantaneous)
        return instantaneous.new_tensor(1 + np.vdot(m, cross_covariance))

    @staticmethod
    def backward(ctx: Any, output_gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (output_gradient * ctx.gradient).T.chunk(2, dim=1)


def compute_dispersion(prototypes: torch.Tensor, sigma: float) -> torch.Tensor:
    """Compute (1/C) Σᵢ ln[Σⱼ exp(μᵢ·μⱼ / σ) / (C − 1)], j ≠ i. A regular simplex minimizes it."""
    n_states = len(prototypes)
    similarity = (prototypes @ prototypes.T / sigma).fill_diagonal_(-math.inf)
    return similarity.logsumexp(dim=1).mean() - math.log(n_states - 1)


def update_prototypes(
    prototypes: torch.Tensor, embedding: torch.Tensor, states: torch.Tensor, momentum: float
) -> torch.Tensor:
    """Update the moving average of each state's embeddings, with gradients through this batch.

    Averaging in n frames one at a time leaves the weight ``momentum ** n`` on the old prototype.
    Here the remaining weight goes to their mean, so a batch takes one step and its order is
    irrelevant. A state that is absent from the batch keeps its prototype.
    """
    membership = (torch.arange(len(prototypes), device=states.device)[:, None] == states).float()
    counts = membership.sum(dim=1, keepdim=True)
    decay = momentum**counts
    frame_weights = membership * ((1 - decay) / counts.clamp(min=1))
    return normalize(torch.addmm(decay * prototypes, frame_weights, embedding), dim=1)
