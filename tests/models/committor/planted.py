"""Shots drawn from committors that are known in closed form."""

import numpy as np
from scipy.special import expit

import ops_committor_xai as ocx


def compute_linear_q(x):
    return x[:, 0] - 0.5 * x[:, 1]


def compute_nonlinear_q(x):
    return 1.5 * (x[:, 0] - np.cos(2 * x[:, 1]))


def draw_points(n_rows, n_inputs=4, seed=99):
    return np.random.default_rng(seed).normal(size=(n_rows, n_inputs))


def draw_shots(q, n_rows=600, n_shots=2, n_inputs=4, seed=0, **keywords):
    x = draw_points(n_rows, n_inputs, seed)
    return ocx.CommittorData(x, draw_counts(expit(2 * q(x)), n_shots, seed), **keywords)


def draw_counts(p, n_shots, seed=0):
    hits = np.random.default_rng(seed + 1000).binomial(n_shots, p)
    return np.column_stack([n_shots - hits, hits])


def draw_anticorrelated_pairs(p, n_pairs, seed=0):
    """Draw counts and pairs of two-way shots whose segments anticorrelate, as with inertia."""
    generator = np.random.default_rng(seed)
    forward = generator.random((len(p), n_pairs))
    backward = np.where(
        generator.random(forward.shape) < 0.8, 1 - forward, generator.random(forward.shape)
    )
    first, second = (np.eye(2)[(draw < p[:, None]).astype(int)] for draw in (forward, backward))
    return (first + second).sum(axis=1), np.einsum("nki,nkj->nij", first, second).astype(int)


def fit_model(data, preset="default", *, seed=0, link="tanh", **keywords):
    trainer = ocx.CommittorTrainer(preset=preset, seed=seed, link=link, progress=False)
    return trainer.fit(data, **keywords)


def compute_rms_error(model, q):
    x = draw_points(2000, len(model.names))
    return np.sqrt(np.mean((model.committor(x) - expit(2 * q(x))) ** 2))
