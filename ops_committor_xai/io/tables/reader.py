"""Reading committor data or feature values from a table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from ops_committor_xai.data.committor_data import CommittorData, find_column_indices
from ops_committor_xai.io.tables.arrays import read_arrays
from ops_committor_xai.io.tables.cells import (
    format_row_location,
    parse_numeric_column,
    read_dataframe,
)
from ops_committor_xai.io.tables.layout import Names, normalize_column_name
from ops_committor_xai.io.tables.outcomes import (
    HEADER_KEYS,
    Outcomes,
    iter_count_columns,
    read_outcomes,
)
from ops_committor_xai.io.tables.roles import (
    OutcomeCopyDetector,
    find_block_column,
    get_exclusion_reason,
)
from ops_committor_xai.utils.sequences import ensure_list
from ops_committor_xai.utils.types import FilePath

_MIN_ROWS_FOR_TOTAL = 6


def read_table(
    path: FilePath,
    *,
    counts: str | Sequence[str] | None = None,
    fraction: str | None = None,
    shots: str | int | None = None,
    label: str | Sequence[str] | None = None,
    states: Sequence[str] | None = None,
    features: str | Sequence[str] | None = None,
    ignore: str | Sequence[str] = (),
    blocks: str | None = None,
    pairs: bool | None = None,
    names: Names | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
) -> CommittorData:
    """Read features and shot outcomes from CSV, TSV, plain columns, COLVAR, xvg, xlsx or npz.

    By default, the outcomes are the columns ``n_A`` and ``n_B``, or ``p_B`` and ``n_shots``, or
    ``outcome``. The other numeric columns are features, except those that index the rows or repeat
    the outcome. The result's ``notes`` list the excluded columns.

    Parameters
    ----------
    path : path
        The table file.
    counts : sequence of str, optional
        The columns that count the shots to each state, A first.
    fraction : str, optional
        The column with the fraction of shots that ended in B.
    shots : str or int, optional
        The column with the number of shots behind ``fraction``, or one number for all rows.
    label : str or pair of str, optional
        The column that names the final state, in a table with one row per shot. Two columns are
        the forward and backward halves of a two-way shot.
    states : sequence of str, optional
        The names of the states, in order. The last of two is B.
    features : sequence of str, optional
        The exact columns to use as features.
    ignore : sequence of str, optional
        Additional columns to exclude from the features.
    blocks : str, optional
        The column that names each row's path or block. Without one, blocks are inferred from the
        correlation between rows.
    pairs : bool, optional
        True if each configuration's shots are forward and backward halves of two-way shots, and
        False if they are independent. By default, independence is not assumed.
    names : sequence of str, optional
        Column names that replace the header's. After a final ``...``, the header's last names
        follow.
    sheet : str, optional
        The sheet to read, for a workbook with several.
    decimal : {".", ","}, optional
        The decimal mark, for a table in which it is ambiguous.

    Returns
    -------
    CommittorData

    Raises
    ------
    ValueError
        If the table is malformed or ambiguous. The message names the line or column.

    Examples
    --------
    >>> data = ocx.read_table("shots.csv", fraction="p_B", shots=20, ignore=["energy"])
    >>> model = ocx.CommittorTrainer().fit(data)
    """
    path = Path(path).expanduser()
    array_names: list[str] = ensure_list(counts)
    array_names.extend(ensure_list(features))
    table, array_columns = _read_file(path, array_names, names, sheet, decimal)
    if not (counts or fraction or label):
        counts = next((key for key in ("counts", "shot_results") if key in array_columns), None)
    return parse_table(
        table,
        f"the table {path}",
        array_columns,
        counts=counts,
        fraction=fraction,
        shots=shots,
        label=label,
        states=states,
        features=features,
        ignore=ignore,
        blocks=blocks,
        pairs=pairs,
    )


def parse_table(
    table: pd.DataFrame,
    description: str,
    array_columns: Mapping[str, list[str]] | None = None,
    *,
    counts: str | Sequence[str] | None = None,
    fraction: str | None = None,
    shots: str | int | None = None,
    label: str | Sequence[str] | None = None,
    states: Sequence[str] | None = None,
    features: str | Sequence[str] | None = None,
    ignore: str | Sequence[str] = (),
    blocks: str | None = None,
    pairs: bool | None = None,
) -> CommittorData:
    """Split ``table`` into features and outcomes, with the keywords of `read_table`.

    ``description`` names the table in errors. ``array_columns`` maps npz arrays to their columns.
    """

    def find_columns(names: str | Sequence[str] | None) -> list[str]:
        requested_names: list[str] = ensure_list(names)
        return [
            column
            for name in requested_names
            for column in (array_columns or {}).get(name) or [_find_column(table, name)]
        ]

    with _wrap_table_errors(description):
        outcomes = read_outcomes(
            table,
            find_columns(counts) or None,
            fraction and find_columns(fraction)[0],
            find_columns(shots)[0] if isinstance(shots, str) else shots,
            find_columns(label) or None,
            states,
        )
        blocks = find_columns(blocks)[0] if blocks else find_block_column(table)
        reserved_columns = {*outcomes.columns, *find_columns(ignore), blocks}
        _reject_summary_row(table, outcomes.counts)
        feature_names, notes = (
            (find_columns(features), [])
            if features
            else _choose_feature_columns(table, reserved_columns, outcomes.counts)
        )
        return _build_data(table, feature_names, outcomes, blocks, pairs, notes)


def read_feature_columns(
    path: Path,
    feature_names: Sequence[str] | None,
    *,
    names: Names | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
) -> tuple[np.ndarray, list[str]]:
    """Read the values and names of features from a table that need not have outcomes.

    By default, these are the numeric columns other than row indices, times and outcomes.
    """
    table, array_columns = _read_file(path, (), names, sheet, decimal)
    if sum(len(columns) > 1 for key, columns in array_columns.items() if key != "counts") > 1:
        raise ValueError(
            f"The arrays {list(array_columns)} in {path} may be trajectories or features. Save one "
            "array of shape (n_frames, n_features) in a file for each trajectory."
        )
    if feature_names is not None:
        find_column_indices(list(table.columns), feature_names)
    with _wrap_table_errors(f"the table {path}"):
        if feature_names is None:
            # Here, columns named a and b are features.
            count_columns = next(iter_count_columns(table, None), ())
            outcome_columns: set[str | None] = {name for name in count_columns if len(name) > 1}
            feature_names, _ = _choose_feature_columns(table, outcome_columns, None)
        return np.column_stack([parse_numeric_column(table, name) for name in feature_names]), [
            *feature_names
        ]


def _read_file(
    path: Path,
    array_names: Sequence[str],
    names: Names | None,
    sheet: str | None,
    decimal: str | None,
) -> tuple[pd.DataFrame, dict[str, list[str]]]:
    if path.suffix.lower() == ".npz":
        return read_arrays(path, array_names)
    return read_dataframe(
        path, names=names, sheet=sheet, decimal=decimal, known_names=HEADER_KEYS
    ), {}


@contextmanager
def _wrap_table_errors(description: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot read {description}: {error}") from error


def _find_column(table: pd.DataFrame, name: str) -> str:
    if name in table:
        return name
    key = normalize_column_name(name)
    matches = [column for column in table if normalize_column_name(column) == key]
    if len(matches) != 1:
        raise ValueError(f"it has no column {name!r}. Choose from {list(table)[:40]}.")
    return matches[0]


def _choose_feature_columns(
    table: pd.DataFrame, reserved_columns: set[str | None], counts: np.ndarray | None
) -> tuple[list[str], list[str]]:
    """Return the feature columns, and a note on the excluded columns."""
    copy_detector = None if counts is None else OutcomeCopyDetector(counts)
    columns_by_reason = defaultdict(list)
    for name in table:
        if name not in reserved_columns:
            columns_by_reason[get_exclusion_reason(table, name, copy_detector)].append(name)
    feature_names = columns_by_reason.pop(None, [])
    exclusions = "; ".join(
        f"{', '.join(names)} ({reason})" for reason, names in columns_by_reason.items()
    )
    if not feature_names:
        raise ValueError(
            f"it has no feature columns{f', only {exclusions}' if exclusions else ''}. Add columns "
            "that describe each configuration, or name them with features= (--feature)."
        )
    return feature_names, [f"Columns not used as features: {exclusions}."] if exclusions else []


def _reject_summary_row(table: pd.DataFrame, counts: np.ndarray) -> None:
    """Raise ValueError if one of the last rows has the sum or the mean of the preceding counts."""
    for row in range(max(len(counts) - 3, _MIN_ROWS_FOR_TOTAL), len(counts)):
        preceding, total = counts[:row], counts[row].sum()
        is_sum = total == preceding.sum() > preceding.sum(axis=1).max()
        is_mean = np.any(counts[row] % 1) and not np.any(preceding % 1)
        if is_sum or (is_mean and np.allclose(counts[row], preceding.mean(axis=0), atol=0.051)):
            raise ValueError(
                f"{format_row_location(table, row)} holds the {'total' if is_sum else 'mean'} of "
                "the shots in the rows above it. Remove that row."
            )


def _build_data(
    table: pd.DataFrame,
    feature_names: list[str],
    outcomes: Outcomes,
    block_name: str | None,
    has_pairs: bool | None,
    notes: list[str],
) -> CommittorData:
    x = np.stack([parse_numeric_column(table, name) for name in feature_names], axis=1)
    blocks = np.zeros(len(x), int)
    if block_name is not None:
        blocks = pd.factorize(table[block_name], use_na_sentinel=False)[0]
        notes.append(f"Rows with the same {block_name} are held out together.")
    if lines := table.attrs.get("summary_lines"):
        notes.append(f"Lines that summarize the table are not used: {', '.join(map(str, lines))}.")
    if (state_count := len(outcomes.state_names)) > 2:
        notes.append(f"The outcomes in {', '.join(outcomes.columns)} are of {state_count} states.")
    groups = np.arange(len(x))
    if outcomes.has_row_per_shot:
        configurations = pd.factorize(np.array([hash(row.tobytes()) for row in x]))[0]
        groups = pd.factorize(configurations * (blocks.max() + 1) + blocks)[0]
    first_rows = np.unique(groups, return_index=True)[1]

    def sum_groups(values: np.ndarray) -> np.ndarray:
        sums = np.zeros_like(values[first_rows])
        np.add.at(sums, groups, values)
        return sums

    return CommittorData(
        x[first_rows],
        sum_groups(outcomes.counts),
        feature_names,
        None if block_name is None else blocks[first_rows],
        state_names=outcomes.state_names,
        uncommitted=sum_groups(outcomes.uncommitted),
        pairs=has_pairs
        if outcomes.pairs is None or has_pairs is False
        else sum_groups(outcomes.pairs),
        notes=notes,
    )
