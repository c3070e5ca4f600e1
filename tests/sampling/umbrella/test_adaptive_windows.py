from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import numpy as np
import openmm
import pytest
from scipy import special

import ops_committor_xai as ocx
from benchmarks.reference import tilted
from ops_committor_xai.data.umbrella_windows import Windows
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.sampling.umbrella.exchange import draw_permutation

PATH = Frames(np.linspace(-0.08, 0.08, 17)[:, None, None] * tilted.U)


def make_sampler(coordinate=None, **options):
    coordinate = coordinate or tilted.build_bias("u")
    return ocx.UmbrellaSampler(
        tilted.build_engine(), coordinate, steps_per_sample=15, seed=0, **options
    )


def test_draw_permutation_preserves_boltzmann_distribution():
    windows = Windows(("x",), np.c_[[0.0, 1, 2]], np.c_[[1.0, 3, 0.5]], np.zeros(1))
    values, rng = np.c_[[0.2, 0.9, 1.3]], np.random.default_rng(0)
    energies, orders = windows.compute_bias_energies(values), list(permutations(range(3)))
    expected = special.softmax([-energies[range(3), order].sum() for order in orders])
    order, counts = np.arange(3), np.zeros(6)
    for _ in range(2000):
        order = order[draw_permutation(windows, values[order], 1.0, rng)]
        counts[orders.index(tuple(order))] += 1
    assert counts / 2000 == pytest.approx(expected, abs=0.03)


def test_exchange_equilibrates_hidden_coordinate():
    # The two channels in z are separated by 16 kT at u = -0.1, and by nothing at u = 0.1.
    barrier = openmm.CustomExternalForce("40 * exp(-(z / 0.02)^2) / (1 + exp(60 * (x + y - 0.05)))")
    barrier.addParticle(0)
    starts, centers = Frames(PATH.xyz + np.array([0, 0, 0.04])), np.linspace(-0.1, 0.1, 9)
    fractions = []
    for interval in (None, 5):
        samples = make_sampler(restraints=[barrier]).run(
            starts, centers, 8000, 500, samples_per_exchange=interval, progress=False
        )
        fractions.append(np.mean(samples.frames[samples.window == 0].xyz[:, 0, 2] > 0))
    assert fractions[0] == 1
    assert 0.1 < fractions[1] < 0.9


def test_run_adaptive_matches_quadrature_beyond_starting_path():
    with ThreadPoolExecutor(2) as executor:
        samples = make_sampler(executor=executor).run_adaptive(
            PATH, 400, n_windows=6, progress=False
        )
    edges = np.linspace(-0.135, 0.135, 10)
    profile = ocx.free_energy(samples, bins=edges)
    u = (edges[:-1, None] + 0.03 * (np.arange(50) + 0.5) / 50) / 2**0.5
    exact = -tilted.KT * np.log(np.exp(-tilted.compute_energy(u, u) / tilted.KT).mean(axis=1))
    assert profile.values - profile.values.mean() == pytest.approx(exact - exact.mean(), abs=1.2)
    assert samples.table.groupby("replica")["window"].nunique().max() > 5


@pytest.mark.filterwarnings("error::ops_committor_xai.CommittorWarning")
def test_run_adaptive_adds_windows_on_steep_barrier():
    peak = openmm.CustomExternalForce("30 * exp(-((x + y) / sqrt(2) / 0.02)^2)")
    peak.addParticle(0)
    sampler = make_sampler(restraints=[peak])
    options = {"span": (-0.1, 0.1), "n_windows": 6, "progress": False}
    with pytest.warns(
        ocx.CommittorWarning, match="With 6 windows, samples are still missing near u"
    ):
        sampler.run_adaptive(PATH, 50, max_windows=6, **options)
    samples = sampler.run_adaptive(PATH, 250, **options)
    profile = ocx.free_energy(samples, bins=np.linspace(-0.105, 0.105, 22))
    assert 6 < len(samples.windows) < 25
    assert not profile.notes
    stiffness = samples.windows.stiffness[:, 0]
    spreads = samples.table.groupby("window")["u"].std() * np.sqrt(stiffness / tilted.KT)
    assert stiffness.max() <= tilted.MASS / 0.008**2 * 1.001, "ω Δt must not exceed 1"
    assert spreads[stiffness < stiffness.max() / 2].max() < 1.6, "a window straddles the barrier"
    assert profile.difference(-0.1, 0).value == pytest.approx(tilted.BARRIER + 30, abs=3.5)


