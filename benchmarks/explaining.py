"""SHAP and LIME against their packages, combined relevance, and a classifier's explanations.

python -m benchmarks.explaining [--cache DIRECTORY] [shap] [lime] [relevance] [classifier]

The peer's Shapley values and the references take minutes, and `--cache` stores them.
"""

import argparse
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import shap
from lime.lime_tabular import LimeTabularExplainer
from scipy.special import expit

import ops_committor_xai as ocx
from benchmarks.timing import measure_cpu_seconds, report_ratio
from ops_committor_xai.io.sources import resolve_sources
from ops_committor_xai.io.trajectories import Trajectories
from ops_committor_xai.models.committor.presets import MAGNESIUM, REVIEW

NETWORKS = {"review": replace(REVIEW, epochs=40), "magnesium": replace(MAGNESIUM, epochs=10)}


@cache
def train_model(preset, n_inputs, correlated=False, n_rows=2000):
    """Train a model on a planted q with a product and a sine, among irrelevant inputs."""
    rng = np.random.default_rng(n_inputs)
    x = rng.normal(size=(n_rows, n_inputs))
    if correlated:
        x = 0.4 * x + rng.normal(size=(n_rows, 15)) @ rng.normal(size=(15, n_inputs)) / 15**0.5
    q = 1.2 * x[:, 0] - 0.8 * x[:, 1] + 0.7 * x[:, 2] * x[:, 3] + 0.5 * np.sin(2 * x[:, 4])
    n_b = rng.binomial(20, expit(2 * q))
    data = ocx.CommittorData(x, np.column_stack([20 - n_b, n_b]))
    trainer = ocx.CommittorTrainer(preset=NETWORKS.get(preset, preset), progress=False)
    return trainer.fit(data), data


def estimate_shapley_reference(model, row, background, players, rng, n_pairs=30):
    """Estimate mean marginal contributions to random coalitions, and their variances."""
    t = (np.arange(n_pairs)[:, None] + rng.random((n_pairs, len(background)))) / (2 * n_pairs)
    in_coalition = rng.random((*t.shape, len(row))) < t[..., None]
    in_coalition = np.stack([in_coalition, ~in_coalition])
    row, background = model.scaler(row[None])[0], model.scaler(background)
    points = np.where(in_coalition, row, background)

    def evaluate_points():
        return model.evaluate_standardized(points.reshape(-1, len(row))).reshape(
            in_coalition.shape[:-1]
        )

    base_outputs, results = evaluate_points(), []
    for j in players:
        points[..., j] = np.where(in_coalition[..., j], background[:, j], row[j])
        gains = (np.where(in_coalition[..., j], -1, 1) * (evaluate_points() - base_outputs)).mean(
            axis=0
        )
        points[..., j] = np.where(in_coalition[..., j], row[j], background[:, j])
        results.append((gains.mean(), np.mean(np.diff(gains, axis=0) ** 2) / 2 / gains.size))
    return np.transpose(results)


def compute_peer_and_reference(model, rows, background):
    """Compute both. Above 100 inputs, the reference covers the top 20 players and 40 others."""
    np.random.seed(0)  # KernelExplainer takes no generator.
    start = time.process_time()
    peer = shap.KernelExplainer(model.q, background).shap_values(rows, l1_reg=0, silent=True)
    seconds = (time.process_time() - start) / len(rows)
    rng = np.random.default_rng(0)
    players, weights = np.arange(rows.shape[1]), np.ones(rows.shape[1])
    if len(players) > 100:
        order = np.argsort(-ocx.Explainer(model).saliency(background).values.mean(axis=0))
        players = np.r_[order[:20], rng.choice(order[20:], 40, replace=False)]
        weights = np.r_[np.ones(20), np.full(40, (len(order) - 20) / 40)]
    mean, variance = np.stack(
        [estimate_shapley_reference(model, row, background, players, rng) for row in rows], axis=1
    )
    return {
        "peer": peer,
        "seconds": seconds,
        "players": players,
        "weights": weights,
        "mean": mean,
        "variance": variance,
    }


def run_shapley_case(n_inputs, correlated, n_rows, directory):
    model, data = train_model("review", n_inputs, correlated)
    background, rows = data.x[:50], data.x[50 : 50 + n_rows]
    path = directory and Path(directory, f"shap-{n_inputs}-{correlated}.npz")
    reference = (
        np.load(path)
        if path and path.exists()
        else compute_peer_and_reference(model, rows, background)
    )
    if path and not path.exists():
        np.savez(path, **reference)

    def normalize_error(squares):
        return np.sqrt(max(np.sum(reference["weights"] * squares), 0) / squared_norm)

    def compute_error(values):  # Subtract the reference's variance.
        return normalize_error(
            (values[:, reference["players"]] - reference["mean"]) ** 2 - reference["variance"]
        )

    def explain(seed=0):
        return ocx.Explainer(model, data, background, seed=seed, progress=False).shap(rows)

    squared_norm = np.sum(reference["weights"] * reference["mean"] ** 2)
    runs = [explain(seed) for seed in range(5)]
    errors = [compute_error(run.values) for run in runs]
    reported_error = np.mean(
        [normalize_error(run.error_std[:, reference["players"]] ** 2) for run in runs]
    )
    label = f"SHAP per row, {n_inputs} {'correlated' if correlated else 'independent'} inputs"
    report_ratio(label, measure_cpu_seconds(explain) / n_rows, float(reference["seconds"]))
    print(
        f"    relative error: ours {np.mean(errors):.2%} (worst of 5 seeds {max(errors):.2%}, "
        f"reported {reported_error:.2%}), peer {compute_error(reference['peer']):.2%}, "
        f"reference {normalize_error(reference['variance']):.2%}"
    )


