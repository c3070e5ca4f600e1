"""The report's comparison of the relaxation model with the structural one."""

from __future__ import annotations

import pandas as pd

from ops_committor_xai.models.relaxation.cv import get_relaxation_cv
from ops_committor_xai.plotting.validation import plot_sigmoid
from ops_committor_xai.utils.text_formatting import format_duration, format_list
from ops_committor_xai.workflows.relaxation import RelaxationComparison
from ops_committor_xai.workflows.reports.report import Report

MODEL_FILE = "relaxation.ocx"
_TITLE = "The relaxation model"
_DESCRIPTION = (
    "This model starts each configuration at rest, integrates it without noise or friction, and "
    "predicts from CVs along that short trajectory."
)


def add_relaxation_section(report: Report, comparison: RelaxationComparison) -> None:
    """Add the section, the summary's entry and, if it was fitted, the model's file."""
    model, gain, validations = comparison.model, comparison.gain, comparison.validations
    report.summary["relaxation"] = {
        "fitted": model is not None,
        "verdict": comparison.verdict,
        "estimated_seconds": comparison.estimated_seconds,
        "is_better": gain and comparison.is_better,
        "gain": gain and gain.value,
        "gain_se": gain and gain.error,
        "seconds_per_frame": comparison.seconds_per_frame,
        "grades": {name: validation.grade for name, validation in validations.items()},
        "validations": {name: item.to_series().to_dict() for name, item in validations.items()},
    }
    if model is None:
        report.add_section(_TITLE, f"{_DESCRIPTION} {comparison.verdict}")
        return
    report.attachments[MODEL_FILE] = model.save
    cv = get_relaxation_cv(model.features)
    followed = list(dict.fromkeys(column.family for column in cv.followed_features.columns))
    report.add_section(
        _TITLE,
        f"{_DESCRIPTION} It follows {format_list(followed, 6, '; ')} for {cv.step_count} steps, "
        f"and is saved as {MODEL_FILE}. The rest of this report describes the structural model.",
        comparison.verdict,
        _tabulate_metrics(comparison) if validations else None,
        plot_sigmoid(validations["relaxation"]) if comparison.is_better else None,
        method=f"A second model was fitted to CVs along {cv.step_count} steps of dynamics without "
        "noise or friction, started at rest.",
    )


def _tabulate_metrics(comparison: RelaxationComparison) -> pd.DataFrame:
    return pd.DataFrame(
        {
            name: {
                "Held-out log loss per shot": str(validation.loss),
                "Error in the committor, without shot noise": str(validation.error or "unknown"),
                "The same near the barrier": str(validation.barrier_error or "unknown"),
                "Grade": validation.grade,
                "Cost per frame": format_duration(comparison.seconds_per_frame[name]),
            }
            for name, validation in comparison.validations.items()
        }
    )
