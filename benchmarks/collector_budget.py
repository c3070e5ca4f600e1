"""Committor error of each shot allocation strategy, against the review's protocol.

python -m benchmarks.collector_budget --alanine SHOTS.npz [--seeds 6]

The alanine file, 2,000 configurations with many shots each, is generated if it is missing.
"""

import argparse

import numpy as np

import ops_committor_xai as ocx
from benchmarks.committor_problems import load_alanine_shots
from ops_committor_xai.data.path_frames import PathFrames
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.systems.alanine import alanine_dipeptide
from ops_committor_xai.systems.toys import curved_wells
from ops_committor_xai.utils.splits import split_blocks

REVIEW_STEPS = 1000 * 100 * 500  # configurations × shots × steps in 1 ps
STRATEGIES = {
    "uniform": {"pairs": False, "choose": False},
    "adaptive": {"pairs": False, "choose": True},
    "uniform, in pairs": {"pairs": True, "choose": False},
    "adaptive, in pairs (default)": {"pairs": True, "choose": True},
}


def learn_committor(system, frames, features, seed, **options):
    collector = ocx.CommittorCollector(system.engine, system.states, seed=seed, progress=False)
    learned = collector.learn(frames, features, **options)
    return learned.model, learned.shots.table["length"].sum() * system.engine.n_steps_per_frame


def report_errors(label, errors, steps):
    standard_error = np.std(errors, ddof=1) / np.sqrt(len(errors))
    print(
        f"{label:<44} error {np.mean(errors):.4f} ± {standard_error:.4f}  {steps:12,.0f} steps",
        flush=True,
    )


def benchmark_alanine(path, n_seeds):
    _, outcomes, blocks = load_alanine_shots(path)
    system, frames = alanine_dipeptide(seed=0), Frames(np.load(path)["xyz"])
    features = ocx.Features([ocx.DihedralsCV("dihedrals", system.topology)])
    x, n_b, n = features.compute(frames), outcomes.sum(axis=1), outcomes.shape[1]
    pool, test = split_blocks(blocks, (6, 4))

    def compute_error(model):
        observed = n_b[test] / n
        return np.sqrt(
            np.mean(
                (model.committor(x[test]) - observed) ** 2 - observed * (1 - observed) / (n - 1)
            )
        )

    data = ocx.CommittorData(x, np.column_stack([n - n_b, n_b]), features.columns, blocks)[pool]
    trainers = (
        ocx.CommittorTrainer(preset="review", seed=seed, progress=False) for seed in range(3)
    )
    report_errors(
        "the review", [compute_error(t.fit(data, validate=False)) for t in trainers], REVIEW_STEPS
    )
    candidates = PathFrames(frames[pool], blocks[pool])
    runs = [(3000, strategy, n_seeds) for strategy in STRATEGIES] + [(10_000, [*STRATEGIES][-1], 3)]
    for shots, strategy, repeats in runs:
        results = [
            learn_committor(system, candidates, features, seed, shots=shots, **STRATEGIES[strategy])
            for seed in range(repeats)
        ]
        steps = np.mean([steps for _, steps in results])
        report_errors(
            f"{shots:,} shots {strategy}", [compute_error(model) for model, _ in results], steps
        )


def benchmark_toy(n_seeds):
    """Use candidates that fill the space between the states, so most are far from the barrier."""
    system, rng = curved_wells(), np.random.default_rng(0)
    points = rng.normal(0, 0.7, (3000, 8))
    points[:, 0] = rng.uniform(-0.79, 0.79, len(points)) + system.bend * np.cos(2 * points[:, 1])
    frames, exact = Frames(points[:, None]), system.compute_exact_committor(points)
    for strategy in [*STRATEGIES][2:]:
        results = [
            learn_committor(system, frames, None, seed, shots=2000, **STRATEGIES[strategy])
            for seed in range(n_seeds)
        ]
        errors = [np.sqrt(np.mean((model.committor(frames) - exact) ** 2)) for model, _ in results]
        report_errors(
            f"curved toy, 2,000 shots {strategy}", errors, np.mean([steps for _, steps in results])
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--alanine")
    parser.add_argument("--seeds", type=int, default=6)
    arguments = parser.parse_args()
    if arguments.alanine:
        benchmark_alanine(arguments.alanine, arguments.seeds)
    benchmark_toy(arguments.seeds)
