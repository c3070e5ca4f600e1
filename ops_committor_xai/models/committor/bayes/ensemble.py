"""Fitting of an ensemble of posteriors, and its conversion to torch networks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.models.committor.bayes.linear import fit_ridge, fit_sparse
from ops_committor_xai.models.committor.bayes.nonlinear import adapt_networks, grow_network
from ops_committor_xai.models.committor.bayes.parameters import NetworkParameters
from ops_committor_xai.models.committor.bayes.posterior import MAX_SAMPLE_ROWS, Posterior, Problem
from ops_committor_xai.models.networks import Sum, build_linear_layer
from ops_committor_xai.models.scaling import Scaler

type InitialFit = tuple[Scaler, NetworkParameters]
N_MEMBERS = 32
# Minimum gain in log-evidence for warping the inputs, since unwarped inputs extrapolate better.
_WARP_MARGIN = 5.0
_DIFFERENCE_STEP = 0.004


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Posteriors that were fitted to the same data from different starts, and their scaler."""

    scaler: Scaler
    fits: tuple[Posterior, ...]

    @property
    def parameter_sets(self) -> tuple[NetworkParameters, ...]:
        """The maximum a posteriori parameters of each fit."""
        return tuple(fit.parameters for fit in self.fits)

    def build_network(self) -> nn.Module:
        """Build the network that averages the fits."""
        return self._build_weighted_sum(
            [(parameters, 1 / len(self.fits)) for parameters in self.parameter_sets]
        )

    def draw_members(self, generator: np.random.Generator) -> list[nn.Module]:
        """Draw networks from the posterior.

        The Laplace approximation holds for the function linearized in its weights, so a draw is
        f(w) + [f(w + εδ) - f(w)] / ε. That is again a network, with twice the hidden units.
        """
        members = []
        for fit in self.fits:
            parameters, step = fit.parameters, _DIFFERENCE_STEP
            for deviation in fit.draw_samples(-(-N_MEMBERS // len(self.fits)), generator):
                perturbed = parameters.with_weights(parameters.weights + step * deviation)
                members.append(
                    self._build_weighted_sum([(parameters, 1 - 1 / step), (perturbed, 1 / step)])
                )
        return members

    def _build_weighted_sum(self, terms: list[tuple[NetworkParameters, float]]) -> nn.Module:
        """Build the network that computes the sum of (parameters, coefficient) ``terms``."""
        basis = self.fits[0].problem.basis
        slopes = np.sum([factor * parameters.slopes for parameters, factor in terms], axis=0)
        intercept = np.sum([factor * parameters.outer[0] for parameters, factor in terms], axis=0)
        linear = build_linear_layer((slopes @ basis).T, intercept @ basis)
        readout = (
            np.vstack([factor * term.outer[term.hidden_rows] for term, factor in terms]) @ basis
        )
        if not len(readout):
            return nn.Sequential(linear)
        inner = np.vstack([parameters.hidden_weights for parameters, _ in terms])
        layers = (
            build_linear_layer(inner[:, 1:], inner[:, 0]),
            nn.Tanh(),
            build_linear_layer(readout.T, 0 * readout[0]),
        )
        return Sum(linear, nn.Sequential(*layers))


def fit_default(
    data: CommittorData, rows: np.ndarray, link: str, generator: np.random.Generator
) -> Ensemble:
    """Fit ``rows`` with unwarped and with warped inputs, and select by evidence."""
    sample_rows = _subsample_rows(rows)
    scaler, warp_scaler = (
        Scaler.fit(data.x[sample_rows], data.columns, warp=warp) for warp in (False, True)
    )
    fit = grow_network(fit_sparse(_build_problem(data, sample_rows, scaler, link)), generator)
    if warp_scaler.warped.any():
        warped_fit = grow_network(
            fit_sparse(_build_problem(data, sample_rows, warp_scaler, link)), generator
        )
        equally_weighted = replace(warped_fit.problem, weight=fit.problem.weight)
        if (
            Posterior(equally_weighted, warped_fit.parameters).log_evidence
            > fit.log_evidence + _WARP_MARGIN
        ):
            scaler, fit = warp_scaler, warped_fit
    if len(sample_rows) < len(rows):
        return refit_default(data, rows, link, [(scaler, fit.parameters)], generator)
    return Ensemble(scaler, (fit,))


def refit_default(
    data: CommittorData,
    rows: np.ndarray,
    link: str,
    starts: Sequence[InitialFit],
    generator: np.random.Generator | None = None,
) -> Ensemble:
    """Fit ``rows`` once from each start that uses the majority scaling, unwarped or warped.

    The networks may grow only if ``generator`` is given.
    """
    warp = 2 * sum(scaler.warped.any() for scaler, _ in starts) > len(starts)
    parameter_sets = [parameters for scaler, parameters in starts if scaler.warped.any() == warp]
    scaler = Scaler.fit(data.x[_subsample_rows(rows)], data.columns, warp=bool(warp))
    linear = fit_sparse(_build_problem(data, rows, scaler, link))
    fits = adapt_networks(linear, parameter_sets)
    return Ensemble(
        scaler, tuple(grow_network(fit, generator) if generator else fit for fit in fits)
    )


def fit_linear(data: CommittorData, rows: np.ndarray, link: str) -> Ensemble:
    """Fit ``rows`` with the linear preset."""
    scaler = Scaler.fit(data.x[_subsample_rows(rows)], data.columns)
    return Ensemble(scaler, (fit_ridge(_build_problem(data, rows, scaler, link)),))


def _subsample_rows(rows: np.ndarray) -> np.ndarray:
    return rows[:: -(-len(rows) // MAX_SAMPLE_ROWS)]


def _build_problem(data: CommittorData, rows: np.ndarray, scaler: Scaler, link: str) -> Problem:
    z = np.empty((len(data.columns), len(rows)), dtype=np.float32)
    for start in range(0, len(rows), 1024):
        z[:, start : start + 1024] = scaler(data.x[rows[start : start + 1024]]).T
    counts = data.counts[rows].astype(float)
    return Problem(z, counts, data.pairs[rows], link, np.flatnonzero(scaler.gain))
