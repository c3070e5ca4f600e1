"""Experimental conditions as features, which lets shots of different dynamics be pooled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.utils.exceptions import IncompatibleDataError


@dataclass(frozen=True, eq=False)
class Conditions:
    """The conditions of each configuration.

    Attributes
    ----------
    names : tuple of str
        The names of the conditions, in alphabetical order.
    values : array (configurations, conditions)
    dynamics : dict
        The dynamics of each distinct row of ``values``, or None where they are unknown.
    """

    names: tuple[str, ...]
    values: np.ndarray
    dynamics: Mapping[tuple[float, ...], Dynamics | None]


def merge_dynamics(parts: Sequence[Dynamics | None]) -> Dynamics | None:
    """Check that all known dynamics are the same, and return the most complete description."""
    known = [part for part in parts if part is not None]
    # A description with unknown values matches several, so each is compared with every other.
    distinct: list[Dynamics] = []
    for part in known:
        if not any(part.to_dict() == other.to_dict() for other in distinct):
            for other in distinct:
                other.require_same(part, "The sources")
            distinct.append(part)
    return max(distinct, key=_rank_completeness, default=None)


def concatenate_conditions(parts: Sequence[Conditions | None]) -> Conditions | None:
    """Concatenate conditions, and check that equal values mean equal dynamics."""
    labeled = [part for part in parts if part is not None]
    if not labeled:
        return None
    if len(names := {part.names if part else () for part in parts}) > 1:
        raise IncompatibleDataError(
            f"The sources have different conditions: {sorted(names)}. Call with_conditions(...) "
            "with the same keywords on the shots of every source."
        )
    keys = dict.fromkeys(key for part in labeled for key in part.dynamics)
    dynamics = {key: merge_dynamics([part.dynamics.get(key) for part in labeled]) for key in keys}
    return Conditions(labeled[0].names, np.concatenate([p.values for p in labeled]), dynamics)


def append_conditions(data: CommittorData, conditions: Conditions | None) -> CommittorData:
    """Append the conditions to the features. The result cannot be computed from frames alone."""
    if conditions is None:
        return data
    if repeated := {column.name for column in data.columns} & {*conditions.names}:
        raise ValueError(f"The conditions {sorted(repeated)} are also features. Rename them.")
    state_x = None
    if (samples := data.state_samples) is not None:
        # A frame inside a state is committed under any condition.
        distinct_rows = np.unique(conditions.values, axis=0)
        state_x = np.hstack(
            [samples.x, distinct_rows[np.arange(len(samples)) % len(distinct_rows)]]
        )
    x = np.hstack([data.x, conditions.values])
    return data.with_values(x, [*data.columns, *conditions.names], None, state_x)


def _rank_completeness(dynamics: Dynamics) -> tuple[bool, ...]:
    return (
        dynamics.kind != "digest",
        "preprocessed" in dynamics.definition or "gradients" in dynamics.definition,
        dynamics.velocity_temperature is not None,
    )
