"""Rankings, regions, paths, planes, relevance, reliability, selection and faithfulness."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from scipy.stats import norm, sem, t
from torch import nn

import ops_committor_xai as ocx
from ops_committor_xai.explain.attributor import METHODS
from ops_committor_xai.explain.correlation_clusters import cluster_correlated_families
from ops_committor_xai.explain.selection import find_outliers
from ops_committor_xai.models.committor.likelihood import compute_row_losses
from ops_committor_xai.models.networks import Sum, build_linear_layer
from tests.explain.planted import (
    FunctionModule,
    PlantedModel,
    build_random_network,
    create_explainer,
    sample_normal,
    sample_shots,
)


def build_linear_model(*weights):
    return build_linear_layer(np.array([weights]), [0])


@pytest.mark.parametrize("method", METHODS)
def test_ranking_clusters_correlated_features(correlated_explainer, method):
    ranking = correlated_explainer.ranking(method)
    assert {ranking.index[0], *ranking["stand_ins"].iloc[0]} == {"a", "a copy"}
    assert list(ranking.index[1:3]) == ["b", "c"]
    assert len(ranking) == 11
    assert ranking["share"].iloc[3:].sum() < 0.1


def test_ranking_sums_attributions_of_duplicate_features():
    x = sample_normal(300, 3)
    x[:, 1] = x[:, 0]
    explainer = create_explainer(build_linear_model(0.7, 0.8, 1), 3, x)
    assert explainer.ranking(by="group").index[0] == "x2"
    assert explainer.ranking()["groups"].iloc[0] == ("x1", "x0")


def test_clustering_joins_monotonic_functions_and_shifted_angles_but_not_chains():
    a, b, angle = sample_normal(2000, 3).T
    chain = [
        np.cos(rotation) * b + np.sin(rotation) * sample_normal(2000, 1, 1)[:, 0]
        for rotation in (0.25, 0.51)
    ]
    sines_and_cosines = [f(angle + shift) for shift in (0, 2.1) for f in (np.sin, np.cos)]
    z = np.column_stack([a, np.exp(-3 * a), b, *chain, *sines_and_cosines, 0 * a, 0 * a])
    columns = [ocx.Column(f"c{i}", group) for i, group in enumerate("abcdeffgghi")]
    clusters = cluster_correlated_families(z, columns, 0.95)
    assert [clusters.names[i] for i in clusters.index] == list("aacceffffhi")


def test_ranking_sample_error_counts_blocks():
    x = sample_normal(30, 2)
    explainer = create_explainer(
        build_linear_model(2, 1), 2, np.repeat(x, 10, axis=0), blocks=np.repeat(range(30), 10)
    )
    sizes = 2 * np.abs(x[:, 0] - explainer.background[:, 0].mean())
    leading = explainer.ranking().iloc[0]
    assert leading["importance"] == pytest.approx(sizes.mean(), rel=1e-5)
    # Thirty blocks leave their variance and their serial correlation uncertain.
    assert sem(sizes) < leading["error"] < 1.4 * sem(sizes)


def test_ranking_ensemble_error_equals_member_spread():
    model = PlantedModel(
        build_linear_model(2, 1), 2, members=[build_linear_model(weight, 1) for weight in (1, 2, 3)]
    )
    ranking = ocx.Explainer(model, sample_normal(30, 2)).ranking()
    expected = np.std([1, 2, 3]) / 2 * t.ppf(0.975, 3) / norm.ppf(0.975)
    np.testing.assert_allclose(
        ranking["ensemble_error"] / ranking["importance"], [expected, 0], atol=1e-5
    )


def test_ranking_warns_for_model_without_signal():
    data = sample_shots(sample_normal(200, 3), np.zeros(200), 1)
    with pytest.warns(ocx.CommittorWarning):
        model = ocx.CommittorTrainer(preset="linear", progress=False).fit(data)
        explainer = ocx.Explainer(model, data)
        with pytest.warns(ocx.CommittorWarning, match="its ranking is noise"):
            explainer.ranking()
        explainer.ranking()


def test_by_region_detects_feature_active_only_at_barrier():
    network = FunctionModule(lambda a, b: a + b * torch.exp(-(a**2)))
    regions = create_explainer(network, 2, sample_normal(2000, 2) * [2, 0.5]).by_region("saliency")
    assert list(regions.index.unique("region")) == ["near A", "barrier", "near B"]
    fractions = regions["share"].xs("x1", level="feature")
    assert fractions["barrier"] > 0.4 > 0.1 > fractions[["near A", "near B"]].max()


def test_along_path_matches_linear_contributions():
    explainer = create_explainer(build_linear_model(1, 3), 2, background=np.zeros((1, 2)))
    profile = explainer.along_path([[-1, -1], [0, -1], [1, -1], [1, 0], [1, 1]])
    assert profile.contributions.to_dict("list") == {
        "x1": [-3, -3, -3, 0, 3],
        "x0": [-1, 0, 1, 1, 1],
    }
    assert list(profile.output) == [-4, -3, -2, 1, 4]


def test_plane_contour_follows_curved_separatrix():
    x = sample_normal(2000, 3)
    network = FunctionModule(lambda a, b, c: a - 0.4 * b**2 + 0.1 * c)
    plane = create_explainer(network, 3, sample_shots(x, x[:, 0])).plane()
    assert list(plane.points) == ["x0", "x1"]
    assert plane.observed
    for b, row in zip(plane.grid[1], plane.log_odds, strict=True):
        if abs(b) < 1.5:
            is_finite = np.isfinite(row)
            assert np.interp(0, row[is_finite], plane.grid[0][is_finite]) == pytest.approx(
                0.4 * b**2, abs=0.07
            )


def test_plane_unwraps_angle_near_pi():
    angle = np.pi + 0.3 * sample_normal(200, 1)[:, 0]
    columns = [ocx.Column(f, "psi", atoms=range(4), kind=f"{f}_dihedral") for f in ("sin", "cos")]
    model = PlantedModel(build_linear_model(3, 0), columns)
    model.background = np.column_stack([np.sin(angle), np.cos(angle)])
    plotted = ocx.Explainer(model).plane().points["psi (rad)"]
    assert np.ptp(plotted - angle) < 1e-9


def test_relevance_equals_normalized_loss_increase():
    x = sample_normal(4000, 3)
    data = sample_shots(x, x @ [1, 0.5, 0])
    table = create_explainer(build_linear_model(1, 0.5, 0), 3, data).relevance()

    def compute_loss(x):
        p = expit(2 * x @ [1, 0.5, 0])
        return compute_row_losses(data.counts, np.column_stack([1 - p, p])).sum() / data.n_shots

    increases = [
        compute_loss(np.where(np.arange(3) == i, np.roll(x, 1, axis=0), x)) - compute_loss(x)
        for i in range(3)
    ]
    np.testing.assert_allclose(table["relevance"], np.divide(increases, increases[0]), atol=0.03)
    assert table["loss"]["x2"] == pytest.approx(compute_loss(x))
    assert table["relevance"]["x2"] == 0


def test_combined_relevance_removes_least_relevant_first():
    weights = np.r_[0.7 ** np.arange(10), np.zeros(20)]
    explainer = create_explainer(build_linear_model(*weights), 30, sample_normal(1500, 30))
    optimized, exhaustive = (
        explainer.combined_relevance(exhaustive=flag) for flag in (False, True)
    )
    assert list(optimized.index[:6]) == [f"x{i}" for i in range(6)]
    assert list(optimized["n_intact"]) == list(range(30))
    assert optimized["relevance"].iloc[0] == 1
    assert not optimized["relevance"].iloc[10:].any()
    np.testing.assert_allclose(optimized["relevance"], exhaustive["relevance"], atol=1e-3)


@pytest.mark.parametrize("method", ["relevance", "combined_relevance"])
def test_relevance_incremental_update_matches_full_evaluation(method):
    network = Sum(
        build_linear_model(*0.8 ** np.arange(20)), build_random_network([20, 8, 1], used_count=5)
    )
    wrapped = nn.Sequential(nn.Identity(), network)
    optimized, reference = (
        getattr(create_explainer(model, 20, sample_normal(500, 20)), method)()
        for model in (network, wrapped)
    )
    assert list(optimized.index) == list(reference.index)
    np.testing.assert_allclose(optimized, reference, atol=1e-5)


def test_reliability_matches_closed_form_for_linear_model():
    network, x = build_linear_model(*np.ones(100)), sample_normal(60, 100)
    table = create_explainer(network, 100, x, background=sample_normal(50, 100, 1)).reliability()
    assert table.loc["saliency", ["robustness", "stability"]].tolist() == pytest.approx([1, 1])
    np.testing.assert_allclose(table["robustness"][:3], 1 / np.sqrt(1 + 0.5**2), atol=0.015)
    # Resampling a background of 50 rows shifts its mean by a variance of 1/50.
    np.testing.assert_allclose(table["stability"][:3], 1 / np.sqrt(1 + 1 / 50), atol=0.004)


def test_reliability_is_stable_with_default_background():
    explainer = create_explainer(build_linear_model(2, 1, *[0] * 30), 32, sample_normal(60, 32))
    assert explainer.reliability()["stability"].min() > 0.995


def test_find_outliers_flags_both_tails():
    means = np.array([-7.0, -4.4, -1, -1, 0, 1, 1, 3.9, 4.1])
    assert list(means[find_outliers(means)]) == [-7, -4.4, 4.1]


def test_consensus_of_methods_selects_planted_features():
    weights = np.r_[2, -1.5, 1.5, 0.05 * np.ones(17)]
    consensus = create_explainer(
        build_linear_model(*weights), 20, sample_normal(300, 20)
    ).consensus()
    assert set(consensus.common) == {"x0", "x1", "x2"}
    assert list(consensus.sets) == list(METHODS)


def test_consensus_of_models_matches_correlated_features():
    x = sample_normal(300, 12)
    x[:, 1] = x[:, 0]
    explainers = {
        "first": create_explainer(build_linear_model(2, 0, 2, *[0] * 9), 12, x),
        "second": create_explainer(build_linear_model(0, 2, 0, 2, *[0] * 8), 12, x),
    }
    assert ocx.consensus(explainers, by="group").common == ()
    by_cluster = ocx.consensus(explainers)
    assert by_cluster.common == ("x0",)
    assert by_cluster.overlap.loc["first", "second"] == pytest.approx(1 / 3)


def test_faithfulness_keeps_gain_with_planted_features(correlated_explainer):
    result = correlated_explainer.faithfulness(sizes=[1, 3])
    assert list(result.table.index) == [1, 3, 11]
    assert 0.4 < result.table["kept"][1] < 0.8
    assert result.table["kept"][3] == pytest.approx(1, abs=0.02)
    assert result.find_sufficient_size() == 3


def test_faithfulness_shows_no_gain_for_noise_features():
    data = sample_shots(sample_normal(150, 150), np.zeros(150), 1)
    model = ocx.CommittorTrainer(preset="linear", progress=False).fit(data, validate=False)
    table = ocx.Explainer(model, data, progress=False).faithfulness(sizes=[8]).table
    assert table["loss"][8] > np.log(2) - 0.02
