"""The state of a guided run, and the logbook file that stores it next to the campaign."""

from __future__ import annotations

import io
import json
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, override

import numpy as np
import openpathsampling as paths

from ops_committor_xai.cvs.features import Features
from ops_committor_xai.data.committor_data import ROW_ARRAYS, CommittorData
from ops_committor_xai.data.shots import UNCOMMITTED
from ops_committor_xai.utils.atomic_files import replace_atomically
from ops_committor_xai.utils.exceptions import CorruptFileError
from ops_committor_xai.utils.formats import require_version
from ops_committor_xai.utils.journal import JournalStore, RecordLocation
from ops_committor_xai.utils.types import FilePath

if TYPE_CHECKING:
    from ops_committor_xai.models.committor.model import CommittorModel

FORMAT_VERSION = 1
_MAGIC = b"ops_committor_xai guided\n"


@dataclass(frozen=True)
class Shot:
    """One two-way shot, and the model's prediction before it. Fields are stored by name."""

    step: int
    model_version: int
    model_frozen: bool
    source_path: int
    outcomes: list[int]
    lengths: list[int]
    predicted: list[float] | None
    accepted: bool
    too_long: bool


@dataclass(frozen=True)
class TrainingSchedule:
    """The model's version and the next training's threshold. Fields are stored by name."""

    version: int = 0
    #: Whether the user supplied the model, which may be better than the recorded shots allow.
    given: bool = False
    frozen: bool = False
    #: The number of configurations at the last training, and how many more trigger the next.
    trained_on: int = 0
    interval: int = 0


def get_logbook_path(campaign: FilePath) -> Path:
    """Return the path of a campaign's logbook."""
    return Path(f"{os.fspath(campaign)}.logbook").expanduser()


class LogbookStore(JournalStore):
    """The records of a logbook file. Models and data stay encoded, since decoding needs the CVs."""

    magic = _MAGIC
    file_description = "a logbook"

    def __init__(self) -> None:
        super().__init__()
        self.latest_payloads: dict[bytes, bytes] = {}
        self.shot_payloads: list[bytes] = []

    @classmethod
    def read_complete(cls, path: FilePath) -> LogbookStore:
        """Read a logbook that has at least its header and model record."""
        store = cls.read(path)
        if b"MODL" not in store.latest_payloads:
            raise CorruptFileError(f"{path} is truncated. Restore it, or remove it.")
        return store

    @property
    def progress(self) -> tuple[int, int]:
        """The shot count and the model's version, by which copies are ordered."""
        return len(self.shot_payloads), _decode_payload(self.latest_payloads[b"MODL"])[0]["version"]

    def count_shots_from(self, step: int) -> int:
        """Count the guided shots from this step on."""
        return sum(_decode_payload(payload)[0]["step"] >= step for payload in self.shot_payloads)

    @property
    def shots(self) -> list[Shot]:
        """The guided shots, without their features."""
        return [Shot(**_decode_payload(payload)[0]) for payload in self.shot_payloads]

    @override
    def _apply_record(self, kind: bytes, payload: bytes, location: RecordLocation | None) -> None:
        if kind == b"HEAD":
            self.header = _decode_payload(payload)[0]
            require_version(self.header["version"], FORMAT_VERSION, "it")
        elif kind == b"SHOT":
            self.shot_payloads.append(payload)
        else:
            self.latest_payloads[kind] = payload


