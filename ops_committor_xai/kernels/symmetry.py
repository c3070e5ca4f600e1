"""Atom-centered symmetry functions, G2 and G5."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ops_committor_xai.kernels.cell import Vector, get_row
from ops_committor_xai.kernels.compilation import (
    compile_kernel,
    compile_subroutine,
    compute_exp_decay,
    sum_values,
)
from ops_committor_xai.kernels.harmonics import (
    ROUND_OFF,
    Series,
    compute_legendre_sums,
    expand_in_harmonics,
)
from ops_committor_xai.kernels.neighbors import (
    Grid,
    find_neighbors,
    is_finite_query,
    make_grid,
    sort_by_counting,
)

RELATIVE_ACCURACY = 1e-5
"""Error bound, relative to the largest G5 with the same center, species and radial function."""
ABSOLUTE_ACCURACY = 1e-7

_LAYER_COUNT = 32
"""Neighbors are sorted by distance into this many layers."""
_MAX_NEIGHBORS_FOR_PAIR_SUM = 4
"""A shell whose species have no more neighbors than this is summed pair by pair."""


class SymmetryLayout(NamedTuple):
    """Which symmetry functions to compute. Both tables of shells are sorted by center."""

    cutoff: float
    centers: np.ndarray
    atoms: np.ndarray  # of all species, one after the other
    species: np.ndarray  # species index of each atom
    n_species: int
    g2_shells: np.ndarray  # rows (index into centers, species)
    g2_radial: np.ndarray  # rows (η, R_s)
    g5_shells: np.ndarray  # rows (index into centers, species, species)
    g5_radial: np.ndarray  # rows (η, R_s)
    g5_angular: np.ndarray  # rows (λ, ζ)
    g5_requested: np.ndarray  # (shells, radial, angular)


class Tape(NamedTuple):
    """The intermediate results that the gradient reuses."""

    moments: np.ndarray  # (frames, centers, species, m, 2l + part, radial)
    is_series: np.ndarray  # (frames, G5 shells, radial): whether the series was accurate enough
    shells: np.ndarray  # the flattened shell of each frame, center and species
    shell_starts: np.ndarray


@compile_subroutine
def _find_shells(grid: Grid, point: Vector, layout: SymmetryLayout) -> list[np.ndarray]:
    """Find the neighbors of each species, approximately in order of distance."""
    vectors, members = find_neighbors(grid, point)
    keys = np.empty_like(members)
    for k in range(len(members)):
        keys[k] = layout.species[members[k]] * _LAYER_COUNT + min(
            int(vectors[k, 3] / layout.cutoff * _LAYER_COUNT), _LAYER_COUNT - 1
        )
    order, starts = sort_by_counting(keys, layout.n_species * _LAYER_COUNT)
    edges = starts[::_LAYER_COUNT]
    return [
        _build_shell(vectors, members, order[edges[index] : edges[index + 1]], layout.cutoff)
        for index in range(layout.n_species)
    ]


@compile_subroutine
def _build_shell(
    vectors: np.ndarray, members: np.ndarray, indices: np.ndarray, cutoff: float
) -> np.ndarray:
    """Return six rows: each neighbor's direction, distance r, f(r), and index into the atoms."""
    count = len(indices)
    shell = np.empty((6, count))
    for j in range(count):
        distance = shell[3, j] = vectors[indices[j], 3]
        for axis in range(3):
            shell[axis, j] = vectors[indices[j], axis] / distance
        shell[5, j] = members[indices[j]]
    for j in range(count):
        # f = sin²(π (1 - r/R_c) / 2), by the sine's series: libm's would not vectorize.
        angle = np.pi / 2 * (1 - shell[3, j] / cutoff)
        sine = 1.0
        for n in (18.0, 16.0, 14.0, 12.0, 10.0, 8.0, 6.0, 4.0, 2.0):
            sine = 1 - sine * angle * angle / (n * (n + 1))
        shell[4, j] = (angle * sine) ** 2
    return shell


@compile_subroutine
def compute_radial_weights(shell: np.ndarray, radial: np.ndarray) -> np.ndarray:
    """Compute exp(-η (r - R_s)²) f(r) as an array (radial functions, neighbors)."""
    weights = np.empty((len(radial), shell.shape[1]))
    for s in range(len(radial)):
        eta, shift = radial[s, 0], radial[s, 1]
        for j in range(shell.shape[1]):
            weights[s, j] = compute_exp_decay(eta * (shell[3, j] - shift) ** 2) * shell[4, j]
    return weights


