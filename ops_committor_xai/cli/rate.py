"""``committor-xai rate``: rates and free energies from path sampling."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ops_committor_xai.cli import options
from ops_committor_xai.workflows.state_options import StateOptions


@click.command("rate", short_help="Compute rates and free energies by path sampling.")
@click.argument("file", type=options.EXISTING_FILE)
@click.option(
    "--out",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="The directory for the report and the run.  [default: tps_rates for tps.nc]",
)
@click.option(
    "--shots",
    "n_shots",
    type=options.POSITIVE_INTEGER,
    help="Total two-way shots.  [default: 10000, unless another limit is given]",
)
@click.option("--hours", type=float, help="The time budget of this run.")
@click.option("--target-error", type=float, help="Stop at this error in ln k.")
@click.option(
    "--cv",
    "cv_names",
    multiple=True,
    metavar="NAME",
    help="A stored CV to record, and to plot the free energy along. Repeatable.",
)
@click.option(
    "--feature",
    "feature_names",
    multiple=True,
    metavar="NAME",
    help="A stored CV to learn the committor from. Repeatable.  [default: automatic]",
)
@click.option(
    "--coordinate", "coordinate_name", metavar="NAME", help="A stored CV to use, without learning."
)
@click.option("--trajectories", is_flag=True, help="Store all frames, to evaluate any CV later.")
@click.option(
    "--chains",
    "n_chains",
    type=click.IntRange(min=2),
    default=4,
    show_default=True,
    help="Independent chains. Each occupies up to about 12 workers.",
)
@click.option(
    "--max-length",
    type=options.POSITIVE_INTEGER,
    metavar="FRAMES",
    help="The maximum length of a path.",
)
@options.temperature
@options.platform
@options.add_executor_options
@click.option(
    "--flux",
    type=(str, float),
    multiple=True,
    metavar="STATE FLUX",
    help="For TIS without the minus move: the flux through a state's first interface, in 1/ps.",
)
@click.option(
    "--discard",
    type=click.IntRange(min=0),
    default=0,
    metavar="STEPS",
    help="For TIS: initial steps to discard.",
)
@options.add_state_options
@click.option("--seed", type=options.SEED, help="The random seed.")
@options.progress
def command(
    file: Path,
    output_directory: Path | None,
    state_options: StateOptions,
    flux: tuple[tuple[str, float], ...],
    **arguments: Any,
) -> None:
    """Compute the rates between the states of FILE, which is only read.

    From a TPS campaign, this samples with its engine into DIR/run.rates, and the same command
    resumes after any interruption. A TIS campaign or a .rates file is reweighted without sampling.
    """
    output_directory = output_directory or file.with_name(f"{file.stem}_rates")
    budget = {name: arguments.pop(name) for name in ("n_shots", "hours", "target_error")}

    from ops_committor_xai.workflows.rates import estimate_rates

    try:
        paths = estimate_rates(
            file, output_directory, state_options, budget, flux=dict(flux), **arguments
        )
    except RuntimeError as error:  # Too many failed shots, or a terminated worker.
        raise ValueError(str(error)) from error
    options.print_result(paths, output_directory)
