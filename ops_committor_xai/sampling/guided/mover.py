"""Two-way shooting with new velocities, which time-reverses backward trials."""

from __future__ import annotations

from typing import Any

import numpy as np
import openpathsampling as paths
from openmm import unit
from openpathsampling import pathmover

from ops_committor_xai.cvs.volumes import find_containing_volumes, get_state_names
from ops_committor_xai.data.shots import UNCOMMITTED
from ops_committor_xai.sampling.engines.velocities import MaxwellBoltzmann
from ops_committor_xai.sampling.guided.outcomes import find_first_state, is_finite
from ops_committor_xai.sampling.guided.selector import CommittorSelector
from ops_committor_xai.sampling.guided.stock_serialization import StoredAsStock


class GuidedShootingMover(pathmover.ForwardFirstTwoWayShootingMover, StoredAsStock):
    """A two-way shot that always runs both halves. See `GuidedShootingMoveScheme`.

    Parameters
    ----------
    length : int
        The frame count of every path if ``fixed``, and otherwise the maximum frame count.
    """

    stock_class = pathmover.ForwardFirstTwoWayShootingMover

    def __init__(
        self,
        ensemble: paths.Ensemble,
        selector: CommittorSelector,
        velocities: MaxwellBoltzmann,
        *,
        length: int,
        fixed: bool,
        turn_around: bool,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(ensemble, selector, _build_stock_modifier(velocities), velocities.engine)
        self.velocities = velocities
        self.length, self.fixed, self.turn_around = length, fixed, turn_around
        self._rng = rng

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("ensemble", "selector", "modifier", "engine")}

    def __call__(self, sample: paths.Sample) -> tuple[list[paths.Sample], dict[str, Any]]:
        old_path, selector = sample.trajectory, self.selector
        index = selector.pick(old_path)
        starts = self.velocities.draw_snapshot_pair(old_path[index], self._rng)
        limits = (self.length - index, index + 1) if self.fixed else (self.length, self.length)
        (forward, is_forward_finite), (backward, is_backward_finite) = map(
            self._run_half, starts, limits
        )
        outcomes = [
            find_first_state(half[1 if self.fixed else -1 :], selector.states)
            for half in (forward, backward)
        ]
        path, shooting_index = backward[1:].reversed + forward, len(backward) - 1

        is_unstable = not (is_forward_finite and is_backward_finite)
        too_long = not self.fixed and (len(path) > self.length or UNCOMMITTED in outcomes)
        is_valid, is_reverse_valid = (
            (False, False) if is_unstable or too_long else self._test_ensemble(path, shooting_index)
        )
        if is_reversed := is_reverse_valid and not is_valid:
            path, shooting_index = path.reversed, len(path) - 1 - shooting_index
        bias = 0.0
        if is_valid or is_reversed:
            # A path whose reverse would be time-reversed is proposed twice as often as one whose
            # reverse is itself in the ensemble. One network can contain both kinds.
            bias = self._count_proposal_routes(
                *self._test_ensemble(old_path, index)
            ) / self._count_proposal_routes(is_valid, is_reverse_valid)
            bias *= selector.probability_ratio(
                old_path[index], old_path, path, path[shooting_index]
            )

        names = get_state_names(selector.states)
        details = {
            "initial_trajectory": old_path,
            "shooting_snapshot": old_path[index],
            "modified_shooting_snapshot": path[shooting_index],
            "shooting_index": index,
            "selection_weights": selector.evaluate_path(old_path).weights.tolist(),
            "model_version": selector.logbook.schedule.version,
            "model_frozen": not selector.learning,
            "shot_states": list(names),
            "shot_outcomes": [
                None if outcome == UNCOMMITTED else names[outcome] for outcome in outcomes
            ],
            "shot_lengths": [len(forward) - 1, len(backward) - 1],
            "turned_around": is_reversed,
        }
        trial = paths.Sample(sample.replica, path, self.ensemble, bias, parent=sample, mover=self)
        if is_unstable:
            raise pathmover.SampleNaNError("The dynamics gave NaN.", trial, details)
        if too_long:
            raise pathmover.SampleMaxLengthError("The trial is too long.", trial, details)
        return [trial], details

    def _accept(self, trials: list[paths.Sample]) -> tuple[bool, dict[str, Any]]:
        return apply_metropolis(trials[0].bias, self._rng)

    def _run_half(self, start: paths.BaseSnapshot, limit: int) -> tuple[paths.Trajectory, bool]:
        """Integrate from ``start``, and return the frames and whether they are finite."""
        stop_states = () if self.fixed else self.selector.states

        def can_continue(half: paths.Trajectory, trusted: bool = False) -> bool:
            return len(half) < limit and not find_containing_volumes(stop_states, half[-1])

        try:
            half = self.engine.generate(start, [can_continue])
        except paths.engines.EngineNaNError as error:
            return error.last_trajectory, False
        return half, is_finite(half[-1])

    def _test_ensemble(self, path: paths.Trajectory, shooting_index: int) -> tuple[bool, bool]:
        """Return whether the path is in the ensemble, and whether its time reverse is."""
        # A flexible path stops at the states, so its ends and one frame between them decide.
        probe = path if self.fixed else paths.Trajectory([path[0], path[shooting_index], path[-1]])
        return self.ensemble(probe), self.turn_around and self.ensemble(probe.reversed)

    def _count_proposal_routes(self, is_valid: bool, is_reverse_valid: bool) -> int:
        return 2 if self.turn_around and is_valid != is_reverse_valid else 1


def apply_metropolis(ratio: float, rng: np.random.Generator) -> tuple[bool, dict[str, Any]]:
    """Accept with probability min(1, ratio), with the details that stock movers record."""
    draw = float(rng.random())
    return draw < ratio, {"metropolis_acceptance": float(ratio), "metropolis_random": draw}


def _build_stock_modifier(velocities: MaxwellBoltzmann) -> paths.RandomVelocities:
    """Build the stock modifier that the file stores. kT = T identifies reduced units."""
    if velocities.kT == velocities.temperature:
        return paths.RandomVelocities(beta=1 / velocities.kT)
    beta = 1 / (velocities.temperature * unit.kelvin * unit.BOLTZMANN_CONSTANT_kB)
    return paths.RandomVelocities(beta=beta, engine=velocities.engine)
