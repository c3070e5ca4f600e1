"""The main workflow in one call: from shots to a model, its explanation and the report."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import mdtraj as md
import pandas as pd
from openpathsampling.engines import DynamicsEngine

from ops_committor_xai.cvs.features import FeaturesLike
from ops_committor_xai.cvs.volumes import StatesLike
from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.explain.explainer import Explainer
from ops_committor_xai.explain.headline import Headline
from ops_committor_xai.frames.frames import FramesLike
from ops_committor_xai.io.source_types import Source, SourceOptions
from ops_committor_xai.io.sources import SourceLike, load_data, read_shots, resolve_sources
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.models.committor.presets import NetworkPreset
from ops_committor_xai.models.committor.trainer import CommittorTrainer, fit_with_folds
from ops_committor_xai.models.cv import ModelCV
from ops_committor_xai.plotting.molecule_view import MoleculeView
from ops_committor_xai.utils.commands import complete_advice
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError, UnsupportedSourceError
from ops_committor_xai.utils.executors import ExecutorLike
from ops_committor_xai.utils.types import FilePath
from ops_committor_xai.workflows.relaxation import (
    MAX_AUTOMATIC_SECONDS,
    RelaxationComparison,
    compare_with_relaxation,
)
from ops_committor_xai.workflows.reports.committor import (
    add_committor_sections,
    add_view_section,
    describe_training,
)
from ops_committor_xai.workflows.reports.page import Section
from ops_committor_xai.workflows.reports.provenance import list_source_files
from ops_committor_xai.workflows.reports.relaxation import add_relaxation_section
from ops_committor_xai.workflows.reports.report import Report, prepare_output_directory
from ops_committor_xai.workflows.reports.state_pairs import add_pair_sections
from ops_committor_xai.workflows.viewing.building import build_molecule_view
from ops_committor_xai.workflows.viewing.scenes import select_scenes

_DEFAULT_TITLE = "What determines the reaction"


@dataclass(frozen=True, eq=False, repr=False)
class Analysis(DisplayMixin):
    """A committor model with its data and its explanation, as returned by `analyze`.

    Attributes
    ----------
    data : CommittorData
        The features and outcome counts that the model was trained on.
    model : CommittorModel
        The trained model, with its held-out validation.
    explainer : Explainer
        Explains ``model`` on ``data``.
    ranking : DataFrame
        The result of `Explainer.ranking`. It is empty if the features carry no signal.
    trainer : CommittorTrainer
        The trainer that fitted ``model``.
    relaxation : RelaxationComparison or None
        The relaxation ``model`` and the ``verdict`` of its comparison with this one, if the shots
        have an engine that supports it.
    advice : str
        The next step, which ends the `verdict`. It may be empty.
    shots : Shots or None
        The shots with their configurations, unless a source is a table.
    sources : sequence
        The inputs, which the report lists and reads a transition path from.
    """

    data: CommittorData
    model: CommittorModel
    explainer: Explainer
    ranking: pd.DataFrame
    trainer: CommittorTrainer
    relaxation: RelaxationComparison | None = None
    advice: str = ""
    shots: Shots | None = None
    sources: Sequence[Source] = ()

    @cached_property
    def headline(self) -> Headline:
        """The features whose lead survives resampling, and whether the ranking has converged."""
        return Headline() if self.ranking.empty else self.explainer.headline()

    @property
    def finding(self) -> str:
        """The features of `headline`, in a few sentences."""
        *other_states, last_state = self.model.state_names
        question = (
            f"whether a shot ends in {last_state} rather than {other_states[0]}"
            if len(other_states) == 1
            else f"which of {_join_with_and(self.model.state_names)} a shot ends in"
        )
        if self.ranking.empty:
            return f"These shots and features do not show what determines {question}."
        if not self.headline.features:
            return (
                f"These shots do not yet show which feature determines {question}. {self.headline}"
            )
        named = self.ranking.loc[list(self.headline.features)]
        percentages = [f"{fraction:.0%}" for fraction in named["share"]]
        sentence = (
            f"{_join_with_and(list(named.index))} {'does' if len(named) == 1 else 'do'} most to "
            f"determine {question}, with {_join_with_and(percentages)} of the attribution."
        )
        if correlated := list(_get_correlated_features(named)):
            sentence += (
                f" Features strongly correlated with {_join_with_and(correlated)} would predict "
                "as well."
            )
        return f"{sentence} {self.headline}"

    @property
    def grade(self) -> str:
        """The grade of the model's validation, or ``untested`` if it has none."""
        return self.model.validation.grade if self.model.validation else "untested"

    @property
    def verdict(self) -> str:
        """How reliable the finding is, according to the held-out shots, and what to do next."""
        text = "Do not rely on this yet: too few independent shots could be held out to test it."
        if self.model.validation is not None:
            text = self.model.validation.verdict
        return complete_advice(f"{text} {self.advice}".rstrip())

    @cached_property
    def pairs(self) -> dict[tuple[str, str], Analysis]:
        """With more than two states, the two-state analysis of each pair that has enough shots.

        Each is fitted on first use, to the shots that ended in either state of its pair.
        """
        analyses = {}
        names = self.model.state_names
        for pair in combinations(names, 2) if len(names) > 2 else ():
            with suppress(InsufficientDataError):
                analyses[pair] = _fit_and_explain(self.trainer, self.data.select_states(pair))
        return analyses

    def to_cvs(self, name: str) -> list[ModelCV]:
        """Wrap q as OPS collective variables, with a scalar one for each of `pairs`.

        Parameters
        ----------
        name : str
            The name of the model's CV. That of the pair (A, B) is ``<name>_A_to_B``.

        Returns
        -------
        list of ModelCV
            The model's CV, then those of the pairs.
        """
        models = {f"{name}_{a}_to_{b}": pair.model for (a, b), pair in self.pairs.items()}
        return [model.to_cv(key) for key, model in ({name: self.model} | models).items()]

    def build_view(self, path: FramesLike | None = None) -> MoleculeView:
        """Build the 3-D view of the transition states and of a path, which a notebook displays.

        Parameters
        ----------
        path : FramesLike, optional
            The frames to play. By default, the campaign's transition path of median length, or
            without a campaign, the shooting points in order of q.

        Returns
        -------
        MoleculeView
            The structures, colored by importance, with the leading features and the waters.

        Raises
        ------
        UnsupportedSourceError
            If the shots have no molecular topology, or the features cannot be computed on frames.
        InsufficientDataError
            If the features carry no signal.
        """
        shots = self.shots
        if shots is None or not isinstance(shots.topology, md.Topology) or not self.model.features:
            raise UnsupportedSourceError(
                "A 3-D view requires shots with a molecular topology, and features that are "
                "computed from their frames. Analyze an OPS file or a shot file of a molecule."
            )
        if self.ranking.empty:
            raise InsufficientDataError(
                "The model predicts held-out shots no better than a constant, so it has no "
                "transition states to show. Collect more shots, or try other features."
            )
        scenes = select_scenes(self.model, self.data, shots.frames, self.sources, path)
        return build_molecule_view(self.explainer, self.ranking, scenes)

    def build_report(self, title: str = _DEFAULT_TITLE) -> Report:
        """Assemble the report without writing it.

        Parameters
        ----------
        title : str
            Heading of the page.

        Returns
        -------
        Report
            The page's ``sections`` and the ``summary``, which can be extended before its ``write``.
        """
        validation = self.model.validation
        summary = {
            "n_shots": self.data.n_shots,
            "n_configurations": len(self.data),
            "n_uncommitted": self.data.uncommitted.sum(),
            "states": self.model.state_names,
            "held_out_loss": validation and validation.loss.value,
            "grade": self.grade,
            "validation": validation and validation.to_series().to_dict(),
            "ranking": list(self.ranking.index),
            "headline": self.headline.features,
            "ranking_converged": self.headline.is_converged,
            "importance": self.ranking["importance"].to_dict(),
            "stand_ins": _get_correlated_features(self.ranking),
            "notes": self.model.notes,
        }
        report = Report(title, self.model, self.finding, self.verdict, summary)
        report.inputs = list_source_files(self.sources)
        report.dynamics = None if self.shots is None else self.shots.dynamics
        report.methods = describe_training(self.model, self.data)
        add_committor_sections(
            report, self.data, self.trainer, validation, self.explainer, self.ranking
        )
        with suppress(InsufficientDataError, UnsupportedSourceError):
            add_view_section(report, self.build_view())
        if len(self.model.state_names) > 2:
            add_pair_sections(report, self.model.state_names, self.pairs)
        if self.relaxation is not None:
            add_relaxation_section(report, self.relaxation)
        return report

    def write(
        self,
        output_directory: FilePath,
        *,
        title: str = _DEFAULT_TITLE,
        sections: Iterable[Section] = (),
        summary: dict[str, Any] | None = None,
    ) -> Path:
        """Write ``report.html``, ``summary.json``, ``model.ocx``, the figures and the structures.

        Parameters
        ----------
        output_directory : FilePath
            Created if it does not exist. Files of an earlier report are replaced.
        title : str
            Heading of the page.
        sections : iterable of Section
            Additional sections for the page.
        summary : dict, optional
            Additional entries for ``summary.json``.

        Returns
        -------
        Path
            The path of ``report.html``.

        Raises
        ------
        PermissionError
            If ``output_directory`` or one of its files is read-only.
        """
        prepare_output_directory(output_directory)
        report = self.build_report(title)
        report.sections += sections
        report.summary |= summary or {}
        return report.write(output_directory)

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        leading = self.ranking.head(5)[["importance", "error", "share"]]
        verdicts = [self.verdict, *([self.relaxation.verdict] if self.relaxation else [])]
        return [self.finding, *verdicts, *([] if leading.empty else [leading])]


