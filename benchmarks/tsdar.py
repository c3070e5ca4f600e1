"""TS-DAR against exact committors and against deeptime's VAMPNet.

python -m benchmarks.tsdar [speed] [accuracy] [comparison]
"""

import sys
import warnings

import numpy as np
import torch
from deeptime.decomposition.deep import VAMPNet
from deeptime.util.data import TrajectoryDataset
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from torch import nn
from torch.utils.data import DataLoader

import ops_committor_xai as ocx
from benchmarks.timing import measure_cpu_seconds, report_ratio
from ops_committor_xai.models.networks import build_mlp, evaluate_network, seed_torch
from ops_committor_xai.models.training import Schedule, train_network
from ops_committor_xai.models.tsdar import network, pairs
from ops_committor_xai.models.tsdar.trainer import Objective
from ops_committor_xai.systems.wells import Wells

N_FRAMES, LAG, BATCH, HIDDEN = 100_000, 5, 1000, (32, 32)
SYSTEMS = {2: Wells((7, 6)), 3: Wells((9, 8, 7)), 4: Wells((12, 11, 12, 10))}


def standardize(x):
    return ((x - x.mean(axis=0)) / x.std(axis=0)).astype(np.float32)


def train_epoch_from_memory(vampnet, z):
    """Run deeptime's steps without a DataLoader, which is its fastest mode."""
    for rows in torch.randperm(len(z) - LAG).split(BATCH):
        vampnet.partial_fit((z[rows], z[rows + LAG]))


def benchmark_speed():
    for n_noise, hidden in [(8, HIDDEN), (88, (100, 100))]:
        x = Wells((9, 8, 7), n_noise).simulate(N_FRAMES, seed=0)
        z = standardize(x)
        encoder = network.build_encoder(z.shape[1], hidden, 3)
        objective = Objective(z, 3, beta=0.01, sigma=0.1, penalty=1e-3)
        chains = pairs.build_lag_chains(np.array([[0, N_FRAMES]]), LAG)
        schedule = Schedule(epochs=1, batch_size=BATCH // (chains.shape[1] - 1))
        ours = measure_cpu_seconds(
            lambda e=encoder, o=objective, c=chains, s=schedule: train_network(
                e, o, [c], schedule=s, progress=False
            )
        )
        logits = network.build_logit_network(encoder, network.compute_state_weights(3))
        peer = VAMPNet(nn.Sequential(logits, nn.Softmax(dim=1)))
        loader = DataLoader(TrajectoryDataset(LAG, z), BATCH, shuffle=True)
        loader_seconds = measure_cpu_seconds(
            lambda p=peer, batches=loader: p.fit(batches), repeats=2
        )
        memory_seconds = measure_cpu_seconds(
            lambda p=peer, z=z: train_epoch_from_memory(p, torch.from_numpy(z))
        )
        trainer = ocx.TSDARTrainer(3, LAG, hidden=hidden, progress=False)
        fit = measure_cpu_seconds(lambda t=trainer, x=x: t.fit(x), repeats=1)
        label = f"{z.shape[1]} inputs, layers {hidden}:"
        report_ratio(f"{label} epoch, VAMPNet.fit", ours, loader_seconds)
        report_ratio(f"{label} epoch, partial_fit", ours, memory_seconds)
        print(
            f"{label} a whole fit takes {fit:.2f} s, or {fit / loader_seconds:.1f} VAMPNet epochs"
        )


def score_states(states, score, committors):
    """Return whether the wells' cores are separated, and the score's area under the ROC curve."""
    max_committor = committors.max(axis=1)
    is_core = max_committor > 0.95
    recovered = adjusted_rand_score(committors.argmax(axis=1)[is_core], states[is_core]) > 0.98
    return recovered, roc_auc_score(max_committor <= 0.7, score)


def fit_tsdar(x, n_states, seed, **options):
    model = ocx.TSDARTrainer(n_states, LAG, seed=seed, progress=False, **options).fit(x)
    return lambda points: (model.predict(points), model.ood_score(points))


def fit_vampnet(x, n_states, seed):
    """Fit the same MLP with a softmax, whose score is 1 - the largest probability."""
    with seed_torch(seed):
        lobe = nn.Sequential(build_mlp([x.shape[1], *HIDDEN, n_states]), nn.Softmax(dim=1))
        vampnet = VAMPNet(lobe, learning_rate=5e-3)
        for _ in range(8):
            train_epoch_from_memory(vampnet, torch.from_numpy(standardize(x)))

    def predict(points):
        probabilities = evaluate_network(lobe, (points - x.mean(axis=0)) / x.std(axis=0))
        return probabilities.argmax(axis=1), 1 - probabilities.max(axis=1)

    return predict


def measure_accuracy(label, fit, n_seeds):
    for n_states, wells in SYSTEMS.items():
        test_points = wells.simulate(N_FRAMES, seed=1000)
        committors = wells.compute_exact_committors(test_points)
        results = [
            score_states(
                *fit(wells.simulate(N_FRAMES, seed), n_states, seed)(test_points), committors
            )
            for seed in range(n_seeds)
        ]
        recovered, areas = np.transpose(results)
        print(
            f"{label:<20} {n_states} wells: states recovered for {recovered.sum():.0f} of "
            f"{n_seeds} seeds, "
            f"area under the ROC curve {areas.mean():.4f} (minimum {areas.min():.4f})",
            flush=True,
        )


def benchmark_accuracy():
    measure_accuracy("TS-DAR", fit_tsdar, 10)


def benchmark_ablations():
    measure_accuracy("without dispersion", lambda *arguments: fit_tsdar(*arguments, beta=0.0), 5)
    measure_accuracy("plain VAMPnet", fit_vampnet, 5)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {
        "speed": benchmark_speed,
        "accuracy": benchmark_accuracy,
        "comparison": benchmark_ablations,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
