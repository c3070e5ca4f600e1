"""The correction for shots that reach the length cap, and the bounds that they leave.

A fit to the committed shots favors the state that is reached faster. If a shot toward state s is
capped with odds k_s, the logit of s is too low by ln(1 + k_s).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize
from torch import nn

from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.models.committor import likelihood
from ops_committor_xai.models.networks import Sum, build_linear_layer

_MAX_BINS = 8
_MIN_SHOTS_PER_BIN = 100
# Below this fraction, uncommitted shots move no committor by more than its usual error bar.
_MIN_CORRECTED_FRACTION = 0.01
_RIDGE = 0.02


@dataclass(frozen=True, eq=False)
class Censoring:
    """The shots that entered no state, in relation to a fit to the committed ones.

    Attributes
    ----------
    knots, fractions : ndarray, shape (n_states, n_bins)
        Mean fitted committor in each bin, and its fraction of uncommitted shots.
    offsets : ndarray, shape (n_outputs,)
        The correction that is added to the outputs of the fit.
    """

    knots: np.ndarray
    fractions: np.ndarray
    offsets: np.ndarray

    @classmethod
    def fit(
        cls, data: CommittorData, rows: np.ndarray, outputs: np.ndarray, link: str
    ) -> Censoring:
        """Fit ``rows`` of ``data``, for which the uncorrected fit gives ``outputs``."""
        p = likelihood.compute_probabilities(outputs, link)
        uncommitted, counts = data.uncommitted[rows], data.counts[rows]
        totals = uncommitted + counts.sum(axis=1)
        bin_count = int(np.clip(totals.sum() / _MIN_SHOTS_PER_BIN, 1, min(_MAX_BINS, len(rows))))
        knots, fractions = np.empty((2, p.shape[1], bin_count))
        for state, column in enumerate(p.T):
            for index, members in enumerate(np.array_split(np.argsort(column), bin_count)):
                knots[state, index] = column[members].mean()
                fractions[state, index] = uncommitted[members].sum() / totals[members].sum()
        offsets = np.zeros(p.shape[1])
        if uncommitted.sum() > _MIN_CORRECTED_FRACTION * totals.sum():
            offsets = np.log1p(_estimate_cap_odds(counts, uncommitted, p))
        if outputs.shape[1] == 1:
            offsets = (
                np.diff(offsets)
                / 2
                * likelihood.PROBIT_SLOPES["tanh"]
                / likelihood.PROBIT_SLOPES[link]
            )
        return cls(knots, fractions, offsets)

    def correct_network(self, network: nn.Module, input_count: int) -> nn.Module:
        """Return ``network`` with the ``offsets`` added to its outputs."""
        if not self.offsets.any():
            return network
        constant = build_linear_layer(np.zeros((len(self.offsets), input_count)), self.offsets)
        # A custom module may return q without its output axis.
        if network(torch.zeros(2, input_count)).ndim == 1:
            network = nn.Sequential(network, nn.Unflatten(0, (-1, 1)))
        return Sum(network, nn.Sequential(constant))

    def widen_bounds(self, bounds: np.ndarray, p: np.ndarray) -> np.ndarray:
        """Allow for any outcome of the uncommitted shots in ``bounds`` (2, n_rows, n_outputs).

        ``bounds`` and ``p`` are those of the uncorrected fit, for the last ``n_outputs`` states.
        """
        fraction = np.transpose(
            [np.interp(p[:, s], self.knots[s], self.fractions[s]) for s in range(-p.shape[1], 0)]
        )
        return bounds * (1 - fraction) + [0 * fraction, fraction]


def _estimate_cap_odds(counts: np.ndarray, uncommitted: np.ndarray, p: np.ndarray) -> np.ndarray:
    """Estimate the number of uncommitted shots per committed one, for each state."""
    # Solve E[uncommitted] = counts · odds, with the predictions as instrumental variables.
    # The ridge selects equal odds, which is no correction, where the predictions hardly vary.
    ridge = _RIDGE * counts.sum() * (np.eye(p.shape[1]) - 1 / p.shape[1])
    return optimize.nnls(
        np.vstack([p.T @ counts, ridge]), np.append(p.T @ uncommitted, np.zeros(len(ridge)))
    )[0]
