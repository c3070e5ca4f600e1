"""The record that a long call stores at its start, from which its progress is computed."""

from __future__ import annotations

import json
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace

from ops_committor_xai.utils.journal import JournalStore


@dataclass(frozen=True)
class RunRecord:
    """The start and the limits of a call. Files store the fields by name.

    Attributes
    ----------
    initial_count : int
        The number of shots or steps in the file at the start.
    target_count : int or None
        The number at which the call ends.
    hours : float or None
        The time budget.
    start_time, end_time : float
        Seconds since the epoch. ``end_time`` is None unless the call has returned.
    host : str
        The machine of the writing process.
    """

    initial_count: int
    target_count: int | None = None
    hours: float | None = None
    start_time: float = field(default_factory=time.time)
    end_time: float | None = None
    host: str = field(default_factory=socket.gethostname)


@contextmanager
def record_run(store: JournalStore, record: RunRecord) -> Iterator[None]:
    """Store ``record`` as the metadata ``run``, and its end time if the block succeeds."""
    store.append(b"MARK", json.dumps({"run": asdict(record), "error": None}).encode())
    yield
    store.append(
        b"MARK", json.dumps({"run": asdict(replace(record, end_time=time.time()))}).encode()
    )
