"""The minibatch training loop for all networks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import nn

from ops_committor_xai.models.networks import seed_torch
from ops_committor_xai.utils.progress import create_progress_bar

type Loss = Callable[..., torch.Tensor]
type Arrays = Sequence[np.ndarray | torch.Tensor]


@dataclass(frozen=True)
class Schedule:
    """The duration and learning rate of training with Adam.

    Attributes
    ----------
    epochs : int
        Maximum number of passes over the training rows.
    batch_size : int
        Maximum number of rows per minibatch.
    learning_rate : float
        Initial learning rate.
    patience : int
        Training stops after this many epochs without a lower validation loss.
    plateau : int or None
        The learning rate is divided by 5, down to 1e-5, after this many such epochs.
    weight_decay : float
        Decoupled decay of all parameters, as in AdamW.
    cosine : bool
        Whether the learning rate follows a cosine decay that reaches zero after ``epochs``.
    evaluation_size : int
        Maximum number of validation rows that are evaluated at once.
    """

    epochs: int = 200
    batch_size: int = 128
    learning_rate: float = 1e-3
    patience: int = 10
    plateau: int | None = None
    weight_decay: float = 0.0
    cosine: bool = False
    evaluation_size: int = 16384


def select_device() -> torch.device:
    """Return the CUDA device if one is available, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def train_network(
    network: nn.Module,
    loss: Loss,
    training: Arrays,
    validation: Arrays | None = None,
    *,
    schedule: Schedule,
    seed: int | None = 0,
    progress: bool = True,
    after_epoch: Callable[[int, float], bool | None] | None = None,
) -> pd.DataFrame:
    """Train ``network`` in place, and leave it on the CPU in evaluation mode.

    Parameters
    ----------
    loss : callable
        ``loss(network, *batch)`` gives the mean loss of a batch, which holds the same rows of
        each array of ``training``. ``network.training`` is false during validation.
    training, validation : sequence of arrays
        Arrays of equal length. With ``validation``, training stops early and the weights of the
        best epoch are kept.
    after_epoch : callable, optional
        Called with the epoch's number and its validation loss (or else its training loss).
        Training stops if it returns true.

    Returns
    -------
    DataFrame
        ``training_loss`` and ``validation_loss`` of each epoch.
    """
    device = select_device()
    network.to(device)
    training_tensors = [torch.as_tensor(array, device=device) for array in training]
    validation_tensors = [torch.as_tensor(array, device=device) for array in validation or ()]
    optimizer = torch.optim.AdamW(
        network.parameters(), schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True
    )
    (parameter_group,) = optimizer.param_groups
    history = []
    best_loss, best_weights, stale_epochs = math.inf, None, 0
    epochs = create_progress_bar(
        range(schedule.epochs), label="Training", show=progress, unit="epoch"
    )
    with seed_torch(seed), epochs:
        for epoch in epochs:
            if schedule.cosine:
                decay = (1 + math.cos(math.pi * epoch / schedule.epochs)) / 2
                parameter_group["lr"] = decay * schedule.learning_rate
            training_loss = _run_epoch(
                network, loss, training_tensors, optimizer, schedule.batch_size
            )
            validation_loss = (
                _compute_mean_loss(network, loss, validation_tensors, schedule.evaluation_size)
                if validation
                else math.nan
            )
            history.append((training_loss, validation_loss))
            if not math.isfinite(training_loss) and best_weights is None:
                raise ValueError(
                    "Training diverged: the loss is not finite. Lower the learning rate, and check "
                    "that the network gives finite outputs."
                )
            if validation_loss < best_loss:
                best_loss, stale_epochs = validation_loss, 0
                best_weights = {name: value.clone() for name, value in network.state_dict().items()}
            elif validation:
                stale_epochs += 1
                if schedule.plateau and stale_epochs % schedule.plateau == 0:
                    parameter_group["lr"] = max(
                        parameter_group["lr"] / 5, min(parameter_group["lr"], 1e-5)
                    )
            should_stop = after_epoch and after_epoch(
                epoch, validation_loss if validation else training_loss
            )
            if should_stop or stale_epochs >= schedule.patience:
                break
    if best_weights is not None:
        network.load_state_dict(best_weights)
    network.zero_grad()
    network.cpu().eval()
    return pd.DataFrame(history, columns=["training_loss", "validation_loss"]).rename_axis("epoch")


def _run_epoch(
    network: nn.Module,
    loss: Loss,
    tensors: list[torch.Tensor],
    optimizer: torch.optim.Optimizer,
    batch_size: int,
) -> float:
    network.train()
    order = torch.randperm(len(tensors[0])).to(tensors[0].device)
    # Batches have equal size, because a small last batch would give a noisy gradient.
    batches = order.tensor_split(math.ceil(len(order) / batch_size))
    losses = []
    for rows in batches:
        optimizer.zero_grad()
        value = loss(network, *(tensor.index_select(0, rows) for tensor in tensors))
        value.backward()
        optimizer.step()
        losses.append(value.detach())
    return float(torch.stack(losses).mean())


def _compute_mean_loss(
    network: nn.Module, loss: Loss, tensors: list[torch.Tensor], chunk_size: int
) -> float:
    network.eval()
    # Strided chunks are representative samples, which a loss on batch statistics requires.
    n_chunks = math.ceil(len(tensors[0]) / chunk_size)
    with torch.no_grad():
        chunks = ([tensor[start::n_chunks] for tensor in tensors] for start in range(n_chunks))
        return float(np.mean([float(loss(network, *chunk)) for chunk in chunks]))
