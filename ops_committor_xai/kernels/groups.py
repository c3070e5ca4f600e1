"""Properties of whole groups of atoms: positions, moments, RMSD, and contacts of listed pairs."""

from __future__ import annotations

from typing import Any

import numpy as np

from ops_committor_xai.kernels.cell import (
    Vector,
    add_pair_gradient,
    add_scaled,
    cross,
    dot,
    find_minimum_image,
    get_row,
    set_row,
)
from ops_committor_xai.kernels.compilation import compile_kernel, compile_subroutine, sum_values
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
from ops_committor_xai.kernels.superposition import make_molecules_whole


@compile_kernel
def gather_whole_positions(
    xyz: np.ndarray, cells: np.ndarray, links: np.ndarray, atoms: np.ndarray
) -> np.ndarray:
    """Return the positions (frames, atoms, 3) of `atoms` in the molecules that `links` joins."""
    positions, whole = np.empty((len(xyz), len(atoms), 3)), np.zeros((xyz.shape[1], 3))
    for frame in range(len(xyz)):
        x, out = xyz[frame], positions[frame]
        if cells[frame, 0].any():
            make_molecules_whole(x, cells[frame], links, whole)
            for k in range(len(atoms)):
                set_row(out, k, get_row(whole, atoms[k]))
        else:
            for k in range(len(atoms)):
                set_row(out, k, get_row(x, atoms[k]))
    return positions


@compile_subroutine
def _compute_max_overlap(a: Vector, b: Vector, c: Vector) -> float:
    """Compute the maximum of tr(RH) over rotations R, for the covariance H with rows a, b and c.

    It is the sum of the signed singular values of H, and the largest root of a quartic in the
    invariants of H (Theobald, 2005). Newton's method converges to it from above.
    """
    ab, bc, ca = cross(a, b), cross(b, c), cross(c, a)
    square, determinant = dot(a, a) + dot(b, b) + dot(c, c), dot(a, bc)
    cofactor_square = dot(ab, ab) + dot(bc, bc) + dot(ca, ca)
    root = np.sqrt(square + 2 * np.sqrt(3 * cofactor_square))
    for _ in range(60):
        excess = root * root - square
        value = excess * excess - 8 * determinant * root - 4 * cofactor_square
        slope = 4 * root * excess - 8 * determinant
        if not (value > 1e-15 * root * slope and slope > 0):
            break
        root -= value / slope
    return root


