"""Text and HTML representations of result objects."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from ops_committor_xai.utils.text_formatting import format_list

_MAX_ROWS = 30
_MAX_COLUMNS = 12
_MAX_ITEMS = 6


class DisplayMixin:
    """Mixin that renders a result's sentences and tables as text and as HTML.

    A dataclass that uses it must set ``repr=False``.
    """

    def _get_display_parts(self) -> Iterable[str | pd.DataFrame]:
        """Return the parts to render: by default the dataclass fields, with arrays as shapes."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        parts = [f"{field.name}={_summarize_value(getattr(self, field.name))}" for field in fields]
        return [f"<{type(self).__name__}: {', '.join(parts)}>"]

    def __repr__(self) -> str:
        return "\n".join(
            part if isinstance(part, str) else _format_table(part, "to_string")
            for part in self._get_display_parts()
        )

    def _repr_html_(self) -> str:
        body = "".join(
            f"<p>{escape(part)}</p>" if isinstance(part, str) else _format_table(part, "to_html")
            for part in self._get_display_parts()
        )
        # Without these classes, a notebook typesets text between two dollar signs as math.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _format_table(table: pd.DataFrame, method: str) -> str:
    with pd.option_context("display.max_colwidth", None):
        return getattr(table.map(_format_cell), method)(max_rows=_MAX_ROWS, max_cols=_MAX_COLUMNS)


def _format_cell(value: object) -> str:
    if isinstance(value, tuple):
        return format_list(value, _MAX_ITEMS, "; ")
    if not isinstance(value, float):
        return str(value)
    if np.isnan(value):
        return ""
    return f"{value:.1e}" if 1e-12 < abs(value) < 1e-4 else f"{value:.4f}"


def _summarize_value(value: Any) -> str:
    if isinstance(value, np.ndarray | pd.DataFrame):
        return f"array{value.shape}"
    if isinstance(value, tuple | list):
        return f"[{format_list([_summarize_value(item) for item in value], _MAX_ITEMS)}]"
    if isinstance(value, float):
        return f"{value:.4g}"
    if getattr(value, "is_named", False):
        return f"{type(value).__name__} {value.name!r}"
    text = repr(value).partition("\n")[0]
    return type(value).__name__ if " at 0x" in text else text
