"""OPS files in which version 0.1 saved a ModelCV "q" and the volume "product side" on it."""

import json
import subprocess
import sys

import numpy as np
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.frames.frames import Frames
from tests.io.conftest import SCRIPT_ENVIRONMENT, decompress_fixture

COORDINATES = [[[-0.5, 0.1]], [[0.5, 0.1]]]
EXPECTED_VALUES = [-1.2033980, 0.6885163]  # As computed by version 0.1.
STOCK_IMPORTS = {
    "model_cv_v1.db": "import openpathsampling.experimental.storage as s, openpathsampling; "
    "s.monkey_patch_all(openpathsampling); Storage = s.Storage",
    # OPS's netCDF format names no module, so the script has always had to import the class.
    "model_cv_v1.nc": "from openpathsampling import Storage; import ops_committor_xai",
}
STOCK_SCRIPT = f"""
import json, sys, numpy as np
from openpathsampling.engines import toy
storage = Storage(sys.argv[1], "r")
snapshots = [toy.Snapshot(coordinates=np.array(xyz)) for xyz in {COORDINATES}]
cv, volume = storage.cvs["q"], storage.volumes["product side"]
print(json.dumps([[cv(s) for s in snapshots], [bool(volume(s)) for s in snapshots]]))
"""


@pytest.mark.parametrize("name", STOCK_IMPORTS)
def test_version_1_model_cv_loads_in_package_and_stock_ops(tmp_path, name):
    file = decompress_fixture(name, tmp_path)
    cv = ocx.load_cv(file, "q")
    assert cv(Frames(np.array(COORDINATES))) == pytest.approx(EXPECTED_VALUES, abs=1e-5)
    command = [sys.executable, "-c", STOCK_IMPORTS[name] + STOCK_SCRIPT, file]
    values, membership = json.loads(subprocess.check_output(command, env=SCRIPT_ENVIRONMENT))
    assert values == pytest.approx(EXPECTED_VALUES, abs=1e-5)
    assert membership == [False, True]
    file.unlink()
