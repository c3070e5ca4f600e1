import numpy as np
import pytest
from scipy.integrate import cumulative_trapezoid

import ops_committor_xai as ocx


def test_exact_committor_matches_one_dimensional_integral():
    x = np.linspace(-0.8, 0.8, 4001)
    integral = cumulative_trapezoid(np.exp(11 * (x**2 - 1) ** 2), x, initial=0)
    points = np.column_stack([x, np.sin(40 * x)])
    np.testing.assert_allclose(
        ocx.two_wells().compute_exact_committor(points), integral / integral[-1], atol=0.002
    )


@pytest.mark.parametrize("build_toy", [ocx.curved_wells, ocx.two_channels])
def test_toy_shots_follow_exact_committor(build_toy):
    toy = build_toy(n_spectators=1)
    points = toy.sample_transition_points(150, seed=0)
    collector = ocx.CommittorCollector(toy.engine, toy.states, seed=0, progress=False)
    b_counts = collector.run(toy.build_snapshots(points), 4).counts[:, 1]
    p = toy.compute_exact_committor(points)
    assert ((b_counts - 4 * p) ** 2).sum() / (4 * p * (1 - p)).sum() == pytest.approx(1, abs=0.4)


def test_run_tps_refuses_to_overwrite_file(tmp_path):
    (tmp_path / "tps.nc").write_text("existing campaign")
    with pytest.raises(FileExistsError):
        ocx.two_wells().run_tps(tmp_path / "tps.nc", 1)
    assert (tmp_path / "tps.nc").read_text() == "existing campaign"
