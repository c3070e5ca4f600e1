"""Execution of search trials by any number of workers that share a journal file."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from ops_committor_xai.models.committor.likelihood import compute_probabilities, compute_row_losses
from ops_committor_xai.models.committor.presets import NetworkPreset
from ops_committor_xai.models.committor.search_spaces import SEARCHES
from ops_committor_xai.models.networks import evaluate_network
from ops_committor_xai.utils.extras import import_optional

if TYPE_CHECKING:
    from optuna import Study, Trial
    from optuna.trial import BaseTrial, FrozenTrial

type _Dataset = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class SearchWorker:
    """The picklable state of a search. ``training`` and ``ranking`` are (inputs, counts)."""

    search: str
    max_width: int
    journal: str
    seed: int
    link: str
    training: _Dataset
    ranking: _Dataset

    @contextmanager
    def open_study(self, worker_index: int = 0) -> Iterator[Study]:
        """Open or create the Optuna study, and suppress Optuna's logging inside the block."""
        optuna = import_optional("optuna", extra="tuning")
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
                journal = optuna.storages.journal.JournalFileBackend(self.journal)
                study = optuna.create_study(
                    storage=optuna.storages.JournalStorage(journal),
                    study_name=f"{self.search}, seed {self.seed}",
                    pruner=optuna.pruners.MedianPruner(n_startup_trials=5, n_warmup_steps=10),
                    load_if_exists=True,
                )
                # A resumed search and each worker need distinct random streams.
                seed_sequence = np.random.SeedSequence([self.seed, worker_index, len(study.trials)])
                sampler = getattr(optuna.samplers, SEARCHES[self.search].sampler)
                study.sampler = sampler(seed=int(seed_sequence.generate_state(1)[0]))
                yield study
        finally:
            optuna.logging.set_verbosity(verbosity)

    def suggest_preset(self, trial: BaseTrial) -> NetworkPreset:
        """Return the preset of a new or finished trial."""
        return SEARCHES[self.search].suggest_preset(trial, self.max_width)

    def compute_loss(self, preset: NetworkPreset) -> float:
        """Train a network, and return its loss per shot on the ranking set."""
        return self._train_network(preset, None)[1]

    def _train_network(
        self, preset: NetworkPreset, after_epoch: Callable[[int, float], bool] | None
    ) -> tuple[float, float]:
        """Train a network, and return its loss per shot on the training and the ranking set."""
        z, counts = self.training
        n_outputs = 1 if counts.shape[1] == 2 else counts.shape[1]
        network = preset.build_network(z.shape[1], n_outputs, self.seed)
        ranking_loss = preset.fit_network(
            network,
            self.training,
            self.ranking,
            link=self.link,
            seed=self.seed,
            progress=False,
            after_epoch=after_epoch,
        )
        p = compute_probabilities(evaluate_network(network.eval(), z), self.link)
        return float(compute_row_losses(counts, p).sum() / counts.sum()), ranking_loss

    def run_trials(self, n_trials: int, deadline: float, worker_index: int = 0) -> Iterator[int]:
        """Run trials until ``n_trials`` have finished or ``deadline`` passes, yielding the count.

        A trial whose process was killed never finishes, so it is not counted.
        """
        with self.open_study(worker_index) as study:
            while (n_finished := len(get_finished_trials(study))) < n_trials:
                yield n_finished
                if time.time() > deadline and n_finished:
                    return
                study.optimize(lambda trial: self._evaluate_trial(trial, deadline), n_trials=1)

    def _evaluate_trial(self, trial: Trial, deadline: float) -> float:
        pruned_exception = import_optional("optuna", extra="tuning").TrialPruned

        def after_epoch(epoch: int, loss: float) -> bool:
            trial.report(loss, epoch)
            if trial.should_prune() or not math.isfinite(loss):
                raise pruned_exception
            return time.time() > deadline

        epochs = SEARCHES[self.search].trial_epochs
        training_loss, ranking_loss = self._train_network(
            replace(self.suggest_preset(trial), epochs=epochs, plateau=None), after_epoch
        )
        trial.set_user_attr("training_loss", training_loss)
        return ranking_loss


def get_finished_trials(study: Study) -> list[FrozenTrial]:
    """Return the trials that completed or were pruned."""
    trials = study.get_trials(deepcopy=False)
    return [trial for trial in trials if trial.state.name in ("COMPLETE", "PRUNED")]


def run_worker(
    search_worker: SearchWorker, n_trials: int, deadline: float, worker_index: int, n_threads: int
) -> None:
    """Run trials as worker ``worker_index``. This is the entry point of a worker subprocess."""
    torch.set_num_threads(n_threads)
    for _ in search_worker.run_trials(n_trials, deadline, worker_index):
        pass
