"""Atom-centered symmetry functions as a CV."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Self

import mdtraj as md
import numpy as np

from ops_committor_xai.cvs.base import PullBack
from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.descriptor import KernelCV, require_positive, scatter_columns
from ops_committor_xai.cvs.ion_pair import select_ion_pair
from ops_committor_xai.frames.composition import (
    TopologyLike,
    as_topology,
    get_element_symbol,
    require_waters,
)
from ops_committor_xai.frames.labels import Labels
from ops_committor_xai.frames.selections import AtomSelection, select_atoms
from ops_committor_xai.utils.types import QuantityLike
from ops_committor_xai.utils.units import strip_units

if TYPE_CHECKING:
    from ops_committor_xai.kernels.harmonics import Series
    from ops_committor_xai.kernels.symmetry import SymmetryLayout, Tape

SHIFTS = tuple(tenths / 10 for tenths in range(1, 10))
G2_DEFAULT = tuple((200, shift) for shift in SHIFTS)
G5_DEFAULT = tuple(itertools.product([120], SHIFTS, [1, -1], [1, 2, 4, 8, 16, 32, 64]))

_MAX_TAPE_VALUES = 2**25
_LIQUID_DENSITY = 100.0
"""Atoms per nm³, used to estimate the magnitude of a column."""

# A shell is a center and one species (G2) or two (G5), each given by its label.
type _Shell = tuple[str, ...]


class ACSFCV(KernelCV):
    """Atom-centered symmetry functions, which describe the surroundings of chosen atoms.

    With f(r) = [cos(πr/R_c) + 1]/2 below the cutoff R_c, and w(r) = exp(-η (r - R_s)²) f(r)::

        G2 = Σ_j w(r_j)        G5 = 2^(1-ζ) Σ_{j<k} (1 + λ cos θ_jk)^ζ w(r_j) w(r_k)

    The sums run over all periodic images, so the cutoff may exceed half the box. The columns are
    G2 by center, species and parameters, and then G5 by center, pair of species and parameters.

    Parameters
    ----------
    name : str
        Name of the CV. It must be unique within an OPS storage.
    topology : TopologyLike
        MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
    centers : AtomSelection
        Center atoms, each of which gets a full set of columns.
    species : Mapping[str, AtomSelection] or Sequence[str]
        Element symbols such as ``["O", "H"]``, or a selection for each label.
    g2 : Iterable[Sequence[QuantityLike]]
        Tuples (η, R_s), in nm⁻² and nm. By default, η = 200 and R_s = 0.1 … 0.9.
    g5 : Iterable[Sequence[QuantityLike]]
        Tuples (η, R_s, λ, ζ). By default, η = 120, the same R_s, λ = ±1 and ζ = 1, 2, 4 … 64.
    cutoff : QuantityLike
        R_c, in nm.

    Raises
    ------
    ValueError
        If a selection is empty, two species share atoms, or a parameter is out of range.

    Examples
    --------
    >>> cv = ocx.ACSFCV("acsf", topology, centers="element Na", species=["O", "H"], cutoff=0.8)
    """

    _atoms_per_thread = 5_000

    def __init__(
        self,
        name: str,
        topology: TopologyLike,
        centers: AtomSelection,
        species: Mapping[str, AtomSelection] | Sequence[str],
        *,
        g2: Iterable[Sequence[QuantityLike]] = G2_DEFAULT,
        g5: Iterable[Sequence[QuantityLike]] = G5_DEFAULT,
        cutoff: QuantityLike = 1.0,
    ) -> None:
        topology = as_topology(topology)
        labels = Labels(topology)
        atoms = {
            labels.get_atom_label(atom): atom for atom in select_atoms(topology, centers, "centers")
        }
        if not isinstance(species, Mapping):
            symbols = [species] if isinstance(species, str) else species
            species = {symbol: f"element {symbol}" for symbol in symbols}
        members = {
            label: select_atoms(topology, selection, f"species[{label!r}]")
            for label, selection in species.items()
        }
        g5 = list(g5)
        for a, b in itertools.combinations(members, 2):
            if g5 and set(members[a]) & set(members[b]):
                raise ValueError(
                    f"The species {a!r} and {b!r} share atoms. Assign each atom to one species."
                )
        pairs = list(itertools.combinations_with_replacement(members, 2))
        shells: list[_Shell] = list(itertools.product(atoms, members))
        shells += [(center, a, b) for center in atoms for a, b in pairs]
        self._define_shells(name, topology, atoms, members, shells, g2, g5, cutoff)

    @classmethod
    def ion_pair(
        cls,
        name: str,
        topology: TopologyLike,
        cation: AtomSelection,
        anion: AtomSelection,
        *,
        g2: Iterable[Sequence[QuantityLike]] = G2_DEFAULT,
        g5: Iterable[Sequence[QuantityLike]] = G5_DEFAULT,
        cutoff: QuantityLike = 1.0,
    ) -> Self:
        """Build the symmetry functions of two ions in water: 1,296 with the default parameters.

        For NaCl, 36 G2 (Na-O, Na-H, Cl-O, Cl-H) come first, and then 1,260 G5 with the center in
        the middle: O-Na-O, O-Na-H, H-Na-H, Cl-Na-H, Cl-Na-O, O-Cl-O, O-Cl-H, H-Cl-H, Na-Cl-H and
        Na-Cl-O. Within each, R_s runs slowest, then λ, then ζ.

        Parameters
        ----------
        name : str
            Name of the CV. It must be unique within an OPS storage.
        topology : TopologyLike
            MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file.
        cation : AtomSelection
            An MDTraj selection of exactly one atom, or that atom's index.
        anion : AtomSelection
            An MDTraj selection of exactly one atom, or that atom's index.
        g2 : Iterable[Sequence[QuantityLike]]
            Tuples (η, R_s), as for `ACSFCV`.
        g5 : Iterable[Sequence[QuantityLike]]
            Tuples (η, R_s, λ, ζ), as for `ACSFCV`.
        cutoff : QuantityLike
            R_c, in nm.

        Returns
        -------
        ACSFCV
            The symmetry functions centered on both ions.

        Raises
        ------
        ValueError
            If the selections are not two distinct atoms, the topology lacks water or its hydrogens,
            or a parameter is out of range.

        Examples
        --------
        >>> acsf = ocx.ACSFCV.ion_pair("acsf", topology, cation="element Na", anion="element Cl")
        """
        topology = as_topology(topology)
        pair = select_ion_pair(topology, cation, anion)
        waters = require_waters(topology, hydrogens=True)
        cation_label, anion_label = (get_element_symbol(topology.atom(atom)) for atom in pair)
        if len({cation_label, anion_label, "O", "H"} - {""}) < 4:
            cation_label, anion_label = map(Labels(topology).get_atom_label, pair)
        atoms = {cation_label: pair[0], anion_label: pair[1]}
        members = {"O": waters[:, 0].tolist(), "H": waters[:, 1:].ravel().tolist()}
        members |= {label: [atom] for label, atom in atoms.items()}
        shells: list[_Shell] = list(itertools.product(atoms, "OH"))
        for ion, other in ((cation_label, anion_label), (anion_label, cation_label)):
            pairs = [("O", "O"), ("O", "H"), ("H", "H"), (other, "H"), (other, "O")]
            shells += [(ion, a, b) for a, b in pairs]
        cv = cls.__new__(cls)
        cv._define_shells(name, topology, atoms, members, shells, g2, g5, cutoff)
        return cv

    def _define_shells(
        self,
        name: str,
        topology: md.Topology,
        centers: dict[str, int],
        members: dict[str, list[int]],
        shells: list[_Shell],
        g2: Iterable[Sequence[QuantityLike]],
        g5: Iterable[Sequence[QuantityLike]],
        cutoff: QuantityLike,
    ) -> None:
        cutoff = require_positive(cutoff, "cutoff")
        functions = {1: _validate_functions(g2, "g2", 2), 2: _validate_functions(g5, "g5", 4)}
        has_multiple_etas = {n: len({row[0] for row in rows}) > 1 for n, rows in functions.items()}
        species_index_by_label = {label: index for index, label in enumerate(members)}
        columns, terms = [], []
        for center, *species in shells:
            title = "-".join([*species[:-1], center, species[-1]])
            for eta, shift, *angular in functions[len(species)]:
                shell = f"{title}, {shift:g} nm" + f", η={eta:g}" * has_multiple_etas[len(species)]
                size = np.prod(
                    [
                        _estimate_weight_sum(
                            len(members[label]), topology.n_atoms, eta, shift, cutoff
                        )
                        for label in species
                    ]
                )
                columns.append(
                    Column(
                        shell + (", λ={:+g}, ζ={:g}".format(*angular) if angular else ""),
                        shell=shell,
                        atoms=(centers[center],),
                        resolution=max(float(f"{1e-5 * size:.1g}"), 1e-7),
                    )
                )
                species_indices = [species_index_by_label[label] for label in species]
                terms.append([centers[center], species_indices, eta, shift, *angular])
        KernelCV.__init__(
            self, name, topology, columns, terms, species=list(members.values()), cutoff=cutoff
        )

    @cached_property
    def _kernel_arguments(self) -> tuple[SymmetryLayout, Series, np.ndarray]:
        """The kernel's arguments, and the index of each column in its result."""
        from ops_committor_xai.kernels.harmonics import compute_power_series
        from ops_committor_xai.kernels.symmetry import SymmetryLayout

        centers = sorted({term[0] for term in self.terms})
        center_indices = {atom: index for index, atom in enumerate(centers)}
        used_species = sorted({species_index for term in self.terms for species_index in term[1]})
        members = [self.parameters["species"][species_index] for species_index in used_species]
        rows = [
            [center_indices[atom], *map(used_species.index, species_indices), *constants]
            for atom, species_indices, *constants in self.terms
        ]
        is_g2 = np.array([len(row) == 4 for row in rows])
        g2 = np.array([row for row in rows if len(row) == 4], float).reshape(-1, 4)
        g5 = np.array([row for row in rows if len(row) != 4], float).reshape(-1, 7)

        (g2_shells, g2_radial), g2_indices = _factorize(g2[:, :2], g2[:, 2:])
        (g5_shells, g5_radial, angular), g5_indices = _factorize(g5[:, :3], g5[:, 3:5], g5[:, 5:])
        is_requested = np.zeros((len(g5_shells), len(g5_radial), len(angular)), bool)
        is_requested.flat[g5_indices] = True
        order = np.empty(len(rows), int)
        order[is_g2], order[~is_g2] = g2_indices, len(g2_shells) * len(g2_radial) + g5_indices
        layout = SymmetryLayout(
            cutoff=require_positive(self.parameters["cutoff"], "cutoff"),
            centers=self._validate_indices(centers),
            atoms=self._validate_indices(np.concatenate(members)),
            species=np.repeat(
                np.arange(len(used_species), dtype=np.int64), list(map(len, members))
            ),
            n_species=len(used_species),
            g2_shells=g2_shells.astype(np.int64),
            g2_radial=g2_radial,
            g5_shells=g5_shells.astype(np.int64),
            g5_radial=g5_radial,
            g5_angular=angular,
            g5_requested=is_requested,
        )
        _validate_functions([(0, 0, *row) for row in angular], "g5", 4)
        return layout, compute_power_series(angular), order

    def _get_moments_shape(self, frame_count: int, center_count: int) -> tuple[int, ...]:
        from ops_committor_xai.kernels.harmonics import get_moments_shape

        layout, series, _ = self._kernel_arguments
        shape = get_moments_shape(series, len(layout.g5_radial))
        return frame_count, center_count, layout.n_species, *shape

    def _run_with_tape(
        self, xyz: np.ndarray, cells: np.ndarray, keep: bool
    ) -> tuple[np.ndarray, Tape]:
        from ops_committor_xai.kernels.symmetry import compute_symmetry_functions

        layout, series, order = self._kernel_arguments
        shape = self._get_moments_shape(*((len(xyz), len(layout.centers)) if keep else (1, 1)))
        moments = np.empty(shape, np.float32)
        *blocks, tape = compute_symmetry_functions(xyz, cells, layout, series, moments, keep)
        values = np.hstack([block.reshape(len(xyz), -1) for block in blocks])
        return values.take(order, axis=1), tape

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        return self._run_with_tape(xyz, cells, keep=False)[0]

    def _differentiate_kernel(
        self, xyz: np.ndarray, cells: np.ndarray
    ) -> tuple[np.ndarray, PullBack]:
        from ops_committor_xai.kernels.symmetry_gradient import pull_back_symmetry_functions

        layout, series, order = self._kernel_arguments
        shape = self._get_moments_shape(len(xyz), len(layout.centers))
        if len(xyz) > 1 and math.prod(shape) > _MAX_TAPE_VALUES:
            return super()._differentiate_kernel(xyz, cells)
        values, tape = self._run_with_tape(xyz, cells, keep=True)

        def pull_back(cotangents: np.ndarray, gradient: np.ndarray) -> None:
            g2_shape = len(layout.g2_shells), len(layout.g2_radial)
            g2_size = math.prod(g2_shape)
            scattered = scatter_columns(cotangents, order, g2_size + layout.g5_requested.size)
            g2 = scattered[:, :g2_size].reshape(len(xyz), *g2_shape).copy()
            g5 = scattered[:, g2_size:].reshape(len(xyz), *layout.g5_requested.shape).copy()
            pull_back_symmetry_functions(layout, series, tape, g2, g5, gradient)

        return values, pull_back

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        """Differentiate frame by frame, where the tape of all frames would be too large."""
        for start in range(len(xyz)):
            rows = slice(start, start + 1)
            self._differentiate_kernel(xyz[rows], cells[rows])[1](cotangents[rows], gradient[rows])


