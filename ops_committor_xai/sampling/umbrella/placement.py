"""Automatic placement of windows along one coordinate, and of further ones in their gaps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.integrate import cumulative_trapezoid

from ops_committor_xai.data.umbrella_samples import UmbrellaSamples, select_evenly_spaced
from ops_committor_xai.utils.units import BOLTZMANN

_SPACING = 1.5
"""Initial spacing in thermal widths, at which about 30% of the exchanges succeed."""
_MIN_OVERLAP = 0.15
"""Overlap across a boundary below which a window is added. It is 0.3 at the initial spacing."""
_MIN_DENSITY = 0.1
"""Samples per thermal width, as a fraction of one window's, below which a window is added."""
_CURVATURE_MARGIN = 3.0
_MAX_SPREAD = 1.5
"""Standard deviation, in its own thermal widths, above which a window is replaced."""
_MIN_RISE = 2.0
"""Free energy of the outermost window's mean above its basin, in kT, that ends the extension."""


class _Profile(NamedTuple):
    """The windows in order of their means, each with equally many values."""

    values: np.ndarray
    means: np.ndarray
    centers: np.ndarray
    stiffness: np.ndarray
    thermal_width: float
    """That of the softest window."""

    @classmethod
    def from_samples(cls, samples: UmbrellaSamples) -> _Profile:
        windows, count = samples.windows, samples.counts.min()
        parts = np.split(samples.values, np.cumsum(samples.counts)[:-1])
        offsets = [
            windows.compute_offsets(select_evenly_spaced(part, count), window)[:, 0]
            for window, part in enumerate(parts)
        ]
        values, stiffness = windows.centers + np.array(offsets), windows.stiffness[:, 0]
        order = np.argsort(means := values.mean(axis=1))
        width = np.sqrt(BOLTZMANN * samples.temperature / stiffness[stiffness > 0].min())
        return cls(values[order], means[order], windows.centers[order, 0], stiffness[order], width)

    @property
    def softest(self) -> float:
        return self.stiffness[self.stiffness > 0].min()

    @property
    def slopes(self) -> np.ndarray:
        """The slope of the free energy at each mean, which balances the mean restoring force."""
        return self.stiffness * (self.centers - self.means)


def place_windows(
    low: float, high: float, count: int, kT: float, existing: np.ndarray
) -> np.ndarray:
    """Return the (center, stiffness) of evenly spaced windows beyond the ``existing`` centers."""
    centers, spacing = np.linspace(low, high, count, retstep=True)
    is_below = centers < existing.min(initial=np.inf) - spacing / 2
    centers = centers[is_below | (centers > existing.max(initial=-np.inf) + spacing / 2)]
    return np.column_stack([centers, np.full(len(centers), kT / (spacing / _SPACING) ** 2)])


def extend_ends(samples: UmbrellaSamples) -> np.ndarray:
    """Return the (center, stiffness) of a further window at each end whose basin is not covered.

    An unbiased window would not do: MBAR assumes that it samples both basins.
    """
    profile, kT = _Profile.from_samples(samples), BOLTZMANN * samples.temperature
    means, spacing = profile.means, _SPACING * profile.thermal_width
    if 0 < samples.windows.periods[0] < np.ptp(means) + 2 * spacing:
        return np.empty((0, 2))
    energies, rows = cumulative_trapezoid(profile.slopes, means, initial=0), []
    for sign, end in ((-1, 0), (1, -1)):
        basin = energies[sign * (means - np.median(means)) >= 0].min()
        if sign * profile.slopes[end] <= 0 or energies[end] - basin < _MIN_RISE * kT:
            outermost = max((sign * profile.centers).max(), sign * means[end])
            rows.append((sign * (outermost + spacing), profile.softest))
    return np.reshape(rows, (-1, 2))


def replace_bistable_windows(
    samples: UmbrellaSamples, max_stiffness: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the windows that straddle a barrier, and the (center, stiffness) of their successors.

    MBAR would trust the populations of their two sides, which equilibrate slowly.
    """
    windows, kT = samples.windows, BOLTZMANN * samples.temperature
    parts = np.split(samples.values, np.cumsum(samples.counts)[:-1])
    variances = np.array([windows.compute_offsets(part, k).var() for k, part in enumerate(parts)])
    stiffness = windows.stiffness[:, 0]
    is_bistable = (stiffness * variances > _MAX_SPREAD**2 * kT) & (2 * stiffness < max_stiffness)
    successors = np.column_stack([windows.centers, np.minimum(4 * stiffness, max_stiffness)])
    return np.flatnonzero(is_bistable), successors[is_bistable]


def find_gaps(samples: UmbrellaSamples) -> np.ndarray:
    """Locate poor overlaps between windows, and ranges that the windows around them avoid."""
    series, means, _, _, width = _Profile.from_samples(samples)
    count = series.shape[1]
    order = np.argsort(series, axis=None)
    values, ranks = series.ravel()[order], order // count
    # The MBAR overlap of two sets is half the rate at which they alternate in sorted order.
    gaps = [
        (means[rank - 1] + means[rank]) / 2
        for rank in range(1, len(series))
        if np.count_nonzero(np.diff(ranks < rank)) < 2 * _MIN_OVERLAP * count
    ]
    # A window on a steep barrier has samples on both sides, but none on top.
    step = max(round(_MIN_DENSITY / 2 * count), 1)
    lengths, middles = values[step:] - values[:-step], (values[step:] + values[:-step]) / 2
    is_sparse = (lengths > width / 2) & (middles > means[0]) & (middles < means[-1])
    gaps += middles[is_sparse][np.argsort(-lengths[is_sparse])].tolist()
    first_in_interval = np.unique(np.searchsorted(means, gaps), return_index=True)[1]
    return np.array(gaps)[first_in_interval]


def fill_gaps(samples: UmbrellaSamples, gaps: np.ndarray, max_stiffness: float) -> np.ndarray:
    """Return the (center, stiffness) of a window for each gap, narrow enough to stay in it."""
    profile = _Profile.from_samples(samples)
    right = np.searchsorted(profile.means, gaps).clip(1, len(profile.means) - 1)
    distances = np.diff(profile.means)[right - 1].clip(min=1e-12)
    # The mean curvature between two windows understates that on the top of a barrier.
    curvatures = np.diff(profile.slopes)[right - 1] / distances
    kT = BOLTZMANN * samples.temperature
    stiffness = kT * (2 * _SPACING / distances) ** 2 - _CURVATURE_MARGIN * curvatures.clip(max=0)
    # A similar window that is already centered in a gap has failed to fill it.
    is_centered = stiffness[:, None] * (gaps[:, None] - profile.centers) ** 2 < kT
    stiffness *= 1 + (is_centered & (2 * profile.stiffness > stiffness[:, None])).any(axis=1)
    stiffness = stiffness.clip(profile.softest, max_stiffness)
    centers = gaps + np.interp(gaps, profile.means, profile.slopes) / stiffness
    return np.column_stack([centers, stiffness])
