"""Solvent potentials at solute atoms, from the force field parameters."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import openmm

from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.descriptor import KernelCV, require_positive, scatter_columns
from ops_committor_xai.cvs.force_field import NonbondedParameters, SystemLike
from ops_committor_xai.frames.composition import (
    TopologyLike,
    as_topology,
    describe_composition,
    find_solute,
)
from ops_committor_xai.frames.labels import Labels
from ops_committor_xai.frames.selections import AtomSelection, select_atoms
from ops_committor_xai.utils.exceptions import CorruptFileError, IncompatibleDataError
from ops_committor_xai.utils.types import QuantityLike
from ops_committor_xai.utils.units import strip_units

_NO_CUTOFF = 1e6


class SolventPotentialsCV(KernelCV):
    """The solvent's electrostatic potential and Lennard-Jones energy at solute atoms.

    The potentials, in kJ/mol/e, come first, and then the energies, in kJ/mol.

    Both are sums over the solvent atoms within the system's cutoff, in all periodic images. The
    potential is that of OpenMM's reaction field, which falls to zero at the cutoff; it is also used
    for Ewald systems. The energy has the system's switching function, if any, and no long-range
    correction. A system with no cutoff gives the plain sums over all atoms.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    system : SystemLike
        OpenMM system built from ``topology``, or an OPS OpenMM engine.
    atoms : AtomSelection, optional
        Atoms at which to evaluate the potentials. By default, all atoms except water and ions.
    solvent : AtomSelection
        Atoms that generate the potentials, including virtual sites.
    cutoff : QuantityLike, optional
        Cutoff in nm. By default, that of ``system``.
    lennard_jones : bool
        If False, omit the Lennard-Jones energies.

    Raises
    ------
    IncompatibleDataError
        If ``system`` and ``topology`` differ in size, or ``atoms`` and ``solvent`` share a
        molecule.
    ValueError
        If there is no solute, or ``system`` has variable charges or an unknown custom nonbonded
        force.

    Examples
    --------
    >>> cv = ocx.SolventPotentialsCV("solvent", topology, engine)
    """

    _atoms_per_thread = 10_000

    def __init__(
        self,
        name: str,
        topology: TopologyLike,
        system: SystemLike,
        atoms: AtomSelection | None = None,
        *,
        solvent: AtomSelection = "water",
        cutoff: QuantityLike | None = None,
        lennard_jones: bool = True,
    ) -> None:
        topology, nonbonded = as_topology(topology), NonbondedParameters.from_system(system)
        if len(nonbonded.atoms) != topology.n_atoms:
            raise IncompatibleDataError(
                f"system has {len(nonbonded.atoms)} particles, but topology has {topology.n_atoms} "
                "atoms. Pass the topology that the system was built from."
            )
        centers = find_solute(topology) if atoms is None else select_atoms(topology, atoms, "atoms")
        if not centers:
            raise ValueError(
                "topology has no solute. Select atoms with atoms=. "
                f"{describe_composition(topology)}"
            )
        solvent_atoms = sorted(set(select_atoms(topology, solvent, "solvent")) - set(centers))
        if not solvent_atoms or nonbonded.find_exception(centers, solvent_atoms):
            raise IncompatibleDataError(
                "atoms and solvent must be in different molecules. Narrow one of the selections."
            )

        type_atoms, atom_types = nonbonded.find_atom_types(solvent_atoms)
        labels = Labels(topology)
        columns = [
            Column(f"electrostatic potential {labels.get_atom_label(a)}", atoms=(a,))
            for a in centers
        ]
        terms: list[list[Any]] = [[atom, None] for atom in centers]
        if lennard_jones:
            columns += [
                Column(f"Lennard-Jones {labels.get_atom_label(a)}", atoms=(a,)) for a in centers
            ]
            pairs = nonbonded.compute_lennard_jones(centers, type_atoms).tolist()
            terms += [[atom, row] for atom, row in zip(centers, pairs, strict=True)]
        super().__init__(
            name,
            topology,
            columns,
            terms,
            solvent=solvent_atoms,
            kinds=atom_types,
            charges=nonbonded.atoms[type_atoms, 0],
            **_build_cutoff_parameters(nonbonded, cutoff),
        )

    @cached_property
    def _kernel_arguments(self) -> tuple[tuple[Any, ...], np.ndarray]:
        """The kernel's arguments, and the index of each column in its result."""
        parameters = self.parameters
        centers, center_indices = np.unique([atom for atom, _ in self.terms], return_inverse=True)
        charges, atom_types = (
            np.array(parameters["charges"], float),
            np.array(parameters["kinds"], np.int64),
        )
        if (
            len(atom_types) != len(parameters["solvent"])
            or not np.isin(atom_types, range(len(charges))).all()
        ):
            raise CorruptFileError(
                f"The stored solvent of the CV {self.name!r} is damaged. Restore its file from a "
                "backup, or define the CV again."
            )
        coefficients = np.zeros((len(centers), len(charges), 2))
        for center_index, (_, pairs) in zip(center_indices, self.terms, strict=True):
            if pairs is not None:
                coefficients[center_index] = pairs
        atoms = self._validate_indices(centers), self._validate_indices(parameters["solvent"])
        ranges = (
            require_positive(parameters["cutoff"], "cutoff"),
            parameters["switch"],
            tuple(parameters["reaction_field"]),
        )
        order = 2 * center_indices + [pairs is not None for _, pairs in self.terms]
        return (*atoms, atom_types, charges, coefficients, *ranges), order

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        from ops_committor_xai.kernels.potentials import compute_solvent_potentials

        arguments, order = self._kernel_arguments
        values = compute_solvent_potentials(xyz, cells, *arguments, None, None)
        return values.reshape(len(xyz), -1).take(order, axis=1)

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        from ops_committor_xai.kernels.potentials import compute_solvent_potentials

        arguments, order = self._kernel_arguments
        scattered = scatter_columns(cotangents, order, 2 * len(arguments[0]))
        compute_solvent_potentials(
            xyz, cells, *arguments, scattered.reshape(len(xyz), -1, 2), gradient
        )


def _build_cutoff_parameters(
    nonbonded: NonbondedParameters, cutoff: QuantityLike | None
) -> dict[str, Any]:
    force = nonbonded.force
    convention: dict[str, Any] = {"periodic": force.usesPeriodicBoundaryConditions()}
    has_cutoff = force.getNonbondedMethod() != openmm.NonbondedForce.NoCutoff
    if cutoff is None and not has_cutoff:
        return convention | {
            "cutoff": _NO_CUTOFF,
            "switch": _NO_CUTOFF,
            "reaction_field": [0.0] * 2,
        }
    system_cutoff = strip_units(force.getCutoffDistance())
    cutoff = system_cutoff if cutoff is None else require_positive(cutoff, "cutoff")
    switching = nonbonded.custom[0] if nonbonded.custom else force
    width = 0.0
    if has_cutoff and switching.getUseSwitchingFunction():
        width = system_cutoff - strip_units(switching.getSwitchingDistance())
    dielectric = force.getReactionFieldDielectric()
    k_rf = (dielectric - 1) / (2 * dielectric + 1) / cutoff**3
    reaction_field = [k_rf, 1 / cutoff + k_rf * cutoff**2]
    return convention | {
        "cutoff": cutoff,
        "switch": cutoff - width,
        "reaction_field": reaction_field,
    }
