"""Plots of a hyperparameter search, and of the attributions of separately tuned models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ops_committor_xai.plotting import style
from ops_committor_xai.utils.exceptions import IncompatibleDataError, InsufficientDataError

if TYPE_CHECKING:
    from ops_committor_xai.models.committor.tuning import Tuning

_HELD_OUT_LABEL = "held-out loss per shot"


def plot_search_overfitting(tuning: Tuning, ax: Axes | None = None) -> Axes:
    """Plot each completed trial's held-out loss against its training loss.

    Parameters
    ----------
    tuning : Tuning
        Result of `CommittorTuner.run`.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.

    Raises
    ------
    InsufficientDataError
        If no trial of a resumed search recorded its training loss.
    """
    trials = tuning.trials.dropna(subset="training_loss")
    if trials.empty:
        raise InsufficientDataError(
            "No trial of this search recorded its training loss. Resume it with a larger n_trials."
        )
    ax = style.ensure_axes(ax)
    for depth, group in trials.groupby(trials["hidden"].map(len)):
        ax.scatter(group["training_loss"], group["loss"], 22, label=f"depth {depth}")
    losses = trials[["training_loss", "loss"]].to_numpy()
    limits = losses.min(), losses.max()
    ax.plot(limits, limits, color=style.GRAY, linewidth=0.8, label="equal losses", zorder=0)
    ax.set(xlabel="training loss per shot", ylabel=_HELD_OUT_LABEL)
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def plot_search_losses(tuning: Tuning, ax: Axes | None = None) -> Axes:
    """Plot each completed trial's held-out loss by its depth, colored by its mean layer width.

    Parameters
    ----------
    tuning : Tuning
        Result of `CommittorTuner.run`.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax, trials = style.ensure_axes(ax), tuning.trials.query("not pruned")
    depths, widths = trials["hidden"].map(len), trials["hidden"].map(np.mean)
    points = ax.scatter(depths, trials["loss"], 22, widths, label="one trial")
    medians = trials["loss"].groupby(depths).median()
    ax.plot(medians, "_", color=style.VERMILION, markersize=24, label="median")
    ax.figure.colorbar(points, ax=ax, label="mean layer width")
    ax.set_xticks(range(depths.min(), depths.max() + 1))
    ax.set(xlabel="hidden layers", ylabel=_HELD_OUT_LABEL)
    ax.set_xlim(depths.min() - 0.5, depths.max() + 0.5)
    ax.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def plot_ranking_spread(
    rankings: Sequence[pd.DataFrame], ax: Axes | None = None, *, top: int = 10
) -> Axes:
    """Plot the importances of the leading features in each of several models, and their mean.

    Parameters
    ----------
    rankings : sequence of DataFrame
        Results of `Explainer.ranking` with ``by="family"``, for two or more models.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.
    top : int
        Number of leading features to draw.

    Returns
    -------
    Axes
        The axes of the plot.

    Raises
    ------
    ValueError
        If there are fewer than two rankings, or they rank different features.
    """
    if len(rankings) < 2:
        raise ValueError(f"rankings must have at least 2 rankings to compare, got {len(rankings)}.")
    table = pd.concat([ranking["importance"] for ranking in rankings], axis=1)
    if len(unshared := table.index[table.isna().any(axis=1)]):
        raise IncompatibleDataError(
            f"Only some rankings have the feature {unshared[0]!r}. Use the same features for every "
            'model, and ranking(by="family"), since the name of a cluster depends on the model.'
        )
    means = table.mean(axis=1).nlargest(top)
    ax = style.ensure_axes(ax, size=(5.6, 1.3 + 0.3 * len(means)))
    rows = np.arange(len(means))
    ax.barh(rows, means, color=style.SKY, label=f"mean of {len(rankings)} models")
    y = rows[:, None] + np.linspace(-0.25, 0.25, len(rankings))
    ax.scatter(table.loc[means.index].to_numpy(), y, 10, style.INK, label="one model")
    ax.set_yticks(rows, map(style.format_label, means.index))
    ax.set(ylim=(len(means) - 0.5, -0.5), xlabel="mean absolute attribution")
    ax.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    return ax
