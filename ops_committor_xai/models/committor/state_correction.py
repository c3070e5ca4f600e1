"""A term that moves q to the correct side inside the states, and vanishes at the shots.

Shots sample the barrier, so a fit to them alone extrapolates into the states. Frames inside a state
are not added to the likelihood, where they would compete with the shots for the model's weights.
"""

from __future__ import annotations

import numpy as np
from scipy import optimize, special
from torch import nn

from ops_committor_xai.data.state_samples import StateSamples
from ops_committor_xai.models.committor import likelihood
from ops_committor_xai.models.networks import Sum, build_linear_layer, evaluate_network
from ops_committor_xai.models.scaling import Scaler
from ops_committor_xai.utils.splits import make_consecutive_blocks, sample_rows

MAX_FRAMES_PER_STATE = 500
MAX_MISCLASSIFIED_FRACTION = 0.02
# A state is corrected if any frame has q below the first value, toward the second. The margin
# covers the parts of the state that the frames do not sample.
_MIN_Q, _TARGET_Q = 1.0, 2.5
_UNITS_PER_STATE = 2
_MAX_ROWS = 2000
_MAX_ITERATIONS = 150
_SHARPNESS = 3.0
# The cost of a mean squared change in the committor at the shots, and of the weights, relative to
# that of the mean squared shortfall in q inside the states.
_CHANGE_PENALTY = 3000.0
_WEIGHT_PENALTY = 2e-3
# Limits on the RMS change in the committor at the shots: for a correction that repairs a state,
# and for one that only adds a margin or fails because the features do not identify the state.
_MAX_REPAIR_CHANGE, _MAX_OTHER_CHANGE = 0.015, 0.003


