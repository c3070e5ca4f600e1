"""The four attribution methods, applied to one model and one background."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from ops_committor_xai.explain import shapley
from ops_committor_xai.explain.grouping import Grouping
from ops_committor_xai.explain.lime import check_lime_options, compute_lime_values
from ops_committor_xai.explain.lrp import compute_lrp_values
from ops_committor_xai.explain.network_function import NetworkFunction
from ops_committor_xai.explain.shapley import RowEstimate
from ops_committor_xai.models.model import Model
from ops_committor_xai.utils.progress import create_progress_bar

METHODS = ("shap", "lime", "lrp", "saliency")
BACKGROUND_ROWS = 50
MAX_BACKGROUND_ROWS = 10_000


class Attributor:
    """Attributes a model's outputs to units of its standardized inputs.

    Parameters
    ----------
    background : ndarray, optional
        Raw features. By default, a stratified sample of the model's stored training rows.
    """

    def __init__(
        self, model: Model, background: np.ndarray | None, seed: int | None, progress: bool
    ) -> None:
        if background is not None and not 0 < len(background) <= MAX_BACKGROUND_ROWS:
            raise ValueError(
                f"background has {len(background):,} rows, but must have 1 to "
                f"{MAX_BACKGROUND_ROWS:,}. The run time is proportional to the row count: pass a "
                "sample of 50."
            )
        self.model, self.progress = model, progress
        self.seed = int(np.random.default_rng(seed).integers(2**32))
        self._has_user_background = background is not None
        self._set_network(model.network)
        self.background = (
            self._select_background(model.background) if background is None else background
        )

    @property
    def methods(self) -> tuple[str, ...]:
        """The applicable methods. Tree ensembles have neither layers nor a gradient."""
        return METHODS[:2] if self._network is None else METHODS

    def copy_for_member(self, member: nn.Module) -> Attributor:
        """Return a copy that explains one member of the model's ensemble."""
        clone = copy.copy(self)
        clone._set_network(member)
        clone.progress = False
        return clone

    def copy_with_new_background(self) -> Attributor:
        """Return a copy with another seed, and with unused or resampled rows as background."""
        clone = copy.copy(self)
        clone.seed += 1
        used_rows = {row.tobytes() for row in self.background}
        unused_rows = [row for row in self.model.background if row.tobytes() not in used_rows]
        if self._has_user_background or len(unused_rows) < BACKGROUND_ROWS:
            size = len(self.background)
            clone.background = np.random.default_rng(clone.seed).choice(self.background, size)
        else:
            clone.background = clone._select_background(np.array(unused_rows))
        return clone

    def compute_base_values(self, method: str) -> np.ndarray:
        """Compute the mean background output for SHAP, or else the output at the mean row."""
        z = self.model.scaler(self.background)
        rows = z if method == "shap" else z.mean(axis=0, keepdims=True)
        return self._evaluate(rows).mean(axis=0, dtype=float)

    def __call__(self, method: str, z: np.ndarray, units: Grouping, **options: Any) -> RowEstimate:
        """Compute the attributions (rows, units, outputs) of ``z``, and their standard errors."""
        if method not in METHODS:
            raise ValueError(f"method={method!r} is unknown. Use one of {list(METHODS)}.")
        if method not in self.methods:
            raise ValueError(
                f"method={method!r} requires a differentiable model, but the model is a tree "
                "ensemble. Use 'shap' or 'lime'."
            )
        values = np.empty((len(z), len(units), len(self.model.output_names)))
        errors = np.empty_like(values)
        if len(z):
            background = self.model.scaler(self.background)
            estimates = getattr(self, f"_iter_{method}")(z, background, units, **options)
            progress_iterator = create_progress_bar(
                estimates, label=method, show=self.progress, total=len(z)
            )
            for row, estimate in enumerate(progress_iterator):
                values[row], errors[row] = estimate
        return values, errors

    def _iter_shap(
        self,
        z: np.ndarray,
        background: np.ndarray,
        players: Grouping,
        exact: bool = False,
        passes: int | None = None,
        work: float = shapley.FULL_WORK,
    ) -> Iterator[RowEstimate]:
        if self._network is None:
            from ops_committor_xai.explain.tree_shapley import compute_forest_shapley_values

            forest = self.model.forest  # type: ignore[attr-defined]
            return compute_forest_shapley_values(forest, z, background, players)
        rng = np.random.default_rng(self.seed)
        budget = shapley.Budget.from_affordable_passes(
            work / self._network.cost / len(z), passes, len(players)
        )
        method = partial(shapley.estimate_shapley_values, rng=rng, budget=budget)
        return self._iter_by_parts(
            shapley.enumerate_shapley_values if exact else method, z, background, players
        )

    def _iter_lime(
        self, z: np.ndarray, background: np.ndarray, players: Grouping, **options: Any
    ) -> Iterator[RowEstimate]:
        check_lime_options(len(players), **options)
        rng = np.random.default_rng(self.seed)
        method: Callable[..., Iterator[RowEstimate]] = partial(
            compute_lime_values, rng=rng, **options
        )
        if self._network is None:
            return method(self._evaluate, z, background, players)
        return self._iter_by_parts(method, z, background, players)

    def _iter_by_parts(
        self,
        method: Callable[..., Iterator[RowEstimate]],
        z: np.ndarray,
        background: np.ndarray,
        players: Grouping,
    ) -> Iterator[RowEstimate]:
        """Apply ``method`` to the nonlinear core only, and add the linear path's closed form.

        SHAP and LIME are additive over a sum of functions. For the linear path, both equal the
        slope times the difference from the background mean.
        """
        assert self._network is not None
        parts, background_mean = self._network.parts, background.mean(axis=0, dtype=float)
        core_units, core_players = players.restrict_to_items(parts.columns)
        core_inputs = (rows.take(parts.columns, axis=1) for rows in (z, background))
        estimates = parts.core and method(parts.core, *core_inputs, core_players)
        for row in z:
            values = players.sum_by_unit(parts.slopes * (row - background_mean)).T
            errors = np.zeros_like(values)
            if estimates:
                core_values, errors[core_units] = next(estimates)
                values[core_units] += core_values
            yield values, errors

    def _iter_lrp(
        self, z: np.ndarray, background: np.ndarray, units: Grouping, **options: Any
    ) -> Iterator[RowEstimate]:
        assert self._network is not None
        for relevance in compute_lrp_values(self._network, z, background.mean(axis=0), **options):
            yield units.sum_by_unit(relevance, axis=0), np.zeros(1)

    def _iter_saliency(
        self, z: np.ndarray, _: np.ndarray, units: Grouping
    ) -> Iterator[RowEstimate]:
        assert self._network is not None
        is_varying = self.model.scaler.gain > 0
        for chunk in np.array_split(z, -(-len(z) // 1024)):
            gradient = self._network.evaluate_with_gradient(chunk)[1] * is_varying
            for norms in np.sqrt(units.sum_by_unit(gradient**2)).transpose(1, 2, 0):
                yield norms, np.zeros(1)

    def _set_network(self, network: nn.Module | None) -> None:
        width = len(self.model.columns)
        self._network = None if network is None else NetworkFunction(network, width)
        self._evaluate: Callable[[np.ndarray], np.ndarray] = (
            self._network or self.model.evaluate_standardized
        )

    def _select_background(self, pool: np.ndarray) -> np.ndarray:
        """Select a background from ``pool``, with one row from each stratum of the output.

        Rows are then swapped within their strata so that their mean approaches that of all stored
        training rows, weighted by the gradient. Sampling error in that mean would shift every
        attribution.
        """
        z, training_z = self.model.scaler(pool), self.model.scaler(self.model.background)
        outputs = self._evaluate(z)
        order = np.lexsort((outputs.max(axis=1), outputs.argmax(axis=1)))
        strata = np.array_split(order, min(BACKGROUND_ROWS, len(pool)))
        rng = np.random.default_rng(self.seed)
        selected_indices = np.array([rng.choice(stratum) for stratum in strata])
        offsets = z - training_z.mean(axis=0)
        if self._network is not None:
            offsets *= np.sqrt(
                np.mean(self._network.evaluate_with_gradient(z)[1] ** 2, axis=(0, 1))
            )
        for i in np.tile(rng.permutation(len(strata)), 2):
            remaining_offset = offsets[selected_indices].sum(axis=0) - offsets[selected_indices[i]]
            selected_indices[i] = strata[i][
                np.linalg.norm(remaining_offset + offsets[strata[i]], axis=1).argmin()
            ]
        return pool[selected_indices]
