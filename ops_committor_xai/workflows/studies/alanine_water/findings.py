"""The report on alanine in water: the role of the solvent's potential at the amide hydrogen."""

from __future__ import annotations

import numpy as np

from ops_committor_xai.analysis.profiles import free_energy
from ops_committor_xai.analysis.rates import compute_rate_from_crossings
from ops_committor_xai.analysis.reweighting import Equilibrium, reweight
from ops_committor_xai.analysis.separatrix import map_shots
from ops_committor_xai.plotting.free_energies import plot_profile, plot_surface
from ops_committor_xai.workflows.analysis import Analysis, analyze
from ops_committor_xai.workflows.reports.methods import UMBRELLA_METHOD
from ops_committor_xai.workflows.reports.report import Report
from ops_committor_xai.workflows.studies.alanine_water.simulation import BARRIER, PHI_BINS
from ops_committor_xai.workflows.studies.data import StudyData
from ops_committor_xai.workflows.studies.evidence import build_coordinate_data, compare_with_q
from ops_committor_xai.workflows.studies.sections import add_comparison, add_histograms, add_rates

_AMIDE_FEATURE = "electrostatic potential NME3:H"
_SOLVENT_PREFIXES = ("electrostatic potential", "Lennard-Jones")


def analyze_study(study: StudyData, seed: int, progress: bool) -> tuple[Analysis, Report]:
    """Analyze the shots, and assemble the report."""
    data = study.shots
    analysis = analyze(data, seed=seed, progress=progress)
    report = analysis.build_report(
        "What determines the isomerization of alanine dipeptide in water"
    )
    equilibrium = reweight(study.samples, progress=progress)
    report.methods.append(UMBRELLA_METHOD)
    _add_free_energies(report, study, equilibrium)
    add_histograms(report, study, {"top of F(φ)": "phi test", "q = 0": "q test"})

    dihedrals = [name for name in data.names if not name.startswith(_SOLVENT_PREFIXES)]
    alternatives = {
        "φ, ψ and θ": build_coordinate_data(study, ["phi", "psi", "theta"]),
        "the dihedrals alone": data.select(dihedrals),
        "the dihedrals and the amide H": data.select([*dihedrals, _AMIDE_FEATURE]),
        "all but the amide H": data.select([name for name in data.names if name != _AMIDE_FEATURE]),
    }
    table = compare_with_q(study, analysis.model, ["phi"], alternatives, seed=seed)
    add_comparison(report, table, "one pair from every umbrella sample with |φ| < 25°")
    _add_solvent(report, analysis)
    add_rates(
        report,
        [compute_rate_from_crossings(equilibrium, study.crossings["phi"], "phi")],
        {"upward": "A to B"},
        "The windows cover A only down to φ = −90°, and are too short to sample its ψ, so the "
        "bound and the rate are too high by the fraction of A that they miss.",
    )
    return analysis, report


def _add_free_energies(report: Report, study: StudyData, equilibrium: Equilibrium) -> None:
    values = np.degrees(study.sample_values)
    shot_values = np.degrees(study.configurations[["phi", "psi", "theta"]])
    profile = free_energy(equilibrium, values["phi"], bins=np.degrees(PHI_BINS), names=["φ (°)"])
    top, well = profile.highest(*np.degrees(BARRIER)), profile.lowest(-90, -30)
    barrier = profile.difference(well, top)
    report.summary["profile"] = {"top": top, "barrier": vars(barrier)}
    surfaces = [
        plot_surface(
            free_energy(equilibrium, values["phi"], values[name], bins=25, names=["φ (°)", label]),
            map_shots(study.shots, shot_values["phi"], shot_values[name]),
        )
        for name, label in (("psi", "ψ (°)"), ("theta", "θ (°)"))
    ]
    text = f"The barrier at φ = {top:.0f}° lies {barrier:.1f} kJ/mol above the well at {well:.0f}°."
    report.add_section("The free energy", text, plot_profile(profile), *surfaces)


def _add_solvent(report: Report, analysis: Analysis) -> None:
    ranking = analysis.explainer.ranking(by="family")
    ranking.insert(0, "rank", np.arange(len(ranking)) + 1)
    solvent = ranking.loc[
        ranking.index.str.startswith(_SOLVENT_PREFIXES), ["rank", "importance", "error", "share"]
    ]
    amide = solvent.loc[_AMIDE_FEATURE]
    report.summary |= {"solvent_share": solvent["share"].sum(), "amide_hydrogen": amide.to_dict()}
    report.add_section(
        "The solvent's contribution",
        f"The solvent's potentials have {solvent['share'].sum():.0%} of the attribution. The "
        "electrostatic potential at the amide hydrogen of the N-methyl end ranks "
        f"{amide['rank']:.0f} of {len(ranking)}, with an importance of "
        f"{amide['importance']:.3f} ± {amide['error']:.3f}. The comparison above shows what "
        "is lost without it, and without any solvent.",
        solvent.head(6),
    )