def _validate_functions(
    functions: Iterable[Sequence[QuantityLike]], keyword: str, length: int
) -> list[list[float]]:
    form = "(η, R_s) with η ≥ 0" if length == 2 else "(η, R_s, λ, ζ) with η ≥ 0, |λ| ≤ 1 and ζ > 0"
    rows = []
    for function in functions:
        row = [float(strip_units(number)) for number in function] if np.iterable(function) else []
        valid = len(row) == length and np.isfinite(row).all() and row[0] >= 0
        if not valid or (length == 4 and not (abs(row[2]) <= 1 and 0 < row[3] < 1e6)):
            raise ValueError(f"{keyword} must be a list of {form}, but contains {function}.")
        rows.append(row)
    return rows


def _factorize(*tables: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each table's distinct rows, and each row's flat index into their Cartesian product."""
    distinct, flat_indices = [], np.zeros(len(tables[0]), int)
    for table in tables:
        rows, inverse = np.unique(table, axis=0, return_inverse=True)
        distinct.append(np.ascontiguousarray(rows))
        flat_indices = flat_indices * len(rows) + inverse.ravel()
    return distinct, flat_indices


@lru_cache(maxsize=1024)
def _estimate_weight_sum(
    count: int, n_atoms: int, eta: float, shift: float, cutoff: float
) -> float:
    """Estimate Σ_j w(r_j) for a species at liquid density, or at least the maximum of w."""
    r, step = np.linspace(0, cutoff, 200, retstep=True)
    weight = np.exp(-eta * (r - shift) ** 2) * np.cos(np.pi * r / (2 * cutoff)) ** 2
    liquid_sum = _LIQUID_DENSITY * count / n_atoms * np.sum(4 * np.pi * r**2 * weight) * step
    return float(max(liquid_sum, weight.max()))
