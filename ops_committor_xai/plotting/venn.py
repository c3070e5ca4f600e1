"""Venn diagrams of the features that methods or models select."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse

from ops_committor_xai.explain.selection_overlap import Consensus
from ops_committor_xai.plotting import style
from ops_committor_xai.utils.text_formatting import format_list

# The center, width, height and angle of each set's ellipse, such that every intersection exists.
_LAYOUTS: dict[int, list[tuple[float, float, float, float, float]]] = {
    1: [(0, 0, 1.2, 1.2, 0)],
    2: [(-0.32, 0, 1.2, 1.2, 0), (0.32, 0, 1.2, 1.2, 0)],
    3: [(-0.28, 0.17, 1.1, 1.1, 0), (0.28, 0.17, 1.1, 1.1, 0), (0, -0.3, 1.1, 1.1, 0)],
    4: [
        (-0.3, -0.12, 1.44, 0.9, 140),
        (-0.1, 0.08, 1.44, 0.9, 140),
        (0.1, 0.08, 1.44, 0.9, 40),
        (0.3, -0.12, 1.44, 0.9, 40),
    ],
}
_LINE_HEIGHT = 0.105
_MAX_LISTED_FEATURES = 6
_MAX_ROWS = 25


def plot_consensus(consensus: Consensus, ax: Axes | None = None) -> Axes:
    """Plot a Venn diagram of the selected features, or a grid for more than four selections.

    Parameters
    ----------
    consensus : Consensus
        Result of `consensus` or `Explainer.consensus`.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    if len(consensus.sets) not in _LAYOUTS:
        return _plot_grid(consensus, ax)
    listing = _format_listing(consensus)
    bottom = -0.95 - _LINE_HEIGHT * len(listing.splitlines())
    ax = style.ensure_axes(ax, size=(5.6, 0.1 + 1.67 * (0.8 - bottom)))
    layout = _LAYOUTS[len(consensus.sets)]
    outlines = []
    for (x, y, width, height, angle), color, line_style in zip(
        layout, style.COLORS, style.LINE_STYLES, strict=False
    ):
        patch_style = {"facecolor": (color, 0.13), "edgecolor": color, "linestyle": line_style}
        outlines.append(
            ax.add_patch(Ellipse((x, y), width, height, angle=angle, lw=1.6, **patch_style))
        )
    ticks = np.linspace(-1, 1, 161)
    points = np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)
    distances = np.column_stack([_compute_signed_distance(points, *ellipse) for ellipse in layout])
    for members, count in consensus.table.value_counts().items():
        # Put the count at the point that is farthest from all outlines.
        x, y = points[np.argmax(np.min(np.where(members, distances, -distances), axis=1))]
        weight = "bold" if np.all(members) else "normal"
        ax.text(x, y, str(count), ha="center", va="center", fontsize=12, fontweight=weight)

    labels = [
        f"{style.format_label(name, 14)} ({len(features)})"
        for name, features in consensus.sets.items()
    ]
    ax.legend(outlines, labels, frameon=False, loc="upper right", borderaxespad=0)
    ax.text(-0.95, -0.92, listing, va="top")
    ax.set(xlim=(-1, 2.3), ylim=(bottom, 0.8), aspect="equal")  # The legend has the right third.
    ax.set_axis_off()
    return ax


def _format_listing(consensus: Consensus) -> str:
    lines = [
        f"{selection_count} of {len(consensus.sets)}: {style.format_label(name, 52)}"
        for name, selection_count in consensus.table.sum(axis=1).items()
    ]
    if not lines:
        return "No feature is selected."
    return "Selected by\n" + format_list(lines, _MAX_LISTED_FEATURES, "\n", "\nand {} more")


def _compute_signed_distance(
    points: np.ndarray, x: float, y: float, width: float, height: float, angle: float
) -> np.ndarray:
    """Approximate the signed distance to an ellipse's outline, which is positive inside."""
    rotated = (points - [x, y]) @ [1, 1j] * np.exp(-1j * np.radians(angle))
    return (1 - np.hypot(2 * rotated.real / width, 2 * rotated.imag / height)) * height / 2


def _plot_grid(consensus: Consensus, ax: Axes | None) -> Axes:
    table = consensus.table.head(_MAX_ROWS)
    ax = style.ensure_axes(ax, size=(5.6, 1.6 + 0.26 * len(table)))
    rows, columns = np.indices(table.shape).reshape(2, -1)
    is_selected = table.to_numpy().ravel()
    ax.scatter(columns[is_selected], rows[is_selected], 70, style.BLUE)
    ax.scatter(columns[~is_selected], rows[~is_selected], 8, style.GRAY)
    ax.set_xticks(
        range(table.shape[1]), map(style.format_label, table.columns), rotation=35, ha="right"
    )
    ax.set_yticks(range(len(table)), map(style.format_label, table.index))
    ax.set(xlim=(-0.5, table.shape[1] - 0.5), ylim=(max(len(table), 1) - 0.5, -0.5))
    return ax
