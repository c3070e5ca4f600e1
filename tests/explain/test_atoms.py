import mdtraj as md
import numpy as np
import pytest
from scipy import special

import ops_committor_xai as ocx
from ops_committor_xai.explain.atoms.waters import tabulate_waters
from ops_committor_xai.frames.frames import as_frames
from ops_committor_xai.systems.alanine import DIHEDRALS, STRUCTURE


def fit_planted_model(frames, cvs, compute_q):
    features = ocx.Features(cvs)
    x = features.compute(frames)
    p = special.expit(2 * compute_q(x))
    counts = np.rint(1000 * np.column_stack([1 - p, p]))
    data = ocx.CommittorData(x, counts, features=features, pairs=False)
    return ocx.CommittorTrainer(preset="linear", progress=False).fit(data, validate=False)


@pytest.fixture(scope="module")
def frames():
    structure = md.load(STRUCTURE)
    noise = np.random.default_rng(0).normal(0, 0.004, (40, 22, 3))
    return md.Trajectory(structure.xyz + noise, structure.topology)


@pytest.fixture(scope="module")
def models(frames):
    """q = 50 (r - mean) for the bond C-N, alone and with 10 (θ - mean) for the angle N-CA-C."""
    bond = ocx.DistancesCV("bond", frames.topology, [(4, 6)])
    angle = ocx.AnglesCV("angle", frames.topology, [(6, 8, 14)])
    return (
        fit_planted_model(frames, [bond], lambda x: (x - x.mean(axis=0)) @ [50]),
        fit_planted_model(frames, [bond, angle], lambda x: (x - x.mean(axis=0)) @ [50, 10]),
    )


def test_attribute_atoms_is_the_gradient_norm(frames, models):
    expected = np.zeros((40, 22))
    expected[:, [4, 6]] = 50
    assert ocx.Explainer(models[0]).attribute_atoms(frames) == pytest.approx(expected, rel=0.02)


def test_summary_recovers_slopes_of_internal_coordinates(frames, models):
    table = ocx.Explainer(models[1]).summarize_atoms(frames[:12]).internal_coordinates
    assert table.loc["distance ACE1:C-ALA2:N", "slope"] == pytest.approx(50, rel=0.02)
    # The other angles and the dihedrals at CA determine this angle too, and take a part.
    assert table.index[0] == "angle ALA2:N-CA-C" and 5 < table["slope"].iloc[0] <= 10.2


def test_summary_removes_what_the_reference_knows(frames, models):
    summary = ocx.Explainer(models[1]).summarize_atoms(frames[:12], models[0])
    gradient, known = (model.compute_gradient(frames[:12]) for model in models[::-1])
    scale = np.linalg.lstsq(known.reshape(-1, 1), gradient.ravel(), rcond=None)[0]
    squares = ((gradient - scale * known) ** 2).sum(axis=(0, 2))
    assert summary.atoms.sort_values("index")["fraction"].tolist() == pytest.approx(
        squares / squares.sum()
    )
    assert summary.atoms.index[0] == "ALA2:CA" and "reference model lacks" in summary.finding


def test_attribute_atoms_of_relaxation_reaches_atoms_outside_the_cv(frames):
    engine = ocx.alanine_dipeptide().engine
    phi = ocx.DihedralsCV("phi", frames.topology, quadruples=[DIHEDRALS["phi"]]).column(0)
    relaxed = ocx.RelaxationCV("relaxed", engine, phi, [0.04], progress=False)
    model = fit_planted_model(frames, relaxed, lambda x: 3 * (x[:, 0] - x.mean()))
    frame, oxygen = as_frames(frames[0]), 5
    steps = np.zeros((3, 22, 3))
    steps[:, oxygen] = 1e-4 * np.eye(3)
    plus, minus = (model.q(frame.replace(xyz=frame.xyz + sign * steps)) for sign in (1, -1))
    attribution = ocx.Explainer(model).attribute_atoms(frame)[0, oxygen]
    assert attribution == pytest.approx(np.linalg.norm(plus - minus) / 2e-4, rel=0.1)


def test_waters_get_roles_ranks_and_motions():
    topology = md.Topology()
    chain = topology.add_chain()
    for name, symbol in (("NA", "Na"), ("CL", "Cl")):
        topology.add_atom(name, md.element.get_by_symbol(symbol), topology.add_residue(name, chain))
    oxygens = np.array([[0.1, 0.22, 0], [-0.23, 0, 0], [0, -0.28, 1.9], [1.0, 1.0, 1.0]])
    for _ in oxygens:
        residue = topology.add_residue("HOH", chain)
        for name in ("O", "H1", "H2"):
            topology.add_atom(name, md.element.get_by_symbol(name[0]), residue)
    waters = oxygens[:, None] + [[0, 0, 0], [0, 0.1, 0], [0, 0, 0.1]]
    xyz = np.vstack([[[0, 0, 0], [0.36, 0, 0]], *waters])
    frame = md.Trajectory(xyz, topology, None, [[2.0] * 3], [[90.0] * 3])
    gradient = np.zeros((1, 14, 3))
    gradient[0, [2, 3], 0] = 1, -1  # A couple on the bridging water.
    gradient[0, 5, 0] = 2  # A pull on the nearest water, away from the sodium.
    table = tabulate_waters(as_frames(frame), gradient, [0, 1])
    assert table.loc[("bound to Na", 1), ["fraction", "radial"]].tolist() == pytest.approx(
        [2 / 3, 1]
    )
    bridging = table.loc[("bridging Na and Cl", 1)]
    assert bridging[["fraction", "rotation"]].tolist() == pytest.approx([1 / 3, 1])
    assert table.loc[("bound to Na", 2), "distance"] == pytest.approx(np.hypot(0.28, 0.1))
    assert table.loc[("bulk", 1), "fraction"] == 0


def test_summary_refuses_too_few_frames(frames, models):
    with pytest.raises(ValueError, match="at least 10"):
        ocx.Explainer(models[0]).summarize_atoms(frames[:3])
