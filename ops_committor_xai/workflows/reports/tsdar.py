"""The report on states and transition states found in unbiased trajectories."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from ops_committor_xai.explain.explainer import Explainer
from ops_committor_xai.explain.grouping import Grouping, compute_group_values
from ops_committor_xai.explain.importance import select_leading_groups
from ops_committor_xai.io.sources import SourceLike
from ops_committor_xai.io.structure_files import save_trajectory
from ops_committor_xai.io.trajectories import Trajectories
from ops_committor_xai.models.tsdar.kinetics import chapman_kolmogorov, implied_timescales
from ops_committor_xai.models.tsdar.model import TSDARModel
from ops_committor_xai.plotting import tsdar as plots
from ops_committor_xai.plotting.explanations import plot_ranking
from ops_committor_xai.utils.csv_files import write_csv
from ops_committor_xai.utils.file_sets import FileWriter
from ops_committor_xai.utils.types import FilePath
from ops_committor_xai.workflows.reports.methods import RANKING_METHOD
from ops_committor_xai.workflows.reports.page import Code, Section
from ops_committor_xai.workflows.reports.report import Report, prepare_output_directory

_CONFIRMATION_EXAMPLE = """model = ocx.load_model("model.ocx")
collector = ocx.CommittorCollector(engine, model.volumes())
shots = collector.run(mdtraj.load("candidates.dcd", top="candidates.pdb"), n_shots=40)
print(ocx.check_candidates(shots))"""


def write_states_report(
    output_directory: FilePath,
    model: TSDARModel,
    trajectories: SourceLike | Trajectories,
    *,
    scan: pd.DataFrame | None = None,
    n_candidates: int = 50,
    seed: int | None = 0,
    progress: bool = True,
) -> Path:
    """Write ``report.html``, ``summary.json``, ``model.ocx`` and candidate transition states.

    The candidates are listed in ``candidates.csv``. If they have coordinates, those are written to
    ``candidates.dcd``, with ``candidates.pdb`` as the topology.

    Parameters
    ----------
    output_directory : FilePath
        Created if it does not exist. An earlier result of this function is replaced.
    model : TSDARModel
        The trained model.
    trajectories : SourceLike or Trajectories
        The trajectories that ``model`` was trained on.
    scan : DataFrame, optional
        The result of `scan_states`, which adds a section on the number of states.
    n_candidates : int
        Maximum number of candidates for each pair of states.
    seed : int, optional
        Random seed of the explanations.
    progress : bool
        Whether to show progress bars.

    Returns
    -------
    Path
        The path of ``report.html``.

    Raises
    ------
    FileExistsError
        If ``output_directory`` holds another kind of result.
    PermissionError
        If ``output_directory`` or one of the report's files is read-only.

    Examples
    --------
    >>> data = ocx.read_trajectories("run.xtc", top="protein.pdb")
    >>> model = ocx.TSDARTrainer(n_states=2, lag=5).fit(data)
    >>> ocx.write_states_report("results", model, data)
    """
    directory = prepare_output_directory(output_directory, "states")
    data = model.read(trajectories)
    report = build_states_report(model, data, scan, n_candidates, seed, progress)
    return report.write(directory)


def build_states_report(
    model: TSDARModel,
    data: Trajectories,
    scan: pd.DataFrame | None,
    n_candidates: int,
    seed: int | None,
    progress: bool,
) -> Report:
    """Assemble the report, with the candidate files that it refers to."""
    validation, n_states = model.validation, len(model.state_names)
    candidates = model.transition_states(data, n_candidates)
    if validation.problems:
        candidates = candidates.iloc[:0]
    attachments = _build_candidate_writers(data, candidates)
    has_frames = "candidates.dcd" in attachments

    create_explainer = partial(Explainer, seed=seed, progress=progress)
    state_ranking = create_explainer(model.for_states(), data).ranking()
    report = Report(
        "States and transition states",
        model,
        f"These data do not show {n_states} distinct states."
        if validation.problems
        else f"{n_states} states, distinguished most by {state_ranking.index[0]}.",
        validation.verdict,
        summary={
            "n_frames": len(data),
            "n_states": n_states,
            "lag": model.lag,
            "held_out_vamp2": validation.held_out_score,
            "populations": validation.population,
            "n_candidates": len(candidates),
            "ranking": [],
            "problems": validation.problems,
        },
        sections=[_build_states_section(model, data, state_ranking)],
        command="states",
        attachments=attachments,
        methods=[
            f"TS-DAR [@tsdar] was fitted to {len(model.columns):,} features of {len(data):,} "
            f"frames, with {n_states} states and a lag of {model.lag} frames.",
            RANKING_METHOD,
        ],
    )
    if len(candidates):
        ranking = create_explainer(model, data.x[candidates.index]).ranking()
        report.summary["ranking"] = list(ranking.index)
        report.finding += f" {len(candidates)} frames between them are candidate transition states."
        report.sections.append(_build_candidates_section(candidates, ranking, has_frames))
    elif not validation.problems:
        report.finding += " No frame lies between them: save frames more often."
    report.sections += _build_kinetics_sections(model, data, scan)
    return report


def _build_candidate_writers(data: Trajectories, candidates: pd.DataFrame) -> dict[str, FileWriter]:
    writers: dict[str, FileWriter] = {"candidates.csv": partial(write_csv, candidates)}
    frames = data.frames(candidates.index) if len(candidates) and data.has_frames else None
    if frames is not None and frames.n_atoms > 1:
        for name, part in (("candidates.pdb", frames[:1]), ("candidates.dcd", frames)):
            writers[name] = partial(save_trajectory, part.to_mdtraj())
    return writers


def _build_states_section(model: TSDARModel, data: Trajectories, ranking: pd.DataFrame) -> Section:
    plane = None
    if len(ranking) > 1:
        names = select_leading_groups(ranking, 2)
        indices = [i for i, column in enumerate(model.columns) if column.group in names]
        selected_columns = [model.columns[i] for i in indices]
        groups = Grouping.from_columns(selected_columns, "group")
        values = compute_group_values(
            data.x[:, indices], selected_columns, groups, model.background[:, indices]
        )
        first, second = (values[:, groups.names.index(name)] for name in names)
        plane = plots.plot_score(model, data, first, second, labels=names)
    return Section(
        "The states",
        "Visits count arrivals from another state. Persistence is the autocorrelation of a state's "
        f"occupancy at the lag of {model.lag} frame(s), from 0 to 1.",
        model.validation.table,
        "Each frame is a point on a sphere, and each state a star. A frame far from every star "
        "scores high. The second plot shows that score over the two leading features.",
        plots.plot_sphere(model, data),
        plane,
        None if model.validation.problems else plot_ranking(ranking, top=6),
    )


def _build_candidates_section(
    table: pd.DataFrame, ranking: pd.DataFrame, has_frames: bool
) -> Section:
    pairs = table.groupby(["state_a", "state_b"])["ood_score"]
    return Section(
        "The transition states",
        "The best candidates for each pair of states are listed in candidates.csv.",
        pairs.agg(candidates="size", lowest_score="min", highest_score="max"),
        "These features raise the candidates' score above that of ordinary frames.",
        plot_ranking(ranking, top=6),
        "Only committor shots from the candidates can confirm them.",
        Code(_CONFIRMATION_EXAMPLE) if has_frames else None,
    )


def _build_kinetics_sections(
    model: TSDARModel, data: Trajectories, scan: pd.DataFrame | None
) -> list[Section]:
    test = chapman_kolmogorov(model, data)
    deviation = np.abs(test["predicted"] - test["observed"])
    outcome = "passes" if np.all(deviation <= np.maximum(3 * test["error"], 0.05)) else "fails"
    lag_section = Section(
        "Lag time",
        "Rates can be read from the lag at which the timescales level off. For locating "
        "transition states, a shorter lag is sufficient.",
        plots.plot_timescales(implied_timescales(model, data)),
        f"The Chapman–Kolmogorov test {outcome}: repeating the model's step predicts transition "
        f"probabilities at longer lags to within {deviation.max():.3f}. It passes within 0.05, or "
        "within three standard errors.",
        plots.plot_chapman_kolmogorov(test),
    )
    if scan is None:
        return [lag_section]
    scan_section = Section(
        "Number of states",
        "A real state adds nearly 1 to the held-out score, and leaves a gap of 3 or more between "
        "the timescales that the states resolve and the rest.",
        plots.plot_scan(scan),
        scan.drop(columns="model"),
    )
    return [lag_section, scan_section]
