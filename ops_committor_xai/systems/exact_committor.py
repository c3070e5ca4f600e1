"""Exact committors of overdamped dynamics in two dimensions, from a grid."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse
from scipy.interpolate import RegularGridInterpolator
from scipy.sparse.linalg import splu

type Field = Callable[[np.ndarray, np.ndarray], np.ndarray]


def solve_committors(
    energy: Field, states: Sequence[Field], x: np.ndarray, y: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Solve ∇·(exp(-U) ∇p) = 0, with p = 1 in one state and 0 in the others.

    Parameters
    ----------
    energy : callable
        U(x, y) in units of kT, on arrays.
    states : sequence of callable
        Whether (x, y) lies in each state, on arrays.
    x, y : ndarray
        Evenly spaced grid lines. The boundaries are reflecting.

    Returns
    -------
    callable
        Maps points of shape (n, 2 or more) to committors of shape (n, n_states).
    """
    mesh = np.meshgrid(x, y, indexing="ij")
    energies = energy(*mesh).ravel()
    node_indices = np.arange(energies.size).reshape(len(x), len(y))
    edges = [
        (node_indices[:-1], node_indices[1:], x[1] - x[0]),
        (node_indices[:, :-1], node_indices[:, 1:], y[1] - y[0]),
    ]
    rates = sparse.csr_matrix((energies.size, energies.size))
    for low, high, spacing in edges:
        origins = np.concatenate([low.ravel(), high.ravel()])
        destinations = np.concatenate([high.ravel(), low.ravel()])
        # Rates equal to the square root of the Boltzmann ratio obey detailed balance.
        energy_drop = energies[origins] - energies[destinations]
        rate = np.exp(np.clip(energy_drop / 2, -30, 30)) / spacing**2
        rates += sparse.csr_matrix((rate, (origins, destinations)), shape=rates.shape)
    transition_matrix = sparse.diags(1 / np.asarray(rates.sum(axis=1)).ravel()) @ rates

    committors = np.stack([contains(*mesh).ravel() for contains in states], axis=1).astype(float)
    is_outside = ~committors.any(axis=1)
    outside_rows = transition_matrix[is_outside]
    equations = sparse.identity(int(is_outside.sum())) - outside_rows[:, is_outside]
    committors[is_outside] = splu(equations.tocsc()).solve(outside_rows @ committors)

    interpolate = RegularGridInterpolator((x, y), committors.reshape(*node_indices.shape, -1))
    corners = (x[0], y[0]), (x[-1], y[-1])
    return lambda points: interpolate(np.clip(np.asarray(points)[:, :2], *corners)).clip(0, 1)
