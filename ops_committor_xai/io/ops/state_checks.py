"""Checking that the user's volumes are the states with which a campaign ran.

None of the campaign's code is loaded. The evidence is its cached CV values, the frames at which
its finished trials stopped, and the end frames of its sampled paths.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import openpathsampling as paths

from ops_committor_xai.cvs.volumes import UNKNOWN, compute_state_key, get_state_names
from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.io.ops.moves import (
    Move,
    Step,
    iter_active_trajectories,
    read_shooting_moves,
    read_steps,
)
from ops_committor_xai.io.ops.records import Record
from ops_committor_xai.io.ops.simulations import Simulation, read_simulation
from ops_committor_xai.io.ops.stored_volumes import (
    PlaceholderCV,
    SnapshotBatch,
    StoredVolumes,
    iter_volume_cvs,
)
from ops_committor_xai.io.ops.trajectories import iter_trajectory_snapshots
from ops_committor_xai.utils.exceptions import IncompatibleDataError

_MAX_STEPS = 200
"""Steps checked per simulation, evenly spaced."""
_FRAMES_PER_END = 4
"""Frames checked at each end of a trial, where it crosses a state's boundary."""
_TOLERANCE = 1e-4
"""Relative and absolute tolerance of CV values: files store coordinates in single precision."""

type _Role = Literal["interior", "trial end", "path start", "path end", "other"]


class _Frame(NamedTuple):
    id: str
    role: _Role
    description: str


def check_states(file: OpsFile, volumes: Sequence[paths.Volume], origin: str) -> None:
    """Raise `IncompatibleDataError` if the volumes, defined in ``origin``, contradict the file."""
    steps_by_simulation = defaultdict(list)
    for step in read_steps(file):
        steps_by_simulation[step.simulation].append(step)
    for simulation_id, steps in steps_by_simulation.items():
        simulation = read_simulation(file, simulation_id)
        indices = np.unique(np.linspace(0, len(steps) - 1, _MAX_STEPS).round().astype(int))
        frames = list(_iter_frames(file, simulation, [steps[i] for i in indices]))
        tables = file.find_snapshot_tables([frame.id for frame in frames])
        frames = [frame for frame, table in zip(frames, tables, strict=True) if table]
        comparison = _Comparison(file, simulation, volumes)
        start = 0
        for ids in file.iter_id_chunks([frame.id for frame in frames]):
            chunk = frames[start : start + len(ids)]
            if conflict := next(comparison.iter_conflicts(SnapshotBatch(file, ids), chunk), None):
                raise IncompatibleDataError(
                    f"The states in {origin} are not those of {file.path}: {conflict}. Define "
                    "them as in the script that ran the campaign."
                )
            start += len(ids)


