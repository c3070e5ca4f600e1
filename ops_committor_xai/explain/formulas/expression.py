"""A formula as plain data: a constant plus terms, each a product of functions of one column."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.utils.exceptions import UnsupportedVersionError

#: Each is applied to u = (x - center) / width.
FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "linear": lambda u: u,
    "square": np.square,
    "cube": lambda u: u * u * u,
    "inverse": np.reciprocal,
    "log": np.log,
    "asinh": np.arcsinh,
    "tanh": np.tanh,
    "gauss": lambda u: np.exp(-u * u),
    "sin": np.sin,
    "cos": np.cos,
}
_DERIVATIVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "linear": np.ones_like,
    "square": lambda u: 2 * u,
    "cube": lambda u: 3 * u * u,
    "inverse": lambda u: -1 / (u * u),
    "log": np.reciprocal,
    "asinh": lambda u: 1 / np.sqrt(1 + u * u),
    "tanh": lambda u: 1 - np.tanh(u) ** 2,
    "gauss": lambda u: -2 * u * np.exp(-u * u),
    "sin": np.cos,
    "cos": lambda u: -np.sin(u),
}


@dataclass(frozen=True)
class Factor:
    """``function`` of (``column`` - ``center``) / ``width``."""

    column: Column
    function: str = "linear"
    center: float = 0.0
    width: float = 1.0

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS:
            raise UnsupportedVersionError(
                f"The formula uses the function {self.function!r}, which this version of "
                "ops_committor_xai does not have: upgrade it."
            )

    def __call__(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        return FUNCTIONS[self.function]((values[self.column.name] - self.center) / self.width)

    def compute_slope(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Compute the derivative by the column."""
        argument = (values[self.column.name] - self.center) / self.width
        return _DERIVATIVES[self.function](argument) / self.width


type Product = tuple[Factor, ...]


def evaluate_product(factors: Product, values: Mapping[str, np.ndarray]) -> np.ndarray:
    """Evaluate the product of ``factors`` on ``values``, which maps column names to arrays."""
    result = factors[0](values)
    for factor in factors[1:]:
        result = result * factor(values)
    return result


@dataclass(frozen=True)
class Expression:
    """``constant`` + Σ coefficient × product."""

    constant: float
    coefficients: tuple[float, ...]
    products: tuple[Product, ...]

    @property
    def columns(self) -> tuple[Column, ...]:
        """The columns of all factors, in order of first occurrence."""
        return tuple(dict.fromkeys(f.column for product in self.products for f in product))

    def __call__(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        terms = zip(self.coefficients, self.products, strict=True)
        return self.constant + np.sum([c * evaluate_product(p, values) for c, p in terms], axis=0)

    def to_dict(self) -> dict[str, Any]:
        """Convert the expression to JSON data."""
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Expression:
        """Restore an expression from the result of ``to_dict``."""
        products = tuple(
            tuple(
                Factor(Column(**f["column"]), f["function"], float(f["center"]), float(f["width"]))
                for f in product
            )
            for product in stored["products"]
        )
        return cls(float(stored["constant"]), tuple(map(float, stored["coefficients"])), products)
