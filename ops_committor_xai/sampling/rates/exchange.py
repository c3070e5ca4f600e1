"""Replica exchange between the windows of a chain, and with the excursions of its plain runs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ops_committor_xai.sampling.rates.worker import JobResult

_SWEEP_COUNT = 4
_MAX_DISTANCE = 3


def exchange_paths(
    shots: Sequence[JobResult | None], plain_runs: Sequence[JobResult], rng: np.random.Generator
) -> list[int]:
    """Return the index of the path that each window holds after Metropolis swaps.

    Paths are numbered with ``shots`` first and then ``plain_runs``. The free ensemble of a state
    has the bias 1 for paths that return to that state. A window without a new path keeps its index.
    """
    n_windows = len(shots)
    log_biases: list[list[float] | None] = []
    for result in (*shots, *plain_runs):
        if result is None or result.sums is None:
            log_biases.append(None)
            continue
        ends = set(result.segments.item(0)[:2])
        free_biases = [0.0 if ends == {state} else -math.inf for state in range(len(plain_runs))]
        log_biases.append([*np.log(result.sums).tolist(), *free_biases])
    ladder = [n_windows, *range(n_windows), n_windows + 1]
    ladder = [slot for slot in ladder if log_biases[slot] is not None]
    pairs = [
        pair
        for distance in range(1, _MAX_DISTANCE + 1)
        for pair in zip(ladder, ladder[distance:], strict=False)
    ]
    held = list(range(len(log_biases)))
    n_attempts = _SWEEP_COUNT * len(pairs)
    choices = rng.integers(max(len(pairs), 1), size=n_attempts).tolist()
    for choice, threshold in zip(choices, rng.exponential(size=n_attempts).tolist(), strict=True):
        first, second = pairs[choice]
        one, other = log_biases[held[first]], log_biases[held[second]]
        assert one is not None
        assert other is not None
        if one[second] + other[first] - one[first] - other[second] > -threshold:
            held[first], held[second] = held[second], held[first]
    return held[:n_windows]
