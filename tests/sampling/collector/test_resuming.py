import multiprocessing
import os
import resource
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import openmm
import openpathsampling as paths
import pandas as pd
import pytest

from ops_committor_xai import CommittorCollector, read_shots
from ops_committor_xai.io.shot_file import read_shot_file
from ops_committor_xai.sampling.collector import session
from ops_committor_xai.systems.alanine import alanine_dipeptide
from ops_committor_xai.systems.toys import two_wells

FORK = multiprocessing.get_context("fork")
# Forking skips the imports in each child. The children use none of the parent's threads.
pytestmark = [
    pytest.mark.usefixtures("frozen_garbage_collector"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]


@pytest.fixture
def default_sigint_handler():
    """Make SIGINT raise KeyboardInterrupt. A background job starts with SIGINT ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def collect_shots(system, frames, path, n_shots, **options):
    options = {"seed": 0, "progress": False, **options}
    return CommittorCollector(system.engine, system.states, path, **options).run(frames, n_shots)


def start_process(function, *args, **options):
    process = FORK.Process(target=function, args=args, kwargs=options)
    process.start()
    return process


def count_shots(path):
    """Count the shots in a file that a run may be creating."""
    try:
        return len(read_shot_file(path).table)
    except (FileNotFoundError, ValueError):
        return 0


def wait_for_more_shots(path, old_count, process):
    while count_shots(path) <= old_count and process.is_alive():
        time.sleep(0.002)


def read_outcomes(path):
    return read_shot_file(path).table.set_index("seed")[["outcome", "length"]]


@pytest.mark.parametrize("name", ["wells", "peptide"])
def test_repeated_kills_lose_and_duplicate_no_shots(name, request, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "TASK_SECONDS", 0.003)  # Frequent writes, so kills interrupt some.
    system, path, rng = (
        request.getfixturevalue(name),
        tmp_path / "a.shots",
        np.random.default_rng(0),
    )
    frames, previous_outcomes = [system.snapshot], None
    collect_shots(system, frames, path, 1)
    for _ in range(50):
        old_count = count_shots(path)
        run = start_process(collect_shots, system, frames, path, 10_000)
        if rng.random() < 0.8:
            wait_for_more_shots(path, old_count, run)
        time.sleep(rng.uniform(0, 0.02))
        run.kill()
        run.join()
        assert run.exitcode == -signal.SIGKILL
        outcomes = read_outcomes(path)
        assert outcomes.index.is_unique
        assert previous_outcomes is None or outcomes.loc[previous_outcomes.index].equals(
            previous_outcomes
        )
        previous_outcomes = outcomes

    total = len(previous_outcomes) + 20
    assert total > 40
    resumed = collect_shots(system, frames, path, total).table
    assert read_outcomes(path).loc[previous_outcomes.index].equals(previous_outcomes)
    uninterrupted = collect_shots(system, frames, None, total).table
    # The toy's noise belongs to the shot, so there even each outcome and length is the same.
    columns = list(resumed) if name == "wells" else ["configuration", "seed"]
    pd.testing.assert_frame_equal(resumed[columns], uninterrupted[columns])


@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize("with_file", [True, False])
def test_run_repeats_shot_interrupted_by_ctrl_c(wells, well_frames, tmp_path, with_file):
    calls = []

    def position(snapshot):
        calls.append(1)
        if len(calls) == 200:
            signal.raise_signal(signal.SIGINT)
        return snapshot.xyz[0][0]

    x = paths.FunctionCV("x", position)
    states = [paths.CVDefinedVolume(x, -9, -0.8), paths.CVDefinedVolume(x, 0.8, 9)]
    path = tmp_path / "a.shots" if with_file else None
    collector = CommittorCollector(wells.engine, states, path, seed=0)
    with pytest.raises(KeyboardInterrupt):
        collector.run(well_frames, 10)
    resumed, uninterrupted = (
        collector.run(well_frames, 10),
        collect_shots(wells, well_frames, None, 10),
    )
    assert resumed.table[["seed", "length"]].equals(uninterrupted.table[["seed", "length"]])


def test_run_reports_full_disk_and_resumes(wells, well_frames, tmp_path):
    path = tmp_path / "a.shots"
    collect_shots(wells, well_frames, path, 1)

    def collect_with_file_size_limit():
        resource.setrlimit(
            resource.RLIMIT_FSIZE, (path.stat().st_size + 333, resource.RLIM_INFINITY)
        )
        with pytest.raises(OSError, match="existing records are intact"):
            collect_shots(wells, well_frames, path, 20)

    run = start_process(collect_with_file_size_limit)
    run.join()
    assert run.exitcode == 0
    assert 4 < len(read_shots(path).table) < 80
    resumed = collect_shots(wells, well_frames, path, 20)
    pd.testing.assert_frame_equal(resumed.table, collect_shots(wells, well_frames, None, 20).table)


def test_open_shot_file_is_readable_but_locked(wells, well_frames, tmp_path):
    path = tmp_path / "a.shots"
    run = start_process(collect_shots, wells, well_frames, path, 100_000)
    try:
        wait_for_more_shots(path, 0, run)
        assert read_shots(path).n_shots > 0
        with pytest.raises(BlockingIOError, match="Another run is writing"):
            collect_shots(wells, well_frames, path, 1)
        assert run.is_alive()
    finally:
        run.kill()
        run.join()
    assert collect_shots(wells, well_frames, path, 30).table.seed.is_unique


def test_orphaned_workers_do_not_hold_file_lock(wells, well_frames, tmp_path):
    path = tmp_path / "a.shots"

    def collect_on_pool():
        os.setsid()
        collect_shots(wells, well_frames, path, 100_000, executor=ProcessPoolExecutor(1, FORK))

    run = start_process(collect_on_pool)
    try:
        wait_for_more_shots(path, 0, run)
        run.kill()
        os.waitpid(run.pid, 0)
        assert collect_shots(wells, well_frames, path, 30).n_shots >= 120
    finally:
        os.killpg(run.pid, signal.SIGKILL)


def test_fixed_thermostat_seed_does_not_repeat_noise(tmp_path):
    # Brownian dynamics ignores velocities, so only the noise tells these shots apart.
    peptide, integrator = alanine_dipeptide(), openmm.BrownianIntegrator(300, 100, 1e-4)
    integrator.setRandomNumberSeed(7)
    engine = peptide.engine.from_new_options(integrator)
    values = []
    x = paths.FunctionCV("x", lambda s: values.append(s.xyz[0][0]) or 0.0)
    states = [paths.CVDefinedVolume(x, -2, -1), paths.CVDefinedVolume(x, 1, 2)]
    for platform in ("Reference", "CPU"):
        for total in (1, 2, 3):
            with pytest.warns(UserWarning, match="entered no state"):
                CommittorCollector(
                    engine, states, tmp_path / platform, max_length=1, platform=platform
                ).run([peptide.snapshot], total)
    moved = [value for value in values if 1e-6 < abs(value - peptide.snapshot.xyz[0][0]) < 0.03]
    assert len(set(moved)) == len(moved) == 6


@pytest.mark.filterwarnings("ignore:Velocities are drawn")
def test_resume_rejects_changed_toy_settings(wells, well_frames, tmp_path):
    path = tmp_path / "a.shots"

    def make_states(function, edge=0.8):
        x = paths.FunctionCV("x", function)
        return paths.CVDefinedVolume(x, -9, -edge), paths.CVDefinedVolume(x, edge, 9)

    def make_scaled_function(factor):
        return lambda snapshot: factor * snapshot.xyz[0][0]

    system = replace(
        two_wells(n_spectators=0, friction=2.5), states=make_states(make_scaled_function(1))
    )
    collect_shots(system, well_frames, path, 1)
    contents = path.read_bytes()
    steeper = two_wells(n_spectators=0, friction=2.5, barrier=12).engine
    for changes, cause in [
        ({"states": make_states(make_scaled_function(1), edge=0.7)}, "other states"),
        ({"states": make_states(make_scaled_function(2))}, "other states"),
        ({"states": system.states[::-1]}, "other states"),
        ({"engine": steeper}, "potential .* is 11 in one and 12"),
        ({"engine": two_wells(n_spectators=0, friction=1.0).engine}, "gamma is 2.5 in one and 1"),
    ]:
        with pytest.raises(ValueError, match=cause):
            collect_shots(replace(system, **changes), well_frames, path, 2)
    with pytest.raises(ValueError, match="temperature is 1 in one and 2"):
        collect_shots(system, well_frames, path, 2, temperature=2)
    assert path.read_bytes() == contents
    rebuilt = replace(wells, states=make_states(make_scaled_function(1)))
    assert collect_shots(rebuilt, well_frames, path, 2, max_length=900).n_shots == 8


def test_resume_rejects_changed_force_field(peptide, tmp_path):
    path, other = tmp_path / "a.shots", alanine_dipeptide(seed=5)
    collect_shots(peptide, [peptide.snapshot], path, 1)
    assert collect_shots(other, [peptide.snapshot], path, 2).n_shots == 2
    other.engine.system.setParticleMass(0, 2.0)
    with pytest.raises(ValueError, match=r"mass is 1\.008 in one and 2"):
        collect_shots(other, [peptide.snapshot], path, 3)


def test_run_rejects_and_preserves_foreign_file(wells, tmp_path):
    path = tmp_path / "tps.nc"
    path.write_bytes(b"weeks of computing")
    with pytest.raises(ValueError, match="not a file of this kind"):
        collect_shots(wells, [wells.snapshot], path, 1)
    assert path.read_bytes() == b"weeks of computing"
