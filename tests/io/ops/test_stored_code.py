"""Code in a file runs only with trust, and then in a subprocess."""

import base64
import json
import os
import pickle
import re
import sqlite3
from contextlib import closing

import mdtraj as md
import netCDF4
import numpy as np
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.cvs.coordinates import CoordinatesCV
from ops_committor_xai.io.ops.objects import describe_stored_code
from ops_committor_xai.io.ops.opening import open_ops
from ops_committor_xai.io.sources import load_data
from ops_committor_xai.io.trajectories import read_first_frame
from tests.io.conftest import read_engine_log
from tests.io.ops.test_reading import count_engine_outcomes, count_read_outcomes, create_toy_states


class CallOnUnpickling:
    """Calls a function when it is unpickled."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def replace_code(file, payload):
    """Replace the function of the file's first CV by a pickle of ``payload``."""
    code = {"__callable_name__": "f", "_dilled": base64.b64encode(pickle.dumps(payload)).decode()}
    if file.suffix == ".nc":
        with netCDF4.Dataset(file, "a") as dataset:
            cv = json.loads(dataset["attributes_json"][0])
            cv["_dict"]["f"] = code
            dataset["attributes_json"][0] = json.dumps(cv)
    else:
        with closing(sqlite3.connect(file)) as database, database:
            (text,) = database.execute("SELECT json FROM storable_functions").fetchone()
            changed = json.dumps({**json.loads(text), "func": code})
            database.execute("UPDATE storable_functions SET json = ? WHERE idx = 1", [changed])


@pytest.mark.parametrize("name", ["tps.nc", "tps.db"])
def test_stored_code_does_not_run_without_trust(copy_campaign, tmp_path, name):
    file, marker = copy_campaign(name), tmp_path / "ran"
    replace_code(file, CallOnUnpickling(os.mkdir, str(marker)))
    load_data(file, progress=False)
    load_data(file, features=["x"])
    ocx.read_paths(file).sample(3)
    ocx.write_cv(file, CoordinatesCV("position", 2), progress=False)
    ocx.load_cv(file, "position")
    assert (
        ocx.load_setup(file, states=create_toy_states(0.6), sampling=False).engine.name == "engine"
    )
    with pytest.raises(ValueError, match=r"stored as code.*trust=True"):
        ocx.load_setup(file)
    with pytest.raises(ValueError, match="stored as code"):
        ocx.load_cv(file, "x")
    assert not marker.exists()


@pytest.mark.parametrize("name", ["alanine.nc", "alanine.db"])
def test_library_functions_need_no_trust(get_campaign, name):
    assert ocx.load_setup(get_campaign(name)).active
    data = load_data(get_campaign(name), progress=False)
    frames = ocx.read_shots(get_campaign(name)).frames.to_mdtraj()
    assert set(data.names[-2:]) == {"phi", "ends"}
    assert "phi" in data.notes[-1]
    ends = data.x[:, data.names.index("ends")]
    assert np.allclose(ends, md.compute_distances(frames, [[1, 18]])[:, 0], atol=1e-6)
    restored_features = ocx.Features.from_spec(json.loads(json.dumps(data.features.to_spec())))
    assert np.allclose(restored_features.compute(frames), data.x, atol=1e-5)


def test_describe_stored_code_reports_unlisted_function(copy_campaign):
    file = copy_campaign("alanine.db")
    replace_code(file, md.load)
    with open_ops(file) as opened:
        assert re.fullmatch(
            r"the function mdtraj.*\.load", describe_stored_code(opened.get_records("cv"))
        )
        (name,) = [name for name, cv in opened.cvs.items() if describe_stored_code(cv)]
    with pytest.raises(ValueError, match="stored as code"):
        ocx.load_cv(file, name)


def test_uncached_bytecode_requires_states_or_trust(get_campaign):
    file = get_campaign("uncached.nc")
    with pytest.raises(ValueError, match=r"CV 'x'.*states=.*trust=True"):
        ocx.read_shots(file)
    expected = count_engine_outcomes(read_engine_log(file))
    assert count_read_outcomes(ocx.read_shots(file, states=create_toy_states(0.6))) == expected
    trusted = ocx.read_shots(file, trust=True)
    assert count_read_outcomes(trusted) == expected
    assert np.allclose(trusted.featurize(["x"]).x[:, 0], trusted.coordinates[:, 0, 0])
    with pytest.raises(ValueError, match=r"no cached value.*trust=True"):
        ocx.read_shots(file, states=create_toy_states(0.6)).featurize(["x"])


def test_stored_code_crash_raises_error(copy_campaign):
    file = copy_campaign("uncached.nc")
    replace_code(file, CallOnUnpickling(os.abort))
    with pytest.raises(ValueError, match=r"crashed \(Abort.*Python version.*states="):
        ocx.read_shots(file, trust=True)


def test_featurize_selects_stored_cvs_by_name(get_campaign):
    shots = ocx.read_shots(get_campaign("vectors.nc"))
    data = shots.featurize(["both", "x1"])
    assert data.names == ["both[0]", "both[1]", "x1"]
    assert np.allclose(data.x, shots.coordinates[:, 0][:, [0, 1, 0]] * [2, 2, 1])
    path = read_first_frame(get_campaign("vectors.nc"))
    assert np.allclose(data.features.compute(path)[:, 2], path.xyz[:, 0, 0])
    assert "both, x1" in shots.featurize().notes[-1]
    with pytest.raises(ValueError, match=r"no stored CV named 'y'.*\['both', 'x1'\]"):
        shots.featurize(["y"])
