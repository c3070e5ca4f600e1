"""Precomputed values as a CV, looked up by frame coordinates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ops_committor_xai.cvs.columns import Column, as_columns
from ops_committor_xai.cvs.descriptor import DescriptorCV
from ops_committor_xai.cvs.library import make_numbered_names
from ops_committor_xai.frames.frames import Frames, FramesLike, iter_chunks
from ops_committor_xai.utils.exceptions import IncompatibleDataError


class TableCV(DescriptorCV):
    """A table of precomputed values with one row per frame, looked up by coordinates.

    It accepts those frames in any order and any container, and raises `IncompatibleDataError` for
    any other frame.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    frames : FramesLike or Iterator[Frames]
        The frames that the rows belong to, or an iterator over chunks of them.
    values : ArrayLike or pandas.DataFrame
        Values of shape (n_frames,) or (n_frames, n_columns).
    names : Iterable[str or Column], optional
        Column names. By default, those of the DataFrame, or else ``name`` with an index.

    Raises
    ------
    IncompatibleDataError
        If the numbers of rows and frames differ or are zero.

    Examples
    --------
    >>> cv = ocx.TableCV("energy", trajectory, energies)
    """

    def __init__(
        self,
        name: str,
        frames: FramesLike | Iterator[Frames],
        values: ArrayLike | pd.DataFrame,
        names: Iterable[str | Column] | None = None,
    ) -> None:
        chunks = frames if isinstance(frames, Iterator) else iter_chunks(frames)
        keys = [key for chunk in chunks for key in chunk.compute_fingerprints()]
        table = np.asarray(values, dtype=float)
        if len(table) != len(keys) or not keys:
            raise IncompatibleDataError(
                f"The table {name!r} has {len(table)} rows for {len(keys)} frames. Pass one row "
                "per frame, in frame order."
            )
        table = table.reshape(len(keys), -1)
        if names is None:
            names = getattr(values, "columns", make_numbered_names(name, table.shape[1]))
        super().__init__(name, None, as_columns(names), table.T.tolist(), frames=keys)

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self.parameters["frames"])}

    @cached_property
    def _table(self) -> np.ndarray:
        return np.array(self.terms, dtype=float).T

    def _compute(self, frames: Frames) -> np.ndarray:
        try:
            return self._table[[self._rows[key] for key in frames.compute_fingerprints()]]
        except KeyError:
            raise IncompatibleDataError(
                f"The table {self.name!r} holds values for {len(self._rows)} frames, which do not "
                "include a requested frame. Create a table for these frames, with exactly their "
                "coordinates. A saved model accepts it through cvs=."
            ) from None
