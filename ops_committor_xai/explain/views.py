"""Attributions by region, along a path, and on a plane of two features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ops_committor_xai.explain.dataset import sample_true_indices
from ops_committor_xai.explain.grouping import Level, compute_group_values, is_dihedral
from ops_committor_xai.explain.importance import ROWS_PER_STATE, Importances
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.smoothing import fit_local_linear

_PLANE_ROWS = 3000
_GRID_POINTS = 48
_MAX_LOG_ODDS = 6.0


def build_regional_table(
    importances: Importances, method: str, by: Level, barrier: float
) -> pd.DataFrame:
    """Tabulate the importances in each nonempty region of the predicted probabilities."""
    if not 0 < barrier < 0.4:
        raise ValueError(f"barrier={barrier} must lie between 0 and 0.4.")
    dataset, names = importances.dataset, importances.model.state_names
    dataset.require_states("The view by region")
    p = dataset.probabilities
    regions = [(f"near {name}", p[:, state] > 0.9) for state, name in enumerate(names)]
    regions.insert(
        1 if len(names) == 2 else len(names), ("barrier", p.max(axis=1) <= 0.5 + barrier)
    )
    tables = {}
    for name, is_in_region in regions:
        if is_in_region.any():
            row_indices = sample_true_indices(is_in_region, ROWS_PER_STATE, importances.seed)
            tables[name] = importances.build_table(method, row_indices, by).assign(
                n_rows=len(row_indices)
            )
    if not tables:
        raise InsufficientDataError(
            f"No row lies near a state or within barrier={barrier} of p = ½. Pass more rows to the "
            "Explainer, or increase barrier."
        )
    return pd.concat(tables, names=["region", "feature"])


@dataclass(frozen=True, eq=False, repr=False)
class PathProfile(DisplayMixin):
    """The contribution of each feature to the output, for each frame of a path.

    Attributes
    ----------
    contributions : DataFrame
        A row for each frame and a column for each feature, in descending order of importance.
    output : Series
        The explained model output.
    """

    contributions: pd.DataFrame
    output: pd.Series

    def _get_display_parts(self) -> list[str]:
        leading = ", ".join(self.contributions.columns[:3])
        return [f"<PathProfile of {self.output.name}: {len(self.output)} frames, led by {leading}>"]


def compute_path_profile(
    importances: Importances, x: np.ndarray, method: str, by: Level, state: int
) -> PathProfile:
    """Compute the attributions of the consecutive rows ``x``."""
    model = importances.model
    output = min(state, len(model.output_names) - 1)
    values = importances.attribute_rows(method, model.scaler(x), by)[..., output]
    frames = pd.RangeIndex(len(x), name="frame")
    table = pd.DataFrame(values, frames, importances.get_grouping(by).names)
    order = table.abs().mean().sort_values(ascending=False, kind="stable").index
    outputs = model.compute_outputs(x)
    if outputs.shape[1] > 1:  # Center the logits, as the attributions do.
        outputs = outputs - outputs.mean(axis=1, keepdims=True)
    return PathProfile(
        table[order], pd.Series(outputs[:, output], frames, name=model.output_names[output])
    )


@dataclass(frozen=True, eq=False, repr=False)
class Plane(DisplayMixin):
    """Configurations projected on two features, or on a model's only feature.

    Attributes
    ----------
    points : DataFrame
        A column for each feature. The names of angles end in ``(rad)``.
    p : ndarray
        For each point, the fraction of shots that ended in `state`, or the predicted probability.
    observed : bool
        Whether `p` comes from shots or labels rather than from the model.
    state : str
        Name of the state that `p` and `log_odds` refer to.
    grid : tuple of ndarray
        The grid coordinates along each axis.
    log_odds : ndarray
        The model's log-odds of `state` on the grid, averaged over the other features of nearby
        points. It is 0 on the p = ½ line, and NaN far from all points.
    """

    points: pd.DataFrame
    p: np.ndarray
    observed: bool
    state: str
    grid: tuple[np.ndarray, ...]
    log_odds: np.ndarray

    def _get_display_parts(self) -> list[str]:
        return [f"<Plane of {' and '.join(self.points.columns)}: {len(self.points):,} points>"]


def compute_plane(importances: Importances, groups: Sequence[str], state: int) -> Plane:
    """Project the rows and the model's log-odds on the named groups."""
    dataset, model, units = importances.dataset, importances.model, importances.groups
    dataset.require_states("The plane with the p = ½ line")
    shots = np.ones(len(dataset)) if dataset.data is None else dataset.data.counts.sum(axis=1)
    row_indices = sample_true_indices(shots > 0, _PLANE_ROWS, importances.seed)
    values = compute_group_values(dataset.x[row_indices], model.columns, units, model.background)
    points = {}
    for name in groups:
        unit = units.names.index(name)
        columns = [model.columns[column] for column in units.members[unit]]
        is_angle = is_dihedral(columns) or columns[0].kind in ("angle", "dihedral")
        points[f"{name} (rad)" if is_angle else name] = values[:, unit]
    table = pd.DataFrame(points)

    p = np.clip(dataset.probabilities[row_indices, state], 1e-12, 1 - 1e-12)
    log_odds = np.clip(np.log(p / (1 - p)), -_MAX_LOG_ODDS, _MAX_LOG_ODDS)
    smooth = fit_local_linear(table.to_numpy(), log_odds, _GRID_POINTS)
    surface = smooth.mask_unsupported(1.5 + len(table) / 400).T
    if dataset.data is not None:
        p = dataset.data.counts[row_indices, state] / shots[row_indices]
    name = model.state_names[state]
    return Plane(table, p, dataset.data is not None, name, smooth.grid, surface)
