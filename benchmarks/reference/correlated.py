"""Slowly mixing series with known equilibrium distributions."""

import numpy as np
import pandas as pd
from scipy import stats
from scipy.signal import lfilter

import ops_committor_xai as ocx
from ops_committor_xai.analysis.crossings import Crossings
from ops_committor_xai.analysis.rates import compute_rate_from_crossings
from ops_committor_xai.data.umbrella_samples import UmbrellaSamples
from ops_committor_xai.data.umbrella_windows import Windows
from ops_committor_xai.utils.units import BOLTZMANN

KT = 300 * BOLTZMANN


def draw_autoregressive(rng, shape, inefficiency):
    """Draw stationary standard normal series along the first axis, with a given inefficiency."""
    correlation = (inefficiency - 1) / (inefficiency + 1)
    noise = rng.normal(size=shape)
    noise[1:] *= np.sqrt(1 - correlation**2)
    return lfilter([1], [1, -correlation], noise, axis=0)


def draw_switching(rng, length, share, mean_stay):
    """Draw a stationary Markov chain that is true for ``share`` of the time, in stays of a mean."""
    is_redrawn = rng.random(length) < 1 / (mean_stay * (1 - share))
    is_redrawn[0] = True
    return (rng.random(length) < share)[np.flatnonzero(is_redrawn)][np.cumsum(is_redrawn) - 1]


def draw_windows(rng, centers, length, inefficiency=1, width=np.inf):
    """Draw windows with a stiffness of kT on the free energy kT (x / width)² / 2."""
    centers, precision = np.array(centers, float)[:, None], 1 + width**-2
    windows = Windows(("x",), centers, np.full(centers.shape, KT), np.zeros(1))
    noise = draw_autoregressive(rng, (length, len(centers)), inefficiency).T
    values = centers / precision + noise / np.sqrt(precision)
    window = np.repeat(np.arange(len(centers)), length)
    return UmbrellaSamples(windows, window, values.reshape(-1, 1), 300.0, 1.0)


def check_free_energy_intervals(rng, n_windows=5, length=300, inefficiency=20):
    """Return whether the intervals of a free energy difference and of a hidden CV's mean are right.

    The hidden CV is independent of the biased one, and four times as slow.
    """
    width = 0.3 * n_windows
    centers = 1.5 * (np.arange(n_windows) - (n_windows - 1) / 2)
    samples = draw_windows(rng, centers, length, inefficiency, width)
    hidden = draw_autoregressive(rng, (length, n_windows), 4 * inefficiency).T.ravel()
    equilibrium = ocx.reweight(samples, progress=False)
    edges = width * np.array([-0.5, 0.5, 1.5, 2.5])
    exact = -KT * np.log(np.diff(stats.norm.cdf(edges, scale=width)))
    try:
        low, high = ocx.free_energy(equilibrium, bins=edges).difference(0, 2 * width).interval
    except ocx.InsufficientDataError:  # Counts as a miss.
        low = high = np.nan
    hidden_low, hidden_high = equilibrium.average(hidden).interval
    return low < exact[2] - exact[0] < high, hidden_low < 0 < hidden_high


def check_rate_intervals(rng, n_windows=5, length=300, inefficiency=20):
    """Return whether the intervals of a TST bound and of a transmission coefficient are right.

    Velocities have unit variance, and a shot reaches B if it exceeds a slow hidden CV.
    """
    width = 0.3 * n_windows
    centers = 1.5 * (np.arange(n_windows) - (n_windows - 1) / 2)
    samples = draw_windows(rng, centers, length, inefficiency, width)
    hidden = draw_autoregressive(rng, (length, n_windows), 4 * inefficiency).T.ravel()
    values = samples.values[:, 0]
    rows = np.flatnonzero(np.abs(values - width) < 0.5).repeat(2)
    velocity = np.outer(rng.normal(size=len(rows) // 2), [1, -1]).ravel()
    crossings = Crossings(values, width, 1.0, rows, velocity, 1.0 * (velocity > hidden[rows]))
    rate = compute_rate_from_crossings(ocx.reweight(samples, progress=False), crossings, "x")
    low, middle, high = stats.norm.cdf(width + np.array([-0.5, 0, 0.5]), scale=width)
    exact = [(high - low) / middle / np.sqrt(2 * np.pi), np.sqrt(0.5)]
    intervals = rate.upward.interval, rate.transmission.interval
    return [low < value < high for value, (low, high) in zip(exact, intervals, strict=True)]


def check_mechanism_intervals(rng, n_campaigns=3, length=200, inefficiency=40, share=0.3):
    """Return whether the intervals of a mechanism's fraction and of a mean over it are right."""
    values = draw_autoregressive(rng, (length, n_campaigns), inefficiency).T.ravel()
    angles = [draw_switching(rng, length, share, inefficiency / 2) for _ in range(n_campaigns)]
    paths = pd.DataFrame(
        {
            "campaign": np.repeat(np.arange(n_campaigns), length),
            "id": np.arange(len(values)),
            "weight": rng.geometric(0.3, len(values)),
            "angle": np.ravel(angles).astype(float),
            "time": values + 0.5 * rng.normal(size=len(values)),
        }
    )
    table = ocx.Mechanisms.from_paths(paths, "angle", {"a": (0.5, 2), "b": (-1, 0.5)}).table
    row = table.loc[table["paths"].idxmax() if table.loc["a", "paths"] == 0 else "a"]
    return (
        abs(table.loc["a", "share"] - share) < 1.96 * table.loc["a", "share_error"],
        abs(row["time"]) < 1.96 * row["time_error"],
    )
