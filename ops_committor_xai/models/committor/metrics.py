"""Metrics of how well a reaction coordinate predicts held-out shots."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special, stats

from ops_committor_xai.data.committor_data import CommittorData, Pairing
from ops_committor_xai.models.committor import histogram, likelihood
from ops_committor_xai.models.committor.latent import estimate_pair_covariance
from ops_committor_xai.models.committor.overdispersion import Overdispersion
from ops_committor_xai.utils.block_series import estimate_series_ratio
from ops_committor_xai.utils.uncertainty import Z_95, Estimate, estimate_ratio, sum_by_label

MAX_GOOD_ERROR = 0.10
MAX_UNCOMMITTED_FRACTION = 0.05
# A configuration is near the barrier if no state's predicted committor exceeds this.
_MAX_BARRIER_PROBABILITY = 0.8
_MIN_REPEATED_ROWS = 20


@dataclass(frozen=True, eq=False, repr=False)
class HeldOutMetrics:
    """Held-out predictions and their metrics. `Validation` documents the fields."""

    rows: np.ndarray
    outputs: np.ndarray
    counts: np.ndarray
    pairs: np.ndarray
    blocks: np.ndarray
    state_names: tuple[str, ...]
    link: str = "tanh"
    name: str = "model"
    of_training_data: bool = False
    pairing: np.ndarray | None = None
    uncommitted_fraction: float = 0.0
    misclassified_fraction: float = 0.0

    @classmethod
    def from_outputs(
        cls, data: CommittorData, rows: np.ndarray, outputs: np.ndarray, link: str = "tanh"
    ) -> Self:
        """Create a validation from held-out predictions.

        Parameters
        ----------
        data : CommittorData
            Shot outcomes.
        rows : ndarray of int, shape (n_rows,)
            Indices of the predicted rows of ``data``.
        outputs : ndarray, shape (n_rows, n_outputs)
            Predicted q, or the logits for more than two states.
        link : {"tanh", "erfc"}
            Link function from q to the committor.

        Returns
        -------
        Validation
            The predictions with the outcomes of ``rows``, less those rows that have none.
        """
        uncommitted, counts = data.uncommitted[rows], data.counts[rows]
        totals = uncommitted + counts.sum(axis=1)
        is_barrier = is_near_barrier(likelihood.compute_probabilities(outputs, link))
        fraction = max(
            float(uncommitted[subset].sum() / max(totals[subset].sum(), _MIN_REPEATED_ROWS))
            for subset in (is_barrier, np.s_[:])
        )
        has_shots = counts.any(axis=1)
        rows = rows[has_shots]
        return cls(
            rows,
            outputs[has_shots],
            counts[has_shots],
            data.pairs[rows],
            np.unique(data.blocks[rows], return_inverse=True)[1],
            data.state_names,
            link,
            pairing=data.pairing[rows] if data.pairing[rows].any() else None,
            uncommitted_fraction=fraction,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields by name.

        Returns
        -------
        dict
            Keyword arguments of the constructor.
        """
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def select_rows(self, rows: np.ndarray) -> Self:
        """Restrict the validation to a subset of its rows.

        Parameters
        ----------
        rows : ndarray of int
            Row indices in the data. Those without a prediction are ignored.

        Returns
        -------
        Validation
            A copy with only those rows.
        """
        is_selected = np.isin(self.rows, rows)
        arrays: dict[str, Any] = {
            name: value[is_selected]
            for name, value in self.to_dict().items()
            if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The predicted probability of each state, with shape (n_rows, n_states)."""
        return likelihood.compute_probabilities(self.outputs, self.link)

    @property
    def q(self) -> np.ndarray:
        """The predicted q. With more than two states, that of the last one against the rest."""
        return likelihood.compute_q(self.outputs)[:, -1]

    @cached_property
    def shots(self) -> np.ndarray:
        """The number of shots of each row."""
        return self.counts.sum(axis=1)

    @cached_property
    def row_losses(self) -> np.ndarray:
        """The negative log-likelihood of each row's shots."""
        log_p = likelihood.compute_log_probabilities(self.outputs, self.link)
        return -(self.counts * log_p).sum(axis=1)

    @cached_property
    def loss(self) -> Estimate:
        """The held-out log loss per shot."""
        return estimate_series_ratio(self.row_losses, self.shots, self.blocks)

    @property
    def constant_loss(self) -> float:
        """The log loss per shot of the best constant prediction."""
        return float(self._constant_losses.sum() / self.shots.sum())

    @cached_property
    def gain(self) -> Estimate:
        """`constant_loss` minus `loss`."""
        gains = self._constant_losses - self.row_losses
        return estimate_series_ratio(gains, self.shots, self.blocks)

    @cached_property
    def has_signal(self) -> bool:
        """Whether `gain` is statistically significant. If not, feature rankings are noise."""
        gains = self._constant_losses - self.row_losses
        design_effect = compute_design_effect(self.counts, self.probabilities, self.blocks)
        return self.gain.value > 1e-4 and is_significant(
            gains, self.shots, self.blocks, design_effect
        )

    @property
    def is_censored(self) -> bool:
        """Whether over 5% of the shots entered no state, so that `error` cannot be measured."""
        return self.uncommitted_fraction > MAX_UNCOMMITTED_FRACTION

    @property
    def has_undeclared_pairs(self) -> bool:
        """Whether shots that are not declared as paired have the counts of two-way shots."""
        return bool(self._pair_bias[self.pairing == Pairing.UNDECLARED].any())

    @cached_property
    def error(self) -> Estimate | None:
        """The RMS error in the committor over all configurations, with shot noise removed.

        It is None unless at least 20 configurations have two or more independent shots.
        """
        return self._estimate_rms_error(self._is_repeated, np.ones(len(self.rows)))

    @cached_property
    def barrier_error(self) -> Estimate | None:
        """Like `error`, over the configurations with a predicted committor from 0.2 to 0.8.

        With more than two states, these are the configurations where none exceeds 0.8. Rows are
        weighted by the precision of their shots.
        """
        variances = self._dispersion.compute_sampling_variance(MAX_GOOD_ERROR**2)
        is_used = self._is_repeated & is_near_barrier(self.probabilities)
        return self._estimate_rms_error(is_used, 1 / variances)

    @cached_property
    def relative_squared_error(self) -> Estimate:
        """The mean squared error in the committor, as a fraction of the variance of one shot.

        Without repeated shots, it is only the part that the rows of one block have in common.
        """
        variance = self._dispersion.variance
        if self._is_repeated.sum() >= _MIN_REPEATED_ROWS:
            weights = self._is_repeated * np.minimum(self.shots - 1, 20)
            return estimate_ratio(weights * self._squared_errors, weights * variance, self.blocks)
        residuals = self.counts - self.shots[:, None] * self.probabilities
        products, norms = (
            (sum_by_label(values, self.blocks) ** 2 - sum_by_label(values**2, self.blocks)).sum(1)
            for values in (residuals / 2**0.5, (self.shots * np.sqrt(variance))[:, None])
        )
        return estimate_ratio(products, norms) if norms.sum() > 1 else Estimate(0.0, np.inf)

    @cached_property
    def noise_floor(self) -> float | None:
        """The estimated log loss per shot of the exact committor, or None if `error` is None.

        The true committors are modeled as a beta (Dirichlet) distribution about the predictions.
        The repeated shots determine its variance, and its expected entropy has a closed form.
        """
        if self.error is None:
            return None
        p = self.probabilities
        concentration = 1 / np.clip(self.relative_squared_error.value, 1e-6, 0.99) - 1
        true_entropy = special.digamma(concentration + 1)
        true_entropy -= (p * special.digamma(concentration * p + 1)).sum(axis=1)
        excess = np.average(special.entr(p).sum(axis=1) - true_entropy, weights=self.shots)
        return float(max(self.loss.value - excess, 0))

    @cached_property
    def calibration(self) -> pd.DataFrame:
        """Ten bins of the ``predicted`` committor, with the ``observed`` one and its ``error``.

        With more than two states, the predictions for all of them are pooled.
        """
        state_columns = np.s_[:, 1:] if len(self.state_names) == 2 else np.s_[:, :]
        p, counts = self.probabilities[state_columns], self.counts[state_columns]
        return self._tabulate_bins(np.minimum((10 * p).astype(int), 9), p, counts).drop(columns="q")

    @cached_property
    def profile(self) -> pd.DataFrame:
        """Like ``calibration`` for the last state, but in bins of ``q`` with equally many rows."""
        n_bins = int(np.clip(np.sqrt(self.shots.sum()) / 3, 3, min(15, len(self.rows))))
        edges = np.quantile(self.q, np.linspace(0, 1, n_bins + 1)[1:-1])
        bins = np.searchsorted(edges, self.q)[:, None]
        return self._tabulate_bins(bins, self.probabilities[:, -1:], self.counts[:, -1:])

    @property
    def calibration_error(self) -> float:
        """The RMS difference between ``predicted`` and ``observed`` in `calibration`.

        Shot noise is subtracted. The value is 0 if the differences are not significant.
        """
        table = self.calibration
        squared_differences = (table["observed"] - table["predicted"]) ** 2
        noise = table["predicted"] * (1 - table["predicted"]) / table["shots"]
        noise = np.maximum(table["error"] ** 2, noise) + 1e-12
        if stats.chi2.sf((squared_differences / noise).sum(), len(table)) > 0.01:
            return 0.0
        excess = squared_differences - noise
        return float(np.sqrt(max(np.average(excess, weights=table["shots"]), 0)))

    @cached_property
    def histogram(self) -> histogram.HistogramTest | None:
        """The histogram test. None unless ten configurations near q = 0 have ten shots each."""
        if self.is_censored:
            return None
        return histogram.compute_histogram_test(
            self.q, self.probabilities[:, -1], self.counts, self.pairs
        )

    @cached_property
    def _dispersion(self) -> Overdispersion:
        return Overdispersion(self.counts, self.pairs, self.probabilities)

    @cached_property
    def _has_unmatched_shots(self) -> np.ndarray:
        """Whether each row may have pairs that ``pairs`` does not count."""
        return np.zeros(len(self.rows), bool) if self.pairing is None else self.pairing > 0

    @cached_property
    def _is_repeated(self) -> np.ndarray:
        """Whether each row has shots that are independent, even if undeclared ones are paired."""
        pair_counts = self.pairs.sum(axis=(1, 2)) + self._has_unmatched_shots * (self.shots // 2)
        is_repeated = self.shots - pair_counts > 1.5
        if is_repeated.mean() < 2 / 3:
            # TPS tends to reuse a frame whose pair was rejected, so those rows are a biased sample.
            is_repeated &= (pair_counts == 0) | (self.shots - pair_counts >= 4)
        return is_repeated

    @cached_property
    def _pair_bias(self) -> np.ndarray:
        """The bias of each row's squared error if its unmatched pairs count as independent."""
        bias = np.zeros(len(self.rows))
        for pairing in (Pairing.UNDECLARED, Pairing.UNMATCHED):
            if (rows := self._is_repeated & (self.pairing == pairing)).any():
                shots = self.shots[rows]
                covariance = estimate_pair_covariance(
                    self.counts[rows], self.probabilities[rows], pairing == Pairing.UNMATCHED
                )
                bias[rows] = covariance * 2 * (shots // 2) / (shots * (shots - 1))
        return bias

    @cached_property
    def _squared_errors(self) -> np.ndarray:
        return self._dispersion.squared_error - self._pair_bias

    def _estimate_rms_error(self, is_used: np.ndarray, weights: np.ndarray) -> Estimate | None:
        if is_used.sum() < _MIN_REPEATED_ROWS or self.is_censored:
            return None
        weights = weights[is_used] / weights[is_used].sum()
        mean_square = estimate_series_ratio(
            weights * self._squared_errors[is_used], weights, self.blocks[is_used]
        )
        square = max(mean_square.value, 0)
        # A few shots often agree by chance, so their noise is a lower bound on the error bar.
        variance = weights**2 @ self._dispersion.compute_sampling_variance(square)[is_used]
        margin = min(max(mean_square.error, np.sqrt(variance)), 1)
        value, shifted, low, high = np.sqrt(
            np.clip(square + margin * np.array([0, 1, -Z_95, Z_95]), 0, 1)
        ).tolist()
        return Estimate(value, shifted - value, (low, high))

    @cached_property
    def _constant_losses(self) -> np.ndarray:
        return likelihood.compute_row_losses(
            self.counts, self.counts.sum(axis=0) / self.shots.sum()
        )

    def _tabulate_bins(self, bins: np.ndarray, p: np.ndarray, counts: np.ndarray) -> pd.DataFrame:
        table, q = [], self.q
        for in_bin in (bins == index for index in np.unique(bins)):
            shots = self.shots * in_bin.sum(axis=1)
            total = shots.sum()
            observed = estimate_ratio((counts * in_bin).sum(axis=1), shots, self.blocks)
            predicted = self.shots @ (p * in_bin).sum(axis=1) / total
            # The empirical error is 0 if all shots of a bin agree, so it needs a lower bound.
            error = max(observed.error, np.sqrt(predicted * abs(1 - predicted) / total / 2))
            table.append((q @ shots / total, predicted, observed.value, error, total))
        return pd.DataFrame(table, columns=["q", "predicted", "observed", "error", "shots"])


def compute_design_effect(counts: np.ndarray, p: np.ndarray, blocks: np.ndarray) -> float:
    """Compute the factor, at least 1, by which residuals that a block shares raise a variance."""
    residuals = counts - counts.sum(axis=1, keepdims=True) * p
    block_squares = np.square(sum_by_label(residuals, blocks)).sum()
    return max(float(block_squares / (np.square(residuals).sum() + 1e-12)), 1.0)


def is_significant(
    gains: np.ndarray, shots: np.ndarray, blocks: np.ndarray, design_effect: float
) -> bool:
    """Test whether the mean of the rows' held-out ``gains`` in log-likelihood is positive.

    Without an effect, a held-out gain is negative on average, so the test is conservative. A few
    blocks give an imprecise error. So a gain also counts if it exceeds five errors of independent
    rows, scaled by the ``design_effect`` of the residuals.
    """
    by_row = estimate_ratio(gains, shots)
    if by_row.value > 5 * by_row.error * np.sqrt(design_effect):
        return True
    return by_row.value > Z_95 * estimate_ratio(gains, shots, blocks).error


def is_near_barrier(p: np.ndarray) -> np.ndarray:
    """Return whether no state's probability exceeds 0.8, for each row of ``p``."""
    return p.max(axis=1) <= _MAX_BARRIER_PROBABILITY
