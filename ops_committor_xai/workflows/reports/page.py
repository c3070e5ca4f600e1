"""Rendering a self-contained HTML page from text, tables and figures."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jinja2
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ops_committor_xai.plotting.figure_data import tabulate_figure
from ops_committor_xai.plotting.molecule_view import MoleculeView
from ops_committor_xai.utils.atomic_files import replace_atomically
from ops_committor_xai.utils.csv_files import write_csv
from ops_committor_xai.utils.file_sets import FileWriter
from ops_committor_xai.utils.types import FilePath

_DPI = 150
_SCREEN_PIXELS_PER_INCH = 86
_MAX_SLUG_LENGTH = 40


@dataclass(frozen=True)
class Code:
    """A command or a formula, displayed in a monospace font."""

    text: str


type Part = str | Code | pd.DataFrame | Figure | Axes | MoleculeView | None


class Section:
    """A heading and its content. Text is escaped, and ``None`` is skipped.

    Figures are rendered and closed immediately, so that they do not accumulate in memory.
    ``method`` is the section's sentence in the report's methods paragraph.
    """

    def __init__(self, title: str, *parts: Part, method: str = "") -> None:
        self.title, self.method = title, method
        self.parts = [_render_part(part, title) for part in parts if part is not None]


def format_file_stem(prefix: str, number: int, title: str) -> str:
    """Format a portable file name without a suffix, such as ``figure_01_ranking``."""
    slug = re.sub("[^a-z0-9]+", "_", title.lower())[:_MAX_SLUG_LENGTH]
    return f"{prefix}_{number:02}_{slug.lstrip('_')}".rstrip("_")


def create_figure_writers(sections: Iterable[Section]) -> dict[str, FileWriter]:
    """Map the names of each figure's PDF and CSV files to functions that write them."""
    writers: dict[str, FileWriter] = {}
    for stem, part in _iter_figures(sections):
        writers[f"{stem}.pdf"] = partial(Path.write_bytes, data=part.pdf)
        writers[f"{stem}.csv"] = partial(write_csv, part.data, index=False)
    return writers


def write_page(
    path: FilePath,
    *,
    title: str,
    finding: str,
    verdict: str,
    sections: Iterable[Section],
    notes: Iterable[str] = (),
) -> Path:
    """Write a page that opens with ``finding``, ``verdict`` and ``notes``."""
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    sections = list(sections)
    page = template.render(
        title=title,
        finding=finding,
        verdict=verdict,
        notes=list(notes),
        sections=sections,
        stems={part: stem for stem, part in _iter_figures(sections)},
    )
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
    return Path(path)


@dataclass(frozen=True, eq=False)
class _RenderedPart:
    kind: str
    content: str
    description: str = ""
    width: int = 0
    pdf: bytes = b""
    data: pd.DataFrame | None = None


def _iter_figures(sections: Iterable[Section]) -> Iterator[tuple[str, _RenderedPart]]:
    """Yield each figure with the stem of its files, from its number and its section's title."""
    figures = ((section, part) for section in sections for part in section.parts if part.pdf)
    for number, (section, part) in enumerate(figures, 1):
        yield format_file_stem("figure", number, section.title), part


def _render_part(part: Part, title: str) -> _RenderedPart:
    if isinstance(part, str):
        return _RenderedPart("text", part)
    if isinstance(part, Code):
        return _RenderedPart("code", part.text)
    if isinstance(part, MoleculeView):
        return _RenderedPart("view", part._repr_html_())
    if isinstance(part, pd.DataFrame):
        has_default_index = part.index.name is None and pd.api.types.is_integer_dtype(part.index)
        table = part
        if not has_default_index:
            table = part.reset_index(allow_duplicates=True).rename(columns={"index": ""})
        table = table.apply(_format_column).rename(columns=_format_heading)
        return _RenderedPart("table", table.to_html(index=False, border=0, na_rep="", escape=True))
    figure = part.get_figure(root=True) if isinstance(part, Axes) else part
    assert figure is not None
    buffer, pdf_buffer = io.BytesIO(), io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_DPI, bbox_inches="tight")
    figure.set_layout_engine("none")  # The PDF reuses the layout of the PNG.
    with plt.rc_context({"pdf.fonttype": 42}):  # Journals reject the default Type 3 fonts.
        figure.savefig(
            pdf_buffer, format="pdf", bbox_inches="tight", metadata={"CreationDate": None}
        )
    data = tabulate_figure(figure)
    plt.close(figure)
    kind = "wide" if figure.get_figwidth() > 7 else "figure"
    content = buffer.getvalue()
    inches = int.from_bytes(content[16:20]) / _DPI  # The width field of the PNG header.
    width = round(inches * _SCREEN_PIXELS_PER_INCH)
    return _RenderedPart(
        kind,
        base64.b64encode(content).decode(),
        f"Plot: {title}",
        width,
        pdf_buffer.getvalue(),
        data,
    )


def _format_column(column: pd.Series) -> pd.Series:
    """Format floats with the decimals that give the median magnitude three digits."""
    if not pd.api.types.is_float_dtype(column):
        return column
    median_magnitude = column[np.isfinite(column) & (column != 0)].abs().median()
    if median_magnitude < 1e-3:
        return column.map("{:.2e}".format, na_action="ignore")
    decimals = (
        3
        if np.isnan(median_magnitude)
        else int(np.clip(3 - np.ceil(np.log10(median_magnitude)), 0, 4))
    )
    return column.map(f"{{:.{decimals}f}}".format, na_action="ignore")


def _format_heading(name: object) -> str:
    """Replace the underscores in snake_case keys, so that they can wrap on a narrow screen."""
    return str(name).replace("_", " ") if re.fullmatch("[a-z_]+", str(name)) else str(name)
