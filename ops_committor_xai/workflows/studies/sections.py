"""The report sections that the studies share."""

from __future__ import annotations

from collections.abc import Mapping

import pandas as pd

from ops_committor_xai.analysis.rates import Rate
from ops_committor_xai.plotting.studies import plot_committor_histogram, plot_excess_losses
from ops_committor_xai.workflows.reports.report import Report
from ops_committor_xai.workflows.studies.data import StudyData
from ops_committor_xai.workflows.studies.evidence import LEARNED_Q, compute_histogram_statistics


def add_comparison(report: Report, table: pd.DataFrame, shots_description: str) -> None:
    """Add the table of `compare_with_q`, and a sentence on each coordinate."""
    verdicts = [
        f"q predicts better than {name}."
        if row["low"] > 0
        else f"q predicts worse than {name}."
        if row["high"] < 0
        else f"The shots do not distinguish q from {name}."
        for name, row in table.drop(LEARNED_Q).iterrows()
    ]
    report.summary["against_q"] = table.to_dict("index")
    report.add_section(
        "The learned q against other coordinates",
        f"All are scored on the same held-out shots: {shots_description}. A single coordinate has "
        "its best monotone calibration, and a set of them has a separate model. The excess is the "
        f"paired difference in loss from q, with its 95% interval. {' '.join(verdicts)}",
        plot_excess_losses(table.drop(LEARNED_Q)),
        table.map("{:.3f}".format),
    )


def add_histograms(report: Report, study: StudyData, stages: Mapping[str, str]) -> None:
    """Add the histogram tests. ``stages`` maps each dividing surface's label to its stage."""
    table = compute_histogram_statistics(study, stages)
    report.summary["histograms"] = table.to_dict("index")
    report.add_section(
        "The committor on each dividing surface",
        "Ten independent shots from each of the configurations nearest to a surface. Those for q "
        "were chosen by a fit that had not seen them. The spread is the standard deviation of the "
        "true committors: 0 for a perfect coordinate, 0.29 for a flat histogram, and more for two "
        "peaks.",
        *(
            plot_committor_histogram(study.get_stage_counts(stage), label)
            for label, stage in stages.items()
        ),
        table,
    )


def add_rates(
    report: Report, rates: list[Rate], directions: Mapping[str, str], caveat: str
) -> None:
    """Add each surface's rates. ``directions`` labels ``upward``, ``downward`` or both."""
    rows = []
    for rate in rates:
        table = rate.to_frame().loc[list(directions)].rename(index=directions)
        report.summary.setdefault("rates", {})[rate.name] = {
            "dividing": rate.dividing,
            "transmission": rate.transmission and vars(rate.transmission),
            **table.to_dict("index"),
        }
        surface = f"{rate.name} = {rate.dividing:.3g}"
        for direction, row in table.iterrows():
            bound, value = (
                f"{row[key]:.2g} ± {row[f'{key}_error']:.1g}" for key in ("bound", "rate")
            )
            rows.append((surface, direction, bound, f"{rate.transmission:.2f}", value))
    columns = ["surface", "reaction", "bound (ps⁻¹)", "transmission", "rate (ps⁻¹)"]
    report.add_section(
        "Rates",
        "Transition-state theory bounds the rate by the flux through a surface. The shots from "
        "that surface give the transmission coefficient, the fraction of the flux that is "
        f"reactive. {caveat}",
        pd.DataFrame(rows, columns=columns),
        *dict.fromkeys(note for rate in rates for note in rate.notes),
    )
