"""Automatic features of ion pairs and metal sites."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ops_committor_xai.cvs.descriptor import KernelCV, prepare_kernel_inputs
from ops_committor_xai.cvs.geometry import CoordinationCV, DistancesCV
from ops_committor_xai.cvs.hydration_shell import HydrationShellCV
from ops_committor_xai.cvs.ion_pair import BridgingWatersCV, WaterDensityCV
from ops_committor_xai.cvs.symmetrized import build_symmetric_distances
from ops_committor_xai.cvs.symmetry import ACSFCV, SHIFTS
from ops_committor_xai.frames.composition import ANIONS, METALS, find_ions, get_element_symbol
from ops_committor_xai.frames.equivalence import AtomEquivalence
from ops_committor_xai.frames.frames import Frames, iter_chunks
from ops_committor_xai.frames.labels import Labels

_MAX_SITES = 2
_LIGANDS_PER_SITE = 6
_MIN_WATERS_FOR_SHELL = 20
_FIRST_SHELL_RADIUS = 0.35
"""Distance from a cation, in nm, below which an atom is in its first coordination shell."""

# Only the inner shells and every second power: the others are strongly correlated with these.
_G5 = tuple(itertools.product([120], SHIFTS[:6], [1, -1], [1, 4, 16]))


def iter_ion_pair_cvs(frames: Frames, waters: np.ndarray) -> Iterator[KernelCV]:
    """Yield CVs for the cation and anion with the smallest mean distance."""
    topology = frames.topology
    ions = find_ions(topology)
    anions = [atom for atom, element in ions.items() if element in ANIONS]
    cations = [atom for atom in ions if atom not in anions]
    if not anions or not cations:
        return
    mean_distances = np.array(
        [_compute_distances_from(frames, atom, anions).mean(axis=0) for atom in cations]
    )
    row, column = np.unravel_index(mean_distances.argmin(), mean_distances.shape)
    pair = cations[row], anions[column]
    labels = Labels(topology)
    yield DistancesCV(f"distance {labels.get_path_label(pair)}", topology, [pair])
    for ion, radius in zip(pair, (0.32, 0.39), strict=True):  # first minima of g(r) for Na and Cl
        yield CoordinationCV(
            f"waters at {labels.get_atom_label(ion)}", topology, ion, waters[:, 0], radius
        )
    if (waters >= 0).all():
        yield WaterDensityCV("water density between the ions", topology, *pair)
        yield BridgingWatersCV("bridging waters", topology, *pair)
        yield ACSFCV.ion_pair("symmetry functions", topology, *pair, g5=_G5)


def iter_metal_site_cvs(
    frames: Frames, solute: list[int], waters: np.ndarray
) -> Iterator[KernelCV]:
    """Yield CVs for the metal ions nearest to the solute, excluding unbound salt ions."""
    topology = frames.topology
    ions = find_ions(topology)
    elements = {atom: get_element_symbol(topology.atom(atom)) for atom in solute} | ions
    anions = [atom for atom, element in ions.items() if element in ANIONS]
    cations = [a for a, e in elements.items() if e in METALS or (a in ions and e not in ANIONS)]
    donors = [atom for atom in solute if elements[atom] in ("N", "O", "S")] or anions

    if solute and donors and cations:
        contact_ions = _find_contact_ions(frames, cations, donors)
        cations = [a for a in cations if elements[a] in METALS or a in contact_ions]
    donor_distances = {}
    for atom in cations:
        donor_distance = (
            np.median(_compute_distances_from(frames, atom, donors).min(axis=1)) if donors else 0.0
        )
        is_bound = bool(solute) and bool(donors) and donor_distance < _FIRST_SHELL_RADIUS
        if elements[atom] in METALS or is_bound or (len(ions) == 1 and not solute):
            donor_distances[atom] = donor_distance
    labels = Labels(topology)
    for ion in sorted(donor_distances, key=donor_distances.__getitem__)[:_MAX_SITES]:
        ligands = _find_ligands(frames, ion, donors)
        name = f"{labels.get_atom_label(ion)} site"
        if len(waters) >= _MIN_WATERS_FOR_SHELL:
            ligand = ligands[0] if ligands else None
            yield HydrationShellCV(
                name, topology, ion, ligand, others=ligands or None, symmetrize=True
            )
        elif ligands:
            pairs = [(ion, atom) for atom in ligands]
            yield build_symmetric_distances(
                name, topology, pairs, AtomEquivalence(topology, solute)
            )


def _find_contact_ions(frames: Frames, ions: list[int], donors: list[int]) -> set[int]:
    """Find a superset of the ions bound in half of the frames, without computing all distances."""
    from ops_committor_xai.kernels.contacts import compute_coordination

    atoms = np.array(ions, np.int64), np.array(donors, np.int64)
    contacts = np.concatenate(
        [
            compute_coordination(*prepare_kernel_inputs(chunk), *atoms, _FIRST_SHELL_RADIUS, 100.0)
            for chunk in iter_chunks(frames)
        ]
    )
    return set(atoms[0][(contacts > 0.4).mean(axis=0) >= 0.5].tolist())


def _find_ligands(frames: Frames, ion: int, donors: list[int]) -> list[int]:
    """Find the nearest donors. The first is the binding donor whose distance varies most."""
    if not donors:
        return []
    distances = _compute_distances_from(frames, ion, donors)
    min_distances = distances.min(axis=0)
    nearest_indices = np.argsort(min_distances, kind="stable")[:_LIGANDS_PER_SITE]
    # Atoms bonded to a ligand move with it, but have a larger minimum distance.
    is_ligand = min_distances[nearest_indices] <= max(min_distances.min() + 0.05, 0.25)
    first = nearest_indices[np.argmax(distances[:, nearest_indices].std(axis=0) * is_ligand)]
    return [donors[k] for k in dict.fromkeys([first, *nearest_indices])]


def _compute_distances_from(frames: Frames, atom: int, others: list[int]) -> np.ndarray:
    from ops_committor_xai.kernels.geometry import compute_distances

    pairs = np.array([(atom, other) for other in others], np.int64)
    return np.concatenate(
        [compute_distances(*prepare_kernel_inputs(chunk), pairs) for chunk in iter_chunks(frames)]
    )
