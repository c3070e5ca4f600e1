"""Imports of optional dependencies."""

from __future__ import annotations

import importlib
from types import ModuleType


def import_optional(module: str, *, extra: str) -> ModuleType:
    """Import ``module``, or raise an `ImportError` that names the ``extra`` to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This feature needs {module}, which is not installed. Run: "
            f'pip install "ops_committor_xai[{extra}]"'
        ) from error
