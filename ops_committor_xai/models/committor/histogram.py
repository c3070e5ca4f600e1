"""The histogram test of whether configurations at q = 0 have a committor of 1/2."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from ops_committor_xai.utils.display import DisplayMixin

BARRIER_HALF_WIDTH = 0.2
MIN_SHOTS = 10
MIN_CONFIGURATIONS = 10
#: Maximum RMS deviation of the true from the predicted committor in a sharp histogram.
MAX_SHARP_DEVIATION = 0.15
_N_BINS = 11


@dataclass(frozen=True, eq=False, repr=False)
class HistogramTest(DisplayMixin):
    """Observed p_B of held-out configurations with ``|q| < 0.2``, and its ideal distribution.

    Attributes
    ----------
    table : DataFrame
        Center ``p_B`` of each bin, and its ``observed`` and ``ideal`` fraction of configurations.
    n_configurations : int
        Number of configurations in the test.
    mean, width : float
        Mean and standard deviation of the observed p_B.
    ideal_width : float
        Standard deviation for an exact coordinate, due to shot noise and the range of q.
    deviation : float
        RMS deviation of the true from the predicted p_B, with shot noise removed.
    p_value : float
        Probability of at least the observed scatter for an exact coordinate.
    """

    table: pd.DataFrame
    n_configurations: int
    mean: float
    width: float
    ideal_width: float
    deviation: float
    p_value: float

    @property
    def sharp(self) -> bool:
        """Whether ``deviation`` is at most 0.15 or is not significant at the 5% level."""
        return self.deviation <= MAX_SHARP_DEVIATION or self.p_value > 0.05

    def _get_display_parts(self) -> list[str]:
        return [
            f"The {self.n_configurations} configurations with |q| < {BARRIER_HALF_WIDTH} have an "
            f"observed committor of {self.mean:.2f} ± {self.width:.2f}, where a perfect "
            f"coordinate would give ± {self.ideal_width:.2f}: the histogram is "
            f"{'sharp' if self.sharp else 'broad'}."
        ]


def compute_histogram_test(
    q: np.ndarray, p: np.ndarray, counts: np.ndarray, pairs: np.ndarray
) -> HistogramTest | None:
    """Test the last state's predicted probability ``p``. Return None if there are too few shots."""
    shots, n_pairs = np.rint(counts.sum(axis=1)).astype(int), pairs.sum(axis=(1, 2))
    rows = (np.abs(q) < BARRIER_HALF_WIDTH) & (shots - n_pairs >= MIN_SHOTS)
    if rows.sum() < MIN_CONFIGURATIONS:
        return None
    p, shots, n_pairs, pairs = p[rows], shots[rows], n_pairs[rows], pairs[rows]
    observed = counts[rows, -1] / counts[rows].sum(axis=1)

    # With inertia, a pair ends in two different states more often than two independent shots.
    split_pairs = pairs[:, -1, :-1].sum() + pairs[:, :-1, -1].sum()
    expected_split_pairs = 2 * n_pairs @ (observed * (1 - observed))
    correlation = (
        np.clip(1 - split_pairs / expected_split_pairs, -0.95, 1) if expected_split_pairs else 0.0
    )
    noise = (shots + 2 * n_pairs * correlation) / shots**2
    chi2 = ((observed - p) ** 2 / (p * (1 - p) * noise)).sum()
    excess_variance = np.mean((observed - p) ** 2 - observed * (1 - observed) * noise / (1 - noise))

    ideal, empirical = np.zeros(_N_BINS), np.zeros(_N_BINS)
    for i, n in enumerate(shots):
        ideal += _bin_probabilities(
            _compute_count_distribution(p[i], n, n_pairs[i], correlation)
        ) / len(p)
        empirical += _bin_probabilities(np.arange(n + 1) == round(observed[i] * n)) / len(p)
    centers = (np.arange(_N_BINS) + 0.5) / _N_BINS
    return HistogramTest(
        pd.DataFrame({"p_B": centers, "observed": empirical, "ideal": ideal}),
        n_configurations=len(p),
        mean=float(observed.mean()),
        width=float(observed.std()),
        ideal_width=float(np.sqrt(p.var() + np.mean(p * (1 - p) * noise))),
        deviation=float(np.sqrt(max(excess_variance, 0))),
        p_value=float(stats.chi2.sf(chi2, len(p))),
    )


def _compute_count_distribution(
    p: float, shots: int, n_pairs: int, correlation: float
) -> np.ndarray:
    """Compute the probabilities of 0 to ``shots`` successes, which are binomial without pairs."""
    split_probability = min(2 * p * (1 - p) * (1 - correlation), 2 * p, 2 * (1 - p))
    single_transform = np.fft.rfft([1 - p, p], shots + 1)
    pair_transform = np.fft.rfft(
        [1 - p - split_probability / 2, split_probability, p - split_probability / 2], shots + 1
    )
    return np.fft.irfft(
        single_transform ** (shots - 2 * n_pairs) * pair_transform**n_pairs, shots + 1
    ).clip(0)


def _bin_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Bin the probabilities of 0 to N successes, each spread over 1 / (N + 1) to avoid aliasing."""
    cumulative = np.append(0, np.cumsum(probabilities))
    return np.diff(
        np.interp(np.linspace(0, 1, _N_BINS + 1), np.linspace(0, 1, len(cumulative)), cumulative)
    )
