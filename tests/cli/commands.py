"""Running the commands, and reading their output."""

import json
import subprocess
import sys

from click.testing import CliRunner

from ops_committor_xai.cli.main import main


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def run_python(*arguments, prefix=(), **options):
    command = [*prefix, sys.executable, "-X", "utf8", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert process.returncode == 0, process.stderr
    return process


def read_summary(output_directory):
    return json.loads((output_directory / "summary.json").read_text(encoding="utf-8"))


def read_page(output_directory):
    return (output_directory / "report.html").read_text(encoding="utf-8")
