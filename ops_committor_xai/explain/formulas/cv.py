"""A formula as an OPS collective variable."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import openpathsampling as paths

from ops_committor_xai.cvs.base import FramesCV
from ops_committor_xai.cvs.descriptor import DescriptorCV
from ops_committor_xai.cvs.features import Features
from ops_committor_xai.explain.formulas.expression import Expression
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.formats import require_version, to_json, wrap_definition_errors

FORMAT_VERSION = 1


class FormulaCV(FramesCV):
    """A distilled formula as an OPS CV, for volumes, interface sets and selectors.

    Create it with ``formula.to_cv(name)``. It is stored as data, does not need torch, and computes
    only the descriptors that it uses.

    Parameters
    ----------
    name : str
        Name of the CV.
    expression : Expression
        The formula's terms and coefficients.
    features : Features
        Features that include the columns of `expression`.

    Examples
    --------
    >>> cv = explainer.distill().best.to_cv("q_formula")
    >>> ocx.write_cv("tps.nc", cv, out="formula.nc")
    """

    def __init__(self, name: str, expression: Expression, features: Features) -> None:
        features = _restrict_features(features, [column.name for column in expression.columns])
        super().__init__(name, [name], features.time_reversible)
        self.expression = expression
        self._spec = features.to_spec()
        self._features: Features | None = features

    def bind(self, cvs: Iterable[paths.CollectiveVariable] | None) -> Self:
        """Attach user-defined CVs to a loaded formula, which stores only their names.

        Parameters
        ----------
        cvs : iterable of CollectiveVariable or None
            The user-defined CVs among the features.

        Returns
        -------
        FormulaCV
            This CV.
        """
        with wrap_definition_errors(self.name):
            self._features = Features.from_spec(self._spec, cvs)
        return self

    def _compute(self, frames: Frames) -> np.ndarray:
        if self._features is None:
            self.bind(None)
        assert self._features is not None
        x = self._features.compute(frames)
        with wrap_definition_errors(self.name):
            return self.expression(dict(zip(self._features.names, x.T, strict=True)))[:, None]

    def to_dict(self) -> dict[str, Any]:
        """Serialize the CV for OPS storage.

        Returns
        -------
        dict
            The ``name``, and the ``definition`` as a JSON string.
        """
        definition = {
            "version": FORMAT_VERSION,
            "expression": self.expression.to_dict(),
            "features": self._spec,
            "reversible": self.cv_time_reversible,
        }
        return {"name": self.name, "definition": to_json(definition)}

    @classmethod
    def from_dict(cls, dct: dict[str, Any]) -> FormulaCV:
        """Restore a CV from OPS storage.

        Parameters
        ----------
        dct : dict
            Result of `to_dict`.

        Returns
        -------
        FormulaCV
            The restored CV.

        Raises
        ------
        CorruptFileError
            If the definition is damaged.
        UnsupportedVersionError
            If a later release wrote the definition.
        """
        with wrap_definition_errors(dct["name"]):
            stored = json.loads(dct["definition"])
            require_version(stored["version"], FORMAT_VERSION, f"The CV {dct['name']!r}")
            cv = cls.__new__(cls)
            FramesCV.__init__(cv, dct["name"], [dct["name"]], stored["reversible"])
            cv.expression = Expression.from_dict(stored["expression"])
            cv._spec, cv._features = stored["features"], None
        return cv


def _restrict_features(features: Features, names: list[str]) -> Features:
    """Restrict ``features`` to the columns ``names`` if descriptors provide all of them."""
    parts = [
        cv.take(used_names, cv.name)
        for cv in features.cvs
        if isinstance(cv, DescriptorCV)
        and (used_names := [name for name in cv.names if name in names])
    ]
    provided_names = [name for part in parts for name in part.names]
    return Features(parts) if sorted(provided_names) == sorted(names) else features
