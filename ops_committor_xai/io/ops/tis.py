"""The excursions of a stock TIS campaign, read without OPS's storage."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain

import numpy as np
import openpathsampling as paths
import pandas as pd

from ops_committor_xai.cvs.features import as_features
from ops_committor_xai.cvs.scalars import CoordinateLike, compute_cv_values
from ops_committor_xai.cvs.volumes import UNKNOWN, StatesLike, compute_membership
from ops_committor_xai.data.campaign_features import bind_features
from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.data.excursions import EXCURSION, FREE, STAY, Excursions
from ops_committor_xai.frames.frames import as_frames
from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.io.ops.moves import Step, read_steps
from ops_committor_xai.io.ops.opening import CampaignLike, get_file_path, open_ops
from ops_committor_xai.io.ops.records import Record, Reference
from ops_committor_xai.io.ops.simulations import Simulation, read_simulations
from ops_committor_xai.io.ops.states import StateLabeler
from ops_committor_xai.io.ops.stored_cvs import OpsCampaignCVs
from ops_committor_xai.io.ops.stored_volumes import StoredVolumes, iter_volume_cvs
from ops_committor_xai.io.ops.trajectories import iter_trajectory_snapshots
from ops_committor_xai.utils.commands import format_command
from ops_committor_xai.utils.exceptions import InsufficientDataError, UnsupportedSourceError
from ops_committor_xai.utils.units import BOLTZMANN

_MAX_TIME_SLICES = 256
"""Steps are grouped into this many slices, in each of which a repeated path is one row."""
_MINUS = -1


@dataclass(frozen=True)
class _InterfaceSet:
    """The interfaces around one state. ``direction`` is 0 unless one CV orders them."""

    state: int
    volumes: list[paths.Volume]
    cv_name: str
    direction: int
    ensemble_uuids: list[int]
    minus_uuid: int | None


class _FrameValues:
    """Evaluates CVs on a fixed list of stored snapshots, from their cached values if possible."""

    def __init__(
        self, source: CampaignLike, ids: Sequence[str], states: StatesLike | None, trust: bool
    ) -> None:
        self._source = source if hasattr(source, "isopen") else get_file_path(source).resolve()
        self._rows, unique_ids = pd.factorize(np.array(ids, object))
        self._ids, self._campaign = unique_ids.tolist(), OpsCampaignCVs(source, trust)
        self._user_cvs = {cv.name: cv for state in states or () for cv in iter_volume_cvs(state)}
        self._values_by_name: dict[str, np.ndarray] = {}

    def evaluate(self, cv: CoordinateLike | str) -> np.ndarray:
        """Return the values of a CV, or of a stored CV's name, in all frames."""
        with open_ops(self._source) as file:
            if isinstance(cv, str):
                return self.read_values(file, cv, slice(None))
            return self._compute(file, cv, self._ids)[self._rows]

    def read_values(self, file: OpsFile, name: str, frames: np.ndarray | slice) -> np.ndarray:
        """Return a stored CV's values in ``frames``. Its code is needed only for uncached ones."""
        values = self._values_by_name.setdefault(name, np.full(len(self._ids), np.nan))
        rows = self._rows[frames]
        missing = np.unique(rows[np.isnan(values[rows])])
        if len(missing) and name in file.cvs:
            cached = file.read_cached_values(file.cvs[name], [self._ids[i] for i in missing])
            if cached.shape[1] != 1:
                raise ValueError(f"A scalar CV is required, but {name!r} has several values.")
            values[missing] = cached[:, 0]
        if len(missing := missing[np.isnan(values[missing])]):
            cvs = [self._user_cvs.get(name, name)]
            features, _ = bind_features(cvs, as_frames([]), [self._campaign])
            values[missing] = self._compute(file, features, [self._ids[i] for i in missing])
        return values[rows]

    def _compute(self, file: OpsFile, cv: CoordinateLike, ids: Sequence[str]) -> np.ndarray:
        cv = cv if hasattr(cv, "q") else as_features(cv)
        chunks = map(file.read_frames, file.iter_id_chunks(ids))
        return np.concatenate([compute_cv_values(cv, frames) for frames in chunks])


