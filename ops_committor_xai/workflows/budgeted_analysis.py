"""From any campaign to its report: collecting what is missing, within a time budget."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from openmm import unit
from openpathsampling.engines import DynamicsEngine

from ops_committor_xai.cvs.features import FeaturesLike
from ops_committor_xai.cvs.volumes import StatesLike
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.data.stored_cv import CampaignCVs
from ops_committor_xai.io.campaign_setup import load_setup
from ops_committor_xai.io.ops.opening import get_file_path, open_ops
from ops_committor_xai.io.ops.simulations import read_simulation
from ops_committor_xai.io.source_types import CampaignSource, ShotsSource, Source, SourceOptions
from ops_committor_xai.io.sources import SourceLike, resolve_sources
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.models.committor.stopping import has_plateaued, is_confirmed_good
from ops_committor_xai.models.committor.trainer import CommittorTrainer, select_rows_with_shots
from ops_committor_xai.models.committor.validation import Validation
from ops_committor_xai.sampling.collector.batches import BatchCollector, BatchRunner
from ops_committor_xai.utils.exceptions import InsufficientDataError, UnsupportedSourceError
from ops_committor_xai.utils.executors import ExecutorLike
from ops_committor_xai.utils.progress import log_info
from ops_committor_xai.utils.run_records import RunRecord, record_run
from ops_committor_xai.utils.types import FilePath, QuantityLike
from ops_committor_xai.workflows.advice import RUN_SHOT_FILE, format_continuation
from ops_committor_xai.workflows.analysis import Analysis, analyze
from ops_committor_xai.workflows.relaxation import (
    CACHE_FILE,
    MAX_AUTOMATIC_SECONDS,
    RelaxationComparison,
    compare_with_relaxation,
)
from ops_committor_xai.workflows.reports.report import prepare_output_directory

type StopReason = Literal["good", "hours", "plateau"]

_MAX_SHOT_COUNT = 500_000
# The time that is kept for the explanation and the report, from the duration of the last fit.
_REPORT_SECONDS, _REPORT_FIT_COUNT = 10.0, 8
_MIN_BATCH_FRACTION = 0.3
_MAX_RELAXATION_FRACTION = 0.5
_STOP_REASONS: dict[StopReason, str] = {
    "good": "the grade is good",
    "hours": "the time budget is spent",
    "plateau": "more shots no longer lower the error",
}


def collect_and_analyze(
    source: SourceLike,
    output_directory: FilePath,
    hours: float = 1.0,
    *,
    features: FeaturesLike | None = None,
    states: StatesLike | None = None,
    trust: bool = False,
    engine: DynamicsEngine | None = None,
    executor: ExecutorLike | None = None,
    temperature: QuantityLike | None = None,
    max_length: int | unit.Quantity | None = None,
    max_failures: float = 0.5,
    platform: str | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Analysis:
    """Collect the shots that a campaign lacks, then train, explain and write the report.

    Batches of shots alternate with training until the grade is ``good``, more shots no longer
    help, or the time is spent. The shots are saved as ``run.shots`` in ``output_directory``, from
    which the same call resumes. A relaxation model is fitted too, if the time allows. The
    campaign is only read.

    Parameters
    ----------
    source : SourceLike
        An OPS file with one-way or two-way TPS, TIS, a committor run, or only a path. A list may
        add further campaigns and shot files. The first OPS file gives the engine and the frames.
    output_directory : FilePath
        Receives the shots, and the files of `Analysis.write`.
    hours : float
        The time budget of this call, including training and the report.
    features : FeaturesLike, optional
        Inputs of the model. By default they are chosen from the topology and the campaign.
    states : StatesLike, optional
        OPS volumes, or names of stored ones. By default the campaign's states, or else its only
        two named volumes.
    trust : bool
        Whether code stored in an OPS file may run.
    engine : DynamicsEngine, optional
        The engine of the shots. By default the campaign's.
    executor, temperature, max_length, max_failures, platform : optional
        As in `CommittorCollector`.
    seed : int
        Random seed of the frames, the shots, the training and the explanation.
    progress : bool
        Whether to show progress bars and the grade after each batch.

    Returns
    -------
    Analysis
        The model and its explanation. The report is already written.

    Raises
    ------
    UnsupportedSourceError
        If ``source`` has no OPS file, or includes a table.
    InsufficientDataError
        If the budget gives too few shots to train on.

    Examples
    --------
    >>> analysis = ocx.collect_and_analyze("tps.nc", "results", hours=2)
    >>> print(analysis.finding)
    """
    if not 0 < hours < math.inf:
        raise ValueError(f"hours= (--hours) must be positive and finite, got {hours}.")
    end_time, record = time.monotonic() + 3600 * hours, RunRecord(0, hours=hours)
    states = states or _find_state_names(_find_campaign(resolve_sources(source)))
    sources = resolve_sources(source, SourceOptions(states, trust, progress=progress))
    campaign = _find_campaign(sources)
    directory = prepare_output_directory(output_directory)
    setup = load_setup(campaign.campaign, states, trust, sampling=False)
    collector = BatchCollector(
        engine or setup.engine,
        [state.named(name) for state, name in zip(setup.states, setup.state_names, strict=True)],
        directory / RUN_SHOT_FILE,
        executor,
        temperature=temperature,
        max_length=max_length,
        max_failures=max_failures,
        platform=platform,
        seed=seed,
        progress=progress,
    )
    existing = _ExistingShots.read(sources)
    trainer = CommittorTrainer(features, seed=seed, progress=progress)
    fit_relaxation = partial(
        compare_with_relaxation,
        features=features,
        executor=executor,
        cache=directory / CACHE_FILE,
        seed=seed,
    )
    continuation = format_continuation(hours)
    with collector.open_batches(campaign, seed) as runner:
        store = runner.session.store
        with record_run(store, replace(record, initial_count=len(store.shots))):
            loop = _CollectionLoop(runner, existing, trainer, fit_relaxation, end_time)
            stop_reason = loop.run()
            if (shots := loop.read_trainable_shots()) is None:
                raise InsufficientDataError(
                    f"hours={hours:g} gave too few shots to train on, or all ended in one state. "
                    f"They are kept in {collector.path}. To continue: `{continuation}`"
                )
            log_info(f"Explaining the model, since {_STOP_REASONS[stop_reason]}.", show=progress)
            analysis = analyze(shots, features, relaxation=False, seed=seed, progress=progress)
            _store_grade(runner, analysis.model.validation)
            relaxation = loop.fit_relaxation_in_time(shots, analysis)
            analysis = replace(
                analysis,
                relaxation=relaxation and replace(relaxation, command=continuation),
                advice=_advise(analysis, relaxation, stop_reason, continuation),
                sources=[*sources, ShotsSource(directory / RUN_SHOT_FILE, SourceOptions())],
            )
            title = f"What determines the reaction in {get_file_path(campaign.campaign).name}"
            analysis.write(directory, title=title, summary={"stopped_by": stop_reason})
    return analysis


@dataclass(frozen=True)
class _ExistingShots:
    """The shots and stored CVs of the inputs, which are read once."""

    parts: Sequence[Shots]
    campaigns: tuple[CampaignCVs, ...]
    omissions: tuple[str, ...]

    @classmethod
    def read(cls, sources: Sequence[Source]) -> _ExistingShots:
        results = [source.read_shots() for source in sources]
        return cls(
            [result.shots for result in results if result.shots is not None],
            tuple(item for result in results for item in result.campaigns),
            tuple(item for result in results for item in result.omissions),
        )

    def merge(self, collected: Shots | None) -> Shots | None:
        if not (parts := [*self.parts, *([] if collected is None else [collected])]):
            return None
        shots = Shots.merge(parts)
        campaigns, remarks = self.campaigns + shots.campaigns, shots.remarks + self.omissions
        return replace(shots, campaigns=campaigns, remarks=remarks)


def _find_campaign(sources: Sequence[Source]) -> CampaignSource:
    for source in sources:
        source.require("shots")
    if campaign := next((item for item in sources if isinstance(item, CampaignSource)), None):
        return campaign
    raise UnsupportedSourceError(
        f"{sources[0].description}, but collecting more requires the engine and the states of an "
        "OPS file. Pass the campaign too."
    )


def _find_state_names(campaign: CampaignSource) -> list[str] | None:
    """Return the named volumes of a file without a simulation, if there are exactly two."""
    with open_ops(campaign.campaign) as file:
        if file.read_rows("steps", []) or read_simulation(file, None).states:
            return None
        names = list(dict.fromkeys(v.name for v in file.get_records("volume") if v.name))
    return names if len(names) == 2 else None


@dataclass
class _CollectionLoop:
    """Alternates grading and shooting, and keeps time for the relaxations and the report."""

    runner: BatchRunner
    existing: _ExistingShots
    trainer: CommittorTrainer
    fit_relaxation: Callable[..., RelaxationComparison | None]
    end_time: float
    fit_seconds: float = 0.0

    def run(self) -> StopReason:
        validations: list[Validation] = []
        has_run_batch = False
        while True:
            start_time, validation = time.monotonic(), None
            reading_seconds = relaxation_seconds = 0.0
            if (shots := self.read_trainable_shots()) is not None:
                data = shots.featurize(self.trainer.features)
                reading_seconds = time.monotonic() - start_time
                model = self.trainer.fit(data)
                self.fit_seconds = time.monotonic() - start_time - reading_seconds
                validation = model.validation
                grade = _store_grade(self.runner, validation)
                log_info(f"{shots.n_shots:,} shots: {grade}", show=self.trainer.progress)
                validations += [validation] if validation else []
                if is_confirmed_good(validation):
                    return "good"
                if shots.n_shots > _MAX_SHOT_COUNT or (validation and has_plateaued(validations)):
                    return "plateau"
                relaxation_seconds = self._estimate_relaxation_seconds(shots, model)
            now = time.monotonic()
            deadline = self.end_time - _REPORT_SECONDS - _REPORT_FIT_COUNT * self.fit_seconds
            deadline -= 2 * reading_seconds
            if relaxation_seconds < _MAX_RELAXATION_FRACTION * (self.end_time - now):
                deadline -= relaxation_seconds
            if shots is None or not has_run_batch:  # Even a small budget must make progress.
                deadline = max(deadline, now + _MIN_BATCH_FRACTION * (self.end_time - now))
            if deadline <= now:
                return "hours"
            self.runner.run_batch(shots, validation, deadline)
            has_run_batch = True
            if time.monotonic() >= deadline:
                return "hours"

    def read_trainable_shots(self) -> Shots | None:
        """Return the shots of all sources, or None if they are too few to fit a model."""
        shots = self.existing.merge(self.runner.read_shots())
        with suppress(InsufficientDataError):
            if shots is not None and len(select_rows_with_shots(shots)):
                return shots
        return None

    def fit_relaxation_in_time(
        self, shots: Shots, analysis: Analysis
    ) -> RelaxationComparison | None:
        """Fit the relaxation model if time remains. Beside a good model, it must also be cheap."""
        seconds = self.end_time - time.monotonic() - _REPORT_FIT_COUNT / 2 * self.fit_seconds
        if analysis.grade == "good":
            seconds = min(seconds, MAX_AUTOMATIC_SECONDS)
        progress = self.trainer.progress
        return self.fit_relaxation(shots, analysis.model, max_seconds=seconds, progress=progress)

    def _estimate_relaxation_seconds(self, shots: Shots, model: CommittorModel) -> float:
        """Estimate the time of the relaxation model, after a batch that doubles the frames."""
        estimate = self.fit_relaxation(shots, model, max_seconds=-1.0, progress=False)
        if estimate is None:
            return 0.0
        return 2 * (
            estimate.estimated_seconds / self.runner.session.worker_count + self.fit_seconds
        )


def _store_grade(runner: BatchRunner, validation: Validation | None) -> str:
    """Store a description of the grade for ``committor-xai status``, and return it."""
    text = f"grade {validation.grade if validation else 'untested'}"
    if validation and validation.barrier_error:
        text += f", held-out error {validation.barrier_error} near the barrier"
    runner.session.recorder.store_metadata(error=text)
    return text


def _advise(
    analysis: Analysis,
    relaxation: RelaxationComparison | None,
    stop_reason: StopReason,
    continuation: str,
) -> str:
    if analysis.grade == "good":
        return ""
    advice = f"The time budget ended the collection. To continue it: `{continuation}`"
    if stop_reason == "plateau":
        advice = "More shots no longer lower the error, so the features omit part of the committor."
    if relaxation is None or not relaxation.is_better:
        return advice
    grade = relaxation.validations["relaxation"].grade
    return f"The relaxation model predicts better, with the grade {grade}. {advice}"
