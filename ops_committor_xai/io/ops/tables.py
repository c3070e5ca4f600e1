"""The read interface that both OPS file formats implement."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ops_committor_xai.io.ops.records import (
    Record,
)


class Location(NamedTuple):
    """Where a snapshot's coordinates are: a row of a table, or a frame of an external file."""

    container: str
    row: int | str
    is_external: bool = False


class OpsTables(ABC):
    """An OPS file as tables of plain data.

    An *id* is a UUID as the file writes it. Tables are ``steps``, ``changes``, ``details``,
    ``samples``, ``samplesets`` and ``trajectories``, and their fields have OPS's names. What a
    killed run left unwritten is simply absent.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def parse_uuid(self, id: str) -> int:
        """Convert an id to its UUID."""

    @abstractmethod
    def format_uuid(self, uuid: int) -> str:
        """Convert a UUID to its id."""

    @abstractmethod
    def parse_references(self, references: str) -> list[str]:
        """Split a field that lists objects into their ids."""

    @abstractmethod
    def decode_json(self, raw: Any) -> Any:
        """Decode parsed JSON of this file to records and plain data."""

    @abstractmethod
    def parse_reference(self, raw: Any) -> str | None:
        """Return the id to which an entry of `parse_details` refers."""

    @abstractmethod
    def parse_details(self, text: str) -> dict[str, Any]:
        """Parse a move's details, without decoding the entries."""

    @abstractmethod
    def read_rows(
        self, table: str, fields: Sequence[str], ids: Sequence[str] | None = None
    ) -> dict[str, tuple[Any, ...]]:
        """Read fields of the rows with these ids, or of all rows in order."""

    @abstractmethod
    def get_record(self, id: str | None) -> Record | None:
        """Return a mover, volume, CV or other setup object, with unresolved references."""

    @abstractmethod
    def get_records(self, kind: str | None = None) -> list[Record]:
        """Return all records, or those of kind cv, volume, engine, topology, network or mover."""

    @abstractmethod
    def iter_snapshot_ids(self) -> Iterator[list[str]]:
        """Yield the ids of all stored snapshots, in batches."""

    @abstractmethod
    def find_snapshot_tables(self, ids: Sequence[str]) -> list[str | None]:
        """Find the table of each snapshot, or None if its coordinates are not in the file."""

    @abstractmethod
    def read_snapshot_fields(self, table: str, ids: Sequence[str], fields: Sequence[str]) -> dict:
        """Read an array or list for each of ``fields`` that this table has."""

    @abstractmethod
    def read_cached_values(
        self, cv: Record, ids: Sequence[str], *, unitless: bool = False
    ) -> np.ndarray:
        """Read a CV's cached values, with shape (snapshots, columns) and NaN where absent.

        With ``unitless``, values that carry a unit count as absent.
        """

    @abstractmethod
    def locate_rows(self, table: str, ids: Sequence[str]) -> list[Location]:
        """Locate the coordinates of snapshots whose table holds them."""

    @abstractmethod
    def read_coordinate_rows(self, container: str, rows: Sequence[Any]) -> np.ndarray:
        """Read the coordinates at locations from `locate_rows`."""

    @abstractmethod
    def is_cache_rounded(self, cv: Record) -> bool:
        """Return whether a CV's values were computed in double and cached in single precision."""

    @abstractmethod
    def read_cv_definitions(self) -> dict[str, str]:
        """Read the definition that `write_cv` stored for each CV, by name."""

    @property
    @abstractmethod
    def n_atoms(self) -> int:
        """The maximum number of atoms in a snapshot."""
