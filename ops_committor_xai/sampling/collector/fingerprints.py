"""Fingerprints of a collector's settings, so that a file is never resumed with other ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from ops_committor_xai.cvs.volumes import (
    compute_state_key,
    find_redefined_cv,
    get_state_names,
    probe_state_cvs,
    translate_state_keys,
)
from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.shot_file import ShotStore
from ops_committor_xai.sampling.collector.locator import StateLocator
from ops_committor_xai.sampling.collector.tasks import ShootingConfig
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.types import FilePath

_PROBE_COUNT = 8


def describe_config(config: ShootingConfig, frames: Frames | None = None) -> dict[str, Any]:
    """Return the header fields of the dynamics and states. ``frames`` supply the topology."""
    return {
        "state_names": list(get_state_names(config.states)),
        "state_keys": [compute_state_key(state) for state in config.states],
        "state_probes": {} if frames is None else probe_state_cvs(config.states, frames),
        "temperature": config.temperature,
        "dynamics": config.dynamics.to_dict(),
    }


def probe_states(
    store: ShotStore, locator: StateLocator, probe_count: int = _PROBE_COUNT
) -> list[list[float]]:
    """Evaluate the states' CVs on the first configurations, to detect a changed function."""
    frames, values = store.frames[:probe_count], dict[int, np.ndarray]()
    state_indices = locator.locate(frames.xyz, frames.box, values=values)
    return np.array([state_indices, *values.values()], dtype=float).tolist()


def require_compatible_config(
    store: ShotStore, header: dict[str, Any], locator: StateLocator, path: FilePath
) -> None:
    """Raise IncompatibleDataError if ``header`` describes other settings than the store's."""
    probes, stored_probes = store.metadata.get("probes"), store.header.get("state_probes", {})
    keys = translate_state_keys(header["state_keys"], header["state_probes"], stored_probes)
    dynamics = Dynamics.from_dict(header["dynamics"])
    if store.header["shape"] != header["shape"]:
        cause = f"another system, with (atoms, dimensions) {store.header['shape']}"
    elif difference := store.dynamics.find_difference(dynamics, resuming=True):
        cause = f"other dynamics. Between the file and this run, {difference}"
    elif list(keys) != store.state_keys:
        cause = f"other states, or another order of them: {' and '.join(store.state_keys)}"
    elif cv := find_redefined_cv(stored_probes, header["state_probes"]):
        cause = f"other states: their CV {cv} was another function"
    elif probes and not _are_probes_close(probes, probe_states(store, locator, len(probes[0]))):
        cause = "other states: their CVs now give other values for the same configurations"
    else:
        return
    raise IncompatibleDataError(
        f"The shots in {path} were made with {cause}. Restore those settings, or pass a new path= "
        "(--out)."
    )


def _are_probes_close(stored: list[list[float]], current: list[list[float]]) -> bool:
    same_shape = np.shape(stored) == np.shape(current)
    return same_shape and np.allclose(stored, current, rtol=1e-4, atol=1e-5, equal_nan=True)
