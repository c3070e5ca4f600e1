"""The rate sampler: rates and free energies from two-way shooting with the user's engine."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openpathsampling as paths
from openmm import unit
from openpathsampling.engines import DynamicsEngine

from ops_committor_xai.cvs.features import Features, FeaturesLike
from ops_committor_xai.cvs.scalars import CoordinateLike
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.ops.stored_volumes import iter_volume_cvs
from ops_committor_xai.io.rate_file import VERSION, RateStore
from ops_committor_xai.io.shot_file import describe_layout
from ops_committor_xai.io.sources import SourceLike
from ops_committor_xai.sampling.collector.collector import create_shooter
from ops_committor_xai.sampling.collector.fingerprints import (
    describe_config,
    probe_states,
    require_compatible_config,
)
from ops_committor_xai.sampling.collector.frame_checks import prepare_starting_frames
from ops_committor_xai.sampling.collector.locator import StateLocator
from ops_committor_xai.sampling.collector.progress import ShotProgress
from ops_committor_xai.sampling.collector.tasks import (
    ShootingConfig,
    Task,
    TaskResult,
    create_shooting_config,
)
from ops_committor_xai.sampling.engines.velocities import MaxwellBoltzmann
from ops_committor_xai.sampling.rates.initial_paths import read_initial_paths, select_transition
from ops_committor_xai.sampling.rates.result import ReweightedPaths
from ops_committor_xai.sampling.rates.rounds import RoundRunner, append_configurations
from ops_committor_xai.sampling.rates.stages import StagePlanner
from ops_committor_xai.sampling.rates.stored_excursions import (
    build_excursions,
    select_production_rounds,
)
from ops_committor_xai.sampling.rates.worker import PathWorker
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.executors import ExecutorLike, Workers
from ops_committor_xai.utils.pickling import serialize_for_workers
from ops_committor_xai.utils.progress import emit_warning
from ops_committor_xai.utils.run_records import RunRecord, record_run
from ops_committor_xai.utils.types import FilePath, QuantityLike
from ops_committor_xai.utils.units import strip_units

_MAX_SHOTS_FOR_TARGET = 200_000
_DEFAULT_PLANNED_SHOTS = 10_000
_CHECK_GROWTH = 0.2
_MIN_ROUNDS_PER_CHECK = 10
_SETTING_PARAMETERS = {
    "n_chains": "n_chains= (--chains)",
    "cv_names": "cvs= (--cv)",
    "stores_frames": "trajectories= (--trajectories)",
    "is_learned": "coordinate= (--coordinate)",
    "max_length": "max_length= (--max-length)",
}


class RateSampler:
    """Sample the rates between two states, and the free energy along any recorded CV.

    It runs plain dynamics in both states, learns the committor, and shoots both ways in windows
    of q that it places itself. MBAR joins all paths. A poor model costs time, and causes no bias.

    Parameters
    ----------
    engine : DynamicsEngine
        Any OPS engine.
    states : pair of Volume
        A and B. Plain dynamics must leave each of them often, so define them as small cores.
    path : path, optional
        File to which the run is appended. After an interruption, the same call resumes from it.
        `reweight_paths` and `read_shots` read it. By default, the run is kept in memory only.
    executor : Executor, Dask Client or int, optional
        Executor of the dynamics. An integer starts that many processes. Each chain occupies up to
        about 12 workers.
    cvs : CVs, optional
        CVs to record in every frame, in addition to q and the CVs that define the states.
    trajectories : bool
        Whether to store the coordinates of every frame, so that any CV can be evaluated later.
    features : FeaturesLike, optional
        Inputs of the committor model. By default they are chosen from the topology.
    coordinate : CommittorModel or CV, optional
        A fixed coordinate to use as q, instead of learning one.
    n_chains : int
        Number of independent chains, each with a replica in every window.
    temperature : float or Quantity, optional
        Temperature in K (kT for the toy engine). By default the thermostat's.
    max_length : int or Quantity, optional
        Number of frames, or time, beyond which a path is dropped. By default the engine's
        ``n_frames_max``.
    platform : str, optional
        OpenMM platform. By default the engine's, or the fastest if the engine has none yet.
    seed : int, optional
        Seed of the velocities and the noise. A resumed file keeps its original seed.
    progress : bool
        Whether to show a progress bar.

    Raises
    ------
    ValueError
        If there are not two states, or ``features`` and ``coordinate`` are both passed.

    Examples
    --------
    >>> sampler = ocx.RateSampler(engine, [state_a, state_b], "run.rates", cvs=[psi])
    >>> paths = sampler.run("tps.nc", n_shots=20_000)
    >>> paths.get_rate("A", "B").interval
    """

    def __init__(
        self,
        engine: DynamicsEngine,
        states: Sequence[paths.Volume],
        path: FilePath | None = None,
        executor: ExecutorLike | None = None,
        *,
        cvs: FeaturesLike = (),
        trajectories: bool = False,
        features: FeaturesLike | None = None,
        coordinate: CoordinateLike | None = None,
        n_chains: int = 4,
        temperature: QuantityLike | None = None,
        max_length: int | unit.Quantity | None = None,
        platform: str | None = None,
        seed: int | None = None,
        progress: bool = True,
    ) -> None:
        if isinstance(states, paths.Volume) or len(states) != 2:
            raise ValueError(
                f"states must be a list of two OPS volumes, not {states}. With more, compute the "
                "rates between each state and the union of the others."
            )
        if features is not None and coordinate is not None:
            raise ValueError(
                "Pass features= (--feature) to learn q from, or a fixed coordinate= "
                "(--coordinate), but not both."
            )
        if n_chains < 2:
            raise ValueError(f"n_chains= (--chains) must be at least 2, got {n_chains}.")
        self.config = create_shooting_config(engine, states, temperature, max_length, platform)
        self.path, self.progress = path, progress
        self._features, self._coordinate = features, coordinate
        self._cvs = _collect_recorded_cvs(states, cvs, coordinate)
        self._n_chains, self._stores_frames = n_chains, trajectories
        self._entropy = int(np.random.default_rng(seed).integers(2**63))
        worker_arguments = self._cvs, self.config.max_length, trajectories
        setup = partial(PathWorker, self._get_shooter_factory(), *worker_arguments)
        self._workers = Workers(setup, executor)
        self._memory_store: RateStore | None = None

    def run(
        self,
        first_path: SourceLike,
        n_shots: int | None = None,
        *,
        hours: float | None = None,
        target_error: float | None = None,
    ) -> ReweightedPaths:
        """Sample until the first of the given limits is reached.

        Parameters
        ----------
        first_path : SourceLike
            A trajectory that joins the states, a TPS or TIS campaign, or a list of them. Pass a
            path through each channel that you know. It need not be an equilibrium path.
        n_shots : int, optional
            Total number of two-way shots, including those of earlier calls or in the file.
        hours : float, optional
            Time budget of this call.
        target_error : float, optional
            The error in ln k of both rates, which is their relative error, at which to stop. As the
            only limit, it stops after at most 200,000 shots.

        Returns
        -------
        ReweightedPaths
            The rates and free energies.

        Raises
        ------
        IncompatibleDataError
            If ``first_path`` does not join the states, or the file has other settings.
        InsufficientDataError
            If the budget ended before the committor was learned.
        RuntimeError
            If most shots are unstable or reach no state.
        """
        limits = {"n_shots": n_shots, "hours": hours, "target_error": target_error}
        if not any(value is not None for value in limits.values()):
            raise ValueError(
                "Pass n_shots= (--shots), hours= (--hours) or target_error= (--target-error)."
            )
        for name, value in limits.items():
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, got {value}.")
        deadline = time.monotonic() + 3600 * (hours or math.inf)
        with self._open_store(first_path) as store, self._workers, ExitStack() as stack:
            # The planner refuses other coordinates, and must do so before the file changes.
            planner = StagePlanner(store, self._coordinate, self._features, self._cvs)
            stack.enter_context(record_run(store, RunRecord(len(store.shots) // 2, n_shots, hours)))
            progress_bar = ShotProgress(n_shots, self.progress, deadline)
            stack.enter_context(closing(progress_bar))
            progress_bar.bar.update(len(store.shots) // 2)
            runner = RoundRunner(store, self._workers, progress_bar.bar.update)
            runner.deadline = deadline
            runner.max_shots = n_shots or (math.inf if hours else _MAX_SHOTS_FOR_TARGET)
            self._run_stages(store, planner, runner, progress_bar, n_shots, target_error)
        result = ReweightedPaths(build_excursions(store))
        for problem in result.problems:
            emit_warning(problem.message)
        if target_error and (error := _compute_log_error(result)) > target_error:
            emit_warning(
                f"The budget ended at an error of {error:.2g} in ln k, above target_error="
                f"{target_error}. Continue with a larger n_shots= (--shots) or hours= (--hours)."
            )
        return result

    def _run_stages(
        self,
        store: RateStore,
        planner: StagePlanner,
        runner: RoundRunner,
        progress_bar: ShotProgress,
        n_shots: int | None,
        target_error: float | None,
    ) -> None:
        start_time, initial_count = time.monotonic(), len(store.shots) // 2
        while not runner.is_exhausted:
            n_production_rounds = len(select_production_rounds(store)) // self._n_chains
            if target_error and n_production_rounds >= _MIN_ROUNDS_PER_CHECK:
                result = ReweightedPaths(build_excursions(store))
                error = _compute_log_error(result)
                progress_bar.set_status(f"error in ln k {error:.2f}")
                # A problem that outlasts four times the required shots is not one of sampling.
                if error <= target_error / (2 if result.problems else 1):
                    return
            n_rounds = min((state.n_rounds for state in store.chains), default=0)
            if not store.stages or n_rounds >= store.stages[-1].n_rounds:
                count, now = len(store.shots) // 2, time.monotonic()
                total_shots: float = n_shots or max(_DEFAULT_PLANNED_SHOTS, 10 * count)
                if runner.deadline < math.inf and (count > initial_count or not count):
                    speed = (count - initial_count) / (now - start_time + 1e-9)
                    total_shots = min(total_shots, count + speed * (runner.deadline - now))
                planner.start_stage(total_shots, is_cost_in_frames=n_shots is None)
                n_rounds = 0
            stage = store.stages[-1]
            n_more = max(int(_CHECK_GROWTH * n_production_rounds), _MIN_ROUNDS_PER_CHECK)
            if stage.n_discarded is None:
                progress_bar.set_status("learning")
            elif not target_error:
                progress_bar.set_status(f"{len(store.chains[0].points)} windows")
            runner.run_rounds(
                min(stage.n_rounds, n_rounds + n_more) if target_error else stage.n_rounds,
                serialize_for_workers(planner.coordinate),
            )

    def _get_shooter_factory(self) -> Callable[[], Callable[[Task], TaskResult]]:
        return partial(create_shooter, self.config)

    @contextmanager
    def _open_store(self, first_path: SourceLike) -> Iterator[RateStore]:
        config = self.config
        locator = StateLocator(config.states, config.engine)
        transitions = [
            select_transition(
                prepare_starting_frames(frames, config.engine, config.dynamics)[0], locator
            )
            for frames in read_initial_paths(first_path, config.states, self._n_chains)
        ]
        header = self._build_header(transitions[0])
        store = self._memory_store or RateStore.open(self.path, json.dumps(header).encode())
        self._memory_store = store if self.path is None else None
        with closing(store):
            location = Path(self.path) if self.path else "this sampler"
            require_compatible_config(store, header, locator, location)
            for key, parameter in _SETTING_PARAMETERS.items():
                if (stored := store.header["rates"][key]) != header["rates"][key]:
                    raise IncompatibleDataError(
                        f"The run in {location} has {key}={stored}, not {header['rates'][key]}. "
                        f"Restore {parameter}, or pass a new path= (--out)."
                    )
            if "path_points" not in store.metadata:
                points = [
                    append_configurations(store, frames, index).tolist()
                    for index, frames in enumerate(transitions)
                ]
                metadata = {"path_points": points, "probes": probe_states(store, locator)}
                store.append(b"MARK", json.dumps(metadata).encode())
            yield store

    def _build_header(self, frames: Frames) -> dict[str, Any]:
        config = self.config
        if self._cvs is not None:
            self._cvs.compute(frames[:1])  # This determines the width of a user's CV.
        settings = {
            "version": VERSION,
            "n_chains": self._n_chains,
            "cv_names": [] if self._cvs is None else _get_column_names(self._cvs),
            "stores_frames": self._stores_frames,
            "is_learned": self._coordinate is None,
            "max_length": config.max_length,
            "frame_time": _get_frame_time(config),
            "kT": MaxwellBoltzmann(config.engine, config.temperature).kT,
        }
        layout = describe_layout(frames) | describe_config(config, frames)
        return layout | {"entropy": self._entropy, "rates": settings}


def _collect_recorded_cvs(
    states: Sequence[paths.Volume], cvs: FeaturesLike, coordinate: CoordinateLike | None
) -> Features | None:
    """Join the user's CVs with those of the states and a fixed coordinate, one for each name."""
    requested = Features(cvs).cvs if cvs else ()
    implied = [cv for state in states for cv in iter_volume_cvs(state)]
    implied += [coordinate] if isinstance(coordinate, paths.CollectiveVariable) else []
    by_name = {getattr(cv, "name", cv): cv for cv in (*implied, *requested)}
    return Features(by_name.values()) if by_name else None


def _get_column_names(cvs: Features) -> list[str]:
    """Name each column. That of a scalar CV has the name of the CV."""
    scalar_cvs = [cv for cv in cvs.cvs if len(getattr(cv, "columns", ())) == 1]
    cv_names = {cv.columns[0].name: cv.name for cv in scalar_cvs}
    return [cv_names.get(name, name) for name in cvs.names]


def _get_frame_time(config: ShootingConfig) -> float:
    dynamics = config.dynamics
    if dynamics.time_step and dynamics.steps_per_frame:
        return dynamics.time_step * dynamics.steps_per_frame
    if dynamics.kind == "openmm":
        raise ValueError(
            "A rate requires frames at equal intervals, but the integrator's step size varies. Use "
            "an integrator with a fixed step."
        )
    return float(strip_units(config.engine.snapshot_timestep))


def _compute_log_error(result: ReweightedPaths) -> float:
    """Compute the larger statistical error in ln k of the two rates."""
    first, second = result.state_names
    rates = [result.get_rate(*pair, force=True) for pair in ((first, second), (second, first))]
    return max(rate.error / rate.value if rate.value > 0 else math.inf for rate in rates)