def read_tis_excursions(
    source: CampaignLike,
    states: StatesLike | None,
    trust: bool,
    fluxes: Mapping[str, float],
    n_discarded: int,
) -> Excursions:
    """Read the current paths of every interface ensemble, and the stays of the minus ensembles."""
    with open_ops(source) as file:
        steps = read_steps(file)
        simulations = read_simulations(file, steps)
        simulation = _select_simulation(file, simulations)
        steps = [s for s in steps if simulations[s.simulation].network is simulation.network]
        with closing(StateLabeler(file, [simulation], states, trust)) as labeler:
            if unknown_names := set(fluxes) - set(labeler.names):
                raise ValueError(
                    f"flux= (--flux) names {sorted(unknown_names)}, but the states are "
                    f"{list(labeler.names)}."
                )
            interface_sets, notes = _read_interface_sets(file, simulation, labeler)
            samples = _read_samples(file, steps, interface_sets, n_discarded)
            snapshots = _read_snapshot_lists(file, samples)
            samples = samples[samples["trajectory"].isin(snapshots.keys())]
            rows, path_ids = _tabulate_paths(file, samples, snapshots, labeler)
            stays, stay_ids = _tabulate_stays(file, samples, snapshots, labeler, len(path_ids))
            state_names = labeler.names
        if not len(rows):
            raise InsufficientDataError(
                f"{file.path} has no TIS paths in its {len(steps):,} steps, after discarding "
                f"discard={n_discarded} (--discard). Sample longer, or discard fewer."
            )
        # The ends of each path decide which interfaces it crosses, but belong to no segment.
        lengths = np.array([len(ids) for ids in (*path_ids, *stay_ids)])
        starts = np.cumsum(lengths) - lengths
        is_interior = np.ones(lengths.sum(), bool)
        is_interior[starts[: len(path_ids)]] = False
        is_interior[(starts + lengths - 1)[: len(path_ids)]] = False
        values = _FrameValues(source, [*chain(*path_ids, *stay_ids)], states, trust)
        coordinate, sums, names, directions = _evaluate_interfaces(
            file, interface_sets, values, rows, lengths, len(state_names)
        )
        frame_time, kT = _read_frame_time_and_kT(file)
        cv_names = tuple(file.cvs)
    lengths[: len(path_ids)] -= 2
    return Excursions(
        state_names=state_names,
        rows=rows,
        sums=sums,
        stays=stays,
        offsets=np.append(0, np.cumsum(lengths)),
        coordinate=coordinate[is_interior],
        coordinate_names=tuple(names),
        directions=tuple(directions),
        evaluate_cv=lambda cv: values.evaluate(cv)[is_interior],
        cv_names=cv_names,
        frame_time=frame_time,
        kT=kT,
        is_two_way=False,
        fluxes={state_names.index(name): flux for name, flux in fluxes.items()},
        notes=tuple(notes),
    )


def is_tis_campaign(source: CampaignLike) -> bool:
    """Return whether an OPS file has steps of a TIS network."""
    with open_ops(source) as file:
        return any(run.is_tis for run in read_simulations(file, read_steps(file)).values())


def _select_simulation(file: OpsFile, simulations: Mapping[str | None, Simulation]) -> Simulation:
    if not (tis_runs := [run for run in simulations.values() if run.is_tis]):
        raise UnsupportedSourceError(
            f"{file.path} holds no TIS steps. Transition paths alone do not determine a rate: "
            "pass the campaign to RateSampler(...).run to sample the rest, or run "
            f"`{format_command('rate', [file.path], {})}`."
        )
    return tis_runs[-1]


def _read_interface_sets(
    file: OpsFile, simulation: Simulation, labeler: StateLabeler
) -> tuple[list[_InterfaceSet], list[str]]:
    """Read the first set of interfaces around each state, and describe what is omitted."""
    assert simulation.network is not None
    fields, stored_volumes = simulation.network.fields, StoredVolumes(file)

    def get_uuid(value: Reference | Record) -> int:
        return file.parse_uuid(value.id) if isinstance(value, Reference) else value.uuid or 0

    references = fields.get("x_sampling_transitions") or fields["from_state"].values()
    transitions = [record.fields for record in map(file.resolve_record, references) if record]
    initial_states = [
        labeler.get_index(file.resolve_references(transition["stateA"]))
        for transition in transitions
    ]
    interface_sets, notes = [], []
    for state in dict.fromkeys(initial_states):
        transition = transitions[initial_states.index(state)]
        interfaces = file.resolve_references(transition["interfaces"])
        is_range = isinstance(interfaces, Record) and interfaces.cls == "VolumeInterfaceSet"
        volumes = interfaces.fields["volumes"] if isinstance(interfaces, Record) else interfaces
        has_one_set = initial_states.count(state) == 1
        if not has_one_set:
            notes.append(
                f"Only the first set of interfaces around {labeler.names[state]} is used, and its "
                "minus paths are not, since they belong to all sets."
            )
        interface_sets.append(
            _InterfaceSet(
                state,
                [stored_volumes.build_volume(volume) for volume in volumes],
                interfaces.fields["cv"].name if is_range else "",
                interfaces.fields["direction"] if is_range else 0,
                [get_uuid(ensemble) for ensemble in transition["ensembles"]],
                _find_minus_uuid(file, fields, transition) if has_one_set else None,
            )
        )
    return interface_sets, notes


