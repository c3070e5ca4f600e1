"""Two-way shots and plain runs on the collector's shooters, reduced to CV values as they run."""

from __future__ import annotations

import math
import pickle
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, NamedTuple

import numpy as np

from ops_committor_xai.cvs.features import Features
from ops_committor_xai.cvs.scalars import CoordinateLike, compute_cv_values
from ops_committor_xai.data.shots import FAILED, UNCOMMITTED
from ops_committor_xai.frames.frames import Frames, get_chunk_size
from ops_committor_xai.io.rate_file import FREE_WINDOW, SEGMENT, STAY_WINDOW
from ops_committor_xai.io.shot_file import SHOT
from ops_committor_xai.sampling.collector.tasks import Task, TaskResult
from ops_committor_xai.sampling.rates.windows import Windows

NO_STATE = -1
"""The ``state`` of a job that is a two-way shot."""
_MAX_SPOOL_MEMORY = 2**25
"""Bytes of the running paths that stay in memory. More go to a temporary file."""
_UNLIMITED_LENGTH = 10**9
"""The shooter's cap. The observer caps each excursion, of which a plain run has many."""


@dataclass(frozen=True)
class Job:
    """A two-way shot from ``start`` in ``window``, or a plain run in ``state``.

    A plain run ends after ``stay_length`` frames in its state. Those frames are a Markov chain
    that preserves the equilibrium distribution in the state, and no excursion is cut short. Its
    excursion number ``tracked_exit``, counted from 1, is offered to the windows. ``uniform`` is
    the random number that selects the next shooting point.
    """

    start: Frames
    seed: int
    uniform: float
    window: int = 0
    state: int = NO_STATE
    stay_length: int = 0
    tracked_exit: int = 1


@dataclass(frozen=True)
class Batch:
    """The jobs of one task. ``coordinate`` is a pickled `Coordinate`."""

    jobs: Sequence[Job]
    windows: Windows
    coordinate: bytes
    stream_seed: int


@dataclass(frozen=True)
class Coordinate:
    """The q of a model or CV, with the sign that makes it increase toward B. Without one, q = 0."""

    source: CoordinateLike | None
    sign: int = 1

    def __call__(self, frames: Frames) -> np.ndarray:
        if self.source is None:
            return np.zeros(len(frames), np.float32)
        return (self.sign * compute_cv_values(self.source, frames)).astype(np.float32)


@dataclass(frozen=True)
class JobResult:
    """The paths of one job.

    Attributes
    ----------
    segments : ndarray of SEGMENT
        A shot's path, or a plain run's stay followed by its excursions.
    values : ndarray, shape (n_frames, 1 + n_columns)
        q and the recorded CVs in the frames of the segments.
    frames : Frames or None
        Those frames, if trajectories are stored.
    halves : ndarray of SHOT
        The forward and backward halves of a shot.
    sums : ndarray, shape (n_windows,) or None
        The bias of the shot's path, or of the tracked excursion. None if that cannot be continued.
    candidates : Frames or None
        For each window, a frame of that path, drawn with the window's weight.
    final_frame : Frames or None
        The start of the next plain run, if this one ended in its state.
    """

    segments: np.ndarray
    values: np.ndarray
    frames: Frames | None
    halves: np.ndarray
    sums: np.ndarray | None
    candidates: Frames | None
    final_frame: Frames | None


class _Recording(NamedTuple):
    """The rows of each run, and each row's state, recorded values and position in the spool."""

    rows_by_run: list[np.ndarray]
    states: np.ndarray
    values: np.ndarray
    positions: np.ndarray


