"""Formatting of expressions as text, as LaTeX, and as Lepton, which OpenMM and PLUMED parse.

Column names are user input. They are escaped in text and LaTeX, and never appear in Lepton.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.explain.formulas.expression import Expression, Factor
from ops_committor_xai.utils.text_formatting import escape_control_characters

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "{}$&#_%"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
)


@dataclass(frozen=True)
class _Notation:
    """Templates in which ``{u}`` is the argument, and ``{b}`` is it with any needed brackets."""

    functions: Mapping[str, str]
    brackets: str
    quotient: str
    times: str
    format_number: Callable[[float], str]

    def format_expression(
        self, expression: Expression, format_variable: Callable[[Column], str]
    ) -> str:
        text = self.format_number(expression.constant)
        for coefficient, product in zip(expression.coefficients, expression.products, strict=True):
            factors = [
                self._format_factor(factor, format_variable(factor.column)) for factor in product
            ]
            text += self._format_addend(coefficient) + "".join(
                self.times + factor for factor in factors
            )
        return text

    def _format_addend(self, value: float) -> str:
        return f" {'-' if value < 0 else '+'} {self.format_number(abs(value))}"

    def _format_factor(self, factor: Factor, variable: str) -> str:
        argument = bracketed = variable
        if factor.center:
            argument = variable + self._format_addend(-factor.center)
            bracketed = self.brackets.format(argument)
        if factor.width != 1:
            argument = self.quotient.format(
                u=argument, b=bracketed, w=self.format_number(factor.width)
            )
            bracketed = self.brackets.format(argument)
        return self.functions[factor.function].format(u=argument, b=bracketed)


def _format_plain_number(value: float) -> str:
    return f"{value + 0.0:.12g}"


def _format_latex_number(value: float) -> str:
    digits, _, exponent = _format_plain_number(value).partition("e")
    return rf"{digits} \times 10^{{{int(exponent)}}}" if exponent else digits


_CALLS = {name: f"{name}({{u}})" for name in ("log", "asinh", "tanh", "sin", "cos")}
_POWERS = {"linear": "{b}", "square": "{b}^2", "cube": "{b}^3"}
_TEXT = _Notation(
    _CALLS | _POWERS | {"inverse": "{b}^-1", "gauss": "exp(-{b}^2)"},
    "({})",
    "{b}/{w}",
    "*",
    _format_plain_number,
)
_LEPTON = _Notation(
    {
        **_TEXT.functions,
        "inverse": "(1/{b})",
        "gauss": "exp(-({b}^2))",
        "asinh": "log({b}+sqrt({b}^2+1))",
    },
    "({})",
    "{b}/{w}",
    "*",
    _format_plain_number,
)
_LATEX = _Notation(
    {name: rf"\{name}\left({{u}}\right)" for name in ("tanh", "sin", "cos")}
    | _POWERS
    | {
        "inverse": "{b}^{{-1}}",
        "log": r"\ln\left({u}\right)",
        "asinh": r"\operatorname{{arsinh}}\left({u}\right)",
        "gauss": r"\exp\left(-{b}^2\right)",
    },
    r"\left({}\right)",
    r"\frac{{{u}}}{{{w}}}",
    r"\,",
    _format_latex_number,
)


def format_text(expression: Expression) -> str:
    """Format the expression on one line, with non-identifier names in square brackets."""

    def format_variable(column: Column) -> str:
        function, name = _split_angle_name(column)
        if not function and name.isidentifier():
            return name
        return function + "[" + escape_control_characters(name).replace("]", r"\]") + "]"

    return _TEXT.format_expression(expression, format_variable)


def format_latex(expression: Expression) -> str:
    """Format the expression for LaTeX's math mode, with amsmath."""

    def format_variable(column: Column) -> str:
        function, name = _split_angle_name(column)
        text = rf"\text{{{escape_control_characters(name).translate(_LATEX_ESCAPES)}}}"
        if function:
            return rf"\{function}({text})"
        return text if name.isidentifier() else f"[{text}]"

    return _LATEX.format_expression(expression, format_variable)


def format_lepton(expression: Expression, variables: Mapping[Column, str]) -> str:
    """Format the expression for OpenMM and PLUMED, with ``variables`` in place of the columns."""
    return _LEPTON.format_expression(expression, variables.__getitem__).replace(" ", "")


def _split_angle_name(column: Column) -> tuple[str, str]:
    """Return ``("sin", "phi")`` for a dihedral's sine, and ``("", name)`` for other columns."""
    function = column.kind.removesuffix("_dihedral")
    if function in ("sin", "cos") and column.name == f"{function} {column.group}":
        return function, column.group
    return "", column.name
