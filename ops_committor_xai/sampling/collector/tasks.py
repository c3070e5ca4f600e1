"""The inputs and outputs of a collector's workers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import openpathsampling as paths
from openmm import unit
from openpathsampling.engines import DynamicsEngine

from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.data.shots import FAILED, UNCOMMITTED
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.sampling.engines.temperature import resolve_temperature
from ops_committor_xai.utils.types import QuantityLike
from ops_committor_xai.utils.units import strip_units

_DEFAULT_MAX_LENGTH = 100_000

type Observer = Callable[[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray], np.ndarray]
"""Receives new frames as shot indices, positions, boxes and states. Returns which shots stop."""


@dataclass(frozen=True)
class ShootingConfig:
    """The settings that all shots of a collector share."""

    engine: DynamicsEngine
    states: Sequence[paths.Volume]
    temperature: float
    max_length: int
    fixed_length: bool
    dynamics: Dynamics


def create_shooting_config(
    engine: DynamicsEngine,
    states: Sequence[paths.Volume],
    temperature: QuantityLike | None = None,
    max_length: int | unit.Quantity | None = None,
    platform: str | None = None,
    fixed_length: bool = False,
) -> ShootingConfig:
    """Validate the arguments of `CommittorCollector`, and resolve their defaults."""
    states = [states] if isinstance(states, paths.Volume) else list(states)
    if len(states) < 2 or not all(isinstance(state, paths.Volume) for state in states):
        raise ValueError(f"states must be a list of two or more OPS volumes, not {states}.")
    if fixed_length and max_length is None:
        raise ValueError(
            "fixed_length=True (--fixed-length) requires max_length= (--max-length), in frames or "
            "as a time."
        )
    temperature = resolve_temperature(engine, temperature)
    dynamics = replace(Dynamics.from_engine(engine, platform), velocity_temperature=temperature)
    length = resolve_max_length(max_length, engine, dynamics)
    return ShootingConfig(engine, states, temperature, length, fixed_length, dynamics)


def resolve_max_length(
    length: int | unit.Quantity | None, engine: DynamicsEngine, dynamics: Dynamics
) -> int:
    """Convert ``length`` to frames. By default it is the engine's ``n_frames_max``."""
    if length is None:
        return engine.options.get("n_frames_max") or _DEFAULT_MAX_LENGTH
    if not unit.is_quantity(length):
        return require_positive_integer("max_length", length)
    if dynamics.time_step and dynamics.steps_per_frame:
        frame_time = dynamics.time_step * dynamics.steps_per_frame
    elif dynamics.kind == "openmm":
        raise ValueError(
            f"max_length={length} is a time, but the integrator's step size varies. Pass a number "
            "of frames."
        )
    else:
        frame_time = strip_units(engine.snapshot_timestep)
    return require_positive_integer(
        "max_length", math.ceil(strip_units(length) / frame_time - 1e-6)
    )


def require_positive_integer(name: str, value: int) -> int:
    """Return the parameter ``name`` as an int, or raise ValueError."""
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}.")
    return operator.index(value)


@dataclass(frozen=True)
class Task:
    """Shots to run, as rows of the shot file. ``rows`` indexes ``xyz`` and ``box`` per shot.

    ``stream_seed`` seeds OpenMM's thermostat. The first ``n_returned_frames`` frames of each shot
    are returned. ``seconds`` is the target duration, and no shot starts after twice that.

    Attributes
    ----------
    initial_velocities : ndarray, optional
        Velocities for each row of ``xyz``. With them, each shot continues from its ``length``.
    max_length : int, optional
        Replaces the value of the `ShootingConfig`.
    ignores_states : bool
        Whether the shots are plain runs, for which the states are not evaluated.
    frame_stride : int
        The interval between the returned frames.
    observer : Observer, optional
        Receives every new stable frame, and decides instead of the states when a shot stops.
    """

    shots: np.ndarray
    rows: np.ndarray
    xyz: np.ndarray
    box: np.ndarray | None
    stream_seed: int
    n_returned_frames: int
    seconds: float
    initial_velocities: np.ndarray | None = None
    max_length: int | None = None
    ignores_states: bool = False
    frame_stride: int = 1
    observer: Observer | None = None


@dataclass(frozen=True)
class Frame:
    """One frame of a shot, without units."""

    xyz: np.ndarray
    velocities: np.ndarray
    box: np.ndarray | None


@dataclass(frozen=True)
class TaskResult:
    """The finished shots, a prefix of the task's. The rest did not start before the timeout.

    ``final_frames`` maps the index of each capped shot that can be continued to its last frame.
    """

    shots: np.ndarray
    trajectories: list[list[Frame]]
    seconds: float
    final_frames: dict[int, Frame] = field(default_factory=dict)


class ShotState:
    """The progress of shot ``index`` of ``task``, and the rules for ending it."""

    def __init__(self, config: ShootingConfig, task: Task, index: int) -> None:
        self.task, self.index = task, index
        self.max_length = task.max_length or config.max_length
        self.is_fixed_length = config.fixed_length
        is_continued = task.initial_velocities is not None
        self.n_frames = self.length = int(task.shots["length"][index]) if is_continued else 0
        self.outcome = UNCOMMITTED
        self.frames: list[Frame] = []

    @property
    def returns_frame(self) -> bool:
        """Whether the current frame is one of those that the task returns."""
        is_requested = self.n_frames < self.task.n_returned_frames
        return is_requested and self.n_frames % self.task.frame_stride == 0

    @property
    def is_capped(self) -> bool:
        """Whether the shot has reached its maximum length without entering a state."""
        return self.outcome == UNCOMMITTED and self.n_frames >= self.max_length

    def record_state(self, state_index: int, is_stopped: bool | None = None) -> bool:
        """Record the current frame's state and the observer's decision. Return whether to end."""
        if self.outcome == UNCOMMITTED or (state_index == FAILED and self.task.observer):
            self.outcome, self.length = state_index, self.n_frames
        if is_stopped is None:
            is_stopped = self.outcome >= 0 and not self.is_fixed_length
        return is_stopped or state_index == FAILED or self.n_frames >= self.max_length


def stack_frames(frames: Sequence[Frame]) -> tuple[Frames, np.ndarray]:
    """Return the configurations and the velocities of ``frames`` as arrays."""
    box = None if frames[0].box is None else np.array([frame.box for frame in frames])
    xyz = np.array([frame.xyz for frame in frames])
    return Frames(xyz, box), np.array([frame.velocities for frame in frames])


def get_seed_and_direction(shot: np.void) -> tuple[int, int]:
    """Return a shot's seed and the sign of its velocities."""
    return int(shot["seed"]), int(shot["direction"]) or 1
