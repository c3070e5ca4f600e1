"""Automatic features of many identical atoms or molecules: clusters, fluids and crystals."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import mdtraj as md
import numpy as np

from ops_committor_xai.cvs.automatic_solute import sample_evenly
from ops_committor_xai.cvs.clusters import (
    CoordinationMomentsCV,
    LargestClusterCV,
    SortedDistancesCV,
    SteinhardtCV,
)
from ops_committor_xai.cvs.descriptor import KernelCV, prepare_kernel_inputs
from ops_committor_xai.cvs.geometry import CoordinationCV
from ops_committor_xai.frames.bond_paths import find_molecules
from ops_committor_xai.frames.bonds import build_bond_graph
from ops_committor_xai.frames.composition import get_element_symbol, select_heavy_atoms
from ops_committor_xai.frames.frames import Frames

type Species = list[list[int]]
"""The atoms of each of several identical molecules, in corresponding order."""

_MAX_INDIVIDUAL_COPIES = 6
_MAX_MIXTURE_SPECIES = 3
_MAX_SORTED_PARTICLES, _MAX_SORTED_DISTANCES = 64, 120
_MIN_ORDERED_PARTICLES = 13
"""One particle with a complete shell."""
_CUTOFF_FACTOR = 1.4
"""The ratio of the first minimum of g(r) to the distance of close neighbors, in simple liquids."""


def find_species(topology: md.Topology, atoms: list[int]) -> list[Species]:
    """Group the molecules of `atoms` by residue names, elements and bonds, largest first."""
    graph, species = build_bond_graph(topology, atoms), defaultdict(list)
    for molecule in find_molecules(topology, atoms):
        ranks = {atom: rank for rank, atom in enumerate(molecule)}
        key = tuple(
            (atom.residue.name, get_element_symbol(atom), *map(ranks.get, graph[atom.index]))
            for atom in map(topology.atom, molecule)
        )
        species[key].append(molecule)
    return sorted(species.values(), key=lambda molecules: -len(molecules[0]))


def is_bulk_species(molecules: Species) -> bool:
    """Return whether a species gets only collective features, and no distances or dihedrals."""
    return len(molecules) > (2 if len(molecules[0]) == 1 else _MAX_INDIVIDUAL_COPIES)


def iter_cluster_cvs(
    frames: Frames, species: list[Species], solute: list[int]
) -> Iterator[KernelCV]:
    """Yield CVs of the species with at least three molecules, and their contacts with `solute`."""
    topology = frames.topology
    repeated = sorted((item for item in species if len(item) > 2), key=len, reverse=True)
    selections: dict[str, Species] = {}
    if repeated:
        selections[""] = [molecule for molecules in repeated for molecule in molecules]
    if len(repeated) > 1:
        for molecules in repeated[:_MAX_MIXTURE_SPECIES]:
            atom = topology.atom(molecules[0][0])
            labels = (atom.residue.name, atom.name, f"species {len(selections)}")
            prefix = next(f"{label} " for label in labels if f"{label} " not in selections)
            selections[prefix] = molecules
    for prefix, molecules in selections.items():
        atoms = select_heavy_atoms(topology, [atom for molecule in molecules for atom in molecule])
        yield from _iter_particle_cvs(frames, prefix, atoms, len(molecules))
        if solute and (bulk_atoms := sorted(set(atoms) - set(solute))):
            centers = select_heavy_atoms(topology, solute)
            name = f"{prefix}contacts with solute"
            yield CoordinationCV(name, topology, centers, bulk_atoms, 0.45, total=True)


def _iter_particle_cvs(
    frames: Frames, prefix: str, atoms: list[int], count: int
) -> Iterator[KernelCV]:
    topology = frames.topology
    cutoff = _estimate_cutoff(frames, atoms)
    arguments = topology, atoms, cutoff
    yield CoordinationMomentsCV(
        f"{prefix}coordination", *arguments, steepness=15 / cutoff, by_molecule=True
    )
    if count >= _MIN_ORDERED_PARTICLES:
        yield SteinhardtCV(f"{prefix}Steinhardt", *arguments, by_molecule=True)
        criteria = {"cluster": (0, None), "droplet": (5, None), "crystallite": (6, 0.7)}
        for label, (min_neighbors, min_product) in criteria.items():
            yield LargestClusterCV(
                f"{prefix}largest {label}",
                *arguments,
                min_neighbors=min_neighbors,
                min_q6_product=min_product,
                by_molecule=True,
            )
    if count <= _MAX_SORTED_PARTICLES:
        cv = SortedDistancesCV(f"{prefix}sorted distance", topology, atoms, by_molecule=True)
        yield cv.take(sample_evenly(list(range(len(cv.columns))), _MAX_SORTED_DISTANCES), cv.name)


def _estimate_cutoff(frames: Frames, atoms: list[int]) -> float:
    """Estimate the first shell's radius from the lowest decile of nearest-neighbor distances.

    Unlike the median, that decile is the contact distance also in a vapor.
    """
    from ops_committor_xai.kernels.nearest import find_nearest_atoms

    xyz, cells = prepare_kernel_inputs(frames[:: -(-len(frames) // 5)])
    particles = CoordinationMomentsCV("particles", frames.topology, atoms, 1.0, by_molecule=True)
    centers = particles._compute_centers(xyz, cells)
    indices = np.arange(centers.shape[1])
    vectors, _ = find_nearest_atoms(centers, cells, np.tile(indices, (len(xyz), 1)), indices, 2)
    distance = max(np.quantile(vectors[:, :, 1, 3], 0.1), 0.01)
    return round(_CUTOFF_FACTOR * float(distance), 3)
