"""Reweighting the paths in a file."""

from __future__ import annotations

from collections.abc import Mapping

from ops_committor_xai.cvs.volumes import StatesLike
from ops_committor_xai.io.ops.opening import CampaignLike, get_file_path
from ops_committor_xai.io.ops.tis import read_tis_excursions
from ops_committor_xai.io.rate_file import RateStore, is_rate_file
from ops_committor_xai.sampling.rates.result import ReweightedPaths
from ops_committor_xai.sampling.rates.stored_excursions import build_excursions
from ops_committor_xai.utils.progress import emit_warning, log_info
from ops_committor_xai.utils.types import QuantityLike
from ops_committor_xai.utils.units import strip_units


def reweight_paths(
    source: CampaignLike,
    states: StatesLike | None = None,
    trust: bool = False,
    *,
    flux: Mapping[str, QuantityLike] | None = None,
    discard: int = 0,
    progress: bool = True,
) -> ReweightedPaths:
    """Compute rates and free energies from a stock TIS campaign, or from a file of `RateSampler`.

    Parameters
    ----------
    source : CampaignLike
        An MSTIS or MISTIS campaign (``.nc``, ``.db`` or an open storage), or a rate file, which
        may have an active writer. It is only read.
    states : sequence of Volume or str, optional
        For TIS, the campaign's states as your own volumes, whose CVs replace stored code.
    trust : bool
        Whether code stored in the campaign may run, where cached values are missing.
    flux : mapping of str to float, optional
        For TIS, the flux through the first interface in 1/ps, by the name of its state. By default
        it comes from the minus move.
    discard : int
        For TIS, the number of initial Monte Carlo steps to discard as equilibration.
    progress : bool
        Whether to report the reading on standard error.

    Returns
    -------
    ReweightedPaths
        The rates and free energies.

    Raises
    ------
    UnsupportedSourceError
        If ``source`` is a TPS campaign, which needs `RateSampler`, or any other file.
    InsufficientDataError
        If it has no paths yet.

    Examples
    --------
    >>> paths = ocx.reweight_paths("tis.nc", discard=500)
    >>> paths.get_rate("A", "B").interval
    """
    fluxes = {name: float(strip_units(value)) for name, value in (flux or {}).items()}
    if discard < 0 or not all(value > 0 for value in fluxes.values()):
        raise ValueError(
            f"discard must not be negative and every flux must be positive, got discard={discard} "
            f"and flux={fluxes}."
        )
    log_info(f"Reading {get_file_path(source)}", show=progress)
    if not is_rate_file(source):
        excursions = read_tis_excursions(source, states, trust, fluxes, discard)
    elif fluxes or discard:
        raise ValueError(
            "flux= (--flux) and discard= (--discard) apply to TIS. A rate file has its own plain "
            "runs and equilibration, so omit them."
        )
    else:
        excursions = build_excursions(RateStore.read(get_file_path(source)))
    result = ReweightedPaths(excursions)
    for problem in result.problems:
        emit_warning(problem.message)
    return result
