"""OpenMM platforms and their properties."""

from __future__ import annotations

import re
from collections.abc import Mapping

import openmm
from openpathsampling.engines.openmm.engine import OpenMMEngine

# Up to this atom count, Reference is the fastest platform.
_MAX_ATOMS_FOR_REFERENCE = 60
# OpenMM also accepts a property with its platform's prefix, as in CudaPrecision.
_PROPERTY_PREFIX = re.compile(r"^(Cuda|OpenCL(?!PlatformIndex)|Cpu|Hip)")
# A context also reports devices, threads and directories, which belong to its own process.
_CONTEXT_PROPERTIES = ("Precision", "DeterministicForces", "UseCpuPme", "DisablePmeStream")


def get_engine_platform(engine: OpenMMEngine) -> tuple[str | None, dict[str, str]]:
    """Return the name of the engine's platform, or None if it has none yet, and its properties."""
    properties = {key: str(value) for key, value in (engine.openmm_properties or {}).items()}
    if engine._simulation is None:
        # Later versions of OPS take the platform in the constructor.
        platform = vars(engine).get("_platform")
        return platform.getName() if isinstance(platform, openmm.Platform) else platform, properties
    context = engine.simulation.context
    platform = context.getPlatform()
    names = [name for name in _CONTEXT_PROPERTIES if name in platform.getPropertyNames()]
    in_effect = {name: platform.getPropertyValue(context, name) for name in names}
    return platform.getName(), in_effect | properties


def choose_platform(
    requested: str | None, properties: Mapping[str, str], atom_count: int
) -> str | None:
    """Return ``requested``, else the fastest platform with ``properties``, else None for any."""
    platforms = map(openmm.Platform.getPlatform, range(openmm.Platform.getNumPlatforms()))
    available = [p.getName() for p in sorted(platforms, key=lambda p: -p.getSpeed())]
    if requested not in (None, *available):
        raise ValueError(
            f"OpenMM has no platform {requested!r} on this machine. Set platform= (--platform) to "
            f"one of {available}."
        )
    if requested:
        return requested
    if properties:
        # OpenMM applies properties only to a platform that is named. Ties go to the fastest.
        return max(available, key=lambda name: len(select_properties(name, properties)))
    return "Reference" if atom_count <= _MAX_ATOMS_FOR_REFERENCE else None


def select_properties(platform: str | None, properties: Mapping[str, str]) -> dict[str, str]:
    """Return the ``properties`` that ``platform`` has, without their prefixes."""
    if platform is None:
        return {}
    names = openmm.Platform.getPlatformByName(platform).getPropertyNames()
    unprefixed = {
        key if key in names else _PROPERTY_PREFIX.sub("", key): str(value)
        for key, value in properties.items()
    }
    return {key: value for key, value in unprefixed.items() if key in names}
