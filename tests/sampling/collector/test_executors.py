import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import openpathsampling as paths
import pandas as pd
import pytest

from ops_committor_xai import CommittorCollector
from ops_committor_xai.utils.executors import Workers

FORK = multiprocessing.get_context("fork")
# Forking skips the imports in each worker. The children use none of the parent's threads.
pytestmark = [
    pytest.mark.usefixtures("frozen_garbage_collector"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]


def collect_shots(system, frames, n_shots, path=None, executor=None):
    collector = CommittorCollector(system.engine, system.states, path, executor, seed=0)
    return collector.run(frames, n_shots).table


def make_system_that_kills_one_worker(system, marker_path):
    """Rebuild the states on a CV that kills the first worker to call it 100 times."""
    parent, calls = os.getpid(), []

    def position(snapshot):
        if os.getpid() != parent:
            calls.append(1)
            if len(calls) == 100 and not marker_path.exists():
                marker_path.touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return np.float64(snapshot.xyz[0][0])

    x = paths.FunctionCV("x", position)
    states = paths.CVDefinedVolume(x, -9, -0.8), paths.CVDefinedVolume(x, 0.8, 9)
    return replace(system, states=(states[0].named("A"), states[1].named("B")))


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, lambda n: ProcessPoolExecutor(n, FORK)])
def test_executor_matches_serial_run(pool, wells, well_frames, peptide, peptide_frames):
    with pool(2) as executor:
        toy = collect_shots(wells, well_frames, 10, executor=executor)
        molecule = collect_shots(peptide, peptide_frames, 20, executor=executor)
    pd.testing.assert_frame_equal(toy, collect_shots(wells, well_frames, 10))
    serial_table = collect_shots(peptide, peptide_frames, 20)
    assert molecule.seed.equals(serial_table.seed)
    assert (molecule.outcome == serial_table.outcome).mean() > 0.7  # Same velocities, other noise.


def test_workers_call_setup_once_per_process():
    def setup():
        setup_id = os.urandom(8)
        return lambda task: (os.getpid(), setup_id)

    with ProcessPoolExecutor(2, FORK) as pool:
        workers, worker_ids = Workers(setup, pool), set()
        for _ in range(2):
            tasks = iter(range(30))
            results = dict(workers.run(lambda tasks=tasks: next(tasks, None)))
            assert sorted(results) == list(range(30))
            worker_ids |= set(results.values())
    assert len(worker_ids) == len({process for process, _ in worker_ids})


def test_run_resumes_after_broken_pool(wells, well_frames, tmp_path):
    system, path = make_system_that_kills_one_worker(wells, tmp_path / "died"), tmp_path / "a.shots"
    with ProcessPoolExecutor(2, FORK) as pool, pytest.raises(RuntimeError, match="A worker died"):
        collect_shots(system, well_frames, 20, path, pool)
    with ProcessPoolExecutor(2, FORK) as pool:
        resumed = collect_shots(system, well_frames, 20, path, pool)
    pd.testing.assert_frame_equal(resumed, collect_shots(wells, well_frames, 20))


def test_integer_executor_replaces_dead_process(wells, well_frames, tmp_path, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_context", lambda *_: FORK)  # It saves the imports.
    system = make_system_that_kills_one_worker(wells, tmp_path / "died")
    table = collect_shots(system, well_frames, 20, executor=2)
    assert (tmp_path / "died").exists()
    pd.testing.assert_frame_equal(table, collect_shots(wells, well_frames, 20))


def test_dask_executor_survives_dead_worker(wells, well_frames, peptide, tmp_path):
    distributed = pytest.importorskip("distributed")
    system = make_system_that_kills_one_worker(wells, tmp_path / "died")
    cluster_options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
        "local_directory": str(tmp_path),
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **cluster_options) as cluster,
        distributed.Client(cluster) as client,
    ):
        table = collect_shots(system, well_frames, 20, tmp_path / "a.shots", client)
        assert len(collect_shots(peptide, [peptide.snapshot], 10, executor=client)) == 10
    assert (tmp_path / "died").exists()
    pd.testing.assert_frame_equal(table, collect_shots(wells, well_frames, 20))


def test_workers_receive_engine_and_states_from_open_storage(peptide, tmp_path):
    storage = paths.Storage(str(tmp_path / "setup.nc"), "w", template=peptide.snapshot)
    phi = paths.FunctionCV("cached", lambda s: float(s.xyz[0][0])).with_diskcache()
    storage.save([peptide.snapshot, phi, peptide.engine, *peptide.states])
    storage.close()
    storage = paths.Storage(str(tmp_path / "setup.nc"), "r")
    unreachable_state = paths.CVDefinedVolume(storage.cvs["cached"], 98, 99).named("C")
    states = (storage.volumes["A"], storage.volumes["B"], unreachable_state)
    loaded = replace(peptide, engine=storage.engines["engine"], states=states)
    with ProcessPoolExecutor(1, FORK) as pool:
        table = collect_shots(loaded, [storage.snapshots[0]], 10, executor=pool)
    storage.close()
    assert set(table.outcome) == {"A", "B"}


LAMBDA_STATES_SCRIPT = """
import openpathsampling as paths
import ops_committor_xai as ocx
from ops_committor_xai.systems.toys import two_wells

def get_position(snapshot):
    return snapshot.xyz[0][0]

if __name__ == "__main__":
    toy = two_wells(n_spectators=0, friction=2.5)
    x = paths.FunctionCV("x", lambda snapshot: get_position(snapshot))
    states = [paths.CVDefinedVolume(x, -9, -0.8), paths.CVDefinedVolume(x, 0.8, 9)]
    serial, parallel = (
        ocx.CommittorCollector(toy.engine, states, None, executor, seed=0).run([toy.snapshot], 6)
        for executor in (None, 2)
    )
    print(parallel.n_shots, parallel.table.equals(serial.table))
"""


@pytest.mark.parametrize("has_main_file", [True, False], ids=["script", "notebook"])
def test_integer_executor_runs_lambda_states_defined_in_main(has_main_file, tmp_path):
    script_path = tmp_path / "collect.py"
    script_path.write_text(LAMBDA_STATES_SCRIPT)
    # As in a notebook, the workers cannot import the __main__ of `python -c`.
    arguments = [script_path] if has_main_file else ["-c", LAMBDA_STATES_SCRIPT]
    output = subprocess.check_output([sys.executable, *arguments], text=True)
    assert output.splitlines()[-1] == "6 True"


def test_workers_propagate_task_error():
    tasks = iter([1, 0])
    with ThreadPoolExecutor(1) as pool, pytest.raises(ZeroDivisionError):
        list(Workers(lambda: lambda task: 1 / task, pool).run(lambda: next(tasks, None)))
