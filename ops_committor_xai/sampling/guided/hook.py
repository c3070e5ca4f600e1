"""The hook that trains a selector's model between steps."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import openpathsampling as paths
import pandas as pd
from openpathsampling.beta.hooks import PathSimulatorHook

from ops_committor_xai.cvs.volumes import get_state_names
from ops_committor_xai.data.shots import compute_path_id
from ops_committor_xai.sampling.guided import retraining
from ops_committor_xai.sampling.guided.embedding import LogbookEmbedder
from ops_committor_xai.sampling.guided.logbook import GuidedRunState, Shot, get_logbook_path
from ops_committor_xai.sampling.guided.logbook_lookup import find_logbook
from ops_committor_xai.sampling.guided.outcomes import extract_shots, get_network_states
from ops_committor_xai.sampling.guided.running import defer_signals
from ops_committor_xai.sampling.guided.selector import CommittorSelector
from ops_committor_xai.sampling.guided.summary import (
    GuidedSummary,
    build_shot_table,
    summarize_shots,
)
from ops_committor_xai.utils.exceptions import IncompatibleDataError, InsufficientDataError
from ops_committor_xai.utils.progress import emit_warning, log_info

if TYPE_CHECKING:
    from ops_committor_xai.io.sources import SourceLike
    from ops_committor_xai.models.committor.trainer import CommittorTrainer


class CommittorTrainingHook(PathSimulatorHook):
    """Record each shot with new velocities, and retrain the selector's model between steps.

    Training becomes less frequent as shots accumulate, and again once it gains little. A run ends
    with a training if the model has not seen a tenth of the shots. A model that you supplied is
    kept until a new one predicts held-out shots better.

    With a storage, the model and the shots are saved after every step: in ``<file>.logbook``, and
    in the storage itself. A hook on a storage opened with mode ``"a"`` resumes from them.

    Parameters
    ----------
    selector : CommittorSelector
        Selector whose model is trained.
    data : SourceLike, optional
        Existing shots: anything that `CommittorTrainer.fit` accepts.
    trainer : CommittorTrainer, optional
        Trainer to use in place of the default one.
    freeze_after : int, optional
        Step number after which the model stays fixed, for production.
    seed : int, optional
        Seed of the default trainer.
    progress : bool
        Whether to log each training.

    Examples
    --------
    >>> hook = ocx.CommittorTrainingHook(selector, freeze_after=500)
    >>> sampler.attach_hook(hook)
    >>> sampler.run(1000)
    >>> print(hook.summary())
    """

    def __init__(
        self,
        selector: CommittorSelector,
        *,
        data: SourceLike | None = None,
        trainer: CommittorTrainer | None = None,
        freeze_after: int | None = None,
        seed: int | None = 0,
        progress: bool = True,
    ) -> None:
        super().__init__()
        if trainer is None:
            from ops_committor_xai.models.committor.trainer import CommittorTrainer

            trainer = CommittorTrainer(seed=seed, progress=False)
        self.selector, self.trainer = selector, trainer
        self.freeze_after, self.progress = freeze_after, progress
        self._initial_source = data
        self._n_reported = 0
        self._embedder: LogbookEmbedder | None = None

    @property
    def history(self) -> pd.DataFrame:
        """One row per shot: step, model version, reactivity, acceptance, frames and loss."""
        return build_shot_table(self.selector.logbook.shots)

    def summary(self, last: int | None = None) -> GuidedSummary:
        """Summarize transition paths per shot, acceptance and prediction loss.

        Parameters
        ----------
        last : int, optional
            Number of most recent shots to include. By default all.

        Returns
        -------
        GuidedSummary
            The means, with standard errors.
        """
        shots = self.selector.logbook.shots
        return summarize_shots(shots if last is None else shots[max(len(shots) - last, 0) :])

    def freeze(self, frozen: bool = True) -> None:
        """Stop retraining the model, also in later runs.

        Parameters
        ----------
        frozen : bool
            False resumes training, and clears ``freeze_after``.
        """
        self.selector.logbook.update_schedule(frozen=frozen)
        self.selector.learning = not frozen
        if not frozen:
            self.freeze_after = None

    def retrain(self, validate: bool = False) -> None:
        """Train on all shots now. Call it between steps only.

        With too few shots or a single outcome, the current model is kept.

        Parameters
        ----------
        validate : bool
            Whether to cross-validate the new model.
        """
        logbook = self.selector.logbook
        version = logbook.schedule.version
        try:
            retraining.retrain(logbook, self.trainer, validate)
        except InsufficientDataError as error:
            # Too few shots, or a single outcome. More shots fix both, so the run continues.
            logbook.update_schedule(trained_on=len(logbook))
            log_info(f"No new model yet: {error}", show=self.progress)
        if logbook.schedule.version > version:
            self._log_progress(
                f"Model {logbook.schedule.version} is trained on {len(logbook):,} points."
            )

    def before_simulation(self, sim: paths.PathSampling, **kwargs: Any) -> None:
        """Check the features, and open or resume the logbook. OPS calls this.

        Parameters
        ----------
        sim : PathSampling
            The simulation.
        **kwargs
            Ignored.
        """
        selector = self.selector
        selector.states = selector.states or get_network_states(sim.move_scheme.network)
        # Invalid features fail here, before any dynamics.
        selector.evaluate_path(sim.sample_set.samples[0].trajectory)
        campaign = _get_storage_path(sim.storage)
        if campaign and sim.storage.mode == "a" and not len(selector.logbook):
            self._resume(campaign)
        logbook = selector.logbook
        self._assign_state_names()
        if self._initial_source is not None and logbook.initial_data is None:
            from ops_committor_xai.io.sources import load_data

            data = load_data(
                self._initial_source, logbook.features, selector.states, False, self.progress
            )
            logbook.initial_data = data.select(logbook.features.names).with_state_order(
                logbook.state_names
            )
        if campaign:
            is_new = attach_logbook(selector, sim, campaign)
            if is_new or self._embedder is None or self._embedder.storage is not sim.storage:
                self._embedder = LogbookEmbedder(get_logbook_path(campaign).absolute(), sim.storage)
        else:
            self._embedder = None
        selector.learning = not logbook.schedule.frozen
        self._n_reported = len(logbook.shots)
        # Each shot is recorded before OPS stores its step, so a kill never loses a stored step's
        # shot.
        sim.hooks["after_step"].sort(key=lambda method: method != self.after_step)

    def before_step(
        self,
        sim: paths.PathSampling,
        step_number: int,
        step_info: tuple[int, int],
        state: paths.SampleSet,
    ) -> None:
        """Retrain or freeze the model if that is due. OPS calls this.

        Parameters
        ----------
        sim : PathSampling
            The simulation.
        step_number : int
            Number of the next step.
        step_info : tuple of int
            Index of the step in this run, and the run's step count.
        state : SampleSet
            Active samples before the step.
        """
        if not self.selector.learning:
            return
        logbook = self.selector.logbook
        if self.freeze_after is not None and step_number > self.freeze_after:
            if retraining.is_stale(logbook):
                self.retrain()
            self.freeze()
            self._log_progress(
                f"Model {logbook.schedule.version} is frozen from step {step_number:,} on."
            )
        elif retraining.is_due(logbook):
            self.retrain()

    def after_step(
        self,
        sim: paths.PathSampling,
        step_number: int,
        step_info: tuple[int, int],
        state: paths.SampleSet,
        results: paths.MCStep,
        hook_state: object,
    ) -> None:
        """Record the step's shots in the logbook. OPS calls this.

        Parameters
        ----------
        sim : PathSampling
            The simulation.
        step_number : int
            Number of the finished step.
        step_info : tuple of int
            Index of the step in this run, and the run's step count.
        state : SampleSet
            Active samples.
        results : MCStep
            The finished step.
        hook_state : object
            Ignored.
        """
        selector = self.selector
        for details, outcomes, lengths in extract_shots(
            results, selector.states or (), sim.move_scheme.network
        ):
            evaluation = selector.evaluate_path(details.initial_trajectory)
            index = evaluation.ids.index(details.shooting_snapshot.__uuid__)
            predicted = evaluation.probabilities[index]
            shot = Shot(
                step=step_number,
                model_version=selector.logbook.schedule.version,
                model_frozen=not selector.learning,
                source_path=compute_path_id(details.initial_trajectory.__uuid__),
                outcomes=outcomes,
                lengths=lengths,
                predicted=predicted.tolist() if np.isfinite(predicted).all() else None,
                accepted=results.change.accepted,
                too_long=getattr(details, "rejection_reason", None) == "max_length",
            )
            selector.logbook.add_shot(shot, evaluation.x[index])
        if self._embedder:
            with defer_signals():
                self._embedder.save_new_bytes()

    def after_simulation(self, sim: paths.PathSampling, hook_state: object) -> None:
        """Retrain if the model is stale, and log a summary. OPS calls this.

        Parameters
        ----------
        sim : PathSampling
            The simulation.
        hook_state : object
            Ignored.
        """
        logbook = self.selector.logbook
        if self.selector.learning and retraining.is_stale(logbook):
            self.retrain()
        if self._embedder:
            with defer_signals():
                self._embedder.save_new_bytes()
                sim.storage.sync_all()
        self._log_progress("")
        if not logbook.shots and sim.step >= retraining.FIRST_INTERVAL:
            emit_warning(
                "No step was a two-way shot with fresh velocities, so nothing was learned: other "
                "outcomes are not committor data. Use GuidedShootingMoveScheme."
            )

    def _resume(self, campaign: Path) -> None:
        selector = self.selector
        if (store := find_logbook(campaign)) is None:
            return
        stored = GuidedRunState.from_store(store, selector.features.cvs)
        if stored.features.names != selector.features.names:
            raise IncompatibleDataError(
                f"{campaign} was guided with the features {stored.features.names[:4]}…, not "
                f"{selector.features.names[:4]}… Use the same features, or write to a new file."
            )
        selector.logbook = stored
        log_info(f"Resuming with the stored model and {len(stored):,} points.", show=self.progress)

    def _assign_state_names(self) -> None:
        logbook, names = self.selector.logbook, list(get_state_names(self.selector.states or ()))
        if logbook.state_names not in ([], names):
            raise IncompatibleDataError(
                f"The recorded shots have the states {logbook.state_names}, not {names}. Pass the "
                "selector those states in that order, or create a new selector."
            )
        logbook.state_names = names

    def _log_progress(self, message: str) -> None:
        shots = self.selector.logbook.shots
        if self.progress and len(shots) > self._n_reported + 1:
            summary = summarize_shots(shots[self._n_reported :])
            message = f"Up to step {shots[-1].step:,}, {summary} {message}"
            self._n_reported = len(shots)
        log_info(message.strip(), show=self.progress and bool(message))


def attach_logbook(
    selector: CommittorSelector, sampler: paths.PathSampling, campaign: Path
) -> bool:
    """Write the selector's logbook with the sampler's protocol. Return whether the file is new."""
    return selector.logbook.attach_file(
        campaign,
        sampler=str(sampler.__uuid__),
        options=getattr(sampler.move_scheme, "options", {}),
        selector={"width": selector.width, "floor": selector.floor},
    )


def _get_storage_path(storage: paths.Storage | None) -> Path | None:
    name = getattr(getattr(storage, "backend", storage), "filename", None)
    return None if name in (None, ":memory:") else Path(name)
