import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import log_loss

import ops_committor_xai as ocx
from tests.models.committor.planted import (
    compute_linear_q,
    compute_nonlinear_q,
    draw_anticorrelated_pairs,
    draw_counts,
    draw_points,
    draw_shots,
    fit_model,
)

QUIET_TRAINER = ocx.CommittorTrainer(progress=False)


def validate_predictions(q, outcomes, **keywords):
    """Return the validation of the predictions `q`."""
    data = ocx.CommittorData(q, outcomes, **keywords)
    return ocx.Validation.from_outputs(data, np.arange(len(q)), q[:, None])


@pytest.fixture(scope="module")
def incomplete_coordinate():
    """The q of a coordinate that omits one variable, and the true committor."""
    q, omitted = draw_points(6000, 2).T
    return 0.8 * q, special.expit(2 * (q + 0.7 * omitted))


def test_validation_loss_matches_scikit_learn(incomplete_coordinate):
    q, exact = incomplete_coordinate
    outcomes = draw_counts(exact, 1)
    validation = validate_predictions(q, outcomes)
    assert validation.loss.value == pytest.approx(log_loss(outcomes[:, 1], special.expit(2 * q)))
    assert validation.constant_loss == pytest.approx(stats.entropy(outcomes.sum(axis=0)))
    assert (validation.error, validation.noise_floor, validation.histogram) == (None, None, None)
    assert "sharpness is untested" in validation.verdict
    assert "The grade needs two independent shots" in validation.verdict


@pytest.mark.parametrize("paired", [False, True])
def test_validation_error_and_noise_floor_match_exact_values(incomplete_coordinate, paired):
    q, exact = incomplete_coordinate
    outcomes, pairs = (
        draw_anticorrelated_pairs(exact, 2) if paired else (draw_counts(exact, 4), None)
    )
    validation = validate_predictions(q, outcomes, pairs=pairs)
    true_error = np.sqrt(np.mean((special.expit(2 * q) - exact) ** 2))
    assert validation.error.value == pytest.approx(true_error, abs=3 * validation.error.error)
    assert validation.error.error < 0.01
    assert validation.noise_floor == pytest.approx(
        stats.entropy([exact, 1 - exact]).mean(), abs=0.02
    )
    assert validation.grade == "poor"


def test_validation_error_is_none_for_one_pair_per_configuration(incomplete_coordinate):
    q, exact = incomplete_coordinate
    outcomes, pairs = draw_anticorrelated_pairs(exact, 1)
    assert validate_predictions(q, outcomes, pairs=pairs).error is None


def test_loss_error_is_unchanged_by_duplicates_within_blocks(incomplete_coordinate):
    q, outcomes = incomplete_coordinate[0][:300], draw_counts(incomplete_coordinate[1][:300], 1)
    copies = np.repeat(np.arange(300), 10)
    repeated = validate_predictions(q[copies], outcomes[copies], blocks=copies)
    assert repeated.loss.error == pytest.approx(validate_predictions(q, outcomes).loss.error)


def test_calibration_error_detects_overconfidence():
    q = draw_points(4000, 1)[:, 0]
    outcomes = draw_counts(special.expit(2 * q), 1)
    assert validate_predictions(q, outcomes).calibration_error < 0.02
    assert validate_predictions(3 * q, outcomes).calibration_error > 0.1


def test_ideal_histogram_matches_binomial():
    q = np.zeros(2000)
    test = validate_predictions(q, draw_counts(q + 0.5, 10)).histogram
    np.testing.assert_allclose(test.table["ideal"], stats.binom.pmf(range(11), 10, 0.5), atol=1e-9)
    np.testing.assert_allclose(test.table["observed"], test.table["ideal"], atol=0.03)
    assert test.sharp


def test_ideal_histogram_is_narrower_for_pairs():
    q = np.zeros(2000)
    outcomes, pairs = draw_anticorrelated_pairs(q + 0.5, 10)
    test = validate_predictions(q, outcomes, pairs=pairs).histogram
    assert test.width == pytest.approx(test.ideal_width, rel=0.05)
    assert test.width < 0.06
    np.testing.assert_allclose(test.table["observed"], test.table["ideal"], atol=0.03)


def test_histogram_is_broad_for_incomplete_coordinate(incomplete_coordinate):
    q, exact = incomplete_coordinate
    test = validate_predictions(q, draw_counts(exact, 30)).histogram
    true_deviation = np.std((exact - special.expit(2 * q))[np.abs(q) < 0.2])
    assert test.deviation == pytest.approx(true_deviation, abs=0.01)
    assert not test.sharp


