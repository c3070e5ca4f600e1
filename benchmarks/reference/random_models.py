"""Committor models with random weights, in which every feature matters."""

import numpy as np
from torch import nn

import ops_committor_xai as ocx
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.models.networks import Sum, build_mlp, seed_torch
from ops_committor_xai.models.scaling import Scaler


def build_random_model(cvs, frames, hidden=(4,), activation=nn.Tanh, state_names="AB"):
    """Build a linear term plus a perceptron, on features scaled over perturbations of `frames`."""
    features, rng = ocx.Features(cvs), np.random.default_rng(0)
    rows = rng.integers(len(frames), size=40)
    xyz = frames.xyz[rows] + rng.normal(0, 0.01, frames.xyz[rows].shape)
    box = None if frames.box is None else frames.box[rows]
    x = features.compute(Frames(xyz, box, frames.topology, frames.is_periodic))
    counts = rng.multinomial(4, [1 / len(state_names)] * len(state_names), len(x))
    data = ocx.CommittorData(x, counts, features=features, state_names=tuple(state_names))
    model = ocx.CommittorTrainer(preset="linear", progress=False).fit(data, validate=False)
    scaler = Scaler.fit(x, features.columns)
    is_warped = np.arange(x.shape[1]) % 3 == 1
    model.scaler = Scaler(
        scaler.center, scaler.width, is_warped, 0.1 * is_warped, 0.9 * scaler.gain
    )
    output_count = 1 if len(state_names) == 2 else len(state_names)
    with seed_torch(0):
        model.network = Sum(
            build_mlp([x.shape[1], output_count]),
            build_mlp([x.shape[1], *hidden, output_count], activation),
        )
    return model
