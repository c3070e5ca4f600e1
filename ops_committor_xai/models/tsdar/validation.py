"""Held-out scores and diagnostics of the states of a TS-DAR model."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

from ops_committor_xai.models.tsdar.loss import compute_vamp2
from ops_committor_xai.models.tsdar.network import compute_score_threshold
from ops_committor_xai.models.tsdar.pairs import get_pair_starts
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.uncertainty import compute_jackknife_error

MIN_SPECTRAL_GAP = 3.0
"""Minimum spectral gap that indicates a barrier. Diffusion in a harmonic basin gives 2."""

_CORE_SIMILARITY = 0.97
_MIN_STATE_FRAMES = 5
_MAX_PROTOTYPE_SIMILARITY = 0.9
_MIN_PERSISTENCE = 0.5
_MAX_TRANSITION_FRACTION = 0.1
_MIN_VISITS = 10


@dataclass(frozen=True, repr=False)
class StatesValidation(DisplayMixin):
    """Held-out scores and diagnostics of a TS-DAR model.

    Attributes
    ----------
    training_score, held_out_score : float
        VAMP-2 scores, from 1 to the number of states. The held-out blocks do not affect training.
    held_out_error : float
        Jackknife error of ``held_out_score``.
    gap : float
        Fastest timescale between the states, divided by the slowest unresolved timescale.
    population : list of float
        Fraction of the frames in each state.
    visits : list of int
        Number of entries into each state's core from another core.
    persistence : list of float
        Autocorrelation of each state's indicator function after one lag.
    problems : list of str
        Reasons not to use the states.
    cautions : list of str
        Reasons to use the states with care.
    """

    training_score: float
    held_out_score: float
    held_out_error: float
    gap: float
    population: list[float]
    visits: list[int]
    persistence: list[float]
    problems: list[str]
    cautions: list[str]

    @property
    def table(self) -> pd.DataFrame:
        """The population, visits and persistence, with one row per state."""
        columns = {name: getattr(self, name) for name in ("population", "visits", "persistence")}
        return pd.DataFrame(columns, pd.Index(make_state_names(len(self.visits)), name="state"))

    @property
    def verdict(self) -> str:
        """Text that states whether the states are reliable, with the held-out score."""
        n_states = len(self.visits)
        score = f"{self.held_out_score:.3f} ± {self.held_out_error:.3f} of at most {n_states}"
        judgment = (
            "Do not rely on these states"
            if self.problems
            else f"The {n_states} states are metastable"
        )
        caveat = ": uncertain, since few held-out blocks visit every state" * (
            self.held_out_error > 0.3
        )
        return f"{judgment}. The held-out VAMP-2 score is {score}{caveat}."

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        return [self.verdict, *self.problems, *self.cautions, self.table]


def make_state_names(n_states: int) -> list[str]:
    """Return the names S0, S1, …."""
    return [f"S{state}" for state in range(n_states)]


def score_segments(probabilities: np.ndarray, segments: np.ndarray, lag: int) -> float:
    """Compute the VAMP-2 score of all pairs within ``segments``."""
    starts = get_pair_starts(segments, lag)
    return float(compute_vamp2(*(torch.from_numpy(probabilities[starts + t]) for t in (0, lag))))


def validate_states(
    embedding: np.ndarray,
    prototypes: np.ndarray,
    weights: np.ndarray,
    training: np.ndarray,
    held_out: np.ndarray,
    lag: int,
    gap: float,
) -> StatesValidation:
    """Validate a model from the embedding of all frames and its training and held-out segments."""
    probabilities = softmax(embedding @ weights.T, axis=1)
    states = probabilities.argmax(axis=1)
    names = make_state_names(len(prototypes))
    counts = np.bincount(states, minlength=len(names))
    similarities = embedding @ prototypes.T
    segments = np.vstack([training, held_out])
    persistence = _compute_persistence(states, segments, lag, len(names))
    visits = _count_visits(similarities, segments)
    transition_fraction = float(
        np.mean(1 - similarities.max(axis=1) >= compute_score_threshold(len(names)))
    )
    training_score = score_segments(probabilities, training, lag)
    held_out_score = score_segments(probabilities, held_out, lag)

    hint = "Reduce n_states= (--n-states) or lag= (--lag), or use other features."
    problems = [
        f"State {name} is empty: it contains {count} of {len(states):,} frames. {hint}"
        for name, count in zip(names, counts, strict=True)
        if count < _MIN_STATE_FRAMES
    ]
    problems += [
        f"The embedding collapsed: the prototypes of {names[i]} and {names[j]} nearly coincide, "
        f"so the model cannot distinguish them. {hint}"
        for i, j in combinations(range(len(names)), 2)
        if prototypes[i] @ prototypes[j] > _MAX_PROTOTYPE_SIMILARITY
    ]
    problems += [
        f"State {name} is not metastable: its autocorrelation after one lag is only "
        f"{max(autocorrelation, 0):.2f}. {hint}"
        for name, autocorrelation, count in zip(names, persistence, counts, strict=True)
        if autocorrelation < _MIN_PERSISTENCE
        and _MIN_STATE_FRAMES <= count <= len(states) - _MIN_STATE_FRAMES
    ]
    if transition_fraction > _MAX_TRANSITION_FRACTION:
        problems.append(
            f"{transition_fraction:.0%} of the frames lie between states, so no barrier separates "
            f"some of them, and a high score does not indicate a transition state. {hint}"
        )
    cautions = [
        f"State {name} was entered only {visit_count} time(s), so its boundary and kinetics "
        "are uncertain. Longer trajectories would help."
        for name, visit_count in zip(names, visits, strict=True)
        if visit_count < _MIN_VISITS and not problems
    ]
    if gap < MIN_SPECTRAL_GAP and not problems:
        cautions.append(
            f"An unresolved process is nearly as slow as those between the states (spectral gap "
            f"{gap:.1f}). Either there are more states, or these cut through a basin and the "
            "frames between them are not transition states. Compare with scan_states."
        )
    if training_score - held_out_score > 0.3:
        cautions.append(
            f"The VAMP-2 score falls from {training_score:.2f} in training to {held_out_score:.2f} "
            "on held-out blocks: they lack a state, or the model is overfitted."
        )
    return StatesValidation(
        training_score,
        held_out_score,
        _compute_score_error(probabilities, held_out, lag),
        gap,
        (counts / len(states)).tolist(),
        visits.tolist(),
        persistence.tolist(),
        problems,
        cautions,
    )


def _compute_persistence(
    states: np.ndarray, segments: np.ndarray, lag: int, n_states: int
) -> np.ndarray:
    starts = get_pair_starts(segments, lag)
    counts = np.bincount(
        n_states * states[starts] + states[starts + lag], minlength=n_states * n_states
    ).reshape(n_states, n_states)
    joint_probabilities = (counts + counts.T) / (2 * len(starts))
    population = joint_probabilities.sum(axis=1)
    return (joint_probabilities.diagonal() - population**2) / np.maximum(
        population * (1 - population), 1e-12
    )


def _count_visits(similarities: np.ndarray, segments: np.ndarray) -> np.ndarray:
    visits = np.zeros(similarities.shape[1], dtype=int)
    for start, stop in segments:
        _, cores = np.nonzero(similarities[start:stop] > _CORE_SIMILARITY)
        visits += np.bincount(cores[1:][np.diff(cores) != 0], minlength=len(visits))
    return visits


def _compute_score_error(probabilities: np.ndarray, segments: np.ndarray, lag: int) -> float:
    groups = np.arange(len(segments)) % 10
    scores = [
        score_segments(probabilities, remaining_segments, lag)
        for group in np.unique(groups)
        if len(remaining_segments := segments[groups != group])
        and len(get_pair_starts(remaining_segments, lag)) > 1
    ]
    return float(compute_jackknife_error(np.array(scores)))
