"""Shooting directly on an OpenMM context, with interleaved shots for small systems."""

from __future__ import annotations

import time
from contextlib import nullcontext
from typing import Any

import numpy as np
import openmm
from openmm.app.internal.unitcell import reducePeriodicBoxVectors

from ops_committor_xai.data.engines.contexts import (
    GLOBAL_RANDOM_LOCK,
    read_context,
    seed_reference_platform,
)
from ops_committor_xai.data.engines.openmm_settings import get_current_integrator
from ops_committor_xai.data.shots import FAILED, UNCOMMITTED
from ops_committor_xai.sampling.collector.instability import (
    get_max_kinetic_energy,
    is_instability_error,
)
from ops_committor_xai.sampling.collector.locator import StateLocator
from ops_committor_xai.sampling.collector.tasks import (
    Frame,
    ShootingConfig,
    ShotState,
    Task,
    TaskResult,
    get_seed_and_direction,
)
from ops_committor_xai.sampling.engines.velocities import MaxwellBoltzmann
from ops_committor_xai.utils.units import strip_units

_POSITIONS, _VELOCITIES = openmm.State.Positions, openmm.State.Velocities
_MAX_INTERLEAVED_ATOMS = 6000
_MAX_INTERLEAVED_SHOTS = 256
_MAX_HALF_KICK_CACHE_BYTES = 20_000_000
_STATELESS_INTEGRATORS = {
    "BAOABIntegrator",
    "BrownianIntegrator",
    "GeodesicBAOABIntegrator",
    "LangevinIntegrator",
    "LangevinMiddleIntegrator",
    "VVVRIntegrator",
    "VelocityVerletIntegrator",
    "VerletIntegrator",
}
"""Integrators of OpenMM and openmmtools whose whole state is positions and velocities."""


class _RunningShot(ShotState):
    """An unfinished shot with its current frame."""

    def __init__(self, config: ShootingConfig, task: Task, index: int) -> None:
        super().__init__(config, task, index)
        assert task.box is not None
        row, velocities = task.rows[index], task.initial_velocities
        self.xyz, self.box = task.xyz[row].astype(float), task.box[row]
        self.velocities = 0 * self.xyz if velocities is None else velocities[row].astype(float)

    def get_frame(self) -> Frame:
        return Frame(self.xyz.astype("f4"), self.velocities.astype("f4"), self.box)


