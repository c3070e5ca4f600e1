"""Plots of TS-DAR results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ops_committor_xai.plotting import style
from ops_committor_xai.utils.units import strip_units

if TYPE_CHECKING:
    import openpathsampling as paths
    from numpy.typing import ArrayLike

    from ops_committor_xai.io.sources import SourceLike
    from ops_committor_xai.models.model import ModelInput
    from ops_committor_xai.models.tsdar.model import TSDARModel

_MAX_POINTS = 8000


def plot_sphere(model: TSDARModel, x: ModelInput, ax: Axes | None = None) -> Axes:
    """Plot the embedded frames, colored by score, and the state prototypes.

    Two states are drawn on a circle. More are viewed from the pole at which all states are equally
    probable. For more than three states, that view is a projection.

    Parameters
    ----------
    model : TSDARModel
        Trained model.
    x : ModelInput
        Frames or raw features.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax = style.ensure_axes(ax, size=(5.6, 4.4))
    x = model.compute_inputs(x)
    scores = model.ood_score(x)
    rows = _sample_drawing_order(scores)
    state_count = len(model.prototypes)
    angles = 2 * np.pi * np.arange(state_count) / state_count
    projection = np.stack(
        [np.cos(angles), np.sin(angles) if state_count > 2 else np.ones(2)], axis=1
    )
    projection /= np.linalg.norm(projection, axis=0)
    circle = np.linspace(0, np.pi if state_count == 2 else 2 * np.pi, 200)
    ax.plot(np.cos(circle), np.sin(circle), color=style.GRAY, linewidth=0.6, zorder=0)
    horizontal, vertical = (model.embedding(x[rows]) @ projection).T
    _plot_scores(ax, horizontal, vertical, scores[rows])
    for name, point in zip(model.state_names, model.prototypes @ projection, strict=True):
        ax.plot(*point, "*", markersize=15, color="white", markeredgecolor=style.INK)
        label_position = point * (1 + 0.16 / max(np.hypot(*point), 0.1))
        ax.text(label_position[0], label_position[1], name, ha="center", va="center")
    ax.set(aspect="equal", xlim=(-1.3, 1.3), ylim=(-0.3 if state_count == 2 else -1.25, 1.25))
    ax.set_axis_off()
    return _mark_validation_failure(ax, model)


def plot_score(
    model: TSDARModel,
    x: SourceLike,
    first: str | paths.CollectiveVariable | ArrayLike,
    second: str | paths.CollectiveVariable | ArrayLike,
    ax: Axes | None = None,
    *,
    labels: Sequence[str] | None = None,
) -> Axes:
    """Plot the out-of-distribution score over two coordinates, and label each state's mode.

    Parameters
    ----------
    model : TSDARModel
        Trained model.
    x : SourceLike
        Trajectories or raw features.
    first, second : str, CollectiveVariable or array_like
        The coordinates: each a feature name, a scalar CV, or one value per frame.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.
    labels : sequence of str, optional
        The two axis labels. By default, the names of the coordinates.

    Returns
    -------
    Axes
        The axes of the plot.

    Raises
    ------
    ValueError
        If a name is not a feature, or a coordinate does not have one value per frame.
    """
    data = model.read(x)
    names, values = [], []
    for axis in (first, second):
        if isinstance(axis, str):
            if axis not in model.names:
                raise ValueError(
                    f"The axis {axis!r} is none of the features. Use a feature name, such as "
                    f"{model.names[0]!r}, a CV or an array."
                )
            coordinate = data.x[:, model.names.index(axis)]
        else:
            coordinate = data.compute([axis]) if callable(axis) else np.asarray(strip_units(axis))
        if coordinate.size != len(data):
            raise ValueError(
                f"first and second need one value for each of {len(data)} frames, got shape "
                f"{coordinate.shape}."
            )
        names.append(axis if isinstance(axis, str) else getattr(axis, "name", None) or "")
        values.append(coordinate.ravel())
    ax = style.ensure_axes(ax, size=(5.6, 4.4))
    scores, states = model.ood_score(data), model.predict(data)
    rows = _sample_drawing_order(scores)
    _plot_scores(ax, values[0][rows], values[1][rows], scores[rows])
    for state in np.unique(states):
        counts, edges = np.histogramdd(
            [coordinate[states == state] for coordinate in values], bins=12
        )
        peak = np.unravel_index(counts.argmax(), counts.shape)
        center = [edge[i : i + 2].mean() for edge, i in zip(edges, peak, strict=True)]
        box = {"boxstyle": "round", "facecolor": "white", "linewidth": 0}
        ax.text(center[0], center[1], model.state_names[state], ha="center", va="center", bbox=box)
    xlabel, ylabel = map(style.escape_label, labels or names)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return _mark_validation_failure(ax, model)


