"""A `Program` as PLUMED input, in actions of PLUMED's default modules."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from ops_committor_xai.cvs.features import Features
from ops_committor_xai.models.export.columns import translate_features
from ops_committor_xai.models.export.coordinate import Coordinate
from ops_committor_xai.models.export.program import (
    Center,
    Definition,
    Geometry,
    InexpressibleError,
    LinearCombination,
    OrderStatistic,
    PairSum,
    Program,
    find_variables,
)
from ops_committor_xai.utils.text_formatting import escape_control_characters, format_list

_ACTIONS = {2: "DISTANCE", 3: "ANGLE", 4: "TORSION"}


class UnsupportedFeaturesError(ValueError):
    """PLUMED cannot compute the features ``names``."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(names)
        self.names = names

    def __str__(self) -> str:
        return (
            f"PLUMED cannot compute the features {format_list(list(map(repr, self.names)), 5)}. "
            "Use to_openmm, or retrain without them: catch this error, and call "
            "fit(shots, features=model.features.drop(error.names))."
        )


def export_to_plumed(coordinate: Coordinate, all_features: Features, label: str) -> str:
    """Format `coordinate`, or name those of `all_features` that PLUMED cannot compute."""
    try:
        return format_plumed_input(coordinate.build_program(), label)
    except InexpressibleError:
        pass
    if None in translate_features(Program(), coordinate.features):
        columns = zip(all_features.names, translate_features(Program(), all_features), strict=True)
        raise UnsupportedFeaturesError([name for name, text in columns if text is None])
    raise ValueError(
        "PLUMED input can express only linear layers with tanh, ReLU, leaky ReLU, ELU, SELU or "
        "softplus, but this network has other modules. Use to_openmm, or train another preset."
    )


def format_plumed_input(program: Program, label: str) -> str:
    """Format the actions that define the program's result as `label`."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", label):
        raise ValueError(
            f"label={label!r} must be a letter followed by letters, digits or underscores."
        )
    return "".join(f"{line}\n" for line in _PlumedWriter(program, label).iter_lines())


class _PlumedWriter:
    def __init__(self, program: Program, label: str) -> None:
        self.program, self.label = program, label
        self._arguments = {name: f"{label}_{name}" for name in program.names.values()}
        self._shared_labels: dict[Center | tuple[str, ...], str] = {}

    def iter_lines(self) -> Iterator[str]:
        program = self.program
        yield "# Lengths are in nm, and atoms count from 1."
        # WHOLEMOLECULES moves atoms, so the actions that ignore the box precede it.
        items = sorted(program.names.items(), key=lambda item: not _ignores_box(item[0]))
        previous_comment, links = None, program.links
        for definition, name in items:
            if not _ignores_box(definition):
                yield from _iter_joining_actions(links)
                links = []
            if (comment := program.comments.get(name, previous_comment)) != previous_comment:
                yield f"# {escape_control_characters(comment or '')}"
                previous_comment = comment
            yield from self._iter_actions(name, definition)
        pair_sums = program.get_definitions(PairSum).values()
        if cutoffs := [item.cutoff for item in pair_sums if item.images == "minimum"]:
            yield from self._iter_guarded_result(2 * max(cutoffs))
        else:
            yield f"{self.label}: {self._format_function(program.result)}"

    def _iter_actions(self, name: str, definition: Definition) -> Iterator[str]:
        action = ""
        match definition:
            case Geometry(points, images):
                for point in points:
                    if isinstance(point, Center) and point not in self._shared_labels:
                        yield self._format_center(point)
                atoms = ",".join(
                    self._shared_labels[p] if isinstance(p, Center) else str(p + 1) for p in points
                )
                action = f"{_ACTIONS[len(points)]} ATOMS={atoms}{_format_images(images)}"
            case PairSum(centers, neighbors, function, cutoff, images):
                switch = f"CUSTOM FUNC={function} R_0=1 D_MAX={cutoff!r} NOSTRETCH"
                groups = f"GROUPA={_format_atoms(centers)} GROUPB={_format_atoms(neighbors)}"
                action = f"COORDINATION {groups} SWITCH={{{switch}}}{_format_images(images)}"
            case LinearCombination(terms):
                arguments = self._format_arguments(variable for variable, _ in terms)
                coefficients = ",".join(repr(coefficient) for _, coefficient in terms)
                action = f"COMBINE ARG={arguments} COEFFICIENTS={coefficients} PERIODIC=NO"
            case OrderStatistic(variables, rank):
                if variables not in self._shared_labels:
                    self._shared_labels[variables] = self._arguments[name]
                    yield f"{self._arguments[name]}: SORT ARG={self._format_arguments(variables)}"
                self._arguments[name] = f"{self._shared_labels[variables]}.{rank + 1}"
                return
            case str():
                action = self._format_function(definition)
        yield f"{self._arguments[name]}: {action}"

    def _format_center(self, center: Center) -> str:
        label = self._shared_labels[center] = f"{self.label}_center{len(self._shared_labels) + 1}"
        weights = ",".join(map(repr, center.weights))
        atoms = _format_atoms(center.atoms)
        return f"{label}: CENTER ATOMS={atoms} WEIGHTS={weights}{_format_images(center.images)}"

    def _format_arguments(self, variables: Iterable[str]) -> str:
        return ",".join(self._arguments[variable] for variable in variables)

    def _format_function(self, expression: str) -> str:
        variables = list(dict.fromkeys(find_variables(expression)))
        if not variables:
            return self._format_function(f"{expression}+0*v1")
        arguments = self._format_arguments(variables)
        return f"CUSTOM ARG={arguments} VAR={','.join(variables)} FUNC={expression} PERIODIC=NO"

    def _iter_guarded_result(self, min_width: float) -> Iterator[str]:
        label = self.label
        yield f"{label}_value: {self._format_function(self.program.result)}"
        yield f"# COORDINATION sees one periodic image, so {label} is -inf unless the box is at"
        yield f"# least {min_width:.3f} nm wide."
        yield f"{label}_box: CELL"
        yield (
            f"{label}: CUSTOM ARG={label}_value,{label}_box.ax,{label}_box.by,{label}_box.cz "
            f"VAR=value,a,b,c FUNC=value+log(select(a,step(min(a,min(b,c))-{min_width!r}),1)) "
            "PERIODIC=NO"
        )


def _ignores_box(definition: Definition) -> bool:
    return isinstance(definition, Geometry | PairSum) and definition.images == "none"


def _iter_joining_actions(links: Iterable[tuple[int, int]]) -> Iterator[str]:
    """Yield an action for each unbranched run of links."""
    runs: list[list[int]] = []
    for atom, anchor in links:
        if atom != anchor:
            if not runs or runs[-1][-1] != anchor:
                runs.append([anchor])
            runs[-1].append(atom)
    return (f"WHOLEMOLECULES ENTITY0={_format_atoms(run)}" for run in runs)


def _format_atoms(atoms: Iterable[int]) -> str:
    return ",".join(str(atom + 1) for atom in atoms)


def _format_images(images: str) -> str:
    return "" if images == "minimum" else " NOPBC"
