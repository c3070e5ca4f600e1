"""The reweighted path ensemble, and the quantities that follow from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import permutations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ops_committor_xai.cvs.scalars import CoordinateLike
from ops_committor_xai.data.excursions import FREE, Excursions
from ops_committor_xai.sampling.rates.diagnostics import Problem, find_problems
from ops_committor_xai.sampling.rates.kinetics import Kinetics, compute_tail_sums
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.progress import emit_warning
from ops_committor_xai.utils.types import QuantityLike
from ops_committor_xai.utils.uncertainty import (
    Z_95,
    Estimate,
    compute_perturbation_error,
    make_estimate,
)
from ops_committor_xai.utils.units import strip_units

_N_LEVELS = 60
_OTHER_MECHANISM = "other"


class ReweightedPaths(DisplayMixin):
    """The equilibrium ensemble of paths, as `RateSampler` and `reweight_paths` return it.

    Times are in ps and energies in kJ/mol, or in the toy engine's units. `free_energy` accepts it.
    While `problems` is not empty, every error is infinite, unless ``force=True`` is passed.

    Parameters
    ----------
    excursions : Excursions
        The sampled paths.
    force : bool
        Whether to act as if every call had ``force=True``.

    Attributes
    ----------
    state_names : tuple of str
        The states. The last of two is B.
    cv_names : tuple of str
        The CVs that can be passed by name.
    kT : float
        The thermal energy.
    """

    def __init__(self, excursions: Excursions, *, force: bool = False) -> None:
        self._is_forced = force
        self._excursions, self._kinetics = excursions, Kinetics(excursions)
        self.state_names, self.cv_names = excursions.state_names, excursions.cv_names
        self.kT = excursions.kT

    @cached_property
    def problems(self) -> tuple[Problem, ...]:
        """The failed checks, each with its ``kind``, and a ``message`` that names the fix."""
        return find_problems(self._kinetics)

    @property
    def notes(self) -> tuple[str, ...]:
        """The messages of `problems`, followed by other remarks on the sampling."""
        return (*(problem.message for problem in self.problems), *self._excursions.notes)

    @property
    def sampled_states(self) -> tuple[str, ...]:
        """The states whose excursions were sampled."""
        if self._excursions.is_two_way:
            return self.state_names
        return tuple(self.state_names[state] for state in self._kinetics.ensembles)

    @property
    def default_cv_names(self) -> tuple[str, ...]:
        """The names in ``cv_names`` whose values need no further evaluation."""
        if self._excursions.is_two_way:
            return self.cv_names
        return tuple(name for name in self.cv_names if name in self._excursions.coordinate_names)

    @property
    def n_paths(self) -> int:
        """The number of distinct sampled paths, including the excursions of plain runs."""
        return len(np.unique(self._excursions.rows["segment"]))

    def get_rate(self, initial: str, final: str, *, force: bool = False) -> Estimate:
        """Return the number of transitions per unit of time since ``initial`` was last visited.

        Parameters
        ----------
        initial, final : str
            Names of the states.
        force : bool
            Whether to give the statistical error despite `problems`.

        Returns
        -------
        Estimate
            The rate in 1/ps, with ``value``, ``error`` and the 95% ``interval``.

        Raises
        ------
        InsufficientDataError
            If a TIS campaign has no interfaces around ``initial``.

        Examples
        --------
        >>> low, high = paths.get_rate("A", "B").interval
        """
        self._warn_of_problems(force)
        return self._summarize_positive(self._compute_rates(initial, final), force)

    def get_free_energy_difference(
        self, initial: str, final: str, *, force: bool = False
    ) -> Estimate:
        """Return F(final) − F(initial) = −kT ln(forward rate / backward rate).

        Parameters
        ----------
        initial, final : str
            Names of the states. A state includes the excursions that started in it.
        force : bool
            Whether to give the statistical error despite `problems`.

        Returns
        -------
        Estimate
            The difference in kJ/mol.
        """
        self._warn_of_problems(force)
        return self._summarize_difference(initial, final, force)

    def get_transition_path_time(
        self, initial: str, final: str, *, force: bool = False
    ) -> Estimate:
        """Return the mean time from the last frame in one state to the first in the other.

        Parameters
        ----------
        initial, final : str
            Names of the states. The time is the same in both directions.
        force : bool
            Whether to give the statistical error despite `problems`.

        Returns
        -------
        Estimate
            The time in ps.
        """
        self._warn_of_problems(force)
        return self._summarize_positive(self._compute_path_times(initial, final), force)

    def compute_crossing_probability(
        self, initial: str, levels: ArrayLike | None = None, *, force: bool = False
    ) -> pd.DataFrame:
        """Compute the probability that an excursion reaches each level of the sampled coordinate.

        For TIS, it is conditional on crossing the first interface.

        Parameters
        ----------
        initial : str
            The state in which the excursions start.
        levels : array_like, optional
            Values of q, or of the interfaces' CV. By default they span the sampled range.
        force : bool
            Whether to give the statistical error despite `problems`.

        Returns
        -------
        DataFrame
            The ``probability``, and its 95% interval from ``low`` to ``high``, indexed by level.
        """
        state = self._get_ensemble_index(initial)
        direction = self._excursions.directions[state]
        peaks, order = self._kinetics.compute_crossing_curve(state)
        if levels is None:
            frames = self._excursions.get_frame_indices(
                self._excursions.rows["segment"][self._kinetics.ensembles[state].indices]
            )
            progress = direction * self._excursions.coordinate[frames]
            levels = direction * np.linspace(
                min(peaks[0], progress.max()), progress.max(), _N_LEVELS
            )
        levels = np.atleast_1d(np.asarray(levels, float))
        tail_sums = compute_tail_sums(self._kinetics.path_weights[state][:, order])
        positions = np.searchsorted(peaks, direction * levels)
        replicates = np.pad(tail_sums, ((0, 0), (0, 1)))[:, positions]
        self._warn_of_problems(force)
        table = self._tabulate_fractions(replicates, "probability", force)
        return table.set_axis(pd.Index(levels, name=self._excursions.coordinate_names[state]))

    def compute_mechanism_shares(
        self,
        cv: CoordinateLike | str,
        ranges: Mapping[str, Sequence[QuantityLike]],
        *,
        states: tuple[str, str] | None = None,
        force: bool = False,
    ) -> pd.DataFrame:
        """Divide the transitions into mechanisms, by a CV at each path's transition state.

        That is the frame nearest to the level of the sampled coordinate from which half of the
        excursions go on to the other state. A mechanism's rate is its share of the total rate.

        Parameters
        ----------
        cv : CoordinateLike or str
            A recorded CV, or its name.
        ranges : mapping of str to (low, high)
            Half-open range of ``cv`` for each mechanism. Other paths are labeled ``other``.
        states : pair of str, optional
            The transition. By default, that between the first two states.
        force : bool
            Whether to give the statistical error despite `problems`.

        Returns
        -------
        DataFrame
            Each mechanism's ``share``, its 95% interval from ``low`` to ``high``, and its number of
            sampled ``paths``.

        Raises
        ------
        ValueError
            If a range is empty or overlaps another.
        InsufficientDataError
            If no transition path was sampled.
        """
        bounds = np.array([[strip_units(bound) for bound in pair] for pair in ranges.values()])
        ordered = bounds[np.argsort(bounds[:, 0])]
        if (ordered[:, 0] >= ordered[:, 1]).any() or (ordered[1:, 0] < ordered[:-1, 1]).any():
            raise ValueError(f"ranges={dict(ranges)} must be disjoint, each with low < high.")
        indices, weights = self._kinetics.compute_transition_weights(
            self._get_state_pair(*(states or self.state_names[:2]))
        )
        if not len(indices):
            raise InsufficientDataError("No transition path was sampled. Sample longer.")
        values = np.append(self.evaluate_cv(cv), np.nan)[self._find_transition_frames(indices)]
        is_member = (bounds[:, 0] <= values[:, None]) & (values[:, None] < bounds[:, 1])
        labels = list(ranges)
        if not (is_classified := is_member.any(axis=1)).all():
            is_member = np.column_stack([is_member, ~is_classified])
            labels.append(_OTHER_MECHANISM)
        self._warn_of_problems(force)
        table = self._tabulate_fractions(weights @ is_member, "share", force)
        segments = self._excursions.rows["segment"][indices]
        table["paths"] = [len(np.unique(segments[column])) for column in is_member.T]
        return table.set_axis(pd.Index(labels, name="mechanism"))

    def truncate(self, fraction: float) -> ReweightedPaths:
        """Reweight only the start of the run, to follow the convergence of any quantity.

        Parameters
        ----------
        fraction : float
            Fraction of the steps to keep, above 0 and up to 1.

        Returns
        -------
        ReweightedPaths
            The result at that point. It gives the statistical errors even where a check fails.
        """
        if not 0 < fraction <= 1:
            raise ValueError(f"fraction must be above 0 and at most 1, got {fraction}.")
        n_steps = int(np.ceil(fraction * self._excursions.n_steps))
        return ReweightedPaths(self._excursions.select_steps(0, n_steps), force=True)

    def to_frame(self, *, force: bool = False) -> pd.DataFrame:
        """Tabulate the rates, free energy differences and transition-path times.

        Parameters
        ----------
        force : bool
            Whether to give the statistical error despite `problems`.

        Returns
        -------
        DataFrame
            Each quantity's ``value`` and ``error``, and its 95% interval from ``low`` to ``high``.
        """
        sampled = self.sampled_states
        pairs = [pair for pair in permutations(self.state_names, 2) if pair[0] in sampled]
        estimates = {
            f"rate {a} → {b}": self._summarize_positive(self._compute_rates(a, b), force)
            for a, b in pairs
        }
        for index, (a, b) in enumerate(pairs):
            if (b, a) in pairs[:index]:
                continue
            if b in sampled:
                estimates[f"free energy {b} − {a}"] = self._summarize_difference(a, b, force)
            times = self._compute_path_times(a, b)
            estimates[f"transition-path time {a} ↔ {b}"] = self._summarize_positive(times, force)
        rows = [(e.value, e.error, *e.interval) for e in estimates.values()]
        return pd.DataFrame(
            rows, pd.Index(list(estimates), name="quantity"), ["value", "error", "low", "high"]
        )

    def evaluate_cv(self, cv: CoordinateLike | str | np.ndarray) -> np.ndarray:
        """Return a CV's value in every sampled frame.

        Parameters
        ----------
        cv : CoordinateLike, str or ndarray
            A scalar CV, a committor model, a name in ``cv_names``, or the values themselves.

        Returns
        -------
        ndarray, shape (n_frames,)

        Raises
        ------
        InsufficientDataError
            If the CV was not recorded, and the frames were not stored.
        """
        if not isinstance(cv, np.ndarray):
            return self._excursions.evaluate_cv(cv)
        if cv.shape != (expected_shape := self._excursions.coordinate.shape):
            raise ValueError(f"cv has the shape {cv.shape}, but {expected_shape} is required.")
        return cv

    def get_replicate_weights(self) -> np.ndarray:
        """Return the equilibrium weight of every frame, followed by replicates for its error.

        Returns
        -------
        ndarray, shape (n_replicates, n_frames)
            The first row is the estimate. Each row sums to 1.

        Raises
        ------
        InsufficientDataError
            If a state has no plain dynamics, or the states are not connected.
        """
        kinetics = self._kinetics
        states = [self._get_ensemble_index(name) for name in self.sampled_states]
        has_stays = np.isin(states, self._excursions.stays["state"]).all()
        if not (has_stays and np.isfinite(kinetics.frequencies[0, states]).all()):
            raise InsufficientDataError(
                "A free energy requires transitions out of every state, and plain dynamics within "
                "it, which in TIS comes from the minus move. Sample longer, with that move."
            )
        self._warn_of_problems(force=False)
        weights = kinetics.compute_segment_weights().astype(np.float32)
        return np.repeat(weights, self._excursions.segment_lengths, axis=1)

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        rows = self._excursions.rows
        n_biased = int(rows["count"][rows["ensemble"] != FREE].sum())
        status = "NOT RELIABLE" if self.problems else "95% intervals"
        header = f"<ReweightedPaths: {self.n_paths:,} paths, {n_biased:,} biased samples; {status}>"
        table = self.to_frame().drop(columns="error").map("{:.3g}".format)
        return [header, table.rename_axis(None), *self.notes]

    def _get_state_pair(self, initial: str, final: str) -> tuple[int, int]:
        if initial == final or not {initial, final} <= set(self.state_names):
            raise ValueError(
                f"Expected two different states out of {list(self.state_names)}, got {initial!r} "
                f"and {final!r}."
            )
        return self.state_names.index(initial), self.state_names.index(final)

    def _require_sampled(self, name: str) -> None:
        if name not in self.sampled_states:
            raise InsufficientDataError(
                f"Only paths from {list(self.sampled_states)} were sampled, and none from "
                f"{name!r}. Add interfaces around that state, or use RateSampler."
            )

    def _get_ensemble_index(self, name: str) -> int:
        self._require_sampled(name)
        if (state := self.state_names.index(name)) not in self._kinetics.ensembles:
            raise InsufficientDataError(f"There is no free excursion from {name}. {self.notes[0]}")
        return state

    def _compute_rates(self, initial: str, final: str) -> np.ndarray:
        start, end = self._get_state_pair(initial, final)
        self._require_sampled(initial)
        return self._kinetics.probabilities[:, start, end] / self._kinetics.periods[:, start]

    def _compute_path_times(self, initial: str, final: str) -> np.ndarray:
        state_pair = self._get_state_pair(initial, final)
        indices, weights = self._kinetics.compute_transition_weights(state_pair)
        times = weights @ (self._excursions.lengths[indices] + 1) * self._excursions.frame_time
        return np.where(times > 0, times, np.nan)

    def _find_transition_frames(self, indices: np.ndarray) -> np.ndarray:
        """Find the frame at each row's transition state, or -1 for a row without frames."""
        excursions, frames = self._excursions, np.full(len(indices), -1)
        levels = {}
        for state, ensemble in self._kinetics.ensembles.items():
            peaks, order = self._kinetics.compute_crossing_curve(state)
            reached = compute_tail_sums(ensemble.weights[order])
            is_likely = reached <= 2 * ensemble.weights[ensemble.targets != state].sum()
            finite_peaks = peaks[np.isfinite(peaks)]
            level = min(peaks[is_likely.argmax()], finite_peaks.max(initial=0))
            levels[state] = excursions.directions[state] * level
        if excursions.is_two_way:  # One level for both directions keeps them equivalent.
            levels = dict.fromkeys(range(2), float(np.mean(list(levels.values()))))
        for position, row in enumerate(excursions.rows[indices]):
            start, stop = excursions.offsets[row["segment"] : row["segment"] + 2]
            if stop > start:
                distances = np.abs(excursions.coordinate[start:stop] - levels[row["start"]])
                frames[position] = start + distances.argmin()
        return frames

    def _compute_errors(self, replicates: np.ndarray, force: bool) -> np.ndarray:
        is_defined = np.isfinite(replicates).all(axis=0) & (
            force or self._is_forced or not self.problems
        )
        errors = compute_perturbation_error(np.where(is_defined, replicates, 0.0))
        return np.where(is_defined, errors, np.inf)

    def _summarize_positive(self, replicates: np.ndarray, force: bool) -> Estimate:
        with np.errstate(divide="ignore"):
            logarithms = np.log(replicates)
        if np.isinf(log_error := float(self._compute_errors(logarithms, force))):
            return Estimate(float(replicates[0]), np.inf, (0.0, np.inf))
        return Estimate.from_log(logarithms[0], log_error)

    def _summarize_difference(self, initial: str, final: str, force: bool) -> Estimate:
        start, end = self._get_state_pair(initial, final)
        for name in (initial, final):
            self._require_sampled(name)
        populations = self._kinetics.frequencies * self._kinetics.periods
        with np.errstate(divide="ignore", invalid="ignore"):
            differences = -self.kT * np.log(populations[:, end] / populations[:, start])
        return make_estimate(differences[0], self._compute_errors(differences, force))

    def _tabulate_fractions(self, replicates: np.ndarray, name: str, force: bool) -> pd.DataFrame:
        """Tabulate probabilities, with intervals that are symmetric in the log-odds."""
        values = replicates.clip(0, 1)
        is_degenerate = (values[0] == 0) | (values[0] > 1 - 1e-12)
        inner = np.where(is_degenerate, 0.5, values)
        odds = np.log(inner) - np.log1p(-inner)
        half_widths = Z_95 * self._compute_errors(odds, force)
        with np.errstate(over="ignore"):
            low, high = (1 / (1 + np.exp(-odds[0] - sign * half_widths)) for sign in (-1, 1))
        is_exact = is_degenerate & np.isfinite(half_widths)
        low, high = (np.where(is_exact, values[0], bound) for bound in (low, high))
        return pd.DataFrame({name: values[0], "low": low, "high": high})

    def _warn_of_problems(self, force: bool) -> None:
        if not (force or self._is_forced) and self.problems:
            emit_warning(f"This result is not reliable. {self.problems[0].message}")
