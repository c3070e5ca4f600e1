"""Every transition path that guided shooting made, with its weight in the ensemble."""

from __future__ import annotations

from collections.abc import Iterable

import openpathsampling as paths
import pandas as pd

from ops_committor_xai.utils.exceptions import UnsupportedSourceError


def weighted_paths(steps: Iterable[paths.MCStep]) -> pd.DataFrame:
    """List the transition paths of guided steps, rejected ones included, with weights.

    An ordinary step splits a weight of 1 between its trial and its old path, by the acceptance
    probability. A step with ``walker=True`` gives the walker the weight 1 / Σf, scaled to a mean of
    1 among the steps of one model. Both have less variance than counting each step's active path.

    Parameters
    ----------
    steps : iterable of MCStep
        Steps of a run with `GuidedShootingMoveScheme`, such as ``storage.steps``.

    Returns
    -------
    pandas.DataFrame
        Columns ``step``, ``trajectory``, ``weight``, ``model_version`` and ``model_frozen``. A path
        has one row for each step that gives it weight.

    Raises
    ------
    UnsupportedSourceError
        If no step was made by `GuidedShootingMoveScheme`.

    Examples
    --------
    >>> table = ocx.weighted_paths(storage.steps)
    >>> mean_length = np.average(table["trajectory"].map(len), weights=table["weight"])
    """
    rows = [
        (step.mccycle, path, weight, details.model_version, details.model_frozen, walker)
        for step in steps
        for change in step.change
        if hasattr(details := change.details, "selection_weights")
        for walker in [hasattr(details, "from_walker")]
        for path, weight in _compute_path_weights(change, walker)
        if weight > 0
    ]
    if not rows:
        raise UnsupportedSourceError(
            "None of these steps was made by GuidedShootingMoveScheme. For other campaigns, "
            "read_paths gives the accepted paths with their weights."
        )
    columns = ["step", "trajectory", "weight", "model_version", "model_frozen", "walker"]
    table = pd.DataFrame(rows, columns=columns)
    walker = table.pop("walker")
    by_model = table[walker].groupby("model_version")["weight"]
    table.loc[walker, "weight"] /= by_model.transform("mean")
    return table


def _compute_path_weights(
    change: paths.MoveChange, walker: bool
) -> list[tuple[paths.Trajectory, float]]:
    details = change.details
    if walker:
        return [(details.initial_trajectory, 1 / sum(details.selection_weights))]
    acceptance = min(1.0, getattr(details, "metropolis_acceptance", 0.0))
    return [(details.initial_trajectory, 1 - acceptance), (change.trials[0].trajectory, acceptance)]
