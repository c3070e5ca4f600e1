"""The vector-Jacobian product of the expansion in spherical harmonics.

With Y_lm = Q_lm(z) (x + iy)^m, the sum over l uses the recurrence of Q, and the sum over m Horner's
rule. Neighbors are processed in blocks that fit the L1 cache. The rows of a block lie at constant
offsets in one flat array, which lets the compiler prove that they do not overlap, and vectorize.
"""

from __future__ import annotations

import numpy as np

from ops_committor_xai.kernels.compilation import compile_subroutine
from ops_committor_xai.kernels.harmonics import SIMD_LANES, Series, find_windows

_BLOCK_SIZE = 296
_ROWS = [np.uint64(row * _BLOCK_SIZE) for row in range(19)]
# The direction, and Q and dQ/dz for an even and an odd l - m.
_X, _Y, _TWICE_Z, _EVEN, _ODD, _EVEN_SLOPE, _ODD_SLOPE = _ROWS[:7]
# For one m: the cosine part of the value and its derivatives by r and z. The sine part follows.
_VALUE, _RADIAL, _AXIAL = _ROWS[7:13:2]
# Over m: the real part of the derivatives by x + iy, by r and by z. The imaginary part follows.
_PLANAR_SUM, _RADIAL_SUM, _AXIAL_SUM = _ROWS[13::2]
_NEXT = _ROWS[1]
# A group of three radial functions has three rows of weights, and then three of slopes.
_W1, _W2, _S0, _S1, _S2, _GROUP_SIZE = _ROWS[1:7]


@compile_subroutine
def _flush(value: float) -> np.float32:
    """Round to single precision, and to zero where products would be denormal, which is slow."""
    return np.float32(value) if abs(value) > 1e-17 else np.float32(0)


