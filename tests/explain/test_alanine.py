"""End-to-end tests from a campaign file to the ranking, the formula's CV and the PDB file."""

import shutil
from contextlib import closing

import mdtraj as md
import numpy as np
import openpathsampling as paths
import pytest

import ops_committor_xai as ocx


@pytest.fixture(scope="module")
def campaign(alanine_campaign):
    system, path = ocx.alanine_dipeptide(seed=1), alanine_campaign
    starts = ocx.read_paths(path).sample(400, seed=1)
    collector = ocx.CommittorCollector(system.engine, system.states, seed=1, progress=False)
    sources = [path, collector.run(starts, 4)]
    model = ocx.CommittorTrainer(progress=False).fit(sources, validate=False)
    return path, ocx.Explainer(model, sources, progress=False)


def test_ranking_leads_with_phi_and_theta_families(campaign):
    _, explainer = campaign
    ranking = explainer.ranking()
    assert list(ranking.index[:2]) == ["phi ALA2", "theta ALA2"]
    assert len(ranking["groups"]["theta ALA2"]) >= 4
    assert list(explainer.plane().points) == ["phi ALA2 (rad)", "theta ALA2 (rad)"]


def test_distill_keeps_gain_and_formula_cv_round_trips(campaign, tmp_path):
    path, explainer = campaign
    result = explainer.distill(5, exportable=True)
    assert result.table["kept"].max() > 0.95
    copy = shutil.copy(path, tmp_path)
    ocx.write_cv(copy, result.best.to_cv("formula"))
    cv, frames = ocx.load_cv(copy, "formula"), ocx.read_paths(path)[0]
    np.testing.assert_allclose(cv(frames), result.best.q(frames), atol=1e-5)
    product_volume = paths.CVDefinedVolume(cv, 0.0, float("inf"))
    first, *_, last = frames.to_snapshots()
    assert product_volume(last)
    assert not product_volume(first)


@pytest.mark.parametrize("per", ["atom", "residue"])
def test_write_pdb_gives_phi_atoms_largest_b_factor(campaign, tmp_path, per):
    path, explainer = campaign
    frames = ocx.read_paths(path)[0]
    lines = explainer.write_pdb(tmp_path / "out.pdb", frames, per=per).read_text().splitlines()
    written = np.array(
        [float(line[60:66]) for line in lines if line.startswith(("ATOM", "HETATM"))]
    )
    table = explainer.atom_importance(frames)
    assert table["importance"].sum() == pytest.approx(
        explainer.ranking(by="family")["importance"].sum()
    )
    max_atoms = set(np.flatnonzero(written == 99))
    assert max_atoms <= {6, 8} if per == "atom" else max_atoms == set(range(6, 16))
    assert len(written) == 22
    with pytest.raises(ValueError, match="this structure has 5 atoms"):
        explainer.write_pdb(tmp_path / "out.pdb", frames.to_mdtraj().atom_slice(range(5)))


def test_write_pdb_accepts_ops_snapshot(campaign, tmp_path):
    path, explainer = campaign
    with closing(paths.Storage(str(path), "r")) as storage:
        snapshot = storage.snapshots[0]
        written = md.load(explainer.write_pdb(tmp_path / "out.pdb", snapshot))
        np.testing.assert_allclose(written.xyz[0], snapshot.xyz, atol=1e-3)
