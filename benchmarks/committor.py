"""The default committor model against the presets and boosted trees: accuracy and coverage.

python -m benchmarks.committor [--alanine SHOTS.npz] [--clathrate DATA.npz] [--seeds 3]

The alanine file is generated, in about ten minutes, if it is missing. The clathrate file is aimmd's
methane_clathrate_TPS_training_data.npz.
"""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

import ops_committor_xai as ocx
from benchmarks import committor_problems as problems
from ops_committor_xai.models.committor.presets import REVIEW
from ops_committor_xai.systems import toys


def build_toy_problems():
    curved, channels = toys.curved_wells(), toys.two_channels(n_spectators=6)
    toy, planted = problems.make_toy_problem, problems.make_planted_problem
    return {
        "two channels, 500 x 1": partial(toy, channels, 500, 1),
        "curved, 1,000 x 2": partial(toy, curved, 1000, 2),
        "curved, 1,000 x 100": partial(toy, curved, 1000, 100),
        "curved, 1,000 irrelevant inputs": partial(toy, curved, 2000, 2, n_noise=1000),
        "curved, rotated in 20-D": partial(
            toy, curved, 2000, 5, n_noise=12, transform=problems.rotate_inputs
        ),
        "curved, skewed inputs": partial(toy, curved, 1000, 3, transform=problems.skew_inputs),
        "product of 2 of 90 inputs": partial(planted, lambda x: x[:, 0] * x[:, 1], 90, 2000, 1),
        "linear in all 90 inputs": partial(planted, lambda x: x.sum(axis=1) / 8, 90, 2000, 1),
        "no signal": partial(planted, lambda x: 0 * x[:, 0], 90, 1000, 1),
        "three states": problems.make_three_state_problem,
        "curved, two-way at low friction": problems.make_low_friction_problem,
    }


def fit_model(problem, preset, seed):
    """Fit a preset. Peers hold out no shots, so that they train on as many as the default."""
    trainer = ocx.CommittorTrainer(preset=preset, seed=seed, progress=False)
    return trainer.fit(problem.data, validate=preset == "default")


def score_preset(problem, preset, seed):
    return problem.score(fit_model(problem, preset, seed).probabilities(problem.x))


def compute_coverage(model, problem, level):
    exact = problem.exact[:, 1] if problem.exact.shape[1] == 2 else problem.exact
    low, high = model.interval(problem.x, level)
    return np.mean(((low <= exact) & (exact <= high))[(exact > 0.02) & (exact < 0.98)])


def format_mean(values):
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.3f}"


def compare_presets(label, cases, peers):
    """Print one row: each preset's score, and how often the default's intervals cover."""
    models = [fit_model(problem, "default", seed) for seed, problem in enumerate(cases)]
    pairs = list(zip(models, cases, strict=True))
    scores = {"default": [problem.score(m.probabilities(problem.x)) for m, problem in pairs]}
    for preset in ("linear", "review", "magnesium") if peers else ():
        scores[preset] = [score_preset(problem, preset, seed) for seed, problem in enumerate(cases)]
    coverage_text = ""
    if cases[0].exact is not None:
        fractions = (
            np.mean([compute_coverage(*pair, level) for pair in pairs]) for level in (0.68, 0.95)
        )
        coverage_text = " / ".join(f"{fraction:.2f}" for fraction in fractions)
    print(
        f"| {label} | {' | '.join(map(format_mean, scores.values()))} | {coverage_text} |",
        flush=True,
    )
    return scores


def score_best_review(cases, scores):
    """Score the review's network with its best L2 penalty, since the review states none."""
    penalty_scores = [
        [
            score_preset(problem, replace(REVIEW, l2=(l2,) * 5), seed)
            for seed, problem in enumerate(cases)
        ]
        for l2 in (1e-4, 3e-3)
    ]
    return min([scores["review"], *penalty_scores], key=np.mean)


def score_best_trees(cases):
    """Score gradient-boosted trees with their best depth and number of trees."""
    results = []
    for depth in (2, 3, 5):
        stages = []
        for problem in cases:
            trees = HistGradientBoostingClassifier(
                learning_rate=0.05, max_depth=depth, max_iter=400, early_stopping=False
            ).fit(problem.data.x, problem.data.counts[:, 1])
            stages.append([problem.score(p) for p in trees.staged_predict_proba(problem.x)])
        results += list(np.transpose(stages))
    return min(results, key=np.mean)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alanine")
    parser.add_argument("--clathrate")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="much faster")
    arguments = parser.parse_args()
    seeds = range(10, 10 + arguments.seeds)
    print("| problem | default | linear | review | magnesium | coverage of 68% / 95% |")
    for label, make_problem in build_toy_problems().items():
        compare_presets(label, [make_problem(seed) for seed in seeds], arguments.peers)
    if arguments.alanine:
        for n_shots in (1, 3, 50):
            cases = [
                problems.make_alanine_problem(arguments.alanine, n_shots, seed) for seed in seeds
            ]
            scores = compare_presets(
                f"alanine, {n_shots} per configuration", cases, arguments.peers
            )
        if arguments.peers:
            print(
                "review from 50 shots, best penalty:", format_mean(score_best_review(cases, scores))
            )
    if arguments.clathrate:
        cases = [problems.make_clathrate_problem(arguments.clathrate, fold) for fold in range(5)]
        scores = compare_presets("clathrate (loss per shot)", cases, arguments.peers)
        if not arguments.peers:
            return
        for name, peer in (
            ("review", score_best_review(cases, scores)),
            ("trees", score_best_trees(cases)),
        ):
            print(
                f"best {name}: {format_mean(peer)}, above ours by",
                format_mean(np.subtract(peer, scores["default"])),
            )


if __name__ == "__main__":
    main()
