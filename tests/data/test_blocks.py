"""Blocks found from the features, against the paths that generated the rows."""

import numpy as np
import pytest
from scipy import signal

from ops_committor_xai.data.blocks import find_blocks


def draw_paths(seed, path_count=12, length=80, noise=0.2, column_count=10):
    generator = np.random.default_rng(seed)
    paths = np.repeat(np.arange(path_count), length)
    x = generator.normal(size=(path_count, column_count))[paths]
    return x + noise * generator.normal(size=x.shape), paths


def compute_split_fraction(labels, paths):
    """Compute the fraction of rows outside the most common block of their path."""
    return 1 - sum(np.bincount(labels[paths == p]).max() for p in np.unique(paths)) / len(paths)


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize(("path_count", "length"), [(6, 100), (12, 80), (100, 5)])
def test_find_blocks_keeps_paths_whole(path_count, length, is_shuffled):
    x, paths = draw_paths(0, path_count, length)
    order = np.random.default_rng(1).permutation(len(x)) if is_shuffled else np.arange(len(x))
    labels = find_blocks(x[order])
    assert compute_split_fraction(labels, paths[order]) < 0.02
    assert labels.max() + 1 >= path_count / 5


def test_find_blocks_detects_few_slow_columns_among_fast_ones():
    x, paths = draw_paths(0, column_count=3)
    x = np.hstack([np.random.default_rng(1).normal(size=(len(x), 601)), x])
    assert compute_split_fraction(find_blocks(x), paths) < 0.05


def test_find_blocks_exceeds_correlation_time_of_continuous_series():
    noise = np.random.default_rng(0).normal(size=(4000, 5))
    labels = find_blocks(signal.lfilter([1], [1, -np.exp(-1 / 20)], noise, axis=0))
    assert (np.diff(labels) >= 0).all()
    assert 4 * 20 < len(labels) / (labels.max() + 1) < 20 * 20


@pytest.mark.parametrize("column_count", [1, 2, 4, 50])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_find_blocks_leaves_independent_rows_separate(column_count, is_sorted):
    x = np.random.default_rng(column_count).normal(size=(500, column_count))
    x[:, -1] += x[:, 0]
    labels = find_blocks(x[np.argsort(x[:, 0])] if is_sorted else x)
    assert labels.tolist() == list(range(500))


def test_find_blocks_merges_correlated_groups_without_splitting_any():
    x, chains = draw_paths(0, 10, 60)
    groups = np.arange(len(x)) // 3
    labels = find_blocks(x, groups)
    assert compute_split_fraction(labels, groups) == 0
    assert compute_split_fraction(labels, chains) < 0.02
