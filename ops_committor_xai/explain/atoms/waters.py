"""A gradient summed by water molecule, with the waters ranked by role and distance."""

from __future__ import annotations

from collections.abc import Sequence

import mdtraj as md
import numpy as np
import pandas as pd

from ops_committor_xai.frames.composition import ANIONS, find_ions, find_waters, get_element_symbol
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.frames.labels import Labels

MOTIONS = ["radial", "tangential", "rotation"]
# Distances to a water's oxygen, in nm, near the first minima of the radial distribution functions.
_CATION_SHELL, _ANION_SHELL, _POLAR_SHELL = 0.32, 0.39, 0.35
_OUTER_SHELL = 0.6
_OUTER_ROLE, _BULK_ROLE = "outer shell", "bulk"
_MAX_RANK = 12
_OH_LENGTH = 0.1


def tabulate_waters(frames: Frames, gradient: np.ndarray, solute: Sequence[int]) -> pd.DataFrame:
    """Sum the squared ``gradient`` by each water's role and its rank by distance in that role."""
    topology, oxygens = frames.topology, find_waters(frames.topology)[:, 0]
    heavy_atoms = [atom for atom in solute if get_element_symbol(topology.atom(atom)) != "H"]
    if not len(oxygens) or not heavy_atoms:
        index = pd.MultiIndex.from_tuples([], names=["role", "rank"])
        return pd.DataFrame(index=index, columns=["occupancy", "distance", "fraction", *MOTIONS])
    sites = [
        (water, atom.index)
        for water, oxygen in enumerate(oxygens)
        for atom in topology.atom(oxygen).residue.atoms
    ]
    site_waters, site_atoms = np.array(sites).T
    starts = np.searchsorted(site_waters, np.arange(len(oxygens)))
    site_pairs = np.column_stack([oxygens[site_waters], site_atoms])
    solute_pairs = np.stack(np.meshgrid(heavy_atoms, oxygens), axis=-1).reshape(-1, 2)
    radii, labels = _get_shell_radii(topology, heavy_atoms), Labels(topology)
    names = np.array([labels.get_atom_label(atom) for atom in heavy_atoms])

    parts = []
    for row in range(len(frames)):
        frame, site_gradient = frames[row].to_mdtraj(), gradient[row, site_atoms]
        is_periodic = frames.is_periodic is not False
        arms, offsets = (
            md.compute_displacements(frame, pairs, is_periodic)[0]
            for pairs in (site_pairs, solute_pairs)
        )
        offsets = offsets.reshape(len(oxygens), -1, 3)
        distances = np.linalg.norm(offsets, axis=2)
        nearest = np.arange(len(oxygens)), distances.argmin(axis=1)
        force = np.add.reduceat(site_gradient, starts)
        torque = np.add.reduceat(np.cross(arms, site_gradient), starts)
        radial = (force * offsets[nearest]).sum(axis=1) / distances[nearest]
        part = pd.DataFrame(
            {
                "role": [_name_role(names[d < radii], d.min()) for d in distances],
                "distance": distances[nearest],
                "square": np.add.reduceat((site_gradient**2).sum(axis=1), starts),
                "radial": radial**2,
                "tangential": (force**2).sum(axis=1) - radial**2,
                "rotation": (torque**2).sum(axis=1) / _OH_LENGTH**2,
            }
        )
        ranks = part.groupby("role")["distance"].rank(method="first")
        parts.append(part.assign(rank=ranks.clip(upper=_MAX_RANK).astype(int)))

    groups = pd.concat(parts).groupby(["role", "rank"])
    motions = groups[MOTIONS].sum()
    table = pd.DataFrame(
        {
            "occupancy": groups.size() / len(frames),
            "distance": groups["distance"].mean(),
            "fraction": groups["square"].sum() / ((gradient**2).sum() or 1.0),
        }
    )
    table[MOTIONS] = motions.div(motions.sum(axis=1), axis=0)
    return table.sort_values("fraction", ascending=False)


def _get_shell_radii(topology: md.Topology, atoms: Sequence[int]) -> np.ndarray:
    """Return the radius of each atom's first hydration shell, or 0 for a nonpolar atom."""
    ions = find_ions(topology)
    radii = {atom: _ANION_SHELL if ions[atom] in ANIONS else _CATION_SHELL for atom in ions}
    is_polar = [get_element_symbol(topology.atom(atom)) in ("N", "O", "S") for atom in atoms]
    return np.array(
        [radii.get(a, _POLAR_SHELL * polar) for a, polar in zip(atoms, is_polar, strict=True)]
    )


def _name_role(partners: np.ndarray, distance: float) -> str:
    if len(partners):
        return f"{'bridging' if len(partners) > 1 else 'bound to'} {' and '.join(partners)}"
    return _OUTER_ROLE if distance < _OUTER_SHELL else _BULK_ROLE
