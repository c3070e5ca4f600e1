"""The TS-DAR encoder, its linear softmax, and the out-of-distribution score as a network."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import nn

from ops_committor_xai.models.networks import Stereographic, build_linear_layer, build_mlp

_LOGIT_GAP = 6.0


def build_encoder(n_inputs: int, hidden: Sequence[int], n_states: int) -> nn.Sequential:
    """Build an MLP, a softmax, and an inverse stereographic projection onto the unit sphere.

    If the MLP output were only normalized, the dispersion term could move frames discontinuously
    from one prototype to the next. The projection forces them through intermediate embeddings.
    """
    return nn.Sequential(
        build_mlp([n_inputs, *hidden, n_states]), nn.Softmax(dim=-1), Stereographic()
    )


def build_simplex(n_states: int) -> np.ndarray:
    """Build the unit vectors to which the encoder maps frames that are in exactly one state."""
    return (np.eye(n_states) - 1 / n_states) / np.sqrt(1 - 1 / n_states)


def compute_state_weights(n_states: int) -> np.ndarray:
    """Compute the linear map from the embedding to the state logits.

    The map is fixed, so that states are equally probable exactly where the score is highest.
    """
    return build_simplex(n_states) * _LOGIT_GAP * (1 - 1 / n_states)


def compute_score_threshold(n_states: int) -> float:
    """Compute half the score of a frame midway between two states."""
    squared_radius = (n_states - 2) / (2 * (n_states - 1))
    return (1 - squared_radius) / (1 + squared_radius) / 2


def build_logit_network(encoder: nn.Module, weights: np.ndarray) -> nn.Sequential:
    """Build the network from inputs to state logits."""
    return nn.Sequential(encoder, build_linear_layer(weights, np.zeros(len(weights))))


def build_score_network(encoder: nn.Module, prototypes: np.ndarray) -> nn.Sequential:
    """Build the network from inputs to 1 − max z·μ, from layers that LRP supports."""
    n_states = len(prototypes)
    max_layers = nn.Unflatten(1, (1, n_states)), nn.MaxPool1d(n_states), nn.Flatten()
    similarities = build_linear_layer(prototypes, np.zeros(n_states))
    return nn.Sequential(
        encoder, similarities, *max_layers, build_linear_layer(-np.ones((1, 1)), np.ones(1))
    )
