"""``committor-xai collect``: committor shots with the engine and states of an OPS file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ops_committor_xai.cli import options
from ops_committor_xai.utils.commands import format_command
from ops_committor_xai.workflows.state_options import StateOptions

if TYPE_CHECKING:
    from ops_committor_xai.workflows.collection import CollectionMode


@click.command("collect", short_help="Collect more committor shots for a campaign.")
@click.argument("file", type=options.EXISTING_FILE)
@click.option(
    "--out",
    type=options.OUTPUT_FILE,
    help="The shot file, which is resumed if it exists.  [default: tps.shots for tps.nc]",
)
@click.option(
    "--frames",
    "n_frames",
    type=options.POSITIVE_INTEGER,
    help="How many frames to shoot from.  [default: 500; with a budget, 2000 candidates; with "
    "--aimless, 16 chains]",
)
@click.option("--shots", type=options.POSITIVE_INTEGER, help="Total shots per frame.  [default: 4]")
@click.option(
    "--budget", type=options.POSITIVE_INTEGER, help="Total shots, allocated by active learning."
)
@click.option("--hours", type=float, help="The time budget of this run.")
@click.option("--target-error", type=float, help="Stop before the budget at this error in p_B.")
@click.option("--aimless", is_flag=True, help="Spend --budget on aimless shooting.")
@click.option(
    "--from",
    "sources",
    multiple=True,
    type=options.EXISTING_FILE,
    help="Take frames from this trajectory or campaign, not from FILE's paths. Repeatable.",
)
@click.option("--top", type=options.EXISTING_FILE, help="Its topology.  [default: the engine's]")
@click.option(
    "--window",
    type=(str, float, float),
    metavar="CV LOW HIGH",
    help="Only frames in this range of a CV stored in FILE, in nm or radians.",
)
@click.option(
    "--pairs/--no-pairs",
    default=None,
    help="Shoot forward and backward.  [default: only with a budget]",
)
@click.option(
    "--max-length",
    type=options.POSITIVE_INTEGER,
    metavar="FRAMES",
    help="The maximum length of a shot. Raising it continues the shots that reached it.",
)
@click.option("--fixed-length", is_flag=True, help="Run every shot to --max-length.")
@options.max_failures
@click.option(
    "--state-fraction",
    type=click.FloatRange(0, 1),
    default=0.1,
    show_default=True,
    help="The length of the plain runs inside the states, as a fraction of the shots' length.",
)
@options.temperature
@options.platform
@options.add_executor_options
@options.add_state_options
@click.option("--seed", type=options.SEED, help="The random seed of the frames and the shots.")
@options.progress
def command(
    file: Path,
    out: Path | None,
    shots: int | None,
    budget: int | None,
    aimless: bool,
    state_options: StateOptions,
    **arguments: Any,
) -> None:
    """Collect committor shots with the engine and states of the OPS file FILE.

    Each shot is saved when it ends. After any interruption, the same command resumes. FILE is
    only read.
    """
    mode = _select_mode(shots, budget, arguments["hours"], arguments["target_error"], aimless)
    shot_file = out or file.with_suffix(".shots")

    from ops_committor_xai.workflows.collection import collect_shots

    try:
        click.echo(
            collect_shots(
                file, shot_file, mode, state_options, n_shots=shots or budget, **arguments
            )
        )
    except RuntimeError as error:  # Too many failed shots, or a terminated worker.
        raise ValueError(str(error)) from error
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"The same command resumes from {shot_file}.") from None
    flags = {"--out": "report", **state_options.flags}
    click.echo(f"Next: {format_command('analyze', [file, shot_file], flags)}")


def _select_mode(
    shots: int | None,
    budget: int | None,
    hours: float | None,
    target_error: float | None,
    aimless: bool,
) -> CollectionMode:
    has_budget = budget is not None or hours is not None
    if shots and has_budget:
        raise click.UsageError("Pass --shots for each frame, or a budget, but not both.")
    if target_error is not None and not has_budget:
        raise click.UsageError("--target-error needs a budget: --budget or --hours.")
    if aimless and (budget is None or hours is not None or target_error is not None):
        raise click.UsageError(
            "--aimless needs --budget, and takes neither --hours nor --target-error."
        )
    return "aimless" if aimless else "learn" if has_budget else "run"
