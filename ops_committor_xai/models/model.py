"""The base of all trained models: named inputs, a scaler, a network, a file and a CV."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special
from torch import nn

from ops_committor_xai.cvs.columns import Column, as_columns
from ops_committor_xai.cvs.features import Features
from ops_committor_xai.io.source_types import Source
from ops_committor_xai.io.sources import SourceLike, resolve_sources
from ops_committor_xai.models import archive, layers
from ops_committor_xai.models.cv import ModelCV
from ops_committor_xai.models.networks import evaluate_network
from ops_committor_xai.models.scaling import Scaler
from ops_committor_xai.utils.atomic_files import replace_atomically
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.types import FilePath

BACKGROUND_ROWS = 200


type ModelInput = SourceLike | ArrayLike
"""Any source of frames, or feature values with one row per configuration."""


class Model:
    """A trained function of named features: the base of every kind of model.

    A subclass sets ``kind`` and ``cv_outputs``, and returns its additional constructor keywords
    from ``get_settings``.

    Attributes
    ----------
    columns : tuple of Column
        The inputs, in order.
    scaler : Scaler
        Maps raw features to the network's standardized inputs.
    network : torch.nn.Module or None
        Maps standardized inputs to outputs. None for tree ensembles.
    members : tuple of torch.nn.Module
        Equally plausible networks, whose spread is the model's uncertainty.
    output_names : tuple of str
        The name of each of the network's outputs.
    background : array
        A sample of the raw training rows.
    features : Features or None
        Computes the inputs from frames. None for a model trained on a table.
    notes : tuple of str
        Caveats on the reliability of the model.
    """

    kind: ClassVar[str]
    #: The methods that can become CVs. The first is the default.
    cv_outputs: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        *,
        columns: Iterable[str | Column],
        scaler: Scaler,
        network: nn.Module | None,
        output_names: Iterable[str],
        background: np.ndarray,
        members: Sequence[nn.Module] = (),
        features: Features | None = None,
        notes: Iterable[str] = (),
    ) -> None:
        self.columns = as_columns(columns)
        self.scaler = scaler
        self.network = None if network is None else network.eval()
        self._members = tuple(member.eval() for member in members)
        self.output_names = tuple(output_names)
        self.background = background
        self.features = features
        self.notes = tuple(notes)

    @property
    def names(self) -> list[str]:
        """The name of each input."""
        return [column.name for column in self.columns]

    @property
    def members(self) -> tuple[nn.Module, ...]:
        """The ensemble. A model without one has its network as the only member."""
        return self._members or (() if self.network is None else (self.network,))

    def compute_inputs(self, x: ModelInput) -> np.ndarray:
        """Compute or select the model's raw features.

        Parameters
        ----------
        x : ModelInput
            Frames, a file, shots, paths or feature values, or a list of them. Named columns are
            matched by name. Shots stand for their shooting points, and an OPS file for all frames
            of its stored trajectories.

        Returns
        -------
        ndarray, shape (n_rows, n_columns)

        Raises
        ------
        IncompatibleDataError
            If ``x`` lacks a feature, or has frames and the model was trained on a table.
        ValueError
            If a feature value is not finite.
        """
        # An array is never a list of trajectories here: three dimensions suggest coordinates.
        if isinstance(x, np.ndarray) or (type(x) in (list, tuple) and not x):
            return self._validate_inputs(np.asarray(x))
        if isinstance(x, pd.Series) and len(self.columns) > 1:
            x = x.to_frame().T
        parts = [self._validate_inputs(self._read_inputs(source)) for source in resolve_sources(x)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def evaluate_standardized(self, z: np.ndarray) -> np.ndarray:
        """Evaluate the model on standardized inputs.

        Parameters
        ----------
        z : ndarray, shape (n_rows, n_columns)
            Features after the transformation by ``scaler``.

        Returns
        -------
        ndarray, shape (n_rows, n_outputs)
        """
        assert self.network is not None, "a model without a network overrides this method"
        return evaluate_network(self.network, z)

    def compute_outputs(self, x: ModelInput) -> np.ndarray:
        """Compute the model's raw outputs.

        Parameters
        ----------
        x : ModelInput
            Frames or feature values, as in ``compute_inputs``.

        Returns
        -------
        ndarray, shape (n_rows, n_outputs)
        """
        return self.scaler.apply_in_chunks(self.evaluate_standardized, self.compute_inputs(x))

    @property
    def state_names(self) -> tuple[str, ...]:
        """The states or classes that the model distinguishes."""
        return self.output_names

    def compute_log_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """Convert raw outputs to the natural logarithm of each state's probability.

        Parameters
        ----------
        outputs : ndarray, shape (n_rows, n_outputs)
            The result of ``compute_outputs``.

        Returns
        -------
        ndarray, shape (n_rows, n_states)
        """
        return special.log_softmax(outputs, axis=1)

    def to_cv(
        self, name: str, output: str | None = None, column: int | str | None = None
    ) -> ModelCV:
        """Wrap this model as an OPS collective variable.

        Parameters
        ----------
        name : str
            The name of the CV.
        output : str, optional
            The method that computes the values, one of ``cv_outputs``. By default, the first.
        column : int or str, optional
            The index or name of one column of the output, for a scalar CV.

        Returns
        -------
        ModelCV

        Raises
        ------
        ValueError
            If the model was trained on a table, or has no such ``output`` or ``column``.

        Examples
        --------
        >>> ocx.write_cv("tps.nc", model.to_cv("q"))
        """
        return ModelCV(name, self, output, column)

    def save(self, path: FilePath) -> None:
        """Write the model to a file that contains data and no code. `load_model` reads it.

        Parameters
        ----------
        path : path
            The output file. An existing file is replaced atomically.
        """
        content = self.to_bytes()
        with replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)

    def to_bytes(self) -> bytes:
        """Serialize the model.

        Returns
        -------
        bytes
            The content of the file that ``save`` writes.
        """
        return archive.pack_archive(
            {
                "kind": self.kind,
                "columns": [asdict(column) for column in self.columns],
                "scaler": asdict(self.scaler),
                "network": None if self.network is None else layers.serialize_module(self.network),
                "members": [layers.serialize_module(member) for member in self._members],
                "output_names": self.output_names,
                "background": self.background,
                "features": None if self.features is None else self.features.to_spec(),
                "notes": self.notes,
                "settings": self.get_settings(),
            }
        )

    def get_settings(self) -> dict[str, Any]:
        """Return the constructor keywords that the subclass adds.

        Returns
        -------
        dict
            JSON data, which may contain arrays.
        """
        return {}

    @classmethod
    def from_settings(cls, settings: dict[str, Any], **shared: Any) -> Model:
        """Restore a model from the content of its file.

        Parameters
        ----------
        settings : dict
            The result of ``get_settings``.
        **shared
            The constructor keywords that all models have.

        Returns
        -------
        Model
        """
        return cls(**settings, **shared)

    def _read_inputs(self, source: Source) -> np.ndarray:
        if source.has_features:
            return source.read_features(self.names).values
        if self.features is None:
            raise IncompatibleDataError(
                "This model was trained on a table, so it cannot compute its features from "
                "frames. Pass a feature array, or train it with features= to use it on frames."
            )
        return source.compute_features(self.features)

    def _validate_inputs(self, x: np.ndarray) -> np.ndarray:
        column_count = len(self.columns)
        if x.ndim == 1 and (column_count == 1 or len(x) in (0, column_count)):
            x = x.reshape(-1, column_count)
        if x.ndim != 2 or x.shape[1] != column_count:
            raise IncompatibleDataError(
                f"x must have shape (rows, {column_count}), got {x.shape}. Pass frames, or the "
                "same features as in model.names, in that order."
            )
        if not np.isfinite(x).all():
            row, column = np.argwhere(~np.isfinite(x))[0]
            raise ValueError(
                f"The feature {self.names[column]!r} is {x[row, column]} in row {row}. "
                "Correct or drop that row."
            )
        return x
