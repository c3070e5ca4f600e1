import numpy as np
import pandas as pd
import pytest
from scipy import special

import ops_committor_xai as ocx
from benchmarks.reference.correlated import draw_autoregressive


def draw_shots(x, p, rng):
    n_b = rng.binomial(2, p)
    return ocx.CommittorData(x, np.column_stack([2 - n_b, n_b]), ["a", "b"][: np.ndim(x)])


def test_monotone_validation_reaches_loss_of_exact_committor():
    rng = np.random.default_rng(0)
    q = rng.normal(size=2000)
    p = special.expit(2 * q)
    data = draw_shots(q, p, rng)
    exact_loss = -(data.counts * np.log(np.column_stack([1 - p, p]))).sum() / data.n_shots
    assert ocx.monotone_validation(data, -np.exp(2 * q)).loss.value == pytest.approx(
        exact_loss, abs=0.008
    )


def test_monotone_validation_cannot_fit_non_monotone_coordinate():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 600)
    validation = ocx.monotone_validation(draw_shots(x, np.abs(x), rng), x)
    assert validation.loss.value > 0.62  # |x| itself would give 0.5.


def test_correlations_match_numpy_and_analytic_errors():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 2))
    reference_cvs = pd.DataFrame({"rho": x @ [1.0, 0.5] + rng.normal(size=1000)})
    table = ocx.correlations(draw_shots(x, np.full(1000, 0.5), rng), ["a", "b"], reference_cvs)
    expected = np.corrcoef(x.T, reference_cvs["rho"])[2, :2]
    assert table["correlation"].to_numpy() == pytest.approx(expected)
    ratios = table["error"] / ((1 - expected**2) / 1000**0.5)
    assert ratios.between(0.8, 1.8).all()


def test_correlation_errors_cover_for_slowly_mixing_rows():
    rng = np.random.default_rng(0)
    x, y = (
        pd.DataFrame(draw_autoregressive(rng, (600, 20), 100)).add_prefix(name) for name in "xy"
    )
    table = ocx.correlations(ocx.CommittorData(x, np.ones((600, 2), int)), list(x), y)
    assert 0.9 < np.mean(table["correlation"].abs() < 1.96 * table["error"]) < 0.99
