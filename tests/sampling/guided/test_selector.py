import copy

import numpy as np
import openpathsampling as paths
import pytest

import ops_committor_xai as ocx
from benchmarks.reference.channels import (
    build_coordinates_cv,
    build_path_through_channel,
    build_sampler,
    train_model,
)
from ops_committor_xai.utils.progress import CommittorWarning


class LinearModel:
    """q = slope · x, and NaN above y = 1."""

    def __init__(self, slope=2.0):
        self.slope, self.calls = slope, 0

    def committor(self, x):
        self.calls += 1
        return np.where(x[:, 1] > 1, np.nan, (1 + np.tanh(self.slope * x[:, 0])) / 2)


def make_path_along_x(system, xs, y=0.0):
    return build_path_through_channel(system, [(x, y) for x in xs])


def test_pick_follows_lorentzian_in_q_with_one_model_call(system):
    xs, model = np.array([-0.9, -0.4, -0.1, 0.0, 0.2, 0.9]), LinearModel()
    selector = ocx.CommittorSelector(build_coordinates_cv(system), model, seed=0)
    path = make_path_along_x(system, xs)
    picks = np.bincount([selector.pick(path) for _ in range(3000)], minlength=len(xs))
    expected = np.pad(1 / (1 + (2 * xs[1:-1] / 0.25) ** 2), 1)
    assert picks / 3000 == pytest.approx(expected / expected.sum(), abs=0.03)
    assert [selector.f(frame, path) for frame in path] == pytest.approx(expected)
    assert model.calls == 1


@pytest.mark.parametrize(("model", "weight"), [(None, 1.0), (LinearModel(1e6), 0.01)])
def test_weights_are_zero_only_inside_states(system, model, weight):
    selector = ocx.CommittorSelector(build_coordinates_cv(system), model, system.states)
    path = make_path_along_x(system, [-1.0, -0.9, -0.5, -0.85, 0.3, 0.9, 1.0])
    assert selector._biases(path) == [0, 0, weight, 0, weight, 0, 0]
    assert selector.f(path[1]) == 0


def test_replacing_model_invalidates_cached_weights(system):
    selector = ocx.CommittorSelector(build_coordinates_cv(system))
    path = make_path_along_x(system, [-0.9, 0.0, 0.125, 0.9])
    assert selector.sum_bias(path) == 2
    selector.model = LinearModel()
    assert selector.sum_bias(path) == pytest.approx(1.5)


def test_probability_ratio_rejects_nan_coordinates_but_not_nan_predictions(system):
    selector = ocx.CommittorSelector(build_coordinates_cv(system), LinearModel())
    good = make_path_along_x(system, [-0.9, 0.0, 0.1, 0.9])
    outside_model_domain = good[:2] + make_path_along_x(system, [0.1, 0.9], y=2.0)
    unstable_path = good[:3] + make_path_along_x(system, [np.nan])
    with pytest.warns(CommittorWarning, match="NaN"):
        ratio = selector.probability_ratio(good[1], good, outside_model_domain, good[1])
    assert ratio == pytest.approx(selector.sum_bias(good) / (1 + selector.floor))
    assert selector.probability_ratio(good[1], good, unstable_path, good[1]) == 0


@pytest.mark.parametrize("two_way", [False, True])
def test_stock_movers_accept_by_the_ratio_of_summed_weights(system, two_way):
    model = train_model()
    selector = ocx.CommittorSelector(None, model, seed=0)
    if two_way:
        strategy = paths.strategies.TwoWayShootingStrategy(
            system.randomizer, selector, engine=system.engine
        )
    else:
        strategy = paths.strategies.OneWayShootingStrategy(selector, engine=system.engine)
    scheme = paths.MoveScheme(system.network)
    scheme.append([strategy, paths.strategies.OrganizeByMoveGroupStrategy()])
    sampler = build_sampler(scheme, system.initial_path(0))
    sampler.run(30)
    accepted = [step.change.canonical for step in sampler.steps if step.change.accepted]
    assert accepted
    for change in accepted:
        old, new = (
            np.maximum(1 / (1 + (model.q(path[1:-1]) / 0.25) ** 2), 0.01).sum()
            for path in (change.details.initial_trajectory, change.trials[0].trajectory)
        )
        assert change.details.metropolis_acceptance == pytest.approx(old / new, rel=1e-3)


def test_copy_preserves_selector_type(system):
    selector = ocx.CommittorSelector(build_coordinates_cv(system), floor=0.2)
    assert type(copy.copy(selector)) is ocx.CommittorSelector
    assert isinstance(selector, ocx.CommittorSelector)


def test_selector_rejects_invalid_input(system):
    with pytest.raises(ValueError, match="floor above 0"):
        ocx.CommittorSelector(build_coordinates_cv(system), floor=0)
    with pytest.raises(ValueError, match="Pass Features"):
        ocx.CommittorSelector(None)
    with pytest.raises(ValueError, match="Save frames more often"):
        ocx.CommittorSelector(build_coordinates_cv(system)).pick(
            make_path_along_x(system, [-0.9, 0.9])
        )
    other = LinearModel()
    other.names, other.features = ["phi", "psi"], None
    with pytest.raises(ValueError, match="features that the model was trained on"):
        ocx.CommittorSelector(build_coordinates_cv(system), other).pick(system.initial_path(0))
