"""The time and memory of fitting the default committor model.

python -m benchmarks.committor_cost [--alanine SHOTS.npz] [--large]
"""

import argparse
import resource
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from scipy.special import expit
from torch import nn

import ops_committor_xai as ocx
from benchmarks import committor_problems as problems
from benchmarks.timing import measure_cpu_seconds, report_ratio


def train_plain_review_network(data, weight_decay):
    """Train the review's network in plain torch: Adam, batches of 128, early stopping after 10."""
    torch.manual_seed(0)
    z = torch.tensor((data.x - data.x.mean(axis=0)) / data.x.std(axis=0), dtype=torch.float32)
    p = torch.tensor(data.counts[:, 1] / data.counts.sum(axis=1), dtype=torch.float32)
    training, validation = torch.randperm(len(z)).split(len(z) * 5 // 6)
    layers = []
    for sizes in pairwise([z.shape[1], 400, 200, 400, 200, 400]):
        layers += [nn.Linear(*sizes), nn.LeakyReLU(0.01), nn.Dropout(0.5)]
    network = nn.Sequential(*layers, nn.Linear(400, 1))
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, weight_decay=weight_decay)

    def compute_loss(rows):
        return nn.functional.binary_cross_entropy_with_logits(2 * network(z[rows])[:, 0], p[rows])

    history = []
    while len(history) < 1000 and (not history or len(history) - np.argmin(history) <= 10):
        network.train()
        for rows in training[torch.randperm(len(training))].split(128):
            optimizer.zero_grad()
            compute_loss(rows).backward()
            optimizer.step()
        with torch.no_grad():
            network.eval()
            history.append(float(compute_loss(validation)))


def load_alanine_data(path, n_shots):
    """Load 3,000 rows: 2,000 configurations, and half of them again with their last shots."""
    x, outcomes, blocks = problems.load_alanine_shots(path)
    n_b = np.append(outcomes[:, :n_shots].sum(axis=1), outcomes[::2, -n_shots:].sum(axis=1))
    counts = np.column_stack([n_shots - n_b, n_b])
    return ocx.CommittorData(np.vstack([x, x[::2]]), counts, blocks=np.append(blocks, blocks[::2]))


def benchmark_large_fit():
    """Fit 100,000 x 1,296 in float64, with skewed, correlated inputs and a curved committor."""
    generator = np.random.default_rng(0)
    mixing = generator.normal(size=(40, 1296)) / 40**0.5
    x = np.empty((102_000, 1296))
    for rows in np.array_split(np.arange(len(x)), 50):
        latent_part = generator.normal(size=(len(rows), 40)) @ mixing
        x[rows] = np.exp(0.4 * (latent_part + generator.normal(size=latent_part.shape)))
    q = 2 * np.log(x[:, 57]) + np.sin(3 * np.log(x[:, 1216]))
    problem = problems.draw_shots(x, expit(2 * q), 1, generator)
    models = []
    fit = ocx.CommittorTrainer(progress=False).fit
    seconds = measure_cpu_seconds(lambda: models.append(fit(problem.data)), repeats=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    error = problem.score(models[0].probabilities(problem.x))
    print(f"100,000 x 1,296: {seconds:.0f} s, peak {peak:.2f} GB with the data, error {error:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alanine")
    parser.add_argument("--large", action="store_true", help="only the fit of 100,000 x 1,296")
    arguments = parser.parse_args()
    if arguments.large:
        benchmark_large_fit()
        return
    curved = problems.make_planted_problem(lambda x: x[:, 0] - np.sin(2 * x[:, 1]), 90, 3000, 3, 0)
    cases = {"curved, 3 shots": curved.data}
    for n_shots in (3, 50) if arguments.alanine else ():
        cases[f"alanine, {n_shots} shots"] = load_alanine_data(arguments.alanine, n_shots)
    fit = ocx.CommittorTrainer(progress=False).fit
    train_plain_review_network(curved.data[:50], 0.0)  # Exclude the optimizer's lazy imports.
    for label, data in cases.items():
        ours = measure_cpu_seconds(partial(fit, data), repeats=2)
        for decay in (0.0, 2e-3):
            peer = measure_cpu_seconds(partial(train_plain_review_network, data, decay), repeats=1)
            report_ratio(f"3,000 x 90, {label}, peer's decay {decay}", ours, peer)
        seconds = measure_cpu_seconds(partial(fit, data, validate=False))
        print(f"    with validate=False: {seconds:.2f} s")


if __name__ == "__main__":
    main()
