"""Toy reactions whose committor is known exactly.

The reaction involves the first two coordinates. The others are harmonic spectators. Energies are in
kT and the mass is 1. With ``friction=None`` the dynamics is overdamped.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Protocol

import numpy as np
import openpathsampling as paths
from openpathsampling.engines import toy

from ops_committor_xai.systems.exact_committor import solve_committors
from ops_committor_xai.systems.system import System

_STATE_BOUNDARY = 0.8
_GRID = np.linspace(-3.0, 3.0, 241)


@dataclass(frozen=True, repr=False)
class Toy(System):
    """A toy system. Its states are ``|u| ≥ 0.8``, where u = x - bend · cos(2y)."""

    bend: float

    def compute_exact_committor(self, points: np.ndarray) -> np.ndarray:
        """Return p_B of overdamped dynamics at ``points``, of shape (n, d) or (n, 1, d)."""
        return self._committors(np.reshape(points, (len(points), -1)))[:, 1]

    def sample_transition_points(self, n: int, seed: int | None = None) -> np.ndarray:
        """Sample ``n`` points from the transition path density, exp(-U) p (1 - p)."""
        generator = np.random.default_rng(seed)
        plane = np.stack(np.meshgrid(_GRID, _GRID, indexing="ij"), axis=-1).reshape(-1, 2)
        density = np.exp(-self._energies.ravel()) * self._committors(plane).prod(axis=1)
        points = generator.normal(size=(n, self.topology.n_spatial))
        points[:, :2] = generator.choice(plane, n, p=density / density.sum())
        points[:, :2] += generator.uniform(-0.5, 0.5, (n, 2)) * (_GRID[1] - _GRID[0])
        return points

    def build_snapshots(self, points: np.ndarray) -> list[toy.Snapshot]:
        """Build snapshots with zero velocity at ``points``."""
        return [_build_snapshot(point, self.engine) for point in points]

    @cached_property
    def _energies(self) -> np.ndarray:
        particle = SimpleNamespace(positions=np.zeros(self.topology.n_spatial), mass=1.0)
        energies = np.empty((len(_GRID), len(_GRID)))
        for i, j in np.ndindex(energies.shape):
            particle.positions[:2] = _GRID[i], _GRID[j]
            energies[i, j] = self.engine.pes.V(particle)
        return energies

    @cached_property
    def _committors(self) -> Callable[[np.ndarray], np.ndarray]:
        states = [
            lambda x, y: x - self.bend * np.cos(2 * y) <= -_STATE_BOUNDARY,
            lambda x, y: x - self.bend * np.cos(2 * y) >= _STATE_BOUNDARY,
        ]
        return solve_committors(lambda x, y: self._energies, states, _GRID, _GRID)


class _Particle(Protocol):
    """The argument that OPS passes to a toy potential."""

    positions: np.ndarray


class BentDoubleWell(toy.PES):
    """V = barrier · (u² - 1)² with u = x - bend · cos(2y): a curved barrier."""

    def __init__(self, barrier: float, bend: float) -> None:
        super().__init__()
        self.barrier = barrier
        self.bend = bend

    def V(self, sys: _Particle) -> float:
        u = sys.positions[0] - self.bend * np.cos(2 * sys.positions[1])
        return self.barrier * (u * u - 1) ** 2

    def dVdx(self, sys: _Particle) -> np.ndarray:
        x, y = sys.positions[:2]
        u = x - self.bend * np.cos(2 * y)
        gradient = np.zeros(len(sys.positions))
        gradient[0] = 4 * self.barrier * u * (u * u - 1)
        gradient[1] = gradient[0] * 2 * self.bend * np.sin(2 * y)
        return gradient


def two_wells(
    *, barrier: float = 11.0, n_spectators: int = 6, friction: float | None = None
) -> Toy:
    """Build a double well along x, whose committor depends only on x.

    Parameters
    ----------
    barrier : float
        Height of the double well's barrier, in kT.
    n_spectators : int
        Number of additional harmonic coordinates that do not affect the reaction.
    friction : float, optional
        Friction coefficient of Langevin dynamics. By default the dynamics is overdamped.

    Returns
    -------
    Toy
        The engine, the states, a snapshot on the barrier, and the exact committor.
    """
    along_x = np.eye(2 + n_spectators)[0]
    wells = toy.DoubleWell(barrier * along_x, along_x)
    return _build_toy(wells, n_spectators, friction, start=(0.0, 0.0))


def curved_wells(
    *, barrier: float = 8.0, bend: float = 0.6, n_spectators: int = 6, friction: float | None = None
) -> Toy:
    """Build a double well whose dividing line, x = bend · cos(2y), no linear model can fit.

    Parameters
    ----------
    barrier : float
        Height of the double well's barrier, in kT.
    bend : float
        Amplitude of the dividing line.
    n_spectators : int
        Number of additional harmonic coordinates that do not affect the reaction.
    friction : float, optional
        Friction coefficient of Langevin dynamics. By default the dynamics is overdamped.

    Returns
    -------
    Toy
        The engine, the states, a snapshot on the barrier, and the exact committor.
    """
    return _build_toy(BentDoubleWell(barrier, bend), n_spectators, friction, (bend, 0.0), bend)


def two_channels(
    *, barrier: float = 4.0, bump: float = 3.0, n_spectators: int = 0, friction: float | None = None
) -> Toy:
    """Build a double well with two reaction channels, at y > 0 and at y < 0.

    Parameters
    ----------
    barrier : float
        Height of the double well's barrier, in kT.
    bump : float
        Height of the off-center Gaussian that separates the channels, in kT.
    n_spectators : int
        Number of additional harmonic coordinates that do not affect the reaction.
    friction : float, optional
        Friction coefficient of Langevin dynamics. By default the dynamics is overdamped.

    Returns
    -------
    Toy
        The engine, the states, a snapshot on the barrier, and the exact committor.
    """
    along_x, along_y = np.eye(2 + n_spectators)[:2]
    wells = toy.DoubleWell(barrier * along_x, along_x)
    gaussian = toy.Gaussian(bump, 4 * along_x + 6 * along_y, 0.15 * along_y)
    return _build_toy(wells + gaussian, n_spectators, friction, start=(0.0, -0.7))


def _progress(snapshot: toy.Snapshot, bend: float) -> float:
    # OPS stores this function's bytecode, which must not refer to any global, and stored
    # files identify the function by its module and name.
    import math

    return float(snapshot.xyz[0][0] - bend * math.cos(2 * snapshot.xyz[0][1]))


def _build_snapshot(point: np.ndarray, engine: toy.Engine) -> toy.Snapshot:
    coordinates = np.array(point, dtype=float).reshape(1, -1)
    return toy.Snapshot(
        coordinates=coordinates, velocities=np.zeros_like(coordinates), engine=engine
    )


def _build_toy(
    reaction_pes: toy.PES,
    n_spectators: int,
    friction: float | None,
    start: tuple[float, float],
    bend: float = 0.0,
) -> Toy:
    n_dimensions = 2 + n_spectators
    force_constants = np.array([0.0, 2.0] + [1.0] * n_spectators)
    pes = reaction_pes + toy.HarmonicOscillator(
        force_constants, np.ones(n_dimensions), np.zeros(n_dimensions)
    )
    if friction is None:
        integrator = toy.integrators.OverdampedLangevinIntegrator(dt=0.001, temperature=1.0, D=1.0)
    else:
        integrator = toy.LangevinBAOABIntegrator(dt=0.02, temperature=1.0, gamma=friction)
    options = {"integ": integrator, "n_steps_per_frame": 4, "n_frames_max": 5000}
    topology = toy.Topology(n_dimensions, [1.0] * n_dimensions, pes)
    engine = toy.Engine(options, topology).named("engine")
    u = paths.CoordinateFunctionCV("u", _progress, bend=bend).with_diskcache()
    state_a = paths.CVDefinedVolume(u, -np.inf, -_STATE_BOUNDARY).named("A")
    state_b = paths.CVDefinedVolume(u, _STATE_BOUNDARY, np.inf).named("B")
    snapshot = _build_snapshot(np.pad(start, (0, n_spectators)), engine)
    return Toy(engine, (state_a, state_b), snapshot, 1.0, bend)
