"""The electrostatic potential and Lennard-Jones energy of solvent atoms at solute atoms."""

from __future__ import annotations

from typing import Any

import numpy as np

from ops_committor_xai.kernels.cell import add_pair_gradient, get_row
from ops_committor_xai.kernels.compilation import compile_kernel
from ops_committor_xai.kernels.neighbors import find_neighbors, is_finite_query, make_grid

COULOMB = 138.93545764438198
"""1 / 4πε₀, in kJ/mol nm/e²."""


@compile_kernel
def compute_solvent_potentials(
    xyz: np.ndarray,
    cells: np.ndarray,
    centers: np.ndarray,
    solvent: np.ndarray,
    atom_types: np.ndarray,
    charges: np.ndarray,
    lennard_jones: np.ndarray,
    cutoff: float,
    switch: float,
    reaction_field: tuple[float, float],
    cotangents: Any,
    gradient: Any,
) -> np.ndarray:
    """Compute the potential and the energy at each center, as an array (frames, centers, 2).

    `atom_types` contains each solvent atom's index into `charges` and into the middle axis of
    `lennard_jones`, which has the shape (centers, types, 2) and contains C12 and C6.
    """
    k_rf, c_rf = reaction_field
    values = np.full((len(xyz), len(centers), 2), np.nan)
    for frame in range(len(xyz)):
        grid = make_grid(xyz[frame], cells[frame], solvent, cutoff)
        for center_index in range(len(centers)):
            point = get_row(xyz[frame], centers[center_index])
            if not is_finite_query(grid, point):
                continue
            vectors, neighbor_indices = find_neighbors(grid, point)
            potential = energy = 0.0
            for k in range(len(vectors)):
                r, atom_type = vectors[k, 3], atom_types[neighbor_indices[k]]
                inverse = 1 / r
                potential += charges[atom_type] * (inverse + k_rf * r * r - c_rf)
                inverse_sixth = inverse**6
                repulsion = lennard_jones[center_index, atom_type, 0] * inverse_sixth**2
                attraction = lennard_jones[center_index, atom_type, 1] * inverse_sixth
                scale, scale_slope = 1.0, 0.0
                if r > switch:
                    t = (r - switch) / (cutoff - switch)
                    scale = 1 - t**3 * (10 - 15 * t + 6 * t * t)
                    scale_slope = -30 * (t * (1 - t)) ** 2 / (cutoff - switch)
                energy += scale * (repulsion - attraction)
                if gradient is not None:
                    potential_slope = COULOMB * charges[atom_type] * (2 * k_rf * r - inverse**2)
                    energy_slope = scale * (6 * attraction - 12 * repulsion) * inverse
                    energy_slope += scale_slope * (repulsion - attraction)
                    slope = cotangents[frame, center_index, 0] * potential_slope
                    slope += cotangents[frame, center_index, 1] * energy_slope
                    add_pair_gradient(
                        gradient[frame],
                        centers[center_index],
                        solvent[neighbor_indices[k]],
                        slope * inverse,
                        get_row(vectors, k),
                    )
            values[frame, center_index, 0] = COULOMB * potential
            values[frame, center_index, 1] = energy
    return values