def compute_own_q(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Compute each frame's q toward its own state, which is positive on the correct side of ½."""
    q = likelihood.compute_q(outputs)
    return q[:, 0] * (2 * labels - 1) if q.shape[1] == 1 else q[np.arange(len(q)), labels]


def compute_misclassified_fraction(outputs: np.ndarray, labels: np.ndarray) -> float:
    """Compute the largest fraction of one state's frames that is on the wrong side of ½.

    A single frame does not count, since it would exceed the limit in any small sample.
    """
    wrong_counts = np.bincount(labels, compute_own_q(outputs, labels) <= 0, minlength=1)
    is_counted = wrong_counts > 1
    frame_counts = np.bincount(labels, minlength=1)
    return float((wrong_counts[is_counted] / frame_counts[is_counted]).max(initial=0))


def correct_inside_states(
    network: nn.Module, scaler: Scaler, x: np.ndarray, samples: StateSamples, link: str
) -> tuple[nn.Module | None, float]:
    """Fit the correction, and measure the misclassified fraction of frames that it did not see."""
    correction = _fit_correction(network, scaler, x, samples, link)
    if correction is None:
        return None, measure_misclassification(network, scaler, samples)
    # Frames are in time order, so runs of them are held out.
    runs = np.empty(len(samples), dtype=int)
    for state in set(samples.labels):
        is_member = samples.labels == state
        runs[is_member] = make_consecutive_blocks(is_member.sum(), 16)
    is_held_out = runs % 4 == 2
    trial = _fit_correction(network, scaler, x, samples[~is_held_out], link)
    return correction, max(
        measure_misclassification(Sum(network, correction), scaler, samples),
        measure_misclassification(
            network if trial is None else Sum(network, trial), scaler, samples[is_held_out]
        ),
    )


def measure_misclassification(network: nn.Module, scaler: Scaler, samples: StateSamples) -> float:
    """Compute the misclassified fraction of ``samples`` under ``network``."""
    outputs = evaluate_network(network, scaler(samples.x))
    return compute_misclassified_fraction(outputs, samples.labels)


def _fit_correction(
    network: nn.Module, scaler: Scaler, x: np.ndarray, samples: StateSamples, link: str
) -> nn.Module | None:
    """Fit the term to add to ``network``, whose predictions at the rows ``x`` it preserves.

    It is a sum of softplus ramps, each of which raises the output of one state. Return None if no
    correction is needed, or none is possible. No outcome of a shot is used.
    """
    state_z = scaler(samples.x)
    state_outputs = evaluate_network(network, state_z)
    own_q = compute_own_q(state_outputs, samples.labels)
    states = np.unique(samples.labels[own_q < _MIN_Q])
    if not len(states):
        return None
    z = np.vstack([scaler(x[sample_rows(len(x), _MAX_ROWS)]), state_z])
    outputs = evaluate_network(network, z)
    row_count, output_count = len(z) - len(state_z), outputs.shape[1]
    p = likelihood.compute_probabilities(outputs[:row_count], link)
    unit_states = np.repeat(states, _UNITS_PER_STATE)
    readout = (
        (2.0 * unit_states - 1)[:, None]
        if output_count == 1
        else 2 * np.eye(output_count)[unit_states]
    )
    frame_weights = 1 / np.bincount(samples.labels)[samples.labels]
    targets = np.where(np.isin(samples.labels, states), _TARGET_Q, _MIN_Q)
    is_own = np.eye(p.shape[1])[samples.labels]

    # An L1 penalty on the positive and negative parts selects the features that define a state.
    penalties = np.append(0, np.full(z.shape[1], _WEIGHT_PENALTY))

    def compute_objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
        positive, negative = vector.reshape(2, len(unit_states), -1)
        weights = positive - negative
        activations = _SHARPNESS * (z @ weights[:, 1:].T.astype(np.float32) + weights[:, 0])
        corrected = outputs + np.logaddexp(0, activations) / _SHARPNESS @ readout
        # The change at the shots is linearized, so that its cost does not saturate.
        change = (corrected - outputs)[:row_count]
        if output_count == 1:
            stiffness = (2 * p[:, :1] * p[:, 1:]) ** 2
            own_gradient = 2.0 * samples.labels[:, None] - 1
        else:
            stiffness = (p * (1 - p)) ** 2
            others = special.softmax(np.where(is_own, -np.inf, corrected[row_count:]), axis=1)
            own_gradient = (is_own - others) / 2
        shortfall = np.maximum(targets - compute_own_q(corrected[row_count:], samples.labels), 0)
        change_gradient = 2 * _CHANGE_PENALTY / row_count * stiffness * change
        output_gradient = np.vstack(
            [change_gradient, -2 * (frame_weights * shortfall)[:, None] * own_gradient]
        )
        unit_gradient = (output_gradient @ readout.T * special.expit(activations)).astype(
            np.float32
        )
        gradient = np.column_stack([unit_gradient.sum(axis=0), unit_gradient.T @ z])
        value = np.vdot(change_gradient, change) / 2 + frame_weights @ shortfall**2
        return (
            value + ((positive + negative) @ penalties).sum(),
            np.ravel([penalties + gradient, penalties - gradient]),
        )

    # The units of a state start along the directions to its worse and its better frames.
    initial_weights = []
    for state in states:
        frames = np.flatnonzero(samples.labels == state)
        for part in np.array_split(frames[np.argsort(own_q[frames])], _UNITS_PER_STATE):
            center = state_z[part if len(part) else frames].mean(axis=0, dtype=float)
            initial_weights.append([-1.0, *(2 * center / (center @ center + 1e-6))])
    positive, negative = optimize.minimize(
        compute_objective,
        np.outer([1, -1], np.ravel(initial_weights)).clip(0).ravel(),
        bounds=optimize.Bounds(0, np.inf),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": _MAX_ITERATIONS},
    ).x.reshape(2, len(unit_states), -1)
    weights = positive - negative
    correction = nn.Sequential(
        build_linear_layer(weights[:, 1:], weights[:, 0]),
        nn.Softplus(beta=_SHARPNESS),
        build_linear_layer(readout.T, np.zeros(output_count)),
    )
    corrected = evaluate_network(Sum(network, correction), z)
    change = likelihood.compute_probabilities(corrected[:row_count], link) - p
    remaining_fraction = compute_misclassified_fraction(corrected[row_count:], samples.labels)
    is_repair = own_q.min() <= 0 and remaining_fraction <= MAX_MISCLASSIFIED_FRACTION
    max_change = _MAX_REPAIR_CHANGE if is_repair else _MAX_OTHER_CHANGE
    return correction if (change**2).sum(axis=1).mean() / 2 <= max_change**2 else None
