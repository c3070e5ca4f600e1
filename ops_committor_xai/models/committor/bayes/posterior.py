"""The posterior of the network weights: Gauss–Newton steps and the Laplace approximation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, special

from ops_committor_xai.models.committor.bayes.curvature import (
    FullPrecision,
    LowRankPrecision,
    compute_curvature,
)
from ops_committor_xai.models.committor.bayes.parameters import NetworkParameters
from ops_committor_xai.models.committor.likelihood import (
    compute_log_probabilities,
    compute_log_two_cosh,
    compute_probabilities,
)
from ops_committor_xai.models.committor.overdispersion import Overdispersion

# The curvature only sets step directions and prior variances, so a sample of rows is sufficient.
MAX_SAMPLE_ROWS = 16_000
_MIN_WEIGHTS_FOR_LOW_RANK = 250


@dataclass(frozen=True, eq=False)
class Problem:
    """Standardized inputs ``z``, of shape (n_inputs, n_configurations), with their shots.

    The fitted function has one output fewer than there are states: q for two states, or else the
    coordinates of the logits in a zero-sum basis. ``usable`` indexes the non-constant inputs.
    """

    z: np.ndarray
    observed: np.ndarray
    pairs: np.ndarray
    link: str
    usable: np.ndarray
    weight: np.ndarray | float = 1.0

    @cached_property
    def counts(self) -> np.ndarray:
        """The observed counts (n_configurations, n_states), multiplied by the row weights."""
        return self.observed * np.reshape(self.weight, (-1, 1))

    def reweight(self, parameters: NetworkParameters) -> Problem:
        """Return the problem with row weights from the overdispersion about ``parameters``."""
        if self.observed.sum(axis=1).max() <= 1:
            return self
        p = compute_probabilities(self.compute_outputs(parameters), self.link)
        weight = Overdispersion(self.observed, self.pairs, p).compute_row_weights()
        return self if np.allclose(weight, self.weight, rtol=0.03) else replace(self, weight=weight)

    @cached_property
    def basis(self) -> np.ndarray:
        """The matrix that maps the outputs of the fitted function to those of the model."""
        n_states = self.observed.shape[1]
        return np.ones((1, 1)) if n_states == 2 else 2**0.5 * linalg.helmert(n_states)

    @cached_property
    def shots(self) -> np.ndarray:
        """The number of shots from each configuration."""
        return self.counts.sum(axis=1)

    @cached_property
    def constant_loss(self) -> float:
        """The loss of the best prediction that ignores the inputs."""
        totals = self.counts.sum(axis=0)
        return float(-special.xlogy(totals, totals / totals.sum()).sum())

    def find_other_inputs(self, inputs: np.ndarray) -> np.ndarray:
        """Return the usable inputs that are not in ``inputs``."""
        is_other = np.ones(len(self.z), dtype=bool)
        is_other[inputs] = False
        return self.usable[is_other[self.usable]]

    def compute_outputs(self, parameters: NetworkParameters) -> np.ndarray:
        """Compute the model outputs, with shape (n_configurations, n_outputs)."""
        return parameters(self.z).T @ self.basis

    def compute_loss(self, f: np.ndarray) -> float:
        """Compute the negative log-likelihood of the function values ``f``."""
        if len(f) == 1 and self.link == "tanh":  # The closed form is ten times as fast.
            excess = self.counts[:, 1] - self.counts[:, 0]
            return float(self.shots @ compute_log_two_cosh(f[0]) - excess @ f[0])
        return float(-np.vdot(self.counts, compute_log_probabilities(f.T @ self.basis, self.link)))

    def compute_derivatives(self, f: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the log-likelihood gradient in ``f``, and R with R Rᵀ the Fisher information.

        Their shapes are (n_outputs, n_configurations) and (n_outputs, n_outputs, n_configurations).
        """
        if len(f) > 1:
            p = special.softmax(f.T @ self.basis, axis=1)
            gradient = self.basis @ (self.counts - self.shots[:, None] * p).T
            mean = p @ self.basis.T
            second = np.einsum("ns,is,js->nij", p, self.basis, self.basis, optimize=True)
            covariance = second - mean[:, :, None] * mean[:, None, :] + 1e-10 * np.eye(len(f))
            return gradient, np.linalg.cholesky(covariance).transpose(1, 2, 0) * self.shots**0.5
        if self.link == "erfc":
            toward_a, toward_b = (2 / np.sqrt(np.pi) / special.erfcx(s * f) for s in (1, -1))
        else:
            tanh = np.tanh(f)
            toward_a, toward_b = 1 + tanh, 1 - tanh
        gradient = self.counts[:, 1] * toward_b - self.counts[:, 0] * toward_a
        return gradient, np.sqrt(self.shots * toward_a * toward_b)[None]


