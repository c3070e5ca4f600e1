"""The description of the toy engine and of user-defined engines, live or stored."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
from openpathsampling.engines import DynamicsEngine, ExternalEngine

from ops_committor_xai.utils.units import strip_units

# The options that all engines have control execution, and do not affect the dynamics.
EXECUTION_OPTIONS = frozenset({*ExternalEngine._default_options, *DynamicsEngine._default_options})
# The fields of an engine that are described separately, or that only locate its files.
_OTHER_FIELDS = re.compile("options|topology|descriptor|template|prefix|.*dir(ectory)?")
_PROBE_SCALES = (0.1, 0.3, 1.0, 3.0)


def has_dynamics(record: Any) -> bool:
    """Return whether a stored engine has settings, unlike one that only carries a topology."""
    return bool(get_options(record).keys() - EXECUTION_OPTIONS)


def get_class_and_fields(value: Any) -> tuple[str, dict[str, Any]] | None:
    """Return the class name and fields of an OPS object or its stored record, otherwise None."""
    if isinstance(value, type):
        return None
    if hasattr(value, "to_dict"):
        return type(value).__name__, value.to_dict()
    if hasattr(value, "cls") and hasattr(value, "fields"):
        return value.cls, {key: item for key, item in value.fields.items() if key != "name"}
    return None


def get_options(engine: Any) -> Mapping[str, Any]:
    """Return the options of an engine or of its stored record."""
    return _get_field(engine, "options") or {}


def get_parts(engine: Any) -> tuple[Any, Any, Any]:
    """Return the topology, potential and masses of an engine or of its stored record."""
    topology = _get_field(engine, "topology")
    if isinstance(engine, DynamicsEngine):
        return topology, _get_field(engine, "pes"), _get_field(engine, "mass")
    return topology, _get_field(topology, "pes"), _get_field(topology, "masses")


def get_temperature(engine: Any) -> float | None:
    """Return the temperature of the engine's integrator or of the engine, or None."""
    integrator = get_options(engine).get("integ") or _get_field(engine, "integrator") or engine
    temperature = _get_field(integrator, "temperature")
    return None if temperature is None else float(strip_units(temperature))


def describe_engine(engine: Any) -> dict[str, Any]:
    """Describe an engine or its stored record as JSON data, with None for unknown values."""
    topology, potential, masses = get_parts(engine)
    options = {
        key: value
        for key, value in get_options(engine).items()
        if key not in (*EXECUTION_OPTIONS, "n_steps_per_frame")
    }
    is_live = isinstance(engine, DynamicsEngine)
    class_name, engine_fields = get_class_and_fields(engine) or ("", {})
    description = {
        "class": class_name,
        **{key: item for key, item in engine_fields.items() if not _OTHER_FIELDS.fullmatch(key)},
        "integrator": options.pop("integ", None),
        **options,
        "potential": potential,
        "masses": _get_field(engine, "masses") if masses is None else masses,
    }
    if (dimension_count := _get_field(topology, "n_spatial")) and potential is not None:
        with suppress(TypeError, ValueError):
            description["masses"] = np.array(masses, dtype=float) * np.ones(dimension_count)
        if is_live:
            description["gradients"] = _probe_potential(potential, masses, dimension_count)
    return _to_json_data(description)


def _get_field(value: Any, name: str) -> Any:
    if not hasattr(value, "to_dict") and hasattr(value, "fields"):
        return value.fields.get(name)
    return getattr(value, name, None)


def _probe_potential(potential: Any, masses: Any, dimension_count: int) -> list[Any] | None:
    """Evaluate the gradient at fixed points, since a user's class may hide its parameters."""
    direction = np.cos(1.0 + 2.0 * np.arange(dimension_count))
    points = [
        SimpleNamespace(positions=scale * direction, velocities=0 * direction, mass=masses)
        for scale in _PROBE_SCALES
    ]
    with suppress(Exception), np.errstate(all="ignore"):
        return [np.round(potential.dVdx(point), 12) for point in points]
    return None


def _to_json_data(value: Any) -> Any:
    value = strip_units(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_json_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_data(item) for item in value]
    if isinstance(value, float) and np.isnan(value):
        return None
    if isinstance(value, int | float | str):
        return value
    if (parts := get_class_and_fields(value)) is None:
        return None
    description = {"class": parts[0], **_to_json_data(parts[1])}
    if parts[0] != "PES_Add":
        return description
    # A sum does not depend on the order or grouping of its terms.
    summands = (description["pes1"] or {}, description["pes2"] or {})
    terms = [term for summand in summands for term in summand.get("summands", [summand])]
    terms.sort(key=lambda term: str(sorted(term.items())))
    return {"class": parts[0], "summands": terms}
