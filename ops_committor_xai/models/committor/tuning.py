"""Hyperparameter searches, and comparison of the coordinates learned with different seeds."""

from __future__ import annotations

import hashlib
import math
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from ops_committor_xai.cvs.features import FeaturesLike
from ops_committor_xai.cvs.volumes import StatesLike
from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.io.sources import SourceLike, load_data
from ops_committor_xai.models.committor.fitting import FitTask
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.models.committor.presets import NetworkPreset
from ops_committor_xai.models.committor.search_spaces import SEARCHES
from ops_committor_xai.models.committor.search_worker import (
    SearchWorker,
    get_finished_trials,
    run_worker,
)
from ops_committor_xai.models.committor.trainer import CommittorTrainer, select_rows_with_shots
from ops_committor_xai.models.model import ModelInput
from ops_committor_xai.models.scaling import Scaler
from ops_committor_xai.utils.atomic_files import require_writable
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import IncompatibleDataError, InsufficientDataError
from ops_committor_xai.utils.progress import create_progress_bar
from ops_committor_xai.utils.subprocess_worker import run_in_subprocess
from ops_committor_xai.utils.types import FilePath

_TUNED_PARAMETERS = ("hidden", "activation", "dropout", "l2", "learning_rate")


@dataclass(frozen=True, eq=False, repr=False)
class Tuning(DisplayMixin):
    """The result of `CommittorTuner.run`.

    Attributes
    ----------
    preset : NetworkPreset
        Best hyperparameters, which `CommittorTrainer` accepts as its preset.
    model : CommittorModel
        Model trained with ``preset``, and validated on shots that the search did not use.
    trials : DataFrame
        Hyperparameters of each trial, its ``loss`` on the ranking set, whether it was ``pruned``
        and, if it was not, its ``training_loss``.
    """

    preset: NetworkPreset
    model: CommittorModel
    trials: pd.DataFrame

    def _get_display_parts(self) -> list[str]:
        best = ", ".join(
            f"{name}={_round_for_display(getattr(self.preset, name))}" for name in _TUNED_PARAMETERS
        )
        return [f"Best of {len(self.trials)} trials: {best}", *repr(self.model).splitlines()]


