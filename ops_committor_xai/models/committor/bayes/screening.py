"""Selection of network inputs by score tests of the residual for nonlinearities."""

from __future__ import annotations

import numpy as np

from ops_committor_xai.models.committor.bayes.posterior import MAX_SAMPLE_ROWS, Posterior

_MAX_PAIRED_INPUTS = 1500
_BLOCK_SIZE = 192
# With pure noise, the largest corrected score exceeds this with a probability of about 0.1.
_MIN_SCORE = 3.0
# An input is redundant if the selected inputs leave less than this fraction of its variance.
_MIN_UNIQUE_VARIANCE = 0.05


def compute_score_statistics(posterior: Posterior) -> np.ndarray:
    """Compute each input's largest χ² statistic, minus a multiple-testing correction.

    Row 0 tests the slope. Row 1 tests the square, sinusoids of the input, and its products with
    one or two other inputs or with the derivatives of the hidden units.
    """
    problem, parameters = posterior.problem, posterior.parameters
    subsample = np.s_[..., :: -(-problem.z.shape[1] // MAX_SAMPLE_ROWS)]
    z = np.clip(problem.z[subsample], -3, 3)
    squares = z * z
    residual = posterior.residual[subsample]
    weight = posterior.information[subsample].astype(np.float32)
    # Without this lower bound, one outlying shot at near-zero curvature would pass any test.
    weight = np.maximum(weight, (residual**2).mean(axis=0) / 4)
    total, n_inputs = weight.sum(), max(len(problem.usable), 2)

    def score_term(term: np.ndarray) -> np.ndarray:
        mean = term @ weight / total
        score = term @ residual.T - np.outer(mean, residual.sum(axis=1))
        return (score**2).mean(axis=1) / ((term * term) @ weight - (mean**2 - 1e-3) * total)

    def compute_product_chi2(inputs: np.ndarray | slice, factors: np.ndarray) -> np.ndarray:
        scores = sum((z[inputs] @ (factors * row).T) ** 2 for row in residual) / len(residual)
        return scores / (squares[inputs] @ (factors * factors * weight).T + 1e-3 * total)

    def score_products(factors: np.ndarray) -> np.ndarray:
        chi2 = compute_product_chi2(np.s_[:], factors)
        return chi2.max(axis=1, initial=0) - 2 * np.log(n_inputs * max(len(factors), 1))

    def score_all_pairs() -> np.ndarray:
        """Test each pair once, and assign its statistic to both inputs."""
        max_chi2 = np.zeros(len(z))
        for start in range(0, len(z), _BLOCK_SIZE):
            block, remaining = np.s_[start : start + _BLOCK_SIZE], np.s_[start:]
            chi2 = compute_product_chi2(remaining, z[block])
            max_chi2[remaining] = np.maximum(max_chi2[remaining], chi2.max(axis=1))
            max_chi2[block] = np.maximum(max_chi2[block], chi2.max(axis=0))
        return max_chi2 - 2 * np.log(n_inputs * len(z))

    effect = (parameters.slopes**2).mean(axis=1)
    if not len(parameters.inner):
        # Collinear inputs divide one slope, so score each by its covariance with the linear term.
        linear_term = parameters.slopes.T.astype(np.float32) @ z
        null_effect = (2 * np.log(n_inputs) + 2) * linear_term.var(axis=1).mean() / z.shape[1]
        effect = np.maximum(
            effect, ((z @ linear_term.T / z.shape[1]) ** 2).mean(axis=1) - null_effect
        )
    slope = effect * posterior.information.sum() - 2 * np.log(n_inputs)
    sinusoids = (function(frequency * z) for function in (np.sin, np.cos) for frequency in (2, 3.5))
    nonlinear = np.maximum.reduce([score_term(squares), *map(score_term, sinusoids)]) - 2 * np.log(
        5 * n_inputs
    )
    marginal = np.maximum(slope, nonlinear)
    ranked = np.argsort(-marginal, kind="stable")
    statistics = [nonlinear, score_products(z[ranked[marginal[ranked] > 0][:32]])]
    if len(parameters.inner):
        statistics.append(
            score_products(
                1 - parameters.compute_hidden(parameters.project_inputs(problem.z[subsample])) ** 2
            )
        )
    else:
        is_wide = len(z) > _MAX_PAIRED_INPUTS
        statistics.append(
            score_products(z[ranked[:_MAX_PAIRED_INPUTS]]) if is_wide else score_all_pairs()
        )
        first, second = ranked[np.array(np.triu_indices(min(len(z), 16), 1))]
        statistics.append(score_products(z[first] * z[second]))
    return np.array([slope, np.max(statistics, axis=0)])


def choose_inputs(posterior: Posterior, max_inputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Return projections onto at most ``max_inputs`` new high-scoring inputs, and their scores.

    Inputs that are nearly collinear with existing projections or better inputs are skipped.
    """
    problem, existing = posterior.problem, posterior.parameters.views
    statistics = compute_score_statistics(posterior)
    scores = statistics.max(axis=0)
    candidates = problem.usable[np.argsort(-scores[problem.usable], kind="stable")]
    if len(candidates) > max_inputs or len(existing):
        candidates = candidates[scores[candidates] > _MIN_SCORE][: 8 * max_inputs]
    z = problem.z[:, :: -(-problem.z.shape[1] // 1000)]
    projected = np.vstack([existing @ z, z[candidates]])
    residual_covariance = (projected @ projected.T).astype(float) / z.shape[1]
    selected_inputs: list[int] = []
    for i in range(len(projected)):
        if residual_covariance[i, i] > _MIN_UNIQUE_VARIANCE and len(selected_inputs) < max_inputs:
            residual_covariance -= np.outer(
                residual_covariance[i], residual_covariance[i] / residual_covariance[i, i]
            )
            if i >= len(existing):
                selected_inputs.append(candidates[i - len(existing)])
    return np.equal.outer(selected_inputs, np.arange(len(z))).astype(np.float32), statistics[
        :, selected_inputs
    ]


def choose_directions(
    posterior: Posterior, threshold: float, generator: np.random.Generator
) -> np.ndarray:
    """Return projections onto input combinations along which the residual is significant.

    The candidates are the principal Hessian directions of the residual (Li) and the gradient
    directions of the hidden units. Random sign flips of the residual give the null distribution,
    whose maximum a direction must exceed by the factor ``threshold``.
    """
    problem, parameters = posterior.problem, posterior.parameters
    subsample = np.s_[..., :: -(-problem.z.shape[1] // MAX_SAMPLE_ROWS)]
    z, residual = np.clip(problem.z[subsample], -3, 3), posterior.residual[subsample]
    flips = generator.choice(np.array([-1, 1], np.float32), (3, z.shape[1]))
    initial_basis = generator.standard_normal((len(z), 4), dtype=np.float32)
    slope = 1 - parameters.compute_hidden(parameters.project_inputs(problem.z[subsample])) ** 2
    hidden_gradient = (
        np.dot(parameters.outer[parameters.hidden_rows].astype(np.float32), residual) * slope
    )

    def find_hessian_directions(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Run subspace iteration for all of ``weights`` in the same passes over the data."""
        bases = np.tile(initial_basis.T, (len(weights), 1, 1))
        for _ in range(8):
            projected = (bases.reshape(-1, len(z)) @ z).reshape(len(weights), 4, -1)
            bases, singular_values = find_gradient_directions(projected * weights[:, None])
        return bases, singular_values

    def find_gradient_directions(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        images = (z @ weights.reshape(-1, z.shape[1]).T).reshape(len(z), len(weights), -1)
        bases, singular_values, _ = np.linalg.svd(images.swapaxes(0, 1), False)
        return bases.swapaxes(1, 2)[:, :4], singular_values[:, :4]

    accepted = []
    tests = [(find_hessian_directions, row) for row in residual] + [
        (find_gradient_directions, hidden_gradient)
    ] * bool(len(hidden_gradient))
    for test, signal in tests:
        directions, singular_values = test(np.array([signal, *(signal * flip for flip in flips)]))
        accepted += list(
            directions[0, singular_values[0] > threshold * singular_values[1:, 0].max()]
        )
    if accepted and len(parameters.linear):
        accepted += list(parameters.slopes.T)
    projections = np.array(accepted, dtype=np.float32).reshape(-1, len(z))
    return projections / ((projections @ z).std(axis=1, keepdims=True) + np.float32(1e-12))
