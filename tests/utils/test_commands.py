import shlex

import pytest

from ops_committor_xai.utils.commands import (
    Invocation,
    OptionSpec,
    complete_advice,
    format_command,
    set_invocation,
)

OPTIONS = [
    OptionSpec(["--trust"], 0),
    OptionSpec(["--pairs", "--no-pairs"], 0),
    OptionSpec(["--max-failures"], 1),
]


def test_format_command_survives_shell_parsing():
    files = ["my run's $HOME;.nc", "-dash.shots"]
    options = {
        "--state": ["C 7", "α*"],
        "--trust": True,
        "--top": None,
        "--hours": 1.0,
        "--seed": 0,
    }
    assert shlex.split(format_command("run", files, options)) == [
        *["committor-xai", "run", files[0], "./-dash.shots", "--state", "C 7", "--state", "α*"],
        *["--trust", "--hours", "1", "--seed", "0"],
    ]


@pytest.mark.parametrize(
    ("arguments", "text", "expected"),
    [
        ("collect 'a b.nc'", "trust=True (--trust)", "collect 'a b.nc' --trust"),
        ("collect -- -a.nc", "trust=True (--trust)", "collect --trust -- -a.nc"),
        ("collect a --pairs", "(--no-pairs)", "collect a --no-pairs"),
        ("collect --max-failures 0.5 a", "(--max-failures 1)", "collect a --max-failures 1"),
        ("collect --max-failures=0.5 a", "(--max-failures 1)", "collect a --max-failures 1"),
        ("collect a --trust", "trust=True (--trust)", None),
        ("collect a --max-failures=1", "(--max-failures 1)", None),
        ("collect a", "max_failures= (--max-failures)", None),
        (
            "collect a --max-failures=0.2",
            "a larger x= (--max-failures)",
            "collect a --max-failures 0.4",
        ),
        ("collect a", "a larger x= (--max-failures)", None),
        ("collect a", "(--unknown)", None),
    ],
)
def test_complete_advice_appends_only_commands_that_differ(arguments, text, expected):
    with set_invocation(Invocation(shlex.split(arguments), OPTIONS)):
        completed = complete_advice(text)
        assert complete_advice(completed) == completed
    assert completed.endswith(f"`committor-xai {expected}`") if expected else completed == text
    assert complete_advice(text) == text
