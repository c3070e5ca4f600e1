"""The free energy difference between the states, from windows on q and on a hand-made coordinate.

python -m benchmarks.windows alanine|nacl [--samples N] [--seed N] [--out DIR]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import openmm

import ops_committor_xai as ocx


def report_difference(label, samples, start, end):
    equilibrium = ocx.reweight(samples, progress=False)
    difference = equilibrium.compute_state_difference(start, end)
    print(
        f"{label}: {difference:.2f} kJ/mol, 95% interval {np.round(difference.interval, 2)}; "
        f"{len(samples.windows)} windows, {len(samples) * samples.interval:.0f} ps; "
        f"{time.process_time():.0f} s of CPU so far",
        flush=True,
    )


def load_or_fit_model(path, fit_model):
    if not path.exists():
        fit_model().save(path)
    return ocx.load_model(path)


def compare_alanine(directory, n_samples, seed):
    system = ocx.alanine_dipeptide(seed=seed)
    paths = [system.initial_path(seed + index) for index in range(5)]
    options = {"steps_per_sample": 50, "seed": seed}

    phi = ocx.BiasCoordinate.dihedral("phi", [4, 6, 8, 14])
    sampler = ocx.UmbrellaSampler(system.engine, phi, directory / "phi.umbrella", **options)
    samples = sampler.run_adaptive(paths, n_samples, n_windows=6, equilibration=3, progress=False)
    report_difference("phi", samples, *system.states)

    def fit_model():
        collector = ocx.CommittorCollector(system.engine, system.states, seed=seed, progress=False)
        shots = collector.run(samples.starting_frames("phi", -0.5, 0.5, 600), 2, pairs=True)
        # Without frames from the basins, q has a second zero inside B, at which windows stay.
        shots += collector.run(samples.starting_frames("phi", -np.pi, np.pi, 600), 2, pairs=True)
        return ocx.CommittorTrainer(seed=seed, progress=False).fit(shots, validate=False)

    q = ocx.BiasCoordinate("q", load_or_fit_model(directory / "alanine.ocx", fit_model))
    sampler = ocx.UmbrellaSampler(system.engine, q, directory / "q.umbrella", **options)
    samples = sampler.run_adaptive(paths, n_samples, n_windows=6, equilibration=3, progress=False)
    report_difference("q", samples, *system.states)


def compare_nacl(directory, n_samples, seed):
    """Compare with the bundled windows on r. B ends at 0.55 nm, where neither has a wall."""
    system, study = ocx.nacl_in_water(seed=seed), ocx.load_study("nacl")
    r = study.samples.evaluate_cv("r")
    report_difference("r", study.samples, r < 0.32, (r > 0.43) & (r < 0.55))

    trainer = ocx.CommittorTrainer(seed=seed, progress=False)
    model = load_or_fit_model(
        directory / "nacl.ocx", lambda: trainer.fit(study.shots, validate=False)
    )
    wall = openmm.CustomBondForce("5000 * max(0, r - 0.55)^2")
    wall.addBond(0, 1)
    wall.setUsesPeriodicBoundaryConditions(True)
    span = tuple(np.quantile(study.sample_values["q"][r < 0.55], [0.01, 0.99]))
    q, path = ocx.BiasCoordinate("q", model), directory / "nacl.umbrella"
    sampler = ocx.UmbrellaSampler(
        system.engine, q, path, restraints=[wall], steps_per_sample=25, seed=seed
    )
    samples = sampler.run_adaptive(
        system.snapshot, n_samples, span=span, n_windows=7, equilibration=1.5, progress=False
    )
    r = samples.evaluate_cv(system.r)
    report_difference("q", samples, r < 0.32, (r > 0.43) & (r < 0.55))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("system", choices=["alanine", "nacl"])
    parser.add_argument("--samples", type=int, default=500, help="samples per window")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="directory from which to resume")
    arguments = parser.parse_args()
    compare = {"alanine": compare_alanine, "nacl": compare_nacl}[arguments.system]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.out or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        compare(directory, arguments.samples, arguments.seed)


if __name__ == "__main__":
    main()
