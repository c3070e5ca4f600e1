"""Plain runs inside the states, whose frames have a known committor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ops_committor_xai.frames.frames import get_chunk_size
from ops_committor_xai.io.shot_file import SHOT
from ops_committor_xai.sampling.collector.session import Session
from ops_committor_xai.sampling.collector.tasks import Task, TaskResult, stack_frames

# The first round enters the states. The later ones continue from its frames, or try again.
_ROUND_FRACTIONS = (0.2, 0.5, 1.0)
_MIN_RUN_LENGTH = 5
_MIN_SHOT_LENGTHS_PER_RUN = 3
_MIN_FRAMES_PER_STATE, _MAX_FRAMES_PER_STATE = 50, 300


def sample_states(session: Session, fraction: float) -> None:
    """Extend the plain runs until they have at most ``fraction`` as many frames as the shots."""
    store, state_count = session.store, len(session.config.states)
    total_length = int(fraction * store.shots["length"].sum(dtype=np.int64))
    chunk_size = get_chunk_size(store.header["shape"][0])
    frame_count = min(max(4 * chunk_size, _MIN_FRAMES_PER_STATE), _MAX_FRAMES_PER_STATE)
    stride = max(math.ceil(total_length / state_count / frame_count), 1)
    # A remainder that is not worth a round is kept until there are more shots.
    if total_length - _get_used_length(session) <= total_length / 10:
        return
    for round_fraction in _ROUND_FRACTIONS:
        length = int(round_fraction * (total_length - _get_used_length(session))) // state_count
        tasks = iter([*_plan_runs(session, length, stride)])
        with session.run_tasks(partial(next, tasks, None)) as results:
            for task, result in results:
                _record_run(session, task, result)


def _get_used_length(session: Session) -> int:
    return session.store.metadata.get("state_run_length", 0)


def _plan_runs(session: Session, length_per_state: int, stride: int) -> Iterator[Task]:
    """Yield runs that continue from a state's latest frames, or repeat a shot that entered it."""
    store, state_count = session.store, len(session.config.states)
    shots = np.sort(store.shots, order=["seed", "direction"])
    max_run_count = max(math.ceil(session.worker_count / state_count), 2)
    min_length = max(_MIN_SHOT_LENGTHS_PER_RUN * shots["length"].mean(), _MIN_RUN_LENGTH)
    run_count = int(np.clip(length_per_state // min_length, 1, max_run_count))
    length = length_per_state // run_count
    if length < _MIN_RUN_LENGTH:
        return
    run_id = _get_used_length(session)
    rng = np.random.default_rng([store.header["entropy"], run_id])
    frames, index = store.get_state_frames()
    for state in range(state_count):
        rows = np.flatnonzero(index["state"] == state)[::-1]
        run_ends = rows[np.unique(-index["run"][rows], return_index=True)[1]]
        entering = shots[(shots["outcome"] == state) & (shots["length"] <= length // 2)]
        if len(entering):
            entering = entering[entering["length"] <= np.median(entering["length"])]
        for run in range(run_count):
            # Alternate runs go deeper into the state, and enter it by another route.
            if len(run_ends) and (run % 2 == 0 or not len(entering)):
                shot, start = np.zeros(1, SHOT), frames[run_ends[run % len(run_ends)]]
                shot["seed"] = rng.integers(2**63)
            elif len(entering):
                shot = entering[rng.integers(len(entering), size=1)]
                start = store.frames[shot["configuration"]]
            else:
                continue
            shot["draw"] = run_id = run_id + 1
            task = session.create_task(shot, np.zeros(1, int), start, length + 1)
            yield replace(task, max_length=length, ignores_states=True, frame_stride=stride)


def _record_run(session: Session, task: Task, result: TaskResult) -> None:
    # The length is recorded first, so that a kill cannot make the runs exceed their budget.
    session.recorder.store_metadata(
        state_run_length=_get_used_length(session) + (task.max_length or 0)
    )
    trajectory = result.trajectories[0][1:]
    if not trajectory:
        return
    frames, velocities = stack_frames(trajectory)
    states = session.locator.locate(frames.xyz, frames.box, velocities)
    if (is_inside := states >= 0).any():
        run_id = int(task.shots["draw"][0])
        session.store.append_state_frames(frames[is_inside], states[is_inside], run_id)