class GuidedRunState:
    """The model of a guided run, and all shots that it is trained on.

    Attributes
    ----------
    model : CommittorModel or None
        The current model.
    initial_data : CommittorData or None
        The shots that existed before the first guided step.
    shots : list of Shot
        The guided shots, whose features are ``x``.
    origin : dict
        The run that wrote this: its ``sampler``'s UUID, the ``options`` of its scheme and of its
        ``selector``, the file that it ``extends``, and its ``first_step``.
    """

    def __init__(self, features: Features) -> None:
        self.features = features
        self.state_names: list[str] = []
        self.model: CommittorModel | None = None
        self.schedule = TrainingSchedule()
        self.initial_data: CommittorData | None = None
        self.shots: list[Shot] = []
        self.x: list[np.ndarray] = []
        self.origin: dict[str, Any] = {}
        self._store: LogbookStore | None = None

    def __len__(self) -> int:
        return len(self.shots) + (0 if self.initial_data is None else len(self.initial_data))

    def add_shot(self, shot: Shot, x: np.ndarray) -> None:
        """Record a shot, also in the attached file."""
        self.shots.append(shot)
        self.x.append(np.array(x, dtype="<f8"))
        if self._store is not None:
            self._store.append(*_encode_shot_record(shot, self.x[-1]))

    def replace_model(self, model: CommittorModel | None, *, given: bool, **changes: Any) -> None:
        """Make ``model`` the current model, with the next version number."""
        self.model = model
        self.update_schedule(
            version=self.schedule.version + 1, given=given and model is not None, **changes
        )

    def update_schedule(self, **changes: Any) -> None:
        """Update the schedule. It shares one record with the model, so the write is atomic."""
        self.schedule = replace(self.schedule, **changes)
        if self._store is not None:
            self._store.append(*self._encode_model_record())

    def discard_shots_after(self, step: int) -> None:
        """Discard the shots after ``step``, whose steps a kill kept from being stored."""
        while self.shots and self.shots[-1].step > step:
            del self.shots[-1], self.x[-1]

    @property
    def data(self) -> CommittorData:
        """All shots as training data, with the initial data first."""
        n_states = len(self.state_names)
        outcomes = np.array([shot.outcomes for shot in self.shots], dtype=int).reshape(-1, 2)
        x = np.reshape(self.x, (len(outcomes), len(self.features.columns)))
        outcome_indicators = (outcomes[:, :, None] == np.arange(n_states)).astype(np.int64)
        is_finite = np.isfinite(x).all(axis=1)
        guided_data = CommittorData(
            x[is_finite],
            outcome_indicators.sum(axis=1)[is_finite],
            blocks=np.array([shot.source_path for shot in self.shots], dtype=np.int64)[is_finite],
            state_names=self.state_names,
            features=self.features,
            uncommitted=(outcomes == UNCOMMITTED).sum(axis=1)[is_finite],
            pairs=(outcome_indicators[:, 0, :, None] * outcome_indicators[:, 1, None, :])[
                is_finite
            ],
        )
        return (
            guided_data
            if self.initial_data is None
            else CommittorData.concatenate([self.initial_data, guided_data])
        )

    def attach_file(self, campaign: FilePath, **origin: Any) -> bool:
        """Write the whole state to the campaign's logbook, and append each later change.

        Returns whether the file was rewritten, which it is unless it was attached already.
        """
        path = get_logbook_path(campaign).absolute()
        if self._store and self._store.path == path and origin.items() <= self.origin.items():
            return False
        self.origin.update(origin)
        header = self._encode_header()
        with (
            replace_atomically(path) as temporary_path,
            closing(LogbookStore.open(temporary_path, header)) as store,
        ):
            for record in self._iter_records():
                store.append(*record)
        self.close()
        self._store = LogbookStore.open(path, header)
        self._finalizer = weakref.finalize(self, self._store.close)
        return True

    def close(self) -> None:
        """Stop writing to the file."""
        if self._store is not None:
            self._finalizer()
            self._store = None

    @classmethod
    def from_store(
        cls, store: LogbookStore, cvs: Iterable[paths.CollectiveVariable | str] | None = None
    ) -> GuidedRunState:
        """Decode a logbook. ``cvs`` are the user-defined CVs, which it stores by name only."""
        from ops_committor_xai.models.files import load_model_from_bytes

        cvs = list(cvs or ())
        header, latest = store.header, store.latest_payloads
        user_cvs = [cv for cv in cvs if isinstance(cv, str) or hasattr(cv, "name")]
        logbook = cls(Features.from_spec(header["features"], user_cvs))
        logbook.state_names, logbook.origin = header["states"], header["origin"]
        if b"DATA" in latest:
            content = np.load(io.BytesIO(latest[b"DATA"]), allow_pickle=False)
            logbook.initial_data = CommittorData(
                **content, state_names=logbook.state_names, features=logbook.features
            )
        schedule, model = _decode_payload(latest[b"MODL"])
        logbook.schedule = TrainingSchedule(**schedule)
        logbook.model = cast("CommittorModel", load_model_from_bytes(model, cvs)) if model else None
        for shot, x in map(_decode_payload, store.shot_payloads):
            logbook.add_shot(Shot(**shot), np.frombuffer(x, dtype="<f8"))
        return logbook

    def _encode_header(self) -> bytes:
        header = {
            "version": FORMAT_VERSION,
            "features": self.features.to_spec(),
            "states": self.state_names,
            "origin": self.origin,
        }
        return _encode_payload(header, b"")

    def _iter_records(self) -> Iterator[tuple[bytes, bytes]]:
        if self.initial_data is not None:
            initial_data = self.initial_data.select(self.features.names).with_state_order(
                self.state_names
            )
            arrays = {name: getattr(initial_data, name) for name in ROW_ARRAYS}
            arrays["blocks"] = np.unique(initial_data.blocks, return_inverse=True)[1]
            np.savez(buffer := io.BytesIO(), **arrays)
            yield b"DATA", buffer.getvalue()
        yield self._encode_model_record()
        yield from map(_encode_shot_record, self.shots, self.x)

    def _encode_model_record(self) -> tuple[bytes, bytes]:
        model = b"" if self.model is None else self.model.to_bytes()
        return b"MODL", _encode_payload(asdict(self.schedule), model)


def _encode_shot_record(shot: Shot, x: np.ndarray) -> tuple[bytes, bytes]:
    return b"SHOT", _encode_payload(vars(shot), x.tobytes())


def _encode_payload(fields: dict[str, Any], binary: bytes) -> bytes:
    return json.dumps(fields).encode() + b"\n" + binary


def _decode_payload(payload: bytes) -> tuple[dict[str, Any], bytes]:
    line, _, binary = payload.partition(b"\n")
    return json.loads(line), binary
