"""Blocks of correlated rows, found from the features where the input does not declare them.

Blocks that are too large only widen the error bars, whereas blocks that are too small let a model
recognize a trajectory. So ambiguous cases are merged.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import fft
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from ops_committor_xai.utils.splits import sample_rows
from ops_committor_xai.utils.uncertainty import sum_by_label

_MAX_COLUMNS = 128
_MIN_ROWS = 16
_MIN_BLOCKS = 4
_MIN_CLUSTERS = 5
# Rows are independent beyond the lag at which the autocorrelation falls by this factor.
_DECAY_FACTOR = 0.15
_MAX_BLOCK_LENGTH_IN_DECAYS = 5
_MIN_AUTOCORRELATION = 0.1
# A step between rows starts a new path if its square exceeds the 90th percentile by this factor.
_JUMP_FACTOR = 4.0
_MAX_SAMPLE_ROWS = 1200
# Without clusters, the ratio of consecutive Ward merge heights stays below about 1.3.
_MIN_HEIGHT_RATIO = 1.45
_MIN_EFFECTIVE_DIMENSION = 2.5
_MAX_RELATIVE_CELL_VARIANCE = 0.7


def find_blocks(x: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Label the rows of ``x`` so that rows with different labels are nearly independent.

    Rows share a label if they are in one of ``groups``, have equal features, are neighbors in an
    autocorrelated sequence, or form a cluster in feature space. Labels ascend in order of first
    appearance.
    """
    labels = np.arange(len(x)) if groups is None else pd.factorize(groups)[0]
    if len(x) < _MIN_ROWS:
        return labels
    z = _standardize(_select_slowest_columns(x))
    if not z.shape[1]:
        return labels
    is_declared = labels.max() + 1 < len(x)
    if not is_declared:
        copies = pd.factorize(np.array([hash(row.tobytes()) for row in x]))[0]
        # A few distinct rows are levels of discrete features, not repeated configurations.
        labels = copies if copies.max() + 1 >= _MIN_ROWS else labels
    is_ordered = False
    # Each pass removes the fastest correlation, and may reveal a slower one between its blocks.
    while (runs := _find_runs(_average_by_label(z, labels))) is not None:
        labels, is_ordered = runs[labels], True
    if not (is_ordered or is_declared):
        clusters = _find_clusters(_average_by_label(z, labels))
        labels = labels if clusters is None else clusters[labels]
    return pd.factorize(labels)[0]


def _select_slowest_columns(x: np.ndarray) -> np.ndarray:
    """Select at most ``_MAX_COLUMNS`` columns, by their autocorrelation in the first rows."""
    if x.shape[1] <= _MAX_COLUMNS:
        return x
    head = x[:_MAX_SAMPLE_ROWS] - x[0]
    variance = head.var(axis=0)
    relative_steps = np.diff(head, axis=0).var(axis=0) / np.where(variance > 0, variance, np.nan)
    return x[:, np.argsort(relative_steps)[:_MAX_COLUMNS]]


