"""Tracking the completed and pending shots of a collection, and their seeds."""

from __future__ import annotations

import json
from itertools import batched
from typing import Any

import numpy as np

from ops_committor_xai.frames.frames import Frames, get_chunk_size
from ops_committor_xai.io.shot_file import SHOT, ShotStore
from ops_committor_xai.sampling.collector.tasks import TaskResult, stack_frames
from ops_committor_xai.utils.types import FilePath

_RESERVED_STREAM_COUNT = 1000


class ShotRecorder:
    """Appends to a `ShotStore`. With a path, every record is written before it is counted."""

    def __init__(self, header: dict[str, Any], path: FilePath | None) -> None:
        self.store = ShotStore.open(path, json.dumps(header).encode())
        self._index_by_key = {
            key: i for i, key in enumerate(self.store.frames.compute_fingerprints())
        }
        self._keys = list(self._index_by_key)
        self._stream_count = self.store.metadata.get("streams", 0)

    def close(self) -> None:
        """Release the file."""
        self.store.close()

    def register_frames(self, frames: Frames, source_paths: np.ndarray) -> np.ndarray:
        """Add the frames that are new, and return each frame's configuration index."""
        keys, new_rows = frames.compute_fingerprints(), dict[str, int]()
        for row, key in enumerate(keys):
            if key not in self._index_by_key:
                new_rows.setdefault(key, row)
        for chunk in batched(new_rows, get_chunk_size(frames.n_atoms)):
            rows = np.array([new_rows[key] for key in chunk])
            self.store.append(b"CONF", self.store.encode_frames(frames[rows], source_paths[rows]))
            self._index_by_key.update((key, len(self._keys) + i) for i, key in enumerate(chunk))
            self._keys += chunk
        return np.array([self._index_by_key[key] for key in keys], dtype=np.int64)

    def record_shots(self, result: TaskResult, are_continued: bool = False) -> None:
        """Add finished shots, or replace the capped shots that they continue."""
        if result.final_frames:
            frames, velocities = stack_frames([*result.final_frames.values()])
            self.store.append_checkpoints(result.shots[[*result.final_frames]], frames, velocities)
        self.store.append(b"CONT" if are_continued else b"SHOT", result.shots.tobytes())

    def store_metadata(self, **values: Any) -> None:
        """Store JSON values that a later call needs in order to resume."""
        self.store.append(b"MARK", json.dumps(values).encode())

    def count_completed_shots(self) -> np.ndarray:
        """Count the shots of each configuration, regardless of outcome."""
        return np.bincount(self.store.shots["configuration"], minlength=len(self._keys))

    def get_pending_shots(
        self, configurations: np.ndarray, totals: int | np.ndarray, pairs: bool | np.ndarray
    ) -> np.ndarray:
        """Return the shots that bring each configuration to its total, in execution order.

        A shot is identified by its configuration, draw and direction, and the lowest unused draws
        are selected. An interrupted shot is therefore repeated with the same seed.
        """
        completed = self.store.shots[np.isin(self.store.shots["configuration"], configurations)]
        totals = np.broadcast_to(totals, configurations.shape)
        slot = np.arange(totals.sum()) - np.repeat(np.cumsum(totals) - totals, totals)
        is_paired = np.repeat(np.broadcast_to(pairs, totals.shape), totals)
        shots = np.zeros(len(slot), SHOT)
        shots["configuration"] = np.repeat(configurations, totals)
        shots["draw"] = np.where(is_paired, slot // 2, slot)
        shots["direction"] = np.where(is_paired, 1 - 2 * (slot % 2), 0)

        is_unused = ~np.isin(_encode_shot_ids(shots), _encode_shot_ids(completed))
        unused_before: np.ndarray = np.cumsum(is_unused) - is_unused
        rank = unused_before - unused_before[np.arange(len(slot)) - slot]
        shots = shots[
            is_unused
            & (rank < np.repeat(totals - self.count_completed_shots()[configurations], totals))
        ]

        used_configurations, rows = np.unique(shots["configuration"], return_inverse=True)
        keys = np.array([int(self._keys[i][:16], 16) for i in used_configurations], dtype="u8")[
            rows
        ]
        draws = 2 * shots["draw"].astype("u8") + (shots["direction"] != 0)
        shots["seed"] = (
            _mix_bits(_mix_bits(keys ^ np.uint64(self.store.header["entropy"])) + draws) >> 1
        )
        # Sorted by draw and shuffled within it, so that an interrupted run is still an even sample.
        return shots[np.lexsort((-shots["direction"], shots["seed"], shots["draw"]))]

    def allocate_stream_seed(self) -> int:
        """Return an OpenMM seed that is unique in this file. Random 31-bit seeds would collide."""
        self._stream_count += 1
        if self._stream_count > self.store.metadata.get("streams", 0):
            self.store_metadata(streams=self._stream_count + _RESERVED_STREAM_COUNT)
        return (self.store.header["entropy"] + self._stream_count) % (2**31 - 1) + 1


def _encode_shot_ids(shots: np.ndarray) -> np.ndarray:
    configuration, draw = shots["configuration"].astype("i8"), shots["draw"].astype("i8")
    return (configuration << 34) | (draw << 2) | (shots["direction"] + 1)


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply the SplitMix64 finalizer, a bijective hash of 64-bit integers."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))
