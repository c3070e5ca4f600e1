import json

import numpy as np

import ops_committor_xai as ocx
from tests.cli.commands import read_page, read_summary, run_python

STOCK_OPS_READER_SCRIPT = """
import json, sys
sys.modules["ops_committor_xai"] = None
import openpathsampling as paths
storage = paths.Storage(sys.argv[1], "r")
path = storage.steps[-1].active[0].trajectory
print(json.dumps([len(storage.steps), [float(q) for q in storage.cvs["q"](path)]]))
"""


def test_demo_ranks_phi_and_theta_and_stores_q_for_stock_ops(tmp_path):
    demo = run_python(
        "-m", "ops_committor_xai", "demo", "--out", tmp_path, "--steps", 250, "--no-progress"
    )
    assert demo.stderr == ""
    first, second = read_summary(tmp_path)["ranking"][:2]
    assert "phi" in first
    assert "theta" in second
    assert "The histogram test" in read_page(tmp_path)

    campaign = tmp_path / "alanine_tps.nc"
    n_steps, q = json.loads(run_python("-c", STOCK_OPS_READER_SCRIPT, campaign).stdout)
    assert n_steps == 251
    assert q[0] < 0 < q[-1]
    last_path = ocx.read_paths(campaign)[-1]
    np.testing.assert_allclose(q, ocx.load_model(tmp_path / "model.ocx").q(last_path), atol=1e-4)