def _standardize(x: np.ndarray) -> np.ndarray:
    """Standardize the columns that vary, and clip outliers, which would mask a correlation."""
    low, high = np.quantile(x[:: -(-len(x) // 2000)], [0.01, 0.99], axis=0)
    varies = high - low > 1e-6 * np.abs(high)
    z = ((x[:, varies] - low[varies]) / (high - low)[varies]).clip(0, 1).astype(np.float32)
    return (z - z.mean(axis=0)) / z.std(axis=0)


def _average_by_label(z: np.ndarray, labels: np.ndarray) -> np.ndarray:
    sizes = np.bincount(labels)
    return z if len(sizes) == len(z) else sum_by_label(z, labels) / sizes[:, None]


def _find_runs(z: np.ndarray) -> np.ndarray | None:
    """Label runs of consecutive correlated rows. Return None if the rows are uncorrelated."""
    row_count = len(z)
    if row_count < _MIN_ROWS:
        return None
    z = (z - z.mean(axis=0)) / (z.std(axis=0) + 1e-6)
    differences = np.diff(z, axis=0)
    if ((differences > 0).any(axis=0) != (differences < 0).any(axis=0)).any():
        # In a table that is sorted by a column, a smooth trend is no sign of a trajectory.
        trend = np.linalg.qr(np.vander(np.linspace(-1, 1, row_count), 4))[0]
        z = z - trend @ (trend.T @ z)
    lag_one = np.einsum("ij,ij->j", z[1:], z[:-1]) / row_count
    noise = row_count**-0.5
    is_slow = lag_one > max((np.sqrt(2 * np.log(z.shape[1])) + 2.5) * noise, _MIN_AUTOCORRELATION)
    if not is_slow.any():
        return None
    z = z[:, is_slow]
    power = (np.abs(fft.rfft(z, 2 * row_count, axis=0)) ** 2).mean(axis=1)
    autocovariance = fft.irfft(power)[:row_count]
    decay = int(np.argmax(autocovariance < _DECAY_FACTOR * autocovariance[1]))
    steps = np.append(0, (np.diff(z, axis=0) ** 2).mean(axis=1))

    def split_run(start: int, stop: int, max_length: float) -> list[int]:
        """Return the starts of the parts, cutting at the largest step in the middle half."""
        if stop - start <= max_length:
            return [start]
        margin = max((stop - start) // 4, 1)
        cut = start + margin + int(steps[start + margin : stop - margin + 1].argmax())
        return split_run(start, cut, max_length) + split_run(cut, stop, max_length)

    jumps = np.flatnonzero(steps > max(_JUMP_FACTOR * np.quantile(steps, 0.9), 0.25))
    max_length = float(_MAX_BLOCK_LENGTH_IN_DECAYS * max(decay, 1))
    while True:
        runs = pairwise([0, *jumps, row_count])
        starts = [cut for start, stop in runs for cut in split_run(start, stop, max_length)]
        if len(starts) >= _MIN_BLOCKS:
            return np.searchsorted(starts, np.arange(row_count), "right") - 1
        max_length *= 0.8


def _find_clusters(z: np.ndarray) -> np.ndarray | None:
    """Label separated clusters, such as the paths of a shuffled table. Return None if absent."""
    if len(z) < _MIN_ROWS:
        return None
    sample = z[sample_rows(len(z), _MAX_SAMPLE_ROWS)].astype(float)
    covariance = sample.T @ sample
    # In one or two dimensions, gaps between rows are common without any clusters.
    dimension = np.trace(covariance) ** 2 / (covariance**2).sum()
    if dimension < _MIN_EFFECTIVE_DIMENSION:
        return None
    distances = np.sqrt(squareform(_compute_squared_distances(sample, sample), checks=False))
    tree = hierarchy.ward(distances)
    heights = tree[::-1, 2] + 1e-9
    cluster_counts = np.arange(_MIN_CLUSTERS, len(sample) // 2 + 1)
    ratios = heights[cluster_counts - 2] / heights[cluster_counts - 1]
    if ratios.max() < _MIN_HEIGHT_RATIO:
        return None
    labels = hierarchy.fcluster(tree, cluster_counts[ratios.argmax()], "maxclust") - 1
    if np.bincount(labels).max() > len(labels) / 2:  # The other clusters are outliers.
        return None
    centers = _average_by_label(sample[np.argsort(labels)], np.sort(labels))
    # Any cloud of points can be cut into k cells that keep about k^(-2/dimension) of its variance.
    remaining_fraction = ((sample - centers[labels]) ** 2).sum() / np.trace(covariance)
    if remaining_fraction > _MAX_RELATIVE_CELL_VARIANCE * len(centers) ** (-2 / dimension):
        return None
    chunks = np.array_split(z, -(-len(z) // 4096))
    return np.concatenate(
        [_compute_squared_distances(chunk, centers).argmin(axis=1) for chunk in chunks]
    )


def _compute_squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    squares = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1) - 2 * first @ second.T
    return np.maximum(squares, 0)
