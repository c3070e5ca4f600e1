import numpy as np
import pytest
from scipy import stats
from sklearn.preprocessing import StandardScaler

from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.models.scaling import Scaler


@pytest.fixture
def x():
    noise = np.random.default_rng(0).normal(size=(2000, 3))
    return np.column_stack([5 + noise[:, 0], np.exp(1.2 * noise[:, 1]), -np.exp(noise[:, 2])])


def test_scaler_without_warp_matches_scikit_learn(x):
    np.testing.assert_allclose(Scaler.fit(x)(x), StandardScaler().fit_transform(x), atol=1e-5)


def test_warp_removes_skew_and_skips_gaussian_column(x):
    scaler = Scaler.fit(x, warp=True)
    z = scaler(x)
    assert scaler.warped.tolist() == [False, True, True]
    assert np.abs(stats.skew(z)).max() < 0.5
    np.testing.assert_allclose([z.mean(axis=0), z.std(axis=0)], [[0] * 3, [1] * 3], atol=1e-4)


@pytest.mark.parametrize("warp", [False, True])
def test_inverse_restores_raw_features(x, warp):
    scaler = Scaler.fit(x, warp=warp)
    np.testing.assert_allclose(scaler.inverse(scaler(x)), x, rtol=1e-4, atol=1e-5)


def test_warp_preserves_variance_despite_outlier(x):
    x[0, 0] = 1e9
    assert Scaler.fit(x, warp=True)(x)[1:, 0].std() > 0.5


@pytest.mark.parametrize("warp", [False, True])
def test_scaler_treats_round_off_as_constant(warp):
    noise = np.random.default_rng(0).normal(size=500)
    x = np.column_stack([np.full(500, 0.1), 300 + 1e-5 * noise, 1e-9 * noise, 1e-9 * noise])
    columns = [Column("a"), Column("b"), Column("c", resolution=1e-7), Column("d")]
    z = Scaler.fit(x, columns, warp=warp)(x)
    assert not z[:, :3].any()
    assert z[:, 3].std() == pytest.approx(1, abs=1e-4)


def test_scaler_preserves_ratio_of_shared_scale_columns():
    x = np.random.default_rng(0).normal(size=(500, 2)) * [1, 10]
    z = Scaler.fit(x, [Column(name, shared_scale="nm") for name in "ab"], warp=True)(x)
    assert z[:, 1].std() / z[:, 0].std() == pytest.approx(x[:, 1].std() / x[:, 0].std())


def test_scaler_ignores_raw_dihedral_whose_sine_and_cosine_are_columns():
    kinds = {"dihedral": (3, 2, 1, 0), "sin_dihedral": range(4), "cos_dihedral": range(4)}
    columns = [Column(kind, atoms=atoms, kind=kind) for kind, atoms in kinds.items()]
    columns.append(Column("other", atoms=(1, 2, 3, 4), kind="dihedral"))
    x = np.random.default_rng(0).normal(size=(50, 4))
    assert Scaler.fit(x, columns).gain.tolist() == [0, 1, 1, 1]