def plot_timescales(timescales: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot the implied timescales against the lag. Timescales below the lag are shaded.

    Parameters
    ----------
    timescales : DataFrame
        Result of ``implied_timescales``.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax = style.ensure_axes(ax)
    for i, (process, group) in enumerate(timescales.groupby("process")):
        line_style, label = style.LINE_STYLES[i % 4], f"process {process}"
        ax.errorbar(
            group["lag"],
            group["timescale"],
            group["error"].fillna(0),
            ls=line_style,
            marker="o",
            markersize=4,
            capsize=2,
            label=label,
        )
    lags = np.unique(timescales["lag"])
    ax.fill_between(lags, 0.5, lags, color=style.GRAY, alpha=0.25, linewidth=0)
    ax.set(xscale="log", yscale="log", xlabel="lag (frames)", ylabel="implied timescale (frames)")
    ax.set_ylim(0.5, 3 * np.nanmax([lags[-1], *timescales["timescale"]]))
    ax.legend(frameon=False)
    return ax


def plot_chapman_kolmogorov(test: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot the predicted and the observed self-transition probability of each state.

    Parameters
    ----------
    test : DataFrame
        Result of ``chapman_kolmogorov``.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax = style.ensure_axes(ax)
    for i, (state, group) in enumerate(test[test["start"] == test["end"]].groupby("start")):
        color, line_style = style.COLORS[i % 8], style.LINE_STYLES[i % 4]
        ax.plot(group["lag"], group["predicted"], line_style, color=color, label=state)
        ax.errorbar(
            group["lag"], group["observed"], group["error"], fmt="o", color=color, capsize=2
        )
    ax.set(xlabel="lag (frames)", ylabel="probability of the same state")
    ax.legend(frameon=False, title="line: predicted\npoints: observed")
    return ax


def plot_scan(scan: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot the held-out VAMP-2 score against the number of states.

    Parameters
    ----------
    scan : DataFrame
        Result of ``scan_states``.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax = style.ensure_axes(ax, size=(5.6, 3.2))
    ax.plot(scan.index, scan.index, ":", color=style.GRAY, label="upper bound")
    ax.errorbar(scan.index, scan["held_out_score"], scan["error"].fillna(0), fmt="o-", capsize=2)
    if len(invalid_rows := scan[~scan["sound"]]):
        scores = invalid_rows["held_out_score"]
        ax.plot(
            invalid_rows.index, scores, "x", c=style.VERMILION, ms=11, label="failed validation"
        )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="number of states", ylabel="held-out VAMP-2 score")
    ax.legend(frameon=False)
    return ax


def _sample_drawing_order(scores: np.ndarray) -> np.ndarray:
    """Sample frames with a bias toward the rare high scores, in ascending order of score."""
    probabilities = _MAX_POINTS / len(scores) * (1 + 20 * scores)
    rows = np.flatnonzero(np.random.default_rng(0).random(len(scores)) < probabilities)
    return rows[np.argsort(scores[rows])]


def _plot_scores(ax: Axes, x: np.ndarray, y: np.ndarray, scores: np.ndarray) -> None:
    points = ax.scatter(x, y, 8, scores, cmap="viridis", vmin=0, linewidths=0, rasterized=True)
    ax.figure.colorbar(points, ax=ax, label="out-of-distribution score", shrink=0.85)


def _mark_validation_failure(ax: Axes, model: TSDARModel) -> Axes:
    if problems := model.validation.problems:
        cause = problems[0].split(":")[0].split(",")[0]
        ax.set_title(f"Do not rely on this plot.\n{cause}.", color=style.VERMILION, size=10)
        for points in ax.collections:
            points.set_alpha(0.15)
    return ax
