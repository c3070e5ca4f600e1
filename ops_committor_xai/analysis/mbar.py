"""Sparse MBAR, for windows that each overlap only some of the others.

With N_k samples and the free energy f_k, the responsibility of window k for a sample is
N_k exp(f_k − u_k), normalized over all windows. MBAR makes the responsibilities of each window sum
to N_k. A change of f or N only rescales them, so solving a resample needs no new exponentials.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import cache, cached_property
from types import ModuleType

import numpy as np
from scipy import linalg, optimize

from ops_committor_xai.data.umbrella_samples import UmbrellaSamples
from ops_committor_xai.utils.units import BOLTZMANN

_MIN_LOG_RESPONSIBILITY = -23.0
"""Log responsibility below which a window is omitted, ln(1e-10)."""
_MIN_CURVATURE = 0.01
"""Limits the first steps for a window that has almost no overlap with the others."""
_TOLERANCE = 1e-4
"""Tolerance of the free energies, in units of their standard errors."""
_MAX_STEP = 15.0
_MAX_ITERATIONS = 100


@dataclass(frozen=True)
class _Block:
    """One window's samples, and the responsibilities (n_neighbors, n_samples) for them."""

    rows: slice
    neighbors: np.ndarray
    responsibilities: np.ndarray

    def apply_shifts(self, shifts: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the largest shift, each window's relative factor, and each sample's new total."""
        max_shift = shifts[self.neighbors].max()
        factors = np.exp(shifts[self.neighbors] - max_shift)
        return max_shift, factors, factors @ self.responsibilities + 1e-200


class Mixture:
    """The responsibilities of the windows for all samples, at given reduced free energies.

    Attributes
    ----------
    log_weights : ndarray, shape (n_samples,)
        Logarithm of each sample's unbiased weight, up to a constant.
    """

    def __init__(self, samples: UmbrellaSamples, energies: np.ndarray) -> None:
        self.energies, self.counts = energies, samples.counts
        self.log_weights = np.empty(len(samples))
        self._blocks = []
        windows, kT = samples.windows, BOLTZMANN * samples.temperature
        levels, ends = energies + np.log(self.counts), np.cumsum(self.counts)
        for window_index, rows in enumerate(map(slice, ends - self.counts, ends)):
            values = samples.values[rows]
            cutoff = (
                levels[window_index]
                - windows.compute_bias_energies(values, [window_index]).max() / kT
                + _MIN_LOG_RESPONSIBILITY
            )
            neighbors = np.flatnonzero(
                levels - windows.compute_min_bias_energies(values, window_index) / kT > cutoff
            )
            log_terms = (
                levels[neighbors, None] - windows.compute_bias_energies(values, neighbors) / kT
            )
            max_log = log_terms.max(axis=0)
            log_terms -= max_log
            is_significant = (log_terms.max(axis=1) > _MIN_LOG_RESPONSIBILITY) | (
                neighbors == window_index
            )
            responsibilities = np.exp(log_terms[is_significant])
            totals = responsibilities.sum(axis=0)
            self.log_weights[rows] = -max_log - np.log(totals)
            self._blocks.append(_Block(rows, neighbors[is_significant], responsibilities / totals))

    @classmethod
    def solve(cls, samples: UmbrellaSamples, initial_energies: np.ndarray) -> Mixture:
        """Solve MBAR, starting from the reduced free energies ``initial_energies``."""
        mixture, multiplicities = cls(samples, initial_energies), np.ones(len(samples))
        for _ in range(_MAX_ITERATIONS):
            shifts = mixture._solve_shifts(multiplicities)
            # After a large step, omitted responsibilities may no longer be negligible.
            step = max(np.ptp(shifts[block.neighbors]) for block in mixture._blocks)
            mixture = cls(samples, mixture.energies + shifts / max(step / _MAX_STEP, 1))
            if np.ptp(shifts) < 1:
                break
        return mixture

    @cached_property
    def overlap_counts(self) -> np.ndarray:
        """The effective number of samples that each pair of windows has in common."""
        overlap = np.zeros((len(self.counts),) * 2)
        for block in self._blocks:
            overlap[np.ix_(block.neighbors, block.neighbors)] += (
                block.responsibilities @ block.responsibilities.T
            )
        return overlap - np.diag(overlap.diagonal())

    def solve_resample(self, multiplicities: np.ndarray) -> np.ndarray:
        """Solve for `log_weights` with each sample repeated ``multiplicities`` times."""
        shifts = self._solve_shifts(multiplicities)
        terms = (block.apply_shifts(shifts) for block in self._blocks)
        return self.log_weights - np.concatenate(
            [max_shift + np.log(sums) for max_shift, _, sums in terms]
        )

    @cached_property
    def _whitening(self) -> np.ndarray:
        """A basis in which the objective's Hessian is near the identity, in every resample."""
        overlap = self.overlap_counts
        curvatures, axes = linalg.eigh(np.diag(overlap.sum(axis=1)) - overlap)
        return axes / np.sqrt(curvatures + _MIN_CURVATURE)

    def _solve_shifts(self, multiplicities: np.ndarray) -> np.ndarray:
        """Find the changes of f + ln N that minimize the convex MBAR objective."""

        def compute_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            shifts = self._whitening @ point
            value, gradient = 0.0, np.zeros(len(shifts))
            for window_index, block in enumerate(self._blocks):
                (max_shift, factors, totals), block_multiplicities = (
                    block.apply_shifts(shifts),
                    multiplicities[block.rows],
                )
                value += block_multiplicities @ (
                    np.log(totals) + (max_shift - shifts[window_index])
                )
                gradient[block.neighbors] += factors * (
                    block.responsibilities @ (block_multiplicities / totals)
                )
                gradient[window_index] -= block_multiplicities.sum()
            return value, gradient @ self._whitening

        start, options = np.zeros(len(self.counts)), {"gtol": _TOLERANCE, "ftol": 0}
        result = optimize.minimize(
            compute_objective, start, jac=True, method="L-BFGS-B", options=options
        )
        return self._whitening @ result.x


def compute_inefficiency(series: np.ndarray) -> float:
    """Compute the number of consecutive samples that equal one independent sample."""
    if len(series) < 4 or np.ptp(series) == 0:
        return 1.0
    return float(_import_pymbar().timeseries.statistical_inefficiency(series, fast=True))


@cache
def _import_pymbar() -> ModuleType:
    """Import pymbar without the two warnings that it logs on import."""
    logger = logging.getLogger("pymbar")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        import pymbar
    finally:
        logger.setLevel(level)
    return pymbar
