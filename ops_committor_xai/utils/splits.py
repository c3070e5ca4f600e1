"""Row splits that keep each block, such as the frames of one path, within one part."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ops_committor_xai.utils.exceptions import InsufficientDataError

type Seed = int | np.random.Generator | None


def split_blocks(
    blocks: np.ndarray, proportions: Sequence[float], seed: Seed = 0
) -> list[np.ndarray]:
    """Split the rows at random into parts whose sizes approximately follow ``proportions``.

    Every part gets at least one block.

    Parameters
    ----------
    blocks : numpy.ndarray
        Block label of each row. Rows with the same label go to the same part.
    proportions : Sequence[float]
        Relative sizes, such as ``(5, 1, 4)``, or ``[1] * 5`` for five folds.
    seed : Seed
        Seed of the block order.

    Returns
    -------
    list of numpy.ndarray
        Row indices of each part.

    Raises
    ------
    InsufficientDataError
        If there are fewer blocks than parts.
    """
    _, block_of_row, sizes = np.unique(blocks, return_inverse=True, return_counts=True)
    n_blocks, n_parts = len(sizes), len(proportions)
    if n_blocks < n_parts:
        raise InsufficientDataError(
            f"The data form {n_blocks} independent block(s), too few to split into {n_parts} "
            "parts for training and testing. Add data from other paths or trajectories, or pass "
            "finer blocks=."
        )
    order = np.random.default_rng(seed).permutation(n_blocks)
    midpoints = np.cumsum(sizes[order]) - sizes[order] / 2
    targets = np.cumsum(proportions) / np.sum(proportions) * len(block_of_row)
    part_of_block = np.empty(n_blocks, dtype=int)
    start = 0
    for part, target in enumerate(targets):
        stop = int(np.searchsorted(midpoints, target))
        stop = min(max(stop, start + 1), n_blocks - (n_parts - 1 - part))
        part_of_block[order[start:stop]] = part
        start = stop
    return [np.flatnonzero(part_of_block[block_of_row] == part) for part in range(n_parts)]


def sample_rows(n_rows: int, max_rows: int, seed: Seed = 0) -> np.ndarray:
    """Draw at most ``max_rows`` distinct row indices uniformly, and return them sorted."""
    return np.sort(np.random.default_rng(seed).choice(n_rows, min(max_rows, n_rows), replace=False))


def make_consecutive_blocks(row_count: int, max_blocks: int) -> np.ndarray:
    """Label runs of consecutive rows as at most ``max_blocks`` blocks of nearly equal size.

    This is the default where the true blocks are unknown: adjacent rows often come from one
    trajectory, and are then correlated.
    """
    return np.arange(row_count) * min(row_count, max_blocks) // max(row_count, 1)
