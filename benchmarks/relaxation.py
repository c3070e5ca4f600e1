"""The error in p_B, without shot noise, of structural, relaxation and graph models.

python -m benchmarks.relaxation DIRECTORY [--nacl NACL_DIRECTORY] [--only alanine nacl students]

DIRECTORY keeps the alanine shots, which are generated if they are missing, and the relaxations.
The test shots come from separate runs, and choose nothing.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.special import expit

import ops_committor_xai as ocx
from benchmarks.relaxation_problems import load_alanine, load_nacl
from benchmarks.timing import measure_cpu_seconds
from ops_committor_xai.models.relaxation.candidates import Candidates
from ops_committor_xai.models.relaxation.cv import RelaxationCV

REVIEW_STEPS = 2000 * 100 * 500  # Configurations, shots and steps of 2 fs.
BARRIER_Q = 0.4


def fit_model(shots, preset="default", **keywords):
    trainer = ocx.CommittorTrainer(preset=preset, progress=False, **keywords)
    return trainer.fit(shots, validate=False)


def fit_and_test(problem, shots, cache):
    """Return the test q of both models, the relaxation model, and the steps of its relaxations."""
    engine = problem.system.engine
    model = fit_model(shots, "relaxation", engine=engine, cache=cache)
    # All candidate columns of the test frames are cached, so that every seed reuses them.
    candidates = Candidates.choose(shots, None, engine).cv.configure(cache=cache, progress=False)
    columns = [candidates.names.index(name) for name in model.names]
    q = {
        "structural": fit_model(shots).q(problem.test.frames),
        "relaxation": model.q(candidates.compute(problem.test.frames)[:, columns]),
    }
    return q, model, len(shots) * (candidates.step_count + 1)


def print_errors(label, problem, results):
    """Print the mean, standard deviation and range over the seeds in `results`."""
    for name in results[0]:
        errors = [problem.test.compute_error(expit(2 * q[name]))[0] for q in results]
        print(
            f"{label}, {name}: {np.mean(errors):.3f} (SD {np.std(errors, ddof=1):.3f}, "
            f"{min(errors):.3f} to {max(errors):.3f}, {len(errors)} seeds)",
            flush=True,
        )


def print_single_error(label, problem, q, barrier_q=None):
    p, is_barrier = expit(2 * q), np.abs(q if barrier_q is None else barrier_q) < BARRIER_Q
    overall, barrier = (problem.test.compute_error(p, rows) for rows in (slice(None), is_barrier))
    print(
        "{}: {:.3f} ± {:.3f}; where |q| < {}: {:.3f} ± {:.3f} ({} frames)".format(
            label, *overall, BARRIER_Q, *barrier, is_barrier.sum()
        ),
        flush=True,
    )


def run_alanine(directory, seed_count=16):
    problem, cache = load_alanine(directory), directory / "alanine.relaxations"
    system, train = problem.system, problem.train
    for is_paired in (False, True):
        results, step_counts = [], []
        for seed in range(seed_count):
            rows = np.random.default_rng(seed).permutation(len(train.frames))
            if is_paired:
                collector = ocx.CommittorCollector(
                    system.engine, system.states, seed=seed, progress=False
                )
                shots = collector.run(train.frames[rows[:150]], 2, pairs=True)
            else:
                shots = train.to_shots(np.sort(rows[:300]), [seed])
            q, _, relaxation_steps = fit_and_test(problem, shots, cache)
            results.append(q)
            shot_steps = shots.table["length"].sum() * system.engine.n_steps_per_frame
            step_counts.append(shot_steps + relaxation_steps)
        print_errors(
            f"alanine, {'150 pairs' if is_paired else '300 single shots'}", problem, results
        )
        steps = np.mean(step_counts)
        print(f"  {steps:,.0f} MD steps, {REVIEW_STEPS / steps:,.0f} times fewer than the review")


def run_nacl(problem, cache, seed_count=8):
    results = []
    for seed in range(seed_count):
        rows = np.random.default_rng(seed).choice(len(problem.train.frames), 600, replace=False)
        results.append(fit_and_test(problem, problem.train.to_shots(np.sort(rows)), cache)[0])
    print_errors("NaCl, 1,200 shots", problem, results)
    q = fit_and_test(problem, problem.train.to_shots(), cache)[0]
    for name, barrier_name in [(name, name) for name in q] + [("relaxation", "structural")]:
        label = f"NaCl, all shots, {name} (barrier by the {barrier_name} q)"
        print_single_error(label, problem, q[name], q[barrier_name])


def run_students(problem, cache):
    """Fit the models that need no dynamics to soft labels at all training frames."""
    shots, frames = problem.train.to_shots(), problem.test.frames
    teacher = fit_model(shots, "relaxation", engine=problem.system.engine, cache=cache)
    definition = teacher.features.cvs[0].to_dict()
    teacher_seconds = (
        measure_cpu_seconds(
            lambda: RelaxationCV.from_dict(definition).configure(progress=False)(frames[:8]), 1
        )
        / 8
    )
    print(f"NaCl, one relaxation: {1000 * teacher_seconds:.0f} ms")
    q = {}
    for preset in ("default", "graph"):
        model = fit_model(shots, preset, teacher=teacher)
        q[preset] = model.q(frames)
        seconds = measure_cpu_seconds(lambda model=model: model.q(frames[:64])) / 64
        cost = f"{1000 * seconds:.2f} ms, 1/{teacher_seconds / seconds:.0f} of a relaxation"
        print_single_error(f"NaCl, {preset} with soft labels ({cost})", problem, q[preset])
    print_single_error("NaCl, mean q of the two", problem, (q["default"] + q["graph"]) / 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--nacl", help="directory of train.xtc, test.xtc and outcomes.npz")
    parser.add_argument("--only", nargs="+", default=["alanine", "nacl", "students"])
    arguments = parser.parse_args()
    if "alanine" in arguments.only:
        run_alanine(arguments.directory)
    for name, run in (("nacl", run_nacl), ("students", run_students)):
        if arguments.nacl and name in arguments.only:
            run(load_nacl(arguments.nacl), arguments.directory / "nacl.relaxations")


if __name__ == "__main__":
    main()
