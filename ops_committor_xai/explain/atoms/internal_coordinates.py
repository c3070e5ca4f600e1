"""A gradient in terms of the solute's distances, angles and dihedrals."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import mdtraj as md
import numpy as np
import pandas as pd

from ops_committor_xai.cvs.descriptor import KernelCV
from ops_committor_xai.cvs.dihedrals import DihedralsCV
from ops_committor_xai.cvs.geometry import AnglesCV, DistancesCV
from ops_committor_xai.frames.bonds import build_bond_graph, find_dihedrals
from ops_committor_xai.frames.frames import Frames

# A constrained bond varies by round-off alone, in nm. It absorbs the force of its constraint.
_MIN_SPREAD = 1e-5
_MAX_ION_NEIGHBORS = 6


def tabulate_internal_coordinates(
    frames: Frames, gradient: np.ndarray, atoms: Sequence[int]
) -> pd.DataFrame:
    """Express ``gradient`` in the internal coordinates s of ``atoms``.

    The coordinates are redundant, so many derivatives ∂q/∂s reproduce the gradient. Those are
    chosen that minimize Σ (σ ∂q/∂s)², where σ is a coordinate's spread over the frames.
    """
    cvs = _build_cvs(frames, atoms)
    if not cvs:
        return pd.DataFrame(columns=["kind", "slope", "effect", "fraction"], dtype=float)
    spreads = np.maximum(np.concatenate([_compute_spreads(cv, frames) for cv in cvs]), _MIN_SPREAD)
    effects = np.empty((len(frames), len(spreads)))
    for row in range(len(frames)):
        jacobian = np.vstack([_compute_jacobian(cv, frames[row], atoms) for cv in cvs])
        target = gradient[row, atoms].ravel()
        effects[row] = np.linalg.lstsq(jacobian.T / spreads, target, rcond=1e-10)[0]
    columns = [c for cv in cvs for c in cv.columns if c.kind != "cos_dihedral"]
    squares = (effects**2).mean(axis=0)
    table = pd.DataFrame(
        {
            "kind": [column.kind.removeprefix("sin_") for column in columns],
            "slope": effects.mean(axis=0) / spreads,
            "effect": np.sqrt(squares),
            "fraction": squares / (squares.sum() or 1.0),
        },
        pd.Index([column.group for column in columns], name="coordinate"),
    )
    return table.sort_values("effect", ascending=False)


def _build_cvs(frames: Frames, atoms: Sequence[int]) -> list[KernelCV]:
    topology = frames.topology
    graph = build_bond_graph(topology, atoms)
    pairs = {(atom, other) for atom in graph for other in graph[atom] if atom < other}
    for ion in (atom for atom in graph if not graph[atom]):
        others = np.array([(ion, atom) for atom in atoms if atom != ion]).reshape(-1, 2)
        distances = md.compute_distances(frames[:20].to_mdtraj(), others).mean(axis=0)
        nearest = others[np.argsort(distances)[:_MAX_ION_NEIGHBORS]]
        pairs.update((min(pair), max(pair)) for pair in nearest.tolist())
    triples = [(a, b, c) for b in graph for a, c in itertools.combinations(graph[b], 2)]
    quadruples = find_dihedrals(topology, atoms)
    cvs: list[KernelCV] = []
    if pairs:
        cvs.append(DistancesCV("distance", topology, np.array(sorted(pairs))))
    if triples:
        cvs.append(AnglesCV("angle", topology, triples))
    if quadruples:
        cvs.append(DihedralsCV("dihedral", topology, quadruples=quadruples))
    return cvs


def _compute_spreads(cv: KernelCV, frames: Frames) -> np.ndarray:
    variances = cv.compute(frames).var(axis=0)
    # For small spreads, the variances of the sine and cosine add up to that of the angle.
    return np.sqrt(variances.reshape(-1, 2).sum(axis=1) if type(cv) is DihedralsCV else variances)


def _compute_jacobian(cv: KernelCV, frame: Frames, atoms: Sequence[int]) -> np.ndarray:
    """Compute the derivatives of each internal coordinate, with shape (coordinates, 3 × atoms)."""
    cotangents = np.eye(len(cv.columns))
    if type(cv) is DihedralsCV:  # dθ = cos θ d(sin θ) - sin θ d(cos θ)
        sine, cosine = cv.compute(frame).reshape(-1, 2, 1).swapaxes(0, 1)
        cotangents = cosine * cotangents[::2] - sine * cotangents[1::2]
    rows = [cv.compute_vjp(frame, cotangent)[0, atoms] for cotangent in cotangents]
    return np.reshape(rows, (len(rows), -1))
