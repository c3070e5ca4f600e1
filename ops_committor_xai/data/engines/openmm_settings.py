"""The meaning of an OpenMM System's and integrator's XML."""

from __future__ import annotations

import hashlib
import html
import pickletools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any
from xml.etree import ElementTree as ET

import numpy as np
import openmm
from openpathsampling.engines.openmm.engine import OpenMMEngine

from ops_committor_xai.data.engines.comparison import (
    find_difference,
    format_difference,
    parse_number,
)
from ops_committor_xai.utils.exceptions import UntrustedCodeError
from ops_committor_xai.utils.units import BOLTZMANN, strip_units

type Description = tuple[Mapping[str, str], Mapping[str, float]]
"""The XML of ``system`` and ``integrator``, and the context's parameters."""

_CODE_FORCES = re.compile("PythonForce|TorchForce")
_CODE_ATTRIBUTES = re.compile(r' (function|encodedFileContents)="([0-9a-fA-F]*)"')
_IRRELEVANT_ATTRIBUTES = frozenset({"openmmVersion", "version", "randomSeed", "rngSeed"})
_IRRELEVANT_TEXT = re.compile(f' ({"|".join(_IRRELEVANT_ATTRIBUTES)})="[^"]*"')
# The attributes of thermostats and barostats that are defaults of context parameters, with the
# static methods that return the parameters' names.
_PARAMETER_METHODS = {
    "temperature": "Temperature",
    "pressure": "Pressure",
    "pressurex": "PressureX",
    "pressurey": "PressureY",
    "pressurez": "PressureZ",
    "surfaceTension": "SurfaceTension",
    "frequency": "CollisionFrequency",
}
_UNORDERED_LISTS = frozenset(
    {"Angles", "Bonds", "Constraints", "Exceptions", "Exclusions", "GlobalParameters", "Torsions"}
)
_BONDED_FORCES = re.compile(
    r"(Harmonic|Custom)(Bond|Angle)Force|(Periodic|RB|Custom)TorsionForce|DrudeForce"
)
_MAX_BOND_LENGTH = 0.3
_REST_LENGTH = re.compile(r'<(?:Bond|Constraint) d="([^"]*)"(?: k="[^"]*")? p1="(\d+)" p2="(\d+)"')
_PERIODIC_METHODS = {"AmoebaMultipoleForce": 1, "AmoebaVdwForce": 1, "HippoNonbondedForce": 1}
_FORCE_GROUP_REFERENCE = re.compile(r"\b(f|energy)\d+\b|integrationForceGroups=\"(?!-1\")")


def contains_code(xml: str) -> bool:
    """Return whether deserializing ``xml`` could run code."""
    return bool(_CODE_FORCES.search(html.unescape(xml)))


def remove_code(xml: str) -> str:
    """Replace the pickles and scripts in a System's XML by their digests."""
    return _CODE_ATTRIBUTES.sub(_format_code_digest, xml) if contains_code(xml) else xml


def serialize_integrator(integrator: openmm.Integrator) -> str:
    """Return an integrator's XML."""
    try:
        return openmm.XmlSerializer.serialize(integrator)
    except openmm.OpenMMException as error:
        raise ValueError(
            f"OpenMM cannot serialize a {type(integrator).__name__}, so it can be neither copied "
            "nor stored. Use another integrator."
        ) from error


def deserialize_integrator(xml: str) -> openmm.Integrator:
    """Invert `serialize_integrator`."""
    if contains_code(xml):
        raise UntrustedCodeError("The integrator's XML contains code. Pass the engine as engine=.")
    return openmm.XmlSerializer.deserialize(xml)


def iter_integrators(integrator: openmm.Integrator) -> Iterator[openmm.Integrator]:
    """Yield an integrator, or the parts of a compound one with the current part first."""
    if not isinstance(integrator, openmm.CompoundIntegrator):
        yield integrator
        return
    current = integrator.getCurrentIntegrator()
    for index in sorted(range(integrator.getNumIntegrators()), key=lambda i: i != current):
        yield from iter_integrators(integrator.getIntegrator(index))


def get_current_integrator(integrator: openmm.Integrator) -> openmm.Integrator:
    """Return the integrator that takes the steps: a compound integrator's current part."""
    return next(iter_integrators(integrator))


