"""The objects that continue a campaign: its engine, states, network and last paths."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import openpathsampling as paths

from ops_committor_xai.cvs.volumes import StatesLike
from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.io.ops.evaluation import TrustedEvaluator
from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.io.ops.moves import Step, read_steps
from ops_committor_xai.io.ops.objects import ObjectBuilder, StoredSnapshots, describe_stored_code
from ops_committor_xai.io.ops.opening import CampaignLike, open_ops
from ops_committor_xai.io.ops.records import Function, Record, Reference, iter_stored_objects
from ops_committor_xai.io.ops.simulations import Simulation, read_simulation
from ops_committor_xai.io.ops.states import STATES_HINT, get_selected_state_names, select_states
from ops_committor_xai.io.ops.stored_volumes import State, StoredVolumes, iter_volume_cvs
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import (
    CorruptFileError,
    IncompatibleDataError,
    UnsupportedSourceError,
    UntrustedCodeError,
)


@dataclass(frozen=True, repr=False)
class Setup(DisplayMixin):
    """The OPS objects of a campaign, with their stored UUIDs.

    Attributes
    ----------
    engine : openpathsampling.engines.DynamicsEngine
        Engine of the last simulation.
    states : tuple of openpathsampling.Volume
        The states. The last of two is B.
    state_names : tuple of str
        Name of each state.
    network : openpathsampling.TransitionNetwork or None
        None for a committor run.
    randomizer : openpathsampling.SnapshotModifier or None
        Modifier that drew the velocities of the shots. None for one-way shooting.
    active : openpathsampling.SampleSet or None
        Current paths after the last completely written step.
    step : int
        Number of that step.
    simulation : str
        UUID of the last step's simulation, or empty if there is none.
    """

    engine: paths.engines.DynamicsEngine
    states: tuple[paths.Volume, ...]
    state_names: tuple[str, ...]
    network: paths.TransitionNetwork | None
    randomizer: paths.SnapshotModifier | None
    active: paths.SampleSet | None
    step: int
    simulation: str


def load_setup(
    path: CampaignLike,
    states: StatesLike | None = None,
    trust: bool = False,
    *,
    sampling: bool = True,
) -> Setup:
    """Build a campaign's OPS objects in this process, from either format, without patching OPS.

    Parameters
    ----------
    path : CampaignLike
        OPS ``.nc`` or ``.db`` file, or an open storage.
    states : StatesLike, optional
        Volumes, or names of stored ones. By default, the states of the last simulation. Volumes
        replace the corresponding stored states in the network and its ensembles, so the code of
        those is not loaded.
    trust : bool
        Whether to load code that is stored in the file. Needed only if an object contains any.
    sampling : bool
        Whether to load ``network`` and ``active``, which contain the states.

    Returns
    -------
    Setup
        The engine, states, network, velocity randomizer and current paths.

    Raises
    ------
    UntrustedCodeError
        If an object contains code and ``trust`` is false.
    UnsupportedSourceError
        If the file contains no engine that can run dynamics.
    IncompatibleDataError
        If the current paths are not valid with the volumes in ``states``.

    Examples
    --------
    >>> setup = ocx.load_setup("tps.nc")
    >>> collector = ocx.CommittorCollector(setup.engine, setup.states, "tps.shots")
    """
    with open_ops(path) as file:
        steps, simulation = _read_last_simulation(file)
        selected_states = select_states(file, [simulation], states)
        engine, randomizer = _find_engine_and_randomizer(file, simulation)
        network = simulation.network if sampling else None
        step, samples = _read_last_samples(file, steps if network else [])
        substitutes = _find_substitutes(file, simulation, selected_states) if network else {}
        stored = file.resolve_references(
            [engine, selected_states, network, randomizer, samples], substitutes
        )
        platform = engine.fields.get("platform")
        if code := describe_stored_code(stored):
            if not trust:
                raise UntrustedCodeError(
                    f"This needs objects in {file.path} that are stored as code ({code}). If you "
                    "trust the file, pass trust=True (--trust). Otherwise, define the engine and "
                    "the states (states=, --states-file) as in the script that ran the campaign."
                )
            _test_code_in_subprocess(file, stored)
    engine, volumes, network, randomizer, samples = ObjectBuilder(trust)(stored)
    if platform and not hasattr(engine, "_platform"):
        # Later versions of OPS store the platform, and restore it to this attribute.
        engine._platform = platform
    active = paths.SampleSet([paths.Sample(*sample) for sample in samples]) if samples else None
    if substitutes and not all(ensemble(trajectory) for _, trajectory, ensemble in samples):
        raise IncompatibleDataError(
            f"The current paths of {file.path} are not in their ensembles with the volumes in "
            "states= (--states-file). Pass the states that the campaign ran with, or "
            "sampling=False to load no paths."
        )
    last_step = step or (steps[-1] if steps else None)
    return Setup(
        engine=engine,
        states=tuple(volumes),
        state_names=get_selected_state_names(selected_states, [simulation]),
        network=network,
        randomizer=randomizer,
        active=active,
        step=last_step.mccycle if last_step else 0,
        simulation=str(simulation.record.uuid) if simulation.record else "",
    )


def has_complete_step(path: CampaignLike) -> bool:
    """Return whether a file can be opened, and has a step from which sampling can continue."""
    try:
        with open_ops(path) as file:
            steps, simulation = _read_last_simulation(file)
            return _read_last_samples(file, steps if simulation.network else [])[0] is not None
    except (CorruptFileError, UnsupportedSourceError, FileNotFoundError):
        return False


def read_campaign_dynamics(path: CampaignLike) -> Dynamics | None:
    """Describe the dynamics of a file's last simulation, or return None if it has no engine."""
    with open_ops(path) as file:
        try:
            engine, _ = _find_engine_and_randomizer(file, _read_last_simulation(file)[1])
        except UnsupportedSourceError:
            return None
        return Dynamics.from_stored_engine(file.resolve_references(engine))


