"""The CVs and times that the relaxation preset records, and chooses from. No outcome is used."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from openpathsampling.engines import DynamicsEngine

from ops_committor_xai.cvs.features import Features, FeaturesLike
from ops_committor_xai.cvs.symmetry import ACSFCV
from ops_committor_xai.data.campaign_features import bind_features
from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.data.state_samples import StateSamples
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.models.model import Model
from ops_committor_xai.models.relaxation.cv import RelaxationCV, as_dynamics
from ops_committor_xai.models.relaxation.integrators import get_time_step
from ops_committor_xai.utils.exceptions import IncompatibleDataError, UnsupportedSourceError
from ops_committor_xai.utils.executors import ExecutorLike
from ops_committor_xai.utils.progress import log_info
from ops_committor_xai.utils.text_formatting import format_duration
from ops_committor_xai.utils.types import FilePath

CV_NAME = "relaxation"
_INTERVAL_COUNT = 8
# Steps between recorded times. Few values keep a cache valid as shots are added. After 400 steps, a
# chaotic trajectory no longer resembles the shots.
_SPACINGS = np.array([1, 2, 3, 5, 7, 10, 15, 20, 30, 50])
_DEFAULT_SPACING = 10
_LENGTH_QUANTILE = 0.75
_MIN_FRAMES_PER_STATE = 25


@dataclass(frozen=True, eq=False)
class Candidates:
    """The relaxations that a fit to ``shots`` requires, before they have run."""

    shots: Shots
    cv: RelaxationCV

    @classmethod
    def choose(
        cls,
        shots: Shots,
        features: FeaturesLike | None,
        engine: DynamicsEngine | None,
        progress: bool = False,
    ) -> Candidates:
        """Follow ``features``, by default the automatic ones, for about as long as a shot."""
        if shots.conditions:
            raise IncompatibleDataError(
                "The shots have several conditions, but a relaxation runs one engine. Fit the "
                "shots of each condition separately."
            )
        dynamics = _resolve_dynamics(shots, engine)
        time_step = get_time_step(dynamics)
        followed = bind_features(features, shots.frames, shots.campaigns)[0]
        if features is None:
            # Symmetry functions outnumber the other columns, and add only noise to their choice.
            followed = Features([c for c in followed.cvs if type(c) is not ACSFCV] or followed)
        if len(followed.cvs) == 1 and isinstance(followed.cvs[0], RelaxationCV):
            cv = followed.cvs[0]
        else:
            times = time_step * _choose_spacing(shots, dynamics) * np.arange(_INTERVAL_COUNT + 1)
            cv = RelaxationCV(CV_NAME, engine or dynamics, followed, times, progress=progress)
        return cls(_thin_state_frames(shots), cv)

    @property
    def frames(self) -> Frames:
        """The shooting points, followed by the frames inside the states."""
        parts = [self.shots.frames, self.shots.state_frames]
        return Frames.concatenate(part for part in parts if part is not None)

    def estimate_seconds(self, cache: FilePath | None = None) -> float:
        """Estimate the time that one worker needs for the relaxations that ``cache`` lacks."""
        with self.cv._override_settings(None, cache, progress=False):
            return self.cv.estimate_seconds(self.frames)

    def compute(
        self, executor: ExecutorLike | None, cache: FilePath | None, progress: bool
    ) -> CommittorData:
        """State the cost, run the relaxations, and return all columns with the outcomes."""
        _relax_frames(self.cv, self.frames, executor, cache, progress)
        return self.shots.featurize(self.cv)


def compute_inputs(
    model: Model,
    frames: Frames,
    executor: ExecutorLike | None,
    cache: FilePath | None,
    progress: bool,
) -> np.ndarray:
    """Compute the inputs of ``model``, with any relaxations run as in `Candidates.compute`."""
    for cv in model.features.cvs if model.features else ():
        if isinstance(cv, RelaxationCV):
            _relax_frames(cv, frames, executor, cache, progress)
    return model.compute_inputs(frames)


def _relax_frames(
    cv: RelaxationCV,
    frames: Frames,
    executor: ExecutorLike | None,
    cache: FilePath | None,
    progress: bool,
) -> None:
    with cv._override_settings(executor, cache, progress):
        if progress and (seconds := cv.estimate_seconds(frames)):
            log_info(
                f"Relaxing {len(frames):,} configurations for {cv.step_count} steps each. This "
                f"will take about {format_duration(seconds)} on one worker.",
                show=True,
            )
        cv.compute(frames)


def _resolve_dynamics(shots: Shots, engine: DynamicsEngine | None) -> Dynamics:
    if engine is None:
        if shots.dynamics is None:
            raise UnsupportedSourceError(
                'preset="relaxation" runs dynamics, but the source stores no engine. Pass the '
                "engine of the shots as engine=."
            )
        return shots.dynamics
    dynamics = as_dynamics(engine)
    if shots.dynamics is not None and (difference := shots.dynamics.find_difference(dynamics)):
        raise IncompatibleDataError(
            f"The shots and engine have different dynamics: {difference}. Pass the engine that "
            "ran the shots, or omit engine=."
        )
    return dynamics


def _choose_spacing(shots: Shots, dynamics: Dynamics) -> int:
    """Choose the steps between recorded times, so that the last is when most shots have ended."""
    lengths = shots.table["length"].to_numpy()
    steps_per_frame = (shots.dynamics or dynamics).steps_per_frame
    if not (lengths > 0).any() or not steps_per_frame:
        return _DEFAULT_SPACING
    step_count = steps_per_frame * np.quantile(lengths[lengths > 0], _LENGTH_QUANTILE)
    return int(_SPACINGS[np.abs(np.log(_SPACINGS * _INTERVAL_COUNT / step_count)).argmin()])


def _thin_state_frames(shots: Shots) -> Shots:
    """Keep so few frames inside the states that they add little to the cost."""
    if shots.state_frames is None:
        return shots
    indices = StateSamples(np.arange(len(shots.state_labels))[:, None], shots.state_labels)
    kept = indices.thin(max(_MIN_FRAMES_PER_STATE, len(shots) // 20))
    frames = shots.state_frames[kept.x[:, 0].astype(int)]
    return replace(shots, state_frames=frames, state_labels=kept.labels)
