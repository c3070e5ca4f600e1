"""A campaign's transition paths, with their Monte Carlo weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, compress

import numpy as np
import pandas as pd
from openpathsampling import Trajectory
from openpathsampling.engines import DynamicsEngine

from ops_committor_xai.cvs.volumes import StatesLike
from ops_committor_xai.data.path_frames import PathFrames
from ops_committor_xai.data.shots import compute_path_id
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.io.ops.lazy_reading import DistinctFrames
from ops_committor_xai.io.ops.moves import Step, iter_active_trajectories, read_steps
from ops_committor_xai.io.ops.objects import ObjectBuilder
from ops_committor_xai.io.ops.opening import CampaignLike, get_file_path, open_ops
from ops_committor_xai.io.ops.simulations import read_simulations
from ops_committor_xai.io.ops.states import StateLabeler
from ops_committor_xai.io.ops.trajectories import iter_trajectory_frames, iter_trajectory_snapshots
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import (
    InsufficientDataError,
)


@dataclass(frozen=True, eq=False, repr=False)
class TransitionPaths(DisplayMixin):
    """The distinct transition paths of a campaign. Frames are read only when they are asked for.

    ``paths[i]`` gives one path's `Frames`, and iterating gives each in turn.

    Attributes
    ----------
    table : DataFrame
        A row for each path: its ``id``, its ``weight``, its ``length`` in frames, and the ``step``
        at which it became the current path.
    """

    table: pd.DataFrame
    _source: CampaignLike = field(repr=False)
    _trajectories: list[str] = field(repr=False)

    @property
    def weights(self) -> np.ndarray:
        """For how many steps each path was the current one. Weight every average with these."""
        return self.table["weight"].to_numpy()

    @property
    def lengths(self) -> np.ndarray:
        """Each path's number of frames."""
        return self.table["length"].to_numpy()

    @property
    def ids(self) -> np.ndarray:
        """Each path's entry in the ``source_path`` column of `Shots.table`."""
        return self.table["id"].to_numpy()

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Frames:
        trajectory = self._trajectories[index]
        with open_ops(self._source) as file:
            return next(iter_trajectory_frames(file, [trajectory]))

    def __iter__(self) -> Iterator[Frames]:
        with open_ops(self._source) as file:
            yield from iter_trajectory_frames(file, self._trajectories)

    def to_trajectory(self, index: int, engine: DynamicsEngine | None = None) -> Trajectory:
        """Convert one path to an OPS trajectory, with its stored velocities.

        Parameters
        ----------
        index : int
            The path's row in ``table``.
        engine : DynamicsEngine, optional
            The engine that the snapshots refer to. Pass the one that will continue them, if they
            are to be saved with its simulation.

        Returns
        -------
        openpathsampling.Trajectory

        Examples
        --------
        >>> setup = ocx.load_setup("tps.nc")
        >>> trajectory = ocx.read_paths("tps.nc").to_trajectory(-1, setup.engine)
        """
        with open_ops(self._source) as file:
            _, ids = next(iter_trajectory_snapshots(file, [self._trajectories[index]]))
            # OPS would resolve a stored UUID through the proxies of a storage that is closed.
            stored = replace(file.read_snapshots(ids), uuids=None)
        return Trajectory(ObjectBuilder().build_snapshots(stored, engine))

    def sample(self, n: int, seed: int | None = None) -> PathFrames:
        """Draw distinct interior frames as shooting points, weighted by their paths.

        Parameters
        ----------
        n : int
            Number of frames. Fewer are returned only if the paths have no more.
        seed : int, optional
            Seed of the random draw.

        Returns
        -------
        PathFrames
            The frames, with the id of each one's path.

        Raises
        ------
        InsufficientDataError
            If the paths have no interior frames.
        """
        if n < 1:
            raise ValueError(f"n must be at least one, got n={n}.")
        interior_counts = (self.lengths - 2).clip(min=0)
        path_indices = np.repeat(np.arange(len(self)), interior_counts)
        frame_indices = (
            1
            + np.arange(len(path_indices))
            - np.repeat(np.cumsum(interior_counts) - interior_counts, interior_counts)
        )
        # Sorting by exponential variates over the weights draws without replacement.
        order = np.argsort(np.random.default_rng(seed).exponential(1 / self.weights[path_indices]))
        # A shooting move leaves some of the old path's frames in the new one.
        drawn: dict[int, int] = {}
        with open_ops(self._source) as file:
            distinct = DistinctFrames(file)
            for start in range(0, len(order), n):
                batch = order[start : start + n]
                trajectory_ids = [self._trajectories[i] for i in np.unique(path_indices[batch])]
                snapshots = dict(iter_trajectory_snapshots(file, trajectory_ids))
                ids = [
                    snapshots[self._trajectories[path_indices[i]]][frame_indices[i]] for i in batch
                ]
                for row, candidate in zip(distinct.add_snapshots(ids), batch.tolist(), strict=True):
                    drawn.setdefault(row, candidate)
                if len(drawn) >= n:
                    break
            if not drawn:
                raise InsufficientDataError(
                    "These paths have only their two ends. Save frames more often."
                )
            frames = distinct.get_frames()
        selected_indices = np.array([*drawn.values()][:n])
        sort_order = np.argsort(selected_indices)
        return PathFrames(frames[sort_order], self.ids[path_indices[selected_indices[sort_order]]])

    def _get_display_parts(self) -> list[str]:
        return [
            f"<TransitionPaths: {len(self):,} paths with a total weight of {self.weights.sum():,}; "
            f"mean length {np.average(self.lengths, weights=self.weights):.1f} frames>"
        ]


