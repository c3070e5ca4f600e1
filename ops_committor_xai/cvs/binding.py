"""Descriptors of binding: the pose of a guest relative to a host, and the waters in a cavity."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ops_committor_xai.cvs.atom_groups import AtomGroupsCV, build_pair_legs, define_groups
from ops_committor_xai.cvs.base import PullBack
from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.descriptor import require_positive, scatter_columns
from ops_committor_xai.frames.composition import TopologyLike, as_topology, require_waters
from ops_committor_xai.frames.selections import AtomSelection, select_atoms
from ops_committor_xai.utils.types import QuantityLike

_POSE_LABELS = ("separation", "host orientation", "guest orientation", "relative orientation")


class BindingPoseCV(AtomGroupsCV):
    """The separation and orientation of two groups, independent of the numbering of their atoms.

    ``separation`` is the minimum-image distance between the centroids, in nm. With u its direction
    and G a group's gyration tensor divided by its trace, ``host orientation`` and
    ``guest orientation`` are u·G·u: cos² of the angle to the axis of a rod, and zero along the
    normal of a disk. ``relative orientation`` is tr(G_host G_guest), largest for parallel axes.
    A single atom has G = 0.

    Parameters
    ----------
    name : str
        Name of the CV, and the prefix of its columns.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    host : AtomSelection
        The atoms of the host, or of a protein's binding site, with equal weights.
    guest : AtomSelection
        The atoms of the guest, with equal weights.

    Raises
    ------
    ValueError
        If a selection is empty, or the two share an atom.
    """

    def __init__(
        self, name: str, topology: TopologyLike, host: AtomSelection, guest: AtomSelection
    ) -> None:
        topology = as_topology(topology)
        groups = [select_atoms(topology, host, "host"), select_atoms(topology, guest, "guest")]
        if shared_atoms := set(groups[0]) & set(groups[1]):
            raise ValueError(
                f"host and guest both contain {topology.atom(min(shared_atoms))}. Pass disjoint "
                "selections."
            )
        columns = [
            Column(f"{name} {label}", atoms=(*groups[0], *groups[1]), resolution=1e-5)
            for label in _POSE_LABELS
        ]
        super().__init__(name, topology, columns, range(4), **define_groups(topology, groups))

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        return self._differentiate_kernel(xyz, cells)[0]

    def _differentiate_kernel(
        self, xyz: np.ndarray, cells: np.ndarray
    ) -> tuple[np.ndarray, PullBack]:
        from ops_committor_xai.kernels.groups import compute_group_moments

        _, atoms, sizes = self._groups
        positions = self._gather_positions(xyz, cells)
        offsets, tensors = compute_group_moments(positions, cells, sizes)
        separations = np.linalg.norm(offsets[:, 1], axis=1, keepdims=True)
        divisors = np.where(separations == 0, np.inf, separations)
        directions = offsets[:, 1] / divisors
        traces = np.einsum("fgii->fg", tensors)[..., None, None]
        traces = np.where(traces < 1e-12, np.inf, traces)
        tensors /= traces
        projections = np.einsum("fgij,fj->fgi", tensors, directions)
        orientations = np.einsum("fgi,fi->fg", projections, directions)
        overlaps = np.einsum("fij,fij->f", tensors[:, 0], tensors[:, 1])
        values = np.column_stack([separations, orientations, overlaps])

        def pull_back(cotangents: np.ndarray, gradient: np.ndarray) -> None:
            weights = scatter_columns(cotangents, np.array(self.terms), 4)
            tangents = projections - orientations[..., None] * directions[:, None]
            force = 2 * np.einsum("fg,fgi->fi", weights[:, 1:3], tangents) / divisors
            force += weights[:, :1] * directions
            self._add_center_gradient(np.stack([-force, force], axis=1), gradient)
            slopes = np.einsum("fg,fi,fj->fgij", weights[:, 1:3], directions, directions)
            slopes += weights[:, 3, None, None, None] * tensors[:, ::-1]
            slopes -= (slopes * tensors).sum(axis=(2, 3), keepdims=True) * np.eye(3)
            for group, members in enumerate(np.split(np.arange(len(atoms)), sizes[:1])):
                centered = positions[:, members] - positions[:, members].mean(1, keepdims=True)
                gradient[:, atoms[members]] += 2 * centered @ (slopes / traces)[:, group]

        return values.take(self.terms, axis=1), pull_back


class CavityWatersCV(AtomGroupsCV):
    """The smooth number of water oxygens within a sphere about the centroid of a cavity's atoms.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    cavity : AtomSelection
        The atoms that surround the cavity, with equal weights.
    radius : QuantityLike
        The minimum-image distance at which a water counts one half, in nm.
    steepness : QuantityLike
        As in `CoordinationCV`, in nm⁻¹.

    Raises
    ------
    ValueError
        If ``cavity`` is empty, there is no water, or ``radius`` or ``steepness`` is not positive.
    """

    def __init__(
        self,
        name: str,
        topology: TopologyLike,
        cavity: AtomSelection,
        radius: QuantityLike = 0.4,
        *,
        steepness: QuantityLike = 30.0,
    ) -> None:
        topology = as_topology(topology)
        atoms = select_atoms(topology, cavity, "cavity")
        super().__init__(
            name,
            topology,
            [Column(name, atoms=tuple(atoms), resolution=1e-6)],
            [require_positive(radius, "radius")],
            oxygens=require_waters(topology, hydrogens=False)[:, 0],
            steepness=require_positive(steepness, "steepness"),
            **define_groups(topology, [atoms]),
        )

    @cached_property
    def _kernel_arguments(self) -> tuple[np.ndarray, float, float]:
        oxygens = self._validate_indices(self.parameters["oxygens"])
        return oxygens, float(self.terms[0]), float(self.parameters["steepness"])

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        from ops_committor_xai.kernels.groups import sum_contacts_about_points

        centers = self._compute_centers(xyz, cells)
        return sum_contacts_about_points(xyz, cells, centers, *self._kernel_arguments)[:, None]

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        from ops_committor_xai.kernels.groups import sum_pair_contacts

        oxygens, radius, steepness = self._kernel_arguments
        count = len(oxygens)
        points = np.hstack([xyz.take(oxygens, axis=1), self._compute_centers(xyz, cells)])
        legs = build_pair_legs(np.column_stack([np.full(count, count), np.arange(count)]))
        radii, weights = np.full(count, radius), cotangents[:, 0].copy()
        point_gradient = np.zeros_like(points)
        sum_pair_contacts(points, cells, *legs, radii, steepness, weights, point_gradient)
        gradient[:, oxygens] += point_gradient[:, :-1]
        self._add_center_gradient(point_gradient[:, -1:], gradient)
