"""The water that enters or leaves an ion's first shell along a transition path."""

from __future__ import annotations

import mdtraj as md
import numpy as np

from ops_committor_xai.cvs.exchange import IonSiteCV
from ops_committor_xai.cvs.scalars import CoordinateLike
from ops_committor_xai.frames.frames import Frames

_COORDINATION_NUMBER = 6


def bind_exchanging_water(cv: CoordinateLike, path: Frames) -> CoordinateLike:
    """Return a copy of an exchange CV that follows the water which is exchanged along ``path``.

    That water is one of the six nearest at the more hydrated end of the path: the one that is
    farthest from the ion at the other end. At the transition state it need not be the sixth
    nearest. Other CVs, and those with a named water, are returned unchanged.
    """
    if not isinstance(cv, IonSiteCV) or cv.parameters["exchanging"] is not None:
        return cv
    ends = path[np.array([0, len(path) - 1])]
    cv.compute(ends)  # Validates the atoms.
    pairs = [(cv.parameters["ion"], water[0]) for water in cv.parameters["waters"]]
    distances = md.compute_distances(ends.to_mdtraj(), pairs)
    hydrated_end = np.sort(distances)[:, _COORDINATION_NUMBER - 1].argmin()
    shell = np.argsort(distances[hydrated_end])[:_COORDINATION_NUMBER]
    bound = cv.take(range(len(cv.columns)), cv.name)
    water_index = int(shell[distances[1 - hydrated_end, shell].argmax()])
    bound.parameters = {**cv.parameters, "exchanging": water_index}
    return bound
