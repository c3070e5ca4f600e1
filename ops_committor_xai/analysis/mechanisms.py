"""Classification of transition paths into mechanisms by a CV at their transition states."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from openpathsampling import Volume

from ops_committor_xai.cvs.exchange_paths import bind_exchanging_water
from ops_committor_xai.cvs.scalars import CoordinateLike, compute_cv_values, get_cv_name
from ops_committor_xai.cvs.volumes import evaluate_volumes
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.ops.opening import CampaignLike
from ops_committor_xai.io.paths import TransitionPaths, read_paths
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.progress import create_progress_bar, emit_warning
from ops_committor_xai.utils.types import QuantityLike
from ops_committor_xai.utils.uncertainty import (
    Estimate,
    compute_fraction_error,
    compute_series_mean,
    make_estimate,
)
from ops_committor_xai.utils.units import strip_units

_METADATA_COLUMNS = ["campaign", "id", "weight"]
_OTHER_LABEL = "other"
_MAX_EQUAL_LENGTH_PATHS = 10
_MIN_SWITCHES = 20

type PathsLike = CampaignLike | TransitionPaths | Sequence[CampaignLike | TransitionPaths]
"""A campaign, the transition paths that were read from one, or a list of these."""


@dataclass(frozen=True, eq=False, repr=False)
class Mechanisms(DisplayMixin):
    """Transition paths grouped by mechanism. Averages use the Monte Carlo weights of the paths.

    `sort_mechanisms` returns it.

    Attributes
    ----------
    paths : DataFrame
        One row per path: its ``campaign``, ``id`` (the ``source_path`` of `Shots.table`),
        ``weight``, transition ``time``, the CVs at its transition state, and its ``mechanism``.
    name : str
        Name of the CV that defines the mechanisms.
    table : DataFrame
        One row per mechanism: its number of ``paths``, its fraction ``share``, and the mean time
        and CVs. The suffix ``_error`` marks an error, and ``_spread`` a standard deviation.
    switches : int
        Number of changes of mechanism between consecutive paths. Reliable fractions need many.
    notes : tuple of str
        Warnings about the reliability of the result.
    """

    paths: pd.DataFrame
    name: str
    table: pd.DataFrame
    switches: int
    notes: tuple[str, ...]

    @classmethod
    def from_paths(
        cls, paths: pd.DataFrame, name: str, ranges: Mapping[str, Sequence[QuantityLike]]
    ) -> Mechanisms:
        """Classify a table of paths by one of its columns.

        Parameters
        ----------
        paths : DataFrame
            One row per path, in sampling order, with ``campaign``, ``id``, ``weight`` and the
            numeric columns to average.
        name : str
            Column that defines the mechanisms.
        ranges : mapping of str to (low, high)
            Half-open range of that column for each mechanism. Other paths are labeled ``other``.

        Returns
        -------
        Mechanisms
            The labeled paths, and the statistics of each mechanism.

        Raises
        ------
        ValueError
            If a range is empty, or a path lies in two ranges.
        """
        labels = np.full(len(paths), _OTHER_LABEL, dtype=object)
        for label, bounds in ranges.items():
            low, high = map(strip_units, bounds)
            in_range = ((paths[name] >= low) & (paths[name] < high)).to_numpy()
            if not low < high or (labels[in_range] != _OTHER_LABEL).any():
                raise ValueError(
                    f"ranges[{label!r}] = ({low:g}, {high:g}) is empty or overlaps another range. "
                    "Pass disjoint ranges with low < high."
                )
            labels[in_range] = label
        campaign, weight = paths["campaign"].to_numpy(), paths["weight"].to_numpy(float)
        switched = (labels[1:] != labels[:-1]) & (campaign[1:] == campaign[:-1])
        rows = {}
        for label in [*ranges, *[_OTHER_LABEL] * (_OTHER_LABEL in labels)]:
            mechanism_weight = weight * (labels == label)
            rows[label] = {
                "paths": np.count_nonzero(mechanism_weight),
                **_make_estimate_columns(
                    "share", _estimate_share(mechanism_weight, weight, campaign, switched.sum())
                ),
            }
            for column in paths.columns.drop(_METADATA_COLUMNS) if mechanism_weight.any() else ():
                values = np.where(mechanism_weight > 0, paths[column], 0)
                mean = make_estimate(
                    *compute_series_mean(mechanism_weight * values, campaign, mechanism_weight)
                )
                spread = np.sqrt(np.average((values - mean.value) ** 2, weights=mechanism_weight))
                rows[label] |= {**_make_estimate_columns(column, mean), f"{column}_spread": spread}
        notes = []
        if switched.sum() < _MIN_SWITCHES:
            notes.append(
                f"Sampling switched mechanism only {switched.sum()} times, too few to determine "
                "the fractions. Sample longer, or add campaigns that start in each mechanism."
            )
            emit_warning(notes[-1])
        table = pd.DataFrame.from_dict(rows, "index").rename_axis("mechanism")
        return cls(paths.assign(mechanism=labels), name, table, int(switched.sum()), tuple(notes))

    def ids(self, mechanism: str) -> np.ndarray:
        """Return the identifiers of the paths of one mechanism.

        Parameters
        ----------
        mechanism : str
            Name of the mechanism.

        Returns
        -------
        ndarray
            Identifiers that match ``source_path`` in `Shots.table`.

        Raises
        ------
        ValueError
            If ``mechanism`` is unknown.
        """
        if mechanism not in self.table.index:
            raise ValueError(
                f"mechanism={mechanism!r} is unknown. Choose from {list(self.table.index)}."
            )
        return self.paths.loc[self.paths["mechanism"] == mechanism, "id"].to_numpy()

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        header = f"<Mechanisms by {self.name}: {len(self.paths):,} paths, {self.switches} switches>"
        return [header, self.table.astype(object).T, *self.notes]


def sort_mechanisms(
    paths: PathsLike,
    cv: CoordinateLike,
    ranges: Mapping[str, Sequence[QuantityLike]],
    *,
    coordinate: CoordinateLike,
    frame_time: QuantityLike,
    level: float = 0.0,
    averages: Sequence[CoordinateLike] = (),
    states: Sequence[Volume] | None = None,
    progress: bool = True,
) -> Mechanisms:
    """Classify transition paths by the value of a CV at their transition states.

    A ligand-exchange CV without a named water follows the one that enters or leaves along each
    path, and not the sixth nearest.

    Parameters
    ----------
    paths : CampaignLike, TransitionPaths, or a list of them
        Campaigns, or the results of `read_paths`.
    cv : CoordinateLike
        CV that defines the mechanisms.
    ranges : mapping of str to (low, high)
        Half-open range of ``cv`` for each mechanism. Other paths are labeled ``other``.
    coordinate : CoordinateLike
        Committor model or CV. The transition state of a path is the frame at which q, or this
        CV, is nearest to ``level``.
    frame_time : QuantityLike
        Time between frames in ps, usually ``engine.snapshot_timestep``.
    level : float
        Value of ``coordinate`` at the transition state.
    averages : sequence of CoordinateLike
        Additional CVs to average over the transition states of each mechanism.
    states : sequence of openpathsampling.Volume, optional
        Required for fixed-length paths, whose transition time is the time between the states.
        By default the transition time is the duration of the path.
    progress : bool
        Whether to show a progress bar.

    Returns
    -------
    Mechanisms
        The labeled paths, and the statistics of each mechanism.

    Raises
    ------
    ValueError
        If the ranges overlap, a CV has a reserved name, or fixed-length paths lack ``states``.
    IncompatibleDataError
        If a path does not connect two of ``states``.

    Examples
    --------
    >>> ranges = {"low psi": (-3.2, -0.7), "high psi": (-0.7, 3.2)}
    >>> mechanisms = ocx.sort_mechanisms(
    ...     "tps.nc", psi, ranges, coordinate=model, frame_time=engine.snapshot_timestep
    ... )
    >>> mechanisms.table[["share", "share_error"]]
    """
    table = describe_paths(
        paths,
        coordinate=coordinate,
        frame_time=frame_time,
        level=level,
        averages=[cv, *averages],
        states=states,
        progress=progress,
    )
    return Mechanisms.from_paths(table, get_cv_name(cv), ranges)


def describe_paths(
    paths: PathsLike,
    *,
    coordinate: CoordinateLike,
    frame_time: QuantityLike,
    level: float = 0.0,
    averages: Sequence[CoordinateLike] = (),
    states: Sequence[Volume] | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Tabulate each path's weight, transition time, and ``averages`` at its transition state.

    The parameters are those of `sort_mechanisms`.
    """
    cvs_by_name = {get_cv_name(cv): cv for cv in averages}
    if reserved_names := {*_METADATA_COLUMNS, "time", "mechanism"} & set(cvs_by_name):
        raise ValueError(
            f"The CV name {reserved_names.pop()!r} is a reserved column name. Rename the CV."
        )
    tables = []
    for campaign_index, source in enumerate(paths if isinstance(paths, list | tuple) else [paths]):
        campaign = source if isinstance(source, TransitionPaths) else read_paths(source)
        if (
            states is None
            and len(campaign) > _MAX_EQUAL_LENGTH_PATHS
            and np.ptp(campaign.lengths) == 0
        ):
            raise ValueError(
                "All paths have the same length, so it is not their transition time. Pass states= "
                "to measure the time between the states."
            )
        rows = []
        for frames in create_progress_bar(campaign, label="Transition states", show=progress):
            heights = compute_cv_values(bind_exchanging_water(coordinate, frames), frames)
            transition_state = frames[np.abs(heights - level).argmin()]
            steps = len(frames) - 1 if states is None else _count_transition_steps(frames, states)
            values = {
                name: compute_cv_values(bind_exchanging_water(cv, frames), transition_state).item()
                for name, cv in cvs_by_name.items()
            }
            rows.append({"time": steps * strip_units(frame_time), **values})
        metadata = {"campaign": campaign_index, "id": campaign.ids, "weight": campaign.weights}
        tables.append(pd.DataFrame(metadata).join(pd.DataFrame(rows)))
    return pd.concat(tables, ignore_index=True)


