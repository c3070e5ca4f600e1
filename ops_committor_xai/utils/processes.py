"""The cores that a job may use, and ending a process with its descendants."""

from __future__ import annotations

import os
from contextlib import suppress

import psutil

_SCHEDULER_VARIABLES = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NSLOTS", "PBS_NUM_PPN")
_TERMINATION_TIMEOUT_SECONDS = 10


def count_allocated_cores() -> int:
    """Count the cores that the CPU affinity and the batch scheduler allow this process."""
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    limits = (os.environ.get(name, "") for name in _SCHEDULER_VARIABLES)
    return max(min(core_count, next((int(n) for n in limits if n.isdigit()), core_count)), 1)


def kill_descendants(process_id: int) -> None:
    """Kill all processes that a process has started, at any depth."""
    with suppress(psutil.NoSuchProcess):
        for descendant in psutil.Process(process_id).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                descendant.kill()


def stop_launcher(process_id: int) -> None:
    """End a child such as ``mpirun``, which needs SIGTERM to end its ranks on other nodes."""
    with suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(process_id)
        processes = [launcher, *launcher.children(recursive=True)]
        launcher.terminate()
        with suppress(psutil.TimeoutExpired):
            launcher.wait(_TERMINATION_TIMEOUT_SECONDS)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
