import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, xlogy

import ops_committor_xai as ocx
from ops_committor_xai.plotting.classifier import plot_classifier_scores
from ops_committor_xai.plotting.figure_data import tabulate_figure
from ops_committor_xai.plotting.tuning import (
    plot_ranking_spread,
    plot_search_losses,
    plot_search_overfitting,
)


def test_search_plots_show_losses_of_completed_trials():
    pytest.importorskip("optuna")
    generator = np.random.default_rng(0)
    x = generator.normal(size=(200, 2))
    p = expit(2 * x[:, 0])
    b_counts = generator.binomial(21, p)
    data = ocx.CommittorData(x, np.column_stack([21 - b_counts, b_counts]), blocks=range(200))
    tuning = ocx.CommittorTuner(search="magnesium", widest=32, progress=False).run(data, n_trials=1)
    trials = tuning.trials
    entropy = -(xlogy(p, p) + xlogy(1 - p, 1 - p)).mean()
    assert entropy - 0.04 < trials["training_loss"].item() < np.log(2)

    table = tabulate_figure(plot_search_overfitting(tuning).figure).query("kind == 'point'")
    np.testing.assert_array_equal(table[["x", "y"]], trials[["training_loss", "loss"]])
    table = tabulate_figure(plot_search_losses(tuning).figure).query("kind == 'point'")
    expected = [len(trials["hidden"].item()), trials["loss"].item(), 32]
    assert table[["x", "y", "value"]].to_numpy().tolist() == [expected]


def test_plot_ranking_spread_matches_features_by_name():
    first = pd.DataFrame({"importance": {"a": 3.0, "b": 2.0}})
    second = pd.DataFrame({"importance": {"b": 6.0, "a": 1.0}})
    table = tabulate_figure(plot_ranking_spread([first, second]).figure)
    values = table.groupby(["kind", "y_name"])["x"].agg(list)
    assert values["bar"].to_dict() == {"a": [2], "b": [4]}
    assert values["point"].to_dict() == {"a": [3, 1], "b": [2, 6]}
    with pytest.raises(ocx.IncompatibleDataError, match="'b'"):
        plot_ranking_spread([first, first.head(1)])


def test_plot_classifier_scores_shows_each_score_of_each_model():
    index = pd.MultiIndex.from_tuples([("mlp", "weights"), ("forest", "smote")])
    scores = pd.DataFrame({"precision": [0.9, 0.8], "recall": [0.7, 0.6], "f1": [0.5, 0.4]}, index)
    table = tabulate_figure(plot_classifier_scores(scores).figure).set_index(["y_name", "series"])
    assert table.loc["forest, smote"]["x"].to_dict() == {"precision": 0.8, "recall": 0.6, "F1": 0.4}
