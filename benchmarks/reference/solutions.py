"""Synthetic ions in water, and transformations under which descriptors must be invariant."""

import mdtraj as md
import numpy as np
from scipy.spatial.transform import Rotation

from ops_committor_xai.frames.frames import Frames

BOXES = {
    "cubic": np.eye(3),
    "triclinic": np.array([[1.0, 0, 0], [0.35, 1.05, 0], [-0.4, 0.45, 0.95]]),
    "dodecahedron": 1.122 * np.array([[1, 0, 0], [0, 1, 0], [0.5, 0.5, 0.5**0.5]]),
    "none": None,
}


def build_topology(residues):
    """Build a topology from (residue name, [(atom name, element symbol or None)])."""
    topology = md.Topology()
    chain = topology.add_chain()
    for number, (name, atoms) in enumerate(residues, 1):
        residue = topology.add_residue(name, chain, resSeq=number)
        for atom, symbol in atoms:
            topology.add_atom(atom, md.element.get_by_symbol(symbol or "VS"), residue)
    return topology


def build_solution(box="cubic", n_frames=2, side=5, sites=3, cation="Na", seed=0):
    """Build a cation (atom 0), a chloride (atom 1) and side³ - 2 waters at liquid density.

    The box grows from frame to frame.
    """
    rng = np.random.default_rng(seed)
    n_waters = side**3 - 2
    water = [("O", "O"), ("H1", "H"), ("H2", "H"), ("M", None)][:sites]
    ions = [(symbol.upper(), [(symbol.upper(), symbol)]) for symbol in (cation, "Cl")]
    topology = build_topology(ions + [("HOH", water)] * n_waters)
    shape = np.eye(3) if BOXES[box] is None else BOXES[box]
    boxes = 0.31 * side * shape * np.linspace(1, 1.04, n_frames)[:, None, None]
    lattice = np.indices((side,) * 3).reshape(3, -1).T
    lattice = lattice[np.argsort(np.linalg.norm(lattice - side // 2, axis=1), kind="stable")]
    centers = (lattice + rng.uniform(-0.2, 0.2, (n_frames, side**3, 3))) / side @ boxes
    molecule = np.array([[0, 0, 0], [0.076, 0.059, 0], [-0.076, 0.059, 0], [0, 0.0125, 0]])
    rotations = Rotation.random(n_frames * n_waters, random_state=rng).as_matrix()
    waters = centers[:, 2:, None] + (molecule[:sites] @ rotations).reshape(
        n_frames, n_waters, sites, 3
    )
    xyz = np.concatenate([centers[:, :2], waters.reshape(n_frames, -1, 3)], axis=1)
    return Frames(xyz, None if BOXES[box] is None else boxes, topology)


def rotate_frames(frames, rng):
    rotation = Rotation.random(random_state=rng).as_matrix()
    box = None if frames.box is None else frames.box @ rotation
    return Frames(frames.xyz @ rotation, box, frames.topology)


def translate_frames(frames, rng):
    return Frames(frames.xyz + rng.normal(0, 5, (len(frames), 1, 3)), frames.box, frames.topology)


def wrap_atoms(frames, rng):
    """Translate, and wrap each atom into the box separately, which splits molecules."""
    if frames.box is None:
        return frames
    fractions = translate_frames(frames, rng).xyz @ np.linalg.inv(frames.box)
    return Frames(fractions % 1 @ frames.box, frames.box, frames.topology)


def scatter_images(frames, rng):
    """Move each atom to a random image, and choose other vectors for the same lattice."""
    if frames.box is None:
        return frames
    xyz = frames.xyz + rng.integers(-3, 4, frames.xyz.shape) @ frames.box
    return Frames(xyz, np.array([[1, 0, 0], [2, 1, 0], [-3, 1, 1]]) @ frames.box, frames.topology)


def swap_waters(frames, rng):
    waters = np.array([[a.index for a in r.atoms] for r in frames.topology.residues if r.is_water])
    permuted_waters = rng.permutation(waters)
    permuted_waters[::2, [1, 2]] = permuted_waters[::2, [2, 1]]
    xyz = frames.xyz.copy()
    xyz[:, waters] = frames.xyz[:, permuted_waters]
    return Frames(xyz, frames.box, frames.topology)


MOVES = [rotate_frames, translate_frames, wrap_atoms, scatter_images, swap_waters]


def build_peptide(lengths, n_frames=3, seed=0):
    """Build parallel helices, whose residue numbers each start at 1 within one chain."""
    rng = np.random.default_rng(seed)
    atoms = [("N", "N"), ("CA", "C"), ("C", "C"), ("O", "O"), ("CB", "C")]
    topology = build_topology([("ALA", atoms)] * sum(lengths))
    numbers = [number for length in lengths for number in range(1, length + 1)]
    for residue, number in zip(topology.residues, numbers, strict=True):
        residue.resSeq = number
        pairs = [(0, 1), (1, 2), (2, 3), (1, 4)] + [(-3, 0)] * (number > 1)
        for pair in pairs:
            topology.add_bond(*(topology.atom(5 * residue.index + k) for k in pair))
    helices = []
    for chain, length in enumerate(lengths):
        t = np.arange(5 * length) / 5
        helices.append(
            np.column_stack([0.23 * np.cos(1.75 * t) + chain, 0.23 * np.sin(1.75 * t), 0.15 * t])
        )
    xyz = np.vstack(helices) + rng.normal(0, 0.02, (n_frames, topology.n_atoms, 3))
    return Frames(xyz, None, topology)
