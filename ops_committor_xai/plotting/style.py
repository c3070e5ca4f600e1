"""The style of all plots, applied without changing Matplotlib's global settings."""

from __future__ import annotations

import re
import textwrap
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap

# Okabe and Ito's palette, which stays distinct under the common kinds of color blindness.
BLUE = "#0072B2"
VERMILION = "#D55E00"
GREEN = "#009E73"
ORANGE = "#E69F00"
SKY = "#56B4E9"
PURPLE = "#CC79A7"
YELLOW = "#F0E442"
INK = "#222222"
GRAY = "#8A8A8A"
COLORS = (BLUE, VERMILION, GREEN, SKY, ORANGE, PURPLE, YELLOW, INK)
LINE_STYLES = ("-", "--", "-.", ":")

DIVERGING = LinearSegmentedColormap.from_list("committor", [BLUE, "#D9D9D9", VERMILION])
"""From state A through the barrier to state B, or from negative to positive."""


def ensure_axes(ax: Axes | None = None, *, size: tuple[float, float] = (5.6, 3.8)) -> Axes:
    """Return ``ax`` unchanged, or if it is None, new styled axes of ``size`` inches."""
    if ax is not None:
        return ax
    _, ax = plt.subplots(figsize=size, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_prop_cycle(color=COLORS)
    return ax


def escape_label(name: object) -> str:
    """Escape a user's name so that Matplotlib does not parse it as math text."""
    return str(name).replace("$", r"\$")


def format_label(name: object, width: int = 32) -> str:
    """Escape ``name`` and wrap it to at most two lines of ``width`` characters."""
    return escape_label(textwrap.fill(str(name), width, max_lines=2, placeholder="…"))


def add_legend(ax: Axes, **options: Any) -> None:
    """Add a legend that includes labels with a leading underscore, which Matplotlib hides."""
    labels = {artist: str(artist.get_label()) for artist in (*ax.lines, *ax.patches)}
    default_label_pattern = re.compile(r"|_child\d+|_nolegend_")
    legend_labels = {
        artist: text for artist, text in labels.items() if not default_label_pattern.fullmatch(text)
    }
    ax.legend(list(legend_labels), list(legend_labels.values()), frameon=False, **options)
