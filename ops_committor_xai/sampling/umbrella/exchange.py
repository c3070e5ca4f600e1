"""Replica exchange: Metropolis swaps of configurations between windows."""

from __future__ import annotations

import numpy as np

from ops_committor_xai.data.umbrella_windows import Windows

_ATTEMPTS_PER_PAIR = 3


def draw_permutation(
    windows: Windows, values: np.ndarray, kT: float, rng: np.random.Generator
) -> np.ndarray:
    """Attempt swaps, and return for each window the window whose configuration it takes over.

    ``values`` holds the biased coordinates of each window's configuration. All pairs are attempted,
    since the centers do not tell which windows overlap on a steep free energy. The pairs do not
    depend on ``values``, so each swap preserves the joint equilibrium of the windows.
    """
    energies = windows.compute_bias_energies(values) / kT
    sources, pair_count = np.arange(len(windows)), len(windows) // 2
    # With two windows, an even number of certain swaps would never exchange them.
    for _ in range(_ATTEMPTS_PER_PAIR * len(windows) + rng.integers(2)):
        pairs = rng.permutation(len(windows))[: 2 * pair_count].reshape(2, pair_count)
        swapped = sources[pairs[::-1]]
        change = (energies[pairs, swapped] - energies[pairs, sources[pairs]]).sum(axis=0)
        is_accepted = change < rng.exponential(size=pair_count)
        sources[pairs[:, is_accepted]] = swapped[:, is_accepted]
    return sources
