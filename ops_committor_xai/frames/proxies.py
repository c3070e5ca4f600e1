"""Bulk reading of snapshots that an open netCDF storage has not loaded.

OPS loads a snapshot in a dozen calls into netCDF. This reads each field of all of them at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import openpathsampling as paths
from openpathsampling.netcdfplus import LoaderProxy


def read_proxies(
    snapshots: Sequence[paths.BaseSnapshot],
) -> tuple[np.ndarray, np.ndarray, paths.engines.DynamicsEngine] | None:
    """Read coordinates, boxes and engine, or return None unless all are in one read-only table."""
    if any(type(snapshot) is not LoaderProxy for snapshot in snapshots):
        return None
    storage = snapshots[0]._store.storage
    # A storage that is being written has its latest snapshots in memory, in double precision.
    if storage.mode != "r" or not storage.isopen():
        return None
    snapshot_store = storage.snapshots
    indices = [snapshot_store.index.get(snapshot.__uuid__, -2) // 2 for snapshot in snapshots]
    tables = (
        store
        for store in snapshot_store.store_snapshot_list
        if all(index in store.index for index in indices)
    )
    if (table := next(tables, None)) is None:
        return None
    rows = [table.index[index] for index in indices]
    engine = table.vars["engine"][rows[0]]
    if "statics" in table.vars:
        containers = _read_rows(table.vars["statics"], rows)
        table = table.vars["statics"].store
        rows = [table.index.get(container.__uuid__, -1) for container in containers]
    coordinates = table.variables["coordinates"] if "coordinates" in table.vars else None
    if coordinates is None or min(rows) < 0 or getattr(coordinates, "unit", "nm") != "nm":
        return None
    xyz = np.array(_read_rows(coordinates, rows))
    if "box_vectors" not in table.vars:
        return xyz, np.zeros((len(xyz), 3, 3)), engine
    return xyz, np.array(_read_rows(table.variables["box_vectors"], rows)), engine


def _read_rows(variable: Any, rows: list[int]) -> list[Any]:
    unique_rows, order = np.unique(rows, return_inverse=True)
    values = variable[unique_rows]
    return [values[k] for k in order]
