"""How often the grade, the intervals and the headline are right, on problems with a known answer.

python -m benchmarks.verdict [--first-seed 10000] [--count 340] [--output results.csv]

Synthetic problems alternate between arrays and CSV tables. Two in every 68 are toy dynamics, in a
file of stock OPS and in a shot file. The thresholds were chosen on seeds below 10,000.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import ops_committor_xai as ocx
from benchmarks.reference import known_committors as problems

FAMILIES = (
    *problems.SYNTHETIC_FAMILIES * 3,
    "OPS file",
    *problems.SYNTHETIC_FAMILIES * 3,
    "shot file",
)


def make_problem(family, seed, directory):
    rng = np.random.default_rng(seed)
    if family in ("OPS file", "shot file"):
        suffix = ".nc" if family == "OPS file" else ".shots"
        return problems.make_dynamics_problem(rng, Path(directory, f"run{suffix}"))
    table_path = Path(directory, "shots.csv") if seed % 2 else None
    return problems.make_synthetic_problem(problems.draw_design(family, rng), rng, table_path)


def evaluate_problem(problem):
    """Analyze a problem with the defaults, and compare the results with the truth."""
    analysis = ocx.analyze(problem.source, problem.features, relaxation=False, progress=False)
    model, exact = analysis.model, problem.exact
    p = model.probabilities(problem.x)
    is_barrier = (p.max(axis=1) <= 0.8) | (exact.max(axis=1) <= 0.8)
    committors = exact[:, 1] if exact.shape[1] == 2 else exact
    low, high = model.interval(problem.x)
    is_covered = ((low <= committors) & (committors <= high))[np.abs(committors - 0.5) < 0.48]
    importances = pd.Series(problem.importances or {}, dtype=float)
    importances = importances[importances.index.isin(analysis.ranking.index)]
    ranked = analysis.ranking.loc[importances.index]
    return {
        "grade": model.validation.grade,
        "true_error": np.sqrt(((p - exact)[is_barrier] ** 2).sum(axis=1).mean() / 2),
        "is_error_measured": model.validation.error is not None or model.validation.is_censored,
        "has_signal": bool(problem.relevant),
        "has_requested_shots": problem.has_requested_shots,
        "coverage": is_covered.mean(),
        "importance_count": len(importances),
        "covered_importances": (
            (ranked["importance"] - importances).abs() <= 1.96 * ranked["error"]
        ).sum(),
        "names_feature": bool(analysis.headline.features),
        "names_irrelevant": not problem.relevant.issuperset(analysis.headline.features),
        "is_converged": analysis.headline.is_converged,
    }


def run_problems(seeds, families=FAMILIES):
    rows = []
    for seed in seeds:
        family = families[seed % len(families)]
        with tempfile.TemporaryDirectory() as directory:
            result = evaluate_problem(make_problem(family, seed, directory))
        rows.append({"seed": seed, "family": family, **result})
    return pd.DataFrame(rows)


def summarize_results(results):
    """Tabulate each figure as a fraction, with the number of cases behind it."""
    is_good = results["grade"] == "good"
    is_sound = results["has_signal"] & (results["true_error"] < 0.06)
    is_bad = ~results["has_signal"] | (results["true_error"] > 0.15)
    cases = {
        "good, with a true error above 0.15 or no signal": is_good[is_bad],
        "good, with a true error below 0.06 and the requested shots": is_good[
            is_sound & results["has_requested_shots"]
        ],
        "good, with a true error below 0.06 and any shots": is_good[is_sound],
        "coverage of p_B": results["coverage"],
        "coverage of p_B, with repeated shots": results["coverage"][results["is_error_measured"]],
        "an irrelevant feature in the headline": results["names_irrelevant"],
        "a feature in the headline, given a signal": results["names_feature"][
            results["has_signal"]
        ],
    }
    figures = {name: (values.mean(), len(values)) for name, values in cases.items()}
    count = results["importance_count"].sum()
    figures["coverage of importances"] = (
        results["covered_importances"].sum() / max(count, 1),
        count,
    )
    return pd.DataFrame.from_dict(figures, "index", columns=["fraction", "cases"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=10_000)
    parser.add_argument("--count", type=int, default=340)
    parser.add_argument("--output", help="CSV file for the result of each problem")
    arguments = parser.parse_args()
    results = run_problems(range(arguments.first_seed, arguments.first_seed + arguments.count))
    if arguments.output:
        results.to_csv(arguments.output, index=False)
    print(summarize_results(results).round(3).to_string())
    by_family = results.groupby("family")
    coverage = by_family[["coverage", "names_feature"]].mean().round(2)
    print(pd.crosstab(results["family"], results["grade"]).join(coverage).to_string())


if __name__ == "__main__":
    main()
