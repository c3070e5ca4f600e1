"""A PLUMED COLVAR table as a CV."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ops_committor_xai.cvs.table import TableCV
from ops_committor_xai.frames.composition import TopologyLike
from ops_committor_xai.frames.frames import FramesLike
from ops_committor_xai.io.tables.cells import parse_numeric_column, read_dataframe
from ops_committor_xai.io.tables.layout import normalize_column_name
from ops_committor_xai.io.tables.roles import is_bias_component
from ops_committor_xai.io.trajectory_files import iter_frames
from ops_committor_xai.utils.sequences import ensure_list
from ops_committor_xai.utils.types import FilePath


def read_colvar(
    path: FilePath,
    frames: FilePath | FramesLike,
    *,
    fields: Sequence[str] | None = None,
    name: str | None = None,
    top: TopologyLike | None = None,
    stride: int = 1,
) -> TableCV:
    """Read a PLUMED COLVAR file, or any other table, as a CV on the frames that it describes.

    Parameters
    ----------
    path : path
        The table file.
    frames : FramesLike or path
        One frame per row, in order: the trajectory that ``plumed driver`` processed.
    fields : sequence of str, optional
        The columns. By default, all except the time and PLUMED's biases, such as ``metad.bias``.
    name : str, optional
        The name of the CV. By default, the file name.
    top : path or topology, optional
        The topology, for a trajectory file that stores none.
    stride : int
        The number of rows per frame, where PLUMED printed more often than frames were saved.

    Returns
    -------
    TableCV

    Raises
    ------
    ValueError
        If a field is missing or not numeric, or the numbers of rows and frames differ.

    Examples
    --------
    >>> cv = ocx.read_colvar("COLVAR", "run.xtc", fields=["d1", "cn.mean"], top="system.pdb")
    """
    if stride < 1:
        raise ValueError(f"stride, the number of rows per frame, must be at least 1, got {stride}.")
    table = read_dataframe(path)[::stride]
    column_names = list(map(str, table.columns))
    if fields is None:
        fields = [field for field in column_names if not _is_bookkeeping(field)]
    fields = ensure_list(fields)
    if not fields or not set(fields) <= set(column_names):
        raise ValueError(f"{path} has the fields {column_names}. Choose with fields=.")
    try:
        values = np.column_stack([parse_numeric_column(table, field) for field in fields])
        return TableCV(name or Path(path).name, iter_frames(frames, top), values, fields)
    except ValueError as error:
        raise ValueError(f"Cannot use {path} as a CV: {error}") from error


def _is_bookkeeping(field: str) -> bool:
    return is_bias_component(field) or normalize_column_name(field) in ("time", "step", "frame")
