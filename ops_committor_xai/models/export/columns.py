"""Translation of descriptor columns into the definitions of a `Program`."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np

from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.descriptor import KernelCV
from ops_committor_xai.cvs.dihedrals import DihedralsCV
from ops_committor_xai.cvs.exchange import (
    ExchangeAngleCV,
    ExchangeCoordinateCV,
    HydrationDistanceCV,
    IonSiteCV,
)
from ops_committor_xai.cvs.features import Features
from ops_committor_xai.cvs.geometry import AnglesCV, CoordinationCV, DistancesCV
from ops_committor_xai.cvs.hydration_shell import HydrationShellCV
from ops_committor_xai.cvs.ion_pair import BridgingWatersCV, WaterDensityCV
from ops_committor_xai.cvs.library import LibraryCV
from ops_committor_xai.cvs.potentials import SolventPotentialsCV
from ops_committor_xai.cvs.symmetrized import SymmetrizedCV
from ops_committor_xai.cvs.symmetry import ACSFCV
from ops_committor_xai.kernels.contacts import get_contact_cutoff
from ops_committor_xai.kernels.ion_pair import HYDROGEN_MASS_FRACTION
from ops_committor_xai.kernels.potentials import COULOMB
from ops_committor_xai.models.export.program import (
    Center,
    Geometry,
    Images,
    InexpressibleError,
    OrderStatistic,
    PairSum,
    Program,
    format_number,
)

GEOMETRIC_KINDS = {
    "distance": "{}",
    "angle": "{}",
    "dihedral": "{}",
    "sin_dihedral": "sin({})",
    "cos_dihedral": "cos({})",
}
"""For each kind of column, its value in terms of the geometry of its atoms."""

_MAX_GAUSSIAN_EXPONENT = 18.0  # exp(-18) is below the accuracy of the symmetry functions.


def translate_features(program: Program, features: Features) -> list[str | None]:
    """Define the columns in `program`. Return their expressions, with None for those it cannot."""
    expressions: list[str | None] = []
    for cv, indices in features.iter_column_ranges():
        for index, feature_index in enumerate(indices):
            try:
                translator = _Translator(program, cv, features.columns[feature_index].group)
                expressions.append(translator.translate_column(index))
            except InexpressibleError:
                expressions.append(None)
    return expressions


def translate_geometric_column(program: Program, column: Column, images: Images) -> str:
    """Define a column from its kind and atoms alone, and return its expression."""
    if column.kind not in GEOMETRIC_KINDS:
        raise InexpressibleError
    variable = program.define(Geometry(column.atoms, images), column.group)
    return GEOMETRIC_KINDS[column.kind].format(variable)


class _Translator:
    """The expressions of one CV's terms."""

    def __init__(self, program: Program, cv: Any, comment: str) -> None:
        self.program, self.cv, self.comment = program, cv, comment
        self.parameters = getattr(cv, "parameters", {})
        uses_box = cv.uses_box(True) if isinstance(cv, KernelCV) else True
        if isinstance(cv, LibraryCV):
            uses_box = cv.uses_minimum_image
        self.images: Images = "none" if uses_box is False else "minimum"

    def translate_column(self, index: int) -> str:
        if isinstance(self.cv, LibraryCV):
            return translate_geometric_column(self.program, self.cv.columns[index], self.images)
        if not isinstance(self.cv, KernelCV):
            raise InexpressibleError
        return self.translate_term(self.cv.terms[index])

    def translate_term(self, term: Any) -> str:
        parameters = self.parameters
        match self.cv:
            case SymmetrizedCV():
                members = _Translator(self.program, self.cv.members, self.comment)
                values, power = list(map(members.translate_term, term)), parameters["power"]
                if len(values) == 1:
                    return values[0]
                total = "+".join(f"({value})^({power})" for value in values)
                return f"(({total})/{len(values)})^(1/({power}))"
            case DihedralsCV():
                factor = f"{int(term[5])}*" if term[5:] else ""
                return f"{'cos' if term[4] else 'sin'}({factor}{self._define_tuple(term[:4])})"
            case DistancesCV() | AnglesCV():
                return self._define_tuple(term)
            case CoordinationCV():
                cutoff = get_contact_cutoff(parameters["radius"], parameters["steepness"])
                return self._define_pair_sum(
                    term, parameters["neighbors"], self._format_contact("x"), cutoff
                )
            case ACSFCV() if len(term[1]) == 1:
                return self._define_g2(*term)
            case SolventPotentialsCV():
                return self._define_potential(*term)
            case WaterDensityCV():
                return self._define_density(*term)
            case BridgingWatersCV():
                return self._define_bridging(*term)
            case IonSiteCV():
                return self._define_site_term(term)
        raise InexpressibleError

    def _define_geometry(self, *points: int | Center, images: Images | None = None) -> str:
        points = tuple(point if isinstance(point, Center) else int(point) for point in points)
        return self.program.define(Geometry(points, images or self.images), self.comment)

    def _define_tuple(self, atoms: list[int]) -> str:
        _, is_whole, links = self.cv._build_legs([atoms], len(atoms))
        if self.images == "none" or not is_whole.any():
            return self._define_geometry(*atoms)
        if not is_whole.all():
            raise InexpressibleError
        known_links = set(self.program.links)
        self.program.links += [
            link for link in map(tuple, links.tolist()) if link not in known_links
        ]
        return self._define_geometry(*atoms, images="whole")

    def _define_pair_sum(self, centers: Any, neighbors: Any, function: str, cutoff: float) -> str:
        atoms = (tuple(self.cv._validate_indices(a).tolist()) for a in (centers, neighbors))
        pair_sum = PairSum(next(atoms), next(atoms), function, float(cutoff), self.images)
        return self.program.define(pair_sum, self.comment)

    def _format_contact(self, distance: str) -> str:
        radius, steepness = (format_number(self.parameters[k]) for k in ("radius", "steepness"))
        return f"(1-tanh({steepness}*({distance}-{radius})))/2"

    def _define_g2(self, center: int, species: list[int], eta: float, shift: float) -> str:
        cutoff = self.parameters["cutoff"]
        gaussian = f"exp(-{format_number(eta)}*(x-{format_number(shift)})^2)"
        function = f"{gaussian}*(cos({format_number(math.pi / cutoff)}*x)+1)/2"
        if eta:
            cutoff = min(cutoff, max(shift, 0) + math.sqrt(_MAX_GAUSSIAN_EXPONENT / eta))
        return self._define_pair_sum(
            [center], self.parameters["species"][species[0]], function, cutoff
        )

    def _define_potential(self, center: int, lennard_jones: list[list[float]] | None) -> str:
        parameters = self.parameters
        cutoff, switch = parameters["cutoff"], parameters["switch"]
        if lennard_jones is None:
            k_rf, c_rf = map(format_number, parameters["reaction_field"])
            functions = [
                charge and f"{format_number(COULOMB * charge)}*(1/x+{k_rf}*x^2-{c_rf})"
                for charge in parameters["charges"]
            ]
        else:
            scale = ""
            if switch < cutoff:
                t = f"(max(x-{format_number(switch)},0)/{format_number(cutoff - switch)})"
                scale = f"*(1-{t}^3*(10-15*{t}+6*{t}^2))"
            functions = [
                (c12 or c6) and f"({format_number(c12)}/x^12-{format_number(c6)}/x^6){scale}"
                for c12, c6 in lennard_jones
            ]
        neighbors = defaultdict(list)
        for atom, atom_type in zip(parameters["solvent"], parameters["kinds"], strict=True):
            if functions[atom_type]:
                neighbors[functions[atom_type]].append(atom)
        return self.program.define_sum(
            self._define_pair_sum([center], atoms, function, cutoff)
            for function, atoms in neighbors.items()
        )

    def _define_density(self, cation: int, anion: int) -> str:
        r = self._define_geometry(cation, anion)
        midpoint = Center((int(cation), int(anion)), (0.5, 0.5), self.images)
        masses = (1 - 2 * HYDROGEN_MASS_FRACTION, HYDROGEN_MASS_FRACTION, HYDROGEN_MASS_FRACTION)
        distances = [
            self._define_geometry(midpoint, Center(tuple(water), masses, self.images))
            for water in np.asarray(self.parameters["waters"], int).tolist()
        ]
        total = self.program.define_sum(
            self.program.define(f"exp(-2*({d}/{r})^2)") for d in distances
        )
        return f"{total}/({format_number(math.pi / 2)}*{r}^2)^1.5"

    def _define_bridging(self, cation: int, anion: int) -> str:
        contacts = []
        for oxygen, *hydrogens in self.parameters["waters"]:
            first, second = (self._define_geometry(anion, hydrogen) for hydrogen in hydrogens)
            distance = f"max({self._define_geometry(cation, oxygen)},min({first},{second}))"
            contacts.append(self.program.define(self._format_contact(distance)))
        return self.program.define_sum(contacts)

    def _define_site_term(self, term: Any) -> str:
        parameters = self.parameters
        match self.cv, term:
            case (HydrationDistanceCV(), _) | (HydrationShellCV(), ["s6"]):
                return self._format_s6()
            case ExchangeCoordinateCV(), _:
                s6_0, r_0 = (format_number(parameters[key]) for key in ("s6_0", "r_0"))
                return (
                    f"atan2({self._format_s6()}-{s6_0},{self._locate(parameters['ligand'])}-{r_0})"
                )
            case ExchangeAngleCV(), _ if parameters["exchanging"] is not None:
                oxygen = self.cv._oxygens[parameters["exchanging"]]
                return self._define_geometry(parameters["ligand"], parameters["ion"], oxygen)
            case HydrationShellCV(), ["distance", rank]:
                return self._define_nearest(self.cv._oxygens, rank)
            case HydrationShellCV(), ["atom", atom]:
                return self._locate(atom)
            case HydrationShellCV(), ["difference"]:
                return f"{self._locate(parameters['ligand'])}-{self._locate_exchanging()}"
        raise InexpressibleError

    def _define_nearest(self, atoms: Any, rank: int) -> str:
        distances = tuple(self._define_geometry(self.parameters["ion"], atom) for atom in atoms)
        if len(distances) == 1:
            return distances[0]
        return self.program.define(OrderStatistic(distances, int(rank)))

    def _locate(self, atom: int) -> str:
        atoms = self.cv._get_equivalent_atoms(atom)
        return self._define_nearest(atoms, atoms.index(atom))

    def _locate_exchanging(self) -> str:
        if (water_index := self.parameters["exchanging"]) is None:
            return self._define_nearest(self.cv._oxygens, 5)
        return self._locate(self.cv._oxygens[water_index])

    def _format_s6(self) -> str:
        *nearest, sixth = (self._define_nearest(self.cv._oxygens, rank) for rank in range(6))
        if self.parameters["exchanging"] is not None:
            sixth = f"max({sixth},{self._locate_exchanging()})"
        return "+".join([*nearest, sixth])
