"""Raw coordinates as a CV, for systems without molecules."""

from __future__ import annotations

import numpy as np

from ops_committor_xai.cvs.base import PullBack
from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.descriptor import DescriptorCV
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.exceptions import IncompatibleDataError


class CoordinatesCV(DescriptorCV):
    """The coordinates of a toy system, named ``x0``, ``x1`` and so on.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    n_dimensions : int
        Number of coordinates per frame.

    Examples
    --------
    >>> cv = ocx.CoordinatesCV("coordinates", 8)
    """

    def __init__(self, name: str, n_dimensions: int) -> None:
        axes = range(n_dimensions)
        columns = [Column(f"x{axis}") for axis in axes]
        super().__init__(name, None, columns, axes, n_dimensions=n_dimensions)

    @property
    def nondifferentiable_names(self) -> list[str]:
        """An empty list, since every column has a gradient."""
        return []

    def differentiate(self, frames: Frames) -> tuple[np.ndarray, PullBack]:
        def pull_back(cotangents: np.ndarray, gradient: np.ndarray) -> None:
            atoms, axes = np.unravel_index(self.terms, gradient.shape[1:])
            gradient[:, atoms, axes] += cotangents

        return self._compute(frames), pull_back

    def _compute(self, frames: Frames) -> np.ndarray:
        flat = frames.xyz.reshape(len(frames), -1)
        if flat.shape[1] != self.parameters["n_dimensions"]:
            raise IncompatibleDataError(
                f"The CV {self.name!r} has n_dimensions={self.parameters['n_dimensions']}, but the "
                f"frames have {flat.shape[1]} coordinates. Pass frames of the system that it was "
                "defined for."
            )
        return flat.take(self.terms, axis=1)
