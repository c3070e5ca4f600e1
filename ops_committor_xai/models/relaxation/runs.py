"""The forward run from rest, and the backward run that gives its vector-Jacobian product."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import openmm
from openpathsampling.engines import toy

from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.models.relaxation.integrators import create_leapfrog

# Kinetic energy of the momenta that perturb a backward run, in kJ/mol or the toy engine's unit.
# It must exceed the round-off of the forces, and keep the response linear.
_KICK_ENERGY = {True: 1e-9, False: 1e-4}


@dataclass(frozen=True, eq=False)
class Relaxed:
    """Relaxations of several frames. All values of an unstable one are NaN.

    Attributes
    ----------
    positions : ndarray, shape (n_frames, n_times, n_atoms, n_dimensions)
        The positions at the recorded steps.
    reverse_velocities : ndarray, shape (n_frames, n_atoms, n_dimensions), or None
        The velocities that retrace a run from its last recorded positions.
    """

    positions: np.ndarray
    reverse_velocities: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class ForwardTask:
    """Relax each of ``xyz``, and record the positions at the ascending ``steps``."""

    xyz: np.ndarray
    boxes: np.ndarray
    steps: np.ndarray
    reversible: bool = False


@dataclass(frozen=True, eq=False)
class BackwardTask:
    """Pull ``cotangents``, one for each of the ``relaxed`` positions, back to the start."""

    forward: ForwardTask
    relaxed: Relaxed
    cotangents: np.ndarray


class RelaxationRunner:
    """Runs the tasks of one worker."""

    def __init__(self, dynamics: Dynamics, potential: toy.PES | None = None) -> None:
        self._leapfrog = create_leapfrog(dynamics, potential)

    def __call__(self, task: ForwardTask | BackwardTask) -> Relaxed | np.ndarray:
        """Return the `Relaxed` of a forward task, or the gradients of a backward task."""
        if isinstance(task, ForwardTask):
            return self.run_forward(task)
        return np.array([self._pull_back(task, row) for row in range(len(task.cotangents))])

    def run_forward(self, task: ForwardTask) -> Relaxed:
        """Relax the frames of ``task``."""
        leapfrog, (frame_count, *shape) = self._leapfrog, task.xyz.shape
        positions = np.full((frame_count, len(task.steps), *shape), np.nan)
        velocities = np.full(task.xyz.shape, np.nan) if task.reversible else None
        step_counts = np.diff(task.steps, prepend=0).tolist()
        for row in np.flatnonzero(np.isfinite(task.xyz).all(axis=(1, 2))):
            try:
                leapfrog.start_at_rest(task.xyz[row], task.boxes[row])
                for index, step_count in enumerate(step_counts):
                    leapfrog.step(step_count)
                    positions[row, index] = leapfrog.get_positions()
                if velocities is not None:
                    leapfrog.step(1)
                    velocities[row] = -leapfrog.get_velocities()
                is_stable = np.abs(leapfrog.get_velocities()).max() < leapfrog.max_speed
            except openmm.OpenMMException as error:
                if "NaN" not in str(error):
                    raise
                is_stable = False
            if not is_stable:
                positions[row] = np.nan
        return Relaxed(positions, velocities)

    def _pull_back(self, task: BackwardTask, row: int) -> np.ndarray:
        """Compute Σ_t cotangent(t) · ∂x(t)/∂x(0), within the tangent space of the constraints.

        The flow is symplectic, so the transpose of its Jacobian is the response of the reversed
        run: momenta ε cotangent(t), added on the way back, leave the momentum ε × the product at
        the start. A central difference in ε cancels the round-off of retracing the run.
        """
        cotangents, masses = task.cotangents[row], self._leapfrog.masses
        energy = (cotangents**2 / np.where(masses > 0, masses, 1.0)).sum() / 2
        if not energy:
            return np.zeros_like(cotangents[0])
        epsilon = np.sqrt(_KICK_ENERGY[self._leapfrog.is_double_precision] / energy)
        plus, minus = (self._run_backward(task, row, sign * epsilon) for sign in (1, -1))
        self._leapfrog.set_state(task.forward.xyz[row], task.forward.boxes[row], plus - minus)
        self._leapfrog.constrain_velocities()
        return masses * self._leapfrog.get_velocities() / (2 * epsilon)

    def _run_backward(self, task: BackwardTask, row: int, epsilon: float) -> np.ndarray:
        """Return the velocities on the step of time 0."""
        leapfrog, relaxed = self._leapfrog, task.relaxed
        assert relaxed.reverse_velocities is not None
        leapfrog.set_state(
            relaxed.positions[row, -1], task.forward.boxes[row], relaxed.reverse_velocities[row]
        )
        step_counts = np.diff(task.forward.steps, prepend=0).tolist()
        for cotangent, step_count in zip(
            task.cotangents[row, ::-1], step_counts[::-1], strict=True
        ):
            leapfrog.add_momentum(epsilon * cotangent)
            leapfrog.step(step_count)
        velocities = leapfrog.get_velocities()
        leapfrog.step(1)
        return (velocities + leapfrog.get_velocities()) / 2
