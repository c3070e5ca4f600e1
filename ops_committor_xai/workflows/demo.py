"""The complete main workflow, on real dynamics of alanine dipeptide in vacuum."""

from __future__ import annotations

from pathlib import Path

from ops_committor_xai.io.cv_writer import write_cv
from ops_committor_xai.io.paths import read_paths
from ops_committor_xai.sampling.collector.collector import CommittorCollector
from ops_committor_xai.systems.alanine import alanine_dipeptide
from ops_committor_xai.utils.atomic_files import replace_atomically
from ops_committor_xai.utils.progress import log_info
from ops_committor_xai.workflows.analysis import Analysis, analyze
from ops_committor_xai.workflows.reports.report import prepare_output_directory

_COMMAND = "demo alanine"
_SHOTS_PER_FRAME = 12


def run_demo(
    output_directory: Path, *, n_steps: int = 400, seed: int = 0, progress: bool = True
) -> Analysis:
    """Sample paths, shoot from them, learn and explain q, and store q in the campaign.

    A second run with the same ``output_directory`` reuses the existing campaign and shots.
    """
    prepare_output_directory(output_directory, _COMMAND)
    alanine = alanine_dipeptide(seed=seed)
    campaign, shot_file = output_directory / "alanine_tps.nc", output_directory / "alanine.shots"

    log_info(f"1/4  Two-way TPS with stock OPS: {campaign}", show=progress)
    if not campaign.exists():
        with replace_atomically(campaign) as temporary_path:
            alanine.run_tps(temporary_path, n_steps, seed=seed, progress=progress)

    log_info(f"2/4  More shots from its paths: {shot_file}", show=progress)
    frames = read_paths(campaign).sample(2 * n_steps, seed)
    collector = CommittorCollector(
        alanine.engine, alanine.states, shot_file, seed=seed, progress=progress
    )
    collector.run(frames, _SHOTS_PER_FRAME)

    log_info("3/4  Learning the coordinate and explaining it", show=progress)
    analysis = analyze([campaign, shot_file], seed=seed, progress=progress)
    report = analysis.build_report("What determines the isomerization of alanine dipeptide")
    report.command = _COMMAND
    report.write(output_directory)

    log_info("4/4  Storing q in the campaign", show=progress)
    write_cv(campaign, analysis.model.to_cv("q"), progress=progress)
    return analysis
