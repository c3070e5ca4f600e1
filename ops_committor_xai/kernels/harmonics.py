"""Sums over pairs of neighbors in time linear in their number, through spherical harmonics.

A function of the angle between two neighbors is a series Σ_l c_l P_l(cos θ_jk), and by the
addition theorem P_l(cos θ_jk) = Σ_m Y_lm(j) Y_lm(k). So Σ_jk w_j w_k P_l = Σ_m (Σ_j w_j Y_lm(j))²,
and each neighbor is visited once.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev, legendre

from ops_committor_xai.kernels.compilation import compile_subroutine, sum_values

MAX_DEGREE = 60
TRUNCATION = 2.5e-6
"""Maximum truncation error of a series, at any angle."""
ROUND_OFF = 1.7e-6
"""Maximum additional error from single precision and the neglected weights."""

SIMD_LANES = 8


class Series(NamedTuple):
    """Legendre series of several functions of the angle, and the constants to sum them with."""

    coefficients: np.ndarray  # (functions, degree + 1)
    errors: np.ndarray  # of each function, at any angle
    recurrence: np.ndarray  # (m, l): β in Q_l = 2z Q_(l-1) - β Q_(l-2), with Q_m = sin^m θ
    norms: np.ndarray  # (m, l): the factor from Q_l (cos mφ, sin mφ) to the real harmonics Y_lm


def compute_power_series(angular: np.ndarray) -> Series:
    """Compute the Legendre series of ((1 + λ cos θ) / 2)^ζ for each row (λ, ζ).

    Each is truncated as a Chebyshev series, whose error is nearly minimal for its degree. A power
    that converges too slowly, such as ζ = 0.5, gets an infinite error.
    """
    nodes, weights = legendre.leggauss(MAX_DEGREE + 1)
    projection = legendre.legvander(nodes, MAX_DEGREE) * weights[:, None]
    coefficients = np.zeros((len(angular), MAX_DEGREE + 1))
    errors = np.full(len(angular), np.inf)
    for k, (sign, zeta) in enumerate(angular):
        term: Any = partial(_evaluate_angular_term, sign=sign, zeta=zeta)
        chebyshev_coefficients = chebyshev.chebinterpolate(term, 512)
        tails = np.cumsum(np.abs(chebyshev_coefficients[::-1]))[::-1]
        length = max(int(np.argmax(tails <= TRUNCATION)), 1)
        if length <= MAX_DEGREE + 1 and tails[length] <= TRUNCATION:
            terms = (
                chebyshev.chebval(nodes, chebyshev_coefficients[:length]) @ projection[:, :length]
            )
            coefficients[k, :length] = terms * (np.arange(length) + 0.5)
            errors[k] = tails[length] + ROUND_OFF
    size = int(np.flatnonzero(coefficients.any(axis=0)).max(initial=0)) + 1
    return Series(coefficients[:, :size].copy(), errors, *compute_recurrence(size))


def _evaluate_angular_term(cosine: np.ndarray, sign: float, zeta: float) -> np.ndarray:
    return ((1 + sign * cosine) / 2) ** zeta


def compute_recurrence(size: int) -> tuple[np.ndarray, np.ndarray]:
    recurrence, norms = np.zeros((2, size, size + 4), np.float32)
    for m in range(size):
        for n in range(m + 1, size + 4):
            recurrence[m, n] = 4 * (n - 1 - m) * (n - 1 + m) / ((2 * n - 1) * (2 * n - 3))
        for n in range(m, size):
            # The leading coefficient of the associated Legendre function, in powers of 2z.
            leading = math.factorial(2 * n) / math.factorial(n) / math.factorial(n - m)
            leading /= 2 ** (2 * n - m)
            ratio = math.factorial(n - m) / math.factorial(n + m)
            norms[m, n] = math.sqrt((2 if m else 1) * ratio) * leading
    return recurrence, norms


def get_moments_shape(series: Series, radial_count: int) -> tuple[int, int, int]:
    """Return the shape of the array that `expand_in_harmonics` fills."""
    size = len(series.norms)
    return size, 2 * size + 2, -(-radial_count // 3) * 3


@compile_subroutine
def _accumulate_products(
    rows: np.ndarray,
    weights: np.ndarray,
    windows: np.ndarray,
    norms: tuple[float, float],
    out: np.ndarray,
    first: int,
) -> None:
    """Set out[first + i, s] = rows[i] · weights[s] for four rows, times one norm per row pair.

    Four rows by three weights is twelve sums, which just fill the SIMD registers.
    """
    zero, (p, q) = np.float32(0), norms
    for s in range(0, len(weights), 3):
        a0 = a1 = a2 = b0 = b1 = b2 = c0 = c1 = c2 = d0 = d1 = d2 = zero
        for j in range(windows[s // 3, 0], windows[s // 3, 1]):
            w0, w1, w2 = weights[s, j], weights[s + 1, j], weights[s + 2, j]
            a0, a1, a2 = a0 + rows[0, j] * w0, a1 + rows[0, j] * w1, a2 + rows[0, j] * w2
            b0, b1, b2 = b0 + rows[1, j] * w0, b1 + rows[1, j] * w1, b2 + rows[1, j] * w2
            c0, c1, c2 = c0 + rows[2, j] * w0, c1 + rows[2, j] * w1, c2 + rows[2, j] * w2
            d0, d1, d2 = d0 + rows[3, j] * w0, d1 + rows[3, j] * w1, d2 + rows[3, j] * w2
        out[first, s], out[first, s + 1], out[first, s + 2] = p * a0, p * a1, p * a2
        out[first + 1, s], out[first + 1, s + 1], out[first + 1, s + 2] = p * b0, p * b1, p * b2
        out[first + 2, s], out[first + 2, s + 1], out[first + 2, s + 2] = q * c0, q * c1, q * c2
        out[first + 3, s], out[first + 3, s + 1], out[first + 3, s + 2] = q * d0, q * d1, q * d2


@compile_subroutine
def find_windows(weights: np.ndarray, lanes: int) -> np.ndarray:
    """Find, per three weight rows, the neighbor range that contains all but 1e-7 of each sum."""
    count = weights.shape[1]
    windows = np.zeros((-(-len(weights) // 3), 2), np.uint64)
    for block in range(len(windows)):
        start, end = count, 0
        for s in range(3 * block, min(3 * block + 3, len(weights))):
            tolerance = 5e-8 * sum_values(weights[s])
            low, dropped = 0, 0.0
            while low < start and (dropped := dropped + weights[s, low]) <= tolerance:
                low += 1
            high, dropped = count, 0.0
            while high > end and (dropped := dropped + weights[s, high - 1]) <= tolerance:
                high -= 1
            start, end = low, high
        windows[block, 0], windows[block, 1] = start // lanes * lanes, -(-end // lanes) * lanes
    return windows


@compile_subroutine
def expand_in_harmonics(
    directions: np.ndarray, weights: np.ndarray, series: Series, moments: np.ndarray
) -> None:
    """Set `moments` (m, 2l + part, s) to Σ_j w_sj Y_lm(j), for the cosine and sine parts.

    `directions` has the shape (3, neighbors) and `weights` (s, neighbors). The kernel is fastest if
    the neighbors are sorted by distance.
    """
    norms, recurrence = series.norms, series.recurrence
    size, count = len(norms), directions.shape[1]
    lanes = SIMD_LANES if count > 2 else 1
    padded = -(-count // lanes) * lanes
    w = np.zeros((-(-len(weights) // 3) * 3, padded), np.float32)
    for s in range(len(weights)):
        for j in range(count):
            w[s, j] = weights[s, j] if weights[s, j] > 1e-15 else 0.0
    windows = find_windows(weights, lanes)
    twice_z = np.zeros(padded, np.float32)
    for j in range(count):
        twice_z[j] = 2 * directions[2, j]
    real, imaginary = np.ones(count), np.zeros(count)  # (x + iy)^m, which is sin^m θ exp(imφ)
    rows = np.zeros((4, padded), np.float32)
    for m in range(size):
        for j in range(count):
            re, im = real[j], imaginary[j]
            # Flush values to zero that would become denormal, which is slow.
            rows[0, j] = re if abs(re) > 1e-18 else 0.0
            rows[1, j] = im if abs(im) > 1e-18 else 0.0
            real[j] = re * directions[0, j] - im * directions[1, j]
            imaginary[j] = re * directions[1, j] + im * directions[0, j]
        for j in range(padded):
            rows[2, j], rows[3, j] = twice_z[j] * rows[0, j], twice_z[j] * rows[1, j]
        out = moments[m]
        for n in range(m, size, 2):
            _accumulate_products(rows, w, windows, (norms[m, n], norms[m, n + 1]), out, 2 * n)
            even, odd = recurrence[m, n + 2], recurrence[m, n + 3]
            for part in range(2):
                for j in range(padded):
                    lower = twice_z[j] * rows[2 + part, j] - even * rows[part, j]
                    rows[2 + part, j] = twice_z[j] * lower - odd * rows[2 + part, j]
                    rows[part, j] = lower


@compile_subroutine
def compute_legendre_sums(first: np.ndarray, second: np.ndarray, series: Series) -> np.ndarray:
    """Compute Σ_jk w_sj w_sk P_l(cos θ_jk) from two expansions, as an array (s, l)."""
    size, width = len(series.norms), first.shape[2]
    products = np.zeros(2 * size * width)
    for m in range(size):
        start = 2 * m * width  # l starts at m
        a, b, out = first[m].ravel()[start:], second[m].ravel()[start:], products[start:]
        for k in range(len(out)):
            out[k] += a[k] * b[k]
    sums = np.empty((width, size))
    for s in range(width):
        for n in range(size):
            sums[s, n] = products[2 * n * width + s] + products[(2 * n + 1) * width + s]
    return sums
