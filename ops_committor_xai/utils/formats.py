"""JSON serialization and version checks shared by the stored formats."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd

from ops_committor_xai.utils.exceptions import CorruptFileError, UnsupportedVersionError


def to_json(value: object) -> str:
    """Serialize ``value`` as compact JSON, with arrays as lists and ``pandas.NA`` as null."""
    return json.dumps(value, separators=(",", ":"), default=_encode_value)


def as_json_data(value: object) -> Any:
    """Return ``value`` after a round trip through JSON."""
    return json.loads(to_json(value))


def require_version(version: int, max_version: int, subject: object) -> None:
    """Raise `UnsupportedVersionError` if ``version`` of ``subject`` exceeds ``max_version``."""
    if version > max_version:
        raise UnsupportedVersionError(
            f"{subject} has format version {version}, and this release reads up to {max_version}. "
            "Upgrade ops_committor_xai."
        )


@contextmanager
def wrap_definition_errors(name: str) -> Iterator[None]:
    """Report a missing or ill-typed value in the stored CV ``name`` as a `CorruptFileError`."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise CorruptFileError(
            f"The definition of the CV {name!r} is damaged ({error!r:.120}). Restore its file from "
            "a backup, or define the CV again."
        ) from error


def _encode_value(value: Any) -> object:
    # OPS restores a topology's formal charges as NA.
    return None if value is pd.NA else value.tolist()
