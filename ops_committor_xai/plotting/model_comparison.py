"""Plots of the differences between the models of related systems."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ops_committor_xai.plotting.style import COLORS, GRAY, ensure_axes, escape_label, format_label
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.uncertainty import Z_95

if TYPE_CHECKING:
    from ops_committor_xai.explain.model_comparison import ModelComparison


def plot_importance_differences(
    comparison: ModelComparison, ax: Axes | None = None, *, top: int = 10
) -> Axes:
    """Plot the largest differences in importance, with 95% intervals. Significant ones are filled.

    Parameters
    ----------
    comparison : ModelComparison
        The result of `compare_models`.
    ax : Axes, optional
        The axes to draw on.
    top : int
        The number of features to show.

    Returns
    -------
    Axes
    """
    label = f"importance relative to {comparison.names[0]} (units of q)"
    return _plot_differences(comparison.importance, 1.0, label, top, ax)


def plot_transition_state_shifts(
    comparison: ModelComparison, ax: Axes | None = None, *, top: int = 10
) -> Axes:
    """Plot the largest shifts of the features at q = 0, in units of their spread there.

    Parameters
    ----------
    comparison : ModelComparison
        The result of `compare_models`.
    ax : Axes, optional
        The axes to draw on.
    top : int
        The number of features to show.

    Returns
    -------
    Axes

    Raises
    ------
    InsufficientDataError
        If no transition state could be compared.
    """
    if (table := comparison.transition_state).empty:
        raise InsufficientDataError("No transition state was compared. See comparison.notes.")
    table = table[table["spread"] > 0]
    label = f"shift from {comparison.names[0]} (standard deviations)"
    return _plot_differences(table, table["spread"], label, top, ax)


def _plot_differences(
    table: pd.DataFrame, scale: float | pd.Series, label: str, top: int, ax: Axes | None
) -> Axes:
    table = table.assign(x=table["difference"] / scale, half_width=Z_95 * table["error"] / scale)
    order = table.assign(size=table["x"].abs()).sort_values(
        ["significant", "size"], ascending=False
    )
    features = order.index.unique("feature")[:top]
    ax = ensure_axes(ax, size=(5.6, 1.4 + 0.3 * len(features)))
    models = table.index.unique("model")
    for index, model in enumerate(models):
        rows, color = table.loc[model].reindex(features).dropna(), COLORS[index % len(COLORS)]
        y = features.get_indexer(rows.index) + 0.6 * ((index + 0.5) / len(models) - 0.5)
        bars = ax.errorbar(rows["x"], y, xerr=rows["half_width"], fmt="none", color=color)
        bars.set_label(f" {escape_label(model)}")  # A leading underscore would hide the label.
        face_colors = np.where(rows["significant"], color, "#FFFFFF").tolist()
        ax.scatter(rows["x"], y, c=face_colors, edgecolors=color, zorder=3)
    ax.axvline(0, color=GRAY, linewidth=0.8)
    ax.set_yticks(range(len(features)), [*map(format_label, features)])
    ax.set(xlabel=escape_label(label), ylim=(len(features) - 0.5, -0.5))
    ax.legend(frameon=False)
    return ax
