"""Vectorized assignment of frames to states."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import openpathsampling as paths
from numpy.typing import ArrayLike
from openmm import unit
from openpathsampling.engines import BaseSnapshot, DynamicsEngine
from openpathsampling.engines import openmm as ops_openmm

from ops_committor_xai.cvs.base import FramesCV
from ops_committor_xai.cvs.volumes import (
    compute_membership,
    evaluate_volumes_lazily,
    find_containing_volumes,
)
from ops_committor_xai.data.shots import UNCOMMITTED
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.sampling.collector.geometry import build_direct_kernel
from ops_committor_xai.utils.types import QuantityLike
from ops_committor_xai.utils.units import strip_units

_MAX_CACHED_VALUES = 100_000

type FrameArrays = np.ndarray | Sequence[ArrayLike | None]


class StateLocator:
    """Applies OPS volumes to arrays. It builds snapshots only for CVs that need them."""

    def __init__(self, states: Sequence[paths.Volume], engine: DynamicsEngine) -> None:
        self.states = states
        self.engine = engine
        self._kernels: dict[int, Callable[[np.ndarray, np.ndarray], np.ndarray] | None] = {}

    def locate(
        self,
        xyz: np.ndarray,
        box: np.ndarray | None,
        velocities: np.ndarray | None = None,
        values: dict[int, np.ndarray] | None = None,
    ) -> np.ndarray:
        """Return each frame's state index, or `UNCOMMITTED`. ``values`` receives the CV values."""
        cv_values = {} if values is None else values
        snapshots: list[BaseSnapshot] = []

        def get_snapshots() -> list[BaseSnapshot]:
            snapshots[:] = snapshots or self.build_snapshots(xyz, box, velocities)
            return snapshots

        def get_cv_values(cv: paths.CollectiveVariable) -> np.ndarray:
            if id(cv) not in cv_values:
                cv_values[id(cv)] = self._evaluate_cv(cv, xyz, box, get_snapshots)
            return cv_values[id(cv)]

        is_inside = evaluate_volumes_lazily(self.states, get_cv_values, get_snapshots)
        state_counts = is_inside.sum(axis=1)
        if state_counts.max() > 1:
            raise self._build_overlap_error(np.flatnonzero(is_inside[state_counts.argmax()]))
        return np.where(state_counts, is_inside.argmax(axis=1), UNCOMMITTED)

    def locate_snapshot(self, snapshot: BaseSnapshot) -> int:
        """Return one snapshot's state index, or `UNCOMMITTED`."""
        state_indices = find_containing_volumes(self.states, snapshot)
        if len(state_indices) > 1:
            raise self._build_overlap_error(state_indices)
        return state_indices[0] if state_indices else UNCOMMITTED

    def trim_caches(self) -> None:
        """Clear large caches of SimStore CVs, which otherwise grow with every frame."""

        def trim_cache(cv: paths.CollectiveVariable) -> np.ndarray:
            if len(getattr(cv, "local_cache", None) or ()) > _MAX_CACHED_VALUES:
                cv.local_cache.clear()
            return np.empty(0)

        for state in self.states:
            compute_membership(state, trim_cache, lambda _: np.empty(0))

    def build_snapshots(
        self, xyz: np.ndarray, box: FrameArrays | None, velocities: FrameArrays | None = None
    ) -> list[BaseSnapshot]:
        """Build snapshots of the engine's snapshot class, by default with zero velocities."""
        boxes = [None] * len(xyz) if box is None else box
        velocities = np.zeros_like(xyz) if velocities is None else velocities
        return [_build_snapshot(self.engine, *f) for f in zip(xyz, velocities, boxes, strict=True)]

    def _evaluate_cv(
        self,
        cv: paths.CollectiveVariable,
        xyz: np.ndarray,
        box: np.ndarray | None,
        get_snapshots: Callable[[], list[BaseSnapshot]],
    ) -> np.ndarray:
        values: ArrayLike
        if id(cv) not in self._kernels:
            self._kernels[id(cv)] = build_direct_kernel(cv, xyz.shape[1])
        if box is not None and (kernel := self._kernels[id(cv)]):
            values = kernel(xyz, box)
        elif type(cv) is paths.MDTrajFunctionCV and cv.cv_requires_lists:
            values = cv.f(Frames(xyz, box, cv.topology).to_mdtraj(), **cv.kwargs)
        elif isinstance(cv, FramesCV) and cv.cv_time_reversible:
            values = cv.compute(Frames(xyz, box, getattr(self.engine, "topology", None)))
        else:
            values = [_get_magnitude(value) for value in cv(paths.Trajectory(get_snapshots()))]
        return np.asarray(values, dtype=float).reshape(len(xyz))

    def _build_overlap_error(self, state_indices: Iterable[int]) -> ValueError:
        names = [self.states[index].name for index in state_indices]
        return ValueError(
            f"A frame lies in both {names[0]} and {names[1]}, so the outcome is ambiguous. "
            "Define states that do not overlap."
        )


def _get_magnitude(value: QuantityLike) -> float:
    # An OPS volume compares a Quantity's magnitude, regardless of its unit.
    return value._value if isinstance(value, unit.Quantity) else value


def _build_snapshot(
    engine: DynamicsEngine, xyz: np.ndarray, velocities: ArrayLike | None, box: ArrayLike | None
) -> BaseSnapshot:
    if hasattr(engine, "InternalizedSnapshotClass"):
        engine = engine.internalized_engine
    snapshot_class = (
        engine.descriptor.snapshot_class if engine.descriptor else engine.base_snapshot_type
    )
    xyz, velocities = np.array(xyz, dtype=float), np.array(velocities, dtype=float)
    if issubclass(snapshot_class, ops_openmm.Snapshot):
        return snapshot_class.construct(
            unit.Quantity(xyz, unit.nanometer),
            None
            if box is None
            else unit.Quantity(np.array(strip_units(box), float), unit.nanometer),
            unit.Quantity(velocities, unit.nanometer / unit.picosecond),
            engine=engine,
        )
    if not hasattr(snapshot_class, "__features__"):
        snapshot_class = paths.engines.toy.Snapshot
    fields = {"coordinates": xyz, "velocities": velocities, "box_vectors": box, "engine": engine}
    fields |= {"file_name": "", "file_position": 0}
    return snapshot_class(
        **{key: fields[key] for key in snapshot_class.__features__.variables if key in fields}
    )
