"""The progress of a collection, an extension or a rate run, from its file.

Only our own append-only files are read, and without a lock. An OPS file is never opened, since a
read can block its writer.
"""

from __future__ import annotations

import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ops_committor_xai.io.rate_file import RateStore, is_rate_file
from ops_committor_xai.io.shot_file import ShotStore, is_shot_file
from ops_committor_xai.sampling.collector.progress import format_standard_error
from ops_committor_xai.sampling.guided.logbook import LogbookStore, get_logbook_path
from ops_committor_xai.sampling.guided.summary import summarize_shots
from ops_committor_xai.sampling.rates.result import ReweightedPaths
from ops_committor_xai.sampling.rates.stored_excursions import build_excursions
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError, UnsupportedSourceError
from ops_committor_xai.utils.file_locks import find_writing_processes
from ops_committor_xai.utils.run_records import RunRecord
from ops_committor_xai.utils.text_formatting import format_duration
from ops_committor_xai.utils.types import FilePath

type RunState = Literal["running", "probably running", "finished", "stopped", "not running"]

# The processes of another machine are invisible, so there a recent write counts as a sign of life.
_MAX_REMOTE_IDLE_SECONDS = 1800.0


@dataclass(frozen=True, repr=False)
class RunStatus(DisplayMixin):
    """The state of the latest call that wrote to a file, as `read_status` returns it.

    Attributes
    ----------
    path : Path
        The file that was read.
    kind : {"collection", "extension", "rate run"}
    state : {"running", "probably running", "finished", "stopped", "not running"}
        A run on another machine is probably running if it wrote in the last half hour. A stopped
        run was interrupted. One that stored no limits is either running or not running.
    count : int
        The shots or steps so far, including those of earlier calls.
    target_count : int or None
        The count at which the call ends.
    unit : str
        What is counted.
    count_per_hour : float or None
        The mean throughput of the call.
    seconds_left : float or None
        The time until a running call reaches its count or its time budget.
    idle_seconds : float
        The time since the last write.
    error : str
        The current statistical error, in words.
    """

    path: Path
    kind: str
    state: RunState
    count: int
    target_count: int | None
    unit: str
    count_per_hour: float | None
    seconds_left: float | None
    idle_seconds: float
    error: str

    def _get_display_parts(self) -> list[str]:
        total = f" of {self.target_count:,}" if self.target_count else ""
        fraction = f" ({self.count / self.target_count:.0%})" if self.target_count else ""
        lines = [
            f"{self.path}: {self.kind}, {self.state}, last written "
            f"{format_duration(max(self.idle_seconds, 1))} ago",
            f"Progress: {self.count:,}{total} {self.unit}{fraction}",
        ]
        if self.count_per_hour:
            lines.append(
                f"Throughput: {float(f'{self.count_per_hour:.3g}'):,.10g} {self.unit} per hour"
            )
        lines.append(f"Error: {self.error}")
        if self.seconds_left is not None:
            lines.append(f"Time left: about {format_duration(max(self.seconds_left, 1))}")
        return lines


class _Progress(NamedTuple):
    kind: str
    completed_count: int
    unit: str
    error: str
    record: dict[str, Any] | None


def read_status(path: FilePath) -> list[RunStatus]:
    """Read the progress of running or finished runs, without disturbing them.

    Parameters
    ----------
    path : path
        A shot file, a rate file, a directory of such files, or a campaign with a logbook or a
        shot file of the same name.

    Returns
    -------
    list of RunStatus
        One for each file.

    Raises
    ------
    UnsupportedSourceError
        If no such file belongs to ``path``.

    Examples
    --------
    >>> (status,) = ocx.read_status("tps.shots")
    >>> status.seconds_left
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}. Check its name and directory.")
    candidates = (
        [path, get_logbook_path(path), path.with_name(f"{path.stem}.shots")]
        if path.is_file()
        else sorted(path.iterdir())
    )
    if is_shot_file(path) or is_rate_file(path):
        candidates = [path]
    statuses = [
        _build_status(file, progress) for file in candidates if (progress := _read_progress(file))
    ]
    if not statuses:
        raise UnsupportedSourceError(
            f"{path} belongs to no collection, extension or rate run. Pass the file or the "
            "directory that the run writes (its --out)."
        )
    return statuses


def _read_progress(path: Path) -> _Progress | None:
    if is_shot_file(path):
        return _read_collection(ShotStore.read(path))
    if is_rate_file(path):
        return _read_rate_run(RateStore.read(path))
    if path.suffix == get_logbook_path("name").suffix and path.is_file():
        return _read_extension(LogbookStore.read(path))
    return None


def _read_collection(store: ShotStore) -> _Progress:
    error = store.metadata.get("error") or "not yet known"
    if len(store.shots) and not store.metadata.get("error"):
        committed = store.shots[store.shots["outcome"] >= 0]
        counts = np.zeros((len(store.source_paths), len(store.header["state_names"])))
        np.add.at(counts, (committed["configuration"], committed["outcome"]), 1)
        error = format_standard_error(counts)
    return _Progress("collection", len(store.shots), "shots", error, store.metadata.get("run"))


def _read_rate_run(store: RateStore) -> _Progress:
    error = "not yet known, since the coordinate is still being learned or equilibrated"
    try:
        result = ReweightedPaths(build_excursions(store)) if store.rounds else None
    except InsufficientDataError:
        result = None
    if result is not None:
        pairs = (result.state_names, result.state_names[::-1])
        rates = [f"rate {a} → {b} {result.get_rate(a, b, force=True)}" for a, b in pairs]
        error = ", ".join(rates) + (" (not converged)" if result.problems else "")
    count = len(store.shots) // 2
    return _Progress("rate run", count, "two-way shots", error, store.metadata.get("run"))


def _read_extension(store: LogbookStore) -> _Progress:
    shots, record = store.shots, store.header.get("origin", {}).get("run")
    step = max(shots[-1].step if shots else 0, record["initial_count"] if record else 0)
    if record and step > record["target_count"]:  # A later script continued this logbook.
        record = None
    error = str(summarize_shots(shots)) if shots else "not yet known"
    return _Progress("extension", step, "steps", error, record)


def _build_status(path: Path, progress: _Progress) -> RunStatus:
    kind, count, unit, error, fields = progress
    now, write_time, record = time.time(), path.stat().st_mtime, fields and RunRecord(**fields)
    is_open = bool(find_writing_processes(path))
    if not record:
        state: RunState = "running" if is_open else "not running"
        return RunStatus(path, kind, state, count, None, unit, None, None, now - write_time, error)
    if record.end_time or (not is_open and record.target_count and count >= record.target_count):
        state = "finished"
    elif is_open:
        state = "running"
    elif record.host != socket.gethostname() and now - write_time < _MAX_REMOTE_IDLE_SECONDS:
        state = "probably running"
    else:
        state = "stopped"
    is_active = state in ("running", "probably running")
    duration = (now if is_active else record.end_time or write_time) - record.start_time
    speed = (count - record.initial_count) / duration if duration > 0 else 0.0
    limits = [3600 * record.hours - duration] if record.hours else []
    if record.target_count and speed:
        limits.append((record.target_count - count) / speed)
    seconds_left = max(min(limits), 0.0) if is_active and limits else None
    return RunStatus(
        path,
        kind,
        state,
        count,
        record.target_count,
        unit,
        3600 * speed or None,
        seconds_left,
        now - write_time,
        error,
    )