class Posterior:
    """The quadratic approximation of the log-likelihood about the weights of ``parameters``.

    With ``subsample``, the curvature uses fewer rows, which is sufficient for a step.

    Attributes
    ----------
    loss : float
        Negative log-likelihood.
    gradient : ndarray
        Gradient of the log-likelihood with respect to the weights.
    curvature : FullCurvature or LowRankCurvature
        Fisher information of the weights.
    residual : ndarray, shape (n_outputs, n_configurations)
        Gradient of the log-likelihood with respect to the outputs.
    information : ndarray, shape (n_configurations,)
        Fisher information per output.
    """

    def __init__(
        self, problem: Problem, parameters: NetworkParameters, *, subsample: bool = False
    ) -> None:
        self.problem, self.parameters = problem, parameters
        z = problem.z
        projected = parameters.project_inputs(z)
        hidden = parameters.compute_hidden(projected)
        f = parameters(z, hidden)
        self.loss = problem.compute_loss(f)
        residual, root = problem.compute_derivatives(f)
        self.residual = residual.astype(np.float32)
        self.information = (root**2).sum(axis=(0, 1)) / len(f)
        self.scores = z @ self.residual.T

        readout = parameters.outer[parameters.hidden_rows].astype(np.float32)
        outer = [residual.sum(axis=1), self.scores[parameters.linear], hidden @ self.residual.T]
        inner = (np.dot(readout, self.residual) * (1 - hidden * hidden)) @ projected.T
        self.gradient = np.concatenate([np.vstack(outer).ravel(), inner.ravel()])

        # The data determine fewer of the inner weights, so those need fewer rows.
        required_rows = max(1000, 5 * parameters.outer.size + 3 * parameters.inner.size)
        max_rows = min(required_rows, MAX_SAMPLE_ROWS) if subsample else MAX_SAMPLE_ROWS
        rows, weight = _sample_informative_rows(self.information, max_rows)
        is_sparse = 4 * len(parameters.linear) < len(z)
        inputs = (
            _take_columns(z[parameters.linear], rows)
            if is_sparse
            else _take_columns(z, rows)[parameters.linear]
        )
        root = (_take_columns(root, rows) * np.sqrt(weight)).astype(np.float32)
        jacobian = _compute_jacobian(
            parameters, inputs, _take_columns(projected, rows), _take_columns(hidden, rows), root
        )
        # Only the linear term is redundant enough for a low-rank form.
        compress = parameters.outer.size > max(_MIN_WEIGHTS_FOR_LOW_RANK, parameters.inner.size)
        self.curvature = compute_curvature(jacobian, parameters.variances, compress)

    def reweight(self) -> Posterior:
        """Return the posterior about the same parameters, with updated row weights."""
        problem = self.problem.reweight(self.parameters)
        return self if problem is self.problem else Posterior(problem, self.parameters)

    def compute_marginals(self, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the posterior mean and variance of each weight for the prior ``variances``."""
        weights, precision = self.parameters.weights, self.curvature.add_diagonal(1 / variances)
        return weights + precision.solve(
            self.gradient - weights / variances
        ), precision.compute_variances()

    def take_step(
        self, prior: NetworkParameters, damping: float
    ) -> tuple[NetworkParameters, float, float]:
        """Take a Levenberg–Marquardt step under the variances of ``prior``.

        Return the new parameters, the damping for the next step, and the gain in log-posterior.
        """
        weights, precision = self.parameters.weights, 1 / prior.variances
        initial_objective = self.loss + precision @ weights**2 / 2
        gradient = self.gradient - precision * weights
        for _ in range(10):
            step = self.curvature.add_diagonal(precision + damping).solve(gradient)
            trial = prior.with_weights(weights + step)
            trial_objective = (
                self.problem.compute_loss(trial(self.problem.z)) + precision @ trial.weights**2 / 2
            )
            gain, expected_gain = (
                initial_objective - trial_objective,
                step @ (gradient + damping * step) / 2,
            )
            if expected_gain < 1e-3:
                return trial, damping, 0.0
            if gain > 0:
                return trial, damping * max(0.25, 1 - (2 * gain / expected_gain - 1) ** 3), gain
            damping = 4 * damping + 1e-4 * self.information.sum() + 1e-3
        return prior, damping, 0.0

    @cached_property
    def _precision(self) -> FullPrecision | LowRankPrecision:
        return self.curvature.add_diagonal(1 / self.parameters.variances)

    @property
    def log_evidence(self) -> float:
        """The logarithm of the likelihood averaged over the prior."""
        weights, variances = self.parameters.weights, self.parameters.variances
        occam = (self._precision.compute_log_determinant() + np.log(variances).sum()) / 2
        return float(-self.loss - (weights**2 / variances).sum() / 2 - occam)

    def draw_samples(self, n_draws: int, generator: np.random.Generator) -> np.ndarray:
        """Draw deviations of the weights from the mode, with shape (n_draws, n_weights)."""
        return self._precision.draw_samples(n_draws, generator)


def _sample_informative_rows(
    information: np.ndarray, max_rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sample at most ``max_rows`` rows systematically by information, with importance weights."""
    if len(information) <= max_rows:
        return np.arange(len(information)), np.ones(len(information))
    probability = information + 0.05 * information.mean() + 1e-30
    probability = np.minimum(probability * max_rows / probability.sum(), 1)
    cumulative = np.cumsum(probability)
    rows = np.searchsorted(cumulative, np.arange(0.5, cumulative[-1]))
    return rows, 1 / probability[rows]


def _take_columns(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return values if len(rows) == values.shape[-1] else values.take(rows, axis=-1)


def _compute_jacobian(
    parameters: NetworkParameters,
    inputs: np.ndarray,
    projected: np.ndarray,
    hidden: np.ndarray,
    root: np.ndarray,
) -> np.ndarray:
    """Compute the output Jacobian times ``root``, with shape (n_weights, n_outputs × n_rows)."""
    readout = parameters.outer[parameters.hidden_rows].astype(np.float32)
    jacobian = np.empty(
        (parameters.outer.size + parameters.inner.size, *root.shape[1:]), np.float32
    )
    outer_block = jacobian[: parameters.outer.size].reshape(len(parameters.outer), *root.shape)
    inner_block = jacobian[parameters.outer.size :].reshape(
        *parameters.inner.shape, *root.shape[1:]
    )
    outer_block[0] = root
    np.multiply(inputs[:, None, None], root, out=outer_block[parameters.linear_rows])
    np.multiply(hidden[:, None, None], root, out=outer_block[parameters.hidden_rows])
    hidden_gradient = np.dot(readout, root.reshape(len(root), -1)).reshape(-1, *root.shape[1:])
    hidden_gradient *= (1 - hidden * hidden)[:, None]
    np.multiply(hidden_gradient[:, None], projected[:, None], out=inner_block)
    return jacobian.reshape(len(jacobian), -1)
