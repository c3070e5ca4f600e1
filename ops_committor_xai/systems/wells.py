"""Brownian motion among several wells, with exact committors, for testing state discovery."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.signal import lfilter

from ops_committor_xai.kernels.compilation import compile_cached
from ops_committor_xai.systems.exact_committor import Field, solve_committors

_WIDTH = 0.5
_WALL_STRENGTH = 0.25
_CORE_RADIUS = 0.2
_TIME_STEP = 0.002
_STEPS_PER_FRAME = 25
_GRID = np.linspace(-3.0, 3.0, 181)


@dataclass(frozen=True)
class Wells:
    """Gaussian wells on the unit circle, inside a quartic wall, plus dimensions of pure noise.

    Parameters
    ----------
    depths : tuple of float
        The depth of each well, in kT.
    n_noise : int
        The number of harmonic dimensions that are independent of the wells.
    """

    depths: tuple[float, ...]
    n_noise: int = 8

    @property
    def centers(self) -> np.ndarray:
        """The centers of the wells, of shape (n_wells, 2)."""
        angles = 2 * np.pi * np.arange(len(self.depths)) / len(self.depths)
        return np.stack([np.cos(angles), np.sin(angles)], axis=1)

    def compute_energy(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Compute the potential in the first two dimensions, in kT."""
        dx, dy = x[..., None] - self.centers[:, 0], y[..., None] - self.centers[:, 1]
        gaussians = np.exp(-(dx**2 + dy**2) / (2 * _WIDTH**2))
        return _WALL_STRENGTH * (x**2 + y**2) ** 2 - gaussians @ self.depths

    def simulate(self, n_frames: int, seed: int | None = None) -> np.ndarray:
        """Simulate a trajectory of shape (n_frames, 2 + n_noise).

        The noise dimensions have a correlation time of two frames.
        """
        generator = np.random.default_rng(seed)
        plane = _integrate_brownian(
            self.centers, np.array(self.depths, dtype=float), n_frames, generator
        )
        autocorrelation = np.exp(-0.5)
        white_noise = generator.normal(size=(n_frames, self.n_noise))
        noise = lfilter(
            [np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], white_noise, axis=0
        )
        return np.hstack([plane, noise])

    def compute_exact_committors(self, points: np.ndarray) -> np.ndarray:
        """Return the probability of reaching each core first, of shape (n_points, n_wells)."""
        return self._committors(points)

    @cached_property
    def _committors(self) -> Callable[[np.ndarray], np.ndarray]:
        def build_indicator(center: np.ndarray) -> Field:
            return lambda x, y: np.hypot(x - center[0], y - center[1]) < _CORE_RADIUS

        cores = [build_indicator(center) for center in self.centers]
        return solve_committors(self.compute_energy, cores, _GRID, _GRID)


@compile_cached
def _integrate_brownian(
    centers: np.ndarray, depths: np.ndarray, n_frames: int, generator: np.random.Generator
) -> np.ndarray:
    path = np.empty((n_frames, 2))
    x, y = centers[generator.integers(0, len(centers))]
    noise_scale = np.sqrt(2 * _TIME_STEP)
    for frame in range(n_frames):
        for _ in range(_STEPS_PER_FRAME):
            wall = 4 * _WALL_STRENGTH * (x * x + y * y)
            gradient_x, gradient_y = wall * x, wall * y
            for well in range(len(depths)):
                dx, dy = x - centers[well, 0], y - centers[well, 1]
                gaussian = np.exp(-(dx * dx + dy * dy) / (2 * _WIDTH**2))
                stiffness = depths[well] * gaussian / _WIDTH**2
                gradient_x += stiffness * dx
                gradient_y += stiffness * dy
            x += noise_scale * generator.normal() - _TIME_STEP * gradient_x
            y += noise_scale * generator.normal() - _TIME_STEP * gradient_y
        path[frame] = x, y
    return path
