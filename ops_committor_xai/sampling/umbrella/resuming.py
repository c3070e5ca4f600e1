"""The checks that a run continues an umbrella file with the settings that wrote it."""

from __future__ import annotations

import hashlib
import re
from typing import Any

import numpy as np
import openmm
from openpathsampling.engines.openmm.engine import OpenMMEngine

from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.data.umbrella_windows import wrap_offsets
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.umbrella_file import UmbrellaStore
from ops_committor_xai.sampling.umbrella.segments import SegmentRunner
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.formats import to_json

_COMPARED_FIELDS = {
    "names": "coordinates",
    "periods": "period",
    "interval": "time between samples",
    "temperature": "temperature",
}
_VALUE_TOLERANCE = 1e-3
"""Allowed change of a coordinate, as a fraction of its range over all samples."""


def prepare_resuming(
    store: UmbrellaStore, header: dict[str, Any], runner: SegmentRunner, engine: OpenMMEngine
) -> None:
    """Raise `IncompatibleDataError` unless ``header`` matches, and upgrade a version 1 file."""
    if difference := _find_difference(store, header, runner, engine):
        raise IncompatibleDataError(
            f"{store.path} was sampled with {difference}. It was not modified: restore those "
            "settings, or choose another path."
        )
    if store.header["version"] == 1:
        store.append(b"HEAD", to_json({**header, "entropy": store.header["entropy"]}).encode())


def _find_difference(
    store: UmbrellaStore, header: dict[str, Any], runner: SegmentRunner, engine: OpenMMEngine
) -> str | None:
    for key, description in _COMPARED_FIELDS.items():
        if store.header[key] != header[key]:
            return f"another {description}"
    if store.header["version"] == 1:
        is_same = store.header["system"] == _compute_version_1_digest(runner.system, engine)
        return None if is_same else "another system, coordinates or restraints"
    stored, current = (Dynamics.from_dict(part["dynamics"]) for part in (store.header, header))
    if difference := stored.find_difference(current):
        return f"other dynamics or restraints: {difference}"
    # A coordinate may be code, which no file stores. So coordinates are compared by their values.
    if not any(store.counts):
        return None
    values = np.concatenate([segment.values for window in store.segments for segment in window])
    tolerance = _VALUE_TOLERANCE * np.ptp(values, axis=0) + 1e-5 * np.abs(values).max(axis=0)
    for window in np.flatnonzero(store.counts).tolist():
        positions, _, box = store.read_state(window)
        expected = store.get_state_values(window)
        actual = runner.compute_values(Frames(positions[None], box[None]))[0]
        if not (np.abs(wrap_offsets(actual - expected, runner.periods)) <= tolerance).all():
            return (
                f"other coordinates, or another model: a configuration with the values {expected} "
                f"now has {actual}"
            )
    return None


def _compute_version_1_digest(system: openmm.System, engine: OpenMMEngine) -> str:
    xml = re.sub(
        ' (openmmVersion|version|randomSeed)="[^"]*"', "", openmm.XmlSerializer.serialize(system)
    )
    parameters = dict(engine.simulation.context.getParameters()) if engine.platform else {}
    return hashlib.sha256(f"{xml}{parameters}".encode()).hexdigest()
