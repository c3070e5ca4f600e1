"""The collector's progress bar: shots, the time left, and the running error."""

from __future__ import annotations

import time

import numpy as np

from ops_committor_xai.io.shot_file import ShotStore
from ops_committor_xai.sampling.collector.tasks import TaskResult
from ops_committor_xai.utils.progress import create_progress_bar


class ShotProgress:
    """Counts shots toward a total, which may be unknown."""

    def __init__(self, total: int | None, show: bool, deadline: float = np.inf) -> None:
        self._deadline, self._status = deadline, ""
        self.bar = create_progress_bar(label="Shooting", show=show, total=total, unit=" shots")
        self._counts: np.ndarray | None = None
        self._last_update_time = -np.inf

    def track_standard_error(self, store: ShotStore, configurations: np.ndarray) -> None:
        """Display the running standard error of the committors of ``configurations``."""
        self._configurations = configurations
        self._counts = np.zeros((len(store.source_paths), len(store.header["state_names"])))
        _add_outcomes(self._counts, store.shots)

    def update(self, result: TaskResult) -> None:
        """Add a task's finished shots."""
        if self._counts is not None:
            _add_outcomes(self._counts, result.shots)
            if time.monotonic() - self._last_update_time > 0.5:
                self._last_update_time = time.monotonic()
                self.set_status(format_standard_error(self._counts[self._configurations]))
        self.set_status(self._status)
        self.bar.update(len(result.shots))

    def set_status(self, text: str) -> None:
        """Set the text after the bar."""
        self._status = text
        if self._deadline < np.inf:
            remaining_seconds = max(self._deadline - time.monotonic(), 0)
            text += f", at most {self.bar.format_interval(remaining_seconds)} left"
        self.bar.set_postfix_str(text, refresh=False)

    def close(self) -> None:
        self.bar.close()


def format_standard_error(counts: np.ndarray) -> str:
    """Format the RMS standard error of the fraction of shots that reach the last state."""
    counts = counts[counts.sum(axis=1) >= 2]
    if not len(counts):
        return "error needs two shots per frame"
    n = counts.sum(axis=1)
    fraction = counts[:, -1] / n
    error = np.sqrt(np.mean(fraction * (1 - fraction) / (n - 1)))
    return f"standard error of p per frame ±{error:.3f}"


def _add_outcomes(counts: np.ndarray, shots: np.ndarray) -> None:
    committed = shots[shots["outcome"] >= 0]
    np.add.at(counts, (committed["configuration"], committed["outcome"]), 1)
