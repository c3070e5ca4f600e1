"""The worker side of umbrella sampling: one segment of one window's dynamics."""

from __future__ import annotations

import io
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import openmm

from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.data.engines.contexts import (
    GLOBAL_RANDOM_LOCK,
    read_context_vectors,
    seed_reference_platform,
    set_configuration,
)
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.sampling.umbrella.bias import (
    pull_to_target,
    read_coordinate_values,
    set_bias_parameters,
)
from ops_committor_xai.utils.units import strip_units

# The bias with which a coordinate's gradient is measured, far above the round-off of the forces.
_PROBE_OFFSET, _PROBE_FORCE = 0.01, 1000.0


@dataclass(frozen=True)
class Segment:
    """A task. Without velocities it starts a window, with pulling and equilibration."""

    window: int
    center: np.ndarray
    stiffness: np.ndarray
    positions: np.ndarray
    velocities: np.ndarray | None
    box: np.ndarray
    n_equilibration: int
    n_samples: int
    seed: int


@dataclass
class SegmentRunner:
    """Runs segments of the biased ``system`` in one context, which it creates on first use.

    A context can take seconds to compile. Except on Reference, where each segment reseeds it, its
    noise follows from the seed of its first segment, or from ``seed`` if it was needed earlier.
    """

    dynamics: Dynamics
    system: openmm.System
    periods: np.ndarray
    steps_per_sample: int
    seed: int = 1
    _context: openmm.Context | None = field(default=None, init=False)

    def compute_values(self, frames: Frames) -> np.ndarray:
        """Evaluate the biased coordinates as OpenMM does, shape (n_frames, n_coordinates)."""
        context, values = self._get_context(self.seed), []
        for xyz, box in zip(frames.xyz, frames.get_box_or_zeros(), strict=True):
            set_configuration(context, xyz, box)
            values.append(read_coordinate_values(context))
        return np.array(values)

    def compute_max_stiffness(self, frames: Frames) -> float:
        """Compute the stiffness of one coordinate at which ω Δt = 1, half the stability limit."""
        context, atoms = self._get_context(self.seed), range(self.system.getNumParticles())
        masses = np.array([strip_units(self.system.getParticleMass(atom)) for atom in atoms])
        inverse_masses = []
        for xyz, box in zip(frames.xyz, frames.get_box_or_zeros(), strict=True):
            set_configuration(context, xyz, box)
            center, forces = read_coordinate_values(context) + _PROBE_OFFSET, []
            for stiffness in (0.0, _PROBE_FORCE / _PROBE_OFFSET):
                set_bias_parameters(context, center, np.array([stiffness]))
                forces.append(read_context_vectors(context, openmm.State.Forces)[masses > 0])
            gradient = (forces[1] - forces[0]) / _PROBE_FORCE
            inverse_masses.append((gradient**2).sum(axis=1) @ (1 / masses[masses > 0]))
        return 1 / (max(inverse_masses) * strip_units(context.getIntegrator().getStepSize()) ** 2)

    def __call__(self, segment: Segment) -> bytes:
        """Run a segment, and return its record: the samples and the final state."""
        context = self._get_context(segment.seed)
        is_reference = context.getPlatform().getName() == "Reference"
        with GLOBAL_RANDOM_LOCK if is_reference else nullcontext():
            if is_reference:
                seed_reference_platform(segment.seed)
            self._set_initial_state(context, segment)
            return self._sample(context, segment)

    def _get_context(self, seed: int) -> openmm.Context:
        with GLOBAL_RANDOM_LOCK:  # A new Reference context reseeds the shared generator.
            self._context = self._context or self.dynamics.create_context(seed, self.system)
        return self._context

    def _set_initial_state(self, context: openmm.Context, segment: Segment) -> None:
        set_configuration(context, segment.positions, segment.box)
        if segment.velocities is not None:
            context.setVelocities(segment.velocities)
            set_bias_parameters(context, segment.center, segment.stiffness)
            return
        # The half-step shift of new velocities must not use the previous window's bias.
        set_bias_parameters(context, segment.center, 0 * segment.stiffness)
        context.applyConstraints(context.getIntegrator().getConstraintTolerance())
        context.setVelocitiesToTemperature(self.dynamics.temperature, segment.seed)
        n_pulling_steps = segment.n_equilibration // 3
        pull_to_target(context, segment.center, segment.stiffness, n_pulling_steps, self.periods)
        context.getIntegrator().step(2 * n_pulling_steps)

    def _sample(self, context: openmm.Context, segment: Segment) -> bytes:
        values = np.empty((segment.n_samples, len(segment.center)))
        xyz = np.empty((segment.n_samples, *segment.positions.shape), np.float32)
        box = np.zeros((segment.n_samples, 3, 3))
        for row in range(segment.n_samples):
            context.getIntegrator().step(self.steps_per_sample)
            values[row] = read_coordinate_values(context)
            xyz[row] = positions = read_context_vectors(context, openmm.State.Positions)
            if segment.box.any():
                box[row] = strip_units(context.getState().getPeriodicBoxVectors(asNumpy=True))
        if not np.isfinite(values).all():
            raise openmm.OpenMMException("A coordinate is NaN.")
        record = io.BytesIO()
        velocities = read_context_vectors(context, openmm.State.Velocities)
        np.savez(
            record,
            window=segment.window,
            values=values,
            xyz=xyz,
            box=box,
            positions=positions,
            velocities=velocities,
        )
        return record.getvalue()
