"""Plots of a classifier's scores and residue maps."""

from __future__ import annotations

from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ops_committor_xai.explain.residue_table import OTHER
from ops_committor_xai.plotting import style

if TYPE_CHECKING:
    from ops_committor_xai.explain.residue_maps import ResidueMaps
    from ops_committor_xai.models.classifier.evaluation import Evaluation


def plot_confusion(evaluation: Evaluation, ax: Axes | None = None) -> Axes:
    """Plot the held-out confusion matrix, shaded by the fraction of each true class.

    Parameters
    ----------
    evaluation : Evaluation
        Held-out scores of a classifier, as in ``model.evaluation``.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax = style.ensure_axes(ax, size=(5.0, 3.8))
    counts = evaluation.confusion.to_numpy()
    fractions = counts / counts.sum(axis=1, keepdims=True)
    ax.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        color = "white" if fractions[row, column] > 0.55 else style.INK
        ax.text(column, row, f"{count:,}", ha="center", va="center", color=color)
    names = [style.format_label(name, 20) for name in evaluation.classes]
    ax.set_xticks(range(len(names)), names, rotation=30, ha="right")
    ax.set_yticks(range(len(names)), names)
    ax.set(xlabel="predicted class", ylabel="true class")
    return ax


def plot_roc(evaluation: Evaluation, ax: Axes | None = None) -> Axes:
    """Plot the held-out one-versus-rest ROC curve of each class.

    Parameters
    ----------
    evaluation : Evaluation
        Held-out scores of a classifier, as in ``model.evaluation``.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax = style.ensure_axes(ax, size=(5.0, 3.8))
    areas = evaluation.table["roc_auc"].to_numpy()
    for i, (name, curve) in enumerate(evaluation.roc.groupby("class", sort=False)):
        label = f"{style.format_label(name)} (area {areas[i]:.3f})"
        rates = curve["false_positive_rate"], curve["true_positive_rate"]
        ax.plot(*rates, linestyle=style.LINE_STYLES[i % 4], label=label)
    ax.plot([0, 1], [0, 1], color=style.GRAY, linewidth=0.6)
    ax.set(xlabel="false positive rate", ylabel="true positive rate")
    style.add_legend(ax, loc="lower right")
    return ax


def plot_residue_map(maps: ResidueMaps, method: str = "shap", ax: Axes | None = None) -> Axes:
    """Plot each class's mean attribution along the sequence, with the regions shaded.

    Parameters
    ----------
    maps : ResidueMaps
        Result of `residue_maps`.
    method : {"shap", "lime", "lrp", "saliency"}
        Attribution method.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax = style.ensure_axes(ax, size=(7.4, 3.0))
    residues, means = maps.residues, maps.get_mean_attributions(method)
    for i, name in enumerate(means):
        line_style, label = style.LINE_STYLES[i % 4], style.format_label(name, 20)
        ax.plot(means[name].to_numpy(), drawstyle="steps-mid", ls=line_style, lw=1.2, label=label)
    start, region_count = 0, 0
    for region, members in groupby(residues["region"]):
        size = len(list(members))
        if region != OTHER:
            region_count += 1
            alpha = (0.08, 0.2)[region_count % 2]
            ax.axvspan(
                start - 0.5, start + size - 0.5, color=style.GRAY, alpha=alpha, lw=0, zorder=0
            )
            if size / len(residues) > 0.01 * len(region):
                center, label = start + size / 2 - 0.5, style.escape_label(region)
                ax.text(
                    center, 1.02, label, transform=ax.get_xaxis_transform(), ha="center", size=8
                )
        start += size
    ticks = np.array(MaxNLocator(10, integer=True).tick_values(0, len(residues)), dtype=int)
    tick_residues = residues.iloc[ticks := ticks[(ticks >= 0) & (ticks < len(residues))]]
    chains = tick_residues["chain"] + ":" if residues["chain"].nunique() > 1 else ""
    ax.set_xticks(ticks, chains + tick_residues["number"].astype(str))
    ax.set_xlim(-0.5, len(residues) - 0.5)
    name = method if method == "saliency" else method.upper()
    ax.set(xlabel="residue", ylabel=f"mean {name}")
    style.add_legend(ax, loc="lower left", bbox_to_anchor=(0, 1.07), ncols=4)
    return ax


def plot_remedies(comparison: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot the held-out Matthews correlation of each model and class-balancing method.

    Parameters
    ----------
    comparison : DataFrame
        Result of `ClassifierTrainer.compare`.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax = style.ensure_axes(ax, size=(5.6, 1.0 + 0.27 * len(comparison)))
    rows = np.arange(len(comparison))
    ax.errorbar(comparison["mcc"], rows, xerr=comparison["error"].fillna(0), fmt="o", capsize=2)
    ax.set_yticks(rows, [", ".join(names) for names in comparison.index])
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.set_xlim(right=1.02)
    ax.set_xlabel("held-out Matthews correlation")
    return ax


def plot_classifier_scores(comparison: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot the held-out precision, recall and F1 score of several classifiers side by side.

    Parameters
    ----------
    comparison : DataFrame
        Result of `ClassifierTrainer.compare`, whose scores are averages over the classes.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax = style.ensure_axes(ax, size=(5.6, 1.3 + 0.45 * len(comparison)))
    rows = np.arange(len(comparison))
    for index, label in enumerate(["precision", "recall", "F1"]):
        ax.barh(rows + 0.27 * (index - 1), comparison[label.lower()], 0.27, label=label)
    ax.set_yticks(rows, [", ".join(names) for names in comparison.index])
    ax.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5), xlabel="held-out score, mean over classes")
    ax.legend(frameon=False, ncols=3, loc="lower left", bbox_to_anchor=(0, 1))
    return ax