def read_paths(
    path: CampaignLike, states: StatesLike | None = None, trust: bool = False
) -> TransitionPaths:
    """Read the transition paths of a TPS or TIS campaign, one-way shooting included.

    A path's weight is the number of steps after which it was current, summed over ensembles. Of
    other runs' paths, such as those of TIS, reactive flux or S-shooting, only those that
    join two different states count.

    Parameters
    ----------
    path : CampaignLike
        OPS ``.nc`` or ``.db`` file, or an open storage.
    states : StatesLike, optional
        Volumes, or names of stored ones, that label the paths' ends. By default the campaign's.
    trust : bool
        Whether stored code may run, in a subprocess, where cached values do not suffice.

    Returns
    -------
    TransitionPaths
        The distinct paths with their Monte Carlo weights.

    Raises
    ------
    InsufficientDataError
        If the file holds no transition path.

    Examples
    --------
    >>> frames = ocx.read_paths("tps.nc").sample(200, seed=0)
    """
    with open_ops(path) as file:
        steps = read_steps(file)
        simulations = read_simulations(file, steps)
        sampling = [step for step in steps if not simulations[step.simulation].randomizer]
        weights, first_step = _compute_weights(file, sampling)
        lengths, ends = {}, {}
        for id, snapshots in iter_trajectory_snapshots(file, [*weights]):
            lengths[id], ends[id] = len(snapshots), (snapshots[0], snapshots[-1])
        is_stored = [bool(table) for table in file.find_snapshot_tables([*chain(*ends.values())])]
        path_ids = [*compress(ends, np.reshape(is_stored, (-1, 2)).all(axis=1))]
        runs = [simulations[id] for id in {step.simulation for step in sampling} - {""}]
        if path_ids and (states is not None or not all(r.samples_only_transitions for r in runs)):
            with closing(StateLabeler(file, [*simulations.values()], states, trust)) as labeler:
                start, end = (
                    labeler.label_snapshots(
                        [end for id in path_ids for end in ends[id]], are_ends=True
                    )
                    .reshape(-1, 2)
                    .T
                )
            path_ids = [*compress(path_ids, (start >= 0) & (end >= 0) & (start != end))]
        if not path_ids:
            raise InsufficientDataError(
                f"{file.path} holds no transition paths: none of its {len(steps):,} steps has a "
                "current path from one state to another. Pass a TPS or TIS campaign."
            )
        table = pd.DataFrame(
            [
                (compute_path_id(file.parse_uuid(id)), weights[id], lengths[id], first_step[id])
                for id in path_ids
            ],
            columns=["id", "weight", "length", "step"],
        )
    return TransitionPaths(
        table, path if hasattr(path, "isopen") else get_file_path(path).resolve(), path_ids
    )


def _compute_weights(file: OpsFile, steps: Sequence[Step]) -> tuple[Counter[str], dict[str, int]]:
    """Count how often each trajectory was current, and find when it first was."""
    weights: Counter[str] = Counter()
    first_step: dict[str, int] = {}
    for step, trajectory in iter_active_trajectories(file, steps):
        weights[trajectory] += 1
        first_step.setdefault(trajectory, step.mccycle)
    return weights, first_step
