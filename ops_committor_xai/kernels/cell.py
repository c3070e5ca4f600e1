"""Periodic cells of any shape and orientation, and the minimum image in them.

A cell is an array (7, 3). Rows 0 to 2 are the shortest lattice vectors, rows 3 to 5 the reciprocal
vectors, and row 6 starts with the squared length up to which rounding finds the minimum image.
With no box all vectors are zero, so the same arithmetic shifts nothing.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ops_committor_xai.kernels.compilation import compile_kernel, compile_subroutine

type _Real = Any  # a Python or NumPy float
type Vector = tuple[_Real, _Real, _Real]


@compile_subroutine
def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@compile_subroutine
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@compile_subroutine
def add_scaled(a: Vector, factor: float, b: Vector) -> Vector:
    """Return ``a + factor * b``."""
    return a[0] + factor * b[0], a[1] + factor * b[1], a[2] + factor * b[2]


@compile_subroutine
def get_row(array: np.ndarray, index: int) -> Vector:
    """Return a row of three numbers, such as an atom's position, in double precision."""
    return np.float64(array[index, 0]), np.float64(array[index, 1]), np.float64(array[index, 2])


@compile_subroutine
def set_row(array: np.ndarray, index: int, vector: Vector) -> None:
    array[index, 0], array[index, 1], array[index, 2] = vector


@compile_subroutine
def add_pair_gradient(
    gradient: np.ndarray, start: int, end: int, factor: float, vector: Vector
) -> None:
    """Add ``factor * vector``, a derivative by the displacement from atom `start` to atom `end`."""
    set_row(gradient, end, add_scaled(get_row(gradient, end), factor, vector))
    set_row(gradient, start, add_scaled(get_row(gradient, start), -factor, vector))


@compile_subroutine
def _reduce_basis(a: Vector, b: Vector, c: Vector) -> tuple[Vector, Vector, Vector]:
    """Apply Minkowski reduction: shorten each vector by the other two until none changes."""
    unchanged_count = 0
    while unchanged_count < 3:
        reduced = add_scaled(a, -np.rint(dot(a, b) / dot(b, b)), b)
        reduced = add_scaled(reduced, -np.rint(dot(reduced, c) / dot(c, c)), c)
        for sign_b, sign_c in ((1.0, 1.0), (1.0, -1.0), (-1.0, 1.0), (-1.0, -1.0)):
            candidate = add_scaled(add_scaled(a, sign_b, b), sign_c, c)
            if dot(candidate, candidate) < dot(reduced, reduced):
                reduced = candidate
        if dot(reduced, reduced) < dot(a, a) * (1 - 1e-9):
            a, unchanged_count = reduced, 0
        else:
            unchanged_count += 1
        a, b, c = b, c, a
    return a, b, c


@compile_kernel
def build_cells(boxes: np.ndarray) -> np.ndarray:
    """Build the cell array of each frame from its box vectors."""
    cells = np.zeros((len(boxes), 7, 3))
    for frame in range(len(boxes)):
        box, cell = boxes[frame], cells[frame]
        a, b, c = get_row(box, 0), get_row(box, 1), get_row(box, 2)
        cell[6, 0] = np.inf
        size = dot(a, a) + dot(b, b) + dot(c, c)
        if size == 0:
            continue
        if abs(dot(a, cross(b, c))) < 1e-9 * size**1.5:
            raise ValueError("A frame's box has no volume. Pass three independent box vectors.")
        is_skewed = abs(dot(a, b)) + abs(dot(a, c)) + abs(dot(b, c)) > 1e-12 * size
        if is_skewed:
            a, b, c = _reduce_basis(a, b, c)
        volume = dot(a, cross(b, c))
        for axis in range(3):
            reciprocal = add_scaled((0.0, 0.0, 0.0), 1 / volume, cross(b, c))
            set_row(cell, axis, a)
            set_row(cell, 3 + axis, reciprocal)
            if is_skewed:  # half the distance between opposite faces, squared
                cell[6, 0] = min(cell[6, 0], 0.25 / dot(reciprocal, reciprocal))
            a, b, c = b, c, a
    return cells


@compile_subroutine
def wrap_vector(d: Vector, cell: np.ndarray) -> Vector:
    """Wrap `d` into the cell. This is the minimum image if its square is below ``cell[6, 0]``."""
    image = add_scaled(d, -np.rint(dot(d, get_row(cell, 3))), get_row(cell, 0))
    image = add_scaled(image, -np.rint(dot(d, get_row(cell, 4))), get_row(cell, 1))
    return add_scaled(image, -np.rint(dot(d, get_row(cell, 5))), get_row(cell, 2))


@compile_subroutine
def _search_images(d: Vector, cell: np.ndarray) -> Vector:
    best, min_square = d, dot(d, d)
    for i in range(-1, 2):
        for j in range(-1, 2):
            shifted = add_scaled(
                add_scaled(d, float(i), get_row(cell, 0)), float(j), get_row(cell, 1)
            )
            c = get_row(cell, 2)
            image = add_scaled(shifted, -np.rint(dot(shifted, c) / dot(c, c)), c)
            if dot(image, image) < min_square:
                best, min_square = image, dot(image, image)
    return best


@compile_subroutine
def find_minimum_image(d: Vector, cell: np.ndarray) -> Vector:
    """Return the shortest periodic image of `d`."""
    image = wrap_vector(d, cell)
    return _search_images(image, cell) if dot(image, image) > cell[6, 0] else image


@compile_subroutine
def compute_displacement(xyz: np.ndarray, start: int, end: int, cell: np.ndarray) -> Vector:
    """Return the minimum-image vector from atom `start` to atom `end`."""
    return find_minimum_image(add_scaled(get_row(xyz, end), -1.0, get_row(xyz, start)), cell)
