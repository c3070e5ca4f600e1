import shutil
from pathlib import Path

import numpy as np
import openpathsampling as paths
import pytest

import ops_committor_xai as ocx
from benchmarks.reference.channels import (
    WrongModel,
    build_coordinates_cv,
    build_sampler,
    train_model,
)
from ops_committor_xai.utils.progress import CommittorWarning


def make_guided_sampler(system, model=None, storage=None, strategy=None, **options):
    selector = ocx.CommittorSelector(build_coordinates_cv(system), model, seed=0)
    if strategy is None:
        scheme = ocx.GuidedShootingMoveScheme(system.network, selector, system.engine, seed=0)
    else:
        scheme = paths.MoveScheme(system.network)
        scheme.append([strategy(selector), paths.strategies.OrganizeByMoveGroupStrategy()])
    sampler = build_sampler(scheme, system.initial_path(0), storage)
    sampler.save_frequency = 100
    hook = ocx.CommittorTrainingHook(selector, **{"progress": False} | options)
    sampler.attach_hook(hook)
    return sampler, hook


def test_hook_retrains_at_growing_intervals_and_freezes(system, capsys):
    sampler, hook = make_guided_sampler(system, freeze_after=250, progress=True)
    sampler.run(320)
    history = hook.history
    details = [step.change.canonical.details for step in sampler.steps]
    assert history["model_version"].tolist() == [
        step_details.model_version for step_details in details
    ]
    assert [step_details.model_frozen for step_details in details] == [False] * 250 + [True] * 70
    assert history["model_version"][250:].nunique() == 1
    intervals = history[:250].groupby("model_version").size().to_numpy()[:-1]
    assert (np.diff(intervals) >= 0).all()
    assert intervals[-1] >= 2 * intervals[0]
    assert hook.selector.model.committor(np.array([[-0.5, 0.3], [0.5, 0.3]])) == pytest.approx(
        [0.1, 0.9], abs=0.1
    )

    summary, model = hook.summary(last=70), hook.selector.model
    p_b = model.committor([step_details.shooting_snapshot for step_details in details[250:]])
    n_b = np.array([step_details.shot_outcomes.count("B") for step_details in details[250:]])
    loss = -np.mean(n_b * np.log(p_b) + (2 - n_b) * np.log(1 - p_b)) / 2
    assert summary.loss == pytest.approx(loss, rel=1e-4)
    assert summary.paths_per_shot == np.mean(n_b == 1)
    assert summary.acceptance == np.mean([step.change.accepted for step in sampler.steps[250:]])
    assert "transition paths per shot, acceptance" in capsys.readouterr().err


def test_hook_keeps_good_model_and_replaces_wrong_model(system):
    for model, is_kept in ((train_model(), True), (WrongModel(), False)):
        sampler, hook = make_guided_sampler(system, model)
        sampler.run(130)
        assert (hook.selector.model is model) == is_kept


def test_hook_matches_read_shots_for_stock_two_way_moves(system, tmp_path):
    storage = paths.Storage(str(tmp_path / "tps.nc"), "w", template=system.snapshot)
    two_way = paths.strategies.TwoWayShootingStrategy
    sampler, hook = make_guided_sampler(
        system,
        storage=storage,
        strategy=lambda selector: two_way(system.randomizer, selector, engine=system.engine),
    )
    sampler.run(25)
    storage.close()
    stored = ocx.read_shots(tmp_path / "tps.nc", system.states, progress=False)
    assert hook.selector.logbook.data.counts.sum(0).tolist() == stored.counts.sum(0).tolist()
    assert hook.selector.model is not None

    storage = paths.Storage(str(tmp_path / "tps.nc"), "a")
    sampler, resumed_hook = make_guided_sampler(system, storage=storage)
    sampler.run(2)
    storage.close()
    assert resumed_hook.selector.model.to_bytes() == hook.selector.model.to_bytes()
    assert resumed_hook.selector.logbook.shots[:-2] == hook.selector.logbook.shots


def test_hook_ignores_one_way_outcomes(system):
    one_way = paths.strategies.OneWayShootingStrategy
    sampler, hook = make_guided_sampler(
        system, strategy=lambda selector: one_way(selector, engine=system.engine)
    )
    with pytest.warns(CommittorWarning, match="nothing was learned"):
        sampler.run(25)
    assert hook.selector.model is None


def test_from_campaign_reads_whole_and_truncated_version_1_logbook(tmp_path):
    file = Path(shutil.copy(Path(__file__).with_name("version1.nc.logbook"), tmp_path))
    selector = ocx.CommittorSelector.from_campaign(tmp_path / "version1.nc")
    assert (len(selector.logbook.initial_data), len(selector.logbook.shots)) == (13, 10)
    assert selector.model.q(np.array([[0.5, 0.0]])) > 0
    file.write_bytes(file.read_bytes()[:-5])
    assert len(ocx.CommittorSelector.from_campaign(tmp_path / "version1.nc").logbook.shots) == 9
