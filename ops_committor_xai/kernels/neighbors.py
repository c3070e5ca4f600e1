"""All atoms within a cutoff, over every periodic image, in time linear in the number of atoms."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ops_committor_xai.kernels.cell import Vector, add_scaled, dot, get_row, set_row
from ops_committor_xai.kernels.compilation import compile_subroutine

MAX_CUTOFF_IN_BOXES = 5.0


class Grid(NamedTuple):
    """One frame's atoms, wrapped into the cell and sorted into bins along its three vectors."""

    positions: np.ndarray
    members: np.ndarray  # for each position, its index in the list of atoms
    starts: np.ndarray  # for each bin, its first position
    shape: np.ndarray
    cell: np.ndarray  # with no box: zero lattice vectors, and the reciprocal of a bounding box
    corner: Vector
    cutoff: float
    is_finite: bool


@compile_subroutine
def sort_by_counting(keys: np.ndarray, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort small integer keys. Return the order, and the start of each key followed by the end."""
    starts = np.zeros(n_keys + 2, np.int64)
    for k in range(len(keys)):
        starts[keys[k] + 2] += 1
    for key in range(2, len(starts)):
        starts[key] += starts[key - 1]
    order = np.empty_like(keys)
    for k in range(len(keys)):
        order[starts[keys[k] + 1]] = k
        starts[keys[k] + 1] += 1
    return order, starts[:-1]


@compile_subroutine
def _is_finite_vector(vector: Vector) -> bool:
    # Not np.isfinite: it tests x - x, which reordered arithmetic takes to be zero.
    return dot(vector, vector) < 1e18


@compile_subroutine
def _build_bounding_cell(xyz: np.ndarray, atoms: np.ndarray) -> tuple[np.ndarray, Vector]:
    cell = np.zeros((7, 3))
    for axis in range(3):
        low, high = np.inf, -np.inf
        for atom in atoms:
            low, high = min(low, xyz[atom, axis]), max(high, xyz[atom, axis])
        cell[3 + axis, axis] = 1 / (high - low + 0.1)
        cell[6, axis] = low - 0.05
    return cell, get_row(cell, 6)


@compile_subroutine
def _locate_bin(fraction: float, n_bins: int) -> tuple[float, int]:
    """Return the periodic image and the bin of a fractional coordinate. NaN maps to bin 0."""
    image = np.floor(fraction)
    bin_coordinate = (fraction - image) * n_bins
    return image, min(int(bin_coordinate if bin_coordinate > 0 else 0.0), n_bins - 1)


@compile_subroutine
def make_grid(xyz: np.ndarray, cell: np.ndarray, atoms: np.ndarray, cutoff: float) -> Grid:
    """Sort `atoms` of one frame into bins at least half a cutoff wide."""
    corner = (0.0, 0.0, 0.0)
    is_periodic = dot(get_row(cell, 0), get_row(cell, 0)) != 0
    if not is_periodic:
        cell, corner = _build_bounding_cell(xyz, atoms)
    shape = np.ones(3, np.int64)
    for axis in range(3):
        fractional_cutoff = cutoff * np.sqrt(dot(get_row(cell, 3 + axis), get_row(cell, 3 + axis)))
        if is_periodic and fractional_cutoff > MAX_CUTOFF_IN_BOXES:
            raise ValueError("cutoff exceeds five times the box width. Give it in nm.")
        if 0 < fractional_cutoff < 1:
            shape[axis] = int(min(2 / fractional_cutoff, 1 + len(atoms) ** (1 / 3)))

    a, b, c = get_row(cell, 0), get_row(cell, 1), get_row(cell, 2)
    reciprocal_a, reciprocal_b, reciprocal_c = get_row(cell, 3), get_row(cell, 4), get_row(cell, 5)
    n_a, n_b, n_c = shape[0], shape[1], shape[2]
    wrapped = np.empty((len(atoms), 3))
    bins = np.empty(len(atoms), np.int64)
    is_finite = (
        _is_finite_vector(reciprocal_a)
        and _is_finite_vector(reciprocal_b)
        and _is_finite_vector(reciprocal_c)
    )
    for k in range(len(atoms)):
        position = add_scaled(get_row(xyz, atoms[k]), -1.0, corner)
        image_a, bin_a = _locate_bin(dot(position, reciprocal_a), n_a)
        image_b, bin_b = _locate_bin(dot(position, reciprocal_b), n_b)
        image_c, bin_c = _locate_bin(dot(position, reciprocal_c), n_c)
        set_row(
            wrapped,
            k,
            add_scaled(add_scaled(add_scaled(position, -image_a, a), -image_b, b), -image_c, c),
        )
        bins[k] = (bin_a * n_b + bin_b) * n_c + bin_c
        is_finite &= _is_finite_vector(position)

    members, starts = sort_by_counting(bins, n_a * n_b * n_c)
    positions = np.empty_like(wrapped)
    for index in range(len(members)):
        set_row(positions, index, get_row(wrapped, members[index]))
    return Grid(positions, members, starts, shape, cell, corner, cutoff, is_finite)


@compile_subroutine
def is_finite_query(grid: Grid, point: Vector) -> bool:
    """Return False if the grid or `point` is not finite, in which case descriptors are NaN."""
    return grid.is_finite and _is_finite_vector(point)


@compile_subroutine
def _get_bin_range(grid: Grid, point: Vector, axis: int) -> tuple[int, int]:
    """Return the bins that the cutoff sphere overlaps. Bins outside the grid are its images."""
    reciprocal, count = get_row(grid.cell, 3 + axis), grid.shape[axis]
    fraction = dot(point, reciprocal)
    fractional_cutoff = grid.cutoff * np.sqrt(dot(reciprocal, reciprocal))
    first, last = (
        np.floor((fraction - fractional_cutoff) * count),
        np.floor((fraction + fractional_cutoff) * count),
    )
    if dot(get_row(grid.cell, 0), get_row(grid.cell, 0)) == 0:
        first, last = max(first, 0.0), min(last, count - 1.0)
    return int(first), int(last) + 1


@compile_subroutine
def find_neighbors(grid: Grid, point: Vector) -> tuple[np.ndarray, np.ndarray]:
    """Find every atom and image within the cutoff of a finite `point`, except at `point` itself.

    Returns rows of (x, y, z, distance) from the point, and their indices into the grid's atoms.
    """
    point = add_scaled(point, -1.0, grid.corner)
    positions, members, starts, cell = grid.positions, grid.members, grid.starts, grid.cell
    n_a, n_b, n_c = grid.shape[0], grid.shape[1], grid.shape[2]
    a_first, a_end = _get_bin_range(grid, point, 0)
    b_first, b_end = _get_bin_range(grid, point, 1)
    c_first, c_end = _get_bin_range(grid, point, 2)

    # Bins that follow each other along the last vector are one run of positions.
    max_runs = (
        max(a_end - a_first, 0) * max(b_end - b_first, 0) * (max(c_end - c_first, 0) // n_c + 2)
    )
    runs = np.empty((max_runs, 2), np.int64)
    shifts = np.empty((max_runs, 3))
    n_runs = candidate_count = 0
    for a in range(a_first, a_end):
        for b in range(b_first, b_end):
            shift = add_scaled(
                add_scaled((0.0, 0.0, 0.0), -1.0, point), float(a // n_a), get_row(cell, 0)
            )
            shift = add_scaled(shift, float(b // n_b), get_row(cell, 1))
            column = ((a % n_a) * n_b + b % n_b) * n_c
            c = c_first
            while c < c_end:
                image = c // n_c
                stop = min(c_end, (image + 1) * n_c)
                runs[n_runs, 0] = starts[column + c - image * n_c]
                runs[n_runs, 1] = starts[column + stop - image * n_c]
                set_row(shifts, n_runs, add_scaled(shift, float(image), get_row(cell, 2)))
                candidate_count += runs[n_runs, 1] - runs[n_runs, 0]
                n_runs += 1
                c = stop

    vectors = np.empty((candidate_count, 4))
    neighbor_indices = np.empty(candidate_count, np.int64)
    limit = grid.cutoff**2
    count = 0
    for run in range(n_runs):
        shift = get_row(shifts, run)
        for index in range(runs[run, 0], runs[run, 1]):
            # Write each candidate and keep it by counting: a branch here would be mispredicted.
            d = add_scaled(get_row(positions, index), 1.0, shift)
            square = dot(d, d)
            set_row(vectors, count, d)
            vectors[count, 3] = square
            neighbor_indices[count] = members[index]
            count += (square < limit) & (square > 1e-14)
    for k in range(count):
        vectors[k, 3] = np.sqrt(vectors[k, 3])
    return vectors[:count], neighbor_indices[:count]
