"""The base of TS-DAR and classifier models, which assign trajectory frames to states."""

from __future__ import annotations

import numpy as np

from ops_committor_xai.frames.composition import TopologyLike
from ops_committor_xai.io.sources import SourceLike
from ops_committor_xai.io.trajectories import Trajectories, read_trajectories
from ops_committor_xai.models.model import Model, ModelInput
from ops_committor_xai.utils.exceptions import IncompatibleDataError


class StatesModel(Model):
    """A model that assigns the frames of trajectories to states."""

    def probabilities(self, x: ModelInput) -> np.ndarray:
        """Compute the probability of each state.

        Parameters
        ----------
        x : ModelInput
            Frames, trajectories or feature values.

        Returns
        -------
        ndarray, shape (n_frames, n_states)
        """
        raise NotImplementedError

    def read(
        self, trajectories: SourceLike, *, top: TopologyLike | None = None, stride: int = 1
    ) -> Trajectories:
        """Compute this model's features on trajectories.

        Parameters
        ----------
        trajectories : trajectory or list of trajectories
            As in `read_trajectories`.
        top : path or topology, optional
            The topology of trajectory files that store none.
        stride : int
            Read every ``stride``-th frame.

        Returns
        -------
        Trajectories

        Raises
        ------
        IncompatibleDataError
            If precomputed features differ from the model's.
        """
        data = read_trajectories(
            trajectories, self.features, top=top, stride=stride, progress=False
        )
        names = data.names
        if len(names) != len(self.names) or (data.has_column_names and names != self.names):
            raise IncompatibleDataError(
                f"The model's {len(self.names)} features begin with {self.names[:3]}, but the "
                f"{len(names)} features of trajectories begin with {names[:3]}. Pass the same "
                "features as in training, in the same order."
            )
        return data
