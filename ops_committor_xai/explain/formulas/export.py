"""A formula as an OpenMM force and as PLUMED input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import openmm

from ops_committor_xai.cvs.base import NoGradientError
from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.features import Features
from ops_committor_xai.explain.formulas.expression import Expression
from ops_committor_xai.explain.formulas.notation import format_lepton
from ops_committor_xai.models.export import openmm_force, plumed
from ops_committor_xai.models.export.columns import GEOMETRIC_KINDS, translate_geometric_column
from ops_committor_xai.models.export.coordinate import Coordinate
from ops_committor_xai.models.export.native_force import build_native_force
from ops_committor_xai.models.export.program import Images, Program
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.types import QuantityLike


@dataclass(frozen=True)
class ExpressionHead:
    """An expression as a function of the columns ``names``."""

    expression: Expression
    names: Sequence[str]

    def differentiate(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        expression, values = self.expression, dict(zip(self.names, x.T, strict=True))
        derivatives = np.zeros(x.shape)
        for coefficient, product in zip(expression.coefficients, expression.products, strict=True):
            for index, factor in enumerate(product):
                slope = coefficient * factor.compute_slope(values)
                for other in product[:index] + product[index + 1 :]:
                    slope = slope * other(values)
                derivatives[:, self.names.index(factor.column.name)] += slope
        return expression(values), derivatives

    def translate(self, program: Program, columns: Sequence[str]) -> str:
        texts = dict(zip(self.names, columns, strict=True))
        variables = {
            column: text if (text := texts[column.name]).isidentifier() else f"({text})"
            for column in self.expression.columns
        }
        return format_lepton(self.expression, variables)


def is_exportable(column: Column) -> bool:
    """Return whether ``column`` is a distance, an angle, a dihedral, or its sine or cosine."""
    return column.kind in GEOMETRIC_KINDS


def build_force(
    expression: Expression,
    features: Features | None,
    system: openmm.System,
    energy: str,
    parameters: Mapping[str, QuantityLike],
) -> openmm.Force:
    """Build a force whose energy is ``energy``, an expression in q and global ``parameters``."""
    if features is not None:
        coordinate = _build_coordinate(expression, features)
        return openmm_force.build_openmm_force(coordinate, system, energy, parameters)
    openmm_force.require_system(system)
    images: Images = "minimum" if system.usesPeriodicBoundaryConditions() else "none"
    program = _translate_table_formula(expression, images)
    if (
        atom := max(max(column.atoms) for column in expression.columns)
    ) >= system.getNumParticles():
        raise IncompatibleDataError(
            f"The formula uses atom {atom}, but system has {system.getNumParticles()} particles. "
            "Pass the system that the model was trained on."
        )
    return openmm_force.add_parameters(build_native_force(program, system, energy), parameters)


def format_plumed(expression: Expression, features: Features | None, label: str) -> str:
    """Format the actions that define the formula as ``label``, in PLUMED's default units."""
    if features is None:
        return plumed.format_plumed_input(_translate_table_formula(expression, "minimum"), label)
    return plumed.export_to_plumed(_build_coordinate(expression, features), features, label)


def _build_coordinate(expression: Expression, features: Features) -> Coordinate:
    names = [column.name for column in expression.columns]
    if missing_names := sorted(set(names) - set(features.names)):
        raise NoGradientError(missing_names)
    used_features, _ = features.select_columns(np.isin(features.names, names))
    return Coordinate(used_features, ExpressionHead(expression, used_features.names))


def _translate_table_formula(expression: Expression, images: Images) -> Program:
    """Translate a formula without CVs, from the kinds and atoms of its columns."""
    program, columns = Program(), expression.columns
    if unsupported_names := [column.name for column in columns if not is_exportable(column)]:
        raise ValueError(
            f"The formula uses {unsupported_names[0]!r}, which is not a distance, angle or "
            "dihedral, so OpenMM and PLUMED cannot compute it. Restrict the search with "
            "distill(exportable=True)."
        )
    texts = [translate_geometric_column(program, column, images) for column in columns]
    head = ExpressionHead(expression, [column.name for column in columns])
    program.result = head.translate(program, texts)
    return program
