"""The collector's speed: against stock OPS and bare dynamics, in recording, and on two cores.

python -m benchmarks.collector [vacuum] [water] [recording] [scaling]

Only ``scaling`` measures wall-clock time, so it needs two idle cores.
"""

import io
import logging
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import openmm
import openpathsampling as paths

from benchmarks.timing import measure_cpu_seconds, report_ratio
from ops_committor_xai import CommittorCollector
from ops_committor_xai.sampling.collector import collector as collector_module
from ops_committor_xai.sampling.collector.tasks import TaskResult
from ops_committor_xai.systems.alanine import alanine_dipeptide
from ops_committor_xai.systems.alanine_water import alanine_in_water
from ops_committor_xai.systems.nacl import nacl_in_water


def make_collector(system, path=None, executor=None, **options):
    return CommittorCollector(
        system.engine, system.states, path, executor, seed=0, progress=False, **options
    )


def get_path_frames(system):
    return [frame for seed in range(20) for frame in system.initial_path(seed)[1:-1]]


def benchmark_vacuum(directory):
    system = alanine_dipeptide(seed=0)
    frames = get_path_frames(system)
    barrier_frames = [frame for frame in frames if abs(system.phi(frame)) < 0.1]
    for label, starts in (("barrier frames", barrier_frames), ("all path frames", frames)):
        shot_seconds, step_seconds = [], []
        for repeat in range(3):
            path, start = directory / f"{label}{repeat}.shots", time.process_time()
            table = make_collector(system, path).run(starts, 4000 // len(starts)).table
            shot_seconds.append((time.process_time() - start) / len(table))
            step_seconds.append(
                measure_cpu_seconds(lambda: system.engine.integrator.step(50_000), 1) / 50_000
            )
        steps = table["length"].mean() * system.engine.n_steps_per_frame
        overhead = min(shot_seconds) / steps / min(step_seconds)
        print(f"{label}, {steps:.0f} steps per shot: {overhead:.2f} × dynamics")
        storage = paths.Storage(str(directory / f"{label}.nc"), "w", template=system.snapshot)
        report_ratio(
            "  CommittorSimulation",
            min(shot_seconds),
            time_stock_simulation(system, starts, storage),
        )
        storage.close()
        report_ratio(
            "  the same, saving nothing",
            min(shot_seconds),
            time_stock_simulation(system, starts, None),
        )


def time_stock_simulation(system, starts, storage):
    states, shots_per_frame = list(system.states), -(-120 // len(starts))
    stock = paths.CommittorSimulation(storage, system.engine, states, system.randomizer, starts)
    stock.output_stream = io.StringIO()
    return measure_cpu_seconds(lambda: stock.run(shots_per_frame), repeats=1) / (
        shots_per_frame * len(starts)
    )


def benchmark_water(directory):
    """Measure the time outside the integrator in the same run as the time inside it."""
    for build_system, n_aimless in ((nacl_in_water, 50), (alanine_in_water, 300)):
        system, integrator_seconds = build_system(platform="CPU", seed=0), []
        system.engine.options["n_steps_per_frame"] = 10
        frames = make_collector(system).aimless([system.snapshot], n_aimless).frames[1:]
        collector = make_collector(system, directory / f"{build_system.__name__}.shots")
        collector.run([system.snapshot], 1)  # Exclude the one-time context creation.
        timed = wrap_with_timer(openmm.LangevinMiddleIntegrator.step, integrator_seconds)
        with mock.patch.object(openmm.LangevinMiddleIntegrator, "step", timed):
            start = time.process_time()
            n_shots = len(collector.run(frames, 4).table)
            total = time.process_time() - start
        print(
            f"{build_system.__name__}, {system.topology.n_atoms} atoms, "
            f"{len(frames)} frames × 4 shots, "
            f"{10 * len(integrator_seconds) / n_shots:.0f} steps per shot: "
            f"{total / sum(integrator_seconds):.3f} × dynamics"
        )


def wrap_with_timer(step, seconds):
    def timed(integrator, step_count):
        start = time.process_time()
        step(integrator, step_count)
        seconds.append(time.process_time() - start)

    return timed


def benchmark_recording(directory):
    """Time recording, with workers that return immediately and report a typical duration."""
    system = alanine_dipeptide(seed=0)
    frames = get_path_frames(system)
    for label, executor in (("one process", nullcontext), ("Dask", open_dask_client)):
        with executor() as workers:
            for shots_per_task, n_tasks in ((1, 400), (500, 200)):
                with mock.patch.object(
                    collector_module, "create_shooter", make_instant_shooter(shots_per_task)
                ):
                    collector = make_collector(
                        system, directory / f"{label}{shots_per_task}.shots", workers
                    )
                collector.run(frames, 1)
                start, wall = time.process_time(), time.monotonic()
                n_shots = len(
                    collector.run(frames, 1 + shots_per_task * n_tasks // len(frames)).table
                )
                cpu, wall = time.process_time() - start, time.monotonic() - wall
                n_shots -= len(frames)
                print(
                    f"recording, {label}, {shots_per_task} shots per task: {n_shots / cpu:,.0f} "
                    f"shots per second of coordinator CPU time ({n_shots / wall:,.0f} wall-clock)"
                )


def make_instant_shooter(shots_per_task):
    def shoot(task):
        shots = task.shots.copy()
        shots["outcome"], shots["length"] = 1, 1
        return TaskResult(shots, [[]] * len(shots), task.seconds * len(shots) / shots_per_task)

    return lambda config: shoot


@contextmanager
def open_dask_client():
    """Start a cluster whose scheduler runs in the coordinator's process, as in dask-jobqueue."""
    from distributed import Client, LocalCluster

    logging.disable(logging.WARNING)
    local_options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, silence_logs=logging.ERROR, **local_options
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def benchmark_scaling(directory):
    system = alanine_dipeptide(seed=0)
    frames, seconds = get_path_frames(system), {1: [], 2: []}
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        list(pool.map(warm_up, range(2)))
        for repeat, process_count in enumerate((1, 2) * 3):
            collector = make_collector(
                system, directory / f"{repeat}.shots", pool if process_count == 2 else None
            )
            start = time.monotonic()
            collector.run(frames, 12_000 // len(frames))
            seconds[process_count].append(time.monotonic() - start)
    report_ratio(
        "12,000 shots: two processes against no executor", min(seconds[2]), min(seconds[1])
    )


def warm_up(_):
    time.sleep(2)  # Long enough for both processes to have started.


if __name__ == "__main__":
    parts = {
        "vacuum": benchmark_vacuum,
        "water": benchmark_water,
        "recording": benchmark_recording,
        "scaling": benchmark_scaling,
    }
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as temporary_directory:
            parts[name](Path(temporary_directory))