class PathWorker:
    """Runs a `Batch`, and returns the result of each job and the elapsed seconds."""

    def __init__(
        self,
        create_shooter: Callable[[], Callable[[Task], TaskResult]],
        cvs: Features | None,
        max_length: int,
        stores_frames: bool,
    ) -> None:
        self._shooter, self._cvs = create_shooter(), cvs
        self._max_length, self._stores_frames = max_length, stores_frames
        self._pickled_coordinate, self._coordinate = b"", Coordinate(None)

    def __call__(self, batch: Batch) -> tuple[list[JobResult], float]:
        if batch.coordinate != self._pickled_coordinate:
            self._coordinate = pickle.loads(batch.coordinate)
            self._pickled_coordinate = batch.coordinate
        with tempfile.SpooledTemporaryFile(_MAX_SPOOL_MEMORY) as spool:
            recorder = _FrameRecorder(
                batch.jobs, self._evaluate, self._max_length, spool, self._stores_frames
            )
            task = Task(
                recorder.shots,
                recorder.job_indices,
                recorder.starts.xyz,
                recorder.starts.box,
                batch.stream_seed,
                n_returned_frames=0,
                seconds=math.inf,
                max_length=_UNLIMITED_LENGTH,
                observer=recorder.observe_frames,
            )
            result = self._shooter(task)
            recording = recorder.finish()
            results = [
                self._build_result(job, run, result.shots, batch.windows, recorder, recording)
                for job, run in zip(batch.jobs, recorder.first_runs.tolist(), strict=True)
            ]
        return results, result.seconds

    def _build_result(
        self,
        job: Job,
        run: int,
        shots: np.ndarray,
        windows: Windows,
        recorder: _FrameRecorder,
        recording: _Recording,
    ) -> JobResult:
        rows_by_run, states, values, positions = recording
        run_rows, start_index, final_frame, sums, candidates = rows_by_run[run], *[None] * 4
        if job.state == NO_STATE:
            halves = shots[run : run + 2].copy()
            half_rows = rows_by_run[run : run + 2]
            segments, rows = _join_halves(halves, half_rows, states, self._max_length)
            path_rows = rows if min(segments.item(0)[:2]) >= 0 else None
            start_index = len(half_rows[1]) - 1
        else:
            halves, has_failed, path_rows = shots[:0], shots["outcome"][run] == FAILED, None
            segments, rows = _split_plain_run(job.state, run_rows, states, has_failed)
            if job.tracked_exit < len(segments) and segments["end"][job.tracked_exit] == job.state:
                path_rows = np.split(rows, np.cumsum(segments["length"]))[job.tracked_exit]
            if states[run_rows[-1]] == job.state and not has_failed:
                final_frame = recorder.read_frames(positions[run_rows[-1:]])
        if path_rows is not None:
            sums, indices = _select_frames(job, values[path_rows, 0], start_index, windows)
            candidates = recorder.read_frames(positions[path_rows[indices]])
        frames = recorder.read_frames(positions[rows]) if self._stores_frames else None
        return JobResult(segments, values[rows], frames, halves, sums, candidates, final_frame)

    def _evaluate(self, frames: Frames) -> np.ndarray:
        return compute_recorded_values(self._coordinate, self._cvs, frames)


def compute_recorded_values(
    coordinate: Coordinate, cvs: Features | None, frames: Frames
) -> np.ndarray:
    """Compute q and then the columns of ``cvs``, in single precision."""
    columns = [coordinate(frames)] + ([] if cvs is None else [cvs.compute(frames)])
    return np.column_stack(columns).astype(np.float32)


