"""Time-lagged pairs that never span two trajectories, or the training and held-out sets.

A *segment* is a half-open row range within one trajectory. Both frames of a pair belong to the
same segment.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.splits import split_blocks

_HELD_OUT_FRACTION = 0.2
_BLOCK_COUNT = 50
_MIN_LAGS_PER_BLOCK = 10
_MAX_PAIRS_PER_CHAIN = 8
_MIN_PAIRS = 50


def get_trajectory_segments(lengths: np.ndarray, lag: int) -> np.ndarray:
    """Return one segment per trajectory that is longer than ``lag``, with shape (n, 2)."""
    if lengths.max() <= lag:
        raise InsufficientDataError(
            f"A lag of {lag} frames is too long for these data: the longest trajectory has "
            f"{lengths.max()} frames, so no pair of frames lies that far apart. Choose a shorter "
            "lag= (--lag), which counts frames after any stride."
        )
    stops = np.cumsum(lengths)
    return np.stack([stops - lengths, stops], axis=1)[lengths > lag]


def split_segments(
    lengths: np.ndarray, lag: int, seed: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Split the trajectories into training (about 80% of the frames) and held-out segments.

    Long trajectories are first divided into blocks, so that both sets contain the rare states.
    """
    block_size = max(int(lengths.sum()) // _BLOCK_COUNT, _MIN_LAGS_PER_BLOCK * lag)
    blocks = np.array(
        [
            block
            for start, stop in get_trajectory_segments(lengths, lag)
            for block in pairwise(
                np.linspace(start, stop, max((stop - start) // block_size, 1) + 1)
            )
        ]
    ).astype(int)
    n_pairs = len(get_pair_starts(blocks, lag))
    if len(blocks) < 2 or n_pairs < _MIN_PAIRS:
        raise InsufficientDataError(
            f"A lag of {lag} frames is too long for these data: {lengths.sum()} frames give "
            f"{n_pairs} pairs in {len(blocks)} block(s), too few for a training and a held-out "
            "set. Reduce lag= (--lag), or use longer trajectories."
        )
    parts = split_blocks(np.arange(len(blocks)), (1 - _HELD_OUT_FRACTION, _HELD_OUT_FRACTION), seed)
    return blocks[parts[0]], blocks[parts[1]]


def get_pair_starts(segments: np.ndarray, lag: int) -> np.ndarray:
    """Return the row index of each pair's earlier frame. With ``lag=0``, return every row."""
    return np.concatenate([np.arange(start, stop - lag) for start, stop in segments])


def build_lag_chains(segments: np.ndarray, lag: int) -> np.ndarray:
    """Arrange all pairs in chains t, t + lag, …, t + k·lag, with shape (n_chains, k + 1).

    The k pairs of a chain overlap, so the network evaluates k + 1 frames instead of 2k. The last
    chains of a segment may repeat a few pairs.
    """
    min_length = int(np.diff(segments).min())
    pairs_per_chain = min(max(min_length // lag - 1, 1), _MAX_PAIRS_PER_CHAIN)
    span = pairs_per_chain * lag
    chain_starts = []
    for start, stop in segments:
        starts = np.arange(start, stop - lag, span)[:, None] + np.arange(lag)
        starts = starts[starts < stop - lag]
        # Shift a chain that would exceed the segment back by a multiple of the lag.
        chain_starts.append(starts - lag * np.maximum((starts + span - stop) // lag + 1, 0))
    return np.concatenate(chain_starts)[:, None] + lag * np.arange(pairs_per_chain + 1)
