"""Task execution on any executor, with the expensive setup run once per worker."""

from __future__ import annotations

import logging
import math
import multiprocessing
import os
import pickle
import secrets
import signal
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Self

import openmm
import threadpoolctl

from ops_committor_xai.utils.pickling import serialize_for_workers
from ops_committor_xai.utils.processes import count_allocated_cores, kill_descendants

if TYPE_CHECKING:
    from distributed import Client

_MAX_ATTEMPTS = 4
_MAX_CACHED_SETUPS = 2
_POLL_SECONDS = 1.0


type ExecutorLike = futures.Executor | Client | int
"""An executor, a Dask client, or a number of local processes."""


class Workers:
    """A set of workers that each call ``setup()`` once, and then its result on every task.

    Parameters
    ----------
    setup : callable
        Returns the function that runs a task. It may reference engines, volumes, CVs and lambdas.
    executor : Executor, Dask Client or int, optional
        An integer starts that many processes for the duration of a ``with`` block, and restarts
        them if one dies. By default, tasks run in this process.

    Attributes
    ----------
    size : int
        Number of tasks that can run concurrently. It changes with the size of a Dask cluster.
    """

    def __init__(
        self, setup: Callable[[], Callable[[Any], Any]], executor: ExecutorLike | None = None
    ) -> None:
        if isinstance(executor, int) and executor < 1:
            raise ValueError(f"The number of workers must be at least 1, got executor={executor}.")
        if not isinstance(executor, int | None) and not hasattr(executor, "submit"):
            raise TypeError(
                "executor must be a concurrent.futures.Executor, a Dask Client or a number of "
                f"processes, not {executor!r}."
            )
        self.size = 1
        self._setup = setup
        self._executor: Any = None if executor == 1 else executor
        self._process_pool: futures.Executor | None = None
        self._local_function: Callable[[Any], Any] | None = None
        self._token = secrets.token_hex(8)
        self._pickled_setup = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        if self._process_pool is not None:
            _terminate_pool(self._process_pool)
            self._process_pool = None

    def _count_workers(self) -> int:
        if isinstance(self._executor, int | None):
            return self._executor or 1
        if hasattr(self._executor, "nthreads"):
            return max(sum(self._executor.nthreads().values()), 1)
        worker_count = getattr(self._executor, "_max_workers", None) or getattr(
            self._executor, "num_workers", 0
        )
        return worker_count or count_allocated_cores()

    def run(
        self, next_task: Callable[[], Any], while_waiting: Callable[[], object] = lambda: None
    ) -> Generator[tuple[Any, Any], None, None]:
        """Yield each task with its result on completion. The task of a dead worker is resubmitted.

        ``next_task`` is called whenever there is capacity, and returns None if no task is
        available. The run ends when it returns None and no task is pending. ``while_waiting`` is
        called once per second in which no task completes.
        """
        if self._executor is None:
            self._local_function = self._local_function or self._setup()
            while (task := next_task()) is not None:
                yield task, self._local_function(task)
            return
        tasks = _PendingTasks(self)
        try:
            yield from tasks.run(next_task, while_waiting)
        finally:
            for future in tasks.pending:
                future.cancel()

    def _submit(self, task: object, with_setup: bool) -> futures.Future[Any]:
        self._pickled_setup = self._pickled_setup or serialize_for_workers(self._setup)
        arguments = self._token, self._pickled_setup if with_setup else None, task
        if hasattr(self._executor, "nthreads"):
            return self._executor.submit(_run_task, *arguments, pure=False)
        if not isinstance(self._executor, int):
            return self._executor.submit(_run_task, *arguments)
        try:
            self._process_pool = self._process_pool or _create_process_pool(self._executor)
            return self._process_pool.submit(_run_task, *arguments)
        except futures.BrokenExecutor:
            self.__exit__()
            return self._submit(task, with_setup=True)


