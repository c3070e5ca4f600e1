"""The small network added to the linear term, grown while the evidence increases."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ops_committor_xai.models.committor.bayes.linear import Shrinkage, prune_slopes
from ops_committor_xai.models.committor.bayes.parameters import NetworkParameters
from ops_committor_xai.models.committor.bayes.posterior import Posterior, Problem
from ops_committor_xai.models.committor.bayes.screening import choose_directions, choose_inputs

_INITIAL_INPUTS = 24
_INITIAL_UNITS = 8
_MAX_UNITS = 32
_MAX_INNER_WEIGHTS = 900
_MAX_STAGES = 5
# The Laplace approximation covers one of the equivalent modes that permuting and sign-flipping the
# hidden units generates. This approximates the logarithm of their number, for the active units.
_MAX_SYMMETRY_CORRECTION = 10.0
# Growth stops after a stage that raises the log-evidence by less than this.
_MIN_STAGE_GAIN = 20.0
# Chi-squared score, after the multiple-testing correction, above which a nonlinearity is accepted.
_NONLINEARITY_THRESHOLD = 20.0


def grow_network(start: Posterior, generator: np.random.Generator) -> Posterior:
    """Add inputs and hidden units to ``start``, and return the best fit, which may be ``start``.

    Single inputs are tried first, then linear combinations for the remaining nonlinearity.
    """
    return _grow_by_directions(_grow_by_inputs(start, generator), generator)


def adapt_networks(linear: Posterior, starts: Sequence[NetworkParameters]) -> list[Posterior]:
    """Refit each start to the problem of ``linear``, or use ``linear`` if it has more evidence.

    Fits whose likelihood gain is far below the best one are dropped.
    """
    fits = [_adapt_network(linear, start) if len(start.views) else linear for start in starts]
    reference_problem = min(fits, key=lambda fit: np.mean(fit.problem.weight)).problem
    linear_loss = reference_problem.compute_loss(linear.parameters(reference_problem.z))
    gains = np.array(
        [
            linear_loss - reference_problem.compute_loss(fit.parameters(reference_problem.z))
            for fit in fits
        ]
    )
    min_gain = min(0.7 * gains.max(), gains.max() - 3 * _MIN_STAGE_GAIN)
    return [fit for fit, gain in zip(fits, gains, strict=True) if gain >= min_gain]


def _grow_by_inputs(best: Posterior, generator: np.random.Generator) -> Posterior:
    for _ in range(_MAX_STAGES):
        is_first = not len(best.parameters.views)
        projections, statistics = choose_inputs(
            best, max(_INITIAL_INPUTS, len(best.parameters.views))
        )
        scores, nonlinear_score = statistics.max(axis=0), statistics[1].max(initial=0)
        trial = _fit_larger_network(best, projections, scores, generator)
        if (
            is_first
            and nonlinear_score > _NONLINEARITY_THRESHOLD
            and trial.log_evidence - best.log_evidence < nonlinear_score / 4
        ):
            # The fit missed a significant nonlinearity: retry with larger weights on fewer inputs.
            is_significant = scores > _NONLINEARITY_THRESHOLD
            retry = _fit_larger_network(
                best,
                projections[is_significant],
                scores[is_significant],
                generator,
                variance_scale=6.0,
            )
            trial = max(trial, retry, key=lambda fit: fit.log_evidence)
        gain = trial.log_evidence - best.log_evidence
        if trial is best or gain < (-_estimate_symmetry_correction(best) if is_first else 0):
            break
        best = trial.reweight()
        if gain < _MIN_STAGE_GAIN:
            break
    return best


def _grow_by_directions(best: Posterior, generator: np.random.Generator) -> Posterior:
    n_inputs = len(best.problem.usable)
    for stage in range(_MAX_STAGES if n_inputs > _INITIAL_INPUTS else 0):
        # After one direction is accepted, a lower threshold admits corrections to it.
        projections = choose_directions(best, 0.7 if stage else 1.1, generator)
        trial = (
            _fit_larger_network(best, projections, np.zeros(len(projections)), generator)
            if len(projections)
            else best
        )
        # The evidence omits the complexity of a fitted direction, which has one weight per input.
        if trial.log_evidence - best.log_evidence < n_inputs:
            break
        best = trial.reweight()
    return best


def _adapt_network(linear: Posterior, start: NetworkParameters) -> Posterior:
    is_usable = np.isin(start.linear, linear.problem.usable)
    start = start.with_linear(
        start.linear[is_usable], start.outer_variance[start.linear_rows][is_usable]
    )
    problem = linear.problem.reweight(start)
    adapted = _refine_network(problem, start, n_steps=6, n_warmup_steps=2)
    gain = adapted.log_evidence - Posterior(problem, linear.parameters).log_evidence
    return (
        adapted
        if gain > -_estimate_symmetry_correction(linear) and len(adapted.parameters.views)
        else linear
    )


def _fit_larger_network(
    start: Posterior,
    projections: np.ndarray,
    scores: np.ndarray,
    generator: np.random.Generator,
    variance_scale: float = 1.0,
) -> Posterior:
    """Fit with more ``projections`` or units. Return ``start`` if too large or fully pruned."""
    parameters = start.parameters
    n_projections, n_units = len(parameters.views) + len(projections), len(parameters.inner)
    spare_units = min(_MAX_INNER_WEIGHTS // (1 + n_projections), _MAX_UNITS) - n_units
    if spare_units < 0 or n_projections == 0:
        return start
    if n_units == 0:
        relative_variance = np.sqrt(np.clip(scores, 0, 35) + 1)
        parameters = _extend_network(
            parameters,
            projections,
            variance_scale * relative_variance / relative_variance.sum(),
            _INITIAL_UNITS,
            generator,
        )
    else:
        n_new = 0 if len(projections) > 4 else min(n_units // 2, spare_units)
        parameters = _extend_network(
            parameters,
            projections,
            np.full(len(projections), 0.3 / n_projections),
            n_new,
            generator,
        )
    trial = _refine_network(
        start.problem, parameters, n_steps=8 if n_units else 14, n_warmup_steps=4
    )
    return trial if len(trial.parameters.views) else start


def _estimate_symmetry_correction(linear: Posterior) -> float:
    """Estimate by how much the Laplace approximation understates a network's log-evidence.

    If the linear term has no signal, a network with similar evidence has no active units.
    """
    signal = linear.log_evidence + linear.problem.constant_loss
    return float(np.clip(signal / 10 - 3, -3, _MAX_SYMMETRY_CORRECTION))


def _refine_network(
    problem: Problem, parameters: NetworkParameters, *, n_steps: int, n_warmup_steps: int
) -> Posterior:
    """Fit the weights and, on every other step after ``n_warmup_steps``, their priors."""
    damping = 0.003 * problem.shots.sum()
    shrinkage = Shrinkage(problem.observed.sum())
    for step in range(n_steps):
        posterior = Posterior(problem, parameters, subsample=True)
        if step < n_warmup_steps or step % 2:
            parameters, damping, _ = posterior.take_step(parameters, damping)
            continue
        mean, variance = posterior.compute_marginals(parameters.variances)
        outer, inner = parameters.split_weights(1 - variance / parameters.variances)
        parameters = _update_priors(
            parameters, outer[parameters.hidden_rows].sum(), inner.sum(axis=0)
        )
        parameters = shrinkage.update(posterior, parameters, mean, variance)
        parameters, damping, _ = posterior.take_step(parameters, damping)
        parameters = _select_projections(parameters, inner.sum(axis=0)[1:] > 0.05)
        parameters = prune_slopes(parameters, posterior.information.sum())
        if not len(parameters.views):
            break
    return Posterior(problem, parameters)


def _update_priors(
    parameters: NetworkParameters, n_readout: float, n_by_input: np.ndarray
) -> NetworkParameters:
    """Apply MacKay's update: a group's squared weights over its effective parameter count.

    Adding 1 to that count shrinks marginally relevant inputs out of the network.
    """
    hidden = parameters.hidden_rows
    outer_variance = parameters.outer_variance.copy()
    outer_variance[hidden] = min(
        ((parameters.outer[hidden] ** 2).sum() + 0.05) / (n_readout + 1), 16
    )
    inner_variance = np.clip((parameters.inner**2).sum(axis=0) / (n_by_input + 1), 1e-10, 9)
    inner_variance[0] = parameters.inner_variance[0]
    return replace(parameters, outer_variance=outer_variance, inner_variance=inner_variance)


def _select_projections(
    parameters: NetworkParameters, is_selected: np.ndarray
) -> NetworkParameters:
    columns = np.append(True, is_selected)
    return replace(
        parameters,
        views=parameters.views[is_selected],
        inner=parameters.inner[:, columns],
        inner_variance=parameters.inner_variance[columns],
    )


def _extend_network(
    parameters: NetworkParameters,
    projections: np.ndarray,
    projection_variance: np.ndarray,
    n_units: int,
    generator: np.random.Generator,
) -> NetworkParameters:
    """Add projections and hidden units with initial weights that leave the function unchanged."""
    inner_variance = np.append(parameters.inner_variance, projection_variance)
    new_units = generator.normal(size=(n_units, len(inner_variance))) * inner_variance**0.5
    readout_variance = parameters.outer_variance[-1] if len(parameters.inner) else 0.25
    return replace(
        parameters,
        views=np.vstack([parameters.views, projections]),
        inner=np.vstack([np.pad(parameters.inner, ((0, 0), (0, len(projections)))), new_units]),
        inner_variance=inner_variance,
        outer=np.pad(parameters.outer, ((0, n_units), (0, 0))),
        outer_variance=np.append(parameters.outer_variance, [readout_variance] * n_units),
    )
