"""How a quantity from reweighted paths changes as the run grows."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from ops_committor_xai.analysis.profiles import FreeEnergy
from ops_committor_xai.sampling.rates.result import ReweightedPaths
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.uncertainty import Z_95, Estimate

type Quantity = (
    Literal["rate", "free energy", "transition-path time"]
    | Callable[[ReweightedPaths], Estimate | FreeEnergy | pd.DataFrame]
)

_NAMED_QUANTITIES = ("rate", "free energy", "transition-path time")
_FRACTIONS = np.arange(1, 9) / 8
_CURVE_FRACTIONS = (0.25, 0.5, 1.0)


@dataclass(frozen=True, eq=False, repr=False)
class Convergence(DisplayMixin):
    """A quantity, estimated from growing parts of a run. `compute_convergence` returns it.

    Attributes
    ----------
    table : DataFrame
        For each ``fraction`` of the run and each ``item``, the ``value`` and its 95% interval from
        ``low`` to ``high``. An item is the name of a number, or a position along a curve.
    label : str
        Name of the quantity.
    coordinate : str or None
        Name of the curve's coordinate, or None for numbers.
    is_logarithmic : bool
        Whether the quantity is positive, with a relative error.
    """

    table: pd.DataFrame
    label: str
    coordinate: str | None
    is_logarithmic: bool

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        return [f"<Convergence of {self.label}>", self.table]


def compute_convergence(paths: ReweightedPaths, quantity: Quantity = "rate") -> Convergence:
    """Estimate a quantity again from the first eighth of the run, the first quarter, and so on.

    The intervals are the statistical ones, even where a check fails.

    Parameters
    ----------
    paths : ReweightedPaths
        The whole run.
    quantity : {"rate", "free energy", "transition-path time"} or callable
        Those rows of `ReweightedPaths.to_frame`. Or a function of reweighted paths that returns an
        `Estimate`, a free energy profile, a crossing probability or the shares of mechanisms.

    Returns
    -------
    Convergence
        The input of `plot_convergence`.

    Raises
    ------
    ValueError
        If ``quantity`` is an unknown name, or returns a free energy surface.

    Examples
    --------
    >>> ocx.plot_convergence(ocx.compute_convergence(paths))
    >>> profiles = ocx.compute_convergence(paths, lambda part: ocx.free_energy(part, phi))
    """
    if not callable(quantity) and quantity not in _NAMED_QUANTITIES:
        raise ValueError(f"quantity={quantity!r} is unknown. Choose from {_NAMED_QUANTITIES}.")
    whole = _tabulate(paths.truncate(1.0), quantity)
    tables = []
    for fraction in (_FRACTIONS if whole.coordinate is None else _CURVE_FRACTIONS)[:-1]:
        with suppress(InsufficientDataError):
            part = _tabulate(paths.truncate(fraction), quantity)
            tables.append(part.table.assign(fraction=fraction))
    table = pd.concat([*tables, whole.table.assign(fraction=1.0)], ignore_index=True)
    table = table[["fraction", "item", "value", "low", "high"]]
    return Convergence(table, whole.label, whole.coordinate, whole.is_logarithmic)


def _tabulate(paths: ReweightedPaths, quantity: Quantity) -> Convergence:
    if not callable(quantity):
        table = paths.to_frame().rename_axis("item").reset_index()
        table = table[table["item"].str.startswith(quantity)]
        table = table.assign(item=table["item"].str.removeprefix(f"{quantity} "))
        return Convergence(table, quantity, None, quantity != "free energy")
    match quantity(paths):
        case Estimate(value=value, interval=(low, high), bounds=bounds):
            table = pd.DataFrame({"item": [""], "value": value, "low": low, "high": high})
            return Convergence(table, "estimate", None, bounds is not None)
        case FreeEnergy(names=(name,), centers=(centers,), values=values, errors=errors):
            limits = {"low": values - Z_95 * errors, "high": values + Z_95 * errors}
            table = pd.DataFrame({"item": centers, "value": values, **limits})
            return Convergence(table, "free energy", name, False)
        case pd.DataFrame() as frame:
            label, is_curve = frame.columns[0], pd.api.types.is_float_dtype(frame.index)
            table = frame.rename(columns={label: "value"}).rename_axis("item").reset_index()
            return Convergence(table, label, str(frame.index.name) if is_curve else None, is_curve)
    raise ValueError(
        "quantity must return an Estimate, a profile along one CV, or a table of ReweightedPaths. "
        "For a surface, return the difference between two of its points."
    )
