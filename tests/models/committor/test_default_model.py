import numpy as np
import pytest
from scipy import optimize, special

import ops_committor_xai as ocx
from ops_committor_xai.models.committor.bayes.curvature import compute_curvature
from ops_committor_xai.models.committor.bayes.parameters import NetworkParameters
from ops_committor_xai.models.committor.bayes.posterior import Posterior, Problem
from tests.models.committor.planted import (
    compute_linear_q,
    compute_nonlinear_q,
    compute_rms_error,
    draw_anticorrelated_pairs,
    draw_counts,
    draw_points,
    draw_shots,
    fit_model,
)


@pytest.mark.parametrize(("n_states", "link"), [(2, "tanh"), (2, "erfc"), (3, "tanh")])
def test_posterior_gradient_and_curvature_match_finite_differences(n_states, link):
    generator, n_outputs = np.random.default_rng(0), n_states - 1
    outer, inner = 0.4 * generator.normal(size=(5, n_outputs)), generator.normal(size=(2, 3))
    parameters = NetworkParameters(
        np.array([0, 2]), np.eye(3, dtype="f4")[1:], outer, inner, np.ones(5), np.ones(3)
    )
    z, pairs = draw_points(3, 50).astype("f4"), np.zeros((50, n_states, n_states))
    problem = Problem(z, generator.uniform(0, 2, (50, n_states)), pairs, link, np.arange(3))

    def compute_log_p(weights):
        outputs = problem.compute_outputs(parameters.with_weights(weights))
        if link == "erfc":
            return np.log(special.erfc(outputs * [1, -1]) / 2).ravel()
        return special.log_softmax(outputs * [-1, 1] if n_outputs == 1 else outputs, axis=1).ravel()

    jacobian = optimize.approx_fprime(parameters.weights, compute_log_p, 2e-3)
    expected = np.exp(compute_log_p(parameters.weights)) * np.repeat(problem.shots, n_states)
    posterior = Posterior(problem, parameters)
    assert posterior.loss == pytest.approx(
        -problem.counts.ravel() @ compute_log_p(parameters.weights), 1e-5
    )
    np.testing.assert_allclose(posterior.gradient, problem.counts.ravel() @ jacobian, 0.01, 0.3)
    np.testing.assert_allclose(
        posterior.curvature.matrix, jacobian.T * expected @ jacobian, 0.02, 0.2
    )


@pytest.mark.parametrize("noise", [0, 0.01])
def test_low_rank_curvature_matches_full_posterior(noise):
    generator = np.random.default_rng(0)
    jacobian = draw_points(600, 30) @ generator.normal(size=(30, 400)) / 5
    jacobian = (jacobian + noise * generator.normal(size=jacobian.shape)).astype("f4")
    variances = np.append([30.0] * 5, np.geomspace(1e-6, 0.02, 595))
    curvature = compute_curvature(jacobian, variances, compress=True)
    assert len(curvature.root) < 60

    exact = jacobian.astype(float) @ jacobian.T + np.diag(1 / variances)
    precision, covariance = curvature.add_diagonal(1 / variances), np.linalg.inv(exact)
    np.testing.assert_allclose(precision.compute_variances(), covariance.diagonal(), rtol=0.02)
    assert precision.compute_log_determinant() == pytest.approx(
        np.linalg.slogdet(exact)[1], abs=0.3
    )
    gradient = jacobian @ generator.normal(size=400)
    deviation = precision.solve(gradient) - covariance @ gradient
    assert deviation @ exact @ deviation < 1e-3 * gradient @ covariance @ gradient
    sample_variance = (precision.draw_samples(2000, generator) @ jacobian[:, :5]).var(axis=0)
    np.testing.assert_allclose(
        sample_variance, np.diag(jacobian.T @ covariance @ jacobian)[:5], rtol=0.12
    )


def test_linear_preset_converges_with_more_inputs_than_rows():
    data = draw_shots(lambda x: x.sum(axis=1) / 5, 100, 1, 300)
    model = fit_model(data, "linear", validate=False)
    (parameters,) = model.parameter_sets
    residual = data.counts @ [-1, 1] - np.tanh(model.q(data))
    score = model.scaler(data.x).T @ residual
    np.testing.assert_allclose(
        parameters.slopes[:, 0] / parameters.outer_variance[1], score, atol=0.1
    )
    assert np.abs(score).max() > 1


