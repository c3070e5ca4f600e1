"""Compilation decorators, and arithmetic helpers that the compiler can vectorize."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

# Sums may be reordered, which SIMD needs. NaN and infinity keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "arcp", "nsz"}, "error_model": "numpy"}

_SOURCE_CHECKSUM = zlib.crc32(
    b"".join(p.read_bytes() for p in sorted(Path(__file__).parent.glob("*.py")))
)

_TAYLOR_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(11, -1, -1))


def compile_cached(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Apply ``numba.njit``, with a disk cache if the package or user directory is writable."""
    try:
        return numba.njit(function, cache=True, nogil=True, **options)
    except RuntimeError:  # Both are read-only, as in a container on a cluster.
        return numba.njit(function, nogil=True, **options)


def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel on first use and cache it on disk. The kernel releases the GIL."""
    # Numba invalidates a cached function when its file changes, but not when a callee's file does.
    # The cache is keyed by name, so the name includes a checksum of all kernel sources.
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:08x}"
    return compile_cached(function, no_cfunc_wrapper=True, **_OPTIONS)


def compile_subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Register a function that only kernels call. Omitting its Python wrapper compiles faster."""
    return register_jitable(no_cfunc_wrapper=True, **_OPTIONS)(function)


def get_thread_count() -> int:
    """Return the number of available cores, or ``NUMBA_NUM_THREADS`` if that is set."""
    return numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]


@compile_kernel
def compute_exp_decay(x: float) -> float:
    """Compute exp(-x) for x ≥ 0, within 1e-13, and zero beyond x = 50.

    A loop that calls libm's exp runs one element at a time. This is arithmetic alone:
    exp(-x) = exp(-x/64)^64, and the small argument needs only a short Taylor series.
    """
    reduced_argument = min(x, 50.0) * (-1 / 64)
    value = 0.0
    for coefficient in _TAYLOR_COEFFICIENTS:
        value = value * reduced_argument + coefficient
    for _ in range(6):
        value *= value
    return 0.0 if x > 50.0 else value


@compile_subroutine
def sum_values(values: np.ndarray) -> float:
    """Sum an array. Unlike numba's ``sum``, this may reorder the terms, and so vectorizes."""
    result = 0.0
    for k in range(len(values)):
        result += values[k]
    return result
