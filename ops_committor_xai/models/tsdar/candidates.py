"""Validation of TS-DAR candidates against measured committors."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from ops_committor_xai.data.shots import Shots
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.uncertainty import compute_fraction_error

_MIN_RECOMMENDED_SHOTS = 20


@dataclass(frozen=True, repr=False)
class CandidateCheck(DisplayMixin):
    """The measured committors of candidate transition states.

    Attributes
    ----------
    table : pandas.DataFrame
        One row per candidate: its committor to each state, the ``n_shots`` that committed, the
        ``error`` of the largest committor, and whether it is ``confirmed``.
    n_confirmed : int
        Number of candidates with no committor above ``threshold``.
    n_measured : int
        Number of candidates with at least one committed shot.
    interval : tuple of float
        95% Wilson interval of the confirmed fraction.
    threshold : float
        Largest committor of a confirmed candidate.
    notes : tuple of str
        Limitations of the measurement.
    """

    table: pd.DataFrame
    n_confirmed: int
    n_measured: int
    interval: tuple[float, float]
    threshold: float
    notes: tuple[str, ...]

    def _get_display_parts(self) -> list[str]:
        low, high = self.interval
        summary = (
            f"{self.n_confirmed} of {self.n_measured} candidates are transition states: no "
            f"committor exceeds {self.threshold} (95% interval of the fraction: {low:.0%} to "
            f"{high:.0%})."
        )
        return [" ".join([summary, *self.notes])]


def check_candidates(shots: Shots, threshold: float = 0.7) -> CandidateCheck:
    """Count the candidates whose measured committors are all at most ``threshold``.

    Parameters
    ----------
    shots : Shots
        Committor shots from the candidate transition states.
    threshold : float
        Largest committor, to any state, that a transition state may have.

    Returns
    -------
    CandidateCheck
        The committors of each candidate, and the confirmed fraction.

    Raises
    ------
    InsufficientDataError
        If no shot reached a state.

    Examples
    --------
    >>> candidates = data.frames(model.transition_states(data, n=30).index)
    >>> shots = ocx.CommittorCollector(engine, model.volumes()).run(candidates, n_shots=60)
    >>> print(ocx.check_candidates(shots))
    """
    n_shots = shots.counts.sum(axis=1)
    is_measured = n_shots > 0
    if not is_measured.any():
        raise InsufficientDataError(
            "No shot reached a state. Increase max_length= (--max-length), or enlarge the states."
        )
    table = pd.DataFrame(shots.counts, columns=[f"p_{name}" for name in shots.state_names])
    table = table.div(np.where(is_measured, n_shots, np.nan), axis=0).rename_axis("configuration")
    max_committor = table.max(axis=1)
    table["n_shots"] = n_shots.astype(int)
    table["error"] = compute_fraction_error(max_committor, n_shots)
    table["confirmed"] = max_committor <= threshold

    notes = list(shots.notes)
    if (median_shots := np.median(n_shots)) < _MIN_RECOMMENDED_SHOTS:
        notes.append(
            f"With {median_shots:.0f} shots per candidate, sampling noise rejects many true "
            f"transition states: use at least {_MIN_RECOMMENDED_SHOTS}."
        )
    n_confirmed, n_measured = int(table["confirmed"].sum()), int(is_measured.sum())
    low, high = binomtest(n_confirmed, n_measured).proportion_ci(method="wilson")
    return CandidateCheck(table, n_confirmed, n_measured, (low, high), threshold, tuple(notes))
