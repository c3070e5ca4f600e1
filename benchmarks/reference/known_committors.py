"""Seeded committor problems with a known answer, and the flaws that real data have."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from math import comb
from pathlib import Path

import numpy as np
import openpathsampling as paths
import pandas as pd
from scipy import signal, special

import ops_committor_xai as ocx
from ops_committor_xai.systems import toys
from ops_committor_xai.utils.seeding import seed_ops

TEST_ROW_COUNT = 4000
NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(15)


@dataclass(frozen=True)
class Problem:
    """A source for `analyze`, with independent test rows and the truth about them."""

    source: object
    x: np.ndarray
    exact: np.ndarray
    relevant: frozenset
    has_requested_shots: bool
    importances: dict | None = None
    features: list | None = None


@dataclass(frozen=True)
class Design:
    """The parameters of a synthetic problem. Its logits are 2 (Σ weights · x + hidden · h)."""

    weights: tuple = (1.0,)
    hidden: float = 0.0
    row_count: int = 400
    shot_count: int = 10
    feature_count: int = 8
    state_count: int = 2
    is_curved: bool = False
    pair_correlation: float | None = None
    declared_pairs: bool | None = None
    path_length: int = 1
    structure: str = "independent"
    declares_paths: bool = False
    capped_fractions: tuple = (0.0, 0.0)

    def compute_exact(self, x, h):
        first = x[:, 0] - np.cos(2 * x[:, 1]) * self.is_curved
        q = np.column_stack([first, x[:, 1 : len(self.weights)]]) @ self.weights + self.hidden * h
        third = [1.5 * x[:, 3]] * (self.state_count - 2)
        return special.softmax(np.column_stack([-q, q, *third]), axis=1)

    def compute_best_outputs(self, x):
        """Compute q, or the centered logits, of the committor averaged over the hidden variable."""
        p = sum(w * self.compute_exact(x, h) for h, w in zip(NODES, NODE_WEIGHTS, strict=True))
        logits = np.log(p) - np.log(p).mean(axis=1, keepdims=True)
        return logits[:, 1:] if self.state_count == 2 else logits

    @property
    def relevant_columns(self):
        columns = {index for index, weight in enumerate(self.weights) if weight}
        return sorted(
            columns | ({1} if self.is_curved else set()) | ({3} if self.state_count > 2 else set())
        )


def draw_design(family, rng):
    """Draw the parameters of a problem of one family."""
    pick = lambda *values: values[rng.integers(len(values))]  # noqa: E731
    weights = (rng.uniform(0.7, 1.5), *rng.uniform(0.2, 0.9, rng.integers(3)))
    large_hidden = rng.uniform(0.3, 1.2)
    base = Design(
        weights, pick(0.0, 0.0, large_hidden), int(rng.integers(300, 600)), pick(10, 12, 20)
    )
    correlated = replace(
        base,
        row_count=int(rng.integers(600, 1000)),
        shot_count=pick(1, 4, 10),
        feature_count=10,
        path_length=pick(5, 20, 80),
        structure=pick("paths", "shuffled paths", "series"),
        declares_paths=pick(False, False, True),
    )
    return {
        "repeated shots": replace(base, hidden=pick(0.0, rng.uniform(0, 0.12))),
        "curved": replace(base, hidden=0.0, is_curved=True, row_count=500, feature_count=5),
        "hidden coordinate": replace(
            base, hidden=rng.uniform(0.2, 0.9), shot_count=pick(1, 3, 4, 10)
        ),
        "two-way shots": replace(
            base,
            hidden=pick(0.0, large_hidden),
            row_count=pick(400, 1500),
            shot_count=pick(2, 4, 10, 20),
            pair_correlation=-rng.uniform(0.4, 0.95),
            declared_pairs=pick(None, True),
        ),
        "correlated rows": correlated,
        "no signal": replace(
            pick(base, correlated, correlated), weights=(0.0,), hidden=large_hidden
        ),
        "committed rows": replace(
            base,
            weights=(rng.uniform(3, 8),),
            row_count=2000,
            shot_count=pick(4, 10),
            feature_count=4,
        ),
        "capped shots": replace(base, capped_fractions=(rng.uniform(0, 0.05), rng.uniform(0, 0.6))),
        "few shots": replace(
            base, row_count=int(rng.integers(30, 150)), shot_count=pick(1, 2, 3, 6)
        ),
        "many features": replace(base, feature_count=pick(100, 300), shot_count=pick(3, 10)),
        "three states": replace(base, state_count=3),
    }[family]


SYNTHETIC_FAMILIES = (
    *("repeated shots", "curved", "hidden coordinate", "two-way shots", "correlated rows"),
    *("no signal", "committed rows", "capped shots", "few shots", "many features", "three states"),
)


def draw_rows(design, rng):
    """Draw standard normal features and a hidden variable, and each row's path."""
    shape = (design.row_count, design.feature_count + 1)
    values, path = rng.normal(size=shape), np.arange(shape[0]) // design.path_length
    if design.structure == "series":
        memory = np.exp(-4 / design.path_length)
        start = memory * rng.normal(size=(1, shape[1]))
        values = signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], values, axis=0, zi=start)[0]
    elif design.structure != "independent":
        spread = rng.uniform(0.15, 0.5)
        values = spread * values + np.sqrt(1 - spread**2) * rng.normal(size=shape)[path]
    order = rng.permutation(shape[0]) if design.structure == "shuffled paths" else np.s_[:]
    return values[order, 1:], values[order, 0], path[order]


