"""RateSampler with real engines, files and executors."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ops_committor_xai as ocx
from benchmarks.reference import tilted
from benchmarks.reference.rate_toys import CompiledSampler, LinearCoordinate, RateToy, X, Y
from ops_committor_xai.frames import frames as frames_module
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.models.files import load_model_from_bytes
from ops_committor_xai.utils.exceptions import IncompatibleDataError, InsufficientDataError

pytestmark = pytest.mark.filterwarnings("ignore::ops_committor_xai.utils.progress.CommittorWarning")

TOY = RateToy(barrier=4.0, friction=5.0, steps_per_frame=8)


def create_sampler(path=None, executor=None, **options):
    options = {"coordinate": X, "seed": 0, "progress": False} | options
    return ocx.RateSampler(TOY.engine, TOY.states, path, executor, **options)


def test_toy_engine_with_learned_committor_matches_brute_force(tmp_path):
    path = tmp_path / "toy.rates"
    paths = create_sampler(path, coordinate=None).run(TOY.build_path(), 700)
    rate, expected = paths.get_rate("A", "B"), TOY.run_brute_force(500_000)[0][0]
    assert abs(np.log(rate.value / expected)) < 3 * rate.error / rate.value < 1.5
    assert np.corrcoef(paths.evaluate_cv("q"), paths.evaluate_cv("x"))[0, 1] > 0.9
    assert ocx.reweight_paths(path, progress=False).get_rate("A", "B") == rate

    shots = ocx.read_shots(path)
    assert shots.n_shots == 1400
    assert shots.pairs.sum() == 700
    x = shots.coordinates[:, 0, 0]
    fractions = [
        shots.counts[side, 1].sum() / shots.counts[side].sum() for side in (x < -0.4, x > 0.4)
    ]
    assert fractions[0] < 0.1 < 0.9 < fractions[1]


@pytest.mark.parametrize("coordinate", [X, None], ids=["fixed", "learned"])
def test_file_truncated_at_any_byte_resumes_to_the_same_result(tmp_path, coordinate):
    path = tmp_path / "run.rates"

    def run():
        sampler = create_sampler(path, coordinate=coordinate, n_chains=2)
        return sampler.run(TOY.build_path(), 110).to_frame(force=True)

    expected, content = run(), path.read_bytes()
    for fraction in (0.02, 0.37, 0.8) if coordinate else (0.7,):
        os.truncate(path, int(fraction * len(content)))
        np.testing.assert_allclose(run()["value"], expected["value"], rtol=1e-5)
        assert ocx.read_shots(path).n_shots == 220


def test_second_call_adds_to_the_first():
    sampler = CompiledSampler(TOY, coordinate=X, seed=0)
    errors = []
    for n_shots in (600, 3000):
        rate = sampler.run(TOY.build_path(), n_shots).get_rate("A", "B", force=True)
        errors.append(rate.error / rate.value)
        assert len(sampler._memory_store.shots) == 2 * n_shots
    assert errors[1] < errors[0] / 1.5


def test_much_larger_budget_replaces_the_model():
    sampler = CompiledSampler(TOY, seed=0, n_chains=2)
    sampler.run(TOY.build_path(), 52)
    first_model = sampler._memory_store.model
    paths = sampler.run(TOY.build_path(), 1800)
    assert sampler._memory_store.model != first_model
    model = load_model_from_bytes(sampler._memory_store.model)
    np.testing.assert_allclose(paths.evaluate_cv(model), paths.evaluate_cv("q"))
    assert np.corrcoef(paths.evaluate_cv("q"), paths.evaluate_cv("x"))[0, 1] > 0.9


def test_run_stops_at_target_error():
    sampler = CompiledSampler(TOY, coordinate=X, seed=0)
    paths = sampler.run(TOY.build_path(), target_error=0.15)
    errors = [rate.error / rate.value for rate in (paths.get_rate(*s) for s in ("AB", "BA"))]
    assert 0.09 < max(errors) <= 0.15


def test_expired_time_budget_names_the_fix():
    with pytest.raises(InsufficientDataError, match="hours="):
        create_sampler().run(TOY.build_path(), hours=1e-12)


def test_executor_gives_the_same_paths(tmp_path):
    def run(executor):
        return create_sampler(None, executor, n_chains=2).run(TOY.build_path(), 92)

    with ThreadPoolExecutor(2) as executor:
        np.testing.assert_allclose(
            run(executor).to_frame(force=True)["value"],
            run(None).to_frame(force=True)["value"],
            1e-5,
        )


def test_stored_trajectories_give_any_cv(tmp_path, monkeypatch):
    monkeypatch.setattr(frames_module, "ATOMS_PER_CHUNK", 70)
    path = tmp_path / "run.rates"
    sampler = CompiledSampler(TOY, path, coordinate=X, cvs=[Y], trajectories=True, seed=0)
    sampler.run(TOY.build_path(y=0.5), 300)
    paths = ocx.reweight_paths(path, progress=False)
    expected = paths.evaluate_cv("x") + 2 * paths.evaluate_cv("y")
    np.testing.assert_allclose(paths.evaluate_cv(LinearCoordinate(2.0)), expected, atol=1e-5)


def test_coordinate_that_decreases_toward_b_is_negated():
    sampler = ocx.RateSampler(TOY.engine, TOY.states[::-1], coordinate=X, progress=False, seed=0)
    paths = sampler.run(TOY.build_path(), 70)
    assert paths.state_names == ("B", "A")
    np.testing.assert_array_equal(paths.evaluate_cv("q"), -paths.evaluate_cv("x"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 2.0}, "temperature"),
        ({"cvs": [Y]}, "cvs="),
        ({"n_chains": 3}, "n_chains="),
        ({"coordinate": LinearCoordinate(0.5)}, "other values"),
    ],
)
def test_resuming_with_other_settings_is_refused(tmp_path, options, message):
    path = tmp_path / "run.rates"
    CompiledSampler(TOY, path, coordinate=X).run(TOY.build_path(y=0.5), 100)
    content = path.read_bytes()
    with pytest.raises(IncompatibleDataError, match=message):
        CompiledSampler(TOY, path, **{"coordinate": X} | options).run(TOY.build_path(), 200)
    assert path.read_bytes() == content


def test_invalid_arguments_are_refused():
    with pytest.raises(ValueError, match="n_shots="):
        create_sampler().run(TOY.build_path())
    with pytest.raises(ValueError, match="hours must be positive"):
        create_sampler().run(TOY.build_path(), hours=-1)
    with pytest.raises(IncompatibleDataError, match="1 lie in A and 0 in B"):
        create_sampler().run(TOY.build_path()[:20], 100)
    with pytest.raises(ValueError, match="two OPS volumes"):
        ocx.RateSampler(TOY.engine, TOY.states[:1])


def test_openmm_engine_matches_brute_force():
    engine, states = tilted.build_engine(), tilted.build_states()
    first_path = Frames(np.linspace(-1, 1, 21)[:, None, None] * 1.05 * tilted.EDGE * tilted.U)
    sampler = ocx.RateSampler(
        engine, states, coordinate=states[0].collectivevariable, seed=0, progress=False
    )
    paths = sampler.run(first_path, 2000)
    rate, (expected, _) = paths.get_rate("A", "B"), tilted.compute_brute_force_rate(n_frames=1500)
    assert abs(np.log(rate.value / expected)) < 3 * rate.error / rate.value < 0.8
    assert paths.kT == pytest.approx(2.494, abs=1e-3)


def test_version_1_file_is_read():
    paths = ocx.reweight_paths(Path(__file__).with_name("version1.rates"), progress=False)
    assert paths.cv_names == ("q", "x")
    assert paths.get_rate("A", "B", force=True).value == pytest.approx(0.00146604, rel=1e-4)
