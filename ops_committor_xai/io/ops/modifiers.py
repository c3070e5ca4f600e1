"""Whether a stored snapshot modifier and engine give independent shots with new velocities."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

import numpy as np
from openmm import unit

from ops_committor_xai.data.engines.gromacs import parse_mdp
from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.io.ops.records import Record

_OVERDAMPED = re.compile("Overdamped|Brownian")
_STOCK_FIELDS = {
    "RandomVelocities": {"beta", "engine", "subset_mask"},
    "NoModification": {"as_copy", "subset_mask"},
}
# Constraints correlate the components within a molecule, which widens the distribution.
_MAX_CORRELATION_SIGMAS = 10


def find_exclusion_reason(
    file: OpsFile, modifier: Record | None, engine: Record | None, randomizers: Collection[str]
) -> str | None:
    """Describe why shots with this modifier and engine are not committor data, or return None."""
    cls = modifier.cls if modifier else "NoModification"
    mdp = parse_mdp(engine.fields.get("mdp_contents", "")) if engine else {}
    if seed_reason := _describe_fixed_seed(mdp):
        return seed_reason
    if cls in randomizers:
        return None
    if modifier and not _is_stock(modifier):
        return describe_unknown_modifier(cls)
    if engine and _ignores_velocities(file, engine, mdp):
        return None
    if modifier and cls == "RandomVelocities":
        is_complete = covers_mobile_atoms(modifier.fields["subset_mask"], _get_masses(file, engine))
        return None if is_complete else "new velocities for only some of the atoms"
    change = "unchanged velocities" if cls == "NoModification" else "small kicks to the velocities"
    return f"{change} ({cls})"


def describe_unknown_modifier(cls: str) -> str:
    """Format the exclusion reason for a user-defined modifier."""
    return (
        f"the user-defined modifier {cls}, which is unknown here (if it draws every velocity anew "
        f"and moves no atom, declare it with read_shots(..., randomizers=[{cls!r}]))"
    )


def covers_mobile_atoms(subset: Sequence[int | None] | None, masses: np.ndarray) -> bool:
    """Return whether a ``subset_mask`` has every atom with mass. Virtual sites have none."""
    if subset is None:
        return True
    if any(index is None for index in subset):  # OPS stores NumPy integers in a list as null.
        return len(subset) >= int(np.count_nonzero(masses))
    return bool(np.isin(np.flatnonzero(masses), np.array(subset) % len(masses)).all())


def get_velocity_temperature(modifier: Record | None) -> float | None:
    """Return the temperature of a stock ``RandomVelocities``, in K or as kT, or None."""
    if modifier is None or not _is_stock(modifier):
        return None
    return convert_to_temperature(modifier.fields.get("beta"))


def convert_to_temperature(beta: unit.Quantity | float | None) -> float | None:
    """Convert an inverse temperature with units to K, and a plain number to kT."""
    if not unit.is_quantity(beta):
        return 1 / beta if beta else None
    for boltzmann_constant in (unit.BOLTZMANN_CONSTANT_kB, unit.MOLAR_GAS_CONSTANT_R):
        if (temperature := 1 / (beta * boltzmann_constant)).unit.is_compatible(unit.kelvin):
            return temperature.value_in_unit(unit.kelvin)
    return None


def are_redrawn(file: OpsFile, pairs: Sequence[tuple[str, str]], *, two_way: bool) -> bool:
    """Test that in pairs of snapshots, the velocities at equal coordinates are independent.

    A netCDF file records only a class's name, which a user's subclass can share with OPS's.
    """
    correlation_sum = component_count = 0
    for chunk in file.iter_id_chunks([id for pair in pairs for id in pair], multiple_of=2):
        xyz, velocities = file.read_coordinates(chunk), file.read_velocities(chunk)
        is_same = np.isclose(xyz[::2], xyz[1::2], atol=1e-3).all(axis=(1, 2))
        if two_way and not is_same.all():
            return False
        if velocities is None:
            return True
        first, second = velocities[::2][is_same], velocities[1::2][is_same]
        if ((abs(first) == abs(second)).all(axis=(1, 2)) & first.any(axis=(1, 2))).any():
            return False
        signs = np.sign(first) * np.sign(second)
        correlation_sum += np.nansum(signs)
        component_count += int(np.count_nonzero(signs))
    return bool(abs(correlation_sum) <= _MAX_CORRELATION_SIGMAS * component_count**0.5)


def _is_stock(modifier: Record) -> bool:
    if modifier.module and not modifier.module.startswith("openpathsampling."):
        return False
    if modifier.cls in _STOCK_FIELDS:
        return modifier.fields.keys() - {"name"} == _STOCK_FIELDS[modifier.cls]
    return modifier.cls in ("VelocityDirectionModifier", "SingleAtomVelocityDirectionModifier")


def _get_masses(file: OpsFile, engine: Record | None) -> np.ndarray:
    """Return an OpenMM System's masses, or ones for any other engine."""
    xml = engine.fields.get("system_xml", "") if engine else ""
    masses = re.findall(r'<Particle mass="([^"]+)"', xml.partition("<Forces")[0])
    return np.array(masses, dtype=float) if masses else np.ones(file.n_atoms)


def _describe_fixed_seed(mdp: dict[str, str]) -> str | None:
    integrator = mdp.get("integrator", "md").lower()
    is_used = {
        "ld-seed": integrator in ("sd", "bd"),
        "gen-seed": mdp.get("gen-vel", "no").lower() == "yes" and integrator != "bd",
    }
    for key in filter(is_used.get, is_used):
        if mdp.get(key, "-1") != "-1":
            return (
                f"GROMACS with {key} = {mdp[key]}, which gives every shot the same random numbers "
                f"(set {key} = -1 in the mdp file)"
            )
    return None


def _ignores_velocities(file: OpsFile, engine: Record, mdp: dict[str, str]) -> bool:
    """Return whether the dynamics is overdamped, or GROMACS draws each shot's velocities."""
    if mdp:
        return mdp.get("gen-vel", "").lower() == "yes" or mdp.get("integrator", "").lower() == "bd"
    if toy_integrator := file.resolve_record(engine.fields.get("options", {}).get("integ")):
        return bool(_OVERDAMPED.search(toy_integrator.cls))
    integrator = re.search(
        r'<Integrator[^>]* type="(\w+)"', engine.fields.get("integrator_xml", "")
    )
    return bool(integrator and _OVERDAMPED.search(integrator[1]))
