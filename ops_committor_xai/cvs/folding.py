"""Descriptors of folding: native contacts, RMSD, radius of gyration and hydrogen bonds."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import mdtraj as md
import numpy as np

from ops_committor_xai.cvs.atom_groups import AtomGroupsCV, build_pair_legs, define_groups
from ops_committor_xai.cvs.atom_tuples import AtomTuplesCV
from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.descriptor import KernelCV, require_positive
from ops_committor_xai.cvs.geometry import DistancesCV
from ops_committor_xai.cvs.residues import ResiduePositionsCV
from ops_committor_xai.frames.bond_paths import find_whole_legs, trace_links
from ops_committor_xai.frames.composition import (
    TopologyLike,
    as_topology,
    find_solute,
    select_heavy_atoms,
)
from ops_committor_xai.frames.frames import FramesLike, as_frames
from ops_committor_xai.frames.labels import Labels
from ops_committor_xai.frames.selections import AtomSelection, select_atoms
from ops_committor_xai.utils.types import QuantityLike

_MIN_CONTACT_SEPARATION = 4
_CONTACT_STEEPNESS = 25.0
"""β/2 for the β = 50 nm⁻¹ of Best, Hummer and Eaton."""
_HYDROGEN_BOND_RADIUS, _HYDROGEN_BOND_STEEPNESS = 0.35, 40.0


class NoNativeContactsError(ValueError):
    """The reference structure has no contact between distant residues."""


class NativeContactsCV(AtomTuplesCV):
    """The fraction of native contacts, Q = ⟨1 / (1 + exp(50 nm⁻¹ (r - λ r₀)))⟩.

    The mean is over pairs within ``cutoff`` in the reference that are more than three residues
    apart or in different chains (Best, Hummer and Eaton, 2013).

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    reference : FramesLike
        Frames whose first frame is the native structure, and whose topology is the CV's.
    selection : AtomSelection, optional
        The atoms. By default, the solute's heavy atoms.
    cutoff : QuantityLike
        The largest native distance r₀, in nm. Use about 0.8 for Cα atoms.
    tolerance : float
        λ. Use about 1.2 for Cα atoms.

    Raises
    ------
    ValueError
        If the reference has no such contact, or ``cutoff`` or ``tolerance`` is not positive.
    """

    def __init__(
        self,
        name: str,
        reference: FramesLike,
        selection: AtomSelection | None = None,
        *,
        cutoff: QuantityLike = 0.45,
        tolerance: float = 1.8,
    ) -> None:
        from scipy.spatial import KDTree

        frame = as_frames(reference)[:1]
        topology = as_topology(frame.topology)
        atoms = _select_chain_atoms(topology, selection)
        positions = np.array(ResiduePositionsCV(name, frame, atoms).parameters["target"])
        cutoff = require_positive(cutoff, "cutoff")
        indices = KDTree(positions).query_pairs(cutoff, output_type="ndarray")
        residues = _number_residues(topology)[atoms]
        indices = indices[np.ptp(residues[indices], axis=1) >= _MIN_CONTACT_SEPARATION]
        if not len(indices):
            raise NoNativeContactsError(
                f"reference has no atoms within cutoff={cutoff} nm that are more than three "
                "residues apart. Pass a folded structure, or increase cutoff."
            )
        pairs = np.array(atoms)[np.unique(indices, axis=0)].tolist()
        distances = DistancesCV(name, topology, pairs).compute(frame)[0]
        super().__init__(
            name,
            topology,
            [Column(name, atoms=tuple(np.unique(pairs)), resolution=1e-6)],
            [pairs],
            radii=require_positive(tolerance, "tolerance") * distances,
            **find_whole_legs(topology, pairs),
        )

    @cached_property
    def _kernel_arguments(self) -> tuple[Any, ...]:
        radii = np.array(self.parameters["radii"], float).reshape(len(self.terms[0]))
        return *self._build_legs(self.terms[0], 2), radii, _CONTACT_STEEPNESS

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        from ops_committor_xai.kernels.groups import sum_pair_contacts

        sums = sum_pair_contacts(xyz, cells, *self._kernel_arguments, None, None)
        return sums[:, None] / len(self.terms[0])

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        from ops_committor_xai.kernels.groups import sum_pair_contacts

        weights = cotangents[:, 0] / len(self.terms[0])
        sum_pair_contacts(xyz, cells, *self._kernel_arguments, weights, gradient)


class DeviationCV(AtomGroupsCV):
    """The RMSD of one group from the centered positions in its term, or from a point."""

    _positions_per_batch = 20_000

    @cached_property
    def _target(self) -> np.ndarray:
        shape = len(self._groups[1]), 3
        return np.ascontiguousarray(np.broadcast_to(self.terms[0], shape), float)

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        from ops_committor_xai.kernels.groups import compute_rmsd

        values = np.empty((len(xyz), 1))
        batch_size = max(self._positions_per_batch // len(self._target), 1)
        for start in range(0, len(xyz), batch_size):
            rows = slice(start, start + batch_size)
            positions = self._gather_positions(xyz[rows], cells[rows])
            values[rows, 0] = compute_rmsd(positions, self._target)
        return values

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        positions = self._gather_positions(xyz, cells)
        positions -= positions.mean(axis=1, keepdims=True)
        u, _, vt = np.linalg.svd(np.nan_to_num(self._target.T @ positions))
        u[:, :, 2] *= np.sign(np.linalg.det(u @ vt))[:, None]
        # The rotation is optimal, so its change does not contribute.
        residuals = positions - self._target @ u @ vt
        norms = np.sqrt(len(self._target) * (residuals**2).sum(axis=(1, 2)))
        factors = cotangents[:, 0] / np.where(norms < 1e-9, np.inf, norms)
        gradient[:, self._groups[1]] += factors[:, None, None] * residuals


class RMSDCV(DeviationCV):
    """The root-mean-square deviation from a reference after optimal superposition, in nm.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    reference : FramesLike
        Frames whose first frame is the reference, and whose topology is the CV's.
    selection : AtomSelection, optional
        The atoms, with equal weights. By default, the solute's heavy atoms.

    Raises
    ------
    ValueError
        If fewer than three atoms are selected, or the reference is not finite.
    """

    def __init__(
        self, name: str, reference: FramesLike, selection: AtomSelection | None = None
    ) -> None:
        frame = as_frames(reference)[:1]
        topology = as_topology(frame.topology)
        atoms = _select_chain_atoms(topology, selection)
        fit = ResiduePositionsCV(name, frame, atoms).parameters
        target = np.array(fit["target"])
        super().__init__(
            name,
            topology,
            [Column(name, atoms=tuple(atoms), resolution=1e-5)],
            [(target - target.mean(axis=0)).tolist()],
            groups=[atoms],
            links=trace_links(dict(np.array(fit["links"]).tolist()), atoms),
        )


class RadiusOfGyrationCV(DeviationCV):
    """The root-mean-square distance of atoms from their centroid, in nm.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    selection : AtomSelection, optional
        The atoms, with equal weights. By default, the solute's heavy atoms. In a periodic box, each
        further molecule must start within half a box of the first selected atom.

    Raises
    ------
    ValueError
        If the selection is empty.
    """

    def __init__(
        self, name: str, topology: TopologyLike, selection: AtomSelection | None = None
    ) -> None:
        topology = as_topology(topology)
        atoms = _select_chain_atoms(topology, selection)
        columns = [Column(name, atoms=tuple(atoms), resolution=1e-5)]
        super().__init__(name, topology, columns, [0.0], **define_groups(topology, [atoms]))


class BackboneHydrogenBondsCV(KernelCV):
    """Smooth numbers of backbone N···O pairs within 0.35 nm, without a criterion on the angle.

    ``<name> total`` counts pairs at least three residues apart or in different chains, and
    ``<name> helical`` those from O of residue i to N of residue i + 4. Proline is not a donor.

    Parameters
    ----------
    name : str
        Name of the CV, and the prefix of its columns.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    selection : AtomSelection
        The atoms among which those named N and O are used.

    Raises
    ------
    ValueError
        If the selection has no backbone N or no backbone O.
    """

    def __init__(
        self, name: str, topology: TopologyLike, selection: AtomSelection = "protein"
    ) -> None:
        topology = as_topology(topology)
        donors, acceptors = find_backbone_sites(
            topology, select_atoms(topology, selection, "selection")
        )
        if not donors or not acceptors:
            raise ValueError(
                f"selection={selection!r:.80} has no protein atoms named N and O. Select residues "
                "with an atomistic backbone."
            )
        residues = _number_residues(topology).tolist()
        donor_by_residue = {residues[atom]: atom for atom in donors}

        def find_pairs(*offsets: int) -> list[tuple[int, int]]:
            keys = ((atom, residues[atom] + offset) for atom in acceptors for offset in offsets)
            return [(atom, donor_by_residue[key]) for atom, key in keys if key in donor_by_residue]

        columns = [
            Column(f"{name} {kind}", shell=name, atoms=(*donors, *acceptors), resolution=1e-5)
            for kind in ("total", "helical")
        ]
        terms = [["all except", find_pairs(-2, -1, 0, 1, 2)], ["only", find_pairs(4)]]
        super().__init__(name, topology, columns, terms, donors=donors, acceptors=acceptors)

    @cached_property
    def _kernel_arguments(self) -> tuple[list[np.ndarray], list[tuple[np.ndarray, ...]]]:
        """The donors and acceptors, and the pairs and radii of each column."""
        legs = [build_pair_legs(self._validate_indices(pairs)) for _, pairs in self.terms]
        sites = [self._validate_indices(self.parameters[key]) for key in ("donors", "acceptors")]
        return sites, [(*leg, np.full(len(leg[0]), _HYDROGEN_BOND_RADIUS)) for leg in legs]

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        from ops_committor_xai.kernels.groups import sum_contacts_about_points, sum_pair_contacts

        ((donors, acceptors), legs), steepness = self._kernel_arguments, _HYDROGEN_BOND_STEEPNESS
        columns = []
        for (mode, _), leg in zip(self.terms, legs, strict=True):
            values = sum_pair_contacts(xyz, cells, *leg, steepness, None, None)
            if mode == "all except":
                points = xyz.take(donors, axis=1).astype(float)
                switch = _HYDROGEN_BOND_RADIUS, steepness
                values = sum_contacts_about_points(xyz, cells, points, acceptors, *switch) - values
            columns.append(values)
        return np.column_stack(columns)

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        from ops_committor_xai.kernels.contacts import compute_coordination
        from ops_committor_xai.kernels.groups import sum_pair_contacts

        (sites, legs), steepness = self._kernel_arguments, _HYDROGEN_BOND_STEEPNESS
        for (mode, _), leg, weights in zip(self.terms, legs, cotangents.T.copy(), strict=True):
            if mode == "all except":
                site_weights = weights[:, None].repeat(len(sites[0]), axis=1)
                compute_coordination(
                    xyz, cells, *sites, _HYDROGEN_BOND_RADIUS, steepness, site_weights, gradient
                )
                weights = -weights
            sum_pair_contacts(xyz, cells, *leg, steepness, weights, gradient)


def find_backbone_sites(topology: md.Topology, indices: list[int]) -> tuple[list[int], list[int]]:
    """Find the backbone's donors and acceptors. The oxygens of a C-terminus are left out."""
    atoms = [atom for atom in map(topology.atom, indices) if atom.residue.is_protein]
    termini = {atom.residue.index for atom in topology.atoms if atom.name == "OXT"}
    return (
        [atom.index for atom in atoms if atom.name == "N" and atom.residue.name != "PRO"],
        [atom.index for atom in atoms if atom.name == "O" and atom.residue.index not in termini],
    )


def _select_chain_atoms(topology: md.Topology, selection: AtomSelection | None) -> list[int]:
    if selection is None:
        selection = select_heavy_atoms(topology, find_solute(topology))
    return select_atoms(topology, selection, "selection")


def _number_residues(topology: md.Topology) -> np.ndarray:
    """Return each atom's residue number, with a gap of ten between chains."""
    chains = Labels(topology).chains
    labels = np.array([chains.get(residue.index, "") for residue in topology.residues])
    numbers = np.cumsum(np.where(np.append(True, labels[1:] == labels[:-1]), 1, 10))
    return numbers[[atom.residue.index for atom in topology.atoms]]
