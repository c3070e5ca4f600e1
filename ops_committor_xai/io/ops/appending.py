"""Adding a CV to an OPS file without opening it in OPS, which would run the file's code.

The CV goes in as a stock one that holds only values, which stock OPS reads without this package.
Its definition goes where OPS does not look.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
from openpathsampling.netcdfplus import StorableObject

from ops_committor_xai.io.ops.netcdf import DEFINITIONS_GROUP, NetCDFFile
from ops_committor_xai.io.ops.records import format_dashed_uuid
from ops_committor_xai.io.ops.simstore import DEFINITIONS_TABLE

_CHUNK_SIZE = 256


class NetCDFAppender:
    """Adds one CV to a ``.nc`` file: `begin`, then `add` for each batch of values, then `close`."""

    def __init__(self, path: Path, name: str, definition: str) -> None:
        self._dataset = netCDF4.Dataset(path, "a")
        self._dataset.set_auto_maskandscale(False)
        self._file = NetCDFFile(path, self._dataset)
        self._name, self._definition = name, definition
        self._store = f"cv{len(self._dataset['attributes_json'])}"

    def rename_existing(self, new_name: str) -> None:
        """Rename the CV that an earlier appender stored under the same name."""
        names = self._dataset["attributes_name"]
        row = int(np.flatnonzero(names[:] == self._name)[-1])
        record = json.loads(self._dataset["attributes_json"][row])
        names[row] = record["_dict"]["name"] = new_name
        self._dataset["attributes_json"][row] = json.dumps(record)
        names = self._dataset.groups[DEFINITIONS_GROUP]["name"]
        names[int(np.flatnonzero(names[:] == self._name)[-1])] = new_name

    def begin(self, shape: tuple[int, ...]) -> None:
        dataset, store = self._dataset, self._store
        # A cache with its own index: in a complete one, frames that a continued run adds later
        # would read as netCDF's fill value, 1e36.
        cache = {"time_reversible": True, "allow_incomplete": True, "chunksize": _CHUNK_SIZE}
        cache_id = self._append_object("stores", store, "SnapshotValueStore", cache)
        cv = {"name": self._name, "cv_time_reversible": True}
        row = len(dataset["attributes_json"])
        self._append_object("attributes", self._name, "CollectiveVariable", cv)
        dataset["attributes_cache"][row] = cache_id

        axes = [dataset.createDimension(store, None)]
        axes += [dataset.createDimension(f"{store}_value_dim_1", size) for size in shape]
        values = dataset.createVariable(
            f"{store}_value", "f8", axes, chunksizes=(_CHUNK_SIZE, *shape)
        )
        values.var_type = "numpy.float64"
        index = dataset.createVariable(f"{store}_index", "i4", axes[:1], chunksizes=(_CHUNK_SIZE,))
        index.var_type = "index"

        if DEFINITIONS_GROUP not in dataset.groups:
            group = dataset.createGroup(DEFINITIONS_GROUP)
            group.createDimension("cvs", None)
            for field in ("name", "definition"):
                group.createVariable(field, str, ("cvs",))
        group = dataset.groups[DEFINITIONS_GROUP]
        row = len(group["name"])
        group["name"][row], group["definition"][row] = self._name, self._definition

    def _append_object(self, store: str, name: str, cls: str, fields: dict[str, Any]) -> str:
        id = format_dashed_uuid(f"{StorableObject.get_uuid():x}")
        row = len(self._dataset[f"{store}_json"])
        entries = {"json": json.dumps({"_cls": cls, "_dict": fields}), "uuid": id, "name": name}
        for field, value in entries.items():
            self._dataset[f"{store}_{field}"][row] = value
        return id

    def add(self, uuids: Sequence[int], values: np.ndarray) -> None:
        ids = [self._file.format_uuid(uuid) for uuid in uuids]
        snapshot_rows = self._file.find_snapshot_rows(ids)
        if (missing := np.flatnonzero(snapshot_rows < 0)).size:
            # A companion file mentions the campaign's snapshots without holding them.
            end = len(self._dataset["snapshots_uuid"])
            snapshot_rows[missing] = np.arange(end, end + len(missing))
            rows = slice(end, end + len(missing))
            self._dataset["snapshots_uuid"][rows] = np.array(ids, dtype=object)[missing]
            self._dataset["snapshots_store"][rows] = -1
        start = len(self._dataset[f"{self._store}_index"])
        self._dataset[f"{self._store}_index"][start : start + len(ids)] = snapshot_rows
        self._dataset[f"{self._store}_value"][start : start + len(ids)] = values

    def close(self) -> None:
        self._dataset.close()


class SimStoreAppender:
    """Adds one CV to a ``.db`` file: `begin`, then `add` for each batch of values, then `close`."""

    def __init__(self, path: Path, name: str, definition: str) -> None:
        self._connection = sqlite3.connect(path)
        # This is a temporary copy, which is discarded on any failure.
        self._connection.execute("PRAGMA journal_mode = OFF")
        self._name, self._definition = name, definition
        self._id = str(StorableObject.get_uuid())

    def rename_existing(self, new_name: str) -> None:
        """Rename the CV that an earlier appender stored under the same name."""
        execute = self._connection.execute
        for id, text in execute("SELECT uuid, json FROM storable_functions").fetchall():
            if (record := json.loads(text)).get("name") == self._name:
                text = json.dumps(record | {"name": new_name})
                execute("UPDATE storable_functions SET json = ? WHERE uuid = ?", (text, id))
        execute(f"UPDATE {DEFINITIONS_TABLE} SET name = ? WHERE name = ?", (new_name, self._name))

    def begin(self, shape: tuple[int, ...]) -> None:
        execute = self._connection.execute
        cv: dict[str, Any] = {
            **dict.fromkeys(["func", "source", "period_min", "period_max"]),
            "kwargs": {},
            "__class__": "CoordinateFunctionCV",
            "__module__": "openpathsampling.experimental.storage.collective_variables",
            "name": self._name,
        }
        row = execute(
            "INSERT INTO storable_functions (uuid, json) VALUES (?, ?)", (self._id, json.dumps(cv))
        ).lastrowid
        execute(
            'INSERT INTO uuid (uuid, "table", "row") '
            "SELECT ?, idx, ? FROM tables WHERE name = 'storable_functions'",
            (self._id, row),
        )
        kind, column = (f"ndarray.float64({shape[0]})", "BLOB") if shape else ("float", "FLOAT")
        execute(f'CREATE TABLE "{self._id}" (uuid VARCHAR NOT NULL PRIMARY KEY, value {column})')
        execute(
            "CREATE TABLE IF NOT EXISTS sfr_result_types "
            "(uuid VARCHAR NOT NULL PRIMARY KEY, result_type VARCHAR)"
        )
        execute("INSERT INTO sfr_result_types VALUES (?, ?)", (self._id, kind))
        execute(
            f"CREATE TABLE IF NOT EXISTS {DEFINITIONS_TABLE} (name VARCHAR, definition VARCHAR)"
        )
        execute(f"INSERT INTO {DEFINITIONS_TABLE} VALUES (?, ?)", (self._name, self._definition))

    def add(self, uuids: Sequence[int], values: np.ndarray) -> None:
        cells = values.tolist() if values.ndim == 1 else [row.tobytes() for row in values]
        rows = zip(map(str, uuids), cells, strict=True)
        self._connection.executemany(f'INSERT OR IGNORE INTO "{self._id}" VALUES (?, ?)', rows)

    def close(self) -> None:
        with closing(self._connection):
            self._connection.commit()