@dataclass(frozen=True)
class CommittorTuner:
    """Optuna search for the network hyperparameters that best predict shot outcomes.

    Parameters
    ----------
    features : FeaturesLike, optional
        Inputs of the model. By default they are chosen from the topology and the campaign.
    search : {"review", "magnesium"}
        ``"review"`` optimizes the depth, widths and L2 penalties with a Gaussian process.
        ``"magnesium"`` samples the depth, widths, activation, dropout and learning rate at random.
    path : FilePath, optional
        Journal file of the trials. Repeating the call resumes the search, also after the process
        was killed, and calls on other machines with access to the file join it. Defaults to a
        temporary file.
    workers : int
        Number of processes that run trials.
    widest : int, optional
        Maximum layer width, if below the search's default of 5,000 or 256.
    link : {"tanh", "erfc"}
        Link function from q to the committor.
    seed : int
        Seed of the data split, the sampler and the training.
    progress : bool
        Whether to show progress bars.

    Raises
    ------
    ValueError
        If ``search`` is unknown, or ``workers`` or ``widest`` is too small.

    Examples
    --------
    >>> tuner = ocx.CommittorTuner(search="magnesium", path="trials.log")
    >>> model = tuner.run("run.shots", n_trials=50).model
    """

    features: FeaturesLike | None = None
    search: str = "review"
    path: FilePath | None = None
    workers: int = 1
    widest: int | None = None
    link: str = "tanh"
    seed: int = 0
    progress: bool = True

    def __post_init__(self) -> None:
        if self.search not in SEARCHES:
            raise ValueError(f"search={self.search!r} is unknown. Choose from {list(SEARCHES)}.")
        min_width = 100 if self.search == "review" else 32
        if self.workers < 1:
            raise ValueError(f"workers={self.workers} must be at least 1.")
        if self.widest and self.widest < min_width:
            raise ValueError(
                f"widest={self.widest} must be at least {min_width} for search={self.search!r}."
            )

    def run(
        self,
        source: SourceLike,
        states: StatesLike | None = None,
        trust: bool = False,
        *,
        n_trials: int = 150,
        timeout: float | None = None,
    ) -> Tuning:
        """Run the search, then train the best network.

        Parameters
        ----------
        source : SourceLike
            A file path, an OPS storage, `Shots`, `CommittorData`, or a list of them.
        states : StatesLike, optional
            OPS volumes or names of stored ones, with B last. Defaults to the states of ``source``.
        trust : bool
            Whether to execute code that is stored in an OPS file.
        n_trials : int
            Total number of trials, including those already in ``path``. Each additional worker
            may exceed it by one.
        timeout : float, optional
            Time limit of the search in seconds, checked after each epoch. It excludes the final
            training. By default there is no limit.

        Returns
        -------
        Tuning
            The best preset, its trained model and the table of trials.

        Raises
        ------
        InsufficientDataError
            If there are too few shots, or no trial completed.
        IncompatibleDataError
            If ``path`` contains a search on other shots, features or settings.
        ValueError
            If ``path`` is an existing file that is not a search journal.
        """
        deadline = time.time() + (math.inf if timeout is None else timeout)
        if self.path:
            require_writable(self.path)
        data = load_data(source, self.features, states, trust, self.progress)
        with tempfile.TemporaryDirectory() as temporary_directory:
            search_worker = self._create_worker(
                data, Path(self.path or Path(temporary_directory, "trials.log")).expanduser()
            )
            self._run_search(search_worker, n_trials, deadline)
            with search_worker.open_study() as study:
                finished_trials = get_finished_trials(study)
        table = pd.DataFrame(
            {"loss": trial.value, "pruned": trial.state.name == "PRUNED"}
            | {"training_loss": trial.user_attrs.get("training_loss", math.nan)}
            | {
                name: getattr(search_worker.suggest_preset(trial), name)
                for name in _TUNED_PARAMETERS
            }
            for trial in finished_trials
        ).rename_axis("trial")
        if not len(finished_trials) or table["pruned"].all():
            raise InsufficientDataError("No trial completed. Increase n_trials or timeout.")
        table = table.sort_values(["pruned", "loss"])
        finalists = table.index[~table["pruned"]][: SEARCHES[self.search].n_finalists]
        presets = [search_worker.suggest_preset(finished_trials[index]) for index in finalists]
        can_retrain = len(presets) > 1 and time.time() < deadline
        best_preset = min(presets, key=search_worker.compute_loss) if can_retrain else presets[0]
        trainer = CommittorTrainer(
            None, best_preset, link=self.link, seed=self.seed, progress=self.progress
        )
        return Tuning(best_preset, trainer.fit(data), table)

    def _create_worker(self, data: CommittorData, journal: Path) -> SearchWorker:
        search = SEARCHES[self.search]
        # A trainer with this seed holds out the same rows, so the search never uses the test set.
        generator = np.random.default_rng(self.seed)
        task = FitTask(data, select_rows_with_shots(data), self.link, generator, True, None, False)
        training, ranking = task.split(task.split_test_rows(search.base.split)[0], search.split)
        scaler = Scaler.fit(data.x[training], data.columns)
        datasets = [(scaler(data.x[rows]), data.counts[rows]) for rows in (training, ranking)]
        max_width = min(self.widest or search.max_width, search.max_width)
        search_worker = SearchWorker(
            self.search, max_width, str(journal), self.seed, self.link, *datasets[:2]
        )

        if journal.is_file() and journal.stat().st_size and not _is_journal(journal):
            raise ValueError(f"{journal} is not the journal of a search. Choose another path.")
        digest = hashlib.sha256(data.counts.astype(float).tobytes() + training.tobytes())
        digest.update(repr((data.names, max_width, self.link)).encode())
        with search_worker.open_study() as study:
            if study.user_attrs.get("data", digest.hexdigest()) != digest.hexdigest():
                raise IncompatibleDataError(
                    f"{journal} holds a search on other shots, features or settings, whose losses "
                    "are not comparable. Pass the original inputs, or choose another path."
                )
            study.set_user_attr("data", digest.hexdigest())
        return search_worker

    def _run_search(self, search_worker: SearchWorker, n_trials: int, deadline: float) -> None:
        n_threads = torch.get_num_threads()
        threads_per_worker = max(1, n_threads // self.workers)
        progress_bar = create_progress_bar(
            label="Searching", show=self.progress, total=n_trials, unit="trial"
        )
        with progress_bar, ThreadPoolExecutor(self.workers) as pool:
            futures = [
                pool.submit(
                    run_in_subprocess,
                    run_worker,
                    search_worker,
                    n_trials,
                    deadline,
                    worker_index,
                    threads_per_worker,
                    description="searching",
                )
                for worker_index in range(1, self.workers)
            ]
            torch.set_num_threads(threads_per_worker)
            try:
                for n_finished in search_worker.run_trials(n_trials, deadline):
                    progress_bar.update(n_finished - progress_bar.n)
            finally:
                torch.set_num_threads(n_threads)
            for future in futures:
                future.result()


def compare_seeds(models: Iterable[CommittorModel | Tuning], x: ModelInput) -> pd.DataFrame:
    """Compute the Pearson correlation between the q of each pair of models.

    Values above 0.99 indicate that the data determine the coordinate, independently of the seed
    and the architecture. With more than two states, the q of all states are pooled.

    Parameters
    ----------
    models : iterable of CommittorModel or Tuning
        Two or more models, trained or tuned with different seeds.
    x : ModelInput
        Frames or feature values on which to evaluate q.

    Returns
    -------
    DataFrame, shape (n_models, n_models)
        Correlation matrix, indexed by position in ``models``.

    Raises
    ------
    ValueError
        If there are fewer than two models.
    """
    committor_models = [model.model if isinstance(model, Tuning) else model for model in models]
    if len(committor_models) < 2:
        raise ValueError(
            f"models must contain at least 2 models to compare, got {len(committor_models)}."
        )
    return pd.DataFrame({i: model.q(x).ravel() for i, model in enumerate(committor_models)}).corr()


def _is_journal(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(10) == b'{"op_code"'


def _round_for_display(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_round_for_display, value))
    return float(f"{value:.2g}") if isinstance(value, float) else value
