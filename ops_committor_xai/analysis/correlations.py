"""Correlations between the features of a model and reference CVs."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ops_committor_xai.cvs.features import FeaturesLike
from ops_committor_xai.cvs.volumes import StatesLike
from ops_committor_xai.io.sources import SourceLike, load_columns
from ops_committor_xai.utils.splits import make_consecutive_blocks
from ops_committor_xai.utils.uncertainty import Z_95, compute_series_error

_MAX_BLOCKS = 128


def correlations(
    source: SourceLike,
    features: FeaturesLike | pd.DataFrame,
    cvs: FeaturesLike | pd.DataFrame,
    *,
    states: StatesLike | None = None,
    trust: bool = False,
) -> pd.DataFrame:
    """Compute the Pearson correlation of each feature with each CV.

    Parameters
    ----------
    source : SourceLike
        Configurations to use: a file path, `Shots`, `CommittorData`, or a list of them.
    features, cvs : FeaturesLike or DataFrame
        `Features`, a list of CVs or column names, or a table with one row per configuration.
        For the most important features of a model, use the names from `Explainer.ranking`.
    states : StatesLike, optional
        OPS volumes or names of stored ones. Defaults to the states of ``source``.
    trust : bool
        Whether to execute code that is stored in an OPS file.

    Returns
    -------
    DataFrame
        The ``correlation`` and its ``error``, indexed by ``feature`` and ``cv``. The error allows
        for correlation between consecutive blocks, and is infinite for a single block.

    Examples
    --------
    >>> ocx.correlations(shots, model.features, [phi, psi])
    """
    feature_data, cv_data = (
        load_columns(source, columns, states, trust) for columns in (features, cvs)
    )
    with np.errstate(invalid="ignore"):
        a, b = (
            (data.x - data.x.mean(axis=0)) / data.x.std(axis=0) for data in (feature_data, cv_data)
        )
    r = a.T @ b / len(a)
    block_indices, labels = pd.factorize(feature_data.blocks)
    blocks = make_consecutive_blocks(len(labels), _MAX_BLOCKS)[block_indices]
    # A few long blocks hide the correlation between them, which runs of rows still show.
    error = np.maximum(
        _compute_error(a, b, r, blocks),
        _compute_error(a, b, r, make_consecutive_blocks(len(a), _MAX_BLOCKS)),
    )
    # The interval is symmetric in Fisher's artanh r, and the error reaches its farther end.
    magnitude = np.minimum(np.abs(r), 1 - 1e-12)
    error = (magnitude - np.tanh(np.arctanh(magnitude) - Z_95 * error / (1 - magnitude**2))) / Z_95
    error[np.isnan(error) & ~np.isnan(r)] = np.inf
    index = pd.MultiIndex.from_product([feature_data.names, cv_data.names], names=["feature", "cv"])
    return pd.DataFrame({"correlation": r.ravel(), "error": error.ravel()}, index)


def _compute_error(a: np.ndarray, b: np.ndarray, r: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Compute the error of the correlations ``r`` of standardized columns, between ``blocks``."""
    influences = np.empty((blocks.max() + 1, *r.shape))
    for block in range(len(influences)):
        u, v = a[blocks == block], b[blocks == block]  # A row adds a b − r (a² + b²) / 2.
        influences[block] = u.T @ v - r * np.add.outer((u * u).sum(axis=0), (v * v).sum(axis=0)) / 2
    return compute_series_error(influences / len(a), weights=np.bincount(blocks))
