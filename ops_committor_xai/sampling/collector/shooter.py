"""Shooting with any OPS engine."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

import numpy as np
import openpathsampling as paths
from openpathsampling.engines import BaseSnapshot, DynamicsEngine
from openpathsampling.engines.openmm.engine import OpenMMEngine

from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.data.engines.contexts import GLOBAL_RANDOM_LOCK
from ops_committor_xai.data.engines.openmm_settings import iter_integrators, set_random_seeds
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
    stack_frames,
)
from ops_committor_xai.sampling.engines.velocities import MaxwellBoltzmann
from ops_committor_xai.utils.units import strip_units


class EngineShooter:
    """Runs shots sequentially through the interface that all OPS engines share."""

    def __init__(self, config: ShootingConfig) -> None:
        self.config = config
        if isinstance(config.engine, OpenMMEngine):
            initialize_engine(config.engine, config.dynamics)
        self.locator = StateLocator(config.states, config.engine)
        self.maxwell = MaxwellBoltzmann(config.engine, config.temperature, validate=False)
        self.max_kinetic_energy = get_max_kinetic_energy(self.maxwell, config.dynamics)

    def __call__(self, task: Task) -> TaskResult:
        start_time, shots, trajectories, final_frames = time.monotonic(), task.shots.copy(), [], {}
        self.locator.trim_caches()
        starts = self.locator.build_snapshots(task.xyz, task.box, task.initial_velocities)
        for index, row in enumerate(task.rows):
            shot = ShotState(self.config, task, index)
            with closing(self.iter_snapshots(starts[row], shot)) as snapshots:
                last_snapshot = self._run_until_outcome(snapshots, shot)
            if shot.is_capped:
                final_frames[index] = _convert_snapshot(last_snapshot)
            shots["outcome"][index], shots["length"][index] = shot.outcome, shot.length
            trajectories.append(shot.frames)
            if time.monotonic() - start_time > 2 * task.seconds:
                break
        seconds = time.monotonic() - start_time
        return TaskResult(shots[: len(trajectories)], trajectories, seconds, final_frames)

    def iter_snapshots(self, start: BaseSnapshot, shot: ShotState) -> Generator[BaseSnapshot]:
        """Yield ``start`` with its velocities, then each frame until the dynamics is unstable."""
        with GLOBAL_RANDOM_LOCK, _seed_numpy(get_noise_seed(shot)), np.errstate(all="ignore"):
            yield from iter_engine_snapshots(self.config.engine, self.set_velocities(start, shot))

    def set_velocities(self, start: BaseSnapshot, shot: ShotState) -> BaseSnapshot:
        """Return ``start`` with new velocities, unless the shot is continued."""
        if shot.task.initial_velocities is not None:
            return start
        seed, direction = get_seed_and_direction(shot.task.shots[shot.index])
        return self.maxwell.randomize_snapshot(start, seed, direction)

    def _run_until_outcome(
        self, snapshots: Iterator[BaseSnapshot], shot: ShotState
    ) -> BaseSnapshot:
        """Advance ``shot`` to its end, and return its last snapshot."""
        snapshot = next(snapshots)
        if shot.returns_frame:
            shot.frames.append(_convert_snapshot(snapshot))
        for snapshot in snapshots:
            if self._is_unstable(snapshot):
                break
            shot.n_frames += 1
            if shot.returns_frame:
                shot.frames.append(_convert_snapshot(snapshot))
            observer, is_stopped = shot.task.observer, None
            needs_state = (shot.outcome == UNCOMMITTED or observer) and not shot.task.ignores_states
            state_index = self.locator.locate_snapshot(snapshot) if needs_state else UNCOMMITTED
            if observer:
                frames, _ = stack_frames([_convert_snapshot(snapshot)])
                indices, states = np.array([shot.index]), np.array([state_index])
                is_stopped = bool(observer(indices, frames.xyz, frames.box, states)[0])
            if shot.record_state(state_index, is_stopped):
                return snapshot
        shot.record_state(FAILED)
        return snapshot

    def _is_unstable(self, snapshot: BaseSnapshot) -> bool:
        if not np.isfinite(snapshot.xyz).all():
            return True
        if self.max_kinetic_energy == np.inf:
            return False
        kinetic_energy = self.maxwell.compute_kinetic_energy(strip_units(snapshot.velocities))
        return not kinetic_energy < self.max_kinetic_energy


def get_noise_seed(shot: ShotState) -> list[int]:
    """Return the entropy of a shot's noise. Each continuation has its own."""
    seed, direction = get_seed_and_direction(shot.task.shots[shot.index])
    entropy = [seed >> 32, seed & 0xFFFFFFFF, direction + 1]
    return [*entropy, shot.n_frames] if shot.n_frames else entropy


def initialize_engine(engine: OpenMMEngine, dynamics: Dynamics, seed: int = 0) -> None:
    """Give an engine without a context, such as a worker's copy, a context with ``dynamics``."""
    if engine._simulation is not None:
        return
    parts = [*iter_integrators(engine.integrator), *engine.system.getForces()]
    seeds = {
        part: part.getRandomNumberSeed() for part in parts if hasattr(part, "getRandomNumberSeed")
    }
    properties = engine.openmm_properties
    try:
        # With a fixed seed, all workers would have the same noise. Zero makes OpenMM choose one.
        set_random_seeds(engine.system, engine.integrator, seed)
        engine.openmm_properties = dynamics.get_platform_properties()
        engine.initialize(dynamics.get_platform_name())
    finally:
        engine.openmm_properties = properties
        for part, seed in seeds.items():
            part.setRandomNumberSeed(seed)
    for name, value in dynamics.parameters.items():
        engine.simulation.context.setParameter(name, value)


def iter_engine_snapshots(engine: DynamicsEngine, start: BaseSnapshot) -> Iterator[BaseSnapshot]:
    """Yield ``start`` and the following frames, until the dynamics is unstable."""
    yield start
    trajectory = paths.Trajectory([start])
    engine.current_snapshot = start
    engine.start()
    try:
        while engine.is_valid_snapshot(snapshot := engine.generate_next_frame()):
            trajectory.append(snapshot)
            yield snapshot
            engine._clear_snapshot_cache(snapshot)
    except Exception as error:
        if not is_instability_error(error):
            raise
    finally:
        engine.stop(trajectory)


def _convert_snapshot(snapshot: BaseSnapshot) -> Frame:
    box = strip_units(getattr(snapshot, "box_vectors", None))
    return Frame(
        np.array(snapshot.xyz),
        np.array(strip_units(snapshot.velocities)),
        None if box is None else np.array(box),
    )


@contextmanager
def _seed_numpy(entropy: list[int]) -> Iterator[None]:
    """Seed NumPy's global generator, which OPS's toy integrators use, for one shot."""
    state = np.random.get_state()
    np.random.seed(entropy)
    try:
        yield
    finally:
        np.random.set_state(state)
