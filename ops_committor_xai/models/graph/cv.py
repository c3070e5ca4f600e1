"""The features of a trained graph network as a CV. Torch is imported on first evaluation."""

from __future__ import annotations

import base64
from functools import cached_property
from typing import TYPE_CHECKING

import mdtraj as md
import numpy as np

from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.descriptor import KernelCV, require_positive
from ops_committor_xai.models.graph.graphs import GraphLayout
from ops_committor_xai.utils.exceptions import CorruptFileError

if TYPE_CHECKING:
    from ops_committor_xai.models.graph.network import GraphNetwork

EMBEDDING_SIZE = 16
_FRAMES_PER_BATCH = 16


class GraphCV(KernelCV):
    """The features that a graph network has learned. ``preset="graph"`` creates it.

    They are smooth, and invariant to rotation, translation, wrapping and the numbering of
    equivalent atoms and molecules. The weights are stored as data.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    topology : mdtraj.Topology
        The topology of the system.
    layout : GraphLayout
        The atoms that the network sees.
    weights : numpy.ndarray
        All values of the network's ``state_dict``, concatenated.
    """

    def __init__(
        self, name: str, topology: md.Topology, layout: GraphLayout, weights: np.ndarray
    ) -> None:
        atoms = tuple(layout.centers)
        super().__init__(
            name,
            topology,
            [Column(f"{name}[{index}]", name, atoms=atoms) for index in range(EMBEDDING_SIZE)],
            range(EMBEDDING_SIZE),
            centers=layout.centers,
            types=layout.types,
            kinds=layout.kinds,
            cutoff=layout.cutoff,
            weights=base64.b64encode(weights.astype("<f4").tobytes()).decode(),
        )

    @cached_property
    def _layout(self) -> GraphLayout:
        # The atom count also bounds the types and kinds, and with them the size of the network.
        centers = self._validate_indices(self.parameters["centers"])
        types, kinds = (np.array(self.parameters[key], np.int64) for key in ("types", "kinds"))
        self._validate_indices(np.maximum([types, kinds], 1) - 1)
        if len(types) != len(self._elements) or not 0 < len(centers) == len(set(centers)):
            raise self._create_damage_error()
        return GraphLayout(
            centers, types, kinds, require_positive(self.parameters["cutoff"], "cutoff")
        )

    @cached_property
    def _network(self) -> GraphNetwork:
        import torch

        from ops_committor_xai.models.graph.network import build_graph_network

        network = build_graph_network(self._layout, EMBEDDING_SIZE, seed=0).double()
        weights = np.frombuffer(base64.b64decode(self.parameters["weights"]), "<f4").astype(float)
        tensors = list(network.state_dict().values())
        sizes = [tensor.numel() for tensor in tensors]
        if sum(sizes) != len(weights):
            raise self._create_damage_error()
        for tensor, values in zip(tensors, torch.from_numpy(weights).split(sizes), strict=True):
            tensor.copy_(values.view_as(tensor))
        return network.requires_grad_(False)

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        import torch

        parts = [np.empty((0, EMBEDDING_SIZE))]
        for rows in _split_batches(len(xyz)):
            graphs = self._layout.build_graphs(xyz[rows], cells[rows])[0]
            parts.append(self._network(*map(torch.from_numpy, graphs)).numpy())
        return np.concatenate(parts)[:, self.terms]

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        import torch

        for rows in _split_batches(len(xyz)):
            graphs, nodes, neighbors = self._layout.build_graphs(xyz[rows], cells[rows])
            types, kinds, vectors, senders = map(torch.from_numpy, graphs)
            with torch.enable_grad():
                values = self._network(types, kinds, vectors.requires_grad_(), senders)
                (values[:, self.terms] * torch.from_numpy(cotangents[rows])).sum().backward()
            frame, node, neighbor = np.nonzero(neighbors >= 0)
            assert vectors.grad is not None
            derivatives = vectors.grad.numpy()[frame, node, neighbor]
            np.add.at(gradient[rows], (frame, neighbors[frame, node, neighbor]), derivatives)
            np.add.at(gradient[rows], (frame, nodes[frame, node]), -derivatives)

    def _create_damage_error(self) -> CorruptFileError:
        return CorruptFileError(
            f"The network of the CV {self.name!r} does not match its atoms. Restore its file from "
            "a backup, or train the model again."
        )


def _split_batches(frame_count: int) -> list[slice]:
    starts = range(0, frame_count, _FRAMES_PER_BATCH)
    return [slice(start, start + _FRAMES_PER_BATCH) for start in starts]