@compile_kernel
def compute_rmsd(positions: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Compute the RMSD of each frame from the centered `target`, after optimal superposition."""
    values, target_square = np.empty(len(positions)), (target * target).sum()
    for frame in range(len(positions)):
        x = positions[frame]
        total = a = b = c = (0.0, 0.0, 0.0)
        square = target_square
        for k in range(len(target)):
            position, target_position = get_row(x, k), get_row(target, k)
            total = add_scaled(total, 1.0, position)
            square += dot(position, position)
            a = add_scaled(a, position[0], target_position)
            b = add_scaled(b, position[1], target_position)
            c = add_scaled(c, position[2], target_position)
        square -= dot(total, total) / len(target) + 2 * _compute_max_overlap(a, b, c)
        values[frame] = 0.0 if square < 0 else np.sqrt(square / len(target))
    return values


@compile_kernel
def sum_pair_contacts(
    xyz: np.ndarray,
    cells: np.ndarray,
    pairs: np.ndarray,
    is_whole: np.ndarray,
    links: np.ndarray,
    radii: np.ndarray,
    steepness: float,
    cotangents: Any,
    gradient: Any,
) -> np.ndarray:
    """Sum the smooth contacts of `pairs`, each with its own radius. `cotangents` is (frames,)."""
    values, squares = np.empty(len(xyz)), np.empty(len(pairs))
    whole, unsigned_pairs = np.empty((xyz.shape[1], 3)), pairs.view(np.uint64)
    for frame in range(len(xyz)):
        x, cell = xyz[frame], cells[frame]
        is_periodic = cell[0].any()
        if is_periodic:
            make_molecules_whole(x, cell, links, whole)
        for k in range(len(pairs)):
            i, j = unsigned_pairs[k, 0], unsigned_pairs[k, 1]
            if is_periodic and is_whole[k, 0]:
                d = whole[j, 0] - whole[i, 0], whole[j, 1] - whole[i, 1], whole[j, 2] - whole[i, 2]
            else:
                d = add_scaled(get_row(x, j), -1.0, get_row(x, i))
                if is_periodic:
                    d = find_minimum_image(d, cell)
            squares[k] = dot(d, d)
            if gradient is not None and squares[k] > 0:
                distance = np.sqrt(squares[k])
                contact = compute_contact(distance, radii[k], steepness)
                factor = cotangents[frame] * compute_contact_slope(contact, steepness) / distance
                add_pair_gradient(gradient[frame], i, j, factor, d)
        total = 0.0
        for k in range(len(pairs)):  # A separate loop without indirect reads vectorizes.
            total += compute_contact(np.sqrt(squares[k]), radii[k], steepness)
        values[frame] = np.nan if np.isnan(sum_values(squares)) else total
    return values


@compile_kernel
def sum_contacts_about_points(
    xyz: np.ndarray,
    cells: np.ndarray,
    points: np.ndarray,
    atoms: np.ndarray,
    radius: float,
    steepness: float,
) -> np.ndarray:
    """Sum the smooth minimum-image contacts between `atoms` and `points` (frames, points, 3).

    For few points or few atoms, a vectorized loop over all pairs is faster than a grid.
    """
    values, squares = np.zeros(len(xyz)), np.empty(len(atoms))
    positions, indices = np.empty((3, len(atoms)), xyz.dtype), np.empty(len(atoms), np.int64)
    limit = get_contact_cutoff(radius, steepness) ** 2
    for frame in range(len(xyz)):
        gather_positions(xyz[frame], atoms, positions)
        cell, origins = cells[frame], points[frame]
        for point in range(len(origins)):
            compute_squared_distances(positions, get_row(origins, point), cell, limit, squares)
            count, total = select_within_limit(squares, limit, indices), 0.0
            for k in range(count):
                squares[k] = squares[indices[k]]
            for k in range(count):
                total += compute_contact(np.sqrt(squares[k]), radius, steepness)
            values[frame] += np.nan if np.isnan(sum_values(squares)) else total
    return values


@compile_kernel
def compute_all_squared_distances(points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Compute the squared minimum-image distances of all pairs of `points`, as (frames, pairs)."""
    count = points.shape[1]
    squares, positions = np.empty((len(points), count * (count - 1) // 2)), np.empty((3, count))
    indices = np.arange(count)
    for frame in range(len(points)):
        x, cell, start = points[frame], cells[frame], 0
        gather_positions(x, indices, positions)
        for k in range(1, count):
            out = squares[frame, start : start + k]
            compute_squared_distances(positions, get_row(x, k), cell, np.inf, out)
            start += k
    return squares


@compile_kernel
def compute_group_moments(
    positions: np.ndarray, cells: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the centroids and second central moments Σ x xᵀ of consecutive groups of positions.

    Each centroid is the minimum-image vector from that of the first group.
    """
    offsets = np.zeros((len(positions), len(sizes), 3))
    tensors = np.empty((len(positions), len(sizes), 3, 3))
    zero = origin = (0.0, 0.0, 0.0)
    for frame in range(len(positions)):
        x, end = positions[frame], 0
        for group in range(len(sizes)):
            start, end = end, end + sizes[group]
            center = a = b = c = zero
            for k in range(start, end):
                center = add_scaled(center, 1 / sizes[group], get_row(x, k))
            for k in range(start, end):
                d = add_scaled(get_row(x, k), -1.0, center)
                a, b, c = add_scaled(a, d[0], d), add_scaled(b, d[1], d), add_scaled(c, d[2], d)
            for axis, row in enumerate((a, b, c)):
                set_row(tensors[frame, group], axis, row)
            if group == 0:
                origin = center
            offset = find_minimum_image(add_scaled(center, -1.0, origin), cells[frame])
            set_row(offsets[frame], group, offset)
    return offsets, tensors
