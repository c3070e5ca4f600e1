"""Whole shots in an OPS storage, as the steps that `CommittorSimulation` would have written."""

from __future__ import annotations

import numpy as np
import openpathsampling as paths
from openmm import unit

from ops_committor_xai.sampling.collector.locator import StateLocator
from ops_committor_xai.sampling.collector.tasks import Frame, ShootingConfig, TaskResult
from ops_committor_xai.sampling.engines.temperature import uses_kelvin


class StepWriter:
    """Adds a step to an open OPS storage for each shot."""

    def __init__(self, storage: paths.Storage, config: ShootingConfig) -> None:
        self.storage = storage
        self.locator = StateLocator(config.states, config.engine)
        temperature, is_molecular = config.temperature, uses_kelvin(config.engine)
        kT = temperature * unit.kelvin * unit.BOLTZMANN_CONSTANT_kB if is_molecular else temperature
        # The constructor makes this engine the default of every mover.
        default_engine = paths.EngineMover.default_engine
        self.simulation = paths.CommittorSimulation(
            None, config.engine, list(config.states), paths.RandomVelocities(1 / kT), [], 1
        )
        paths.EngineMover.default_engine = default_engine
        # A mover without an engine would be stored with whichever default is current.
        self.simulation.forward_mover.engine = self.simulation.backward_mover.engine = config.engine
        self.n_steps = len(storage.steps)

    def write(self, result: TaskResult) -> None:
        """Store the shots of one task."""
        for shot, frames in zip(result.shots, result.trajectories, strict=True):
            trajectory = self._build_trajectory(frames)
            self.storage.save(trajectory)  # First, since a CV with a disk cache needs an example.
            self.storage.save(self._build_step(shot, trajectory))
            self.n_steps += 1
        self.storage.sync_all()

    def _build_trajectory(self, frames: list[Frame]) -> paths.Trajectory:
        box = None if frames[0].box is None else [frame.box for frame in frames]
        xyz = np.array([frame.xyz for frame in frames])
        return paths.Trajectory(
            self.locator.build_snapshots(xyz, box, [f.velocities for f in frames])
        )

    def _build_step(self, shot: np.void, trajectory: paths.Trajectory) -> paths.MCStep:
        mover = self.simulation.forward_mover
        start = paths.Sample(0, trajectory[:1], self.simulation.starting_ensemble)
        # Stock analysis takes the last frame for the outcome, so a trial ends where it committed.
        until_committed = trajectory[: int(shot["length"]) + 1]
        trial = paths.Sample(0, until_committed, mover.target_ensemble, parent=start, mover=mover)
        details = {
            "initial_trajectory": start.trajectory,
            # As in the shot file, so that reading both counts this shot once.
            "collector_shot": [str(shot["seed"]), int(shot["direction"]) or 1],
        }
        if len(until_committed) < len(trajectory):
            details["full_trajectory"] = trajectory
        if shot["outcome"] >= 0:
            change_class, details["shooting_snapshot"] = (
                paths.AcceptedSampleMoveChange,
                trajectory[0],
            )
        else:
            # ShootingPointAnalysis raises on a shot without an outcome, unless it has no point.
            change_class = paths.RejectedMaxLengthSampleMoveChange
        change = change_class(
            [trial], mover=mover, details=paths.Details(**details), input_samples=[start]
        )
        previous = paths.SampleSet([start])
        active = previous.apply_samples(change.results)
        return paths.MCStep(self.simulation, self.n_steps, previous, active, change)
