"""The sections of the report on a committor model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import pandas as pd

from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.explain.explainer import Explainer
from ops_committor_xai.models.committor.learning_curve import compute_learning_curve
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.models.committor.trainer import CommittorTrainer
from ops_committor_xai.models.committor.validation import Validation
from ops_committor_xai.plotting import explanations as explanation_plots
from ops_committor_xai.plotting import validation as validation_plots
from ops_committor_xai.plotting.molecule_view import MoleculeView
from ops_committor_xai.plotting.venn import plot_consensus
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.progress import create_progress_bar
from ops_committor_xai.utils.text_formatting import format_list
from ops_committor_xai.workflows.reports.methods import RANKING_METHOD, describe_attribution_methods
from ops_committor_xai.workflows.reports.page import Code, Section
from ops_committor_xai.workflows.reports.report import Report

_MAX_LISTED_FEATURES = 10
_MIN_FEATURES_FOR_CONSENSUS = 5
_PRESET_DESCRIPTIONS = {
    "default": "a linear model and, if the data supported one, a neural network, with Gaussian "
    "priors that maximize the marginal likelihood [@evidence]",
    "linear": "a linear model whose Gaussian priors maximize the marginal likelihood [@evidence]",
    "review": "the neural network of Mori et al. [@review]",
    "magnesium": "the neural network of Neumann and Schwierz [@magnesium]",
}


def add_committor_sections(
    report: Report,
    data: CommittorData,
    trainer: CommittorTrainer,
    validation: Validation | None,
    explainer: Explainer,
    ranking: pd.DataFrame,
) -> None:
    """Add the sections for which there are enough data, and a note for each of the others."""
    builders: dict[str, Callable[[], Iterable[Section]]] = {}
    if validation is not None:
        builders["validation"] = lambda: _iter_prediction_sections(validation)
    if not ranking.empty:
        builders["explanation"] = lambda: _iter_explanation_sections(explainer, ranking)
        if len(ranking) > 1:
            builders["test of the ranking"] = lambda: [_build_faithfulness_section(explainer)]
        builders["formula"] = lambda: [_build_formula_section(explainer)]
    builders["learning curve"] = lambda: [_build_learning_curve_section(data, trainer, validation)]

    for name, build in create_progress_bar(builders.items(), label="Report", show=trainer.progress):
        try:
            report.sections.extend(build())
        except InsufficientDataError as error:
            report.notes.append(f"The {name} is omitted. {error}")
    report.appendix.append(_build_statistics_section(data, validation))


def add_view_section(report: Report, view: MoleculeView) -> None:
    """Open the report with the 3-D view, and attach its structure files."""
    writers = view.create_file_writers()
    report.attachments |= writers
    section = Section(
        "The molecule",
        f"Drag to rotate, and scroll to zoom. {view.caption}",
        view,
        None
        if view.table["is_transition_state"].any()
        else "No shooting point has |q| < 0.2, so no transition state is shown.",
        f"The structures are in {', '.join(sorted(writers))}. The B-factors are the importances.",
    )
    report.sections.insert(0, section)


def describe_training(model: CommittorModel, data: CommittorData) -> list[str]:
    """Describe the data, the model and its validation for the methods paragraph."""
    link = "p = erfc(−q) / 2" if model.link == "erfc" else "p = (1 + tanh q) / 2"
    if len(model.state_names) > 2:
        link = "a softmax over the states"
    sentences = [
        f"The committor of the states {', '.join(model.state_names)} was modeled as {link}, and "
        f"fitted to the outcomes of {data.n_shots:,} shots from {len(data):,} configurations by "
        "their likelihood [@likelihood].",
        f"From {len(data.names):,} features, q was computed by "
        f"{_PRESET_DESCRIPTIONS.get(model.preset, 'a neural network')}.",
    ]
    if (validation := model.validation) is not None:
        sentences.append(
            f"On held-out blocks of configurations, its log loss per shot was {validation.loss}, "
            f"against {validation.constant_loss:.3f} for a constant."
        )
    return sentences


def _iter_prediction_sections(validation: Validation) -> Iterator[Section]:
    """Yield observed p_B against q, and the histogram test if there are enough shots."""
    yield Section(
        "The committor against q",
        f"The fraction of shots that ended in {validation.state_names[-1]}, against the q "
        "predicted by a fit that had not seen them. For a good coordinate they follow the curve.",
        validation_plots.plot_sigmoid(validation),
        validation_plots.plot_calibration(validation),
    )
    if validation.histogram is not None:
        yield Section(
            "The histogram test",
            "Configurations with q near 0 should all be transition states, so that their observed "
            f"committors differ by shot noise alone. {validation.histogram}",
            validation_plots.plot_histogram_test(validation),
            method=f"The histogram test [@histogram] used {validation.histogram.n_configurations} "
            "configurations with |q| < 0.2.",
        )


def _iter_explanation_sections(explainer: Explainer, ranking: pd.DataFrame) -> Iterator[Section]:
    """Yield the ranking, its dependence on the region, and the agreement between methods."""
    yield Section(
        "Feature importance",
        "The mean absolute Shapley value of each feature, in units of q. Dihedrals about one bond "
        "are ranked together. So are strongly correlated features, which the shots cannot "
        "distinguish: any of them would predict as well as the feature that is named.",
        explanation_plots.plot_ranking(ranking),
        format_ranking(ranking),
        method=RANKING_METHOD,
    )
    yield Section(
        "The shots on the leading features",
        "If these features determine the outcome, the model's line separates the colors.",
        explanation_plots.plot_plane(explainer.plane()),
    )
    if len(ranking) > 1:
        yield Section(
            "Near the states and at the barrier",
            "The most important feature can change along the reaction.",
            explanation_plots.plot_regions(explainer.by_region()),
        )
    if len(ranking) >= _MIN_FEATURES_FOR_CONSENSUS:
        consensus = explainer.consensus()
        yield Section(
            "Agreement between methods",
            "Each method selects the features whose mean attribution is an outlier. "
            f"Selected by all: {_format_names(consensus.common) or 'none'}.",
            plot_consensus(consensus),
            method=describe_attribution_methods(explainer.methods),
        )


def _build_faithfulness_section(explainer: Explainer) -> Section:
    """Show how much of the model's gain the leading features retain without the others."""
    faithfulness = explainer.faithfulness()
    sizes, sufficient_size = faithfulness.table.index, faithfulness.find_sufficient_size()
    if sufficient_size < sizes[-1]:
        result = f"The first {sufficient_size} retain at least 95% of the gain over a constant."
    else:
        result = f"Even the first {sizes[-2]} retain less than 95% of the gain over a constant."
    return Section(
        "How many features are needed",
        f"Models retrained on the leading features alone, and tested on held-out shots. {result}",
        explanation_plots.plot_faithfulness(faithfulness),
        method="The ranking was tested by retraining on the leading features alone.",
    )


