"""Conversion to the units of OPS, OpenMM and MDTraj: nm, ps, radians, kJ/mol and K."""

from __future__ import annotations

from typing import Any

from openmm import unit

BOLTZMANN: float = unit.MOLAR_GAS_CONSTANT_R.value_in_unit_system(unit.md_unit_system)
"""The Boltzmann constant, in kJ/mol/K."""


def strip_units(value: Any) -> Any:
    """Return a ``Quantity`` as a number in these units, and any other value unchanged."""
    return value.value_in_unit_system(unit.md_unit_system) if unit.is_quantity(value) else value
