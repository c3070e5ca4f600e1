"""Distances, angles and dihedrals between given atoms."""

from __future__ import annotations

from typing import Any

import numpy as np

from ops_committor_xai.kernels.cell import (
    Vector,
    add_pair_gradient,
    add_scaled,
    compute_displacement,
    cross,
    dot,
    get_row,
)
from ops_committor_xai.kernels.compilation import compile_kernel, compile_subroutine
from ops_committor_xai.kernels.superposition import make_molecules_whole


@compile_subroutine
def _compute_leg(
    xyz: np.ndarray, whole: np.ndarray, cell: np.ndarray, start: int, end: int, is_whole: bool
) -> Vector:
    if is_whole:
        return add_scaled(get_row(whole, end), -1.0, get_row(whole, start))
    return compute_displacement(xyz, start, end, cell)


@compile_subroutine
def _divide_or_zero(numerator: float, denominator: float) -> float:
    """Return zero for coincident or collinear atoms, where the direction is undefined."""
    return 0.0 if denominator == 0 else numerator / denominator


@compile_kernel
def compute_distance_terms(
    xyz: np.ndarray,
    cells: np.ndarray,
    pairs: np.ndarray,
    is_whole: np.ndarray,
    links: np.ndarray,
    cotangents: Any,
    gradient: Any,
) -> np.ndarray:
    """Compute the distance of each pair.

    A leg is the vector between consecutive atoms of a term. Where `is_whole` (terms, legs) is
    true, it is taken in the molecule that `links` joins, and otherwise as the minimum image.
    """
    values = np.empty((len(xyz), len(pairs)))
    whole = np.empty((xyz.shape[1], 3))
    for frame in range(len(xyz)):
        x, cell = xyz[frame], cells[frame]
        make_molecules_whole(x, cell, links, whole)
        for k in range(len(pairs)):
            d = _compute_leg(x, whole, cell, pairs[k, 0], pairs[k, 1], is_whole[k, 0])
            distance = values[frame, k] = np.sqrt(dot(d, d))
            if gradient is not None:
                factor = _divide_or_zero(cotangents[frame, k], distance)
                add_pair_gradient(gradient[frame], pairs[k, 0], pairs[k, 1], factor, d)
    return values


def compute_distances(xyz: np.ndarray, cells: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Compute minimum-image distances."""
    is_whole, links = np.zeros((len(pairs), 1), bool), np.empty((0, 2), np.int64)
    return compute_distance_terms(xyz, cells, pairs, is_whole, links, None, None)


@compile_kernel
def compute_angle_terms(
    xyz: np.ndarray,
    cells: np.ndarray,
    triples: np.ndarray,
    is_whole: np.ndarray,
    links: np.ndarray,
    cotangents: Any,
    gradient: Any,
) -> np.ndarray:
    """Compute the angle at the middle atom of each triple."""
    values = np.empty((len(xyz), len(triples)))
    whole = np.empty((xyz.shape[1], 3))
    for frame in range(len(xyz)):
        x, cell = xyz[frame], cells[frame]
        make_molecules_whole(x, cell, links, whole)
        for k in range(len(triples)):
            first, center, last = triples[k, 0], triples[k, 1], triples[k, 2]
            a = _compute_leg(x, whole, cell, center, first, is_whole[k, 0])
            b = _compute_leg(x, whole, cell, center, last, is_whole[k, 1])
            normal = cross(a, b)
            area = np.sqrt(dot(normal, normal))
            # Unlike the arccosine, the arctangent is accurate near 0 and π.
            values[frame, k] = np.arctan2(area, dot(a, b))
            if gradient is not None:
                out, cotangent = gradient[frame], cotangents[frame, k]
                factor = _divide_or_zero(cotangent, area * dot(a, a))
                add_pair_gradient(out, center, first, factor, cross(a, normal))
                factor = _divide_or_zero(cotangent, area * dot(b, b))
                add_pair_gradient(out, center, last, factor, cross(normal, b))
    return values


@compile_kernel
def compute_dihedral_terms(
    xyz: np.ndarray,
    cells: np.ndarray,
    quadruples: np.ndarray,
    is_whole: np.ndarray,
    links: np.ndarray,
    multiplicities: np.ndarray,
    cotangents: Any,
    gradient: Any,
) -> np.ndarray:
    """Compute sin nθ and then cos nθ of each dihedral θ, with the IUPAC sign convention."""
    values = np.empty((len(xyz), 2 * len(quadruples)))
    whole = np.empty((xyz.shape[1], 3))
    for frame in range(len(xyz)):
        x, cell = xyz[frame], cells[frame]
        make_molecules_whole(x, cell, links, whole)
        for k in range(len(quadruples)):
            a, b, c, d = quadruples[k, 0], quadruples[k, 1], quadruples[k, 2], quadruples[k, 3]
            first = _compute_leg(x, whole, cell, a, b, is_whole[k, 0])
            axis = _compute_leg(x, whole, cell, b, c, is_whole[k, 1])
            last = _compute_leg(x, whole, cell, c, d, is_whole[k, 2])
            first_normal, last_normal = cross(first, axis), cross(axis, last)
            length = np.sqrt(dot(axis, axis))
            sine, cosine = dot(first, last_normal) * length, dot(first_normal, last_normal)
            norm = np.sqrt(sine * sine + cosine * cosine)
            if norm == 0:  # three collinear atoms: define the angle as zero, as arctan2 does
                cosine = norm = 1.0
            phase = rotation = complex(cosine / norm, sine / norm)
            for _ in range(1, multiplicities[k]):
                phase *= rotation
            values[frame, 2 * k], values[frame, 2 * k + 1] = phase.imag, phase.real
            if gradient is not None:
                torque = multiplicities[k] * (
                    cotangents[frame, 2 * k] * phase.real
                    - cotangents[frame, 2 * k + 1] * phase.imag
                )
                # An outer leg turns about the axis along its plane's normal. The axis takes the
                # remainder, since a rigid rotation leaves θ unchanged.
                for start, end, leg, normal in (
                    (a, b, first, first_normal),
                    (c, d, last, last_normal),
                ):
                    factor = _divide_or_zero(torque * length, dot(normal, normal))
                    add_pair_gradient(gradient[frame], start, end, factor, normal)
                    factor = _divide_or_zero(-factor * dot(leg, axis), length * length)
                    add_pair_gradient(gradient[frame], b, c, factor, normal)
    return values