def set_random_seeds(system: openmm.System, integrator: openmm.Integrator, seed: int) -> None:
    """Set the seed of every integrator, thermostat and barostat."""
    for part in (*iter_integrators(integrator), *system.getForces()):
        if hasattr(part, "setRandomNumberSeed"):
            part.setRandomNumberSeed(seed)


def get_engine_temperature(engine: OpenMMEngine) -> float | None:
    """Return the temperature of the engine's thermostat, or None if it has none."""
    integrator = get_current_integrator(engine.integrator)
    if hasattr(integrator, "getTemperature"):
        return float(strip_units(integrator.getTemperature()))
    parameters = {} if engine._simulation is None else engine.simulation.context.getParameters()
    thermostats = [f for f in engine.system.getForces() if isinstance(f, openmm.AndersenThermostat)]
    xml = "".join(map(openmm.XmlSerializer.serialize, thermostats))
    return find_temperature(xml, serialize_integrator(integrator), dict(parameters))


def find_temperature(
    system_xml: str, integrator_xml: str, parameters: Mapping[str, float]
) -> float | None:
    """Return the thermostat's temperature, or None if there is no thermostat."""
    integrator = _parse_integrator(integrator_xml)
    if "temperature" in integrator.attrib:
        return float(integrator.attrib["temperature"])
    if (kT := _get_global_variables(integrator).get("kT")) is not None:
        return kT / BOLTZMANN
    if match := re.search(r'temperature="([^"]*)" type="AndersenThermostat"', system_xml):
        return parameters.get(openmm.AndersenThermostat.Temperature(), float(match[1]))
    return None


def find_time_step(integrator_xml: str) -> float | None:
    """Return an integrator's step size in ps, or None if it is variable."""
    return _describe_integrator(integrator_xml).get("stepSize")


def count_particles(system_xml: str) -> int:
    """Return the number of particles of a System."""
    return system_xml.count("<Particle ", 0, system_xml.find("<Forces"))


def is_periodic(system_xml: str) -> bool:
    """Return whether a force of the System uses periodic boundary conditions."""
    for tag in re.findall(r"<Force [^>]*>", system_xml):
        attributes = dict(re.findall(r'(\w+)="([^"]*)"', tag))
        force_type = attributes.get("type", "")
        method = attributes.get("method") or attributes.get("nonbondedMethod") or "0"
        if (
            attributes.get("usesPeriodic") == "1"
            or force_type == "ConstantPotentialForce"
            or (force_type == "CustomExternalForce" and "periodicdistance" in tag)
            or (method.isdigit() and int(method) >= _PERIODIC_METHODS.get(force_type, 2))
        ):
            return True
    return False


def find_bonds(system_xml: str) -> np.ndarray:
    """Return the atom pairs of constraints, virtual sites and nonperiodic bonded terms."""
    system = ET.fromstring(system_xml)
    chains = [_get_atoms(constraint) for constraint in system.iterfind("Constraints/*")]
    for index, particle in enumerate(system.iterfind("Particles/*")):
        for site in particle:
            parents = [*_get_atoms(site), *(int(p.attrib["index"]) for p in site.iter("Particle"))]
            chains += [[index, parent] for parent in parents]
    restraints: list[list[int]] = []
    for force in system.iterfind("Forces/*"):
        force_type = force.attrib["type"]
        if not _BONDED_FORCES.fullmatch(force_type) or force.get("usesPeriodic") == "1":
            continue
        for term in force.iterfind("Particles/*" if force_type == "DrudeForce" else "*/*[@p1]"):
            is_bond = (
                force_type == "HarmonicBondForce" and float(term.attrib["d"]) < _MAX_BOND_LENGTH
            )
            if force_type == "DrudeForce":
                chains.append([int(term.attrib["p"]), int(term.attrib["p1"])])
            else:
                (chains if is_bond else restraints).append(_get_atoms(term))
    bonds = [pair for chain in chains for pair in pairwise(chain)]
    # Other terms may be restraints longer than half the box, so they join only atoms without bonds.
    bonded_atoms = {atom for pair in bonds for atom in pair}
    bonds += [p for chain in restraints for p in pairwise(chain) if not bonded_atoms >= set(p)]
    return np.unique(np.sort(np.array(bonds, dtype=int).reshape(-1, 2), axis=1), axis=0)