def _find_minus_uuid(file: OpsFile, network: dict, transition: dict) -> int | None:
    """Find the network's minus ensemble of a transition. MISTIS does not use the transition's."""
    state = file.resolve_record(transition["stateA"])
    for reference in network["special_ensembles"].get("minus", ()):
        minus = file.resolve_record(reference)
        own_state = minus and file.resolve_record(minus.fields["state_vol"])
        if minus and state and own_state and own_state.uuid == state.uuid:
            return minus.uuid
    return None


def _read_samples(
    file: OpsFile, steps: Sequence[Step], interface_sets: list[_InterfaceSet], n_discarded: int
) -> pd.DataFrame:
    """Count the steps in each time slice for which a trajectory was current in an ensemble."""
    ensembles: dict[int | None, tuple[int, int]] = {}
    for interfaces in interface_sets:
        ensembles[interfaces.minus_uuid] = interfaces.state, _MINUS
        for index, uuid in enumerate(interfaces.ensemble_uuids):
            ensembles[uuid] = interfaces.state, index
    sample_sets = file.read_rows("samplesets", ["samples"], [step.active or "" for step in steps])
    members = {id: file.parse_references(field) for id, (field,) in sample_sets.items()}
    sample_ids = list(dict.fromkeys(chain(*members.values())))
    samples = {
        id: (*ensembles[uuid], trajectory)
        for id, (trajectory, ensemble) in file.read_rows(
            "samples", ["trajectory", "ensemble"], sample_ids
        ).items()
        if (uuid := file.parse_uuid(ensemble)) in ensembles
    }
    n_kept = max(len(steps) - n_discarded, 1)
    n_slices = min(n_kept, _MAX_TIME_SLICES)

    def iter_rows() -> Iterator[tuple[object, ...]]:
        for index, step in enumerate(steps):
            time_slice = (index - n_discarded) * n_slices // n_kept
            for id in members.get(step.active, ()):
                if id in samples:
                    # The first minus paths were set up by hand, and are marked as discarded.
                    is_initial_minus = index == 0 and samples[id][1] == _MINUS
                    yield -1 if is_initial_minus else time_slice, *samples[id]

    columns = ["step", "state", "interface", "trajectory"]
    table = pd.DataFrame(iter_rows(), columns=columns)
    table = table.groupby(columns, sort=False).size().reset_index(name="count")
    is_minus = table["interface"] == _MINUS
    is_repeated_minus = is_minus & table.duplicated(["interface", "trajectory"])
    return table[(table["step"] >= 0) & ~is_repeated_minus]


def _read_snapshot_lists(file: OpsFile, samples: pd.DataFrame) -> dict[str, list[str]]:
    """Read the snapshot ids of the trajectories, without those that a kill left incomplete."""
    snapshots = dict(iter_trajectory_snapshots(file, samples["trajectory"].unique().tolist()))
    tables = file.find_snapshot_tables([ids[end] for ids in snapshots.values() for end in (0, -1)])
    return {
        id: ids
        for index, (id, ids) in enumerate(snapshots.items())
        if len(ids) > 1 and all(tables[2 * index : 2 * index + 2])
    }


def _identify_frames(file: OpsFile, ids: Sequence[str]) -> tuple[int, frozenset[int]]:
    """Return a key that a trajectory shares with its time reverse."""
    return len(ids), frozenset(file.parse_uuid(ids[end]) >> 1 for end in (0, -1))


def _tabulate_paths(
    file: OpsFile, samples: pd.DataFrame, snapshots: dict[str, list[str]], labeler: StateLabeler
) -> tuple[np.ndarray, list[list[str]]]:
    """Return the rows, with the interface's index as ``ensemble``, and each segment's ids."""
    samples = samples[samples["interface"] != _MINUS]
    positions, trajectories = pd.factorize(samples["trajectory"])
    segment_by_key: dict[object, int] = {}
    segments: list[int] = []
    path_ids: list[list[str]] = []
    for ids in map(snapshots.__getitem__, trajectories):
        segments.append(segment_by_key.setdefault(_identify_frames(file, ids), len(path_ids)))
        if segments[-1] == len(path_ids):
            path_ids.append(ids)
    rows = np.zeros(len(samples), EXCURSION)
    rows["segment"] = rows["lineage"] = np.array(segments, int)[positions]
    rows["start"], rows["ensemble"] = samples["state"], samples["interface"]
    rows["step"], rows["count"] = samples["step"], samples["count"]
    last_ids = [snapshots[id][-1] for id in trajectories]
    rows["end"] = labeler.label_snapshots(last_ids, are_ends=True)[positions]
    return rows, path_ids


