"""The pipelines of ``committor-xai analyze`` and ``run``: from files to the report and a CV."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ops_committor_xai.io.cv_writer import check_cv_writable, write_cv
from ops_committor_xai.io.ops.opening import get_file_path
from ops_committor_xai.io.source_types import CampaignSource, Source, SourceOptions, TableSource
from ops_committor_xai.io.sources import resolve_sources
from ops_committor_xai.models.committor.stopping import is_error_precise
from ops_committor_xai.utils.commands import format_command
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.workflows.advice import advise_collection
from ops_committor_xai.workflows.analysis import Analysis, analyze
from ops_committor_xai.workflows.budgeted_analysis import collect_and_analyze
from ops_committor_xai.workflows.collection import open_executor
from ops_committor_xai.workflows.relaxation import CACHE_FILE
from ops_committor_xai.workflows.reports.rates import iter_rate_sections
from ops_committor_xai.workflows.reports.report import prepare_output_directory
from ops_committor_xai.workflows.state_options import StateOptions


class OptionError(ValueError):
    """An option does not apply to any of the input files."""


def analyze_files(
    files: Sequence[Path],
    output_directory: Path,
    state_options: StateOptions,
    table_options: Mapping[str, Any],
    *,
    features: Sequence[str] = (),
    preset: str = "default",
    relaxation: bool | None = None,
    workers: int | None = None,
    cv_name: str | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Analysis:
    """Analyze ``files``, write the report, and store q as ``cv_name`` in each OPS file.

    ``table_options`` are keywords of `read_table`. Whatever can be checked is checked before
    training starts.
    """
    files = list({file.resolve(): file for file in files}.values())
    states, trust = state_options.load_states(files), state_options.trust
    state_names = states and [state if isinstance(state, str) else state.name for state in states]
    table_keywords = {"states": state_names, "features": features, **table_options}
    options = SourceOptions(states, trust, table=table_keywords, progress=progress)
    sources = resolve_sources(files, options)
    for source in sources:
        source.require("outcomes")
    is_table = [isinstance(source, TableSource) for source in sources]
    flags = [name for name, value in table_options.items() if value not in (None, ())]
    if flags and not any(is_table):
        raise OptionError(f"--{flags[0]} applies to tables, and none of FILES is a table.")
    cv_targets = _find_cv_targets(sources, cv_name)
    prepare_output_directory(output_directory)

    stored_cvs = list(features) if features and not all(is_table) else None
    shared_flags = {"--feature": features, "--write-cv": cv_name, **state_options.flags}
    advice = advise_collection(sources, output_directory, shared_flags)
    is_requested = relaxation or preset == "relaxation"
    try:
        analysis = analyze(
            sources,
            stored_cvs,
            preset=preset,
            relaxation=relaxation,
            executor=workers,
            cache=output_directory / CACHE_FILE if is_requested else None,
            seed=seed,
            progress=progress,
        )
    except InsufficientDataError as error:
        raise InsufficientDataError(f"{error} {advice}".rstrip()) from error
    if _lacks_shots(analysis):
        analysis = replace(analysis, advice=advice)
    if analysis.relaxation is not None:
        relaxation_flags = {"--out": output_directory, **shared_flags, "--relaxation": True}
        command = format_command("analyze", files, relaxation_flags)
        analysis = replace(analysis, relaxation=replace(analysis.relaxation, command=command))
    title = f"What determines the reaction in {files[0].name}"
    analysis.write(output_directory, title=title, sections=iter_rate_sections(files))
    _write_cvs(analysis, cv_targets, trust, progress)
    return analysis


def run_files(
    files: Sequence[Path],
    output_directory: Path,
    state_options: StateOptions,
    *,
    features: Sequence[str] = (),
    cv_name: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    **options: Any,
) -> Analysis:
    """Call `collect_and_analyze` with ``options``, and store q as ``cv_name`` in each OPS file."""
    files = list({file.resolve(): file for file in files}.values())
    states, trust = state_options.load_states(files), state_options.trust
    cv_targets = _find_cv_targets(resolve_sources(files), cv_name)
    options |= {"features": list(features) or None, "states": states, "trust": trust}
    with open_executor(workers, scheduler) as executor:
        analysis = collect_and_analyze(
            files, output_directory, executor=executor, progress=progress, **options
        )
    _write_cvs(analysis, cv_targets, trust, progress)
    return analysis


def _find_cv_targets(sources: Sequence[Source], cv_name: str | None) -> list[tuple[Path, str]]:
    """List each OPS file with the name of its new CV, after checking that it can be written."""
    if cv_name is None:
        return []
    campaigns = [get_file_path(s.campaign) for s in sources if isinstance(s, CampaignSource)]
    if not campaigns:
        raise OptionError("--write-cv requires an OPS file (.nc or .db) among FILES.")
    for campaign in campaigns:
        check_cv_writable(campaign, cv_name)
    return [(campaign, cv_name) for campaign in campaigns]


def _write_cvs(
    analysis: Analysis, targets: Sequence[tuple[Path, str]], trust: bool, progress: bool
) -> None:
    for campaign, name in targets:
        for cv in analysis.to_cvs(name):
            write_cv(campaign, cv, trust=trust, progress=progress)


def _lacks_shots(analysis: Analysis) -> bool:
    """Return whether more shots could change the grade, or are needed for the histogram test."""
    validation = analysis.model.validation
    if validation is None or validation.barrier_error is None:
        return True
    if analysis.grade == "good":
        return validation.histogram is None and len(validation.state_names) == 2
    return not is_error_precise(validation)
