"""Harmonic windows: their centers, force constants and bias energies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from ops_committor_xai.utils.display import DisplayMixin


class Coordinate(Protocol):
    """The part of a `BiasCoordinate` that windows depend on."""

    @property
    def name(self) -> str: ...

    @property
    def period(self) -> float: ...


@dataclass(frozen=True, repr=False)
class Windows(DisplayMixin):
    """Harmonic restraints ½ k (x - center)² on one or more coordinates.

    Attributes
    ----------
    names : tuple of str
        The names of the coordinates.
    centers, stiffness : ndarray, shape (n_windows, n_coordinates)
        The centers, and the force constants k in kJ/mol per squared unit of the coordinate.
    periods : ndarray, shape (n_coordinates,)
        The periods, with 0 for a coordinate that is not periodic.
    """

    names: tuple[str, ...]
    centers: np.ndarray
    stiffness: np.ndarray
    periods: np.ndarray

    @classmethod
    def from_coordinates(
        cls, coordinates: Sequence[Coordinate], centers: ArrayLike, stiffness: ArrayLike
    ) -> Windows:
        """Validate the arguments, and broadcast ``stiffness`` over windows and coordinates."""
        names = tuple(coordinate.name for coordinate in coordinates)
        if not names or len(set(names)) < len(names):
            raise ValueError(
                f"coordinates has the names {names}. Pass at least one, each with a unique name."
            )
        center_matrix = np.array(centers, dtype=float)
        force_constants = np.array(stiffness, dtype=float)
        if len(names) == 1:
            center_matrix, force_constants = (
                array[:, None] if array.ndim == 1 else array
                for array in (center_matrix, force_constants)
            )
        if center_matrix.shape[1:] != (len(names),) or not center_matrix.size:
            raise ValueError(
                f"centers has shape {np.shape(centers)}. Pass one row per window, with a value "
                f"for each of {', '.join(names)}."
            )
        try:
            force_constants = np.broadcast_to(force_constants, center_matrix.shape).copy()
        except ValueError:
            raise ValueError(
                f"stiffness has shape {np.shape(stiffness)}. Pass one number, one for each "
                f"coordinate, or an array of shape {center_matrix.shape}."
            ) from None
        if not np.isfinite([center_matrix, force_constants]).all() or (force_constants < 0).any():
            raise ValueError("centers and stiffness must be finite, and stiffness not negative.")
        periods = np.array([coordinate.period for coordinate in coordinates], dtype=float)
        return cls(names, center_matrix, force_constants, periods)

    def __len__(self) -> int:
        return len(self.centers)

    def compute_offsets(self, values: np.ndarray, window: int) -> np.ndarray:
        """Subtract a window's center from ``values``, with the minimum image for periodic ones."""
        return wrap_offsets(values - self.centers[window], self.periods)

    def compute_bias_energies(
        self, values: np.ndarray, window_indices: slice | Sequence[int] | np.ndarray = slice(None)
    ) -> np.ndarray:
        """Compute the bias of the selected windows, in kJ/mol, as (n_windows, n_samples)."""
        centers, stiffness = self.centers[window_indices], self.stiffness[window_indices]
        energies = [
            k[:, None] / 2 * wrap_offsets(x - center[:, None], period) ** 2
            for x, center, k, period in zip(
                values.T, centers.T, stiffness.T, self.periods, strict=True
            )
        ]
        return np.sum(energies, axis=0)

    def compute_min_bias_energies(self, values: np.ndarray, window: int) -> np.ndarray:
        """Compute each window's minimum bias, in kJ/mol, over the bounding box of ``values``."""
        offsets = self.compute_offsets(values, window)
        box_center = self.centers[window] + (offsets.max(axis=0) + offsets.min(axis=0)) / 2
        gaps = (
            np.abs(wrap_offsets(self.centers - box_center, self.periods))
            - np.ptp(offsets, axis=0) / 2
        )
        return (self.stiffness / 2 * gaps.clip(min=0) ** 2).sum(axis=1)

    def format_label(self, window: int) -> str:
        """Format a window's index and center for messages."""
        center = zip(self.names, self.centers[window], strict=True)
        return f"window {window} ({', '.join(f'{name} = {x:.4g}' for name, x in center)})"


def wrap_offsets(offsets: np.ndarray, periods: np.ndarray | float) -> np.ndarray:
    """Apply the minimum-image convention. A period of 0 means not periodic."""
    return offsets - periods * np.round(offsets / np.where(periods > 0, periods, np.inf))
