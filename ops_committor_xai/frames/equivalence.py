"""Equivalent atoms: the local symmetries of a molecule's bond graph."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

import mdtraj as md

from ops_committor_xai.frames.bonds import build_bond_graph
from ops_committor_xai.frames.composition import get_element_symbol

type Orbit = list[tuple[int, ...]]
"""Atom tuples that renumbering equivalent atoms turns into each other."""

_REFINEMENT_ROUNDS = 5
_MAX_SWAPPED_ATOMS = 40


class AtomEquivalence:
    """The renumberings that exchange terminal groups on one atom, or flip a planar ring.

    These cover the hydrogens on one atom, carboxylate and phosphate oxygens, the methyl groups of
    valine, and the ring of phenylalanine. Symmetries of a whole molecule, such as reversing a
    chain, are left out: states are usually defined on one of the dihedrals that those exchange.
    Each item of `species` lists identical molecules, which are exchanged as a whole.

    Attributes
    ----------
    bond_graph : dict
        The bonded neighbors of each atom.
    hydrogens : set of int
    """

    def __init__(
        self,
        topology: md.Topology,
        atoms: Iterable[int],
        species: Iterable[Sequence[Sequence[int]]] = (),
    ) -> None:
        graph = self.bond_graph = build_bond_graph(topology, atoms)
        symbols = {atom: get_element_symbol(topology.atom(atom)) for atom in graph}
        self.hydrogens = {atom for atom, symbol in symbols.items() if symbol == "H"}
        self._colors: dict[int, Hashable] = dict(symbols)
        for _ in range(_REFINEMENT_ROUNDS):
            palette: dict[Hashable, int] = {}
            self._colors = {
                atom: palette.setdefault(
                    (color, *sorted(self._get_colors(neighbors))), len(palette)
                )
                for (atom, color), neighbors in zip(
                    self._colors.items(), graph.values(), strict=True
                )
            }
        self._swaps: dict[int, list[dict[int, int]]] = defaultdict(list)
        for center, neighbors in graph.items():
            for first, second in itertools.combinations(neighbors, 2):
                swap = self._find_swap(first, second)
                if swap and self._is_local(center, swap):
                    for atom in swap:
                        self._swaps[atom].append(swap)
        for molecules in species:
            for one, other in itertools.pairwise(molecules):
                swap = dict(zip([*one, *other], [*other, *one], strict=True))
                for atom in swap:
                    self._swaps[atom].append(swap)

    def is_symmetric(self, molecule: Iterable[int]) -> bool:
        """Return whether no atom of `molecule` has a unique environment in the bond graph."""
        return min(Counter(self._get_colors(molecule)).values()) > 1

    def find_orbit(self, atoms: Iterable[int]) -> Orbit:
        """Return `atoms` and then its images. A tuple and its reverse count as the same."""
        orbit = [tuple(atoms)]
        for member in orbit:
            for swap in (swap for atom in member for swap in self._swaps.get(atom, ())):
                image = tuple(swap.get(atom, atom) for atom in member)
                if image not in orbit and image[::-1] not in orbit:
                    orbit.append(image)
        return orbit

    def find_orbits(self, terms: Iterable[Iterable[int]]) -> list[Orbit]:
        """Return the distinct orbits of `terms`, in order of first occurrence."""
        orbits: list[Orbit] = []
        seen: set[tuple[int, ...]] = set()
        for term in map(tuple, terms):
            if term not in seen and term[::-1] not in seen:
                orbits.append(self.find_orbit(term))
                seen.update(orbits[-1])
        return orbits

    def _get_colors(self, atoms: Iterable[int]) -> list:
        return [self._colors[atom] for atom in atoms]

    def _find_swap(self, first: int, second: int) -> dict[int, int] | None:
        """Extend the exchange of two atoms to an automorphism, if there is one."""
        graph, colors = self.bond_graph, self._colors
        if colors[first] != colors[second]:
            return None
        swap, pending = {first: second, second: first}, [(first, second)]
        for a, b in pending:
            for atom in graph[a]:
                if atom in swap or atom in graph[b]:
                    continue
                partners = [
                    other
                    for other in graph[b]
                    if other not in swap and other not in graph[a] and colors[other] == colors[atom]
                ]
                if not partners or len(swap) >= _MAX_SWAPPED_ATOMS:
                    return None
                swap |= {atom: partners[0], partners[0]: atom}
                pending.append((atom, partners[0]))
        preserves_bonds = all(
            sorted(swap.get(other, other) for other in graph[atom]) == graph[image]
            for atom, image in swap.items()
        )
        return swap if preserves_bonds else None

    def _is_local(self, center: int, swap: dict[int, int]) -> bool:
        graph = self.bond_graph
        if all(len(set(graph[atom]) - self.hydrogens) <= 1 for atom in swap):
            return True
        # A ring closes on the axis, either at a second fixed atom or at a bond between two images.
        closes_ring = any(
            other == image or (other != center and other not in swap)
            for atom, image in swap.items()
            for other in graph[atom]
        )
        return closes_ring and len(graph[center]) == 3
