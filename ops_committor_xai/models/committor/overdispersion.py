"""Separation of the error of a prediction from the sampling noise of the shots.

The residuals of two independent shots from one configuration have only the prediction error in
common, so their product is an unbiased estimate of its square. The mean over all such products
of N shots is (p - p̂)² - p̂(1 - p̂) / (N - 1). The two segments of a two-way shot are correlated,
so their product is accumulated separately.
"""

from __future__ import annotations

import numpy as np

from ops_committor_xai.utils.uncertainty import Estimate, estimate_ratio


class Overdispersion:
    """The dispersion of each row's shots about the predicted probabilities ``p``.

    With more than two states, a squared error is half the sum over the states.

    Attributes
    ----------
    is_repeated : ndarray of bool
        Whether each row has two or more independent shots.
    squared_error : ndarray
        Unbiased estimate of the squared error in those rows, and 0 in the others.
    variance : ndarray
        Variance of one shot, p(1 - p).
    """

    def __init__(self, counts: np.ndarray, pairs: np.ndarray, p: np.ndarray) -> None:
        self._shots, self._n_pairs = counts.sum(axis=1), pairs.sum(axis=(1, 2))
        shots, p_squared = self._shots, (p * p).sum(axis=1)
        self.variance = (1 - p_squared) / 2
        paired_counts = np.einsum("nij->ni", pairs) + np.einsum("nij->nj", pairs)
        n_concordant = np.trace(pairs, axis1=1, axis2=2)
        self._pair_products = (
            n_concordant - (paired_counts * p).sum(axis=1) + self._n_pairs * p_squared
        ) / 2
        all_products = ((counts - shots[:, None] * p) ** 2).sum(axis=1) / 2
        self_products = (shots - 2 * (counts * p).sum(axis=1) + shots * p_squared) / 2
        self.is_repeated = shots - self._n_pairs > 1.5
        self._n_products = self.is_repeated * (shots * (shots - 1) - 2 * self._n_pairs)
        products = all_products - self_products - 2 * self._pair_products
        self.squared_error = self.is_repeated * products / np.maximum(self._n_products, 1)

    def compute_sampling_variance(self, squared_error: float) -> np.ndarray:
        """Compute the variance of each repeated row's `squared_error`, given its expected value."""
        noise = 2 * self.variance**2 / np.maximum(self._n_products, 1)
        return noise + 4 * squared_error * self.variance / self._shots + 2 * squared_error**2

    @property
    def unexplained(self) -> Estimate:
        """ρ, the mean squared error as a fraction of the variance of one shot."""
        if self.is_repeated.sum() < 10:
            return Estimate(0.0, np.inf)
        weight = self._n_products / np.maximum(self._shots, 1)
        return estimate_ratio(weight * self.squared_error, weight * (self.variance + 1e-9))

    @property
    def pair_correlation(self) -> float:
        """The correlation between the segments of two-way shots, shrunk toward 0 for few pairs."""
        correlation = self._pair_products.sum() / (self._n_pairs @ self.variance + 2)
        return float(np.clip(correlation, -1, 1))

    def compute_row_weights(self) -> np.ndarray:
        """Compute each row's likelihood weight, relative to independent shots of an exact model.

        If the features omit part of the committor, each additional shot from a configuration adds
        less information. An anticorrelated pair has more information than two independent shots.
        """
        rho = self.unexplained
        covariance = np.clip(rho.value - rho.error, 0, 1) * self._n_products
        covariance += 2 * self._n_pairs * max(self.pair_correlation, -0.6)
        return 1 / (1 + covariance / np.maximum(self._shots, 1e-9))
