"""Explanations of alanine dipeptide: θ against φ by region, and the formula.

python -m benchmarks.explaining_alanine SHOTS.npz

The file is that of `benchmarks.committor`, and is generated if it is missing.
"""

import argparse
import time

import numpy as np
import pandas as pd

import ops_committor_xai as ocx
from benchmarks.committor_problems import load_alanine_shots

ANGLES = ["phi ALA2", "theta ALA2", "psi ALA2"]


def build_explainer(path, preset, n_shots, seed=0, n_rows=2000):
    x, outcomes, blocks = load_alanine_shots(path)
    columns = ocx.DihedralsCV("dihedrals", ocx.alanine_dipeptide().topology).columns
    rng = np.random.default_rng(seed)
    sampled_outcomes = rng.permuted(outcomes, axis=1)[:, :n_shots]
    counts = np.column_stack([(sampled_outcomes == state).sum(axis=1) for state in (0, 1)])
    data = ocx.CommittorData(x, counts, columns, blocks)[rng.permutation(len(x))[:n_rows]]
    model = ocx.CommittorTrainer(preset=preset, seed=seed, progress=False).fit(data)
    return ocx.Explainer(model, data, seed=seed, progress=False)


def print_regions(explainer, label):
    for method in ("shap", "lime"):
        table = explainer.by_region(method)
        cells = table.apply(lambda row: f"{row.importance:.2f} ± {row.error:.2f}", axis=1)
        print(f"\n{label}, {method}\n{cells.unstack()[ANGLES]}")


def time_report(explainer):
    start = time.process_time()
    for name in ("ranking", "plane", "by_region", "consensus", "relevance", "combined_relevance"):
        getattr(explainer, name)()
    results = explainer.reliability(), explainer.faithfulness(), explainer.distill()
    print(*results, f"all report sections: {time.process_time() - start:.1f} s", sep="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    path = parser.parse_args().path
    pd.set_option("display.precision", 3, "display.width", 160)

    default = build_explainer(path, "default", 50)
    time_report(default)
    print_regions(default, "default, 50 shots")
    review = build_explainer(path, "review", 50)
    print_regions(review, "review, 50 shots")
    print(review.reliability(), review.distill(5), sep="\n")

    print("\n500 configurations with 4 shots each:")
    for seed in range(5):
        explainer = build_explainer(path, "default", 4, seed, n_rows=500)
        retained_gain = explainer.distill(5).table["kept"]
        leading = ", ".join(explainer.ranking().index[:3])
        terms = f"{len(retained_gain)} terms retain {retained_gain.iloc[-1]:.1%}"
        print(f"seed {seed}: {leading}; {terms}")


if __name__ == "__main__":
    main()
