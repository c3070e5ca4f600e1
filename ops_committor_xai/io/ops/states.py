"""Labeling stored frames by state, without running the file's code where possible."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import openpathsampling as paths

from ops_committor_xai.cvs.volumes import (
    StateProbes,
    StatesLike,
    compute_state_key,
    get_state_names,
    probe_state_cvs,
)
from ops_committor_xai.data.shots import UNCOMMITTED
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.ops.evaluation import TrustedEvaluator
from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.io.ops.objects import (
    ObjectBuilder,
    StoredSnapshots,
    describe_stored_code,
    require_complete,
)
from ops_committor_xai.io.ops.records import Record, iter_stored_objects
from ops_committor_xai.io.ops.simulations import Simulation
from ops_committor_xai.io.ops.stored_volumes import SnapshotBatch, State, StoredVolumes
from ops_committor_xai.utils.exceptions import IncompatibleDataError, UntrustedCodeError

STATES_HINT = "Pass states=[...] (--states-file) with the states as your own OPS volumes"

_UNDETERMINED = -9
_INITIAL_WINDOW_SIZE = 8


class StateLabeler:
    """Labels the snapshots of one file with the index of the state that contains them.

    Parameters
    ----------
    simulations : sequence of Simulation
        Their states are the default, and take precedence when a name is looked up.
    states : StatesLike, optional
        The user's volumes, or names of stored ones.
    """

    def __init__(
        self,
        file: OpsFile,
        simulations: Sequence[Simulation],
        states: StatesLike | None = None,
        trust: bool = False,
    ) -> None:
        self._file = file
        self._trust = trust
        self._evaluator = TrustedEvaluator(file.path)
        self._stored_volumes = StoredVolumes(file)
        self._states = select_states(file, simulations, states)
        _require_bounds(file, self._states)
        self._volumes = [self._stored_volumes.build_volume(state) for state in self._states]
        self.names = get_selected_state_names(self._states, simulations)
        self.keys = tuple(map(compute_state_key, self._volumes))
        if states is None and not all(self.matches_simulation(s) for s in simulations if s.states):
            raise IncompatibleDataError(
                f"The simulations in {file.path} define their states differently. Choose the "
                "states for all of them with states= (--state)."
            )

    def close(self) -> None:
        self._evaluator.close()

    def get_index(self, state: Record) -> int:
        """Return the label of a stored state that is defined like one of these."""
        return self.keys.index(self._stored_volumes.compute_key(state))

    def matches_simulation(self, simulation: Simulation) -> bool:
        """Return whether the simulation defines the same states, in any order."""
        return sorted(map(self._stored_volumes.compute_key, simulation.states)) == sorted(self.keys)

    def probe_cvs(self, template: Frames) -> StateProbes:
        """Evaluate the states' CVs on fixed configurations, as far as their code may run."""
        volumes = [state for state in self._states if not isinstance(state, Record)]
        probes = dict(probe_state_cvs(volumes, template))
        stored = self._file.resolve_references([s for s in self._states if isinstance(s, Record)])
        if self._trust and describe_stored_code(stored):
            # Bytecode of another Python version fails, but cached values may label every frame.
            with suppress(ValueError):
                snapshots = StoredSnapshots(template)
                probes |= self._evaluator.evaluate(_probe_volumes, stored, snapshots, STATES_HINT)
        return probes

    def find_first_entries(self, shots: Sequence[Sequence[str]]) -> tuple[np.ndarray, np.ndarray]:
        """Find the first state that each list of snapshots enters, and that frame's index.

        Frames are tested in windows of doubling size, since those after the entry do not matter.
        """
        states = np.full(len(shots), UNCOMMITTED)
        frame_indices = np.array([len(shot) - 1 for shot in shots], dtype=int)
        pending, start, stop = list(range(len(shots))), 0, _INITIAL_WINDOW_SIZE
        while pending:
            windows = [shots[i][start:stop] for i in pending]
            ids = [id for window in windows for id in window]
            shot_indices = np.repeat(pending, [len(window) for window in windows])
            labels = self._label_without_code(ids)
            if _UNDETERMINED in labels[_find_first_labeled(labels, shot_indices)]:
                labels = self._complete_labels(ids, labels)
            entries = _find_first_labeled(labels, shot_indices)
            committed = shot_indices[entries]
            states[committed] = labels[entries]
            frame_indices[committed] = start + entries - np.searchsorted(shot_indices, committed)
            pending = [i for i in pending if states[i] == UNCOMMITTED and len(shots[i]) > stop]
            start, stop = stop, 2 * stop
        return states, frame_indices

    def label_snapshots(self, ids: Sequence[str], *, are_ends: bool = False) -> np.ndarray:
        """Return the state index of each snapshot, or `UNCOMMITTED`.

        With ``are_ends``, a snapshot on a state's boundary to within rounding is inside.
        """
        return self._complete_labels(ids, self._label_without_code(ids, are_ends))

    def label_where_possible(self, ids: Sequence[str]) -> np.ndarray:
        """Label like `label_snapshots`, with a negative value where stored code cannot run."""
        labels = self._label_without_code(ids)
        with suppress(ValueError):
            return self._complete_labels(ids, labels)
        return labels

    def _label_without_code(self, ids: Sequence[str], are_ends: bool = False) -> np.ndarray:
        """Label by cached values, library functions and the user's volumes where they suffice."""
        labels = [np.empty(0, dtype=int)]
        for chunk in self._file.iter_id_chunks(ids):
            batch = SnapshotBatch(self._file, chunk)
            membership = [
                batch.compute_membership(
                    volume, is_stored=isinstance(state, Record), are_ends=are_ends
                )
                for volume, state in zip(self._volumes, self._states, strict=True)
            ]
            labels.append(self._convert_to_labels(np.array(membership, dtype=float)))
        return np.concatenate(labels)

    def _convert_to_labels(self, membership: np.ndarray) -> np.ndarray:
        if (overlap := (membership == 1).sum(axis=0) > 1).any():
            names = [self.names[i] for i in np.flatnonzero(membership[:, overlap.argmax()] == 1)]
            raise ValueError(
                f"The states {names[0]!r} and {names[1]!r} overlap: a frame in {self._file.path} "
                "is in both. Pass states= (--states-file) that exclude each other."
            )
        maximum = membership.max(axis=0)
        return np.select(
            [maximum == 1, maximum == 0], [membership.argmax(axis=0), UNCOMMITTED], _UNDETERMINED
        )

    def _complete_labels(self, ids: Sequence[str], labels: np.ndarray) -> np.ndarray:
        """Label the undetermined frames by calling the stored volumes."""
        undetermined = np.flatnonzero(labels == _UNDETERMINED)
        stored = {i: state for i, state in enumerate(self._states) if isinstance(state, Record)}
        new_labels: list[int] = []
        for chunk in self._file.iter_id_chunks([ids[i] for i in undetermined.tolist()]):
            volumes = self._file.resolve_references([*stored.values()])
            membership = np.zeros((len(self._states), len(chunk)))
            membership[[*stored]] = self._call_stored_volumes(volumes, chunk)
            new_labels.extend(self._convert_to_labels(membership))
        labels[undetermined] = new_labels
        return labels

    def _call_stored_volumes(self, volumes: list[Record], ids: Sequence[str]) -> np.ndarray:
        code = describe_stored_code(volumes)
        if code and not self._trust:
            records = (item for item in iter_stored_objects(volumes) if isinstance(item, Record))
            location = next((f" in the CV {r.name!r}" for r in records if r.function), "")
            raise UntrustedCodeError(
                f"The states in {self._file.path} are stored as code ({code}{location}), and the "
                f"file lacks the cached values that would replace it. {STATES_HINT}, or, if you "
                "trust the file, trust=True (--trust) to run its code in a subprocess."
            )
        snapshots = self._file.read_snapshots(ids)
        if code:
            return self._evaluator.evaluate(_evaluate_volumes, volumes, snapshots, STATES_HINT)
        return _evaluate_volumes(ObjectBuilder(), volumes, snapshots)


