import html
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import mdtraj as md
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ops_committor_xai as ocx
from ops_committor_xai.frames.frames import as_frames
from ops_committor_xai.systems.alanine import STRUCTURE
from ops_committor_xai.workflows.reports.committor import add_view_section
from ops_committor_xai.workflows.reports.report import Report

SOLUTE_ATOM, MARKUP_NAME = 8, "</script><b>A"


@pytest.fixture(scope="module")
def planted():
    """Solvated alanine, whose committor depends on the distance from one atom to one water."""
    structure = md.load(Path(STRUCTURE).with_name("alanine_water.pdb"))
    oxygens = structure.topology.select("water and name O")
    distances = md.compute_distances(structure, [(SOLUTE_ATOM, atom) for atom in oxygens])[0]
    pair = (SOLUTE_ATOM, int(oxygens[distances.argmin()]))
    generator = np.random.default_rng(0)
    frames = structure[np.zeros(200, int)]
    frames.xyz = frames.xyz + generator.normal(0, 0.01, frames.xyz.shape)
    distance = md.compute_distances(frames, [pair])[:, 0]
    q = (distance - distance.mean()) / distance.std()
    b_counts = generator.binomial(9, expit(2 * q))
    features = ocx.Features([ocx.DistancesCV("distance", frames.topology, [pair, (1, 18)])])
    counts = np.column_stack([9 - b_counts, b_counts])
    data = ocx.CommittorData(
        features.compute(frames), counts, features=features, state_names=[MARKUP_NAME, "B"]
    )
    shots = ocx.Shots.from_outcomes(as_frames(frames), ["A", "B"], range(200), [0] * 200)
    analysis = replace(ocx.analyze(data, preset="linear", progress=False), shots=shots)
    return analysis, frames, pair, q


def test_build_view_shows_planted_atoms_water_and_transition_states(planted):
    analysis, frames, pair, q = planted
    view = analysis.build_view()
    assert set(np.argsort(-view.atom_importance)[:2]) == set(pair)
    barrier_rows = view.table.query("is_transition_state")["frame"]
    assert len(barrier_rows) > 10
    assert np.abs(q[barrier_rows]).max() < 0.35
    frame = view.payload["scenes"][0]["frames"][0]
    ends = np.array(frame["xyz"])[view.payload["features"][0]["atoms"]]
    expected = 10 * md.compute_distances(frames[frame["frame"]], [pair])[0, 0]
    assert np.linalg.norm(ends[0] - ends[1]) == pytest.approx(expected, abs=0.02)
    assert [water["xyz"][0] for water in frame["waters"]] == [ends[1].tolist()]


def test_add_view_section_writes_structures_with_their_q(planted, tmp_path):
    analysis, frames, pair, _ = planted
    report = Report("title", None, "finding", "verdict")
    add_view_section(report, analysis.build_view(frames[:30]))
    page = report.write(tmp_path).read_text()
    assert MARKUP_NAME not in html.unescape(page)
    table = pd.read_csv(tmp_path / "structures.csv")
    assert table.query("file == 'path.dcd'")["frame"].tolist() == list(range(30))
    for name, rows in table.groupby("file"):
        options = {"top": tmp_path / "importance.pdb"} if name == "path.dcd" else {}
        actual = md.compute_distances(md.load(tmp_path / name, **options), [pair])
        expected = md.compute_distances(frames[rows["frame"].to_numpy()], [pair])
        np.testing.assert_allclose(actual, expected, atol=3e-4)
        np.testing.assert_allclose(rows["q"], analysis.model.q(frames)[rows["frame"]], atol=1e-4)


def test_build_view_plays_transition_path_of_campaign(alanine_campaign):
    features = [ocx.DihedralsCV("dihedral", md.load(STRUCTURE).topology)]
    analysis = ocx.analyze(
        alanine_campaign, features, preset="linear", relaxation=False, progress=False
    )
    q = analysis.build_view().table.query("scene == 'Transition path'")["q"]
    assert q.iloc[0] < 0 < q.iloc[-1]


def test_build_view_refuses_analysis_without_frames(planted):
    with pytest.raises(ocx.UnsupportedSourceError, match="molecular topology"):
        replace(planted[0], shots=None).build_view()


@pytest.mark.skipif(shutil.which("chromium") is None, reason="Chromium is not installed.")
def test_to_html_starts_viewer_in_chromium(planted, tmp_path):
    view = planted[0].build_view()
    (page := tmp_path / "view.html").write_text(view.to_html(), encoding="utf-8")
    flags = ["--headless", "--enable-unsafe-swiftshader", "--virtual-time-budget=600000"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags += ["--no-first-run", "--disable-quic", f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = ["chromium", *flags, "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    status = html.unescape(re.search('<output id="status">(.*?)</output>', dom)[1])
    assert status == f"q = {view.table['q'][0]:.2f} ({MARKUP_NAME} to B)"
