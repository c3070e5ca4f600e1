"""Registration and measurement of cases. Memory is read from /proc, so this requires Linux."""

import contextlib
import ctypes
import gc
import io
import os
import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Case:
    label: str
    base_size: int
    unit: str
    warm_up_size: int
    prepare: Callable[[int], Callable[[], object]]


CASES: dict[str, Case] = {}


def register_case(label, base_size, unit, warm_up_size=None):
    """Register `prepare(size)`, which builds input in an empty directory and returns a workload.

    An unmeasured run at `warm_up_size`, by default a tenth of `base_size`, imports and compiles.
    """

    def register(prepare):
        CASES[label] = Case(
            label, base_size, unit, warm_up_size or max(base_size // 10, 1), prepare
        )
        return prepare

    return register


def read_memory_megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def get_cpu_seconds():
    """Return the CPU time of this process and of its terminated children."""
    return sum(os.times()[2:4]) + time.process_time()


def measure_case(prepare, size):
    """Return the workload's CPU seconds, and the peak memory in MB that it adds to this process."""
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        os.chdir(directory)
        workload = prepare(size)
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # Freed memory would hide the workload's allocations.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        resident, start = read_memory_megabytes("VmRSS"), get_cpu_seconds()
        workload()
        result = get_cpu_seconds() - start, max(read_memory_megabytes("VmHWM") - resident, 0)
        os.chdir("/")
    return result
