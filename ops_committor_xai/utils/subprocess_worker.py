"""Function calls in a child Python process, so that a crash becomes an exception.

``multiprocessing`` would run the user's script again in the child, or fork a process that holds
OpenMM contexts and open HDF5 files.
"""

from __future__ import annotations

import io
import os
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import IO, cast

_BOOTSTRAP_CODE = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "import os; replies = os.fdopen(os.dup(1), 'wb'); os.dup2(2, 1); "
    f"from {__name__} import _serve_requests; _serve_requests(replies)"
)


class SubprocessCrashError(ValueError):
    """The child process exited without returning a result."""


class SubprocessWorker:
    """A child process that starts on the first call and serves calls until it is closed.

    Functions must be importable, and arguments and results picklable. With ``quiet=True``, the
    output of the child is discarded.
    """

    def __init__(self, *, quiet: bool = True) -> None:
        self._quiet = quiet
        self._process: subprocess.Popen[bytes] | None = None

    def call[Result](
        self, function: Callable[..., Result], *args: object, description: str
    ) -> Result:
        """Return ``function(*args)`` from the child process, or raise its exception.

        ``description`` describes the operation in the message of a `SubprocessCrashError`.
        """
        request = pickle.dumps((function, args))
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP_CODE],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL if self._quiet else None,
            )
            self._finalizer = weakref.finalize(self, _kill_process, self._process)
            request = pickle.dumps(sys.path) + request
        process = self._process
        assert process.stdin and process.stdout
        try:
            process.stdin.write(request)
            process.stdin.flush()
            error, result = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            exit_code = process.wait()
            self.close()
            cause = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
            raise SubprocessCrashError(
                f"The process that was {description} crashed ({cause})."
            ) from None
        except BaseException:
            self.close()
            raise
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        """Terminate the child process. A later call starts a new one."""
        if self._process is not None:
            self._finalizer()
            self._process = None

    def __reduce__(self) -> tuple[object, ...]:
        return SubprocessWorker, ()


def run_in_subprocess[Result](
    function: Callable[..., Result], *args: object, description: str, quiet: bool = True
) -> Result:
    """Run one `SubprocessWorker.call` in a new child process."""
    worker = SubprocessWorker(quiet=quiet)
    try:
        return worker.call(function, *args, description=description)
    finally:
        worker.close()


def _kill_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(BrokenPipeError), process:
        pass


def _serve_requests(replies: IO[bytes]) -> None:
    requests = cast(io.BufferedReader, sys.stdin.buffer)
    while requests.peek(1):
        try:
            function, args = pickle.load(requests)
            reply = pickle.dumps((None, function(*args)))
        except Exception as error:
            reply = pickle.dumps((_make_picklable(error), None))
        sys.stdout.flush()
        replies.write(reply)
        replies.flush()
    os._exit(0)


def _make_picklable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
