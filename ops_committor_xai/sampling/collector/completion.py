"""The work that follows a batch of shots: continuing capped shots, and sampling the states."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ops_committor_xai.data.shots import UNCOMMITTED
from ops_committor_xai.sampling.collector.session import Session
from ops_committor_xai.sampling.collector.state_sampling import sample_states
from ops_committor_xai.utils.progress import create_progress_bar

_MAX_CAPPED_FRACTION = 0.02
_LENGTH_FACTORS = (2, 4, 8, 16)


@dataclass(frozen=True)
class Completion:
    """Completes the shots of ``configurations``, or of all configurations if that is None.

    Attributes
    ----------
    can_raise_limit : bool
        Whether the length limit is only a default, which is doubled while many shots reach it.
    """

    session: Session
    configurations: np.ndarray | None
    can_raise_limit: bool
    state_fraction: float
    show_progress: bool

    def run(self) -> None:
        """Continue the capped shots, and then extend the plain runs inside the states."""
        session, limit = self.session, self.session.max_length
        self._continue_shots()
        for factor in _LENGTH_FACTORS if self.can_raise_limit else ():
            shots = self._get_shots()
            if np.sum(shots["outcome"] == UNCOMMITTED) <= _MAX_CAPPED_FRACTION * len(shots):
                break
            session.max_length = factor * limit
            # If no shot commits, more frames are unlikely to help: the states may be unreachable.
            if self._continue_shots() and (self._get_shots()["outcome"] == shots["outcome"]).all():
                break
        session.max_length = limit
        sample_states(session, self.state_fraction)

    def _get_shots(self) -> np.ndarray:
        shots = self.session.store.shots
        if self.configurations is None:
            return shots.copy()
        return shots[np.isin(shots["configuration"], self.configurations)]

    def _continue_shots(self) -> int:
        """Continue the shots that were capped below the session's limit, and count them."""
        shots = self._get_shots()
        shots = shots[
            (shots["outcome"] == UNCOMMITTED) & (shots["length"] < self.session.max_length)
        ]
        if len(shots):
            with create_progress_bar(
                label="Continuing", show=self.show_progress, total=len(shots), unit=" shots"
            ) as progress_bar:
                self.session.continue_shots(shots, progress_bar.update)
        return len(shots)
