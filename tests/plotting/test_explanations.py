import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.explain.selection_overlap import Consensus
from ops_committor_xai.models.networks import build_linear_layer
from tests.explain.planted import create_explainer, sample_normal, sample_shots

NAMES = [r"$\notmath$", "_hidden", "c"]


@pytest.fixture(autouse=True)
def _draw_figures():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()


@pytest.fixture(scope="module")
def explainer():
    x = sample_normal(300, 3)
    data = sample_shots(x, x @ [2, 1, 0], names=NAMES)
    model = ocx.CommittorTrainer(preset="linear", progress=False).fit(data, validate=False)
    return ocx.Explainer(model, data, progress=False)


def test_bar_plots_match_table_values(explainer):
    for plot, table, column in [
        (ocx.plot_ranking, explainer.ranking(), "importance"),
        (ocx.plot_relevance, explainer.combined_relevance(), "relevance"),
        (ocx.plot_regions, explainer.by_region(), "importance"),
    ]:
        widths = [bar.get_width() for bar in plot(table).patches]
        assert sorted(widths) == pytest.approx(sorted(table[column]))


def test_plot_plane_draws_contour_at_zero_q(explainer):
    (line,) = ocx.plot_plane(explainer.plane()).collections[1].get_paths()
    assert np.abs(line.vertices @ [2, 1]).max() < 0.2


def test_plot_plane_draws_probability_for_single_feature():
    ax = ocx.plot_plane(create_explainer(build_linear_layer(np.ones((1, 1)), [0]), 1).plane())
    x, p = ax.lines[0].get_data()
    np.testing.assert_allclose(p[abs(x) < 1], (1 + np.tanh(x[abs(x) < 1])) / 2, atol=1e-3)


def test_line_plots_match_results(explainer):
    profile, faithfulness, formulas = (
        explainer.along_path(sample_normal(9, 3)),
        explainer.faithfulness(),
        explainer.distill(3),
    )
    assert len(ocx.plot_path(profile).get_legend().texts) == 4
    for ax, result in [
        (ocx.plot_faithfulness(faithfulness), faithfulness),
        (ocx.plot_trade_off(formulas), formulas),
    ]:
        assert list(ax.lines[0].get_ydata()) == pytest.approx(list(result.table["kept"]))


@pytest.mark.parametrize("n_sets", [1, 2, 3, 4])
def test_plot_consensus_draws_counts_in_matching_intersections(n_sets):
    overlaps = list(itertools.product([False, True], repeat=n_sets))
    features = [
        (f"${count}_{i}", membership)
        for count, membership in enumerate(overlaps)
        for i in range(count)
    ]
    sets = {
        f"set {k}": tuple(name for name, membership in features if membership[k])
        for k in range(n_sets)
    }
    ax = ocx.plot_consensus(Consensus(sets))
    counts = [text for text in ax.texts if text.get_text().isdigit()]
    assert len(counts) == len(overlaps) - 1
    for text in counts:
        point = ax.transData.transform(text.get_position())
        membership = tuple(patch.contains_point(point, radius=0) for patch in ax.patches)
        assert membership == overlaps[int(text.get_text())]


def test_plot_consensus_handles_many_and_empty_sets():
    ax = ocx.plot_consensus(Consensus({name: ("a", name) for name in "vwxyz"}))
    assert len(ax.collections[0].get_offsets()) == 10
    assert "No feature" in ocx.plot_consensus(Consensus({"a": (), "b": ()})).texts[0].get_text()
