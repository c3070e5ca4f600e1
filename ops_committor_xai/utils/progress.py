"""Progress bars, status messages and warnings, on standard error or in a notebook."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable
from typing import Any, override

from tqdm import TqdmWarning, tqdm

# In a notebook without ipywidgets, this import warns before it falls back to a text bar.
with warnings.catch_warnings(action="ignore", category=TqdmWarning):
    from tqdm.auto import tqdm as interactive_tqdm

_MIN_LOG_INTERVAL_SECONDS = 10.0
_MAX_LOG_INTERVAL_SECONDS = 300.0


class CommittorWarning(UserWarning):
    """Warning about a condition that limits the reliability of a result."""


class _LogFileProgress(tqdm):
    """Progress as plain lines, at intervals that double up to `_MAX_LOG_INTERVAL_SECONDS`."""

    _next_line_seconds = _MIN_LOG_INTERVAL_SECONDS

    @override
    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        elapsed = self.format_dict["elapsed"]
        # tqdm passes msg="" to erase the bar, and then writes a carriage return unless False.
        if msg is not None or elapsed < self._next_line_seconds:
            return False
        self._next_line_seconds = elapsed + min(elapsed, _MAX_LOG_INTERVAL_SECONDS)
        print(self, file=self.fp, flush=True)
        return True

    @override
    def clear(self, nolock: bool = False) -> None:
        """Do nothing, because a line in a log file cannot be erased."""


def create_progress_bar(
    items: Iterable[object] | None = None, *, label: str, show: bool, **options: Any
) -> tqdm:
    """Create a progress display for ``items``, or for manual updates. ``options`` go to tqdm.

    A terminal or notebook gets a bar that appears after one second and is erased when it closes.
    Any other standard error stream, such as a batch job's log, gets an occasional plain line.
    """
    options |= {"desc": label, "disable": not show, "delay": 1.0, "leave": False}
    if sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"):
        return interactive_tqdm(items, **options)
    # ncols=0 omits the graphical bar, and miniters=0 checks the time at every update.
    return _LogFileProgress(items, **options | {"ncols": 0, "miniters": 0})


def log_info(message: str, *, show: bool) -> None:
    """Print a status message on standard error without corrupting an active progress bar."""
    if show:
        tqdm.write(message, file=sys.stderr)


def emit_warning(message: str) -> None:
    """Emit a `CommittorWarning`, which is shown even with ``progress=False`` and by the CLI."""
    warnings.warn(message, CommittorWarning, stacklevel=3)
