"""The record of how a result was made: the command, inputs, dynamics and software versions."""

from __future__ import annotations

import hashlib
import platform
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd

from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.data.engines.openmm_settings import count_particles
from ops_committor_xai.io.ops.opening import get_file_path
from ops_committor_xai.io.source_types import CampaignSource, Source
from ops_committor_xai.utils.commands import get_invocation
from ops_committor_xai.workflows.reports.page import Code, Section

_DISTRIBUTIONS = (
    *("ops_committor_xai", "openpathsampling", "openmm", "mdtraj", "numpy", "scipy", "numba"),
    *("torch", "scikit-learn", "shap", "matplotlib"),
)
_ENGINE_NAMES = {"openmm": "OpenMM", "gromacs": "GROMACS"}


def list_source_files(sources: Iterable[Source]) -> list[Path]:
    """List the files of ``sources``. A source in memory has none."""
    files = (
        get_file_path(item.campaign)
        if isinstance(item, CampaignSource)
        else getattr(item, "path", None)
        for item in sources
    )
    return [file for file in files if file is not None]


def build_provenance(inputs: Iterable[Path], dynamics: Dynamics | None) -> dict[str, Any]:
    """Collect the ``provenance`` entry of the summary."""
    invocation = get_invocation()
    versions = {"python": platform.python_version()}
    for name in _DISTRIBUTIONS:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    files = dict.fromkeys(Path(path).resolve() for path in inputs)
    return {
        "command_line": invocation and str(invocation),
        "inputs": [_describe_file(file) for file in files if file.is_file()],
        "dynamics": describe_dynamics(dynamics),
        "versions": versions,
    }


def describe_dynamics(dynamics: Dynamics | None) -> dict[str, Any]:
    """Return the known settings of ``dynamics``. An OpenMM System is identified by its hash."""
    if dynamics is None:
        return {}
    is_molecular, definition = dynamics.kind in _ENGINE_NAMES, dynamics.definition
    settings: dict[str, Any] = {
        "engine": _ENGINE_NAMES.get(dynamics.kind),
        "temperature (K)" if is_molecular else "temperature": dynamics.temperature,
        "time step (ps)" if is_molecular else "time step": dynamics.time_step,
        "steps per frame": dynamics.steps_per_frame,
        "periodic": dynamics.is_periodic,
        "platform": dynamics.platform,
        **dynamics.properties,
        **{f"parameter {name}": value for name, value in dynamics.parameters.items()},
    }
    if dynamics.kind == "openmm":
        system = definition["system"]
        settings |= {
            "integrator": ", ".join(_find_types("Integrator", definition["integrator"])),
            "particles": count_particles(system),
            "forces": ", ".join(_find_types("Force", system)),
            "SHA-256 of the System": hashlib.sha256(system.encode()).hexdigest(),
        }
    elif dynamics.kind == "gromacs":
        settings["integrator"] = definition["mdp"].get("integrator", "md")
    return {name: value for name, value in settings.items() if value is not None}


def build_provenance_section(provenance: Mapping[str, Any]) -> Section:
    """Show the result of `build_provenance`."""
    command_line, inputs, dynamics = (
        provenance[key] for key in ("command_line", "inputs", "dynamics")
    )
    versions = ", ".join(f"{name} {version}" for name, version in provenance["versions"].items())
    rows = [(name, str(value)) for name, value in dynamics.items()]
    return Section(
        "Provenance",
        Code(command_line) if command_line else "This report was written by a call from Python.",
        pd.DataFrame(inputs) if inputs else None,
        pd.DataFrame(rows, columns=["dynamics", "value"]) if rows else None,
        f"Versions: {versions}.",
    )


def _describe_file(file: Path) -> dict[str, Any]:
    status = file.stat()
    modified = datetime.fromtimestamp(status.st_mtime, UTC).isoformat(timespec="seconds")
    return {"file": str(file), "bytes": status.st_size, "modified": modified}


def _find_types(tag: str, xml: str) -> list[str]:
    return list(dict.fromkeys(re.findall(rf'<{tag} [^>]*\btype="(\w+)"', xml)))
