"""The report's sections on each pair of more than two states."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Protocol

import pandas as pd

from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.explain.explainer import Explainer
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.plotting.explanations import plot_plane, plot_ranking
from ops_committor_xai.plotting.validation import plot_sigmoid
from ops_committor_xai.workflows.reports.committor import format_ranking
from ops_committor_xai.workflows.reports.page import Part, format_file_stem
from ops_committor_xai.workflows.reports.report import Report

_METHOD = "For each pair of states, a two-state model was fitted to the shots that ended in either."


class PairAnalysis(Protocol):
    """The parts of a two-state `Analysis` that its section shows."""

    @property
    def data(self) -> CommittorData: ...
    @property
    def model(self) -> CommittorModel: ...
    @property
    def explainer(self) -> Explainer: ...
    @property
    def ranking(self) -> pd.DataFrame: ...
    @property
    def finding(self) -> str: ...
    @property
    def verdict(self) -> str: ...
    @property
    def grade(self) -> str: ...


def add_pair_sections(
    report: Report, state_names: Sequence[str], analyses: Mapping[tuple[str, str], PairAnalysis]
) -> None:
    """Add a section, a summary entry and a model file for each pair, or else a note."""
    report.summary["pairs"] = entries = []
    for number, (first, second) in enumerate(combinations(state_names, 2), 1):
        title = f"{first} against {second}"
        if (analysis := analyses.get((first, second))) is None:
            report.notes.append(f"{title} is omitted, because too few shots ended in each of them.")
            continue
        file_name = f"{format_file_stem('pair', number, f'{first} {second}')}.ocx"
        report.attachments[file_name] = analysis.model.save
        entries.append(
            {
                "states": [first, second],
                "model": file_name,
                "n_shots": analysis.data.n_shots,
                "finding": analysis.finding,
                "verdict": analysis.verdict,
                "grade": analysis.grade,
                "ranking": list(analysis.ranking.index),
            }
        )
        report.add_section(
            title,
            analysis.finding,
            f"This model, saved as {file_name}, is fitted to the {analysis.data.n_shots:,} shots "
            f"that ended in {first} or {second}. {analysis.verdict}",
            *_build_figures(analysis),
            method=_METHOD,
        )


def _build_figures(analysis: PairAnalysis) -> list[Part]:
    if analysis.ranking.empty:
        return []
    validation = analysis.model.validation
    return [
        plot_ranking(analysis.ranking),
        format_ranking(analysis.ranking),
        plot_plane(analysis.explainer.plane()),
        None if validation is None else plot_sigmoid(validation),
    ]
