"""The candidate terms of a formula."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.explain.formulas.expression import Factor, Product

#: Functions whose center and width are both optimized after the term is selected.
SCALED_FUNCTIONS = ("tanh", "gauss", "asinh")

_MAX_LINEAR_COLUMNS = 600
_MAX_NONLINEAR_COLUMNS = 12
_MAX_PRODUCT_COLUMNS = 8
_COMPLEXITY = {"linear": 0, "sin": 0, "cos": 0, "square": 1, "log": 1, "inverse": 1, "cube": 2}


def build_candidate_terms(
    columns: Sequence[Column], values: Mapping[str, np.ndarray]
) -> list[Product]:
    """Build linear terms of all columns, and nonlinear terms and products of the leading ones.

    ``columns`` are in descending order of importance. Every term is finite for any frame.
    """
    terms: list[Product] = []
    product_factors: list[Factor] = []
    for rank, column in enumerate(columns[:_MAX_LINEAR_COLUMNS]):
        x = values[column.name]
        basic_factors = _build_basic_factors(column, x)
        terms += [(factor,) for factor in basic_factors]
        if rank < _MAX_NONLINEAR_COLUMNS and column.kind != "dihedral":
            terms += [(factor,) for factor in _build_nonlinear_factors(column, x)]
        if rank < _MAX_PRODUCT_COLUMNS:
            product_factors += basic_factors
            if column.kind != "dihedral":
                median, spread = np.median(x), x.std()
                product_factors.append(Factor(column, "linear", round_to_spread(x.mean(), spread)))
                product_factors.append(
                    Factor(
                        column, "tanh", round_to_spread(median, spread), round_significant(spread)
                    )
                )
    pairs = combinations(dict.fromkeys(product_factors), 2)
    return terms + [(a, b) for a, b in pairs if a.column != b.column]


def compute_complexity(product: Product) -> float:
    """Score a term's complexity. The named dihedral of a bond scores lower than its others."""
    return 2 * (len(product) - 1) + sum(
        _COMPLEXITY.get(f.function, 3) + 0.5 * bool(f.center) + (f.column.group != f.column.family)
        for f in product
    )


def round_significant(value: float, digits: int = 3) -> float:
    """Round ``value`` to ``digits`` significant digits."""
    return float(f"{value:.{digits}g}")


def round_to_spread(value: float, spread: float) -> float:
    """Round ``value`` to about a hundredth of ``spread``."""
    return round(float(value), 2 - int(np.ceil(np.log10(spread))))


def _build_basic_factors(column: Column, x: np.ndarray) -> list[Factor]:
    if column.kind == "dihedral":  # The raw angle is discontinuous at ±π.
        return [Factor(column, "sin"), Factor(column, "cos")]
    # Center a column whose mean is large, or rounding its coefficient would shift the formula.
    needs_centering = abs(x.mean()) > 10 * x.std()
    return [
        Factor(column, "linear", round_to_spread(x.mean(), x.std()) if needs_centering else 0.0)
    ]


def _build_nonlinear_factors(column: Column, x: np.ndarray) -> list[Factor]:
    spread = x.std()
    centers = [round_to_spread(x.mean() + shift * spread, spread) for shift in (0, -1, 1, -2, 2)]
    factors = [Factor(column, "square", center) for center in (0.0, *centers)]
    factors.append(Factor(column, "cube", centers[0]))
    if column.kind == "distance" and x.min() > 0:
        factors += [Factor(column, "log"), Factor(column, "inverse")]
    for center in np.quantile(x, [0.2, 0.5, 0.8]):
        for function, width in (("tanh", spread), ("tanh", spread / 2), ("gauss", spread)):
            factors.append(
                Factor(column, function, round_to_spread(center, spread), round_significant(width))
            )
    for edge in np.quantile(x, [0.01, 0.99]):  # Like a logarithm, but defined for all reals.
        factors.append(
            Factor(column, "asinh", round_to_spread(edge, spread), round_significant(spread / 2))
        )
    return factors
