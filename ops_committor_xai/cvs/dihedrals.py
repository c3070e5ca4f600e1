"""The dihedrals of a molecule, as sines and cosines."""

from __future__ import annotations

from functools import cached_property

import mdtraj as md
import numpy as np

from ops_committor_xai.cvs.atom_tuples import AtomTuplesCV
from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.descriptor import scatter_columns
from ops_committor_xai.frames.bond_paths import find_whole_legs
from ops_committor_xai.frames.bonds import (
    Quadruple,
    build_bond_graph,
    find_dihedrals,
    identify_backbone_angle,
)
from ops_committor_xai.frames.composition import (
    TopologyLike,
    as_topology,
    describe_composition,
    find_solute,
)
from ops_committor_xai.frames.labels import Labels
from ops_committor_xai.frames.selections import (
    AtomSelection,
    AtomTuples,
    select_atoms,
    select_tuples,
)

_MAX_MULTIPLICITY = 60


class DihedralsCV(AtomTuplesCV):
    """Sine and cosine of every dihedral of the solute.

    These are all proper dihedrals of the bond graph, and one improper at each atom with three
    neighbors. The sine and cosine of one angle form a group, and all dihedrals about one bond a
    family. An amino acid's C-N-CA-C is named ``phi``, N-CA-C-N ``psi`` and O-C-N-CA ``theta``.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    selection : AtomSelection, optional
        Atoms among which to find dihedrals. By default, all atoms except water and ions.
    quadruples : AtomTuples, optional
        Explicit dihedrals of four atoms each, which take precedence over ``selection``.

    Raises
    ------
    ValueError
        If no four selected atoms are bonded in sequence.

    Examples
    --------
    >>> cv = ocx.DihedralsCV("dihedrals", trajectory.topology)
    >>> values = cv(trajectory)
    """

    def __init__(
        self,
        name: str,
        topology: TopologyLike,
        selection: AtomSelection | None = None,
        *,
        quadruples: AtomTuples | None = None,
    ) -> None:
        topology = as_topology(topology)
        if quadruples is not None:
            dihedral_atoms = select_tuples(topology, quadruples, 4, "quadruples")
        elif selection is None:
            dihedral_atoms = find_dihedrals(topology, find_solute(topology))
        else:
            dihedral_atoms = find_dihedrals(
                topology, select_atoms(topology, selection, "selection")
            )
        if not dihedral_atoms:
            raise ValueError(
                "The selection has no dihedral: no four of its atoms are bonded in sequence. Load "
                "the topology from a file with bonds, or pass quadruples=. "
                f"{describe_composition(topology)}"
            )
        columns = _build_columns(topology, dihedral_atoms)
        terms = [[*column.atoms, column.kind == "cos_dihedral"] for column in columns]
        legs = {} if quadruples is None else find_whole_legs(topology, dihedral_atoms)
        super().__init__(name, topology, columns, terms, **legs)

    @cached_property
    def _kernel_arguments(self) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
        """The kernel's arguments, and the index of each column in its result.

        A term is four atoms, whether it is the cosine, and a multiplicity unless that is 1.
        """
        terms = np.array([[*term, 1][:6] for term in self.terms], np.int64).reshape(-1, 6)
        angles, inverse = np.unique(np.delete(terms, 4, axis=1), axis=0, return_inverse=True)
        multiplicities = angles[:, 4].clip(1, _MAX_MULTIPLICITY)
        arguments = (*self._build_legs(angles[:, :4].tolist(), 4), multiplicities)
        return arguments, 2 * inverse.ravel() + terms[:, 4]

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        from ops_committor_xai.kernels.geometry import compute_dihedral_terms

        arguments, order = self._kernel_arguments
        return compute_dihedral_terms(xyz, cells, *arguments, None, None).take(order, axis=1)

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        from ops_committor_xai.kernels.geometry import compute_dihedral_terms

        arguments, order = self._kernel_arguments
        scattered = scatter_columns(cotangents, order, 2 * len(arguments[0]))
        compute_dihedral_terms(xyz, cells, *arguments, scattered, gradient)


def _build_columns(topology: md.Topology, quadruples: list[Quadruple]) -> list[Column]:
    labels = Labels(topology)
    bond_graph = build_bond_graph(topology, {atom for atoms in quadruples for atom in atoms})
    backbone_labels = {}
    for atoms in quadruples:
        if backbone_angle := identify_backbone_angle(topology, atoms):
            backbone_labels[atoms] = (
                f"{backbone_angle[0]} {labels.get_residue_label(backbone_angle[1])}"
            )
    bond_labels = {frozenset(atoms[1:3]): label for atoms, label in backbone_labels.items()}

    columns = []
    for atoms in quadruples:
        bond = sorted(atoms[1:3])
        if sorted([atoms[0], atoms[1], atoms[3]]) == bond_graph[atoms[2]]:
            group = family = f"improper {labels.get_atom_label(atoms[2])}"
        else:
            group = backbone_labels.get(atoms) or labels.get_path_label(atoms)
            family = bond_labels.get(frozenset(bond)) or f"torsion {labels.get_path_label(bond)}"
        columns += [
            Column(
                f"{function} {group}",
                group,
                family,
                atoms=atoms,
                kind=f"{function}_dihedral",
                resolution=1e-5,
            )
            for function in ("sin", "cos")
        ]
    return columns
