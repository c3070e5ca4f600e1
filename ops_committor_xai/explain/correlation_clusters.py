"""Clusters of features that correlate too strongly for the data to tell them apart."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.cluster import hierarchy
from scipy.sparse import csgraph
from scipy.spatial.distance import squareform

from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.explain.grouping import Grouping

_GROUP_BATCH_SIZE = 512


def cluster_correlated_families(
    z: np.ndarray, columns: Sequence[Column], threshold: float
) -> Grouping:
    """Cluster families so that each pair in a cluster correlates by at least ``threshold``.

    The correlation of two families is the maximum over their pairs of groups. A cluster has the
    name of its first family.
    """
    if not 0 < threshold <= 1:
        raise ValueError(f"twin_correlation={threshold} must be greater than 0 and at most 1.")
    groups, families = (
        Grouping.from_columns(columns, "group"),
        Grouping.from_columns(columns, "family"),
    )
    min_correlation, family_of = threshold - 1e-5, families.regroup_units(groups).index
    first, second, correlations = map(
        np.concatenate, zip(*_iter_correlated_pairs(z, groups, min_correlation), strict=True)
    )
    family_pairs = np.sort([family_of[first], family_of[second]], axis=0)
    max_correlations = pd.Series(correlations).groupby(list(family_pairs)).max()
    pair_indices = [max_correlations.index.get_level_values(level) for level in (0, 1)]
    similarity = sparse.csr_array((max_correlations, pair_indices), shape=(len(families),) * 2)

    component_count, cluster = csgraph.connected_components(similarity)
    for component in Grouping(("",) * component_count, cluster).members:
        if len(component) > 2:
            # Complete linkage prevents a chain of pairs from joining uncorrelated families.
            distances = 1 - squareform(similarity[component][:, component].toarray(), checks=False)
            labels = hierarchy.fcluster(
                hierarchy.complete(distances), 1 - min_correlation, "distance"
            )
            cluster[component] = cluster.max() + labels
    names = dict(zip(cluster[::-1], families.names[::-1], strict=True))
    return Grouping.from_labels(names[cluster[family]] for family in families.index)


def _iter_correlated_pairs(
    z: np.ndarray, groups: Grouping, min_correlation: float
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield batches of group pairs with a correlation of at least ``min_correlation``.

    The correlation is the square root of the fraction of one group's variance that a linear fit to
    the other explains, minimized over the two directions.
    """
    bases, variance_fractions = _compute_bases(z, groups)
    edges = np.cumsum([0, *map(len, groups.members)])
    for start in range(0, len(groups), _GROUP_BATCH_SIZE):
        stop = min(start + _GROUP_BATCH_SIZE, len(groups))
        batch, remaining = slice(edges[start], edges[stop]), slice(edges[start], None)
        explained = np.square(bases[batch] @ bases[remaining].T)
        if len(groups) < len(bases):
            directional = np.stack(
                [
                    explained * variance_fractions[batch, None],
                    explained * variance_fractions[remaining],
                ]
            )
            for axis, starts in ((1, edges[start:stop]), (2, edges[start:-1])):
                directional = np.add.reduceat(directional, starts - edges[start], axis)
            explained = directional.min(axis=0)
        rows, columns = np.nonzero(explained >= max(min_correlation, 0) ** 2)
        yield start + rows, start + columns, np.sqrt(explained[rows, columns].clip(max=1))


def _compute_bases(z: np.ndarray, groups: Grouping) -> tuple[np.ndarray, np.ndarray]:
    """Compute each group's principal components and their fractions of its variance.

    Single columns are rank-transformed, so that r and 1/r correlate perfectly.
    """
    bases, variance_fractions = np.zeros(z.T.shape, np.float32), np.zeros(z.shape[1], np.float32)
    start = 0
    for items in groups.members:
        values = stats.rankdata(z[:, items[0]])[:, None] if len(items) == 1 else z[:, items]
        basis, singular_values, _ = np.linalg.svd(
            values - values.mean(axis=0, dtype=float), full_matrices=False
        )
        if singular_values[0] > 1e-9:
            components = np.flatnonzero(singular_values > 1e-5 * singular_values[0])
            bases[start + components] = basis.T[components]
            variance_fractions[start + components] = singular_values[components] ** 2 / np.sum(
                singular_values**2
            )
        start += len(items)
    return bases, variance_fractions
