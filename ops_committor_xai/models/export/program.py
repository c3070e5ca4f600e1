"""A coordinate as variables and expressions, in the Lepton syntax that OpenMM and PLUMED share."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

type Images = Literal["minimum", "whole", "none"]
"""Whether vectors are minimum images, lie within whole molecules, or ignore the box."""


class InexpressibleError(ValueError):
    """The target cannot compute a column or a network."""

    def __str__(self) -> str:
        return (
            "OpenMM's or PLUMED's expressions cannot represent this coordinate. Use a shorter one."
        )


@dataclass(frozen=True)
class Center:
    """A weighted mean position of nearby atoms."""

    atoms: tuple[int, ...]
    weights: tuple[float, ...]
    images: Images


@dataclass(frozen=True)
class Geometry:
    """The distance, angle or dihedral of two, three or four points."""

    points: tuple[int | Center, ...]
    images: Images


@dataclass(frozen=True)
class PairSum:
    """The sum of ``function``, an expression in x, over the distances below ``cutoff``."""

    centers: tuple[int, ...]
    neighbors: tuple[int, ...]
    function: str
    cutoff: float
    images: Images


@dataclass(frozen=True)
class LinearCombination:
    """Σ coefficient × variable."""

    coefficients: tuple[tuple[str, float], ...]

    def __str__(self) -> str:
        # Lepton copies each subtree at every level, so a balanced sum compiles much faster.
        terms = [f"{format_number(c)}*{name}" for name, c in self.coefficients]
        while len(terms) > 1:
            terms = [f"({'+'.join(terms[k : k + 2])})" for k in range(0, len(terms), 2)]
        return terms[0]


@dataclass(frozen=True)
class OrderStatistic:
    """The value of rank ``rank``, counted from 0, among ``variables`` in ascending order."""

    variables: tuple[str, ...]
    rank: int


type Definition = Geometry | PairSum | LinearCombination | OrderStatistic | str


@dataclass
class Program:
    """Named definitions, each of which uses only earlier ones. Equal definitions share a name.

    Attributes
    ----------
    comments : dict
        A description of some variables. It is user text.
    links : list
        Pairs (atom, earlier bonded atom) that join the molecules of ``"whole"`` geometries.
    result : str
        The expression of the coordinate.
    """

    names: dict[Definition, str] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)
    links: list[tuple[int, int]] = field(default_factory=list)
    result: str = ""

    def define(self, definition: Definition, comment: str = "") -> str:
        """Add a definition, and return its name."""
        name = self.names.setdefault(definition, f"v{len(self.names) + 1}")
        if comment:
            self.comments.setdefault(name, comment)
        return name

    def define_sum(self, terms: Mapping[str, float] | Iterable[str]) -> str:
        """Add the sum of variables, each with a coefficient or else with 1, and return its name."""
        coefficients = terms if isinstance(terms, Mapping) else dict.fromkeys(terms, 1.0)
        nonzero = tuple((name, float(c)) for name, c in coefficients.items() if c)
        return self.define(LinearCombination(nonzero)) if nonzero else "0"

    def get_definitions[T](self, kind: type[T]) -> dict[str, T]:
        """Map the name of each definition of the type `kind` to the definition."""
        return {name: item for item, name in self.names.items() if isinstance(item, kind)}


def find_variables(expression: str) -> list[str]:
    """Return the variable names in `expression`, with repetitions."""
    return re.findall(r"\bv\d+\b", expression)


def format_number(value: float) -> str:
    """Format a number exactly, in parentheses if it is negative."""
    return f"({float(value)!r})" if value < 0 else repr(abs(float(value)))
