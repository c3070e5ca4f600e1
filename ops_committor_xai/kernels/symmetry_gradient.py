"""The vector-Jacobian product of the symmetry functions.

It differentiates the sum that gave each value, series or pairs, so forces match the energy.
"""

from __future__ import annotations

import numpy as np

from ops_committor_xai.kernels.cell import add_pair_gradient, add_scaled, dot, get_row
from ops_committor_xai.kernels.compilation import compile_kernel, compile_subroutine
from ops_committor_xai.kernels.harmonics import Series
from ops_committor_xai.kernels.harmonics_gradient import pull_back_harmonics
from ops_committor_xai.kernels.symmetry import (
    SymmetryLayout,
    Tape,
    compute_radial_weights,
    find_center_rows,
    get_negligible_product,
    multiply_by_angular_power,
)


@compile_subroutine
def _compute_radial_slopes(
    shell: np.ndarray, radial: np.ndarray, cutoff: float, weights: np.ndarray
) -> np.ndarray:
    """Compute dw/dr from w. For f = sin²(π (1 - r/R_c) / 2), f'/f = -(π/R_c) √(1/f - 1)."""
    cutoff_slopes = np.empty(shell.shape[1])
    for j in range(shell.shape[1]):
        cutoff_slopes[j] = -np.pi / cutoff * np.sqrt(max(1 / max(shell[4, j], 1e-200) - 1, 0.0))
    slopes = np.empty_like(weights)
    for s in range(len(radial)):
        eta, shift = radial[s, 0], radial[s, 1]
        for j in range(shell.shape[1]):
            slopes[s, j] = weights[s, j] * (cutoff_slopes[j] - 2 * eta * (shell[3, j] - shift))
    return slopes


@compile_subroutine
def _pull_back_pairs(
    first: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    second: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    is_same_species: bool,
    angular: np.ndarray,
    cotangents: np.ndarray,
) -> None:
    """Differentiate the pair sum of one radial function.

    `first` and `second` are a species' shell, weights, slopes and derivatives (4, neighbors).
    """
    first_shell, first_weights, first_slopes, first_out = first
    shell, weights, slopes, out = second
    negligible = get_negligible_product(first_weights, weights)
    cosines, bases, powers, values, derivatives = np.empty((5, len(weights)))
    partners = np.empty(len(weights), np.int64)
    for j in range(len(first_weights)):
        if first_weights[j] < negligible:
            continue
        count, direction = 0, get_row(first_shell.T, j)
        for k in range(j if is_same_species else len(weights)):
            partners[count] = k
            count += first_weights[j] * weights[k] > negligible
        for index in range(count):
            cosines[index] = dot(direction, get_row(shell.T, partners[index]))
            values[index] = derivatives[index] = 0.0
        for a in range(len(angular)):
            if cotangents[a] == 0 or count == 0:
                continue
            sign, zeta = angular[a, 0], angular[a, 1]
            for index in range(count):
                powers[index] = cotangents[a]
            multiply_by_angular_power(powers[:count], cosines, sign, zeta - 1, bases)
            for index in range(count):
                values[index] += powers[index] * (1 + sign * cosines[index])
                derivatives[index] += powers[index] * sign * zeta
        for index in range(count):
            k = partners[index]
            first_out[3, j] += values[index] * first_slopes[j] * weights[k]
            out[3, k] += values[index] * first_weights[j] * slopes[k]
            factor = derivatives[index] * first_weights[j] * weights[k]
            for axis in range(3):
                first_out[axis, j] += factor * shell[axis, k]
                out[axis, k] += factor * first_shell[axis, j]


@compile_subroutine
def _add_moment_cotangents(table: np.ndarray, moments: np.ndarray, out: np.ndarray) -> None:
    """Add `table` (2l + part, radial) times the other species' `moments`, for each m and l ≥ m."""
    width, flat_table = moments.shape[2], table.ravel()
    for m in range(len(moments)):
        start = 2 * m * width
        factors, source, target = (
            flat_table[start:],
            moments[m].ravel()[start:],
            out[m].ravel()[start:],
        )
        for k in range(len(factors)):
            target[k] += factors[k] * source[k]


