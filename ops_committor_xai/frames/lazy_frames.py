"""Frames whose coordinates are read from disk on demand."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, override

import numpy as np

from ops_committor_xai.frames.frames import FrameIndex, Frames, get_chunk_size

type CoordinateReader = Callable[[np.ndarray], np.ndarray]
"""Returns the coordinates (rows, atoms, dimensions) of an array of row indices, in its order."""


class LazyFrames(Frames):
    """Frames that keep their coordinates on disk.

    Indexing, `replace` and `Frames.concatenate` read nothing, and `iter_chunks` reads one chunk at
    a time. Only ``xyz`` and pickling load all coordinates.

    Parameters
    ----------
    read : CoordinateReader
        Reads coordinates. It is called with at most one chunk of rows.
    shape : tuple of int
        The shape of ``xyz``: (frames, atoms, dimensions).
    box, topology, is_periodic
        As in `Frames`.
    fingerprints : sequence of str, optional
        The result of `compute_fingerprints`, if it is known.
    """

    is_lazy = True

    def __init__(
        self,
        read: CoordinateReader,
        shape: Sequence[int],
        box: np.ndarray | None = None,
        topology: object = None,
        is_periodic: bool | None = None,
        *,
        fingerprints: Sequence[str] | None = None,
    ) -> None:
        self._readers, self._frame_shape = [read], tuple(shape[1:])
        self._reader_indices, self._rows = np.zeros(shape[0], dtype=int), np.arange(shape[0])
        self._fingerprints = np.full(shape[0], "", dtype=object)
        if fingerprints is not None:
            self._fingerprints[:] = fingerprints
        topology = getattr(topology, "mdtraj", topology)
        vars(self).update(box=box, topology=topology, is_periodic=is_periodic)

    @classmethod
    def from_segments(
        cls,
        read_segment: Callable[[int], np.ndarray],
        lengths: Sequence[int],
        box: np.ndarray | None = None,
        topology: object = None,
        is_periodic: bool | None = None,
    ) -> LazyFrames:
        """Create frames that are stored in consecutive segments, each of which is read whole."""
        bounds = np.cumsum([0, *lengths])
        frame_shape = read_segment(0).shape[1:]

        def read(rows: np.ndarray) -> np.ndarray:
            segments = np.searchsorted(bounds, rows, side="right") - 1
            parts = (
                (indices, read_segment(segment)[rows[indices] - bounds[segment]])
                for segment, indices in _iter_groups(segments)
            )
            return _scatter_parts(parts, (len(rows), *frame_shape))

        return cls(read, (int(bounds[-1]), *frame_shape), box, topology, is_periodic)

    @cached_property
    def xyz(self) -> np.ndarray:  # type: ignore[override]
        return _scatter_parts(self._iter_parts(), self.shape)

    @property
    @override
    def shape(self) -> tuple[int, ...]:
        return len(self._rows), *self._frame_shape

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: FrameIndex) -> Frames:
        if isinstance(index, int | np.integer):
            index = [int(index)]
        return self.replace(
            box=None if self.box is None else self.box[index],
            _reader_indices=self._reader_indices[index],
            _rows=self._rows[index],
            _fingerprints=self._fingerprints[index],
        )

    @override
    def replace(self, **changes: Any) -> LazyFrames:
        result = object.__new__(LazyFrames)
        vars(result).update(vars(self), **changes)
        vars(result).update(topology=getattr(result.topology, "mdtraj", result.topology))
        vars(result).pop("xyz", None)
        return result

    def load_if_small(self) -> Frames:
        """Return frames in memory if they fit in one chunk, and otherwise these frames."""
        if len(self) > get_chunk_size(self.n_atoms):
            return self
        return Frames(self.xyz, **self.get_attributes())

    @override
    def compute_fingerprints(self) -> list[str]:
        if len(missing := np.flatnonzero(self._fingerprints == "")):
            self._fingerprints[missing] = Frames.compute_fingerprints(self[missing])
        return self._fingerprints.tolist()

    @classmethod
    @override
    def _join_parts(cls, parts: Sequence[Frames], **attributes: Any) -> Frames:
        lazy_parts = [
            part if isinstance(part, LazyFrames) else cls(part.xyz.__getitem__, part.shape)
            for part in parts
        ]
        # Readers that no row refers to are dropped, since they may hold arrays.
        readers: dict[CoordinateReader, int] = {}
        reader_indices = []
        for part in lazy_parts:
            used, inverse = np.unique(part._reader_indices, return_inverse=True)
            new_indices = [readers.setdefault(part._readers[i], len(readers)) for i in used]
            reader_indices.append(np.array(new_indices, dtype=int)[inverse])
        return lazy_parts[0].replace(
            _readers=[*readers],
            _reader_indices=np.concatenate(reader_indices),
            _rows=np.concatenate([part._rows for part in lazy_parts]),
            _fingerprints=np.concatenate([part._fingerprints for part in lazy_parts]),
            **attributes,
        )

    def _iter_parts(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        size = get_chunk_size(self.n_atoms)
        for reader_index, indices in _iter_groups(self._reader_indices):
            for start in range(0, len(indices), size):
                chunk = indices[start : start + size]
                yield chunk, self._readers[reader_index](self._rows[chunk])


def _iter_groups(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct label with its indices, in ascending order."""
    order = np.argsort(labels, kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


def _scatter_parts(
    parts: Iterator[tuple[np.ndarray, np.ndarray]], shape: tuple[int, ...]
) -> np.ndarray:
    """Assemble an array from pairs of ascending row indices and their values."""
    xyz = np.empty(shape, dtype=np.float32)
    for indices, values in parts:
        if len(indices) == len(xyz):
            return values
        xyz = xyz.astype(np.result_type(xyz, values), copy=False)
        xyz[indices] = values
    return xyz