class _FrameRecorder:
    """Observes the runs of a batch, two for each shot, and decides when each ends.

    Frames are evaluated one chunk at a time. Those that may become shooting points go to ``spool``.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        evaluate: Callable[[Frames], np.ndarray],
        max_length: int,
        spool: IO[bytes],
        spools_all: bool,
    ) -> None:
        self._evaluate, self._max_length = evaluate, max_length
        self._spool, self._spools_all = spool, spools_all
        self.starts = Frames.concatenate(job.start for job in jobs)
        run_counts = [2 if job.state == NO_STATE else 1 for job in jobs]
        self.job_indices = np.repeat(np.arange(len(jobs)), run_counts)
        self.first_runs = np.cumsum(run_counts) - run_counts
        self.shots = np.zeros(len(self.job_indices), SHOT)
        self.shots["direction"] = -1
        self.shots["direction"][self.first_runs] = 1
        self.shots["seed"], self._states, self._stay_lengths, self._tracked_exits = (
            np.repeat([getattr(job, name) for job in jobs], run_counts)
            for name in ("seed", "state", "stay_length", "tracked_exit")
        )
        # A shot is one excursion that has already begun.
        is_shot = self._states == NO_STATE
        self._exit_counts, self._outside_lengths = is_shot.astype(int), is_shot.astype(int)
        self._inside_counts = np.zeros(len(self.shots), int)
        xyz = self.starts.xyz
        self._dtype = np.dtype([("box", xyz.dtype, (3, 3)), ("xyz", xyz.dtype, xyz.shape[1:])])
        self._chunk_size, self._n_buffered = get_chunk_size(self.starts.n_atoms), 0
        self._buffer: list[tuple[np.ndarray, ...]] = []
        self._chunks: list[tuple[np.ndarray, ...]] = []
        self._add_frames(self.first_runs, xyz, self.starts.box, self._states[self.first_runs])

    def observe_frames(
        self, runs: np.ndarray, xyz: np.ndarray, box: np.ndarray | None, states: np.ndarray
    ) -> np.ndarray:
        """Record a new frame of each of ``runs``, and return which of them have ended."""
        runs, states = np.array(runs), np.array(states)
        is_outside = states < 0
        outside_lengths = (self._outside_lengths[runs] + 1) * is_outside
        self._outside_lengths[runs] = outside_lengths
        self._exit_counts[runs] += outside_lengths == 1
        self._inside_counts[runs] += ~is_outside
        self._add_frames(runs, xyz, box, states)
        has_stayed = self._inside_counts[runs] >= self._stay_lengths[runs]
        has_arrived = has_stayed | (states != self._states[runs])
        return np.where(is_outside, outside_lengths > self._max_length, has_arrived)

    def finish(self) -> _Recording:
        """Return the record of all frames."""
        self._flush_buffer()
        runs, states, values, is_spooled = map(np.concatenate, zip(*self._chunks, strict=True))
        order = np.argsort(runs, kind="stable")
        stops = np.cumsum(np.bincount(runs, minlength=len(self.shots))).tolist()
        rows_by_run = [order[start:stop] for start, stop in pairwise([0, *stops])]
        return _Recording(rows_by_run, states, values, np.cumsum(is_spooled) - 1)

    def read_frames(self, positions: np.ndarray) -> Frames:
        """Read frames by their positions in the spool."""
        content = bytearray()
        for position in positions.tolist():
            self._spool.seek(position * self._dtype.itemsize)
            content += self._spool.read(self._dtype.itemsize)
        rows = np.frombuffer(content, self._dtype)
        return Frames(rows["xyz"], None if self.starts.box is None else rows["box"])

    def _add_frames(
        self, runs: np.ndarray, xyz: np.ndarray, box: np.ndarray | None, states: np.ndarray
    ) -> None:
        box = np.zeros((len(runs), 3, 3)) if box is None else np.array(box)
        xyz = np.array(xyz, self.starts.xyz.dtype)
        counts = self._exit_counts[runs], self._inside_counts[runs]
        self._buffer.append((runs, xyz, box, states, *counts))
        self._n_buffered += len(runs)
        if self._n_buffered >= self._chunk_size:
            self._flush_buffer()

    def _flush_buffer(self) -> None:
        if not self._buffer:
            return
        runs, xyz, box, states, exit_counts, inside_counts = map(
            np.concatenate, zip(*self._buffer, strict=True)
        )
        self._buffer, self._n_buffered, starts = [], 0, self.starts
        values = self._evaluate(
            Frames(xyz, None if starts.box is None else box, starts.topology, starts.is_periodic)
        )
        if not np.isfinite(values[:, 0]).all():
            raise ValueError("The coordinate is not finite in a frame. Pass one that always is.")
        is_spooled = self._spools_all | np.where(
            states < 0,
            exit_counts == self._tracked_exits[runs],
            inside_counts == self._stay_lengths[runs],
        )
        rows = np.empty(np.count_nonzero(is_spooled), self._dtype)
        rows["box"], rows["xyz"] = box[is_spooled], xyz[is_spooled]
        self._spool.write(rows.tobytes())
        self._chunks.append((runs, states, values, is_spooled))


def _join_halves(
    halves: np.ndarray, half_rows: Sequence[np.ndarray], states: np.ndarray, max_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Fill in the outcomes of ``halves`` that have not failed, and return their path and rows."""
    forward, backward = half_rows
    end, start = halves["outcome"] = [
        FAILED if outcome == FAILED else states[rows[-1]]
        for rows, outcome in zip(half_rows, halves["outcome"].tolist(), strict=True)
    ]
    halves["length"] = len(forward) - 1, len(backward)
    rows = np.concatenate([backward[::-1], forward])
    rows = rows[states[rows] < 0]
    # The cap applies to the whole path, since a cap on each half breaks detailed balance.
    if len(rows) > max_length and end >= 0:
        end = UNCOMMITTED
    return np.array([(start, end, 0, 0, len(rows))], SEGMENT), rows


def _split_plain_run(
    state: int, rows: np.ndarray, all_states: np.ndarray, has_failed: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the segments of a plain run in ``state``, and their rows."""
    states = all_states[rows]
    visits = np.flatnonzero(states >= 0)
    lengths, ends = np.diff(visits) - 1, states[visits[1:]]
    if states[-1] < 0 or has_failed:
        lengths = np.append(lengths, len(rows) - 1 - visits[-1])
        ends = np.append(ends, FAILED if has_failed else UNCOMMITTED)
    # The stay holds the frame at which each of these steps began.
    stay_rows = rows[visits[: len(lengths)]]
    is_excursion = (lengths > 0) | (ends != state)
    segments = np.zeros(1 + np.count_nonzero(is_excursion), SEGMENT)
    segments["start"], segments["window"] = state, FREE_WINDOW
    segments[0] = (state, state, STAY_WINDOW, 0, len(stay_rows))
    segments["end"][1:], segments["length"][1:] = ends[is_excursion], lengths[is_excursion]
    return segments, np.concatenate([stay_rows, rows[states < 0]])


def _select_frames(
    job: Job, q: np.ndarray, start_index: int | None, windows: Windows
) -> tuple[np.ndarray, np.ndarray]:
    """Return a path's bias in each window, and the index of the frame that each would shoot from.

    With the frames sorted by q, the last shooting point has a uniformly distributed quantile in its
    window. The opposite quantile is then uniform too, so each window selects with its own weights,
    but q changes more than by an independent draw.
    """
    order = np.argsort(q, kind="stable")
    weights = np.exp(windows.compute_log_weights(q[order]), dtype=float)
    cumulative = np.cumsum(weights, axis=0)
    quantile = job.uniform
    if start_index is not None:
        cell = (order == start_index).argmax(), job.window
        quantile = (cumulative[cell] - job.uniform * weights[cell]) / cumulative[-1, job.window]
    return cumulative[-1], order[(cumulative >= (1 - quantile) * cumulative[-1]).argmax(axis=0)]
