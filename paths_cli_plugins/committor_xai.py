"""The package's commands under ``openpathsampling committor-xai``.

Every call of ``openpathsampling`` imports this module, so the package is imported only on use.
"""

import click
from paths_cli import OPSCommandPlugin


@click.command(
    "committor-xai",
    short_help="Learn, explain and use the reaction coordinate",
    add_help_option=False,
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def _forward_arguments(arguments: tuple[str, ...]) -> None:
    from ops_committor_xai.cli.main import main

    main(arguments, prog_name="openpathsampling committor-xai")


PLUGIN = OPSCommandPlugin(command=_forward_arguments, section="Analysis")
