"""The inputs, temperature and masses of OPS's GROMACS engine, which it does not expose."""

from __future__ import annotations

import hashlib
import re
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any

from openpathsampling.engines.gromacs.engine import GromacsEngine

from ops_committor_xai.data.engines.comparison import (
    find_difference,
    format_difference,
    parse_number,
)

# Settings of the output, the length, the initial velocities, the seeds and the include path.
_IRRELEVANT_SETTINGS = re.compile(
    r"nst(xout.*|vout|fout|log|energy|calcenergy|xtcout|eps)|compressed-x-.*|xtc-.*|energygrps"
    r"|gen-.*|.*seed|continuation|title|include|tinit|init-step|simulation-part"
)
# The grompp options whose files affect the forces: restraint positions and index groups.
_INPUT_FILE_OPTIONS = ("-r", "-rb", "-n", "-ref")


def parse_mdp(contents: str) -> dict[str, str]:
    """Parse an mdp file, with keys normalized to the form ``ref-t``."""
    lines = (line.partition(";")[0].partition("=") for line in contents.splitlines())
    return {
        key.strip().lower().replace("_", "-"): value.strip()
        for key, _, value in lines
        if value.strip()
    }


def parse_inputs(mdp_contents: str, top_contents: str) -> dict[str, Any]:
    """Describe the mdp and top files without their defaults and includes, as OPS stores them."""
    return {"mdp": parse_mdp(mdp_contents), "topology": _parse_topology(top_contents)}


def preprocess_inputs(engine: GromacsEngine) -> dict[str, Any]:
    """Describe an engine's inputs, with the defaults and includes that grompp resolves."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_input = str(Path(temporary_directory, "system.tpr"))
        run_grompp(engine, engine.mdp, run_input, "-pp", f"{run_input}.top")
        mdp, top = (Path(f"{run_input}.{x}").read_text(errors="replace") for x in ("mdp", "top"))
    files = {
        f"file of {option}": hashlib.sha256(Path(path).read_bytes()).hexdigest()
        for option, path in pairwise(shlex.split(engine.options["grompp_args"]))
        if option in _INPUT_FILE_OPTIONS and Path(path).is_file()
    }
    inputs = parse_inputs(engine.mdp_contents, engine.top_contents)
    return inputs | {"preprocessed": parse_inputs(mdp, top), "files": files}


def find_input_difference(first: Mapping[str, Any], second: Mapping[str, Any]) -> str | None:
    """Describe the first difference between two descriptions of inputs, or return None."""
    parts = [inputs.get("preprocessed", inputs) for inputs in (first, second)]
    for key in sorted({*first["mdp"], *second["mdp"]}):
        # Without grompp a default is unknown, and matches only a setting that is off.
        values = [part["mdp"].get(key, "no") for part in parts]
        one, other = map(_normalize_setting, values)
        if not _IRRELEVANT_SETTINGS.fullmatch(key) and find_difference(one, other, key):
            return format_difference(f"the mdp setting {key}", *values)
    if not ("preprocessed" in first and "preprocessed" in second):
        parts = [first, second]
    for lines in zip_longest(*(part["topology"] for part in parts), fillvalue=""):
        one, other = ([*map(parse_number, line.split())] for line in lines)
        if find_difference(one, other, ""):
            return format_difference("a line of the topology", *map(repr, lines))
    return find_difference(first.get("files"), second.get("files"), "grompp_args")


def get_thermostat_temperature(mdp: Mapping[str, str]) -> float | None:
    """Return the temperature that all groups are coupled to, or None if there is none."""
    is_stochastic = mdp.get("integrator", "md").lower() in ("sd", "bd")
    is_coupled = is_stochastic or mdp.get("tcoupl", "no").lower() != "no"
    temperatures = {float(value) for value in mdp.get("ref-t", "").split()}
    return temperatures.pop() if is_coupled and len(temperatures) == 1 else None


def read_masses(engine: GromacsEngine) -> list[float]:
    """Read the masses from GROMACS: they may be repartitioned, and are 0 for virtual sites."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_input = str(Path(temporary_directory, "system.tpr"))
        run_grompp(engine, engine.mdp, run_input)
        listing = _run_gmx(engine, "dump", "-s", run_input)
    overview, *molecules = re.split(r"\bmoltype \(\d+\):", listing)
    masses_by_type = [
        re.findall(r"atom\[\s*\d+\]=\{.*?\bm=\s*([^,]+),", text) for text in molecules
    ]
    blocks = re.findall(r"moltype\s*= (\d+).*\n\s*#molecules\s*= (\d+)", overview)
    return [
        float(mass)
        for molecule_type, count in blocks
        for mass in masses_by_type[int(molecule_type)] * int(count)
    ]


def run_grompp(engine: GromacsEngine, mdp: str, run_input: str, *extra_arguments: str) -> None:
    """Create a run input file. Unlike OPS's call, this prints nothing and raises on failure."""
    files = ["-c", engine.gro, "-p", engine.top, "-f", mdp, "-o", run_input]
    user_arguments = shlex.split(engine.options["grompp_args"])
    _run_gmx(engine, "grompp", *files, "-po", f"{run_input}.mdp", *extra_arguments, *user_arguments)


def _run_gmx(engine: GromacsEngine, tool: str, *arguments: str) -> str:
    command = [*shlex.split(engine.options["gmx_executable"] + tool), *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        raise OSError(f"`{shlex.join(command)}` failed:\n{process.stderr[-2000:]}")
    return process.stdout


def _parse_topology(contents: str) -> list[str]:
    """Return a top file's lines, without comments, the title and the directories of includes."""
    contents = re.sub(r"\[\s*system\s*\][^\[]*", "", re.sub(r";.*", "", contents))
    contents = re.sub(r'(#include\s*")[^"]*/(?=[^"/]*\.ff/)', r"\1", contents)
    lines = (re.sub(r"([][])", r" \1 ", line).split() for line in contents.splitlines())
    return [" ".join(words) for words in lines if words]


def _normalize_setting(value: str) -> list[float | str]:
    """Parse an mdp value. GROMACS ignores case, dashes and underscores in keywords."""
    words = (parse_number(word) for word in value.lower().split())
    normalized = [re.sub("[-_]", "", word) if isinstance(word, str) else word for word in words]
    return [0.0 if word in ("no", "none") else word for word in normalized]
