"""``committor-xai states``: states and transition states in unbiased trajectories."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ops_committor_xai.cli import options


@click.command("states", short_help="Find states and transition states in unbiased trajectories.")
@options.files
@options.output_directory
@options.top
@click.option(
    "--lag",
    required=True,
    type=options.POSITIVE_INTEGER,
    help="The lag time, in frames after the stride.",
)
@click.option(
    "--n-states", type=click.IntRange(min=2), help="By default, chosen from 2 to 5 by the data."
)
@click.option(
    "--candidates",
    "n_candidates",
    default=50,
    show_default=True,
    type=options.POSITIVE_INTEGER,
    help="The maximum number of frames to write for each pair of states.",
)
@options.residues
@options.stride
@options.seed
@options.progress
def command(files: tuple[Path, ...], output_directory: Path, **arguments: Any) -> None:
    """Find states and transition states in unbiased trajectories, with TS-DAR."""
    from ops_committor_xai.workflows.state_discovery import discover_states

    report = discover_states(files, output_directory, **arguments)
    options.print_result(f"{report.finding}\n{report.verdict}", output_directory)
