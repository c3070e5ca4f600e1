"""Finding the separator, the header and the rows in the text of a table."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from operator import countOf
from types import EllipsisType

type Names = Sequence[str | EllipsisType]
type Lines = dict[int, str]
"""The text of lines, by line number."""

SPACES = " "
"""The separator that represents any run of white space."""

MISSING = ("", "NA", "N/A", "n/a", "NaN", "nan", "-nan", "NAN", "#N/A", "null", "NULL")
UNIT = r"[fpnµum]?s|[pn]?m(?:\^?-?\d)?|å|rad(?:ians)?|deg(?:rees)?|°|k|bar|%|k(?:j|cal)/mol|kt|ev"

_SEPARATORS = ("\t", ";", "|", ",", SPACES)
_SAMPLE_SIZE = 200
_NUMBER = re.compile(
    r"[-+]?(((\d{1,3}(\W\d{3})+|\d+)([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|inf(inity)?|nan)", re.IGNORECASE
)
_BLANK = re.compile(r'[\s,;"]*|[\s|:=+-]{3,}|```.*|sep=.')
# A spreadsheet's error value starts with a hash too, and its row must not be dropped as a comment.
_COMMENT = re.compile(r'[ \t]*"?(?:#(?!N/A|DIV/0|VALUE!|REF!|NUM!|NAME\?)|@|%|//)+!?')
_RECORD = re.compile(
    rf'({_COMMENT.pattern}.*|(?:[^"\n]+|(?<![^\n\t;|, ])"(?:[^"]+|"")*+"(?![^\n\t;|, ])|")*+)\n'
)
"""A line, continued across the line breaks in quoted cells."""
_UNIT_CELL = re.compile(rf"[\[(].*[\])]|-*|units?|counts?|{UNIT}", re.IGNORECASE)
_SUMMARY_LABEL = re.compile(
    r"((grand |sub-?)?totals?|sum(me)?|mean|average|avg|median|std|stdev|min|max)\b", re.IGNORECASE
)
_MAX_SUMMARY_ROWS = 8
_FIELDS = re.compile(r"\s*#!\s*FIELDS\s+(.*)")
_XVG_NAME = re.compile(r'@\s*(?:([xy])axis\s+label|s(\d+)\s+legend)\s+"(.*)"')


@dataclass(frozen=True)
class Layout:
    """A table's separator, column names and rows, and the line numbers of its summary rows."""

    separator: str
    names: list[str]
    rows: Lines
    summary_lines: list[int]


def find_layout(
    text: str, names: Names | None, known_names: Collection[str], separator: str | None
) -> Layout:
    """Find the separator, header and rows, and check that each row has one cell per name."""
    rows: Lines = {}
    comments: Lines = {}
    line_number = 1
    for line in _RECORD.findall(text + "\n") if '"' in text else text.split("\n"):
        if not _BLANK.fullmatch(line):
            (comments if _COMMENT.match(line) else rows)[line_number] = line
        line_number += line.count("\n") + 1
    if not rows:
        raise ValueError("it has no rows. Export the table again.")

    lines = list(islice(rows.values(), len(rows) // 2, len(rows) // 2 + _SAMPLE_SIZE))
    separator = separator or _choose_separator(lines, list(islice(rows.values(), _SAMPLE_SIZE)))
    keys = map(normalize_column_name, islice(rows.values(), _SAMPLE_SIZE))
    if separator == SPACES and not _is_number(lines[0].split()[0]) and set(keys) & set(known_names):
        separator = "\t"  # There is one column, whose cells may contain spaces.
    sample = _DataSample([split_line(line, separator) for line in lines])
    header = _parse_declared_header(comments, sample.width) or _extract_header(
        rows, comments, separator, sample, known_names
    )
    summary_lines = _extract_summary_rows(rows, separator) if sample.numeric_columns else []
    if not rows:
        raise ValueError("it has a header, but no rows. Export the table again.")
    column_names = _apply_names(names, header, sample)
    _check_widths(rows, separator, len(column_names))
    return Layout(separator, column_names, rows, summary_lines)


def normalize_column_name(name: str) -> str:
    """Remove the case, punctuation and unit from a column name: "Time (ps)" becomes "time"."""
    return re.sub(r"[\W_]+", "", re.sub(r"(?<=\S)\s+[(\[].*[)\]]$", "", name)).casefold()


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]


class _DataSample:
    """The width and numeric columns of the data rows, estimated from a sample."""

    def __init__(self, sample: list[list[str]]) -> None:
        self.padded_width = Counter(map(len, sample)).most_common(1)[0][0]
        sample = [cells for cells in sample if len(cells) == self.padded_width]
        self.width = max(len(_trim_empty_cells(cells)) for cells in sample)
        self.numeric_columns = [
            index
            for index, column in enumerate(zip(*sample, strict=True))
            if 2 * sum(map(_is_number, column)) > len(column)
        ]

    def compute_width_error(self, cells: list[str]) -> int:
        return max(self.width - len(cells), len(cells) - self.padded_width, 0)

    def is_data_row(self, cells: list[str]) -> bool:
        return not self.compute_width_error(cells) and all(
            _is_number(cells[index]) for index in self.numeric_columns
        )


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def split_line(line: str, separator: str) -> list[str]:
    """Split a line into cells, without their quotes and surrounding spaces."""
    if separator == SPACES:
        line = line.strip().replace("\t", " ")
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error as error:
        raise ValueError(f"it is not a table of text ({error}). Export it as CSV.") from error
    return [cell.strip() for cell in cells]


def _trim_empty_cells(cells: list[str]) -> list[str]:
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell), default=0)]


