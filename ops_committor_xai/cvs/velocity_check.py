"""Detection of user-defined CVs that depend on velocities, which stored configurations lack."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import numpy as np
import openpathsampling as paths
from openmm import unit

from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.exceptions import IncompatibleDataError

type _Evaluator = Callable[[paths.CollectiveVariable, list[paths.BaseSnapshot]], np.ndarray]

# OPS CVs compare equal by name, so they are keyed by identity.
_checked_cvs: weakref.WeakValueDictionary[int, paths.CollectiveVariable] = (
    weakref.WeakValueDictionary()
)


def require_velocity_independence(
    cv: paths.CollectiveVariable, frames: Frames, evaluate: _Evaluator
) -> None:
    """Raise `IncompatibleDataError` if `cv` changes with the velocities of the first frame.

    ``cv_time_reversible`` cannot tell: it is false by default, and true for a kinetic energy.
    """
    if _checked_cvs.get(id(cv)) is cv:
        return
    velocities = np.random.default_rng(0).normal(size=frames.xyz.shape[1:])
    snapshots = [_create_snapshot(frames, factor * velocities) for factor in (0, 0, 1, -1)]
    at_rest, repeated, *moving = evaluate(cv, snapshots)
    is_deterministic = np.array_equal(at_rest, repeated, equal_nan=True)
    if is_deterministic and not np.allclose(moving, at_rest, rtol=1e-6, atol=0, equal_nan=True):
        raise IncompatibleDataError(
            f"The CV {cv.name!r} depends on velocities, but these frames are configurations "
            "without velocities, and a committor is an average over them. Remove it from "
            "features= (--feature)."
        )
    _checked_cvs[id(cv)] = cv


def _create_snapshot(frames: Frames, velocities: np.ndarray) -> paths.BaseSnapshot:
    (snapshot,) = frames[:1].to_snapshots()
    if unit.is_quantity(snapshot.velocities):
        velocities = unit.Quantity(velocities, unit.nanometer / unit.picosecond)
    return snapshot.copy_with_replacement(velocities=velocities)
