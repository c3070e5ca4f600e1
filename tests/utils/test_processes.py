import os

import openmm
import pytest

from ops_committor_xai.utils.executors import Workers
from ops_committor_xai.utils.processes import count_allocated_cores


@pytest.mark.parametrize(("affinity", "slurm", "expected"), [(64, "6", 6), (4, "6", 4), (8, "", 8)])
def test_count_allocated_cores_respects_affinity_and_slurm(monkeypatch, affinity, slurm, expected):
    monkeypatch.setattr(os, "environ", {"SLURM_CPUS_PER_TASK": slurm})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)), raising=False)
    assert count_allocated_cores() == expected


def test_workers_divide_the_allocated_cores(monkeypatch):
    monkeypatch.delenv("OPENMM_CPU_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "14")

    def get_thread_count(_):
        return openmm.Platform.getPlatformByName("CPU").getPropertyDefaultValue("Threads")

    tasks = iter([1])
    with Workers(lambda: get_thread_count, 2) as workers:
        assert [*workers.run(lambda: next(tasks, None))] == [(1, "7")]