def test_run_adaptive_resumes_with_exchanged_states(tmp_path):
    path, options = tmp_path / "u.umbrella", {"n_windows": 5, "progress": False}
    expected = make_sampler(path=path).run_adaptive(PATH, 60, **options)
    content = path.read_bytes()
    assert len(make_sampler(path=path).run_adaptive(PATH, 60, **options)) == len(expected)
    assert path.read_bytes() == content
    # A kill in the middle of a round, after earlier exchanges.
    path.write_bytes(content[: content.index(b"SWAP", len(content) // 3) - 3000])
    resumed = make_sampler(path=path).run_adaptive(PATH, 60, **options)
    assert resumed.table.equals(expected.table)


def test_run_adaptive_ends_and_warns_for_gap_that_no_window_can_fill():
    # The coordinate jumps by 0.3 at u = 0, so no configuration has a value in between.
    jump = tilted.build_bias("(x + y) / sqrt(2) + 0.3 * step(x + y)")
    sampler = make_sampler(ocx.BiasCoordinate("v", jump.force))
    with pytest.warns(ocx.CommittorWarning, match="samples are still missing near v"):
        samples = sampler.run_adaptive(
            PATH, 20, span=(-0.1, 0.4), n_windows=4, max_windows=8, progress=False
        )
    assert len(samples.windows) <= 8


def test_run_adaptive_rejects_single_frame_without_span():
    with pytest.raises(ValueError, match=r"both sides of the barrier, or span="):
        make_sampler().run_adaptive(PATH[0], 50)


def test_windows_on_model_report_novel_frames_and_store_no_code(tmp_path, alanine_campaign):
    system, path = ocx.alanine_dipeptide(), tmp_path / "q.umbrella"
    features = ocx.DihedralsCV("all", system.topology).take(["sin phi ALA2", "cos phi ALA2"], "d")
    trainer = ocx.CommittorTrainer([features], "linear", progress=False)
    shots = ocx.read_shots(alanine_campaign)
    trainer.fit(shots, validate=False).save(tmp_path / "model.ocx")

    def run_windows(model, n_samples):
        sampler = ocx.UmbrellaSampler(system.engine, ocx.BiasCoordinate("q", model), path, seed=0)
        return sampler.run(
            alanine_campaign, [0, -12], 5, n_samples, equilibration=1, progress=False
        )

    with pytest.warns(ocx.CommittorWarning, match=r"training domain.*window 1 \(q = -12\)"):
        run_windows(ocx.load_model(tmp_path / "model.ocx"), 10)
        samples = run_windows(model := ocx.load_model(tmp_path / "model.ocx"), 20)
    assert samples.evaluate_cv("q") == pytest.approx(model.q(samples.frames), abs=1e-3)
    assert b"PythonForce" not in path.read_bytes()

    check = ocx.check_domain(path, model)
    assert len(check.frames) == model.is_novel(samples.frames).sum()
    collector = ocx.CommittorCollector(system.engine, system.states, seed=0, progress=False)
    retrained = trainer.fit(shots + collector.run(check.frames, 1), validate=False)
    assert ocx.check_domain(path, retrained).table["novel"].sum() < check.table["novel"].sum() / 2
    with pytest.raises(ocx.IncompatibleDataError, match="another model"):
        run_windows(retrained, 30)
