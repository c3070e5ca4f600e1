"""The report on which residues, or other features, distinguish the classes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd

from ops_committor_xai.explain.consensus import consensus
from ops_committor_xai.explain.explainer import Explainer
from ops_committor_xai.explain.residue_maps import ResidueMaps, residue_maps
from ops_committor_xai.explain.residue_table import OTHER, residue_table
from ops_committor_xai.io.sources import SourceLike
from ops_committor_xai.io.trajectories import Trajectories
from ops_committor_xai.models.classifier.model import ClassifierModel
from ops_committor_xai.plotting import classifier as plots
from ops_committor_xai.plotting.explanations import plot_ranking
from ops_committor_xai.plotting.venn import plot_consensus
from ops_committor_xai.utils.types import FilePath
from ops_committor_xai.workflows.reports.methods import RANKING_METHOD, describe_attribution_methods
from ops_committor_xai.workflows.reports.page import Section
from ops_committor_xai.workflows.reports.report import Report, prepare_output_directory

_MAX_LISTED_FEATURES = 10


def write_classifier_report(
    output_directory: FilePath,
    model: ClassifierModel,
    trajectories: SourceLike | Trajectories,
    *,
    residues: pd.DataFrame | None = None,
    comparison: pd.DataFrame | None = None,
    seed: int | None = 0,
    progress: bool = True,
) -> Path:
    """Write ``report.html``, ``summary.json``, ``model.ocx`` and ``importance.pdb``.

    Parameters
    ----------
    output_directory : FilePath
        Created if it does not exist. An earlier result of this function is replaced.
    model : ClassifierModel
        The trained classifier.
    trajectories : SourceLike or Trajectories
        The trajectories that ``model`` was trained on.
    residues : DataFrame, optional
        The result of `residue_table`. By default the regions are the first frame's helices.
    comparison : DataFrame, optional
        The result of `ClassifierTrainer.compare`, which adds a section.
    seed : int, optional
        Random seed of the explanations.
    progress : bool
        Whether to show progress bars.

    Returns
    -------
    Path
        The path of ``report.html``.

    Raises
    ------
    FileExistsError
        If ``output_directory`` holds another kind of result.
    PermissionError
        If ``output_directory`` or one of the report's files is read-only.

    Examples
    --------
    >>> trainer = ocx.ClassifierTrainer()
    >>> data, labels = trainer.read("run.xtc", "labels.csv", top="protein.pdb")
    >>> ocx.write_classifier_report("results", trainer.fit(data, labels), data)
    """
    directory = prepare_output_directory(output_directory, "classify")
    data = model.read(trajectories)
    report = build_classifier_report(model, data, residues, comparison, seed, progress)
    return report.write(directory)


def build_classifier_report(
    model: ClassifierModel,
    data: Trajectories,
    residues: pd.DataFrame | None,
    comparison: pd.DataFrame | None,
    seed: int | None,
    progress: bool,
) -> Report:
    """Assemble the report, with the ``importance.pdb`` that it refers to."""
    evaluation = model.evaluation
    report = Report(
        "What distinguishes the states",
        model,
        "None of the features distinguishes these classes.",
        evaluation.verdict,
        summary={
            "n_frames": len(data),
            "classes": list(model.state_names),
            "held_out_mcc": evaluation.mcc,
            "held_out_f1": evaluation.table["f1"].iloc[-2],
            "ranking": [],
        },
        sections=[_build_score_section(model)],
        command="classify",
        methods=[
            f"A classifier ({model.architecture}, class balancing: {model.balance}) was trained "
            f"on {len(model.columns):,} features to distinguish {len(model.state_names)} classes "
            f"in {len(data):,} frames. On held-out blocks of frames, its Matthews correlation was "
            f"{evaluation.mcc:.3f}."
        ],
    )
    if not evaluation.has_signal:
        return report

    create_explainer = partial(Explainer, seed=seed, progress=progress)
    explainer = create_explainer(model, data)
    ranking = explainer.ranking(by="group")
    report.summary["ranking"] = list(ranking.index)
    report.methods.append(RANKING_METHOD)
    report.finding = f"The classes are distinguished most by {', '.join(ranking.index[:3])}."
    maps = _map_onto_structure(report, explainer, data, residues)
    if maps is not None and (region := maps.regions.index[0]) != OTHER:
        report.finding += f" {region} holds {maps.regions['share'].iloc[0]:.0%} of the importance."
    report.sections = [
        *_build_importance_sections(ranking, maps),
        *report.sections,
        _build_reliability_section(explainer, maps),
    ]
    if comparison is not None:
        report.sections += _build_comparison_sections(comparison, data, create_explainer)
    return report


def _map_onto_structure(
    report: Report, explainer: Explainer, data: Trajectories, residues: pd.DataFrame | None
) -> ResidueMaps | None:
    """Attach the PDB file if the features have atoms, and return maps if they have residues."""
    columns = explainer.model.columns
    if data.has_frames and any(column.atoms for column in columns):
        frame = data.frames([0])
        report.attachments["importance.pdb"] = lambda path: explainer.write_pdb(
            path, frame, per="residue"
        )
        residues = residue_table(frame) if residues is None else residues
    if residues is None or not residues.index.isin([column.group for column in columns]).any():
        return None
    return residue_maps(explainer, residues)


def _build_importance_sections(ranking: pd.DataFrame, maps: ResidueMaps | None) -> list[Section]:
    if maps is None:
        return [Section("The leading features", plot_ranking(ranking))]
    generic_numbers = maps.residues["bw"]
    numbered_names = {name: f"{name} ({bw})" for name, bw in generic_numbers.items() if bw}
    relevant = maps.relevant().groupby("class", sort=False).head(_MAX_LISTED_FEATURES)
    leading = Section(
        "The leading residues",
        "SHAP values of the classes' outputs, with every class counting equally. The same values "
        "are the B-factors of importance.pdb. In PyMOL, `spectrum b` shows them.",
        plot_ranking(ranking.rename(index=numbered_names)),
        *(
            ("The totals of each helix or domain:", maps.regions.head(20))
            if len(maps.regions) > 1
            else ()
        ),
    )
    maps_section = Section(
        "Residue maps",
        "Each line is the mean attribution to one class, over that class's frames.",
        *(plots.plot_residue_map(maps, method) for method in maps.table["method"].unique()),
        "A residue is relevant if its mean lies 1.5 interquartile ranges outside the quartiles. "
        f"These are the first {_MAX_LISTED_FEATURES} of each class, by SHAP.",
        relevant if numbered_names else relevant.drop(columns="bw"),
    )
    return [leading, maps_section]


def _build_score_section(model: ClassifierModel) -> Section:
    return Section(
        "Held-out scores",
        f"Model: {model.architecture}. Class balancing method: {model.balance}.",
        model.evaluation.table,
        plots.plot_confusion(model.evaluation),
        plots.plot_roc(model.evaluation),
    )


def _build_reliability_section(explainer: Explainer, maps: ResidueMaps | None) -> Section:
    return Section(
        "Reliability of the explanations",
        "Robustness is the cosine between a frame's explanations with and without noise. "
        "Stability is the cosine between repeats with another seed and background.",
        explainer.reliability(),
        "The features that each method finds relevant:",
        plot_consensus(explainer.consensus(by="group") if maps is None else maps.consensus()),
        method=describe_attribution_methods(explainer.methods),
    )


def _build_comparison_sections(
    table: pd.DataFrame, data: Trajectories, create_explainer: Callable[..., Explainer]
) -> list[Section]:
    best_models = table.loc[table.index[0][0]].nlargest(3, "mcc")["model"]
    explainers = {method: create_explainer(model, data) for method, model in best_models.items()}
    overlap = consensus(explainers, by="group") if len(explainers) > 1 else None
    sections = [
        Section(
            "Other balancing methods and models",
            "All on the same held-out frames. The best of many scores is biased upward.",
            plots.plot_remedies(table),
            plots.plot_classifier_scores(table),
            table.drop(columns="model"),
            overlap and "The features that the best balancing methods find relevant, by SHAP:",
            overlap and plot_consensus(overlap),
        )
    ]
    for model in table["model"].groupby("architecture").first():
        if model.forest is not None:
            sections.append(_build_tree_section(model, data, create_explainer))
    return sections


def _build_tree_section(
    model: ClassifierModel, data: Trajectories, create_explainer: Callable[..., Explainer]
) -> Section:
    evaluation = model.evaluation
    labels = model.classes[evaluation.truth]
    explainer = create_explainer(
        model, data.x[evaluation.rows], labels=labels, blocks=evaluation.blocks
    )
    table = (
        model.impurity_importance()
        .head(_MAX_LISTED_FEATURES)
        .to_frame()
        .query("impurity > 0")
        .copy()
    )
    for name in model.state_names:
        relevance = explainer.relevance(by="group", state=name, max_rows=200)
        table[f"permutation, {name}"] = relevance["relevance"]
    return Section(
        f"Feature importance in the {model.architecture}",
        "The fraction of the impurity decrease, and the increase in each class's held-out loss "
        "when one feature is permuted, relative to the largest increase.",
        table,
    )
