"""The entry point, which prints errors and warnings as single messages."""

from __future__ import annotations

import copy
import gc
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, override

import click

from ops_committor_xai.cli import (
    analyze,
    classify,
    collect,
    compare,
    demo,
    extend,
    rate,
    run,
    states,
    status,
)
from ops_committor_xai.utils.commands import Invocation, OptionSpec, complete_advice, set_invocation
from ops_committor_xai.utils.full_disk import detect_full_disk
from ops_committor_xai.utils.progress import CommittorWarning
from ops_committor_xai.utils.silencing import suppress_library_output

# Each command imports its workflow when it runs, so that --help loads neither torch nor numba.
COMMANDS = {
    str(module.command.name): module.command
    for module in (demo, run, analyze, collect, extend, rate, compare, status, states, classify)
}

_DEFAULT_INTERRUPT_MESSAGE = "Your files are intact, and the same command can be run again."


class _CommandGroup(click.Group):
    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command = super().get_command(ctx, cmd_name)
        return command and _add_full_disk_detection(command)

    @override
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, remaining_args = super().resolve_command(ctx, args)
        specs = [
            OptionSpec(
                [*option.opts, *option.secondary_opts], 0 if option.is_flag else option.nargs
            )
            for option in (command.params if command else ())
            if isinstance(option, click.Option)
        ]
        ctx.with_resource(set_invocation(Invocation(tuple(args), specs)))
        return name, command, remaining_args

    @override
    def invoke(self, ctx: click.Context) -> object:
        with _show_only_committor_warnings():
            try:
                return super().invoke(ctx)
            except (ValueError, OSError, ImportError) as error:
                if ctx.params["debug"]:
                    raise
                raise click.ClickException(complete_advice(str(error))) from error
            except KeyboardInterrupt as interrupt:
                click.echo(f"\nStopped. {str(interrupt) or _DEFAULT_INTERRUPT_MESSAGE}", err=True)
                raise SystemExit(130) from None
            finally:
                gc.collect()  # An OPS storage that is alive at exit prints a spurious error.


def _add_full_disk_detection(command: click.Command) -> click.Command:
    """Return a copy of ``command`` that reports a full disk at its output path."""

    def run_command(**arguments: Any) -> object:
        assert command.callback is not None
        # Without --out, a command writes next to its input file.
        paths = map(arguments.get, ("output_directory", "out"))
        default_directory = Path(arguments.get("file", "")).parent.absolute()
        with detect_full_disk(next(filter(None, paths), default_directory)):
            return command.callback(**arguments)

    wrapped_command = copy.copy(command)
    wrapped_command.callback = run_command
    return wrapped_command


@contextmanager
def _show_only_committor_warnings() -> Iterator[None]:
    """Print each `CommittorWarning` as one line, and suppress the libraries' output."""
    is_worker_filter_set = "PYTHONWARNINGS" in os.environ
    os.environ.setdefault("PYTHONWARNINGS", "ignore")  # Worker processes inherit this.
    try:
        with suppress_library_output(), warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("default", category=CommittorWarning)
            warnings.showwarning = _show_warning
            yield
    finally:
        if not is_worker_filter_set:
            del os.environ["PYTHONWARNINGS"]


def _show_warning(
    message: Warning | str, category: type[Warning], *_args: object, **_kwargs: object
) -> None:
    # A library that is imported later can put its own filter in front of "ignore".
    if issubclass(category, CommittorWarning):
        click.echo(f"Warning: {complete_advice(str(message))}", err=True)


@click.group(cls=_CommandGroup, commands=COMMANDS)
@click.version_option(package_name="ops_committor_xai")
@click.option("--debug", is_flag=True, help="Show the traceback of an error.")
def main(debug: bool) -> None:
    """Learn, explain and use reaction coordinates from OpenPathSampling campaigns."""
