"""Base class of this package's CVs: named columns, computed for many frames at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import mdtraj as md
import numpy as np
import openpathsampling as paths
from numpy.typing import ArrayLike
from openpathsampling.netcdfplus import chaindict

from ops_committor_xai.cvs.columns import Column, as_columns
from ops_committor_xai.frames.frames import Frames, FramesLike, count_frames, iter_chunks
from ops_committor_xai.utils.text_formatting import format_list

type PullBack = Callable[[np.ndarray, np.ndarray], None]
"""Adds the vector-Jacobian product of cotangents (frames, columns) to a gradient array."""

_ATOMS_PER_GRADIENT_CHUNK = 8_000


class NoGradientError(ValueError):
    """Features that a gradient requires are discontinuous, tabulated or user-defined."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(names)
        self.names = names

    def __str__(self) -> str:
        return (
            f"The features {format_list([repr(name) for name in self.names], 5)} have no usable "
            "gradient: they jump, or their code is not one of this package's descriptors. Retrain "
            "without them, with fit(shots, features=model.features.select_differentiable())."
        )


class Differentiable:
    """The gradient interface of CVs and `Features`."""

    @property
    def nondifferentiable_names(self) -> list[str]:
        """The names of the columns that have no usable gradient."""
        raise NotImplementedError

    def differentiate(self, frames: Frames) -> tuple[np.ndarray, PullBack]:
        """Compute the values for one chunk, and a function for their vector-Jacobian product.

        Parameters
        ----------
        frames : Frames
            Configurations in memory.

        Returns
        -------
        values : numpy.ndarray of shape (n_frames, n_columns)
        pull_back : callable
            ``pull_back(cotangents, gradient)`` adds Σ cotangent × ∂value/∂x to ``gradient``, a
            float64 array with the shape of the coordinates.

        Raises
        ------
        NoGradientError
            If a column has no usable gradient.
        """
        raise NoGradientError(self.nondifferentiable_names)

    def compute_vjp(self, frames: FramesLike, cotangents: ArrayLike) -> np.ndarray:
        """Compute the gradient of a weighted sum of the columns (a vector-Jacobian product).

        Parameters
        ----------
        frames : FramesLike
            A snapshot, a list of snapshots, or an OPS or MDTraj trajectory.
        cotangents : ArrayLike
            The weights, which broadcast to the shape (n_frames, n_columns).

        Returns
        -------
        numpy.ndarray of shape (n_frames, n_atoms, 3)
            Derivatives by the coordinates in nm. A virtual site counts as an independent atom.

        Raises
        ------
        NoGradientError
            If a column has no usable gradient.
        """
        frame_count, start = count_frames(frames), 0

        def compute_chunk(chunk: Frames) -> np.ndarray:
            nonlocal start
            values, pull_back = self.differentiate(chunk)
            weights = np.broadcast_to(cotangents, (frame_count, values.shape[1]))
            gradient = np.zeros(chunk.xyz.shape)
            pull_back(np.array(weights[start : start + len(chunk)], float, order="C"), gradient)
            start += len(chunk)
            return gradient

        return compute_gradient_in_chunks(compute_chunk, frames)


