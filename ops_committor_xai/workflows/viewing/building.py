"""Assembly of the 3-D view: the atoms, colors, features and waters of each frame."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import mdtraj as md
import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from ops_committor_xai.cvs.base import NoGradientError
from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.explain.explainer import Explainer
from ops_committor_xai.explain.structure import build_atom_table
from ops_committor_xai.frames.composition import find_solute, find_waters, get_element_symbol
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.frames.molecules import find_links
from ops_committor_xai.io.structure_files import prepare_for_viewing
from ops_committor_xai.plotting.molecule_view import MoleculeView
from ops_committor_xai.workflows.viewing.scenes import Scene

_MAX_ATOMS, _MAX_FEATURES, _MAX_FEATURE_ATOMS, _MAX_WATERS = 1500, 3, 4, 8
_MIN_FEATURE_FRACTION, _MIN_WATER_WEIGHT = 0.05, 0.2
_CHAIN_KINDS = ("distance", "angle", "sin_dihedral", "cos_dihedral")


def build_molecule_view(
    explainer: Explainer, ranking: pd.DataFrame, scenes: Sequence[Scene]
) -> MoleculeView:
    """Build the view of ``scenes``, with the leading features of ``ranking``."""
    frames = Frames.concatenate(scene.frames for scene in scenes)
    frames = frames.replace(xyz=frames.xyz)  # Reads frames that are on disk, once.
    topology, trajectory = frames.topology, prepare_for_viewing(frames)
    importance, color_caption = _compute_atom_importance(explainer, topology)
    features = dict(_iter_drawn_features(explainer.model.columns, ranking))
    feature_atoms = [atom for column in features.values() for atom in column.atoms]
    waters = find_waters(topology)
    named = np.setdiff1d(np.flatnonzero(importance), waters)
    atoms = np.union1d(find_solute(topology), [*named, *feature_atoms]).astype(int)
    if not len(atoms):
        atoms = np.setdiff1d(
            np.arange(topology.n_atoms), waters if len(waters) * 3 < topology.n_atoms else []
        )
    center_atoms = np.array(feature_atoms or atoms)
    if len(atoms) > _MAX_ATOMS:
        xyz = trajectory.xyz[0]
        distances = KDTree(xyz[center_atoms]).query(xyz[atoms])[0]
        atoms = np.sort(atoms[np.argsort(distances, kind="stable")[:_MAX_ATOMS]])
        color_caption += f" Only the {_MAX_ATOMS:,} atoms nearest to the features are shown."
    weights, water_caption = _compute_water_weights(
        explainer, scenes, trajectory, waters, center_atoms
    )
    bonds = find_links(frames[0])
    table = pd.concat(map(_tabulate_scene, scenes), ignore_index=True)
    positions = np.round(10 * trajectory.xyz.astype(float), 2)  # In Å.
    frame_payloads = (
        {
            "frame": int(index),
            "q": float(q),
            "xyz": xyz[atoms].tolist(),
            "waters": _list_waters(xyz, waters, row),
        }
        for index, q, xyz, row in zip(table["frame"], table["q"], positions, weights, strict=True)
    )
    payload = {
        "elements": [get_element_symbol(topology.atom(atom)) or "X" for atom in atoms],
        "bonds": np.searchsorted(atoms, bonds[np.isin(bonds, atoms).all(axis=1)]).tolist(),
        "importance": importance[atoms].round(3).tolist() if importance.any() else None,
        "features": [
            {
                "name": name,
                "atoms": np.searchsorted(atoms, column.atoms).tolist(),
                "is_chain": column.kind in _CHAIN_KINDS,
            }
            for name, column in features.items()
        ],
        "scenes": [
            {
                "name": scene.name,
                "states": " to ".join(scene.states),
                "is_path": scene.is_path,
                "frames": [next(frame_payloads) for _ in scene.q],
            }
            for scene in scenes
        ],
    }
    caption = f"{color_caption} {water_caption}".strip()
    return MoleculeView(trajectory, table, importance, caption, payload)


def _tabulate_scene(scene: Scene) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "scene": scene.name,
            "frame": scene.indices,
            "q": scene.q,
            "states": " to ".join(scene.states),
            "is_transition_state": scene.is_transition_state,
        }
    )


def _compute_atom_importance(explainer: Explainer, topology: md.Topology) -> tuple[np.ndarray, str]:
    """Return each atom's importance relative to the largest, and its caption."""
    columns, importance = explainer.model.columns, explainer.ranking(by="family")["importance"]
    mapped = importance[importance.index.isin({c.family for c in columns if c.atoms})]
    if not mapped.sum():
        return np.zeros(topology.n_atoms), "The features name no atoms, so colors show elements."
    values = build_atom_table(mapped, columns, topology)["importance"].to_numpy()
    caption = "Each atom's color is its share of the importance of the features that it defines."
    if (unmapped_fraction := 1 - mapped.sum() / importance.sum()) >= 0.01:
        caption += f" Features without atoms hold {unmapped_fraction:.0%} of the importance."
    return values / values.max(), caption


def _iter_drawn_features(
    columns: Sequence[Column], ranking: pd.DataFrame
) -> Iterator[tuple[str, Column]]:
    """Yield a label and a column for each leading feature: its first group that has few atoms."""
    drawable = {c.group: c for c in columns if 0 < len(c.atoms) <= _MAX_FEATURE_ATOMS}
    leading = ranking[ranking["share"] >= _MIN_FEATURE_FRACTION].head(_MAX_FEATURES)
    for name, row in leading.iterrows():
        if group := next((group for group in (name, *row["groups"]) if group in drawable), None):
            label = name if group == name else f"{name}, as {group}"
            yield f"{label} ({row['share']:.0%})", drawable[group]


def _compute_water_weights(
    explainer: Explainer,
    scenes: Sequence[Scene],
    trajectory: md.Trajectory,
    waters: np.ndarray,
    center_atoms: np.ndarray,
) -> tuple[np.ndarray, str]:
    """Return a weight from 0 to 1 for each frame and water, and its caption."""
    if not len(waters):
        return np.zeros((len(trajectory), 0)), ""
    try:
        norms = np.concatenate(
            [explainer.attribute_atoms(s.frames, state=s.states[1]) for s in scenes]
        )
    except NoGradientError:
        distances = np.array(
            [KDTree(xyz[center_atoms]).query(xyz[waters[:, 0]])[0] for xyz in trajectory.xyz]
        )
        weights = 1 / (1 + distances)
        caption = "This model has no gradient, so the waters are those nearest to the features."
    else:
        weights = np.sqrt((norms[:, waters] ** 2 * (waters >= 0)).sum(axis=2))
        caption = (
            "The waters are those to which q responds most, with radii that grow with |∂q/∂x|."
        )
        if not weights.any():
            return weights, "No water is shown, because q depends on none."
    maxima = weights.max(axis=1, keepdims=True)
    return weights / np.where(maxima > 0, maxima, 1), caption


def _list_waters(xyz: np.ndarray, waters: np.ndarray, weights: np.ndarray) -> list[dict[str, Any]]:
    return [
        {"xyz": xyz[waters[i][waters[i] >= 0]].tolist(), "weight": round(float(weights[i]), 2)}
        for i in np.argsort(-weights)[:_MAX_WATERS]
        if weights[i] >= _MIN_WATER_WEIGHT
    ]
