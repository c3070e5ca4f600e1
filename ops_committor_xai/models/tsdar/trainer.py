"""Training of TS-DAR models."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from ops_committor_xai.cvs.features import FeaturesLike
from ops_committor_xai.frames.composition import TopologyLike
from ops_committor_xai.io.sources import SourceLike
from ops_committor_xai.io.trajectories import Trajectories, read_trajectories
from ops_committor_xai.models.model import BACKGROUND_ROWS
from ops_committor_xai.models.networks import evaluate_network, seed_torch
from ops_committor_xai.models.scaling import Scaler
from ops_committor_xai.models.training import Schedule, select_device, train_network
from ops_committor_xai.models.tsdar import loss, network, pairs
from ops_committor_xai.models.tsdar.initialization import initialize_state_logits
from ops_committor_xai.models.tsdar.model import TSDARModel, compute_depths
from ops_committor_xai.models.tsdar.validation import validate_states
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.progress import emit_warning
from ops_committor_xai.utils.splits import sample_rows

_MAX_STATES = 32
_DEFAULT_STEP_COUNT = 480
_PROTOTYPE_MOMENTUM = 0.99


@dataclass(frozen=True)
class TSDARTrainer:
    """Find metastable states and transition states in unbiased trajectories.

    An encoder maps each frame to a unit vector z, and a linear softmax on z gives the state
    probabilities. The loss is −VAMP-2 + β · dispersion, where the second term separates the
    states' mean vectors (prototypes). Frames far from all prototypes are transition states.

    Parameters
    ----------
    n_states : int
        Number of states, from 2 to 32. `scan_states` helps to choose it.
    lag : int
        Lag in frames, after any stride.
    features : FeaturesLike, optional
        Model inputs. By default they are chosen from the topology.
    beta : float
        Weight of the dispersion term.
    sigma : float
        Temperature of the dispersion term.
    hidden : sequence of int
        Widths of the encoder's hidden layers.
    sparsity : float
        Group-lasso penalty per input, multiplied by the square root of the number of pairs.
    epochs : int, optional
        Passes over the pairs, after a warm-up of half as many with VAMP-2 alone. By default,
        enough for 480 optimizer steps, and at least 4.
    batch_size : int
        Pairs per optimizer step. Increase it if a state contains under 1% of the frames.
    learning_rate : float
        Initial learning rate. The warm-up uses twice this value.
    seed : int or None
        Seed of the split, the initial weights and the batch order.
    progress : bool
        Whether to show progress bars.

    Raises
    ------
    ValueError
        If a parameter is outside its range.

    Examples
    --------
    >>> trainer = ocx.TSDARTrainer(n_states=3, lag=5)
    >>> model = trainer.fit(["run1.xtc", "run2.xtc"], top="system.pdb")
    >>> print(model.validation)
    """

    n_states: int
    lag: int
    features: FeaturesLike | None = None
    _: KW_ONLY
    beta: float = 0.01
    sigma: float = 0.1
    hidden: Sequence[int] = (32, 32)
    sparsity: float = 0.3
    epochs: int | None = None
    batch_size: int = 1000
    learning_rate: float = 5e-3
    seed: int | None = 0
    progress: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.n_states, Integral) or not 2 <= self.n_states <= _MAX_STATES:
            raise ValueError(
                f"n_states= (--n-states) must be an integer from 2 to {_MAX_STATES}, "
                f"got {self.n_states}."
            )
        if not isinstance(self.lag, Integral) or self.lag < 1:
            raise ValueError(f"lag= (--lag) must be a positive number of frames, got {self.lag}.")
        if self.sigma <= 0 or self.beta < 0:
            raise ValueError(
                "sigma must be positive and beta non-negative, "
                f"got sigma={self.sigma} and beta={self.beta}."
            )
        if self.batch_size < 16 or (self.epochs is not None and self.epochs < 1):
            raise ValueError(
                "batch_size must be at least 16 and epochs at least 1, "
                f"got batch_size={self.batch_size} and epochs={self.epochs}."
            )

    def fit(
        self, trajectories: SourceLike, *, top: TopologyLike | None = None, stride: int = 1
    ) -> TSDARModel:
        """Train a model, and warn about each problem that its validation reports.

        Parameters
        ----------
        trajectories : SourceLike
            One or more unbiased trajectories, as accepted by `read_trajectories`.
        top : TopologyLike, optional
            Topology for trajectory files that contain none.
        stride : int
            Interval between the frames to use.

        Returns
        -------
        TSDARModel
            The trained model. A fifth of the frames is held out for its ``validation``.

        Raises
        ------
        InsufficientDataError
            If the trajectories are too short for the lag, or no feature varies.
        """
        data = read_trajectories(
            trajectories, self.features, top=top, stride=stride, progress=self.progress
        )
        model = self.fit_without_warnings(data)
        for problem in model.validation.problems:
            emit_warning(problem)
        return model

    def fit_without_warnings(self, data: Trajectories) -> TSDARModel:
        """Train a model, and report problems only in ``model.validation``.

        Parameters
        ----------
        data : Trajectories
            Features from `read_trajectories`.

        Returns
        -------
        TSDARModel
            The same model as from `fit`.

        Raises
        ------
        InsufficientDataError
            If the trajectories are too short for the lag, or no feature varies.
        """
        training, held_out = pairs.split_segments(data.lengths, self.lag, self.seed)
        rows = pairs.get_pair_starts(training, 0)
        scaler = Scaler.fit(data.x[rows], data.columns)
        if not scaler.gain.any():
            raise InsufficientDataError(
                "No feature varies along these trajectories, so the embedding would collapse to "
                "one point. Check the trajectories, or choose other features."
            )
        z = scaler(data.x)
        encoder, gap = self._train(z, training)

        logits = evaluate_network(encoder[0], z)[rows]
        order = np.argsort(-np.bincount(logits.argmax(axis=1), minlength=self.n_states))
        with torch.no_grad():
            for parameter in cast(nn.Sequential, encoder[0])[-1].parameters():
                parameter.copy_(parameter[order])
        embedding = evaluate_network(encoder, z)
        prototypes, depth_quantiles = _summarize_states(embedding[rows], logits[:, order])
        weights = network.compute_state_weights(self.n_states)
        validation = validate_states(
            embedding, prototypes, weights, training, held_out, self.lag, gap
        )
        short_count = int(np.sum(data.lengths <= self.lag))
        notes = [*validation.problems, *validation.cautions]
        if short_count:
            notes.append(f"{short_count} trajectories are no longer than the lag, and were unused.")
        return TSDARModel(
            encoder=encoder,
            prototypes=prototypes,
            weights=weights,
            depth_quantiles=depth_quantiles,
            lag=int(self.lag),
            validation=validation,
            columns=data.columns,
            scaler=scaler,
            background=data.x[rows[sample_rows(len(rows), BACKGROUND_ROWS, self.seed)]],
            features=data.features,
            notes=notes,
        )

    def _train(self, z: np.ndarray, segments: np.ndarray) -> tuple[nn.Sequential, float]:
        """Train the encoder, and return it with the spectral gap after the warm-up."""
        starts = pairs.get_pair_starts(segments, self.lag)
        chains = pairs.build_lag_chains(segments, self.lag)
        chains_per_batch = self.batch_size // (chains.shape[1] - 1)
        batch_count = math.ceil(len(chains) / chains_per_batch)
        epochs = self.epochs or max(math.ceil(_DEFAULT_STEP_COUNT / batch_count), 4)
        # Spurious correlations with an irrelevant input scale as 1 / sqrt(number of pairs).
        penalty = self.sparsity / math.sqrt(len(starts))
        objective = Objective(z, self.n_states, self.beta, self.sigma, penalty)
        with seed_torch(self.seed):
            encoder = network.build_encoder(z.shape[1], self.hidden, self.n_states)
        mlp = cast(nn.Sequential, encoder[0])
        options: dict[str, Any] = {"seed": self.seed, "progress": self.progress}

        warm_up_schedule = Schedule(math.ceil(epochs / 2), chains_per_batch, 2 * self.learning_rate)
        train_network(
            mlp, objective.compute_warm_up_loss, [chains], schedule=warm_up_schedule, **options
        )
        outputs = evaluate_network(mlp, z)
        gap = initialize_state_logits(
            cast(nn.Linear, mlp[-1]), outputs[starts], outputs[starts + self.lag]
        )
        schedule = Schedule(epochs, chains_per_batch, self.learning_rate, cosine=True)
        train_network(encoder, objective, [chains], schedule=schedule, **options)
        return encoder, gap


class Objective:
    """The loss of a batch of lag chains, which stores the prototypes' moving average."""

    def __init__(
        self, z: np.ndarray, n_states: int, beta: float, sigma: float, penalty: float
    ) -> None:
        self.z, self.prototypes, self.weights = (
            torch.as_tensor(array, dtype=torch.float32, device=select_device())
            for array in (
                z,
                network.build_simplex(n_states),
                network.compute_state_weights(n_states),
            )
        )
        self.beta, self.sigma, self.penalty = beta, sigma, penalty

    def __call__(self, encoder: nn.Sequential, chains: torch.Tensor) -> torch.Tensor:
        embedding = encoder(self._gather_frames(chains))
        # States along the first axis: torch is slow to reduce over a short last one.
        probabilities = (self.weights @ embedding.T).softmax(dim=0)
        states = probabilities.detach().max(dim=0).indices
        prototypes = loss.update_prototypes(self.prototypes, embedding, states, _PROTOTYPE_MOMENTUM)
        self.prototypes = prototypes.detach()
        score = self._compute_penalized_score(encoder[0], probabilities.T, len(chains))
        return self.beta * loss.compute_dispersion(prototypes, self.sigma) - score

    def compute_warm_up_loss(self, mlp: nn.Module, chains: torch.Tensor) -> torch.Tensor:
        """Compute the warm-up loss: the penalized −VAMP-2 of the MLP's unbounded outputs."""
        return -self._compute_penalized_score(mlp, mlp(self._gather_frames(chains)), len(chains))

    def _gather_frames(self, chains: torch.Tensor) -> torch.Tensor:
        # In column-major order, the two frames of a pair are len(chains) rows apart.
        return self.z.index_select(0, chains.T.ravel())

    def _compute_penalized_score(
        self, mlp: nn.Module, outputs: torch.Tensor, pair_offset: int
    ) -> torch.Tensor:
        group_lasso = torch.linalg.vector_norm(next(mlp.parameters()), dim=0).sum()
        return (
            loss.compute_vamp2(outputs[:-pair_offset], outputs[pair_offset:])
            - self.penalty * group_lasso
        )


def _summarize_states(embedding: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute each state's prototype and the percentiles of its frames' depths."""
    n_states = logits.shape[1]
    prototypes, quantiles = network.build_simplex(n_states), np.zeros((n_states, 101))
    states, depths = logits.argmax(axis=1), compute_depths(logits)
    for state in np.unique(states):
        mean = embedding[states == state].mean(axis=0)
        prototypes[state] = mean / np.linalg.norm(mean)
        quantiles[state] = np.percentile(depths[states == state, state], np.arange(101))
    return prototypes, quantiles
