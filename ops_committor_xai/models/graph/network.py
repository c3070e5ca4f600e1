"""A message-passing network that is invariant to rotation and to the order of neighbors.

Each node first describes its neighbors by their moments up to rank 2, as in the atomic cluster
expansion. The nodes then send scalar, vector and tensor messages to the centers. Neighbor lists are
padded, so that all sums are batched matrix products and no scatter operation is needed.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ops_committor_xai.models.graph.graphs import GraphLayout
from ops_committor_xai.models.networks import build_mlp, seed_torch

_BASIS_SIZE = 14
_WIDTH = 32
_HIDDEN_WIDTH = 96
_RANK_SIZES = [1, 3, 5]
# Rare distances, such as close contacts, are not scaled up beyond this.
_MIN_MOMENT_SCALE = 0.05


class GraphNetwork(nn.Module):
    """Maps graphs to ``embedding_size`` invariant features.

    Index 0 of the node types and of the neighbor kinds is padding.
    """

    moment_mean: Tensor
    moment_scale: Tensor

    def __init__(
        self, type_count: int, kind_count: int, cutoff: float, embedding_size: int
    ) -> None:
        super().__init__()
        self.cutoff, self.kind_count = cutoff, kind_count
        channel_count = (kind_count - 1) * _BASIS_SIZE
        self.register_buffer("moment_mean", torch.zeros(sum(_RANK_SIZES), channel_count))
        self.register_buffer("moment_scale", torch.ones(sum(_RANK_SIZES), channel_count))
        self.types = nn.Embedding(type_count, 2 * _WIDTH)
        self.describe = _InvariantBlock(channel_count, 6 * _WIDTH)
        self.filters = nn.Linear(_BASIS_SIZE, 5 * _WIDTH, bias=False)
        self.update = _InvariantBlock(2 * _WIDTH, 2 * _WIDTH)
        self.readout = nn.Sequential(nn.SiLU(), nn.Linear(2 * _WIDTH, embedding_size), nn.SiLU())

    def calibrate(self, graphs: Sequence[Tensor]) -> None:
        """Standardize the moments on a sample of graphs. Only the scalars are centered."""
        types, kinds, vectors, _ = graphs
        moments = self._compute_moments(kinds, *self._expand(kinds, vectors))[types > 0]
        self.moment_mean[0] = moments[:, 0].mean(0)
        squares = ((moments - self.moment_mean) ** 2).mean(0).split(_RANK_SIZES)
        scales = torch.cat([part.mean(0).sqrt().expand_as(part) for part in squares])
        self.moment_scale[:] = scales.clamp(min=_MIN_MOMENT_SCALE)

    def forward(self, types: Tensor, kinds: Tensor, vectors: Tensor, senders: Tensor) -> Tensor:
        """Compute the features. The arguments are those of `Graphs`."""
        radial, angular = self._expand(kinds, vectors)
        moments = (
            self._compute_moments(kinds, radial, angular) - self.moment_mean
        ) / self.moment_scale
        embedding = self.types(types.long())
        scalars, tensors = self.describe(moments, embedding)
        # What each node sends: three sets of scalars, and gated vectors and tensors.
        scalars, gates = scalars.split([4 * _WIDTH, 2 * _WIDTH], -1)
        own_scalars, scalars = scalars.split([_WIDTH, 3 * _WIDTH], -1)
        vector_gate, tensor_gate = gates[:, :, None].chunk(2, -1)
        states = torch.cat([tensors[0] * vector_gate, tensors[1] * tensor_gate], 2)

        # An edge from a center to each of its neighbors that is a node.
        batch_size, center_count, _ = senders.shape
        is_edge = senders >= 0
        edge_order = is_edge.byte().argsort(dim=-1, descending=True, stable=True)
        edge_order = edge_order[..., : max(int(is_edge.sum(-1).max()), 1), None]
        radial = (radial[:, :center_count] * is_edge[..., None]).take_along_dim(edge_order, 2)
        angular = angular[:, :center_count].take_along_dim(edge_order, 2)
        sources = senders.take_along_dim(edge_order[..., 0], 2).long().clamp(min=0)
        sources = sources + types.shape[1] * torch.arange(batch_size).to(sources)[:, None, None]
        sent_scalars, sent_states = (
            values.flatten(0, 1).index_select(0, sources.flatten()).unflatten(0, sources.shape)
            for values in (scalars, states)
        )
        # The components along the edge say how a neighbor is pushed toward the center.
        along_edge = [
            part.sum(3) for part in (sent_states * angular[..., 1:, None]).split([3, 5], 3)
        ]
        filters = self.filters(radial)
        plain, parallel, quadrupolar = (
            torch.cat([sent_scalars[..., :_WIDTH], *along_edge], -1) * filters[..., : 3 * _WIDTH]
        ).chunk(3, -1)
        weights = plain + parallel + quadrupolar
        extra = sent_scalars[..., _WIDTH:] * filters[..., 3 * _WIDTH :]
        messages = angular.mT @ torch.cat([weights + extra[..., :_WIDTH], extra[..., _WIDTH:]], -1)
        own = torch.cat([own_scalars[:, :center_count, None], states[:, :center_count]], 2)
        messages = messages + torch.cat([torch.zeros_like(own), own], -1)
        features = self.update(messages, embedding[:, :center_count])[0]
        return self.readout(features.sum(1) / center_count**0.5)

    def _expand(self, kinds: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Compute radial functions that vanish smoothly at the cutoff, and spherical harmonics."""
        distances = (vectors.square().sum(-1, keepdim=True) + 1e-12).sqrt()
        scaled = distances / self.cutoff
        centers = torch.linspace(0.2, 0.95, _BASIS_SIZE).to(vectors)
        # The clamp avoids subnormal numbers, which are slow on a CPU.
        exponents = (((scaled - centers) / (centers[1] - centers[0])).square() / 1.5).clamp(max=30)
        envelope = (1 - scaled.clamp(max=1) ** 6) ** 3 * (kinds > 0)[..., None]
        x, y, z = (vectors / distances).unbind(-1)
        root = 3**0.5
        rank_2 = (
            root * x * y,
            root * y * z,
            root * z * x,
            root / 2 * (x * x - y * y),
            1.5 * z * z - 0.5,
        )
        return (-exponents).exp() * envelope, torch.stack(
            [torch.ones_like(x), x, y, z, *rank_2], -1
        )

    def _compute_moments(self, kinds: Tensor, radial: Tensor, angular: Tensor) -> Tensor:
        """Sum over the neighbors of each kind. The shape is (graphs, nodes, 9, channels)."""
        return torch.cat(
            [
                (angular * (kinds == kind)[..., None]).mT @ radial
                for kind in range(1, self.kind_count)
            ],
            -1,
        )


