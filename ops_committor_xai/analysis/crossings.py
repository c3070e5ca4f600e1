"""Velocities of a CV at a dividing surface, and the outcomes of shots started there."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import openmm
from openpathsampling.engines.openmm.engine import OpenMMEngine

from ops_committor_xai.cvs.scalars import CoordinateLike, compute_cv_values
from ops_committor_xai.data.engines.contexts import read_context_vectors, set_configuration
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.data.umbrella_samples import UmbrellaSamples, select_evenly_spaced
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.sampling.engines.velocities import MaxwellBoltzmann
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import IncompatibleDataError, InsufficientDataError
from ops_committor_xai.utils.progress import create_progress_bar
from ops_committor_xai.utils.units import strip_units

_DRAWS_WITHOUT_SHOTS = 2000
_DRAWS_PER_CHUNK = 256


@dataclass(frozen=True, eq=False, repr=False)
class Crossings(DisplayMixin):
    """Velocity draws at the umbrella samples in a slab around a dividing surface.

    Attributes
    ----------
    values : ndarray, shape (n_samples,)
        Value of the CV at every umbrella sample.
    dividing, width : float
        Center and thickness of the slab.
    sample : ndarray of int, shape (n_draws,)
        Index of the umbrella sample of each draw.
    velocity : ndarray, shape (n_draws,)
        Time derivative of the CV, per ps.
    outcome : ndarray, shape (n_draws,)
        1 if the shot reached B, 0 if it reached A, and NaN if it reached neither or was not run.
    """

    values: np.ndarray
    dividing: float
    width: float
    sample: np.ndarray
    velocity: np.ndarray
    outcome: np.ndarray

    @property
    def in_slab(self) -> np.ndarray:
        """Whether each umbrella sample lies in the slab."""
        return np.abs(self.values - self.dividing) < self.width / 2


def measure_crossings(
    samples: UmbrellaSamples,
    cv: CoordinateLike,
    dividing: float,
    width: float,
    engine: OpenMMEngine,
    shots: Shots | None = None,
    seed: int | None = 0,
    progress: bool = True,
) -> Crossings:
    """Measure the CV velocity of each shot in the slab or, without ``shots``, of new draws."""
    if isinstance(cv, str) or np.ndim(cv):  # type: ignore[arg-type]  # A CV has ndim 0.
        raise TypeError(
            f"cv must be an OPS CV or a committor model, got {type(cv).__name__}. A rate requires "
            "the time derivative of the CV, which a name or an array does not provide."
        )
    if not width > 0:
        raise ValueError(f"width={width} must be positive: it is the thickness of the slab.")
    values, frames = samples.evaluate_cv(cv), samples.require_frames()
    slab_indices = np.flatnonzero(np.abs(values - dividing) < width / 2)
    if not len(slab_indices):
        raise InsufficientDataError(
            f"No sample lies within {width / 2:g} of dividing={dividing:g}: the values range "
            f"from {values.min():.4g} to {values.max():.4g}. Increase width, or add a window there."
        )
    if shots is None:
        sample = np.resize(
            select_evenly_spaced(slab_indices, _DRAWS_WITHOUT_SHOTS), _DRAWS_WITHOUT_SHOTS
        )
        seeds = np.random.default_rng(seed).integers(2**63, size=len(sample))
        direction, outcome = np.ones(len(sample)), np.full(len(sample), np.nan)
    else:
        sample_indices = _find_sample_indices(shots, frames)[shots.table["configuration"]]
        in_slab = np.isin(sample_indices, slab_indices)
        if not in_slab.any():
            raise InsufficientDataError(
                f"No shot starts within {width / 2:g} of dividing={dividing:g}. Shoot from "
                "samples.starting_frames(cv, low, high) over that range."
            )
        sample, seeds = sample_indices[in_slab], shots.table["seed"].to_numpy()[in_slab]
        direction = np.where(shots.table["direction"][in_slab] < 0, -1, 1)
        outcome = np.where(shots.outcomes >= 0, shots.outcomes, np.nan)[in_slab]
    draws, inverse = np.unique(np.column_stack([sample, seeds]), axis=0, return_inverse=True)
    velocity = _compute_cv_velocities(cv, frames, draws, engine, progress)[inverse.ravel()]
    return Crossings(values, dividing, width, sample, direction * velocity, outcome)


def _find_sample_indices(shots: Shots, frames: Frames) -> np.ndarray:
    """Find the index of the umbrella sample of each shooting configuration."""
    if len(shots.state_names) != 2:
        raise ValueError(f"A rate requires exactly 2 states, but shots has {shots.state_names}.")
    row_by_fingerprint = {key: row for row, key in enumerate(frames.compute_fingerprints())}
    sample_indices = np.array(
        [row_by_fingerprint.get(key, -1) for key in shots.frames.compute_fingerprints()]
    )
    if (sample_indices < 0).any() or (shots.table["seed"] < 0).any():
        raise IncompatibleDataError(
            "A transmission coefficient requires shots that CommittorCollector ran from these "
            "umbrella samples: frames of transition paths are not in equilibrium, and would "
            "overestimate it. Shoot from samples.starting_frames(cv, low, high)."
        )
    return sample_indices


def _compute_cv_velocities(
    cv: CoordinateLike, frames: Frames, draws: np.ndarray, engine: OpenMMEngine, progress: bool
) -> np.ndarray:
    """Compute central differences along the collector's velocities for each (sample, seed)."""
    distribution = MaxwellBoltzmann(engine)
    system = _copy_without_forces(engine.system)
    context = openmm.Context(
        system, openmm.VerletIntegrator(1.0), openmm.Platform.getPlatformByName("Reference")
    )
    time_step = strip_units(engine.integrator.getStepSize()) / 4
    cv_velocities = []
    chunks = np.array_split(draws, len(draws) // _DRAWS_PER_CHUNK + 1)
    for chunk in create_progress_bar(chunks, label="CV velocities", show=progress):
        part, displacements = frames[chunk[:, 0]], []
        starts = Frames(part.xyz, part.box, part.topology, part.is_periodic)
        for xyz, box, seed in zip(starts.xyz, starts.get_box_or_zeros(), chunk[:, 1], strict=True):
            set_configuration(context, xyz, box)
            distribution.set_context_velocities(context, int(seed))
            displacements.append(time_step * read_context_vectors(context, openmm.State.Velocities))
        forward_values, backward_values = (
            compute_cv_values(cv, starts.replace(xyz=starts.xyz + sign * np.array(displacements)))
            for sign in (1, -1)
        )
        cv_velocities.append((forward_values - backward_values) / (2 * time_step))
    return np.concatenate(cv_velocities)


def _copy_without_forces(system: openmm.System) -> openmm.System:
    """Copy only the masses and constraints, so that half-step velocities equal on-step ones."""
    copy = openmm.XmlSerializer.clone(system)
    while copy.getNumForces():
        copy.removeForce(0)
    return copy