def _read_last_simulation(file: OpsFile) -> tuple[list[Step], Simulation]:
    steps = [step for step in read_steps(file) if _has_simulation(file, step)]
    return steps, read_simulation(file, steps[-1].simulation if steps else None)


def _has_simulation(file: OpsFile, step: Step) -> bool:
    """Return False for a step whose simulation a failed write has lost."""
    is_unset = step.simulation is None or step.simulation.startswith("-")
    return is_unset or file.get_record(step.simulation) is not None


def _find_engine_and_randomizer(
    file: OpsFile, simulation: Simulation
) -> tuple[Record, Record | None]:
    """Search the simulation's movers, since a file also holds the engines of its templates."""
    fields = simulation.record.fields if simulation.record else {}
    engine, randomizer = file.resolve_record(fields.get("engine")), simulation.randomizer
    pending, visited = [fields.get("root_mover")], set()
    while pending:
        if (mover := file.resolve_record(pending.pop())) is None or mover.uuid in visited:
            continue
        visited.add(mover.uuid)
        engine = engine or file.resolve_record(mover.fields.get("engine"))
        if "TwoWay" in mover.cls:
            randomizer = randomizer or file.resolve_record(mover.fields.get("modifier"))
        pending.extend(iter_stored_objects([mover.fields.get("movers"), mover.fields.get("mover")]))
    runnable = (e for e in reversed(file.get_records("engine")) if e.fields.get("options"))
    if (engine := engine or next(runnable, None)) is None:
        raise UnsupportedSourceError(
            f"{file.path} holds no engine that can run dynamics. Pass the file that the "
            "simulation wrote, or create the engine in Python."
        )
    return engine, randomizer


def _read_last_samples(
    file: OpsFile, steps: Sequence[Step]
) -> tuple[Step | None, list[tuple[int, Reference, Reference]]]:
    """Find the last completely written step, and its samples as (replica, path, ensemble)."""
    for step in reversed(steps):
        sample_sets = file.read_rows("samplesets", ["samples"], [step.active or ""])
        ids = file.parse_references(sample_sets[step.active][0]) if sample_sets else []
        samples = file.read_rows("samples", ["replica", "trajectory", "ensemble"], ids)
        trajectory_ids = [trajectory for _, trajectory, _ in samples.values()]
        trajectories = file.read_rows("trajectories", ["snapshots"], trajectory_ids)
        snapshots = [
            id for (field,) in trajectories.values() for id in file.parse_references(field)
        ]
        is_complete = (
            snapshots and len(samples) == len(ids) and trajectories.keys() >= {*trajectory_ids}
        )
        is_complete = is_complete and all(file.get_record(e) for _, _, e in samples.values())
        if is_complete and None not in file.find_snapshot_tables(snapshots):
            return step, [(r, Reference(t), Reference(e)) for r, t, e in (samples[i] for i in ids)]
    return None, []


def _find_substitutes(
    file: OpsFile, simulation: Simulation, states: Sequence[State]
) -> dict[int | None, object]:
    """Map the UUIDs of stored volumes and CVs to the user's objects that replace them."""
    volumes = [state for state in states if not isinstance(state, Record)]
    if not volumes:
        return {}
    stored_volumes = StoredVolumes(file)
    candidates = [state for state in simulation.states if state not in states]
    matches = stored_volumes.match_states(candidates, volumes)
    substitutes: dict[int | None, object] = {s.uuid: volumes[i] for i, s in matches.items()}
    # For the union of two ranges of one CV, OPS stores copies of them, with other UUIDs.
    by_key = {stored_volumes.compute_key(state): volumes[i] for i, state in matches.items()}
    for record in file.get_records("volume"):
        is_range = "collectivevariable" in record.fields
        if is_range and (key := stored_volumes.compute_key(record)) in by_key:
            substitutes.setdefault(record.uuid, by_key[key])
    for record in file.get_records("volume") if len(volumes) == len(states) == 2 else []:
        # Such copies cannot be recognized if their bounds are null.
        parts = [file.resolve_record(record.fields.get(key)) for key in ("volume1", "volume2")]
        is_null = [part and part.fields.get("lambda_min", 0) is None for part in parts]
        if record.cls == "UnionVolume" and all(is_null):
            substitutes.setdefault(record.uuid, volumes[0] | volumes[1])
    cvs = {cv.name: cv for volume in volumes for cv in iter_volume_cvs(volume)}
    return substitutes | {cv.uuid: cvs[cv.name] for cv in file.get_records("cv") if cv.name in cvs}


def _test_code_in_subprocess(file: OpsFile, stored: list[Any]) -> None:
    """Load the stored code in a subprocess first: another Python's bytecode crashes a process."""
    volumes = [state for state in stored[1] if describe_stored_code(state)]
    functions = [item for item in iter_stored_objects(stored) if isinstance(item, Function)]
    ids = next(file.iter_snapshot_ids(), [])[:1]
    if (volumes or describe_stored_code(functions)) and ids:
        with closing(TrustedEvaluator(file.path)) as evaluator:
            snapshots = file.read_snapshots(ids)
            evaluator.evaluate(_load_and_call, (functions, volumes), snapshots, STATES_HINT)


def _load_and_call(
    build: ObjectBuilder, code: tuple[list[Function], list[Record]], stored: StoredSnapshots
) -> None:
    _, volumes = build(code)
    for volume in volumes:
        volume(build.build_snapshots(stored)[0])
