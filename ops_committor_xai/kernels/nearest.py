"""Minimum images of many atoms about one point, and the nearest among them."""

from __future__ import annotations

import numpy as np

from ops_committor_xai.kernels.cell import (
    Vector,
    add_scaled,
    dot,
    find_minimum_image,
    get_row,
    set_row,
)
from ops_committor_xai.kernels.compilation import compile_kernel, compile_subroutine


@compile_subroutine
def gather_positions(xyz: np.ndarray, atoms: np.ndarray, out: np.ndarray) -> None:
    """Copy positions into the rows x, y and z of `out`, the layout that SIMD loops need."""
    flat = xyz.ravel()
    for k in range(len(atoms)):
        start = np.uint64(3 * atoms[k])  # unsigned, so no test for a negative index is compiled
        out[0, k] = flat[start]
        out[1, k] = flat[start + np.uint64(1)]
        out[2, k] = flat[start + np.uint64(2)]


@compile_subroutine
def _get_column(vectors: np.ndarray, k: int) -> Vector:
    return np.float64(vectors[0, k]), np.float64(vectors[1, k]), np.float64(vectors[2, k])


@compile_subroutine
def compute_squared_distances(
    points: np.ndarray, origin: Vector, cell: np.ndarray, exact_limit: float, out: np.ndarray
) -> None:
    """Compute the squared minimum-image distances of gathered points from `origin`.

    In a skewed cell, a square above `exact_limit` may come out too large, which saves searching.
    """
    a, b, c = get_row(cell, 0), get_row(cell, 1), get_row(cell, 2)
    reciprocal_a, reciprocal_b, reciprocal_c = get_row(cell, 3), get_row(cell, 4), get_row(cell, 5)
    x, y, z = points[0], points[1], points[2]
    for k in range(len(out)):
        d = (x[k] - origin[0], y[k] - origin[1], z[k] - origin[2])
        image = add_scaled(d, -np.rint(dot(d, reciprocal_a)), a)
        image = add_scaled(image, -np.rint(dot(d, reciprocal_b)), b)
        image = add_scaled(image, -np.rint(dot(d, reciprocal_c)), c)
        out[k] = dot(image, image)
    if exact_limit > cell[6, 0]:
        for k in range(len(out)):
            if out[k] > cell[6, 0]:
                image = find_minimum_image(add_scaled(_get_column(points, k), -1.0, origin), cell)
                out[k] = dot(image, image)


@compile_subroutine
def select_within_limit(squares: np.ndarray, limit: float, indices: np.ndarray) -> int:
    """Write the indices of the `squares` up to `limit` or NaN to `indices`. Return their count."""
    count = 0
    for k in range(len(squares)):
        indices[np.uint64(count)] = k
        count += not squares[k] > limit
    return count


@compile_kernel
def find_nearest_atoms(
    xyz: np.ndarray, cells: np.ndarray, centers: np.ndarray, atoms: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Find the `count` nearest of `atoms` to each of a frame's `centers`, nearest first.

    Returns (x, y, z, distance) from the center, as an array (frames, centers, count, 4), and
    their indices into `atoms`.
    """
    if count > len(atoms):
        raise ValueError("count exceeds the number of atoms to search. Request fewer neighbors.")
    vectors = np.full((len(xyz), centers.shape[1], count, 4), np.nan)
    nearest_indices = np.zeros((len(xyz), centers.shape[1], count), np.int64)
    points = np.empty((3, len(atoms)), xyz.dtype)
    squares = np.empty(len(atoms))
    indices = np.empty(len(atoms), np.int64)
    limit = 0.1
    for frame in range(len(xyz)):
        x, cell = xyz[frame], cells[frame]
        gather_positions(x, atoms, points)
        for center_index in range(centers.shape[1]):
            origin = get_row(x, centers[frame, center_index])
            # Rank only the atoms within a radius slightly above that of the previous search.
            candidate_count = 0
            while candidate_count < count:
                compute_squared_distances(points, origin, cell, limit, squares)
                candidate_count = select_within_limit(squares, limit, indices)
                limit *= 1.0 if candidate_count >= count else 2.0
            is_finite = True
            for k in range(candidate_count):
                index = indices[k]
                is_finite &= not np.isnan(squares[index])
                rank = min(k, count)
                while rank > 0 and squares[indices[rank - 1]] > squares[index]:
                    indices[rank] = indices[rank - 1]
                    rank -= 1
                indices[rank] = index
            if not is_finite:
                continue
            for rank in range(count):
                index = nearest_indices[frame, center_index, rank] = indices[rank]
                image = find_minimum_image(
                    add_scaled(_get_column(points, index), -1.0, origin), cell
                )
                set_row(vectors[frame, center_index], rank, image)
                vectors[frame, center_index, rank, 3] = np.sqrt(dot(image, image))
            limit = max(1.5 * squares[indices[count - 1]], 0.01)
    return vectors, nearest_indices
