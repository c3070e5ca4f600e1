from uuid import UUID

import mdtraj as md
import numpy as np
import openpathsampling as paths
import pandas as pd
import pytest

import ops_committor_xai as ocx
from benchmarks.reference.correlated import check_mechanism_intervals
from ops_committor_xai.analysis.mechanisms import describe_paths
from ops_committor_xai.frames.frames import as_frames

RANGES = {"low": (-np.pi, -0.7), "high": (-0.7, np.pi)}


@pytest.mark.filterwarnings("ignore:Sampling switched")
def test_sort_mechanisms_matches_loop_over_ops_steps(alanine_campaign):
    system = ocx.alanine_dipeptide()
    options = {"coordinate": system.phi, "frame_time": system.engine.snapshot_timestep}
    result = ocx.sort_mechanisms(alanine_campaign, system.psi, RANGES, **options)

    storage = paths.Storage(str(alanine_campaign), "r")
    phi, psi = storage.cvs["phi"], system.psi
    active_paths = [step.active[0].trajectory for step in storage.steps]
    psi_by_path = {path: psi(path[int(np.abs(phi(path)).argmin())]) for path in set(active_paths)}
    expected = pd.DataFrame(
        {"psi": psi_by_path[path], "time": 0.02 * (len(path) - 1)} for path in active_paths
    )
    storage.close()
    groups = expected.groupby(np.where(expected["psi"] < -0.7, "low", "high"))
    for label, group in groups:
        row = result.table.loc[label]
        assert row["share"] == pytest.approx(len(group) / len(expected))
        assert (row["time"], row["psi"]) == pytest.approx(
            (group["time"].mean(), group["psi"].mean())
        )
        assert row["psi_spread"] == pytest.approx(group["psi"].std(ddof=0), abs=1e-5)
    assert set(np.concatenate([result.ids(label) for label in RANGES])) == set(result.paths["id"])
    timed = describe_paths(alanine_campaign, states=system.states, **options)
    assert np.allclose(timed["time"], result.paths["time"])
    assert ocx.plot_mechanisms(result, "time").get_xlabel() == "transition time"


def make_path_chain(rng, n_paths, switch_probability):
    angle = np.cumsum(rng.random(n_paths) < switch_probability) % 2 + 0.5
    return pd.DataFrame(
        {"campaign": 0, "id": range(n_paths), "weight": 1, "time": 1.0, "angle": angle}
    )


@pytest.mark.filterwarnings("ignore:Sampling switched")
@pytest.mark.parametrize("case", [(1, 600, 60, 0.5), (6, 56, 66, 0.9)])
def test_mechanism_intervals_cover_for_slowly_mixing_chains(case):
    rng = np.random.default_rng(0)
    coverage = np.mean([check_mechanism_intervals(rng, *case) for _ in range(100)], axis=0)
    assert (coverage >= 0.9).all() and coverage.mean() < 0.99


def test_mechanism_fraction_error_is_infinite_without_switches():
    single_mechanism = make_path_chain(np.random.default_rng(0), 100, 0.0)
    with pytest.warns(ocx.CommittorWarning, match="switched mechanism only 0 times"):
        result = ocx.Mechanisms.from_paths(single_mechanism, "angle", {"a": (0, 1), "b": (1, 2)})
    assert result.table.loc["a", "share_error"] == np.inf
    with pytest.raises(ValueError, match="overlaps"):
        ocx.Mechanisms.from_paths(single_mechanism, "angle", {"a": (0, 1), "b": (0, 2)})


@pytest.mark.filterwarnings("ignore:Sampling switched")
@pytest.mark.parametrize("direction", [1, -1])
def test_sort_mechanisms_follows_water_that_enters(direction, tmp_path):
    topology = md.Topology()
    chain = topology.add_chain()
    for name, symbol in [("MG", "Mg"), ("CL", "Cl"), *[("HOH", "O")] * 7]:
        topology.add_atom(
            symbol, md.element.get_by_symbol(symbol), topology.add_residue(name, chain)
        )
    # The ligand leaves along x. One water waits beside it, and another enters from behind.
    angles = np.radians([0, 0, 60, 90, 120, 180, 270, 45, 150])
    radii = np.tile([0, 0, *[0.21] * 5, 0.33, 0], (3, 1))
    radii[:, 1], radii[:, 8] = [0.2, 0.3, 0.4], [0.45, 0.35, 0.21]
    xyz = radii[..., None] * np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
    frames = as_frames(md.Trajectory(xyz[::direction], topology))
    angle = ocx.ExchangeAngleCV("angle", topology, 0, 1)
    assert angle(frames)[1] == pytest.approx(np.radians(45), abs=1e-5)

    engine = paths.engines.openmm.tools.TopologyEngine(paths.engines.MDTrajTopology(topology))
    path = paths.Trajectory(frames.to_snapshots(engine))
    sample = paths.Sample(0, path, paths.LengthEnsemble(3))
    storage = paths.Storage(str(tmp_path / "path.nc"), "w", template=path[0])
    storage.save(sample)
    storage.close()
    table = pd.DataFrame({"id": [0], "weight": [1], "length": [3]})
    campaign = ocx.TransitionPaths(table, tmp_path / "path.nc", [str(UUID(int=path.__uuid__))])
    r = ocx.DistancesCV("r", topology, [(0, 1)])
    ranges = {"direct": (0, 1.5), "indirect": (1.5, 3.2)}
    result = ocx.sort_mechanisms(campaign, angle, ranges, coordinate=r, level=0.3, frame_time=1)
    (tmp_path / "path.nc").unlink()
    assert result.paths.loc[0, "angle"] == pytest.approx(np.radians(150), abs=1e-5)
    assert result.paths.loc[0, "mechanism"] == "indirect"
