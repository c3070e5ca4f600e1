"""Steinhardt order and connected clusters of all particles in a frame."""

from __future__ import annotations

import numpy as np

from ops_committor_xai.kernels.cell import get_row
from ops_committor_xai.kernels.compilation import compile_kernel
from ops_committor_xai.kernels.neighbors import find_neighbors, make_grid


@compile_kernel
def build_neighbor_list(
    xyz: np.ndarray, cell: np.ndarray, cutoff: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """List the neighbors of all particles of one finite frame, over all periodic images.

    Returns each particle's first bond followed by the bond count, the neighbor of each bond, and
    the unit vectors (3, at least bonds).
    """
    grid = make_grid(xyz, cell, np.arange(len(xyz)), cutoff)
    starts = np.zeros(len(xyz) + 1, np.int64)
    capacity = 16 * len(xyz)
    while True:
        neighbors, directions = np.empty(capacity, np.int64), np.empty((3, capacity))
        for particle in range(len(xyz)):
            vectors, indices = find_neighbors(grid, get_row(xyz, particle))
            start = starts[particle]
            starts[particle + 1] = start + len(indices)
            for k in range(min(len(indices), capacity - start)):
                neighbors[start + k] = indices[k]
                for axis in range(3):
                    directions[axis, start + k] = vectors[k, axis] / vectors[k, 3]
        if starts[-1] <= capacity:
            return starts, neighbors[: starts[-1]], directions
        capacity = starts[-1]


@compile_kernel
def compute_mean_harmonics(
    starts: np.ndarray, directions: np.ndarray, recurrence: np.ndarray, norms: np.ndarray
) -> np.ndarray:
    """Average the real harmonics of degree ``len(norms) - 1`` over each particle's bonds.

    The norm of a row is q_l. A particle without bonds gets zeros.
    """
    degree, count = len(norms) - 1, starts[-1]
    means = np.zeros((len(starts) - 1, 2 * degree + 2))
    x, y, z = directions[0], directions[1], directions[2]
    real, imaginary = np.ones(count), np.zeros(count)  # (x + iy)^m
    for m in range(degree + 1):
        previous, current = np.zeros(count), np.ones(count)
        for n in range(m + 1, degree + 1):
            beta = recurrence[m, n]
            for k in range(count):
                previous[k] = 2 * z[k] * current[k] - beta * previous[k]
            previous, current = current, previous
        for particle in range(len(means)):
            start, end = starts[particle], starts[particle + 1]
            cosine_sum = sine_sum = 0.0
            for k in range(start, end):
                cosine_sum += current[k] * real[k]
                sine_sum += current[k] * imaginary[k]
            factor = norms[m, degree] / max(end - start, 1)
            means[particle, 2 * m] = factor * cosine_sum
            means[particle, 2 * m + 1] = factor * sine_sum
        for k in range(count):
            re, im = real[k], imaginary[k]
            real[k], imaginary[k] = re * x[k] - im * y[k], re * y[k] + im * x[k]
    return means


@compile_kernel
def average_over_neighbors(
    starts: np.ndarray, neighbors: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Average the rows of `values` over each particle and its neighbors."""
    means = values.copy()
    for particle in range(len(values)):
        start, end = starts[particle], starts[particle + 1]
        for k in range(start, end):
            for column in range(values.shape[1]):
                means[particle, column] += values[neighbors[k], column]
        for column in range(values.shape[1]):
            means[particle, column] /= end - start + 1
    return means


@compile_kernel
def count_aligned_bonds(
    starts: np.ndarray, neighbors: np.ndarray, unit_vectors: np.ndarray, threshold: float
) -> np.ndarray:
    """Count the bonds of each particle whose two rows have a dot product above `threshold`."""
    counts = np.zeros(len(unit_vectors), np.int64)
    for particle in range(len(counts)):
        for k in range(starts[particle], starts[particle + 1]):
            product = 0.0
            for column in range(unit_vectors.shape[1]):
                product += unit_vectors[particle, column] * unit_vectors[neighbors[k], column]
            counts[particle] += product > threshold
    return counts


@compile_kernel
def compute_largest_cluster_size(
    starts: np.ndarray, neighbors: np.ndarray, is_member: np.ndarray
) -> int:
    """Compute the size of the largest connected component of members, by breadth-first search."""
    is_unvisited, queue = is_member.copy(), np.empty(len(is_member), np.int64)
    max_size = 0
    for root in range(len(is_member)):
        if not is_unvisited[root]:
            continue
        queue[0], is_unvisited[root] = root, False
        head, size = 0, 1
        while head < size:
            for k in range(starts[queue[head]], starts[queue[head] + 1]):
                if is_unvisited[neighbors[k]]:
                    queue[size], is_unvisited[neighbors[k]] = neighbors[k], False
                    size += 1
            head += 1
        max_size = max(max_size, size)
    return max_size
