"""The trained TS-DAR model, and its conversion to OPS volumes and networks."""

from __future__ import annotations

import copy
from dataclasses import asdict
from typing import Any, Self, override

import numpy as np
import openpathsampling as paths
import pandas as pd
from scipy.special import softmax
from torch import nn

from ops_committor_xai.io.sources import SourceLike
from ops_committor_xai.models.model import ModelInput
from ops_committor_xai.models.networks import evaluate_network
from ops_committor_xai.models.state_model import StatesModel
from ops_committor_xai.models.tsdar.network import (
    build_logit_network,
    build_score_network,
    compute_score_threshold,
)
from ops_committor_xai.models.tsdar.validation import StatesValidation, make_state_names
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError


class TSDARModel(StatesModel, DisplayMixin):
    """Metastable states and transition states, as returned by `TSDARTrainer.fit`.

    `Explainer` explains the model's out-of-distribution score.

    Parameters
    ----------
    encoder : torch.nn.Sequential
        Network from standardized features to unit vectors.
    prototypes : numpy.ndarray, shape (n_states, n_states)
        Mean embedding of each state, normalized to a unit vector.
    weights : numpy.ndarray, shape (n_states, n_states)
        Linear map from the embedding to the state logits.
    depth_quantiles : numpy.ndarray, shape (n_states, 101)
        Percentiles of the depth of each state's training frames.
    lag : int
        Training lag in frames.
    validation : StatesValidation
        Held-out scores and diagnostics.
    **model_options
        The ``columns``, ``scaler``, ``background``, ``features`` and ``notes`` of every model.

    Examples
    --------
    >>> model = ocx.TSDARTrainer(n_states=3, lag=5).fit(trajectories)
    >>> candidates = model.transition_states(trajectories, n=10)
    >>> score = model.to_cv("score")
    """

    kind = "tsdar"
    cv_outputs = ("ood_score", "probabilities", "embedding", "similarities", "depths")

    def __init__(
        self,
        *,
        encoder: nn.Sequential,
        prototypes: np.ndarray,
        weights: np.ndarray,
        depth_quantiles: np.ndarray,
        lag: int,
        validation: StatesValidation,
        **model_options: Any,
    ) -> None:
        network = build_score_network(encoder, prototypes)
        super().__init__(network=network, output_names=["ood_score"], **model_options)
        self.encoder = encoder
        self.prototypes = prototypes
        self.weights = weights
        self.depth_quantiles = depth_quantiles
        self.lag = lag
        self.validation = validation

    @property
    def state_names(self) -> tuple[str, ...]:
        """State names S0, S1, …, in order of decreasing population."""
        return tuple(make_state_names(len(self.prototypes)))

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        dimensions = (
            f"{len(self.state_names)} states, lag {self.lag}, {len(self.columns):,} features"
        )
        return [
            f"<TSDARModel: {dimensions}>",
            self.validation.verdict,
            *self.notes,
            self.validation.table,
        ]

    def embedding(self, x: ModelInput) -> np.ndarray:
        """Compute the embedding z of each frame.

        Parameters
        ----------
        x : ModelInput
            Frames, feature values or trajectories, which are concatenated.

        Returns
        -------
        numpy.ndarray, shape (n_frames, n_states)
            Unit vectors.
        """
        return self._apply_layers(self.encoder, x)

    def probabilities(self, x: ModelInput) -> np.ndarray:
        """Compute the probability of each state.

        Parameters
        ----------
        x : ModelInput
            Frames, feature values or trajectories, which are concatenated.

        Returns
        -------
        numpy.ndarray, shape (n_frames, n_states)
            Probabilities in the order of `state_names`.
        """
        return softmax(self.embedding(x) @ self.weights.T, axis=1)

    def predict(self, x: ModelInput) -> np.ndarray:
        """Predict the most probable state of each frame.

        Parameters
        ----------
        x : ModelInput
            Frames, feature values or trajectories, which are concatenated.

        Returns
        -------
        numpy.ndarray, shape (n_frames,)
            Indices into `state_names`.
        """
        return self.probabilities(x).argmax(axis=1)

    def similarities(self, x: ModelInput) -> np.ndarray:
        """Compute the cosine similarity z·μ to each prototype μ.

        Parameters
        ----------
        x : ModelInput
            Frames, feature values or trajectories, which are concatenated.

        Returns
        -------
        numpy.ndarray, shape (n_frames, n_states)
            Values from −1 to 1.
        """
        return self.embedding(x) @ self.prototypes.T

    def ood_score(self, x: ModelInput) -> np.ndarray:
        """Compute the out-of-distribution score 1 − max z·μ.

        Parameters
        ----------
        x : ModelInput
            Frames, feature values or trajectories, which are concatenated.

        Returns
        -------
        numpy.ndarray, shape (n_frames,)
            Scores, which are near 0 inside a state and highest at transition states.
        """
        return 1 - self.similarities(x).max(axis=1)

    def depths(self, x: ModelInput) -> np.ndarray:
        """Compute the depth of each frame in each state.

        Parameters
        ----------
        x : ModelInput
            Frames, feature values or trajectories, which are concatenated.

        Returns
        -------
        numpy.ndarray, shape (n_frames, n_states)
            Logit margins: 0 on a state's boundary, positive inside it, and unbounded.
        """
        return compute_depths(self._apply_layers(self.encoder[0], x))

    def transition_states(
        self,
        trajectories: SourceLike,
        n: int | None = None,
        *,
        threshold: float | None = None,
    ) -> pd.DataFrame:
        """Select the candidate transition states between each pair of states.

        Parameters
        ----------
        trajectories : SourceLike
            One or more trajectories, as accepted by `read_trajectories`.
        n : int, optional
            Maximum number of candidates per pair of states. By default there is no limit.
        threshold : float, optional
            Minimum score. By default, half the score of a frame midway between two states.

        Returns
        -------
        pandas.DataFrame
            Columns ``trajectory``, ``frame``, ``state_a``, ``state_b`` and ``ood_score``, sorted
            by decreasing score. The index is the row in the concatenated trajectories, as accepted
            by `Trajectories.frames`.
        """
        data = self.read(trajectories)
        if threshold is None:
            threshold = compute_score_threshold(len(self.prototypes))
        scores = self.ood_score(data)
        rows = np.flatnonzero(scores >= threshold)
        state_pairs = np.sort(np.argsort(self.probabilities(data.x[rows]), axis=1)[:, -2:], axis=1)
        table = data.locate_rows(rows)
        table[["state_a", "state_b"]] = np.array(self.state_names)[state_pairs]
        table["ood_score"] = scores[rows]
        table = table.sort_values("ood_score", ascending=False, kind="stable")
        return table if n is None else table.groupby(["state_a", "state_b"]).head(n)

    def volumes(self, share: float = 0.8, *, name: str = "tsdar") -> list[paths.Volume]:
        """Build an OPS volume for the core of each state.

        Parameters
        ----------
        share : float
            Fraction of each state's training frames, the deepest ones, that its core contains.
        name : str
            Prefix of the names of the volumes' CVs, which must be unique in an OPS file.

        Returns
        -------
        list of openpathsampling.Volume
            Disjoint volumes in the order of `state_names`.

        Raises
        ------
        ValueError
            If ``share`` is not between 0 and 1.
        InsufficientDataError
            If a state has no training frames.
        """
        if not 0 < share < 1:
            raise ValueError(f"share must be between 0 and 1, got {share}.")
        volumes = []
        for state, quantiles in zip(self.state_names, self.depth_quantiles, strict=True):
            if not quantiles.any():
                raise InsufficientDataError(
                    f"State {state} is empty, so it has no core. Reduce n_states."
                )
            min_depth = float(np.interp(1 - share, np.linspace(0, 1, len(quantiles)), quantiles))
            depth = self.to_cv(f"{name}_depth_{state}", "depths", state)
            volumes.append(paths.CVDefinedVolume(depth, min_depth, float("inf")).named(state))
        return volumes

    def tps_network(self, share: float = 0.8, *, name: str = "tsdar") -> paths.TPSNetwork:
        """Build a TPS network between the cores of all pairs of states.

        Parameters
        ----------
        share : float
            Fraction of each state's training frames, the deepest ones, that its core contains.
        name : str
            Prefix of the names of the volumes' CVs, which must be unique in an OPS file.

        Returns
        -------
        openpathsampling.TPSNetwork
            All-to-all network on `volumes`.

        Raises
        ------
        ValueError
            If ``share`` is not between 0 and 1.
        InsufficientDataError
            If a state has no training frames.
        """
        return paths.TPSNetwork.from_states_all_to_all(self.volumes(share, name=name))

    def for_states(self) -> TSDARModel:
        """Return a view of the model whose outputs are the state logits.

        Returns
        -------
        TSDARModel
            A shallow copy, for which `Explainer` explains each state instead of the score.
        """
        state_model = copy.copy(self)
        state_model.network = build_logit_network(self.encoder, self.weights)
        state_model.output_names = self.state_names
        return state_model

    @override
    def get_settings(self) -> dict[str, Any]:
        names = ("prototypes", "weights", "depth_quantiles", "lag")
        return {
            **{name: getattr(self, name) for name in names},
            "validation": asdict(self.validation),
        }

    @classmethod
    @override
    def from_settings(cls, settings: dict[str, Any], **model_options: Any) -> Self:
        """Rebuild a model from the content of its file.

        Parameters
        ----------
        settings : dict
            The result of `get_settings`.
        **model_options
            The constructor keywords that all models have.

        Returns
        -------
        TSDARModel
            The restored model.
        """
        encoder = model_options.pop("network")[0]
        del model_options["output_names"]
        validation = StatesValidation(**settings["validation"])
        return cls(**{**settings, "validation": validation}, encoder=encoder, **model_options)

    def _apply_layers(self, layers: nn.Module, x: ModelInput) -> np.ndarray:
        return self.scaler.apply_in_chunks(
            lambda z: evaluate_network(layers, z), self.compute_inputs(x)
        )


def compute_depths(logits: np.ndarray) -> np.ndarray:
    """Compute the margin of each logit over the largest of the others."""
    second_largest, largest = np.sort(logits, axis=1)[:, -2:].T[:, :, None]
    return logits - np.where(logits == largest, second_largest, largest)
