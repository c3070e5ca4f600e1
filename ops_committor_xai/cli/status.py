"""``committor-xai status``: the progress of a collection, an extension or a rate run."""

from __future__ import annotations

from pathlib import Path

import click


@click.command("status", short_help="Show the progress of a running or finished run.")
@click.argument("file", type=click.Path(exists=True, path_type=Path))
def command(file: Path) -> None:
    """Show the progress, throughput, current error and time left of the run that writes FILE.

    FILE is the --out of run, collect, extend or rate. It is read without a lock, so the run is not
    disturbed.
    """
    from ops_committor_xai.workflows.status import read_status

    click.echo("\n\n".join(map(str, read_status(file))))
