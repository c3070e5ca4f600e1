"""Coordinates that OpenMM can bias, and the restraint that the hydration distance needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import openmm

from ops_committor_xai.utils.display import DisplayMixin

SHELL_RADIUS = 0.25
"""The Mg²⁺-oxygen distance in nm beyond which the restraint acts on a first-shell water."""

# In kJ/mol/nm². The thermal width is about 0.008 nm at 300 K, and 4 fs steps are stable.
_WALL_STIFFNESS = 20_000.0


@runtime_checkable
class Exportable(Protocol):
    """A model or a formula."""

    def to_openmm(self, system: openmm.System, /) -> openmm.Force:
        """Build a force for ``system`` whose energy is q."""


@dataclass(frozen=True, repr=False)
class BiasCoordinate(DisplayMixin):
    """A coordinate for umbrella windows: a model's q, or the energy of an OpenMM force.

    Parameters
    ----------
    name : str
        Name of the coordinate.
    force : openmm.Force, CommittorModel or Formula
        Force that computes the coordinate, which is copied and never added to your system. A model
        or formula gives one through its ``to_openmm``.
    period : float
        Period of an angle, or 0 for a nonperiodic coordinate.

    Raises
    ------
    TypeError
        If ``force`` is none of these, such as an OPS CV.

    Examples
    --------
    >>> phi = ocx.BiasCoordinate.dihedral("phi", [4, 6, 8, 14])
    >>> q = ocx.BiasCoordinate("q", model)
    """

    name: str
    force: openmm.Force | Exportable
    period: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.force, openmm.Force | Exportable):
            raise TypeError(
                f"The coordinate {self.name!r} needs forces, which a {type(self.force).__name__} "
                "does not have. Pass an OpenMM force, a committor model or a formula as force."
            )

    @classmethod
    def distance(cls, name: str, first: int, second: int) -> BiasCoordinate:
        """Create the distance between two atoms.

        Parameters
        ----------
        name : str
            Name of the coordinate.
        first, second : int
            Atom indices.

        Returns
        -------
        BiasCoordinate
            The minimum-image distance, in nm.
        """
        return cls(name, _build_distance_sum_force(first, [second]))

    @classmethod
    def dihedral(cls, name: str, atoms: Sequence[int]) -> BiasCoordinate:
        """Create the dihedral angle of four atoms.

        Parameters
        ----------
        name : str
            Name of the coordinate.
        atoms : sequence of int
            Four atom indices.

        Returns
        -------
        BiasCoordinate
            The angle in radians, with period 2π.

        Raises
        ------
        ValueError
            If ``atoms`` does not have four indices.
        """
        if len(atoms) != 4:
            raise ValueError(f"atoms must hold the indices of four atoms, got {len(atoms)}.")
        force = openmm.CustomTorsionForce("theta")
        force.addTorsion(*map(int, atoms))
        return cls(name, force, 2 * math.pi)

    @classmethod
    def hydration_distance(
        cls, name: str, ion: int, shell: Sequence[int], exchanging: int
    ) -> BiasCoordinate:
        """Create s6, the sum of an ion's distances to six water oxygens.

        A force needs fixed atom indices. Use it with `hydration_restraint`, which keeps these
        oxygens the six nearest.

        Parameters
        ----------
        name : str
            Name of the coordinate.
        ion : int
            Atom index of the ion.
        shell : sequence of int
            Atom indices of the five oxygens that stay in the first shell.
        exchanging : int
            Atom index of the oxygen that enters or leaves.

        Returns
        -------
        BiasCoordinate
            The sum of distances, in nm.

        Raises
        ------
        ValueError
            If ``shell`` and ``exchanging`` are not six different atoms.
        """
        if len({*shell, exchanging}) != 6:
            raise ValueError(
                f"s6 takes six different oxygens, got shell={list(shell)} and "
                f"exchanging={exchanging}."
            )
        return cls(name, _build_distance_sum_force(ion, [*shell, exchanging]))


def hydration_restraint(
    ion: int, shell: Sequence[int], exchanging: int, oxygens: Sequence[int]
) -> list[openmm.Force]:
    """Build walls that fix an ion's hydration shell while one water enters or leaves.

    The walls exert no force while the conditions below hold, so such samples are those of the
    unrestrained system.

    Parameters
    ----------
    ion : int
        Atom index of the ion.
    shell : sequence of int
        Atom indices of the oxygens that stay within 0.25 nm of the ion.
    exchanging : int
        Atom index of the oxygen that enters or leaves.
    oxygens : sequence of int
        Atom indices of all water oxygens. Those not in ``shell`` stay farther from the ion than
        ``exchanging``.

    Returns
    -------
    list of openmm.Force
        Forces for the ``restraints`` of `UmbrellaSampler`.
    """
    shell_wall = openmm.CustomBondForce(f"{_WALL_STIFFNESS} * max(0, r - {SHELL_RADIUS})^2")
    for oxygen in shell:
        shell_wall.addBond(int(ion), int(oxygen))
    solvent_wall = openmm.CustomCompoundBondForce(
        3, f"{_WALL_STIFFNESS} * max(0, distance(p1, p2) - distance(p1, p3))^2"
    )
    for oxygen in sorted({*oxygens} - {*shell, exchanging}):
        solvent_wall.addBond([int(ion), int(exchanging), int(oxygen)])
    shell_wall.setUsesPeriodicBoundaryConditions(True)
    solvent_wall.setUsesPeriodicBoundaryConditions(True)
    return [shell_wall, solvent_wall]


def _build_distance_sum_force(center: int, others: Sequence[int]) -> openmm.Force:
    force = openmm.CustomBondForce("r")
    for other in others:
        force.addBond(int(center), int(other))
    force.setUsesPeriodicBoundaryConditions(True)
    return force
