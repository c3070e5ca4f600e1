"""Feature values with the outcomes of the shots from each configuration."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import IntEnum
from functools import cached_property
from string import ascii_uppercase
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ops_committor_xai.cvs.columns import Column, as_columns
from ops_committor_xai.cvs.features import Features
from ops_committor_xai.data.blocks import find_blocks
from ops_committor_xai.data.state_samples import StateSamples, concatenate_state_samples
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.text_formatting import format_list

ROW_ARRAYS = ("x", "counts", "blocks", "uncommitted", "pairs")
"""The keywords and attributes of `CommittorData` that have an entry for each row."""


class Pairing(IntEnum):
    """What is known about which shots of a row are halves of one two-way shot."""

    KNOWN = 0
    """``CommittorData.pairs`` has all of the row's pairs."""
    UNDECLARED = 1
    """The shots may be independent or paired."""
    UNMATCHED = 2
    """The shots are paired, but the counts do not show which outcomes belong together."""


class CommittorData(DisplayMixin):
    """Features and outcome counts, with one row per configuration.

    Parameters
    ----------
    x : array_like or DataFrame, shape (rows, columns)
        Feature values. A DataFrame supplies the default ``names``.
    counts : array_like, shape (rows, states)
        The number of shots that ended in each state: ``(n_A, n_B)`` for two states.
    names : sequence of str or Column, optional
        The column names. By default ``x0``, ``x1`` and so on.
    blocks : array_like, shape (rows,), optional
        Any labels, such as each row's path. Rows of one block stay on one side of a split. By
        default, blocks are found from the correlation between the rows' features.
    state_names : sequence of str, optional
        The state names. By default ``A``, ``B`` and so on.
    features : Features, optional
        The features that computed ``x``. With them, a model trained here can evaluate new frames.
    uncommitted : array_like, shape (rows,), optional
        Shots that entered no state. They are not part of ``counts``.
    pairs : bool or array_like, shape (rows, states, states), optional
        True if the shots are forward and backward halves from one draw of velocities, and False if
        all are independent. An array counts the pairs by their two outcomes; both halves are also
        in ``counts``. If undeclared, two shots of a row count as a pair, and more are tested for
        pairing.
    state_samples : StateSamples, optional
        Features of frames inside the states, where the model must be on the correct side of ½.
    notes : sequence of str
        Caveats on these data, which reports repeat.

    Raises
    ------
    ValueError
        If the shapes disagree, a feature value is not finite, or a count is negative.

    Examples
    --------
    >>> data = ocx.CommittorData([[0.1, 2.0], [0.4, 1.5]], [[9, 1], [3, 7]], names=["r", "phi"])
    >>> data.n_shots
    20
    """

    def __init__(
        self,
        x: ArrayLike,
        counts: ArrayLike,
        names: Iterable[str | Column] | None = None,
        blocks: ArrayLike | None = None,
        *,
        state_names: Sequence[str] | None = None,
        features: Features | None = None,
        uncommitted: ArrayLike | None = None,
        pairs: ArrayLike | bool | None = None,
        state_samples: StateSamples | None = None,
        notes: Iterable[str] = (),
    ) -> None:
        self.x, self.columns = _parse_features(x, names, features)
        row_count = len(self.x)
        self.counts = _as_count_matrix(counts, row_count)
        n_states = self.counts.shape[1]
        self.state_names = tuple(ascii_uppercase[:n_states] if state_names is None else state_names)
        if len(self.state_names) != n_states:
            raise ValueError(
                f"counts has {n_states} columns, but state_names is {list(self.state_names)}. "
                "Pass one name per column."
            )
        if blocks is not None:
            self.blocks = _as_array_of_shape("blocks", blocks, (row_count,))
        self.uncommitted = _as_array_of_shape("uncommitted", uncommitted, (row_count,))
        self.pairs, self.pairing = _parse_pairs(pairs, self.counts, self.uncommitted)
        self.state_samples = state_samples or None
        if state_samples and (
            state_samples.x.shape[1] != len(self.columns)
            or not np.isin(state_samples.labels, range(n_states)).all()
        ):
            raise ValueError(
                f"state_samples has {state_samples.x.shape[1]} columns and the labels "
                f"{np.unique(state_samples.labels).tolist()}, but must have the "
                f"{len(self.columns)} columns of x and labels from 0 to {n_states - 1}."
            )
        self.features = features
        self.notes = tuple(notes)

    @cached_property
    def blocks(self) -> np.ndarray:
        """A label for each row, shared by rows that may be correlated."""
        return find_blocks(self.x)

    @property
    def names(self) -> list[str]:
        """The name of each column of ``x``."""
        return [column.name for column in self.columns]

    @property
    def n_shots(self) -> int:
        """The number of shots that ended in a state."""
        return round(float(self.counts.sum()))

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: int | slice | Sequence[int] | np.ndarray) -> CommittorData:
        """Select rows by an index, a slice, an array of indices or a mask."""
        if isinstance(rows, int | np.integer):
            rows = [rows]
        return self._replace_fields(
            **{name: getattr(self, name)[rows] for name in (*ROW_ARRAYS, "pairing")}
        )

    def select(self, names: Iterable[str], features: Features | None = None) -> CommittorData:
        """Select columns by name.

        Parameters
        ----------
        names : iterable of str
            The columns, in the order of the result.
        features : Features, optional
            The features that compute these columns.

        Returns
        -------
        CommittorData

        Raises
        ------
        IncompatibleDataError
            If a column does not exist.
        """
        names = list(names)
        if names == self.names and features is None:
            return self
        indices = find_column_indices(self.names, names)
        columns = tuple(self.columns[i] for i in indices)
        if features is not None and features.names == names:
            columns = features.columns
        state_x = None if self.state_samples is None else self.state_samples.x[:, indices]
        return self.with_values(self.x[:, indices], columns, features, state_x)

    def with_values(
        self,
        x: ArrayLike,
        names: Iterable[str | Column] | None = None,
        features: Features | None = None,
        state_x: np.ndarray | None = None,
    ) -> CommittorData:
        """Replace the features, and keep the shots and blocks.

        Parameters
        ----------
        x : array_like or DataFrame, shape (rows, columns)
            The new feature values.
        names : iterable of str or Column, optional
            The column names.
        features : Features, optional
            The features that computed ``x``.
        state_x : ndarray, optional
            The new feature values of ``state_samples``, which are otherwise dropped.

        Returns
        -------
        CommittorData

        Raises
        ------
        ValueError
            If ``x`` has another number of rows.
        """
        matrix, columns = _parse_features(x, names, features)
        if len(matrix) != len(self):
            raise ValueError(f"x has {len(matrix)} rows, but these data have {len(self)}.")
        samples = None
        if state_x is not None and self.state_samples is not None:
            samples = StateSamples(state_x, self.state_samples.labels)
        return self._replace_fields(
            x=matrix, columns=columns, features=features, state_samples=samples
        )

    @classmethod
    def concatenate(cls, parts: Sequence[CommittorData]) -> CommittorData:
        """Concatenate data sets, matching columns and states by name. Blocks stay distinct.

        Parameters
        ----------
        parts : sequence of CommittorData
            The data sets. The result has the column and state order of the first.

        Returns
        -------
        CommittorData

        Raises
        ------
        IncompatibleDataError
            If the parts differ in their columns or states.
        """
        first = parts[0]
        if len(parts) == 1:
            return first
        for part in parts:
            if unshared_names := sorted(set(part.names) ^ set(first.names)):
                raise IncompatibleDataError(
                    f"Only some of the sources have the columns {_format_names(unshared_names)}. "
                    "Use the same features for every source."
                )
        parts = [part.select(first.names).with_state_order(first.state_names) for part in parts]
        blocks = [np.unique(part.blocks, return_inverse=True)[1] for part in parts]
        offsets = np.cumsum([0] + [len(part) for part in parts])
        combined = cls(
            np.concatenate([part.x for part in parts]),
            np.concatenate([part.counts for part in parts]),
            next((part.columns for part in parts if part.features is not None), first.columns),
            np.concatenate([block + start for block, start in zip(blocks, offsets, strict=False)]),
            state_names=first.state_names,
            features=next((part.features for part in parts if part.features is not None), None),
            uncommitted=np.concatenate([part.uncommitted for part in parts]),
            pairs=np.concatenate([part.pairs for part in parts]),
            state_samples=concatenate_state_samples([part.state_samples for part in parts]),
            notes=dict.fromkeys(note for part in parts for note in part.notes),
        )
        return combined._replace_fields(pairing=np.concatenate([part.pairing for part in parts]))

    def with_state_order(self, state_names: Sequence[str]) -> CommittorData:
        """Reorder the states.

        Parameters
        ----------
        state_names : sequence of str
            A permutation of the current names. The last of two is B.

        Returns
        -------
        CommittorData

        Raises
        ------
        IncompatibleDataError
            If ``state_names`` names other states.
        """
        if tuple(state_names) == self.state_names:
            return self
        if sorted(state_names) != sorted(self.state_names):
            raise IncompatibleDataError(
                f"These data have the states {list(self.state_names)}, not {list(state_names)}. "
                "Use the same state names in every source."
            )
        order = [self.state_names.index(name) for name in state_names]
        samples = self.state_samples
        return self._replace_fields(
            counts=self.counts[:, order],
            pairs=self.pairs[:, order][:, :, order],
            state_samples=samples and StateSamples(samples.x, np.argsort(order)[samples.labels]),
            state_names=tuple(state_names),
        )

    def select_states(self, state_names: Sequence[str]) -> CommittorData:
        """Keep the shots that ended in some of the states, and the rows that have such shots.

        Parameters
        ----------
        state_names : sequence of str
            Two or more of the states. The last of two is B.

        Returns
        -------
        CommittorData
            Data whose committor is conditional on ending in one of ``state_names``.

        Raises
        ------
        ValueError
            If ``state_names`` are not two or more distinct states of these data.
        """
        if not 2 <= len(state_names) == len(set(state_names) & set(self.state_names)):
            raise ValueError(
                f"state_names={list(state_names)} must be two or more of {list(self.state_names)}."
            )
        count, others = len(state_names), [n for n in self.state_names if n not in state_names]
        data = self.with_state_order([*state_names, *others])
        if (samples := data.state_samples) is not None:
            is_selected = samples.labels < count
            samples = StateSamples(samples.x[is_selected], samples.labels[is_selected])
        selected = data._replace_fields(
            counts=data.counts[:, :count],
            pairs=data.pairs[:, :count, :count],
            state_samples=samples or None,
            state_names=tuple(state_names),
        )
        return selected[selected.counts.any(axis=1)]

    def _replace_fields(self, **changes: Any) -> CommittorData:
        # The blocks of all rows and columns also apply to any subset of them.
        changes = {"blocks": self.blocks, **changes}
        clone = copy.copy(self)
        vars(clone).update(changes)
        return clone

    def to_frame(self) -> pd.DataFrame:
        """Convert the data to a table.

        Returns
        -------
        DataFrame
            The features, followed by a column ``n_<state>`` for each state.
        """
        counts = pd.DataFrame(self.counts, columns=[f"n_{name}" for name in self.state_names])
        return pd.concat([pd.DataFrame(self.x, columns=self.names), counts], axis=1)

    def _get_display_parts(self) -> list[str]:
        totals = zip(self.counts.sum(axis=0), self.state_names, strict=True)
        outcomes = ", ".join(f"{total:,.0f} to {name}" for total, name in totals)
        return [
            f"<CommittorData: {len(self):,} configurations × {len(self.columns):,} features; "
            f"shots: {outcomes}>"
        ]


