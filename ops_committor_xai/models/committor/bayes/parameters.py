"""The parameters of the fitted function, and the priors of its weights."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

_INTERCEPT_VARIANCE = 9.0
_OFFSET_VARIANCE = 2.0


@dataclass(frozen=True, eq=False)
class NetworkParameters:
    """f(z) = outerᵀ [1, z[linear], tanh(inner [1, views z])], with zero-mean Gaussian priors.

    Data have one column per configuration, so that selecting inputs copies contiguous rows. The
    field names are stored in model files.

    Attributes
    ----------
    linear : ndarray of int
        Indices of the inputs of the linear term.
    views : ndarray, shape (n_projections, n_inputs)
        Input projections of the hidden layer: single inputs, or fixed linear combinations.
    outer : ndarray, shape (1 + n_linear + n_hidden, n_outputs)
        Output weights.
    inner : ndarray, shape (n_hidden, 1 + n_projections)
        Biases and weights of the hidden layer.
    outer_variance, inner_variance : ndarray
        Prior variance of each row of ``outer``, and of each column of ``inner``.
    """

    linear: np.ndarray
    views: np.ndarray
    outer: np.ndarray
    inner: np.ndarray
    outer_variance: np.ndarray
    inner_variance: np.ndarray

    @classmethod
    def create_constant(cls, n_inputs: int, n_outputs: int) -> NetworkParameters:
        """Create parameters that have only an intercept."""
        linear, views = np.zeros(0, dtype=int), np.zeros((0, n_inputs), dtype=np.float32)
        variance = np.array([_INTERCEPT_VARIANCE])
        offsets = np.array([_OFFSET_VARIANCE])
        return cls(linear, views, np.zeros((1, n_outputs)), np.zeros((0, 1)), variance, offsets)

    @property
    def linear_rows(self) -> slice:
        """The rows of ``outer`` that multiply the inputs."""
        return slice(1, 1 + len(self.linear))

    @property
    def hidden_rows(self) -> slice:
        """The rows of ``outer`` that multiply the hidden units."""
        return slice(1 + len(self.linear), None)

    @cached_property
    def weights(self) -> np.ndarray:
        """All weights in one vector."""
        return np.concatenate([self.outer.ravel(), self.inner.ravel()])

    @cached_property
    def variances(self) -> np.ndarray:
        """The prior variance of each of ``weights``."""
        outer = np.repeat(self.outer_variance, self.outer.shape[1])
        return np.concatenate([outer, np.tile(self.inner_variance, len(self.inner))])

    def split_weights(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split a vector over the weights into the shapes of ``outer`` and ``inner``."""
        outer, inner = vector[: self.outer.size], vector[self.outer.size :]
        return outer.reshape(self.outer.shape), inner.reshape(self.inner.shape)

    def with_weights(self, weights: np.ndarray) -> NetworkParameters:
        """Return a copy with the weight vector ``weights``."""
        outer, inner = self.split_weights(weights)
        return replace(self, outer=outer, inner=inner)

    def with_linear(self, inputs: np.ndarray, variance: np.ndarray) -> NetworkParameters:
        """Return a copy with the linear inputs ``inputs``. New inputs have weight 0."""
        hidden = self.hidden_rows
        outer = np.vstack([self.outer[:1], self.slopes[inputs], self.outer[hidden]])
        variance = np.concatenate([self.outer_variance[:1], variance, self.outer_variance[hidden]])
        return replace(self, linear=inputs, outer=outer, outer_variance=variance)

    @property
    def slopes(self) -> np.ndarray:
        """The weights of the linear term for all inputs, with shape (n_inputs, n_outputs)."""
        slopes = np.zeros((self.views.shape[1], self.outer.shape[1]))
        slopes[self.linear] = self.outer[self.linear_rows]
        return slopes

    @property
    def hidden_weights(self) -> np.ndarray:
        """``inner`` expanded to all inputs, with shape (n_hidden, 1 + n_inputs)."""
        return np.hstack([self.inner[:, :1], self.inner[:, 1:] @ self.views])

    def project_inputs(self, z: np.ndarray) -> np.ndarray:
        """Compute [1, views z], with shape (1 + n_projections, n_configurations)."""
        projected = np.ones((1 + len(self.views), z.shape[1]), np.float32)
        is_single = (np.count_nonzero(self.views, axis=1) == 1) & (self.views.max(axis=1) == 1)
        projected[1:] = z[self.views.argmax(axis=1)]
        if not is_single.all():
            projected[1:][~is_single] = self.views[~is_single] @ z
        return projected

    def compute_hidden(self, projected: np.ndarray) -> np.ndarray:
        """Compute the hidden activations, with shape (n_hidden, n_configurations)."""
        # tanh s = 2 / (1 + exp(-2s)) - 1, which NumPy computes three times as fast.
        values = (-2 * self.inner).astype(np.float32) @ projected
        np.exp(np.minimum(values, 80, out=values), out=values)
        values += 1
        np.divide(2, values, out=values)
        values -= 1
        return values

    def __call__(self, z: np.ndarray, hidden: np.ndarray | None = None) -> np.ndarray:
        """Compute the outputs (n_outputs, n_configurations), reusing ``hidden`` if given."""
        outer = self.outer.astype(np.float32)
        if 4 * len(self.linear) < len(z):
            values = outer[self.linear_rows].T @ z[self.linear]
        else:
            values = self.slopes.astype(np.float32).T @ z
        if len(self.inner):
            hidden = self.compute_hidden(self.project_inputs(z)) if hidden is None else hidden
            values += outer[self.hidden_rows].T @ hidden
        return values + self.outer[:1].T
