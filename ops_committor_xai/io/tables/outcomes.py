"""The outcomes in a table: counts, a fraction with a number of shots, or one label per shot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase

import numpy as np
import pandas as pd

from ops_committor_xai.io.tables.cells import format_row_location, parse_numeric_column
from ops_committor_xai.io.tables.layout import normalize_column_name
from ops_committor_xai.utils.text_formatting import format_list

_COUNT_PREFIXES = ("n", "num", "count", "counts", "shots", "nshots", "nto", "to", "")
_FRACTIONS = ("pb", "committor", "fraction", "fractionb", "pbobserved", "phat")
_TOTALS = ("nshots", "shots", "numshots", "numberofshots", "ntotal", "total", "trials", "ntrials")
_LABELS = ("outcome", "label", "state", "result", "endstate", "finalstate", "shotresult")
_PAIR_LABELS = [
    tuple(pattern.format(direction) for direction in directions)
    for directions in (("forward", "backward"), ("fwd", "bwd"), ("fw", "bw"))
    for pattern in ("{}", "outcome{}", "{}outcome", "{}state")
]
_UNCOMMITTED = (
    "uncommitted",
    "none",
    "unfinished",
    "undecided",
    "inconclusive",
    "timeout",
    "failed",
)
_UNCOMMITTED_COLUMNS = (*_UNCOMMITTED, *(f"n{key}" for key in _UNCOMMITTED))
_UNCOMMITTED_LABELS = (*_UNCOMMITTED, "fail", "error", "crashed", "unknown", "incomplete", "capped")
_BINARY_LABELS = (("0", "1"), ("-1", "1"), ("false", "true"), ("reactant", "product"), ("a", "b"))
_MAX_STATES = 26
_FRACTION_TOLERANCE = 0.00501
"""The rounding error of a fraction that was written with two decimals."""

OUTCOME_KEYS = frozenset((*_FRACTIONS, *_TOTALS, *_LABELS, *_UNCOMMITTED_COLUMNS, "pa"))
"""Normalized names of columns that describe the outcome, and are never default features."""

HEADER_KEYS = frozenset((*_FRACTIONS, *_LABELS, "nb", "time"))
"""Normalized names that identify a line as the header."""


@dataclass(frozen=True)
class Outcomes:
    """Each row's counts, and the columns that they were read from."""

    counts: np.ndarray
    uncommitted: np.ndarray
    state_names: Sequence[str]
    columns: Sequence[str]
    has_row_per_shot: bool = False
    pairs: np.ndarray | None = None


def read_outcomes(
    table: pd.DataFrame,
    counts: Sequence[str] | None,
    fraction: str | None,
    shots: str | int | None,
    labels: Sequence[str] | None,
    states: Sequence[str] | None,
) -> Outcomes:
    """Read the outcomes from the columns that are named, or else from those with standard names."""
    if sum(choice is not None for choice in (counts, fraction, labels)) > 1:
        raise ValueError(
            "pass only one of counts=, fraction= and label= (--counts, --fraction, --label)."
        )
    if counts is not None:
        return _read_count_outcomes(table, counts, states)
    if fraction is not None:
        return _read_fraction_outcomes(table, fraction, shots, states)
    if labels is not None:
        return _read_label_outcomes(table, labels, states)

    first, *others = _read_standard_forms(table, shots, states)
    for other in others:
        if not _have_equal_fractions(first, other):
            raise ValueError(
                f"both {list(first.columns)} and {list(other.columns)} could be the outcomes, and "
                "they disagree, so the table is ambiguous. Choose with counts=, fraction= or "
                "label= (--counts, --fraction, --label)."
            )
    return first


