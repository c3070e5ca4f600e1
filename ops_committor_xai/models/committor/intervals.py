"""The parts of a committor's interval that the uncertainty of the weights does not cover."""

from __future__ import annotations

import numpy as np
from scipy import optimize

from ops_committor_xai.models.committor import likelihood
from ops_committor_xai.models.committor.latent import compute_outcome_covariance
from ops_committor_xai.models.committor.validation import Validation
from ops_committor_xai.models.scaling import Scaler
from ops_committor_xai.utils.uncertainty import compute_student_factor, sum_by_label

_MAX_LATENT_CORRELATION = 0.95


def compute_design_effects(validation: Validation, x: np.ndarray, scaler: Scaler) -> np.ndarray:
    """Compute the factor, at least 1, by which correlated rows raise each slope's variance.

    It is the ratio of the sandwich variances with and without blocks. ``x`` has all rows.
    """
    blocks = np.unique(validation.blocks, return_inverse=True)[1]
    block_count = int(blocks.max()) + 1
    if not 1 < block_count < len(blocks) / 2:
        return np.ones(x.shape[1])
    residuals = validation.counts - validation.shots[:, None] * validation.probabilities
    sums, squares = np.zeros((residuals.shape[1], block_count, x.shape[1])), np.zeros(x.shape[1])
    for chunk in np.array_split(np.arange(len(blocks)), -(-len(blocks) // 2048)):
        z = scaler(x[validation.rows[chunk]])
        squares += (residuals[chunk] ** 2).sum(axis=1) @ z**2
        for state_sums, residual in zip(sums, residuals[chunk].T, strict=True):
            state_sums[np.unique(blocks[chunk])] += sum_by_label(
                residual[:, None] * z, blocks[chunk]
            )
    ratios = (sums**2).sum(axis=(0, 1)) / (squares + 1e-12)
    return np.maximum(ratios * compute_student_factor(block_count - 1) ** 2, 1)


def compute_relative_variance(q: np.ndarray, q_variance: np.ndarray, link: str) -> float:
    """Convert variances of ``q`` to that of the committor, relative to the variance of one shot."""
    p = likelihood.compute_probabilities(q.reshape(-1, 1), link)[:, 1]
    latent_variance = q_variance.ravel() * likelihood.PROBIT_SLOPES[link] ** 2
    covariance = compute_outcome_covariance(p, latent_variance / (1 + latent_variance))
    return float(covariance.sum() / (p @ (1 - p) + 1e-12))


def estimate_unexplained_variance(validation: Validation, weight_variance: float) -> float:
    """Estimate the variance of the true q among configurations with equal features.

    ``weight_variance`` is the part of ``validation``'s relative squared error that the uncertainty
    of the weights accounts for. The result is 0 unless the rest exceeds its own error.
    """
    relative_error = validation.relative_squared_error
    excess = relative_error.value - weight_variance
    if not excess > relative_error.error:
        return 0.0
    p = validation.probabilities[:: -(-len(validation.rows) // 1000)]

    def compute_mismatch(correlation: float) -> float:
        return compute_outcome_covariance(p, correlation).sum() / (p * (1 - p)).sum() - excess

    correlation = _MAX_LATENT_CORRELATION
    if compute_mismatch(correlation) > 0:
        correlation = optimize.brentq(compute_mismatch, -0.01, correlation, xtol=1e-4)
    return (
        max(correlation, 0.0) / (1 - correlation) / likelihood.PROBIT_SLOPES[validation.link] ** 2
    )


def compute_q_scale(unexplained_variance: float, link: str) -> float:
    """Compute the ratio of the median true q to the predicted q.

    The prediction is the mean committor, which unexplained variation moves toward ½.
    """
    return float(np.sqrt(1 + unexplained_variance * likelihood.PROBIT_SLOPES[link] ** 2))