@compile_subroutine
def _apply_norms(cotangents: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """Return the flattened cotangents of the sums over Q_lm, given those of the moments."""
    size, row_count, width = cotangents.shape
    source = cotangents.ravel()
    result = np.empty_like(source)
    for m in range(size):
        for n in range(m, size + 1):
            start, norm = (m * row_count + 2 * n) * width, norms[m, n]
            for k in range(np.uint64(start), np.uint64(start + 2 * width)):
                result[k] = _flush(norm * source[k])
    return result


@compile_subroutine
def _get_triple(values: np.ndarray, index: int) -> tuple[float, float, float]:
    return values[np.uint64(index)], values[np.uint64(index + 1)], values[np.uint64(index + 2)]


@compile_subroutine
def _add_degree_pair(
    work: np.ndarray,
    radial: np.ndarray,
    group: int,
    window: tuple[int, int],
    coefficients: np.ndarray,
    first: int,
    width: int,
) -> None:
    """Add two degrees of one group of radial functions to the sums of the current order.

    The four rows of `coefficients` from index `first` are the cosine and sine parts of each degree.
    """
    a0, a1, a2 = _get_triple(coefficients, first)
    b0, b1, b2 = _get_triple(coefficients, first + width)
    c0, c1, c2 = _get_triple(coefficients, first + 2 * width)
    d0, d1, d2 = _get_triple(coefficients, first + 3 * width)
    offset = np.uint64(group) * _GROUP_SIZE
    for j in range(np.uint64(window[0]), np.uint64(window[1])):
        k = offset + j
        u, v, w = radial[k], radial[k + _W1], radial[k + _W2]
        even_cosine, even_sine = a0 * u + a1 * v + a2 * w, b0 * u + b1 * v + b2 * w
        odd_cosine, odd_sine = c0 * u + c1 * v + c2 * w, d0 * u + d1 * v + d2 * w
        even, odd = work[_EVEN_SLOPE + j], work[_ODD_SLOPE + j]
        work[_AXIAL + j] += even_cosine * even + odd_cosine * odd
        work[_AXIAL + _NEXT + j] += even_sine * even + odd_sine * odd
        even, odd = work[_EVEN + j], work[_ODD + j]
        work[_VALUE + j] += even_cosine * even + odd_cosine * odd
        work[_VALUE + _NEXT + j] += even_sine * even + odd_sine * odd
        u, v, w = radial[k + _S0], radial[k + _S1], radial[k + _S2]
        work[_RADIAL + j] += (a0 * u + a1 * v + a2 * w) * even + (c0 * u + c1 * v + c2 * w) * odd
        work[_RADIAL + _NEXT + j] += (b0 * u + b1 * v + b2 * w) * even + (
            d0 * u + d1 * v + d2 * w
        ) * odd


@compile_subroutine
def _advance_degrees(work: np.ndarray, count: int, even_beta: float, odd_beta: float) -> None:
    """Raise l by two in Q_l = 2z Q_(l-1) - β Q_(l-2) and in its derivative."""
    two = np.float32(2)
    for j in range(np.uint64(count)):
        twice_z, odd, odd_slope = work[_TWICE_Z + j], work[_ODD + j], work[_ODD_SLOPE + j]
        even = twice_z * odd - even_beta * work[_EVEN + j]
        even_slope = two * odd + twice_z * odd_slope - even_beta * work[_EVEN_SLOPE + j]
        work[_EVEN + j], work[_EVEN_SLOPE + j] = even, even_slope
        work[_ODD + j] = twice_z * even - odd_beta * odd
        work[_ODD_SLOPE + j] = two * even + twice_z * even_slope - odd_beta * odd_slope


@compile_subroutine
def _apply_horner_step(work: np.ndarray, count: int, m: int) -> None:
    """Multiply the sums by x + iy and add order `m`, whose planar derivative has order m - 1."""
    order = np.float32(m)
    for j in range(np.uint64(count)):
        x, y = work[_X + j], work[_Y + j]
        re, im = work[_RADIAL_SUM + j], work[_RADIAL_SUM + _NEXT + j]
        work[_RADIAL_SUM + j] = re * x - im * y + work[_RADIAL + j]
        work[_RADIAL_SUM + _NEXT + j] = re * y + im * x - work[_RADIAL + _NEXT + j]
        re, im = work[_AXIAL_SUM + j], work[_AXIAL_SUM + _NEXT + j]
        work[_AXIAL_SUM + j] = re * x - im * y + work[_AXIAL + j]
        work[_AXIAL_SUM + _NEXT + j] = re * y + im * x - work[_AXIAL + _NEXT + j]
    for j in range(np.uint64(count if m else 0)):
        x, y = work[_X + j], work[_Y + j]
        re, im = work[_PLANAR_SUM + j], work[_PLANAR_SUM + _NEXT + j]
        work[_PLANAR_SUM + j] = re * x - im * y + order * work[_VALUE + j]
        work[_PLANAR_SUM + _NEXT + j] = re * y + im * x - order * work[_VALUE + _NEXT + j]


@compile_subroutine
def pull_back_harmonics(
    directions: np.ndarray,
    weights: np.ndarray,
    slopes: np.ndarray,
    series: Series,
    cotangents: np.ndarray,
    scale: float,
    out: np.ndarray,
) -> None:
    """Add the derivatives of ``scale`` × Σ cotangents × moments to `out` (4, neighbors).

    The rows of `out` are the derivatives by the three components of the direction and by the
    distance. `slopes` are the derivatives of `weights` by the distance.
    """
    norms, recurrence, total = series.norms, series.recurrence, directions.shape[1]
    coefficients, (_, row_count, width) = _apply_norms(cotangents, norms), cotangents.shape
    lanes = SIMD_LANES if total > 2 else 1
    windows = find_windows(weights, lanes).astype(np.int64)
    for start in range(0, windows[:, 1].max(), _BLOCK_SIZE):
        count = min(_BLOCK_SIZE, total - start)
        padded = -(-count // lanes) * lanes
        work = np.zeros(19 * _BLOCK_SIZE, np.float32)
        radial = np.zeros(len(windows) * 6 * _BLOCK_SIZE, np.float32)
        for axis in range(3):
            for j in range(count):
                work[axis * _BLOCK_SIZE + j] = (2 if axis == 2 else 1) * directions[axis, start + j]
        for s in range(len(weights)):
            offset = (s // 3 * 6 + s % 3) * _BLOCK_SIZE
            for j in range(count):
                radial[np.uint64(offset + j)] = _flush(weights[s, np.uint64(start + j)])
                radial[np.uint64(offset + j) + _S0] = _flush(slopes[s, np.uint64(start + j)])
        for m in range(len(norms) - 1, -1, -1):
            for k in range(np.uint64(padded)):
                work[_EVEN + k], work[_ODD + k] = 1, work[_TWICE_Z + k]
                work[_EVEN_SLOPE + k], work[_ODD_SLOPE + k] = 0, 2
                work[_VALUE + k] = work[_RADIAL + k] = work[_AXIAL + k] = 0
                work[_VALUE + _NEXT + k] = work[_RADIAL + _NEXT + k] = work[_AXIAL + _NEXT + k] = 0
            for n in range(m, len(norms), 2):
                if n > m:
                    _advance_degrees(work, padded, recurrence[m, n], recurrence[m, n + 1])
                for group in range(len(windows)):
                    window = (
                        max(windows[group, 0] - start, 0),
                        min(windows[group, 1] - start, padded),
                    )
                    if window[0] < window[1]:
                        first = (m * row_count + 2 * n) * width + 3 * group
                        _add_degree_pair(work, radial, group, window, coefficients, first, width)
            _apply_horner_step(work, padded, m)
        for j in range(count):
            out[0, start + j] += scale * work[_PLANAR_SUM + np.uint64(j)]
            out[1, start + j] -= scale * work[_PLANAR_SUM + _NEXT + np.uint64(j)]
            out[2, start + j] += scale * work[_AXIAL_SUM + np.uint64(j)]
            out[3, start + j] += scale * work[_RADIAL_SUM + np.uint64(j)]