def _read_standard_forms(
    table: pd.DataFrame, shots: str | int | None, states: Sequence[str] | None
) -> list[Outcomes]:
    """Read every complete form of outcome that has standard column names."""
    count_columns = list(iter_count_columns(table, states))
    fraction = _find_unique_column(table, _FRACTIONS, "fraction")
    label = _find_unique_column(table, _LABELS, "label")
    keys = {normalize_column_name(name): name for name in table}
    forms = [
        _read_label_outcomes(table, [keys[key] for key in pair], states)
        for pair in _PAIR_LABELS
        if all(key in keys and table[keys[key]].nunique() <= 6 for key in pair)
    ]
    if forms or fraction or label:  # Names such as a and b are counts only as a last resort.
        count_columns = [columns for columns in count_columns if len(columns[0]) > 1]
    forms += [_read_count_outcomes(table, columns, states) for columns in count_columns]
    if fraction and (shots or keys.keys() & _TOTALS or not (forms or label)):
        forms.append(_read_fraction_outcomes(table, fraction, shots, states))
    if label and not forms:
        return [_read_label_outcomes(table, [label], states)]
    if label:
        # Beside another form, labels that name none of its states describe something else.
        with suppress(ValueError):
            outcomes = _read_label_outcomes(table, [label], states)
            if keys.get("outcome") == label or set(outcomes.state_names) <= {*forms[0].state_names}:
                forms.append(outcomes)
    if not forms:
        column_list = format_list([repr(name) for name in table], 12)
        raise ValueError(
            f"no columns hold the outcomes among {column_list}. Name them n_A and n_B (whole "
            "numbers), or p_B and n_shots, or outcome; or name them with counts=, fraction= and "
            "shots=, or label= (--counts, --fraction, --shots, --label)."
        )
    return forms


def _have_equal_fractions(first: Outcomes, second: Outcomes) -> bool:
    if first.counts.shape != second.counts.shape:
        return False
    has_shots = first.counts.any(axis=1) & second.counts.any(axis=1)
    p, q = (
        x.counts[has_shots] / x.counts[has_shots].sum(1, keepdims=True) for x in (first, second)
    )
    return np.allclose(p, q, rtol=0, atol=_FRACTION_TOLERANCE)


def _find_unique_column(table: pd.DataFrame, keys: Sequence[str], option: str) -> str | None:
    matches = [name for name in table if normalize_column_name(name) in keys]
    if len(matches) > 1:
        raise ValueError(f"{matches} are ambiguous. Choose one with {option}= (--{option}).")
    return matches[0] if matches else None


def iter_count_columns(table: pd.DataFrame, states: Sequence[str] | None) -> Iterator[list[str]]:
    """Yield each set of columns with standard names for counts, such as ``n_A`` and ``n_B``."""
    suffix_lists = [list(map(normalize_column_name, states or ())), list(ascii_lowercase)]
    names_by_key = defaultdict(list)
    for name in table:
        names_by_key[normalize_column_name(name)].append(name)

    def find_candidates(key: str) -> list[str]:
        # A coordination number may be named N_A. A few invalid cells are reported later.
        columns = {name: pd.to_numeric(table[name], "coerce") for name in names_by_key[key]}
        return [name for name, x in columns.items() if (x.astype(float) % 1 > 0).mean() < 0.25]

    for prefix in _COUNT_PREFIXES:
        for suffixes in filter(None, suffix_lists):
            sets = [[name] for name in find_candidates(prefix + suffixes[0])]
            for matches in sets:
                for suffix in suffixes[1:]:
                    candidates = find_candidates(prefix + suffix)
                    if len(candidates) > 1 or (len(matches) > 1 and suffixes is suffix_lists[1]):
                        # N_B beside n_A and n_B counts bridging waters, not shots.
                        candidates = [name for name in candidates if name[0] == matches[0][0]]
                    if len(candidates) != 1:
                        break
                    matches += candidates
            min_count = len(suffixes) if suffixes is suffix_lists[0] else 2
            if sets := [matches for matches in sets if len(matches) >= min_count]:
                yield from sets
                break


def _parse_shot_counts(table: pd.DataFrame, column: str) -> np.ndarray:
    values = parse_numeric_column(table, column)
    if (values < 0).any():
        location = format_row_location(table, int(np.argmax(values < 0)))
        raise ValueError(
            f"column {column!r} is negative in {location}, but must count shots. Correct it, or "
            "name the right columns with counts= (--counts)."
        )
    return values


def _read_uncommitted(table: pd.DataFrame) -> np.ndarray:
    columns = [name for name in table if normalize_column_name(name) in _UNCOMMITTED_COLUMNS]
    counts = (_parse_shot_counts(table, column).astype(int) for column in columns)
    return sum(counts, np.zeros(len(table), int))


def _read_count_outcomes(
    table: pd.DataFrame, columns: Sequence[str], states: Sequence[str] | None
) -> Outcomes:
    counts = np.stack([_parse_shot_counts(table, column) for column in columns], axis=1)
    stems = [name[2:] for name in columns if name[:2].casefold() == "n_"]
    letters = list(ascii_uppercase[: len(columns)])
    names = [stem.upper() if len(stem) == 1 else stem for stem in stems]
    names = names if len(set(names)) == len(columns) else letters
    if states is not None and sorted(states) == sorted(names):
        counts = counts[:, [names.index(state) for state in states]]
    return Outcomes(counts, _read_uncommitted(table), states or names, columns)


