"""Interventional Shapley values of a network: exact for few players, and sampled for many.

A player's Shapley value is its mean marginal contribution to a random coalition, which every
other player joins with a probability t that is uniform in [0, 1] (Owen's multilinear extension).
Players outside the coalition take the values of a background row.

If the network is nearly linear over a player's step from the background to the sample, the marginal
contribution is that step times the gradient. One backward pass serves all such *linearized*
players. Each of the few remaining *exact* players takes a separate forward pass per coalition.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy import special

from ops_committor_xai.explain.grouping import Grouping
from ops_committor_xai.explain.network_function import NetworkFunction

#: The values of one row and their standard errors, each (players, outputs).
type RowEstimate = tuple[np.ndarray, np.ndarray]

MAX_ENUMERATED_PLAYERS = 20
#: The multiply-add budget of a call, beyond which the passes per row are reduced.
FULL_WORK = 4e11

# The default budget per row: this many multiply-adds or this many passes, whichever is more.
_DEFAULT_WORK, _DEFAULT_PASSES = 2.4e9, 3000
_MIN_PASSES, _MAX_PASSES = 1200, 12_000
# A standard error requires two antithetic pairs for each of 50 background rows.
_MIN_COALITIONS = 200
_PILOT_ROWS = 32
_PROBED_PLAYERS = 64
# Errors below this fraction of the contributions are not reduced further.
_RELATIVE_TOLERANCE = 0.002
# Rows are batched up to this many input values, since each torch call has a fixed overhead.
_BATCH_VALUES = 1 << 17


@dataclass(frozen=True)
class Budget:
    """Network passes per row: the user's request, and the limits for sampling and enumeration."""

    requested_passes: int | None
    max_passes: int
    max_enumeration_passes: float

    @classmethod
    def from_affordable_passes(
        cls, affordable: float, requested_passes: int | None, n_players: int
    ) -> Budget:
        """Create the budget for a work limit of ``affordable`` passes per row."""
        max_passes = requested_passes or int(np.clip(affordable, _MIN_PASSES, _MAX_PASSES))
        return cls(
            requested_passes,
            max_passes,
            requested_passes or max(2 * max_passes, affordable / 4 if n_players <= 12 else 0),
        )


