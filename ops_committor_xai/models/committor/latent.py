"""Correlated outcomes as thresholded Gaussians, and the detection of undeclared two-way shots.

A shot ends in a state if its standard normal latent variable is below Φ⁻¹(p). A coordinate that the
features omit correlates the latents of all shots from one configuration. Inertia anticorrelates
those of a forward and a backward shot. The two effects can cancel in the variance of the counts,
but from four shots on they differ in the shape of their distribution.
"""

from __future__ import annotations

import numpy as np
from scipy import special

_HIDDEN_CORRELATIONS = np.linspace(0, 0.95, 20) ** 2
_PAIR_CORRELATIONS = -np.sin(np.linspace(0, 0.49 * np.pi, 13))
_THRESHOLD_STEP = 0.1
_MAX_ABS_THRESHOLD = 2.0
# With more shots, pairs change the squared error by less than 0.01.
_MAX_SHOTS = 30
# Independent shots exceed this gain in log-likelihood in about 2% of data sets.
_MIN_PAIRING_GAIN = 2.0
_LOG_LIKELIHOOD_MARGIN = 1.0
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(21)


def compute_outcome_covariance(p: np.ndarray, correlation: float | np.ndarray) -> np.ndarray:
    """Compute the covariance of two outcomes of probability ``p`` from that of their latents."""
    slope = np.sqrt((1 - correlation) / (1 + correlation))
    return p * (1 - p) - 2 * special.owens_t(special.ndtri(p.clip(1e-12, 1 - 1e-12)), slope)


def estimate_pair_covariance(counts: np.ndarray, p: np.ndarray, is_paired: bool) -> np.ndarray:
    """Estimate the covariance of the halves of each row's pairs, which are not matched.

    If ``is_paired``, it is the most negative one that fits the counts. Otherwise it is the most
    likely one, or 0 if independent shots fit about as well. With more than two states it is half
    the sum over the states, like a squared error.
    """
    log_likelihood = _compute_log_likelihood(counts, p)
    profile = log_likelihood.max(axis=0)
    if not is_paired and profile.max() < profile[0] + _MIN_PAIRING_GAIN:
        return np.zeros(len(p))
    pair_index = np.flatnonzero(profile >= profile.max() - is_paired * _LOG_LIKELIHOOD_MARGIN)[-1]
    hidden = _HIDDEN_CORRELATIONS[log_likelihood[:, pair_index].argmax()]
    within_pair = hidden + (1 - hidden) * _PAIR_CORRELATIONS[pair_index]
    difference = compute_outcome_covariance(p, within_pair) - compute_outcome_covariance(p, hidden)
    return difference.sum(axis=1) / 2


def _compute_log_likelihood(counts: np.ndarray, p: np.ndarray) -> np.ndarray:
    """Compute the log-likelihood of the counts on the grid (hidden, pair) of correlations."""
    rows, states = np.arange(len(p)), p.argmax(axis=1)
    hits, shots = np.rint([counts[rows, states], counts.sum(axis=1)]).astype(int)
    thresholds = special.ndtri(p[rows, states])
    is_used = (thresholds < _MAX_ABS_THRESHOLD) & (shots <= _MAX_SHOTS)
    levels, level_of_row = np.unique(
        np.rint(thresholds[is_used] / _THRESHOLD_STEP), return_inverse=True
    )
    hits, shots = hits[is_used], shots[is_used]

    # Axes: hidden correlation, pair correlation, threshold, quadrature node.
    hidden = _HIDDEN_CORRELATIONS[:, None, None, None]
    exact = special.ndtr(
        (_THRESHOLD_STEP * levels[:, None] + np.sqrt(hidden) * _NODES) / np.sqrt(1 - hidden)
    )
    both = exact**2 + compute_outcome_covariance(exact, _PAIR_CORRELATIONS[:, None, None])
    log_likelihood = np.zeros(both.shape[:2])
    for shot_count in np.unique(shots):
        # The generating function of the count, at the roots of unity.
        roots = np.exp(-2j * np.pi * np.arange(shot_count // 2 + 1) / (shot_count + 1))
        step = (roots - 1).astype(np.complex64)
        single = 1 + exact[..., None].astype(np.float32) * step
        pair = 2 * single - 1 + both[..., None].astype(np.float32) * step**2
        transform = pair ** (shot_count // 2) * single ** (shot_count % 2)
        distribution = np.fft.irfft(_NODE_WEIGHTS / _NODE_WEIGHTS.sum() @ transform, shot_count + 1)
        frequencies = np.zeros(distribution.shape[2:])
        np.add.at(frequencies, (level_of_row[shots == shot_count], hits[shots == shot_count]), 1)
        # The floor keeps a few outlying rows from deciding the result.
        log_likelihood += np.tensordot(np.log(distribution.clip(0) + 1e-4), frequencies, 2)
    return log_likelihood
