"""Frames, CVs and linked objects, read from the tables of an OPS file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ops_committor_xai.cvs.base import FramesCV, find_package_cv_class
from ops_committor_xai.cvs.library import LibraryCV, find_library_function
from ops_committor_xai.data.engines import openmm_settings
from ops_committor_xai.frames.frames import Frames, get_chunk_size
from ops_committor_xai.io.ops.external import read_external_frames, read_gro_topology
from ops_committor_xai.io.ops.objects import (
    ObjectBuilder,
    StoredSnapshots,
    build_topology,
    require_complete,
)
from ops_committor_xai.io.ops.overwriting import OverwriteDetector
from ops_committor_xai.io.ops.records import (
    Record,
    Reference,
)
from ops_committor_xai.io.ops.tables import Location, OpsTables
from ops_committor_xai.utils.exceptions import (
    CorruptFileError,
    IncompatibleDataError,
)

CONTAINERS = {"coordinates": "statics", "box_vectors": "statics", "velocities": "kinetics"}
"""The objects in which an OpenMM snapshot keeps its fields."""

_EXTERNAL_FIELDS = ("file_name", "file_position")


class OpsFile(OpsTables):
    """An OPS file's tables, with the frames, topologies and CVs that are assembled from them."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._resolved: dict[str, Any] = {}
        self._frame_attributes: dict[int, dict[str, Any]] = {}
        self._rebuilt_cvs: dict[int | None, FramesCV | None] = {}

    def __enter__(self) -> OpsFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def resolve_record(self, value: Any) -> Record | None:
        """Return the record that a field contains or refers to."""
        if isinstance(value, Reference):
            return self.get_record(value.id)
        return value if isinstance(value, Record) else None

    def resolve_references(
        self, value: Any, substitutes: Mapping[int | None, object] | None = None
    ) -> Any:
        """Replace the references in a value recursively, so that it no longer needs the file.

        A record whose UUID is in ``substitutes`` is replaced by that object instead.
        """
        resolved = {} if substitutes else self._resolved

        def resolve(item: Any) -> Any:
            match item:
                case Reference(id):
                    if id not in resolved:
                        record = self.get_record(id)
                        resolved[id] = resolve(record) if record else self._resolve_snapshots(id)
                    return resolved[id]
                case Record() if substitutes and item.uuid in substitutes:
                    return substitutes[item.uuid]
                case Record():
                    return replace(item, fields=resolve(item.fields))
                case dict():
                    return {resolve(key): resolve(entry) for key, entry in item.items()}
                case list() | tuple():
                    return type(item)(map(resolve, item))
            return item

        return resolve(value)

    def _resolve_snapshots(self, id: str) -> StoredSnapshots | None:
        if rows := self.read_rows("trajectories", ["snapshots"], [id]):
            return self.read_snapshots(self.parse_references(rows[id][0]))
        return (
            replace(self.read_snapshots([id]), single=True)
            if self.find_snapshot_tables([id])[0]
            else None
        )

    def iter_id_chunks(self, ids: Sequence[str], multiple_of: int = 1) -> Iterator[Sequence[str]]:
        """Split snapshot ids into chunks whose coordinates fit in memory."""
        size = max(get_chunk_size(self.n_atoms) // multiple_of, 1) * multiple_of
        return (ids[start : start + size] for start in range(0, len(ids), size))

    def read_frames(self, ids: Sequence[str]) -> Frames:
        """Read the configurations of these snapshots."""
        frames = self._read_unchecked_frames(ids)
        if not (ids and self.has_external_frames):
            return frames
        if (is_overwritten := self._overwrite_detector(ids, frames)).any():
            (location,) = self.locate_coordinates([ids[int(is_overwritten.argmax())]])
            raise CorruptFileError(
                f"{location.container} does not hold the frames that {self.path} refers to: the "
                "CV values cached for them differ. A restarted GROMACS engine numbers its files "
                "from 1 again, and overwrites them. Restore the file from a backup, which GROMACS "
                f"names #{Path(location.container).name}.1#."
            )
        return frames

    def find_overwritten_frames(self, ids: Sequence[str]) -> np.ndarray:
        """Return whether each snapshot's external file contradicts its cached CV values."""
        if not (ids and self.has_external_frames):
            return np.zeros(len(ids), dtype=bool)
        return np.concatenate(
            [
                self._overwrite_detector(chunk, self._read_unchecked_frames(chunk))
                for chunk in self.iter_id_chunks(ids)
            ]
        )

    def read_coordinates(self, ids: Sequence[str]) -> np.ndarray:
        """Read only the coordinates of these snapshots."""
        return self._gather_fields(ids, ["coordinates", *_EXTERNAL_FIELDS])["coordinates"]

    def read_velocities(self, ids: Sequence[str]) -> np.ndarray | None:
        """Read the velocities of these snapshots, or return None if the file has none."""
        return self._gather_fields(ids, ["velocities"]).get("velocities")

    def read_boxes(self, ids: Sequence[str]) -> np.ndarray:
        """Read the box vectors of these snapshots, with zeros where there is no box."""
        if self.has_external_frames:
            return self.read_frames(ids).get_box_or_zeros()
        box = _get_box(self._gather_fields(ids, ["box_vectors"]))
        return np.zeros((len(ids), 3, 3), dtype=np.float32) if box is None else box

    def locate_coordinates(self, ids: Sequence[str]) -> list[Location]:
        """Find where the coordinates of these snapshots are, for `read_locations`."""
        locations: dict[int, Location] = {}
        for table, rows in self._group_by_table(ids).items():
            table_ids = [ids[row] for row in rows]
            if "coordinates" in self.read_snapshot_fields(table, table_ids[:1], ["coordinates"]):
                found = self.locate_rows(table, table_ids)
            else:
                fields = self.read_snapshot_fields(table, table_ids, _EXTERNAL_FIELDS)
                pairs = zip(fields["file_name"], fields["file_position"], strict=True)
                found = [Location(name, int(position), True) for name, position in pairs]
            locations.update(zip(rows, found, strict=True))
        return [locations[row] for row in range(len(ids))]

    def read_locations(self, locations: Sequence[Location]) -> np.ndarray:
        """Read coordinates, without looking up any snapshot's UUID."""
        indices_by_container = defaultdict(list)
        for index, location in enumerate(locations):
            indices_by_container[location.container, location.is_external].append(index)
        parts = []
        for (container, is_external), indices in indices_by_container.items():
            rows: list[Any] = [locations[index].row for index in indices]
            parts.append(
                read_external_frames([container] * len(rows), rows, self.path.parent)[0]
                if is_external
                else self.read_coordinate_rows(container, rows)
            )
        return _restore_order(parts, [*indices_by_container.values()])

    def read_snapshots(self, ids: Sequence[str]) -> StoredSnapshots:
        """Read the data that rebuilds these snapshots, including velocities."""
        frames = self.read_frames(ids)
        velocities, engine = self.read_velocities(ids), self.read_engine(ids[0])
        uuids = [self.parse_uuid(id) for id in ids]
        return StoredSnapshots(
            frames, velocities, engine and self.resolve_references(engine), uuids
        )

    def rebuild_cv(self, cv: Record) -> FramesCV | None:
        """Rebuild a stored CV as a `FramesCV`, or return None if that needs the file's code."""
        if cv.uuid not in self._rebuilt_cvs:
            self._rebuilt_cvs[cv.uuid] = None
            function = cv.function and find_library_function(cv.function.module, cv.function.name)
            # A ValueError means that it contains code, or that its stored arguments are invalid.
            with suppress(ValueError):
                if find_package_cv_class(cv.cls):
                    self._rebuilt_cvs[cv.uuid] = ObjectBuilder()(self.resolve_references(cv))
                elif cv.cls == "MDTrajFunctionCV" and function:
                    require_complete(cv)
                    topology = build_topology(self.resolve_references(cv.fields["topology"]))
                    self._rebuilt_cvs[cv.uuid] = LibraryCV(
                        cv.name, function, topology, cv.fields["kwargs"]
                    )
        return self._rebuilt_cvs[cv.uuid]

    @cached_property
    def has_external_frames(self) -> bool:
        """Whether an engine keeps its frames in files of its own, as GROMACS does."""
        return any("gro_contents" in engine.fields for engine in self.get_records("engine"))

    @cached_property
    def _overwrite_detector(self) -> OverwriteDetector:
        cvs = [(cv, self.rebuild_cv(cv)) for cv in self.cvs.values()]
        return OverwriteDetector(self, cvs, self.locate_coordinates)

    def _read_unchecked_frames(self, ids: Sequence[str]) -> Frames:
        if not ids:
            return Frames(np.empty((0, 0, 3)))
        fields = self._gather_fields(ids, ["coordinates", "box_vectors", *_EXTERNAL_FIELDS])
        xyz = fields["coordinates"]
        return Frames(xyz, _get_box(fields), **self._get_frame_attributes(xyz.shape[1], ids[0]))

    def _get_frame_attributes(self, n_atoms: int, snapshot: str) -> dict[str, Any]:
        """Get the topology and periodicity from the snapshot's engine, or any with ``n_atoms``."""
        if n_atoms not in self._frame_attributes:
            topologies = (t for t in self._iter_topologies(snapshot) if t and t.n_atoms == n_atoms)
            engines = filter(None, [self.read_engine(snapshot), *self.get_records("engine")])
            periodicities = (
                openmm_settings.is_periodic(xml)
                for engine in engines
                if (xml := engine.fields.get("system_xml"))
                and openmm_settings.count_particles(xml) == n_atoms
            )
            self._frame_attributes[n_atoms] = {
                "topology": next(topologies, None),
                "is_periodic": next(periodicities, None),
                "has_units": not self.has_external_frames,
            }
        return self._frame_attributes[n_atoms]

    def _iter_topologies(self, snapshot: str) -> Iterator[Any]:
        for engine in filter(None, [self.read_engine(snapshot), *self.get_records("engine")]):
            if topology := self.resolve_record(engine.fields.get("topology")):
                yield build_topology(self.resolve_references(topology))
            elif "gro_contents" in engine.fields:
                yield read_gro_topology(engine.fields["gro_contents"])
        for topology in self.get_records("topology"):
            yield build_topology(self.resolve_references(topology))

    def read_engine(self, snapshot: str) -> Record | None:
        """Read the record of a snapshot's engine."""
        return self.get_record(self._gather_fields([snapshot], ["engine"]).get("engine", [None])[0])

    @cached_property
    def cvs(self) -> dict[str, Record]:
        """The stored CVs by name. Of two with one name, the later counts, as in OPS."""
        # Attributes of trajectories, such as TIS's maximum of a CV, have a key class.
        cvs = (cv for cv in self.get_records("cv") if "key_class" not in cv.fields)
        return {cv.name: cv for cv in cvs if cv.name}

    def _group_by_table(self, ids: Sequence[str]) -> dict[str, list[int]]:
        """Group the indices of ``ids`` by their snapshots' table."""
        tables = self.find_snapshot_tables(ids)
        if None in tables:
            raise CorruptFileError(
                f"{self.path} refers to frames that it does not hold. If its run was killed while "
                "saving or it was split, read the file that has the snapshots."
            )
        return {
            str(table): [i for i, name in enumerate(tables) if name == table]
            for table in dict.fromkeys(tables)
        }

    def _gather_fields(self, ids: Sequence[str], fields: Sequence[str]) -> dict[str, Any]:
        """Read fields of snapshots that may be in several tables, in the order of ``ids``."""
        rows_by_table = self._group_by_table(ids)
        parts = [
            self._load_external_frames(
                self.read_snapshot_fields(table, [ids[i] for i in rows], fields)
            )
            for table, rows in rows_by_table.items()
        ]
        if len({part["coordinates"].shape[1:] for part in parts if "coordinates" in part}) > 1:
            raise IncompatibleDataError(
                f"The shots in {self.path} are on systems with different numbers of atoms. "
                "Keep each system in a file of its own."
            )
        common_fields = [name for name in fields if all(name in part for part in parts)]
        return {
            name: _restore_order([part[name] for part in parts], [*rows_by_table.values()])
            for name in common_fields
        }

    def _load_external_frames(self, fields: dict[str, Any]) -> dict[str, Any]:
        if "file_name" not in fields or "coordinates" in fields:
            return fields
        xyz, box = read_external_frames(
            fields["file_name"], fields["file_position"], self.path.parent
        )
        return {"coordinates": xyz, "box_vectors": box}


def _get_box(fields: dict[str, Any]) -> np.ndarray | None:
    box = fields.get("box_vectors")
    return box if box is not None and box.shape[1:] == (3, 3) and box.any() else None


def _restore_order(parts: list[Any], indices: list[list[int]]) -> Any:
    """Join parts whose rows belong at ``indices``."""
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts)[np.argsort(np.concatenate(indices))]
