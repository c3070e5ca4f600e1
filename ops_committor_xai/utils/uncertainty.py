"""Estimates with error bars, for independent blocks and for correlated series.

Every error is scaled so that ``value ± 1.96 error`` is a 95% interval. It equals the standard error
when there are many independent samples, and is larger when the standard error is itself uncertain.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

Z_95 = 1.959963984540054
"""Half-width of a 95% interval, in errors."""

N_FREQUENCIES = 32
"""Number of cosine coefficients from which the error of a series is inferred."""

_AMPLITUDE = 0.05
# The grid of two-component spectra: the length of the data in correlation times of the slow
# component, and the ratio of its contribution to the variance of the mean to the white one's.
_RELATIVE_LENGTHS = 2.0 ** np.arange(0.5, 9)
_VARIANCE_RATIOS = np.array([0, 1, 3, 10, 30, 100, 1e3, 1e4])
_FROZEN_LENGTH = 1e-2
_LIMIT_PRIOR_ODDS = 6.0
"""Prior weight of a grid point with no slow component, or a frozen one, relative to the others."""
_BISECTION_STEPS = 14


@dataclass(frozen=True)
class Estimate:
    """A number with its error bar.

    Attributes
    ----------
    value : float
        The estimate.
    error : float
        The standard error, enlarged where few independent samples determine it.
    bounds : pair of float, optional
        An asymmetric 95% interval, which `interval` then returns.
    """

    value: float
    error: float
    bounds: tuple[float, float] | None = None

    @classmethod
    def from_log(cls, log_value: float, log_error: float) -> Estimate:
        """Create the estimate of a positive quantity, such as a rate, from that of its logarithm.

        Parameters
        ----------
        log_value, log_error : float
            The natural logarithm, and its error.

        Returns
        -------
        Estimate
            The value, with an interval that is symmetric in the logarithm.
        """
        with np.errstate(over="ignore"):
            value, low, high = np.exp([log_value, *make_estimate(log_value, log_error).interval])
        return cls(
            float(value), make_estimate(value, value * log_error).error, (float(low), float(high))
        )

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval, by default ``value ± 1.96 error``."""
        return self.bounds or (self.value - Z_95 * self.error, self.value + Z_95 * self.error)

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec or '.3f'}} ± {self.error:{spec or '.3f'}}"

    def __repr__(self) -> str:
        return format(self)


def make_estimate(value: ArrayLike, error: ArrayLike) -> Estimate:
    """Create an `Estimate` from scalar arrays. An undetermined (NaN) error becomes infinite."""
    return Estimate(
        np.asarray(value, float).item(), np.where(np.isnan(error), np.inf, error).item()
    )


def compute_student_factor(dof: float) -> float:
    """Compute the factor from a standard error with ``dof`` degrees of freedom to an error."""
    return float(special.stdtrit(max(dof, 1), 0.975)) / Z_95


def compute_fraction_error(fraction: ArrayLike, count: ArrayLike) -> np.ndarray:
    """Compute the error of a fraction of ``count`` trials, to both ends of Wilson's interval."""
    p, n = np.asarray(fraction), np.asarray(count)
    reach = Z_95 * np.abs(0.5 - p) + np.sqrt(n * p * (1 - p) + Z_95**2 / 4)
    return reach / (n + Z_95**2)


