"""Plots of the results of an Explainer."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ops_committor_xai.explain.faithfulness import Faithfulness
from ops_committor_xai.explain.formulas.formula import MIN_GAIN_FRACTION, Distillation
from ops_committor_xai.explain.views import PathProfile, Plane
from ops_committor_xai.plotting import style

_ERROR_BARS = {"ecolor": style.INK, "elinewidth": 1}


def plot_ranking(ranking: pd.DataFrame, ax: Axes | None = None, *, top: int = 10) -> Axes:
    """Plot the importances of the leading features, with their errors.

    Parameters
    ----------
    ranking : DataFrame
        Result of `Explainer.ranking`.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.
    top : int
        Number of leading features to draw.

    Returns
    -------
    Axes
        The axes of the plot.

    Examples
    --------
    >>> ax = ocx.plot_ranking(explainer.ranking(), top=5)
    >>> ax.figure.savefig("ranking.png")
    """
    leading_rows = ranking.head(top)
    correlated_families = leading_rows.get("stand_ins", [()] * len(leading_rows))
    labels = [
        style.format_label(name) + (f" (+{len(families)} correlated)" if families else "")
        for name, families in zip(leading_rows.index, correlated_families, strict=True)
    ]
    return _plot_bars(
        ax, labels, leading_rows["importance"], leading_rows["error"], "mean absolute attribution"
    )


def plot_relevance(relevance: pd.DataFrame, ax: Axes | None = None, *, top: int = 10) -> Axes:
    """Plot the permutation relevance of the leading features.

    Parameters
    ----------
    relevance : DataFrame
        Result of `Explainer.relevance` or `Explainer.combined_relevance`.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.
    top : int
        Number of leading features to draw.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    leading_rows = relevance.head(top)
    xlabel = (
        "loss increase with this and all lower features shuffled"
        if "n_intact" in leading_rows
        else "loss increase when shuffled alone"
    )
    ax = _plot_bars(
        ax,
        list(map(style.format_label, leading_rows.index)),
        leading_rows["relevance"],
        leading_rows["error"],
        xlabel,
    )
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return ax