@pytest.mark.parametrize("seed", range(4))
def test_has_signal_is_false_for_noise(seed):
    validation = fit_model(draw_shots(lambda x: 0 * x[:, 0], 300, 2, 60, seed)).validation
    assert not validation.has_signal
    assert validation.verdict.startswith("No signal")


def test_blocks_prevent_leakage_between_duplicates():
    copies = np.repeat(np.arange(40), 15)
    x, outcomes = draw_points(40, 30)[copies], draw_counts(np.full(40, 0.5), 1)[copies]
    assert fit_model(ocx.CommittorData(x, outcomes, blocks=np.arange(600))).validation.has_signal
    assert not fit_model(ocx.CommittorData(x, outcomes)).validation.has_signal
    assert not fit_model(ocx.CommittorData(x, outcomes, blocks=copies)).validation.has_signal


def test_validation_loss_matches_loss_on_new_shots(curved_model):
    new_validation = curved_model.validate(draw_shots(compute_nonlinear_q, 4000, 10, seed=5))
    reported = curved_model.validation
    assert reported.loss.value == pytest.approx(
        new_validation.loss.value, abs=3 * reported.loss.error
    )
    assert reported.grade == "good"


def test_model_validate_uses_held_out_predictions_for_shuffled_rows(curved_data, curved_model):
    order = np.random.default_rng(0).permutation(1000)
    shuffled = ocx.CommittorData(curved_data.x[order].astype("f4"), curved_data.counts[order])
    np.testing.assert_array_equal(
        curved_model.validate(shuffled).q, curved_model.validation.q[order]
    )
    with pytest.raises(ValueError, match="trained on all of these shots"):
        fit_model(shuffled, "linear", validate=False).validate(shuffled)


@pytest.fixture(scope="module")
def comparison(curved_data, curved_model):
    exact = 7 + np.exp(compute_nonlinear_q(curved_data.x) / 3)
    coordinates = {"model": curved_model, "exact": exact, "x0": "x0", "$x3$": "x3"}
    return ocx.validate(curved_data, coordinates, progress=False)


def test_validate_ranks_cvs_and_model(comparison):
    table = comparison.table
    assert set(table.index[:2]) == {"model", "exact"}
    assert table["grade"].tolist() == ["good", "good", "poor", "no signal"]
    assert (
        comparison.compute_loss_difference("x0").value
        > 10 * comparison.compute_loss_difference("x0").error
    )
    assert "$x3$ carries no signal" in comparison.verdict


def test_validate_accepts_ops_cv_and_collected_shots(toy):
    frames = toy.build_snapshots(toy.sample_transition_points(60, 0))
    collector = ocx.CommittorCollector(toy.engine, toy.states, seed=0, progress=False)
    comparison = ocx.validate(collector.run(frames, 3), toy.states[0].collectivevariable)
    assert comparison["u"].has_signal


@pytest.mark.parametrize(
    ("data", "needs"),
    [
        (draw_shots(compute_nonlinear_q, 200, 1), "shots"),
        (draw_shots(compute_linear_q, 400, 20).select(["x0"]), "features"),
        (draw_shots(compute_linear_q, 400, 100), "nothing"),
        (draw_shots(compute_linear_q, 200, 1).select(["x3"]), "either"),
    ],
)
def test_learning_curve_identifies_limiting_factor(data, needs):
    curve = ocx.learning_curve(data, QUIET_TRAINER)
    assert curve.needs == needs
    assert curve.table.index[-1] == round(0.75 * data.n_shots)
    assert curve.advice in repr(curve)


def test_plots_show_validation_values(comparison):
    validation, curve = (
        comparison["model"],
        ocx.learning_curve(draw_shots(compute_linear_q, 100), QUIET_TRAINER),
    )
    bars = ocx.plot_histogram_test(validation).patches
    assert [bar.get_height() for bar in bars] == validation.histogram.table["observed"].tolist()
    for ax, values in [
        (ocx.plot_sigmoid(validation), validation.profile["observed"]),
        (ocx.plot_calibration(validation), validation.calibration["observed"]),
        (ocx.plot_learning_curve(curve), curve.table["loss"]),
    ]:
        assert list(ax.containers[-1].lines[0].get_ydata()) == values.tolist()
    assert ocx.plot_comparison(comparison).get_yticklabels()[-1].get_text() == r"\$x3\$"
    plt.close("all")
