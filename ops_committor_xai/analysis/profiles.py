"""Free energy profiles and surfaces along any CVs."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
import pandas as pd
from scipy.stats import binned_statistic_dd

from ops_committor_xai.analysis.reweighting import Equilibrium, reweight
from ops_committor_xai.cvs.scalars import CoordinateLike, get_cv_name
from ops_committor_xai.data.umbrella_samples import UmbrellaSamples
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.types import FilePath
from ops_committor_xai.utils.uncertainty import (
    Estimate,
    compute_perturbation_error,
    summarize_perturbations,
)

# Fraction of the samples omitted at each end, where an outlier could make its bin the minimum.
_TAIL_FRACTION = 0.002
_MIN_SAMPLES_PER_BIN = 3


@runtime_checkable
class WeightedEnsemble(Protocol):
    """Configurations with equilibrium weights, such as an `Equilibrium`."""

    @property
    def kT(self) -> float: ...

    @property
    def notes(self) -> tuple[str, ...]: ...

    def evaluate_cv(self, cv: Any) -> np.ndarray:
        """Evaluate a scalar coordinate on every configuration."""

    def get_replicate_weights(self) -> np.ndarray:
        """Return the weights, followed by their replicates from `make_perturbations`."""


@dataclass(frozen=True, eq=False, repr=False)
class FreeEnergy(DisplayMixin):
    """The free energy −kT ln(probability density) per bin, in kJ/mol above the minimum.

    `free_energy` returns it.

    Attributes
    ----------
    names : tuple of str
        Names of the CVs.
    edges : tuple of ndarray
        Bin edges along each CV.
    resamples : ndarray, shape (1 + n_resamples, n_bins) or (1 + n_resamples, n_bins, n_bins)
        The estimate, followed by the replicates from which error bars follow. NaN marks a bin with
        too few samples.
    kT : float
        Thermal energy in kJ/mol.
    notes : tuple of str
        Warnings about the reliability of the result.
    """

    names: tuple[str, ...]
    edges: tuple[np.ndarray, ...]
    resamples: np.ndarray
    kT: float
    notes: tuple[str, ...] = ()

    @property
    def centers(self) -> tuple[np.ndarray, ...]:
        """The bin centers along each CV."""
        return tuple((edges[1:] + edges[:-1]) / 2 for edges in self.edges)

    @property
    def values(self) -> np.ndarray:
        """The free energy of each bin, in kJ/mol."""
        return self.resamples[0]

    @cached_property
    def errors(self) -> np.ndarray:
        """The error of each bin's free energy relative to the minimum, in kJ/mol."""
        return compute_perturbation_error(self.resamples)

    def difference(self, start: float | Sequence[float], end: float | Sequence[float]) -> Estimate:
        """Compute the free energy difference F(end) − F(start).

        Parameters
        ----------
        start, end : float or pair of float
            A value of the CV on a profile, or a pair of values on a surface.

        Returns
        -------
        Estimate
            Difference between the two bins in kJ/mol, with its error.

        Raises
        ------
        InsufficientDataError
            If a point is outside the bins, or its bin has too few samples.
        ValueError
            If a point does not have one value per CV.
        """
        by_bin = np.moveaxis(self.resamples, 0, -1)
        return summarize_perturbations(by_bin[self._find_bin(end)] - by_bin[self._find_bin(start)])

    def highest(self, low: float, high: float) -> float:
        """Locate the maximum of a profile within a range, such as the top of a barrier.

        Parameters
        ----------
        low, high : float
            Range of the CV to search.

        Returns
        -------
        float
            Center of the bin with the highest free energy.

        Raises
        ------
        InsufficientDataError
            If no bin in the range has enough samples.
        ValueError
            If this is a surface.
        """
        return self._find_extremum(low, high, +1)

    def lowest(self, low: float, high: float) -> float:
        """Locate the minimum of a profile within a range, such as the bottom of a well.

        Parameters
        ----------
        low, high : float
            Range of the CV to search.

        Returns
        -------
        float
            Center of the bin with the lowest free energy.

        Raises
        ------
        InsufficientDataError
            If no bin in the range has enough samples.
        ValueError
            If this is a surface.
        """
        return self._find_extremum(low, high, -1)

    def to_frame(self) -> pd.DataFrame:
        """Tabulate the bins that have enough samples.

        Returns
        -------
        DataFrame
            One row per bin: its center along each CV, and ``free_energy`` and ``error`` in kJ/mol.
        """
        grid = dict(zip(self.names, np.meshgrid(*self.centers, indexing="ij"), strict=True))
        columns = {**grid, "free_energy": self.values, "error": self.errors}
        table = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
        return table.dropna().reset_index(drop=True)

    def _get_display_parts(self) -> list[str]:
        header = (
            f"<FreeEnergy along {', '.join(self.names)}: {np.isfinite(self.values).sum()} bins, up "
            f"to {np.nanmax(self.values):.1f} kJ/mol, median error {np.nanmedian(self.errors):.2f}>"
        )
        return [header, *self.notes]

    def _find_bin(self, point: float | Sequence[float]) -> tuple[int, ...]:
        if np.size(point) != len(self.names):
            raise ValueError(f"A point must have one value for each of {self.names}, got {point}.")
        axes = zip(self.edges, np.ravel(point), strict=True)
        index = tuple(int(np.searchsorted(edges, x, "right")) - 1 for edges, x in axes)
        in_range = all(0 <= i < n for i, n in zip(index, self.values.shape, strict=True))
        if not in_range or np.isnan(self.values[index]):
            raise InsufficientDataError(
                f"Too few samples lie at {point}. Use wider bins, or add a window."
            )
        return index

    def _find_extremum(self, low: float, high: float, sign: int) -> float:
        if len(self.names) != 1:
            raise ValueError(
                f"highest and lowest require a profile, but this is a surface along {self.names}. "
                "Call free_energy with one CV."
            )
        (centers,) = self.centers
        in_range = (centers >= low) & (centers <= high) & np.isfinite(self.values)
        if not in_range.any():
            raise InsufficientDataError(
                f"No bin between low={low} and high={high} has samples. Widen the range."
            )
        return float(centers[in_range][np.argmax(sign * self.values[in_range])])


