"""Any table as a DataFrame: delimited text, PLUMED COLVAR, GROMACS xvg, or a spreadsheet."""

from __future__ import annotations

import io
import lzma
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.io.common import get_handle

from ops_committor_xai.io.tables.layout import (
    MISSING,
    SPACES,
    UNIT,
    Layout,
    Names,
    find_layout,
    split_line,
)
from ops_committor_xai.utils.exceptions import CorruptFileError
from ops_committor_xai.utils.types import FilePath
from ops_committor_xai.utils.zip_archives import ZIP_ERRORS

MAX_BYTES = 4 * 2**30
"""The maximum size of a table, after decompression."""

_BASE_UNPACKED_BYTES, _MAX_COMPRESSION_RATIO = 64 * 2**20, 200
_AMBIGUOUS_COMMA = r"[-+]?[1-9]\d{0,2},\d{3}"
_GROUP_MARKS = " \xa0\u202f'’"
# Numbers by their decimal mark, with or without thousands separators.
_NUMBERS = {
    mark: rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{other}{_GROUP_MARKS}]\d{{3}})+|\d*)(?:[{mark}]\d+)?"
    r"(?:[eE][-+]?\d+)?"
    for mark, other in (".,", ",.")
}
_DECIMAL_COMMA = rf"(?!{_AMBIGUOUS_COMMA}(?![\d.,])){_NUMBERS[',']}"


def read_dataframe(
    path: FilePath,
    *,
    names: Names | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    text: bool = False,
    known_names: Collection[str] = (),
) -> pd.DataFrame:
    """Read a table, whatever its compression, separator, titles, comments and blank rows.

    ``names``, ``sheet`` and ``decimal`` are those of `read_table`. With ``text``, every cell stays
    a string. ``known_names`` are normalized names that distinguish the header from other lines.

    The index is the line number, and ``attrs["summary_lines"]`` lists omitted rows such as totals.
    A column without a name is ``column 1``, ``column 2`` and so on.
    """
    path = Path(path).expanduser()
    check_size(path)
    is_workbook = path.suffix.lower() == ".xlsx"
    try:
        content = _read_sheet(path, sheet, decimal) if is_workbook else _read_text(path)
        content = unicodedata.normalize("NFKC", content) if text else content.replace("−", "-")
        layout = find_layout(content, names, known_names, ";" if is_workbook else None)
        table = _parse_rows(layout, None) if text else _parse_numbers(layout, decimal)
    except ValueError as error:
        raise ValueError(f"Cannot read the table {path}: {error}") from error
    if layout.summary_lines:
        table.attrs["summary_lines"] = layout.summary_lines
    return table


