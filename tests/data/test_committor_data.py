"""Shots, CommittorData and volumes, against plain sums and stock OPS."""

import numpy as np
import openpathsampling as paths
import pandas as pd
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.cvs.volumes import compute_membership, compute_state_key
from ops_committor_xai.data.committor_data import Pairing
from ops_committor_xai.data.state_samples import StateSamples
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.sources import load_data


def make_shots(xs, outcomes, names=("A", "B"), **columns):
    points, configuration = np.unique(xs, return_inverse=True)
    frames = Frames(points.reshape(-1, 1, 1))
    return ocx.Shots.from_outcomes(frames, names, configuration, outcomes, **columns)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0.0, np.nan]], [[1, 0]], ["a", "b"]), "'b' are NaN.*row 0"),
        (([[0.0]], [1]), r"counts has shape \(1,\)"),
        (([[0.0]], [[1, -1]]), "zero or more"),
        (([[0.0, 1.0]], [[1, 0]], ["a"]), "2 columns, but there are 1 names"),
        (([[0.0, 1.0]], [[1, 0]], ["a", "a"]), "Several features are named 'a'"),
        (([["text"]], [[1, 0]]), "only numbers"),
        (([[0.0]], [[1, 0]], None, [1, 2]), "blocks has shape"),
    ],
)
def test_committor_data_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        ocx.CommittorData(*arguments)


def test_load_data_matches_columns_and_states_by_name():
    first = ocx.CommittorData(pd.DataFrame({"a": [1.0], "b": [2.0]}), [[3, 4]], blocks=["p"])
    second = ocx.CommittorData([[20.0, 10.0]], [[40, 30]], ["b", "a"], ["p"], state_names="BA")
    combined = load_data([first, second])
    assert combined.to_frame().values.tolist() == [[1, 2, 3, 4], [10, 20, 30, 40]]
    assert combined.blocks[0] != combined.blocks[1]
    assert load_data(combined, features=["b"], states=["B", "A"])[1].to_frame().values.tolist() == [
        [20, 40, 30]
    ]
    with pytest.raises(ValueError, match="Only some of the sources have the columns 'b'"):
        load_data([first, second.select(["a"])])


def test_merge_pools_equal_configurations_and_matches_states():
    first = make_shots(
        [0, 0, 1], [0, 1, -1], pair=[5, 5, -1], direction=[1, -1, 1], state_keys="lr"
    )
    second = make_shots([1, 2], [0, -2], names=("right", "left"), state_keys="rl")
    merged = first + second
    assert merged.state_names == ("A", "B")
    assert merged.counts.tolist() == [[1, 1], [0, 1], [0, 0]]
    assert merged.uncommitted.tolist() == [0, 1, 1]
    assert merged.featurize().pairs.sum(axis=(1, 2)).tolist() == [1, 0, 0]


def test_blocks_join_paths_that_share_a_configuration():
    shots = make_shots([0, 1, 1, 2, 3], [0] * 5, source_path=[7, 7, 8, 8, 9])
    assert (shots.blocks == shots.blocks[0]).tolist() == [True, True, True, False]


def test_merge_rejects_different_topologies():
    other = ocx.Shots.from_outcomes(Frames(np.zeros((1, 2, 3))), "AB", [0], [1])
    with pytest.raises(ValueError, match="topologies do not match"):
        make_shots([0], [0]) + other


def make_random_volume(generator, cvs, depth):
    if depth == 0:
        cv, (low, high) = cvs[generator.integers(2)], generator.uniform(-3, 3, 2)
        if generator.random() < 0.5:
            return paths.PeriodicCVDefinedVolume(cv, low, high, -np.pi, np.pi)
        return paths.CVDefinedVolume(cv, min(low, high), max(low, high))
    a, b = (make_random_volume(generator, cvs, depth - 1) for _ in range(2))
    return [lambda: a | b, lambda: a & b, lambda: a - b, lambda: a ^ b, lambda: ~a][
        generator.integers(5)
    ]()


def test_compute_membership_matches_ops_volumes():
    generator = np.random.default_rng(0)
    snapshots = Frames(generator.uniform(-8, 8, (100, 1, 2))).to_snapshots()
    cvs = [paths.FunctionCV(name, lambda s, k: s.xyz[0][k], k=k) for k, name in enumerate("xy")]
    for _ in range(100):
        volume = make_random_volume(generator, cvs, generator.integers(3))
        membership = compute_membership(
            volume, lambda cv: cv(snapshots), lambda v: [*map(v, snapshots)]
        )
        assert membership.tolist() == [volume(snapshot) for snapshot in snapshots]


def test_compute_state_key_ignores_union_order_but_not_keywords():
    x, y, z = (paths.FunctionCV("c", lambda s, k: s.xyz[0][k], k=k) for k in range(3))
    a, b, c = (paths.CVDefinedVolume(cv, 0, 1) for cv in (x, y, z))
    assert compute_state_key(paths.UnionVolume(a, b)) == compute_state_key(paths.UnionVolume(b, a))
    assert compute_state_key(b) != compute_state_key(c)


def test_pairs_flag_matches_outcomes_of_single_pairs():
    counts = [[2, 0, 0], [1, 0, 1], [3, 1, 0], [0, 1, 0]]
    data = ocx.CommittorData(np.arange(4), counts, pairs=True)
    assert np.argwhere(data.pairs).tolist() == [[0, 0, 0], [1, 0, 2]]
    assert data.pairing.tolist() == [Pairing.KNOWN, Pairing.KNOWN, Pairing.UNMATCHED, Pairing.KNOWN]
    undeclared = ocx.CommittorData(np.arange(4), counts)
    combined = ocx.CommittorData.concatenate([data, undeclared])[[0, 4]]
    assert combined.pairing.tolist() == [Pairing.KNOWN, Pairing.UNDECLARED]
    with pytest.raises(ValueError, match="must also be in counts"):
        ocx.CommittorData([0.0], [[2, 0]], pairs=[[[0, 1], [0, 0]]])


def test_state_samples_follow_columns_and_state_order():
    samples = StateSamples([[1, 2], [3, 4], [5, 6]], [0, 1, 2])
    data = ocx.CommittorData([[0, 0]], [[1, 2, 3]], ["a", "b"], state_samples=samples)
    result = data.select(["b"]).with_state_order("CAB")[0].state_samples
    assert result.x.tolist() == [[2], [4], [6]]
    assert ["CAB"[label] for label in result.labels] == ["A", "B", "C"]
