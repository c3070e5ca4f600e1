import io

import numpy as np
import openpathsampling as paths
import pytest
from click.testing import CliRunner

from ops_committor_xai import read_shots, starting_points
from ops_committor_xai.cli.main import main
from ops_committor_xai.frames.frames import as_frames
from ops_committor_xai.io.paths import read_paths
from ops_committor_xai.systems.toys import two_wells
from ops_committor_xai.utils.seeding import seed_ops


@pytest.fixture(scope="module")
def one_way(peptide, tmp_path_factory):
    path = tmp_path_factory.mktemp("campaign") / "tps.nc"
    scheme = paths.OneWayShootingMoveScheme(peptide.network, engine=peptide.engine)
    first = paths.Sample(0, peptide.initial_path(3), peptide.network.sampling_ensembles[0])
    storage = paths.Storage(str(path), "w", template=peptide.snapshot)
    sampler = paths.PathSampling(storage, scheme, paths.SampleSet([first]))
    sampler.output_stream, sampler.allow_refresh, sampler.save_frequency = io.StringIO(), False, 99
    with seed_ops(0):
        sampler.run(12)
    storage.close()
    return path


@pytest.fixture(scope="module")
def trajectory_file(peptide, tmp_path_factory):
    """150 frames with φ near 0, which differ by a little noise."""
    path = tmp_path_factory.mktemp("trajectory") / "near barrier.dcd"
    trajectory = as_frames([peptide.snapshot] * 150).to_mdtraj()
    trajectory.xyz += np.random.default_rng(0).normal(0, 0.004, trajectory.xyz.shape)
    trajectory.save(str(path))
    return path


def run_collect_command(*arguments):
    return CliRunner().invoke(main, ["collect", *map(str, arguments), "--no-progress"])


def test_starting_points_window_selects_unique_inner_frames(peptide, one_way):
    with pytest.warns(UserWarning, match="There are only"):
        points = starting_points(one_way, 1000, window=(peptide.phi, -0.3, 0.3))
    expected = {
        key
        for path in read_paths(one_way)
        for key, phi in zip(
            path.compute_fingerprints(), peptide.phi(path.to_snapshots()), strict=True
        )
        if abs(phi) < 0.3
    }
    assert sorted(points.frames.compute_fingerprints()) == sorted(expected)
    assert set(points.source_path) <= set(read_paths(one_way).ids)
    with pytest.raises(ValueError, match="values run from -0"):
        starting_points(one_way, 5, window=(peptide.phi, 20, 30))


def test_starting_points_samples_long_source_uniformly(wells):
    chunks = [wells.build_snapshots([[x, 0] for x in range(i, i + 20)]) for i in range(0, 200, 20)]
    chunks = [as_frames(chunk) for chunk in chunks]
    drawn = np.array([starting_points(chunks, 10, seed=s).frames.xyz[:, 0, 0] for s in range(100)])
    assert (np.diff(drawn) > 0).all()
    assert np.histogram(drawn, bins=4, range=(0, 200))[0] == pytest.approx([250] * 4, abs=50)


def test_collect_command_shoots_from_one_way_campaign_and_resumes(one_way):
    for shots in (1, 3):
        result = run_collect_command(
            one_way, "--frames", 5, "--shots", shots, "--window", "phi", -0.5, 0.5
        )
        assert result.exit_code == 0, result.output
        assert read_shots(one_way.with_suffix(".shots")).counts.sum(axis=1).tolist() == [shots] * 5
    assert "15 from 5 configurations" in result.output
    rejected_result = run_collect_command(one_way, "--frames", 5, "--state", "B", "--state", "A")
    assert rejected_result.exit_code == 1
    assert "other states" in rejected_result.output


def test_collect_command_spends_budget_on_trajectory_file(one_way, trajectory_file, tmp_path):
    options = ["--from", trajectory_file, "--budget", 300, "--seed", 1]
    result = run_collect_command(one_way, *options, "--frames", 150, "--out", tmp_path / "a.shots")
    assert "After 300 shots the budget is spent: held-out error 0." in result.output
    result = run_collect_command(one_way, *options, "--aimless", "--out", tmp_path / "b.shots")
    assert result.exit_code == 0, result.output
    assert read_shots(tmp_path / "b.shots").pairs.sum() == 150


def test_collect_command_rejects_conflicting_options(one_way):
    assert "not both" in run_collect_command(one_way, "--shots", 2, "--budget", 5).output
    assert "needs a budget" in run_collect_command(one_way, "--target-error", 0.1).output


def test_collect_command_requires_trust_for_stored_code(tmp_path):
    two_wells(n_spectators=0).run_tps(tmp_path / "toy.nc", 3, seed=0, progress=False)
    options = [tmp_path / "toy.nc", "--frames", 3, "--window", "u", -0.5, 0.5]
    assert "--trust" in run_collect_command(*options).output
    assert "12 from 3 configurations" in run_collect_command(*options, "--trust").output