def find_rest_lengths(system_xml: str, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first constraints and harmonic bonds as atom pairs, and their rest lengths."""
    matches = islice(_REST_LENGTH.finditer(system_xml), max_count)
    rows = np.array([match.groups() for match in matches], dtype=float).reshape(-1, 3)
    rows = rows[rows[:, 0] > 0]
    return rows[:, 1:].astype(int), rows[:, 0]


def find_changed_parameters(system_xml: str, parameters: Mapping[str, float]) -> dict[str, float]:
    """Return the ``parameters`` that differ from the System's defaults."""
    if not parameters:
        return {}
    defaults = {
        name: float(element.attrib[key])
        for element, key, name in _iter_parameters(ET.fromstring(system_xml))
    }
    return {name: value for name, value in parameters.items() if value != defaults.get(name, value)}


def find_openmm_difference(first: Description, second: Description) -> str | None:
    """Describe the first difference in meaning, or return None."""
    integrators = [_describe_integrator(part["integrator"]) for part, _ in (first, second)]
    if difference := find_difference(integrators[0], integrators[1], "the integrator"):
        return difference
    texts = [_IRRELEVANT_TEXT.sub("", part["system"]) for part, _ in (first, second)]
    if texts[0] == texts[1] and first[1] == second[1]:
        return None
    uses_groups = bool(_FORCE_GROUP_REFERENCE.search(first[0]["integrator"]))
    assigned = _get_assigned_variables(_parse_integrator(first[0]["integrator"]))
    systems = [
        _describe_system(part["system"], {**parameters, **dict.fromkeys(assigned, 0)}, uses_groups)
        for part, parameters in (first, second)
    ]
    forces = [system.pop("forces") for system in systems]
    types = [sorted(force["type"] for force in items) for items in forces]
    if types[0] != types[1]:
        name = next(t for t in (*types[0], *types[1]) if types[0].count(t) != types[1].count(t))
        return format_difference(f"the number of {name}s", *(t.count(name) for t in types))
    return find_difference(systems[0], systems[1], "the System") or _find_force_difference(*forces)


def _find_force_difference(first: list[dict[str, Any]], second: list[dict[str, Any]]) -> str | None:
    """Compare two lists of forces of the same types, regardless of their order."""
    for force in first:
        candidates = [other for other in second if other["type"] == force["type"]]
        differences = [find_difference(force, other, force["type"]) for other in candidates]
        if all(differences):
            return differences[0]
        second.remove(candidates[differences.index(None)])
    return None


def _describe_system(
    xml: str, parameters: Mapping[str, float], uses_groups: bool
) -> dict[str, Any]:
    system = ET.fromstring(_upgrade_xml(xml))
    values = {}
    for element, key, name in _iter_parameters(system):
        values[name] = parameters.get(name, float(element.attrib[key]))
        element.set(key, "0")
    for force in system.iter("Force"):
        for key in ("name", *(() if uses_groups else ("forceGroup", "recipForceGroup"))):
            force.attrib.pop(key, None)
        if _BONDED_FORCES.fullmatch(force.attrib["type"]) or "Nonbonded" in force.attrib["type"]:
            _orient_terms(force)
    _orient_terms(system)
    return {
        **{f"parameter {name}": float(value) for name, value in values.items()},
        **{
            part.tag: _describe_element(part)
            for part in system
            if part.tag in ("Particles", "Constraints")
        },
        "forces": [_describe_element(force) for force in system.iterfind("Forces/*")],
    }


def _describe_integrator(xml: str) -> dict[str, Any]:
    integrator = _parse_integrator(_upgrade_xml(xml))
    integrator_type = integrator.attrib["type"]
    # An integrator's state is no setting: a variable step size, and the variables that it assigns.
    assigned = _get_assigned_variables(integrator)
    if integrator_type.startswith("Variable") or "dt" in assigned:
        del integrator.attrib["stepSize"]
    variables = {
        f"variable {name}": value
        for name, value in _get_global_variables(integrator).items()
        if name not in assigned and not name.startswith("_restorable")
    }
    for variable in integrator.iterfind("PerDofVariables/*"):
        if variable.tag not in assigned:
            # Until an integrator has a context, a uniform value is stored once.
            rows = _describe_element(variable)
            is_uniform = all(row == rows[0] for row in rows)
            variables[f"variable {variable.tag}"] = rows[:1] if is_uniform else rows
    for tag in ("GlobalVariables", "PerDofVariables", "AdaptedFrictions"):
        for part in integrator.findall(tag):
            integrator.remove(part)
    return {"type": integrator_type, **_describe_element(integrator), **variables}


def _describe_element(element: ET.Element) -> Any:
    """Convert XML to dictionaries, lists and numbers."""
    description: dict[str, Any] = {
        key: parse_number("".join(value.split()))
        for key, value in element.attrib.items()
        if key not in _IRRELEVANT_ATTRIBUTES
    }
    if element.tag in ("Force", "Integrator"):
        return description | {child.tag: _describe_element(child) for child in element}
    children = [_describe_element(child) for child in element]
    if element.tag in _UNORDERED_LISTS and not any(map(len, element)):
        children.sort(key=_get_term_order)
    if element.attrib and element.tag.lower() == "particle":
        return description | {"parts": children}
    return description | ({"parts": children} if children else {}) if description else children


def _get_term_order(term: dict[str, Any]) -> list[str]:
    """Order terms by their atoms, and then by their rounded parameters."""
    keys = sorted(term, key=lambda key: (not re.fullmatch(r"p\d", key), key))
    return [f"{v:.7g}" if isinstance(v := term[key], float) else v for key in keys]


def _orient_terms(parent: ET.Element) -> None:
    """Give bonds, angles and torsions, which are symmetric under reversal, one direction."""
    for term in parent.iterfind("*/*[@p1]"):
        atoms = _get_atoms(term)
        if term.tag != "Particle" and atoms[::-1] < atoms:
            term.attrib.update({f"p{i}": str(atom) for i, atom in enumerate(atoms[::-1], 1)})


def _iter_parameters(system: ET.Element) -> Iterator[tuple[ET.Element, str, str]]:
    """Yield the element and attribute that hold each context parameter's default, and its name."""
    for force in system.iter("Force"):
        for parameter in force.iterfind("GlobalParameters/*"):
            yield parameter, "default", parameter.attrib["name"]
        force_class = getattr(openmm, force.attrib["type"], None)
        for key, method in _PARAMETER_METHODS.items():
            if key in force.attrib and hasattr(force_class, method):
                yield force, key, getattr(force_class, method)()


def _upgrade_xml(xml: str) -> str:
    """Rewrite XML as the installed OpenMM does, which fills in attributes added since."""
    if not contains_code(xml):
        # A force of a missing plugin, or of a later version, is compared as it was written.
        with suppress(openmm.OpenMMException, ValueError):
            return openmm.XmlSerializer.serialize(openmm.XmlSerializer.deserialize(xml))
    return xml


def _parse_integrator(xml: str) -> ET.Element:
    integrator = ET.fromstring(xml)
    while integrator.get("type") == "CompoundIntegrator":
        integrator = integrator[int(integrator.attrib["currentIntegrator"])]
    return integrator


def _get_global_variables(integrator: ET.Element) -> dict[str, float]:
    values = {}
    for variables in integrator.iterfind("GlobalVariables"):
        # Earlier versions of OpenMM write the variables as attributes.
        values = variables.attrib | {v.attrib["name"]: v.attrib["value"] for v in variables}
    return {name: float(value) for name, value in values.items()}


def _get_assigned_variables(integrator: ET.Element) -> set[str]:
    return {step.attrib["computationVariable"] for step in integrator.iterfind("Computations/*")}


def _get_atoms(term: ET.Element) -> list[int]:
    return [int(term.attrib[key]) for key in ("p1", "p2", "p3", "p4") if key in term.attrib]


def _format_code_digest(match: re.Match[str]) -> str:
    content = match[2]
    # A pickle's constants do not depend on its protocol. Reading them runs nothing.
    with suppress(ValueError):
        operations = pickletools.genops(bytes.fromhex(content))
        content = repr([value for op, value, _ in operations if op.name not in ("PROTO", "FRAME")])
    return f' codeDigest="sha256:{hashlib.sha256(content.encode()).hexdigest()}"'
