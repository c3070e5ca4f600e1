"""Complete shell commands for the advice in messages and reports.

A message names an option as ``(--switch)``, ``(--option VALUE)``, or ``larger name= (--option)``,
which doubles the user's value. While a command runs, `complete_advice` appends that command with
the option applied.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from ops_committor_xai.utils.types import FilePath

_PROGRAM = "committor-xai"
_ADVISED_OPTION = re.compile(r"\((--[a-z][a-z-]*)(?: ([^\s()]+))?\)")
_ADVISED_INCREASE = re.compile(r"\blarger [^.;]*")


class OptionSpec(NamedTuple):
    """All flags of an option, such as ``--pairs`` and ``--no-pairs``, and its value count."""

    flags: Sequence[str]
    value_count: int


@dataclass(frozen=True)
class Invocation:
    """A command's name and arguments as the user typed them, and the options that it accepts."""

    arguments: Sequence[str]
    options: Sequence[OptionSpec] = ()

    def __str__(self) -> str:
        return shlex.join([_PROGRAM, *self.arguments])

    def double_value(self, flag: str) -> str:
        """Return twice the number that the user passed for ``flag``, or "" if there is none."""
        words = [word for token in self.arguments for word in token.split("=", 1)]
        value = next((value for name, value in pairwise(words) if name == flag), "")
        with suppress(ValueError):
            return str(2 * int(value)) if value.isdecimal() else f"{2 * float(value):g}"
        return ""

    def apply_option(self, flag: str, values: Sequence[str]) -> Invocation | None:
        """Set an option. Return None if it is unknown, lacks a value, or is already set so."""
        spec = next((spec for spec in self.options if flag in spec.flags), None)
        if spec is None or spec.value_count != len(values):
            return None
        end = self.arguments.index("--") if "--" in self.arguments else len(self.arguments)
        kept, tokens = [], iter(self.arguments[:end])
        for token in tokens:
            name, separator, value = token.partition("=")
            if name not in spec.flags:
                kept.append(token)
                continue
            old_values = [value] if separator else [next(tokens, "") for _ in values]
            if (name, old_values) == (flag, list(values)):
                return None
        return Invocation([*kept, flag, *values, *self.arguments[end:]], self.options)


_INVOCATION: ContextVar[Invocation | None] = ContextVar("invocation", default=None)


@contextmanager
def set_invocation(invocation: Invocation) -> Iterator[None]:
    """Make ``invocation`` the running command."""
    token = _INVOCATION.set(invocation)
    try:
        yield
    finally:
        _INVOCATION.reset(token)


def get_invocation() -> Invocation | None:
    """Return the running command, or None in a call from Python."""
    return _INVOCATION.get()


def complete_advice(text: str) -> str:
    """Append the running command once for each option that ``text`` advises and it lacks."""
    if (invocation := get_invocation()) is None:
        return text
    options = _ADVISED_OPTION.findall(text)
    for clause in _ADVISED_INCREASE.findall(text):
        flags = [flag for flag, value in _ADVISED_OPTION.findall(clause) if not value]
        options += [(flag, invocation.double_value(flag)) for flag in flags]
    sentences = [
        f"With {flag}: `{advised}`"
        for flag, value in dict.fromkeys(options)
        if (advised := invocation.apply_option(flag, value.split()))
    ]
    return " ".join([text, *(sentence for sentence in sentences if sentence not in text)])


def format_command(name: str, files: Sequence[FilePath], options: Mapping[str, object]) -> str:
    """Format a command for a POSIX shell.

    An option is omitted if its value is None or False, and is repeated for each item of a list.
    """
    paths = [os.fspath(file) for file in files]
    arguments = [name, *(f"./{path}" if path.startswith("-") else path for path in paths)]
    for flag, value in options.items():
        for item in value if isinstance(value, list | tuple) else [value]:
            if item is True:
                arguments.append(flag)
            elif item is not None and item is not False:
                arguments += [flag, f"{item:g}" if isinstance(item, float) else str(item)]
    return str(Invocation(arguments))