def benchmark_shap(directory):
    run_shapley_case(90, False, 4, directory)
    run_shapley_case(90, True, 4, directory)
    run_shapley_case(1296, True, 3, directory)


def run_lime_case(preset, n_inputs):
    model, data = train_model(preset, n_inputs, True)
    rows, explainer = data.x[:20], ocx.Explainer(model, data, progress=False)

    def run_peer(seed):
        tabular = LimeTabularExplainer(data.x, mode="regression", random_state=seed)
        start = time.process_time()
        fits = [tabular.explain_instance(row, model.q, num_features=n_inputs) for row in rows[:2]]
        seconds = (time.process_time() - start) / 2
        return seconds, np.array([[w for _, w in sorted(fit.local_exp[1])] for fit in fits])

    (first_time, first), (second_time, second) = run_peer(0), run_peer(1)
    seconds = min(first_time, second_time)
    for label, n_samples in (("5,000 samples", 5000), ("our default samples", None)):
        ours = measure_cpu_seconds(lambda n=n_samples: explainer.lime(rows, n_samples=n), 1) / len(
            rows
        )
        report_ratio(f"LIME per row, {preset}, {n_inputs} inputs, {label}", ours, seconds)
    z = model.scaler(np.resize(data.x, (5000, n_inputs)))
    stability = explainer.reliability(["lime"], n_rows=20)["stability"].iloc[0]
    peer_cosines = np.sum(first * second, 1) / np.sqrt(np.sum(first**2, 1) * np.sum(second**2, 1))
    network_seconds = measure_cpu_seconds(lambda: model.evaluate_standardized(z))
    print(
        f"    the network alone takes {network_seconds:.3g} s for 5,000; "
        f"stability: ours {stability:.3f}, peer {peer_cosines.mean():.3f}"
    )


def benchmark_lime(_):
    for preset, n_inputs in (("default", 90), ("review", 90), ("review", 1296)):
        run_lime_case(preset, n_inputs)


def benchmark_relevance(_):
    shells = {f"x{i}": f"shell {i // 14}" for i in range(1296)}
    cases = [("default", 83, "group"), ("magnesium", 83, "group"), ("review", 1296, shells)]
    for preset, n_inputs, by in cases:
        explainer = ocx.Explainer(*train_model(preset, n_inputs, True, 3500), progress=False)
        curves = []
        for exhaustive in (False, True) if preset == "default" else (False,):
            start = time.process_time()
            curves.append(explainer.combined_relevance(by=by, exhaustive=exhaustive)["relevance"])
            print(
                f"combined relevance, {preset}, 3,500 × {n_inputs} in {len(curves[0])} units, "
                f"{exhaustive=}: {time.process_time() - start:.1f} s"
            )
        if len(curves) > 1:
            print(f"    the curves differ by {np.abs(np.diff(curves, axis=0)).max():.2g}")


def benchmark_classifier(_):
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 3000, p=[0.9, 0.05, 0.05])
    x = rng.normal(size=(3000, 282, 3))
    x[:, 100:104, 0] += 3 * labels[:, None]
    columns = [
        ocx.Column(f"{i}{axis}", f"{i}", shared_scale="x") for i in range(282) for axis in "xyz"
    ]
    x = x.reshape(3000, -1)
    frames = Trajectories(
        x, np.array([len(x)]), np.array([0]), tuple(columns), None, tuple(resolve_sources(x))
    )
    for architecture in ("mlp", "cnn", "forest"):
        model = ocx.ClassifierTrainer(model=architecture, progress=False).fit(frames, labels)
        explainer = ocx.Explainer(model, x, progress=False)
        times = []
        for method in explainer.methods:
            explain = getattr(explainer, method)
            explain(x[:1])  # Compile.
            times.append(f"{method} {measure_cpu_seconds(lambda f=explain: f(x[:1000]), 1):.1f} s")
        print(
            f"1,000 frames of 282 residues, 3 classes, {architecture}: {', '.join(times)}",
            flush=True,
        )


def main():
    parts = {
        "shap": benchmark_shap,
        "lime": benchmark_lime,
        "relevance": benchmark_relevance,
        "classifier": benchmark_classifier,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--cache")
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.cache)


if __name__ == "__main__":
    main()
