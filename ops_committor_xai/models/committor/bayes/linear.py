"""The linear term, with a prior whose sparsity is learned from the data."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import linalg

from ops_committor_xai.models.committor.bayes.parameters import NetworkParameters
from ops_committor_xai.models.committor.bayes.posterior import Posterior, Problem

_MAX_PRIOR_STD = 6.0
_WORKING_SET_SIZE = 128
_MAX_INPUTS = 1500


class Shrinkage:
    """A prior for all slopes: a mixture of zero-mean Gaussians, one of which has variance 0.

    The mixture weights are fitted to the data, so the prior is sparse if few inputs are relevant
    and resembles a ridge penalty if many are.
    """

    def __init__(self, information: float) -> None:
        min_std = min(1 / np.sqrt(information), 0.3)
        self.variances = np.concatenate([[0.0], np.geomspace(min_std, _MAX_PRIOR_STD, 8) ** 2])
        self._min_slab_pseudocount = max(0.05, 50 / information)
        self.mixture_weights = np.array([0.92] + [0.01] * 8)

    def update(
        self, posterior: Posterior, prior: NetworkParameters, mean: np.ndarray, variance: np.ndarray
    ) -> NetworkParameters:
        """Return ``prior`` with its slope variances moved toward those that the mixture implies.

        ``mean`` and ``variance`` are the posterior marginals under ``prior``.
        """
        rows, current = prior.linear_rows, prior.outer_variance[prior.linear_rows]
        mean, variance = prior.split_weights(mean)[0][rows], prior.split_weights(variance)[0][rows]
        # Dividing the posterior of a slope by its prior gives its marginal likelihood.
        precision, score = np.maximum(1 / variance - 1 / current[:, None], 0.0), mean / variance
        excluded_scores = posterior.scores[posterior.problem.find_other_inputs(prior.linear)]
        target = self._compute_equivalent_variance(
            np.vstack([precision, np.full(excluded_scores.shape, posterior.information.sum())]),
            np.vstack([score, excluded_scores]),
            signal=posterior.problem.constant_loss - posterior.loss,
        )[: len(current)]
        # Damping in log space keeps collinear inputs from oscillating. More inputs need more of it.
        step_fraction = 0.5 if len(current) <= 2 * _WORKING_SET_SIZE else 0.35
        return _replace_slope_variance(
            prior, current * (np.maximum(target, 1e-12) / current) ** step_fraction
        )

    def _compute_equivalent_variance(
        self, precision: np.ndarray, score: np.ndarray, signal: float
    ) -> np.ndarray:
        """Compute, per input, the Gaussian prior variance with the mixture's posterior mean.

        The likelihood, with all other weights integrated out, peaks at ``score / precision``. Both
        have shape (n_inputs, n_outputs). ``signal`` is the log-likelihood gain over a constant.
        """
        variance_ratio = 1 + precision[..., None] * self.variances
        evidence = (
            score[..., None] ** 2 * self.variances / variance_ratio - np.log(variance_ratio)
        ).sum(1) / 2
        likelihood = np.exp(evidence - evidence.max(axis=1, keepdims=True))
        # Many shots without a signal lower the prior probability that any input is relevant.
        pseudocounts = np.array(
            [4.0] + [min(max(signal / 200, self._min_slab_pseudocount), 0.5)] * 8
        )
        for _ in range(6):
            counts = self.mixture_weights * (1 / (likelihood @ self.mixture_weights) @ likelihood)
            self.mixture_weights = (counts + pseudocounts) / (counts + pseudocounts).sum()
        responsibilities = likelihood * self.mixture_weights / variance_ratio.mean(axis=1)
        return responsibilities @ self.variances / responsibilities.sum(axis=1)


def fit_sparse(problem: Problem) -> Posterior:
    """Fit the linear term under the sparse prior, which may exclude most inputs.

    Only a working set of inputs enters the curvature, so the cost scales with the number of
    relevant inputs. The others are screened by their correlation with the residual.
    """
    parameters = NetworkParameters.create_constant(len(problem.z), len(problem.basis))
    shrinkage = Shrinkage(problem.observed.sum())
    damping = 0.0
    for iteration in range(12):
        problem = problem.reweight(parameters)
        parameters = _update_working_set(problem, parameters)
        if iteration == 3:
            parameters = _add_collinear_pair(problem, parameters)
        posterior = Posterior(problem, parameters, subsample=True)
        for _ in range(3):
            parameters = shrinkage.update(
                posterior, parameters, *posterior.compute_marginals(parameters.variances)
            )
        parameters, damping, gain = posterior.take_step(parameters, damping)
        if gain < max(0.5, len(parameters.linear) / 400) and iteration >= 3:
            break
    return Posterior(problem, prune_slopes(parameters, posterior.information.sum()))


def fit_ridge(problem: Problem) -> Posterior:
    """Fit the linear term under an L2 penalty whose strength maximizes the evidence."""
    prior_variance = 1 / max(1, len(problem.usable))
    if len(problem.usable) <= len(problem.observed):
        return Posterior(*_optimize_ridge(problem, prior_variance))
    # The penalty is rotation invariant, and the rank of the data is at most the row count.
    basis, z = linalg.qr(problem.z[problem.usable], mode="economic")
    rotated_problem, fit = _optimize_ridge(
        replace(problem, z=z, usable=np.arange(len(z))), prior_variance
    )
    parameters = _initialize_ridge(problem, fit.outer_variance[1])
    outer = np.vstack([fit.outer[:1], basis @ fit.outer[1:]])
    return Posterior(
        replace(problem, weight=rotated_problem.weight), replace(parameters, outer=outer)
    )


def _initialize_ridge(problem: Problem, prior_variance: float) -> NetworkParameters:
    parameters = NetworkParameters.create_constant(len(problem.z), len(problem.basis))
    return parameters.with_linear(problem.usable, np.full(len(problem.usable), prior_variance))


def _optimize_ridge(problem: Problem, prior_variance: float) -> tuple[Problem, NetworkParameters]:
    parameters = _initialize_ridge(problem, prior_variance)
    rows, damping = parameters.linear_rows, 0.0
    for _ in range(30):
        problem = problem.reweight(parameters)
        posterior = Posterior(problem, parameters)
        for _ in range(2):
            mean, variance = posterior.compute_marginals(parameters.variances)
            n_effective = parameters.split_weights(1 - variance / parameters.variances)[0][
                rows
            ].sum()
            squares = (parameters.split_weights(mean)[0][rows] ** 2).sum()
            prior_variance = np.clip(squares / max(n_effective, 1e-9), 1e-8, _MAX_PRIOR_STD**2)
            parameters = _replace_slope_variance(parameters, prior_variance)
        parameters, damping, gain = posterior.take_step(parameters, damping)
        if gain < 0.02:
            break
    return problem, parameters


def prune_slopes(parameters: NetworkParameters, information: float) -> NetworkParameters:
    """Remove the inputs whose priors are too narrow to affect any prediction."""
    variance = parameters.outer_variance[parameters.linear_rows]
    is_relevant = variance * information > 0.02
    return parameters.with_linear(parameters.linear[is_relevant], variance[is_relevant])


def _replace_slope_variance(
    parameters: NetworkParameters, variance: np.ndarray | float
) -> NetworkParameters:
    outer_variance = parameters.outer_variance.copy()
    outer_variance[parameters.linear_rows] = variance
    return replace(parameters, outer_variance=outer_variance)


def _update_working_set(problem: Problem, parameters: NetworkParameters) -> NetworkParameters:
    """Form the next working set from the relevant inputs and the highest-scoring other inputs."""
    if len(parameters.linear) == len(problem.usable) <= _WORKING_SET_SIZE:
        return parameters
    residual, root = problem.compute_derivatives(parameters(problem.z))
    information = (root**2).sum() / len(root)
    parameters = prune_slopes(parameters, information)
    candidates = problem.find_other_inputs(parameters.linear)
    unique_fraction = _compute_unique_variance(problem, parameters, information, candidates)
    scores = ((problem.z @ residual.astype(np.float32).T)[candidates] ** 2).sum(
        axis=1
    ) / unique_fraction
    n_active = len(parameters.linear)
    n_new = min(max(_WORKING_SET_SIZE - n_active, n_active), _MAX_INPUTS - n_active)
    best_indices = np.argsort(-scores, kind="stable")[:n_new]
    new_inputs, initial_variance = (
        candidates[best_indices],
        (0.3 if n_active else 10) / information / unique_fraction[best_indices],
    )
    variance = np.concatenate([parameters.outer_variance[parameters.linear_rows], initial_variance])
    return parameters.with_linear(np.concatenate([parameters.linear, new_inputs]), variance)


def _compute_unique_variance(
    problem: Problem, parameters: NetworkParameters, information: float, inputs: np.ndarray
) -> np.ndarray:
    """Compute the variance fraction of each of ``inputs`` that the strongest inputs do not explain.

    If q is the difference of two nearly collinear inputs, the second has a weak marginal
    correlation with the residual but a strong partial correlation.
    """
    variance = parameters.outer_variance[parameters.linear_rows]
    strongest = np.argsort(-variance, kind="stable")[:32]
    sample = problem.z[:, :: -(-problem.z.shape[1] // 1000)]
    z, z_strongest = sample[inputs], sample[parameters.linear[strongest]]
    overlap, gram = (
        (rows @ z_strongest.T).astype(float) / sample.shape[1] for rows in (z, z_strongest)
    )
    gram += np.diag(1e-4 + 1 / variance[strongest] / information)
    explained = np.einsum("ij,ij->i", overlap @ np.linalg.inv(gram), overlap)
    return np.maximum(1 - explained / (np.einsum("ij,ij->i", z, z) / sample.shape[1] + 1e-12), 1e-3)


def _add_collinear_pair(problem: Problem, parameters: NetworkParameters) -> NetworkParameters:
    """Widen the priors of two nearly collinear inputs if their difference explains the residual.

    Neither may have a signal by itself, so the sparse prior would never admit the first one.
    """
    inputs = problem.usable[:_MAX_INPUTS]
    if len(inputs) < 2:
        return parameters
    residual, root = problem.compute_derivatives(parameters(problem.z))
    information = (root**2).sum() / len(root)
    scores = (problem.z @ residual.astype(np.float32).T)[inputs]
    z = problem.z[:, :: -(-problem.z.shape[1] // 500)][inputs]
    z /= np.linalg.norm(z, axis=1, keepdims=True) + np.float32(1e-12)
    overlap = z @ z.T
    first, second = np.nonzero(np.triu(np.abs(overlap) > 0.9, 1))
    overlap = overlap[first, second]
    precision = information * np.maximum(1 - overlap**2, 1e-3)
    chi2 = ((scores[first] - overlap[:, None] * scores[second]) ** 2).mean(axis=1) / precision
    if chi2.max(initial=0) < 2 * np.log(len(chi2) + 1) + 15:
        return parameters
    best_index = chi2.argmax()
    variance = np.zeros(len(problem.z))
    variance[parameters.linear] = parameters.outer_variance[parameters.linear_rows]
    pair = inputs[[first[best_index], second[best_index]]]
    variance[pair] = np.maximum(variance[pair], chi2[best_index] / precision[best_index])
    return parameters.with_linear(np.flatnonzero(variance), variance[variance > 0])
