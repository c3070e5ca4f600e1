"""The report on rates from path sampling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from ops_committor_xai.analysis.convergence import compute_convergence
from ops_committor_xai.analysis.profiles import FreeEnergy, free_energy
from ops_committor_xai.io.rate_file import is_rate_file
from ops_committor_xai.plotting.rates import plot_convergence, plot_crossing_probability
from ops_committor_xai.plotting.style import ensure_axes, escape_label
from ops_committor_xai.sampling.rates.result import ReweightedPaths
from ops_committor_xai.sampling.rates.reweighting import reweight_paths
from ops_committor_xai.utils.csv_files import write_csv
from ops_committor_xai.utils.exceptions import InsufficientDataError, UntrustedCodeError
from ops_committor_xai.workflows.reports.page import Part, Section
from ops_committor_xai.workflows.reports.report import Report

_MAX_PROFILE_COUNT = 4
_UNITS = "Rates are in ps⁻¹, times in ps and free energies in kJ/mol, or in a toy engine's units."


def build_rate_report(paths: ReweightedPaths, title: str, cv_names: Sequence[str]) -> Report:
    """Assemble the report of ``committor-xai rate``, with a profile along each of ``cv_names``."""
    table = paths.to_frame()
    summary = {
        "is_reliable": not paths.problems,
        "problems": [problem.kind for problem in paths.problems],
        "n_paths": paths.n_paths,
        "quantities": table.to_dict("index"),
    }
    report = Report(
        title, None, _describe_rates(paths), _describe_checks(paths), summary, command="rate"
    )
    report.notes += paths.notes
    report.sections.append(build_rate_section(paths))
    report.attachments["rates.csv"] = partial(write_csv, table)
    if parts := list(_iter_profile_parts(paths, cv_names[:_MAX_PROFILE_COUNT])):
        report.add_section("Free energy", *parts)
    return report


def build_rate_section(paths: ReweightedPaths) -> Section:
    """Build the section with the rates, their convergence and the crossing probabilities."""
    crossing_axes, coordinate_names = ensure_axes(), []
    for name in paths.sampled_states:
        with suppress(InsufficientDataError):
            table = paths.compute_crossing_probability(name, force=True)
            plot_crossing_probability(table, crossing_axes, label=f"from {name}")
            coordinate_names.append(str(table.index.name))
    crossing_axes.set_xlabel(escape_label(", ".join(dict.fromkeys(coordinate_names))))
    convergences = (
        compute_convergence(paths, name) for name in ("rate", "free energy", "transition-path time")
    )
    return Section(
        "Rates",
        f"{_describe_checks(paths)} Each interval from low to high covers 95%. {_UNITS}",
        paths.to_frame().drop(columns="error").map("{:.3g}".format),
        "Each estimate should level off within its band as the run grows.",
        *(plot_convergence(item) for item in convergences if item.table["value"].notna().any()),
        "The probability that an excursion reaches each level, which ends at that of a transition.",
        crossing_axes,
        method=f"Rates were computed from {paths.n_paths:,} paths, reweighted to the equilibrium "
        "path ensemble [@reweighting].",
    )


def iter_rate_sections(files: Sequence[Path]) -> Iterator[Section]:
    """Yield the section of each rate file among ``files`` that has passed its learning stages."""
    for file in filter(is_rate_file, files):
        with suppress(InsufficientDataError):
            yield build_rate_section(reweight_paths(file, progress=False))


def _describe_rates(paths: ReweightedPaths) -> str:
    """State each rate with its interval, or say that there is none."""
    table = paths.to_frame()
    if paths.problems:
        return "These paths do not determine a reliable rate."
    rates = table[table.index.str.startswith("rate")]
    return " ".join(
        f"The {name} is {row['value']:.3g} (95% interval {row['low']:.3g} to {row['high']:.3g})."
        for name, row in rates.iterrows()
    )


def _describe_checks(paths: ReweightedPaths) -> str:
    if not paths.problems:
        return f"All checks of the sampling pass, on {paths.n_paths:,} paths."
    kinds = dict.fromkeys(problem.kind for problem in paths.problems)
    return f"Not reliable, because of: {', '.join(kinds)}."


def _iter_profile_parts(paths: ReweightedPaths, cv_names: Sequence[str]) -> Iterator[Part]:
    for name in cv_names:
        try:
            convergence = compute_convergence(paths, partial(_compute_profile, name=name))
        except (InsufficientDataError, UntrustedCodeError) as error:
            yield f"There is no profile along {name}. {error}"
        else:
            yield plot_convergence(convergence)


def _compute_profile(paths: ReweightedPaths, name: str) -> FreeEnergy:
    return free_energy(paths, name)