@compile_subroutine
def get_negligible_product(first_weights: np.ndarray, second_weights: np.ndarray) -> float:
    """Return the product of two weights below which an explicit pair sum omits the pair."""
    return 0.01 * ABSOLUTE_ACCURACY / max(len(first_weights) * len(second_weights), 1)


@compile_subroutine
def multiply_by_angular_power(
    values: np.ndarray, cosines: np.ndarray, sign: float, power: float, bases: np.ndarray
) -> None:
    """Multiply `values` by ((1 + sign cos θ) / 2)^power, for power > -1. `bases` is workspace."""
    integer_power = int(power)
    fraction = power - integer_power
    for k in range(len(values)):
        bases[k] = max(0.5 + 0.5 * sign * cosines[k], 0.0)
    if fraction:
        for k in range(len(values)):
            values[k] *= bases[k] ** fraction if bases[k] > 0 else 0.0
    while integer_power:  # by repeated squaring
        odd = integer_power & 1
        for k in range(len(values)):
            values[k] *= bases[k] if odd else 1.0
            bases[k] *= bases[k] if bases[k] > 1e-30 else 0.0
        integer_power >>= 1


@compile_subroutine
def _compute_g5_by_pairs(
    first: np.ndarray,
    first_weights: np.ndarray,
    second: np.ndarray,
    second_weights: np.ndarray,
    is_same_species: bool,
    angular: np.ndarray,
    is_requested: np.ndarray,
    out: np.ndarray,
) -> None:
    """Compute G5 for one radial function by the explicit pair sum, in double precision."""
    negligible = get_negligible_product(first_weights, second_weights)
    cosines, products, bases, powers = np.empty((4, len(second_weights)))
    out[:] = 0.0
    for j in range(len(first_weights)):
        if first_weights[j] < negligible:
            continue
        count = 0
        for k in range(j if is_same_species else len(second_weights)):
            products[count] = first_weights[j] * second_weights[k]
            cosine = first[0, j] * second[0, k] + first[1, j] * second[1, k]
            cosines[count] = cosine + first[2, j] * second[2, k]
            count += products[count] > negligible
        for a in range(len(angular)):
            if not is_requested[a] or count == 0:
                continue
            for k in range(count):
                powers[k] = products[k]
            multiply_by_angular_power(powers[:count], cosines, angular[a, 0], angular[a, 1], bases)
            out[a] += 2 * sum_values(powers[:count])


