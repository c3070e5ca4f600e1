"""OPS volumes as states: names, fingerprints and vectorized evaluation."""

from __future__ import annotations

import hashlib
import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

import numpy as np
import openpathsampling as paths
from numpy.typing import ArrayLike
from openpathsampling import volume as ops_volume

from ops_committor_xai.cvs.library import find_library_function
from ops_committor_xai.cvs.scalars import compute_cv_values
from ops_committor_xai.frames.frames import Frames

UNKNOWN = 0.5
"""The result of `compute_membership` for a frame whose membership is undetermined."""

_COMBINATIONS: dict[type, tuple[str, Callable[[np.ndarray, np.ndarray], np.ndarray]]] = {
    ops_volume.UnionVolume: ("or", np.maximum),
    ops_volume.IntersectionVolume: ("and", np.minimum),
    ops_volume.RelativeComplementVolume: ("and not", lambda a, b: np.minimum(a, 1 - b)),
    ops_volume.SymmetricDifferenceVolume: (
        "xor",
        lambda a, b: np.maximum(np.minimum(a, 1 - b), np.minimum(1 - a, b)),
    ),
}
_RANGE_TYPES = (paths.CVDefinedVolume, paths.PeriodicCVDefinedVolume)
_MAX_KEYWORD_TEXT_LENGTH = 60
_LOWER_EDGES = {"3.141593": "-3.141593", "180": "-180", "6.283185": "0", "360": "0"}
_UPPER_EDGES = {"-3.141593": "3.141593", "-180": "180"}
# The mean distances between neighboring atoms of the probe configurations, in nm.
_PROBE_SPACINGS = (0.15, 0.2, 0.25, 0.3, 0.5, 1.0, 2.0, 4.0)

type StateProbes = Mapping[str, list[float]]
"""The values of each CV of some states on the configurations of `probe_state_cvs`."""


type StatesLike = Sequence[paths.Volume | str]
"""OPS volumes or the names of stored ones. The last of two is B."""


def get_state_names(volumes: Sequence[paths.Volume]) -> tuple[str, ...]:
    """Return each volume's name, or else the first unused letter from its index on."""
    names = [volume.name if volume.is_named else "" for volume in volumes]
    # A network names its unnamed states after their class, as in "[UnionVolume]".
    names = [
        "" if re.fullmatch(r"\[\w+\]", name) or names.count(name) > 1 else name for name in names
    ]
    for index, name in enumerate(names):
        letters = ascii_uppercase[index:] + ascii_uppercase
        unused_letters = (letter for letter in letters if letter not in names)
        names[index] = name or next(unused_letters, f"state {index}")
    return tuple(names)


def compute_state_key(volume: paths.Volume) -> str:
    """Compute a readable fingerprint of a volume that is stable across files and processes.

    A CV is identified by its library function and keywords. A user-defined function is identified
    by the CV's name and keywords, since its bytecode depends on the Python version and the script's
    path. `probe_state_cvs` identifies what it computes.
    """
    volume_type = type(volume)
    if volume_type in _RANGE_TYPES:
        cv = _describe_cv(volume.collectivevariable)
        low, high = volume.lambda_min, volume.lambda_max
        if getattr(volume, "wrap", False):
            # OPS wraps a bound at the edge of the period to the other edge on every load.
            edges = {f"{edge:.7g}" for edge in (volume.period_min, volume.period_max)}
            low = volume.period_min if f"{low:.7g}" in edges else low
            high = volume.period_max if f"{high:.7g}" in edges else high
        return f"{low:.7g} <= {cv} < {high:.7g}"
    if volume_type in _COMBINATIONS:
        operator = _COMBINATIONS[volume_type][0]
        parts = [compute_state_key(volume.volume1), compute_state_key(volume.volume2)]
        return "(" + f" {operator} ".join(parts if operator == "and not" else sorted(parts)) + ")"
    if volume_type is ops_volume.NegatedVolume:
        return f"not {compute_state_key(volume.volume)}"
    label = getattr(volume, "state", volume.name if volume.is_named else "")
    return f"{getattr(volume, 'cls', volume_type.__name__)}({label})"


