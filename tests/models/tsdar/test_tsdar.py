import numpy as np
import pytest
import torch
from deeptime.decomposition import VAMP
from scipy.signal import lfilter
from sklearn.metrics import adjusted_rand_score, roc_auc_score

import ops_committor_xai as ocx
from ops_committor_xai.models.tsdar import network
from ops_committor_xai.models.tsdar.kinetics import select_best_model
from ops_committor_xai.models.tsdar.validation import score_segments, validate_states
from ops_committor_xai.systems.wells import Wells
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.progress import CommittorWarning


def make_short_trainer(n_states=2, lag=2, **options):
    return ocx.TSDARTrainer(n_states, lag, epochs=10, batch_size=500, progress=False, **options)


def test_fit_recovers_three_wells_and_transition_states(tsdar, wells):
    test_points = wells.simulate(20_000, seed=9)
    committors = wells.compute_exact_committors(test_points)
    is_core = committors.max(axis=1) > 0.95
    assert (
        adjusted_rand_score(committors.argmax(axis=1)[is_core], tsdar.predict(test_points)[is_core])
        > 0.99
    )
    assert roc_auc_score(committors.max(axis=1) <= 0.7, tsdar.ood_score(test_points)) > 0.97
    assert tsdar.predict(np.pad(wells.centers, [(0, 0), (0, 4)])).tolist() == [0, 1, 2]
    assert not tsdar.notes


def test_ood_score_identifies_barrier_between_two_wells():
    wells = Wells((7, 6))
    x = wells.simulate(50_000, seed=0)
    model = ocx.TSDARTrainer(2, lag=5, progress=False).fit(x)
    assert (
        roc_auc_score(wells.compute_exact_committors(x).max(axis=1) <= 0.7, model.ood_score(x))
        > 0.99
    )