def _build_formula_section(explainer: Explainer) -> Section:
    """Show the model as a short formula."""
    distillation = explainer.distill()
    best = distillation.best
    retained_fraction = distillation.table["kept"][best.n_terms]
    return Section(
        "The coordinate as a formula",
        f"On held-out shots, this formula retains {retained_fraction:.0%} of the model's gain over "
        "a constant.",
        Code(best.text),
        explanation_plots.plot_trade_off(distillation),
        method=f"A {best.n_terms}-term formula was fitted to the model's q.",
    )


def _build_learning_curve_section(
    data: CommittorData, trainer: CommittorTrainer, validation: Validation | None
) -> Section:
    """Show whether more shots or better features would help."""
    curve = compute_learning_curve(data, trainer, validation)
    return Section("Learning curve", curve.advice, validation_plots.plot_learning_curve(curve))


def _build_statistics_section(data: CommittorData, validation: Validation | None) -> Section:
    """Tabulate the data set's size and the validation metrics."""
    rows = {
        "Configurations": f"{len(data):,}",
        "Blocks of correlated configurations": f"{len(set(data.blocks)):,}",
        "Features": f"{len(data.names):,}",
        **{
            f"Shots that ended in {name}": f"{total:,.0f}"
            for name, total in zip(data.state_names, data.counts.sum(axis=0), strict=True)
        },
        "Shots that ended in no state": f"{data.uncommitted.sum():,}",
    }
    if data.state_samples is not None:
        rows["Frames inside the states"] = f"{len(data.state_samples):,}"
    if validation is not None:
        floor = validation.noise_floor
        rows |= {
            "Held-out log loss per shot": str(validation.loss),
            "Loss of a constant": f"{validation.constant_loss:.3f}",
            "Loss of the exact committor, estimated": "unknown"
            if floor is None
            else f"{floor:.3f}",
            "Error in the committor, without shot noise": str(validation.error or "unknown"),
            "The same, near the barrier": str(validation.barrier_error or "unknown"),
            "Calibration error": f"{validation.calibration_error:.3f}",
        }
    return Section("Statistics", pd.DataFrame(rows.items(), columns=["", "value"]))


def format_ranking(ranking: pd.DataFrame) -> pd.DataFrame:
    """Format the leading rows of ``ranking`` for the page."""
    leading = ranking.head(_MAX_LISTED_FEATURES)
    table = leading[["importance", "error"]].map("{:.3f}".format)
    table["fraction"] = leading["share"].map("{:.0%}".format)
    if leading["stand_ins"].map(bool).any():
        table["correlated features"] = leading["stand_ins"].map(_format_names)
    return table


def _format_names(names: tuple[str, ...]) -> str:
    return format_list(names, 6, "; ")  # Names of symmetry functions contain commas.
