"""Two-dimensional toys for rates: an OPS engine, the same dynamics compiled, and exact answers.

V = barrier (x² − 1)² + tilt x + y² + bump exp(−4 x² − 6 (y − 0.15)²) − trap exp(−25 x²), in kT.
The states are x < −boundary and x ≥ boundary.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numba
import numpy as np
import openpathsampling as paths
from openpathsampling.engines import toy
from scipy import stats

from ops_committor_xai.cvs.coordinates import CoordinatesCV
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.sampling.collector.tasks import TaskResult
from ops_committor_xai.sampling.rates.sampler import RateSampler

X, Y = (CoordinatesCV("xy", 2).take([index], name) for index, name in enumerate("xy"))


@numba.njit(cache=True)
def compute_gradient(x, y, shape):
    barrier, tilt, bump, trap = shape
    along_x, along_y = 4 * barrier * x * (x * x - 1) + tilt, 2 * y
    if bump:
        gaussian = bump * math.exp(-4 * x * x - 6 * (y - 0.15) ** 2)
        along_x, along_y = along_x - 8 * x * gaussian, along_y - 12 * (y - 0.15) * gaussian
    if trap:
        along_x += 50 * trap * x * math.exp(-25 * x * x)
    return along_x, along_y


@numba.njit(cache=True)
def advance_particle(x, y, u, v, shape, friction, dt, n_steps):
    """Apply OPS's overdamped integrator (friction 0) or its BAOAB, to positions and velocities."""
    if not friction:
        noise = math.sqrt(2 * dt)
        for _ in range(n_steps):
            gx, gy = compute_gradient(x, y, shape)
            x += noise * np.random.normal() - dt * gx
            y += noise * np.random.normal() - dt * gy
        return x, y, u, v
    decay = math.exp(-friction * dt)
    noise, half = math.sqrt(1 - decay * decay), dt / 2
    gx, gy = compute_gradient(x, y, shape)
    for _ in range(n_steps):
        u, v = u - half * gx, v - half * gy
        x, y = x + half * u, y + half * v
        u, v = decay * u + noise * np.random.normal(), decay * v + noise * np.random.normal()
        x, y = x + half * u, y + half * v
        gx, gy = compute_gradient(x, y, shape)
        u, v = u - half * gx, v - half * gy
    return x, y, u, v


@numba.njit(cache=True)
def advance_runs(phase, runs, shape, friction, dt, n_steps, boundary):
    xyz, states = np.empty((len(runs), 1, 2)), np.empty(len(runs), np.int64)
    for row, run in enumerate(runs):
        x, y, u, v = phase[run]
        x, y, u, v = advance_particle(x, y, u, v, shape, friction, dt, n_steps)
        phase[run, 0], phase[run, 1], phase[run, 2], phase[run, 3] = x, y, u, v
        xyz[row, 0, 0], xyz[row, 0, 1] = x, y
        states[row] = 0 if x < -boundary else 1 if x >= boundary else -1
    return xyz, states


@numba.njit(cache=True)
def seed_compiled(seed):
    np.random.seed(seed)


@numba.njit(cache=True)
def count_transitions(n_frames, shape, friction, dt, n_steps, boundary):
    """Count, by last state: frames, transitions, their frames, and those with y < 0.15."""
    totals = np.zeros((4, 2))
    x, y, u, v, last, length, nearest, crossing = -1.0, 0.0, 0.0, 0.0, 0, 0, np.inf, 0.0
    for _ in range(n_frames):
        x, y, u, v = advance_particle(x, y, u, v, shape, friction, dt, n_steps)
        totals[0, last] += 1
        length += 1
        if -boundary <= x < boundary:
            if abs(x) < nearest:
                nearest, crossing = abs(x), y
            continue
        if (x > 0) != last:
            totals[1, last] += 1
            totals[2, last] += length
            totals[3, last] += crossing < 0.15
            last = 1 - last
        length, nearest = 0, np.inf
    return totals


class RateToyPES(toy.PES):
    def __init__(self, shape):
        super().__init__()
        self.shape = tuple(shape)

    def dVdx(self, sys):
        return np.array(compute_gradient(*sys.positions, self.shape))