def _read_fraction_outcomes(
    table: pd.DataFrame, column: str, shots: str | int | None, states: Sequence[str] | None
) -> Outcomes:
    p = parse_numeric_column(table, column)
    if (is_invalid := (p < 0) | (p > 1)).any():
        row = int(np.argmax(is_invalid))
        raise ValueError(
            f"column {column!r} is {p[row]:g} in {format_row_location(table, row)}, but a fraction "
            "must be between 0 and 1. If it is a percentage, divide it by 100."
        )
    if shots is None:
        shots = _find_unique_column(table, _TOTALS, "shots") or _find_unique_column(
            table, ("n",), "shots"
        )
    if shots is None:
        raise ValueError(
            f"column {column!r} is a fraction, but of how many shots? Add a column n_shots, or "
            "pass a number or a column name with shots= (--shots)."
        )
    total = _parse_shot_counts(table, shots) if isinstance(shots, str) else np.full(len(p), shots)
    b_counts = p * total
    # A fraction such as 0.33 of 3 shots was rounded when it was written.
    if (np.abs(b_counts - b_counts.round()) <= _FRACTION_TOLERANCE * total).all():
        b_counts = b_counts.round()
    counts = np.stack([total - b_counts, b_counts], axis=1)
    if states is not None and list(states) == ["B", "A"]:
        counts = counts[:, ::-1]
    columns = [column, shots] if isinstance(shots, str) else [column]
    return Outcomes(counts, _read_uncommitted(table), states or ["A", "B"], columns)


def _read_label_outcomes(
    table: pd.DataFrame, columns: Sequence[str], states: Sequence[str] | None
) -> Outcomes:
    """Read one label per row, or two for the forward and backward halves of a shot."""
    if len(columns) > 2:
        raise ValueError(f"label= (--label) takes one column or two, got {list(columns)}.")
    cells = pd.concat([table[column] for column in columns])

    def describe_cell(is_selected: np.ndarray) -> str:
        column, row = divmod(int(is_selected.argmax()), len(table))
        cell = table[columns[column]].iloc[row]
        content = "is empty" if pd.isna(cell) or cell == "" else f"holds {str(cell)!r}"
        return f"column {columns[column]!r} {content} in {format_row_location(table, row)}"

    if (is_empty := (cells.isna() | cells.eq("")).to_numpy()).any():
        raise ValueError(
            f"{describe_cell(is_empty)}. Name the state that the shot ended in, or write "
            "'uncommitted'."
        )
    cells = cells.reset_index(drop=True)
    labels = cells.astype(str).str.removesuffix(".0")
    keys = labels.str.casefold()
    uncommitted = keys.isin(_UNCOMMITTED_LABELS).to_numpy()
    spellings = labels[~uncommitted].groupby(keys[~uncommitted]).first().to_dict()
    if states is not None:
        order, names = [state.casefold() for state in states], list(states)
    elif pair := next((pair for pair in _BINARY_LABELS if spellings.keys() <= set(pair)), None):
        order, names = list(pair), ["A", "B"]
    else:
        order, names = list(spellings), list(spellings.values())
        is_suspect = keys.map(keys.value_counts()).eq(1)
        if pair := next((pair for pair in _BINARY_LABELS if spellings.keys() > set(pair)), None):
            is_suspect |= ~keys.isin(pair) & (keys.str.len() > 1)  # Such as: A, B, stuck.
        is_suspect = is_suspect.to_numpy() & ~uncommitted
        if len(order) > _MAX_STATES or (len(order) > 2 and is_suspect.any()):
            raise ValueError(
                f"there are {len(order)} different labels, and {describe_cell(is_suspect)}. "
                "Correct typos, write 'uncommitted', or list the states with states= (--state)."
            )
    halves = np.stack([(keys == key).to_numpy() for key in order], axis=1).astype(float)
    if (is_unknown := ~halves.any(axis=1) & ~uncommitted).any():
        raise ValueError(
            f"{describe_cell(is_unknown)}, which is none of the states {names}. Correct it, or add "
            "it to states= (--state)."
        )
    halves = halves.reshape(len(columns), len(table), -1)
    pairs = halves[0, :, :, None] * halves[1, :, None] if len(columns) == 2 else None
    uncommitted_counts = uncommitted.reshape(len(columns), -1).sum(axis=0)
    return Outcomes(halves.sum(axis=0), uncommitted_counts, names, columns, True, pairs)
