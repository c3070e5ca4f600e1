"""Network architectures of two published studies, and training of torch modules on shots."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from ops_committor_xai.models.committor.likelihood import compute_log_probabilities
from ops_committor_xai.models.networks import seed_torch
from ops_committor_xai.models.training import Schedule, train_network

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": lambda: nn.LeakyReLU(0.01),
    "selu": nn.SELU,
}


@dataclass(frozen=True)
class NetworkPreset:
    """A multilayer perceptron and its training schedule.

    Pass it as ``preset`` to `CommittorTrainer`. Use ``dataclasses.replace`` to make variants.

    Parameters
    ----------
    hidden : tuple of int
        Width of each hidden layer.
    activation : {"relu", "leaky_relu", "selu"}
        SELU uses LeCun initialization and alpha dropout. The others use Glorot initialization.
    dropout : tuple of float
        Dropout rate on the inputs, then after each hidden layer. Omitted rates are 0.
    l2 : tuple of float
        Coefficient of each hidden layer's summed squared weights in the loss.
    split : tuple of float
        Relative sizes of the training, early-stopping and test sets.
    epochs : int
        Maximum number of passes over the training set.
    batch_size : int
        Maximum number of configurations per minibatch.
    learning_rate : float
        Initial learning rate of Adam.
    patience : int
        Training stops after this many epochs without a lower validation loss.
    plateau : int, optional
        The learning rate is divided by 5 after this many such epochs. By default it is constant.
    module : torch.nn.Module, optional
        Custom network that replaces the perceptron. A copy of it is trained.

    Raises
    ------
    ValueError
        If ``activation`` is unknown.

    Examples
    --------
    >>> preset = ocx.NetworkPreset(hidden=(64, 64), learning_rate=0.01)
    >>> model = ocx.CommittorTrainer(preset=preset).fit("run.shots")
    """

    hidden: tuple[int, ...] = ()
    activation: str = "relu"
    dropout: tuple[float, ...] = ()
    l2: tuple[float, ...] = ()
    split: tuple[float, float, float] = (72, 8, 20)
    epochs: int = 200
    batch_size: int = 128
    learning_rate: float = 1e-3
    patience: int = 10
    plateau: int | None = None
    module: nn.Module | None = None

    def __post_init__(self) -> None:
        if self.activation not in _ACTIVATIONS:
            raise ValueError(
                f"activation={self.activation!r} is unknown. Choose from {list(_ACTIVATIONS)}."
            )

    def build_network(self, n_inputs: int, n_outputs: int, seed: int | None = 0) -> nn.Module:
        """Build the untrained network.

        Parameters
        ----------
        n_inputs, n_outputs : int
            Number of features, and of outputs: 1 for two states, or else one per state.
        seed : int or None
            Seed of the initial weights.

        Returns
        -------
        torch.nn.Module
            The perceptron, or a copy of ``module``.
        """
        if self.module is not None:
            return copy.deepcopy(self.module)
        is_selu = self.activation == "selu"
        layers: list[nn.Module] = []
        with seed_torch(seed):
            for depth, (n_in, n_out) in enumerate(pairwise([n_inputs, *self.hidden, n_outputs])):
                if depth < len(self.dropout) and self.dropout[depth] > 0:
                    layers.append((nn.AlphaDropout if is_selu else nn.Dropout)(self.dropout[depth]))
                linear = nn.Linear(n_in, n_out)
                nn.init.zeros_(linear.bias)
                if is_selu:
                    nn.init.normal_(linear.weight, std=n_in**-0.5)
                else:
                    nn.init.xavier_uniform_(linear.weight)
                layers += [linear, _ACTIVATIONS[self.activation]()]
        return nn.Sequential(*layers[:-1])

    def fit_network(
        self,
        network: nn.Module,
        training: tuple[np.ndarray, np.ndarray],
        validation: tuple[np.ndarray, np.ndarray],
        *,
        link: str,
        seed: int | None,
        progress: bool,
        after_epoch: Callable[[int, float], bool | None] | None = None,
    ) -> float:
        """Train a network in place, and keep the weights of its best epoch.

        Parameters
        ----------
        network : torch.nn.Module
            Result of `build_network`.
        training, validation : tuple of ndarray
            Standardized inputs and outcome counts, for training and for early stopping.
        link : {"tanh", "erfc"}
            Link function from q to the committor.
        seed : int or None
            Seed of the minibatch order and of dropout.
        progress : bool
            Whether to show a progress bar.
        after_epoch : callable, optional
            Called with the epoch index and validation loss. Training stops if it returns true.

        Returns
        -------
        float
            Lowest validation loss per shot.

        Raises
        ------
        ValueError
            If the training loss is not finite.
        """
        weights = [layer.weight for layer in network.modules() if isinstance(layer, nn.Linear)]

        def compute_loss(network: nn.Module, z: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
            outputs = network(z).reshape(len(z), -1)
            log_p = compute_log_probabilities(outputs, link, torch.special)
            loss = -(counts * log_p).sum() / len(z)
            if network.training:
                for factor, weight in zip(self.l2, weights, strict=False):
                    loss = loss + factor * weight.ravel().dot(weight.ravel())
            return loss

        def normalize_counts(z: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
            return [z, (counts / counts.sum(axis=1).mean()).astype(np.float32)]

        history = train_network(
            network,
            compute_loss,
            normalize_counts(*training),
            normalize_counts(*validation),
            schedule=Schedule(
                self.epochs,
                self.batch_size,
                self.learning_rate,
                self.patience,
                self.plateau,
            ),
            seed=seed,
            progress=progress,
            after_epoch=after_epoch,
        )
        return float(history["validation_loss"].min())


REVIEW = NetworkPreset(
    hidden=(400, 200, 400, 200, 400),
    activation="leaky_relu",
    dropout=(0.0, *[0.5] * 5),
    l2=(1e-3,) * 5,
    split=(5, 1, 4),
    epochs=1000,
)
MAGNESIUM = NetworkPreset(
    hidden=(256,) * 5, dropout=(*[0.0] * 5, 0.3), learning_rate=1.9e-4, plateau=7
)
