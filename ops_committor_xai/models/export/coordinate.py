"""A scalar function of features, with its gradient by the atomic coordinates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ops_committor_xai.cvs.features import Features
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.models.export.columns import translate_features
from ops_committor_xai.models.export.program import InexpressibleError, Program


class Head(Protocol):
    """A scalar function of raw feature values: a network or a formula."""

    def differentiate(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the values (rows,) and their derivatives (rows, columns)."""

    def translate(self, program: Program, columns: Sequence[str]) -> str:
        """Return the function's expression, given those of the columns."""


@dataclass(frozen=True, eq=False)
class Coordinate:
    """``head`` of ``features``. A call gives the values (frames,) and their gradient."""

    features: Features
    head: Head

    def __call__(self, frames: Frames) -> tuple[np.ndarray, np.ndarray]:
        x, pull_back = self.features.differentiate(frames)
        values, cotangents = self.head.differentiate(x)
        gradient = np.zeros(frames.shape)
        pull_back(cotangents, gradient)
        return values, gradient

    def build_program(self) -> Program:
        """Translate the coordinate into definitions, or raise `InexpressibleError`."""
        program = Program()
        columns = [text for text in translate_features(program, self.features) if text is not None]
        if len(columns) < len(self.features.columns):
            raise InexpressibleError
        program.result = self.head.translate(program, columns)
        return program
