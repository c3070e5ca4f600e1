"""Stored OPS volumes without their code, and the user's volumes that correspond to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import openpathsampling as paths

from ops_committor_xai.cvs.base import FramesCV
from ops_committor_xai.cvs.library import LibraryCV
from ops_committor_xai.cvs.volumes import (
    UNKNOWN,
    compute_membership,
    compute_state_key,
    describe_call,
    get_state_names,
)
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.io.ops.objects import ObjectBuilder, UnbuildableObjectError
from ops_committor_xai.io.ops.records import Function, Record
from ops_committor_xai.utils.exceptions import UntrustedCodeError

type State = Record | paths.Volume
"""A stored volume, or one that the user defined."""


class PlaceholderCV:
    """Replaces a stored CV in a volume, so that the volume can be built without its code."""

    def __init__(self, file: OpsFile, record: Record) -> None:
        self.record, self.name = record, record.name
        function = record.function or Function("", "", {})
        keywords = record.fields.get("kwargs", {})
        self.key_text = describe_call(self.name, function.module, function.name, keywords)
        self.get_rebuilt_cv = partial(file.rebuild_cv, record)


class StoredVolumes:
    """Builds the volumes of one file on `PlaceholderCV` objects."""

    def __init__(self, file: OpsFile) -> None:
        self._file = file
        cvs = {cv.uuid: PlaceholderCV(file, cv) for cv in file.get_records("cv")}
        self._builder = ObjectBuilder(get_substitute=lambda record: cvs.get(record.uuid))

    def build_volume(self, state: State) -> State:
        """Build a stored state. One of a user-defined class remains a record."""
        if not isinstance(state, Record):
            return state
        try:
            return self._builder(self._file.resolve_references(state))
        except (UntrustedCodeError, UnbuildableObjectError):
            return state

    def compute_key(self, state: State) -> str:
        return compute_state_key(self.build_volume(state))

    def match_states(
        self, stored_states: Sequence[Record], volumes: Sequence[paths.Volume]
    ) -> dict[int, Record]:
        """Map indices into ``volumes`` to the stored states that they redefine.

        States are matched by definition, then by name, and then, if equally many remain, by order.
        """
        matches: dict[int, Record] = {}
        remaining = list(stored_states)
        names = dict(zip(stored_states, get_state_names(stored_states), strict=True))
        for index, volume in enumerate(volumes):
            key = compute_state_key(volume)
            if state := next((s for s in remaining if self.compute_key(s) == key), None):
                matches[index] = state
                remaining.remove(state)
        for index, volume in enumerate(volumes):
            state = next((s for s in remaining if names[s] == volume.name), None)
            if state and index not in matches:
                matches[index] = state
                remaining.remove(state)
        unmatched = [index for index in range(len(volumes)) if index not in matches]
        if len(unmatched) == len(remaining):
            matches.update(zip(unmatched, remaining, strict=True))
        return matches


class SnapshotBatch:
    """Stored snapshots, whose data is read only when a volume needs it."""

    def __init__(self, file: OpsFile, ids: Sequence[str]) -> None:
        self._file, self._ids = file, ids
        self._values: dict[int, np.ndarray] = {}

    @cached_property
    def _frames(self) -> Frames:
        return self._file.read_frames(self._ids)

    @cached_property
    def _snapshots(self) -> list[paths.BaseSnapshot]:
        return ObjectBuilder().build_snapshots(self._file.read_snapshots(self._ids))

    def compute_membership(
        self, volume: State, *, is_stored: bool, relative_shift: float = 0.0, are_ends: bool = False
    ) -> np.ndarray:
        """Compute 1 inside, 0 outside, or `UNKNOWN` where a stored volume needs its code.

        Each CV value ``x`` is first shifted by ``relative_shift * (1 + abs(x))``. With
        ``are_ends``, the frames ended their trajectories, so one that rounding leaves in doubt is
        inside.
        """
        if not are_ends:
            return self._compute_membership(volume, is_stored, relative_shift, self._is_rounded)
        return np.maximum(
            self._compute_membership(volume, is_stored, relative_shift, lambda _: True),
            self._compute_membership(volume, is_stored, relative_shift, lambda _: False),
        )

    def _is_rounded(self, cv: Any) -> bool:
        return isinstance(cv, PlaceholderCV) and self._file.is_cache_rounded(cv.record)

    def _compute_membership(
        self,
        volume: State,
        is_stored: bool,
        relative_shift: float,
        is_rounded: Callable[[Any], bool],
    ) -> np.ndarray:
        def get_values(cv: Any) -> np.ndarray:
            values = self.get_cv_values(cv)
            if is_rounded(cv):
                # A discrete CV, such as a fraction of contacts, often equals a bound exactly.
                for part in _iter_parts(volume, "lambda_max"):
                    for bound in (part.lambda_min, part.lambda_max):
                        values = np.where(values == float(np.float32(bound)), bound, values)
            return values + relative_shift * (1 + abs(values)) if relative_shift else values

        if is_stored:
            return compute_membership(
                volume, get_values, lambda _: np.full(len(self._ids), UNKNOWN)
            )
        return np.floor(compute_membership(volume, get_values, self._call_volume))

    def _call_volume(self, volume: paths.Volume) -> np.ndarray:
        if id(volume) not in self._values:
            self._values[id(volume)] = np.array([*map(volume, self._snapshots)], dtype=float)
        return self._values[id(volume)]

    def get_cv_values(self, cv: PlaceholderCV | paths.CollectiveVariable) -> np.ndarray:
        """Return the CV's first column, with NaN where a stored CV needs its code."""
        if id(cv) not in self._values:
            is_stored = isinstance(cv, PlaceholderCV)
            self._values[id(cv)] = self._read_values(cv) if is_stored else self._compute_values(cv)
        return self._values[id(cv)]

    def _read_values(self, cv: PlaceholderCV) -> np.ndarray:
        values = self._file.read_cached_values(cv.record, self._ids)[:, 0]
        if np.isnan(values).any() and (rebuilt := cv.get_rebuilt_cv()) is not None:
            return np.where(np.isnan(values), rebuilt.compute(self._frames)[:, 0], values)
        return values

    def _compute_values(self, cv: paths.CollectiveVariable) -> np.ndarray:
        vectorized = LibraryCV.from_ops(cv) or cv
        if isinstance(vectorized, FramesCV) and vectorized.cv_time_reversible:
            return vectorized.compute(self._frames)[:, 0]
        # Like OPS's volumes, this strips the unit of a quantity without converting it.
        values = cv(paths.Trajectory(self._snapshots))
        return np.array([np.ravel(getattr(value, "_value", value))[0] for value in values])


def iter_volume_cvs(volume: State) -> Iterator[Any]:
    """Yield the CVs or placeholders on which a volume and its parts are defined."""
    return (part.collectivevariable for part in _iter_parts(volume, "collectivevariable"))


def _iter_parts(volume: State, attribute: str) -> Iterator[Any]:
    """Yield the volume and its parts, as far as they have ``attribute``."""
    if hasattr(volume, attribute):
        yield volume
    for name in ("volume", "volume1", "volume2"):
        if hasattr(volume, name):
            yield from _iter_parts(getattr(volume, name), attribute)
