"""The selection weights b(q) that define the ensembles, and where to place them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ops_committor_xai.data.excursions import FREE
from ops_committor_xai.sampling.rates.kinetics import Kinetics, compute_tail_sums

_MIN_LOG_WEIGHT = -60.0
"""The floor of ln b, which keeps every path in every ensemble and single precision normal."""
_SPACING = 2.0
"""The decrease of ln(crossing probability) from one window to the next."""
_RELATIVE_WIDTH = 0.7
_STATE_MARGIN = 2.5
"""The decrease of ln(crossing probability) that is left to the free excursions."""
_MIN_WINDOWS, _MAX_WINDOWS = 4, 32
_N_KNOTS = 64
_LINEAR_RISE = 1.0
"""A term linear in q, which keeps the scale increasing where no path has its peak."""
_DENSITY_LIMITS = (0.7, 1.8)
_STEPS_PER_BLOCK = 8


@dataclass(frozen=True, eq=False)
class Windows:
    """Gaussian windows in an increasing function s(q), times a factor that flattens the density.

    ``scale`` and ``log_factors`` are the values of s and of that factor's logarithm at ``knots``.
    """

    knots: np.ndarray
    scale: np.ndarray
    log_factors: np.ndarray
    centers: np.ndarray
    width: float

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Windows:
        """Restore windows from their fields as JSON data."""
        arrays = {key: np.array(value, float) for key, value in fields.items() if key != "width"}
        return cls(**arrays, width=float(fields["width"]))

    @classmethod
    def span_range(cls, low: float, high: float, count: int) -> Windows:
        """Space ``count`` windows evenly in q."""
        spacing = max(high - low, 1e-6) / count
        knots = np.array([low - 2 * spacing, high + 2 * spacing])
        centers = low + spacing * (np.arange(count) + 0.5)
        return cls(knots, knots, np.zeros(2), centers, _RELATIVE_WIDTH * spacing)

    def __len__(self) -> int:
        return len(self.centers)

    def compute_offsets(self, q: np.ndarray) -> np.ndarray:
        """Compute the distance from each center in widths, with shape (n_frames, n_windows)."""
        scale = np.interp(q, self.knots, self.scale) / self.width
        return np.subtract.outer(scale, self.centers / self.width, dtype=np.float32)

    def compute_log_weights(self, q: np.ndarray) -> np.ndarray:
        """Compute ln b, with shape (n_frames, n_windows)."""
        log_weights = -0.5 * np.square(self.compute_offsets(q))
        log_weights += np.interp(q, self.knots, self.log_factors).astype(np.float32)[:, None]
        log_weights -= np.interp(self.centers, self.scale, self.log_factors).astype(np.float32)
        return np.maximum(log_weights, _MIN_LOG_WEIGHT, out=log_weights)


@dataclass(frozen=True)
class Allocation:
    """The windows of the next stage, and the frames of plain dynamics per frame of shots."""

    windows: Windows
    plain_fractions: np.ndarray


def allocate_sampling(
    kinetics: Kinetics, window_levels: np.ndarray, is_cost_in_frames: bool
) -> Allocation | None:
    """Place windows where they reduce the variance of ln k most, or return None without a rate.

    The scale s = ln P_B(q) − ln P_A(q), from the two crossing probabilities, makes windows of equal
    width overlap equally. Their density follows Neyman's rule: it is proportional to the standard
    deviation of a region's samples over the square root of their cost. ``window_levels`` is q at
    the center of each earlier ensemble.
    """
    excursions = kinetics.excursions
    if len(kinetics.ensembles) < 2 or not excursions.is_transition.any():
        return None
    curves = [_compute_log_crossing(kinetics, state) for state in range(2)]
    if not all(len(levels) and np.isfinite(floor) for levels, _, floor in curves):
        return None
    knots = np.unique(np.concatenate([curves[0][0], -curves[1][0]]))
    from_a, from_b = (
        np.interp(sign * knots, levels, values, right=floor)
        for sign, (levels, values, floor) in zip((1, -1), curves, strict=True)
    )
    scale = from_b - from_a + _LINEAR_RISE * (knots - knots[0]) / np.ptp(knots)
    log_factors = -np.logaddexp(from_a - curves[0][2], from_b - curves[1][2])
    margin = min(_STATE_MARGIN, np.ptp(scale) / 4)
    low, high = scale[0] + margin, scale[-1] - margin
    count = int(np.clip(np.ceil((high - low) / _SPACING) + 1, _MIN_WINDOWS, _MAX_WINDOWS))
    grid = np.linspace(low, high, count)

    rows, stays = excursions.rows, excursions.stays
    row_levels = np.interp(window_levels, knots, scale)[rows["ensemble"]]
    regions = np.abs(row_levels[:, None] - grid).argmin(axis=1)
    regions = np.where(rows["ensemble"] == FREE, count + rows["start"], regions)
    regions = np.concatenate([regions, count + stays["state"]])
    lengths = np.concatenate([excursions.lengths, excursions.segment_lengths[stays["segment"]]])
    frame_counts = np.bincount(regions, lengths, count + 2)
    variances = _compute_region_variances(kinetics, regions, count + 2)
    optimal_frames = np.sqrt(variances * frame_counts)
    n_samples = np.bincount(regions, minlength=count + 2)[:count]
    densities = np.sqrt(variances[:count] * n_samples)
    if is_cost_in_frames:
        densities *= np.sqrt(n_samples / np.maximum(frame_counts[:count], 1))
    is_sampled = n_samples > 0
    densities = np.interp(grid, grid[is_sampled], densities[is_sampled])
    densities = np.clip(densities / (densities.mean() + 1e-300), *_DENSITY_LIMITS)
    cumulative = np.append(0, np.cumsum(densities[1:] + densities[:-1]))
    centers = np.interp(np.linspace(0, cumulative[-1], count), cumulative, grid)
    windows = Windows(knots, scale, log_factors, centers, _RELATIVE_WIDTH * (grid[1] - grid[0]))
    return Allocation(windows, optimal_frames[count:] / (optimal_frames[:count].sum() + 1e-300))


def _compute_log_crossing(kinetics: Kinetics, state: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Return levels, ln(crossing probability) at each, and ln(probability of a transition).

    The levels are peaks of paths, about evenly spaced in that logarithm, so that interpolation
    spreads the drop across a gap over its whole width.
    """
    peaks, order = kinetics.compute_crossing_curve(state)
    n_returning = np.count_nonzero(np.isfinite(peaks))
    if not 0 < n_returning < len(peaks):
        return np.empty(0), np.empty(0), -np.inf
    values = np.log(compute_tail_sums(kinetics.ensembles[state].weights[order]) + 1e-300)
    after = np.searchsorted(-values[:n_returning], -np.linspace(0, values[n_returning], _N_KNOTS))
    selected = np.unique(np.concatenate([after - 1, after]).clip(0, n_returning - 1))
    return peaks[selected].astype(float), values[selected], float(values[n_returning])


def _compute_region_variances(kinetics: Kinetics, regions: np.ndarray, count: int) -> np.ndarray:
    """Sum each region's contributions to the variances of both ln k, in blocks of steps."""
    excursions = kinetics.excursions
    blocks = np.concatenate(
        [
            samples["step"] // _STEPS_PER_BLOCK * excursions.n_chains + samples["chain"]
            for samples in (excursions.rows, excursions.stays)
        ]
    )
    variances = np.zeros(count)
    for state in kinetics.ensembles:
        influences = np.concatenate(kinetics.compute_influences(state))
        sums = np.bincount(blocks * count + regions, influences, (blocks.max() + 1) * count)
        variances += np.square(sums).reshape(-1, count).sum(axis=0)
    return variances
