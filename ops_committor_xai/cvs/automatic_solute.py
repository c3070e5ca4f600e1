"""Automatic features of a solute, from a small molecule to a protein."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import mdtraj as md
import numpy as np

from ops_committor_xai.cvs.descriptor import KernelCV
from ops_committor_xai.cvs.force_field import SystemLike, UnsupportedForceFieldError
from ops_committor_xai.cvs.geometry import CoordinationCV
from ops_committor_xai.cvs.potentials import SolventPotentialsCV
from ops_committor_xai.cvs.symmetrized import (
    build_symmetric_dihedrals,
    build_symmetric_distances,
    symmetrize_centers,
)
from ops_committor_xai.frames.bonds import (
    Quadruple,
    build_bond_graph,
    find_dihedrals,
    identify_backbone_angle,
)
from ops_committor_xai.frames.composition import get_element_symbol, select_heavy_atoms
from ops_committor_xai.frames.equivalence import AtomEquivalence
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.exceptions import IncompatibleDataError

_MAX_DIHEDRALS = 80
_MAX_DISTANCES = 120
_MAX_LANDMARKS = 60
_MAX_HYDRATED_ATOMS = 40
MIN_CHAIN_RESIDUES = 10
MAX_SMALL_SOLUTE_ATOMS = 50
"""Up to this atom count, dihedrals suffice to describe the conformation of one molecule."""
_LANDMARK_NAMES = ("CA", "C1'", "BB")


def iter_solute_cvs(
    frames: Frames,
    equivalence: AtomEquivalence,
    solute: list[int],
    waters: np.ndarray,
    system: SystemLike | None,
) -> Iterator[KernelCV]:
    """Yield dihedrals, distances for a large or multi-molecule solute, and hydration CVs.

    None of them changes when equivalent atoms are renumbered.
    """
    topology = frames.topology
    heavy_atoms = select_heavy_atoms(topology, solute)
    quadruples = _choose_dihedrals(topology, solute, heavy_atoms)
    all_dihedrals = build_symmetric_dihedrals("dihedrals", topology, quadruples, equivalence)
    if all_dihedrals is not None:
        yield _select_by_variance(all_dihedrals, frames, _MAX_DIHEDRALS, width=2)

    if (
        len(solute) > MAX_SMALL_SOLUTE_ATOMS
        or all_dihedrals is None
        or not _is_one_molecule(topology, solute)
    ):
        pairs = list(itertools.combinations(_choose_landmarks(topology, heavy_atoms), 2))
        if pairs:
            all_distances = build_symmetric_distances("distances", topology, pairs, equivalence)
            yield _select_by_variance(all_distances, frames, _MAX_DISTANCES, relative=True)

    if not len(waters):
        return
    if system is not None and len(solute) <= MAX_SMALL_SOLUTE_ATOMS:
        try:
            potentials = SolventPotentialsCV("solvent potentials", topology, system, solute)
            yield symmetrize_centers(potentials, equivalence)
            return
        except (UnsupportedForceFieldError, IncompatibleDataError):
            pass  # The potentials are undefined for this system, so use hydration numbers.
    polar_atoms = [
        atom for atom in heavy_atoms if get_element_symbol(topology.atom(atom)) in ("N", "O")
    ] or heavy_atoms
    hydration = CoordinationCV("waters at", topology, polar_atoms, waters[:, 0], radius=0.35)
    yield _select_by_variance(
        symmetrize_centers(hydration, equivalence), frames, _MAX_HYDRATED_ATOMS
    )


def _choose_dihedrals(
    topology: md.Topology, solute: list[int], heavy_atoms: list[int]
) -> list[Quadruple]:
    """Choose all dihedrals if few, otherwise one per heavy-atom bond or a peptide's backbone."""
    if (
        len(solute) <= MAX_SMALL_SOLUTE_ATOMS
        and len(all_dihedrals := find_dihedrals(topology, solute)) <= _MAX_DIHEDRALS
    ):
        return all_dihedrals
    backbone, by_bond = [], {}
    bond_graph = build_bond_graph(topology, heavy_atoms)
    for atoms in find_dihedrals(topology, heavy_atoms):
        angle = identify_backbone_angle(topology, atoms)
        if angle and angle[0] != "theta":
            backbone.append(atoms)
        if atoms[0] in bond_graph[atoms[1]] and (angle or atoms[1:3] not in by_bond):
            by_bond[atoms[1:3]] = atoms
    return backbone if len(backbone) >= _MAX_DIHEDRALS else list(by_bond.values())


def _is_one_molecule(topology: md.Topology, atoms: list[int]) -> bool:
    bond_graph = build_bond_graph(topology, atoms)
    visited, frontier = set(), {atoms[0]}
    while frontier:
        visited |= frontier
        frontier = {other for atom in frontier for other in bond_graph[atom]} - visited
    return len(visited) == len(atoms)


def _choose_landmarks(topology: md.Topology, heavy_atoms: list[int]) -> list[int]:
    """Choose a bounded number of atoms across the solute, reserving a fraction for ligands."""
    chain, others = [], []
    for _, run in itertools.groupby(heavy_atoms, lambda atom: topology.atom(atom).residue.index):
        atoms = list(run)
        landmarks = [atom for atom in atoms if topology.atom(atom).name in _LANDMARK_NAMES]
        if landmarks:
            chain.append(landmarks[0])
        else:
            others += atoms
    if len(chain) < MIN_CHAIN_RESIDUES:
        return sample_evenly(heavy_atoms, _MAX_LANDMARKS // 2)
    others = sample_evenly(others, _MAX_LANDMARKS // 10)
    return sorted(others + sample_evenly(chain, _MAX_LANDMARKS - len(others)))


def sample_evenly(atoms: list[int], count: int) -> list[int]:
    """Return up to `count` evenly spaced items, including the first and the last."""
    indices = np.linspace(0, len(atoms) - 1, min(count, len(atoms)))
    return [atoms[round(index)] for index in indices]


def _select_by_variance(
    cv: KernelCV, frames: Frames, count: int, *, width: int = 1, relative: bool = False
) -> KernelCV:
    """Keep the `count` groups of `width` columns with the largest variance over `frames`."""
    if len(cv.columns) <= count * width:
        return cv
    values = cv.compute(frames)
    variances = values.var(axis=0) / (values.mean(axis=0) + 1e-9 if relative else 1)
    variances = variances.reshape(-1, width).sum(axis=1)
    if variances.max() < 1e-12:  # all frames are identical
        group_indices = np.array(sample_evenly(list(range(len(variances))), count))
    else:
        group_indices = np.sort(np.argsort(-variances, kind="stable")[:count])
    return cv.take((width * group_indices[:, None] + np.arange(width)).ravel(), cv.name)