class _InvariantBlock(nn.Module):
    """Mixes the channels of each rank, and applies a perceptron to their scalar products."""

    def __init__(self, channel_count: int, output_count: int) -> None:
        super().__init__()
        self.mixers = nn.ModuleList(
            nn.Linear(channel_count, 2 * _WIDTH, bias=False) for _ in range(3)
        )
        self.perceptron = build_mlp(
            [4 * _WIDTH, _HIDDEN_WIDTH, _HIDDEN_WIDTH, output_count], nn.SiLU
        )

    def forward(self, moments: Tensor, embedding: Tensor) -> tuple[Tensor, list[Tensor]]:
        scalars, *tensors = (
            mixer(part)
            for mixer, part in zip(self.mixers, moments.split(_RANK_SIZES, -2), strict=True)
        )
        halves = [tensor.chunk(2, -1) for tensor in tensors]
        products = [(first * second).sum(-2) for first, second in halves]
        inputs = torch.cat([scalars.squeeze(-2) + embedding, *products], -1)
        return self.perceptron(inputs), [first for first, _ in halves]


def build_graph_network(layout: GraphLayout, embedding_size: int, seed: int) -> GraphNetwork:
    """Build a network with random weights for the types and kinds of ``layout``."""
    type_count, kind_count = int(layout.types.max()) + 1, int(layout.kinds.max()) + 1
    with seed_torch(seed):
        return GraphNetwork(type_count, kind_count, layout.cutoff, embedding_size)