def _tabulate_stays(
    file: OpsFile,
    samples: pd.DataFrame,
    snapshots: dict[str, list[str]],
    labeler: StateLabeler,
    first_segment: int,
) -> tuple[np.ndarray, list[list[str]]]:
    """Cut the two excursions off each minus path. The rest is one stay between them."""
    samples = samples[samples["interface"] == _MINUS]
    minus_ids = [snapshots[id] for id in samples["trajectory"]]
    all_labels = labeler.label_snapshots([*chain(*minus_ids)])
    labels = np.split(all_labels, np.cumsum([len(ids) for ids in minus_ids]))
    stays: dict[object, tuple[int, int, int, int, int]] = {}
    stay_ids: list[list[str]] = []
    for ids, own_labels, state, step in zip(
        minus_ids, labels, samples["state"], samples["step"], strict=False
    ):
        if not len(visits := 1 + np.flatnonzero(own_labels[1:-1] == state)):
            continue
        inner = ids[visits[0] : visits[-1] + 1]
        if (key := _identify_frames(file, inner)) not in stays:
            stays[key] = first_segment + len(stay_ids), state, 0, step, 1
            stay_ids.append(inner)
    return np.array(list(stays.values()), STAY), stay_ids


def _evaluate_interfaces(
    file: OpsFile,
    interface_sets: list[_InterfaceSet],
    values: _FrameValues,
    rows: np.ndarray,
    lengths: np.ndarray,
    n_states: int,
) -> tuple[np.ndarray, np.ndarray, list[str], list[int]]:
    """Return each frame's coordinate, each row's biases, and each state's CV name and direction.

    The ``ensemble`` of ``rows`` changes from the index of an interface to the column of its bias.
    """
    segment_states = np.full(len(lengths), -1)
    segment_states[rows["segment"]] = rows["start"]
    frame_states, starts = np.repeat(segment_states, lengths), np.cumsum(lengths) - lengths
    coordinate, levels = np.zeros((2, lengths.sum()))
    names, directions = ["interfaces crossed"] * n_states, [1] * n_states
    columns, interface_indices = [np.ones((len(rows), 1), np.float32)], rows["ensemble"].copy()
    for interfaces in interface_sets:
        # A run caches an interface's CV only on the paths from its own state.
        frames = np.flatnonzero(frame_states == interfaces.state)
        coordinate[frames] = levels[frames] = _count_crossed(file, interfaces, values, frames)
        if interfaces.direction:
            coordinate[frames] = values.read_values(file, interfaces.cv_name, frames)
            names[interfaces.state] = interfaces.cv_name
            directions[interfaces.state] = interfaces.direction
        is_own = rows["start"] == interfaces.state
        # A value that was cached in single precision may fall just short of its interface.
        crossed = np.maximum.reduceat(levels, starts)[rows["segment"]]
        crossed = is_own * np.maximum(crossed, interface_indices + 1)
        n_earlier = sum(part.shape[1] for part in columns) - 1
        rows["ensemble"][is_own & (interface_indices != FREE)] += n_earlier
        columns.append(crossed[:, None] > np.arange(1, len(interfaces.volumes)))
    return coordinate, np.hstack(columns), names, directions


def _count_crossed(
    file: OpsFile, interfaces: _InterfaceSet, values: _FrameValues, frames: np.ndarray
) -> np.ndarray:
    """Count the interfaces outside of which each of ``frames`` lies."""

    def get_values(cv: paths.CollectiveVariable) -> np.ndarray:
        return values.read_values(file, cv.name, frames)

    volumes = interfaces.volumes
    return np.sum([compute_membership(v, get_values, _reject_volume) < UNKNOWN for v in volumes], 0)


def _reject_volume(volume: paths.Volume) -> np.ndarray:
    if type(volume) in (paths.FullVolume, paths.EmptyVolume):
        return np.array(float(type(volume) is paths.FullVolume))
    raise UnsupportedSourceError(
        f"An interface is a {getattr(volume, 'cls', type(volume).__name__)}, but only ranges of "
        "CVs and their combinations can be read. Analyze this campaign with StandardTISAnalysis."
    )


def _read_frame_time_and_kT(file: OpsFile) -> tuple[float, float]:
    engines = map(file.resolve_references, reversed(file.get_records("engine")))
    dynamics = next(filter(None, map(Dynamics.from_stored_engine, engines)), None)
    if dynamics is None or not (dynamics.time_step and dynamics.steps_per_frame):
        raise UnsupportedSourceError(
            f"{file.path} holds no engine with a time step, so a rate would have no unit. Pass "
            "the file that the simulation wrote."
        )
    boltzmann = 1.0 if dynamics.kind == "generic" else BOLTZMANN
    return dynamics.time_step * dynamics.steps_per_frame, boltzmann * (
        dynamics.temperature or np.nan
    )