class FramesCV(paths.CollectiveVariable, Differentiable):
    """An OPS CV with named columns that is computed from `Frames`.

    Called on a snapshot, a CV of one column gives a float and any other a vector. Called on an
    OPS or MDTraj trajectory, it gives an array with one such entry for each frame.

    A subclass implements ``_compute``, ``to_dict`` and ``from_dict``. Its dictionary contains only
    ``name`` and JSON data, which both OPS storage formats and model files can store.

    Attributes
    ----------
    columns : tuple of Column
        Description of each column.
    """

    def __init__(
        self, name: str, columns: Iterable[str | Column], cv_time_reversible: bool = True
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(
                f"The first argument of {type(self).__name__}, name, must be a nonempty string, "
                f"got {name!r:.80}."
            )
        super().__init__(name, cv_time_reversible=cv_time_reversible)
        self.columns = as_columns(columns)
        self._eval_dict = chaindict.Function(self._eval, requires_lists=True)
        self._post: chaindict.ChainDict = self._single_dict > self._eval_dict

    @property
    def names(self) -> list[str]:
        """The name of each column."""
        return [column.name for column in self.columns]

    @property
    def nondifferentiable_names(self) -> list[str]:
        """The names of the columns that have no usable gradient."""
        return self.names

    def compute(self, frames: FramesLike) -> np.ndarray:
        """Compute the values of all columns, without using OPS's caches.

        Parameters
        ----------
        frames : FramesLike
            A snapshot, a list of snapshots, or an OPS or MDTraj trajectory.

        Returns
        -------
        numpy.ndarray of shape (n_frames, n_columns)
            The values, two-dimensional even for one frame or one column.

        Raises
        ------
        IncompatibleDataError
            If the frames belong to a different system than the CV.
        """
        return compute_in_chunks(self._compute, frames, len(self.columns))

    def _compute(self, frames: Frames) -> np.ndarray:
        """Compute the values for one chunk, as an array (frames, columns)."""
        raise NotImplementedError

    def _eval(self, snapshots: list[paths.BaseSnapshot]) -> list[float] | list[np.ndarray]:
        values = self.compute(snapshots)
        return values[:, 0].tolist() if len(self.columns) == 1 else list(values)

    def __getitem__(self, frames: FramesLike) -> Any:
        if isinstance(frames, paths.BaseSnapshot):
            value = self._post[frames]
            return float(value) if len(self.columns) == 1 else np.array(value, dtype=float)
        if isinstance(frames, Frames | md.Trajectory) or count_frames(frames) == 0:
            values = self.compute(frames)
            return values[:, 0] if len(self.columns) == 1 else values
        return np.array(self._post[frames], dtype=float)

    __call__ = __getitem__

    def __reduce__(self) -> tuple[object, ...]:
        # For worker processes: OPS's caches hold weak references, which cannot be pickled.
        return type(self).from_dict, (self.to_dict(),), {"__uuid__": self.__uuid__}

    def __repr__(self) -> str:
        preview = ", ".join(self.names[:3]) + (", …" if len(self.columns) > 3 else "")
        size = "" if len(self.columns) == 1 else f", {len(self.columns)} columns: {preview}"
        return f"<{type(self).__name__} {self.name!r}{size}>"


def compute_in_chunks(
    compute: Callable[[Frames], np.ndarray], frames: FramesLike, width: int
) -> np.ndarray:
    """Stack the results of `compute` over chunks. `width` is the column count for empty input."""
    frame_count = count_frames(frames)
    values = np.empty((0, width))
    start = 0
    for chunk in iter_chunks(frames):
        part = np.asarray(compute(chunk), dtype=float).reshape(len(chunk), -1)
        if len(chunk) == frame_count:
            return part
        if start == 0:
            values = np.empty((frame_count, part.shape[1]))
        values[start : start + len(chunk)] = part
        start += len(chunk)
    return values


def compute_gradient_in_chunks(
    compute: Callable[[Frames], np.ndarray], frames: FramesLike
) -> np.ndarray:
    """Stack the gradients of chunks so small that their intermediate results stay in the cache.

    Frames with NaN or infinite coordinates get a gradient of NaN.
    """
    gradient, start = np.empty((0, 0, 3)), 0
    for chunk in iter_chunks(frames):
        if start == 0:
            gradient = np.empty((count_frames(frames), *chunk.xyz.shape[1:]))
        for part in iter_chunks(chunk, max(_ATOMS_PER_GRADIENT_CHUNK // chunk.n_atoms, 1)):
            rows = gradient[start : start + len(part)]
            rows[:] = compute(part)
            rows[~np.isfinite(part.xyz).all(axis=(1, 2))] = np.nan
            start += len(part)
    return gradient


def find_package_cv_class(class_name: str) -> type[FramesCV] | None:
    """Find a CV class of this package by name. Stored definitions can use no other class."""
    for cls in FramesCV.descendants():
        if cls.__name__ == class_name and cls.__module__.startswith("ops_committor_xai."):
            return cls
    return None
