"""The structure of the water around an ion."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import mdtraj as md
import numpy as np

from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.exchange import IonEnvironment, IonSiteCV, Neighbors
from ops_committor_xai.frames.bonds import build_bond_graph
from ops_committor_xai.frames.composition import (
    TopologyLike,
    as_topology,
    find_solute,
    get_element_symbol,
)
from ops_committor_xai.frames.equivalence import AtomEquivalence
from ops_committor_xai.frames.labels import Labels
from ops_committor_xai.frames.selections import AtomSelection, select_atoms
from ops_committor_xai.utils.exceptions import CorruptFileError

_SHELLS = ("first shell", "second shell")
# Sums of distances are continuous. The other columns jump when two waters exchange their ranks.
_DISTANCE_KINDS = ("distance", "atom", "s6", "difference")


class HydrationShellCV(IonSiteCV):
    """Distances, angles, order and hydrogen bonds of the waters nearest to an ion.

    Waters are ranked in each frame by their oxygen's distance to the ion, so no column depends
    on the order of the waters. The columns are, in order:

    - the distance of each of the nearest waters, and its angle at the ion to the ligand;
    - the distances to the ligand and to ``others``, s6, and the ligand's distance minus the
      exchanging water's;
    - for each shell, the Steinhardt parameters q3, q4 and q6 about the ion, and its waters' mean
      tetrahedral order, each among its four nearest waters;
    - the numbers of hydrogen bonds within each shell, between the shells, and between water and
      the exchanging water, the ligand and the solute. A bond has donor and acceptor (N or O)
      within 0.35 nm, and the hydrogen within 30° of their line as seen from the donor.

    Columns that need a ligand, a solute or hydrogens are omitted if there are none.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    ion : AtomSelection
        An MDTraj selection of exactly one atom, or that atom's index.
    ligand : AtomSelection, optional
        An MDTraj selection of exactly one atom, or that atom's index. By default there is no
        ligand.
    others : AtomSelection, optional
        Further atoms whose distances to the ion are columns, such as solute atoms and the
        counter-ion.
    exchanging : AtomSelection, optional
        An atom of the exchanging water. By default it is the sixth nearest.
    n_waters : int
        Number of nearest waters that get a distance and an angle column.
    shells : tuple[int, int]
        Numbers of waters in the first and the second shell.
    symmetrize : bool
        If True, equivalent atoms such as carboxylate oxygens are ranked by distance like the
        waters. The ligand is then the nearest atom that is equivalent to ``ligand``.

    Raises
    ------
    ValueError
        If a selection is invalid, a count is not positive, or the topology has too few waters.

    Examples
    --------
    >>> cv = ocx.HydrationShellCV("shell", topology, "element Mg", "resid 1 and name OP1")
    """

    _atoms_per_thread = 20_000

    def __init__(
        self,
        name: str,
        topology: TopologyLike,
        ion: AtomSelection,
        ligand: AtomSelection | None = None,
        *,
        others: AtomSelection | None = None,
        exchanging: AtomSelection | None = None,
        n_waters: int = 20,
        shells: tuple[int, int] = (6, 12),
        symmetrize: bool = False,
    ) -> None:
        if n_waters < 1 or len(shells) != 2 or min(shells) < 1:
            raise ValueError(
                "n_waters must be positive and shells must be two positive counts, such as (6, "
                f"12), got n_waters={n_waters} and shells={shells}."
            )
        topology = as_topology(topology)
        site = self._build_site_parameters(
            topology, ion, ligand, exchanging, max(n_waters, sum(shells), 6)
        )
        site["shells"] = list(shells)
        site["solute_sites"] = _find_polar_sites(topology, find_solute(topology))
        ligands = [] if ligand is None else [site["ligand"]]
        atoms = ligands + ([] if others is None else select_atoms(topology, others, "others"))
        atoms = [atom for atom in dict.fromkeys(atoms) if atom != site["ion"]]
        if symmetrize:
            site["equivalent_atoms"] = _find_equivalent_atoms(topology, atoms)
        sets = site.get("equivalent_atoms", [])
        ligands = next((members for members in sets if site["ligand"] in members), ligands)
        site["ligand_sites"] = _find_polar_sites(topology, ligands)
        terms_by_name = _build_terms(Labels(topology), site, atoms, n_waters)
        ranked_atoms = {atom for members in sets for atom in members}
        columns = [
            Column(
                label,
                atoms=(site["ion"], term[1]),
                kind="" if term[1] in ranked_atoms else "distance",
            )
            if term[0] == "atom"
            else Column(label, atoms=(site["ion"],))
            for label, term in terms_by_name.items()
        ]
        super().__init__(name, topology, columns, terms_by_name.values(), **site)

    @cached_property
    def _n_waters(self) -> int:
        """The number of nearest waters that the columns require."""
        ranks = [term[1] + 1 for term in self.terms if term[0] in ("distance", "angle")]
        needs_shells = any(term[0] in ("steinhardt", "tetrahedral", "bonds") for term in self.terms)
        return max(6, sum(self.parameters["shells"]) * needs_shells, *ranks)

    @cached_property
    def _sites(self) -> dict[str, np.ndarray]:
        """Each water, polar solute atom and ligand, as a row: the heavy atom and its hydrogens."""
        keys = ("waters", "solute_sites", "ligand_sites")
        sites = {key: np.array(self.parameters[key], np.int64) for key in keys}
        for rows in sites.values():
            if rows.size:
                self._validate_indices(rows[:, 0])
                self._validate_indices(np.maximum(rows, 0))
        return sites

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        evaluator = _ShellEvaluator(self, xyz, cells, self._n_waters)
        return np.column_stack([evaluator.compute_term(*term) for term in self.terms])

    @property
    def nondifferentiable_names(self) -> list[str]:
        """The angles, order parameters and hydrogen bond counts, which are discontinuous."""
        columns = zip(self.columns, self.terms, strict=True)
        return [column.name for column, term in columns if term[0] not in _DISTANCE_KINDS]

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        evaluator = _ShellEvaluator(self, xyz, cells, self._n_waters)
        for term, column in zip(self.terms, cotangents.T, strict=True):
            for sign, neighbors in evaluator.find_summands(*term):
                evaluator.pull_back_distances(neighbors, sign * column, gradient)


class _ShellEvaluator(IonEnvironment):
    """Evaluator of the terms of a `HydrationShellCV`."""

    cv: HydrationShellCV

    def find_summands(self, kind: str, *arguments: Any) -> list[tuple[int, Neighbors]]:
        """Find the signs and atoms of a term that is a sum of distances from the ion."""
        match kind:
            case "distance":
                return [(1, self.waters.select(slice(arguments[0], arguments[0] + 1)))]
            case "atom":
                return [(1, self.locate_atom(arguments[0]))]
            case "s6":
                return [(1, self.hydration_shell)]
        return [(1, self.ligand), (-1, self.exchanging)]

    def compute_term(self, kind: str, *arguments: Any) -> np.ndarray:
        from ops_committor_xai.kernels.order import compute_steinhardt_order

        if kind in _DISTANCE_KINDS:
            summands = self.find_summands(kind, *arguments)
            return np.sum([sign * atoms.sum_distances() for sign, atoms in summands], axis=0)
        match kind:
            case "angle":
                return self._angles[:, arguments[0]]
            case "steinhardt":
                return compute_steinhardt_order(self._get_shell(arguments[0]).vectors, arguments[1])
            case "tetrahedral":
                return self._compute_tetrahedral_order(arguments[0]) + self._nan_where_unranked
            case "bonds":
                return self._count_bonds(*arguments) + self._nan_where_unranked
        raise CorruptFileError(
            f"The stored CV {self.cv.name!r} has the unknown column kind {kind!r}. Define the CV "
            "again."
        )

    @cached_property
    def _angles(self) -> np.ndarray:
        from ops_committor_xai.kernels.order import compute_angles_to_axis

        return compute_angles_to_axis(self.waters.vectors, self.ligand.vectors)

    @property
    def _nan_where_unranked(self) -> np.ndarray:
        return 0 * self.waters.vectors[:, 0, 3]

    def _get_shell(self, shell: int) -> Neighbors:
        first, second = self.cv.parameters["shells"]
        return self.waters.select(slice(first, first + second) if shell else slice(first))

    def _find_water_indices(self, oxygens: Neighbors) -> np.ndarray:
        order = np.argsort(self.cv._oxygens)
        return order[np.searchsorted(self.cv._oxygens, oxygens.atoms, sorter=order)]

    def _compute_tetrahedral_order(self, shell: int) -> np.ndarray:
        from ops_committor_xai.kernels.nearest import find_nearest_atoms
        from ops_committor_xai.kernels.order import compute_tetrahedral_order

        oxygens, centers = self.cv._oxygens, np.ascontiguousarray(self._get_shell(shell).atoms)
        vectors, _ = find_nearest_atoms(self.xyz, self.cells, centers, oxygens, 5)
        # The nearest oxygen is the center itself.
        return compute_tetrahedral_order(vectors[:, :, 1:]).mean(axis=1)

    def _count_bonds(self, first: int | str, second: int | None) -> np.ndarray:
        """Count hydrogen bonds of `first` (shell or sites) with `second` (shell or all water)."""
        from ops_committor_xai.kernels.contacts import count_hydrogen_bonds

        waters, n_frames = self.cv._sites["waters"], len(self.xyz)
        if first == "exchanging":
            sites = waters[self._find_water_indices(self.exchanging)]
        elif isinstance(first, str):
            sites = np.tile(self.cv._sites[first], (n_frames, 1, 1))
        else:
            sites = waters[self._find_water_indices(self._get_shell(first))]
        if second is None:
            partners = np.tile(np.arange(len(waters), dtype=np.int64), (n_frames, 1))
        else:
            partners = self._find_water_indices(self._get_shell(second))
        count = count_hydrogen_bonds(
            self.xyz, self.cells, np.ascontiguousarray(sites), waters, partners
        )
        return count / 2 if first == second else count


def _build_terms(
    labels: Labels, site: dict[str, Any], atoms: list[int], n_waters: int
) -> dict[str, list[Any]]:
    """Map the name of each column to its term."""
    ion = labels.get_atom_label(site["ion"])
    ligand = None if site["ligand"] is None else labels.get_atom_label(site["ligand"])
    ranks = range(n_waters)
    terms: dict[str, list[Any]] = {f"distance {ion}-water {k + 1}": ["distance", k] for k in ranks}
    if ligand:
        terms |= {f"angle {ligand}-{ion}-water {k + 1}": ["angle", k] for k in ranks}
    terms |= {f"distance {ion}-{labels.get_atom_label(atom)}": ["atom", atom] for atom in atoms}
    terms[f"s6 {ion}"] = ["s6"]
    if ligand:
        terms[f"r - r_exchanging {ion}"] = ["difference"]
    for k, shell in enumerate(_SHELLS):
        terms |= {f"q{n} {ion} {shell}": ["steinhardt", k, n] for n in (3, 4, 6)}
        terms[f"tetrahedral order {ion} {shell}"] = ["tetrahedral", k]
    if (site["waters"] >= 0).all():
        terms |= {f"H-bonds in {ion} {shell}": ["bonds", k, k] for k, shell in enumerate(_SHELLS)}
        terms[f"H-bonds between {ion} shells"] = ["bonds", 0, 1]
        terms[f"H-bonds of {ion} exchanging water"] = ["bonds", "exchanging", None]
        if site["ligand_sites"]:
            terms[f"H-bonds {ligand}-water"] = ["bonds", "ligand_sites", None]
        if site["solute_sites"]:
            terms["H-bonds solute-water"] = ["bonds", "solute_sites", None]
    return terms


def _find_equivalent_atoms(topology: md.Topology, atoms: list[int]) -> list[list[int]]:
    """Return the sets of atoms that are equivalent to `atoms`, with those first and in order."""
    orbits = AtomEquivalence(topology, find_solute(topology)).find_orbits(zip(atoms))
    sets = [[atom for (atom,) in orbit] for orbit in orbits if len(orbit) > 1]
    return [sorted(members, key=[*atoms, *members].index) for members in sets]


def _find_polar_sites(topology: md.Topology, atoms: list[int]) -> list[list[int]]:
    """Return a row per N and O in `atoms`: its index, then its hydrogens, padded with -1."""
    polar = [atom for atom in atoms if get_element_symbol(topology.atom(atom)) in ("N", "O")]
    hydrogens = {atom.index for atom in topology.atoms if polar and get_element_symbol(atom) == "H"}
    bonded = build_bond_graph(topology, [*polar, *hydrogens])
    return [[atom, *(h for h in bonded[atom] if h in hydrogens), *[-1] * 4][:5] for atom in polar]
