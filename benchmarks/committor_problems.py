"""Committor problems with held-out reference values, for comparing models."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import mdtraj as md
import numpy as np
from scipy.special import expit

import ops_committor_xai as ocx
from ops_committor_xai.models.committor.likelihood import compute_row_losses
from ops_committor_xai.systems import toys
from ops_committor_xai.systems.alanine import alanine_dipeptide
from ops_committor_xai.systems.wells import Wells
from ops_committor_xai.utils.splits import split_blocks

N_TEST = 2000


@dataclass(frozen=True)
class Problem:
    """Training data, and test rows with their exact committors or else with shots."""

    data: ocx.CommittorData
    x: np.ndarray
    exact: np.ndarray | None = None
    counts: np.ndarray | None = None

    def score(self, p):
        """Compute the RMS committor error without shot noise, or the loss for single shots."""
        if self.exact is not None:
            return np.sqrt(((p - self.exact) ** 2).sum(axis=1).mean() / 2)
        shots = self.counts.sum(axis=1)
        if shots.max() == 1:
            return compute_row_losses(self.counts, p).mean()
        observed = self.counts[:, 1] / shots
        return np.sqrt(np.mean((p[:, 1] - observed) ** 2 - observed * (1 - observed) / (shots - 1)))


def draw_shots(x, exact, n_shots, generator):
    if exact.ndim == 1:
        exact = np.column_stack([1 - exact, exact])
    exact = exact / exact.sum(axis=1, keepdims=True)
    data = ocx.CommittorData(x[N_TEST:], generator.multinomial(n_shots, exact[N_TEST:]))
    return Problem(data, x[:N_TEST], exact[:N_TEST])


def make_toy_problem(system, n_rows, n_shots, seed, *, n_noise=0, transform=lambda x, generator: x):
    """Sample points on the toy's transition paths, and shots from its exact committor."""
    generator = np.random.default_rng(seed)
    points = system.sample_transition_points(n_rows + N_TEST, generator)
    x = np.hstack([points, generator.normal(size=(len(points), n_noise))])
    return draw_shots(
        transform(x, generator), system.compute_exact_committor(points), n_shots, generator
    )


def rotate_inputs(x, generator):
    return x / x.std(axis=0) @ np.linalg.qr(generator.normal(size=(x.shape[1],) * 2))[0]


def skew_inputs(x, generator):
    return np.exp(1.5 * x / x.std(axis=0))


def make_planted_problem(q, n_inputs, n_rows, n_shots, seed):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(n_rows + N_TEST, n_inputs))
    return draw_shots(x, expit(2 * q(x)), n_shots, generator)


def make_three_state_problem(seed):
    generator = np.random.default_rng(seed)
    x = 0.6 * generator.normal(size=(1000 + N_TEST, 10))
    return draw_shots(x, Wells((5, 4, 6)).compute_exact_committors(x), 3, generator)


@cache
def _collect_low_friction_test_shots():
    system = toys.curved_wells(friction=0.3)
    points = system.sample_transition_points(200, 99)
    collector = ocx.CommittorCollector(system.engine, system.states, seed=99, progress=False)
    return system, collector.run(system.build_snapshots(points), 50)


def make_low_friction_problem(seed):
    """Shoot one forward and backward pair from each of 1,000 points by Langevin dynamics."""
    system, test = _collect_low_friction_test_shots()
    starts = system.build_snapshots(system.sample_transition_points(1000, seed))
    collector = ocx.CommittorCollector(system.engine, system.states, seed=seed, progress=False)
    data = collector.run(starts, 2, pairs=True).featurize(None)
    return Problem(data, test.coordinates[:, 0], counts=test.counts)


@cache
def load_alanine_shots(path):
    """Load dihedrals, outcomes and blocks from `path`, generating the file if it is missing."""
    system = alanine_dipeptide(seed=0)
    if not Path(path).exists():
        with tempfile.TemporaryDirectory() as temporary_directory:
            system.run_tps(Path(temporary_directory, "tps.nc"), 2200, seed=0, progress=False)
            starts = ocx.read_paths(Path(temporary_directory, "tps.nc")).sample(2000, seed=0)
        collector = ocx.CommittorCollector(system.engine, system.states, seed=0, progress=False)
        shots = collector.run(starts, 100)
        order = np.argsort(shots.table["configuration"].to_numpy(), kind="stable")
        outcomes = np.random.default_rng(0).permuted(shots.outcomes[order].reshape(-1, 100), axis=1)
        np.savez(path, xyz=shots.coordinates, outcomes=outcomes, blocks=shots.blocks)
    saved = np.load(path)
    frames = md.Trajectory(saved["xyz"], system.topology.mdtraj)
    dihedrals = ocx.DihedralsCV("dihedrals", system.topology)
    return dihedrals.compute(frames), saved["outcomes"], saved["blocks"]


def make_alanine_problem(path, n_shots, seed):
    """Train on 60% of the configurations with `n_shots` each, and test on the other blocks."""
    x, outcomes, blocks = load_alanine_shots(path)
    training, test = split_blocks(blocks, (6, 4), seed)
    sampled_outcomes = np.random.default_rng(seed).permuted(outcomes[training], axis=1)[:, :n_shots]
    data = ocx.CommittorData(
        x[training], _count_outcomes(sampled_outcomes), blocks=blocks[training]
    )
    return Problem(data, x[test], counts=_count_outcomes(outcomes[test]))


def make_clathrate_problem(path, fold):
    """Build one of five folds, in blocks of 20 consecutive shots, with temperature as an input."""
    saved, parts = np.load(path), []
    for temperature in (270, 275, 280, 285):
        x = saved[f"descriptors_{temperature}K"]
        x = np.column_stack([x, np.full(len(x), temperature)])
        counts = saved[f"shot_results_{temperature}K"]
        parts.append(ocx.CommittorData(x, counts, blocks=np.arange(len(x)) // 20))
    data = ocx.CommittorData.concatenate(parts)
    test = split_blocks(data.blocks, [1] * 5, 1)[fold]
    training = np.setdiff1d(np.arange(len(data)), test)
    return Problem(data[training], data.x[test], counts=data.counts[test])


def _count_outcomes(outcomes):
    return np.column_stack([(outcomes == state).sum(axis=1) for state in (0, 1)])
