"""The water between two ions: its density, and the molecules that bridge them."""

from __future__ import annotations

from typing import Any

import numpy as np

from ops_committor_xai.kernels.cell import (
    add_pair_gradient,
    add_scaled,
    compute_displacement,
    dot,
    find_minimum_image,
    get_row,
)
from ops_committor_xai.kernels.compilation import (
    compile_kernel,
    compile_subroutine,
    compute_exp_decay,
)
from ops_committor_xai.kernels.contacts import (
    compute_contact,
    compute_contact_slope,
    get_contact_cutoff,
)
from ops_committor_xai.kernels.nearest import (
    compute_squared_distances,
    gather_positions,
    select_within_limit,
)

HYDROGEN_MASS_FRACTION = 1.007947 / (15.99943 + 2 * 1.007947)


@compile_subroutine
def _compute_centers_of_mass(
    oxygens: np.ndarray, first: np.ndarray, second: np.ndarray, cell: np.ndarray, out: np.ndarray
) -> None:
    # A bond is far shorter than any box, so rounding finds its minimum image.
    a, b, c = get_row(cell, 0), get_row(cell, 1), get_row(cell, 2)
    reciprocal_a, reciprocal_b, reciprocal_c = get_row(cell, 3), get_row(cell, 4), get_row(cell, 5)
    for k in range(out.shape[1]):
        oxygen = (np.float64(oxygens[0, k]), np.float64(oxygens[1, k]), np.float64(oxygens[2, k]))
        first_bond = (first[0, k] - oxygen[0], first[1, k] - oxygen[1], first[2, k] - oxygen[2])
        second_bond = (second[0, k] - oxygen[0], second[1, k] - oxygen[1], second[2, k] - oxygen[2])
        bond_sum = add_scaled(first_bond, 1.0, second_bond)
        bond_sum = add_scaled(
            bond_sum,
            -np.rint(dot(first_bond, reciprocal_a)) - np.rint(dot(second_bond, reciprocal_a)),
            a,
        )
        bond_sum = add_scaled(
            bond_sum,
            -np.rint(dot(first_bond, reciprocal_b)) - np.rint(dot(second_bond, reciprocal_b)),
            b,
        )
        bond_sum = add_scaled(
            bond_sum,
            -np.rint(dot(first_bond, reciprocal_c)) - np.rint(dot(second_bond, reciprocal_c)),
            c,
        )
        out[0, k], out[1, k], out[2, k] = add_scaled(oxygen, HYDROGEN_MASS_FRACTION, bond_sum)


@compile_kernel
def compute_water_density(
    xyz: np.ndarray,
    cells: np.ndarray,
    cation: int,
    anion: int,
    waters: np.ndarray,
    cotangents: Any,
    gradient: Any,
) -> np.ndarray:
    """Compute ρ, a Gaussian at the ions' midpoint summed over `waters`, with rows O, H and H."""
    values = np.empty((len(xyz), 1))
    sites = np.empty((3, 3, waters.shape[1]), xyz.dtype)
    centers = np.empty((3, waters.shape[1]))
    squares = np.empty(waters.shape[1])
    for frame in range(len(xyz)):
        x, cell = xyz[frame], cells[frame]
        axis = compute_displacement(x, cation, anion, cell)
        width = dot(axis, axis) / 2  # 2σ², with σ half the distance
        for site in range(3):
            gather_positions(x, waters[site], sites[site])
        _compute_centers_of_mass(sites[0], sites[1], sites[2], cell, centers)
        midpoint = add_scaled(get_row(x, cation), 0.5, axis)
        compute_squared_distances(centers, midpoint, cell, 30 * width, squares)
        total = 0.0
        for k in range(len(squares)):
            total += compute_exp_decay(squares[k] / width)
        values[frame, 0] = total / (np.pi * width) ** 1.5
        if gradient is not None:
            out, scale = gradient[frame], cotangents[frame, 0] / (np.pi * width) ** 1.5 / width
            width_cotangent = -1.5 * scale * total
            for k in range(len(squares)):
                if squares[k] > 30 * width:
                    continue
                weight = scale * compute_exp_decay(squares[k] / width)
                width_cotangent += weight * squares[k] / width
                d = find_minimum_image(add_scaled(get_row(centers.T, k), -1.0, midpoint), cell)
                for ion in (cation, anion):
                    add_pair_gradient(out, ion, waters[0, k], -weight, d)
                for site in (1, 2):
                    factor = -2 * weight * HYDROGEN_MASS_FRACTION
                    add_pair_gradient(out, waters[0, k], waters[site, k], factor, d)
            add_pair_gradient(out, cation, anion, width_cotangent, axis)
    return values


@compile_kernel
def count_bridging_waters(
    xyz: np.ndarray,
    cells: np.ndarray,
    cation: int,
    anion: int,
    waters: np.ndarray,
    radius: float,
    steepness: float,
    cotangents: Any,
    gradient: Any,
) -> np.ndarray:
    """Compute N_B. The switch decreases with distance, so the longer distance sets the minimum."""
    values = np.empty((len(xyz), 1))
    oxygens = np.empty((3, waters.shape[1]), xyz.dtype)
    squares = np.empty(waters.shape[1])
    indices, hydrogens = np.empty_like(waters[0]), np.empty(2 * waters.shape[1], np.int64)
    points = np.empty((3, len(hydrogens)), xyz.dtype)
    anion_squares = np.empty(len(hydrogens))
    limit = get_contact_cutoff(radius, steepness) ** 2
    for frame in range(len(xyz)):
        x, cell = xyz[frame], cells[frame]
        gather_positions(x, waters[0], oxygens)
        compute_squared_distances(oxygens, get_row(x, cation), cell, limit, squares)
        near_count = select_within_limit(squares, limit, indices)
        for k in range(near_count):
            hydrogens[k], hydrogens[near_count + k] = waters[1, indices[k]], waters[2, indices[k]]
            squares[k] = squares[indices[k]]
        gather_positions(x, hydrogens[: 2 * near_count], points)
        compute_squared_distances(
            points, get_row(x, anion), cell, limit, anion_squares[: 2 * near_count]
        )
        first, second = anion_squares[:near_count], anion_squares[near_count:]
        total = 0.0
        for k in range(near_count):
            max_square = np.maximum(squares[k], np.minimum(first[k], second[k]))
            contact = compute_contact(np.sqrt(max_square), radius, steepness)
            total += contact
            if gradient is not None:
                ion, atom = cation, waters[0, indices[k]]
                if max_square > squares[k]:
                    ion, atom = anion, hydrogens[k + near_count * (second[k] < first[k])]
                factor = cotangents[frame, 0] * compute_contact_slope(contact, steepness)
                d = compute_displacement(x, ion, atom, cell)
                add_pair_gradient(gradient[frame], ion, atom, factor / np.sqrt(max_square), d)
        values[frame, 0] = total
    return values
