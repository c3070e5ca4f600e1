"""Paths along bonds, which give the vector between two atoms of one molecule in any box."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import mdtraj as md
import numpy as np
from mdtraj.core.topology import Atom, Residue

from ops_committor_xai.frames.labels import Labels

_TERMINAL_OXYGENS = frozenset({"OXT", "OT2", "OC2"})
_NUCLEOTIDES = frozenset(prefix + base for prefix in ("", "D", "R") for base in "ACGTU")


def find_whole_legs(
    topology: md.Topology, terms: Iterable[Iterable[int]]
) -> dict[str, list[tuple[int, int]]]:
    """Find the legs of `terms` that may be longer than half the box, within one molecule.

    A leg is a pair of consecutive atoms of a term. The minimum image is exact for atoms up to two
    bonds apart, so a term that has only such legs, or legs between molecules, contributes nothing.

    Returns
    -------
    dict
        ``whole_legs`` and the ``links`` (atom, earlier atom) of trees that span their atoms, or
        nothing if there is no such leg.
    """
    from scipy.sparse import coo_matrix, csgraph, identity

    legs = np.sort([list(itertools.pairwise(term)) for term in terms], axis=2)
    bonds = np.array(list(_iter_connections(topology)), int).reshape(-1, 2).T
    graph = coo_matrix((np.ones(bonds.shape[1]), tuple(bonds)), (topology.n_atoms,) * 2).tocsr()
    graph = (graph + graph.T + identity(topology.n_atoms)).tocsr()
    molecules = csgraph.connected_components(graph, directed=False)[1]
    first, second = legs.reshape(-1, 2).T
    is_short = np.asarray(graph[first].multiply(graph[second]).sum(axis=1)).ravel() > 0
    is_internal = (molecules[first] == molecules[second]).reshape(len(legs), -1)
    has_long_leg = (is_internal & ~is_short.reshape(len(legs), -1)).any(axis=1, keepdims=True)
    whole_legs = np.unique(legs[is_internal & has_long_leg], axis=0)
    if not len(whole_legs):
        return {}

    atoms = np.unique(whole_legs)
    roots = atoms[np.unique(molecules[atoms], return_index=True)[1]]
    _, parents, _ = csgraph.dijkstra(
        graph, indices=roots, return_predecessors=True, unweighted=True, min_only=True
    )
    parents[roots] = roots
    return {
        "whole_legs": list(map(tuple, whole_legs.tolist())),
        "links": trace_links(dict(enumerate(parents.tolist())), atoms.tolist()),
    }


def find_molecules(topology: md.Topology, atoms: Iterable[int]) -> list[list[int]]:
    """Group `atoms` by molecule, in order of first occurrence."""
    parents = _build_molecule_trees(topology)
    roots: dict[int, int] = {}
    for atom, parent in parents.items():
        roots[atom] = roots.get(parent, atom)
    molecules = defaultdict(list)
    for atom in atoms:
        molecules[roots[atom]].append(atom)
    return list(molecules.values())


def find_group_links(
    topology: md.Topology, groups: Iterable[Sequence[int]]
) -> list[tuple[int, int]]:
    """Find the links (atom, earlier atom) that make the molecules of each group whole.

    Further molecules of a group are linked to its first atom, so they take the minimum image.
    """
    parents = _build_molecule_trees(topology)
    links: dict[int, int] = {}
    for group in groups:
        for atom, parent in trace_links(parents, group):
            links.setdefault(atom, group[0] if atom == parent and group[0] in links else parent)
    return list(links.items())


def _build_molecule_trees(topology: md.Topology) -> dict[int, int]:
    """Map each atom to its parent in a spanning tree of its molecule. Parents come first.

    Atoms without bonds belong to their residue, unless it consists of more than two atoms of one
    element and no bond: files without residues put a whole atomic cluster into one.
    """
    graph = defaultdict(list)
    for first, second in _iter_connections(topology):
        graph[first].append(second)
        graph[second].append(first)
    for residue in topology.residues:
        unbonded = [atom.index for atom in residue.atoms if atom.index not in graph]
        if len(unbonded) == residue.n_atoms > 2 and len({a.element for a in residue.atoms}) == 1:
            continue
        for atom in unbonded:
            graph[residue.atom(0).index].append(atom)
            graph[atom].append(residue.atom(0).index)
    parents: dict[int, int] = {}
    for root in range(topology.n_atoms):
        if root not in parents:
            parents[root], queue = root, [root]
            for atom in queue:
                children = [other for other in graph.get(atom, ()) if other not in parents]
                parents |= dict.fromkeys(children, atom)
                queue += children
    return parents


def trace_links(parents: dict[int, int], atoms: Iterable[int]) -> list[tuple[int, int]]:
    """Return the links (atom, parent) from the roots to `atoms`. A root is its own parent."""
    links: dict[int, int] = {}
    for atom in atoms:
        path: dict[int, int] = {}
        while atom not in links and atom not in path:
            path[atom], atom = parents[atom], parents[atom]
        links.update(reversed(path.items()))
    return list(links.items())


def _iter_connections(topology: md.Topology) -> Iterator[tuple[int, int]]:
    """Yield the bonds, and the sequence of a biopolymer that has none, such as a Cα trace."""
    chains = Labels(topology).chains
    bonds = [(a.index, b.index) for a, b in topology.bonds if not _joins_chains(a, b, chains)]
    yield from bonds
    bonded_atoms = set(itertools.chain.from_iterable(bonds))
    previous = None
    for residue in filter(_is_monomer, topology.residues):
        anchor = residue.atom(0).index
        yield from (
            (anchor, atom.index) for atom in residue.atoms if atom.index not in bonded_atoms
        )
        if (
            previous is not None
            and not _ends_chain(previous, residue, chains)
            and previous.resSeq + 1 == residue.resSeq
            and not {anchor, previous.atom(0).index} <= bonded_atoms
        ):
            yield previous.atom(0).index, anchor
        previous = residue


def _joins_chains(first: Atom, second: Atom, chains: dict[int, str]) -> bool:
    """Detect the peptide bond that MDTraj adds between chains that a file does not mark."""
    if first.name == "N":
        first, second = second, first
    is_peptide_bond = (first.name, second.name) == (
        "C",
        "N",
    ) and first.residue is not second.residue
    return is_peptide_bond and _ends_chain(first.residue, second.residue, chains)


def _ends_chain(residue: Residue, successor: Residue, chains: dict[int, str]) -> bool:
    return chains.get(residue.index) != chains.get(successor.index) or any(
        atom.name in _TERMINAL_OXYGENS for atom in residue.atoms
    )


def _is_monomer(residue: Residue) -> bool:
    return residue.n_atoms > 0 and (residue.is_protein or residue.name.rstrip("35") in _NUCLEOTIDES)
