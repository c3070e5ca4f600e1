"""Permutation relevance: the increase in loss when features are shuffled between rows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd
from torch import nn

from ops_committor_xai.explain.dataset import ExplanationDataset
from ops_committor_xai.explain.grouping import Grouping
from ops_committor_xai.explain.network_function import get_input_layer
from ops_committor_xai.models.networks import evaluate_network, get_branches
from ops_committor_xai.utils.block_series import compute_block_series_mean
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.progress import create_progress_bar
from ops_committor_xai.utils.splits import sample_rows

# With at most this many features remaining, every step evaluates all of them.
_EXHAUSTIVE_THRESHOLD = 16


class _ModelEvaluator:
    """Evaluates any model on rows ``z`` whose columns are replaced incrementally."""

    def __init__(self, evaluate: Callable[[np.ndarray], np.ndarray], z: np.ndarray) -> None:
        self.evaluate, self.z = evaluate, z.copy()

    def evaluate_replaced(self, columns: np.ndarray, values: np.ndarray, keep: bool) -> np.ndarray:
        original_values = self.z[:, columns]
        self.z[:, columns] = values
        outputs = self.evaluate(self.z)
        if not keep:
            self.z[:, columns] = original_values
        return outputs


class _BranchEvaluator:
    """Evaluates a branch by updating its first, linear layer for the replaced columns only."""

    def __init__(self, branch: nn.Sequential, z: np.ndarray) -> None:
        self.weight, bias = get_input_layer(branch)
        self.z, self.tail = z, nn.Sequential(*list(branch)[1:])
        self.preactivations = z @ self.weight.T + bias
        # Copy the input, since a layer may work in place.
        self.current_outputs = evaluate_network(self.tail, self.preactivations.copy())

    def evaluate_replaced(self, columns: np.ndarray, values: np.ndarray, keep: bool) -> np.ndarray:
        if not (weight := self.weight[:, columns]).any():
            return self.current_outputs
        preactivations = np.dot(values - self.z[:, columns], weight.T)
        preactivations += self.preactivations
        outputs = evaluate_network(self.tail, preactivations.copy() if keep else preactivations)
        if keep:
            self.preactivations, self.current_outputs = preactivations, outputs
        return outputs


class Shuffler:
    """A sample of rows in which each unit can be shuffled by its own permutation.

    The loss is the cross-entropy with the shots or labels, or with the model's probabilities if
    there are none. For a model without states, it is the squared change of the output.
    """

    def __init__(
        self,
        dataset: ExplanationDataset,
        units: Grouping,
        state: int | None,
        max_rows: int,
        seed: int,
    ) -> None:
        if len(dataset) < 2:
            raise InsufficientDataError(
                f"Permutation relevance requires at least 2 rows, but source has {len(dataset)}. "
                "Pass more rows to the Explainer."
            )
        row_indices = sample_rows(len(dataset), max_rows, seed)
        self.model, self.units, self.blocks = dataset.model, units, dataset.blocks[row_indices]
        z = np.asfortranarray(dataset.get_standardized_rows(row_indices))
        branches = None if self.model.network is None else get_branches(self.model.network)
        self._evaluators: list[_BranchEvaluator | _ModelEvaluator]
        self._evaluators = [_BranchEvaluator(b, z) for b in branches or ()] or [
            _ModelEvaluator(self.model.evaluate_standardized, z)
        ]
        self._outputs = dataset.outputs[row_indices]
        self._counts, self.weights = None, np.ones(len(row_indices))
        if dataset.has_states:
            counts = dataset.probabilities if dataset.data is None else dataset.data.counts
            counts = counts[row_indices]
            self._counts = counts if state is None else counts * np.eye(counts.shape[1])[state]
            self.weights = self._counts.sum(axis=1)
        if not self.weights.any():
            raise InsufficientDataError(
                f"No row has a shot or a label in state={state}. Choose another state."
            )
        rng = np.random.default_rng(seed)
        self._shuffled = [z[:, columns][rng.permutation(len(z))] for columns in units.members]
        self.baseline_losses = self._compute_losses(np.zeros(0, dtype=int), z[:, :0], keep=False)

    def compute_shuffled_losses(self, unit: int, keep: bool = False) -> np.ndarray:
        """Compute the row losses with ``unit`` shuffled too. With ``keep``, it stays shuffled."""
        return self._compute_losses(self.units.members[unit], self._shuffled[unit], keep)

    def _compute_losses(self, columns: np.ndarray, values: np.ndarray, keep: bool) -> np.ndarray:
        outputs = np.add.reduce(
            [evaluator.evaluate_replaced(columns, values, keep) for evaluator in self._evaluators]
        )
        if self._counts is None:
            return np.sum((outputs - self._outputs) ** 2, axis=1)
        return -np.einsum("ij,ij->i", self._counts, self.model.compute_log_probabilities(outputs))

    def build_table(
        self, order: list[int], losses: list[np.ndarray], scale_index: int | None
    ) -> pd.DataFrame:
        """Tabulate the loss increases relative to that at ``scale_index``, or to the largest."""
        increases = np.column_stack(losses) - self.baseline_losses[:, None]
        increase, error = compute_block_series_mean(increases, self.blocks, self.weights)
        reference = increase.max() if scale_index is None else increase[scale_index]
        reference = reference if reference > 0 else np.inf
        return pd.DataFrame(
            {
                "relevance": increase / reference,
                "error": error / reference,
                "loss": self.baseline_losses.sum() / self.weights.sum() + increase,
            },
            index=pd.Index([self.units.names[unit] for unit in order], name="feature"),
        )


def compute_single_relevance(shuffler: Shuffler, progress: bool) -> pd.DataFrame:
    """Shuffle each unit separately, and sort the units by descending relevance."""
    units = list(range(len(shuffler.units)))
    progress_iterator = create_progress_bar(units, label="relevance", show=progress)
    table = shuffler.build_table(
        units, [shuffler.compute_shuffled_losses(unit) for unit in progress_iterator], None
    )
    return table.sort_values("relevance", ascending=False, kind="stable")


def compute_combined_relevance(
    shuffler: Shuffler, exhaustive: bool, progress: bool
) -> pd.DataFrame:
    """Shuffle units cumulatively in greedy order of least cost, and list them in reverse.

    A unit's cost usually grows as correlated units are shuffled, so its last computed cost is
    approximately a lower bound. A unit that is still the cheapest after reevaluation is therefore
    selected (lazy greedy). All costs are recomputed whenever a third of the units has been removed.
    """
    n_units = refresh_count = len(shuffler.units)
    cost = np.zeros(n_units)
    order, losses = [], [shuffler.baseline_losses]
    for remaining_count in create_progress_bar(
        range(n_units, 0, -1), label="combined relevance", show=progress
    ):
        if exhaustive or remaining_count <= max(refresh_count, _EXHAUSTIVE_THRESHOLD):
            cost[cost < np.inf] = -np.inf
            refresh_count = remaining_count * 2 // 3
        evaluated_units = set()
        while (unit := int(cost.argmin())) not in evaluated_units:
            evaluated_units.add(unit)
            cost[unit] = np.sum(shuffler.compute_shuffled_losses(unit) - losses[-1])
        order.append(unit)
        losses.append(shuffler.compute_shuffled_losses(unit, keep=True))
        cost[unit] = np.inf
    table = shuffler.build_table(order, losses[1:], -1)
    return table.assign(n_intact=np.arange(len(order))[::-1]).iloc[::-1]
