"""Which columns of a table are features, and which only index the rows or repeat the outcome."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd

from ops_committor_xai.io.tables.cells import parse_numeric_column
from ops_committor_xai.io.tables.layout import normalize_column_name
from ops_committor_xai.io.tables.outcomes import OUTCOME_KEYS

_SUFFIX = r"(id|idx|index|no|nr|num|number)?"
_BLOCK = re.compile(rf"(blocks?|(source)?path|traj(ectory)?){_SUFFIX}")
_BOOKKEEPING = re.compile(
    r"(i|id|idx|index|no|nr|unnamed\d*|level0|t|(sim|md)?time(stamp)?|(t|time)(fs|ps|ns|us|s)"
    r"|date|row|(shooting)?(frame|point|index)|(mc|md|time)?step|cycle|iteration|snapshot|sample|shot"
    rf"|conf(ig(uration)?)?|pair|seed|run|replica|walker|(path|shot)length|nframes){_SUFFIX}"
)
_BIAS = re.compile(r".*[._](r?bias|work|cntr|kappa)|.*\.(rct|zed|neff|nker|force2|acc|deltaF\w*)")
"""The components of PLUMED's biases. Many grow with time."""
_NUMERAL = r"(?!\d+[-/:]\d|\d+\.\d+\.\d{4})[-+(]?[.,]?\d[^a-df-zA-DF-Z_]*$"
"""Matches a number in any notation, but not a date, a time of day, a file name or a remark."""
_COPY_CORRELATION = 0.9999
_MIN_BLOCKS = 10
_MIN_ROWS_FOR_DETECTION = 8


def find_block_column(table: pd.DataFrame) -> str | None:
    """Find a column of path or block labels with enough distinct values to split the data."""
    candidates = (name for name in table if _BLOCK.fullmatch(normalize_column_name(name)))
    return next((name for name in candidates if table[name].nunique() >= _MIN_BLOCKS), None)


def is_bias_component(name: str) -> bool:
    """Return whether a column describes a PLUMED bias, rather than the configuration."""
    return _BIAS.fullmatch(name) is not None


def get_exclusion_reason(
    table: pd.DataFrame, name: str, is_outcome_copy: OutcomeCopyDetector | None
) -> str | None:
    """Return why a column is excluded from the default features, or None if it is not."""
    key = normalize_column_name(name)
    if _BOOKKEEPING.fullmatch(key) or _BLOCK.fullmatch(key) or not key:
        # T is a temperature, where t is a time.
        is_temperature = name.startswith("T") and key == "t" and table[name].duplicated().any()
        if not is_temperature:
            return "bookkeeping"
    if name == "column 1" == table.columns[0] and "column 2" not in table:
        return "bookkeeping"  # pandas and R write their index without a name.
    if is_bias_component(name):
        return "a bias"
    if key in OUTCOME_KEYS:
        return "describes the outcome"
    cells = table[name]
    if pd.isna(cells.to_numpy()).all():
        return "empty"
    # Numbers in an unsupported format must raise an error below, not be excluded silently.
    is_numeric = pd.api.types.is_numeric_dtype(cells)
    if not is_numeric and cells.dropna().astype(str).str.match(_NUMERAL).mean() < 0.5:
        return "text"
    values = parse_numeric_column(table, name)
    if len(values) < _MIN_ROWS_FOR_DETECTION or np.ptp(values) == 0:
        return None
    if values[0] in (0, 1) and (np.diff(values) == 1).all():
        return "bookkeeping"
    return "a copy of the outcome" if is_outcome_copy and is_outcome_copy(values) else None


class OutcomeCopyDetector:
    """Detects columns that repeat the counts, their fractions, their difference or their total."""

    def __init__(self, counts: np.ndarray) -> None:
        total = counts.sum(axis=1)
        self._has_shots = total > 0
        counts, total = counts[self._has_shots], total[self._has_shots]
        self._outcome_vectors, self._first_equal_rows = [], []
        for outcome in (*counts.T, *(counts.T / total), counts[:, -1] - counts[:, 0], total):
            levels, first_rows, level_indices = np.unique(
                outcome, return_index=True, return_inverse=True
            )
            if len(levels) > 1:
                self._outcome_vectors.append(_compute_unit_vector(outcome))
                if outcome is not total and 2 * len(levels) <= len(outcome):
                    self._first_equal_rows.append(first_rows[level_indices])

    def __call__(self, values: np.ndarray) -> bool:
        values = values[self._has_shots]
        if not self._outcome_vectors or np.ptp(values) == 0:
            return False
        unit_vector = _compute_unit_vector(values)
        # Any other function of the outcome, such as its logit, repeats wherever the outcome does.
        return any(
            abs(unit_vector @ vector) > _COPY_CORRELATION for vector in self._outcome_vectors
        ) or any((values == values[rows]).all() for rows in self._first_equal_rows)


def _compute_unit_vector(values: np.ndarray) -> np.ndarray:
    """Center and normalize ``values``, so that a dot product is a correlation coefficient."""
    centered = values - values.mean()
    return centered / np.linalg.norm(centered)
