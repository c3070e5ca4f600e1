import json
import lzma
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.reference import campaigns

HERE = Path(__file__).parent
SCRIPT_ENVIRONMENT = os.environ | {"PYTHONPATH": str(HERE.parents[1])}
"""Lets the scripts in this directory import ``benchmarks``."""
_IN_BOTH_FORMATS = [
    "tps",
    "committor",
    "capped:40",
    "tis",
    "one_way:8",
    "three_states",
    "alanine:12",
]
_CAMPAIGNS = {
    ".db": [
        *_IN_BOTH_FORMATS,
        "alanine_committor:4",
        "wider:6",
        "mstis",
        "blowing_up",
        "overdamped_committor:6",
        "vectors:6",
    ],
    ".nc": [
        *_IN_BOTH_FORMATS,
        *["alanine_committor:4", "capped_committor:15", "fixed", "kicks:4", "forward_first:12"],
        *["both_ways:12", "uncached:6", "vectors:6", "own_modifier:4", "two_types:6", "single"],
    ],
}


def run_script(name, *arguments):
    """Run a script of this directory in a new process, and return its standard output."""
    command = [sys.executable, HERE / name, *map(str, arguments)]
    process = subprocess.run(
        command, env=SCRIPT_ENVIRONMENT, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def start_script(name, *arguments):
    """Start a script of this directory, with pipes to its standard input and output."""
    command = [sys.executable, HERE / name, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=SCRIPT_ENVIRONMENT, text=True, **pipes)


def decompress_fixture(name, directory):
    """Decompress ``<name>.xz`` of this directory, and return the path of the result."""
    file = directory / name
    file.write_bytes(lzma.decompress((HERE / f"{name}.xz").read_bytes()))
    return file


def read_engine_log(file):
    """Read the log of the engine calls in each step of a campaign."""
    return json.loads(file.with_name(file.name + ".json").read_text())


@pytest.fixture(scope="session")
def get_campaign(tmp_path_factory):
    """Return the path of a read-only campaign that stock OPS ran, such as ``tps.nc``."""
    directory = tmp_path_factory.mktemp("campaigns")

    generated_suffixes = set()

    def get_path(name):
        file = directory / name
        if file.suffix not in generated_suffixes:
            generated_suffixes.add(file.suffix)
            run_script(campaigns.__file__, directory, file.suffix, *_CAMPAIGNS[file.suffix])
        return file

    yield get_path
    shutil.rmtree(directory)  # Even the smallest .nc file takes 85 MB.


@pytest.fixture
def copy_campaign(get_campaign, tmp_path):
    """Copy a campaign to a directory whose name has spaces and accents."""
    directory = tmp_path / "mes données 100% #1"
    directory.mkdir()
    yield lambda name: Path(shutil.copy(get_campaign(name), directory))
    shutil.rmtree(directory)
