"""The rows on which a model is explained, with the model's predictions for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from string import ascii_uppercase

import numpy as np
from numpy.typing import ArrayLike

from ops_committor_xai.cvs.volumes import StatesLike
from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.io.source_types import CampaignSource, Source, SourceOptions, TableSource
from ops_committor_xai.io.sources import load_data, resolve_sources
from ops_committor_xai.models.model import Model, ModelInput
from ops_committor_xai.utils.exceptions import IncompatibleDataError, InsufficientDataError
from ops_committor_xai.utils.splits import make_consecutive_blocks, sample_rows

_MAX_DEFAULT_BLOCKS = 50


@dataclass(frozen=True, eq=False)
class ExplanationDataset:
    """Raw features in the model's order, with their blocks and, where known, their outcomes.

    Attributes
    ----------
    data : CommittorData or None
        The same rows with their shots, or with their labels as one shot per row.
    is_from_shots : bool
        Whether the rows are shooting points, whose states are regions of configuration space.
    """

    model: Model
    x: np.ndarray
    blocks: np.ndarray
    data: CommittorData | None = None
    is_from_shots: bool = False

    @classmethod
    def read(
        cls,
        model: Model,
        source: ModelInput,
        labels: ArrayLike | None = None,
        blocks: ArrayLike | None = None,
        *,
        states: StatesLike | None = None,
        trust: bool = False,
        progress: bool = True,
    ) -> ExplanationDataset:
        """Read the rows from shots, frames or feature values."""
        data = None
        sources = resolve_sources(source, SourceOptions(states, trust, progress=progress))
        if _provides_outcomes(sources[0], model):
            data = _align_with_model(load_data(sources, model.features, progress=progress), model)
            x, blocks = data.x, data.blocks if blocks is None else blocks
        else:
            x = model.compute_inputs(source if isinstance(source, np.ndarray) else sources)
        is_from_shots = data is not None and not sources[0].has_features
        if len(x) == 0:
            raise InsufficientDataError(
                "source is empty, so there is nothing to explain. Pass at least one frame or row."
            )
        if blocks is None:
            blocks = make_consecutive_blocks(len(x), _MAX_DEFAULT_BLOCKS)
        blocks = np.asarray(blocks)
        if blocks.shape != (len(x),):
            raise ValueError(
                f"blocks has shape {blocks.shape}. Pass one label for each of {len(x)} rows."
            )
        if labels is not None:
            counts = _encode_one_hot(labels, model.state_names, len(x))
            data = CommittorData(x, counts, model.columns, blocks, state_names=model.state_names)
        return cls(model, x, blocks, data, is_from_shots)

    def __len__(self) -> int:
        return len(self.x)

    def get_standardized_rows(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the network's inputs for the rows ``row_indices``."""
        return self.model.scaler(self.x[row_indices])

    @cached_property
    def outputs(self) -> np.ndarray:
        """The model's outputs, (rows, outputs)."""
        return self.model.compute_outputs(self.x)

    @property
    def has_states(self) -> bool:
        """Whether the outputs distinguish states, unlike an out-of-distribution score."""
        return len(self.model.state_names) > 1 and self.probabilities.shape[1] > 1

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The model's probability of each state, (rows, states)."""
        return np.exp(self.model.compute_log_probabilities(self.outputs))

    @property
    def state_names(self) -> tuple[str, ...]:
        """The states that the outputs distinguish, or else the name of the score."""
        return self.model.state_names if self.has_states else self.model.output_names

    def require_states(self, purpose: str) -> None:
        """Raise ValueError if the model's output is only a score."""
        if not self.has_states:
            raise ValueError(
                f"{purpose} needs a model of states, but this model returns the score "
                f"{self.model.output_names[0]!r}. Use ranking() or relevance() instead."
            )

    def get_state_index(self, state: str | int | None) -> int:
        """Return the index of a state, given by name or index. The default is the last, B."""
        names = list(self.state_names)
        if state is None:
            return len(names) - 1
        if str(state) in names:
            return names.index(str(state))
        if isinstance(state, int | np.integer) and 0 <= state < len(names):
            return int(state)
        raise ValueError(f"state={state!r} is none of this model's {names}.")

    def sample_representative_rows(self, max_rows: int, seed: int | None) -> np.ndarray:
        """Sample at most ``max_rows`` row indices, equally from each predicted state."""
        if self.outputs.shape[1] == 1:
            return sample_rows(len(self), max_rows, seed)
        assigned_states = self.outputs.argmax(axis=1)
        present_states = np.unique(assigned_states)
        rows_per_state = max(1, max_rows // len(present_states))
        return np.concatenate(
            [
                sample_true_indices(assigned_states == state, rows_per_state, seed)
                for state in present_states
            ]
        )

    def sample_rows_in_state(self, state: int, max_rows: int, seed: int | None) -> np.ndarray:
        """Sample at most ``max_rows`` indices of rows that the model assigns to ``state``.

        If there are none, or the model has no states, sample from the 10% with the highest score.
        """
        if self.has_states:
            score = self.probabilities[:, state]
            if (is_in_state := self.probabilities.argmax(axis=1) == state).any():
                return sample_true_indices(is_in_state, max_rows, seed)
        else:
            score = self.outputs[:, 0]
        return sample_true_indices(score >= np.quantile(score, 0.9), max_rows, seed)


def sample_true_indices(mask: np.ndarray, max_rows: int, seed: int | None) -> np.ndarray:
    """Sample at most ``max_rows`` of the indices where ``mask`` is true."""
    indices = np.flatnonzero(mask)
    return indices[sample_rows(len(indices), max_rows, seed)]


def _provides_outcomes(source: Source, model: Model) -> bool:
    # For models other than the committor, an OPS file or a table stands for trajectories.
    is_ambiguous = isinstance(source, CampaignSource | TableSource)
    return source.has_outcomes and (model.kind == "committor" or not is_ambiguous)


def _align_with_model(data: CommittorData, model: Model) -> CommittorData:
    data = data.select(model.names)
    model_states: Sequence[str] = model.state_names
    if sorted(data.state_names) == sorted(model_states):
        return data.with_state_order(model_states)
    # A and B are the default names of a table's states, which give only their order.
    is_unnamed = tuple(ascii_uppercase[: len(model_states)]) in (data.state_names, model_states)
    if model.kind == "committor" and not (
        is_unnamed and len(data.state_names) == len(model_states)
    ):
        raise IncompatibleDataError(
            f"These shots end in the states {list(data.state_names)}, but the model has "
            f"{list(model_states)}. Pass the states= that it was trained with."
        )
    return data


def _encode_one_hot(labels: ArrayLike, names: Sequence[str], row_count: int) -> np.ndarray:
    values = np.asarray(labels)
    if values.shape != (row_count,):
        raise ValueError(f"labels has shape {values.shape}. Pass one for each of {row_count} rows.")
    counts = values.astype(str)[:, None] == np.array(names)
    if not counts.any() and values.dtype.kind in "iub":
        counts = values[:, None] == np.arange(len(names))
    if (is_unknown := ~counts.any(axis=1)).any():
        raise ValueError(f"The label {values[is_unknown][0]} is none of the model's {list(names)}.")
    return counts
