"""Plots of how well a coordinate predicts held-out shots."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator
from numpy.typing import ArrayLike

from ops_committor_xai.models.committor.likelihood import compute_probabilities
from ops_committor_xai.plotting import style
from ops_committor_xai.plotting.style import (
    BLUE,
    GRAY,
    INK,
    SKY,
    VERMILION,
    ensure_axes,
    escape_label,
)
from ops_committor_xai.utils.exceptions import InsufficientDataError

if TYPE_CHECKING:
    from ops_committor_xai.models.committor.comparison import Comparison
    from ops_committor_xai.models.committor.learning_curve import LearningCurve
    from ops_committor_xai.models.committor.validation import Validation

_MAX_POINTS = 3000


def plot_sigmoid(validation: Validation, ax: Axes | None = None) -> Axes:
    """Plot the observed committor against the predicted q, with the link function.

    Parameters
    ----------
    validation : Validation
        Held-out results of a committor model, as in ``model.validation``.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.

    Examples
    --------
    >>> ax = ocx.plot_sigmoid(model.validation)
    """
    ax = ensure_axes(ax)
    profile = validation.profile
    q_limit = max(2.0, 1.1 * profile["q"].abs().max())
    multi_shot_indices = np.flatnonzero(validation.shots >= 5)
    if len(multi_shot_indices) >= 20:
        sample_indices = multi_shot_indices[:: -(-len(multi_shot_indices) // _MAX_POINTS)]
        observed = validation.counts[sample_indices, -1] / validation.shots[sample_indices]
        label = "one configuration"
        ax.scatter(
            validation.q[sample_indices], observed, s=7, c=SKY, alpha=0.45, lw=0, label=label
        )
    q = np.linspace(-q_limit, q_limit, 201)
    label = "erfc(−q) / 2" if validation.link == "erfc" else "(1 + tanh q) / 2"
    ax.plot(q, compute_probabilities(q[:, None], validation.link)[:, 1], c=VERMILION, label=label)
    _plot_points(ax, profile["q"], profile["observed"], profile["error"], "held-out shots, in bins")
    ax.set(xlim=(-q_limit, q_limit), ylim=(-0.03, 1.03), xlabel="predicted q")
    ax.set_ylabel(f"fraction of shots that reach {escape_label(validation.state_names[-1])}")
    ax.legend(frameon=False, loc="upper left")
    return ax


def plot_histogram_test(validation: Validation, ax: Axes | None = None) -> Axes:
    """Plot the observed committors at ``|q| < 0.2``, against those of a perfect coordinate.

    Parameters
    ----------
    validation : Validation
        Held-out results of a committor model, as in ``model.validation``.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.

    Raises
    ------
    InsufficientDataError
        If fewer than ten such configurations have ten independent shots each.
    """
    test = validation.histogram
    if test is None:
        raise InsufficientDataError(
            "The histogram test needs ten independent shots from each of ten configurations with "
            "|q| < 0.2. collect_and_analyze and CommittorCollector supply them."
        )
    ax, table = ensure_axes(ax), test.table
    label = f"observed: {test.mean:.2f} ± {test.width:.2f}"
    ax.bar(table["p_B"], table["observed"], 0.92 / len(table), color=SKY, label=label)
    label = f"perfect coordinate: ± {test.ideal_width:.2f}"
    ax.plot(table["p_B"], table["ideal"], "o-", c=VERMILION, ms=4, label=label)
    ax.set(xlim=(0, 1), ylim=(0, 1.3 * table[["observed", "ideal"]].max(axis=None)))
    ax.set_xlabel(f"fraction of shots that reach {escape_label(validation.state_names[-1])}")
    ax.set_ylabel(f"fraction of {test.n_configurations} configurations at |q| < 0.2")
    ax.legend(frameon=False, loc="upper left")
    return ax


def plot_calibration(validation: Validation, ax: Axes | None = None) -> Axes:
    """Plot the observed committor against the predicted committor.

    Parameters
    ----------
    validation : Validation
        Held-out results of a committor model, as in ``model.validation``.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax, table = ensure_axes(ax), validation.calibration
    ax.plot([0, 1], [0, 1], c=VERMILION, label="perfect calibration")
    _plot_points(
        ax, table["predicted"], table["observed"], table["error"], "held-out shots, in bins"
    )
    ax.set(xlabel="predicted committor", ylabel="observed committor")
    ax.legend(frameon=False, loc="upper left")
    return ax


def plot_learning_curve(curve: LearningCurve, ax: Axes | None = None) -> Axes:
    """Plot the held-out loss against the number of training shots.

    Parameters
    ----------
    curve : LearningCurve
        Held-out losses of models trained on subsets of the shots.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax, table = ensure_axes(ax), curve.table
    ax.plot(table.index, table["loss"], c=BLUE)
    _plot_points(ax, table.index, table["loss"], table["change_se"], "model")
    floor = curve.validations[-1].noise_floor
    if floor is not None:
        ax.axhline(floor, c=VERMILION, ls="--", label="noise floor")
    ax.set(xscale="log", xlabel="training shots", ylabel="held-out loss per shot")
    ax.set_xticks(table.index, [f"{shots:,}" for shots in table.index])
    ax.xaxis.set_minor_locator(NullLocator())
    ax.legend(frameon=False)
    return ax


def plot_comparison(comparison: Comparison, ax: Axes | None = None) -> Axes:
    """Plot each coordinate's held-out loss, between the noise floor and a constant's loss.

    The error bars are standard errors of the difference from the best coordinate.

    Parameters
    ----------
    comparison : Comparison
        Held-out losses of several coordinates on the same shots.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    table, best = comparison.table, comparison.validations[0]
    ax = ensure_axes(ax, size=(5.6, 1.6 + 0.4 * len(table)))
    positions = np.arange(len(table))
    ax.hlines(positions, table["loss"], best.constant_loss, color=SKY, lw=6)
    ax.errorbar(table["loss"], positions, xerr=table["behind_best_se"], fmt="o", c=BLUE, ecolor=INK)
    ax.axvline(best.constant_loss, c=GRAY, label="a constant")
    if best.noise_floor is not None:
        ax.axvline(best.noise_floor, c=VERMILION, ls="--", label="noise floor")
    ax.set_yticks(positions, map(style.format_label, table.index))
    ax.set(ylim=(len(table) - 0.5, -0.5), xlabel="held-out loss per shot (lower is better)")
    ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax


def _plot_points(ax: Axes, x: ArrayLike, y: ArrayLike, error: ArrayLike, label: str) -> None:
    ax.errorbar(x, y, error, fmt="o", ms=4.5, c=BLUE, ecolor=INK, elinewidth=1, label=label)