def upgrade_state_key(key: str) -> str:
    """Convert a version 1 key, in which an angle's bound may be at either edge of its period."""

    def move_bounds(match: re.Match[str]) -> str:
        low, cv, high = match.groups()
        if float(low) > float(high):
            low, high = _LOWER_EDGES.get(low, low), _UPPER_EDGES.get(high, high)
        return f"{low} <= {cv} < {high}"

    return re.sub(r"(-?[\d.]+) <= ([^<]*) < (-?[\d.]+)(?=$|[ )])", move_bounds, key)


def probe_state_cvs(volumes: Sequence[paths.Volume], template: Frames) -> StateProbes:
    """Evaluate the volumes' CVs on fixed configurations with the topology of ``template``.

    The values identify a function regardless of its name, its bytecode and the Python version. A
    CV that cannot be evaluated on these configurations is omitted.
    """
    atom_count, dimension_count = template.shape[1:]
    # The fractional parts of multiples of an irrational number are the same in every library.
    indices = np.arange(1, len(_PROBE_SPACINGS) * atom_count * dimension_count + 1)
    fractions = (indices**2 % 1_000_003 * math.sqrt(2) % 1).reshape(-1, *template.shape[1:])
    widths = np.array(_PROBE_SPACINGS)[:, None, None] * atom_count ** (1 / 3)
    box = None if atom_count == 1 else widths * np.eye(3)
    frames = Frames((fractions - 0.5) * widths, box, template.topology)
    probes = {}

    def probe(label: str, evaluate: Callable[[], ArrayLike]) -> np.ndarray:
        if label not in probes:
            with suppress(Exception), np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                probes[label] = np.nan_to_num(np.asarray(evaluate(), dtype=float)).tolist()
        return np.empty(0)

    for volume in volumes:
        compute_membership(
            volume,
            lambda cv: probe(_describe_cv(cv), lambda: compute_cv_values(cv, frames)),
            lambda part: probe(compute_state_key(part), lambda: evaluate_volumes([part], frames)),
        )
    return probes


def find_redefined_cv(first: StateProbes, second: StateProbes) -> str | None:
    """Return a CV that both sides describe equally, but whose values differ."""
    shared = (label for label in first if label in second)
    return next((cv for cv in shared if not _are_values_close(first[cv], second[cv])), None)


def translate_state_keys(
    keys: Sequence[str], probes: StateProbes, reference: StateProbes
) -> tuple[str, ...]:
    """Rewrite ``keys`` with the reference's description of each CV that has the same values."""
    for label in probes.keys() - reference.keys():
        # A function that is nearly constant on the probes cannot be identified by them.
        if len(set(np.ravel(probes[label]))) > len(_PROBE_SPACINGS) // 2:
            for other in (
                cv for cv in reference if _are_values_close(probes[label], reference[cv])
            ):
                keys = [key.replace(f" <= {label} < ", f" <= {other} < ") for key in keys]
    return tuple(map(normalize_state_key, keys))


def normalize_state_key(key: str) -> str:
    """Sort the operands of the commutative combinations in a key, after a CV was renamed."""
    if not key.startswith("("):
        return key
    depth = 0
    for match in re.finditer(r"[()]| (and not|and|or|xor) ", key):
        depth += {"(": 1, ")": -1}.get(match[0], 0)
        if match[1] and depth == 1:
            parts = [*map(normalize_state_key, (key[1 : match.start()], key[match.end() : -1]))]
            return "(" + match[0].join(parts if match[1] == "and not" else sorted(parts)) + ")"
    return key


def describe_call(name: str, module: str, function: str, keywords: Mapping[str, Any]) -> str:
    """Format a CV for `compute_state_key`."""
    formatted = {key: _format_keyword_value(value) for key, value in keywords.items()}
    text = ", ".join(f"{key}={formatted[key]}" for key in sorted(formatted) if formatted[key])
    if len(text) > _MAX_KEYWORD_TEXT_LENGTH:
        text = hashlib.blake2b(text.encode(), digest_size=6).hexdigest()
    function_name = find_library_function(module, function) or name
    return f"{function_name}({text})" if text else function_name


