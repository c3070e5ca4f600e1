"""CVs along a noise-free trajectory from rest. This module does not import torch."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import openpathsampling as paths
from numpy.typing import ArrayLike
from openmm import unit
from openpathsampling.engines import DynamicsEngine

from ops_committor_xai.cvs.base import NoGradientError, PullBack
from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.descriptor import DescriptorCV
from ops_committor_xai.cvs.features import Features, FeaturesLike, as_features
from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.data.engines.openmm_settings import count_particles
from ops_committor_xai.frames.frames import Frames, FramesLike, count_frames, iter_chunks
from ops_committor_xai.models.relaxation.cache import (
    RelaxationCache,
    compute_frame_keys,
    compute_key,
)
from ops_committor_xai.models.relaxation.integrators import get_time_step
from ops_committor_xai.models.relaxation.runs import (
    BackwardTask,
    ForwardTask,
    RelaxationRunner,
    Relaxed,
)
from ops_committor_xai.utils.exceptions import (
    IncompatibleDataError,
    UnstableDynamicsError,
    UnsupportedSourceError,
)
from ops_committor_xai.utils.executors import ExecutorLike, Workers
from ops_committor_xai.utils.formats import to_json, wrap_definition_errors
from ops_committor_xai.utils.progress import create_progress_bar
from ops_committor_xai.utils.types import FilePath
from ops_committor_xai.utils.units import strip_units

MAX_STEPS = 100_000
# The product of frames, atoms and steps in a task, which then takes under a second on a CPU core.
_WORK_PER_TASK = 200_000
_MAX_FRAMES_PER_TASK = 128
_TIMED_STEPS = 16


class RelaxationCV(DescriptorCV):
    """The values of CVs along the noise-free trajectory that starts from a frame at rest.

    The engine's potential is integrated with its time step, but without thermostat, barostat or
    friction. The values therefore depend on the configuration alone. One evaluation costs about as
    much as a shot of the same length, and is cached.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    engine : DynamicsEngine
        An OpenMM engine, whose System, context parameters, platform and precision are used, or
        OPS's toy engine. It is not modified.
    cvs : FeaturesLike
        The CVs to follow.
    times : ArrayLike or Quantity
        Times in ps or the toy engine's unit, each rounded to the nearest time step. There is a
        column for each column of ``cvs`` and each time, with the times running fastest.
    executor : Executor, Dask Client or int, optional
        Runs the relaxations. An integer starts that many processes. By default, this process.
    cache : path, optional
        File to which values are appended as they finish, so that an interrupted call resumes.
    progress : bool
        Whether to show a progress bar.

    Raises
    ------
    UnsupportedSourceError
        If ``engine`` is of another kind.
    ValueError
        If ``times`` is empty, negative, repeated or longer than 100,000 steps.

    Examples
    --------
    >>> system = ocx.alanine_dipeptide()
    >>> cv = ocx.RelaxationCV("relaxed", system.engine, [system.phi], [0.04, 0.08])
    >>> cv(system.snapshot)
    """

    _engine: DynamicsEngine | None = None
    _executor: ExecutorLike | None = None
    _progress = True

    def __init__(
        self,
        name: str,
        engine: DynamicsEngine | Dynamics,
        cvs: FeaturesLike,
        times: ArrayLike | unit.Quantity,
        *,
        executor: ExecutorLike | None = None,
        cache: FilePath | None = None,
        progress: bool = True,
    ) -> None:
        self._dynamics, self._features = as_dynamics(engine), as_features(cvs)
        self._engine = engine if isinstance(engine, DynamicsEngine) else None
        time_step = get_time_step(self._dynamics)
        steps = _convert_to_steps(times, time_step)
        self._evaluate_user_cvs()  # Determines their widths.
        template = " at {:g} ps" if self._dynamics.kind == "openmm" else " at t = {:g}"
        terms = [[index, step] for index in range(len(self._features.columns)) for step in steps]
        super().__init__(
            name,
            None,
            [
                _describe_column(self._features.columns[index], template.format(step * time_step))
                for index, step in terms
            ],
            terms,
            dynamics=self._dynamics.to_dict(),
            features=self._features.to_spec(),
        )
        self.configure(executor=executor, cache=cache, progress=progress)

    @property
    def followed_features(self) -> Features:
        """The CVs that are followed."""
        return self._features

    @property
    def step_count(self) -> int:
        """The number of time steps of one relaxation."""
        return int(self._steps[-1])

    @property
    def times(self) -> np.ndarray:
        """The distinct times of the columns, in ascending order."""
        return self._steps * get_time_step(self._dynamics)

    @property
    def nondifferentiable_names(self) -> list[str]:
        """The names of the columns that have no usable gradient."""
        is_excluded = np.isin(self._features.names, self._features.nondifferentiable_names)
        return np.array(self.names)[is_excluded[self._indices[1]]].tolist()

    def configure(
        self,
        *,
        executor: ExecutorLike | None = None,
        cache: FilePath | None = None,
        progress: bool = True,
        engine: DynamicsEngine | None = None,
    ) -> Self:
        """Set how this CV runs, such as after loading a model. None of this is stored.

        Parameters
        ----------
        executor : Executor, Dask Client or int, optional
            Runs the relaxations. By default, this process.
        cache : path, optional
            File of finished values. By default, they are kept in memory only.
        progress : bool
            Whether to show a progress bar.
        engine : DynamicsEngine, optional
            An engine with the same dynamics. It supplies the platform, and any force or potential
            that is Python code.

        Returns
        -------
        RelaxationCV
            This CV.

        Raises
        ------
        IncompatibleDataError
            If ``engine`` has other dynamics.
        """
        if engine is not None:
            dynamics = as_dynamics(engine)
            if difference := self._dynamics.find_difference(dynamics):
                raise IncompatibleDataError(
                    f"engine and the CV {self.name!r} have different dynamics: {difference}. Pass "
                    "the engine that the CV was defined with."
                )
            self._dynamics, self._engine = dynamics, engine
            self.__dict__.pop("_runner", None)
        self._executor, self._cache.path, self._progress = executor, cache, progress
        self._open_workers.close()
        self.__dict__.pop("_workers", None)
        return self

    @contextmanager
    def _override_settings(
        self, executor: ExecutorLike | None, cache: FilePath | None, progress: bool
    ) -> Iterator[None]:
        """Use ``executor`` and ``cache`` inside the block, where they are not None."""
        own_executor, own_cache, own_progress = self._executor, self._cache.path, self._progress
        executor = own_executor if executor is None else executor
        self.configure(executor=executor, cache=cache or own_cache, progress=progress)
        try:
            yield
        finally:
            self.configure(executor=own_executor, cache=own_cache, progress=own_progress)

    def bind(self, cvs: FeaturesLike | Mapping[str, paths.CollectiveVariable] | None) -> Self:
        """Supply the user-defined CVs that a stored CV follows, since only their names are stored.

        Parameters
        ----------
        cvs : FeaturesLike or mapping or None
            The CVs, as a list or by name.

        Returns
        -------
        RelaxationCV
            This CV.

        Raises
        ------
        ValueError
            If ``cvs`` lacks one.
        """
        self._features = Features.from_spec(self.parameters["features"], cvs)
        return self

    def take(self, keys: Iterable[int | str], name: str) -> Self:
        """Extract several columns as a CV that runs only until their last time.

        Parameters
        ----------
        keys : Iterable[int or str]
            Names or indices of the columns, in the order of the result.
        name : str
            Name of the new CV.

        Returns
        -------
        RelaxationCV
            A CV that has the values computed so far, and the same executor and cache file.
        """
        indices = [self._get_column_index(key) for key in keys]
        subset = super().take(indices, name)
        is_used = np.isin(range(len(self._features.columns)), self._indices[1][indices])
        subset._features, kept_indices = self._features.select_columns(is_used)
        subset.terms = [[kept_indices.tolist().index(i), step] for i, step in subset.terms]
        subset.parameters = self.parameters | {"features": subset._features.to_spec()}
        subset._dynamics, subset._engine = self._dynamics, self._engine
        subset.configure(executor=self._executor, cache=self._cache.path, progress=self._progress)
        subset._cache.rows = {key: row[indices] for key, row in self._cache.rows.items()}
        return subset

    def estimate_seconds(self, frames: FramesLike, *, cached: bool = True) -> float:
        """Estimate the time that one worker needs for ``frames``, by timing a few steps.

        Parameters
        ----------
        frames : FramesLike
            The frames to relax.
        cached : bool
            Whether the frames with cached values are free.

        Returns
        -------
        float
            Seconds of wall-clock time.
        """
        frame_count = count_frames(frames)
        if cached:
            with self._cache.open(self._compute_definition_key):
                keys = {key for chunk in iter_chunks(frames) for key in compute_frame_keys(chunk)}
                frame_count = len(keys - self._cache.rows.keys())
        if not frame_count:
            return 0.0
        frame = next(iter_chunks(frames, 1))
        task = replace(self._create_task(frame), steps=np.minimum(self._steps, _TIMED_STEPS))
        durations = []
        for _ in range(3):  # The first run also compiles kernels.
            start = time.perf_counter()
            positions = self._runner.run_forward(task).positions
            middle = time.perf_counter()
            self._compute_columns(frame, positions)
            durations.append((middle - start, time.perf_counter() - middle))
        dynamics_seconds, cv_seconds = np.min(durations, axis=0)
        scale = (self.step_count + 2) / (task.steps[-1] + 2)
        return float(frame_count * (scale * dynamics_seconds + cv_seconds))

    def compute(self, frames: FramesLike) -> np.ndarray:
        """Compute the values of all columns, relaxing the frames that are not cached.

        Parameters
        ----------
        frames : FramesLike
            A snapshot, a list of snapshots, or an OPS or MDTraj trajectory.

        Returns
        -------
        numpy.ndarray of shape (n_frames, n_columns)
            The values, two-dimensional even for one frame or one column.

        Raises
        ------
        IncompatibleDataError
            If the frames belong to a different system than the CV.
        ValueError
            If a relaxation is numerically unstable.
        """
        keys: list[bytes] = []
        submitted: dict[int, tuple[Frames, list[bytes]]] = {}
        progress_bar = create_progress_bar(
            label="Relaxing", show=self._progress, total=count_frames(frames), unit="frame"
        )

        def iter_tasks() -> Iterator[ForwardTask]:
            known_keys = set()
            for chunk in iter_chunks(frames):
                start, rows = len(keys), {}
                keys.extend(compute_frame_keys(chunk))
                for row, key in enumerate(keys[start:]):
                    if key not in known_keys and key not in self._cache.rows:
                        rows[row] = key
                        known_keys.add(key)
                progress_bar.update(len(chunk) - len(rows))
                for part in self._split_rows(list(rows)):
                    task = self._create_task(chunk[part])
                    submitted[id(task)] = chunk[part], [rows[row] for row in part]
                    yield task

        with progress_bar, self._cache.open(self._compute_definition_key):
            for task, relaxed in self._workers.run(partial(next, iter_tasks(), None)):
                starts, task_keys = submitted.pop(id(task))
                self._cache.add(task_keys, self._compute_columns(starts, relaxed.positions))
                progress_bar.update(len(starts))
        values = np.array([self._cache.rows[key] for key in keys]).reshape(-1, len(self.columns))
        self._cache.trim(len(keys))
        return values

    def differentiate(self, frames: Frames) -> tuple[np.ndarray, PullBack]:
        if names := self.nondifferentiable_names:
            raise NoGradientError(names)
        parts = self._split_rows(list(range(len(frames))))
        tasks = [replace(self._create_task(frames[part]), reversible=True) for part in parts]
        results: list[Relaxed] = self._run_tasks(tasks)
        positions = np.concatenate([result.positions for result in results])
        values, pull_back_features = self._features.differentiate(
            self._to_frames(frames, positions)
        )
        shape = len(frames), len(self._steps), values.shape[1]

        def pull_back(cotangents: np.ndarray, gradient: np.ndarray) -> None:
            feature_cotangents, kicks = np.zeros(shape), np.zeros(positions.shape)
            feature_cotangents[:, *self._indices] = cotangents
            pull_back_features(
                feature_cotangents.reshape(values.shape), kicks.reshape(-1, *frames.shape[1:])
            )
            backward_tasks = map(BackwardTask, tasks, results, (kicks[part] for part in parts))
            gradient += np.concatenate(self._run_tasks(list(backward_tasks)))

        return values.reshape(shape)[:, *self._indices], pull_back

    def _compute(self, frames: Frames) -> np.ndarray:
        return self.compute(frames)

    @cached_property
    def _dynamics(self) -> Dynamics:
        with wrap_definition_errors(self.name):
            return Dynamics.from_dict(self.parameters["dynamics"])

    @cached_property
    def _features(self) -> Features:
        with wrap_definition_errors(self.name):
            return Features.from_spec(self.parameters["features"])

    @cached_property
    def _cache(self) -> RelaxationCache:
        return RelaxationCache()

    @cached_property
    def _steps(self) -> np.ndarray:
        with wrap_definition_errors(self.name):
            steps = np.unique([int(step) for _, step in self.terms])
        return np.array(_convert_to_steps(steps, 1.0))

    @cached_property
    def _indices(self) -> tuple[np.ndarray, np.ndarray]:
        """For each column, the index of its step and of its column in the followed features."""
        terms = np.array(self.terms)
        return np.searchsorted(self._steps, terms[:, 1]), terms[:, 0]

    @cached_property
    def _frame_shape(self) -> tuple[int, int]:
        if self._dynamics.kind == "openmm":
            return count_particles(self._dynamics.definition["system"]), 3
        return 1, len(self._dynamics.definition["masses"])

    @cached_property
    def _runner(self) -> RelaxationRunner:
        return RelaxationRunner(self._dynamics, getattr(self._engine, "pes", None))

    @cached_property
    def _open_workers(self) -> ExitStack:
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        return stack

    @cached_property
    def _workers(self) -> Workers:
        if self._executor in (None, 1):
            runner = self._runner
            return Workers(lambda: runner)
        setup = partial(RelaxationRunner, self._dynamics, getattr(self._engine, "pes", None))
        return self._open_workers.enter_context(Workers(setup, self._executor))

    def _run_tasks(self, tasks: Sequence[ForwardTask | BackwardTask]) -> list[Any]:
        results = dict(self._workers.run(partial(next, iter(tasks), None)))
        return [results[task] for task in tasks]

    def _split_rows(self, rows: list[int]) -> list[list[int]]:
        size = _WORK_PER_TASK // (self._frame_shape[0] * (self.step_count + 1))
        size = min(max(size, 1), _MAX_FRAMES_PER_TASK)
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _create_task(self, frames: Frames) -> ForwardTask:
        if frames.shape[1:] != self._frame_shape:
            raise IncompatibleDataError(
                f"The engine of the CV {self.name!r} has (atoms, dimensions) {self._frame_shape}, "
                f"but these frames have {frames.shape[1:]}. Pass frames with all atoms of the "
                "engine's system, including its solvent and virtual sites."
            )
        frames = self._dynamics.make_molecules_whole(frames)
        return ForwardTask(frames.xyz, frames.get_box_or_zeros(), self._steps)

    def _to_frames(self, starts: Frames, positions: np.ndarray) -> Frames:
        """Flatten the (frames, times) of ``positions``, or raise if a relaxation was unstable."""
        is_finite = np.isfinite(positions).all(axis=(1, 2, 3))
        if (~is_finite & np.isfinite(starts.xyz).all(axis=(1, 2))).any():
            raise UnstableDynamicsError(
                f"A relaxation of the CV {self.name!r} is numerically unstable. Check that the "
                "frames are in nm, have the engine's atom order, and have no overlapping atoms."
            )
        return Frames(
            positions.reshape(-1, *self._frame_shape),
            None if starts.box is None else np.repeat(starts.box, len(self._steps), axis=0),
            starts.topology or getattr(self._engine, "topology", None),
            self._dynamics.is_periodic,
        )

    def _compute_columns(self, starts: Frames, positions: np.ndarray) -> np.ndarray:
        values = self._features.compute(self._to_frames(starts, positions))
        return values.reshape(*positions.shape[:2], -1)[:, *self._indices]

    def _evaluate_user_cvs(self) -> list[float]:
        """Evaluate the features on a fixed frame if any is code, which no name identifies."""
        if all("class" in entry for entry in self._features.to_spec()["cvs"]):
            return []
        size = self._frame_shape[0] ** (1 / 3)
        xyz = np.random.default_rng(0).uniform(0, size, (1, *self._frame_shape))
        box = size * np.eye(3)[None] if self._dynamics.kind == "openmm" else None
        frame = Frames(xyz, box, getattr(self._engine, "topology", None))
        return self._features.compute(frame)[0].tolist()

    def _compute_definition_key(self) -> bytes:
        dynamics = self._dynamics
        # The integrator's friction and seed do not affect a relaxation.
        potential = {key: part for key, part in dynamics.definition.items() if key != "integrator"}
        parts = potential, dynamics.parameters, get_time_step(dynamics), self._evaluate_user_cvs()
        return compute_key(to_json([*parts, self.parameters["features"], self.terms]).encode())


def get_relaxation_cv(features: Features | None) -> RelaxationCV:
    """Return the only CV of a relaxation model's ``features``."""
    cv, *others = features.cvs if features else [None]
    if others or not isinstance(cv, RelaxationCV):
        raise UnsupportedSourceError(
            'preset="relaxation" requires the coordinates of the shots, but the source has only '
            "feature values. Pass an OPS file, a shot file or Shots."
        )
    return cv