class OpenMMShooter:
    """Runs shots without OPS snapshots, in a context separate from the engine's.

    For a small molecule, one CV call costs more than a frame of dynamics. Many shots are therefore
    interleaved in the context, frame by frame, and each CV is evaluated on all their new frames at
    once.
    """

    def __init__(self, config: ShootingConfig) -> None:
        engine = config.engine
        self.config = config
        self.locator = StateLocator(config.states, engine)
        self.maxwell = MaxwellBoltzmann(engine, config.temperature, validate=False)
        self.max_kinetic_energy = get_max_kinetic_energy(self.maxwell, config.dynamics)
        self.steps_per_frame = engine.n_steps_per_frame
        n_atoms = engine.system.getNumParticles()
        self.is_reference = config.dynamics.get_platform_name() == "Reference"
        self.has_barostat = any("Barostat" in type(f).__name__ for f in engine.system.getForces())
        integrator_class = type(get_current_integrator(engine.integrator))
        self.is_stateless = (
            integrator_class.__name__ in _STATELESS_INTEGRATORS
            and integrator_class.__module__.startswith("openmm")
        )
        # A frame does not contain a custom integrator's variables, such as a protocol's progress.
        self.can_continue = self.is_stateless or not issubclass(
            integrator_class, openmm.CustomIntegrator
        )
        self.max_interleaved = 1
        if self.is_reference and self.is_stateless and not self.has_barostat:
            self.max_interleaved = min(
                max(_MAX_INTERLEAVED_ATOMS // n_atoms, 1), _MAX_INTERLEAVED_SHOTS
            )
        self.frame_seconds = 2e-5 + self.steps_per_frame * (2e-6 + 2e-8 * n_atoms**2)
        self.context: Any = None
        self.loaded_box = b""
        self.half_kicks: dict[bytes, np.ndarray | float] = {}

    def __call__(self, task: Task) -> TaskResult:
        self.locator.trim_caches()
        with GLOBAL_RANDOM_LOCK if self.is_reference else nullcontext():
            if self.context is None:
                self._create_context(task.stream_seed)
            if self.is_reference:
                seed_reference_platform(task.stream_seed)
            return self._run_task(task)

    def _run_task(self, task: Task) -> TaskResult:
        results, start_time, n_frames, seconds = task.shots.copy(), time.monotonic(), 0, 0.0
        trajectories: list[list[Frame]] = []
        running: list[_RunningShot] = []
        final_frames: dict[int, Frame] = {}
        while True:
            if self.context is not None and seconds < 2 * task.seconds:
                for index in range(len(trajectories), len(results))[
                    : self.max_interleaved - len(running)
                ]:
                    running.append(self._start_shot(task, index))
                    trajectories.append(running[-1].frames)
            if not running:
                return TaskResult(results[: len(trajectories)], trajectories, seconds, final_frames)
            for shot in running:
                self._advance_shot(shot)
            n_frames += len(running)
            running, ended = self._record_frames(task, running)
            for shot in ended:
                results["outcome"][shot.index] = shot.outcome
                results["length"][shot.index] = shot.length
                if shot.is_capped and self.can_continue:
                    final_frames[shot.index] = shot.get_frame()
            seconds = time.monotonic() - start_time
            if self.is_reference:
                # Shots share a task's noise stream, so a seed reproduces a run only if task
                # boundaries are the same. An estimate therefore replaces the measured time, unless
                # it is 20 times too low.
                seconds = max(n_frames * self.frame_seconds, seconds / 20)

    def _start_shot(self, task: Task, index: int) -> _RunningShot:
        shot = _RunningShot(self.config, task, index)
        start = task.xyz[task.rows[index]]
        if not self.is_stateless:
            # This resets the integrator's variables and the parameters that it changes.
            self.context.setState(self.initial_state)
            self.loaded_box = b""
        self._write_context(shot)
        try:
            self.context.applyConstraints(self.tolerance)  # It places virtual sites too.
            if task.initial_velocities is None:
                half_kick = self._get_half_kick(start.tobytes() + shot.box.tobytes())
                self.maxwell.set_context_velocities(
                    self.context, *get_seed_and_direction(task.shots[index]), half_kick
                )
            self._read_context(shot)
        except openmm.OpenMMException as error:
            _mark_unstable(shot, error)
        if shot.returns_frame:
            shot.frames.append(Frame(start, shot.velocities.astype("f4"), shot.box))
        return shot

    def _get_half_kick(self, start: bytes) -> np.ndarray | float:
        """Cache the half kick: it costs one or two steps, and most starts are reused."""
        if start not in self.half_kicks:
            if 3 * len(start) * len(self.half_kicks) > _MAX_HALF_KICK_CACHE_BYTES:
                self.half_kicks.popitem()
            self.half_kicks[start] = self.maxwell.compute_half_kick(self.context)
        return self.half_kicks[start]

    def _advance_shot(self, shot: _RunningShot) -> None:
        shot.n_frames += 1
        if self.max_interleaved > 1:
            self._write_context(shot)
        try:
            self.integrator.step(self.steps_per_frame)
            self._read_context(shot)
        except openmm.OpenMMException as error:
            _mark_unstable(shot, error)
        if self.has_barostat and np.isfinite(shot.xyz[0, 0]):
            shot.box = strip_units(self.context.getState().getPeriodicBoxVectors(asNumpy=True))

    def _write_context(self, shot: _RunningShot) -> None:
        if (box := shot.box.tobytes()) != self.loaded_box or self.has_barostat:
            self.context.setPeriodicBoxVectors(*reducePeriodicBoxVectors(shot.box.tolist()))
            self.loaded_box = box
        self.context.setPositions(shot.xyz)
        self.context.setVelocities(shot.velocities)

    def _read_context(self, shot: _RunningShot) -> None:
        read_context(self.context, {_POSITIONS: shot.xyz, _VELOCITIES: shot.velocities})

    def _record_frames(
        self, task: Task, shots: list[_RunningShot]
    ) -> tuple[list[_RunningShot], list[_RunningShot]]:
        """Record the shots' new frames, and return the shots that continue and those that end."""
        xyz = np.array([shot.xyz for shot in shots])
        velocities = np.array([shot.velocities for shot in shots])
        box = np.array([shot.box for shot in shots])
        with np.errstate(all="ignore"):
            is_stable = np.isfinite(xyz.sum(axis=(1, 2)))
            if self.max_kinetic_energy < np.inf:
                is_stable &= (
                    self.maxwell.compute_kinetic_energy(velocities) < self.max_kinetic_energy
                )
        states, is_stopped = np.where(is_stable, UNCOMMITTED, FAILED), np.full(len(shots), None)
        stable = slice(None) if is_stable.all() else is_stable
        if is_stable.any() and not task.ignores_states:
            states[stable] = self.locator.locate(xyz[stable], box[stable], velocities[stable])
            if task.observer:
                indices = np.array([shot.index for shot in shots])[stable]
                is_stopped[stable] = task.observer(
                    indices, xyz[stable], box[stable], states[stable]
                )
        running: list[_RunningShot] = []
        ended: list[_RunningShot] = []
        for shot, state, stop in zip(shots, states.tolist(), is_stopped.tolist(), strict=True):
            if state == FAILED and self.max_interleaved == 1:
                self.context = None  # The integrator may keep NaN in its internal variables.
            if state != FAILED and shot.returns_frame:
                shot.frames.append(shot.get_frame())
            (ended if shot.record_state(state, stop) else running).append(shot)
        return running, ended

    def _create_context(self, stream_seed: int) -> None:
        self.context = self.config.dynamics.create_context(stream_seed)
        self.integrator, self.loaded_box = self.context.getIntegrator(), b""
        self.tolerance = self.integrator.getConstraintTolerance()
        self.initial_state = self.context.getState(getParameters=True, getIntegratorParameters=True)


def _mark_unstable(shot: _RunningShot, error: Exception) -> None:
    if not is_instability_error(error):
        raise error
    shot.xyz[:] = np.nan
