"""A sample of the stored frames that lie inside the states, where the committor is known."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.io.ops.moves import Move
from ops_committor_xai.io.ops.states import StateLabeler
from ops_committor_xai.io.ops.trajectories import iter_trajectory_snapshots
from ops_committor_xai.utils.exceptions import CorruptFileError

_MAX_FRAMES_PER_STATE = 500
_MAX_TRAJECTORIES = 1000
_MAX_CANDIDATES = 2000
_MAX_CANDIDATE_ATOMS = 20_000_000


class StateFrameSampler:
    """Selects frames at which trials entered a state, and deeper frames of other trajectories.

    Initial trajectories, minus moves and paths of fixed length spend many frames inside states.
    """

    def __init__(self, file: OpsFile) -> None:
        self._file = file
        self._ends: list[str] = []
        self._stopped_trajectories: set[str] = set()

    def add_trial(self, move: Move, *, stops_at_states: bool) -> None:
        """Register a trial. If it stops at the states, only its ends can be inside one."""
        has_failed = "stopping_reason" in move.details
        if stops_at_states or has_failed:
            self._stopped_trajectories.add(move.trajectory)
        if not has_failed:
            self._ends.extend(id for id in (move.trial[0], move.trial[-1]) if id != move.point)

    def select_frames(self, labeler: StateLabeler, point: str) -> tuple[list[str], np.ndarray]:
        """Return snapshots of the same system as ``point``, and their state indices."""
        file = self._file
        limit = int(np.clip(_MAX_CANDIDATE_ATOMS // file.n_atoms, 100, _MAX_CANDIDATES))
        tables = {*file.find_snapshot_tables([point, *self._ends[:1]])} - {None}
        ids, labels = [], np.empty(0, dtype=int)
        for candidates in (self._list_other_frames(), self._ends):
            candidates = _select_evenly(list(dict.fromkeys(candidates)), limit)
            is_usable = [table in tables for table in file.find_snapshot_tables(candidates)]
            candidates = [id for id, usable in zip(candidates, is_usable, strict=True) if usable]
            # GROMACS users often delete the trajectory files of rejected trials.
            with suppress(FileNotFoundError, CorruptFileError):
                if file.has_external_frames:
                    for chunk in file.iter_id_chunks(candidates):
                        file.read_frames(chunk)
                new_labels = labeler.label_where_possible(candidates)
                rows = _select_per_state(new_labels, _MAX_FRAMES_PER_STATE // 2)
                ids += [candidates[row] for row in rows]
                labels = np.append(labels, new_labels[rows])
        return ids, labels

    def _list_other_frames(self) -> list[str]:
        all_ids = self._file.read_rows("trajectories", [])
        others = [id for id in all_ids if id not in self._stopped_trajectories]
        # A file begins with the user's own trajectories, which even spacing could skip.
        selected = dict.fromkeys([*others[:20], *_select_evenly(others, _MAX_TRAJECTORIES)])
        return [
            id
            for _, snapshots in iter_trajectory_snapshots(self._file, [*selected])
            for id in _select_evenly(snapshots[1:-1], _MAX_FRAMES_PER_STATE // 2)
        ]


def _select_evenly[Item](items: Sequence[Item], limit: int) -> list[Item]:
    indices = np.linspace(0, len(items) - 1, min(limit, len(items))).round().astype(int)
    return [items[index] for index in indices.tolist()]


def _select_per_state(labels: np.ndarray, limit: int) -> list[int]:
    states = np.unique(labels[labels >= 0])
    return sorted(
        row
        for state in states
        for row in _select_evenly(np.flatnonzero(labels == state).tolist(), limit)
    )
