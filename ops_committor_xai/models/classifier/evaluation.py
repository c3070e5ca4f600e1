"""Scores of a classifier on held-out frames."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.uncertainty import Z_95, compute_series_error


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(DisplayMixin):
    """Predictions for the held-out frames, and the scores derived from them.

    Attributes
    ----------
    classes : list of str
        Class names.
    rows : numpy.ndarray, shape (n_frames,)
        Row index of each held-out frame in the concatenated trajectories.
    truth : numpy.ndarray, shape (n_frames,)
        True class of each frame, as an index into ``classes``.
    blocks : numpy.ndarray, shape (n_frames,)
        Block label of each frame. Frames of a block may be correlated.
    probabilities : numpy.ndarray, shape (n_frames, n_classes)
        Class probabilities before calibration, of which ``predict`` takes the largest.
    unit : str
        Description of the held-out blocks, such as "whole trajectories".
    is_independent : bool
        False if the held-out frames are correlated with training frames.
    """

    classes: list[str]
    rows: np.ndarray
    truth: np.ndarray
    blocks: np.ndarray
    probabilities: np.ndarray
    unit: str
    is_independent: bool = True

    @property
    def confusion(self) -> pd.DataFrame:
        """Frame counts by true class (rows) and predicted class (columns)."""
        true, predicted = (pd.Index(self.classes, name=name) for name in ("true", "predicted"))
        return pd.DataFrame(
            np.bincount(self._cells, minlength=len(true) ** 2).reshape(len(true), -1),
            true,
            predicted,
        )

    @property
    def mcc(self) -> float:
        """Matthews correlation: 1 is perfect, and 0 is chance for any class imbalance."""
        return float(_compute_matthews_correlation(self.confusion.to_numpy()))

    @property
    def mcc_error(self) -> float:
        """Error of `mcc`, allowing for correlation within blocks and differences between them."""
        total = self.confusion.to_numpy()
        cells, cell_indices = np.unique(self._cells, return_inverse=True)
        single_frames = (np.arange(total.size) == cells[:, None]).reshape(-1, *total.shape)
        influences = (self.mcc - _compute_matthews_correlation(total - single_frames))[cell_indices]
        influences -= influences.mean()
        # The error of independent frames is a lower bound, for a class that lies in one block.
        error = max(compute_series_error(influences, self.blocks), np.linalg.norm(influences))
        # A perfect score has no variance, but is compatible with three missed frames of the
        # rarest class, each of which costs half its fraction of that class.
        return float(max(error, 1.5 / total.sum(axis=1).min() / Z_95))

    @property
    def table(self) -> pd.DataFrame:
        """Precision, recall, F1 and the area under the ROC curve, by class and averaged."""
        from sklearn import metrics

        precision, recall, f1, frame_counts = metrics.precision_recall_fscore_support(
            self.truth, self.probabilities.argmax(axis=1), average=None, zero_division=0.0
        )
        curves = self.roc.groupby("class", sort=False)
        areas = [metrics.auc(c["false_positive_rate"], c["true_positive_rate"]) for _, c in curves]
        scores = np.stack([precision, recall, f1, areas], axis=1)
        table = pd.DataFrame(
            np.vstack([scores, scores.mean(axis=0), frame_counts @ scores / frame_counts.sum()]),
            pd.Index([*self.classes, "macro average", "weighted average"], name="class"),
            ["precision", "recall", "f1", "roc_auc"],
        )
        return table.assign(frames=[*frame_counts, frame_counts.sum(), frame_counts.sum()])

    @property
    def roc(self) -> pd.DataFrame:
        """The one-versus-rest ROC curve of each ``class``."""
        from sklearn.metrics import roc_curve

        curves = []
        for code, name in enumerate(self.classes):
            false_positive_rate, true_positive_rate, _ = roc_curve(
                self.truth == code, self.probabilities[:, code]
            )
            rates = {
                "false_positive_rate": false_positive_rate,
                "true_positive_rate": true_positive_rate,
            }
            curves.append(pd.DataFrame({"class": name, **rates}))
        return pd.concat(curves, ignore_index=True)

    @property
    def has_signal(self) -> bool:
        """Whether `mcc` exceeds 0.1 and twice its error."""
        chance_error = 1 / np.sqrt(len(self.rows))
        return bool(self.mcc > max(0.1, 2 * np.nanmax([self.mcc_error, chance_error])))

    @property
    def verdict(self) -> str:
        """Text that states whether the model is reliable, with the held-out score."""
        if not self.has_signal:
            judgment = "The model is not clearly better than chance, so its rankings are noise"
        elif not self.is_independent:
            judgment = "The model is untested, as its held-out and training frames are correlated"
        else:
            judgment = f"The model separates the classes {'well' if self.mcc >= 0.8 else 'partly'}"
        error = "" if np.isnan(self.mcc_error) else f" ± {self.mcc_error:.3f}"
        return (
            f"{judgment}. The Matthews correlation is {self.mcc:.3f}{error} on "
            f"{len(self.rows):,} frames, held out as {self.unit}."
        )

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        return [self.verdict, self.table]

    @property
    def _cells(self) -> np.ndarray:
        """Each frame's index into the flattened confusion matrix."""
        return len(self.classes) * self.truth + self.probabilities.argmax(axis=1)


def _compute_matthews_correlation(confusion: np.ndarray) -> np.ndarray:
    """Compute Gorodkin's correlation of matrices with shape (..., n_classes, n_classes)."""
    true, predicted = confusion.sum(axis=-1, dtype=float), confusion.sum(axis=-2, dtype=float)
    total = true.sum(axis=-1)
    covariance = total * np.einsum("...ii", confusion) - (true * predicted).sum(axis=-1)
    variance_product = (total**2 - (true**2).sum(axis=-1)) * (
        total**2 - (predicted**2).sum(axis=-1)
    )
    return covariance / np.sqrt(np.maximum(variance_product, 1.0))