def as_dynamics(engine: DynamicsEngine | Dynamics) -> Dynamics:
    """Describe an engine's dynamics. A description is returned unchanged."""
    if not isinstance(engine, DynamicsEngine | Dynamics):
        raise TypeError(f"engine must be an OPS engine, got {type(engine).__name__}.")
    return engine if isinstance(engine, Dynamics) else Dynamics.from_engine(engine)


def _convert_to_steps(times: ArrayLike | unit.Quantity, time_step: float) -> list[int]:
    values = [strip_units(value) for value in np.ravel(np.array(strip_units(times), dtype=object))]
    steps = np.rint(np.array(values, dtype=float) / time_step)
    if not len(steps) or not ((steps >= 0) & (steps <= MAX_STEPS)).all():
        raise ValueError(
            f"times must be one or more values from 0 to {MAX_STEPS * time_step:g} "
            f"({MAX_STEPS:,} steps), in ps or the toy engine's unit, got {values}."
        )
    if len(np.unique(steps)) < len(steps):
        raise ValueError(
            f"times={values} has values that round to the same time step. Space them at least "
            f"{time_step:g} apart."
        )
    return steps.astype(int).tolist()


def _describe_column(column: Column, suffix: str) -> Column:
    """Describe ``column`` at a later time. All times of a CV are ranked together."""
    family, shell = f"relaxed {column.family}", f"relaxed {column.shell}"
    return Column(
        column.name + suffix,
        column.group + suffix,
        family,
        shell,
        column.atoms,
        resolution=column.resolution,
    )