def find_column_indices(column_names: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the index in ``column_names`` of each of ``names``."""
    indices = {name: index for index, name in enumerate(column_names)}
    if missing_names := [name for name in names if name not in indices]:
        raise IncompatibleDataError(
            f"{len(missing_names)} feature(s) are required that the table lacks, such as "
            f"{missing_names[0]!r}. Its columns are {_format_names(column_names)}. Use the same "
            "features for every source and for the model."
        )
    return [indices[name] for name in names]


def _parse_features(
    x: ArrayLike, names: Iterable[str | Column] | None, features: Features | None
) -> tuple[np.ndarray, tuple[Column, ...]]:
    if names is None:
        names = getattr(x, "columns", None) if features is None else features.columns
    matrix = _as_feature_matrix(x)
    columns = as_columns([f"x{i}" for i in range(matrix.shape[1])] if names is None else names)
    _check_columns(matrix, [column.name for column in columns])
    return matrix, columns


def _parse_pairs(
    pairs: ArrayLike | bool | None, counts: np.ndarray, uncommitted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs by outcome, and the `Pairing` of each row."""
    row_count, state_count = counts.shape
    shots, pairing = counts.sum(axis=1), np.full(row_count, Pairing.KNOWN, dtype=np.int8)
    is_flag = pairs is None or isinstance(pairs, bool | np.bool_)
    shape = (row_count, state_count, state_count)
    matrix = _as_array_of_shape("pairs", None if is_flag else pairs, shape)
    if pairs is None:
        pairing[(shots > 1) & ((shots + uncommitted) % 2 == 0)] = Pairing.UNDECLARED
    elif is_flag and pairs:
        rows = np.flatnonzero((shots == 2) & (uncommitted == 0))
        has_outcome = counts[rows] > 0
        last_states = state_count - 1 - has_outcome[:, ::-1].argmax(axis=1)
        matrix[rows, has_outcome.argmax(axis=1), last_states] = 1
        pairing[shots > 1] = Pairing.UNMATCHED
        pairing[rows] = Pairing.KNOWN
    is_invalid = (matrix.sum(axis=1) + matrix.sum(axis=2) > counts) | (matrix < 0).any(axis=1)
    if len(invalid_rows := np.flatnonzero(is_invalid.any(axis=1))):
        row = invalid_rows[0]
        raise ValueError(
            f"pairs is {matrix[row].tolist()} in row {row}, where counts is "
            f"{counts[row].tolist()}. Both halves of every pair must also be in counts."
        )
    return matrix, pairing


def _as_feature_matrix(x: ArrayLike) -> np.ndarray:
    matrix = np.asarray(x)
    if matrix.dtype not in (np.float32, np.float64):
        try:
            matrix = matrix.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"x must contain only numbers ({error}). Drop text columns."
            ) from error
    if matrix.ndim not in (1, 2):
        raise ValueError(f"x has shape {matrix.shape}. Reshape it to (configurations, features).")
    return matrix[:, None] if matrix.ndim == 1 else matrix


