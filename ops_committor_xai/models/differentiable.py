"""The gradient and the exports of a model whose outputs define a reaction coordinate."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import openmm

from ops_committor_xai.cvs.base import NoGradientError, compute_gradient_in_chunks
from ops_committor_xai.cvs.features import Features
from ops_committor_xai.frames.frames import FramesLike
from ops_committor_xai.models.model import Model
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.types import QuantityLike

if TYPE_CHECKING:
    from ops_committor_xai.models.export.coordinate import Coordinate

# A raw dihedral that stays further than this from ±π in the training data never wraps in a window.
_WRAP_MARGIN = np.pi / 6


class DifferentiableModel(Model):
    """A model whose q can be differentiated by the coordinates, and biased."""

    def compute_gradient(self, frames: FramesLike, *, state: str | None = None) -> np.ndarray:
        """Compute the gradient of q by the atomic coordinates.

        Parameters
        ----------
        frames : FramesLike
            A snapshot, a list of snapshots, or an OPS or MDTraj trajectory.
        state : str, optional
            With more than two states, the one whose q is differentiated. By default, the last.

        Returns
        -------
        ndarray, shape (n_frames, n_atoms, 3)
            ∂q/∂x, in 1/nm. A virtual site counts as an independent atom.

        Raises
        ------
        NoGradientError
            If the model uses a feature that has no usable gradient.
        IncompatibleDataError
            If the model was trained on a table, or ``frames`` belong to another system.

        Examples
        --------
        >>> steepness = np.linalg.norm(model.compute_gradient(frames), axis=2)
        """
        differentiate = self.build_differentiator(state)
        return compute_gradient_in_chunks(lambda chunk: differentiate(chunk)[1], frames)

    def to_openmm(
        self,
        system: openmm.System,
        energy: str = "q",
        *,
        state: str | None = None,
        native: bool = True,
        **parameters: QuantityLike,
    ) -> openmm.Force:
        """Convert the model to an OpenMM force.

        A small model of distances, angles, dihedrals and sums over pairs becomes native forces.
        Any other becomes a ``PythonForce``, whose XML is a pickle: save the model instead of it.

        Parameters
        ----------
        system : openmm.System
            Provides the particle count and the periodicity. It is not modified.
        energy : str
            OpenMM expression in q, in kJ/mol. By default q itself, for use as the variable of a
            ``CustomCVForce`` or of ``app.Metadynamics``.
        state : str, optional
            With more than two states, the one whose q is used. By default, the last.
        native : bool
            If False, use a ``PythonForce`` even where native forces can express the model.
        **parameters : QuantityLike
            Default values of the global parameters in ``energy``.

        Returns
        -------
        openmm.Force
            The force, to be added to ``system``.

        Raises
        ------
        NoGradientError
            If the model uses a feature that has no usable gradient.
        IncompatibleDataError
            If the model was trained on a table or on another system, or if q jumps because a raw
            dihedral wraps.

        Examples
        --------
        >>> index = system.addForce(model.to_openmm(system, "k*(q - q0)^2/2", k=50, q0=0))
        """
        from ops_committor_xai.models.export.openmm_force import build_openmm_force

        return build_openmm_force(
            self._build_continuous_coordinate(state), system, energy, parameters, native=native
        )

    def to_plumed(self, label: str = "q", *, state: str | None = None) -> str:
        """Convert the model to self-contained PLUMED input.

        Parameters
        ----------
        label : str
            Label of the action whose value is q.
        state : str, optional
            With more than two states, the one whose q is used. By default, the last.

        Returns
        -------
        str
            The actions, in PLUMED's default units and the atom order of the model's topology.

        Raises
        ------
        ValueError
            If PLUMED cannot compute a feature or the network, or ``label`` is not a valid label.
            For features, the exception's ``names`` lists all that PLUMED cannot compute.

        Examples
        --------
        >>> Path("plumed.dat").write_text(model.to_plumed("q") + "RESTRAINT ARG=q AT=0 KAPPA=50")
        """
        from ops_committor_xai.models.export.plumed import export_to_plumed

        coordinate = self._build_continuous_coordinate(state)
        return export_to_plumed(coordinate, self._require_features(), label)

    def build_differentiator(self, state: str | None = None) -> Coordinate:
        """Build a picklable function that computes q and its gradient, with little overhead.

        Parameters
        ----------
        state : str, optional
            With more than two states, the one whose q is used. By default, the last.

        Returns
        -------
        callable
            Maps `Frames` to q (n_frames,) and ∂q/∂x (n_frames, n_atoms, 3), in double precision. It
            computes only the features that the network uses.

        Raises
        ------
        NoGradientError
            If the model uses a feature that has no usable gradient.
        ValueError
            If the model has no q for ``state``.
        """
        from ops_committor_xai.models.export.conversion import build_coordinate

        features = self._require_features()
        names = self.state_names if len(self.state_names) > 2 else self.state_names[-1:]
        if state is not None and state not in names:
            raise ValueError(f"state={state!r} is none of the states that have a q: {list(names)}.")
        if missing_names := sorted(set(self.names) - set(features.names)):
            raise NoGradientError(missing_names)
        assert self.network is not None
        state_index = names.index(state or names[-1])
        return build_coordinate(features, self.scaler, self.network, state_index)

    def _require_features(self) -> Features:
        if self.features is None:
            raise IncompatibleDataError(
                "This model was trained on a table, so q is not a function of the coordinates. "
                "Train it on shots with features=."
            )
        return self.features

    def _build_continuous_coordinate(self, state: str | None) -> Coordinate:
        coordinate = self.build_differentiator(state)
        used_names = set(coordinate.features.names)
        wrapping_names = [
            column.name
            for column, values in zip(self.columns, self.background.T, strict=True)
            if column.kind == "dihedral"
            and column.name in used_names
            and np.abs(values).max() > np.pi - _WRAP_MARGIN
        ]
        if wrapping_names:
            raise IncompatibleDataError(
                f"q jumps where the dihedral {', '.join(map(repr, wrapping_names))} wraps at ±π, "
                "and the training data reach there, so a bias would not conserve energy. "
                "Retrain with its sine and cosine: add DihedralsCV to features=."
            )
        return coordinate
