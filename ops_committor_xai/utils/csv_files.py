"""CSV output in which names stay text when a spreadsheet opens it."""

from __future__ import annotations

import csv
import re
from pathlib import Path

import pandas as pd

# A spreadsheet evaluates the first kind as a formula, and converts the second to a number or date.
_CONVERTED_TEXT = re.compile(r"\s*[=+\-@].*|[\d\s.,:/%eE+-]*\d[\d\s.,:/%eE+-]*", re.DOTALL)


def write_csv(table: pd.DataFrame, path: Path, *, index: bool = True) -> None:
    """Write ``table``, with an apostrophe before each string that a spreadsheet would convert."""
    escaped = table.map(_escape_cell).rename(index=_escape_cell, columns=_escape_cell)
    # Excel reads UTF-8 only after a byte order mark.
    escaped.to_csv(path, index=index, quoting=csv.QUOTE_NONNUMERIC, encoding="utf-8-sig")


def _escape_cell[Cell](cell: Cell) -> Cell | str:
    return f"'{cell}" if isinstance(cell, str) and _CONVERTED_TEXT.fullmatch(cell) else cell
