"""The retraining schedule, and the test for replacing a user's model."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ops_committor_xai.sampling.guided.logbook import GuidedRunState
from ops_committor_xai.sampling.guided.outcomes import predict_state_probabilities
from ops_committor_xai.sampling.guided.summary import compute_shot_loss

if TYPE_CHECKING:
    from ops_committor_xai.models.committor.model import CommittorModel
    from ops_committor_xai.models.committor.trainer import CommittorTrainer

FIRST_INTERVAL = 20
# The data grow by these fractions between trainings. A fit's cost is proportional to the data, so
# this keeps the cost per step constant, and the model changes ever more rarely, as unbiased
# sampling requires.
_GROWTH_WHILE_LEARNING = 0.4
_GROWTH_AFTER_CONVERGENCE = 0.8
_CONVERGED_GAIN = 0.01


def is_due(logbook: GuidedRunState) -> bool:
    """Return whether enough shots have been added since the last training."""
    schedule = logbook.schedule
    return len(logbook) - schedule.trained_on >= max(schedule.interval, FIRST_INTERVAL)


def is_stale(logbook: GuidedRunState) -> bool:
    """Return whether the model has not seen a tenth of the shots, and so needs retraining."""
    return len(logbook) - logbook.schedule.trained_on >= max(len(logbook) / 10, FIRST_INTERVAL)


def retrain(logbook: GuidedRunState, trainer: CommittorTrainer, validate: bool) -> None:
    """Fit a model on all shots, and set the next interval from the gain in loss."""
    data = logbook.data
    model, gain = None, 0.0
    if not logbook.schedule.given or _outperforms_user_model(logbook, trainer):
        model = trainer.fit(data, validate=validate)
        gains = _compute_gains(logbook, model, _find_rows_of_current_model(logbook))
        gain = gains.mean() if len(gains) else np.inf
    growth = _GROWTH_WHILE_LEARNING if gain > _CONVERGED_GAIN else _GROWTH_AFTER_CONVERGENCE
    # Initial shots count half, since guided shots near the barrier are more informative.
    interval = max(
        logbook.schedule.interval, round(growth * (len(logbook.shots) + len(logbook)) / 2)
    )
    if model is None:
        logbook.update_schedule(trained_on=len(logbook), interval=interval)
    else:
        logbook.replace_model(model, given=False, trained_on=len(logbook), interval=interval)


def _outperforms_user_model(logbook: GuidedRunState, trainer: CommittorTrainer) -> bool:
    """Return whether a newly trained model predicts held-out shots better than the user's."""
    rows = _find_rows_of_current_model(logbook)
    held_out = rows[len(rows) * 2 // 3 :]
    if len(held_out) < FIRST_INTERVAL // 2:
        return False
    candidate = trainer.fit(logbook.data[: held_out[0] - len(logbook.shots)], validate=False)
    gains = _compute_gains(logbook, candidate, held_out)
    return bool(gains.mean() > gains.std() / np.sqrt(len(gains)))


def _find_rows_of_current_model(logbook: GuidedRunState) -> list[int]:
    return [
        row
        for row, shot in enumerate(logbook.shots)
        if shot.model_version == logbook.schedule.version
        and shot.predicted
        and max(shot.outcomes) >= 0
    ]


def _compute_gains(logbook: GuidedRunState, model: CommittorModel, rows: list[int]) -> np.ndarray:
    """Compute, per shot, the recorded prediction's loss minus the loss of ``model``."""
    if not rows:
        return np.empty(0)
    x = np.array([logbook.x[row] for row in rows])
    shots = [logbook.shots[row] for row in rows]
    predictions = predict_state_probabilities(model, x, logbook.state_names).tolist()
    return np.array(
        [
            compute_shot_loss(shot.outcomes, shot.predicted)
            - compute_shot_loss(shot.outcomes, predicted)
            for shot, predicted in zip(shots, predictions, strict=True)
        ]
    )
