"""A second path that accepts every transition path, and is exchanged with the active one.

With S a path's sum of selection weights, a walker that always accepts samples π(Y) S(Y). Swapping
it for the active path X with probability min(1, S(X) / S(Y)) is replica exchange: it keeps the
pair's distribution π(X) π(Y) S(Y), so the active path stays an unweighted sample of π.
"""

from __future__ import annotations

from typing import Any

import openpathsampling as paths

from ops_committor_xai.sampling.guided.mover import GuidedShootingMover, apply_metropolis
from ops_committor_xai.sampling.guided.stock_serialization import StoredAsStock


class WalkerShootingMover(GuidedShootingMover):
    """Shoots from the walker. Its change counts as rejected, since the active path stays."""

    walker: paths.Sample | None = None

    def get_samples_from_sample_set(self, sample_set: paths.SampleSet) -> list[paths.Sample]:
        if self.walker is None:
            self.walker = self.select_sample(sample_set, self.ensemble)
        return [self.walker]

    def move(self, sample_set: paths.SampleSet) -> paths.MoveChange:
        change = super().move(sample_set)
        change.details.from_walker = True
        return change

    def _accept(self, trials: list[paths.Sample]) -> tuple[bool, dict[str, Any]]:
        assert self.walker is not None
        (trial,), sum_weights = trials, self.selector.sum_bias
        # This ratio is 1, unless features depend on velocities or only some paths are reversed.
        ratio = trial.bias and trial.bias * sum_weights(trial.trajectory) / sum_weights(
            self.walker.trajectory
        )
        moved, details = apply_metropolis(ratio, self._rng)
        if moved:
            self.walker = trial
        return False, {**details, "walker_moved": moved}


class WalkerExchangeMover(paths.PathMover, StoredAsStock):
    """Proposes the walker as the active path."""

    stock_class = paths.IdentityPathMover

    def __init__(self, shooter: WalkerShootingMover) -> None:
        super().__init__()
        self.shooter = shooter

    def to_dict(self) -> dict[str, Any]:
        return {"counts_as_trial": False}

    def _get_in_ensembles(self) -> list[paths.Ensemble]:
        return [self.shooter.ensemble]

    def move(self, sample_set: paths.SampleSet) -> paths.MoveChange:
        shooter, sum_weights = self.shooter, self.shooter.selector.sum_bias
        active, walker = self.select_sample(sample_set, shooter.ensemble), shooter.walker
        assert walker is not None
        ratio = sum_weights(active.trajectory) / sum_weights(walker.trajectory)
        trial = paths.Sample(
            active.replica, walker.trajectory, shooter.ensemble, ratio, parent=active, mover=self
        )
        accepted, details = apply_metropolis(ratio, shooter._rng)
        if accepted:
            shooter.walker = active
        change_class = (
            paths.AcceptedSampleMoveChange if accepted else paths.RejectedSampleMoveChange
        )
        return change_class([trial], self, paths.Details(**details), input_samples=[active])