class _PendingTasks:
    """The submitted tasks of one `Workers.run` call whose results have not been yielded."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self.pending: dict[futures.Future[Any], tuple[object, int]] = {}
        self.finished: SimpleQueue[futures.Future[Any]] = SimpleQueue()
        self.fatal_error: BaseException | None = None

    def run(
        self, next_task: Callable[[], Any], while_waiting: Callable[[], object]
    ) -> Iterator[tuple[Any, Any]]:
        workers, last_count_time = self.workers, -math.inf
        while True:
            if time.monotonic() - last_count_time >= _POLL_SECONDS:
                workers.size, last_count_time = workers._count_workers(), time.monotonic()
            while not self.fatal_error and len(self.pending) < 2 * workers.size:
                if (task := next_task()) is None:
                    break
                self._submit_task(task, attempt=1)
            if not self.pending:
                break
            try:
                future = self.finished.get(timeout=_POLL_SECONDS)
            except Empty:
                while_waiting()
            else:
                yield from self._receive_result(future)
        if self.fatal_error:
            raise RuntimeError(
                "A worker died, and the executor could not recover. Completed work is saved: "
                "repeat the call with a new executor. If workers die immediately, check their "
                "memory limit, and that the script's main code is under `if __name__ == "
                f"'__main__':`. ({self.fatal_error})"
            ) from self.fatal_error

    def _submit_task(self, task: object, attempt: int, with_setup: bool = False) -> None:
        try:
            future = self.workers._submit(task, with_setup)
        except futures.BrokenExecutor as error:
            self.fatal_error = error
            return
        self.pending[future] = task, attempt
        future.add_done_callback(lambda _: self.finished.put(future))

    def _receive_result(self, future: futures.Future[Any]) -> Iterator[tuple[Any, Any]]:
        task, attempt = self.pending.pop(future)
        try:
            result = future.result()
        except Exception as error:
            is_worker_lost = isinstance(error, futures.BrokenExecutor | futures.CancelledError)
            if not (is_worker_lost or type(error).__name__ == "KilledWorker"):
                raise
            if attempt == _MAX_ATTEMPTS:
                self.fatal_error = error
            else:
                self._submit_task(task, attempt + 1, with_setup=True)
            return
        if isinstance(result, _SetupRequest):
            self._submit_task(task, attempt, with_setup=True)
        else:
            yield task, result


class _SetupRequest:
    """Reply of a worker that lacks the setup, which can be megabytes and is sent on request."""


_setup_cache: OrderedDict[str, list[Callable[[Any], Any]]] = OrderedDict()
_setup_cache_lock = threading.Lock()
_inherited_setups: list[object] = []


def _retain_inherited_setups() -> None:
    # Using or destroying an OpenMM context that was made before a fork crashes the process.
    _inherited_setups.extend(_setup_cache.values())
    _setup_cache.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_retain_inherited_setups)


def _run_task(token: str, pickled_setup: bytes | None, task: object) -> object:
    with _setup_cache_lock:
        idle_functions = _setup_cache.setdefault(token, [])
        _setup_cache.move_to_end(token)
        while len(_setup_cache) > _MAX_CACHED_SETUPS:
            _setup_cache.popitem(last=False)
        function = idle_functions.pop() if idle_functions else None
    if function is None:
        if pickled_setup is None:
            return _SetupRequest()
        function = pickle.loads(pickled_setup)()
    result = function(task)
    idle_functions.append(function)
    return result


def _create_process_pool(process_count: int) -> futures.Executor:
    # Spawned, since neither a GPU context nor OpenMM's threads survive a fork.
    thread_count = max(count_allocated_cores() // process_count, 1)
    arguments = (thread_count, logging.root.manager.disable)
    return futures.ProcessPoolExecutor(
        process_count, multiprocessing.get_context("spawn"), _initialize_process, arguments
    )


def _initialize_process(thread_count: int, disabled_log_level: int) -> None:
    logging.disable(disabled_log_level)
    _limit_threads(thread_count)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def get_worker_thread_count() -> int | None:
    """Return this process's share of the cores if it is a worker of ``executor=N``, else None."""
    return getattr(multiprocessing.current_process(), "thread_count", None)


def _limit_threads(thread_count: int) -> None:
    """Limit the threads of libraries that are loaded later, and of those that are loaded."""
    vars(multiprocessing.current_process())["thread_count"] = thread_count
    openmm_threads = os.environ.setdefault("OPENMM_CPU_THREADS", str(thread_count))
    with suppress(openmm.OpenMMException):  # The CPU platform is a plugin.
        openmm.Platform.getPlatformByName("CPU").setPropertyDefaultValue("Threads", openmm_threads)
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = str(thread_count)
        threadpoolctl.threadpool_limits(thread_count)
    if numba := sys.modules.get("numba"):
        numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    else:
        os.environ.setdefault("NUMBA_NUM_THREADS", str(thread_count))


def _exit_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    kill_descendants(os.getpid())
    os._exit(1)


def _terminate_pool(pool: Any) -> None:
    """Terminate a process pool without waiting for its running tasks."""
    for process in list((pool._processes or {}).values()):
        kill_descendants(process.pid)
        process.terminate()
    pool.shutdown(cancel_futures=True)
