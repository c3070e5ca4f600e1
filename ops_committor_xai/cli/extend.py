"""``committor-xai extend``: more steps for a TPS campaign, guided by a model that learns."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ops_committor_xai.cli import options
from ops_committor_xai.utils.commands import format_command
from ops_committor_xai.workflows.state_options import StateOptions


@click.command("extend")
@click.argument("file", type=options.EXISTING_FILE)
@click.option(
    "--steps", required=True, type=options.POSITIVE_INTEGER, help="The number of steps to add."
)
@click.option(
    "--out",
    type=options.OUTPUT_FILE,
    help="The file for the new steps.  [default: tps_part2.nc for tps.nc]",
)
@click.option("--model", type=options.EXISTING_FILE, help="A model file to start with.")
@click.option(
    "--freeze/--learn",
    default=None,
    help="Keep the model fixed, for production, or continue training it.  [default: as in the "
    "last run, and at first --learn]",
)
@click.option(
    "--restart", is_flag=True, help="Discard the stored model, and learn anew from FILE's shots."
)
@click.option(
    "--temperature",
    type=float,
    metavar="K",
    help="For an engine without a thermostat: sample at this temperature, not at constant energy.",
)
@click.option("--max-length", type=int, metavar="FRAMES", help="The maximum length of a path.")
@click.option(
    "--walker/--no-walker", default=None, help="Also keep every transition path, with a weight."
)
@options.platform
@options.add_state_options
@options.seed
@options.progress
def command(
    file: Path,
    steps: int,
    out: Path | None,
    model: Path | None,
    state_options: StateOptions,
    **arguments: Any,
) -> None:
    """Add guided shooting steps to the TPS campaign in FILE.

    The run learns from the shots in FILE, and continues from its last path and step number. It
    writes a new file and does not modify FILE. To continue again, also after an interruption,
    extend that new file.
    """
    from ops_committor_xai.models.files import load_model
    from ops_committor_xai.sampling.guided.extending import extend_campaign

    arguments |= {
        "model": model and load_model(model),
        "states": state_options.load_states([file]),
        "trust": state_options.trust,
    }
    # An omitted option keeps the value of the previous run.
    keywords = {name: value for name, value in arguments.items() if value is not None}
    try:
        click.echo(extend_campaign(file, steps, out, **keywords))
    except (KeyboardInterrupt, OSError) as error:
        if resume_path := getattr(error, "resume_path", None):
            flags = {"--platform": arguments["platform"], **state_options.flags}
            error.args = (f"{error} `{_format_resumption(resume_path, flags)}`",)
        raise


def _format_resumption(path: Path, flags: dict[str, object]) -> str:
    """Format the command that runs the remaining steps of the interrupted extension ``path``."""
    from ops_committor_xai.workflows.status import read_status

    status = read_status(path)[0]
    step_count = max((status.target_count or 0) - status.count, 1)
    return format_command("extend", [path], {"--steps": step_count, **flags})
