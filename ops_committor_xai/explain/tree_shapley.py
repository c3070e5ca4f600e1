"""Exact interventional Shapley values of decision trees, with groups of columns as players."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy import special

from ops_committor_xai.explain.grouping import Grouping
from ops_committor_xai.explain.shapley import RowEstimate
from ops_committor_xai.kernels.compilation import compile_kernel
from ops_committor_xai.models.classifier.trees import Forest


def compute_forest_shapley_values(
    forest: Forest, z: np.ndarray, background: np.ndarray, players: Grouping
) -> Iterator[RowEstimate]:
    """Yield each row's Shapley values, for a forest that averages its trees' leaf values."""
    counts = np.arange(len(players) + 1)
    # weights[a, b] = (a - 1)! b! / (a + b)!
    weights = special.beta(np.maximum(counts, 1)[:, None], counts + 1)
    nodes = (forest.left, forest.right, forest.feature, forest.threshold, forest.value)
    for row in z:
        values = _traverse_trees(row, background, players.index, weights, forest.roots, *nodes)
        yield values / (len(background) * len(forest.roots)), np.zeros_like(values)


@compile_kernel
def _traverse_trees(
    row: np.ndarray,
    background: np.ndarray,
    player_indices: np.ndarray,
    weights: np.ndarray,
    roots: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    value: np.ndarray,
) -> np.ndarray:
    # A hybrid of the row and a background row reaches a leaf if a specific set of a players comes
    # from the row and a specific set of b players does not. In that game, each of the a gains
    # weights[a, b] times the leaf value, and each of the b loses weights[b, a] times it. The
    # traversal therefore branches only at nodes where the two rows take different children.
    n_players = len(weights) - 1
    totals = np.zeros((n_players, value.shape[1]))
    side = np.zeros(n_players, np.int64)  # 1: from the row, -1: from the background, 0: unset
    path_players = np.empty(n_players, np.int64)
    stack = np.empty((n_players + 1, 2), np.int64)  # The unvisited child and its depth.
    for root in roots:
        for background_row in background:
            node, depth, stack_size = np.int64(root), 0, 0
            while True:
                while left[node] >= 0:
                    column, player = feature[node], player_indices[feature[node]]
                    row_child = left[node] if row[column] <= threshold[node] else right[node]
                    background_child = (
                        left[node] if background_row[column] <= threshold[node] else right[node]
                    )
                    if row_child != background_child and side[player] == 0:
                        stack[stack_size, 0], stack[stack_size, 1] = background_child, depth
                        side[player], path_players[depth] = 1, player
                        stack_size, depth = stack_size + 1, depth + 1
                    node = background_child if side[player] < 0 else row_child
                member_count = 0
                for player in path_players[:depth]:
                    member_count += side[player] > 0
                for player in path_players[:depth]:
                    weight = (
                        weights[member_count, depth - member_count]
                        if side[player] > 0
                        else -weights[depth - member_count, member_count]
                    )
                    for output in range(value.shape[1]):
                        totals[player, output] += weight * value[node, output]

                stack_size -= 1
                resume_depth = stack[stack_size, 1] if stack_size >= 0 else 0
                for player in path_players[resume_depth:depth]:
                    side[player] = 0
                if stack_size < 0:
                    break
                node, depth = stack[stack_size, 0], resume_depth + 1
                side[path_players[resume_depth]] = -1
    return totals
