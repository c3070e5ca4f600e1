"""Residue selection by chain and number, which also works for files without chain IDs."""

from __future__ import annotations

import re

from ops_committor_xai.frames.composition import TopologyLike, as_topology
from ops_committor_xai.frames.labels import Labels
from ops_committor_xai.frames.selections import AtomSelection, select_atoms

_RANGE = re.compile(r"(?:(\w+):)?(\d+)(?:\s*[-–]\s*(\d+))?")


def select_residues(
    topology: TopologyLike, selection: AtomSelection, keyword: str = "selection"
) -> list[int]:
    """Return the atom indices of residue ranges such as ``"30-59"`` or ``"D:30-175, D:265"``.

    Any other `selection` is passed to `select_atoms`. `keyword` names the parameter in errors.
    """
    topology = as_topology(topology)
    parts = selection.split(",") if isinstance(selection, str) else []
    ranges = [match.groups() for part in parts if (match := _RANGE.fullmatch(part.strip()))]
    if not ranges or len(ranges) < len(parts):
        return select_atoms(topology, selection, keyword)
    chains = Labels(topology).chains
    atoms: set[int] = set()
    for chain, first, last in ranges:
        numbers = range(int(first), int(last or first) + 1)
        residue_indices = [
            index
            for index, label in chains.items()
            if chain in (None, label) and topology.residue(index).resSeq in numbers
        ]
        if not residue_indices:
            raise ValueError(
                f"{keyword}={selection!r} holds no residue from {first} to {last or first}. Check "
                "the residue numbers and the chain. The chains are "
                f"{', '.join(sorted(set(chains.values())))}."
            )
        if len(matching_chains := sorted({chains[index] for index in residue_indices})) > 1:
            raise ValueError(
                f"{keyword}={selection!r} is ambiguous: the chains {', '.join(matching_chains)} "
                f"all have residues {first} to {last or first}. Specify the chain, as in "
                f"{matching_chains[0]}:{first}-{last or first}."
            )
        atoms.update(
            atom.index for index in residue_indices for atom in topology.residue(index).atoms
        )
    return sorted(atoms)


def select_site(topology: TopologyLike, text: str) -> int | str:
    """Parse an atom argument: ``"D:131"`` is that residue's Cα, and a number is an atom index."""
    if text.isdecimal():
        return int(text)
    if not _RANGE.fullmatch(text):
        return text
    topology = as_topology(topology)
    atoms = [a for a in select_residues(topology, text, "atom") if topology.atom(a).name == "CA"]
    if len(atoms) != 1:
        raise ValueError(
            f"{text!r} selects {len(atoms)} Cα atoms. Specify one amino acid, as in D:131."
        )
    return atoms[0]