def free_energy(
    source: WeightedEnsemble | UmbrellaSamples | FilePath,
    *cvs: CoordinateLike | str | np.ndarray,
    bins: int | np.ndarray | Sequence[float | Sequence[float] | np.ndarray] | None = None,
    names: Sequence[str] | None = None,
    progress: bool = True,
) -> FreeEnergy:
    """Compute the free energy along one or two CVs, which need not be the biased ones.

    Parameters
    ----------
    source : Equilibrium, UmbrellaSamples, FilePath or ReweightedPaths
        Umbrella samples or reweighted paths. For several profiles from umbrella samples, call
        `reweight` once and pass its result.
    *cvs : CoordinateLike, str or ndarray
        A scalar OPS CV, a committor model (for its q), the name of a biased coordinate, or one
        value per sample. Defaults to the biased coordinates.
    bins : int, array of edges, or one of these per CV, optional
        Defaults to 50 for a profile and 30 × 30 for a surface. A bin count spans all but the
        outermost 0.2% of the samples at each end.
    names : sequence of str, optional
        Labels for tables and plots. Defaults to the names of the CVs.
    progress : bool
        Whether to show a progress bar.

    Returns
    -------
    FreeEnergy
        The profile or surface, with errors.

    Raises
    ------
    InsufficientDataError
        If no bin has enough samples, or the windows do not overlap.
    ValueError
        If there are more than two CVs, ``names`` has another length, or a CV is not finite.

    Examples
    --------
    >>> profile = ocx.free_energy("phi.umbrella", model)
    >>> barrier = profile.difference(profile.lowest(-3, -0.5), profile.highest(-0.5, 0.5))
    >>> ocx.plot_profile(profile)
    """
    if not isinstance(source, WeightedEnsemble):
        source = reweight(source, progress=progress)
    if not cvs and isinstance(source, Equilibrium):
        cvs = source.samples.windows.names
    if len(cvs) not in (1, 2) or (names is not None and len(names) != len(cvs)):
        raise ValueError(
            "Pass one CV for a profile or two for a surface and, with names=, one name per CV. "
            f"Got {len(cvs)} CV(s) and names={names!r}."
        )
    weights = source.get_replicate_weights()
    has_weight = weights[0] > 0
    values = np.column_stack([source.evaluate_cv(cv) for cv in cvs])[has_weight]
    if not np.isfinite(values).all():
        raise ValueError(
            "The CV is NaN or infinite in some samples. Pass a CV that is finite in all samples."
        )
    if bins is None:
        bins = 50 if len(cvs) == 1 else 30
    is_per_cv = not np.isscalar(bins) and len(cast("Sized", bins)) == len(cvs)
    bins_per_cv: Any = bins if is_per_cv else [bins] * len(cvs)
    value_range = np.quantile(values, [_TAIL_FRACTION, 1 - _TAIL_FRACTION], axis=0).T.tolist()
    sample_counts, edges = np.histogramdd(values, bins_per_cv, value_range)
    bin_weights = binned_statistic_dd(values, weights[:, has_weight], "sum", edges).statistic
    labels = names or [get_cv_name(cv, f"cv{i}") for i, cv in enumerate(cvs)]
    return build_free_energy(bin_weights, sample_counts, edges, labels, source.kT, source.notes)


def build_free_energy(
    bin_weights: np.ndarray,
    sample_counts: np.ndarray,
    edges: Sequence[np.ndarray],
    names: Sequence[str],
    kT: float,
    notes: tuple[str, ...] = (),
) -> FreeEnergy:
    """Convert a histogram, followed along the first axis by its replicates, to a free energy."""
    is_sampled = (sample_counts >= _MIN_SAMPLES_PER_BIN) & (bin_weights > 0).all(axis=0)
    if not is_sampled.any():
        raise InsufficientDataError(
            "No bin has enough samples. Pass fewer bins, within the sampled range."
        )
    volumes = np.prod(np.meshgrid(*map(np.diff, edges), indexing="ij"), axis=0)
    energies = -kT * np.log(np.where(is_sampled, bin_weights / volumes, np.nan))
    flat = energies.reshape(len(energies), -1)
    flat -= flat[:, [np.nanargmin(flat[0])]]
    return FreeEnergy(tuple(names), tuple(edges), flat.reshape(energies.shape), kT, notes)
