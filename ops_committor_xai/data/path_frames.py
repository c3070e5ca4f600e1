"""Frames drawn from paths."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.display import DisplayMixin


@dataclass(frozen=True, eq=False, repr=False)
class PathFrames(DisplayMixin):
    """Frames from paths.

    Attributes
    ----------
    frames : Frames
        The configurations.
    source_path : ndarray of int
        The id of each frame's path, as in ``Shots.table``, or -1 where it is unknown.
    """

    frames: Frames
    source_path: np.ndarray

    def __len__(self) -> int:
        return len(self.frames)
