"""Partitions of a model's columns into groups, families and shells."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from ops_committor_xai.cvs.columns import Column

type Level = str | Mapping[str, str]
"""The name of a grouping level, or a mapping from group names to labels."""

_FIELDS = {"column": "name", "group": "group", "family": "family", "shell": "shell"}


@dataclass(frozen=True, eq=False)
class Grouping:
    """A partition of items, usually a model's columns, into named units.

    Attributes
    ----------
    index : array (items,)
        The index in ``names`` of each item's unit.
    """

    names: tuple[str, ...]
    index: np.ndarray

    @classmethod
    def from_labels(cls, labels: Iterable[str]) -> Grouping:
        """Form one unit per distinct label, in order of first occurrence."""
        index, names = pd.factorize(np.array([str(label) for label in labels], dtype=object))
        return cls(tuple(names), index)

    @classmethod
    def from_columns(cls, columns: Sequence[Column], by: Level) -> Grouping:
        """Group columns by a level or a mapping. A group absent from the mapping is one unit."""
        if isinstance(by, Mapping):
            if unknown_groups := sorted(set(by) - {column.group for column in columns}):
                raise ValueError(
                    f"by= names the group {unknown_groups[0]!r}, which is not in the model. Use "
                    f"the model's group names, such as {columns[0].group!r}."
                )
            return cls.from_labels(by.get(column.group, column.group) for column in columns)
        if by not in _FIELDS:
            raise ValueError(
                f"by={by!r} is unknown. Use one of {[*_FIELDS, 'cluster']}, or a dictionary that "
                "maps group names to labels."
            )
        return cls.from_labels(getattr(column, _FIELDS[by]) for column in columns)

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def members(self) -> list[np.ndarray]:
        """The item indices of each unit."""
        order = np.argsort(self.index, kind="stable")
        return np.split(order, np.cumsum(np.bincount(self.index))[:-1])

    def regroup_units(self, finer: Grouping) -> Grouping:
        """Express this grouping as a partition of the units of ``finer``."""
        return Grouping(self.names, self.index[[items[0] for items in finer.members]])

    def restrict_to_items(self, items: np.ndarray) -> tuple[np.ndarray, Grouping]:
        """Return the indices of the units that contain ``items``, and the grouping of ``items``."""
        units, index = np.unique(self.index[items], return_inverse=True)
        return units, Grouping(tuple(self.names[unit] for unit in units), index)

    def sum_by_unit(self, values: np.ndarray, axis: int = -1) -> np.ndarray:
        """Sum ``values``, which have an entry for each item along ``axis``, over each unit."""
        if self._is_identity:
            return values
        moved = np.moveaxis(values, axis, 0)
        sums = self._matrix @ moved.reshape(len(moved), -1)
        return np.moveaxis(sums.reshape(len(self), *moved.shape[1:]), 0, axis)

    @cached_property
    def _is_identity(self) -> bool:
        return np.array_equal(self.index, np.arange(len(self.index)))

    @cached_property
    def _matrix(self) -> sparse.csr_array:
        items = np.arange(len(self.index))
        return sparse.csr_array((np.ones(len(items), np.float32), (self.index, items)))


def compute_group_values(
    x: np.ndarray, columns: Sequence[Column], units: Grouping, sample: np.ndarray
) -> np.ndarray:
    """Reduce each unit to one value per row, for plotting.

    A single column is unchanged. A sine and cosine give their angle, within π of its circular mean
    over ``sample``. Any other unit is projected on its first principal component in ``sample``.
    """
    values = np.empty((len(x), len(units)))
    for unit, items in enumerate(units.members):
        if len(items) == 1:
            values[:, unit] = x[:, items[0]]
        elif is_dihedral([columns[item] for item in items]):
            phase_weights = [1j if columns[item].kind == "sin_dihedral" else 1 for item in items]
            mean = np.angle(np.mean(sample[:, items] @ phase_weights))
            values[:, unit] = mean + np.angle(x[:, items] @ phase_weights * np.exp(-1j * mean))
        else:
            mean = sample[:, items].mean(axis=0)
            direction = np.linalg.svd(sample[:, items] - mean, full_matrices=False)[2][0]
            values[:, unit] = (x[:, items] - mean) @ direction
    return values


def is_dihedral(columns: Sequence[Column]) -> bool:
    """Return whether ``columns`` are the sine and the cosine of one dihedral."""
    kinds = sorted(column.kind for column in columns)
    return kinds == ["cos_dihedral", "sin_dihedral"] and columns[0].atoms == columns[1].atoms
