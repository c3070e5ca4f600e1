"""Running the rounds of a stage: dispatching jobs, exchanging replicas and recording."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from ops_committor_xai.data.shots import FAILED
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.rate_file import ChainState, RateStore, concatenate_records
from ops_committor_xai.sampling.collector.session import TASK_SECONDS
from ops_committor_xai.sampling.rates.exchange import exchange_paths
from ops_committor_xai.sampling.rates.windows import Windows
from ops_committor_xai.sampling.rates.worker import Batch, Job, JobResult
from ops_committor_xai.utils.executors import Workers

_MAX_BATCH_GROWTH = 8
_ROUNDS_PER_BLOCK = 8
"""The rounds whose shooting points share a ``source_path``, so that splits keep them together."""
_MIN_FAILURES_TO_STOP = 20


@dataclass
class _PendingRound:
    chain: int
    rng: np.random.Generator
    jobs: list[Job]
    results: dict[int, JobResult] = field(default_factory=dict)
    n_dispatched: int = 0


class RoundRunner:
    """Advances the chains of a store's last stage. Chains do not wait for each other.

    In a round, a chain shoots once in every window and continues its plain run in both states.

    Attributes
    ----------
    max_shots : float
        The total number of two-way shots at which no more start.
    deadline : float
        The `time.monotonic` value after which no round starts.
    """

    def __init__(
        self, store: RateStore, workers: Workers, on_round: Callable[[int], object]
    ) -> None:
        self.max_shots = self.deadline = math.inf
        self._store, self._workers, self._on_round = store, workers, on_round
        self._queue: deque[_PendingRound] = deque()
        self._owners: dict[int, list[tuple[_PendingRound, int]]] = {}
        self._batch_size, self._n_reserved = 1, 0
        self._n_finished = self._n_unfinished = self._n_failed = 0

    @property
    def is_exhausted(self) -> bool:
        """Whether the budget of shots or of time is spent."""
        return len(self._store.shots) // 2 >= self.max_shots or time.monotonic() > self.deadline

    def run_rounds(self, n_rounds: int, coordinate: bytes) -> None:
        """Run until every chain has ``n_rounds`` rounds in this stage, or the budget is spent."""
        store = self._store
        windows = Windows.from_dict(store.stages[-1].windows)
        self._queue.clear()
        self._n_reserved = len(store.shots) // 2
        for chain in np.argsort([state.n_rounds for state in store.chains], kind="stable").tolist():
            self._enqueue_round(chain, n_rounds)
        batches = self._workers.run(lambda: self._create_batch(windows, coordinate), store.sync)
        with closing(batches):
            for batch, (results, seconds) in batches:
                growth = min(TASK_SECONDS / max(seconds, 1e-9), _MAX_BATCH_GROWTH)
                self._batch_size = max(int(len(results) * growth), 1)
                for (pending, index), result in zip(
                    self._owners.pop(id(batch)), results, strict=True
                ):
                    pending.results[index] = result
                    if len(pending.results) == len(pending.jobs):
                        self._record_round(pending)
                        self._enqueue_round(pending.chain, n_rounds)

    def _enqueue_round(self, chain: int, n_rounds: int) -> None:
        store = self._store
        stage, state = store.stages[-1], store.chains[chain]
        n_shots = int(min(len(state.points), self.max_shots - self._n_reserved))
        if state.n_rounds >= n_rounds or n_shots < 1:
            return
        self._n_reserved += n_shots
        rng = create_generator(store, chain, state.n_rounds)
        points = store.frames[state.points[:n_shots] + state.plain_points]
        points = Frames(points.xyz, points.box, points.topology, points.is_periodic)
        seeds = rng.integers(2**63, size=len(points)).tolist()
        uniforms = rng.random(len(points)).tolist()
        jobs = [Job(points[row], seeds[row], uniforms[row], row) for row in range(n_shots)]
        for index, stay_length in enumerate(stage.stay_lengths):
            tracked_exit = 1 + int(rng.integers(stage.exit_ranges[index]))
            row = n_shots + index
            settings = {"state": index, "stay_length": stay_length, "tracked_exit": tracked_exit}
            jobs.append(Job(points[row], seeds[row], uniforms[row], **settings))
        self._queue.append(_PendingRound(chain, rng, jobs))

    def _create_batch(self, windows: Windows, coordinate: bytes) -> Batch | None:
        if time.monotonic() > self.deadline:
            self._queue = deque(pending for pending in self._queue if pending.n_dispatched)
        n_queued = sum(len(pending.jobs) - pending.n_dispatched for pending in self._queue)
        size = min(self._batch_size, math.ceil(n_queued / self._workers.size))
        owners: list[tuple[_PendingRound, int]] = []
        while len(owners) < size:
            pending = self._queue[0]
            pending.n_dispatched += 1
            # The plain runs are the longest jobs, so they start first.
            owners.append((pending, len(pending.jobs) - pending.n_dispatched))
            if pending.n_dispatched == len(pending.jobs):
                self._queue.popleft()
        if not owners:
            return None
        jobs = [pending.jobs[index] for pending, index in owners]
        batch = Batch(jobs, windows, coordinate, stream_seed=jobs[0].seed % (2**31 - 1) + 1)
        self._owners[id(batch)] = owners
        return batch

    def _record_round(self, pending: _PendingRound) -> None:
        store, chain = self._store, pending.chain
        stage, state = store.stages[-1], store.chains[chain]
        results = [pending.results[index] for index in range(len(pending.jobs))]
        shots, plain_runs, n_windows = results[:-2], results[-2:], len(state.points)
        segments = concatenate_records([result.segments for result in results])
        segments["window"][: len(shots)] = np.arange(len(shots))
        segments["lineage"][: len(shots)] = state.lineages[: len(shots)]
        halves = concatenate_records([result.halves for result in shots])
        halves["configuration"] = np.repeat(state.points[: len(shots)], 2)
        halves["draw"] = len(store.rounds) * n_windows + np.arange(len(halves)) // 2

        offered: list[JobResult | None] = [*shots, *[None] * (n_windows - len(shots))]
        held = exchange_paths(offered, plain_runs, pending.rng)
        if stage.restarts and chain % 2:
            # Each half of the windows climbs from a free excursion, to reach other channels.
            for window in range(n_windows):
                side = int(2 * window >= n_windows)
                if state.lineages[window] < 0 and plain_runs[side].sums is not None:
                    held[window] = n_windows + side
        offered += plain_runs
        lineages = [*state.lineages, *(n_windows + 2 * state.n_rounds + side for side in (1, 2))]
        new_frames = {
            window: result.candidates[window]
            for window, index in enumerate(held)
            if (result := offered[index]) is not None and result.candidates is not None
        }
        # After a transition, a plain run repeats from its start, like a rejected Monte Carlo move.
        for index, result in enumerate(plain_runs):
            if result.final_frame is not None:
                new_frames[n_windows + index] = result.final_frame
        points = np.array(state.points + state.plain_points)
        if new_frames:
            block = (len(store.stages) << 40) + (state.n_rounds // _ROUNDS_PER_BLOCK << 16) + chain
            frames = Frames.concatenate(new_frames.values())
            points[list(new_frames)] = append_configurations(store, frames, block)
        new_state = ChainState(
            points[:n_windows].tolist(),
            [lineages[index] for index in held],
            points[n_windows:].tolist(),
            state.n_rounds + 1,
        )
        stored_frames = [result.frames for result in results if result.frames is not None]
        store.append_round(
            chain,
            new_state,
            halves,
            segments,
            np.concatenate([result.values for result in results]),
            Frames.concatenate(stored_frames) if stored_frames else None,
        )
        self._on_round(len(shots))
        self._check_failure_rate(segments[: len(shots)])

    def _check_failure_rate(self, paths: np.ndarray) -> None:
        worst_ends = np.minimum(paths["start"], paths["end"])
        self._n_finished += int(np.count_nonzero(worst_ends >= 0))
        self._n_unfinished += int(np.count_nonzero(worst_ends < 0))
        self._n_failed += int(np.count_nonzero(worst_ends == FAILED))
        if self._n_unfinished < max(self._n_finished, _MIN_FAILURES_TO_STOP):
            return
        cause = (
            "were numerically unstable. Check the time step"
            if 2 * self._n_failed > self._n_unfinished
            else "reached no state. Look for a third basin between the states, or raise "
            "max_length= (--max-length)"
        )
        raise RuntimeError(
            f"Stopped early, because {self._n_unfinished:,} of "
            f"{self._n_finished + self._n_unfinished:,} shots {cause}."
        )


def create_generator(store: RateStore, *key: int) -> np.random.Generator:
    """Create the generator of one decision in the last stage, which a resumed run repeats."""
    return np.random.default_rng([store.header["entropy"], len(store.stages), len(key), *key])


def append_configurations(store: RateStore, frames: Frames, block: int) -> np.ndarray:
    """Store configurations whose shots may be correlated, and return their indices."""
    first_index = len(store.source_paths)
    source_path = (store.header["entropy"] ^ block) & (2**63 - 1)
    store.append(b"CONF", store.encode_frames(frames, np.full(len(frames), source_path)))
    return first_index + np.arange(len(frames))
