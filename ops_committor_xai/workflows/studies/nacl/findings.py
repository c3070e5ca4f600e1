"""The report on the ion pair: r against q, and the most important symmetry functions."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ops_committor_xai.analysis.correlations import correlations
from ops_committor_xai.analysis.profiles import free_energy
from ops_committor_xai.analysis.rates import compute_rate_from_crossings
from ops_committor_xai.analysis.reweighting import Equilibrium, reweight
from ops_committor_xai.analysis.separatrix import map_shots
from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.plotting.explanations import plot_ranking
from ops_committor_xai.plotting.free_energies import plot_profile, plot_surface
from ops_committor_xai.systems.nacl import CONTACT, SEPARATED
from ops_committor_xai.workflows.analysis import Analysis, analyze
from ops_committor_xai.workflows.reports.methods import UMBRELLA_METHOD
from ops_committor_xai.workflows.reports.report import Report
from ops_committor_xai.workflows.studies.data import StudyData
from ops_committor_xai.workflows.studies.evidence import build_coordinate_data, compare_with_q
from ops_committor_xai.workflows.studies.nacl.simulation import PUBLISHED_COLUMNS, R_BINS
from ops_committor_xai.workflows.studies.sections import add_comparison, add_histograms, add_rates

_LEADING_FUNCTION_COUNT = 3


def analyze_study(study: StudyData, seed: int, progress: bool) -> tuple[Analysis, Report]:
    """Analyze the shots, and assemble the report."""
    analysis = analyze(study.shots, seed=seed, progress=progress)
    report = analysis.build_report("What determines the dissociation of NaCl in water")
    equilibrium = reweight(study.samples, progress=progress)
    report.methods.append(UMBRELLA_METHOD)
    _add_profiles(report, study, equilibrium)
    add_histograms(report, study, {"top of F(r)": "r test", "q = 0": "q test"})

    published = {label: study.shots.x[:, column] for label, column in PUBLISHED_COLUMNS.items()}
    alternatives = {
        "r, ρ and N_B": build_coordinate_data(study, ["r", "rho", "N_B"]),
        "r, G58 and G1217": build_coordinate_data(study, ["r"], published),
    }
    table = compare_with_q(study, analysis.model, ["r"], alternatives, seed=seed)
    add_comparison(report, table, "one pair from every umbrella sample between the states")
    _add_symmetry_functions(report, analysis, study)
    _add_surfaces(report, study, equilibrium)
    add_rates(
        report,
        [
            compute_rate_from_crossings(equilibrium, crossings, name)
            for name, crossings in study.crossings.items()
        ],
        {"upward": "dissociation"},
        "A better coordinate has a lower bound and a higher transmission, and the same rate. Here "
        "q is from the model that was fitted to these shots during the simulation.",
    )
    return analysis, report


def _add_profiles(report: Report, study: StudyData, equilibrium: Equilibrium) -> None:
    profile = free_energy(equilibrium, "r", bins=R_BINS, names=["r (nm)"])
    contact, top = profile.lowest(0, CONTACT), profile.highest(CONTACT, SEPARATED)
    separated = profile.lowest(SEPARATED, 0.56)
    barrier, separated_energy = (profile.difference(contact, r) for r in (top, separated))
    report.summary["profile"] = {
        "top": top,
        "barrier": vars(barrier),
        "separated": vars(separated_energy),
    }
    q = study.sample_values["q"]
    along_q = free_energy(equilibrium, q, bins=np.arange(-3, 3.1, 0.25), names=["q"])
    report.add_section(
        "The free energy",
        f"From the contact pair at {contact:.3f} nm, the barrier at {top:.3f} nm is "
        f"{barrier:.1f} kJ/mol high, and the separated pair at {separated:.3f} nm lies at "
        f"{separated_energy:.1f} kJ/mol. The profile includes the entropy of the shell, "
        "−2kT ln r. The same windows are reweighted onto q, which has no training data inside the "
        "states.",
        plot_profile(profile),
        plot_profile(along_q),
    )


def _add_symmetry_functions(report: Report, analysis: Analysis, study: StudyData) -> None:
    """Correlate the leading and the two published symmetry functions with r, ρ and N_B."""
    explainer, ranking, names = analysis.explainer, analysis.ranking, study.shots.names
    published = {names[column]: label for label, column in PUBLISHED_COLUMNS.items()}
    listed_names = list(dict.fromkeys([*ranking.index[:_LEADING_FUNCTION_COUNT], *published]))
    order = np.argsort(study.time_indices, kind="stable")
    functions = study.shots.select(listed_names)[order]
    data = CommittorData(
        pd.DataFrame(functions.x, columns=listed_names),
        functions.counts,
        blocks=study.time_indices[order],
    )
    coefficients = correlations(
        data, listed_names, study.configurations.loc[order, ["r", "rho", "N_B"]]
    )
    errors = coefficients["error"].map(" ± {:.2f}".format)
    cells = coefficients["correlation"].map("{:.2f}".format) + errors
    table = cells.unstack().loc[listed_names, ["r", "rho", "N_B"]].rename(columns={"rho": "ρ"})
    ranks = {group: rank for rank, groups in enumerate(ranking["groups"], 1) for group in groups}
    table.insert(0, "number", [names.index(name) + 1 for name in listed_names])
    table.insert(1, "rank of its cluster", pd.Series(ranks))
    report.summary["symmetry_functions"] = table.to_dict("index")
    shells = explainer.ranking(by="shell")
    report.summary["shells"] = shells["share"].head(10).to_dict()
    report.add_section(
        "The symmetry functions and the water between the ions",
        "The leading functions, and numbers 58 and 1217, which rank highest in the paper. "
        "The table gives their correlations with the ions' distance r, the water density ρ "
        "between them and the number of bridging waters N_B. The plot ranks whole shells.",
        table.rename_axis(index="function", columns=None),
        plot_ranking(shells),
    )


def _add_surfaces(report: Report, study: StudyData, equilibrium: Equilibrium) -> None:
    values, r = study.sample_values, study.configurations["r"]
    shot_values = {label: study.shots.x[:, column] for label, column in PUBLISHED_COLUMNS.items()}
    shot_values |= {name: study.configurations[name].to_numpy() for name in ("rho", "N_B")}
    plots = [
        plot_surface(
            free_energy(
                equilibrium,
                "r",
                values[name],
                bins=22,
                names=["r (nm)", name.replace("rho", "ρ (1/nm³)")],
            ),
            map_shots(study.shots, r, second_values),
        )
        for name, second_values in shot_values.items()
    ]
    text = "A line that is not vertical means that the second coordinate matters at a given r."
    report.add_section("Surfaces, with the shots", text, *plots)
