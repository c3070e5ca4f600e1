"""``committor-xai classify``: the residues that distinguish known states."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ops_committor_xai.cli import options
from ops_committor_xai.workflows.state_options import StateOptions


def _parse_regions(
    _context: click.Context, _option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str]:
    if invalid := [text for text in texts if "=" not in text]:
        raise click.BadParameter(f"write {invalid[0]!r} as NAME=RESIDUES, such as LID=122-159.")
    return dict(text.split("=", 1) for text in texts)


@click.command("classify")
@options.files
@options.output_directory
@options.top
@click.option(
    "--labels",
    "labels_file",
    type=options.EXISTING_FILE,
    help="Classes: a table with one row per frame.",
)
@click.option(
    "--distance",
    "distance_atoms",
    nargs=2,
    metavar="ATOM ATOM",
    help="Classes: ranges of the distance between two atoms: selections, or D:131 for a Cα.",
)
@click.option(
    "--edge", "edges", multiple=True, type=float, help="A boundary between two ranges, in nm."
)
@click.option("--name", "names", multiple=True, help="The name of each range, from short to long.")
@click.option(
    "--tsdar", "tsdar_file", type=options.EXISTING_FILE, help="Classes: the states of this model."
)
@options.add_state_options
@options.residues
@click.option("--align", metavar="SELECTION", help="Superpose on these atoms, not on all residues.")
@click.option(
    "--region",
    "regions",
    multiple=True,
    metavar="NAME=RESIDUES",
    callback=_parse_regions,
    help="A helix or domain to sum over, such as LID=122-159.",
)
@click.option("--gpcrdb", type=options.EXISTING_FILE, help="GPCRdb's table of the receptor.")
@click.option(
    "--model",
    "architecture",
    default="mlp",
    show_default=True,
    help="Or cnn, linear, tree, forest.",
)
@click.option(
    "--balance",
    default="weights",
    show_default=True,
    help="Or oversample, undersample, smote, adasyn, smoteenn, nearmiss, none.",
)
@click.option("--compare", is_flag=True, help="Also fit every other balancing method and model.")
@options.stride
@options.seed
@options.progress
def command(
    files: tuple[Path, ...],
    output_directory: Path,
    labels_file: Path | None,
    distance_atoms: tuple[str, str] | None,
    edges: tuple[float, ...],
    names: tuple[str, ...],
    tsdar_file: Path | None,
    state_options: StateOptions,
    **arguments: Any,
) -> None:
    """Find the residues that distinguish known states.

    Define the classes in one way: --labels, --distance with --edge, --tsdar, or OPS volumes with
    --state or --states-file.
    """
    states = state_options if state_options.names or state_options.states_file else None
    if sum(map(bool, (labels_file, distance_atoms, tsdar_file, states))) != 1:
        raise click.UsageError(
            "Pass exactly one of --labels, --distance, --tsdar and --state (or --states-file)."
        )
    if bool(distance_atoms) != bool(edges) or (names and not edges):
        raise click.UsageError("--distance needs --edge, and --edge and --name need --distance.")

    from ops_committor_xai.workflows.classification import ClassDefinition, classify_trajectories

    classes = ClassDefinition(labels_file, distance_atoms, edges, names, tsdar_file, states)
    report = classify_trajectories(files, output_directory, classes, **arguments)
    lines = [report.finding, report.verdict, *(report.model.notes if report.model else ())]
    options.print_result("\n".join(lines), output_directory)
