import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import ops_committor_xai as ocx
from ops_committor_xai.io.sources import resolve_sources
from ops_committor_xai.io.trajectories import Trajectories
from ops_committor_xai.models.classifier.split import split_frames
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.progress import CommittorWarning


def split_array(x, labels, blocks=None, seed=0):
    return split_frames(ocx.read_trajectories(x), pd.Categorical(labels), blocks, seed)


def make_correlated_features(frame_count, seed=0):
    return lfilter(
        [1], [1, -0.97], np.random.default_rng(seed).normal(size=(frame_count, 30)), axis=0
    )


def test_default_split_prevents_leakage_between_neighboring_frames():
    """The labels are independent of the features, but both change slowly."""
    x = make_correlated_features(4000)
    labels = np.random.default_rng(1).integers(2, size=80).repeat(50)
    trainer = ocx.ClassifierTrainer(progress=False)
    assert trainer.fit(x, labels, blocks=np.arange(4000)).evaluation.mcc > 0.6
    with pytest.warns(CommittorWarning, match="not clearly better than chance"):
        assert trainer.fit(x, labels).evaluation.mcc < 0.25


@pytest.mark.parametrize("seed", range(5))
def test_split_frames_keeps_visits_whole_and_leaves_correlation_gap(seed):
    visits = np.random.default_rng(seed).choice(3, 200, p=[0.8, 0.1, 0.1]).repeat(30)
    split = split_array(make_correlated_features(6000, seed), visits, seed=seed)
    assert np.abs(split.training[:, None] - split.held_out).min() > 30
    visit_indices = np.cumsum(np.diff(visits, prepend=0) != 0)
    assert not set(visit_indices[split.training]) & set(visit_indices[split.held_out])
    fractions = np.bincount(visits[split.held_out]) / np.bincount(visits)
    assert np.all((fractions > 0.1) & (fractions < 0.35))


def test_split_frames_keeps_trajectories_and_blocks_whole():
    labels, trajectory = np.arange(1000) % 2, np.arange(1000) // 200
    x = make_correlated_features(1000)
    for split in (split_array(np.split(x, 5), labels), split_array(x, labels, trajectory)):
        assert len(set(trajectory[split.held_out])) == 1
        assert len(split.held_out) + len(split.training) == 1000


def test_split_frames_divides_single_visit_and_adds_note():
    labels = np.repeat([0, 1, 2], [50, 900, 50])
    split = split_array(make_correlated_features(1000), labels)
    assert set(labels[split.held_out]) == set(labels[split.training]) == {0, 1, 2}
    assert "visited too rarely" in split.notes[0]


def test_split_frames_ignores_duplicate_frames_within_file():
    x = np.tile(np.random.default_rng(0).normal(size=(300, 2)), (2, 1))
    data = Trajectories(
        x, np.array([300, 300]), np.array([0, 0]), (), None, tuple(resolve_sources("tps.nc"))
    )
    split = split_frames(data, pd.Categorical(x[:, 0] > 0), None, 0)
    assert max(split.training.max(), split.held_out.max()) < 300


def test_split_frames_reports_class_with_too_few_frames_or_blocks():
    x, labels = make_correlated_features(200), np.repeat(["closed", "open"], [196, 4])
    with pytest.raises(InsufficientDataError, match="'open' has 4"):
        split_array(x, labels)
    with pytest.raises(InsufficientDataError, match="'ajar' has none"):
        split_array(x, pd.Categorical(np.tile(["closed", "open"], 100), ["closed", "ajar", "open"]))
    with pytest.raises(InsufficientDataError, match="'open' lies in only 1 block"):
        split_array(x, np.repeat(["closed", "open"], [180, 20]), np.arange(200) // 20)
    with pytest.raises(InsufficientDataError, match="at least two classes"):
        split_array(x, ["closed"] * 200)