def _count_transition_steps(frames: Frames, states: Sequence[Volume]) -> int:
    """Count the steps from the last frame in one state to the first frame in the next state."""
    frame_indices, state_indices = np.nonzero(evaluate_volumes(states, frames))
    if not (changes := np.diff(state_indices) != 0).any():
        raise IncompatibleDataError(
            "A path does not connect two of the volumes in states. Pass the states of the campaign."
        )
    return int(np.diff(frame_indices)[changes][0])


def _estimate_share(
    mechanism_weight: np.ndarray, weight: np.ndarray, campaign: np.ndarray, switch_count: int
) -> Estimate:
    """Estimate a mechanism's fraction, with an error that reaches both ends of Wilson's interval.

    A chain that happens to visit a rare mechanism too seldom also underestimates its variance.
    """
    share = make_estimate(*compute_series_mean(mechanism_weight, campaign, weight))
    if not switch_count:
        return Estimate(share.value, np.inf)
    variance = share.value * (1 - share.value)
    # If no path differs from the others, each switch counts as one independent path.
    effective_count = variance / share.error**2 if variance > 1e-12 else switch_count
    return make_estimate(share.value, compute_fraction_error(share.value, effective_count))


def _make_estimate_columns(name: str, estimate: Estimate) -> dict[str, float]:
    return {name: estimate.value, f"{name}_error": estimate.error}
