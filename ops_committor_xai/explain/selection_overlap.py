"""The overlap between the features that several methods or models select."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.text_formatting import format_list

_MIN_FEATURES = 5


@dataclass(frozen=True, eq=False, repr=False)
class Consensus(DisplayMixin):
    """The features that each of several methods or models selects.

    Attributes
    ----------
    sets : dict
        The selected features of each method or model, in descending order of importance.
    notes : tuple of str
        Caveats on the selections.
    """

    sets: Mapping[str, tuple[str, ...]]
    notes: tuple[str, ...] = ()

    @classmethod
    def from_selections(cls, selections: Mapping[str, pd.DataFrame]) -> Consensus:
        """Collect the selected features of several tables.

        Parameters
        ----------
        selections : dict of DataFrame
            Results of `Explainer.selection`, by name.

        Returns
        -------
        Consensus
            The features whose ``relevant`` entry is true.
        """
        sets = {name: tuple(table.index[table["relevant"]]) for name, table in selections.items()}
        if min(map(len, selections.values())) >= _MIN_FEATURES:
            return cls(sets)
        note = (
            f"Among fewer than {_MIN_FEATURES} features, hardly any can lie outside the "
            "quartiles. Read the ranking instead."
        )
        return cls(sets, (note,))

    @property
    def common(self) -> tuple[str, ...]:
        """The features that every method or model selects."""
        return tuple(self.table.index[self.table.all(axis=1)])

    @property
    def table(self) -> pd.DataFrame:
        """Boolean table of features by selection, with the most often selected features first."""
        features = dict.fromkeys(feature for selected in self.sets.values() for feature in selected)
        table = pd.DataFrame(
            {name: [f in selected for f in features] for name, selected in self.sets.items()},
            index=pd.Index(list(features), name="feature"),
            dtype=bool,
        )
        return table.iloc[np.argsort(-table.sum(axis=1).to_numpy(), kind="stable")]

    @property
    def overlap(self) -> pd.DataFrame:
        """The Jaccard index of each pair of selections: intersection size over union size."""
        membership = self.table.astype(int)
        intersections = membership.T @ membership
        return intersections / (
            np.add.outer(np.diag(intersections), np.diag(intersections)) - intersections
        )

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        sets = {"Selected by all": self.common, **self.sets}
        lines = [
            f"{name}: {format_list(features, 10, '; ') or 'none'}"
            for name, features in sets.items()
        ]
        return [*lines, *self.notes]
