"""Class labels that are given explicitly, in a sequence or a table."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ops_committor_xai.io.tables.cells import read_dataframe
from ops_committor_xai.io.tables.layout import normalize_column_name
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.types import FilePath

_LABEL_COLUMNS = {"label", "labels", "class", "classes", "state", "states"}

type FrameValues = ArrayLike | pd.Categorical | Sequence[object]
"""One value per frame, in one sequence or in one sequence per trajectory."""


def convert_explicit_labels(
    labels: FrameValues | FilePath, lengths: np.ndarray, stride: int
) -> pd.Categorical:
    """Convert labels to one category per frame. None and NaN mark unlabeled frames."""
    if isinstance(labels, str | os.PathLike):
        labels = read_labels(labels)
    if not np.iterable(labels):
        raise TypeError(
            "labels must be one label per frame, Thresholds, a list of OPS volumes or a TS-DAR "
            f"model, got {type(labels).__name__}."
        )
    return pd.Categorical(align_with_frames(labels, lengths, stride, "labels"))


def align_with_frames(
    values: Any, lengths: np.ndarray, stride: int, parameter_name: str
) -> pd.Series:
    """Return one value per used frame, from values listed before or after the stride."""
    if isinstance(values, list | tuple) and len(values) == len(lengths) and np.ndim(values[0]):
        parts = zip(values, lengths[:, None], strict=True)
        return pd.concat(
            [align_with_frames(*part, stride, parameter_name) for part in parts], ignore_index=True
        )
    if np.ndim(values) != 1:
        raise ValueError(
            f"{parameter_name} must have one value per frame, got shape {np.shape(values)}."
        )
    series = pd.Series(values)
    if len(series) != lengths.sum() and len(lengths) == 1 and len(series[::stride]) == lengths[0]:
        return series[::stride]
    if len(series) != lengths.sum():
        raise IncompatibleDataError(
            f"There are {len(series)} {parameter_name} for {lengths.sum()} frames. "
            "Pass one per frame"
            + (f" that remains with stride={stride} (--stride)." if stride > 1 else ".")
        )
    return series


def read_labels(path: FilePath) -> list[str | None]:
    """Read a table's only column, or the column named label, class or state."""
    table = read_dataframe(path, text=True, known_names=_LABEL_COLUMNS)
    label_columns = [name for name in table if normalize_column_name(name) in _LABEL_COLUMNS]
    if len(label_columns) != 1 and table.shape[1] != 1:
        raise ValueError(
            f"The label column of {path} is ambiguous: the columns are {list(table)}. Name "
            "exactly one of them 'label'."
        )
    name = (label_columns or list(table))[0]
    # Without a header, the first label is parsed as one. It is a label if it recurs.
    header_labels = [name] if not label_columns and table[name].eq(name).any() else []
    cells = [re.sub(r"^(-?\d+)\.0+$", r"\1", cell) for cell in (*header_labels, *table[name])]
    # Labels are case-insensitive, and a class takes its most frequent spelling.
    spelling = {cell.casefold(): cell for cell, _ in reversed(Counter(cells).most_common())}
    return [spelling[cell.casefold()] or None for cell in cells]
