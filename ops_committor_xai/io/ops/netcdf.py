"""OPS's netCDF format.

A store is a set of variables ``<store>_<field>`` with a row for each object. A reference is a UUID
of 36 characters, and a list of them is written end to end. One row serves a snapshot and its
reverse, whose UUIDs differ in the last bit.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress, repeat
from pathlib import Path
from typing import Any

import numpy as np

from ops_committor_xai.io.ops.file import CONTAINERS, OpsFile
from ops_committor_xai.io.ops.hdf5 import was_left_open
from ops_committor_xai.io.ops.netcdf_rows import (
    UuidIndex,
    find_unwritten_frames,
    read_rows,
    read_slab,
)
from ops_committor_xai.io.ops.records import Record, decode_netcdf, format_dashed_uuid
from ops_committor_xai.io.ops.tables import Location

DEFINITIONS_GROUP = "ops_committor_xai"
"""The group that holds the definitions of written CVs. OPS does not look into groups."""

_STORES = {
    "cv": "attributes",
    "volume": "volumes",
    "engine": "engines",
    "topology": "topologies",
    "network": "networks",
    "mover": "pathmovers",
}
_DATA_STORES = ("details", "trajectories", "stores")
_BATCH_SIZE = 50_000
_MAX_UNFLUSHED_SNAPSHOTS = 20_000


class NetCDFFile(OpsFile):
    """A ``.nc`` file, from an open dataset. A borrowed one, the user's storage, stays open."""

    def __init__(self, path: Path, dataset: Any, *, borrowed: bool = False) -> None:
        super().__init__(path)
        self._dataset = dataset
        self._borrowed = borrowed
        self._variables = dataset.variables
        self._indices: dict[str, UuidIndex] = {}
        self._records: dict[str, Record] = {}
        self._value_rows: dict[str, np.ndarray] = {}

    def close(self) -> None:
        if not self._borrowed:
            self._dataset.close()

    def parse_uuid(self, id: str) -> int:
        return int(id.replace("-", ""), 16)

    def format_uuid(self, uuid: int) -> str:
        return format_dashed_uuid(f"{uuid:x}")

    def parse_references(self, references: str) -> list[str]:
        if len(references) == 36:
            return [references]
        return [references[start : start + 36] for start in range(0, len(references), 36)]

    def decode_json(self, raw: Any) -> Any:
        return decode_netcdf(raw)

    def parse_reference(self, raw: Any) -> str | None:
        if isinstance(raw, dict) and "_store" in raw:
            return (
                format_dashed_uuid(raw["_hex_uuid"]) if "_hex_uuid" in raw else raw.get("_obj_uuid")
            )
        return None

    def parse_details(self, text: str) -> dict[str, Any]:
        return json.loads(text)["_dict"]

    def read_rows(
        self, table: str, fields: Sequence[str], ids: Sequence[str] | None = None
    ) -> dict[str, tuple[Any, ...]]:
        store = "movechanges" if table == "changes" else table
        if ids is None:
            ids = [
                id or f"row {row}" for row, id in enumerate(self._read_variable(f"{store}_uuid"))
            ]
            rows = np.arange(len(ids))
        else:
            rows = self._get_uuid_index(store).find(ids)
        exists = rows >= 0
        columns = [
            self._read_variable(f"{store}_{field}", rows[exists]).tolist() for field in fields
        ]
        values = zip(*columns, strict=True) if columns else repeat(())
        return dict(zip(compress(ids, exists.tolist()), values, strict=False))

    def get_record(self, id: str | None) -> Record | None:
        if id not in self._records:
            if id not in self._setup_rows:
                return None
            store, row = self._setup_rows[id]
            text = self._read_text(f"{store}_json", row)
            record = decode_netcdf(json.loads(text)) if text else None
            if not isinstance(record, Record):
                return None
            name = (
                self._read_text(f"{store}_name", row) if f"{store}_name" in self._variables else ""
            )
            self._records[id] = replace(record, name=name, uuid=self.parse_uuid(id))
        return self._records[id]

    def get_records(self, kind: str | None = None) -> list[Record]:
        stores = {_STORES[kind], "cvs" if kind == "cv" else ""} if kind else None
        ids = [id for id, (store, _) in self._setup_rows.items() if not stores or store in stores]
        return [record for id in ids if (record := self.get_record(id))]

    @cached_property
    def _setup_rows(self) -> dict[str, tuple[str, int]]:
        stores = [name.removesuffix("_json") for name in self._variables if name.endswith("_json")]
        return {
            id: (store, row)
            for store in stores
            if store not in _DATA_STORES and f"{store}_uuid" in self._variables
            for row, id in enumerate(self._read_variable(f"{store}_uuid").tolist())
            if len(id) == 36
        }

    def iter_snapshot_ids(self) -> Iterator[list[str]]:
        for start in range(0, len(self._snapshot_tables), _BATCH_SIZE):
            yield read_slab(self._variables["snapshots_uuid"], start, start + _BATCH_SIZE).tolist()

    def find_snapshot_rows(self, ids: Sequence[str]) -> np.ndarray:
        """Find each snapshot's row among all snapshots, or -1."""
        return self._get_uuid_index("snapshots").find(ids)

    def find_snapshot_tables(self, ids: Sequence[str]) -> list[str | None]:
        table_indices = np.append(self._snapshot_tables, -1)[self.find_snapshot_rows(ids)]
        names = [*self._table_rows, None]
        return [names[table_index] for table_index in table_indices.tolist()]

    @cached_property
    def _table_rows(self) -> dict[str, np.ndarray]:
        """For each type of snapshot, the row in its table of every snapshot, or -1."""
        tables: dict[str, np.ndarray] = {}
        while f"{(table := f'snapshot{len(tables)}')}_index" in self._variables:
            tables[table] = self._invert_index(f"{table}_index")
        return tables

    @cached_property
    def _snapshot_tables(self) -> np.ndarray:
        table_indices = np.full(len(self._variables["snapshots_uuid"]), -1, dtype=np.int16)
        for table_index, rows in enumerate(self._table_rows.values()):
            table_indices[rows >= 0] = table_index
        if not self._borrowed and was_left_open(self.path):
            table_indices[self._find_incomplete_snapshots()] = -1
        return table_indices

    def _find_incomplete_snapshots(self) -> np.ndarray:
        """Find the latest snapshots that lack coordinates, or a value that OPS always saves."""
        total = len(self._variables["snapshots_uuid"])
        latest = np.arange(max(total - _MAX_UNFLUSHED_SNAPSHOTS, 0), total)
        is_incomplete = np.zeros(len(latest), dtype=bool)
        for cv in self.get_records("cv"):
            variable = self._variables.get(f"{self._get_cache_store(cv)}_value")
            if cv.function and variable is not None and variable.dimensions == ("snapshots",):
                is_incomplete |= read_rows(variable, latest) == variable.get_fill_value()
        for table, table_rows in self._table_rows.items():
            indices = np.flatnonzero(table_rows[latest] >= 0)
            name, rows = self._find_field_rows(table, "coordinates", table_rows[latest[indices]])
            if name:
                is_incomplete[indices] |= find_unwritten_frames(self._variables[name], rows)
        return latest[is_incomplete]

    def _invert_index(self, index: str, shift: int = 0) -> np.ndarray:
        snapshot_rows = self._read_variable(index) >> shift
        rows = np.full(len(self._variables["snapshots_uuid"]), -1, dtype=np.int32)
        valid = (snapshot_rows >= 0) & (snapshot_rows < len(rows))
        rows[snapshot_rows[valid]] = np.flatnonzero(valid)
        return rows

    def read_snapshot_fields(self, table: str, ids: Sequence[str], fields: Sequence[str]) -> dict:
        snapshot_rows = self.find_snapshot_rows(ids)
        rows = self._table_rows[table][snapshot_rows]
        values = {}
        for field in fields:
            name, field_rows = self._find_field_rows(table, field, rows)
            if name and (field_rows >= 0).all():
                values[field] = self._read_variable(name, field_rows)
        if "velocities" in values:
            flipped = self._read_variable("snapshots_uuid", snapshot_rows) != np.array(
                ids, dtype=object
            )
            if f"{table}_is_reversed" in self._variables:
                flipped ^= self._read_variable(f"{table}_is_reversed", rows) == 1
            values["velocities"][flipped] *= -1
        return values

    def _find_field_rows(self, table: str, field: str, rows: np.ndarray) -> tuple[str, np.ndarray]:
        """Find the variable with a snapshot field, or "", and its rows for these of the table."""
        container = table + CONTAINERS.get(field, "")
        if f"{table}_{field}" in self._variables:
            return f"{table}_{field}", rows
        if f"{container}_{field}" not in self._variables:
            return "", rows
        references = self._read_variable(f"{table}_{CONTAINERS[field]}", rows).tolist()
        return f"{container}_{field}", self._get_uuid_index(container).find(references)

    def locate_rows(self, table: str, ids: Sequence[str]) -> list[Location]:
        table_rows = self._table_rows[table][self.find_snapshot_rows(ids)]
        name, rows = self._find_field_rows(table, "coordinates", table_rows)
        return [Location(name, row) for row in rows.tolist()]

    def read_coordinate_rows(self, container: str, rows: Sequence[int]) -> np.ndarray:
        return self._read_variable(container, np.array(rows))

    def is_cache_rounded(self, cv: Record) -> bool:
        variable = self._variables.get(f"{self._get_cache_store(cv)}_value")
        is_single = variable is not None and variable.dtype == np.float32
        return is_single and getattr(variable, "var_type", "") != "numpy.float32"

    def read_cached_values(
        self, cv: Record, ids: Sequence[str], *, unitless: bool = False
    ) -> np.ndarray:
        store = self._get_cache_store(cv)
        variable = self._variables.get(f"{store}_value")
        if variable is None or variable.dtype is str or (unitless and hasattr(variable, "unit")):
            return np.full((len(ids), 1), np.nan)
        rows = self.find_snapshot_rows(ids)
        if f"{store}_index" in self._variables:
            rows = np.append(self._get_value_rows(store), -1)[rows]
        values = np.full((len(ids), int(np.prod(variable.shape[1:]))), np.nan)
        stored = read_rows(variable, rows[rows >= 0]).reshape(-1, values.shape[1])
        values[rows >= 0] = np.where(stored == variable.get_fill_value(), np.nan, stored)
        return values

    def _get_cache_store(self, cv: Record) -> str:
        return f"cv{self._setup_rows[self.format_uuid(cv.uuid or 0)][1]}"

    def _get_value_rows(self, store: str) -> np.ndarray:
        """Map each snapshot to its row in a partial cache, or to -1."""
        if store not in self._value_rows:
            row = self._read_variable("stores_name").tolist().index(store)
            reversible = json.loads(self._read_text("stores_json", row))["_dict"]["time_reversible"]
            self._value_rows[store] = self._invert_index(
                f"{store}_index", shift=0 if reversible else 1
            )
        return self._value_rows[store]

    def read_cv_definitions(self) -> dict[str, str]:
        if DEFINITIONS_GROUP not in self._dataset.groups:
            return {}
        variables = self._dataset.groups[DEFINITIONS_GROUP].variables
        return dict(zip(variables["name"][:], variables["definition"][:], strict=True))

    @cached_property
    def n_atoms(self) -> int:
        sizes = self._dataset.dimensions
        return max((len(sizes[name]) for name in sizes if name.endswith("n_atoms")), default=1)

    def _get_uuid_index(self, store: str) -> UuidIndex:
        if store not in self._indices:
            self._indices[store] = UuidIndex(self._variables[f"{store}_uuid"])
        return self._indices[store]

    def _read_variable(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        variable = self._variables[name]
        # Each level of the moves' tree would read the same rows again.
        if name == "movechanges_subchanges" and len(variable) <= _BATCH_SIZE:
            return self._subchanges[rows]
        return read_rows(variable, np.arange(len(variable)) if rows is None else rows)

    @cached_property
    def _subchanges(self) -> np.ndarray:
        return read_slab(self._variables["movechanges_subchanges"], 0, _BATCH_SIZE)

    def _read_text(self, name: str, row: int) -> str:
        return read_slab(self._variables[name], row, row + 1)[0]
