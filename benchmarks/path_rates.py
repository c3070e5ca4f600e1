"""Rates from path sampling, against brute force, exact solutions and stock TIS.

python -m benchmarks.path_rates CHECK [--runs N] [--size N], where --size is a number of shots
(toys, barrier), of MD steps (hot, alanine, nacl) or of Monte Carlo steps (tis).
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import openpathsampling as paths

import ops_committor_xai as ocx
from benchmarks.reference import rate_tis
from benchmarks.reference.rate_toys import CompiledSampler, LinearCoordinate, RateToy, X
from ops_committor_xai.sampling.collector.locator import StateLocator
from ops_committor_xai.systems.system import System
from ops_committor_xai.utils.units import strip_units

TOYS = {
    "overdamped": (RateToy(), X),
    "inertial": (RateToy(friction=1.0), X),
    "two channels": (RateToy(barrier=4.0, bump=6.0, friction=5.0), X),
    "coarse frames": (RateToy(steps_per_frame=25), X),
    "poor model": (RateToy(friction=5.0), LinearCoordinate(0.25)),
}


def summarize_runs(name, results, expected):
    """Print the bias and the coverage of the rate from A to B, with the checks ignored."""
    rates = [result.get_rate("A", "B", force=True) for result in results]
    deviations = np.log([rate.value / expected for rate in rates])
    covers = np.array([rate.interval[0] <= expected <= rate.interval[1] for rate in rates])
    problems = [problem.kind for result in results for problem in result.problems[:1]]
    print(
        f"{name}: {len(rates)} runs, bias of ln k {deviations.mean():+.3f} ± "
        f"{deviations.std(ddof=1) / len(rates) ** 0.5:.3f}, RMS error "
        f"{np.sqrt(np.mean(deviations**2)):.3f}, median stated error "
        f"{np.median([rate.error / rate.value for rate in rates]):.3f}, {covers.sum()} intervals "
        f"cover, flagged: {problems}",
        flush=True,
    )


def check_toys(n_runs=100, size=4000):
    for name, (system, coordinate) in TOYS.items():
        if system.friction:
            rates, _, _, count = system.run_brute_force(25_000_000)
            expected, name = rates.mean(), f"{name} (reference ± {count**-0.5:.1%})"
        else:
            expected = system.compute_exact_rates()[0]
        first_path = system.build_path(y=1.0 if system.bump else 0.0)
        results = [
            CompiledSampler(system, coordinate=coordinate, seed=seed).run(first_path, size)
            for seed in range(n_runs)
        ]
        summarize_runs(name, results, expected)


def check_barrier(n_runs=40, size=10_000):
    system = RateToy(barrier=11.0)
    results = [
        CompiledSampler(system, seed=seed).run(system.build_path(), size) for seed in range(n_runs)
    ]
    summarize_runs("11 kT, learned committor", results, system.compute_exact_rates()[0])
    print(f"{system.step_count[0] / n_runs:.3g} steps a run")


def build_alanine(temperature, seed):
    """Build alanine with cores as states. A includes the part of its basin beyond ±180°."""
    alanine = ocx.alanine_dipeptide(temperature=temperature, seed=seed)
    states = tuple(
        paths.PeriodicCVDefinedVolume(alanine.phi, *np.radians(bounds).tolist(), -np.pi, np.pi)
        for bounds in ((170, -65), (50, 70))
    )
    states = tuple(state.named(name) for state, name in zip(states, "AB", strict=True))
    return alanine, System(alanine.engine, states, alanine.snapshot, alanine.temperature)


def sample_molecule(system, n_steps, seed, **options):
    """Run RateSampler until it has spent about ``n_steps`` MD steps, learning included."""
    sampler = ocx.RateSampler(system.engine, system.states, seed=seed, progress=False, **options)
    first_path, n_shots = system.initial_path(seed), int(n_steps / 600)
    start_time = time.process_time()
    while True:
        result = sampler.run(first_path, n_shots)
        store = sampler._memory_store
        n_frames = sum(len(record.values) for record in store.rounds) + len(store.shots) // 2
        n_spent = n_frames * system.engine.n_steps_per_frame
        if n_spent > 0.95 * n_steps:
            break
        n_shots = int(n_shots * n_steps / n_spent)
    print(f"seed {seed}: {n_shots} shots, {n_spent:.3g} steps, ", end="")
    print(
        f"{time.process_time() - start_time:.0f} s",
        result.to_frame(force=True).to_string(),
        sep="\n",
    )
    print(*result.notes, sep="\n", flush=True)
    return result


def run_plain_dynamics(system, n_steps):
    """Print both rates from one unbiased trajectory."""
    engine, labels = system.engine, []
    locator, context = StateLocator(system.states, engine), engine.simulation.context
    engine.current_snapshot = system.initial_path(0)[0]
    for _ in range(n_steps // engine.n_steps_per_frame // 1000):
        xyz, box = [], []
        for _ in range(1000):
            engine.integrator.step(engine.n_steps_per_frame)
            state = context.getState(getPositions=True)
            xyz.append(state.getPositions(asNumpy=True)._value)
            box.append(state.getPeriodicBoxVectors(asNumpy=True)._value)
        labels.extend(locator.locate(np.array(xyz), np.array(box)))
    visits = np.flatnonzero(np.array(labels) >= 0)
    visited = np.array(labels)[visits]
    times = np.bincount(visited[:-1], np.diff(visits)) * strip_units(engine.snapshot_timestep)
    count = np.count_nonzero(np.diff(visited)) / 2
    print(f"plain dynamics: rates {count / times} ± {count**-0.5:.0%}, {2 * count:.0f} transitions")


def check_hot(n_runs=1, size=2_000_000):
    _, system = build_alanine(700.0, 0)
    run_plain_dynamics(system, 2 * size)
    for seed in range(n_runs):
        sample_molecule(system, size, seed)


def check_nacl(n_runs=1, size=2_000_000):
    system = ocx.nacl_in_water()
    run_plain_dynamics(system, size)
    for seed in range(n_runs):
        sample_molecule(system, size, seed)


def check_alanine(n_runs=6, size=20_000_000):
    log_rates, profiles, edges = [], [], np.radians(np.arange(-180, 91, 10))
    for seed in range(n_runs):
        alanine, system = build_alanine(300.0, seed)
        result = sample_molecule(system, size, seed)
        log_rates.append(np.log([result.get_rate(*pair).value for pair in ("AB", "BA")]))
        profiles.append(ocx.free_energy(result, alanine.phi, bins=edges).values / result.kT)
        print("profile in kT:", profiles[-1].round(2).tolist(), flush=True)
    print(f"ln k: mean {np.mean(log_rates, 0)}, scatter {np.std(log_rates, 0, ddof=1)}")
    reference = compute_umbrella_profile(edges, size)
    for profile in (*profiles, np.mean(profiles, axis=0)):
        deviations = profile - reference - np.nanmean(profile - reference)
        print(f"largest deviation from umbrella sampling: {np.nanmax(np.abs(deviations)):.2f} kT")


def compute_umbrella_profile(edges, n_steps):
    alanine = ocx.alanine_dipeptide(seed=0)
    phi = ocx.BiasCoordinate.dihedral("phi", [4, 6, 8, 14])
    centers = np.radians(np.arange(-180, 101, 10))
    sampler = ocx.UmbrellaSampler(alanine.engine, [phi], steps_per_sample=50, seed=0)
    n_samples = n_steps // (50 * len(centers))
    samples = sampler.run(alanine.snapshot, centers, 200.0, n_samples, progress=False)
    profile = ocx.free_energy(samples, "phi", bins=edges, progress=False)
    print("umbrella errors in kT:", (profile.errors / profile.kT).round(2).tolist())
    return profile.values / profile.kT


def check_tis(size=3000):
    """Compare the rates and the time with those of the stock analysis, on one campaign."""
    with tempfile.TemporaryDirectory() as directory:
        campaign = Path(directory, "tis.nc")
        rate_tis.run_campaign(campaign, size)[0].storage.close()
        ocx.reweight_paths(campaign, progress=False)
        start_time = time.process_time()
        result = ocx.reweight_paths(campaign, progress=False)
        table, seconds = result.to_frame(force=True), time.process_time() - start_time
        print(
            table.to_string(),
            f"{seconds:.3f} s; stock: {rate_tis.analyze_file(campaign)}",
            sep="\n",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["toys", "barrier", "hot", "alanine", "nacl", "tis"])
    parser.add_argument("--runs", dest="n_runs", type=int, default=argparse.SUPPRESS)
    parser.add_argument("--size", type=int, default=argparse.SUPPRESS)
    arguments = vars(parser.parse_args())
    warnings.simplefilter("ignore", ocx.CommittorWarning)
    globals()[f"check_{arguments.pop('check')}"](**arguments)
