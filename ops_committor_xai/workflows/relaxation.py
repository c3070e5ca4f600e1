"""The relaxation model beside a structural one: whether it predicts better, and at what cost."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field, replace

import numpy as np
import openmm
from openpathsampling.engines import DynamicsEngine

from ops_committor_xai.cvs.features import FeaturesLike
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.models.committor.trainer import CommittorTrainer
from ops_committor_xai.models.committor.validation import Validation
from ops_committor_xai.models.relaxation.candidates import Candidates
from ops_committor_xai.models.relaxation.cv import get_relaxation_cv
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import (
    IncompatibleDataError,
    InsufficientDataError,
    UnstableDynamicsError,
    UnsupportedSourceError,
    UntrustedCodeError,
)
from ops_committor_xai.utils.executors import ExecutorLike
from ops_committor_xai.utils.progress import log_info
from ops_committor_xai.utils.text_formatting import format_duration
from ops_committor_xai.utils.types import FilePath
from ops_committor_xai.utils.uncertainty import Estimate, estimate_ratio

MAX_AUTOMATIC_SECONDS = 60.0
CACHE_FILE = "relaxations.cache"
_TIMED_FRAMES = 32
# The engine is of another kind, contains code, needs a plugin, or has no stable relaxation; or
# the relaxed CVs do not vary.
_UNAVAILABLE_ERRORS = (
    InsufficientDataError,
    UnsupportedSourceError,
    UntrustedCodeError,
    IncompatibleDataError,
    UnstableDynamicsError,
    openmm.OpenMMException,
)


@dataclass(frozen=True, eq=False, repr=False)
class RelaxationComparison(DisplayMixin):
    """A relaxation model and a structural model on the same held-out shots.

    Attributes
    ----------
    estimated_seconds : float
        The time that one worker needs for the relaxations that were not cached.
    model : CommittorModel or None
        The relaxation model, or None if it would have taken too long.
    validations : dict
        The `Validation` of ``"structural"`` and of ``"relaxation"``. Empty if either has none.
    seconds_per_frame : dict
        The measured cost of evaluating each of the two.
    command : str
        The call that fits the model regardless of its cost.
    """

    estimated_seconds: float
    model: CommittorModel | None = None
    validations: dict[str, Validation] = field(default_factory=dict)
    seconds_per_frame: dict[str, float] = field(default_factory=dict)
    command: str = "analyze(..., relaxation=True)"

    @property
    def gain(self) -> Estimate | None:
        """The held-out log loss per shot of the structural model minus that of the relaxation's."""
        if not self.validations:
            return None
        structural, relaxed = self.validations["structural"], self.validations["relaxation"]
        differences = structural.row_losses - relaxed.row_losses
        return estimate_ratio(differences, structural.shots, structural.blocks)

    @property
    def is_better(self) -> bool:
        """Whether the relaxation model predicts significantly better."""
        gain = self.gain
        return (
            gain is not None and gain.interval[0] > 0 and self.validations["relaxation"].has_signal
        )

    @property
    def verdict(self) -> str:
        """Text that says whether the relaxation model helps, or how to fit it."""
        if self.model is None:
            return (
                "A relaxation model may predict better. It would take about "
                f"{format_duration(self.estimated_seconds)} on one worker: run `{self.command}`."
            )
        if (gain := self.gain) is None:
            return "Too few independent shots could be held out to test the relaxation model."
        if self.is_better:
            structural, relaxed = map(format_duration, self.seconds_per_frame.values())
            return (
                f"The relaxation model predicts better: its held-out loss is lower by {gain} per "
                f"shot, so the structural features miss part of the committor. It costs {relaxed} "
                f"per frame, against {structural}."
            )
        return (
            "The relaxation model does not help measurably: it changes the held-out loss by "
            f"{Estimate(-gain.value, gain.error)} per shot. That is expected for diffusive "
            "dynamics, or if the structural features suffice. A small gain takes more shots to see."
        )

    def _get_display_parts(self) -> list[str]:
        return [self.verdict]


def compare_with_relaxation(
    shots: Shots,
    structural_model: CommittorModel,
    features: FeaturesLike | None = None,
    *,
    max_seconds: float = math.inf,
    engine: DynamicsEngine | None = None,
    executor: ExecutorLike | None = None,
    cache: FilePath | None = None,
    seed: int | None = 0,
    progress: bool = True,
) -> RelaxationComparison | None:
    """Fit the relaxation preset to the ``shots`` of ``structural_model``, and compare the two.

    It is not fitted if its relaxations would exceed ``max_seconds``. With such a limit, and without
    ``engine``, the result is None if the shots have no dynamics that can be relaxed.
    """
    is_optional = max_seconds < math.inf and engine is None
    if is_optional and shots.dynamics is None:
        return None
    try:
        candidates = Candidates.choose(shots, features, engine, progress)
        seconds = candidates.estimate_seconds(cache)
        if seconds / (executor if isinstance(executor, int) else 1) > max_seconds:
            return RelaxationComparison(seconds)
        data = candidates.compute(executor, cache, progress)
        model = CommittorTrainer(preset="relaxation", seed=seed, progress=progress).fit(data)
    except _UNAVAILABLE_ERRORS as error:
        if not is_optional:
            raise
        log_info(f"No relaxation model is fitted. {error}", show=progress)
        return None
    frames = shots.frames[:_TIMED_FRAMES]
    costs = {
        "structural": _measure_seconds_per_frame(structural_model, frames),
        "relaxation": get_relaxation_cv(model.features).estimate_seconds(frames[:1], cached=False),
    }
    return RelaxationComparison(seconds, model, _align_validations(structural_model, model), costs)


def _align_validations(
    structural: CommittorModel, relaxed: CommittorModel
) -> dict[str, Validation]:
    if structural.validation is None or relaxed.validation is None:
        return {}
    rows = np.intersect1d(structural.validation.rows, relaxed.validation.rows)
    validations = {"structural": structural.validation, "relaxation": relaxed.validation}
    return {
        name: replace(validation.select_rows(rows), name=name)
        for name, validation in validations.items()
        if len(rows)
    }


def _measure_seconds_per_frame(model: CommittorModel, frames: Frames) -> float:
    frames, durations = frames.replace(xyz=frames.xyz), []  # Reads frames that are on disk.
    for _ in range(3):
        start = time.perf_counter()
        model.q(frames)
        durations.append(time.perf_counter() - start)
    return min(durations) / len(frames)
