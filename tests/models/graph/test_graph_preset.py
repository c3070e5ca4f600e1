import mdtraj as md
import numpy as np
import pytest
from scipy import special
from scipy.spatial.transform import Rotation

import ops_committor_xai as ocx
from ops_committor_xai.cvs.descriptor import prepare_kernel_inputs
from ops_committor_xai.frames.frames import Frames, as_frames
from ops_committor_xai.models.graph.graphs import GraphLayout
from ops_committor_xai.systems import solvated, toys

BOX = np.array([[1.3, 0, 0], [0.3, 1.2, 0], [-0.2, 0.4, 1.25]])
WATER_COUNT = 12


def build_topology():
    topology = md.Topology()
    chain = topology.add_chain()
    topology.add_atom("MG", md.element.magnesium, topology.add_residue("MG", chain))
    for _ in range(WATER_COUNT):
        residue = topology.add_residue("HOH", chain)
        for name, symbol in (("O", "O"), ("H1", "H"), ("H2", "H")):
            topology.add_atom(name, md.element.get_by_symbol(symbol), residue)
    return topology


def draw_frames(count, seed):
    """An ion among randomly oriented waters, in a triclinic box."""
    generator = np.random.default_rng(seed)
    directions = generator.normal(size=(count, WATER_COUNT, 3, 3))
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    oxygens = directions[:, :, :1] * generator.uniform(0.22, 0.58, (count, WATER_COUNT, 1, 1))
    waters = oxygens + directions * np.array([0, 0.1, 0.1])[:, None]
    xyz = np.pad(waters.reshape(count, -1, 3), ((0, 0), (1, 0), (0, 0)))
    return Frames(xyz, np.tile(BOX, (count, 1, 1)), TOPOLOGY)


def compute_planted_committor(frames):
    """It rises with the ion's coordination number."""
    distances = np.linalg.norm(frames.xyz[:, 1::3], axis=-1)
    return special.expit(1.5 * (special.expit(40 * (0.34 - distances)).sum(axis=1) - 4))


TOPOLOGY = build_topology()


@pytest.fixture(scope="module")
def model():
    frames, rows = draw_frames(160, 0), np.arange(160).repeat(20)
    outcomes = np.random.default_rng(0).random(len(rows)) < compute_planted_committor(frames)[rows]
    shots = ocx.Shots.from_outcomes(frames, "AB", rows, outcomes)
    at_ion = ocx.CoordinationCV("waters", TOPOLOGY, 0, "element O", radius=0.5)
    return ocx.CommittorTrainer(at_ion, "graph", progress=False).fit(shots)


def test_graph_model_learns_planted_committor(model):
    frames = draw_frames(100, 1)
    exact = compute_planted_committor(frames)
    assert np.std(model.committor(frames) - exact) < 0.6 * exact.std()
    assert model.validation.has_signal and len(model.validation.rows) < 50


def test_graph_model_is_invariant(model):
    frames, generator = draw_frames(4, 2), np.random.default_rng(0)
    rotation = Rotation.random(random_state=0).as_matrix()
    waters = 1 + 3 * generator.permutation(WATER_COUNT)[:, None] + [0, 2, 1]
    shifts = generator.integers(-2, 3, frames.shape) @ BOX + 0.123
    for transformed in (
        frames.replace(xyz=frames.xyz @ rotation, box=frames.box @ rotation),
        frames.replace(xyz=frames.xyz + shifts),
        frames.replace(xyz=frames.xyz[:, [0, *waters.ravel()]]),
    ):
        assert model.q(transformed) == pytest.approx(model.q(frames), abs=1e-5)
    assert model.q(frames[:1]) == pytest.approx(model.q(frames)[:1], abs=1e-5)


def test_gradient_integrates_to_features_as_a_water_crosses_the_cutoff(model):
    frame, steps = draw_frames(1, 3), np.linspace(0, 1, 201)
    motion = np.zeros(frame.shape[1:])
    motion[1:4] = frame.xyz[0, 1] / np.linalg.norm(frame.xyz[0, 1])
    start = frame.xyz + (0.44 - np.linalg.norm(frame.xyz[0, 1])) * motion
    path = frame[0 * steps.astype(int)].replace(xyz=start + 0.12 * steps[:, None, None] * motion)
    values = model.features.compute(path).sum(axis=1)
    slopes = (model.features.compute_vjp(path, 1.0) * motion).sum(axis=(1, 2))
    changes = (slopes[1:] + slopes[:-1]) / 2 * 0.12 / 200
    assert np.diff(values) == pytest.approx(changes, abs=2e-3 * np.abs(changes).max())


def test_graph_model_file_restores_predictions(model, tmp_path):
    model.save(tmp_path / "model.ocx")
    frames = draw_frames(3, 4)
    assert np.array_equal(ocx.load_model(tmp_path / "model.ocx").q(frames), model.q(frames))


def test_graphs_match_mdtraj_neighbors():
    trajectory = md.load(solvated.__file__.replace("solvated.py", "alanine_water.pdb"))
    layout = GraphLayout.from_topology(trajectory.topology, [11], 0.65)
    graphs, nodes, neighbors = layout.build_graphs(*prepare_kernel_inputs(as_frames(trajectory)))
    assert layout.centers.tolist() == [11, 12, 13] and len(set(layout.types[11:14])) == 1
    near = md.compute_neighbors(trajectory, 0.65, layout.centers)[0]
    heavy = set(trajectory.topology.select("not element H"))
    assert set(nodes[0]) == {11, 12, 13} | (heavy & set(near))
    for node, atoms, vectors in zip(nodes[0], neighbors[0], graphs.vectors[0], strict=True):
        pairs = [(node, atom) for atom in atoms[atoms >= 0]]
        assert set(atoms) - {-1} == set(md.compute_neighbors(trajectory, 0.65, [node])[0])
        expected = md.compute_displacements(trajectory, pairs)[0]
        assert vectors[atoms >= 0] == pytest.approx(expected, abs=1e-5)


def test_graph_preset_refuses_toy_shots():
    system = toys.two_wells()
    frames = Frames(system.sample_transition_points(30, 0)[:, None], None, system.topology)
    shots = ocx.Shots.from_outcomes(frames, "AB", np.arange(30), np.arange(30) % 2)
    with pytest.raises(ValueError, match="molecular topology"):
        ocx.CommittorTrainer(preset="graph").fit(shots)
