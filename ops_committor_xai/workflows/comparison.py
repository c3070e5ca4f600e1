"""The pipeline of ``committor-xai compare``: from the shots of related systems to a report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import mdtraj as md
import pandas as pd

from ops_committor_xai.explain.explainer import Explainer
from ops_committor_xai.explain.model_comparison import ModelComparison, compare_models
from ops_committor_xai.io.source_types import SourceOptions
from ops_committor_xai.io.sources import SourceLike, load_data, read_shots, resolve_sources
from ops_committor_xai.models.committor.trainer import CommittorTrainer
from ops_committor_xai.plotting.model_comparison import (
    plot_importance_differences,
    plot_transition_state_shifts,
)
from ops_committor_xai.utils.progress import log_info
from ops_committor_xai.workflows.reports.report import Report, prepare_output_directory
from ops_committor_xai.workflows.state_options import StateOptions

_COMMAND = "compare"
_MAX_LISTED_FEATURES = 10


def compare_files(
    systems: Mapping[str, Sequence[Path]],
    output_directory: Path,
    state_options: StateOptions,
    *,
    features: Sequence[str] = (),
    seed: int = 0,
    progress: bool = True,
) -> ModelComparison:
    """Train a model on the files of each system, compare them, and write the report.

    Residues are matched by sequence alignment if every system has a molecular topology.
    """
    sources = {
        name: resolve_sources(
            files,
            SourceOptions(state_options.load_states(files), state_options.trust, progress=progress),
        )
        for name, files in systems.items()
    }
    prepare_output_directory(output_directory, _COMMAND)
    explainers, topologies = {}, {}
    for name, parts in sources.items():
        log_info(f"Training the model of {name}.", show=progress)
        source: SourceLike = parts
        if all(part.has_shots for part in parts):
            source = shots = read_shots(parts)
            if isinstance(shots.topology, md.Topology):
                topologies[name] = shots.topology
        data = load_data(source, list(features) or None, progress=progress)
        model = CommittorTrainer(seed=seed, progress=progress).fit(data)
        explainers[name] = Explainer(model, data, seed=seed, progress=progress)
    is_aligned = len(topologies) == len(explainers)
    comparison = compare_models(explainers, topologies=topologies if is_aligned else None)
    report = _build_report(comparison)
    report.inputs = [file for files in systems.values() for file in files]
    report.write(output_directory)
    return comparison


def _build_report(comparison: ModelComparison) -> Report:
    tables = {
        "importance": comparison.importance,
        "transition_state": comparison.transition_state,
        "transfer": comparison.transfer,
    }
    summary = {key: table.reset_index().to_dict("records") for key, table in tables.items()}
    report = Report(
        f"{', '.join(comparison.names[1:])} compared with {comparison.names[0]}",
        None,
        comparison.finding,
        "A difference is significant only if it exceeds what chance gives among all the features. "
        "One that is not significant may still be as large as its interval.",
        {"models": comparison.names, **summary, "notes": comparison.notes},
        notes=list(comparison.notes),
        command=_COMMAND,
        methods=[
            "A committor model was fitted to the shots of each system by their likelihood "
            "[@likelihood], and the features' mean absolute Shapley values [@shap] were compared."
        ],
    )
    report.add_section(
        "Importance",
        "The change in each feature's mean absolute Shapley value, with its 95% interval. Filled "
        "points are significant. Features that are correlated in either system count as one.",
        plot_importance_differences(comparison),
        _format_table(comparison.importance),
    )
    if not comparison.transition_state.empty:
        report.add_section(
            "The transition state",
            "The change in each feature's mean at q = 0. The table is in nm and radians.",
            plot_transition_state_shifts(comparison),
            _format_table(comparison.transition_state),
        )
    if not comparison.transfer.empty:
        report.add_section(
            "Each model on the other's shots",
            "The held-out log loss per shot. With the same committor, the excess loss is near 0.",
            _format_table(comparison.transfer),
        )
    return report


def _format_table(table: pd.DataFrame) -> pd.DataFrame:
    leading = table.groupby(level=0).head(_MAX_LISTED_FEATURES)
    is_significant = leading["significant"].map({True: "yes", False: "no"})
    return leading.assign(significant=is_significant).reset_index()
