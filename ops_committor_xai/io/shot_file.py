"""The collector's shot file format (``.shots``)."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, override

import mdtraj as md
import numpy as np
import pandas as pd
from openpathsampling.engines import toy
from openpathsampling.engines.topology import MDTrajTopology

from ops_committor_xai.cvs.volumes import upgrade_state_key
from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.data.shots import FAILED, UNCOMMITTED, Shots
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.frames.lazy_frames import LazyFrames
from ops_committor_xai.frames.topologies import build_topology_from_dict
from ops_committor_xai.io.frame_table import FrameTable, GrowableArray
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.formats import as_json_data, require_version
from ops_committor_xai.utils.journal import JournalStore, RecordLocation
from ops_committor_xai.utils.types import FilePath

MAGIC = b"OCXSHOTS"
VERSION = 2
MAX_ATOMS = 10_000_000

SHOT = np.dtype(
    [
        ("configuration", "<u4"),
        ("draw", "<u4"),
        ("direction", "i1"),
        ("outcome", "<i2"),
        ("length", "<u4"),
        ("seed", "<i8"),
    ]
)
"""One shot. ``direction`` is 0 for an unpaired shot, and ±1 for the halves of a pair."""

_SHOT_ID_FIELDS = ("configuration", "draw", "direction")


def is_shot_file(source: object) -> bool:
    """Return whether ``source`` is the path of a file that begins with `MAGIC`."""
    return has_signature(source, MAGIC)


def has_signature(source: object, magic: bytes) -> bool:
    """Return whether ``source`` is the path of a file that begins with ``magic``."""
    if not isinstance(source, str | os.PathLike) or not Path(source).expanduser().is_file():
        return False
    with Path(source).expanduser().open("rb") as file:
        return file.read(len(magic)) == magic


def read_shot_file(path: FilePath, store_class: type[ShotStore] | None = None) -> Shots:
    """Read the shots of a file, which may have an active writer."""
    store = (store_class or ShotStore).read(path)
    if not store.header:
        raise InsufficientDataError(f"{path} holds no shots yet. Repeat the call that created it.")
    return store.to_shots()


def describe_layout(frames: Frames) -> dict[str, Any]:
    """Return the header fields that describe the binary layout of ``frames``."""
    is_molecular = hasattr(frames.topology, "atoms")
    return {
        "version": VERSION,
        "shape": list(frames.shape[1:]),
        "is_periodic": frames.is_periodic,
        "precision": 4 if is_molecular else 8,
        "topology": as_json_data(MDTrajTopology(frames.topology).to_dict())
        if is_molecular
        else None,
    }


class ShotStore(JournalStore):
    """The contents of a shot file. The coordinates of a large file stay on disk.

    Attributes
    ----------
    header : dict
        The layout of the configurations, and the settings that the shots were made with.
    metadata : dict
        Values that the collector needs to resume. The last record of each key takes effect.
    dynamics : Dynamics
        The dynamics of the shots.
    """

    magic = MAGIC
    file_description = "a shot file"
    deferred_kinds: ClassVar[tuple[bytes, ...]] = (b"CONF", b"CAPS", b"STAT")

    def __init__(self) -> None:
        super().__init__()
        self.metadata: dict[str, Any] = {}
        self._shots = GrowableArray(SHOT)
        self._capped_shot_rows: dict[tuple[int, ...], int] = {}

    @override
    def _validate(self) -> None:
        shots, n_states = self.shots, len(self.header["state_names"])
        if (shots["configuration"] >= len(self.frames)).any():
            raise ValueError("a shot has no configuration")
        if ((shots["outcome"] < FAILED) | (shots["outcome"] >= n_states)).any():
            raise ValueError("a shot has an unknown outcome")
        if not np.isin(self._state_frames.index["state"], range(n_states)).all():
            raise ValueError("a frame is in an unknown state")

    @override
    def _apply_record(self, kind: bytes, payload: bytes, location: RecordLocation | None) -> None:
        if kind == b"HEAD" and self.header.get("version", 1) == 1:
            self._apply_header(json.loads(payload))
        elif kind == b"CONF":
            self._configurations.extend(payload, location)
        elif kind == b"CAPS":
            self._checkpoints.extend(payload, location)
        elif kind == b"STAT":
            self._state_frames.extend(payload, location)
        elif kind == b"SHOT":
            shots = np.frombuffer(payload, SHOT)
            if len(capped := np.flatnonzero(shots["outcome"] == UNCOMMITTED)):
                ids = _iter_shot_ids(shots[capped])
                self._capped_shot_rows.update(zip(ids, len(self.shots) + capped, strict=True))
            self._shots.extend(shots)
        elif kind == b"CONT":
            shots = np.frombuffer(payload, SHOT)
            self.shots[[self._capped_shot_rows[key] for key in _iter_shot_ids(shots)]] = shots
        elif kind == b"MARK":
            self.metadata.update(json.loads(payload))
        else:
            raise ValueError(f"it has an unexpected record, {kind!r}")

    def encode_frames(self, frames: Frames, source_paths: np.ndarray) -> bytes:
        """Encode configurations as the payload of a ``CONF`` record."""
        return self._configurations.encode(frames, source_path=source_paths)

    def append_checkpoints(self, shots: np.ndarray, frames: Frames, velocities: np.ndarray) -> None:
        """Store the last frames of capped ``shots``, from which they can be continued."""
        fields = {name: shots[name] for name in (*_SHOT_ID_FIELDS, "length")}
        self.append(b"CAPS", self._checkpoints.encode(frames, velocities=velocities, **fields))

    def find_checkpoints(self, shots: np.ndarray) -> np.ndarray:
        """Return the index of each shot's checkpoint at its current length, or -1."""
        index = self._checkpoints.index
        latest = {key: row for row, key in enumerate(_iter_shot_ids(index))}
        rows = np.array([latest.get(key, -1) for key in _iter_shot_ids(shots)], dtype=int)
        return np.where(np.append(index["length"], -1)[rows] == shots["length"], rows, -1)

    def read_checkpoints(self, indices: np.ndarray) -> tuple[Frames, np.ndarray]:
        """Return the frames and velocities of the checkpoints ``indices``."""
        rows = self._checkpoints.read_rows(indices)
        return Frames(rows["xyz"], rows["box"] if rows["box"].any() else None), rows["velocities"]

    def append_state_frames(self, frames: Frames, states: np.ndarray, run_id: int) -> None:
        """Store frames of the plain run ``run_id``, each with the index of its state."""
        self.append(b"STAT", self._state_frames.encode(frames, state=states, run=run_id))

    def get_state_frames(self) -> tuple[Frames, np.ndarray]:
        """Return the frames inside the states in time order, and their ``state`` and ``run``."""
        order = np.argsort(self._state_frames.index["run"], kind="stable")
        frames = self._state_frames.get_frames(self._topology, self.header.get("is_periodic"))
        return frames[order], self._state_frames.index[order]

    @property
    def state_keys(self) -> list[str]:
        """The fingerprints of the states' definitions."""
        keys = self.header["state_keys"]
        return [*map(upgrade_state_key, keys)] if self.header["version"] == 1 else keys

    @property
    def shots(self) -> np.ndarray:
        """Every shot, in the order in which they were recorded."""
        return self._shots.filled

    @property
    def frames(self) -> Frames:
        """All configurations, including those without shots."""
        return self._configurations.get_frames(self._topology, self.header.get("is_periodic"))

    @property
    def source_paths(self) -> np.ndarray:
        """The source path ID of each configuration, or -1 if it is unknown."""
        return self._configurations.index["source_path"]

    def to_shots(self, configurations: np.ndarray | None = None) -> Shots:
        """Return the shots of ``configurations`` in that order, by default of all with a shot."""
        shots = self.shots
        if configurations is None:
            configurations = np.unique(shots["configuration"])
        configurations = pd.unique(configurations)
        row_by_configuration = np.full(len(self.source_paths), -1)
        row_by_configuration[configurations] = np.arange(len(configurations))
        shots = shots[row_by_configuration[shots["configuration"]] >= 0]
        rows, direction = row_by_configuration[shots["configuration"]], shots["direction"]
        order = np.lexsort((-direction, shots["draw"], direction != 0, rows))
        shots, rows, direction = shots[order], rows[order], direction[order]
        state_frames, state_index = self.get_state_frames()
        return Shots.from_outcomes(
            _load_if_small(self.frames[configurations]),
            self.header["state_names"],
            rows,
            shots["outcome"],
            source_path=self.source_paths[shots["configuration"]],
            pair=np.where(direction == 0, -1, pd.factorize(shots["seed"])[0]),
            direction=np.where(direction == 0, 1, direction),
            length=shots["length"],
            seed=shots["seed"],
            trial=shots["seed"],
            state_keys=self.state_keys,
            state_probes=self.header.get("state_probes"),
            state_frames=_load_if_small(state_frames) if len(state_frames) else None,
            state_labels=state_index["state"],
            dynamics=self.dynamics,
            notes=_build_notes(shots),
        )

    def _apply_header(self, header: dict[str, Any]) -> None:
        require_version(header["version"], VERSION, "it")
        n_atoms, n_dimensions = header["shape"]
        if not 0 < n_atoms * n_dimensions <= 3 * MAX_ATOMS:
            raise ValueError(
                f"its header declares {n_atoms:,} atoms, and the limit is {MAX_ATOMS:,}"
            )
        float_dtype = {4: "<f4", 8: "<f8"}[header["precision"]]
        if self.header and any(header[key] != self.header[key] for key in ("shape", "precision")):
            raise ValueError("its two headers declare different layouts")
        if not self.header:
            shape = (n_atoms, n_dimensions)
            frame = [("box", float_dtype, (3, 3)), ("xyz", float_dtype, shape)]
            shot = [(name, SHOT[name]) for name in (*_SHOT_ID_FIELDS, "length")]
            layouts: list[list[Any]] = [
                [("source_path", "<i8"), *frame],
                [*shot, *frame, ("velocities", float_dtype, shape)],
                [("state", "<i2"), ("run", "<i8"), *frame],
            ]
            self._configurations, self._checkpoints, self._state_frames = (
                FrameTable(np.dtype(layout), self._records) for layout in layouts
            )
        self.header = header
        if header["version"] > 1:
            self.dynamics = Dynamics.from_dict(header["dynamics"])
        else:
            digests = {key: [header[key]] for key in ("system", "dynamics")}
            self.dynamics = Dynamics("digest", {}, None, header["temperature"], digests=digests)

    @cached_property
    def _topology(self) -> md.Topology | toy.Topology | None:
        if self.header["topology"] is not None:
            return build_topology_from_dict(self.header["topology"])
        n_atoms, n_dimensions = self.header["shape"]
        return toy.Topology(n_dimensions, masses=None, pes=None) if n_atoms == 1 else None


def _iter_shot_ids(shots: np.ndarray) -> Iterator[tuple[int, ...]]:
    return zip(*(shots[name].tolist() for name in _SHOT_ID_FIELDS), strict=True)


def _load_if_small(frames: Frames) -> Frames:
    return frames.load_if_small() if isinstance(frames, LazyFrames) else frames


def _build_notes(shots: np.ndarray) -> list[str]:
    notes = []
    if n_failed := np.count_nonzero(shots["outcome"] == FAILED):
        notes.append(
            f"{n_failed:,} of {len(shots):,} shots were numerically unstable. They count as "
            "uncommitted."
        )
    starts_in_state = shots["configuration"][(shots["length"] == 0) & (shots["outcome"] >= 0)]
    if len(starts_in_state):
        notes.append(
            f"{len(np.unique(starts_in_state)):,} configurations lie inside a state, so their "
            "shots ended there without any dynamics."
        )
    return notes
