"""``committor-xai compare``: differences between mutants, ions or temperatures."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ops_committor_xai.cli import options
from ops_committor_xai.workflows.state_options import StateOptions


def _parse_systems(
    context: click.Context, parameter: click.Parameter, arguments: Sequence[str]
) -> dict[str, list[Path]]:
    """Group the files by name. A plain file is named by its stem, or its path if stems repeat."""
    stems = [Path(argument).stem for argument in arguments]
    systems: dict[str, list[Path]] = {}
    for argument, stem in zip(arguments, stems, strict=True):
        name, separator, file = argument.partition("=")
        if not separator or Path(argument).exists():
            name, file = stem if stems.count(stem) == 1 else argument, argument
        path = options.EXISTING_FILE.convert(file, parameter, context)
        systems.setdefault(name, []).append(Path(path))  # type: ignore[arg-type]
    if len(systems) < 2:
        raise click.BadParameter("pass the files of two or more systems, as in wt.shots a5g.shots.")
    return systems


@click.command("compare", short_help="Compare the reactions of mutants, ions or temperatures.")
@click.argument(
    "systems", metavar="[NAME=]FILE...", nargs=-1, required=True, callback=_parse_systems
)
@options.output_directory
@options.features
@options.add_state_options
@options.seed
@options.progress
def command(
    systems: dict[str, list[Path]],
    output_directory: Path,
    state_options: StateOptions,
    **arguments: Any,
) -> None:
    """Learn the committor of each system, and report how it differs from the first.

    Each FILE is an OPS campaign, a shot file or a table of one system. Files with the same NAME
    are pooled, as in: wt=wt.nc wt=wt.shots mutant=mutant.shots
    """
    from ops_committor_xai.workflows.comparison import compare_files

    comparison = compare_files(systems, output_directory, state_options, **arguments)
    options.print_result(comparison, output_directory)
