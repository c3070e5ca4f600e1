import functools

import numpy as np

from ops_committor_xai.frames.alignment import align_sequences


def compute_best_score(first, second):
    @functools.cache
    def score_from(i, j):
        if i == len(first) or j == len(second):
            return -2 * (len(first) - i + len(second) - j)
        pair = (3 if first[i] == second[j] else -1) + score_from(i + 1, j + 1)
        return max(pair, score_from(i + 1, j) - 2, score_from(i, j + 1) - 2)

    return score_from(0, 0)


def test_align_sequences_reaches_score_of_plain_recursion():
    rng = np.random.default_rng(0)
    for _ in range(200):
        first, second = (rng.choice([*"ACG"], rng.integers(9)).tolist() for _ in range(2))
        pairs = align_sequences(first, second)
        gap_count = len(first) + len(second) - 2 * len(pairs)
        score = sum(3 if first[i] == second[j] else -1 for i, j in pairs) - 2 * gap_count
        assert score == compute_best_score(first, second)