def test_default_preset_fits_nonlinear_committor_unlike_linear_preset(curved_data, curved_model):
    assert compute_rms_error(curved_model, compute_nonlinear_q) < 0.03
    assert compute_rms_error(fit_model(curved_data, "linear"), compute_nonlinear_q) > 0.2


def test_default_preset_finds_nonlinearity_among_irrelevant_inputs():
    assert (
        compute_rms_error(
            fit_model(draw_shots(compute_nonlinear_q, 1500, 2, 1002), validate=False),
            compute_nonlinear_q,
        )
        < 0.06
    )


def test_default_preset_finds_interaction_without_linear_effect():
    def compute_product_q(x):
        return x[:, 30] * x[:, 61]

    assert (
        compute_rms_error(
            fit_model(draw_shots(compute_product_q, 2000, 1, 90), validate=False), compute_product_q
        )
        < 0.07
    )


def test_default_preset_finds_nonlinearity_in_rotated_inputs():
    rotation = np.linalg.qr(draw_points(60, 60))[0]

    def compute_rotated_q(x):
        return compute_nonlinear_q(x @ rotation)

    assert (
        compute_rms_error(
            fit_model(draw_shots(compute_rotated_q, 2000, 10, 60), validate=False),
            compute_rotated_q,
        )
        < 0.1
    )


def test_default_preset_ignores_columns_with_rare_outliers():
    data = draw_shots(compute_linear_q, 1000, 2, 60)
    data.x[:, 2:] = np.exp(-30 * np.abs(data.x[:, 2:] - 4))
    loss = fit_model(data).validation.loss.value
    assert loss == pytest.approx(
        fit_model(data.select(["x0", "x1"])).validation.loss.value, abs=0.01
    )


def test_default_preset_beats_linear_on_sparse_q_and_matches_on_dense_q():
    def compute_dense_q(x):
        return x.sum(axis=1) / 8

    for q, max_ratio in ((compute_linear_q, 0.6), (compute_dense_q, 1.15)):
        data = draw_shots(q, 1000, 2, 60)
        assert compute_rms_error(fit_model(data), q) < max_ratio * compute_rms_error(
            fit_model(data, "linear"), q
        )


def test_default_preset_fits_skewed_inputs():
    data, x = draw_shots(compute_nonlinear_q, 1000, 4), draw_points(2000)
    model = fit_model(ocx.CommittorData(np.exp(1.5 * data.x), data.counts))
    assert (
        np.std(model.committor(np.exp(1.5 * x)) - special.expit(2 * compute_nonlinear_q(x))) < 0.05
    )


def test_interval_has_nominal_coverage():
    x, covered = draw_points(1000), []
    exact = special.expit(2 * compute_nonlinear_q(x))
    for seed in range(8):
        model = fit_model(draw_shots(compute_nonlinear_q, 800, 2, seed=seed), validate=False)
        bounds = [model.interval(x, level) for level in (0.5, 0.9)]
        covered.append([np.mean((low < exact) & (exact < high)) for low, high in bounds])
    assert np.mean(covered, axis=0) == pytest.approx([0.5, 0.9], abs=0.1)


def test_interval_includes_unexplained_variance():
    data = draw_shots(compute_linear_q, 600, 30)
    model, exact = fit_model(data.select(["x0"])), special.expit(2 * compute_linear_q(data.x))
    low, high = model.interval(data.x[:, :1], 0.9)
    assert np.mean((low < exact) & (exact < high)) > 0.75


def test_uncertainty_is_lower_for_anticorrelated_pairs():
    x = draw_points(1000)
    totals, pairs = draw_anticorrelated_pairs(special.expit(2 * compute_linear_q(x)), 1)
    paired_model, unpaired_model = (
        fit_model(ocx.CommittorData(x, totals, pairs=pair_counts)) for pair_counts in (pairs, None)
    )
    assert paired_model.uncertainty(x).mean() < 0.9 * unpaired_model.uncertainty(x).mean()
    assert compute_rms_error(paired_model, compute_linear_q) < 0.02


def test_committor_sums_to_one_for_three_states():
    def compute_exact_committor(x):
        return special.softmax(
            np.column_stack([2 * x[:, 0], 2 * x[:, 1], 1 - x[:, 0] ** 2]), axis=1
        )

    x, x_test = draw_points(1000, seed=0), draw_points(500)
    model = fit_model(
        ocx.CommittorData(x, np.random.default_rng(0).multinomial(5, compute_exact_committor(x)))
    )
    p = model.committor(x_test)
    np.testing.assert_allclose(p.sum(axis=1), 1)
    np.testing.assert_allclose(special.expit(2 * model.q(x_test)), p, atol=1e-9)
    assert np.std(p - compute_exact_committor(x_test)) < 0.03
    assert {"committor_C", "low_A", "novel"} < set(model.predict(x_test))