def get_default_states(simulations: Sequence[Simulation]) -> list[Record]:
    """Return the states of the first simulation that defines any."""
    return next((simulation.states for simulation in simulations if simulation.states), [])


def select_states(
    file: OpsFile, simulations: Sequence[Simulation], states: StatesLike | None
) -> list[State]:
    """Resolve the ``states`` argument to records of stored volumes and the user's volumes."""
    defaults = get_default_states(simulations)
    by_name = {v.name: v for v in [*file.get_records("volume"), *defaults] if v.name}
    if states is None:
        if len(defaults) < 2:
            raise ValueError(
                f"{file.path} does not define two states. Pass states= with your own OPS volumes "
                "(--states-file) or names of stored ones (--state); it has "
                f"{sorted(by_name) or 'no named volume'}."
            )
        return [*defaults]
    by_name = dict(zip(get_state_names(defaults), defaults, strict=True)) | by_name
    if isinstance(states, str | paths.Volume) or len(states) < 2:
        raise ValueError(
            "states= (--state) needs a list of at least two states, such as ['A', 'B']."
        )
    for state in states:
        if isinstance(state, str) and state not in by_name:
            raise ValueError(
                f"{file.path} has no volume named {state!r}. Choose among {sorted(by_name)}, or "
                "pass your own OPS volumes (--states-file)."
            )
        if not isinstance(state, str | paths.Volume):
            raise TypeError(f"states= takes OPS volumes or names of stored ones, not {state!r}.")
    return [by_name[state] if isinstance(state, str) else state for state in states]


def get_selected_state_names(
    states: Sequence[State], simulations: Sequence[Simulation]
) -> tuple[str, ...]:
    """Name the states. An unnamed stored state keeps its letter when ``states`` reorders it."""
    defaults = get_default_states(simulations)
    default_names = dict(zip(map(id, defaults), get_state_names(defaults), strict=True))
    if all(id(state) in default_names for state in states):
        return tuple(default_names[id(state)] for state in states)
    return get_state_names(states)


def _require_bounds(file: OpsFile, states: Sequence[State]) -> None:
    stored = file.resolve_references([state for state in states if isinstance(state, Record)])
    for item in iter_stored_objects(stored):
        if isinstance(item, Record) and "lambda_min" in item.fields:
            require_complete(item)


def _find_first_labeled(labels: np.ndarray, shot_indices: np.ndarray) -> np.ndarray:
    """Find each shot's first frame that is not known to be outside all states."""
    labeled = np.flatnonzero(labels != UNCOMMITTED)
    return labeled[np.unique(shot_indices[labeled], return_index=True)[1]]


def _evaluate_volumes(
    build: ObjectBuilder, volumes: list[Record], stored: StoredSnapshots
) -> np.ndarray:
    snapshots = build.build_snapshots(stored)
    return np.array([[bool(volume(frame)) for frame in snapshots] for volume in build(volumes)])


def _probe_volumes(
    build: ObjectBuilder, volumes: list[Record], stored: StoredSnapshots
) -> StateProbes:
    return probe_state_cvs(build(volumes), stored.frames)