def compute_block_mean(
    values: np.ndarray, blocks: np.ndarray | None = None, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Compute Σ values / Σ weights over the first axis, and its error between independent blocks.

    By default, each row is a block with weight 1. The error of a single block is NaN.
    """
    weights = np.ones(len(values)) if weights is None else weights
    mean, influences = _compute_influences(values, weights)
    if blocks is not None:
        influences, weights = sum_by_label(influences, blocks), sum_by_label(weights, blocks)
    fractions = np.abs(weights) / np.abs(weights).sum()
    if np.count_nonzero(fractions) < 2:
        return mean, np.full(np.shape(mean), np.nan)
    # A heavy block attracts the mean, which shrinks its own residual (Bell and McCaffrey).
    variance = np.tensordot(1 / np.maximum(1 - fractions, 1e-12), np.square(influences), 1)
    return mean, np.sqrt(variance) * compute_student_factor(1 / (fractions @ fractions) - 1)


def estimate_ratio(
    numerators: np.ndarray, denominators: np.ndarray, blocks: np.ndarray | None = None
) -> Estimate:
    """Estimate Σ numerators / Σ denominators from independent blocks."""
    return make_estimate(*compute_block_mean(numerators, blocks, denominators))


def compute_jackknife_error(leave_one_out: np.ndarray, n_blocks: int | None = None) -> np.ndarray:
    """Compute the error from estimates that each omit one independent block, along the first axis.

    ``n_blocks`` defaults to the number of estimates. Fewer than two estimates give NaN.
    """
    if len(leave_one_out) < 2:
        return np.full(leave_one_out.shape[1:], np.nan)
    standard_error = leave_one_out.std(axis=0) * np.sqrt((n_blocks or len(leave_one_out)) - 1)
    return standard_error * compute_student_factor(len(leave_one_out) - 1)


def compute_series_mean(
    values: np.ndarray, chains: np.ndarray | None = None, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Compute Σ values / Σ weights over the first axis, and its error for correlated rows.

    The rows of each chain are in sampling order. See `compute_series_error`.
    """
    weights = np.ones(len(values)) if weights is None else weights
    mean, influences = _compute_influences(values, weights)
    return mean, compute_series_error(influences, chains, weights)


def compute_series_error(
    influences: np.ndarray, chains: np.ndarray | None = None, weights: np.ndarray | None = None
) -> np.ndarray:
    """Compute the error of an estimate from the influence of each row of a correlated series.

    The variance of a mean is the spectrum at zero frequency. It is extrapolated from the lowest
    cosine coefficients of each chain and from the differences between chains, with a white and an
    exponentially correlated component. The interval is averaged over the posterior of their ratio
    and of the correlation time, so it widens when the series is only a few such times long.

    Parameters
    ----------
    influences : ndarray, shape (n_rows, ...)
        Contribution of each row to the deviation of the estimate: (x − mean) / n for a mean, or
        the estimate minus its value without that row. Rows may be consecutive blocks of samples.
    chains : ndarray, shape (n_rows,), optional
        Labels of independent runs of the same process. By default there is one.
    weights : ndarray, shape (n_rows,), optional
        Duration of each row, by default 1. Rows of weight 0 are ignored.

    Returns
    -------
    ndarray, shape (...)
        The error, or NaN for a single row.
    """
    weights = np.ones(len(influences)) if weights is None else np.asarray(weights, float)
    chains = np.zeros(len(influences)) if chains is None else np.asarray(chains)
    shape, has_weight = influences.shape[1:], weights > 0
    influences = influences.reshape(len(influences), -1)[has_weight]
    weights, chains = weights[has_weight] / weights.sum(), chains[has_weight]
    fractions, sums = sum_by_label(weights, chains), sum_by_label(influences, chains)
    coefficients, chain_fractions = [np.empty((0, influences.shape[1]))], []
    orders: list[int] = []
    for index in np.flatnonzero(fractions * N_FREQUENCIES >= 1):
        rows, fraction = chains == np.unique(chains)[index], fractions[index]
        durations = weights[rows] / fraction
        count = min(round(fraction * N_FREQUENCIES), round(1 / (durations @ durations)) - 1)
        cosines = _compute_cosines(np.cumsum(durations) - durations / 2, count)
        centered = influences[rows] - np.outer(durations, sums[index])
        coefficients.append(cosines @ centered / np.sqrt(fraction))
        orders += range(1, count + 1)
        chain_fractions += [fraction] * count
    return _extrapolate_error(
        np.concatenate(coefficients), np.array(orders), np.array(chain_fractions), sums, fractions
    ).reshape(shape)


def make_perturbations(times: np.ndarray, count: int = N_FREQUENCIES) -> np.ndarray:
    """Make sample multiplicities, shape (count, n_samples), for `compute_perturbation_error`.

    ``times`` is each sample's position within its own run, from 0 to 1. The runs may be different
    ensembles, such as umbrella windows, and may exchange replicas. ``count`` must be less than the
    number of samples of a typical run.
    """
    return 1 + _AMPLITUDE * _compute_cosines(times, count)


def compute_perturbation_error(replicates: np.ndarray) -> np.ndarray:
    """Compute the error of ``replicates[0]``, any smooth function of weighted, correlated samples.

    ``replicates[1:]`` are its values with the multiplicities of `make_perturbations`. Their
    deviations are the cosine coefficients of the influences of `compute_series_error`.
    """
    with np.errstate(invalid="ignore"):
        coefficients = (replicates[1:] - replicates[0]).reshape(len(replicates) - 1, -1)
    orders, sums = np.arange(1, len(replicates)), np.zeros((1, coefficients.shape[1]))
    return _extrapolate_error(
        coefficients / _AMPLITUDE, orders, np.ones(len(orders)), sums, np.ones(1)
    ).reshape(replicates.shape[1:])


def summarize_perturbations(replicates: np.ndarray) -> Estimate:
    """Return ``replicates[0]``, with the error of `compute_perturbation_error`."""
    return make_estimate(replicates[0], compute_perturbation_error(replicates))


def _compute_influences(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = values.sum(axis=0) / weights.sum()
    return mean, (values - np.multiply.outer(weights, mean)) / weights.sum()


def sum_by_label(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Sum the rows of ``values`` that share a label, in ascending order of the labels."""
    order = np.argsort(labels, kind="stable")
    return np.add.reduceat(values[order], np.unique(labels[order], return_index=True)[1])


def _compute_cosines(times: np.ndarray, count: int) -> np.ndarray:
    return np.sqrt(2) * np.cos(np.pi * np.outer(np.arange(1, count + 1), times))


def _compute_slow_variances(lengths: np.ndarray, orders: np.ndarray | int) -> np.ndarray:
    """Compute the variance of a cosine coefficient of an Ornstein-Uhlenbeck process.

    ``lengths`` is in correlation times, order 0 is the mean, and the limit of long series is 1.
    """
    lorentzian = lengths**2 / (lengths**2 + (np.pi * orders) ** 2)
    boundary = (1 - (-1.0) ** orders * np.exp(-lengths)) / lengths
    return lorentzian - np.where(orders, 2, 1) * boundary * lorentzian**2


def _extrapolate_error(
    coefficients: np.ndarray,
    orders: np.ndarray,
    chain_fractions: np.ndarray,
    sums: np.ndarray,
    fractions: np.ndarray,
) -> np.ndarray:
    """Infer the error of each column from its cosine coefficients and its sum over each chain.

    ``orders`` and ``chain_fractions`` describe the coefficients, and ``fractions`` the chains.
    """
    if (dof := len(coefficients) + len(sums) - 1) < 1:
        return np.full(sums.shape[1], np.nan)
    # Only a comparison of chains can reveal a motion that is frozen within each.
    relative_lengths = np.append(_RELATIVE_LENGTHS, [_FROZEN_LENGTH] * (len(sums) > 1))
    lengths, ratios = (
        grid.reshape(-1, 1) for grid in np.meshgrid(relative_lengths, _VARIANCE_RATIOS)
    )
    log_prior = np.log(_LIMIT_PRIOR_ODDS) * ((ratios == 0) | (lengths == _FROZEN_LENGTH))
    slow_means = _compute_slow_variances(lengths * fractions, 0)
    ratios = ratios / (slow_means @ fractions)[:, None]
    variances = 1 + ratios * _compute_slow_variances(lengths * chain_fractions, orders)
    precisions = fractions / (1 + ratios * slow_means)

    # The restricted likelihood, with the mean and the overall scale integrated out.
    means, total_precision = sums / fractions[:, None], precisions.sum(axis=1, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        squares = (1 / variances) @ coefficients**2 + precisions @ means**2
        squares = np.maximum(squares - (precisions @ means) ** 2 / total_precision, 1e-300)
        log_determinant = np.log(variances).sum(axis=1) - np.log(precisions).sum(axis=1)
        log_likelihood = -(log_determinant[:, None] + np.log(total_precision)) / 2
        posterior = special.softmax(log_prior + log_likelihood - dof / 2 * np.log(squares), axis=0)
        errors = np.sqrt(squares / dof * (fractions**2 / precisions).sum(axis=1, keepdims=True))
        errors *= compute_student_factor(dof)
        low, high = errors.min(axis=0), errors.max(axis=0)
        for _ in range(_BISECTION_STEPS):
            middle = np.sqrt(low) * np.sqrt(high)
            is_too_small = (posterior * special.ndtr(-Z_95 * middle / errors)).sum(axis=0) > 0.025
            low, high = np.where(is_too_small, middle, low), np.where(is_too_small, high, middle)
    return np.where(high < 1e-140, 0.0, high)
