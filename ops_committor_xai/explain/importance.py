"""Feature importances with standard errors, aggregated from per-row attributions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from ops_committor_xai.explain.attributor import Attributor
from ops_committor_xai.explain.correlation_clusters import cluster_correlated_families
from ops_committor_xai.explain.dataset import ExplanationDataset
from ops_committor_xai.explain.grouping import Grouping, Level
from ops_committor_xai.utils.block_series import compute_block_series_mean
from ops_committor_xai.utils.splits import sample_rows
from ops_committor_xai.utils.uncertainty import compute_student_factor

_REPRESENTATIVE_ROWS = 300
ROWS_PER_STATE = 100

_MAX_MEMBERS = 8
_ROWS_PER_MEMBER = 30
_CORRELATION_SAMPLE_SIZE = 2000


class Importances:
    """Cached summaries of one model's attributions over samples of a dataset."""

    def __init__(
        self, attributor: Attributor, dataset: ExplanationDataset, min_correlation: float
    ) -> None:
        self.attributor, self.dataset, self.min_correlation = attributor, dataset, min_correlation
        self.model, self.seed = dataset.model, attributor.seed
        self.groups = Grouping.from_columns(self.model.columns, "group")
        self.families = Grouping.from_columns(self.model.columns, "family")
        self._cache: dict[tuple[str, bytes, bool, int | None], np.ndarray] = {}

    def get_grouping(self, by: Level) -> Grouping:
        """Return the grouping of the model's columns at the level ``by``."""
        return self.clusters if by == "cluster" else Grouping.from_columns(self.model.columns, by)

    @cached_property
    def clusters(self) -> Grouping:
        """Clusters of correlated families, each named after its most important family."""
        x = self.dataset.x[sample_rows(len(self.dataset), _CORRELATION_SAMPLE_SIZE, self.seed)]
        if len(x) < len(self.model.background):  # Small samples correlate by chance.
            x = np.concatenate([x, self.model.background])
        clusters = cluster_correlated_families(
            self.model.scaler(x), self.model.columns, self.min_correlation
        )
        if len(clusters) == len(self.families):
            return self.families
        mean_magnitudes = self.compute_magnitudes(
            "shap", self.representative_indices, "family"
        ).mean(axis=0)
        leaders = [
            members[mean_magnitudes[members].argmax()]
            for members in clusters.regroup_units(self.families).members
        ]
        return Grouping(tuple(self.families.names[leader] for leader in leaders), clusters.index)

    @property
    def cluster_of_family(self) -> dict[str, str]:
        """The name of each family's cluster."""
        cluster_indices = zip(
            self.families.names, self.clusters.regroup_units(self.families).index, strict=True
        )
        return {family: self.clusters.names[index] for family, index in cluster_indices}

    @cached_property
    def representative_indices(self) -> np.ndarray:
        """The row indices of a representative sample of the dataset."""
        return self.dataset.sample_representative_rows(_REPRESENTATIVE_ROWS, self.seed)

    def sample_state_indices(self, state: int) -> np.ndarray:
        """Sample the indices of rows that the model assigns to ``state``."""
        return self.dataset.sample_rows_in_state(state, ROWS_PER_STATE, self.seed)

    def attribute_rows(
        self, method: str, z: np.ndarray, by: Level, attributor: Attributor | None = None
    ) -> np.ndarray:
        """Compute the attributions (rows, units, outputs) that the summaries use.

        The players are the groups, whose values sum to those of any coarser unit. The mean over a
        softmax's logits does not affect the probabilities, so it is subtracted.
        """
        return self._aggregate_units(
            method, self._attribute_to_players(method, z, by, attributor), by
        )

    def get_attributions(
        self, method: str, row_indices: np.ndarray, by: Level, member: int | None = None
    ) -> np.ndarray:
        """Return the cached attributions of dataset rows, for the model or one ensemble member."""
        key = (method, row_indices.tobytes(), by == "column", member)
        if key not in self._cache:
            attributor = self.attributor
            if member is not None:
                attributor = attributor.copy_for_member(self.model.members[member])
            self._cache[key] = self._attribute_to_players(
                method, self.dataset.get_standardized_rows(row_indices), by, attributor
            )
        return self._aggregate_units(method, self._cache[key], by)

    def compute_magnitudes(
        self,
        method: str,
        row_indices: np.ndarray,
        by: Level,
        state: int | None = None,
        member: int | None = None,
    ) -> np.ndarray:
        """Compute absolute attributions (rows, units), for one state or averaged over outputs."""
        magnitudes = np.abs(self.get_attributions(method, row_indices, by, member))
        return (
            magnitudes.mean(axis=2)
            if state is None or magnitudes.shape[2] == 1
            else magnitudes[..., state]
        )

    def build_table(
        self, method: str, row_indices: np.ndarray, by: Level, state: int | None = None
    ) -> pd.DataFrame:
        """Tabulate each unit's mean absolute attribution and its errors, in descending order."""
        magnitudes = self.compute_magnitudes(method, row_indices, by, state)
        importance, sample_error = compute_block_series_mean(
            magnitudes, self.dataset.blocks[row_indices]
        )
        ensemble_error = np.zeros_like(importance)
        if (n_members := min(len(self.model.members), _MAX_MEMBERS)) > 1:
            sample_indices = row_indices[sample_rows(len(row_indices), _ROWS_PER_MEMBER, self.seed)]
            reference, *by_member = (
                self.compute_magnitudes(method, sample_indices, by, state, member).mean(axis=0)
                for member in (None, *range(n_members))
            )
            ensemble_error = np.sqrt(np.mean(np.square(by_member - reference), axis=0))
            ensemble_error *= compute_student_factor(n_members) * self._compute_inflation(by)
        table = pd.DataFrame(
            {
                "importance": importance,
                "error": np.hypot(sample_error, ensemble_error),
                "share": importance / (importance.sum() or 1.0),
                "sample_error": sample_error,
                "ensemble_error": ensemble_error,
            },
            index=pd.Index(self.get_grouping(by).names, name="feature"),
        )
        return table.sort_values("importance", ascending=False, kind="stable")

    def build_ranking(self, method: str, by: Level, state: int | None) -> pd.DataFrame:
        """Build the importance table for all states or one, with the members of each unit."""
        row_indices = (
            self.representative_indices if state is None else self.sample_state_indices(state)
        )
        table = self.build_table(method, row_indices, by, state)
        if by != "column":
            units = self.get_grouping(by)
            mean_magnitudes = self.compute_magnitudes(method, row_indices, "group", state).mean(
                axis=0
            )
            table["groups"] = _list_part_names(
                units, self.groups, np.argsort(-mean_magnitudes, kind="stable")
            )
        if by == "cluster":
            families = _list_part_names(self.clusters, self.families, range(len(self.families)))
            table["stand_ins"] = [
                tuple(family for family in families[name] if family != name) for name in table.index
            ]
        return table

    def _compute_inflation(self, by: Level) -> np.ndarray:
        """Compute the factor by which each unit's ensemble spread is too small.

        The ensemble treats rows as independent. That fails for a feature that varies slowly
        together with the held-out residuals.
        """
        units = self.get_grouping(by)
        effects = getattr(self.model, "design_effects", None)
        if effects is None:
            return np.ones(len(units))
        return np.sqrt([effects[members].mean() for members in units.members])

    def _attribute_to_players(
        self, method: str, z: np.ndarray, by: Level, attributor: Attributor | None
    ) -> np.ndarray:
        players = self.get_grouping("column") if by == "column" else self.groups
        # Means over rows need less accuracy in each row.
        options = {"work": 0} if method == "shap" else {}
        return (attributor or self.attributor)(method, z, players, **options)[0]

    def _aggregate_units(self, method: str, values: np.ndarray, by: Level) -> np.ndarray:
        if method != "saliency" and values.shape[2] > 1:
            values = values - values.mean(axis=2, keepdims=True)
        if by == "column":
            return values
        units = self.get_grouping(by).regroup_units(self.groups)
        if method == "saliency":
            return np.sqrt(units.sum_by_unit(values**2, axis=1))
        return units.sum_by_unit(values, axis=1)


def select_leading_groups(ranking: pd.DataFrame, n: int) -> list[str]:
    """Select one representative group for each of a ranking's first ``n`` features."""
    return [
        str(name) if name in members else members[0]
        for name, members in ranking["groups"].head(n).items()
    ]


def _list_part_names(
    units: Grouping, parts: Grouping, order: Sequence[int] | np.ndarray
) -> pd.Series:
    """List the names of each unit's ``parts``, sorted as in ``order``."""
    names: dict[str, list[str]] = {name: [] for name in units.names}
    unit_of = units.regroup_units(parts).index
    for part in order:
        names[units.names[unit_of[part]]].append(parts.names[part])
    return pd.Series({name: tuple(members) for name, members in names.items()})
