"""Counting contacts: smooth coordination numbers, and hydrogen bonds with water."""

from __future__ import annotations

from typing import Any

import numpy as np

from ops_committor_xai.kernels.cell import (
    Vector,
    add_pair_gradient,
    add_scaled,
    compute_displacement,
    dot,
    get_row,
)
from ops_committor_xai.kernels.compilation import (
    compile_kernel,
    compile_subroutine,
    compute_exp_decay,
)
from ops_committor_xai.kernels.neighbors import find_neighbors, is_finite_query, make_grid

HYDROGEN_BOND_LENGTH = 0.35
_HYDROGEN_BOND_COSINE = float(np.cos(np.radians(30)))


@compile_subroutine
def compute_contact(distance: float, radius: float, steepness: float) -> float:
    """Compute [1 - tanh(a (r - b))] / 2, which is the logistic function of -2a (r - b)."""
    tail = compute_exp_decay(2 * steepness * abs(distance - radius))
    return (tail if distance > radius else 1.0) / (1 + tail)


@compile_subroutine
def compute_contact_slope(contact: float, steepness: float) -> float:
    """Compute the derivative of a contact by the distance, from its value."""
    return -2 * steepness * contact * (1 - contact)


@compile_subroutine
def get_contact_cutoff(radius: float, steepness: float) -> float:
    """Return the distance beyond which a contact is below 3e-9 and is neglected."""
    return radius + 10 / steepness


@compile_kernel
def compute_coordination(
    xyz: np.ndarray,
    cells: np.ndarray,
    centers: np.ndarray,
    atoms: np.ndarray,
    radius: float,
    steepness: float,
    cotangents: Any = None,
    gradient: Any = None,
) -> np.ndarray:
    """Compute the smooth number of `atoms` in contact with each center."""
    values = np.full((len(xyz), len(centers)), np.nan)
    for frame in range(len(xyz)):
        grid = make_grid(xyz[frame], cells[frame], atoms, get_contact_cutoff(radius, steepness))
        for center_index in range(len(centers)):
            point = get_row(xyz[frame], centers[center_index])
            if is_finite_query(grid, point):
                vectors, neighbor_indices = find_neighbors(grid, point)
                total = 0.0
                for k in range(len(vectors)):
                    contact = compute_contact(vectors[k, 3], radius, steepness)
                    total += contact
                    if gradient is not None:
                        slope = compute_contact_slope(contact, steepness)
                        add_pair_gradient(
                            gradient[frame],
                            centers[center_index],
                            atoms[neighbor_indices[k]],
                            cotangents[frame, center_index] * slope / vectors[k, 3],
                            get_row(vectors, k),
                        )
                values[frame, center_index] = total
    return values


@compile_subroutine
def _count_donated_bonds(
    xyz: np.ndarray, cell: np.ndarray, site: np.ndarray, to_acceptor: Vector
) -> int:
    """Count the hydrogens of `site` that point within 30° of the acceptor."""
    count = 0
    for k in range(1, len(site)):
        if site[k] >= 0:
            bond = compute_displacement(xyz, site[0], site[k], cell)
            lengths = np.sqrt(dot(bond, bond) * dot(to_acceptor, to_acceptor))
            count += dot(bond, to_acceptor) > _HYDROGEN_BOND_COSINE * lengths
    return count


@compile_kernel
def count_hydrogen_bonds(
    xyz: np.ndarray, cells: np.ndarray, sites: np.ndarray, waters: np.ndarray, partners: np.ndarray
) -> np.ndarray:
    """Count the hydrogen bonds, donated or accepted, between the sites and the partner waters.

    `sites` is (frames, sites, atoms) and `waters` (waters, 3): a heavy atom and then its
    hydrogens, padded with -1. `partners` is (frames, partners), of indices into `waters`. A bond
    whose two ends are both site and partner counts twice.
    """
    values = np.zeros(len(xyz))
    oxygens = np.empty(partners.shape[1], np.int64)
    for frame in range(len(xyz)):
        x, cell = xyz[frame], cells[frame]
        for k in range(len(oxygens)):
            oxygens[k] = waters[partners[frame, k], 0]
        grid = make_grid(x, cell, oxygens, HYDROGEN_BOND_LENGTH)
        for center_index in range(sites.shape[1]):
            site = sites[frame, center_index]
            if not is_finite_query(grid, get_row(x, site[0])):
                values[frame] = np.nan
                break
            vectors, neighbor_indices = find_neighbors(grid, get_row(x, site[0]))
            for k in range(len(vectors)):
                to_acceptor = get_row(vectors, k)
                to_site = add_scaled((0.0, 0.0, 0.0), -1.0, to_acceptor)
                values[frame] += _count_donated_bonds(x, cell, site, to_acceptor)
                values[frame] += _count_donated_bonds(
                    x, cell, waters[partners[frame, neighbor_indices[k]]], to_site
                )
    return values
