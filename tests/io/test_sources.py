"""Every call accepts every source whose content allows it, and rejects the others uniformly."""

import shutil
from pathlib import Path

import mdtraj as md
import numpy as np
import openpathsampling as paths
import pandas as pd
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.data.path_frames import PathFrames
from ops_committor_xai.explain.dataset import ExplanationDataset
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.sources import load_data, resolve_sources
from ops_committor_xai.utils.exceptions import UnsupportedSourceError

FEATURES = ocx.Features([ocx.CoordinatesCV("position", 4)])
FEATURE_SOURCES = ["array", "nested_list", "dataframe", "table", "committor_data"]
FRAME_SOURCES = ["frames", "snapshots", "ops_trajectory", "path_frames", "trajectories", "list"]
SHOT_SOURCES = ["shots", "campaign", "renamed_campaign"]
ALL_SOURCES = [*FEATURE_SOURCES, *FRAME_SOURCES, *SHOT_SOURCES, "paths"]


@pytest.fixture(scope="module")
def sources(toy, tmp_path_factory):
    """The shooting points of one campaign, as every type of source."""
    directory = tmp_path_factory.mktemp("sources")
    campaign = directory / "tps.nc"
    toy.run_tps(campaign, 30, seed=0, progress=False)
    (directory / "tps.storage").symlink_to(campaign)
    shots = ocx.read_shots(campaign, progress=False)
    x = shots.coordinates[:, 0].astype(float)
    table = pd.DataFrame(x, columns=FEATURES.names).iloc[:, ::-1]
    table[["n_A", "n_B"]] = shots.counts
    table.to_csv(directory / "shots.csv", index=False)
    snapshots = toy.build_snapshots(x)
    yield {
        "array": x,
        "nested_list": x.tolist(),
        "dataframe": table,
        "table": directory / "shots.csv",
        "committor_data": ocx.CommittorData(x, shots.counts, FEATURES.names),
        "frames": shots.frames,
        "snapshots": list(snapshots),
        "ops_trajectory": paths.Trajectory(snapshots),
        "path_frames": PathFrames(shots.frames, np.arange(len(x))),
        "trajectories": ocx.read_trajectories(shots.frames, FEATURES, progress=False),
        "list": [shots.frames[:5], list(snapshots)[5:]],
        "shots": shots,
        "campaign": str(campaign),
        "renamed_campaign": directory / "tps.storage",
        "paths": ocx.read_paths(campaign),
    }
    shutil.rmtree(directory)


def assert_unsupported(function, *arguments):
    with pytest.raises(UnsupportedSourceError, match=r"but this call requires .*\. Pass "):
        function(*arguments)


@pytest.mark.parametrize("kind", [*FEATURE_SOURCES, *FRAME_SOURCES, "shots"])
def test_feature_consumers_agree_on_every_source(kind, sources, toy_model):
    source, expected = sources[kind], sources["array"]
    np.testing.assert_allclose(toy_model.q(source), toy_model.q(expected), atol=1e-5)
    data = ocx.read_trajectories(source, FEATURES, progress=False)
    np.testing.assert_allclose(data.x, expected, atol=1e-6)
    dataset = ExplanationDataset.read(toy_model, source, progress=False)
    np.testing.assert_allclose(dataset.x, expected, atol=1e-6)


def test_feature_consumers_read_all_frames_of_paths(sources, toy_model):
    expected = np.concatenate([path.xyz[:, 0] for path in sources["paths"]])
    np.testing.assert_allclose(toy_model.compute_inputs(sources["paths"]), expected, atol=1e-6)
    data = ocx.read_trajectories(sources["paths"], FEATURES, progress=False)
    assert data.lengths.tolist() == sources["paths"].lengths.tolist()
    assert set(map(tuple, data.x)) <= set(map(tuple, toy_model.compute_inputs(sources["campaign"])))


@pytest.mark.parametrize("kind", ALL_SOURCES)
def test_outcome_consumers_require_outcomes(kind, sources):
    source, expected = sources[kind], sources["shots"].counts
    if kind in SHOT_SOURCES:
        np.testing.assert_array_equal(ocx.read_shots(source, progress=False).counts, expected)
    else:
        assert_unsupported(ocx.read_shots, source)
    if kind in [*SHOT_SOURCES, "dataframe", "table", "committor_data"]:
        data = load_data(source, FEATURES, progress=False)
        np.testing.assert_array_equal(data.counts, expected)
        np.testing.assert_allclose(data.x, sources["array"], atol=1e-6)
    else:
        assert_unsupported(load_data, source)


@pytest.mark.parametrize("kind", ALL_SOURCES)
def test_frame_consumers_require_coordinates(kind, sources, toy_model):
    source = sources[kind]
    if kind in FEATURE_SOURCES:
        assert_unsupported(ocx.starting_points, source, 3)
        assert_unsupported(ocx.transition_states, toy_model, source)
        return
    path_frames = Frames.concatenate(sources["paths"])
    shooting_points = sources["shots"].frames
    population = path_frames if "campaign" in kind or kind == "paths" else shooting_points
    sample = ocx.starting_points(source, 3, progress=False).frames.compute_fingerprints()
    assert len(set(sample) & set(population.compute_fingerprints())) == 3

    x = (path_frames if kind == "paths" else shooting_points).xyz[:, 0]
    expected = x[(np.abs(toy_model.q(x)) < 1) & ~toy_model.is_novel(x)]
    ensemble = ocx.transition_states(toy_model, source, width=1)
    np.testing.assert_allclose(ensemble.frames.xyz[:, 0], expected, atol=1e-6)


def test_starting_points_keeps_path_ids_of_path_frames(sources):
    sample = ocx.starting_points(sources["path_frames"], 4, progress=False)
    np.testing.assert_array_equal(sample.frames.xyz, sources["frames"].xyz[sample.source_path])


def test_shot_file_provides_frames():
    path = Path(__file__).with_name("version_1.shots")
    shots = ocx.read_shots(path)
    sample = ocx.starting_points(path, len(shots), progress=False)
    np.testing.assert_array_equal(sample.frames.xyz, shots.coordinates)


@pytest.mark.parametrize("suffix", ["pdb", "xtc", "nc"])
def test_trajectory_file_provides_frames_but_no_outcomes(suffix, alanine, tmp_path):
    alanine.save(str(path := tmp_path / f"run.{suffix}"))
    sample = ocx.starting_points(path, len(alanine), top=alanine.topology, progress=False)
    np.testing.assert_allclose(sample.frames.xyz, md.load(path, top=alanine.topology).xyz)
    assert_unsupported(load_data, path)


def test_read_trajectories_excludes_time_column_of_table(tmp_path):
    (path := tmp_path / "COLVAR").write_text("#! FIELDS time d phi\n0 1.5 2.5\n1 3.5 4.5\n")
    data = ocx.read_trajectories(path)
    assert (data.names, data.x.tolist()) == (["d", "phi"], [[1.5, 2.5], [3.5, 4.5]])


def test_resolve_sources_rejects_invalid_input(tmp_path):
    with pytest.raises(UnsupportedSourceError, match="type dict is not supported"):
        resolve_sources({})
    with pytest.raises(ValueError, match="empty list"):
        resolve_sources([])
    with pytest.raises(FileNotFoundError, match=r"missing\.csv"):
        resolve_sources(tmp_path / "missing.csv")
