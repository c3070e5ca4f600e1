"""Search for the formula of each length that best approximates a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from scipy import optimize

from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.explain.formulas.candidates import (
    SCALED_FUNCTIONS,
    build_candidate_terms,
    compute_complexity,
    round_significant,
    round_to_spread,
)
from ops_committor_xai.explain.formulas.expression import Expression, Product, evaluate_product
from ops_committor_xai.models.committor.likelihood import compute_log_two_cosh

_BEAM_WIDTH = 12
_TUNED_SET_COUNT = 2
# Each point of complexity must reduce the misfit by this fraction.
_COMPLEXITY_PENALTY = 0.03
# A misfit below this fraction of a constant's is rounding error, which ends the search.
_MISFIT_TOLERANCE = 2e-5
_FINITE_DIFFERENCE_STEP = 1e-7

type Values = Mapping[str, np.ndarray]
type Products = tuple[Product, ...]


@dataclass(frozen=True, eq=False)
class Target:
    """Values to fit: q with p = (1 + tanh q) / 2 by cross-entropy, or a score by squared error.

    Attributes
    ----------
    n_shots : float
        Number of training shots of the model. Fewer shots increase the complexity penalty.
    """

    q: np.ndarray
    is_score: bool = False
    n_shots: float = np.inf

    @cached_property
    def _response(self) -> np.ndarray:
        return self.q if self.is_score else np.tanh(self.q)

    @cached_property
    def _entropy(self) -> np.ndarray:
        return compute_log_two_cosh(self.q) - self._response * self.q

    @property
    def weights(self) -> np.ndarray:
        """The row weights of the least-squares approximation to the loss."""
        return np.ones_like(self.q) if self.is_score else 1.01 - self._response**2

    def compute_residuals(self, q: np.ndarray) -> np.ndarray:
        """Compute the signed square root of each row's divergence or squared error."""
        if self.is_score:
            return q - self.q
        divergence = compute_log_two_cosh(q) - self._response * q - self._entropy
        return np.copysign(np.sqrt(2 * np.maximum(divergence, 0)), q - self.q)

    def compute_slopes(self, q: np.ndarray) -> np.ndarray:
        """Compute the derivative of each residual with respect to its q."""
        if self.is_score:
            return np.ones_like(q)
        value, residuals = np.tanh(q), self.compute_residuals(q)
        limit_slopes = np.sqrt(1 - value**2)
        return np.divide(
            value - self._response, residuals, limit_slopes, where=np.abs(residuals) > 1e-5
        )

    def fit(self, terms: np.ndarray) -> tuple[np.ndarray, float]:
        """Fit a constant and coefficients to ``terms`` (k, rows), and also return the misfit."""
        means, spread = terms.mean(axis=1), terms.std(axis=1) + 1e-300
        design = np.vstack([np.ones_like(self.q), (terms - means[:, None]) / spread[:, None]])
        ridge = 1e-9 * len(self.q) * np.eye(len(design))
        weights = np.zeros(len(design))
        for _ in range(30):  # Newton's method, which from zero does not overshoot.
            q = weights @ design
            value = q if self.is_score else np.tanh(q)
            slope = 1 if self.is_score else 1 - value**2
            step = np.linalg.solve(
                (design * slope) @ design.T + ridge, design @ (self._response - value)
            )
            weights += step
            if np.abs(step).max() < 1e-4 * np.abs(weights).max() + 1e-12:
                break
        coefficients = weights[1:] / spread
        misfit = float(np.mean(self.compute_residuals(weights @ design) ** 2))
        return np.r_[weights[0] - coefficients @ means, coefficients], misfit


def search_expressions(
    columns: Sequence[Column], values: Values, target: Target, max_terms: int
) -> list[Expression]:
    """Find the best formula of 1, 2, ... terms, up to ``max_terms`` or a negligible misfit.

    A beam search adds and exchanges terms in the least-squares approximation, where one Gram matrix
    scores every candidate. The exact misfit then selects from the beam and tunes the constants.
    """
    terms = build_candidate_terms(columns, values)
    term_values = _evaluate_terms(terms, values)
    constant_misfit = target.fit(term_values[:0])[1]
    # With this floor a point of complexity also costs 1 / shots, half of Akaike's parameter.
    floor = _MISFIT_TOLERANCE * constant_misfit + 1 / (_COMPLEXITY_PENALTY * target.n_shots)
    penalties = np.array([_compute_penalty([term]) for term in terms])
    problem = _LeastSquares(term_values, target, penalties, floor / constant_misfit)

    @cache
    def compute_cost(products: Products) -> float:
        misfit = target.fit(_evaluate_terms(products, values))[1]
        return (misfit + floor) * _compute_penalty(products)

    expressions: list[Expression] = []
    beam: list[tuple[int, ...]] = [()]
    for _ in range(max_terms):
        beam = problem.find_best_additions(beam)
        for _ in range(2):
            reduced_sets = {
                tuple(t for t in term_set if t != removed)
                for term_set in beam
                for removed in term_set
            }
            beam = problem.find_best_additions(sorted(reduced_sets))
        if not beam:
            break
        beam_products = [tuple(terms[i] for i in term_set) for term_set in beam]
        leading = sorted(beam_products, key=compute_cost)[:_TUNED_SET_COUNT]
        tuned = [_tune_factors(products, values, target) for products in leading]
        expression = _build_expression(min(leading + tuned, key=compute_cost), values, target)
        expressions.append(expression)
        misfit = np.mean(target.compute_residuals(expression(values)) ** 2)
        if misfit <= _MISFIT_TOLERANCE * constant_misfit:
            break
    return expressions


