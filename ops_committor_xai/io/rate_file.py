"""The file format of `RateSampler` (``.rates``): a shot file with further records.

``STAG`` starts a stage and ``RUND`` completes one round of one chain. The ``CONF``, ``MODL`` and
``TRAJ`` records before them take effect only through them, so a kill never leaves half a round.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, override

import numpy as np

from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.shot_file import SHOT, ShotStore, has_signature
from ops_committor_xai.utils.formats import require_version, to_json
from ops_committor_xai.utils.journal import RecordLocation

MAGIC = b"OCXRATES"
VERSION = 1

FREE_WINDOW = -1
"""The window of an excursion of a plain run."""
STAY_WINDOW = -2
"""The window of the frames that a plain run spent in its state."""

SEGMENT = np.dtype(
    [("start", "i1"), ("end", "i1"), ("window", "<i2"), ("lineage", "<i8"), ("length", "<u4")]
)
"""Consecutive frames. ``lineage`` is positive for a descendant of a free excursion."""


def is_rate_file(source: object) -> bool:
    """Return whether ``source`` is the path of a file that begins with `MAGIC`."""
    return has_signature(source, MAGIC)


def concatenate_records(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate structured arrays of one dtype. NumPy would promote every field of each."""
    return np.frombuffer(bytearray().join(array.tobytes() for array in arrays), arrays[0].dtype)


@dataclass(frozen=True)
class ChainState:
    """The configurations from which a chain's windows and plain runs continue."""

    points: list[int]
    lineages: list[int]
    plain_points: list[int]
    n_rounds: int = 0


@dataclass(frozen=True)
class Stage:
    """Rounds with the same coordinate and windows.

    Attributes
    ----------
    windows : dict
        The fields of the windows.
    n_rounds : int
        The planned number of rounds of each chain.
    n_discarded : int or None
        The number of rounds of equilibration. None while the coordinate is still being learned.
    stay_lengths, exit_ranges : list of int
        For each state, the length of a plain run, and the range of its tracked excursion's number.
    restarts : bool
        Whether half of the chains start again from free excursions.
    probe_points, probe_values : list
        Some configurations, and their values of q and the recorded CVs, which identify those.
    """

    windows: dict[str, Any]
    n_rounds: int
    n_discarded: int | None
    stay_lengths: list[int]
    exit_ranges: list[int]
    restarts: bool
    probe_points: list[int]
    probe_values: list[list[float]]


@dataclass(frozen=True)
class Round:
    """The segments of one round of one chain, with q and the recorded CVs in their frames."""

    stage: int
    chain: int
    index: int
    segments: np.ndarray
    values: np.ndarray
    trajectory: RecordLocation | bytes | None


class RateStore(ShotStore):
    """The contents of a rate file. ``header["rates"]`` holds the sampler's settings.

    Attributes
    ----------
    stages : list of Stage
    rounds : list of Round
    chains : list of ChainState
        The state of each chain in the last stage.
    model : bytes
        The committor model of the last stage, or empty.
    model_stage : int
        The index of the first stage with that model.
    """

    magic = MAGIC
    file_description = "a rate file"
    deferred_kinds = (*ShotStore.deferred_kinds, b"TRAJ")

    def __init__(self) -> None:
        super().__init__()
        self.stages: list[Stage] = []
        self.rounds: list[Round] = []
        self.chains: list[ChainState] = []
        self.model = self._pending_model = b""
        self.model_stage = 0
        self._pending_trajectory: RecordLocation | bytes | None = None

    def append_stage(self, stage: Stage, chains: list[ChainState], model: bytes | None) -> None:
        """Start a stage, with a new model unless ``model`` is None."""
        if model is not None:
            self.append(b"MODL", model)
        fields = {"stage": vars(stage), "chains": [*map(vars, chains)], "is_new_model": bool(model)}
        self.append(b"STAG", to_json(fields).encode())

    def append_round(
        self,
        chain: int,
        state: ChainState,
        shots: np.ndarray,
        segments: np.ndarray,
        values: np.ndarray,
        frames: Frames | None,
    ) -> None:
        """Complete a round of ``chain``, which leaves it in ``state``."""
        if frames is not None:
            rows = np.empty(len(frames), self._get_frame_dtype())
            rows["box"], rows["xyz"] = frames.get_box_or_zeros(), frames.xyz
            self.append(b"TRAJ", rows.tobytes())
        fields = {"chain": chain, "state": vars(state), "counts": [len(shots), len(segments)]}
        arrays = (shots, segments, values.astype("<f4"))
        self.append(
            b"RUND", b"".join([to_json(fields).encode(), b"\n", *(a.tobytes() for a in arrays)])
        )

    def read_trajectory(self, record: Round) -> Frames:
        """Read the frames of a round's segments, in a file that stores them."""
        payload = record.trajectory
        if isinstance(payload, RecordLocation):
            assert self._records is not None
            payload = self._records[payload]
        assert payload is not None
        rows, template = np.frombuffer(payload, self._get_frame_dtype()), self.frames
        box = None if template.box is None else rows["box"]
        return Frames(rows["xyz"], box, template.topology, template.is_periodic)

    @override
    def _apply_record(self, kind: bytes, payload: bytes, location: RecordLocation | None) -> None:
        if kind == b"MODL":
            self._pending_model = payload
        elif kind == b"TRAJ":
            self._pending_trajectory = location or payload
        elif kind == b"STAG":
            fields = json.loads(payload)
            self.stages.append(Stage(**fields["stage"]))
            self.chains = [ChainState(**state) for state in fields["chains"]]
            if fields["is_new_model"]:
                self.model, self.model_stage = self._pending_model, len(self.stages) - 1
        elif kind == b"RUND":
            self._apply_round(payload)
        else:
            super()._apply_record(kind, payload, location)
            require_version(self.header["rates"]["version"], VERSION, "it")

    def _apply_round(self, payload: bytes) -> None:
        text, _, arrays = payload.partition(b"\n")
        fields = json.loads(text)
        chain, (n_shots, n_segments) = fields["chain"], fields["counts"]
        segments = np.frombuffer(arrays, SEGMENT, n_segments, n_shots * SHOT.itemsize)
        numbers = np.frombuffer(arrays, "<f4", offset=n_shots * SHOT.itemsize + segments.nbytes)
        values = numbers.reshape(
            segments["length"].sum(), 1 + len(self.header["rates"]["cv_names"])
        )
        stage, index = len(self.stages) - 1, self.chains[chain].n_rounds
        self.rounds.append(Round(stage, chain, index, segments, values, self._pending_trajectory))
        self.chains[chain], self._pending_trajectory = ChainState(**fields["state"]), None
        super()._apply_record(b"SHOT", arrays[: n_shots * SHOT.itemsize], None)

    def _get_frame_dtype(self) -> np.dtype:
        return np.dtype([("box", "<f4", (3, 3)), ("xyz", "<f4", tuple(self.header["shape"]))])
