"""OPS's SimStore format, an SQLite database.

A run that is writing waits only five seconds for a reader before it fails. So every query here
is short and is fetched at once, and no transaction spans two of them.
"""

from __future__ import annotations

import json
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ops_committor_xai.io.ops.file import CONTAINERS, OpsFile
from ops_committor_xai.io.ops.records import Record, decode_simstore
from ops_committor_xai.io.ops.tables import Location
from ops_committor_xai.utils.exceptions import CorruptFileError

DEFINITIONS_TABLE = "ops_committor_xai_cvs"
"""The table that holds the definitions of written CVs. OPS leaves unknown tables alone."""

_TABLES = {"changes": "move_changes", "samplesets": "sample_sets"}
_KINDS = {
    "cv": r"CV$|CollectiveVariable$",
    "volume": r"Volume$",
    "engine": r"Engine$",
    "topology": r"Topology$",
    "network": r"Network$",
    "mover": r"Mover$",
}
_ARRAY = re.compile(r"ndarray\.(\w+)\(([\d, ]*)\)")
_ROWS_PER_QUERY = 900
_ATOMS_PER_QUERY = 300_000
_BUSY_TIMEOUT_SECONDS = 120.0
"""Seconds to wait while a run is saving."""


class SimStoreFile(OpsFile):
    """A ``.db`` file, opened read-only. ``readable_path`` is it, or a repaired copy of it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._temporary_directory: tempfile.TemporaryDirectory[str] | None = None
        self._records: dict[str, Record] = {}
        self.readable_path = path
        self._connection = self._connect("ro")
        try:
            self._tables = self._read_table_names()
        except sqlite3.OperationalError as error:
            self._connection.close()
            # Even reading a database in WAL mode writes to its directory.
            if not get_journal_path(path).exists() and not re.search(
                "readonly|unable to", str(error)
            ):
                raise
            self._recover_copy()

    def _connect(self, mode: str) -> sqlite3.Connection:
        uri = f"{self.readable_path.resolve().as_uri()}?mode={mode}"
        return sqlite3.connect(
            uri,
            uri=True,
            timeout=_BUSY_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )

    def _recover_copy(self) -> None:
        """Roll back an interrupted write. That changes the file, so it is done in a copy."""
        self._temporary_directory = tempfile.TemporaryDirectory()
        self.readable_path = Path(self._temporary_directory.name, "recovered.db")
        for suffix in ("-journal", "-wal", ""):
            if (part := Path(f"{self.path.resolve()}{suffix}")).exists():
                shutil.copyfile(part, f"{self.readable_path}{suffix}")
        self._connection = self._connect("rw")
        self._tables = self._read_table_names()

    def _read_table_names(self) -> set[str]:
        return {name for (name,) in self._run_query("SELECT name FROM sqlite_master")}

    def close(self) -> None:
        self._connection.close()
        if self._temporary_directory:
            self._temporary_directory.cleanup()

    @property
    def is_ops(self) -> bool:
        return {"schema", "uuid", "steps", "simulation_objects"} <= self._tables

    def parse_uuid(self, id: str) -> int:
        return int(id)

    def format_uuid(self, uuid: int) -> str:
        return str(uuid)

    def parse_references(self, references: str) -> list[str]:
        if references is None or "UUID(" not in references:
            return []
        return references[len('["UUID(') : -len(')"]')].split(')", "UUID(')

    def decode_json(self, raw: Any) -> Any:
        return decode_simstore(raw)

    def parse_reference(self, raw: Any) -> str | None:
        return raw[len("UUID(") : -1] if isinstance(raw, str) else None

    def parse_details(self, text: str) -> dict[str, Any]:
        return json.loads(text)

    def read_rows(
        self, table: str, fields: Sequence[str], ids: Sequence[str] | None = None
    ) -> dict[str, tuple[Any, ...]]:
        return self._select_rows(_TABLES.get(table, table), fields, ids)

    def _select_rows(
        self,
        table: str,
        fields: Sequence[str],
        ids: Sequence[str] | None,
        size: int = _ROWS_PER_QUERY,
    ) -> dict[str, tuple[Any, ...]]:
        columns = ", ".join(map(_quote_name, ["uuid", *fields]))
        if ids is None:
            return {row[1]: row[2:] for page in self._iter_pages(table, columns) for row in page}
        result = {}
        unique_ids = list(dict.fromkeys(ids))
        for start in range(0, len(unique_ids), size):
            part = unique_ids[start : start + size]
            placeholders = ",".join("?" * len(part))
            rows = self._run_query(
                f"SELECT {columns} FROM {_quote_name(table)} WHERE uuid IN ({placeholders})",
                part,
            )
            result.update({row[0]: row[1:] for row in rows})
        return result

    def _iter_pages(self, table: str, columns: str) -> Iterator[list[tuple[Any, ...]]]:
        """Yield the table's current rows in pages, each row preceded by its row number."""
        ((last,),) = self._run_query(f"SELECT coalesce(max(rowid), 0) FROM {_quote_name(table)}")
        query = f"SELECT rowid, {columns} FROM {_quote_name(table)} WHERE rowid BETWEEN ? AND ?"
        for start in range(0, last, _ROWS_PER_QUERY):
            yield self._run_query(query, (start + 1, min(start + _ROWS_PER_QUERY, last)))

    def _run_query(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        return self._connection.execute(sql, parameters).fetchall()

    @cached_property
    def _setup(self) -> dict[str, tuple[str, dict[str, Any]]]:
        """The table and the parsed JSON of every part of the set-up."""
        return {
            id: (table, json.loads(text))
            for table in ("simulation_objects", "storable_functions")
            if table in self._tables
            for id, (text,) in self._select_rows(table, ["json"], None).items()
        }

    def get_record(self, id: str | None) -> Record | None:
        if id not in self._records:
            if id not in self._setup:
                return None
            self._records[id] = replace(decode_simstore(self._setup[id][1]), uuid=int(id))
        return self._records[id]

    def get_records(self, kind: str | None = None) -> list[Record]:
        def is_of_kind(table: str, raw: dict[str, Any]) -> bool:
            if table == "storable_functions" or "cv_time_reversible" in raw:
                return kind == "cv"
            return bool(kind and re.search(_KINDS[kind], raw["__class__"]))

        ids = [id for id, entry in self._setup.items() if kind is None or is_of_kind(*entry)]
        return [record for id in ids if (record := self.get_record(id))]

    @cached_property
    def _schema(self) -> dict[str, dict[str, str]]:
        rows = self._run_query('SELECT "table", "schema" FROM "schema"')
        return {table: dict(json.loads(types)) for table, types in rows if table in self._tables}

    @cached_property
    def _snapshot_tables(self) -> list[str]:
        return [table for table in self._schema if re.fullmatch(r"snapshot\d+", table)]

    def iter_snapshot_ids(self) -> Iterator[list[str]]:
        for table in self._snapshot_tables:
            for page in self._iter_pages(table, "uuid"):
                yield [id for _, id in page]

    def find_snapshot_tables(self, ids: Sequence[str]) -> list[str | None]:
        types: dict[str, str] = {}
        for table in self._snapshot_tables:
            pending = [id for id in ids if id not in types]
            if "statics" not in self._schema[table]:
                types.update(dict.fromkeys(self._select_rows(table, [], pending), table))
            elif (container := _get_container_table(table, "statics")) in self._tables:
                rows = self._select_rows(table, ["statics"], pending)
                containers = self._select_rows(
                    container, [], [statics for (statics,) in rows.values()]
                )
                types.update(
                    {id: table for id, (statics,) in rows.items() if statics in containers}
                )
        return [types.get(id) for id in ids]

    def read_snapshot_fields(self, table: str, ids: Sequence[str], fields: Sequence[str]) -> dict:
        types = self._schema[table]
        result = self._read_columns(table, [field for field in fields if field in types], ids)
        for name in {CONTAINERS.get(field, "") for field in fields} & types.keys():
            container_fields = [field for field in fields if CONTAINERS.get(field) == name]
            references = self._read_columns(table, [name], ids)[name]
            result.update(
                self._read_columns(_get_container_table(table, name), container_fields, references)
            )
        if "velocities" in result and "is_reversed" in types:
            flipped = self._read_columns(table, ["is_reversed"], ids)["is_reversed"]
            result["velocities"][np.array(flipped, dtype=bool)] *= -1
        return result

    def locate_rows(self, table: str, ids: Sequence[str]) -> list[Location]:
        return [Location(table, id) for id in ids]

    def read_coordinate_rows(self, container: str, rows: Sequence[str]) -> np.ndarray:
        if not (fields := self.read_snapshot_fields(container, rows, ["coordinates"])):
            raise CorruptFileError(f"{self.path} was overwritten after it was read. Read it again.")
        return fields["coordinates"]

    def is_cache_rounded(self, cv: Record) -> bool:
        return False

    def _read_columns(self, table: str, fields: list[str], ids: Sequence[str]) -> dict[str, Any]:
        """Read fields of these rows with blobs as arrays, or nothing if a row is absent."""
        if not fields:
            return {}
        size = min(max(_ATOMS_PER_QUERY // self.n_atoms, 1), _ROWS_PER_QUERY)
        rows = self._select_rows(table, fields, ids, size)
        if not all(id in rows for id in ids):
            return {}
        return {
            field: _unpack_blobs([rows[id][k] for id in ids], self._schema[table][field])
            for k, field in enumerate(fields)
        }

    def read_cached_values(
        self, cv: Record, ids: Sequence[str], *, unitless: bool = False
    ) -> np.ndarray:
        table = str(cv.uuid)
        kind = self._result_types.get(table, "float")
        if table not in self._tables or (unitless and kind.startswith("simtk")):
            return np.full((len(ids), 1), np.nan)
        rows = self._select_rows(table, ["value"], ids)
        reverses = {str(int(id) ^ 1): id for id in ids if id not in rows}
        rows.update(
            {reverses[id]: v for id, v in self._select_rows(table, ["value"], [*reverses]).items()}
        )
        cached_indices = [i for i, id in enumerate(ids) if id in rows]
        try:
            stored = np.array(
                _unpack_blobs([rows[ids[i]][0] for i in cached_indices], kind), dtype=float
            )
        except ValueError:  # The CV gives text, or something else that is no number.
            return np.full((len(ids), 1), np.nan)
        values = np.full((len(ids), int(np.prod(stored.shape[1:]))), np.nan)
        values[cached_indices] = stored.reshape(len(cached_indices), values.shape[1])
        return values

    @cached_property
    def _result_types(self) -> dict[str, str]:
        if "sfr_result_types" not in self._tables:
            return {}
        return dict(self._run_query("SELECT uuid, result_type FROM sfr_result_types"))

    def read_cv_definitions(self) -> dict[str, str]:
        if DEFINITIONS_TABLE not in self._tables:
            return {}
        return dict(self._run_query(f"SELECT name, definition FROM {DEFINITIONS_TABLE}"))

    @cached_property
    def n_atoms(self) -> int:
        arrays = [_ARRAY.search(types.get("coordinates", "")) for types in self._schema.values()]
        return max((int(array[2].split(",")[0]) for array in arrays if array), default=1)


def get_journal_path(path: Path) -> Path:
    """Return the path of SQLite's journal of an unfinished write."""
    return Path(f"{path.resolve()}-journal")


def _get_container_table(table: str, name: str) -> str:
    return name + table.removeprefix("snapshot")


def _unpack_blobs(values: list[Any], kind: str) -> Any:
    if not (array := _ARRAY.search(kind)):
        return values
    shape = [int(size) for size in array[2].split(",") if size.strip()]
    zeros = bytes(np.dtype(array[1]).itemsize * int(np.prod(shape)))
    data = bytearray().join(blob or zeros for blob in values)
    return np.frombuffer(data, dtype=array[1]).reshape(len(values), *shape)


def _quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
