"""One collector call: dispatching shots to the workers and recording the results."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import replace

import numpy as np

from ops_committor_xai.data.shots import FAILED, UNCOMMITTED
from ops_committor_xai.frames.frames import Frames, get_chunk_size
from ops_committor_xai.sampling.collector.fingerprints import probe_states
from ops_committor_xai.sampling.collector.locator import StateLocator
from ops_committor_xai.sampling.collector.recorder import ShotRecorder
from ops_committor_xai.sampling.collector.steps import StepWriter
from ops_committor_xai.sampling.collector.tasks import ShootingConfig, Task, TaskResult
from ops_committor_xai.utils.executors import Workers

TASK_SECONDS = 0.5
"""The target duration of a task. Its shots are written to disk when it ends."""

# With more workers, tasks become up to 10 times longer, to limit the coordinator's load.
_MAX_WORKERS_FOR_SHORT_TASKS = 25
_MIN_FAILURES_TO_STOP = 20
_MAX_TASK_GROWTH = 8
_MAX_TASK_SIZE = 4096
_MAX_REPEATS = 100


class Session:
    """Runs the pending shots of a `ShotRecorder`.

    Attributes
    ----------
    deadline : float
        The `time.monotonic` value after which no task starts. Running tasks always finish.
    max_length : int
        The number of frames at which a shot is capped.
    """

    def __init__(
        self,
        config: ShootingConfig,
        recorder: ShotRecorder,
        workers: Workers,
        step_writer: StepWriter | None,
        max_failures: float,
    ) -> None:
        self.config = config
        self.recorder = recorder
        self.store = recorder.store
        self.locator = StateLocator(config.states, config.engine)
        self.deadline = math.inf
        self.max_length = config.max_length
        self._workers = workers
        self._step_writer = step_writer
        self._max_failures = max_failures
        self._queue: deque[np.ndarray] = deque()
        self._task_size = 1
        self._n_completed = self._n_failed = self._n_uncommitted = 0

    def register_frames(self, frames: Frames, source_paths: np.ndarray) -> np.ndarray:
        """Add the frames that are new, and return each frame's configuration index."""
        configurations = self.recorder.register_frames(frames, source_paths)
        if "probes" not in self.store.metadata:
            self.recorder.store_metadata(probes=probe_states(self.store, self.locator))
        return configurations

    def get_state_indices(self, configurations: np.ndarray) -> np.ndarray:
        """Return the state index of each configuration, or `UNCOMMITTED`."""
        frames = self.store.frames
        size = get_chunk_size(frames.n_atoms)
        chunks = (frames[configurations[i : i + size]] for i in range(0, len(configurations), size))
        return np.concatenate(
            [np.empty(0, int), *(self.locator.locate(chunk.xyz, chunk.box) for chunk in chunks)]
        )

    def run_batch(
        self,
        configurations: np.ndarray,
        totals: np.ndarray,
        pairs: np.ndarray,
        on_result: Callable[[TaskResult], object],
        n_returned_frames: int = 0,
    ) -> None:
        """Store a batch's plan and run it. The caller could not recreate the plan after a kill."""
        self.recorder.store_metadata(
            plan=[part.tolist() for part in (configurations, totals, pairs)]
        )
        self.resume_batch(on_result, n_returned_frames)

    def resume_batch(
        self, on_result: Callable[[TaskResult], object], n_returned_frames: int = 0
    ) -> None:
        """Run the remaining shots of the last stored batch."""
        if plan := self.store.metadata.get("plan"):
            self.shoot(
                self.recorder.get_pending_shots(*map(np.array, plan)), on_result, n_returned_frames
            )

    def shoot(
        self,
        pending: np.ndarray,
        on_result: Callable[[TaskResult], object],
        n_returned_frames: int = 0,
    ) -> None:
        """Run and record ``pending``. Results hold each shot's first ``n_returned_frames``."""
        configurations, rows = np.unique(pending["configuration"], return_inverse=True)
        pending["outcome"] = self.get_state_indices(configurations)[rows]
        if len(shots_in_state := pending[pending["outcome"] >= 0]):
            result = TaskResult(shots_in_state, [[] for _ in shots_in_state], 0.0)
            self.recorder.record_shots(result)
            on_result(result)
        frames = self.store.frames

        def create_task(shots: np.ndarray) -> Task:
            configurations, rows = np.unique(shots["configuration"], return_inverse=True)
            return self.create_task(shots, rows, frames[configurations], n_returned_frames)

        with closing(self._run_queue(pending[pending["outcome"] < 0], create_task)) as results:
            for _, result in results:
                self._record_result(result)
                on_result(result)
                self._check_failure_rate(result.shots["outcome"])

    def continue_shots(self, shots: np.ndarray, on_result: Callable[[int], object]) -> None:
        """Run capped ``shots`` on to `max_length`. ``on_result`` receives the number finished.

        A shot without a stored last frame is repeated from its start until it again outlasts its
        old length. That is rejection sampling of the same conditional distribution, whereas
        accepting the first repeat would favor the state that is reached faster.
        """
        # An OPS storage receives whole trajectories, so then every shot is repeated.
        checkpoints = self.store.find_checkpoints(shots)
        has_checkpoint = (checkpoints >= 0) & (self._step_writer is None)
        checkpoint_by_shot = dict(zip(shots.tolist(), checkpoints.tolist(), strict=True))

        def create_task(shots: np.ndarray) -> Task:
            rows = np.arange(len(shots))
            if shots[0].tolist() not in continuable:
                return self.create_task(shots, rows, self.store.frames[shots["configuration"]], 0)
            indices = np.array([checkpoint_by_shot[shot] for shot in shots.tolist()])
            starts, velocities = self.store.read_checkpoints(indices)
            return replace(self.create_task(shots, rows, starts, 0), initial_velocities=velocities)

        continuable, repeated = set(shots[has_checkpoint].tolist()), shots[~has_checkpoint]
        self._run_continuations(shots[has_checkpoint], create_task, on_result)
        for _ in range(_MAX_REPEATS):
            repeated = self._run_continuations(repeated, create_task, on_result)

    def create_task(
        self, shots: np.ndarray, rows: np.ndarray, starts: Frames, n_returned_frames: int
    ) -> Task:
        """Create a task with a new noise stream. ``rows`` indexes ``starts`` for each shot."""
        return Task(
            shots,
            rows,
            starts.xyz,
            starts.box,
            self.recorder.allocate_stream_seed(),
            max(n_returned_frames, self.max_length + 1 if self._step_writer else 0),
            TASK_SECONDS * min(max(self.worker_count / _MAX_WORKERS_FOR_SHORT_TASKS, 1), 10),
            max_length=self.max_length,
        )

    def run_tasks(
        self, get_next_task: Callable[[], Task | None]
    ) -> AbstractContextManager[Iterator[tuple[Task, TaskResult]]]:
        """Run tasks until there are none or the deadline has passed, and yield their results."""
        return closing(
            self._workers.run(
                lambda: None if time.monotonic() > self.deadline else get_next_task(),
                self.store.sync,
            )
        )

    @property
    def worker_count(self) -> int:
        """The number of tasks that can run concurrently."""
        return self._workers.size

    def _run_continuations(
        self,
        shots: np.ndarray,
        create_task: Callable[[np.ndarray], Task],
        on_result: Callable[[int], object],
    ) -> np.ndarray:
        """Record the shots that outlast their old length, and return the others."""
        rejected = [shots[:0]]
        if not len(shots):
            return shots
        with closing(self._run_queue(shots, create_task)) as results:
            for task, result in results:
                previous = task.shots[: len(result.shots)]
                is_accepted = result.shots["length"] > previous["length"]
                is_accepted |= task.initial_velocities is not None
                rejected.append(previous[~is_accepted])
                self._record_result(_select_shots(result, is_accepted), are_continued=True)
                on_result(int(is_accepted.sum()))
        return np.concatenate(rejected)

    def _record_result(self, result: TaskResult, are_continued: bool = False) -> None:
        self.recorder.record_shots(result, are_continued)
        if self._step_writer:
            self._step_writer.write(result)

    def _run_queue(
        self, shots: np.ndarray, create_task: Callable[[np.ndarray], Task]
    ) -> Generator[tuple[Task, TaskResult]]:
        """Run ``shots`` in tasks of about `TASK_SECONDS`, and of at most one chunk of frames."""
        self._queue = deque([shots])
        max_task_size = min(get_chunk_size(self.store.header["shape"][0]), _MAX_TASK_SIZE)

        def get_next_task() -> Task | None:
            while self._queue and not len(self._queue[0]):
                self._queue.popleft()
            if not self._queue:
                return None
            # Toward the end tasks shrink, so that all workers finish together.
            shots_per_worker = sum(map(len, self._queue)) // (2 * self.worker_count - 1)
            size = min(
                self._task_size, max(shots_per_worker, self._task_size // _MAX_TASK_GROWTH, 1)
            )
            shots, self._queue[0] = self._queue[0][:size], self._queue[0][size:]
            return create_task(shots)

        with self.run_tasks(get_next_task) as results:
            for task, result in results:
                self._queue.appendleft(task.shots[len(result.shots) :])
                growth = min(task.seconds / max(result.seconds, 1e-9), _MAX_TASK_GROWTH)
                self._task_size = min(max(int(len(result.shots) * growth), 1), max_task_size)
                yield task, result

    def _check_failure_rate(self, outcomes: np.ndarray) -> None:
        self._n_completed += len(outcomes)
        self._n_failed += int(np.count_nonzero(outcomes == FAILED))
        self._n_uncommitted += int(np.count_nonzero(outcomes == UNCOMMITTED))
        n_unsuccessful = self._n_failed + self._n_uncommitted
        tolerated_count = self._max_failures * self._n_completed + math.sqrt(self._n_completed)
        all_started = not any(map(len, self._queue))
        if (
            all_started
            or n_unsuccessful < _MIN_FAILURES_TO_STOP
            or n_unsuccessful <= tolerated_count
        ):
            return
        if self._n_failed > self._n_uncommitted:
            cause = f"{self._n_failed:,} of {self._n_completed:,} shots were numerically unstable"
            hint = "Check the time step, and that the frames belong to this system and are in nm"
        else:
            cause = (
                f"{self._n_uncommitted:,} of {self._n_completed:,} shots never committed to a "
                f"state in {self.max_length:,} frames"
            )
            hint = (
                "Check the states, look for an intermediate, or raise max_length= (--max-length "
                f"{4 * self.max_length})"
            )
        raise RuntimeError(
            f"Stopped early, because {cause}. {hint}. The completed shots are kept. Pass "
            "max_failures=1 (--max-failures 1) to continue regardless."
        )


def _select_shots(result: TaskResult, is_selected: np.ndarray) -> TaskResult:
    indices = np.flatnonzero(is_selected).tolist()
    final_frames = {
        new_index: result.final_frames[index]
        for new_index, index in enumerate(indices)
        if index in result.final_frames
    }
    trajectories = [result.trajectories[index] for index in indices]
    return TaskResult(result.shots[indices], trajectories, result.seconds, final_frames)
