"""Transition-state theory rates along any CV, with a correction for recrossings."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from openpathsampling.engines.openmm.engine import OpenMMEngine

from ops_committor_xai.analysis.crossings import Crossings, measure_crossings
from ops_committor_xai.analysis.reweighting import Equilibrium, reweight
from ops_committor_xai.cvs.scalars import CoordinateLike, get_cv_name
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.data.umbrella_samples import UmbrellaSamples
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.progress import emit_warning
from ops_committor_xai.utils.types import FilePath
from ops_committor_xai.utils.uncertainty import (
    Z_95,
    Estimate,
    compute_perturbation_error,
    estimate_ratio,
)

_MIN_SLAB_SAMPLES = 30
_MAX_UNCOMMITTED_FRACTION = 0.05


@dataclass(frozen=True, repr=False)
class Rate(DisplayMixin):
    """Rates across a dividing surface, in 1/ps. `tst_rate` returns it.

    Attributes
    ----------
    name : str
        Name of the CV.
    dividing : float
        Value of the CV on the dividing surface.
    upward, downward : Estimate
        Transition-state theory upper bounds on the rates toward higher and lower CV values.
    transmission : Estimate or None
        Transmission coefficient κ, the reactive fraction of the flux. None without shots.
    n_shots : int
        Number of finished shots that determine κ.
    notes : tuple of str
        Warnings about the reliability of the result.
    """

    name: str
    dividing: float
    upward: Estimate
    downward: Estimate
    transmission: Estimate | None
    n_shots: int
    notes: tuple[str, ...]

    def to_frame(self) -> pd.DataFrame:
        """Tabulate the rates in both directions.

        Returns
        -------
        DataFrame
            Rows ``upward`` and ``downward``, with the ``bound`` and, given shots, the ``rate``
            (κ × bound), in 1/ps. The suffix ``_error`` marks the error of each, and ``_low`` and
            ``_high`` its 95% interval.
        """
        rows: dict[str, dict[str, float]] = {"upward": {}, "downward": {}}
        for row, bound in zip(rows.values(), (self.upward, self.downward), strict=True):
            estimates = {"bound": bound}
            if self.transmission is not None:
                estimates["rate"] = _multiply_estimates(bound, self.transmission)
            for name, estimate in estimates.items():
                row |= {name: estimate.value, f"{name}_error": estimate.error}
                row[f"{name}_low"], row[f"{name}_high"] = estimate.interval
        return pd.DataFrame(rows).T

    def _get_display_parts(self) -> list[str]:
        header = (
            f"<Rate across {self.name} = {self.dividing:.4g}: at most {self.upward:.3g} /ps upward "
            f"and {self.downward:.3g} /ps downward"
        )
        if self.transmission is not None:
            header += f"; transmission {self.transmission:.2f} from {self.n_shots:,} shots"
        return [f"{header}>", *self.notes]


def tst_rate(
    source: Equilibrium | UmbrellaSamples | FilePath,
    cv: CoordinateLike,
    dividing: float,
    engine: OpenMMEngine,
    *,
    width: float,
    shots: Shots | None = None,
    seed: int | None = 0,
    progress: bool = True,
) -> Rate:
    """Compute an upper bound on the rate across ``cv = dividing`` and, given shots, the rate.

    The bound is ``k = ⟨δ(λ − λ*) |λ̇| / 2⟩ / P``, where P is the probability of the reactant side.
    The transmission coefficient is ``κ = ⟨λ̇ h_B⟩ / ⟨|λ̇| / 2⟩`` on the surface, where h_B is 1 if
    a shot reaches B first. Their product is the same for every CV that separates the states.

    Parameters
    ----------
    source : Equilibrium, UmbrellaSamples or FilePath
        Umbrella windows that cover the dividing surface and the whole reactant side.
    cv : CoordinateLike
        Scalar OPS CV of the positions, or a committor model for its q.
    dividing : float
        Value of ``cv`` on the dividing surface.
    engine : openpathsampling.engines.openmm.Engine
        Supplies the masses, the constraints and the temperature.
    width : float
        Samples within ``width / 2`` of ``dividing`` represent the surface. The free energy
        should change by much less than kT over that range.
    shots : Shots, optional
        Shots that `CommittorCollector` ran from samples of these windows. Those outside the slab
        are ignored. By default only the bound is computed.
    seed : int or None
        Seed of the velocity draws.
    progress : bool
        Whether to show progress bars.

    Returns
    -------
    Rate
        The bounds in both directions and, given shots, the transmission coefficient.

    Raises
    ------
    InsufficientDataError
        If no sample or shot lies in the slab, or the windows cover only one side.
    IncompatibleDataError
        If ``shots`` did not start from these samples.
    TypeError
        If ``cv`` is a name or an array.
    ValueError
        If ``width`` is not positive, or ``shots`` does not have two states.

    Examples
    --------
    >>> rate = ocx.tst_rate("phi.umbrella", model, 0.0, engine, width=0.2, shots=shots)
    >>> rate.to_frame()
    """
    equilibrium = reweight(source, progress=progress)
    crossings = measure_crossings(
        equilibrium.samples, cv, dividing, width, engine, shots, seed, progress
    )
    return compute_rate_from_crossings(equilibrium, crossings, get_cv_name(cv))


def compute_rate_from_crossings(equilibrium: Equilibrium, crossings: Crossings, name: str) -> Rate:
    """Compute the rate from previously measured crossing velocities."""
    weights, sample = equilibrium.weights, crossings.sample
    is_below = crossings.values < crossings.dividing
    if not (
        weights[0, is_below].any() and weights[0, ~is_below].any() and weights[0, sample].any()
    ):
        raise InsufficientDataError(
            f"The windows do not cover both sides of {name} = {crossings.dividing:g}. "
            "Add windows, or change dividing."
        )
    # The weight of a configuration is independent of its number of shots.
    fraction_per_draw = 1 / np.bincount(sample)[sample]
    draw_weights, speeds = weights[:, sample] * fraction_per_draw, np.abs(crossings.velocity) / 2
    total_speeds = draw_weights @ speeds
    flux = total_speeds / draw_weights.sum(axis=1) * weights[:, crossings.in_slab].sum(axis=1)
    log_rates = np.log([flux / weights[:, side].sum(axis=1) for side in (is_below, ~is_below)]).T
    upward, downward = map(
        Estimate.from_log,
        log_rates[0] - np.log(crossings.width),
        compute_perturbation_error(log_rates),
    )

    notes = []
    if (n_slab := np.count_nonzero(weights[0, crossings.in_slab])) < _MIN_SLAB_SAMPLES:
        notes.append(
            f"Only {n_slab} samples lie on the dividing surface. Sample more, or increase width."
        )
    transmission, is_committed = None, ~np.isnan(crossings.outcome)
    if is_committed.any():
        # ⟨λ̇⟩ is 0, so subtracting ½ from h_B changes only the variance.
        reactive = crossings.velocity * np.nan_to_num(crossings.outcome - 0.5)
        # Few configurations limit the degrees of freedom more than their correlation does.
        independent = estimate_ratio(draw_weights[0] * reactive, draw_weights[0] * speeds, sample)
        error = max(
            independent.error,
            compute_perturbation_error(draw_weights @ reactive / total_speeds).item(),
        )
        # The interval must hold κ whichever states the unfinished shots would have reached.
        max_bias = draw_weights[0] @ (speeds * ~is_committed) / total_speeds[0]
        transmission = Estimate(abs(independent.value), error + float(max_bias) / Z_95)
        if (uncommitted_fraction := 1 - is_committed.mean()) > _MAX_UNCOMMITTED_FRACTION:
            notes.append(
                f"{uncommitted_fraction:.0%} of the shots entered no state, which widens the "
                "error of the transmission coefficient. Allow longer shots."
            )
    for note in notes:
        emit_warning(note)
    n_shots, all_notes = int(is_committed.sum()), (*equilibrium.notes, *notes)
    return Rate(name, crossings.dividing, upward, downward, transmission, n_shots, all_notes)


def _multiply_estimates(first: Estimate, second: Estimate) -> Estimate:
    """Multiply independent nonnegative estimates, adding relative distances to their bounds."""
    value = first.value * second.value
    error = float(np.hypot(first.value * second.error, first.error * second.value))
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = [np.maximum(factor.interval, 0) / factor.value for factor in (first, second)]
        low, high = value * np.exp([-1, 1] * np.hypot(*np.log(ratios)))
    return Estimate(value, error, (float(low), float(high)))
