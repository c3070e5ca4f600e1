"""The data that a figure shows, read from its artists so that the two cannot differ."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import Collection, PathCollection, QuadMesh
from matplotlib.colors import to_hex
from matplotlib.container import BarContainer, Container, ErrorbarContainer
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Polygon
from matplotlib.text import Text

_COLUMNS = [
    *("panel", "element", "kind", "series", "x_axis", "y_axis", "x_name", "y_name", "x", "y"),
    *("x_low", "x_high", "y_low", "y_high", "value", "text"),
]
# Grouped bars and points are displaced from their tick by less than this distance.
_MAX_TICK_OFFSET = 0.5


def tabulate_figure(figure: Figure) -> pd.DataFrame:
    """Return one row per point, bar, cell or annotation of ``figure``, without unused columns."""
    tables = []
    panels = [ax for ax in figure.axes if ax.get_label() != "<colorbar>"]
    for panel_index, ax in enumerate(panels, 1):
        for element_index, (element, table) in enumerate(_iter_elements(ax), 1):
            tables.append(
                table.assign(
                    panel=panel_index,
                    element=element_index,
                    series=_find_series_name(ax, element),
                    x_axis=_unescape_label(ax.get_xlabel()),
                    y_axis=_unescape_label(ax.get_ylabel()),
                    x_name=_find_tick_names(ax.xaxis, table.get("x")),
                    y_name=_find_tick_names(ax.yaxis, table.get("y")),
                ).dropna(axis=1, how="all")
            )
    combined = pd.concat(tables or [pd.DataFrame(columns=["x", "y"])], ignore_index=True)
    return combined[[name for name in _COLUMNS if name in combined]]


def _iter_elements(ax: Axes) -> Iterator[tuple[Artist | Container, pd.DataFrame]]:
    bars = [item for item in ax.containers if isinstance(item, BarContainer)]
    bar_errors = {id(item.errorbar) for item in bars}
    for container in ax.containers:
        if isinstance(container, BarContainer):
            yield container, _tabulate_bars(container)
        elif isinstance(container, ErrorbarContainer) and id(container) not in bar_errors:
            line = container.lines[0]
            points = _tabulate_points("error bar", line.get_xydata()) if line else None
            intervals = _tabulate_intervals(container)
            yield (
                container,
                intervals.assign(kind="error bar") if points is None else points.join(intervals),
            )
    contained = {artist for container in ax.containers for artist in container.get_children()}
    for artist in (*ax.lines, *ax.collections, *ax.images, *ax.patches, *ax.texts):
        if artist not in contained:
            yield from ((artist, table) for table in _iter_tables(ax, artist) if len(table))


def _iter_tables(ax: Axes, artist: Artist) -> Iterator[pd.DataFrame]:
    match artist:
        case Line2D():
            table = _tabulate_points("line", artist.get_xydata())
            # One coordinate of axhline and axvline is a fraction of the axes.
            for name, transform in (
                ("x", ax.get_xaxis_transform()),
                ("y", ax.get_yaxis_transform()),
            ):
                if artist.get_transform() is transform:
                    table = table[["kind", name]].head(1)
            yield table
        case PathCollection():
            table = _tabulate_points("point", artist.get_offsets())
            yield table.assign(value=_fill_masked(artist.get_array()))
        case QuadMesh():
            corners = np.asarray(artist.get_coordinates())
            table = _tabulate_points("cell", (corners[:-1, :-1] + corners[1:, 1:]) / 2)
            yield table.assign(value=_fill_masked(artist.get_array()).ravel())
        case AxesImage():
            yield _tabulate_image(artist)
        case ContourSet():
            for level, segments in zip(artist.levels, artist.allsegs, strict=False):
                yield from (_tabulate_points("contour", s).assign(value=level) for s in segments)
        case Collection():
            yield from (_tabulate_points("outline", path.vertices) for path in artist.get_paths())
        case Polygon():
            yield _tabulate_points("outline", artist.get_xy())
        case Text():
            table = _tabulate_points("text", getattr(artist, "xy", artist.get_position()))
            yield table.assign(text=_unescape_label(artist.get_text()))


def _tabulate_points(kind: str, points: Any) -> pd.DataFrame:
    return pd.DataFrame(_fill_masked(points).reshape(-1, 2), columns=["x", "y"]).assign(kind=kind)


def _tabulate_bars(bars: BarContainer) -> pd.DataFrame:
    table = _tabulate_points("bar", [bar.get_center() for bar in bars])
    table["x" if bars.orientation == "horizontal" else "y"] = _fill_masked(bars.datavalues)
    return table if bars.errorbar is None else table.join(_tabulate_intervals(bars.errorbar))


def _tabulate_intervals(container: ErrorbarContainer) -> pd.DataFrame:
    axes = [axis for axis, has in enumerate([container.has_xerr, container.has_yerr]) if has]
    columns: dict[str, np.ndarray] = {}
    for axis, lines in zip(axes, container.lines[2], strict=True):
        ends = _fill_masked([path.vertices for path in lines.get_paths()]).reshape(-1, 2, 2)[
            ..., axis
        ]
        columns |= {f"{'xy'[axis]}_low": ends[:, 0], f"{'xy'[axis]}_high": ends[:, 1]}
    return pd.DataFrame(columns)


def _tabulate_image(image: AxesImage) -> pd.DataFrame:
    values = _fill_masked(image.get_array())
    left, right, bottom, top = image.get_extent()
    y_limits = (top, bottom) if image.origin == "upper" else (bottom, top)
    x = np.linspace(left, right, 2 * values.shape[1] + 1)[1::2]
    y = np.linspace(*y_limits, 2 * values.shape[0] + 1)[1::2]
    table = _tabulate_points("cell", np.stack(np.meshgrid(x, y), axis=-1))
    return table.assign(value=values.ravel() if values.ndim == 2 else np.nan)


def _fill_masked(values: Any) -> np.ndarray:
    return np.ma.filled(np.ma.asarray(np.nan if values is None else values, dtype=float), np.nan)


def _find_series_name(ax: Axes, element: Artist | Container) -> str | None:
    """Return the element's label, or else the only legend entry with its color and line style."""
    label = str(element.get_label() or "_")
    if not label.startswith("_"):
        return _unescape_label(label)
    legend, key = ax.get_legend(), _get_style_key(element)
    if legend is None or key is None:
        return None
    entries = zip(legend.legend_handles, legend.get_texts(), strict=True)
    names = [text.get_text() for handle, text in entries if _get_style_key(handle) == key]
    return _unescape_label(names[0]) if len(names) == 1 else None


def _get_style_key(element: object) -> tuple[str, ...] | None:
    if isinstance(element, BarContainer) and element:
        element = element[0]
    if isinstance(element, Line2D):
        return to_hex(element.get_color()), str(element.get_linestyle()), str(element.get_marker())
    return (to_hex(element.get_facecolor()),) if isinstance(element, Patch) else None


def _find_tick_names(axis: Axis, values: pd.Series | None) -> list[str | None] | None:
    """Return the tick label of each value, if the axis has categories at consecutive integers."""
    ticks = axis.get_majorticklocs()
    has_fixed_ticks = type(axis.get_major_locator()).__name__ in (
        "FixedLocator",
        "StrCategoryLocator",
    )
    if values is None or not has_fixed_ticks or not len(ticks) or (np.diff(ticks) != 1).any():
        return None
    names = [_unescape_label(label) for label in axis.get_major_formatter().format_ticks([*ticks])]
    offsets = np.abs(values.to_numpy()[:, None] - ticks)
    return [names[row.argmin()] if row.min() < _MAX_TICK_OFFSET else None for row in offsets]


def _unescape_label(label: str) -> str | None:
    return label.replace("-\n", "-").replace("\n", " ").replace(r"\$", "$") or None
