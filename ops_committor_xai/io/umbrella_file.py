"""The file format of umbrella windows (``.umbrella``)."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import override

import numpy as np

from ops_committor_xai.data.umbrella_samples import UmbrellaSamples
from ops_committor_xai.data.umbrella_windows import Windows
from ops_committor_xai.frames.lazy_frames import LazyFrames
from ops_committor_xai.frames.topologies import build_topology_from_dict
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.formats import require_version
from ops_committor_xai.utils.journal import JournalStore, RecordLocation
from ops_committor_xai.utils.types import FilePath

MAGIC = b"ocx-umbrella\n"
VERSION = 2


def read_umbrella(path: FilePath) -> UmbrellaSamples:
    """Read the samples in a file of `UmbrellaSampler`, which may still be running.

    The configurations stay in the file, and are read in chunks on demand.

    Parameters
    ----------
    path : path
        File that was passed to `UmbrellaSampler`.

    Returns
    -------
    UmbrellaSamples
        The samples of all windows that have any.

    Raises
    ------
    InsufficientDataError
        If the file has no samples yet.
    CorruptFileError, UnsupportedVersionError
        If the file is damaged, or was written by a later release.
    """
    store = UmbrellaStore.read(path)
    if not any(store.segments):
        raise InsufficientDataError(f"{path} holds no samples yet. Resume UmbrellaSampler.run.")
    return store.to_samples()


@dataclass(frozen=True)
class _StoredSegment:
    """A segment's small arrays, and its location in the file or, without one, its payload."""

    values: np.ndarray
    box: np.ndarray
    record: RecordLocation | bytes
    replica: int


class UmbrellaStore(JournalStore):
    """The records of a file: a header, then windows, their segments and exchanges in any order.

    Attributes
    ----------
    biases, segments, counts : list
        Each window's centers and stiffnesses, its segments, and its number of samples.
    retired : set of int
        The windows that were replaced, whose samples are not used.
    """

    magic = MAGIC
    file_description = "an umbrella file"

    def __init__(self) -> None:
        super().__init__()
        self.biases: list[list[list[float]]] = []
        self.segments: list[list[_StoredSegment]] = []
        self.counts: list[int] = []
        self.retired: set[int] = set()
        self._states: dict[int, _StoredSegment] = {}
        self._has_exchanges = False

    @override
    def _apply_record(self, kind: bytes, payload: bytes, location: RecordLocation | None) -> None:
        if kind == b"HEAD":
            self.header = json.loads(payload)
            require_version(self.header["version"], VERSION, "it")
        elif kind == b"WIND":
            self.biases.append(json.loads(payload))
            self.segments.append([])
            self.counts.append(0)
        elif kind == b"DROP":
            self.retired.update(json.loads(payload))
        elif kind == b"SWAP":
            moves = {window: self._states[source] for window, source in json.loads(payload)}
            self._states |= moves
            self._has_exchanges = True
        else:
            arrays = np.load(io.BytesIO(payload))
            window, values = int(arrays["window"]), arrays["values"]
            replica = self._states[window].replica if window in self._states else window
            self._states[window] = _StoredSegment(
                values, arrays["box"], location or payload, replica
            )
            self.segments[window].append(self._states[window])
            self.counts[window] += len(values)

    def register_windows(self, windows: Windows) -> list[int]:
        """Return the index of each window, after adding those that the file lacks."""
        indices: list[int] = []
        for biases in np.stack([windows.centers, windows.stiffness], axis=1):
            matches = (
                index
                for index, stored in enumerate(self.biases)
                if index not in {*indices, *self.retired}
                and np.allclose(stored, biases, rtol=1e-9, atol=1e-12)
            )
            indices.append(next(matches, len(self.biases)))
            if indices[-1] == len(self.biases):
                self.append(b"WIND", json.dumps(biases.tolist()).encode())
        return indices

    def append_exchange(self, windows: np.ndarray, sources: np.ndarray) -> None:
        """Record that each of ``windows`` continues from the state of its entry in ``sources``."""
        if len(moves := np.column_stack([windows, sources])[windows != sources]):
            self.append(b"SWAP", json.dumps(moves.tolist()).encode())

    def retire_windows(self, indices: np.ndarray) -> None:
        """Record that the samples of these windows are not to be used."""
        self.append(b"DROP", json.dumps(indices.tolist()).encode())

    def get_sampled_indices(self) -> np.ndarray:
        """Return the indices of the windows that have samples, and are not retired."""
        return np.setdiff1d(np.flatnonzero(self.counts), np.array([*self.retired], int))

    def get_windows(self, indices: np.ndarray) -> Windows:
        """Return the windows with the given indices."""
        centers, stiffness = np.array(self.biases)[indices].swapaxes(0, 1)
        return Windows(
            tuple(self.header["names"]), centers, stiffness, np.array(self.header["periods"])
        )

    def get_state_values(self, window: int) -> np.ndarray:
        """Return the biased coordinates of the state from which a window continues."""
        return self._states[window].values[-1]

    def read_state(self, window: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Read the positions, velocities and box from which a window continues."""
        arrays = self._load_arrays(self._states[window])
        return arrays["positions"], arrays["velocities"], self._states[window].box[-1]

    def to_samples(self) -> UmbrellaSamples:
        """Return the samples of the windows of `get_sampled_indices`."""
        header, sampled_windows = self.header, self.get_sampled_indices()
        segments = [segment for window in sampled_windows for segment in self.segments[window]]
        box = np.concatenate([segment.box for segment in segments])
        lengths = [len(segment.values) for segment in segments]
        frames = LazyFrames.from_segments(
            lambda segment_index: self._load_arrays(segments[segment_index])["xyz"],
            lengths,
            box if box.any() else None,
            header["topology"] and build_topology_from_dict(header["topology"]),
            bool(box.any()),
        )
        return UmbrellaSamples(
            self.get_windows(sampled_windows),
            np.repeat(np.arange(len(sampled_windows)), np.array(self.counts)[sampled_windows]),
            np.concatenate([segment.values for segment in segments]),
            header["temperature"],
            header["interval"],
            frames,
            np.repeat([segment.replica for segment in segments], lengths)
            if self._has_exchanges
            else None,
        )

    def _load_arrays(self, segment: _StoredSegment) -> Mapping[str, np.ndarray]:
        if isinstance(segment.record, bytes):
            return np.load(io.BytesIO(segment.record))
        assert self._records is not None
        return np.load(io.BytesIO(self._records[segment.record]))
