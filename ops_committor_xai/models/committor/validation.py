"""The validation of a reaction coordinate: its grade, and the verdict that explains it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from ops_committor_xai.data.committor_data import Pairing
from ops_committor_xai.models.committor import histogram
from ops_committor_xai.models.committor.metrics import MAX_GOOD_ERROR, HeldOutMetrics
from ops_committor_xai.models.committor.state_correction import MAX_MISCLASSIFIED_FRACTION
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.uncertainty import Estimate

MAX_FAIR_ERROR = 0.15

_OPENINGS = {
    "good": "The coordinate can be trusted.",
    "fair": "The coordinate is a fair approximation of the committor.",
    "poor": "The coordinate has predictive power, but misses much of the committor.",
    "untested": "The coordinate has predictive power, of unknown accuracy.",
}


@dataclass(frozen=True, eq=False, repr=False)
class Validation(HeldOutMetrics, DisplayMixin):
    """Held-out predictions of a reaction coordinate, and the metrics derived from them.

    Each prediction comes from a fit that excluded the configuration's block. Losses are per shot,
    and errors allow for correlation within and between blocks. ``print`` shows the verdict and
    metrics.

    Attributes
    ----------
    rows : ndarray of int, shape (n_rows,)
        Indices of the predicted rows of the data. The other arrays are in the same order.
    outputs : ndarray, shape (n_rows, n_outputs)
        Predicted q, or the logits for more than two states.
    counts, pairs, blocks : ndarray
        Outcome counts, two-way pair counts and block labels, as in `CommittorData`.
    state_names : tuple of str
        Names of the states, in the order of the counts.
    link : {"tanh", "erfc"}
        Link function from q to the committor.
    name : str
        Label of the coordinate in tables and plots.
    of_training_data : bool
        Whether ``rows`` index the data that the model was fitted to.
    pairing : ndarray or None
        Whether each row's pairs are known, undeclared or unmatched. None if all are known.
    uncommitted_fraction : float
        Fraction of shots that entered no state, near the barrier or overall, whichever is larger.
    misclassified_fraction : float
        Largest fraction of the test frames inside one state that is on the wrong side of ½.

    Examples
    --------
    >>> validation = ocx.CommittorTrainer().fit("run.shots").validation
    >>> print(validation.grade, validation.loss, validation.barrier_error)
    >>> ocx.plot_calibration(validation)
    """

    @property
    def grade(self) -> str:
        """One of ``no signal``, ``untested`` (of unknown error), ``poor``, ``fair``, ``good``."""
        return _assign_grade(self).name

    @property
    def verdict(self) -> str:
        """Text that states the grade and the metrics that support it."""
        return _format_verdict(self)

    def to_series(self) -> pd.Series:
        """Collect the metrics by name.

        Returns
        -------
        Series
            Losses, errors and histogram widths. Metrics that cannot be estimated are NaN.
        """
        unknown, test = Estimate(np.nan, np.nan), self.histogram
        error, barrier_error = self.error or unknown, self.barrier_error or unknown
        metrics = {
            "loss": self.loss.value,
            "loss_se": self.loss.error,
            "constant_loss": self.constant_loss,
            "noise_floor": np.nan if self.noise_floor is None else self.noise_floor,
            "error": error.value,
            "error_se": error.error,
            "barrier_error": barrier_error.value,
            "barrier_error_se": barrier_error.error,
            "calibration_error": self.calibration_error,
            "histogram_width": test.width if test else np.nan,
            "ideal_width": test.ideal_width if test else np.nan,
        }
        return pd.Series(metrics, name=self.name)

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        return [self.verdict, self.to_series().dropna().to_frame()]


class _Grade(NamedTuple):
    """A grade, and the reason for it where the metrics in the verdict do not show that."""

    name: str
    reason: str = ""


def _assign_grade(validation: Validation) -> _Grade:
    """Apply the first rule that matches. ``docs/validation.md`` lists them."""
    if not validation.has_signal:
        return _Grade("no signal")
    if validation.is_censored:
        return _Grade(
            "untested",
            f"{validation.uncommitted_fraction:.0%} of the shots that test it entered no state, so "
            "they fix the committor only to within that fraction, and its intervals allow for any "
            "outcome of theirs. Continue them with a larger max_length (--max-length).",
        )
    overall, barrier = validation.error, validation.barrier_error
    errors = [error for error in (overall, barrier) if error is not None]
    if any(error.value - error.error > MAX_FAIR_ERROR for error in errors):
        return _Grade("poor")
    if barrier is None and validation.calibration_error > MAX_GOOD_ERROR:
        return _Grade("poor")
    if barrier is None:
        return _Grade("untested", _explain_missing_error(validation))
    is_broad = validation.histogram is not None and not validation.histogram.sharp
    is_small = all(error.value <= MAX_GOOD_ERROR for error in errors)
    if barrier.interval[1] >= MAX_FAIR_ERROR and (is_small or barrier.error > 0.05):
        if is_broad:
            return _Grade("fair")
        return _Grade(
            "untested",
            f"The error near the barrier may be as large as {barrier.interval[1]:.2f}. To settle "
            "it, collect ten shots from each of 100 independent configurations near q = 0.",
        )
    if validation.misclassified_fraction > MAX_MISCLASSIFIED_FRACTION:
        return _Grade("fair")
    return _Grade("good" if is_small and not is_broad else "fair")


def _format_verdict(validation: Validation) -> str:
    """State the grade, the metrics that support it, and what would settle an open question."""
    losses = (
        f"{validation.loss.value:.3f} per shot on {validation.shots.sum():,.0f} held-out shots, "
        f"against {validation.constant_loss:.3f} for a constant"
    )
    grade = _assign_grade(validation)
    if grade.name == "no signal":
        return (
            f"No signal: the loss is {losses}. As far as these shots can tell, the features "
            "predict the outcomes no better than chance, and a ranking of them would be noise. "
            "Collect more shots from independent paths, or try other features."
        )
    floor = validation.noise_floor
    floor_text = "" if floor is None else f" and about {floor:.3f} at best"
    sentences = [_OPENINGS[grade.name], f"Its loss is {losses}{floor_text}."]
    if validation.error is not None:
        barrier = validation.barrier_error
        barrier_text = "" if barrier is None else f"{barrier} near the barrier, and "
        sentences.append(
            f"Without shot noise, its error in the committor is {barrier_text}{validation.error} "
            "over all configurations."
        )
    if validation.has_undeclared_pairs:
        sentences.append(
            "The counts look like those of two-way shots, and the error allows for that. If all "
            "shots are independent, declare pairs=False (--no-pairs)."
        )
    elif grade.name == "good" and _is_undeclared(validation):
        sentences.append(
            "The counts look like those of independent shots. If they are two-way shots, declare "
            "pairs=True (--pairs)."
        )
    if validation.calibration_error > 0.05:
        sentences.append(f"Its predictions are biased by about {validation.calibration_error:.2f}.")
    if validation.misclassified_fraction > MAX_MISCLASSIFIED_FRACTION:
        sentences.append(
            f"It is on the wrong side of ½ for {validation.misclassified_fraction:.0%} of the test "
            "frames inside a state. Add the features that define the states."
        )
    if validation.histogram is not None:
        sentences.append(str(validation.histogram))
    elif not validation.is_censored:
        sentences.append(
            f"Its sharpness is untested: the histogram test needs {histogram.MIN_SHOTS} "
            f"independent shots from each of {histogram.MIN_CONFIGURATIONS} configurations near "
            "q = 0."
        )
    return " ".join(filter(None, [*sentences, grade.reason]))


def _explain_missing_error(validation: Validation) -> str:
    text = "The grade needs two independent shots from each of 20 configurations near the barrier."
    if _is_undeclared(validation) and np.median(validation.shots) <= 2:
        text += (
            " Two shots of one row count as the halves of a two-way shot. If they are independent, "
            "declare pairs=False (--no-pairs)."
        )
    return text


def _is_undeclared(validation: Validation) -> bool:
    """Return whether the shots of most rows could be undeclared pairs."""
    return bool(np.mean(validation.pairing == Pairing.UNDECLARED) > 0.5)
