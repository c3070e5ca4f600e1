import numpy as np
import pytest

from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.splits import split_blocks


@pytest.mark.parametrize("seed", range(20))
def test_split_blocks_partitions_rows_without_splitting_blocks(seed):
    generator = np.random.default_rng(seed)
    blocks = np.append([0, 1, 2], generator.geometric(generator.uniform(0.02, 0.9), 200))
    parts = split_blocks(blocks, generator.uniform(0.01, 1, 3), seed)
    assert sorted(np.concatenate(parts)) == list(range(len(blocks)))
    assert all(len(part) for part in parts)
    assert sum(len(set(blocks[part])) for part in parts) == len(set(blocks))


def test_split_blocks_follows_proportions():
    assert [len(part) for part in split_blocks(np.arange(1000) // 5, (5, 1, 4))] == [500, 100, 400]


def test_split_blocks_rejects_too_few_blocks():
    with pytest.raises(InsufficientDataError, match="2 independent block"):
        split_blocks(np.array(["a", "b", "a"]), (1, 1, 1))
