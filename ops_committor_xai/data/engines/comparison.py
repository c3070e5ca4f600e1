"""Comparing nested settings, and naming the first difference."""

from __future__ import annotations

import math
from collections.abc import Mapping

# Values pass through text and single precision, and unit conversions round differently.
_RELATIVE_TOLERANCE = 1e-6
_ABSOLUTE_TOLERANCE = 1e-30
_MAX_VALUE_LENGTH = 80


def find_difference(first: object, second: object, label: str) -> str | None:
    """Describe the first difference between two JSON-like values, or return None.

    None, and a key that one side lacks, stand for unknown values and match anything.
    """
    if first is None or second is None or first == second:
        return None
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        items = ((first[key], second[key], f"{label} > {key}") for key in first if key in second)
    elif isinstance(first, list | tuple) and isinstance(second, list | tuple):
        if len(first) != len(second):
            return format_difference(f"the length of {label}", len(first), len(second))
        pairs = enumerate(zip(first, second, strict=True))
        items = ((a, b, f"{label}[{index}]") for index, (a, b) in pairs if a != b)
    else:
        return None if _are_close(first, second) else format_difference(label, first, second)
    return next(filter(None, (find_difference(*item) for item in items)), None)


def format_difference(label: str, first: object, second: object) -> str:
    """Format the two values of a setting."""
    return f"{label} is {_format_value(first)} in one and {_format_value(second)} in the other"


def parse_number(text: str) -> float | str:
    """Return ``text`` as a float if it is a number, and otherwise unchanged."""
    try:
        return float(text)
    except ValueError:
        return text


def _are_close(first: object, second: object) -> bool:
    if not (isinstance(first, int | float) and isinstance(second, int | float)):
        return False
    if math.isnan(first) and math.isnan(second):
        return True
    # Integers are indices and counts, which have no rounding error.
    return not (float(first).is_integer() and float(second).is_integer()) and math.isclose(
        first, second, rel_tol=_RELATIVE_TOLERANCE, abs_tol=_ABSOLUTE_TOLERANCE
    )


def _format_value(value: object) -> str:
    text = f"{value:.8g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}..."
