"""The nonbonded parameters of an OpenMM system, as arrays."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
import openmm
from openpathsampling.engines.openmm import Engine as OpenMMEngine

from ops_committor_xai.utils.units import strip_units

# CHARMM's and Amber's pair-specific (NBFIX) terms: how OpenMM writes them, and the power of its
# table `acoef` that is C12.
_TABULATED_POWERS = {
    "acoef(type1,type2)/r^12-bcoef(type1,type2)/r^6": 1,
    "(a/r6)^2-b/r6;r6=r^6;a=acoef(type1,type2);b=bcoef(type1,type2)": 2,
}


type SystemLike = openmm.System | OpenMMEngine
"""An OpenMM system, or an OPS OpenMM engine, which has one."""


class UnsupportedForceFieldError(ValueError):
    """The nonbonded interactions of a system are not fixed charges and Lennard-Jones terms."""


@dataclass(frozen=True)
class NonbondedParameters:
    """Parameters of the interaction between two atoms of different molecules.

    Attributes
    ----------
    force : openmm.NonbondedForce
    atoms : array (atoms, 3)
        Charge, σ and ε.
    custom : list of openmm.CustomNonbondedForce
    """

    force: openmm.NonbondedForce
    atoms: np.ndarray
    custom: list[openmm.CustomNonbondedForce]

    @classmethod
    def from_system(cls, system: SystemLike) -> Self:
        """Read the parameters from an OpenMM system or an OPS OpenMM engine."""
        system = getattr(system, "system", system)
        if not isinstance(system, openmm.System):
            raise TypeError(
                f"system must be an openmm.System or an OPS OpenMM engine, got {system!r}."
            )
        forces = [f for f in system.getForces() if isinstance(f, openmm.NonbondedForce)]
        if len(forces) != 1 or forces[0].getNumParticleParameterOffsets():
            raise UnsupportedForceFieldError(
                "Solvent potentials require fixed charges: system must have exactly one "
                "NonbondedForce, without parameter offsets. Build a system for this CV from the "
                "unmodified force field."
            )
        rows = map(forces[0].getParticleParameters, range(system.getNumParticles()))
        atoms = np.array([[strip_units(value) for value in row] for row in rows])
        custom = [f for f in system.getForces() if isinstance(f, openmm.CustomNonbondedForce)]
        return cls(forces[0], atoms, custom)

    def find_atom_types(self, atoms: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return one atom per distinct parameter set, and the type index of each of `atoms`."""
        table = self.atoms[atoms]
        for force in self.custom:
            table = np.hstack([table, [force.getParticleParameters(atom) for atom in atoms]])
        _, first, type_indices = np.unique(table, axis=0, return_index=True, return_inverse=True)
        return np.array(atoms)[first], type_indices.ravel()

    def compute_lennard_jones(self, first: list[int], second: np.ndarray) -> np.ndarray:
        """Compute C12 and C6 between two lists of atoms, as an array (first, second, 2)."""
        sigma = np.add.outer(self.atoms[first, 1], self.atoms[second, 1]) / 2
        epsilon = np.sqrt(np.outer(self.atoms[first, 2], self.atoms[second, 2]))
        pairs = 4 * epsilon[..., None] * sigma[..., None] ** np.array([12, 6])
        for force in self.custom:
            pairs += _read_tabulated_coefficients(force, first, second)
        return pairs

    def find_exception(self, first: list[int], second: list[int]) -> tuple[int, int] | None:
        """Find a nonbonded exception, such as a bond, between `first` and `second`."""
        first_atoms, second_atoms = set(first), set(second)
        for index in range(self.force.getNumExceptions()):
            a, b, *_ = self.force.getExceptionParameters(index)
            if (a in first_atoms and b in second_atoms) or (b in first_atoms and a in second_atoms):
                return a, b
        return None


def _read_tabulated_coefficients(
    force: openmm.CustomNonbondedForce, first: list[int], second: np.ndarray
) -> np.ndarray:
    power = _TABULATED_POWERS.get("".join(force.getEnergyFunction().split()).rstrip(";"))
    if power is None or force.getNumInteractionGroups():
        raise UnsupportedForceFieldError(
            f"system has a custom nonbonded force, {force.getEnergyFunction()!r}, so its "
            "Lennard-Jones energy is unknown. Pass lennard_jones=False to compute only the "
            "electrostatic potential."
        )
    types = [
        [int(force.getParticleParameters(int(atom))[0]) for atom in atoms]
        for atoms in (first, second)
    ]
    tables = {}
    for index in range(force.getNumTabulatedFunctions()):
        width, _, values = force.getTabulatedFunction(index).getFunctionParameters()
        table = np.reshape(values, (width, -1))
        tables[force.getTabulatedFunctionName(index)] = table[np.ix_(*types)]
    return np.stack([tables["acoef"] ** power, tables["bcoef"]], axis=-1)