def _choose_separator(lines: list[str], first_lines: list[str]) -> str:
    for separator in _SEPARATORS[:-1]:
        rows = [split_line(re.sub(r'"[^"]*"', "quoted", line), separator) for line in lines]
        # In space-separated columns, tabs can be alignment and commas can be decimal marks.
        has_joined_numbers = any(
            " " in cell and not _is_number(cell) and all(map(_is_number, cell.split()))
            for row in rows
            for cell in row
        )
        is_alignment = separator == "\t" and len({len(line.split()) for line in lines}) == 1
        is_alignment &= len(set(map(len, rows))) > 1 or not any(
            line.count("\t") + 1 == len(rows[0]) and "\t\t" not in line for line in first_lines
        )
        if 2 * sum(len(row) > 1 for row in rows) > len(rows) and (
            separator in ";|" or not (has_joined_numbers or is_alignment)
        ):
            return separator
    return SPACES


def _parse_declared_header(comments: Lines, width: int) -> _Header | None:
    """Parse the column names that PLUMED and GROMACS write in comments."""
    fields = [
        _Header(line_number, match[1].split())
        for line_number, line in comments.items()
        if (match := _FIELDS.match(line))
    ]
    for other in fields[1:]:
        if other.names != fields[0].names:
            raise ValueError(f"its FIELDS change in line {other.line}. Split the file there.")
    if fields:
        return fields[0]

    matches = filter(None, map(_XVG_NAME.match, comments.values()))
    if not (labels := {match[1] or int(match[2]): match[3] for match in matches}):
        return None
    if width == 2 and "y" in labels:
        labels.setdefault(0, labels["y"])
    legends = [labels[key] for key in sorted(key for key in labels if isinstance(key, int))]
    return _Header(min(comments), [labels.get("x", "time"), *(legends or [""] * (width - 1))])


