"""``committor-xai demo``: the complete workflow on a ready-made system."""

from __future__ import annotations

from pathlib import Path

import click

from ops_committor_xai.cli import options


@click.command("demo")
@click.argument(
    "system",
    default="alanine",
    type=click.Choice(["alanine", "nacl", "alanine-water", "magnesium-rna"]),
)
@options.output_directory
@click.option(
    "--simulate",
    is_flag=True,
    help="For a solvated system: run its simulations, for about half an hour, instead of "
    "using the shots bundled with the package.",
)
@click.option(
    "--steps",
    default=400,
    show_default=True,
    type=click.IntRange(min=20),
    help="For alanine: the length of the TPS campaign.",
)
@options.seed
@options.progress
def command(
    system: str, output_directory: Path, simulate: bool, steps: int, seed: int, progress: bool
) -> None:
    """Run the complete workflow on a ready-made system.

    By default that is alanine dipeptide in vacuum, simulated from scratch in about a minute.
    """
    if system == "alanine":
        from ops_committor_xai.workflows.demo import run_demo

        analysis = run_demo(output_directory, n_steps=steps, seed=seed, progress=progress)
    else:
        from ops_committor_xai.workflows.studies.run import run_study

        analysis = run_study(
            system, output_directory, simulate=simulate, seed=seed, progress=progress
        )
    options.print_result(analysis, output_directory)
