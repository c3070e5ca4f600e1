"""Plots of crossing probabilities, and of the convergence of reweighted paths."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ops_committor_xai.plotting.style import add_legend, ensure_axes, escape_label

if TYPE_CHECKING:
    from ops_committor_xai.analysis.convergence import Convergence

_MAX_LINEAR_RATIO = 3


def plot_crossing_probability(
    table: pd.DataFrame, ax: Axes | None = None, *, label: str | None = None
) -> Axes:
    """Plot a crossing probability on a logarithmic axis, with its 95% interval.

    Parameters
    ----------
    table : DataFrame
        Result of `ReweightedPaths.compute_crossing_probability`.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.
    label : str, optional
        Entry in the legend.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax = ensure_axes(ax)
    _draw_band(ax, table.rename(columns={"probability": "value"}), label, "-")
    ax.set(xlabel=escape_label(table.index.name), ylabel="crossing probability", yscale="log")
    if label:
        add_legend(ax)
    return ax


def plot_convergence(convergence: Convergence, ax: Axes | None = None) -> Axes:
    """Plot estimates and their 95% intervals as the run grows.

    Numbers are drawn against the fraction of the run. A curve is drawn once for each fraction.

    Parameters
    ----------
    convergence : Convergence
        Result of `compute_convergence`.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax, table = ensure_axes(ax), convergence.table
    if convergence.coordinate is None:
        for name, series in table.groupby("item", sort=False):
            _draw_band(ax, series.set_index("fraction"), str(name), ".-")
        ax.set_xlabel("fraction of the run")
    else:
        for fraction, curve in table.groupby("fraction"):
            _draw_band(ax, curve.set_index("item"), f"{fraction:.0%} of the run", "-")
        ax.set_xlabel(escape_label(convergence.coordinate))
    is_positive = convergence.is_logarithmic and (table["value"] > 0).any()
    if is_positive and table["high"].max() > _MAX_LINEAR_RATIO * table["low"].min():
        ax.set_yscale("log")
    ax.set_ylabel(escape_label(convergence.label))
    if any(table["item"] != ""):
        add_legend(ax)
    return ax


def _draw_band(ax: Axes, table: pd.DataFrame, label: str | None, style: str) -> None:
    x = table.index.to_numpy(float)
    (line,) = ax.plot(x, table["value"], style, label=escape_label(label or ""))
    is_bounded = np.isfinite(table["high"]) & ((table["low"] != 0) | (table["high"] != 1))
    low, high = (table[name].where(is_bounded) for name in ("low", "high"))
    ax.fill_between(x, low, high, color=line.get_color(), alpha=0.2, lw=0)