def _extract_header(
    rows: Lines, comments: Lines, separator: str, sample: _DataSample, known_names: Collection[str]
) -> _Header | None:
    """Find the header, and remove it from ``rows`` together with titles and units."""
    head = {n: split_line(line, separator) for n, line in islice(rows.items(), _SAMPLE_SIZE)}
    start = max(head) + 1
    if sample.numeric_columns:
        start = next((n for n, cells in head.items() if sample.is_data_row(cells)), start)
    preamble = {n: rows[n] for n in head if n < start}
    comments = {n: _COMMENT.sub("", line, count=1) for n, line in comments.items() if n < start}

    def compute_rank(header: _Header) -> tuple[int, ...] | None:
        """Return a key by which the most probable header is the smallest, or None if it is none."""
        names, error = header.names, sample.compute_width_error(header.names)
        is_known = any(normalize_column_name(name) in known_names for name in names)
        numbers = list(filter(_is_number, names))
        if sample.numeric_columns:
            is_possible = all(map(str.isdecimal, numbers)) and not _is_unit_row(names)
        else:  # Among text, only the first row can be a header, and it is one if it never recurs.
            is_possible = (
                header.line == min(head) and countOf(rows.values(), rows[header.line]) == 1
            )
        # A header with slightly too few or many names is kept, to be rejected or overridden.
        max_error = max(2, sample.width // 4) if sample.width > 1 else 0
        if not (is_known or is_possible) or error > max_error or names[0].endswith((",", ";")):
            return None
        return error, not is_known, len(numbers), header.line in comments

    lines = [*preamble.items(), *list(comments.items())[-_SAMPLE_SIZE:]]
    candidates = [
        _Header(line_number, names)
        for mark in dict.fromkeys((separator, *_SEPARATORS))
        for line_number, line in (reversed(lines) if sample.numeric_columns else lines)
        if (names := _trim_empty_cells(split_line(line.replace("\n", " "), mark)))
    ]
    header = min(
        filter(compute_rank, candidates), key=lambda c: compute_rank(c) or (), default=None
    )

    header_line = header.line if header else start * bool(sample.numeric_columns)
    line_below = next((n for n in head if n > header_line), start)
    header_text = preamble.get(header_line)
    for line_number, cells in head.items():
        # A row with an invalid cell is not a title. It stays, so that the cell is reported.
        is_row = not sample.compute_width_error(cells) and any(map(_is_number, cells[1:]))
        is_title = line_number < header_line and (header is not None or not is_row)
        if is_title or (line_number == line_below < start and _is_unit_row(cells)):
            del rows[line_number]
    for line_number in [n for n, line in rows.items() if line == header_text]:
        del rows[line_number]  # Joining files repeats the header.
    return header


def _is_unit_row(cells: list[str]) -> bool:
    return len(cells) > 1 and all(_UNIT_CELL.fullmatch(cell) for cell in cells)


def _extract_summary_rows(rows: Lines, separator: str) -> list[int]:
    """Remove the last rows if they are labeled Total, Mean and so on, and no other row is."""

    def find_label(line_number: int) -> str | None:
        cells = split_line(rows[line_number], separator)
        text = next((cell for cell in cells if cell and not _is_number(cell)), "")
        return text if _SUMMARY_LABEL.match(text) else None

    line_numbers = list(takewhile(find_label, islice(reversed(rows), _MAX_SUMMARY_ROWS)))
    if not line_numbers or sum(map(bool, map(find_label, rows))) > len(line_numbers):
        return []
    for line_number in line_numbers:
        del rows[line_number]
    return sorted(line_numbers)


def _apply_names(
    user_names: Names | None, header: _Header | None, sample: _DataSample
) -> list[str]:
    if user_names is None:
        if header is not None and sample.compute_width_error(header.names):
            raise ValueError(
                f"the header in line {header.line} has {len(header.names)} names, but the rows "
                f"have {sample.width} columns, so the names would be shifted. Correct the "
                "header, or pass names= (--names). With names=['n_A', 'n_B', ...] "
                "(--names n_A,n_B,...) the remaining columns take the header's last names."
            )
        return [""] * sample.width if header is None else header.names

    names = [name for name in user_names if isinstance(name, str) and name != "..."]
    if len(names) < len(user_names) and (missing_count := sample.width - len(names)) > 0:
        names += header.names[-missing_count:] if header else [""] * missing_count
    if sample.compute_width_error(names):
        raise ValueError(
            f"names= (--names) expands to {len(names)} names, but the rows have "
            f"{sample.width} columns. Pass one name per column."
        )
    return names


def _check_widths(rows: Lines, separator: str, width: int) -> None:
    """Reject the rows that pandas would pad or truncate silently."""
    for line_number, line in rows.items():
        estimated_width = len(line.split()) if separator == SPACES else line.count(separator) + 1
        if estimated_width != width or '"' in line:
            cells = split_line(line, separator)
            if not len(_trim_empty_cells(cells)) <= width <= len(cells) or line.count('"') % 2:
                raise ValueError(
                    f"line {line_number} has {len(cells)} cells, but the table has {width} "
                    f"columns: {line[:60]!r}. Complete or remove that line, or comment it out "
                    "with #."
                )
