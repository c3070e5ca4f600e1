"""The output of every workflow: ``report.html``, ``summary.json`` and ``model.ocx``."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.models.model import Model
from ops_committor_xai.utils.atomic_files import make_directory, require_writable
from ops_committor_xai.utils.commands import complete_advice
from ops_committor_xai.utils.file_sets import FileWriter, lock_directory, replace_files
from ops_committor_xai.utils.full_disk import detect_full_disk
from ops_committor_xai.utils.types import FilePath
from ops_committor_xai.workflows.reports.methods import build_methods_section
from ops_committor_xai.workflows.reports.page import (
    Part,
    Section,
    create_figure_writers,
    write_page,
)
from ops_committor_xai.workflows.reports.provenance import (
    build_provenance,
    build_provenance_section,
)

PAGE_FILE, SUMMARY_FILE, MODEL_FILE = "report.html", "summary.json", "model.ocx"

# A version 1 summary lists neither its command nor its files. One of its keys identifies both.
_VERSION_1_RESULTS = {
    "held_out_loss": ("analyze", []),
    "held_out_vamp2": ("states", ["candidates.csv", "candidates.pdb", "candidates.dcd"]),
    "held_out_mcc": ("classify", ["importance.pdb"]),
}
_VERSION_1_DEMO_FILES = ["importance.pdb", "transition_states.pdb"]


@dataclass
class Report:
    """The content of an output directory, which a workflow assembles and then writes.

    Attributes
    ----------
    title : str
        Heading of the page.
    model : Model or None
        The model that the report describes. Its notes precede ``notes`` on the page.
    finding, verdict : str
        The main result, and how reliable it is. They open both the page and the summary.
    summary : dict
        The other entries of ``summary.json``.
    sections, appendix : list of Section
        The body of the page. ``appendix`` stays last when sections are added.
    notes : list of str
        Caveats about the report itself.
    command : str
        The command that produces this kind of result. Only the same command replaces it.
    attachments : dict
        Additional files of the result. Each name maps to a function that writes to a given path.
    inputs : list of Path
        The files that the result was computed from.
    dynamics : Dynamics or None
        The dynamics that produced the data, if they are known.
    methods : list of str
        The first sentences of the methods paragraph, before each section's ``method``. A key such
        as ``[@shap]`` cites a reference.
    """

    title: str
    model: Model | None
    finding: str
    verdict: str
    summary: dict[str, Any] = field(default_factory=dict)
    sections: list[Section] = field(default_factory=list)
    appendix: list[Section] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    command: str = "analyze"
    attachments: dict[str, FileWriter] = field(default_factory=dict)
    inputs: list[Path] = field(default_factory=list)
    dynamics: Dynamics | None = None
    methods: list[str] = field(default_factory=list)

    def add_section(self, title: str, *parts: Part, method: str = "") -> None:
        """Append a section to the body of the page."""
        self.sections.append(Section(title, *parts, method=method))

    def write(self, output_directory: FilePath) -> Path:
        """Replace the directory's result as a whole, and return the page's path.

        Each figure is also written as a PDF file, with its data as a CSV file.
        The summary is strict JSON: a value that could not be measured is ``null``.
        """
        directory = prepare_output_directory(output_directory, self.command)
        writers = self.attachments | (
            {MODEL_FILE: self.model.save} if self.model is not None else {}
        )
        provenance = build_provenance(self.inputs, self.dynamics)
        sections = [*self.sections, *self.appendix]
        methods = [*self.methods, *(section.method for section in sections if section.method)]
        sections += build_provenance_section(provenance), build_methods_section(methods, provenance)
        writers |= create_figure_writers(sections)
        writers[PAGE_FILE] = partial(
            write_page,
            title=self.title,
            finding=self.finding,
            verdict=self.verdict,
            sections=sections,
            notes=map(complete_advice, [*(self.model.notes if self.model else ()), *self.notes]),
        )
        summary = {"finding": self.finding, "verdict": self.verdict} | self.summary
        summary["provenance"] = provenance
        summary |= {"command": self.command, "files": sorted([*writers, SUMMARY_FILE])}
        text = json.dumps(_convert_to_json(summary), indent=2, allow_nan=False) + "\n"
        writers[SUMMARY_FILE] = lambda path: path.write_text(text, encoding="utf-8")
        with lock_directory(directory):
            replace_files(directory, writers, _list_replaceable_files(directory, self.command))
        return directory / PAGE_FILE


def prepare_output_directory(output_directory: FilePath, command: str = "analyze") -> Path:
    """Create the directory, and check that ``command`` can write its result there.

    Raises `FileExistsError` if the directory holds the result of another command.
    """
    with detect_full_disk(output_directory):
        directory = make_directory(output_directory)
    with lock_directory(directory):
        old_names = _list_replaceable_files(directory, command)
        for name in (PAGE_FILE, MODEL_FILE, SUMMARY_FILE, *old_names):
            require_writable(directory / name)
    return directory


def _list_replaceable_files(directory: Path, command: str) -> list[str]:
    """List the files of the directory's result, which must be that of ``command``."""
    if not (directory / SUMMARY_FILE).is_file():
        return []
    old_command, names = _read_result_description(directory)
    if old_command != command:
        content = (
            f"the result of `committor-xai {old_command}`"
            if old_command
            else f"a {SUMMARY_FILE} of another program"
        )
        raise FileExistsError(
            f"{directory} holds {content}, which `committor-xai {command}` would overwrite. Choose "
            "another output directory (--out), or move that result away."
        )
    return [path.name for path in directory.iterdir() if path.name in names]


def _read_result_description(directory: Path) -> tuple[str | None, list[str]]:
    """Return the command that wrote the summary, if it is known, and the files that it wrote."""
    try:
        summary = json.loads((directory / SUMMARY_FILE).read_bytes())
    except ValueError:
        return None, []
    match summary:
        case {"command": str(command), "files": list(names), "verdict": _}:
            return command, names
        case {"held_out_loss": _} if (directory / "alanine_tps.nc").exists():
            return "demo alanine", _VERSION_1_DEMO_FILES
        case {"verdict": _}:
            results = (result for key, result in _VERSION_1_RESULTS.items() if key in summary)
            return next(results, (None, []))
    return None, []


def _convert_to_json(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
