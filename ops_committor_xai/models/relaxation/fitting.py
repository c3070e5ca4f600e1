"""Fitting of the relaxation preset. Each fold chooses its own CVs and times."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from torch import nn

from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.features import Features
from ops_committor_xai.models.committor.bayes.posterior import MAX_SAMPLE_ROWS
from ops_committor_xai.models.committor.fitting import FitResult, FitTask, fit_by_evidence
from ops_committor_xai.models.committor.likelihood import compute_log_probabilities
from ops_committor_xai.models.networks import Sum, build_linear_layer, get_branches
from ops_committor_xai.models.relaxation.cv import get_relaxation_cv
from ops_committor_xai.models.relaxation.selection import select_combinations
from ops_committor_xai.models.scaling import Scaler
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.progress import create_progress_bar

# The prior width of a combination's weight, relative to that of a single column.
_COMBINATION_PRIOR_RATIO = 40.0
# The gain in log-likelihood that a network needs over the L2 model. Chance gives up to about 10.
_MIN_NETWORK_GAIN = 20.0
_MAX_INITIAL_COLUMNS = 100


def fit_relaxation(task: FitTask) -> tuple[FitTask, FitResult]:
    """Fit and cross-validate on the columns of a `RelaxationCV`, and drop those left unused."""
    folds = task.split_folds()
    with create_progress_bar(folds, label="Training", show=task.progress, unit="fit") as bar:
        outputs = [np.empty((0, task.n_outputs))]
        for fold in bar:
            rows = np.setdiff1d(task.rows, fold, assume_unique=True)
            fit = _fit_rows(replace(task, rows=rows, with_members=False))
            outputs.append(task.predict(fit.scaler, fit.network, fold))
    held_out = np.concatenate([task.rows[:0], *folds])
    return _drop_unused_columns(
        task, replace(_fit_rows(task), held_out=held_out, outputs=np.vstack(outputs))
    )


def _fit_rows(task: FitTask) -> FitResult:
    """Fit an L2 model on the selected columns, or the default model if it finds a nonlinearity."""
    data, sample = task.data, task.rows[:: -(-len(task.rows) // MAX_SAMPLE_ROWS)]
    scaler = Scaler.fit(data.x[sample], data.columns)
    if not scaler.gain.any():
        raise InsufficientDataError(
            "No relaxed CV varies between the configurations. Shoot from distinct configurations, "
            "or pass other CVs as features=."
        )
    combinations = select_combinations(scaler(data.x[sample]), data.counts[sample])
    is_selected = combinations.any(axis=1)
    # A CV that acts only nonlinearly has no score, so the network also gets the unrelaxed values.
    is_initial = np.array([step == 0 for _, step in get_relaxation_cv(data.features).terms])
    is_initial &= is_initial.sum() <= _MAX_INITIAL_COLUMNS
    network_fit = _fit_projected(task, scaler, combinations, is_selected | is_initial, linear=False)
    combinations = _COMBINATION_PRIOR_RATIO * combinations
    linear_fit = _fit_projected(task, scaler, combinations, is_selected, linear=True)
    is_nonlinear = len(get_branches(network_fit.network) or ()) > 1
    gain = _compute_log_likelihood(task, network_fit) - _compute_log_likelihood(task, linear_fit)
    return network_fit if is_nonlinear and gain > _MIN_NETWORK_GAIN else linear_fit


def _compute_log_likelihood(task: FitTask, fit: FitResult) -> float:
    outputs = task.predict(fit.scaler, fit.network, task.rows)
    return float(
        (task.data.counts[task.rows] * compute_log_probabilities(outputs, task.link)).sum()
    )


def _fit_projected(
    task: FitTask, scaler: Scaler, combinations: np.ndarray, is_input: np.ndarray, *, linear: bool
) -> FitResult:
    """Fit on ``combinations`` and single columns, and express the networks in all columns."""
    indices = np.flatnonzero(is_input & (scaler.gain > 0))
    projection = np.hstack([combinations, np.arange(len(is_input))[:, None] == indices])
    inputs = scaler.apply_in_chunks(lambda z: z @ projection, task.data.x)
    # Labeled scales are never warped. The L2 penalty must also see the ratio of the scales.
    columns = [
        Column(str(index), shared_scale="all" if linear else str(index))
        for index in range(inputs.shape[1])
    ]
    data = task.data.with_values(inputs, columns)
    fit = fit_by_evidence(replace(task, data=data, validate=False, progress=False), linear=linear)
    inner = fit.scaler
    matrix = projection * inner.gain / inner.width
    offset = -inner.gain * (inner.center / inner.width + inner.shift)
    return replace(_transform_inputs(fit, matrix, offset), scaler=scaler)


def _drop_unused_columns(task: FitTask, fit: FitResult) -> tuple[FitTask, FitResult]:
    branches = [b for network in (fit.network, *fit.members) for b in get_branches(network) or ()]
    is_used = np.vstack([_get_parameters(branch)[0] for branch in branches]).any(axis=0)
    indices = np.flatnonzero(is_used if is_used.any() else fit.scaler.gain)
    candidates = get_relaxation_cv(task.data.features)
    cv = candidates.take(indices.tolist(), candidates.name)
    selection = np.arange(len(is_used)) == indices[:, None]
    scaler = Scaler(**{name: values[indices] for name, values in vars(fit.scaler).items()})
    return (
        replace(task, data=task.data.select(cv.names, Features([cv]))),
        replace(_transform_inputs(fit, selection, np.zeros(len(is_used))), scaler=scaler),
    )


def _transform_inputs(fit: FitResult, matrix: np.ndarray, offset: np.ndarray) -> FitResult:
    """Replace each network f(u) with f(z @ matrix + offset), by changing its first layers."""

    def transform(network: nn.Module) -> nn.Module:
        branches = []
        for branch in get_branches(network) or ():
            weight, bias = _get_parameters(branch)
            first_layer = build_linear_layer(weight @ matrix.T, bias + weight @ offset)
            branches.append(nn.Sequential(first_layer, *list(branch)[1:]))
        return branches[0] if len(branches) == 1 else Sum(*branches)

    members = [transform(member) for member in fit.members]
    return replace(fit, network=transform(fit.network), members=members, parameter_sets=())


def _get_parameters(branch: nn.Sequential) -> tuple[np.ndarray, np.ndarray]:
    weight, bias = (value.detach().numpy().astype(float) for value in branch[0].parameters())
    return weight, bias