def draw_counts(design, exact, rng):
    """Draw the counts and the uncommitted shots. Two-way shots have correlated Gaussian latents."""
    latents = rng.normal(size=(len(exact), design.shot_count))
    if (correlation := design.pair_correlation) is not None:
        latents[:, 1::2] *= np.sqrt(1 - correlation**2)
        latents[:, 1::2] += correlation * latents[:, ::2]
    outcomes = (special.ndtr(latents)[..., None] > exact.cumsum(axis=1)[:, None, :-1]).sum(axis=2)
    counts = np.eye(design.state_count, dtype=int)[outcomes].sum(axis=1)
    capped = rng.binomial(counts, np.resize(design.capped_fractions, design.state_count))
    return counts - capped, capped.sum(axis=1)


def compute_exact_importances(function: Callable, columns, x, background):
    """Compute mean absolute Shapley values by enumerating the coalitions of `columns`."""
    shapley = dict.fromkeys(columns, 0.0)
    for mask in product([False, True], repeat=len(columns)):
        points = np.tile(background, (len(x), 1, 1))
        members = [column for column, is_member in zip(columns, mask, strict=True) if is_member]
        points[..., members] = x[:, None, members]
        value = function(points.reshape(-1, x.shape[1])).reshape(*points.shape[:2], -1).mean(axis=1)
        for column, is_member in zip(columns, mask, strict=True):
            weight = 1 / len(columns) / comb(len(columns) - 1, sum(mask) - is_member)
            shapley[column] = shapley[column] + (weight if is_member else -weight) * value
    return {f"x{column}": np.abs(values).mean() for column, values in shapley.items()}


def draw_normal_sample(count, rng):
    """Draw four columns whose marginals are the quantiles of a standard normal."""
    return rng.permuted(np.tile(special.ndtri((np.arange(count) + 0.5) / count), (4, 1)), axis=1).T


def make_synthetic_problem(design, rng, table_path=None):
    """Draw the shots of `design`, as arrays or, with `table_path`, as a CSV file."""
    x, h, path = draw_rows(design, rng)
    exact = design.compute_exact(x, h)
    counts, uncommitted = draw_counts(design, exact, rng)
    blocks = path if design.declares_paths else None
    source = ocx.CommittorData(
        x, counts, blocks=blocks, uncommitted=uncommitted, pairs=design.declared_pairs
    )
    if table_path is not None:
        columns = {"n_uncommitted": uncommitted} | ({} if blocks is None else {"path": blocks})
        pd.concat([source.to_frame(), pd.DataFrame(columns)], axis=1).to_csv(
            table_path, index=False
        )
        source = ocx.read_table(table_path, pairs=design.declared_pairs)
    is_barrier = exact.max(axis=1) <= 0.8
    has_requested_shots = (
        design.shot_count >= (10 if design.pair_correlation is None else 20)
        and len(np.unique(path[is_barrier])) >= 100
        and uncommitted[is_barrier].mean() <= 0.05 * design.shot_count
    )
    test_x = rng.normal(size=(TEST_ROW_COUNT, design.feature_count))
    importances = (
        compute_exact_importances(
            design.compute_best_outputs,
            design.relevant_columns,
            draw_normal_sample(200, rng),
            draw_normal_sample(20, rng),
        )
        if design.relevant_columns
        else {}
    )
    test_exact = design.compute_exact(test_x, rng.normal(size=TEST_ROW_COUNT))
    return Problem(
        source, test_x, test_exact, frozenset(importances), has_requested_shots, importances
    )


def read_coordinate(snapshot, index):
    return float(snapshot.xyz[0][index])


def make_dynamics_problem(rng, path: Path):
    """Shoot a toy system with stock OPS into a `.nc` file, or with the collector into `.shots`."""
    is_curved = rng.random() < 0.5
    system = (toys.curved_wells if is_curved else toys.two_wells)(n_spectators=2)
    # Without y, the curved barrier has a hidden coordinate.
    indices = [0, 2, 3] if rng.random() < 0.5 else [0, 1, 2, 3]
    seed = int(rng.integers(2**31))
    if path.suffix == ".nc":
        snapshots = system.build_snapshots(system.sample_transition_points(100, seed))
        # Stock OPS rejects a shot that starts inside a state.
        snapshots = [s for s in snapshots if not any(state(s) for state in system.states)]
        storage = paths.Storage(str(path), "w", template=snapshots[0])
        simulation = paths.CommittorSimulation(
            storage,
            system.engine,
            list(system.states),
            paths.RandomVelocities(beta=1.0),
            snapshots,
            1,
        )
        with Path(os.devnull).open("w") as simulation.output_stream, seed_ops(seed):
            simulation.allow_refresh = False
            simulation.run(4)
        storage.close()
    else:
        snapshots = system.build_snapshots(system.sample_transition_points(200, seed))
        ocx.CommittorCollector(system.engine, system.states, path, seed=seed, progress=False).run(
            snapshots, 10
        )
    points = system.sample_transition_points(TEST_ROW_COUNT, seed + 1)
    p = system.compute_exact_committor(points)
    return Problem(
        path,
        points[:, indices],
        np.column_stack([1 - p, p]),
        frozenset({"x0", "x1"} if is_curved else {"x0"}),
        has_requested_shots=path.suffix != ".nc",
        features=[paths.FunctionCV(f"x{i}", read_coordinate, index=i) for i in indices],
    )