def _check_columns(x: np.ndarray, names: list[str]) -> None:
    if len(names) != x.shape[1]:
        raise ValueError(f"x has {x.shape[1]} columns, but there are {len(names)} names.")
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"Several features are named {_format_names(duplicates)}. Give each a unique name."
        )
    is_invalid = ~np.isfinite(x)
    if is_invalid.any():
        rows = np.flatnonzero(is_invalid.any(axis=1))
        invalid_names = [names[i] for i in np.flatnonzero(is_invalid.any(axis=0))]
        raise ValueError(
            f"The features {_format_names(invalid_names)} are NaN or infinite in {len(rows)} of "
            f"{len(x)} configurations, first in row {rows[0]}. Correct or exclude those features, "
            "or drop those rows."
        )


def _as_count_matrix(counts: ArrayLike, row_count: int) -> np.ndarray:
    matrix = np.asarray(counts, dtype=np.float64)
    if matrix.ndim != 2 or matrix.shape[0] != row_count or matrix.shape[1] < 2:
        raise ValueError(
            f"counts has shape {matrix.shape}, but must have shape ({row_count}, n_states) with "
            "n_states >= 2. For binary outcomes, pass numpy.eye(2)[outcomes]."
        )
    if len(invalid_rows := np.flatnonzero(~(np.isfinite(matrix) & (matrix >= 0)).all(axis=1))):
        raise ValueError(
            f"counts is {matrix[invalid_rows[0]].tolist()} in row {invalid_rows[0]}, but numbers "
            "of shots must be zero or more. Correct or drop that row."
        )
    rounded = np.rint(matrix)
    return rounded.astype(np.int64) if np.allclose(matrix, rounded, rtol=0, atol=1e-6) else matrix


def _as_array_of_shape(name: str, values: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray:
    array = np.zeros(shape, dtype=np.int64) if values is None else np.asarray(values)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but x and counts require {shape}.")
    return array


def _format_names(names: Sequence[str]) -> str:
    return format_list([repr(name) for name in names], 6)