@compile_subroutine
def _compute_g5_by_series(
    sums: np.ndarray,
    first_weights: np.ndarray,
    second_weights: np.ndarray,
    is_same_species: bool,
    series: Series,
    is_requested: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Compute G5 for one radial function from Legendre sums. Return whether it is accurate."""
    pair_weight = 2 * sum_values(first_weights) * sum_values(second_weights)
    # Within one species, the sums contain each pair twice and each neighbor with itself.
    diagonal = 0.0
    if is_same_species:
        for j in range(len(first_weights)):
            diagonal += first_weights[j] ** 2
        pair_weight = pair_weight / 2 - diagonal
    coefficients, errors = series.coefficients, series.errors
    max_value = error = 0.0
    for a in range(len(out)):
        value = 0.0
        for n in range(len(sums)):
            value += coefficients[a, n] * (sums[n] - diagonal)
        out[a] = max(value if is_same_species else 2 * value, 0.0)
        if is_requested[a]:
            if errors[a] == np.inf:
                return False
            max_value = max(max_value, out[a])
            error = max(error, errors[a] * pair_weight + ROUND_OFF * diagonal)
    return error <= max(RELATIVE_ACCURACY * max_value, ABSOLUTE_ACCURACY)


@compile_subroutine
def _compute_center_functions(
    shells: list[np.ndarray],
    layout: SymmetryLayout,
    series: Series,
    g2_rows: tuple[int, int],
    g5_rows: tuple[int, int],
    g2: np.ndarray,
    g5: np.ndarray,
    moments: np.ndarray,
    is_series: np.ndarray,
) -> None:
    for index in range(*g2_rows):
        radial = compute_radial_weights(shells[layout.g2_shells[index, 1]], layout.g2_radial)
        for s in range(len(radial)):
            g2[index, s] = sum_values(radial[s])

    weights = [compute_radial_weights(shell, layout.g5_radial) for shell in shells]
    is_expanded = np.zeros(len(shells), np.bool_)
    # The expansion is faster only if several functions reuse it.
    use_series = len(layout.g5_radial) * len(layout.g5_angular) >= 4
    for index in range(*g5_rows):
        a, b = layout.g5_shells[index, 1], layout.g5_shells[index, 2]
        sums = np.empty((0, 0))
        if use_series and max(shells[a].shape[1], shells[b].shape[1]) > _MAX_NEIGHBORS_FOR_PAIR_SUM:
            for species_index in (a, b):
                if not is_expanded[species_index]:
                    expand_in_harmonics(
                        shells[species_index],
                        weights[species_index],
                        series,
                        moments[species_index],
                    )
                    is_expanded[species_index] = True
            sums = compute_legendre_sums(moments[a], moments[b], series)
        for s in range(len(layout.g5_radial)):
            first, second, is_requested = (
                weights[a][s],
                weights[b][s],
                layout.g5_requested[index, s],
            )
            out = g5[index, s]
            if len(sums) and _compute_g5_by_series(
                sums[s], first, second, a == b, series, is_requested, out
            ):
                is_series[index, s] = True
                continue
            _compute_g5_by_pairs(
                shells[a], first, shells[b], second, a == b, layout.g5_angular, is_requested, out
            )


@compile_subroutine
def find_center_rows(shells: np.ndarray, start: int, center_index: int) -> tuple[int, int]:
    end = start
    while end < len(shells) and shells[end, 0] == center_index:
        end += 1
    return start, end


@compile_subroutine
def _concatenate_shells(shells: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    starts = np.zeros(len(shells) + 1, np.int64)
    for index in range(len(shells)):
        starts[index + 1] = starts[index] + shells[index].size
    values = np.empty(starts[-1])
    for index in range(len(shells)):
        source, target = shells[index].ravel(), values[starts[index] :]
        for k in range(len(source)):
            target[k] = source[k]
    return values, starts


@compile_kernel
def compute_symmetry_functions(
    xyz: np.ndarray,
    cells: np.ndarray,
    layout: SymmetryLayout,
    series: Series,
    moments: np.ndarray,
    keep: bool,
) -> tuple[np.ndarray, np.ndarray, Tape]:
    """Compute G2 (frames, shells, radial) and G5 (frames, shells, radial, angular).

    G5 comes from a series in spherical harmonics wherever a bound on its error proves that
    accurate enough, and otherwise from the plain sum over pairs. Unless `keep` is true, the tape is
    incomplete, and `moments` is workspace for one frame and one center.
    """
    g2 = np.full((len(xyz), len(layout.g2_shells), len(layout.g2_radial)), np.nan)
    g5 = np.full((len(xyz), *layout.g5_requested.shape), np.nan)
    is_series = np.zeros(g5.shape[:3], np.bool_)
    kept_shells = [np.empty((6, 0)) for _ in range(0)]  # Numba infers the type from this.
    for frame in range(len(xyz)):
        grid = make_grid(xyz[frame], cells[frame], layout.atoms, layout.cutoff)
        g2_rows = g5_rows = (0, 0)
        for center_index in range(len(layout.centers)):
            g2_rows = find_center_rows(layout.g2_shells, g2_rows[1], center_index)
            g5_rows = find_center_rows(layout.g5_shells, g5_rows[1], center_index)
            point = get_row(xyz[frame], layout.centers[center_index])
            if is_finite_query(grid, point):
                shells = _find_shells(grid, point, layout)
                _compute_center_functions(
                    shells,
                    layout,
                    series,
                    g2_rows,
                    g5_rows,
                    g2[frame],
                    g5[frame],
                    moments[frame * keep, center_index * keep],
                    is_series[frame],
                )
            else:
                shells = [np.empty((6, 0)) for _ in range(layout.n_species)]
            if keep:
                kept_shells.extend(shells)
    values, starts = _concatenate_shells(kept_shells)
    return g2, g5, Tape(moments, is_series, values, starts)