def analyze(
    source: SourceLike,
    features: FeaturesLike | None = None,
    states: StatesLike | None = None,
    trust: bool = False,
    *,
    preset: str | NetworkPreset = "default",
    relaxation: bool | None = None,
    engine: DynamicsEngine | None = None,
    executor: ExecutorLike | None = None,
    cache: FilePath | None = None,
    seed: int | None = 0,
    progress: bool = True,
) -> Analysis:
    """Learn the committor from ``source``, validate it and rank the features.

    Parameters
    ----------
    source : SourceLike
        OPS campaigns, shot files, tables, `Shots` or `CommittorData`, or a list of them.
    features : FeaturesLike, optional
        CVs, or names of stored CVs or table columns. By default they are chosen from the topology
        and the campaign, or are all columns of a table.
    states : StatesLike, optional
        OPS volumes, or names of stored ones. By default the campaign's states.
    trust : bool
        Whether code stored in an OPS file may run.
    preset : str or NetworkPreset
        The structural model's type, as in `CommittorTrainer`. ``"relaxation"`` stands for the
        default with ``relaxation=True``.
    relaxation : bool, optional
        Whether to fit a relaxation model too, and compare the two. By default it is fitted if its
        dynamics take under a minute.
    engine : DynamicsEngine, optional
        The engine of the relaxations. By default, that of ``source``.
    executor : Executor, Dask Client or int, optional
        Runs the relaxations. An integer starts that many processes.
    cache : path, optional
        File that keeps finished relaxations for a repeated or interrupted call.
    seed : int, optional
        Random seed of training and explanation.
    progress : bool
        Whether to show progress bars and informational messages.

    Returns
    -------
    Analysis
        The model and its explanation. `Analysis.write` writes the report.

    Raises
    ------
    InsufficientDataError
        If there are too few shots to fit a model, or all have the same outcome.

    Examples
    --------
    >>> analysis = ocx.analyze(["tps.nc", "tps.shots"])
    >>> print(analysis.finding)
    >>> analysis.write("results")
    """
    if preset == "graph":
        raise ValueError(
            'preset="graph" has no features to rank. Fit it with CommittorTrainer, and explain it '
            "with Explainer.attribute_atoms."
        )
    if preset == "relaxation":
        preset, relaxation = "default", True
    trainer = CommittorTrainer(preset=preset, seed=seed, progress=progress)
    sources = resolve_sources(source, SourceOptions(states, trust, progress=progress))
    shots = read_shots(sources) if relaxation or all(item.has_shots for item in sources) else None
    data = load_data(sources if shots is None else shots, features, progress=progress)
    analysis = _fit_and_explain(trainer, data)
    comparison = None
    if shots is not None and relaxation is not False:
        comparison = compare_with_relaxation(
            shots,
            analysis.model,
            features,
            max_seconds=math.inf if relaxation else MAX_AUTOMATIC_SECONDS,
            engine=engine,
            executor=executor,
            cache=cache,
            seed=seed,
            progress=progress,
        )
    return replace(analysis, relaxation=comparison, shots=shots, sources=sources)


def _fit_and_explain(trainer: CommittorTrainer, data: CommittorData) -> Analysis:
    model, folds = fit_with_folds(trainer, data)
    explainer = Explainer(model, data, seed=trainer.seed, progress=trainer.progress)
    explainer.folds = folds
    if model.validation is None or model.validation.has_signal:
        ranking = explainer.ranking()
    else:
        ranking = pd.DataFrame(columns=["importance", "error", "share", "stand_ins"])
    return Analysis(data, model, explainer, ranking, trainer)


def _get_correlated_features(ranking: pd.DataFrame) -> dict[str, tuple[str, ...]]:
    return {
        str(name): correlated for name, correlated in ranking["stand_ins"].items() if correlated
    }


def _join_with_and(words: Sequence[str]) -> str:
    # The names of symmetry functions contain commas.
    has_commas = any("," in word for word in words)
    separator, last_separator = ("; ", "; and ") if has_commas else (", ", " and ")
    return last_separator.join(filter(None, [separator.join(words[:-1]), words[-1]]))
