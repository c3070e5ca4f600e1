"""Arguments and options that several commands share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ops_committor_xai.utils.commands import complete_advice
from ops_committor_xai.workflows.state_options import StateOptions

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
POSITIVE_INTEGER = click.IntRange(min=1)
SEED = click.IntRange(min=0)

files = click.argument("files", nargs=-1, required=True, type=EXISTING_FILE)
output_directory = click.option(
    "--out",
    "output_directory",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="The directory for the report, the model and summary.json.",
)
seed = click.option("--seed", default=0, type=SEED, show_default=True, help="The random seed.")
progress = click.option(
    "--progress/--no-progress", default=True, help="Show progress and informational messages."
)
platform = click.option("--platform", help="The OpenMM platform, such as CUDA.")
temperature = click.option(
    "--temperature", type=float, metavar="K", help="For an engine without a thermostat."
)
max_failures = click.option(
    "--max-failures",
    type=click.FloatRange(0, 1),
    default=0.5,
    show_default=True,
    help="Stop if a larger fraction of the shots become unstable or never commit.",
)
features = click.option(
    "--feature",
    "features",
    multiple=True,
    metavar="NAME",
    help="A stored CV or a table's column to learn from. Repeat it for each.  [default: chosen "
    "from the topology and the campaign, or all columns of the table]",
)
top = click.option(
    "--top", type=EXISTING_FILE, help="The topology, for files without one, such as XTC and DCD."
)
stride = click.option("--stride", default=1, type=POSITIVE_INTEGER, help="Use every n-th frame.")
residues = click.option(
    "--residues",
    "selection",
    metavar="SELECTION",
    help="As features, use the positions of these residues: an MDTraj selection, or D:30-340.",
)


def _parse_cv_name(
    _context: click.Context, _option: click.Parameter, name: str | None
) -> str | None:
    if name is not None and not name.strip():
        raise click.UsageError("--write-cv needs a name for the CV, such as q.")
    return name


write_cv = click.option(
    "--write-cv",
    "cv_name",
    metavar="NAME",
    callback=_parse_cv_name,
    help="Write the learned q into each OPS file. An earlier one of that name is kept as NAME_v1.",
)


def add_executor_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --workers and --scheduler, which exclude each other."""

    @click.option(
        "--workers", type=POSITIVE_INTEGER, help="Processes on this machine.  [default: 1]"
    )
    @click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address.")
    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        if arguments["workers"] and arguments["scheduler"]:
            raise click.UsageError("Pass --workers or --scheduler, but not both.")
        command(**arguments)

    return wrapper


def _parse_state_names(
    _context: click.Context, _option: click.Parameter, names: tuple[str, ...]
) -> list[str] | None:
    if len(names) == 1 or len(set(names)) < len(names):
        raise click.BadParameter("pass it once for each state, as in --state A --state B.")
    return list(names) or None


def add_state_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --state, --states-file and --trust, which ``command`` receives as ``state_options``."""

    @click.option(
        "--state",
        "state_names",
        multiple=True,
        metavar="NAME",
        callback=_parse_state_names,
        help="A state in the OPS file or in --states-file. Repeat it for each: first A, then B.",
    )
    @click.option(
        "--states-file",
        type=EXISTING_FILE,
        metavar="PATH",
        help="A Python file that defines the states as OPS volumes, such as `states = [A, B]`. "
        "It is run, and its states are checked against the campaign and replace the stored ones.",
    )
    @click.option(
        "--trust", is_flag=True, help="Run code stored in the OPS file. Only for trusted files."
    )
    @functools.wraps(command)
    def wrapper(
        state_names: list[str] | None, states_file: Path | None, trust: bool, **arguments: Any
    ) -> None:
        command(state_options=StateOptions(state_names, states_file, trust), **arguments)

    return wrapper


def print_result(result: object, output_directory: Path) -> None:
    """Print a workflow's result and the path of its report."""
    click.echo(f"{complete_advice(str(result))}\nReport: {output_directory / 'report.html'}")