@compile_subroutine
def _pull_back_g5(
    shells: list[np.ndarray],
    derivatives: list[np.ndarray],
    layout: SymmetryLayout,
    series: Series,
    rows: tuple[int, int],
    cotangents: np.ndarray,
    moments: np.ndarray,
    is_series: np.ndarray,
) -> None:
    radial, size = layout.g5_radial, len(series.norms)
    weights = [compute_radial_weights(shell, radial) for shell in shells]
    slopes = [
        _compute_radial_slopes(shells[k], radial, layout.cutoff, weights[k])
        for k in range(len(shells))
    ]
    # The moments are in single precision, so their cotangents are scaled to the order of 1.
    scale = 0.0
    for cotangent in cotangents[rows[0] : rows[1]].ravel():
        scale = max(scale, abs(cotangent))
    moment_cotangents = np.zeros_like(moments)
    is_expanded = np.zeros(len(shells), np.bool_)
    for index in range(*rows):
        a, b = layout.g5_shells[index, 1], layout.g5_shells[index, 2]
        table = np.zeros((2 * size, moments.shape[3]), np.float32)
        has_series = False
        for s in range(len(radial)):
            if not cotangents[index, s].any():
                continue
            if not is_series[index, s]:
                _pull_back_pairs(
                    (shells[a], weights[a][s], slopes[a][s], derivatives[a]),
                    (shells[b], weights[b][s], slopes[b][s], derivatives[b]),
                    a == b,
                    layout.g5_angular,
                    cotangents[index, s],
                )
                continue
            has_series, diagonal = True, 0.0
            for n in range(size):
                coefficient = 0.0
                for k in range(len(layout.g5_angular)):
                    coefficient += 2 * cotangents[index, s, k] * series.coefficients[k, n]
                table[2 * n, s] = table[2 * n + 1, s] = coefficient / scale
                diagonal += coefficient
            if a == b:  # The series contains each neighbor with itself, which the value omits.
                out, w, slope = derivatives[a][3], weights[a][s], slopes[a][s]
                for j in range(len(out)):
                    out[j] -= diagonal * w[j] * slope[j]
        if has_series:
            is_expanded[a] = is_expanded[b] = True
            _add_moment_cotangents(table, moments[b], moment_cotangents[a])
            if a != b:
                _add_moment_cotangents(table, moments[a], moment_cotangents[b])
    for k in range(len(shells)):
        if is_expanded[k]:
            pull_back_harmonics(
                shells[k],
                weights[k],
                slopes[k],
                series,
                moment_cotangents[k],
                scale,
                derivatives[k],
            )


@compile_kernel
def pull_back_symmetry_functions(
    layout: SymmetryLayout,
    series: Series,
    tape: Tape,
    g2_cotangents: np.ndarray,
    g5_cotangents: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Add the vector-Jacobian product of `compute_symmetry_functions`, which gave `tape`."""
    for frame in range(len(gradient)):
        g2_rows = g5_rows = (0, 0)
        for center_index in range(len(layout.centers)):
            center = layout.centers[center_index]
            g2_rows = find_center_rows(layout.g2_shells, g2_rows[1], center_index)
            g5_rows = find_center_rows(layout.g5_shells, g5_rows[1], center_index)
            starts = tape.shell_starts[
                (frame * len(layout.centers) + center_index) * layout.n_species :
            ]
            shells = [
                tape.shells[starts[k] : starts[k + 1]].reshape(6, (starts[k + 1] - starts[k]) // 6)
                for k in range(layout.n_species)
            ]
            # The derivatives by each neighbor's direction (three rows) and distance.
            derivatives = [np.zeros((4, shell.shape[1])) for shell in shells]
            for index in range(*g2_rows):
                species = layout.g2_shells[index, 1]
                shell, out = shells[species], derivatives[species][3]
                weights = compute_radial_weights(shell, layout.g2_radial)
                slopes = _compute_radial_slopes(shell, layout.g2_radial, layout.cutoff, weights)
                for s in range(len(slopes)):
                    for j in range(len(out)):
                        out[j] += g2_cotangents[frame, index, s] * slopes[s, j]
            _pull_back_g5(
                shells,
                derivatives,
                layout,
                series,
                g5_rows,
                g5_cotangents[frame],
                tape.moments[frame, center_index],
                tape.is_series[frame],
            )
            for species in range(len(shells)):
                shell, out = shells[species], derivatives[species]
                for j in range(shell.shape[1]):
                    direction, turn = get_row(shell.T, j), get_row(out.T, j)
                    stretch = out[3, j] * shell[3, j] - dot(turn, direction)
                    add_pair_gradient(
                        gradient[frame],
                        center,
                        layout.atoms[int(shell[5, j])],
                        1 / shell[3, j],
                        add_scaled(turn, stretch, direction),
                    )