def plot_plane(plane: Plane, ax: Axes | None = None) -> Axes:
    """Plot the shots on the plane of two features, with the model's p = ½ line.

    Parameters
    ----------
    plane : Plane
        Result of `Explainer.plane`. A single feature is plotted against the probability.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax = style.ensure_axes(ax, size=(5.6, 4.4))
    p_name = f"$p$({style.escape_label(plane.state)})"
    point_label = f"{'observed' if plane.observed else 'predicted'} {p_name}"
    first, *second = (plane.points[name] for name in plane.points)
    ax.set_xlabel(style.format_label(first.name, 60))
    if not second:
        ax.scatter(first, plane.p, s=12, alpha=0.5, linewidths=0, label=point_label)
        ax.plot(plane.grid[0], 1 / (1 + np.exp(-plane.log_odds)), color=style.INK, label="model")
        ax.set_ylabel(p_name)
        ax.legend(frameon=False)
        return ax

    ax.set_ylabel(style.format_label(second[0].name, 60))
    ax.use_sticky_edges = False  # The contour's limits would clip the outermost points.
    size = 22 if len(first) < 500 else 10
    points = ax.scatter(
        first, second[0], size, plane.p, cmap=style.DIVERGING, vmin=0, vmax=1, linewidths=0
    )
    ax.figure.colorbar(points, ax=ax, label=point_label)
    if (plane.log_odds < 0).any() and (plane.log_odds > 0).any():
        ax.contour(*plane.grid, plane.log_odds, [0], colors=style.INK, linewidths=1.8)
        line = Line2D([], [], color=style.INK, linewidth=1.8, label=f"model's {p_name} = ½")
        ax.legend(handles=[line], frameon=False, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def plot_regions(regions: pd.DataFrame, ax: Axes | None = None, *, top: int = 5) -> Axes:
    """Plot the importances of the leading features, with one bar per region.

    Parameters
    ----------
    regions : DataFrame
        Result of `Explainer.by_region`.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.
    top : int
        Number of leading features to draw.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    names = list(regions.index.unique("region"))
    features = regions["share"].groupby("feature").max().nlargest(top).index
    ax = style.ensure_axes(ax, size=(5.6, 1.1 + 0.2 * (len(features) + 1) * len(names)))
    colors = iter(style.COLORS * len(names))
    height, bars = 0.8 / len(names), []
    for index, name in enumerate(names):
        region_rows = regions.loc[name].loc[features]
        bar = ax.barh(
            np.arange(len(features)) + (index + 0.5) * height - 0.4,
            region_rows["importance"],
            height,
            xerr=region_rows["error"].fillna(0),
            color=style.GRAY if name == "barrier" else next(colors),
            error_kw=dict(_ERROR_BARS),
        )
        bars.append(bar)
    ax.set_yticks(range(len(features)), map(style.format_label, features))
    ax.set_ylim(len(features) - 0.5, -0.5)
    ax.set_xlim(left=0)
    ax.set_xlabel("mean absolute attribution")
    labels = [
        f"{style.format_label(name)} ({regions.loc[name, 'n_rows'].iloc[0]} rows)" for name in names
    ]
    ax.legend(bars, labels, frameon=False, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def plot_path(profile: PathProfile, ax: Axes | None = None, *, top: int = 4) -> Axes:
    """Plot the output along a path, and the contributions of the leading features.

    Parameters
    ----------
    profile : PathProfile
        Result of `Explainer.along_path`.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.
    top : int
        Number of leading features to draw. The others are summed.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax = style.ensure_axes(ax, size=(6.6, 3.8))
    table, name = profile.contributions, style.format_label(profile.output.name)
    lines = ax.plot(profile.output, color=style.INK, linewidth=2.4)
    labels = [name]
    for index, feature in enumerate(table.columns[:top]):
        color, line_style = style.COLORS[index % 7], style.LINE_STYLES[index % 4]
        lines += ax.plot(table[feature], color=color, linestyle=line_style)
        labels.append(style.format_label(feature))
    if table.shape[1] > top:
        lines += ax.plot(table.iloc[:, top:].sum(axis=1), color=style.GRAY, linewidth=1)
        labels.append("all others")
    ax.axhline(0, color=style.GRAY, linewidth=0.5, zorder=0)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="frame", ylabel=f"{name} and contributions to it")
    ax.legend(lines, labels, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def plot_faithfulness(faithfulness: Faithfulness, ax: Axes | None = None) -> Axes:
    """Plot the fraction of the gain that models retrained on the leading features keep.

    Parameters
    ----------
    faithfulness : Faithfulness
        Result of `Explainer.faithfulness`.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    table = faithfulness.table
    ax = _plot_gain_fraction(ax, np.arange(len(table)), table)
    ax.set_xticks(range(len(table)), [*map(str, table.index[:-1]), f"all {table.index[-1]}"])
    ax.set_xlabel("number of leading features")
    return ax


def plot_trade_off(distillation: Distillation, ax: Axes | None = None) -> Axes:
    """Plot the fraction of the model's gain that the formula of each length keeps.

    Parameters
    ----------
    distillation : Distillation
        Result of `Explainer.distill`.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    table, best = distillation.table, distillation.best.n_terms
    ax = _plot_gain_fraction(ax, table.index.to_numpy(), table)
    ax.scatter(
        best,
        table["kept"][best],
        180,
        "none",
        edgecolors=style.VERMILION,
        label="selected formula",
    )
    ax.set_xticks(table.index)
    ax.set_xlabel("terms in the formula")
    ax.legend(frameon=False, loc="lower right")
    return ax


def _plot_bars(
    ax: Axes | None, labels: list[str], values: pd.Series, errors: pd.Series, xlabel: str
) -> Axes:
    ax = style.ensure_axes(ax, size=(5.6, 1.0 + 0.3 * len(labels)))
    ax.barh(
        range(len(labels)),
        values,
        xerr=errors.fillna(0),
        color=style.BLUE,
        error_kw=dict(_ERROR_BARS),
    )
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.set_xlim(left=min(0, values.min()))
    ax.set_xlabel(xlabel)
    return ax


def _plot_gain_fraction(ax: Axes | None, positions: np.ndarray, table: pd.DataFrame) -> Axes:
    ax = style.ensure_axes(ax, size=(5.6, 3.2))
    ax.errorbar(positions, table["kept"], table["kept_error"].fillna(0), marker="o", capsize=2)
    ax.axhline(1, color=style.GRAY, linewidth=0.8, zorder=0)
    ax.axhline(
        MIN_GAIN_FRACTION, color=style.GRAY, linewidth=0.8, linestyle=":", label="95%", zorder=0
    )
    ax.set_ylim(min(0, ax.get_ylim()[0]), max(1.05, ax.get_ylim()[1]))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set_ylabel("fraction of held-out gain")
    ax.legend(frameon=False, loc="lower right")
    return ax
