"""Padded neighbor lists of the atoms around a set of centers."""

from __future__ import annotations

import numpy as np

from ops_committor_xai.kernels.cell import get_row, set_row
from ops_committor_xai.kernels.compilation import compile_kernel
from ops_committor_xai.kernels.neighbors import find_neighbors, is_finite_query, make_grid


@compile_kernel
def fill_graphs(
    xyz: np.ndarray,
    cells: np.ndarray,
    atoms: np.ndarray,
    centers: np.ndarray,
    can_be_node: np.ndarray,
    cutoff: float,
    nodes: np.ndarray,
    neighbors: np.ndarray,
    vectors: np.ndarray,
    senders: np.ndarray,
) -> tuple[int, int]:
    """List each frame's nodes: the `centers`, then their neighbors for which `can_be_node` is set.

    `nodes` (frames, nodes) and `neighbors` (frames, nodes, neighbors) receive atom indices, and
    `vectors` the displacements to the neighbors. `senders` (frames, centers, neighbors) receives
    the node index of each center's neighbors. Unused entries are left unchanged. Return the largest
    node and neighbor counts: if they exceed the arrays, call again with larger ones.
    """
    max_nodes, max_neighbors = len(centers), 1
    for frame in range(len(xyz)):
        grid = make_grid(xyz[frame], cells[frame], atoms, cutoff)
        node_of_atom = np.full(xyz.shape[1], -1)
        queue = np.empty(xyz.shape[1], np.int64)
        for node in range(len(centers)):
            queue[node], node_of_atom[centers[node]] = centers[node], node
        node, node_count = 0, len(centers)
        while node < node_count:
            point = get_row(xyz[frame], queue[node])
            if not is_finite_query(grid, point):
                vectors[frame, 0, 0, 0] = np.nan
                break
            found, indices = find_neighbors(grid, point)
            max_neighbors = max(max_neighbors, len(indices))
            for k in range(len(indices)):
                atom = atoms[indices[k]]
                if node < len(centers) and can_be_node[atom] and node_of_atom[atom] < 0:
                    queue[node_count], node_of_atom[atom] = atom, node_count
                    node_count += 1
                if node < neighbors.shape[1] and k < neighbors.shape[2]:
                    neighbors[frame, node, k] = atom
                    set_row(vectors[frame, node], k, get_row(found, k))
                    if node < len(centers):
                        senders[frame, node, k] = node_of_atom[atom]
            if node < nodes.shape[1]:
                nodes[frame, node] = queue[node]
            node += 1
        max_nodes = max(max_nodes, node_count)
    return max_nodes, max_neighbors
