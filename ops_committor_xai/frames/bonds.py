"""The bond graph of a molecule and its dihedrals."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import mdtraj as md
from mdtraj.core.topology import Residue

type Quadruple = tuple[int, ...]
# Atom names in order, and whether each is in the residue that the angle is named after.
_BACKBONE_ANGLES: dict[tuple[tuple[str, bool], ...], str] = {
    (("C", False), ("N", True), ("CA", True), ("C", True)): "phi",
    (("N", True), ("CA", True), ("C", True), ("N", False)): "psi",
    (("O", False), ("C", False), ("N", True), ("CA", True)): "theta",
}


def find_dihedrals(topology: md.Topology, atoms: Iterable[int]) -> list[Quadruple]:
    """Find the proper dihedrals among `atoms`, ordered by bond, followed by the impropers."""
    bond_graph = build_bond_graph(topology, atoms)
    propers: list[Quadruple] = [
        (a, b, c, d)
        for b in bond_graph
        for c in bond_graph[b]
        if b < c
        for a in bond_graph[b]
        for d in bond_graph[c]
        if len({a, b, c, d}) == 4
    ]
    impropers = [
        (neighbors[0], neighbors[1], atom, neighbors[2])
        for atom, neighbors in bond_graph.items()
        if len(neighbors) == 3
    ]
    return propers + impropers


def build_bond_graph(topology: md.Topology, atoms: Iterable[int]) -> dict[int, list[int]]:
    """Map each of `atoms` to its sorted bonded neighbors among `atoms`."""
    selected_atoms = set(atoms)
    bond_graph = defaultdict(set)
    for first, second in topology.bonds:
        if first.index in selected_atoms and second.index in selected_atoms:
            bond_graph[first.index].add(second.index)
            bond_graph[second.index].add(first.index)
    return {atom: sorted(bond_graph[atom]) for atom in sorted(selected_atoms)}


def identify_backbone_angle(
    topology: md.Topology, quadruple: Quadruple
) -> tuple[str, Residue] | None:
    """Return the name (phi, psi or theta) and residue of a backbone dihedral, otherwise None."""
    for order in (quadruple, quadruple[::-1]):
        atoms = [topology.atom(index) for index in order]
        residue = atoms[2].residue
        angle = _BACKBONE_ANGLES.get(tuple((a.name, a.residue is residue) for a in atoms))
        # A cap whose methyl carbon is named CA is not an amino acid.
        if angle and {"N", "CA", "C"} <= {atom.name for atom in residue.atoms}:
            return angle, residue
    return None