def estimate_shapley_values(
    function: NetworkFunction,
    z: np.ndarray,
    background: np.ndarray,
    players: Grouping,
    rng: np.random.Generator,
    budget: Budget,
) -> Iterator[RowEstimate]:
    """Yield each row's Shapley values: enumerated if the budget allows, and otherwise sampled."""
    if len(players) <= 12 and 2 ** len(players) * len(background) <= budget.max_enumeration_passes:
        return enumerate_shapley_values(function, z, background, players)

    pilot = _Pilot.run(function, z, background, players, rng)
    default_passes = pilot.roughness * max(_DEFAULT_PASSES, _DEFAULT_WORK / function.cost)
    exact_players, n_pairs = pilot.plan_sampling(
        len(background),
        budget.requested_passes or min(budget.max_passes, default_passes),
        budget.max_passes,
    )
    coalitions = _sample_antithetic_coalitions(n_pairs, len(background), len(players), rng)
    sampler = _Sampler(
        function, background, players, coalitions, exact_players, pilot.relative_bias
    )
    batches = np.array_split(z, -(-len(z) // max(1, _BATCH_VALUES // sampler.mask.size)))
    return chain.from_iterable(map(sampler.estimate_rows, batches))


def enumerate_shapley_values(
    function: Callable[[np.ndarray], np.ndarray],
    z: np.ndarray,
    background: np.ndarray,
    players: Grouping,
) -> Iterator[RowEstimate]:
    """Yield each row's exact Shapley values, from the value of every coalition."""
    n = len(players)
    if n > MAX_ENUMERATED_PLAYERS:
        raise ValueError(
            f"exact=True requires 2^{n} coalitions for {n} players, but the limit is "
            f"2^{MAX_ENUMERATED_PLAYERS}. Omit exact=True, or reduce the player count with by=."
        )
    is_member = (np.arange(2**n)[:, None] >> np.arange(n) & 1).astype(bool)
    # A coalition's weight is positive for its members and negative for all other players.
    other_counts = is_member.sum(axis=1, keepdims=True) - is_member
    weights = np.where(is_member, 1, -1) / (n * special.comb(n - 1, other_counts))
    batch_size = max(1, 2**20 // background.size)
    for row in z:
        coalition_values = []
        for start in range(0, 2**n, batch_size):
            points = np.where(
                is_member[start : start + batch_size, None, players.index], row, background
            )
            outputs = function(points.reshape(-1, len(row)))
            coalition_values.append(
                outputs.reshape(*points.shape[:2], -1).mean(axis=1, dtype=float)
            )
        values = weights.T @ (np.concatenate(coalition_values) - coalition_values[0][0])
        yield values, np.zeros_like(values)


def _sample_antithetic_coalitions(
    n_pairs: int, n_rows: int, n_players: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample coalitions (2, pairs, rows, players), stratified in t, each with its complement.

    The mean over a coalition and its complement is exact for pairwise interactions.
    """
    t = (np.arange(n_pairs)[:, None] + rng.random((n_pairs, n_rows))) / (2 * n_pairs)
    is_member = rng.random((n_pairs, n_rows, n_players), dtype=np.float32) < t[..., None]
    return np.stack([is_member, ~is_member])


def _linearize_contributions(
    function: NetworkFunction, points: np.ndarray, steps: np.ndarray, players: Grouping
) -> tuple[np.ndarray, np.ndarray]:
    """Return the outputs at ``points`` and each player's step times the gradient, outputs first."""
    outputs, gradient = function.evaluate_with_gradient(points.reshape(-1, points.shape[-1]))
    gradient = gradient.reshape(-1, *points.shape)
    gradient *= steps
    return outputs.T.reshape(gradient.shape[:-1]), players.sum_by_unit(gradient)


@dataclass(frozen=True)
class _Pilot:
    """Per-player root mean squares from a pilot run on a few rows and coalitions.

    Attributes
    ----------
    size : ndarray, shape (players,)
        RMS of the marginal contribution.
    error : ndarray, shape (players,)
        RMS of the linearization error in one coalition.
    noise : ndarray, shape (players,)
        RMS of the variation between antithetic pairs of coalitions.
    """

    size: np.ndarray
    error: np.ndarray
    noise: np.ndarray
    n_outputs: int

    @classmethod
    def run(
        cls,
        function: NetworkFunction,
        z: np.ndarray,
        background: np.ndarray,
        players: Grouping,
        rng: np.random.Generator,
    ) -> _Pilot:
        starts = background[np.resize(rng.permutation(len(background)), _PILOT_ROWS)]
        steps = z[np.resize(rng.permutation(len(z)), _PILOT_ROWS)] - starts
        is_member = _sample_antithetic_coalitions(2, _PILOT_ROWS, len(players), rng)
        points = starts + is_member[..., players.index] * steps
        outputs, linear = _linearize_contributions(function, points, steps, players)
        noise = _compute_rms(np.diff(linear.mean(axis=1), axis=1)) / np.sqrt(2)
        # A step function has zero gradient at both ends of a step, so also sample between them.
        intermediate_points = starts + rng.random(steps.shape, dtype=np.float32) * steps
        size = np.maximum(
            _compute_rms(linear),
            _compute_rms(
                _linearize_contributions(function, intermediate_points, steps, players)[1]
            ),
        )

        probed = np.argsort(-size)[:_PROBED_PLAYERS]
        n_probes = int(np.clip(4 * len(z), 8, 64))
        probe_players = np.repeat(probed, n_probes)
        side, pair, row = (rng.integers(n, size=len(probe_players)) for n in is_member.shape[:3])
        sign = np.where(is_member[side, pair, row, probe_players], -1, 1).astype(np.float32)
        switched = points[side, pair, row] + (players.index == probe_players[:, None]) * (
            sign[:, None] * steps[row]
        )
        exact = sign * (function(switched).T - outputs[:, side, pair, row])
        linearization_errors = (exact - linear[:, side, pair, row, probe_players]).reshape(
            -1, len(probed), n_probes
        )
        measured = _compute_rms(linearization_errors.swapaxes(1, 2))
        # A few probes can all miss a nonlinearity, so the median relative error is a lower bound.
        error = size * np.median(measured / np.maximum(size[probed], 1e-30))
        error[probed] = np.maximum(measured, error[probed])
        return cls(size, error, noise, len(outputs))

    @property
    def roughness(self) -> float:
        """The factor on the default passes for a network whose gradient has a high variance."""
        relative_noise = np.linalg.norm(self.noise) / (np.linalg.norm(self.size) + 1e-30)
        return float(np.clip(relative_noise / 0.2, 1, 1.5))

    @property
    def relative_bias(self) -> np.ndarray:
        """Each player's linearization bias, as a fraction of its contribution.

        Most of the linearization error averages out over coalitions. The remainder grows with the
        player's fraction of the total, and is the full error if that is independent of the other
        players. The two constants calibrate the standard errors against enumeration.
        """
        fraction = self.size / (np.linalg.norm(self.size) + 1e-30)
        systematic_fraction = self.error**2 / (self.error**2 + (8 * self.noise) ** 2 + 1e-60)
        return (0.25 * fraction + systematic_fraction) * self.error / (self.size + 1e-30)

    def plan_sampling(
        self, n_rows: int, default_passes: float, limit: int
    ) -> tuple[np.ndarray, int]:
        """Choose the exact players and the pairs per background row that minimize the error.

        Each exact player has no bias, but costs one pass per coalition, which leaves fewer
        coalitions within ``default_passes``. Only the minimum number of coalitions may cost up to
        ``limit``.
        """
        bias = self.relative_bias * self.size
        order = np.argsort(-bias)
        gradient_passes = 1 + self.n_outputs
        max_exact_count = min(len(order), max(2, limit // _MIN_COALITIONS - gradient_passes))
        exact_counts = np.arange(max_exact_count + 1)
        negligible = np.sum((_RELATIVE_TOLERANCE * self.size) ** 2) + 1e-300
        variance = np.sum(self.noise**2) / n_rows
        affordable = default_passes / (gradient_passes + exact_counts) / (2 * n_rows)
        n_pairs = np.maximum(2, np.minimum(affordable, variance / negligible).round())
        remaining_bias = np.r_[np.cumsum(bias[order][::-1] ** 2)[::-1], 0][exact_counts]
        # Penalize passes beyond the default by the variance that more coalitions would remove.
        excess = np.maximum(1, min(2, affordable[0]) / affordable)
        squared_error = (remaining_bias + variance / n_pairs) * excess
        best = np.argmax(squared_error <= 1.05 * squared_error.min() + negligible)
        return order[:best], int(n_pairs[best])


class _Sampler:
    """Estimates all rows from the same coalitions, so that values vary smoothly along a path."""

    def __init__(
        self,
        function: NetworkFunction,
        background: np.ndarray,
        players: Grouping,
        coalitions: np.ndarray,
        exact_players: np.ndarray,
        relative_bias: np.ndarray,
    ) -> None:
        self.function, self.background, self.players = function, background, players
        self.mask = np.ascontiguousarray(coalitions[..., players.index], dtype=np.float32)
        self.signs = {
            player: 1 - 2 * coalitions[..., player].astype(np.float32) for player in exact_players
        }
        self.relative_bias = relative_bias.copy()
        self.relative_bias[exact_players] = 0
        self.base = function(background).mean(axis=0, dtype=float)

    def estimate_rows(self, rows: np.ndarray) -> Iterator[RowEstimate]:
        """Estimate a batch. Array axes: (outputs, rows, sides, pairs, background, players)."""
        steps = rows[:, None, None, None] - self.background
        points = self.mask * steps
        points += self.background
        outputs, contributions = _linearize_contributions(
            self.function, points, steps, self.players
        )
        for player, sign in self.signs.items():
            columns = self.players.members[player]
            original_values = points[..., columns]
            points[..., columns] = original_values + sign[..., None] * steps[..., columns]
            switched = self.function(points.reshape(-1, points.shape[-1]))
            contributions[..., player] = sign * (switched.T.reshape(outputs.shape) - outputs)
            points[..., columns] = original_values

        pairs = (contributions[:, :, 0] + contributions[:, :, 1]) / 2
        n_pairs = pairs[0, 0, ..., 0].size
        values = np.einsum("orpbk->orpk", pairs).sum(axis=2, dtype=float) / n_pairs
        # Background rows and strata of t are fixed, so estimate the variance from adjacent strata.
        variance = _compute_mean_square(np.diff(pairs, axis=2)) / (2 * n_pairs)
        bias = self.relative_bias * np.sqrt(_compute_mean_square(pairs))

        # The sum is known exactly, so distribute the residual. Linearized players take most of it:
        # they use the same gradients, so their errors are correlated and do not cancel.
        residual = (self.function(rows) - self.base).T - values.sum(axis=2)
        uncertainty = variance + 1e-3 * bias**2 + 1e-14 * values**2
        uncertainty[..., list(self.signs)] /= 10
        shift = (
            residual[..., None]
            * uncertainty
            / np.maximum(uncertainty.sum(axis=2, keepdims=True), 1e-300)
        )
        errors = np.sqrt(variance + np.maximum(bias, np.abs(shift)) ** 2)
        return zip(np.moveaxis(values + shift, 0, 2), np.moveaxis(errors, 0, 2), strict=True)


def _compute_mean_square(values: np.ndarray) -> np.ndarray:
    """Average the squares over the pairs and the background rows."""
    return np.einsum("orpbk,orpbk->ork", values, values) / values[0, 0, ..., 0].size


def _compute_rms(values: np.ndarray) -> np.ndarray:
    """Compute the root mean square over all axes but the last."""
    return np.sqrt(np.mean(values.reshape(-1, values.shape[-1]).astype(float) ** 2, axis=0))