def check_size(path: Path) -> None:
    """Raise ValueError if the size of a file, or of an archive's content, exceeds `MAX_BYTES`."""
    size = path.stat().st_size
    if path.suffix.lower() in (".xlsx", ".npz"):
        try:
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
        except (zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
            raise CorruptFileError(
                f"{path} is damaged, or is not a {path.suffix} file. Save it again."
            ) from error
    if size > MAX_BYTES:
        raise ValueError(
            f"{path} holds {size / 2**30:.1f} GiB, and a table may hold {MAX_BYTES // 2**30} GiB. "
            "Split it into several files, or pass its arrays to CommittorData."
        )


def parse_numeric_column(table: pd.DataFrame, column: str) -> np.ndarray:
    """Convert a column to finite numbers, or raise an error that names the first invalid cell."""
    cells = table[column]
    values = (cells if cells.dtype == float else pd.to_numeric(cells, "coerce")).to_numpy(float)
    invalid_rows = np.flatnonzero(~np.isfinite(values))
    if len(invalid_rows):
        cell = cells.iloc[invalid_rows[0]]
        problem = "is empty or NaN" if pd.isna(cell) else f"holds {str(cell)!r}"
        raise ValueError(
            f"column {column!r} {problem} in {format_row_location(table, invalid_rows[0])}, but "
            f"must be numeric ({len(invalid_rows)} of its {len(table)} cells are invalid). Correct "
            "or remove those rows, or exclude the column."
        )
    return values


def format_row_location(table: pd.DataFrame, row_index: int) -> str:
    """Format the location of a row for messages, such as "line 12"."""
    return f"{table.index.name} {table.index[row_index]}"


def _read_text(path: Path) -> str:
    limit = min(_BASE_UNPACKED_BYTES + _MAX_COMPRESSION_RATIO * path.stat().st_size, MAX_BYTES)
    try:
        with get_handle(path, "rb", compression="infer", is_text=False) as handles:
            content = handles.handle.read(limit + 1)
        if len(content) > limit:
            raise ValueError(f"it unpacks to more than {limit >> 20} MiB. Unpack it first.")
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError("it is not UTF-8 text. Save it as CSV (UTF-8) or as .xlsx.") from error
    except (*ZIP_ERRORS, lzma.LZMAError) as error:
        raise ValueError(f"it is damaged or inaccessible ({error}). Restore it.") from error


def _read_sheet(path: Path, sheet: str | None, decimal: str | None) -> str:
    try:
        sheets = pd.read_excel(
            path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    except (*ZIP_ERRORS, SyntaxError) as error:
        raise ValueError(f"the workbook is damaged ({error}). Save it again.") from error
    filled_names = [name for name, cells in sheets.items() if not cells.empty] or list(sheets)[:1]
    # Single-column sheets are usually notes, and do not make the choice ambiguous.
    candidates = [name for name in filled_names if sheets[name].shape[1] > 1] or filled_names
    if sheet not in filled_names and (sheet is not None or len(candidates) != 1):
        raise ValueError(f"its sheets are {filled_names}. Choose one with sheet= (--sheet).")
    cells = sheets[sheet or candidates[0]]
    cells = cells.loc[:, (cells != "").any()]
    # Numeric cells are written with the decimal mark of the numbers that are stored as text.
    texts = (
        cell.strip().replace("−", "-") for cell in cells.to_numpy().flat if isinstance(cell, str)
    )
    mark = decimal or (
        "," if any("," in t and re.fullmatch(_DECIMAL_COMMA, t) for t in texts) else "."
    )
    cells = cells.map(
        lambda x: str(x).replace(".", mark) if isinstance(x, float) else " ".join(str(x).split())
    )
    return cells.to_csv(sep=";", header=False, index=False, lineterminator="\n")


def _parse_rows(layout: Layout, decimal: str | None) -> pd.DataFrame:
    """Parse the rows with pandas. Without ``decimal``, every cell stays a string."""
    names = [name or f"column {i}" for i, name in enumerate(layout.names, start=1)]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"several columns are named {duplicates[0]!r}. Give each a unique name.")
    table = pd.read_csv(
        io.BytesIO("\n".join(layout.rows.values()).encode()),
        sep=r"\s+" if layout.separator == SPACES else layout.separator,
        decimal=decimal or ".",
        names=names,
        usecols=range(len(names)),
        index_col=False,
        skipinitialspace=True,
        dtype=None if decimal else str,
        keep_default_na=False,
        na_values=MISSING if decimal else (),
        low_memory=False,
    )
    table.index = pd.Index(list(layout.rows), name="line")
    for name in _find_text_columns(table):
        table[name] = table[name].str.strip()
    unnamed = set(names) - set(layout.names)
    return table.drop(columns=[n for n in unnamed if (table[n].isna() | table[n].eq("")).all()])


def _find_text_columns(table: pd.DataFrame) -> list[str]:
    non_numeric = table.select_dtypes(exclude="number")
    return [name for name in non_numeric if pd.api.types.infer_dtype(non_numeric[name]) == "string"]


def _parse_numbers(layout: Layout, decimal: str | None) -> pd.DataFrame:
    """Parse the rows, with thousands separators and with a unit that a whole column shares."""
    comma = _find_cell(layout, _DECIMAL_COMMA)
    ambiguous_cell = not (decimal or comma) and _find_cell(layout, _AMBIGUOUS_COMMA)
    if ambiguous_cell and not _find_cell(layout, rf"(?=[-+]?\d+,\d{{3}}[.,]){_NUMBERS['.']}"):
        raise ValueError(
            f"the comma in {ambiguous_cell} may mark decimals or thousands. Pass the decimal mark "
            "with decimal=',' or decimal='.' (--decimal)."
        )
    mark = decimal or ("," if comma else ".")
    table = _parse_rows(layout, mark)
    for name in _find_text_columns(table):
        cells = table[name]
        if not cells.str.contains(r"\d", na=False).any():
            continue
        units = cells.str.extract(rf"(?i)^[-+.,\d][^a-df-z]*?\s*({UNIT})$")[0]
        if units.notna().all() and units.nunique() == 1 and 2 * cells.nunique() > len(cells):
            cells = cells.str.removesuffix(units.iloc[0]).str.rstrip()
        is_number = cells.str.fullmatch(rf"(?=.*\d){_NUMBERS[mark]}", na=False)
        has_point = cells.str.fullmatch(r"[-+]?\d*\.\d+(?:[eE][-+]?\d+)?", na=False)
        if mark == "," and (is_conflict := has_point & ~(is_number & bool(decimal))).any():
            raise ValueError(
                f"it has both {comma or 'decimal commas'} and {cells[is_conflict].iloc[0]!r} in "
                f"line {is_conflict.idxmax()}, column {name!r}. Use one decimal mark. If points "
                "separate thousands, pass decimal=',' (--decimal)."
            )
        digits = cells.str.replace(rf"[^-+\deE{mark}]", "", regex=True).str.replace(",", ".")
        cells = cells.mask(is_number, digits)
        values = pd.to_numeric(cells, errors="coerce")
        table[name] = values if values.count() == cells.count() else cells
    return table


def _find_cell(layout: Layout, pattern: str) -> str | None:
    """Describe the first cell that has a comma and matches ``pattern``."""
    prefilter = re.compile(r'" *[-+,\d][^"]*"' if layout.separator == "," else r",\d")
    regex = re.compile(rf"(?i)({pattern})(\s*({UNIT}))?")
    for line_number, line in layout.rows.items():
        for cell in split_line(line, layout.separator) if prefilter.search(line) else ():
            if "," in cell and regex.fullmatch(cell):
                return f"{cell!r} in line {line_number}"
    return None
