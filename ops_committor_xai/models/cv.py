"""Any model as an OPS collective variable. This module imports neither a model class nor torch."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np
import openpathsampling as paths

from ops_committor_xai.cvs.base import FramesCV
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.types import FilePath

if TYPE_CHECKING:
    from torch import nn

    from ops_committor_xai.cvs.features import Features

type UserObjects = Iterable[paths.CollectiveVariable | nn.Module]
"""User-defined CVs and torch modules, which a model file stores by name only."""


class CVModel(Protocol):
    """The interface that `ModelCV` requires of a model."""

    cv_outputs: ClassVar[tuple[str, ...]]
    background: np.ndarray
    features: Features | None

    @property
    def state_names(self) -> tuple[str, ...]:
        """The states or classes that the model distinguishes."""

    def to_bytes(self) -> bytes:
        """Serialize the model."""


class ModelCV(FramesCV):
    """One output of a trained model, for volumes, interface sets and selectors.

    ``model.to_cv`` creates it. OPS stores it together with the whole model, as data.

    Parameters
    ----------
    name : str
        The name of the CV.
    model : CommittorModel, TSDARModel or ClassifierModel
        A model that computes its features from frames.
    output : str, optional
        The model's method that computes the values. By default, the first of its ``cv_outputs``.
    column : int or str, optional
        The index or name of one column of the output. By default, all columns.

    Raises
    ------
    ValueError
        If the model was trained on a table, or has no such ``output`` or ``column``.

    Examples
    --------
    >>> q = ocx.ModelCV("q", model)
    >>> barrier = paths.CVDefinedVolume(q, -0.2, 0.2)
    """

    #: Deserializes the model of a stored CV. The ``models`` package sets it.
    _model_loader: ClassVar[Callable[[bytes, UserObjects | None], CVModel]]

    def __init__(
        self, name: str, model: CVModel, output: str | None = None, column: int | str | None = None
    ) -> None:
        if model.features is None:
            raise ValueError(
                "This model was trained on a table, so it cannot compute its features from "
                "frames. To create a CV, train it on shots or frames with features=."
            )
        output = output or model.cv_outputs[0]
        _check_output(model, output)
        column_count = np.size(getattr(model, output)(model.background[:1]))
        is_per_state = column_count == len(model.state_names)
        labels = list(model.state_names if is_per_state else map(str, range(column_count)))
        if column in labels:
            column = labels.index(str(column))
        if column is not None and column not in range(column_count):
            raise ValueError(f"column={column!r} is none of the columns of {output}: {labels}.")
        is_scalar = column_count == 1 or column is not None
        names = [name] if is_scalar else [f"{name}[{label}]" for label in labels]
        column_index = None if column is None else int(column)
        self._initialize(name, names, model.features.time_reversible, output, column_index)
        self._model: CVModel | None = model

    def _initialize(
        self, name: str, names: Sequence[str], reversible: bool, output: str, column: int | None
    ) -> None:
        super().__init__(name, names, reversible)
        self.output, self.column = output, column
        self._encoded: str | None = None

    @property
    def model(self) -> CVModel:
        """The model. A stored CV deserializes it on first use, so opening a file stays fast."""
        if self._model is None:
            self.bind(None)
        assert self._model is not None
        return self._model

    def bind(self, cvs: UserObjects | None) -> Self:
        """Supply the user-defined objects of a stored CV's model.

        Parameters
        ----------
        cvs : list or None
            The user-defined CVs and torch modules that the model uses. They are stored by name.

        Returns
        -------
        ModelCV
            This CV.
        """
        model = ModelCV._model_loader(base64.b64decode(self.to_dict()["model"]), cvs)
        _check_output(model, self.output)
        self._model = model
        return self

    def _compute(self, frames: Frames) -> np.ndarray:
        values = getattr(self.model, self.output)(frames).reshape(len(frames), -1)
        return values if self.column is None else values[:, [self.column]]

    def to_dict(self) -> dict[str, Any]:
        """Serialize the CV for OPS storage.

        Returns
        -------
        dict
            JSON data, with the model file encoded in base64.
        """
        if self._encoded is None:
            self._encoded = base64.b64encode(self.model.to_bytes()).decode()
        return {
            "name": self.name,
            "names": self.names,
            "reversible": self.cv_time_reversible,
            "output": self.output,
            "column": self.column,
            "model": self._encoded,
        }

    @classmethod
    def from_dict(cls, dct: dict[str, Any]) -> Self:
        """Restore a CV from OPS storage.

        Parameters
        ----------
        dct : dict
            The result of ``to_dict``.

        Returns
        -------
        ModelCV
        """
        cv = cls.__new__(cls)
        cv._initialize(*(dct[key] for key in ("name", "names", "reversible", "output", "column")))
        cv._model, cv._encoded = None, dct["model"]
        return cv


def load_cv(path: FilePath, name: str, cvs: UserObjects | None = None) -> FramesCV:
    """Load a CV that `write_cv` stored in an OPS file, to evaluate it on new frames.

    Parameters
    ----------
    path : path
        The OPS file.
    name : str
        The name of the CV.
    cvs : list, optional
        The user-defined CVs and torch modules that its model uses. They are stored by name only.

    Returns
    -------
    CollectiveVariable

    Raises
    ------
    ValueError
        If the file has no such CV, or stores it as code or as values alone.

    Examples
    --------
    >>> q = ocx.load_cv("tps.nc", "q")
    >>> values = q(trajectory)
    """
    # This module loads with the package, which must not pay for importing the OPS readers.
    from ops_committor_xai.io.cv_writer import read_cv

    cv = read_cv(path, name)
    return cv.bind(cvs) if hasattr(cv, "bind") else cv


def _check_output(model: CVModel, output: str) -> None:
    if output not in model.cv_outputs:
        raise ValueError(f"output={output!r} is none of this model's {list(model.cv_outputs)}.")
