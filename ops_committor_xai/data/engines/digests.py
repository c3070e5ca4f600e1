"""The hashes by which version 1 shot files identify their dynamics. They must never change."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import openmm
from openpathsampling.engines import DynamicsEngine

from ops_committor_xai.data.engines import generic
from ops_committor_xai.utils.units import strip_units

type Digests = dict[str, list[str]]
"""For ``system`` and ``dynamics``, each hash that a file of these dynamics may have."""

_IGNORED_ATTRIBUTES = re.compile(' (openmmVersion|version|randomSeed|rngSeed|name)="[^"]*"')
_DIFFERENCES = {
    "system": "the system's atoms, masses or forces differ",
    "dynamics": "the integrator, its settings or the steps per frame differ",
}


def find_digest_difference(
    first: Mapping[str, list[str]], second: Mapping[str, list[str]]
) -> str | None:
    """Describe which digests differ, or return None. A missing digest matches any."""
    for key, difference in _DIFFERENCES.items():
        if first.get(key) and second.get(key) and set(first[key]).isdisjoint(second[key]):
            return difference
    return None


def compute_openmm_digests(
    system_xml: str,
    changed_parameters: Mapping[str, float],
    integrator: openmm.Integrator,
    steps_per_frame: int | None,
) -> Digests:
    """Hash an OpenMM System and integrator."""
    system = _IGNORED_ATTRIBUTES.sub("", system_xml), changed_parameters
    digests = {"system": [_compute_digest(system)]}
    # The hash of a variable-step integrator includes the size of its last step, which is unknown.
    if not type(integrator).__name__.startswith("Variable"):
        digests["dynamics"] = [_compute_digest((_describe_integrator(integrator), steps_per_frame))]
    return digests


def compute_gromacs_digests(top_contents: str, mdp: Mapping[str, str]) -> Digests:
    """Hash the top and mdp files of a GROMACS engine."""
    settings = {key: value for key, value in mdp.items() if not key.endswith("seed")}
    return {"system": [_compute_digest(top_contents)], "dynamics": [_compute_digest(settings)]}


def compute_generic_digests(engine: Any) -> Digests:
    """Hash any other engine or its stored record."""
    options = generic.get_options(engine)
    is_live = isinstance(engine, DynamicsEngine)
    values = {
        "system": (type(engine).__name__ if is_live else engine.cls, generic.get_parts(engine)),
        "dynamics": {key: options[key] for key in options.keys() - generic.EXECUTION_OPTIONS},
    }
    # OPS stores a NumPy scalar as null, and a function as code: their hashes cannot be recovered.
    return {
        key: [_compute_digest(value)]
        for key, value in values.items()
        if is_live or not re.search(r'null|"Function"', _serialize_value(value))
    }


def _describe_integrator(integrator: openmm.Integrator) -> object:
    if not isinstance(integrator, openmm.CustomIntegrator):
        return _IGNORED_ATTRIBUTES.sub("", openmm.XmlSerializer.serialize(integrator))
    steps = [integrator.getComputationStep(i) for i in range(integrator.getNumComputations())]
    assigned = {variable for _, variable, _ in steps}
    names = map(integrator.getGlobalVariableName, range(integrator.getNumGlobalVariables()))
    constants = {n: integrator.getGlobalVariableByName(n) for n in names if n not in assigned}
    return steps, constants, strip_units(integrator.getStepSize())


def _compute_digest(value: object) -> str:
    canonical_text = json.dumps(json.loads(_serialize_value(value), parse_int=float))
    return hashlib.sha256(canonical_text.encode()).hexdigest()


def _serialize_value(value: object) -> str:
    return json.dumps(value, default=_to_json_data, sort_keys=True)


def _to_json_data(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if openmm.unit.is_quantity(value):
        return strip_units(value)
    if parts := generic.get_class_and_fields(value):
        return parts
    return getattr(value, "__qualname__", type(value).__name__)
