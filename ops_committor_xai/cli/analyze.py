"""``committor-xai analyze``: from campaigns or tables to the report."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ops_committor_xai.cli import options
from ops_committor_xai.workflows.state_options import StateOptions


def _parse_names(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> list[str] | None:
    if text and "," not in text:
        raise click.BadParameter(f"expected two or more comma-separated names, got {text!r}.")
    return [name.strip() for name in text.split(",")] if text else None


def _parse_count_or_name(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> int | str | None:
    return int(text) if text and text.isdecimal() else text


@click.command("analyze")
@options.files
@options.output_directory
@options.write_cv
@options.features
@click.option(
    "--preset",
    type=click.Choice(["default", "linear", "review", "magnesium", "relaxation"]),
    default="default",
    help="The model type.",
)
@click.option(
    "--relaxation/--no-relaxation",
    default=None,
    help="Also fit a relaxation model, which runs dynamics.  [default: if it takes under a minute]",
)
@click.option("--workers", type=options.POSITIVE_INTEGER, help="Processes for the relaxations.")
@options.add_state_options
@options.seed
@options.progress
@click.option("--counts", metavar="A,B", callback=_parse_names, help="Tables: the count columns.")
@click.option("--fraction", metavar="NAME", help="Tables: the column of observed p_B.")
@click.option(
    "--shots", metavar="NAME|N", callback=_parse_count_or_name, help="Tables: the shots per row."
)
@click.option(
    "--label",
    multiple=True,
    metavar="NAME",
    help="Tables: the column of each shot's outcome. Pass two for forward and backward halves.",
)
@click.option(
    "--pairs/--no-pairs",
    default=None,
    help="Tables: the shots are forward and backward halves of two-way shots, or are independent.",
)
@click.option("--ignore", multiple=True, metavar="NAME", help="Tables: a column to exclude.")
@click.option("--blocks", metavar="NAME", help="Tables: the column of each row's path or block.")
@click.option(
    "--names",
    metavar="A,B,...",
    callback=_parse_names,
    help="Tables: names that replace the header.",
)
@click.option("--sheet", metavar="NAME", help="Tables: the sheet of a workbook.")
@click.option("--decimal", type=click.Choice([".", ","]), help="Tables: the decimal mark.")
def command(
    files: tuple[Path, ...],
    output_directory: Path,
    cv_name: str | None,
    features: tuple[str, ...],
    preset: str,
    relaxation: bool | None,
    workers: int | None,
    state_options: StateOptions,
    seed: int,
    progress: bool,
    **table_options: Any,
) -> None:
    """Learn what determines the reaction in FILES, and report it.

    FILES are OPS campaigns (.nc or .db), shot files or tables. Only --write-cv modifies them.
    """
    from ops_committor_xai.workflows.file_analysis import OptionError, analyze_files

    try:
        analysis = analyze_files(
            files,
            output_directory,
            state_options,
            table_options,
            features=features,
            preset=preset,
            relaxation=relaxation,
            workers=workers,
            cv_name=cv_name,
            seed=seed,
            progress=progress,
        )
    except OptionError as error:
        raise click.UsageError(str(error)) from error
    options.print_result(analysis, output_directory)
