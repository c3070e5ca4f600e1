"""Seeding stock OPS, which draws from global generators."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import openpathsampling as paths


@contextmanager
def seed_ops(seed: int | None) -> Iterator[None]:
    """Seed the two global generators that stock OPS draws from, and restore them on exit."""
    bit_generator = paths.default_rng().bit_generator
    ops_state, numpy_state = bit_generator.state, np.random.get_state()
    generator = np.random.default_rng(seed)
    np.random.seed(generator.integers(2**32))
    bit_generator.state = generator.bit_generator.state
    try:
        yield
    finally:
        bit_generator.state = ops_state
        np.random.set_state(numpy_state)
