import dataclasses

import mdtraj as md
import numpy as np
import pytest
from scipy import special, stats
from scipy.spatial.transform import Rotation
from sklearn import metrics
from sklearn.ensemble import RandomForestClassifier

import ops_committor_xai as ocx
from benchmarks.reference.correlated import draw_autoregressive, draw_switching
from ops_committor_xai.models.classifier import trainer as trainer_module
from ops_committor_xai.models.classifier.balancing import BALANCING_METHODS, balance_classes
from ops_committor_xai.models.classifier.evaluation import Evaluation
from ops_committor_xai.models.classifier.trees import as_forest
from ops_committor_xai.utils.exceptions import CorruptFileError


def make_trainer(**options):
    return ocx.ClassifierTrainer(progress=False, **options)


@pytest.fixture(scope="module")
def blobs():
    """Three overlapping classes. Column 0 marks the second, and column 1 the third."""
    generator = np.random.default_rng(0)
    labels = generator.choice(3, 1200, p=[0.8, 0.1, 0.1])
    x = generator.normal(size=(1200, 6))
    x[:, :2] += 4 * (labels[:, None] == [1, 2])
    return x, labels


def test_classifier_detects_and_explains_planted_motion(classifier, planted, moving):
    assert classifier.evaluation.mcc >= 0.9
    explainer = ocx.Explainer(classifier, planted.trajectory, progress=False)
    names = ocx.residue_table(planted.trajectory.topology).index
    assert set(explainer.ranking(by="group").index[:3]) == set(names[moving])
    assert explainer.reliability(["shap"])[["robustness", "stability"]].to_numpy().min() > 0.9
    assert explainer.shap(planted.trajectory[:2]).shape == (2, 35, 3)


def test_classifier_is_invariant_to_rotation_translation_and_wrapping(classifier, planted):
    original = planted.trajectory
    rotations = Rotation.random(len(original), np.random.default_rng(1)).as_matrix()
    transformed = md.Trajectory(
        (original.xyz @ rotations + [2.0, -7.0, 0.3]) % 6.0, original.topology
    )
    transformed.unitcell_vectors = np.tile(6.0 * np.eye(3), (len(transformed), 1, 1))
    expected = classifier.probabilities(original)
    np.testing.assert_allclose(classifier.probabilities(transformed), expected, atol=1e-3)

    refitted = make_trainer().fit(transformed, planted.labels)
    np.testing.assert_allclose(
        refitted.compute_inputs(transformed), classifier.compute_inputs(original), atol=1e-4
    )
    assert np.mean(refitted.predict(transformed) == classifier.predict(original)) > 0.998
    first, second = (
        ocx.Explainer(model, progress=False).ranking("lrp", by="group")["share"]
        for model in (classifier, refitted)
    )
    assert (first - second).abs().max() < 0.02


def test_to_cv_returns_class_probability(classifier, planted):
    frames = planted.trajectory[:4]
    cv = classifier.to_cv("p_left", column="left")
    np.testing.assert_allclose(cv.compute(frames)[:, 0], classifier.probabilities(frames)[:, 1])


@pytest.mark.parametrize("model", ["mlp", "cnn", "linear", "tree", "forest"])
def test_architecture_supports_fit_save_and_explain(model, blobs, tmp_path):
    x, labels = blobs
    fitted = make_trainer(model=model, epochs=40).fit(x, 10 * labels)
    assert fitted.evaluation.mcc > 0.75
    assert np.mean(fitted.predict(x) == 10 * labels) > 0.9
    fitted.save(tmp_path / "model.ocx")
    loaded = ocx.load_model(tmp_path / "model.ocx")
    np.testing.assert_array_equal(loaded.probabilities(x), fitted.probabilities(x))
    assert repr(loaded) == repr(fitted)
    explainer = ocx.Explainer(loaded, x[:200], labels=10 * labels[:200], progress=False)
    assert explainer.relevance(state="10").index[0] == "x0"
    assert explainer.relevance(state="20").index[0] == "x1"
    if model in ("tree", "forest"):
        assert set(loaded.impurity_importance().index[:2]) == {"x0", "x1"}


def test_fit_learns_feature_interaction():
    x = np.random.default_rng(0).normal(size=(3000, 12))
    assert make_trainer().fit(x, x[:, 0] * x[:, 1] > 0).evaluation.mcc > 0.85


def test_forest_matches_scikit_learn_and_rejects_invalid_arrays(blobs):
    x, labels = blobs
    estimator = RandomForestClassifier(5, max_depth=5, random_state=0).fit(x, labels)
    forest = as_forest(estimator)
    np.testing.assert_allclose(forest(x), estimator.predict_proba(x))
    for invalid_fields in ({"left": 0 * forest.left}, {"feature": forest.feature + 9}):
        with pytest.raises(CorruptFileError, match="damaged"):
            dataclasses.replace(forest, **invalid_fields)


def test_compare_scores_all_balancing_methods_on_same_split(blobs):
    table = make_trainer(epochs=8).compare(*blobs)
    assert table.index.get_level_values("balance").tolist() == list(BALANCING_METHODS)
    assert table["mcc"].min() > 0.3
    assert len({tuple(model.evaluation.rows) for model in table["model"]}) == 1


@pytest.mark.parametrize("method", BALANCING_METHODS[2:])
def test_balance_classes_equalizes_class_counts(method, blobs):
    counts = np.bincount(balance_classes(method, *blobs, list("abc"), 0).codes)
    assert counts.min() > 0.8 * counts.max()


