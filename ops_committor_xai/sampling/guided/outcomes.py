"""The states of a simulation, and which of them each half of a shot entered first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import openmm
import openpathsampling as paths
from openpathsampling.pathmover import ForwardFirstTwoWayShootingMover

from ops_committor_xai.cvs.volumes import find_containing_volumes, get_state_names
from ops_committor_xai.data.shots import UNCOMMITTED
from ops_committor_xai.io.ops.modifiers import covers_mobile_atoms
from ops_committor_xai.io.ops.simulations import is_second_half_unbiased
from ops_committor_xai.utils.exceptions import IncompatibleDataError

if TYPE_CHECKING:
    from ops_committor_xai.models.committor.model import CommittorModel
    from ops_committor_xai.models.model import ModelInput

NOT_RUN = -2


def get_network_states(network: paths.TransitionNetwork) -> list[paths.Volume]:
    """Return a network's initial states, followed by its other final states."""
    pairs = list(network.transitions)
    initial = getattr(network, "initial_states", [start for start, _ in pairs])
    final = getattr(network, "final_states", [outcome for _, outcome in pairs])
    return list(dict.fromkeys([*initial, *final]))


def predict_state_probabilities(
    model: CommittorModel, x: ModelInput, names: Sequence[str]
) -> np.ndarray:
    """Predict committors (n_rows, n_states), ordered as ``names`` if the model has those."""
    p = np.asarray(model.committor(x), dtype=float)
    p = np.column_stack([1 - p, p]) if p.ndim == 1 else p
    if names and len(names) != p.shape[1]:
        raise IncompatibleDataError(
            f"The model has {p.shape[1]} states, but the simulation has {names}. Pass a model that "
            "was trained on these states."
        )
    model_names = list(getattr(model, "state_names", ()))
    return (
        p[:, [model_names.index(name) for name in names]]
        if names and {*names} == {*model_names}
        else p
    )


def is_finite(snapshot: paths.BaseSnapshot) -> bool:
    """Return whether all coordinates are finite. OPS's volumes all contain a NaN frame."""
    return bool(np.isfinite(snapshot.xyz).all())


def find_first_state(frames: Iterable[paths.BaseSnapshot], states: Sequence[paths.Volume]) -> int:
    """Return the index of the first state that ``frames`` enter, or ``UNCOMMITTED``."""
    for frame in frames:
        if state_indices := find_containing_volumes(states, frame):
            return state_indices[0] if is_finite(frame) else UNCOMMITTED
    return UNCOMMITTED


def extract_shots(
    step: paths.MCStep, states: Sequence[paths.Volume], network: paths.TransitionNetwork
) -> list[tuple[paths.Details, list[int], list[int]]]:
    """Return the details, outcomes and half lengths of each shot with new velocities."""
    changes = list(step.change)
    is_even_mix = any(isinstance(change.mover, paths.TwoWayShootingMover) for change in changes)
    names, shots = get_state_names(states), []
    for change in changes:
        details = change.details
        if hasattr(details, "shot_outcomes"):
            outcomes = [
                UNCOMMITTED if outcome is None else names.index(outcome)
                for outcome in details.shot_outcomes
            ]
            shots.append((details, outcomes, details.shot_lengths))
        elif _draws_fresh_velocities(change.mover):
            outcomes, lengths = _read_stock_halves(change, states)
            order = 1 if isinstance(change.mover, ForwardFirstTwoWayShootingMover) else -1
            initial, final = zip(*network.transitions, strict=True)
            is_unbiased = is_second_half_unbiased(
                type(network).__name__, [*{*initial}], [*{*final}], order, is_even_mix
            )
            if not is_unbiased and hasattr(details, "modified_shooting_snapshot"):
                outcomes[1 if order > 0 else 0] = NOT_RUN
            shots.append((details, outcomes, lengths))
    return shots


def _draws_fresh_velocities(mover: paths.PathMover | None) -> bool:
    if not isinstance(mover, paths.pathmover.AbstractTwoWayShootingMover):
        return False
    modifier = mover.modifier
    if type(modifier).__call__ is not paths.RandomVelocities.__call__:
        return False
    return modifier.subset_mask is None or (
        hasattr(mover.engine, "system")
        and covers_mobile_atoms(modifier.subset_mask, _get_masses(mover.engine.system))
    )


def _get_masses(system: openmm.System) -> np.ndarray:
    return np.array([system.getParticleMass(i)._value for i in range(system.getNumParticles())])


def _read_stock_halves(
    change: paths.MoveChange, states: Sequence[paths.Volume]
) -> tuple[list[int], list[int]]:
    trial = change.trials[0].trajectory
    if not hasattr(change.details, "modified_shooting_snapshot"):
        # For a trial that was too long or unstable, OPS keeps only the failed half.
        return [UNCOMMITTED, NOT_RUN], [len(trial) - 1, 0]
    start = trial.index(change.details.modified_shooting_snapshot)
    halves = trial[start + 1 :], trial[:start].reversed
    outcomes = [find_first_state(half, states) if len(half) else NOT_RUN for half in halves]
    return outcomes, [len(half) for half in halves]
