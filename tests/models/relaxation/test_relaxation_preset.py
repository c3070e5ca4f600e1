import zipfile
from dataclasses import replace

import numpy as np
import openpathsampling as paths
import pytest
from scipy import special

import ops_committor_xai as ocx
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.models.relaxation.selection import select_combinations
from tests.models.relaxation.saddle import Saddle


def fit_relaxation(source, features=None, **keywords):
    return ocx.CommittorTrainer(features, "relaxation", progress=False, **keywords).fit(source)


@pytest.fixture(scope="module")
def saddle():
    return Saddle()


@pytest.fixture(scope="module")
def shots(saddle):
    return saddle.draw_shots(400, 2, seed=0)


@pytest.fixture(scope="module")
def model(saddle, shots):
    return fit_relaxation(shots, saddle.visible_cv, engine=saddle.engine)


def test_relaxation_recovers_coordinates_that_the_features_lack(saddle, shots, model):
    structural = ocx.CommittorTrainer(saddle.visible_cv, progress=False).fit(shots)
    frames = saddle.draw_frames(300, seed=1)
    exact = saddle.compute_committor(frames)
    errors = [np.std(m.committor(frames) - exact) for m in (model, structural)]
    assert errors[0] < 0.05 and errors[1] > 0.15
    low, high = model.interval(frames)
    assert np.mean((low < exact) & (exact < high)) > 0.6
    assert model.preset == "relaxation" and len(model.validation.rows) == len(shots)


def test_held_out_outcomes_do_not_affect_their_predictions(saddle, shots, model):
    is_changed = shots.blocks[shots.table["configuration"]] == shots.blocks[0]
    outcomes = shots.table["outcome"].copy()
    outcomes[is_changed] = np.where(outcomes[is_changed] == "A", "B", "A")
    changed_shots = replace(shots, table=shots.table.assign(outcome=outcomes))
    changed = fit_relaxation(changed_shots, saddle.visible_cv, engine=saddle.engine)
    is_same = np.isclose(changed.validation.q, model.validation.q, rtol=0, atol=1e-9)
    assert is_same[shots.blocks == shots.blocks[0]].all() and is_same.mean() < 0.4


def test_selection_among_noise_columns_gives_no_signal(saddle):
    shots = saddle.draw_shots(150, 1, seed=2)
    noise = Frames(saddle.draw_frames(150, seed=3).xyz, None, saddle.engine.topology)
    model = fit_relaxation(replace(shots, frames=noise), engine=saddle.engine)
    assert model.validation.grade == "no signal"


def test_select_combinations_finds_each_states_columns():
    generator = np.random.default_rng(0)
    z = generator.normal(size=(2000, 200))
    p = special.softmax(np.column_stack([2 * z[:, 7], 2 * z[:, 90], np.zeros(len(z))]), axis=1)
    weights = select_combinations(z, generator.multinomial(1, p))
    assert np.flatnonzero(weights.any(axis=1)).tolist() == [7, 90]


def test_campaign_supplies_engine_and_model_file_has_no_code(alanine_campaign, tmp_path, capsys):
    trainer = ocx.CommittorTrainer(preset="relaxation", cache=tmp_path / "cache")
    model = trainer.fit(alanine_campaign)
    assert "This will take about" in capsys.readouterr().err
    trainer.fit(alanine_campaign, validate=False)
    assert "This will take about" not in capsys.readouterr().err
    assert model.validation.has_signal and "relaxed phi ALA2" in {c.family for c in model.columns}
    assert len(model.columns) < 100

    model.save(tmp_path / "model.ocx")
    with zipfile.ZipFile(tmp_path / "model.ocx") as archive:
        assert archive.namelist() == ["model.json", "arrays.bin"]
    frames = ocx.read_paths(alanine_campaign)[0]
    assert np.array_equal(ocx.load_model(tmp_path / "model.ocx").q(frames), model.q(frames))


def test_load_model_binds_followed_user_cv(saddle, shots, tmp_path):
    user_cv = paths.FunctionCV("first", lambda snapshot: snapshot.xyz[0, 0])
    trainer = ocx.CommittorTrainer(user_cv, "relaxation", engine=saddle.engine, progress=False)
    model = trainer.fit(saddle.draw_shots(40, 2, seed=4), validate=False)
    model.save(tmp_path / "model.ocx")
    with pytest.raises(ValueError, match="your own CV 'first'"):
        ocx.load_model(tmp_path / "model.ocx")
    frames = shots.frames[:5]
    assert np.array_equal(
        ocx.load_model(tmp_path / "model.ocx", [user_cv]).q(frames), model.q(frames)
    )


def test_missing_or_different_engine_is_refused(shots, alanine_campaign):
    with pytest.raises(ValueError, match=r"stores no engine.*engine="):
        fit_relaxation(shots)
    with pytest.raises(ValueError, match="requires the coordinates"):
        fit_relaxation(shots.featurize())
    with pytest.raises(ValueError, match="different dynamics"):
        fit_relaxation(alanine_campaign, engine=ocx.alanine_dipeptide(temperature=400).engine)