class _LeastSquares:
    def __init__(
        self, term_values: np.ndarray, target: Target, penalties: np.ndarray, floor: float
    ) -> None:
        self.floor = floor
        weights = target.weights / target.weights.sum()
        vectors = np.vstack([term_values, target.q])
        vectors -= (vectors @ weights)[:, None]
        vectors *= np.sqrt(weights)
        vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None] + 1e-300
        gram = vectors @ vectors.T
        self.gram, self.overlap, self.penalties = gram[:-1, :-1], gram[-1, :-1], penalties
        self._score_cache: dict[tuple[int, ...], dict[tuple[int, ...], float]] = {}

    def find_best_additions(self, starts: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """Return the best term sets that result from adding one term to any of ``starts``."""
        scores: dict[tuple[int, ...], float] = {}
        for start in starts:
            if start not in self._score_cache:
                self._score_cache[start] = self._score_additions(list(start))
            scores |= self._score_cache[start]
        return sorted(scores, key=scores.__getitem__)[:_BEAM_WIDTH]

    def _score_additions(self, selected: list[int]) -> dict[tuple[int, ...], float]:
        rows, selected_overlap = self.gram[selected], self.overlap[selected]
        inverse = np.linalg.inv(rows[:, selected])
        residual_variance = self.gram.diagonal() - np.einsum("ij,ij->j", rows, inverse @ rows)
        overlap = self.overlap - selected_overlap @ inverse @ rows
        # Exclude nearly collinear terms, which would have large coefficients that cancel.
        (candidates,) = np.nonzero(residual_variance > 1e-3)
        reduction = overlap[candidates] ** 2 / residual_variance[candidates]
        misfit = 1 - selected_overlap @ inverse @ selected_overlap - reduction + self.floor
        score = misfit * self.penalties[candidates] * self.penalties[selected].prod()
        return {
            tuple(sorted([*selected, int(candidates[i])])): score[i]
            for i in np.argsort(score)[:_BEAM_WIDTH]
        }


def _tune_factors(products: Products, values: Values, target: Target) -> Products:
    """Optimize the centers and widths of ``products`` locally."""
    free_factors = [
        (i, j, values[f.column.name].std())
        for i, product in enumerate(products)
        for j, f in enumerate(product)
        if f.function in (*SCALED_FUNCTIONS, "square", "cube")
        or (f.function == "linear" and len(product) > 1)
    ]
    if not free_factors:
        return products

    def shift_factors(offsets: np.ndarray, round_values: bool = False) -> Products:
        result = [list(product) for product in products]
        for (i, j, spread), (shift, log_scale) in zip(
            free_factors, offsets.reshape(-1, 2), strict=True
        ):
            factor = products[i][j]
            center = factor.center + shift * spread
            width = factor.width * (np.exp(log_scale) if factor.function in SCALED_FUNCTIONS else 1)
            if round_values:
                center, width = round_to_spread(center, spread), round_significant(width)
            result[i][j] = replace(factor, center=center, width=width)
        return tuple(map(tuple, result))

    initial_weights, misfit = target.fit(_evaluate_terms(products, values))

    regularization, n_weights = 0.05 * np.sqrt(misfit), len(initial_weights)

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        weights, offsets = parameters[:n_weights], parameters[n_weights:]
        q = weights[0] + weights[1:] @ _evaluate_terms(shift_factors(offsets), values)
        return np.append(target.compute_residuals(q) / np.sqrt(len(q)), regularization * offsets)

    def compute_jacobian(parameters: np.ndarray) -> np.ndarray:
        weights, offsets = parameters[:n_weights], parameters[n_weights:]
        term_values = _evaluate_terms(shift_factors(offsets), values)
        q = weights[0] + weights[1:] @ term_values
        gradients = [np.ones_like(q), *term_values]
        for k, perturbation in enumerate(_FINITE_DIFFERENCE_STEP * np.eye(len(offsets))):
            i = free_factors[k // 2][0]
            change = (
                evaluate_product(shift_factors(offsets + perturbation)[i], values) - term_values[i]
            )
            gradients.append(change * (weights[1 + i] / _FINITE_DIFFERENCE_STEP))
        row_gradients = np.array(gradients) * (target.compute_slopes(q) / np.sqrt(len(q)))
        return np.hstack([row_gradients, regularization * np.eye(len(parameters))[:, n_weights:]]).T

    max_abs_parameters = np.r_[np.full(n_weights, np.inf), np.tile([3.0, 1.5], len(free_factors))]
    initial_guess = np.r_[initial_weights, np.zeros(2 * len(free_factors))]
    solution = optimize.least_squares(
        compute_residuals,
        initial_guess,
        compute_jacobian,
        bounds=(-max_abs_parameters, max_abs_parameters),
        x_scale="jac",
        ftol=1e-3,
        max_nfev=12,
    )
    return shift_factors(solution.x[n_weights:], round_values=True)


def _build_expression(products: Products, values: Values, target: Target) -> Expression:
    """Fit and round the constants, so that the printed formula is exact, and sort terms by size."""
    term_values = _evaluate_terms(products, values)
    weights = target.fit(term_values)[0]
    coefficients = np.array([round_significant(weight, 4) for weight in weights[1:]])
    constant = weights[0] + term_values.mean(axis=1) @ (weights[1:] - coefficients)
    order = np.argsort(-np.abs(coefficients) * term_values.std(axis=1), kind="stable")
    return Expression(
        round_to_spread(constant, target.q.std() / 10),
        tuple(coefficients[order].tolist()),
        tuple(products[term] for term in order),
    )


def _evaluate_terms(products: Sequence[Product], values: Values) -> np.ndarray:
    return np.array([evaluate_product(product, values) for product in products])


def _compute_penalty(products: Sequence[Product]) -> float:
    return (1 + _COMPLEXITY_PENALTY) ** sum(map(compute_complexity, products))
