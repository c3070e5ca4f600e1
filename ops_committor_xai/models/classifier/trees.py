"""Decision trees and random forests as plain arrays, which a model file can store."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ops_committor_xai.kernels.compilation import compile_cached, get_thread_count
from ops_committor_xai.models.classifier.balancing import BalancedData
from ops_committor_xai.utils.exceptions import CorruptFileError

_TREE_COUNT = 100
_MAX_ROWS_PER_TREE = 20_000


@dataclass(frozen=True, eq=False)
class Forest:
    """The nodes of all trees, concatenated. A row goes ``left`` if its ``feature`` ≤ ``threshold``.

    Attributes
    ----------
    left, right : array (nodes,)
        The children, or −1 at a leaf.
    value : array (nodes, classes)
        The fraction of each class at a node.
    roots : array (trees,)
    impurity : array (columns,)
        Each column's fraction of the decrease in Gini impurity.
    """

    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    value: np.ndarray
    roots: np.ndarray
    impurity: np.ndarray

    def __post_init__(self) -> None:
        # Compiled code checks no index, and these arrays may come from a damaged file.
        node_count = len(self.value)
        is_valid = self.value.ndim == 2 and self.roots.ndim == 1 and len(self.roots) > 0
        indices = self.left, self.right, self.feature
        is_valid = is_valid and all(
            array.shape == (node_count,) for array in (*indices, self.threshold)
        )
        if is_valid and all(array.dtype.kind == "i" for array in (*indices, self.roots)):
            inner_nodes = np.flatnonzero(self.left >= 0)
            children = np.stack([self.left[inner_nodes], self.right[inner_nodes]])
            ranges = [
                (children, inner_nodes + 1, node_count),
                (self.feature[inner_nodes], 0, len(self.impurity)),
            ]
            if all(
                np.all((array >= low) & (array < high))
                for array, low, high in [*ranges, (self.roots, 0, node_count)]
            ):
                return
        raise CorruptFileError("The node arrays do not form trees: the model file is damaged.")

    def __call__(self, z: np.ndarray) -> np.ndarray:
        """Compute the class probabilities: the mean over the leaves that each row reaches."""
        if z.shape[1] != len(self.impurity):
            raise ValueError(f"z must have {len(self.impurity)} columns, got {z.shape[1]}.")
        z = np.ascontiguousarray(z, dtype=np.float32)
        nodes = self.left, self.right, self.feature, self.threshold, self.value
        return _traverse_trees(z, self.roots, *nodes)


def fit_forest(architecture: str, data: BalancedData, seed: int | None) -> Forest:
    """Fit a ``tree`` or a ``forest`` with scikit-learn."""
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.tree import DecisionTreeClassifier

    options = {
        "class_weight": dict(enumerate(data.weights)),
        "random_state": int(np.random.default_rng(seed).integers(2**31)),
    }
    if architecture == "tree":
        estimator = DecisionTreeClassifier(**options).fit(data.z, data.codes)
    else:
        max_samples = min(len(data.z), _MAX_ROWS_PER_TREE)
        estimator = RandomForestClassifier(
            _TREE_COUNT, max_samples=max_samples, n_jobs=get_thread_count(), **options
        )
        estimator.fit(data.z, data.codes)
    return as_forest(estimator)


def as_forest(estimator: object) -> Forest:
    """Convert a fitted scikit-learn tree or forest to arrays."""
    trees = [part.tree_ for part in getattr(estimator, "estimators_", [estimator])]
    sizes = np.array([tree.node_count for tree in trees])
    roots = np.cumsum(sizes) - sizes
    left, right, feature, threshold, value = (
        np.concatenate([getattr(tree, name) for tree in trees])
        for name in ("children_left", "children_right", "feature", "threshold", "value")
    )
    left, right = (np.where(side < 0, -1, side + roots.repeat(sizes)) for side in (left, right))
    value = value[:, 0] / value[:, 0].sum(axis=1, keepdims=True)
    impurity = estimator.feature_importances_  # type: ignore[attr-defined]
    return Forest(left, right, feature, threshold, value, roots, impurity)


@compile_cached
def _traverse_trees(
    z: np.ndarray,
    roots: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    value: np.ndarray,
) -> np.ndarray:
    total = np.zeros((len(z), value.shape[1]))
    for row in range(len(z)):
        for node in roots:
            while left[node] >= 0:
                node = left[node] if z[row, feature[node]] <= threshold[node] else right[node]
            for column in range(value.shape[1]):
                total[row, column] += value[node, column]
    return total / len(roots)