@pytest.mark.parametrize("preset", ["default", "linear"])
def test_fit_tolerates_constant_and_duplicate_columns(preset):
    def pad_columns(x):
        jitter = 1e-9 * draw_points(len(x), 1)
        return np.hstack([x, x[:, :1], x[:, :1], np.full_like(jitter, 7), 300 + jitter])

    data, x = draw_shots(compute_linear_q, 600, 100), draw_points(1000)
    model = fit_model(ocx.CommittorData(pad_columns(data.x), data.counts), preset)
    assert np.std(model.committor(pad_columns(x)) - special.expit(2 * compute_linear_q(x))) < 0.01
    assert model.notes[0].startswith("2 feature(s)") and "constant" in model.notes[0]


@pytest.mark.parametrize("link", ["tanh", "erfc"])
@pytest.mark.parametrize("preset", ["default", "linear"])
def test_fit_gives_finite_correct_predictions_on_separable_data(preset, link):
    x, x_test = draw_points(300, seed=0), draw_points(1000)
    model = fit_model(
        ocx.CommittorData(x, 50 * np.eye(2)[(x[:, 0] > 0).astype(int)]), preset, link=link
    )
    assert np.abs(model.q(x_test)).max() < 300
    assert np.mean((model.q(x_test) > 0) == (x_test[:, 0] > 0)) > 0.97
    assert np.isfinite(model.predict(x_test).to_numpy(float)).all()
    assert model.validation.loss.value < 0.15


@pytest.mark.parametrize("weight", [1.0, 2.5])
def test_fit_accepts_fractional_counts(weight):
    x = draw_points(400, seed=0)
    p = special.expit(2 * compute_linear_q(x))
    assert (
        compute_rms_error(
            fit_model(ocx.CommittorData(x, weight * np.column_stack([1 - p, p]))), compute_linear_q
        )
        < 0.02
    )


def test_fit_predicts_base_rate_for_constant_features():
    model = fit_model(ocx.CommittorData(np.ones((200, 2)), draw_counts(np.full(200, 0.3), 10)))
    assert model.committor([[1.0, 1.0]]) == pytest.approx(0.3, abs=0.03)
    assert not model.validation.has_signal


@pytest.mark.parametrize("seed", range(5))
def test_fit_reports_high_uncertainty_for_twenty_shots(seed):
    model = fit_model(draw_shots(compute_linear_q, 20, 1, 90, seed))
    assert compute_rms_error(model, compute_linear_q) < 0.42
    assert model.uncertainty(draw_points(100, 90)).mean() > 0.1


def test_fit_is_reproducible_for_equal_seeds(curved_data, curved_model):
    assert fit_model(curved_data).to_bytes() == curved_model.to_bytes()
    assert (
        ocx.compare_seeds([fit_model(curved_data, seed=1), curved_model], curved_data).iloc[0, 1]
        > 0.99
    )


def test_is_novel_flags_frames_outside_training_data():
    def draw_ridge_points(n, seed):
        x = draw_points(n, 300, seed)
        x[:, 0] = x[:, 1] + 0.15 * x[:, 0]
        return x

    x, typical = draw_ridge_points(800, 0), draw_ridge_points(500, 1)
    model = fit_model(
        ocx.CommittorData(x, draw_counts(special.expit(10 * (x[:, 0] - x[:, 1])), 10))
    )
    off_ridge, out_of_range = typical.copy(), typical.copy()
    off_ridge[:, :2], out_of_range[:, 200] = (2, -2), 8
    assert model.is_novel(typical).mean() < 0.02
    assert model.is_novel(off_ridge).all()
    assert model.is_novel(out_of_range).all()


@pytest.mark.parametrize("n_inputs", [60, 600])
@pytest.mark.parametrize("seed", range(2))
def test_default_preset_finds_difference_of_collinear_inputs(n_inputs, seed):
    x = draw_points(1500, n_inputs, seed)
    exact = special.expit(2 * x[:, 0])
    x[:, 0] = x[:, 1] + 0.15 * x[:, 0]
    model = fit_model(ocx.CommittorData(x[:1000], draw_counts(exact[:1000], 5)), validate=False)
    assert np.std(model.committor(x[1000:]) - exact[1000:]) < 0.04
