"""Descriptors as OPS CVs: evaluation, use in volumes, and storage."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpathsampling as paths
import pytest
from numpy.testing import assert_allclose
from openmm import app

import ops_committor_xai as ocx
from benchmarks.reference.solutions import build_solution
from ops_committor_xai.utils.exceptions import CorruptFileError

VERSION_1_PATH = Path(__file__).with_name("features_v1.json")

_SAVE_SIMSTORE_SCRIPT = """
import pickle, sys
import openpathsampling as paths
from openpathsampling.experimental.storage import Storage, monkey_patch_all
paths = monkey_patch_all(paths)
storage = Storage(sys.argv[1] + "/cvs.db", "w")
with open(sys.argv[1] + "/cvs.pickle", "rb") as file:
    storage.save(pickle.load(file))
storage.close()
"""

_LOAD_SCRIPT = """
import pickle, sys
import numpy as np, openpathsampling as paths, ops_committor_xai
from openpathsampling.experimental.storage import Storage
directory = sys.argv[1]
netcdf = paths.Storage(directory + "/cvs.nc", "r")
trajectory = netcdf.trajectories[0]
results = [{cv.name: (cv.columns, cv(trajectory)) for cv in netcdf.cvs}]
simstore = Storage(directory + "/cvs.db", "r")
cvs = [cv for cv in simstore.simulation_objects if hasattr(cv, "columns")]
results.append({cv.name: (cv.columns, cv(trajectory)) for cv in cvs})
with open(directory + "/results.pickle", "wb") as file:
    pickle.dump((results, netcdf.volumes["near"](trajectory[0])), file)
"""


def build_all_descriptors(frames):
    topology = frames.topology
    topology.create_standard_bonds()
    system = app.ForceField("amber14/tip3p.xml").createSystem(topology.to_openmm())
    return [
        ocx.WaterDensityCV("rho", topology, 0, 1),
        ocx.BridgingWatersCV("N_B", topology, 0, 1),
        ocx.ACSFCV.ion_pair("acsf", topology, 0, 1).take([0, 57, 1216], "acsf"),
        ocx.HydrationDistanceCV("s6", topology, 0, exchanging=20),
        ocx.ExchangeCoordinateCV("lambda", topology, 0, 1),
        ocx.ExchangeAngleCV("alpha", topology, 0, 1),
        ocx.HydrationShellCV("shell", topology, 0, 1, n_waters=1),
        ocx.SolventPotentialsCV("solvent", topology, system, atoms=[0]),
        ocx.ResiduePositionsCV("positions", frames, "resid 2 3"),
        ocx.DihedralsCV("dihedrals", topology, quadruples=[(0, 1, 2, 5)]),
        ocx.DistancesCV("r", topology, [(0, 1)]),
        ocx.AnglesCV("angle", topology, [(0, 2, 1)]),
        ocx.CoordinationCV("n", topology, 0, "element O", 0.32),
        ocx.TableCV("table", frames, np.arange(len(frames))),
    ]


@pytest.fixture(scope="module")
def frames():
    return build_solution("triclinic", side=3)


def test_descriptors_evaluate_as_ops_cvs_and_in_volumes(frames):
    trajectory = paths.Trajectory(frames.to_snapshots())
    for cv in build_all_descriptors(frames):
        table = cv.compute(frames)
        expected = table[:, 0] if len(cv.names) == 1 else table
        assert_allclose(cv(trajectory[1]), expected[1])
        assert_allclose(cv(trajectory), expected)
        assert_allclose(cv(trajectory.reversed), expected[::-1])
        assert_allclose(cv(frames.to_mdtraj()), expected, rtol=1e-3, atol=1e-4)
        scalar = cv.column(0)
        assert type(scalar(trajectory[0])) is float
        volume = paths.CVDefinedVolume(scalar, table[0, 0] - 1e-6, table[0, 0] + 1e-6)
        assert [volume(snapshot) for snapshot in trajectory] == [True, False]


def test_descriptors_load_from_both_storage_formats_in_new_process(frames, tmp_path):
    cvs = [*build_all_descriptors(frames), ocx.ACSFCV.ion_pair("all", frames.topology, 0, 1)]
    trajectory = paths.Trajectory(frames.to_snapshots())
    storage = paths.Storage(str(tmp_path / "cvs.nc"), "w")
    storage.save(trajectory)
    storage.save([cvs[0].with_diskcache(), cvs[2].with_diskcache(), *cvs])
    storage.save(paths.CVDefinedVolume(cvs[10], 0, 0.6).named("near"))
    storage.close()
    (tmp_path / "cvs.pickle").write_bytes(pickle.dumps(cvs))
    for script in (_SAVE_SIMSTORE_SCRIPT, _LOAD_SCRIPT):
        subprocess.run([sys.executable, "-c", script, tmp_path], check=True)

    results, is_near = pickle.loads((tmp_path / "results.pickle").read_bytes())
    assert is_near
    for stored in results:
        for cv in cvs:
            columns, values = stored[cv.name]
            assert columns == cv.columns
            assert_allclose(values, cv(frames), rtol=1e-3, atol=1e-4)


def test_descriptors_load_from_format_version_1():
    stored = json.loads(VERSION_1_PATH.read_text(encoding="utf-8"))
    frames = build_solution("triclinic", side=3)
    frames.xyz[:] = stored["xyz"]
    features = ocx.Features.from_spec(stored["spec"])
    assert_allclose(features.compute(frames), stored["values"], rtol=1e-4, atol=1e-6)


def test_descriptor_rejects_stored_atom_index_out_of_range(frames):
    stored = ocx.DistancesCV("r", frames.topology, [(0, 1)]).to_dict()
    stored["definition"] = stored["definition"].replace('"terms":[[0,1]]', '"terms":[[0,99999]]')
    with pytest.raises(CorruptFileError, match="atoms that its topology lacks"):
        ocx.DistancesCV.from_dict(stored)(frames)
