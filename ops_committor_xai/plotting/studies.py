"""Plots that compare reaction coordinates."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats

from ops_committor_xai.plotting.style import BLUE, GRAY, SKY, VERMILION, ensure_axes, escape_label


def plot_committor_histogram(counts: np.ndarray, surface: str, ax: Axes | None = None) -> Axes:
    """Plot the observed committors on a surface, against the binomial distribution at p = ½.

    Parameters
    ----------
    counts : ndarray, shape (n_configurations, 2)
        Shots that reach A and B. Only rows with the maximum total are drawn, so that all have the
        same binomial distribution.
    surface : str
        Legend label of the surface.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax, shots = ensure_axes(ax, size=(4.4, 3.2)), counts.sum(axis=1)
    shot_count = shots.max()
    hits, observed = (
        np.arange(shot_count + 1),
        np.bincount(counts[shots == shot_count, 1], minlength=shot_count + 1),
    )
    ax.bar(hits / shot_count, observed, 0.9 / shot_count, color=SKY, label=escape_label(surface))
    ideal = observed.sum() * stats.binom.pmf(hits, shot_count, 0.5)
    ax.plot(hits / shot_count, ideal, "o-", c=VERMILION, ms=3, label="all at ½")
    ax.set(xlabel=f"fraction of {shot_count} shots that reach B", ylabel="configurations")
    ax.set_ylim(0, 1.25 * max(observed.max(), ideal.max()))
    ax.legend(frameon=False, ncols=2, loc="upper center")
    return ax


def plot_excess_losses(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot each coordinate's ``excess`` loss over q, with the interval ``low`` to ``high``."""
    ax, positions = ensure_axes(ax, size=(5.6, 1.2 + 0.4 * len(table))), np.arange(len(table))
    ax.axvline(0, c=GRAY, lw=1)
    ax.hlines(positions, table["low"], table["high"], color=BLUE)
    ax.plot(table["excess"], positions, "o", c=BLUE)
    ax.set_yticks(positions, [escape_label(name) for name in table.index])
    ax.set(ylim=(len(table) - 0.5, -0.5), xlabel="held-out loss per shot, relative to q")
    return ax