def test_class_weights_match_formula():
    weights = balance_classes(
        "weights", np.zeros((10, 1)), np.repeat([0, 1], [9, 1]), "ab", 0
    ).weights
    np.testing.assert_allclose(weights, [0.1, 0.9])


def test_adasyn_falls_back_to_smote_for_separated_classes(blobs):
    x, labels = blobs
    balanced = balance_classes("adasyn", x + 50 * labels[:, None], labels, list("abc"), 0)
    assert len(set(np.bincount(balanced.codes))) == 1
    assert "SMOTE filled" in balanced.notes[0]


@pytest.mark.filterwarnings("ignore::ops_committor_xai.utils.progress.CommittorWarning")
def test_fit_excludes_held_out_frames_from_scaler_and_resampler(blobs):
    x, labels = blobs
    smote = make_trainer(balance="smote", epochs=2)
    blocks = np.arange(len(x)) // 50
    first = smote.fit(x, labels, blocks)
    corrupted = x.copy()
    corrupted[first.evaluation.rows] = 1e3
    np.testing.assert_array_equal(
        smote.fit(corrupted, labels, blocks).compute_outputs(x), first.compute_outputs(x)
    )


def test_evaluation_matches_scikit_learn():
    generator = np.random.default_rng(0)
    truth = generator.choice(3, 500, p=[0.7, 0.2, 0.1])
    p = generator.dirichlet(np.ones(3), 500) + 0.3 * np.eye(3)[truth]
    p /= p.sum(axis=1, keepdims=True)
    result = Evaluation(list("abc"), np.arange(500), truth, np.arange(500) // 25, p, "blocks")
    predicted = p.argmax(axis=1)
    assert result.mcc == pytest.approx(metrics.matthews_corrcoef(truth, predicted))
    assert 0.02 < result.mcc_error < 0.06
    np.testing.assert_array_equal(result.confusion, metrics.confusion_matrix(truth, predicted))
    for average in ("macro", "weighted"):
        row = result.table.loc[f"{average} average"]
        assert row["f1"] == pytest.approx(metrics.f1_score(truth, predicted, average=average))
        area = metrics.roc_auc_score(truth, p, multi_class="ovr", average=average)
        assert row["roc_auc"] == pytest.approx(area)


def test_trainer_rejects_unknown_settings():
    with pytest.raises(ValueError, match="smoteenn"):
        make_trainer(balance="smotte")
    with pytest.raises(ValueError, match=trainer_module.MODELS[1]):
        make_trainer(model="resnet")


def test_mcc_error_uses_frame_jackknife_for_rare_class_in_one_block():
    truth, predicted = np.zeros((2, 1000), dtype=int)
    truth[:4], predicted[:1] = 1, 1
    rows = np.arange(1000)
    result = Evaluation(["a", "b"], rows, truth, rows // 100, np.eye(2)[predicted], "blocks")
    leave_one_out = [
        metrics.matthews_corrcoef(np.delete(truth, i), np.delete(predicted, i)) for i in range(5)
    ]
    expected_error = np.std(leave_one_out + leave_one_out[-1:] * 995) * np.sqrt(999)
    assert result.mcc_error == pytest.approx(expected_error, rel=1e-3)
    assert result.mcc_error > 0.3


def test_mcc_interval_covers_for_correlated_frames():
    rng, rows, is_covered = np.random.default_rng(0), np.arange(2000), []
    exact = 2 * stats.norm.cdf(1) - 1
    for _ in range(150):
        truth = draw_switching(rng, 2000, 0.5, 40).astype(int)
        predicted = (2 * truth - 1 + draw_autoregressive(rng, 2000, 200) > 0).astype(int)
        result = Evaluation(["a", "b"], rows, truth, rows // 1000, np.eye(2)[predicted], "blocks")
        is_covered.append(abs(result.mcc - exact) < 1.96 * result.mcc_error)
    assert 0.9 <= np.mean(is_covered) < 1


@pytest.mark.parametrize(
    "model, balance, tolerance",
    [("mlp", "weights", 0.01), ("linear", "undersample", 0.01), ("forest", "smote", 0.04)],
)
def test_probabilities_are_calibrated_and_predict_keeps_recall(model, balance, tolerance):
    rng = np.random.default_rng(0)
    labels = (rng.random(16_000) < 0.05).astype(int)
    x = rng.normal(size=(16_000, 2)) + np.outer(labels, [1.5, 0])
    classifier = make_trainer(model=model, balance=balance).fit(x[:6000], labels[:6000])
    x, labels = x[6000:], labels[6000:]
    probabilities = classifier.probabilities(x)[:, 1]
    exact = special.expit(1.5 * x[:, 0] - 1.5**2 / 2 + special.logit(0.05))
    assert probabilities.mean() == pytest.approx(0.05, abs=0.01)
    assert np.abs(probabilities - exact).mean() < tolerance
    assert (
        classifier.predict(x)[labels == 1].mean() > 0.25 + (probabilities[labels == 1] > 0.5).mean()
    )


def test_verdict_is_untested_for_slowly_drifting_noise():
    x = np.random.default_rng(0).normal(size=(600, 60)).cumsum(axis=0)
    evaluation = make_trainer(model="linear").fit(x, np.arange(600) // 300).evaluation
    assert evaluation.mcc > 0.8
    assert "untested" in evaluation.verdict
