"""Projection of shot outcomes onto two CVs, from which the p_B = 1/2 contour is drawn."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ops_committor_xai.cvs.scalars import CoordinateLike, compute_cv_values
from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.smoothing import fit_local_linear

_GRID_SIZE = 60
_MIN_LOCAL_SUPPORT = 5.0


@dataclass(frozen=True, eq=False, repr=False)
class ShotMap(DisplayMixin):
    """Shot outcomes in the plane of two CVs. `map_shots` returns it.

    Attributes
    ----------
    points : ndarray, shape (n_configurations, 2)
        Values of the two CVs.
    observed : ndarray, shape (n_configurations,)
        Fraction of each configuration's shots that reach ``state``.
    state : str
        Name of the last state.
    grid : tuple of ndarray
        Grid points along each CV.
    committor : ndarray, shape (n_grid, n_grid)
        Smoothed ``observed``. It is NaN where too few configurations are nearby.
    """

    points: np.ndarray
    observed: np.ndarray
    state: str
    grid: tuple[np.ndarray, ...]
    committor: np.ndarray


def map_shots(
    shots: Shots | CommittorData,
    first: CoordinateLike | str | np.ndarray,
    second: CoordinateLike | str | np.ndarray,
) -> ShotMap:
    """Project shots onto two CVs, and smooth their outcomes without a model.

    The smoother is a local linear regression with a Gaussian kernel, whose bandwidth follows
    Scott's rule.

    Parameters
    ----------
    shots : Shots or CommittorData
        Shot outcomes.
    first, second : CoordinateLike, str or ndarray
        An OPS CV or a committor model (for `Shots`), a column name (for `CommittorData`), or an
        array with one value per configuration.

    Returns
    -------
    ShotMap
        Observed and smoothed committors, which `plot_surface` can overlay on a free energy.

    Raises
    ------
    InsufficientDataError
        If fewer than three configurations have finished shots, or a CV is constant.
    ValueError
        If ``first`` or ``second`` does not match the type of ``shots``.
    """
    n_shots = shots.counts.sum(axis=1)
    has_shots = n_shots > 0
    points = np.column_stack([_evaluate_coordinate(shots, cv) for cv in (first, second)])[has_shots]
    observed = shots.counts[has_shots, -1] / n_shots[has_shots]
    if len(points) < 3 or not np.ptp(points, axis=0).all():
        raise InsufficientDataError(
            "A map requires finished shots from at least 3 configurations that differ in both "
            f"CVs, got {len(points)} configuration(s). Add shots, or choose CVs that vary."
        )
    smoothed = fit_local_linear(points, observed, _GRID_SIZE)
    committor = smoothed.mask_unsupported(_MIN_LOCAL_SUPPORT).clip(0, 1)
    return ShotMap(points, observed, shots.state_names[-1], smoothed.grid, committor)


def _evaluate_coordinate(
    shots: Shots | CommittorData, cv: CoordinateLike | str | np.ndarray
) -> np.ndarray:
    shape = np.shape(cv)  # type: ignore[arg-type]  # A CV or a model has shape ().
    if shape == (len(shots),):
        return np.asarray(cv, dtype=float)
    if isinstance(shots, CommittorData) and isinstance(cv, str):
        return shots.select([cv]).x[:, 0]
    if isinstance(shots, Shots) and not isinstance(cv, str | np.ndarray) and not shape:
        return compute_cv_values(cv, shots.frames)
    raise ValueError(
        "first and second must each be a CV (for Shots), a column name (for CommittorData) or "
        f"an array of {len(shots)} values, got {type(cv).__name__} for {type(shots).__name__}."
    )
