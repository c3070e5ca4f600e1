"""Arithmetic, periodic cells and neighbor searches that all kernels share."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.reference import plain_sums
from ops_committor_xai.kernels.cell import build_cells
from ops_committor_xai.kernels.compilation import compute_exp_decay
from ops_committor_xai.kernels.contacts import compute_coordination
from ops_committor_xai.kernels.geometry import compute_distances


def test_compute_exp_decay_matches_numpy():
    x = np.linspace(0, 60, 601)
    assert_allclose([compute_exp_decay(value) for value in x], np.exp(-x), rtol=1e-12, atol=1e-13)
    assert np.isnan(compute_exp_decay(np.nan))


@pytest.mark.parametrize("seed", range(20))
def test_minimum_images_and_neighbors_match_brute_force_in_random_lattices(seed):
    rng = np.random.default_rng(seed)
    box = np.diag(rng.uniform(1, 3, 3)) + rng.uniform(-0.45, 0.45, (3, 3))
    x = rng.uniform(-4, 4, (200, 3))
    shear = np.eye(3) + np.tril(rng.integers(-4, 5, (3, 3)), -1)
    cells = build_cells((shear @ box)[None])
    image_distances = plain_sums.compute_norm(plain_sums.enumerate_images(x[1:] - x[0], box, 4))

    pairs = np.column_stack([np.zeros(199, np.int64), np.arange(1, 200)])
    assert_allclose(compute_distances(x[None], cells, pairs)[0], image_distances.min(axis=1))
    radius = rng.uniform(0.1, 1.5)
    count = compute_coordination(
        x[None], cells, pairs[:1, 0].copy(), pairs[:, 1].copy(), radius, 30.0
    )
    assert count[0, 0] == pytest.approx(
        plain_sums.compute_switch(image_distances, radius).sum(), abs=1e-6
    )


def test_build_cells_rejects_zero_volume():
    with pytest.raises(ValueError, match="no volume"):
        build_cells(np.diag([1.0, 1, 0])[None])