class CompiledShooter:
    """Advances all runs of a task side by side, with compiled copies of OPS's integrators."""

    def __init__(self, system):
        self.system = system

    def __call__(self, task):
        seed_compiled(task.stream_seed)
        velocities = np.random.default_rng(task.stream_seed).normal(size=(len(task.xyz), 2))
        velocities = velocities[task.rows] * task.shots["direction"][:, None]
        phase, runs = np.hstack([task.xyz[task.rows, 0], velocities]), np.arange(len(task.rows))
        while len(runs):
            xyz, states = advance_runs(phase, runs, *self.system.arguments)
            self.system.step_count[0] += len(runs) * self.system.steps_per_frame
            runs = runs[~task.observer(runs, xyz, None, states)]
        return TaskResult(task.shots, [], 0.0)


class CompiledSampler(RateSampler):
    def __init__(self, system, *arguments, **options):
        self.system = system
        super().__init__(system.engine, system.states, *arguments, progress=False, **options)

    def _get_shooter_factory(self):
        return partial(CompiledShooter, self.system)


@dataclass(frozen=True)
class LinearCoordinate:
    """A fixed model, q = x + slope y, which is wrong unless the slope is 0."""

    slope: float = 0.0

    def q(self, frames):
        return frames.xyz[:, 0] @ [1.0, self.slope]


@dataclass(frozen=True)
class RateToy:
    barrier: float = 6.0
    tilt: float = 0.0
    bump: float = 0.0
    trap: float = 0.0
    friction: float = 0.0
    steps_per_frame: int = 4
    boundary: float = 0.8

    @property
    def time_step(self):
        return 0.02 if self.friction else 0.001

    @property
    def frame_time(self):
        return self.time_step * self.steps_per_frame

    @cached_property
    def arguments(self):
        shape = tuple(map(float, (self.barrier, self.tilt, self.bump, self.trap)))
        return shape, float(self.friction), self.time_step, self.steps_per_frame, self.boundary

    @cached_property
    def step_count(self):
        """The number of steps of `CompiledShooter`, in a list."""
        return [0]

    @cached_property
    def engine(self):
        if self.friction:
            integrator = toy.LangevinBAOABIntegrator(self.time_step, 1.0, self.friction)
        else:
            integrator = toy.integrators.OverdampedLangevinIntegrator(self.time_step, 1.0, 1.0)
        options = {"n_steps_per_frame": self.steps_per_frame, "n_frames_max": 5000}
        topology = toy.Topology(2, [1.0, 1.0], RateToyPES(self.arguments[0]))
        return toy.Engine({"integ": integrator, **options}, topology)

    @cached_property
    def states(self):
        return [
            paths.CVDefinedVolume(X, -np.inf, -self.boundary).named("A"),
            paths.CVDefinedVolume(X, self.boundary, np.inf).named("B"),
        ]

    def build_path(self, y=0.0):
        """Build a straight line between the states, which passes the barrier at ``y``."""
        x = np.linspace(-1, 1, 31) * (self.boundary + 0.02)
        points = np.column_stack([x, y * np.cos(x / x[-1] * np.pi / 2)])
        return Frames(points[:, None], None, self.engine.topology)

    def run_brute_force(self, n_frames, seed=0):
        """Return both rates, the transition-path time, the share of y < 0.15, and the count."""
        seed_compiled(seed)
        frames, transitions, lengths, lower = count_transitions(n_frames, *self.arguments)
        count = transitions.sum()
        rates = count / 2 / (frames * self.frame_time)
        return rates, lengths.sum() / count * self.frame_time, lower.sum() / count, count

    def compute_exact_rates(self):
        """Solve the overdamped chain along x on a grid, by transition path theory."""
        assert not (self.friction or self.bump)
        edges = np.linspace(-2, 2, 1001)
        x = (edges[1:] + edges[:-1]) / 2
        drift = np.array([compute_gradient(value, 0.0, self.arguments[0])[0] for value in x])
        step = stats.norm.pdf(x, (x - self.time_step * drift)[:, None], np.sqrt(2 * self.time_step))
        frame = np.linalg.matrix_power(step / step.sum(axis=1, keepdims=True), self.steps_per_frame)
        balance = (frame - np.eye(len(x))).T
        balance[0] = 1
        density = np.linalg.solve(balance, np.eye(len(x))[0])
        in_a, in_b = x < -self.boundary, x >= self.boundary
        between = ~in_a & ~in_b
        inner = np.eye(between.sum()) - frame[np.ix_(between, between)]
        committor = in_b.astype(float)
        committor[between] = np.linalg.solve(inner, frame[np.ix_(between, in_b)].sum(axis=1))
        flux = density[in_a] @ frame[in_a] @ committor / self.frame_time
        return flux / np.array([density @ (1 - committor), density @ committor])
