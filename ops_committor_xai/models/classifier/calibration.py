"""Calibration of a classifier whose training favored rare classes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special


@dataclass(frozen=True, eq=False)
class Calibration:
    """The map from log scores s to probabilities, softmax(``scale`` s + ``offsets``)."""

    scale: float
    offsets: np.ndarray

    def __call__(self, log_scores: np.ndarray) -> np.ndarray:
        return special.softmax(self.scale * log_scores + self.offsets, axis=1)

    @classmethod
    def fit(
        cls,
        log_scores: np.ndarray,
        truth: np.ndarray,
        class_counts: np.ndarray,
        balanced_counts: np.ndarray,
    ) -> Calibration:
        """Fit to held-out frames, which are reweighted to the class frequencies of all frames.

        ``balanced_counts`` is each class's total weight in training. The prior is centered on the
        offsets that undo it by Bayes' rule, which decide where held-out classes are separable.
        """
        frequencies = class_counts / class_counts.sum()
        weights = (len(truth) * frequencies / np.bincount(truth))[truth]
        prior_offsets = np.log(frequencies / balanced_counts * balanced_counts.sum())
        targets = np.eye(len(frequencies))[truth]

        def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            scaled = np.exp(parameters[0]) * log_scores
            log_p = special.log_softmax(scaled + prior_offsets + parameters[1:], axis=1)
            residuals = weights[:, None] * (np.exp(log_p) - targets)
            gradient = np.append((residuals * scaled).sum(), residuals.sum(axis=0))
            loss = -weights @ (targets * log_p).sum(axis=1)
            return loss + parameters @ parameters / 2, gradient + parameters

        start = np.zeros(1 + len(frequencies))
        solution = optimize.minimize(compute_loss, start, jac=True, method="L-BFGS-B").x
        return cls(float(np.exp(solution[0])), prior_offsets + solution[1:])
