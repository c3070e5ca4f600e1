from pathlib import Path

import mdtraj as md
import numpy as np
import pytest
from openpathsampling.engines.topology import MDTrajTopology

import ops_committor_xai as ocx
from ops_committor_xai import systems
from ops_committor_xai.analysis.transition_states import TransitionStateEnsemble
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.frames.frames import as_frames
from ops_committor_xai.systems.alanine import alanine_dipeptide
from tests.models.committor.planted import draw_counts, draw_points, fit_model


def test_transition_states_selects_frames_within_width(toy, toy_model, tmp_path):
    x = np.vstack([0.7 * draw_points(200), [[0, 50, 0, 0]]])
    frames = as_frames(toy.build_snapshots(x))
    shots = Shots.from_outcomes(frames, "AB", np.arange(201), np.arange(201) % 2)
    expected = np.flatnonzero(np.abs(toy_model.q(x[:200])) < 0.2)
    for source in (toy.build_snapshots(x), shots):
        ensemble = ocx.transition_states(toy_model, source)
        assert ensemble.table["frame"].tolist() == expected.tolist()
    assert ensemble.table["n_B"].tolist() == (expected % 2).tolist()
    ensemble.save(tmp_path / "toy.pdb")
    np.testing.assert_allclose(md.load(tmp_path / "toy.pdb").xyz[:, 0], x[expected, :3], atol=1e-3)
    with pytest.raises(ValueError, match="Raise width="):
        ocx.transition_states(toy_model, toy.build_snapshots(x), width=1e-9)


@pytest.mark.parametrize("suffix", ["pdb", "dcd", "xtc"])
def test_save_superposes_frames_and_preserves_dihedrals(suffix, tmp_path):
    system = alanine_dipeptide()
    topology = MDTrajTopology.from_dict(system.topology.to_dict()).mdtraj
    shake, drift = 0.004 * draw_points(200, 66).reshape(200, 22, 3), draw_points(200, 3)[:, None]
    frames = md.Trajectory(system.snapshot.xyz + shake + drift, topology)
    phi = md.compute_phi(frames)[1][:, 0]
    features = ocx.Features([ocx.DihedralsCV("dihedrals", topology)])
    outcomes = draw_counts((1 + np.tanh((phi - phi.mean()) / phi.std())) / 2, 10)
    model = fit_model(
        ocx.CommittorData(features.compute(frames), outcomes, features=features), "linear"
    )
    ensemble = ocx.transition_states(model, frames)
    files = ensemble.save(tmp_path / f"states.{suffix}")
    saved = md.load(files[0], top=files[-1])
    np.testing.assert_allclose(
        md.compute_phi(saved)[1][:, 0], phi[ensemble.table["frame"]], atol=0.03
    )
    assert saved.xyz.std(axis=0).max() < 0.02


@pytest.mark.parametrize("name", ["alanine_water.pdb", "magnesium.pdb", "nacl.pdb"])
def test_save_makes_molecules_whole(name, tmp_path):
    whole = md.load(Path(systems.__file__).with_name(name))
    pairs = [(r.atom(0).index, atom.index) for r in whole.topology.residues for atom in r.atoms]
    frames = whole.join(whole)
    cells = (frames.xyz + draw_points(2, 3)[:, None]) @ np.linalg.inv(frames.unitcell_vectors)
    frames.xyz = cells % 1 @ frames.unitcell_vectors
    files = TransitionStateEnsemble(as_frames(frames), None).save(tmp_path / "states.dcd")
    saved = md.compute_distances(md.load(files[0], top=files[1]), pairs, periodic=False)
    np.testing.assert_allclose(saved, md.compute_distances(frames, pairs), atol=1e-3)
