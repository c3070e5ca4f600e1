"""Moving frames from memory to a temporary file."""

from __future__ import annotations

import os
import tempfile
import weakref

import numpy as np

from ops_committor_xai.frames.frames import Frames, get_chunk_size
from ops_committor_xai.frames.lazy_frames import LazyFrames


class FrameSpool:
    """Keeps one chunk of frames in memory, and later ones in a file that lives as long as they."""

    def __init__(self) -> None:
        self._resident_count = 0
        self._descriptor: int | None = None

    def store(self, frames: Frames) -> Frames:
        """Return ``frames``, or equal lazy frames if the memory limit has been reached."""
        if isinstance(frames, LazyFrames):
            return frames
        self._resident_count += len(frames)
        if self._resident_count <= get_chunk_size(frames.n_atoms):
            return frames
        if self._descriptor is None:
            with tempfile.TemporaryFile() as temporary_file:
                self._descriptor = os.dup(temporary_file.fileno())
            weakref.finalize(self, os.close, self._descriptor)
        with open(self._descriptor, "ab", closefd=False) as file:
            offset = file.tell()
            file.write(frames.xyz.tobytes())
        dtype, frame_shape, size = frames.xyz.dtype, frames.shape[1:], frames.xyz[0].nbytes

        def read(rows: np.ndarray) -> np.ndarray:
            assert self._descriptor is not None
            blocks = (
                os.pread(self._descriptor, size, offset + row * size) for row in rows.tolist()
            )
            return np.frombuffer(bytearray().join(blocks), dtype).reshape(len(rows), *frame_shape)

        return LazyFrames(read, frames.shape, frames.box, frames.topology, frames.is_periodic)
