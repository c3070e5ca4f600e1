"""``committor-xai run``: from any campaign to the report, collecting what is missing."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ops_committor_xai.cli import options
from ops_committor_xai.workflows.state_options import StateOptions


@click.command("run", short_help="Collect what a campaign lacks, then learn and report.")
@options.files
@options.output_directory
@click.option(
    "--hours",
    type=float,
    default=1.0,
    show_default=True,
    help="The time budget of this run, including the report.",
)
@options.features
@options.write_cv
@click.option(
    "--max-length",
    type=options.POSITIVE_INTEGER,
    metavar="FRAMES",
    help="The maximum length of a shot.  [default: the engine's, raised if too many reach it]",
)
@options.max_failures
@options.temperature
@options.platform
@options.add_executor_options
@options.add_state_options
@options.seed
@options.progress
def command(
    files: tuple[Path, ...], output_directory: Path, state_options: StateOptions, **arguments: Any
) -> None:
    """Collect the shots that a campaign lacks, learn what determines its reaction, and report it.

    FILES are an OPS file with one-way or two-way TPS, TIS or only a path, and optionally further
    campaigns or shot files. The run stops once the grade is good, or the time is spent. Shots are
    saved in DIR/run.shots, and the same command resumes. Only --write-cv modifies FILES.
    """
    from ops_committor_xai.workflows.file_analysis import run_files

    try:
        analysis = run_files(files, output_directory, state_options, **arguments)
    except RuntimeError as error:  # Too many failed shots, or a terminated worker.
        raise ValueError(str(error)) from error
    options.print_result(analysis, output_directory)
