"""Stopping at a good grade, when the grade is computed after every batch."""

import numpy as np
from scipy.special import logit

import ops_committor_xai as ocx
from ops_committor_xai.models.committor.stopping import has_plateaued, is_confirmed_good
from tests.models.committor.planted import draw_counts

ROW_COUNTS = [60, 90, 135, 200, 300, 450]


def iter_validations(true_error, seed, row_counts=ROW_COUNTS):
    """Grade growing prefixes of one set of shots, whose committors differ by ``true_error``."""
    rng = np.random.default_rng(seed)
    predicted = rng.uniform(0.21, 0.79, row_counts[-1])
    p = predicted + true_error * rng.choice([-1, 1], len(predicted))
    q = logit(predicted)[:, None] / 2
    data = ocx.CommittorData(q, draw_counts(p, 10, seed), blocks=np.arange(len(q)), pairs=False)
    for count in row_counts:
        yield ocx.Validation.from_outputs(data, np.arange(count), q[:count])


def test_is_confirmed_good_does_not_inflate_good_above_threshold():
    runs = [list(iter_validations(0.115, seed)) for seed in range(20)]
    assert sum(any(look.grade == "good" for look in run) for run in runs) >= 4
    assert sum(any(map(is_confirmed_good, run)) for run in runs) <= 1


def test_is_confirmed_good_stops_early_for_accurate_model():
    for seed in range(10):
        assert any(map(is_confirmed_good, iter_validations(0.05, seed)))


def test_has_plateaued_requires_precise_error_that_stopped_falling():
    small, medium, large = iter_validations(0.18, 0, [100, 2000, 4000])
    (worse,) = iter_validations(0.21, 1, [2000])
    assert has_plateaued([medium, large])
    assert not has_plateaued([worse, large])
    assert not has_plateaued([large])
    assert not has_plateaued([small, small])
