"""The collector: committor shots with the user's own engine and states."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import openpathsampling as paths
from openmm import unit
from openpathsampling.engines import DynamicsEngine
from openpathsampling.engines.gromacs.engine import GromacsEngine
from openpathsampling.engines.openmm.engine import OpenMMEngine

from ops_committor_xai.cvs.features import FeaturesLike
from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.data.path_frames import PathFrames
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.frames.frames import Frames, FramesLike
from ops_committor_xai.io.shot_file import VERSION, describe_layout, is_shot_file, read_shot_file
from ops_committor_xai.sampling.collector.aimless import shoot_aimlessly
from ops_committor_xai.sampling.collector.completion import Completion
from ops_committor_xai.sampling.collector.fingerprints import (
    describe_config,
    require_compatible_config,
)
from ops_committor_xai.sampling.collector.frame_checks import prepare_starting_frames
from ops_committor_xai.sampling.collector.gromacs_shooter import GromacsShooter
from ops_committor_xai.sampling.collector.openmm_shooter import OpenMMShooter
from ops_committor_xai.sampling.collector.progress import ShotProgress
from ops_committor_xai.sampling.collector.recorder import ShotRecorder
from ops_committor_xai.sampling.collector.session import Session
from ops_committor_xai.sampling.collector.shooter import EngineShooter
from ops_committor_xai.sampling.collector.steps import StepWriter
from ops_committor_xai.sampling.collector.tasks import (
    ShootingConfig,
    Task,
    TaskResult,
    create_shooting_config,
    require_positive_integer,
    resolve_max_length,
)
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.executors import ExecutorLike, Workers
from ops_committor_xai.utils.progress import emit_warning
from ops_committor_xai.utils.run_records import RunRecord, record_run
from ops_committor_xai.utils.types import FilePath, QuantityLike

if TYPE_CHECKING:
    from ops_committor_xai.sampling.collector.active_learning import LearningResult


class CommittorCollector:
    """Shoot from configurations with new velocities, and record the first state entered.

    Parameters
    ----------
    engine : DynamicsEngine
        Any OPS engine.
    states : sequence of Volume
        Two or more states that do not overlap. With two, the second is B.
    path : path, optional
        File to which shots are appended as they finish, readable with `read_shots`. After an
        interruption, the same call resumes from it. By default, shots are kept in memory only.
    executor : Executor, Dask Client or int, optional
        Executor of the shots. An integer starts that many processes. By default, shots run in this
        process.
    temperature : float or Quantity, optional
        Temperature of the velocities in K (kT for the toy engine). By default the thermostat's;
        required for an engine without one.
    max_length : int or Quantity, optional
        Number of frames, or time, after which a shot counts as uncommitted. Shots that an earlier
        run capped at a lower limit are continued. The default is the engine's ``n_frames_max``,
        which is doubled, up to four times, while more than 2% of the shots reach it.
    fixed_length : bool
        Whether every shot runs to ``max_length``. The outcome is still the first state entered.
    storage : Storage, optional
        Open OPS storage that also receives each whole trajectory, as a step.
    platform : str, optional
        OpenMM platform. By default the engine's, or the fastest if the engine has none yet.
    max_failures : float
        Fraction of unstable or uncommitted shots above which a run stops with RuntimeError.
    state_fraction : float
        Length of the plain runs inside the states, as a fraction of the length of all shots. Their
        frames keep a model on the correct side of ½ throughout the states.
    seed : int, optional
        Seed of the velocities and the noise. A resumed file keeps its original seed.
    progress : bool
        Whether to show a progress bar.

    Raises
    ------
    ValueError
        If ``states``, ``temperature`` or ``max_length`` is invalid, or missing where required.

    Examples
    --------
    >>> system = ocx.alanine_dipeptide()
    >>> collector = ocx.CommittorCollector(system.engine, system.states, "alanine.shots")
    >>> shots = collector.run([system.snapshot], n_shots=20)
    """

    def __init__(
        self,
        engine: DynamicsEngine,
        states: Sequence[paths.Volume],
        path: FilePath | None = None,
        executor: ExecutorLike | None = None,
        *,
        temperature: QuantityLike | None = None,
        max_length: int | unit.Quantity | None = None,
        fixed_length: bool = False,
        storage: paths.Storage | None = None,
        platform: str | None = None,
        max_failures: float = 0.5,
        state_fraction: float = 0.1,
        seed: int | None = None,
        progress: bool = True,
    ) -> None:
        if not 0 <= state_fraction <= 1:
            raise ValueError(f"state_fraction must be between 0 and 1, got {state_fraction}.")
        self._create_config = partial(
            create_shooting_config, engine, states, temperature, max_length, platform, fixed_length
        )
        self._platform, self._executor = platform, executor
        self._set_config(self._create_config())
        self.state_fraction = state_fraction
        self._can_raise_limit = max_length is None
        self.path = path
        self.max_failures = max_failures
        self.progress = progress
        self._rng = np.random.default_rng(seed)
        self._step_writer = None if storage is None else StepWriter(storage, self.config)
        self._last_recorder: ShotRecorder | None = None
        self._was_interrupted = False

    def run(
        self,
        frames: FramesLike | PathFrames,
        n_shots: int,
        *,
        pairs: bool = False,
        progress: bool | None = None,
    ) -> Shots:
        """Shoot until each frame has ``n_shots`` shots, including those already in the file.

        Parameters
        ----------
        frames : FramesLike or PathFrames
            Starting configurations, such as those of `starting_points`. Frames with equal
            coordinates count as one.
        n_shots : int
            Total number of shots per frame.
        pairs : bool
            Whether to shoot forward and backward from each velocity draw, as two shots. Their
            errors partly cancel, but tests of a model's sharpness need independent shots.
        progress : bool, optional
            Whether to show a progress bar. By default the collector's setting.

        Returns
        -------
        Shots
            All shots from ``frames``, in the order of ``frames``.

        Raises
        ------
        IncompatibleDataError
            If ``frames`` do not match the engine, or the file was written with other settings.
        RuntimeError
            If the fraction of unstable or uncommitted shots exceeds ``max_failures``.
        """
        n_shots = require_positive_integer("n_shots", n_shots)
        starts, source_paths = self._prepare_frames(frames)
        with self._open_session(starts) as session:
            configurations = session.register_frames(starts, source_paths)
            pending = session.recorder.get_pending_shots(np.unique(configurations), n_shots, pairs)
            count = len(session.store.shots)
            with record_run(session.store, RunRecord(count, count + len(pending))):
                with closing(
                    ShotProgress(len(pending), self._resolve_progress(progress))
                ) as progress_bar:
                    progress_bar.track_standard_error(session.store, configurations)
                    session.shoot(pending, progress_bar.update)
                self._create_completion(session, configurations, progress).run()
            return _emit_notes(session.store.to_shots(configurations))

    def learn(
        self,
        frames: FramesLike | PathFrames,
        features: FeaturesLike | None = None,
        *,
        shots: int | None = None,
        hours: float | None = None,
        target_error: float | None = None,
        pairs: bool = True,
        choose: bool = True,
        progress: bool | None = None,
    ) -> LearningResult:
        """Alternate shooting and training, allocating shots where they reduce the error most.

        Parameters
        ----------
        frames : FramesLike or PathFrames
            Candidate configurations, on which the model should be accurate.
        features : FeaturesLike, optional
            Inputs of the model. By default they are chosen from the topology.
        shots : int, optional
            Total shot budget, including the shots in the file.
        hours : float, optional
            Time budget of this call. At least one of ``shots`` and ``hours`` is required.
        target_error : float, optional
            Stop once the committor's held-out error is below this value with 95% confidence, and
            its error near the barrier is estimated to be below it.
        pairs : bool
            Whether training shots are forward-backward pairs. Held-out shots are always
            independent.
        choose : bool
            Whether the model allocates the shots. Otherwise they are allocated evenly.
        progress : bool, optional
            Whether to show a progress bar. By default the collector's setting.

        Returns
        -------
        LearningResult
            The model, the shots and the history of the held-out error.

        Raises
        ------
        InsufficientDataError
            If too few frames lie outside the states, or the budget gives too few shots to train on.

        Examples
        --------
        >>> frames = ocx.starting_points("tps.nc", 1000)
        >>> model = collector.learn(frames, shots=5000, target_error=0.05).model
        """
        from ops_committor_xai.sampling.collector.active_learning import ActiveLearner

        if shots is None and hours is None:
            raise ValueError(
                "Pass a budget, shots= (--budget) or hours= (--hours): target_error may be "
                "unreachable."
            )
        budget = math.inf if shots is None else require_positive_integer("shots", shots)
        if hours is not None and not hours > 0:
            raise ValueError(f"hours= (--hours) must be positive, got {hours}.")
        if target_error is not None and not 0 < target_error < 0.5:
            raise ValueError(
                "target_error= (--target-error) is an error of the committor and must be between "
                f"0 and 0.5, got {target_error}."
            )
        starts, source_paths = self._prepare_frames(frames)
        with self._open_session(starts) as session:
            configurations = session.register_frames(starts, source_paths)
            completion = self._create_completion(session, configurations, progress)
            learner = ActiveLearner(session, configurations, features, pairs, choose, completion)
            session.deadline = time.monotonic() + 3600 * (hours or math.inf)
            with (
                record_run(session.store, RunRecord(len(session.store.shots), shots, hours)),
                closing(
                    ShotProgress(shots, self._resolve_progress(progress), session.deadline)
                ) as progress_bar,
            ):
                result = learner.run(budget, target_error, progress_bar)
        _emit_notes(result.shots)
        return result

    def aimless(
        self,
        frames: FramesLike | PathFrames,
        n_shots: int,
        *,
        offset: int = 1,
        progress: bool | None = None,
    ) -> Shots:
        """Sample configurations near the barrier, with their shots, by aimless shooting.

        Parameters
        ----------
        frames : FramesLike or PathFrames
            Guesses of the transition state. Each starts a chain, and the chains run in parallel.
        n_shots : int
            Total number of shots, including those in the file. Shots are paired, so an odd number
            is rounded up.
        offset : int
            Number of frames by which a chain moves along a transition path.
        progress : bool, optional
            Whether to show a progress bar. By default the collector's setting.

        Returns
        -------
        Shots
            All shots in the file.
        """
        n_shots, offset = (
            require_positive_integer("n_shots", n_shots),
            require_positive_integer("offset", offset),
        )
        starts, source_paths = self._prepare_frames(frames)
        with self._open_session(starts) as session:
            configurations = session.register_frames(starts, source_paths)
            with record_run(session.store, RunRecord(len(session.store.shots), n_shots)):
                with closing(ShotProgress(n_shots, self._resolve_progress(progress))) as bar:
                    bar.bar.update(len(session.store.shots))
                    shoot_aimlessly(session, configurations, n_shots, offset, bar)
                self._create_completion(session, None, progress).run()
            return _emit_notes(session.store.to_shots())

    def continue_capped_shots(
        self, max_length: int | unit.Quantity, *, progress: bool | None = None
    ) -> Shots:
        """Continue every shot that reached its length limit, as if the limit had been higher.

        Parameters
        ----------
        max_length : int or Quantity
            The new limit, in frames or as a time from the start of a shot.
        progress : bool, optional
            Whether to show a progress bar. By default the collector's setting.

        Returns
        -------
        Shots
            All shots in the file or, without a file, those of this collector's last call.

        Raises
        ------
        InsufficientDataError
            If there are no shots yet.

        Examples
        --------
        >>> shots = collector.continue_capped_shots(max_length=20_000)
        """
        self._refresh_config()
        length = resolve_max_length(max_length, self.config.engine, self.config.dynamics)
        if self.path is not None and is_shot_file(self.path):
            frames = read_shot_file(self.path).frames
        elif self.path is None and self._last_recorder:
            frames, self._was_interrupted = self._last_recorder.store.frames, True
        else:
            raise InsufficientDataError("There are no shots to continue. Call run(...) first.")
        with self._open_session(frames) as session:
            session.max_length = length
            replace(self._create_completion(session, None, progress), can_raise_limit=False).run()
            return _emit_notes(session.store.to_shots())

    def _create_completion(
        self, session: Session, configurations: np.ndarray | None, progress: bool | None
    ) -> Completion:
        show = self._resolve_progress(progress)
        return Completion(session, configurations, self._can_raise_limit, self.state_fraction, show)

    def _set_config(self, config: ShootingConfig) -> None:
        self.config = config
        self._workers = Workers(partial(create_shooter, config), self._executor)

    def _refresh_config(self) -> None:
        """Adopt any change that was made to the engine since the last call."""
        old, new = self.config.dynamics, Dynamics.from_engine(self.config.engine, self._platform)
        has_same_platform = (old.platform, old.properties) == (new.platform, new.properties)
        if not has_same_platform or old.find_difference(new, resuming=True):
            self._set_config(self._create_config())

    def _prepare_frames(self, frames: FramesLike | PathFrames) -> tuple[Frames, np.ndarray]:
        self._refresh_config()
        return prepare_starting_frames(frames, self.config.engine, self.config.dynamics)

    def _resolve_progress(self, progress: bool | None) -> bool:
        return self.progress if progress is None else progress

    @contextmanager
    def _open_session(self, starts: Frames) -> Iterator[Session]:
        entropy = int(self._rng.integers(2**63))
        header = {
            **describe_layout(starts),
            **describe_config(self.config, starts),
            "entropy": entropy,
        }
        recorder = self._last_recorder if self._was_interrupted else None
        recorder = recorder or ShotRecorder(header, self.path)
        with closing(recorder), self._workers:
            session = Session(
                self.config, recorder, self._workers, self._step_writer, self.max_failures
            )
            require_compatible_config(
                recorder.store, header, session.locator, self.path or "this collector"
            )
            if recorder.store.header["version"] < VERSION:
                kept = {key: recorder.store.header[key] for key in ("entropy", "state_names")}
                recorder.store.append(b"HEAD", json.dumps(header | kept).encode())
            # Without a file, this keeps an interrupted call's shots until the call is repeated.
            self._last_recorder = recorder if self.path is None else None
            self._was_interrupted = True
            yield session
            self._was_interrupted = False


def create_shooter(config: ShootingConfig) -> Callable[[Task], TaskResult]:
    """Create the fastest shooter that runs the same dynamics as the engine."""
    engine_type = type(config.engine)
    if engine_type.generate_next_frame is OpenMMEngine.generate_next_frame:
        # A copy of an integrator would lose a step method that is written in Python.
        step = type(config.engine.integrator).step
        return (
            OpenMMShooter(config) if step.__module__ == "openmm.openmm" else EngineShooter(config)
        )
    return GromacsShooter(config) if engine_type is GromacsEngine else EngineShooter(config)


def _emit_notes(shots: Shots) -> Shots:
    for note in shots.notes[len(shots.remarks) :]:
        emit_warning(note)
    return shots
