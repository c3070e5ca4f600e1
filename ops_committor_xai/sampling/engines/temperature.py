"""The temperature of any OPS engine."""

from __future__ import annotations

import math

from openpathsampling.engines import DynamicsEngine
from openpathsampling.engines.openmm.engine import OpenMMEngine

from ops_committor_xai.data.dynamics import get_thermostat_temperature
from ops_committor_xai.utils.progress import emit_warning
from ops_committor_xai.utils.types import QuantityLike
from ops_committor_xai.utils.units import strip_units


def resolve_temperature(engine: DynamicsEngine, temperature: QuantityLike | None = None) -> float:
    """Validate and return ``temperature``, or by default the thermostat's temperature."""
    thermostat = get_thermostat_temperature(engine)
    if temperature is None:
        if thermostat is None:
            raise ValueError(
                "The engine has no thermostat, so the temperature of the velocities is undefined. "
                "Pass temperature= (--temperature), in K (as kT for the toy engine)."
            )
        return thermostat
    value = float(strip_units(temperature))
    if not 0 < value < math.inf:
        raise ValueError(f"temperature= (--temperature) must be a positive number, got {value}.")
    if thermostat is not None and not math.isclose(value, thermostat, rel_tol=1e-3):
        emit_warning(
            f"Velocities are drawn at temperature={value:g}, but the engine's thermostat is at "
            f"{thermostat:g}. Omit temperature= (--temperature) to use the thermostat's.",
        )
    return value


def uses_kelvin(engine: DynamicsEngine) -> bool:
    """Return whether the engine is molecular. Other engines use reduced units with k = 1."""
    return isinstance(engine, OpenMMEngine) or hasattr(getattr(engine, "topology", None), "mdtraj")
