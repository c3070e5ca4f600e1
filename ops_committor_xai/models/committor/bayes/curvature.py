"""The curvature J Jᵀ of the likelihood, as a full matrix or in low-rank form.

A thousand symmetry functions vary significantly, relative to the prior, in only about a hundred
directions. Working in that subspace makes the cost linear in the number of weights.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg
from scipy.linalg import blas, lapack

# Keeps the float32 curvature positive definite despite round-off when inputs are duplicates.
_JITTER = 3e-6
# Maximum residual diagonal of the low-rank form, as a fraction of each weight's prior precision.
_TOLERANCE = 0.02
_MAX_PIVOT_CANDIDATES = 160


@dataclass(frozen=True, eq=False)
class FullCurvature:
    """The curvature as a ``matrix``. A float32 factorization is as precise as the matrix itself."""

    matrix: np.ndarray

    def add_diagonal(self, precision: np.ndarray) -> FullPrecision:
        """Add the diagonal ``precision``, and factorize the sum."""
        total, diagonal = self.matrix.copy(), self.matrix.diagonal()
        np.fill_diagonal(total, diagonal * (1 + _JITTER) + precision)
        factor, failed = lapack.spotrf(total.T, lower=True, overwrite_a=True)
        return (
            self.add_diagonal(2 * precision + 1e-4 * diagonal) if failed else FullPrecision(factor)
        )


@dataclass(frozen=True, eq=False)
class LowRankCurvature:
    """The curvature as ``root``ᵀ ``root`` plus the diagonal ``remainder``."""

    root: np.ndarray
    remainder: np.ndarray

    def add_diagonal(self, precision: np.ndarray) -> LowRankPrecision:
        """Add the diagonal ``precision``, and factorize the sum."""
        scale = (self.remainder + precision) ** -0.5
        root = self.root * scale
        factor, _ = lapack.dpotrf(root @ root.T + np.eye(len(root)), lower=True)
        return LowRankPrecision(scale, root, factor)


@dataclass(frozen=True, eq=False)
class FullPrecision:
    """The precision matrix of a Gaussian, stored as its lower Cholesky factor."""

    factor: np.ndarray

    def solve(self, vector: np.ndarray) -> np.ndarray:
        """Multiply ``vector`` by the covariance."""
        return lapack.spotrs(self.factor, vector, lower=True)[0].astype(float)

    def compute_variances(self) -> np.ndarray:
        """Compute the diagonal of the covariance."""
        inverse, _ = lapack.strtri(self.factor, lower=True)
        return np.einsum("ij,ij->j", inverse, inverse, dtype=float)

    def compute_log_determinant(self) -> float:
        """Compute the log determinant of the precision."""
        return 2 * np.log(self.factor.diagonal(), dtype=float).sum()

    def draw_samples(self, n_draws: int, generator: np.random.Generator) -> np.ndarray:
        """Draw zero-mean samples, with shape (n_draws, n_weights)."""
        noise = generator.standard_normal((len(self.factor), n_draws))
        return linalg.solve_triangular(self.factor, noise, lower=True, trans="T").T


@dataclass(frozen=True, eq=False)
class LowRankPrecision:
    """The precision matrix S⁻¹ (I + Rᵀ R) S⁻¹, inverted with the Woodbury identity.

    S is the diagonal ``scale``, R is ``root``, and ``factor`` is the Cholesky factor of I + R Rᵀ.
    The methods are those of `FullPrecision`.
    """

    scale: np.ndarray
    root: np.ndarray
    factor: np.ndarray

    def solve(self, vector: np.ndarray) -> np.ndarray:
        scaled = vector * self.scale
        inner = lapack.dpotrs(self.factor, self.root @ scaled.T, lower=True)[0]
        return (scaled - inner.T @ self.root) * self.scale

    def compute_variances(self) -> np.ndarray:
        whitened = lapack.dtrtri(self.factor, lower=True)[0] @ self.root
        return (1 - np.einsum("ij,ij->j", whitened, whitened)) * self.scale**2

    def compute_log_determinant(self) -> float:
        return 2 * (np.log(self.factor.diagonal()).sum() - np.log(self.scale).sum())

    def draw_samples(self, n_draws: int, generator: np.random.Generator) -> np.ndarray:
        diagonal_noise, low_rank_noise = (
            generator.standard_normal((n_draws, n)) for n in self.root.shape[::-1]
        )
        return self.solve((diagonal_noise + low_rank_noise @ self.root) / self.scale)


def compute_curvature(
    jacobian: np.ndarray, variances: np.ndarray, compress: bool
) -> FullCurvature | LowRankCurvature:
    """Compute J Jᵀ for ``jacobian`` (n_weights, n_rows), given approximate prior ``variances``."""
    low_rank = _factorize_low_rank(jacobian, variances) if compress else None
    return low_rank or FullCurvature(jacobian @ jacobian.T)


def _factorize_low_rank(jacobian: np.ndarray, variances: np.ndarray) -> LowRankCurvature | None:
    """Compute a block-pivoted partial Cholesky factorization, or None if it would not save time.

    A weight has converged when its residual curvature is small relative to its prior precision.
    Weights with wide priors therefore become pivots, and are treated exactly.
    """
    diagonal = np.einsum("ij,ij->i", jacobian, jacobian).astype(float)
    tolerance = _TOLERANCE / variances + 4 * _JITTER * diagonal
    remainder, root = diagonal.copy(), np.empty((0, len(jacobian)), dtype=np.float32)
    while len(unconverged := np.flatnonzero(remainder > tolerance)):
        candidates = unconverged[:: -(-len(unconverged) // _MAX_PIVOT_CANDIDATES)]
        rows, candidate_root, scale = (
            jacobian[candidates],
            root[:, candidates],
            tolerance[candidates] ** -0.5,
        )
        block = (rows @ rows.T - candidate_root.T @ candidate_root) * np.outer(scale, scale)
        np.fill_diagonal(block, (remainder + _JITTER * diagonal)[candidates] * scale**2)
        factor, order, rank, _ = lapack.dpstrf(block, tol=1.0, lower=True)
        # If nearly all candidates are pivots, the remaining weights are expected to be pivots too.
        final_rank = len(root) + (len(unconverged) if rank > 0.9 * len(candidates) else rank)
        if min(final_rank, jacobian.shape[1]) > 0.6 * len(jacobian):
            return None
        pivots = order[:rank] - 1
        residual = rows[pivots] @ jacobian.T - candidate_root[:, pivots].T @ root
        factor = (factor[:rank, :rank] / scale[pivots, None]).astype(np.float32)
        new_rows = blas.strsm(1.0, factor, residual.T, side=True, lower=True, trans_a=True).T
        remainder = remainder - np.einsum("ij,ij->j", new_rows, new_rows)
        remainder[candidates[pivots]] = 0
        root = np.vstack([root, new_rows])
    remainder = np.maximum(remainder, 0) + _JITTER * diagonal
    return LowRankCurvature(root.astype(float), remainder) if len(root) else None
