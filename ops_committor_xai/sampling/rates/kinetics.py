"""Rates, populations and frame weights from the ensembles of all states.

An array with a leading axis of replicates holds the estimate first, and then its values under
`make_perturbations`.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ops_committor_xai.data.excursions import FREE, Excursions
from ops_committor_xai.sampling.rates.estimator import StateEnsemble, compute_counts
from ops_committor_xai.utils.uncertainty import N_FREQUENCIES, make_perturbations


class Kinetics:
    """The reweighted excursions of every state that has free excursions.

    Attributes
    ----------
    ensembles : dict of int to StateEnsemble
        The ensemble of each such state, by its index.
    """

    def __init__(self, excursions: Excursions) -> None:
        self.excursions = excursions
        is_free = excursions.rows["ensemble"] == FREE
        self.ensembles = {
            state: StateEnsemble(excursions, state)
            for state in range(len(excursions.state_names))
            if compute_counts(excursions, state)[is_free].any()
        }
        n_blocks = excursions.n_chains * len(np.unique(excursions.rows["step"]))
        self.n_replicates = 1 + int(np.clip(n_blocks - 1, 1, N_FREQUENCIES))

    @cached_property
    def path_weights(self) -> dict[int, np.ndarray]:
        """Replicates of the weights of each state's ensemble."""
        return {
            state: ensemble.compute_replicates(
                self._make_multiplicities(self.excursions.rows[ensemble.indices])
            )
            for state, ensemble in self.ensembles.items()
        }

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Replicates of the matrix of probabilities that an excursion from a state ends in each."""
        n_states = len(self.excursions.state_names)
        probabilities = np.full((self.n_replicates, n_states, n_states), np.nan)
        for state, ensemble in self.ensembles.items():
            probabilities[:, state] = self.path_weights[state] @ np.eye(n_states)[ensemble.targets]
        return probabilities

    @cached_property
    def periods(self) -> np.ndarray:
        """Replicates of the mean time from one excursion to the next, for each state."""
        excursions = self.excursions
        periods = np.full(self.probabilities.shape[:2], np.nan)
        for state, ensemble in self.ensembles.items():
            segments, stay_weights = self._compute_stay_weights(state)
            if state in excursions.fluxes:
                periods[:, state] = 1 / excursions.fluxes[state]
            elif len(segments):
                periods[:, state] = excursions.frame_time * (
                    self.path_weights[state] @ excursions.lengths[ensemble.indices]
                    + stay_weights @ excursions.segment_lengths[segments]
                )
        return periods

    @cached_property
    def frequencies(self) -> np.ndarray:
        """Replicates of each state's fraction of all excursions, which balances the transitions."""
        states = list(self.ensembles)
        transitions = self.probabilities[:, states][:, :, states] * (1 - np.eye(len(states)))
        balance = transitions - transitions.sum(axis=2, keepdims=True) * np.eye(len(states))
        frequencies = np.full(self.probabilities.shape[:2], np.nan)
        if len(states) == 1 or (states and transitions[0].any(axis=1).all()):
            balance[:, :, 0] = 1
            if np.linalg.det(balance[0]):
                frequencies[:, states] = np.linalg.inv(balance)[:, 0]
        return frequencies

    def compute_segment_weights(self) -> np.ndarray:
        """Compute replicates of the equilibrium weight of a frame in each segment."""
        weights = np.zeros((self.n_replicates, len(self.excursions.segment_lengths)))
        for state, ensemble in self.ensembles.items():
            path_segments = self.excursions.rows["segment"][ensemble.indices]
            parts = (path_segments, self.path_weights[state]), self._compute_stay_weights(state)
            for segments, replicates in parts:
                for index, values in enumerate(replicates * self.frequencies[:, [state]]):
                    weights[index] += np.bincount(segments, values, weights.shape[1])
        return weights / (weights @ self.excursions.segment_lengths)[:, None]

    def compute_transition_weights(self, state_pair: tuple[int, int]) -> tuple[np.ndarray, ...]:
        """Return the rows that join two states in either direction, and their replicate weights."""
        indices, weights = [np.empty(0, int)], [np.empty((self.n_replicates, 0))]
        for state, target in (state_pair, state_pair[::-1]):
            ensemble = self.ensembles.get(state)
            if ensemble and (is_reactive := ensemble.targets == target).any():
                indices.append(ensemble.indices[is_reactive])
                replicates = self.path_weights[state][:, is_reactive]
                weights.append(replicates / replicates.sum(axis=1, keepdims=True))
        return np.concatenate(indices), np.hstack(weights) / max(len(indices) - 1, 1)

    def compute_crossing_curve(self, state: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ascending peaks of the state's paths, and the order that sorts its weights."""
        peaks = self.excursions.compute_peaks(state)[self.ensembles[state].indices]
        order = np.argsort(peaks, kind="stable")
        return peaks[order], order

    def compute_influences(self, state: int) -> tuple[np.ndarray, np.ndarray]:
        """Compute the influence of each row and of each stay on ln(total rate out of ``state``)."""
        excursions, ensemble = self.excursions, self.ensembles[state]
        is_own_stay = excursions.stays["state"] == state
        stay_lengths = is_own_stay * excursions.segment_lengths[excursions.stays["segment"]]
        exit_counts = is_own_stay * excursions.stays["n_exits"]
        n_exits = max(exit_counts.sum(), 1)
        mean_stay = stay_lengths.sum() / n_exits
        durations = ensemble.weights * excursions.lengths[ensemble.indices]
        period = durations.sum() + mean_stay
        reactive = ensemble.weights * (ensemble.targets != state)
        row_influences = np.zeros(len(excursions.rows))
        if reactive.any():
            gradient = reactive / reactive.sum() - durations / period
            row_influences[ensemble.indices] = ensemble.compute_influences(gradient)
        return row_influences, (mean_stay * exit_counts - stay_lengths) / (n_exits * period)

    def _compute_stay_weights(self, state: int) -> tuple[np.ndarray, np.ndarray]:
        stays = self.excursions.stays[self.excursions.stays["state"] == state]
        multiplicities = self._make_multiplicities(stays)
        return stays["segment"], multiplicities / (multiplicities @ stays["n_exits"])[:, None]

    def _make_multiplicities(self, samples: np.ndarray) -> np.ndarray:
        times, columns = np.unique(self.excursions.compute_times(samples), return_inverse=True)
        perturbations = make_perturbations(times, self.n_replicates - 1)
        return np.vstack([np.ones(len(times)), perturbations])[:, columns]


def compute_tail_sums(weights: np.ndarray) -> np.ndarray:
    """Sum each entry with all later ones, along the last axis."""
    return np.cumsum(weights[..., ::-1], axis=-1)[..., ::-1]
