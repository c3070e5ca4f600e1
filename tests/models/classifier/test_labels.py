import mdtraj as md
import numpy as np
import openpathsampling as paths
import pytest
from openmm import unit

import ops_committor_xai as ocx
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.models.classifier.labels import read_labels
from ops_committor_xai.utils.exceptions import IncompatibleDataError, InsufficientDataError


def compute_labels(x, labels, **options):
    return ocx.ClassifierTrainer(progress=False).read(x, labels, **options)[1]


@pytest.fixture(scope="module")
def frames(planted):
    return planted.trajectory[:60]


@pytest.fixture(scope="module")
def distance(frames):
    return ocx.DistancesCV("d", frames.topology, [(0, 500)])


def test_thresholds_and_volumes_agree_with_mdtraj(frames, distance):
    values = md.compute_distances(frames, [(0, 500)])[:, 0]
    low, high = map(float, np.quantile(values, [0.3, 0.7]))
    expected = np.select([values <= low, values >= high], ["short", "long"], "other")
    thresholds = ocx.Thresholds(
        distance, [10 * low, 10 * high] * unit.angstrom, ["short", "other", "long"]
    )
    short = paths.CVDefinedVolume(distance, 0, low).named("short")
    long = (~paths.CVDefinedVolume(distance, 0, high)).named("long")
    assert list(compute_labels(frames, thresholds)) == list(expected)
    assert list(compute_labels(frames, [short, long])) == list(expected)
    assert compute_labels(frames, ocx.InVolumes([short, long], rest=None)).isna().sum() == 24
    with pytest.raises(ValueError, match="short and all overlap"):
        compute_labels(frames, [short, paths.FullVolume().named("all")])


def test_thresholds_assigns_edge_values_to_outer_classes():
    position = paths.FunctionCV("x", lambda snapshot: snapshot.xyz[0, 0])
    frames = Frames(np.array([0.85, 0.86, 1.39, 1.4]).reshape(-1, 1, 1))
    assert ocx.Thresholds(position, [0.85, 1.4])(frames).tolist() == [0, 1, 1, 2]


def test_fit_reports_empty_threshold_class(frames, distance):
    with pytest.raises(InsufficientDataError, match="'active' has none"):
        ocx.ClassifierTrainer(progress=False).fit(
            frames, ocx.Thresholds(distance, [99], ["inactive", "active"])
        )


def test_read_accepts_tsdar_model_as_labels(tsdar, walks):
    labels = compute_labels(walks, tsdar)
    assert list(labels.categories) == ["S0", "S1", "S2"]
    np.testing.assert_array_equal(labels.codes, tsdar.predict(walks))


def test_read_aligns_labels_with_trajectories_and_stride():
    x = [np.zeros((4, 1)), np.zeros((3, 1))]
    assert list(compute_labels(x, [list("abcd"), list("efg")], stride=2)) == list("aceg")
    assert compute_labels(x, ["a", None, "b", "a", "a", "b", "b"]).codes.tolist()[:3] == [0, -1, 1]
    with pytest.raises(IncompatibleDataError, match="3 labels for 7 frames"):
        compute_labels(x, [0, 1, 0])


@pytest.mark.parametrize(
    "text",
    [
        "open\nclosed\nopen\n",
        "label\r\nopen\r\nclosed\r\nopen\r\n",
        "\ufeffframe;State\n0;open\n1;closed\n2;open\n",
        "conformation\nopen\nclosed\nopen",
        "State of each frame\n\ntime,label,\nps,-,\n0,open,\n1,closed,\n2,open,\n",
    ],
)
def test_read_labels_parses_format_variants(text, tmp_path):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels.csv") == ["open", "closed", "open"]


def test_read_labels_merges_spelling_variants(tmp_path):
    (tmp_path / "labels.csv").write_text("label\nopen\nOpen\nopen\n1.0\n1\n")
    assert read_labels(tmp_path / "labels.csv") == ["open", "open", "open", "1", "1"]
