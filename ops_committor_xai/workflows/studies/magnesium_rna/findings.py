"""The report on the exchange at Mg²⁺: two mechanisms, and a comparison of r, λ and q."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ops_committor_xai.analysis.mechanisms import Mechanisms
from ops_committor_xai.analysis.profiles import free_energy
from ops_committor_xai.analysis.rates import compute_rate_from_crossings
from ops_committor_xai.analysis.reweighting import Equilibrium, reweight
from ops_committor_xai.analysis.separatrix import map_shots
from ops_committor_xai.plotting.explanations import plot_relevance
from ops_committor_xai.plotting.free_energies import plot_mechanisms, plot_profile, plot_surface
from ops_committor_xai.workflows.analysis import Analysis, analyze
from ops_committor_xai.workflows.reports.methods import UMBRELLA_METHOD
from ops_committor_xai.workflows.reports.report import Report
from ops_committor_xai.workflows.studies.data import StudyData
from ops_committor_xai.workflows.studies.evidence import (
    build_coordinate_data,
    compare_with_q,
    restrict_to_stage,
)
from ops_committor_xai.workflows.studies.magnesium_rna.simulation import (
    LAMBDA_BINS,
    MECHANISMS,
    R_BINS,
)
from ops_committor_xai.workflows.studies.sections import add_comparison, add_histograms, add_rates

_COLUMN_LABELS = {
    "share": "fraction of the paths",
    "time": "transition time (ps)",
    "angle": "exchange angle (°)",
    "r": "r (nm)",
    "r_exchanging": "r of the exchanging water (nm)",
}


def analyze_study(study: StudyData, seed: int, progress: bool) -> tuple[Analysis, Report]:
    """Analyze the shots of the indirect mechanism, and assemble the report."""
    paths_in_degrees = study.paths.assign(angle=np.degrees(study.paths["angle"]))
    mechanisms = Mechanisms.from_paths(
        paths_in_degrees,
        "angle",
        {name: np.degrees(limits).tolist() for name, limits in MECHANISMS.items()},
    )
    indirect = study[study.configurations["source_path"].isin(mechanisms.ids("indirect"))]
    analysis = analyze(indirect.shots, seed=seed, progress=progress)
    report = analysis.build_report("How Mg²⁺ exchanges a phosphate oxygen for a water")
    is_free = study.sample_values["free"]
    equilibrium = reweight(study.samples, where=is_free, progress=progress)
    report.methods.append(UMBRELLA_METHOD)
    _add_free_energies(report, study, indirect, equilibrium)
    _add_mechanisms(report, mechanisms)
    surfaces = {"top of F(r)": "r test", "top of F(λ)": "lambda test", "q = 0": "q test"}
    add_histograms(report, indirect, surfaces)

    alternatives = {"r and s6": build_coordinate_data(indirect, ["r", "s6"])}
    table = compare_with_q(indirect, analysis.model, ["r", "lambda"], alternatives, seed=seed)
    add_comparison(
        report, table, "four from each of the frames of indirect paths near the barrier in λ"
    )
    error = restrict_to_stage(indirect, analysis.model.validate(indirect.shots), "survey").error
    report.summary |= {
        "error_near_the_barrier": error and vars(error),
        "n_shots": study.shots.n_shots,
        "n_configurations": len(study.shots),
        "n_shots_of_the_indirect_mechanism": indirect.shots.n_shots,
    }
    _add_relevances(report, analysis)
    add_rates(
        report,
        [compute_rate_from_crossings(equilibrium, study.crossings["lambda"], "lambda")],
        {"downward": "inner to outer sphere", "upward": "outer to inner sphere"},
        "These windows are short, so take the rates as orders of magnitude.",
    )
    return analysis, report


def _add_free_energies(
    report: Report, study: StudyData, indirect: StudyData, equilibrium: Equilibrium
) -> None:
    values, shots = study.sample_values, indirect.configurations
    along_r = free_energy(equilibrium, "r", bins=R_BINS, names=["r (nm)"])
    along_lambda = free_energy(equilibrium, values["lambda"], bins=LAMBDA_BINS, names=["λ"])
    top = study.crossings["lambda"].dividing
    inner, outer = (
        along_lambda.difference(along_lambda.lowest(*side), top) for side in ((top, 2), (-1, top))
    )
    r_top = along_r.highest(0.22, 0.36)
    report.summary["profile"] = {
        "r_top": r_top,
        "r_barrier_from_outer": vars(along_r.difference(along_r.lowest(r_top, 0.5), r_top)),
        "lambda_top": top,
        "barrier_from_inner": vars(inner),
        "barrier_from_outer": vars(outer),
    }
    surface = free_energy(equilibrium, "r", "s6", bins=18, names=["r (nm)", "s6 (nm)"])
    report.add_section(
        "The free energy",
        f"The barrier at λ = {top:.2f} lies {inner:.0f} kJ/mol above the inner sphere and "
        f"{outer:.0f} kJ/mol above the outer. The windows follow the valley of the surface, on "
        "which the shots of the indirect mechanism are drawn.",
        plot_surface(surface, map_shots(indirect.shots, shots["r"], shots["s6"])),
        plot_profile(along_r),
        plot_profile(along_lambda),
    )


def _add_mechanisms(report: Report, mechanisms: Mechanisms) -> None:
    table = mechanisms.table
    cells = {
        label: table[name].map("{:.3g}".format) + table[f"{name}_error"].map(" ± {:.1g}".format)
        for name, label in _COLUMN_LABELS.items()
    }
    report.summary |= {"mechanisms": table.to_dict("index"), "switches": mechanisms.switches}
    report.add_section(
        "Two mechanisms",
        "Paths are sorted by the angle at the ion between the phosphate oxygen and the "
        "exchanging water, at their frame nearest to q = 0. Path sampling switched mechanism "
        f"{mechanisms.switches} times. Means over the transition states follow, with their "
        "errors.",
        "The model of this report learns from the shots of indirect paths alone.",
        *mechanisms.notes,
        pd.DataFrame({"paths": table["paths"].astype(str), **cells}).T.rename_axis(columns=None),
        plot_mechanisms(mechanisms),
        plot_mechanisms(mechanisms, "time"),
    )


def _add_relevances(report: Report, analysis: Analysis) -> None:
    explainer = analysis.explainer
    single = explainer.relevance(by="column")
    combined = explainer.combined_relevance(by="column", exhaustive=True)
    for name, table in (("single", single), ("combined", combined)):
        report.summary[f"{name}_relevance"] = table["relevance"].head(8).to_dict()
    report.add_section(
        "Permutation relevance",
        "The increase in loss when one feature is permuted, and when features are permuted "
        "cumulatively, the least relevant first.",
        plot_relevance(single, top=8),
        plot_relevance(combined, top=8),
    )
