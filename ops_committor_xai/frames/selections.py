"""Atom selection by index or by MDTraj selection string."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import mdtraj as md
import numpy as np
from mdtraj.core.topology import Atom, Residue

from ops_committor_xai.frames.composition import describe_composition, get_element_symbol, is_water
from ops_committor_xai.utils.text_formatting import format_list

type AtomSelection = str | int | Sequence[str | int] | np.ndarray
"""An MDTraj selection string, an atom index, or a list of those."""

type AtomTuples = Iterable[Iterable[str | int]] | Iterable[str | int]
"""A list of atom tuples, or a single tuple. Each atom is an index or a selection of one atom."""


def select_atoms(topology: md.Topology, selection: AtomSelection, keyword: str) -> list[int]:
    """Return the distinct atom indices of a nonempty `selection`. `keyword` names it in errors."""
    if isinstance(selection, str):
        atoms = _evaluate_selection(topology, selection, keyword)
    elif isinstance(selection, md.core.topology.Atom):
        atoms = [selection.index]
    elif np.iterable(selection):
        atoms = [atom for part in selection for atom in select_atoms(topology, part, keyword)]
    elif isinstance(selection, int | np.integer) and 0 <= selection < topology.n_atoms:
        atoms = [int(selection)]
    else:
        raise ValueError(
            f"{keyword}={selection!r} is not a valid atom index. Indices range from 0 to "
            f"{topology.n_atoms - 1}."
        )
    if not atoms:
        raise ValueError(
            f"{keyword}={selection!r} selects no atom. {describe_composition(topology)}"
        )
    return list(dict.fromkeys(atoms))


def select_atom(topology: md.Topology, selection: AtomSelection, keyword: str) -> int:
    """Return the index of the single atom that `selection` matches."""
    atoms = select_atoms(topology, selection, keyword)
    if len(atoms) > 1:
        matches = format_list(
            [f"{topology.atom(a)} (index {a})" for a in atoms[:9]], 8, overflow_format=", …"
        )
        raise ValueError(
            f"{keyword}={selection!r} selects {len(atoms)} atoms where one is needed: {matches}. "
            f"Narrow the selection, or pass an index such as {keyword}={atoms[0]}."
        )
    return atoms[0]


def select_tuples(
    topology: md.Topology, tuples: AtomTuples, size: int, keyword: str
) -> list[tuple[int, ...]]:
    """Return tuples of `size` distinct atom indices, from a list of tuples or a single tuple."""
    rows: list[Any] = list(tuples) if _is_list(tuples) else []
    if rows and not any(map(_is_list, rows)):
        rows = [rows]
    if not rows or not all(_is_list(row) and len(row) == size for row in rows):
        raise ValueError(
            f"{keyword} must be a list of tuples of {size} atoms each, such as "
            f"[{list(range(size))}]."
        )
    atom_tuples = [tuple(select_atom(topology, atom, "atom") for atom in row) for row in rows]
    for atoms in atom_tuples:
        if len(set(atoms)) < size:
            raise ValueError(
                f"{keyword} contains {list(atoms)}, but each tuple requires {size} distinct atoms."
            )
    return atom_tuples


def _is_list(value: object) -> bool:
    return np.iterable(value) and not isinstance(value, str)


class _AttributeOverride:
    """Proxy for an atom or residue that overrides some of its attributes."""

    def __init__(self, original: Atom | Residue, **overrides: object) -> None:
        self._original = original
        vars(self).update(overrides)

    def __getattr__(self, attribute: str) -> object:
        return getattr(self._original, attribute)


def _evaluate_selection(topology: md.Topology, selection: str, keyword: str) -> list[int]:
    """Evaluate like ``topology.select``, but recognize all force fields' ion and water names."""
    try:
        matches = md.core.selection.parse_selection(selection).expr
        return sorted(atom.index for atom in _iter_normalized_atoms(topology) if matches(atom))
    except (ValueError, TypeError, SyntaxError, re.error) as error:
        raise ValueError(
            f"{keyword}={selection!r} is not an MDTraj selection, such as 'element Na' or "
            f"\"resname 'Na+'\" or 'resid 0 and name CA'. {describe_composition(topology)}"
        ) from error


def _iter_normalized_atoms(topology: md.Topology) -> Iterator[Atom]:
    for residue in topology.residues:
        is_water_residue = is_water(residue)
        normalized_residue = (
            _AttributeOverride(residue, is_water=True) if is_water_residue else residue
        )
        for atom in residue.atoms:
            element = md.element.get_by_symbol(get_element_symbol(atom) or "VS")
            if is_water_residue or element is not atom.element:
                atom = _AttributeOverride(atom, element=element, residue=normalized_residue)
            yield atom
