"""Features from package CVs, user-defined CVs, stored CVs and tables."""

import json

import mdtraj as md
import numpy as np
import openpathsampling as paths
import pytest
from numpy.testing import assert_allclose
from openpathsampling.engines.openmm.tools import trajectory_from_mdtraj

import ops_committor_xai as ocx
from ops_committor_xai.cvs.library import LibraryCV, find_library_function
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.units import strip_units


def build_ops_phi(trajectory):
    topology = paths.engines.MDTrajTopology(trajectory.topology)
    return paths.MDTrajFunctionCV("phi", md.compute_dihedrals, topology, indices=[[4, 6, 8, 14]])


def round_trip_json(features, cvs=None):
    return ocx.Features.from_spec(json.loads(json.dumps(features.to_spec())), cvs)


def test_features_concatenate_mixed_cvs_for_every_frames_type(alanine):
    user_cv = paths.FunctionCV("first", lambda snapshot: snapshot.coordinates[0])
    features = ocx.Features(
        [ocx.DihedralsCV("d", alanine.topology), build_ops_phi(alanine), user_cv]
    )
    values = features.compute(alanine)
    assert features.names[90:] == ["phi", "first[0]", "first[1]", "first[2]"]
    assert features.columns[90].family == "phi ALA2"
    assert_allclose(values[:, 90:91], md.compute_phi(alanine)[1], atol=1e-6)
    assert_allclose(values[:, 91:], alanine.xyz[:, 0])
    trajectory = trajectory_from_mdtraj(alanine)
    for frames in (trajectory, list(trajectory)):
        assert_allclose(features.compute(frames), values)
    assert_allclose(features(trajectory[2]), values[2])
    assert features.compute([]).shape == (0, 94)


def test_features_pass_velocities_to_user_cv(alanine):
    trajectory = trajectory_from_mdtraj(alanine, velocities=np.full(alanine.xyz.shape, 2.0))
    speed = paths.FunctionCV("speed", lambda snapshot: snapshot.velocities[0][0])
    assert (ocx.Features([speed]).compute(trajectory) == 2).all()


@pytest.mark.parametrize(
    "function",
    [lambda v: v[0, 0], lambda v: (v**2).sum(), lambda v: v[0, 1] > 0],
    ids=["velocity", "kinetic energy", "sign"],
)
def test_features_reject_velocity_cv_on_frames_without_velocities(alanine, function):
    cv = paths.FunctionCV("moving", lambda snapshot: function(strip_units(snapshot.velocities)))
    for frames in (alanine, Frames(np.ones((3, 1, 2)))):
        with pytest.raises(IncompatibleDataError, match="'moving' depends on velocities"):
            ocx.Features([cv]).compute(frames)


def test_features_do_not_depend_on_chunk_size(alanine, monkeypatch):
    features = ocx.Features([ocx.DihedralsCV("d", alanine.topology), build_ops_phi(alanine)])
    expected = features.compute(alanine)
    monkeypatch.setattr("ops_committor_xai.frames.frames.ATOMS_PER_CHUNK", 44)
    assert_allclose(features.compute(alanine), expected)
    assert_allclose(features.compute(trajectory_from_mdtraj(alanine)), expected)


def test_spec_stores_library_cvs_fully_and_user_cvs_by_name(alanine):
    phi = build_ops_phi(alanine)
    center = paths.MDTrajFunctionCV("center", md.compute_center_of_mass, phi.topology)
    user_cv = paths.FunctionCV("own", lambda snapshot: snapshot.xyz[3, :2])
    features = ocx.Features([ocx.DihedralsCV("d", alanine.topology), phi, center, user_cv])
    values = features.compute(alanine)
    with pytest.raises(ValueError, match=r"your own CV 'own'.*cvs="):
        round_trip_json(features)
    rebuilt = round_trip_json(features, [user_cv])
    assert rebuilt.columns == features.columns
    assert_allclose(rebuilt.compute(alanine), values)
    with pytest.raises(ValueError, match="3 values per frame, but previously returned 2"):
        round_trip_json(features, [paths.FunctionCV("own", lambda s: s.xyz[3])]).compute(alanine)


def test_spec_rebuilds_only_allowed_functions_and_package_classes(alanine):
    assert find_library_function("mdtraj.geometry.rg", "compute_rg") == "mdtraj.compute_rg"
    assert find_library_function("mdtraj.core.trajectory", "load") is None
    with pytest.raises(ValueError, match="not among the functions"):
        LibraryCV("x", "mdtraj.load", alanine.topology, {})
    with pytest.raises(ValueError, match="is a FunctionCV"):
        ocx.Features.from_spec({"version": 1, "cvs": [{"name": "x", "class": "FunctionCV"}]})


def test_features_require_stored_cv_names_to_be_resolved(alanine):
    features = ocx.Features(["phi"])
    with pytest.raises(ValueError, match="'phi' can only be looked up"):
        features.compute(alanine)
    assert features.resolve({"phi": build_ops_phi(alanine)}.get).compute(alanine).shape == (5, 1)


def test_features_prefix_duplicate_columns_and_reject_invalid_cvs(alanine):
    first, second = (ocx.DihedralsCV(name, alanine.topology) for name in "ab")
    assert len(set(ocx.Features([first, second]).names)) == 180
    with pytest.raises(ValueError, match="2 CVs are named 'a'"):
        ocx.Features([first, first])
    with pytest.raises(TypeError, match="FunctionCV"):
        ocx.Features([len])


@pytest.fixture
def colvar(tmp_path):
    rows = [f" {0.2 * k:.6f} {k:.6f} {-k:.6f} 9.0\n" for k in range(5)]
    header = "#! FIELDS time d1 cn.mean metad.bias\n"
    path = tmp_path / "COLVAR"
    path.write_text("".join([header, "#! SET min_d1 -pi\n", *rows[:3], header, *rows[3:]]))
    return path


def test_colvar_table_looks_up_frames_in_any_order(alanine, colvar):
    table = ocx.read_colvar(colvar, alanine)
    features = ocx.Features([table, build_ops_phi(alanine)])
    assert features.names == ["d1", "cn.mean", "phi"]
    snapshots = trajectory_from_mdtraj(alanine)
    assert_allclose(features.compute([snapshots[4], snapshots[1]])[:, :2], [[4, -4], [1, -1]])
    assert paths.CVDefinedVolume(table.column("d1"), 1.5, 2.5)(snapshots[2])

    other_frames = md.Trajectory(alanine.xyz + 1, alanine.topology)
    with pytest.raises(ValueError, match="holds values for 5 frames"):
        round_trip_json(features).compute(other_frames)
    rebuilt = round_trip_json(features, [ocx.read_colvar(colvar, other_frames)])
    assert_allclose(rebuilt.compute(other_frames)[:, 0], range(5))


def test_read_colvar_requires_one_row_per_frame(alanine, colvar, tmp_path):
    with pytest.raises(ValueError, match="5 rows for 3 frames"):
        ocx.read_colvar(colvar, alanine[::2])
    with pytest.raises(ValueError, match=r"has the fields.*cn\.mean"):
        ocx.read_colvar(colvar, alanine, fields=["cn"])
    alanine[::2].save(str(tmp_path / "run.xtc"))
    table = ocx.read_colvar(colvar, tmp_path / "run.xtc", top=alanine, fields=["d1"], stride=2)
    assert_allclose(table(md.load(tmp_path / "run.xtc", top=alanine)), [0, 2, 4])