def test_model_outputs_match_definitions(tsdar, walks):
    z = tsdar.embedding(walks[0])
    np.testing.assert_allclose(np.linalg.norm(z, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(tsdar.probabilities(walks[0]).sum(axis=1), 1)
    score = 1 - (z @ tsdar.prototypes.T).max(axis=1)
    np.testing.assert_allclose(tsdar.ood_score(walks[0]), score)
    np.testing.assert_allclose(tsdar.compute_outputs(walks[0])[:, 0], score, atol=1e-5)
    np.testing.assert_allclose((tsdar.prototypes @ tsdar.prototypes.T)[0, 1:], -0.5, atol=0.1)


def test_score_segments_matches_deeptime(tsdar, walks):
    p = tsdar.probabilities(walks[0])
    expected = VAMP(lagtime=5, epsilon=1e-8).fit_fetch(p).score(2)
    assert score_segments(p, np.array([[0, len(p)]]), 5) == pytest.approx(expected, abs=1e-3)


def test_transition_states_assigns_correct_state_pairs(tsdar, walks, wells):
    table = tsdar.transition_states(walks, n=20)
    assert table.groupby(["state_a", "state_b"]).size().tolist() == [20, 20, 20]
    points = np.array([walks[row.trajectory][row.frame] for row in table.itertuples()])
    np.testing.assert_allclose(tsdar.ood_score(points), table["ood_score"], atol=1e-5)
    assert np.mean(wells.compute_exact_committors(points).max(axis=1) <= 0.7) > 0.9

    table = tsdar.transition_states(walks)
    excluded_states = wells.compute_exact_committors(np.concatenate(walks)[table.index]).argmin(
        axis=1
    )
    names_excluded_state = (
        [f"S{i}" for i in excluded_states] == table[["state_a", "state_b"]].to_numpy().T
    ).any(axis=0)
    assert names_excluded_state.mean() < 0.15


def test_explainer_ranks_slow_coordinates_first(tsdar, walks):
    candidates = np.concatenate(walks)[tsdar.transition_states(walks, n=10).index]
    score, states = (
        ocx.Explainer(model, candidates, progress=False) for model in (tsdar, tsdar.for_states())
    )
    for explainer, methods in ((score, ["shap", "saliency"]), (states, states.methods)):
        for method in methods:
            assert set(explainer.ranking(method).index[:2]) == {"x0", "x1"}
    relevance = score.lrp()
    total = relevance.values.sum(axis=1) + relevance.base_values
    np.testing.assert_allclose(total, tsdar.ood_score(candidates), atol=1e-3)


def test_kinetics_match_exact_markov_chain(tsdar, wells):
    transition_matrix = np.array([[0.97, 0.02, 0.01], [0.02, 0.93, 0.05], [0.01, 0.05, 0.94]])
    states = [0]
    for draw in np.random.default_rng(0).random(60_000):
        states.append(np.searchsorted(transition_matrix[states[-1]].cumsum(), draw))
    x = np.pad(wells.centers, [(0, 0), (0, 4)])[states]

    table = ocx.implied_timescales(tsdar, x, [1, 5])
    exact = np.tile(-1 / np.log(np.linalg.eigvalsh(transition_matrix)[1::-1]), 2)
    assert np.all(np.abs(table["timescale"] - exact) < 4 * table["error"])
    assert np.all(table["error"] < 0.2 * exact)

    result = ocx.chapman_kolmogorov(tsdar, x, [4])
    for column in ("predicted", "observed"):
        np.testing.assert_allclose(
            result[column], np.linalg.matrix_power(transition_matrix, 20).ravel(), atol=0.03
        )


def test_implied_timescale_intervals_cover_for_few_transitions(tsdar, wells):
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(60):
        # Redrawing the state with probability 1/100 gives the eigenvalue 0.99.
        states = rng.integers(2, size=3000)[np.cumsum(rng.random(3000) < 0.01)]
        x = np.pad(wells.centers, [(0, 0), (0, 4)])[states]
        row = ocx.implied_timescales(tsdar, x, [5]).iloc[0]
        is_covered.append(abs(row["timescale"] + 1 / np.log(0.99)) < 1.96 * row["error"])
    assert np.mean(is_covered) >= 0.9


def test_chapman_kolmogorov_detects_non_markovian_dynamics(tsdar, wells):
    cyclic_states = np.arange(30_000) // 40 % 3
    result = ocx.chapman_kolmogorov(
        tsdar, np.pad(wells.centers, [(0, 0), (0, 4)])[cyclic_states], [8]
    )
    assert np.abs(result["predicted"] - result["observed"]).max() > 0.3


def test_scan_states_recovers_number_of_wells(walks):
    scan = ocx.scan_states(walks, [2, 3, 4], lag=5, progress=False)
    assert len(select_best_model(scan).state_names) == 3
    assert scan["gain"][3] > 0.6
    assert scan["gain"][4] < 0.2
    assert not scan["sound"][4]


def test_fit_is_reproducible_and_preserves_torch_rng_state(walks):
    rng_state = torch.get_rng_state()
    first, second = (
        make_short_trainer(3).fit(walks[0][:4000]).ood_score(walks[1][:50]) for _ in range(2)
    )
    np.testing.assert_array_equal(first, second)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_load_model_reproduces_saved_model(tsdar, walks, tmp_path):
    tsdar.save(tmp_path / "model.ocx")
    loaded = ocx.load_model(tmp_path / "model.ocx")
    assert loaded.transition_states(walks).equals(tsdar.transition_states(walks))
    np.testing.assert_array_equal(loaded.probabilities(walks), tsdar.probabilities(walks))
    assert repr(loaded) == repr(tsdar)


@pytest.mark.parametrize(("lag", "cause"), [(100, "longest trajectory has 100"), (90, "10 pairs")])
def test_fit_rejects_lag_too_long_for_data(walks, lag, cause):
    with pytest.raises(InsufficientDataError, match=f"lag of {lag} frames is too long.*{cause}"):
        make_short_trainer(lag=lag).fit([walks[0][:100], walks[1][:30]])


def test_fit_rejects_constant_features():
    with pytest.raises(InsufficientDataError, match="No feature varies"):
        make_short_trainer().fit(np.ones((500, 3)))


def test_fit_on_noise_warns_and_marks_plots():
    x = np.random.default_rng(0).normal(size=(4000, 3))
    with pytest.warns(CommittorWarning):
        model = make_short_trainer().fit(x)
    assert model.validation.verdict.startswith("Do not rely")
    for ax in (ocx.plot_sphere(model, x), ocx.plot_score(model, x, "x0", "x1")):
        assert "Do not rely" in ax.get_title()


@pytest.mark.filterwarnings("ignore::ops_committor_xai.utils.progress.CommittorWarning")
def test_validation_flags_slow_diffusion_in_one_basin():
    x = lfilter([1], [1, -0.98], np.random.default_rng(0).normal(size=(30_000, 1)), axis=0)
    notes = " ".join(make_short_trainer(lag=5).fit(x).notes)
    assert "no barrier" in notes or "cut through a basin" in notes


def test_validate_states_reports_empty_state_and_collapsed_embedding():
    vertices, weights = network.build_simplex(3), network.compute_state_weights(3)
    segments = np.array([[0, 800]]), np.array([[800, 1000]])
    two_state_embedding = vertices[np.arange(1000) // 20 % 2]
    (problem,) = validate_states(two_state_embedding, vertices, weights, *segments, 1, 9.0).problems
    assert problem.startswith("State S2 is empty")

    collapsed_prototypes = 0.1 * vertices + np.sqrt(0.99 / 3)
    embedding = collapsed_prototypes[np.arange(1000) // 20 % 3]
    problems = validate_states(embedding, collapsed_prototypes, weights, *segments, 1, 9.0).problems
    assert "collapsed: the prototypes of S0 and S1" in problems[0]


@pytest.mark.parametrize("settings", [(1, 5), (2.5, 5), (2, 0), (2, 0.5)])
def test_trainer_rejects_invalid_settings(settings):
    with pytest.raises(ValueError, match=r"n_states|lag"):
        ocx.TSDARTrainer(*settings)