def compute_membership(
    volume: paths.Volume,
    get_cv_values: Callable[[paths.CollectiveVariable], np.ndarray],
    evaluate_other: Callable[[paths.Volume], ArrayLike],
) -> np.ndarray:
    """Compute 1 for frames inside ``volume``, 0 outside, and `UNKNOWN` if a NaN decides.

    ``get_cv_values`` returns a CV's value in every frame. ``evaluate_other`` returns the membership
    in a volume that is not one of OPS's ranges and combinations.
    """
    volume_type = type(volume)
    if volume_type in _COMBINATIONS:
        parts = (
            compute_membership(part, get_cv_values, evaluate_other)
            for part in (volume.volume1, volume.volume2)
        )
        return _COMBINATIONS[volume_type][1](*parts)
    if volume_type is ops_volume.NegatedVolume:
        return 1 - compute_membership(volume.volume, get_cv_values, evaluate_other)
    if volume_type not in _RANGE_TYPES:
        return np.asarray(evaluate_other(volume), dtype=float)
    x = np.array(get_cv_values(volume.collectivevariable), dtype=float)
    if getattr(volume, "wrap", False):
        is_outside_period = np.isfinite(x) & ((x <= volume.period_min) | (x >= volume.period_max))
        x[is_outside_period] = [volume.do_wrap(value) for value in x[is_outside_period]]
    above, below = x >= volume.lambda_min, (x < volume.lambda_max) | (volume.lambda_max == np.inf)
    wraps_around = (
        volume_type is paths.PeriodicCVDefinedVolume and volume.lambda_min > volume.lambda_max
    )
    return np.where(np.isnan(x), UNKNOWN, above | below if wraps_around else above & below)


def evaluate_volumes(volumes: Sequence[paths.Volume], frames: Frames) -> np.ndarray:
    """Return whether each frame lies in each volume, with shape (n_frames, n_volumes)."""
    return evaluate_volumes_lazily(
        volumes,
        lambda cv: compute_cv_values(cv, frames),
        lambda: frames.snapshots or frames.to_snapshots(),
    )


def evaluate_volumes_lazily(
    volumes: Sequence[paths.Volume],
    get_cv_values: Callable[[paths.CollectiveVariable], np.ndarray],
    get_snapshots: Callable[[], Iterable[paths.BaseSnapshot]],
) -> np.ndarray:
    """Evaluate volumes like `evaluate_volumes`, with frame data that is requested on demand.

    ``get_snapshots`` is called only for volumes of a user-defined class.
    """

    def evaluate_snapshots(volume: paths.Volume) -> list[bool]:
        return [bool(volume(snapshot)) for snapshot in get_snapshots()]

    memberships = [
        compute_membership(volume, get_cv_values, evaluate_snapshots) for volume in volumes
    ]
    return np.stack(memberships, axis=1) == 1


def find_containing_volumes(
    volumes: Sequence[paths.Volume], snapshot: paths.BaseSnapshot
) -> list[int]:
    """Return the indices of the volumes that contain one snapshot."""
    return [index for index, volume in enumerate(volumes) if volume(snapshot)]


def _are_values_close(first: list[float], second: list[float]) -> bool:
    same_shape = np.shape(first) == np.shape(second)
    return same_shape and np.allclose(first, second, rtol=1e-4, atol=1e-5)


def _describe_cv(cv: paths.CollectiveVariable) -> str:
    if hasattr(cv, "key_text"):
        return cv.key_text
    function = getattr(cv, "cv_callable", None) or getattr(cv, "func", None)
    module, name = (getattr(function, key, None) or "" for key in ("__module__", "__name__"))
    return describe_call(cv.name, module, name, getattr(cv, "kwargs", {}))


def _format_keyword_value(value: object) -> str:
    """Format numbers, strings and arrays of them canonically, and other values as empty."""
    try:
        array = (
            np.asarray(value)
            if isinstance(value, list | tuple | np.ndarray | int | float | str)
            else None
        )
    except ValueError:
        return ""
    return json.dumps(array.tolist()) if array is not None and array.dtype.kind in "biufU" else ""
