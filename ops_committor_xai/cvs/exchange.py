"""Coordinates for the exchange of a water and a ligand at an ion of coordination number six."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import mdtraj as md
import numpy as np

from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.descriptor import KernelCV, require_positive
from ops_committor_xai.frames.composition import TopologyLike, as_topology, require_waters
from ops_committor_xai.frames.selections import AtomSelection, select_atom, select_atoms
from ops_committor_xai.utils.types import QuantityLike


class Neighbors(NamedTuple):
    """Atoms around an ion: x, y, z and distance (frames, count, 4), and indices (frames, count)."""

    vectors: np.ndarray
    atoms: np.ndarray

    def select(self, ranks: slice) -> Neighbors:
        return Neighbors(self.vectors[:, ranks], self.atoms[:, ranks])

    def sum_distances(self) -> np.ndarray:
        return self.vectors[:, :, 3].sum(axis=1)


class IonEnvironment:
    """The waters and the ligand around an ion in a chunk of frames, computed on first access."""

    def __init__(self, cv: IonSiteCV, xyz: np.ndarray, cells: np.ndarray, n_waters: int) -> None:
        self.cv, self.xyz, self.cells, self.n_waters = cv, xyz, cells, n_waters

    @cached_property
    def waters(self) -> Neighbors:
        """The nearest water oxygens, nearest first."""
        return self._find_nearest(self.cv._oxygens, self.n_waters)

    @cached_property
    def ligand(self) -> Neighbors:
        return self.locate_atom(self.cv.parameters["ligand"])

    @cached_property
    def exchanging(self) -> Neighbors:
        """The oxygen of the specified water, or by default the sixth nearest."""
        water_index = self.cv.parameters["exchanging"]
        if water_index is None:
            return self.waters.select(slice(5, 6))
        return self.locate_atom(self.cv._oxygens[water_index])

    @cached_property
    def hydration_shell(self) -> Neighbors:
        """The oxygens of s6. A specified water replaces the sixth nearest if it is further."""
        vectors, atoms = (array[:, :6].copy() for array in self.waters)
        is_further = self.exchanging.sum_distances() > vectors[:, 5, 3]
        vectors[is_further, 5:], atoms[is_further, 5:] = (a[is_further] for a in self.exchanging)
        return Neighbors(vectors, atoms)

    def locate_atom(self, atom: int) -> Neighbors:
        """Locate an atom. The k-th atom of an equivalent set stands for the set's k-th nearest."""
        atoms = self.cv._get_equivalent_atoms(atom)
        rank = atoms.index(atom)
        return self._find_nearest(self.cv._validate_indices(atoms), rank + 1).select(
            slice(rank, None)
        )

    def pull_back_distances(
        self, neighbors: Neighbors, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        """Add the gradient of the summed distances, times `cotangents` (frames,), to `gradient`."""
        vectors = neighbors.vectors
        derivatives = vectors[..., :3] / vectors[..., 3:] * cotangents[:, None, None]
        np.add.at(gradient, (np.arange(len(vectors))[:, None], neighbors.atoms), derivatives)
        gradient[:, self.cv._ion] -= derivatives.sum(axis=1)

    def _find_nearest(self, atoms: np.ndarray, count: int) -> Neighbors:
        from ops_committor_xai.kernels.nearest import find_nearest_atoms

        ion = np.full((len(self.xyz), 1), self.cv._ion)
        vectors, indices = find_nearest_atoms(self.xyz, self.cells, ion, atoms, count)
        return Neighbors(vectors[:, 0], atoms[indices[:, 0]])


class IonSiteCV(KernelCV):
    """Base class of the descriptors of an ion, its waters and an optional ligand."""

    @staticmethod
    def _build_site_parameters(
        topology: md.Topology,
        ion: AtomSelection,
        ligand: AtomSelection | None,
        exchanging: AtomSelection | None,
        min_count: int = 6,
    ) -> dict[str, Any]:
        """Resolve the selections to the stored parameters that all subclasses share."""
        waters = require_waters(topology, hydrogens=False, min_count=min_count)
        site: dict[str, Any] = {"ion": select_atom(topology, ion, "ion"), "waters": waters}
        site["ligand"] = None if ligand is None else select_atom(topology, ligand, "ligand")
        if site["ion"] == site["ligand"] or site["ion"] in waters:
            raise ValueError(f"ion={ion!r} must be neither the ligand nor part of a water.")
        site["exchanging"] = None
        if exchanging is not None:
            atoms = select_atoms(topology, exchanging, "exchanging")
            water_indices = np.flatnonzero(np.isin(waters, atoms).any(axis=1))
            if len(water_indices) != 1:
                raise ValueError(
                    f"exchanging={exchanging!r} selects atoms of {len(water_indices)} waters where "
                    "one is needed. Pass the index of its oxygen, such as "
                    f"exchanging={waters[0, 0]}."
                )
            site["exchanging"] = int(water_indices[0])
        return site

    def _get_equivalent_atoms(self, atom: int) -> list[int]:
        sets = self.parameters.get("equivalent_atoms", ())
        return next((atoms for atoms in sets if atom in atoms), [atom])

    @cached_property
    def _ion(self) -> np.int64:
        return self._validate_indices([self.parameters["ion"]])[0]

    @cached_property
    def _oxygens(self) -> np.ndarray:
        return self._validate_indices(np.asarray(self.parameters["waters"])[:, 0])


class HydrationDistanceCV(IonSiteCV):
    """s6, in nm: the ion's distances to five water oxygens and to the exchanging one, summed.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    ion : AtomSelection
        An MDTraj selection of exactly one atom, or that atom's index.
    exchanging : AtomSelection, optional
        An atom of the exchanging water; the five are then the nearest of the others. By default it
        is the sixth nearest, so that s6 depends on the configuration alone.

    Raises
    ------
    ValueError
        If a selection does not match exactly one atom or water, or there are fewer than six waters.

    Examples
    --------
    >>> s6 = ocx.HydrationDistanceCV("s6", topology, ion="element Mg")
    """

    def __init__(
        self,
        name: str,
        topology: TopologyLike,
        ion: AtomSelection,
        *,
        exchanging: AtomSelection | None = None,
    ) -> None:
        topology = as_topology(topology)
        site = self._build_site_parameters(topology, ion, None, exchanging)
        super().__init__(name, topology, [Column(name, atoms=(site["ion"],))], ["s6"], **site)

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        return IonEnvironment(self, xyz, cells, 6).hydration_shell.sum_distances()[:, None]

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        environment = IonEnvironment(self, xyz, cells, 6)
        environment.pull_back_distances(environment.hydration_shell, cotangents[:, 0], gradient)


class ExchangeCoordinateCV(IonSiteCV):
    """λ = atan2(s6 - s6_0, r - r_0), in radians, with r the distance from ion to ligand.

    With the defaults, which are for Mg²⁺ at a phosphate oxygen, π/2 is inner-sphere binding,
    0 outer-sphere binding, and 0.8 the saddle between them.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    ion : AtomSelection
        An MDTraj selection of exactly one atom, or that atom's index.
    ligand : AtomSelection
        An MDTraj selection of exactly one atom, or that atom's index.
    exchanging : AtomSelection, optional
        As for `HydrationDistanceCV`.
    s6_0 : QuantityLike
        s6 of the complete hydration shell, in nm.
    r_0 : QuantityLike
        Distance from the ion to the bound ligand, in nm.

    Raises
    ------
    ValueError
        If a selection does not match exactly one atom or water, or there are fewer than six waters.

    Examples
    --------
    >>> cv = ocx.ExchangeCoordinateCV("lambda", topology, "element Mg", "resid 1 and name OP1")
    """

    def __init__(
        self,
        name: str,
        topology: TopologyLike,
        ion: AtomSelection,
        ligand: AtomSelection,
        *,
        exchanging: AtomSelection | None = None,
        s6_0: QuantityLike = 1.18,
        r_0: QuantityLike = 0.18,
    ) -> None:
        topology = as_topology(topology)
        site = self._build_site_parameters(
            topology, ion, select_atom(topology, ligand, "ligand"), exchanging
        )
        site |= {"s6_0": require_positive(s6_0, "s6_0"), "r_0": require_positive(r_0, "r_0")}
        column = Column(name, atoms=(site["ion"], site["ligand"]))
        super().__init__(name, topology, [column], ["lambda"], **site)

    def _compute_offsets(self, environment: IonEnvironment) -> tuple[np.ndarray, np.ndarray]:
        return (
            environment.hydration_shell.sum_distances() - self.parameters["s6_0"],
            environment.ligand.sum_distances() - self.parameters["r_0"],
        )

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        return np.arctan2(*self._compute_offsets(IonEnvironment(self, xyz, cells, 6)))[:, None]

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        environment = IonEnvironment(self, xyz, cells, 6)
        s6, r = self._compute_offsets(environment)
        scaled = cotangents[:, 0] / (s6**2 + r**2)
        environment.pull_back_distances(environment.hydration_shell, r * scaled, gradient)
        environment.pull_back_distances(environment.ligand, -s6 * scaled, gradient)


class ExchangeAngleCV(IonSiteCV):
    """The angle at the ion between the ligand and the exchanging water's oxygen, in radians.

    At the transition state it distinguishes direct (same-side) exchange from indirect exchange.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    ion : AtomSelection
        An MDTraj selection of exactly one atom, or that atom's index.
    ligand : AtomSelection
        An MDTraj selection of exactly one atom, or that atom's index.
    exchanging : AtomSelection, optional
        An atom of the exchanging water. By default it is the sixth nearest.

    Raises
    ------
    ValueError
        If a selection does not match exactly one atom or water, or there are fewer than six waters.
    """

    def __init__(
        self,
        name: str,
        topology: TopologyLike,
        ion: AtomSelection,
        ligand: AtomSelection,
        *,
        exchanging: AtomSelection | None = None,
    ) -> None:
        topology = as_topology(topology)
        site = self._build_site_parameters(
            topology, ion, select_atom(topology, ligand, "ligand"), exchanging
        )
        column = Column(name, atoms=(site["ligand"], site["ion"]))
        super().__init__(name, topology, [column], ["angle"], **site)

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        from ops_committor_xai.kernels.order import compute_angles_to_axis

        environment = IonEnvironment(self, xyz, cells, 6)
        return compute_angles_to_axis(environment.exchanging.vectors, environment.ligand.vectors)

    @property
    def nondifferentiable_names(self) -> list[str]:
        """The column, unless ``exchanging`` is given: it jumps when the sixth water changes."""
        return self.names if self.parameters["exchanging"] is None else []

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        from ops_committor_xai.kernels.geometry import compute_angle_terms

        oxygen = self._oxygens[self.parameters["exchanging"]]
        triples = self._validate_indices([(self.parameters["ligand"], self._ion, oxygen)])
        is_whole, links = np.zeros((1, 2), bool), np.empty((0, 2), np.int64)
        compute_angle_terms(xyz, cells, triples, is_whole, links, cotangents, gradient)
