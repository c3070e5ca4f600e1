"""Formatting of lists and durations in messages and reports."""

from __future__ import annotations

from collections.abc import Sequence


def format_list(
    items: Sequence[str],
    limit: int | None = None,
    separator: str = ", ",
    overflow_format: str = " and {} more",
) -> str:
    """Join the first ``limit`` items, then ``overflow_format`` filled with the omitted count."""
    omitted_count = 0 if limit is None else len(items) - limit
    return separator.join(items[:limit]) + (
        overflow_format.format(omitted_count) if omitted_count > 0 else ""
    )


def format_duration(seconds: float) -> str:
    """Format a duration with two significant digits, in the unit that suits it."""
    units = {"h": 3600.0, "min": 60.0, "s": 1.0, "ms": 1e-3, "µs": 1e-6}
    unit = next((unit for unit, size in units.items() if seconds >= size), "µs")
    return f"{float(f'{seconds / units[unit]:.2g}'):,g} {unit}"


def escape_control_characters(text: str) -> str:
    """Replace line breaks and other control characters in ``text`` by escape sequences."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
