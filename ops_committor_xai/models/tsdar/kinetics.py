"""Kinetic checks for choosing the lag and the number of states."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from ops_committor_xai.cvs.features import FeaturesLike
from ops_committor_xai.io.sources import SourceLike
from ops_committor_xai.io.trajectories import read_trajectories
from ops_committor_xai.models.tsdar.model import TSDARModel
from ops_committor_xai.models.tsdar.pairs import get_pair_starts, get_trajectory_segments
from ops_committor_xai.models.tsdar.trainer import TSDARTrainer
from ops_committor_xai.models.tsdar.validation import MIN_SPECTRAL_GAP
from ops_committor_xai.utils.progress import create_progress_bar
from ops_committor_xai.utils.uncertainty import compute_series_error

_BLOCK_COUNT = 64


def implied_timescales(
    model: TSDARModel, trajectories: SourceLike, lags: Iterable[int] | None = None
) -> pd.DataFrame:
    """Compute the implied timescales −τ / ln λ(τ) of the states' Koopman matrix.

    Choose the shortest lag τ at which the timescales level off.

    Parameters
    ----------
    model : TSDARModel
        Trained model that defines the states.
    trajectories : SourceLike
        One or more unbiased trajectories, as accepted by `read_trajectories`.
    lags : iterable of int, optional
        Lags in frames. By default, about 10 values from 1 frame to 20 times the model's lag.

    Returns
    -------
    pandas.DataFrame
        Columns ``lag``, ``process`` (1 is the slowest), ``timescale`` in frames, and its ``error``.
        The timescale is NaN where the eigenvalue λ is not between 0 and 1.

    Raises
    ------
    InsufficientDataError
        If no trajectory is longer than a lag.
    ValueError
        If a lag is below 1.

    Examples
    --------
    >>> ocx.plot_timescales(ocx.implied_timescales(model, trajectories))
    """
    data = model.read(trajectories)
    probabilities = model.probabilities(data)
    if lags is None:
        max_lag = max(min(20 * model.lag, data.lengths.max() // 4), 1)
        lags = np.unique([*np.geomspace(1, max_lag, 10).round(), min(model.lag, max_lag)])
    rows = []
    for lag in map(int, lags):

        def compute_timescales(moments: np.ndarray, lag: int = lag) -> np.ndarray:
            eigenvalues = np.sort(np.linalg.eigvals(_estimate_koopman_matrix(moments)).real)[-2::-1]
            return -lag / np.log(
                np.where((eigenvalues > 0) & (eigenvalues < 1), eigenvalues, np.nan)
            )

        value, error = _estimate_with_error(
            compute_timescales,
            _compute_block_moments(probabilities, data.lengths, lag),
            data.lengths,
        )
        rows += [(lag, i + 1, value[i], error[i]) for i in range(len(value))]
    return pd.DataFrame(rows, columns=["lag", "process", "timescale", "error"])


def chapman_kolmogorov(
    model: TSDARModel, trajectories: SourceLike, multiples: Iterable[int] | None = None
) -> pd.DataFrame:
    """Test whether k steps at the model's lag predict the transitions over k lags.

    Parameters
    ----------
    model : TSDARModel
        Trained model that defines the states.
    trajectories : SourceLike
        One or more unbiased trajectories, as accepted by `read_trajectories`.
    multiples : iterable of int, optional
        Values of k. By default 1, 2, 4, 8 and 16, as far as the trajectory lengths allow.

    Returns
    -------
    pandas.DataFrame
        One row per ``lag``, ``start`` state and ``end`` state, with the ``predicted`` and
        ``observed`` transition probabilities, and the ``error`` of their difference.

    Raises
    ------
    InsufficientDataError
        If no trajectory is longer than k lags.

    Examples
    --------
    >>> ocx.plot_chapman_kolmogorov(ocx.chapman_kolmogorov(model, trajectories))
    """
    data = model.read(trajectories)
    probabilities = model.probabilities(data)
    if multiples is None:
        multiples = [1, *(k for k in (2, 4, 8, 16) if 2 * k * model.lag < data.lengths.max())]
    base_moments = _compute_block_moments(probabilities, data.lengths, model.lag)
    names = model.state_names
    rows = []
    for k in multiples:

        def compare_transition_matrices(moments: np.ndarray, k: int = k) -> np.ndarray:
            model_lag_moments, (instantaneous, lagged) = moments
            weight = instantaneous.sum(axis=1, keepdims=True)
            predicted = (
                instantaneous
                @ np.linalg.matrix_power(_estimate_koopman_matrix(model_lag_moments), k)
                / weight
            )
            return np.stack([predicted, lagged / weight, predicted - lagged / weight])

        stacked_moments = np.stack(
            [base_moments, _compute_block_moments(probabilities, data.lengths, k * model.lag)],
            axis=1,
        )
        value, error = _estimate_with_error(
            compare_transition_matrices, stacked_moments, data.lengths
        )
        rows += [
            (k * model.lag, names[i], names[j], *value[:2, i, j], error[2, i, j])
            for i, j in np.ndindex(len(names), len(names))
        ]
    return pd.DataFrame(rows, columns=["lag", "start", "end", "predicted", "observed", "error"])


def scan_states(
    trajectories: SourceLike,
    n_states: Iterable[int] = (2, 3, 4, 5),
    *,
    lag: int,
    features: FeaturesLike | None = None,
    progress: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """Fit a TS-DAR model for each number of states, on the same split.

    A metastable state adds nearly 1 to the held-out score, so choose the last number of states
    before the gain drops.

    Parameters
    ----------
    trajectories : SourceLike
        One or more unbiased trajectories, as accepted by `read_trajectories`.
    n_states : iterable of int
        Numbers of states to fit.
    lag : int
        Lag in frames, after any stride.
    features : FeaturesLike, optional
        Model inputs. By default they are chosen from the topology.
    progress : bool
        Whether to show progress bars.
    **options
        Further keywords of `TSDARTrainer`.

    Returns
    -------
    pandas.DataFrame
        Indexed by ``n_states``: the ``held_out_score``, its ``error``, the ``gain`` per added
        state relative to the previous row, the spectral ``gap``, ``sound`` (whether validation
        reported no problem), and the ``model``.

    Raises
    ------
    InsufficientDataError
        If the trajectories are too short for ``lag``, or no feature varies.

    Examples
    --------
    >>> scan = ocx.scan_states(trajectories, n_states=[2, 3, 4], lag=5)
    >>> model = scan["model"][3]
    """
    data = read_trajectories(trajectories, features, progress=progress)
    state_counts = sorted(set(n_states))
    models = [
        TSDARTrainer(n, lag, progress=False, **options).fit_without_warnings(data)
        for n in create_progress_bar(state_counts, label="Scanning n_states", show=progress)
    ]
    scores = [model.validation.held_out_score for model in models]
    columns = {
        "held_out_score": scores,
        "error": [model.validation.held_out_error for model in models],
        "gain": np.diff([1, *scores]) / np.diff([1, *state_counts]),
        "gap": [model.validation.gap for model in models],
        "sound": [not model.validation.problems for model in models],
        "model": models,
    }
    return pd.DataFrame(columns, pd.Index(state_counts, name="n_states"))


def select_best_model(scan: pd.DataFrame) -> TSDARModel:
    """Select the valid model with the most states and a clear gap, or else the widest gap."""
    valid_rows = scan[scan["sound"]]
    separated_rows = valid_rows[valid_rows["gap"] >= MIN_SPECTRAL_GAP]
    if len(separated_rows):
        return separated_rows["model"].iloc[-1]
    return (
        valid_rows["model"][valid_rows["gap"].idxmax()]
        if len(valid_rows)
        else scan["model"].iloc[0]
    )


def _compute_block_moments(probabilities: np.ndarray, lengths: np.ndarray, lag: int) -> np.ndarray:
    """Compute Σ p(t) p(t)ᵀ and Σ p(t) p(t + lag)ᵀ per block, with shape (n_blocks, 2, C, C).

    Both are symmetrized in time, since equilibrium dynamics is reversible.
    """
    if lag < 1:
        raise ValueError(f"lag must be at least 1 frame, got {lag}.")
    moments = []
    all_starts = get_pair_starts(get_trajectory_segments(lengths, lag), lag)
    for starts in np.split(all_starts, np.searchsorted(all_starts, _get_block_starts(lengths)[1:])):
        instantaneous, lagged = probabilities[starts], probabilities[starts + lag]
        moments.append(
            [
                instantaneous.T @ instantaneous + lagged.T @ lagged,
                instantaneous.T @ lagged + lagged.T @ instantaneous,
            ]
        )
    return np.array(moments)


def _estimate_koopman_matrix(moments: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(moments[0], moments[1], rcond=1e-10)[0]


def _get_block_starts(lengths: np.ndarray) -> np.ndarray:
    """Return the first row of each block of consecutive frames."""
    return np.unique(np.arange(_BLOCK_COUNT) * lengths.sum() // _BLOCK_COUNT)


def _estimate_with_error(
    estimate: Callable[[np.ndarray], np.ndarray], blocks: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Apply ``estimate`` to the sum over blocks, and compute its error from their influences."""
    total = blocks.sum(axis=0)
    influences = -np.array([estimate(total - block) for block in blocks])
    trajectories = np.searchsorted(np.cumsum(lengths), _get_block_starts(lengths), "right")
    return estimate(total), compute_series_error(influences - influences.mean(axis=0), trajectories)