def _iter_frames(file: OpsFile, simulation: Simulation, steps: list[Step]) -> Iterator[_Frame]:
    for move in read_shooting_moves(file, steps)[0]:
        last = len(move.trial) - 1
        is_finished = simulation.stops_at_states and _is_finished_shot(file, move)
        starts = (move.point, file.parse_reference(move.details.get("modified_shooting_snapshot")))
        # A snapshot and its reverse differ in the last bit of their UUIDs.
        start_keys = {file.parse_uuid(id) >> 1 for id in starts if id}
        offsets = range(min(_FRAMES_PER_END, last + 1))
        for index in sorted({*offsets, last // 2, *(last - offset for offset in offsets)}):
            role: _Role = "other"
            if is_finished and file.parse_uuid(move.trial[index]) >> 1 not in start_keys:
                role = "trial end" if index in (0, last) else "interior"
            description = f"frame {index} of the trial of step {move.step.mccycle}"
            yield _Frame(move.trial[index], role, description)
    if simulation.network is None or simulation.is_tis:
        return
    first_steps: dict[str, int] = {}
    for step, trajectory in iter_active_trajectories(file, steps):
        first_steps.setdefault(trajectory, step.mccycle)
    for trajectory, ids in iter_trajectory_snapshots(file, [*first_steps]):
        description = f"of the current path of step {first_steps[trajectory]}"
        yield _Frame(ids[0], "path start", f"frame 0 {description}")
        yield _Frame(ids[-1], "path end", f"frame {len(ids) - 1} {description}")


def _is_finished_shot(file: OpsFile, move: Move) -> bool:
    """Return whether a stock shooting move ran until it entered a state."""
    mover = file.get_record(move.mover)
    has_other_rule = move.details.keys() & {"stopping_reason", "collector_shot", "shot_outcomes"}
    return not has_other_rule and mover is not None and "Extend" not in mover.cls


class _Comparison:
    """Compares the user's volumes with the states of one simulation."""

    def __init__(
        self, file: OpsFile, simulation: Simulation, volumes: Sequence[paths.Volume]
    ) -> None:
        self._simulation, self._volumes = simulation, volumes
        self._names = get_state_names(volumes)
        self._stored_volumes = StoredVolumes(file)
        self._matches = self._stored_volumes.match_states(simulation.states, volumes)
        self._stored_cvs = {name: PlaceholderCV(file, cv) for name, cv in file.cvs.items()}

    def iter_conflicts(self, batch: SnapshotBatch, frames: Sequence[_Frame]) -> Iterator[str]:
        yield from self._compare_cv_values(batch, frames)
        membership = np.array([_compute_robust_membership(batch, v) for v in self._volumes])
        for index, state in self._matches.items():
            stored = self._stored_volumes.build_volume(state)
            expected = batch.compute_membership(stored, is_stored=True)
            for row in np.flatnonzero(abs(membership[index] - expected) == 1).tolist():
                yield (
                    f"{frames[row].description} is {'outside' if expected[row] else 'inside'} "
                    f"{self._describe_state(batch, index, row)}, but "
                    f"{'inside' if expected[row] else 'outside'} the stored state "
                    f"({compute_state_key(stored)})"
                )
        yield from self._compare_trials(batch, frames, membership)

    def _compare_cv_values(self, batch: SnapshotBatch, frames: Sequence[_Frame]) -> Iterator[str]:
        for name, volume in zip(self._names, self._volumes, strict=True):
            for cv in iter_volume_cvs(volume):
                if cv.name not in self._stored_cvs:
                    continue
                actual = batch.get_cv_values(cv)
                expected = batch.get_cv_values(self._stored_cvs[cv.name])
                is_close = np.isclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE)
                for row in np.flatnonzero(~is_close & ~np.isnan(expected)).tolist():
                    yield (
                        f"in {frames[row].description}, the CV {cv.name!r} of the state {name!r} "
                        f"is {actual[row]:.6g}, but the stored value is {expected[row]:.6g}"
                    )

    def _compare_trials(
        self, batch: SnapshotBatch, frames: Sequence[_Frame], membership: np.ndarray
    ) -> Iterator[str]:
        roles = np.array([frame.role for frame in frames])
        for index in self._matches:
            for row in np.flatnonzero((roles == "interior") & (membership[index] == 1)).tolist():
                yield (
                    f"{frames[row].description} is inside "
                    f"{self._describe_state(batch, index, row)}, but the trial did not stop there"
                )
        allowed_states: dict[_Role, Sequence[Record]] = {
            "trial end": self._simulation.states,
            "path start": self._simulation.initial,
            "path end": self._simulation.final,
        }
        for role, states in allowed_states.items():
            indices = sorted(index for index, state in self._matches.items() if state in states)
            if not states or len(indices) < len(set(states)):
                continue  # The frame may be in a state that the user did not select.
            for row in np.flatnonzero(
                (roles == role) & (membership[indices] == 0).all(axis=0)
            ).tolist():
                outside = " and ".join(self._describe_state(batch, i, row) for i in indices)
                yield f"{frames[row].description} is a {role}, but lies outside {outside}"

    def _describe_state(self, batch: SnapshotBatch, index: int, row: int) -> str:
        volume = self._volumes[index]
        values = {cv.name: batch.get_cv_values(cv)[row] for cv in iter_volume_cvs(volume)}
        suffix = "".join(f"; {name} = {value:.6g}" for name, value in values.items())
        return f"the state {self._names[index]!r} ({compute_state_key(volume)}{suffix})"


def _compute_robust_membership(batch: SnapshotBatch, volume: paths.Volume) -> np.ndarray:
    """Compute the membership, with `UNKNOWN` within the tolerance of the volume's boundary."""
    lower, upper = (
        batch.compute_membership(volume, is_stored=False, relative_shift=shift)
        for shift in (-_TOLERANCE, _TOLERANCE)
    )
    central = batch.compute_membership(volume, is_stored=False)
    return np.where((lower == central) & (central == upper), central, UNKNOWN)
