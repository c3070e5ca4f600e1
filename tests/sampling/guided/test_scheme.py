import numpy as np
import openpathsampling as paths
import pytest
from openpathsampling.engines import toy

import ops_committor_xai as ocx
from benchmarks.reference.channels import (
    WrongModel,
    build_coordinates_cv,
    build_path_through_channel,
    build_sampler,
)


def run_guided_steps(system, n_steps, network=None, path=None, **options):
    selector = ocx.CommittorSelector(build_coordinates_cv(system), WrongModel(), seed=0)
    scheme = ocx.GuidedShootingMoveScheme(
        network or system.network, selector, system.engine, seed=0, **options
    )
    sampler = build_sampler(scheme, path or system.initial_path(0))
    sampler.run(n_steps)  # OPS checks after each step that the active path is in its ensemble.
    return [step.change.canonical for step in sampler.steps]


def get_state_name(system, frame):
    return next((state.name for state in system.states if state(frame)), None)


def test_scheme_records_shots_and_reverses_backward_trials(system):
    changes = run_guided_steps(system, 60)
    assert any(change.accepted and change.details.turned_around for change in changes)
    for change in changes:
        details, trial = change.details, change.trials[0].trajectory
        assert details.initial_trajectory[details.shooting_index] == details.shooting_snapshot
        assert len(details.selection_weights) == len(details.initial_trajectory)
        assert (details.model_version, details.model_frozen) == (1, True)
        assert sum(details.shot_lengths) + 1 == len(trial)
        assert details.turned_around == (details.shot_outcomes == ["A", "B"])
        unreversed_trial = trial.reversed if details.turned_around else trial
        assert details.shot_outcomes == [
            get_state_name(system, unreversed_trial[end]) for end in (-1, 0)
        ]
        assert (
            unreversed_trial[details.shot_lengths[1]].xyz == details.shooting_snapshot.xyz
        ).all()
        if change.accepted:
            steps = np.diff([frame.xyz[0][0] for frame in trial])
            assert steps @ [frame.velocities[0][0] for frame in trial[1:]] > 0


def test_scheme_does_not_reverse_if_disabled_or_ensemble_is_symmetric(system):
    both_ways = paths.TPSNetwork.from_states_all_to_all(system.states)
    for options, accepts in (({"turn_around": False}, False), ({"network": both_ways}, True)):
        changes = run_guided_steps(system, 60, **options)
        backward = [change for change in changes if change.details.shot_outcomes == ["A", "B"]]
        assert backward
        assert not any(change.details.turned_around for change in backward)
        assert any(change.accepted for change in backward) == accepts


def test_scheme_halves_acceptance_of_path_with_two_proposal_routes(system):
    a, b = system.states
    y = paths.CoordinateFunctionCV("y", lambda frame: float(frame.xyz[0][1]))
    low, high = (b & paths.CVDefinedVolume(y, *ends) for ends in ((-9, 0), (0, 9)))
    network = paths.TPSNetwork([a, low], [a, low, high])
    selector = ocx.CommittorSelector(build_coordinates_cv(system), seed=0)
    scheme = ocx.GuidedShootingMoveScheme(network, selector, system.engine, seed=0)
    sample = paths.Sample(0, system.initial_path(0), network.sampling_ensembles[0])
    changes = [scheme.movers["shooting"][0].move_core([sample]) for _ in range(100)]
    factors = set()
    for change in (change for change in changes if change.trials[0].bias > 0):
        old, new = change.details.initial_trajectory, change.trials[0].trajectory
        factors.add(factor := 2.0 ** (high(old[-1]) - high(new[-1])))
        expected = factor * (len(old) - 2) / (len(new) - 2)
        assert change.details.metropolis_acceptance == pytest.approx(expected)
    assert factors > {1}


def test_scheme_rejects_overlong_trial_and_keeps_outcomes(system):
    changes = run_guided_steps(system, 80, max_length=7)
    overlong = [c for c in changes if isinstance(c, paths.RejectedMaxLengthSampleMoveChange)]
    assert any(set(change.details.shot_outcomes) == {"A", "B"} for change in overlong)
    assert any(None in change.details.shot_outcomes for change in overlong)
    assert all(len(change.trials[0].trajectory) <= 7 for change in changes if change.accepted)


def test_fixed_length_outcomes_are_the_first_states_entered(system):
    network = paths.FixedLengthTPSNetwork(*system.states, 20)
    path = build_path_through_channel(system, np.linspace([-1, 0.4], [1, 0.4], 20))
    changes = run_guided_steps(system, 30, network, path)
    assert any(change.accepted for change in changes)
    for change in changes:
        details, trial = change.details, change.trials[0].trajectory
        unreversed_trial, shooting_index = (
            trial.reversed if details.turned_around else trial,
            details.shooting_index,
        )
        halves = unreversed_trial[shooting_index:], unreversed_trial[: shooting_index + 1].reversed
        entered = [[get_state_name(system, frame) for frame in half] for half in halves]
        assert len(trial) == 20
        assert entered[0][0] is None
        assert details.shot_outcomes == [next(filter(None, half), None) for half in entered]


def test_scheme_rejects_unstable_trial(system):
    path = system.initial_path(0)
    system.engine.pes.dVdx = lambda _: np.full(2, np.nan)
    for change in run_guided_steps(system, 3, path=path):
        assert isinstance(change, paths.RejectedNaNSampleMoveChange)
        assert change.details.shot_outcomes == [None, None]


def test_scheme_requires_temperature_without_thermostat(system):
    path = system.initial_path(0)
    system.engine.options["integ"] = toy.LeapfrogVerletIntegrator(0.05)
    with pytest.raises(ValueError, match="temperature="):
        run_guided_steps(system, 1, path=path)
    changes = run_guided_steps(system, 100, path=path, temperature=4.0)
    drawn = [change.details.modified_shooting_snapshot.velocities for change in changes]
    assert np.var(drawn) == pytest.approx(4.0, rel=0.3)


def test_scheme_rejects_unsupported_settings(system):
    a, b = system.states
    x = a.collectivevariable
    tis = paths.MISTISNetwork([(a, paths.VolumeInterfaceSet(x, -np.inf, [-0.8, -0.4]), b)])
    through = paths.TPSNetwork([a, paths.CVDefinedVolume(x, -0.1, 0.1)], b)
    for options, message in [
        ({"network": tis}, "needs a TPS network"),
        ({"network": through}, "pass through a state"),
        ({"max_length": 501}, "n_frames_max"),
        ({"max_length": 0}, "3 or more"),
    ]:
        with pytest.raises(ValueError, match=message):
            run_guided_steps(system, 1, **options)
    selector = ocx.CommittorSelector(build_coordinates_cv(system), states=[a])
    with pytest.raises(ValueError, match="not those of the network"):
        ocx.GuidedShootingMoveScheme(system.network, selector, system.engine)
