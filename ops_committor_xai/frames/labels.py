"""Readable, unique names for chains, residues and atoms."""

from __future__ import annotations

import itertools
import string
from collections import Counter
from collections.abc import Iterable, Iterator

import mdtraj as md
from mdtraj.core.topology import Residue

from ops_committor_xai.frames.composition import find_ions, get_ion_element, is_water


class Labels:
    """Labels for the chains, residues and atoms of one topology, as used in column names.

    Attributes
    ----------
    chains : dict
        The chain of each solute residue, by residue index. Where a file repeats residue numbers
        without marking chains, each repeat starts a chain. Unnamed chains get A, B, C and so on.
    """

    def __init__(self, topology: md.Topology) -> None:
        self._topology = topology
        self.chains = _assign_chain_labels(topology)
        self._has_multiple_chains = len(set(self.chains.values())) > 1
        self._ions = find_ions(topology)
        self._ion_counts = Counter(self._ions.values())
        self._residue_counts = Counter(
            (self.chains.get(residue.index), residue.name, residue.resSeq)
            for residue in topology.residues
        )

    def get_residue_label(self, residue: Residue, *, with_chain: bool = False) -> str:
        """Return a label like ``ARG131``, or ``A:ARG131`` with `with_chain` or multiple chains."""
        chain = self.chains.get(residue.index)
        label = f"{residue.name}{residue.resSeq}"
        if self._residue_counts[chain, residue.name, residue.resSeq] > 1:
            label += f"#{residue.index}"
        return f"{chain}:{label}" if chain and (with_chain or self._has_multiple_chains) else label

    def get_atom_label(self, index: int) -> str:
        """Return a label like ``ALA2:CA``, or ``Na`` for the only sodium ion."""
        return self.get_path_label([index])

    def get_path_label(self, indices: Iterable[int]) -> str:
        """Return a label for a sequence of atoms, like ``ACE1:C-ALA2:N-CA-CB``."""
        parts, previous = [], None
        for index in indices:
            atom = self._topology.atom(index)
            if element := self._ions.get(index):
                parts.append(element if self._ion_counts[element] == 1 else f"{element}#{index}")
            else:
                name_count = sum(other.name == atom.name for other in atom.residue.atoms)
                name = atom.name if name_count == 1 else f"{atom.name}#{index}"
                is_same_residue = atom.residue is previous
                parts.append(
                    name if is_same_residue else f"{self.get_residue_label(atom.residue)}:{name}"
                )
            previous = atom.residue
        return "-".join(parts)


def _assign_chain_labels(topology: md.Topology) -> dict[int, str]:
    chain_ids = [(getattr(chain, "chain_id", None) or "").strip() for chain in topology.chains]
    unused_labels = (label for label in _iter_chain_letters() if label not in chain_ids)
    labels, used_labels = {}, {""}
    for chain, chain_id in zip(topology.chains, chain_ids, strict=True):
        solute = [r for r in chain.residues if not is_water(r) and not get_ion_element(r)]
        for position, residues in enumerate(_split_at_repeats(solute)):
            # A PDB file's ligands form a separate chain with the chain ID of their protein.
            is_ligand_chain = chain_id and not any(residue.is_protein for residue in residues)
            label = (
                chain_id
                if chain_id not in used_labels or (is_ligand_chain and position == 0)
                else next(unused_labels)
            )
            used_labels.add(label)
            labels.update({residue.index: label for residue in residues})
    return labels


def _split_at_repeats(residues: list[Residue]) -> list[list[Residue]]:
    """Split where residue numbers repeat. A fusion protein's numbers decrease without repeating."""
    runs: list[list[Residue]] = []
    for residue in residues:
        if not runs or residue.resSeq < runs[-1][-1].resSeq:
            runs.append([])
        runs[-1].append(residue)
    chains: list[list[Residue]] = []
    used_numbers: set[int] = set()
    for run in runs:
        numbers = {residue.resSeq for residue in run}
        if not chains or numbers & used_numbers:
            chains.append([])
            used_numbers = set()
        chains[-1] += run
        used_numbers |= numbers
    return chains


def _iter_chain_letters() -> Iterator[str]:
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_uppercase, repeat=length))
