import numpy as np
import optuna
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.models.committor.search_spaces import SEARCHES
from tests.models.committor.planted import compute_linear_q, compute_rms_error, draw_shots

DATA = draw_shots(compute_linear_q, 150, 10)


def create_tuner(search="magnesium", widest=32, **options):
    return ocx.CommittorTuner(search=search, widest=widest, progress=False, **options)


def test_search_spaces_match_publications():
    def draw_presets(name):
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
        return [
            SEARCHES[name].suggest_preset(study.ask(), SEARCHES[name].max_width) for _ in range(150)
        ]

    review, magnesium = draw_presets("review"), draw_presets("magnesium")
    assert {len(preset.hidden) for preset in review} == {2, 3, 4, 5}
    assert {w for preset in review for w in preset.hidden} == set(range(100, 5001, 100))
    assert sorted({l2 for p in review for l2 in p.l2}) == pytest.approx(np.logspace(-4, -1, 20))
    assert {len(preset.hidden) for preset in magnesium} == {1, 2, 3, 4, 5, 6}
    assert {preset.activation for preset in magnesium} == {"relu", "selu"}
    assert all(np.count_nonzero(p.dropout) <= 1 and max(p.dropout) <= 0.4 for p in magnesium)


def test_tuner_resumes_prunes_and_finds_accurate_network(tmp_path):
    search = create_tuner(path=tmp_path / "trials.log")
    first = search.run(DATA, n_trials=3)
    with search._create_worker(DATA, tmp_path / "trials.log").open_study() as study:
        study.ask()  # Leaves a running trial, as a killed process does.
    second = search.run(DATA, n_trials=12)
    assert len(second.trials) == second.trials["learning_rate"].nunique() == 12
    assert second.trials.loc[first.trials.index, "loss"].equals(first.trials["loss"])
    assert second.trials["pruned"].any()
    assert compute_rms_error(second.model, compute_linear_q) < 0.12
    with pytest.raises(ValueError, match="other shots"):
        search.run(DATA[:100])


def test_tuner_excludes_test_rows_from_search(tmp_path):
    search = create_tuner("review", 100)
    test_rows = search.run(DATA, n_trials=1).model.validation.rows
    changed = ocx.CommittorData(DATA.x, DATA.counts.copy())
    changed.counts[test_rows] = changed.counts[test_rows, ::-1]
    original_worker, changed_worker = (
        search._create_worker(d, tmp_path / name) for d, name in ((DATA, "a"), (changed, "b"))
    )
    assert len(test_rows) == 60
    np.testing.assert_array_equal(original_worker.training[1], changed_worker.training[1])
    np.testing.assert_array_equal(original_worker.ranking[1], changed_worker.ranking[1])


def test_tuner_returns_model_after_timeout():
    result = create_tuner().run(DATA, n_trials=1000, timeout=0)
    assert len(result.trials) == 1
    assert result.model.validation is not None


def test_tuner_workers_run_distinct_trials_of_one_study():
    trials = create_tuner(workers=2).run(DATA, n_trials=3).trials
    assert 3 <= len(trials) == trials["learning_rate"].nunique() <= 4


def test_tuner_does_not_overwrite_unrelated_file(tmp_path):
    (tmp_path / "notes").write_text("weeks of work")
    with pytest.raises(ValueError, match="not the journal"):
        create_tuner(path=tmp_path / "notes").run(DATA)
    assert (tmp_path / "notes").read_text() == "weeks of work"
