"""Alternating shots and training, to reach an accurate model with the fewest shots."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ops_committor_xai.cvs.features import FeaturesLike
from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.data.state_samples import compute_state_samples
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.models.committor.trainer import CommittorTrainer, select_rows_with_shots
from ops_committor_xai.models.committor.validation import Validation
from ops_committor_xai.sampling.collector.allocation import (
    allocate_evenly,
    allocate_proportionally,
    estimate_error_reduction,
)
from ops_committor_xai.sampling.collector.completion import Completion
from ops_committor_xai.sampling.collector.progress import ShotProgress
from ops_committor_xai.sampling.collector.session import Session
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.uncertainty import Estimate

_MIN_BATCH_SIZE = 300
_BATCH_GROWTH = 0.5
_HELD_OUT_BLOCK_STRIDE = 5
_HELD_OUT_SHOT_FRACTION = 0.15
# This fraction of the training shots is allocated uniformly, to expose a wrong model's errors.
_UNIFORM_FRACTION = 0.1
_MIN_TEST_CONFIGURATIONS, _SHOTS_PER_TEST_CONFIGURATION = 20, 20
_ONE_SIDED_95 = 1.645
_STOP_REASONS = {
    "target_error": "the target error is reached",
    "shots": "the budget is spent",
    "hours": "time is up",
}


@dataclass(frozen=True, eq=False, repr=False)
class LearningResult(DisplayMixin):
    """The result of `CommittorCollector.learn`.

    Attributes
    ----------
    model : CommittorModel
        Model trained without the held-out shots, from which its ``validation`` is computed.
    shots : Shots
        All shots, including the held-out ones.
    held_out : ndarray of bool, shape (n_configurations,)
        Whether each configuration of ``shots`` was held out.
    history : pandas.DataFrame
        One row per round of this call: cumulative shots and MD frames, and the held-out error.
    stopped_by : {"target_error", "shots", "hours"}
        The stop condition that was met.
    """

    model: CommittorModel
    shots: Shots
    held_out: np.ndarray
    history: pd.DataFrame
    stopped_by: str

    @property
    def error(self) -> Estimate | None:
        """The held-out root-mean-square error of the committor, with shot noise removed."""
        return self.model.validation.error if self.model.validation else None

    def _get_display_parts(self) -> list[str]:
        reason = _STOP_REASONS[self.stopped_by]
        return [f"After {len(self.shots.table):,} shots {reason}: {_format_error(self.error)}."]


class ActiveLearner:
    """Spends a shot budget in batches, each half as large as all earlier ones together.

    A batch is planned from earlier outcomes only and then run in full, so the selection cancels in
    the likelihood. The held-out configurations and their shots do not depend on any model.
    """

    def __init__(
        self,
        session: Session,
        configurations: np.ndarray,
        features: FeaturesLike | None,
        pairs: bool,
        choose: bool,
        completion: Completion,
    ) -> None:
        self.session, self.pairs, self.choose = session, pairs, choose
        self.completion = completion
        configurations = np.unique(configurations)
        self.configurations = configurations[session.get_state_indices(configurations) < 0]
        self.blocks = self._assign_blocks()
        held_out = self.blocks % _HELD_OUT_BLOCK_STRIDE == _HELD_OUT_BLOCK_STRIDE // 2
        if min(held_out.sum(), (~held_out).sum()) < _MIN_TEST_CONFIGURATIONS:
            raise InsufficientDataError(
                f"Only {len(held_out)} frames lie outside the states, too few for a training set "
                "and a held-out set. Pass at least a few hundred in frames= (--frames): unused "
                "frames cost nothing."
            )
        order = np.random.default_rng(session.store.header["entropy"]).permutation(len(held_out))
        self.test_rows, self.training_rows = order[held_out[order]], order[~held_out[order]]
        self.pool = session.store.to_shots(self.configurations).featurize(features)
        self.model: CommittorModel | None = None

    def run(
        self, budget: float, target_error: float | None, progress_bar: ShotProgress
    ) -> LearningResult:
        """Run until the file has ``budget`` shots, ``target_error`` is met or time runs out."""
        history = []
        progress_bar.bar.update(int(self._count_completed().sum()))
        self.session.resume_batch(progress_bar.update)
        while True:
            self.completion.run()
            shots = self.session.store.to_shots(self.configurations)
            error, n_shots = self._fit_model(shots), len(shots.table)
            progress_bar.set_status(_format_error(error))
            self.session.recorder.store_metadata(error=_format_error(error))
            if n_shots:
                error_columns = (error.value, error.error) if error else (np.nan, np.nan)
                history.append((n_shots, shots.table["length"].sum(), *error_columns))
            stop_conditions = {
                "target_error": self._is_target_reached(error, target_error),
                "shots": n_shots >= budget,
                "hours": time.monotonic() >= self.session.deadline,
            }
            if any(stop_conditions.values()):
                return self._build_result(
                    shots, history, max(stop_conditions, key=stop_conditions.__getitem__)
                )
            batch_size = int(min(max(_BATCH_GROWTH * n_shots, _MIN_BATCH_SIZE), budget - n_shots))
            self.session.run_batch(*self._plan_batch(batch_size), progress_bar.update)

    def _assign_blocks(self) -> np.ndarray:
        """Assign each candidate a block. IDs are file-wide, so added frames do not change them."""
        paths = self.session.store.source_paths
        if "run_length" not in self.session.store.metadata:
            self.session.recorder.store_metadata(run_length=max(len(paths) // 100, 1))
        runs = -1 - np.arange(len(paths)) // self.session.store.metadata["run_length"]
        has_enough_paths = len(np.unique(paths)) >= _HELD_OUT_BLOCK_STRIDE
        return pd.factorize(np.where((paths >= 0) & has_enough_paths, paths, runs))[0][
            self.configurations
        ]

    def _count_completed(self) -> np.ndarray:
        return self.session.recorder.count_completed_shots()[self.configurations]

    def _build_data(self, shots: Shots) -> CommittorData:
        assert self.pool.features is not None
        return CommittorData(
            self.pool.x,
            shots.counts,
            self.pool.columns,
            self.blocks,
            state_names=shots.state_names,
            features=self.pool.features,
            uncommitted=shots.uncommitted,
            pairs=shots.pairs,
            state_samples=compute_state_samples(
                self.pool.features, shots.state_frames, shots.state_labels
            ),
            notes=shots.notes,
        )

    def _fit_model(self, shots: Shots) -> Estimate | None:
        """Train a model if there are enough shots, and return its held-out error."""
        data, sampled_rows = self._build_data(shots), np.flatnonzero(self._count_completed())
        training = (
            data[np.intersect1d(self.training_rows, sampled_rows)] if len(sampled_rows) else data
        )
        try:
            select_rows_with_shots(training)
        except InsufficientDataError:
            return None
        model = self.model = CommittorTrainer(progress=False).fit(training)
        data = data[sampled_rows]
        rows = np.flatnonzero(np.isin(sampled_rows, self.test_rows) & data.counts.any(axis=1))
        cross_validation, model.validation = model.validation, None
        if not len(rows):
            return None
        model.validation = Validation.from_outputs(data, rows, model.compute_outputs(data.x[rows]))
        if cross_validation:
            misclassified = cross_validation.misclassified_fraction
            model.validation = replace(model.validation, misclassified_fraction=misclassified)
        return model.validation.error

    def _is_target_reached(self, error: Estimate | None, target: float | None) -> bool:
        """Return whether ``error`` is below ``target`` with 95% confidence."""
        if error is None or target is None or not (self.model and self.model.validation):
            return False
        # Candidates far from the barrier have small errors, which could hide a large one near it.
        validation = self.model.validation
        if validation.barrier_error is not None and validation.barrier_error.value > target:
            return False
        # A few shots often agree by chance, so the margin is at least that of binomial noise.
        repeated = validation.shots > 1
        n, p = validation.shots[repeated], validation.probabilities[repeated]
        variance = (1 - (p * p).sum(axis=1)) / 2 + target**2
        noise = np.sqrt(np.mean(variance / n * (2 * variance / (n - 1) + 4 * target**2)) / len(n))
        observed = (error.value + error.error) ** 2 - error.value**2
        return bool(error.value**2 + _ONE_SIDED_95 * max(observed, noise) <= target**2)

    def _plan_batch(self, batch_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the next batch's configurations, their new totals, and their pair flags."""
        completed, size = self._count_completed(), 2 if self.pairs else 1
        added, is_paired = np.zeros_like(completed), np.zeros(len(completed), dtype=bool)
        n_draws = round(batch_size * (1 - _HELD_OUT_SHOT_FRACTION)) // size
        added[self.training_rows] = size * self._allocate_draws(
            n_draws, completed[self.training_rows] // size
        )
        is_paired[self.training_rows] = self.pairs

        # Many independent shots on few configurations best separate binomial noise from model
        # error.
        n_test_shots = batch_size - size * n_draws
        n_test_rows = max(
            (completed[self.test_rows].sum() + n_test_shots) // _SHOTS_PER_TEST_CONFIGURATION,
            _MIN_TEST_CONFIGURATIONS,
        )
        added[self.test_rows[:n_test_rows]] = allocate_evenly(
            completed[self.test_rows[:n_test_rows]], n_test_shots
        )
        rows = np.flatnonzero(added)
        return self.configurations[rows], (completed + added)[rows], is_paired[rows]

    def _allocate_draws(self, n_draws: int, completed: np.ndarray) -> np.ndarray:
        if self.model is None or not self.choose:
            return allocate_evenly(completed, n_draws)
        error_reductions = estimate_error_reduction(self.model, self.pool.x[self.training_rows])
        fractions = (1 - _UNIFORM_FRACTION) * error_reductions / (
            error_reductions.sum() or 1
        ) + _UNIFORM_FRACTION / len(error_reductions)
        deficits = np.maximum(
            fractions / fractions.sum() * (completed.sum() + n_draws) - completed, 1e-12
        )
        rng = np.random.default_rng([self.session.store.header["entropy"], completed.sum()])
        return allocate_proportionally(deficits, n_draws, rng)

    def _build_result(
        self, shots: Shots, history: Sequence[tuple[float, ...]], stopped_by: str
    ) -> LearningResult:
        if self.model is None:
            # This raises InsufficientDataError with the cause.
            select_rows_with_shots(self._build_data(shots)[self.training_rows])
        assert self.model is not None
        sampled_rows = np.flatnonzero(self._count_completed())
        return LearningResult(
            self.model,
            self.session.store.to_shots(self.configurations[sampled_rows]),
            np.isin(sampled_rows, self.test_rows),
            pd.DataFrame(history, columns=["shots", "md_frames", "error", "error_uncertainty"]),
            stopped_by,
        )


def _format_error(error: Estimate | None) -> str:
    return "held-out error not yet known" if error is None else f"held-out error {error}"
