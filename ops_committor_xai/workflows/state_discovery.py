"""The pipeline of ``committor-xai states``: from unbiased trajectories to a TS-DAR report."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ops_committor_xai.cvs.automatic_residues import residue_positions
from ops_committor_xai.io.trajectories import read_first_frame, read_trajectories
from ops_committor_xai.models.tsdar.kinetics import scan_states, select_best_model
from ops_committor_xai.utils.progress import emit_warning
from ops_committor_xai.workflows.reports.report import Report, prepare_output_directory
from ops_committor_xai.workflows.reports.tsdar import build_states_report

_SCANNED_STATE_COUNTS = range(2, 6)


def discover_states(
    files: Sequence[Path],
    output_directory: Path,
    *,
    lag: int,
    top: Path | None = None,
    n_states: int | None = None,
    n_candidates: int = 50,
    selection: str | None = None,
    stride: int = 1,
    seed: int = 0,
    progress: bool = True,
) -> Report:
    """Fit TS-DAR to ``files``, and write the report and the candidate transition states.

    Without ``n_states``, the held-out score selects the number of states. With ``selection``, the
    features are the positions of the selected residues.
    """
    prepare_output_directory(output_directory, "states")
    features = [residue_positions(read_first_frame(files, top), selection)] if selection else None
    data = read_trajectories(files, features, top=top, stride=stride, progress=progress)
    state_counts = [n_states] if n_states else _SCANNED_STATE_COUNTS
    scan = scan_states(data, state_counts, lag=lag, seed=seed, progress=progress)
    model = select_best_model(scan)
    for note in model.notes:
        emit_warning(note)
    report = build_states_report(
        model, data, None if n_states else scan, n_candidates, seed, progress
    )
    report.inputs = [*files, *filter(None, [top])]
    report.write(output_directory)
    return report
