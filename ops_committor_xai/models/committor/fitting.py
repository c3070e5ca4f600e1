"""Fitting of each kind of preset, with predictions for held-out rows."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from threadpoolctl import ThreadpoolController
from torch import nn

from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.models.committor.bayes.ensemble import (
    Ensemble,
    InitialFit,
    fit_default,
    fit_linear,
    refit_default,
)
from ops_committor_xai.models.committor.bayes.parameters import NetworkParameters
from ops_committor_xai.models.committor.bayes.posterior import MAX_SAMPLE_ROWS
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.models.committor.presets import NetworkPreset
from ops_committor_xai.models.networks import evaluate_network
from ops_committor_xai.models.scaling import Scaler
from ops_committor_xai.utils.progress import create_progress_bar
from ops_committor_xai.utils.splits import sample_rows, split_blocks

N_FOLDS = 4
# For feature arrays with fewer elements, the overhead of BLAS threads exceeds their benefit.
_MIN_SIZE_FOR_THREADS = 5_000_000
_BLAS = ThreadpoolController().select(user_api="blas")


@dataclass(frozen=True, eq=False)
class FitResult:
    """A fitted network, and the ``outputs`` predicted for the rows ``held_out``."""

    scaler: Scaler
    network: nn.Module
    held_out: np.ndarray
    outputs: np.ndarray
    members: Sequence[nn.Module] = ()
    parameter_sets: Sequence[NetworkParameters] = ()
    folds: Sequence[FitResult] = ()


@dataclass(frozen=True, eq=False)
class FitTask:
    """The settings of one fit to ``rows`` of ``data``, all of which have shots."""

    data: CommittorData
    rows: np.ndarray
    link: str
    generator: np.random.Generator
    validate: bool
    warm_start: CommittorModel | None
    progress: bool
    with_members: bool = True

    @property
    def n_outputs(self) -> int:
        """The output count: 1 (q) for two states, or else one logit per state."""
        n_states = len(self.data.state_names)
        return 1 if n_states == 2 else n_states

    def split(self, rows: np.ndarray, fractions: Sequence[float]) -> list[np.ndarray]:
        """Split ``rows`` by block into parts with sizes in the ratio ``fractions``."""
        return [
            rows[part] for part in split_blocks(self.data.blocks[rows], fractions, self.generator)
        ]

    def split_folds(self) -> list[np.ndarray]:
        """Return the held-out rows of each cross-validation fold. Large data sets get one."""
        n_folds = min(N_FOLDS, len(np.unique(self.data.blocks[self.rows])))
        folds = self.split(self.rows, [1] * n_folds) if self.validate and n_folds > 1 else []
        return folds[:1] if len(self.rows) > 2 * MAX_SAMPLE_ROWS else folds

    def split_test_rows(self, fractions: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
        """Return the training and test rows. Test rows exclude blocks used by the warm start."""
        blocks, unused_rows = self.data.blocks, self.rows
        if self.validate and self.warm_start is not None:
            used_blocks = blocks[self.warm_start.find_training_rows(self.data) >= 0]
            unused_rows = unused_rows[~np.isin(blocks[unused_rows], used_blocks)]
        if not self.validate or len(np.unique(blocks[unused_rows])) < 3:
            return self.rows, self.rows[:0]
        test_rows = self.split(unused_rows, fractions)[-1]
        return np.setdiff1d(self.rows, test_rows, assume_unique=True), test_rows

    def predict(self, scaler: Scaler, network: nn.Module, rows: np.ndarray) -> np.ndarray:
        """Compute the outputs of ``network`` for ``rows``."""
        return scaler.apply_in_chunks(lambda z: evaluate_network(network, z), self.data.x, rows)


def fit_by_evidence(task: FitTask, *, linear: bool) -> FitResult:
    """Fit and cross-validate the default or the linear preset.

    Each fold repeats the whole procedure, including scaling and input selection, without its
    held-out rows. The parameters of the folds then initialize the final fits, so the ensemble
    adds little cost.
    """

    def fit_ensemble(
        rows: np.ndarray, starts: Sequence[InitialFit] = (), grow: bool = False
    ) -> Ensemble:
        if linear:
            return fit_linear(task.data, rows, task.link)
        if starts:
            return refit_default(
                task.data, rows, task.link, starts, task.generator if grow else None
            )
        return fit_default(task.data, rows, task.link, task.generator)

    folds = task.split_folds()
    fold_results: list[FitResult] = []
    starts: list[InitialFit] = []
    with (
        _BLAS.limit(limits=1 if task.data.x.size < _MIN_SIZE_FOR_THREADS else None),
        create_progress_bar(
            label="Training", show=task.progress, total=len(folds) + 1, unit="fit"
        ) as progress_bar,
    ):
        for fold in folds:
            ensemble = fit_ensemble(np.setdiff1d(task.rows, fold, assume_unique=True))
            scaler, network = ensemble.scaler, ensemble.build_network()
            fold_results.append(
                FitResult(scaler, network, fold, task.predict(scaler, network, fold))
            )
            starts.append((scaler, ensemble.parameter_sets[0]))
            del ensemble  # Frees its standardized copy of the data.
            progress_bar.update()
        if task.warm_start is not None:
            starts.append((task.warm_start.scaler, task.warm_start.parameter_sets[0]))
        ensemble = fit_ensemble(task.rows, starts, grow=not folds)
        members = ensemble.draw_members(task.generator) if task.with_members else []
    held_out = np.concatenate([task.rows[:0], *folds])
    outputs = np.vstack(
        [np.empty((0, task.n_outputs)), *(result.outputs for result in fold_results)]
    )
    network = ensemble.build_network()
    return FitResult(
        ensemble.scaler, network, held_out, outputs, members, ensemble.parameter_sets, fold_results
    )


def fit_by_descent(task: FitTask, preset: NetworkPreset) -> FitResult:
    """Train a network with Adam, using separate training, early-stopping and test rows."""
    data, warm_start = task.data, task.warm_start
    remaining_rows, test_rows = task.split_test_rows(preset.split)
    training_rows, validation_rows = task.split(remaining_rows, preset.split[:2])
    seed = int(task.generator.integers(2**63))
    if warm_start is None:
        sample_indices = training_rows[sample_rows(len(training_rows), MAX_SAMPLE_ROWS, seed)]
        scaler = Scaler.fit(data.x[sample_indices], data.columns)
        network = preset.build_network(len(data.columns), task.n_outputs, seed)
    else:
        assert warm_start.network is not None
        scaler, network = warm_start.scaler, copy.deepcopy(warm_start.network)
    z = scaler(data.x)
    _check_shapes(network, z[:2], task.n_outputs)
    parts = [(z[rows], data.counts[rows]) for rows in (training_rows, validation_rows)]
    preset.fit_network(
        network, parts[0], parts[1], link=task.link, seed=seed, progress=task.progress
    )
    outputs = (
        evaluate_network(network, z[test_rows]) if len(test_rows) else np.empty((0, task.n_outputs))
    )
    return FitResult(scaler, network, test_rows, outputs)


def _check_shapes(network: nn.Module, z: np.ndarray, n_outputs: int) -> None:
    requirement = (
        f"The module passed as preset must map float32 tensors (rows, {z.shape[1]}) to "
        f"(rows, {n_outputs})"
    )
    try:
        shape = evaluate_network(network.cpu().eval(), z).shape
    except RuntimeError as error:
        raise ValueError(f"{requirement}, but it raised: {error}") from error
    if shape != (len(z), n_outputs):
        raise ValueError(f"{requirement}, but it returned shape {shape} for {len(z)} rows.")
