"""Normalizing arguments that take one item or several."""

from collections.abc import Iterable


def ensure_list[T](value: T | Iterable[T] | None) -> list[T]:
    """Return ``value`` as a list: empty for None, and of one item for a string or a scalar."""
    if value is None:
        return []
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value]  # type: ignore[list-item]
    return list(value)
