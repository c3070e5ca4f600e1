"""LazyFrames, compared with the same frames in memory."""

import pickle

import numpy as np
import pytest

from ops_committor_xai.frames.frames import Frames, get_chunk_size, iter_chunks
from ops_committor_xai.frames.lazy_frames import LazyFrames

ATOM_COUNT = 100_000


def create_frames(seed, frame_count=25):
    """Create equal frames in memory and lazy, and a log of the row count of each read."""
    rng = np.random.default_rng(seed)
    xyz = rng.random((frame_count, ATOM_COUNT, 3), dtype=np.float32)
    box, read_sizes = rng.random((frame_count, 3, 3)), []

    def read(rows):
        read_sizes.append(len(rows))
        return xyz[rows]

    return Frames(xyz, box, None, False), LazyFrames(read, xyz.shape, box, None, False), read_sizes


def assert_equal_frames(actual, expected):
    assert (actual.shape, actual.is_periodic) == (expected.shape, expected.is_periodic)
    assert np.array_equal(actual.xyz, expected.xyz)
    assert np.array_equal(actual.box, expected.box)


@pytest.mark.parametrize(
    "index", [3, -1, slice(2, 20, 3), slice(0), [7, 7, 1], np.arange(25) % 2 == 0, slice(None)]
)
def test_indexing_matches_frames_in_memory_and_defers_reading(index):
    expected, lazy, read_sizes = create_frames(0)
    subset = lazy[::-1][index].replace(topology=None)
    assert not read_sizes
    assert_equal_frames(subset, expected[::-1][index])
    assert max(read_sizes, default=0) <= get_chunk_size(ATOM_COUNT)


def test_concatenate_keeps_coordinates_on_disk():
    (first, lazy_first, read_sizes), (second, lazy_second, _) = create_frames(0), create_frames(1)
    double_precision = Frames(first.xyz[:2] / np.float64(3), first.box[:2])
    lazy = Frames.concatenate([double_precision, lazy_first[5:], lazy_second, lazy_first[:3]])
    expected = Frames.concatenate([double_precision, first[5:], second, first[:3]])
    order = np.random.default_rng(0).permutation(len(lazy))
    assert not read_sizes
    assert_equal_frames(lazy[order], expected[order])
    assert_equal_frames(pickle.loads(pickle.dumps(lazy[:4])), expected[:4])


def test_fingerprints_are_computed_once():
    expected, lazy, read_sizes = create_frames(0)
    assert lazy.compute_fingerprints() == expected.compute_fingerprints()
    joined = Frames.concatenate([lazy[[4, 2]], lazy[:1]])
    assert joined.compute_fingerprints() == expected[[4, 2, 0]].compute_fingerprints()
    assert sum(read_sizes) == len(lazy)


def test_from_segments_reads_rows_across_segments():
    expected, _, _ = create_frames(0)
    segments = np.split(expected.xyz, [4, 5, 17])
    lazy = LazyFrames.from_segments(segments.__getitem__, [4, 1, 12, 8], expected.box, None, False)
    assert_equal_frames(lazy[[24, 4, 0, 16, 17]], expected[[24, 4, 0, 16, 17]])
    assert_equal_frames(Frames.concatenate(iter_chunks(lazy)), expected)
