"""Reweighting of umbrella windows to the unbiased ensemble, with replicates for error bars."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from openpathsampling import Volume
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.special import softmax

from ops_committor_xai.analysis import mbar
from ops_committor_xai.cvs.scalars import CoordinateLike
from ops_committor_xai.cvs.volumes import evaluate_volumes
from ops_committor_xai.data.umbrella_samples import UmbrellaSamples, select_evenly_spaced
from ops_committor_xai.io.umbrella_file import read_umbrella
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.progress import create_progress_bar, emit_warning
from ops_committor_xai.utils.text_formatting import format_list
from ops_committor_xai.utils.types import FilePath
from ops_committor_xai.utils.uncertainty import (
    N_FREQUENCIES,
    Estimate,
    make_perturbations,
    summarize_perturbations,
)
from ops_committor_xai.utils.units import BOLTZMANN

MIN_OVERLAP = 0.03
_MIN_SELECTED_SAMPLES = 5
_MIN_INDEPENDENT_SAMPLES = 10
_MAX_LISTED_WINDOWS = 5
_INITIAL_GUESS_SAMPLES = 50


@dataclass(frozen=True, eq=False, repr=False)
class Equilibrium(DisplayMixin):
    """Umbrella samples with the weights that remove their bias. `reweight` returns it.

    Attributes
    ----------
    samples : UmbrellaSamples
        The biased samples.
    weights : ndarray, shape (1 + n_resamples, n_samples)
        The first row is the estimate. The others are replicates, from which error bars follow.
        Rows sum to 1.
    is_selected : ndarray of bool, shape (n_samples,)
        Whether each sample satisfies ``where``. The others have weight 0.
    table : DataFrame
        One row per window that contributes: its center, its number of selected ``samples``, the
        number that are ``independent``, its ``free_energy`` in kJ/mol, and its largest ``overlap``
        with another.
    notes : tuple of str
        Warnings about the reliability of the result.
    """

    samples: UmbrellaSamples
    weights: np.ndarray
    is_selected: np.ndarray
    table: pd.DataFrame
    notes: tuple[str, ...]

    @property
    def kT(self) -> float:
        """The thermal energy, in kJ/mol."""
        return BOLTZMANN * self.samples.temperature

    def average(self, cv: CoordinateLike | str | np.ndarray) -> Estimate:
        """Compute the unbiased mean of a CV.

        Parameters
        ----------
        cv : CoordinateLike, str or ndarray
            A scalar OPS CV, a committor model (for its q), the name of a biased coordinate, or
            one value per sample.

        Returns
        -------
        Estimate
            The mean, with its error.
        """
        return summarize_perturbations(self.weights @ self.evaluate_cv(cv))

    def compute_state_difference(
        self, start: Volume | np.ndarray, end: Volume | np.ndarray
    ) -> Estimate:
        """Compute the free energy difference between two states, −kT ln(P_end / P_start).

        Parameters
        ----------
        start, end : openpathsampling.Volume or ndarray of bool, shape (n_samples,)
            The states, or whether each sample lies in them. The windows must cover both.

        Returns
        -------
        Estimate
            The difference in kJ/mol, with its error.

        Raises
        ------
        InsufficientDataError
            If no sample lies in a state.
        """
        probabilities = []
        for name, state in (("start", start), ("end", end)):
            if isinstance(state, Volume):
                state = evaluate_volumes([state], self.samples.require_frames())[:, 0]
            probabilities.append(self.weights @ (self.evaluate_cv(state) != 0))
            if not probabilities[-1].all():
                raise InsufficientDataError(
                    f"No sample lies in the state {name}. Add windows there."
                )
        return summarize_perturbations(self.kT * np.log(probabilities[0] / probabilities[1]))

    def evaluate_cv(self, cv: CoordinateLike | str | np.ndarray) -> np.ndarray:
        """Evaluate a scalar coordinate on every sample.

        Parameters
        ----------
        cv : CoordinateLike, str or ndarray
            As in `average`.

        Returns
        -------
        ndarray, shape (n_samples,)
            The values, with 0 for samples that are not selected.
        """
        return np.where(self.is_selected, self.samples.evaluate_cv(cv), 0)

    def get_replicate_weights(self) -> np.ndarray:
        """Return `weights`, as `free_energy` reads them from any weighted ensemble.

        Returns
        -------
        ndarray, shape (1 + n_resamples, n_samples)
        """
        return self.weights

    def _get_display_parts(self) -> list[str]:
        header = (
            f"<Equilibrium: {self.table['samples'].sum():,} samples in {len(self.table)} windows, "
            f"{self.table['independent'].sum():,.0f} of them independent>"
        )
        return [header, *self.notes]


def reweight(
    samples: UmbrellaSamples | Equilibrium | FilePath,
    *,
    where: CoordinateLike | np.ndarray | None = None,
    n_resamples: int = N_FREQUENCIES,
    progress: bool = True,
) -> Equilibrium:
    """Combine umbrella windows with MBAR.

    For the error bars, MBAR is solved again with the samples weighted by slow cosines of time. The
    responses are the low-frequency spectrum of any result, whichever coordinate is the slow one.

    Parameters
    ----------
    samples : UmbrellaSamples, Equilibrium or FilePath
        Umbrella samples or their file. An `Equilibrium` is returned unchanged without ``where``,
        and is otherwise restricted further.
    where : ndarray of bool, shape (n_samples,), or CoordinateLike, optional
        Restricts the ensemble to the samples where it is nonzero, such as those on which no
        restraint acts. The others are discarded before MBAR, and so are windows that keep fewer
        than five samples. By default all samples are used.
    n_resamples : int
        Number of replicates, at least 2.
    progress : bool
        Whether to show a progress bar.

    Returns
    -------
    Equilibrium
        The samples with their unbiased weights.

    Raises
    ------
    InsufficientDataError
        If some windows do not overlap with the others, a window has fewer than two samples, or
        ``where`` selects no sample.
    ValueError
        If ``n_resamples`` is less than 2.

    Examples
    --------
    >>> equilibrium = ocx.reweight("phi.umbrella")
    >>> equilibrium.average(phi)
    >>> profile = ocx.free_energy(equilibrium, phi)
    """
    is_selected: np.ndarray | bool = True
    if isinstance(samples, Equilibrium):
        if where is None:
            return samples
        is_selected, samples = samples.is_selected, samples.samples
    if not isinstance(samples, UmbrellaSamples):
        samples = read_umbrella(samples)
    if n_resamples < 2:
        raise ValueError(f"n_resamples={n_resamples} gives no error bars. Use at least 2.")
    notes = []
    if where is None:
        is_selected = np.ones(len(samples), bool)
    else:
        is_selected = is_selected & (samples.evaluate_cv(where) != 0)
        notes += _check_trapping(samples, is_selected)
        selected_counts = np.bincount(samples.window, is_selected)
        is_selected &= selected_counts[samples.window] >= _MIN_SELECTED_SAMPLES
        if not is_selected.any():
            raise InsufficientDataError(
                f"where= selects fewer than {_MIN_SELECTED_SAMPLES} samples in every window. "
                "Check its condition."
            )
    selected, window_indices = _select_samples(samples, is_selected)
    labels = [samples.windows.format_label(window) for window in window_indices]
    if (counts := selected.counts).min() < 2:
        raise InsufficientDataError(
            "Error bars require at least 2 samples in every window, but "
            f"{labels[counts.argmin()]} has {counts.min()}. Run that window longer."
        )
    mixture = solve_windows(selected)
    notes += _check_overlap(selected, mixture.overlap_counts, labels)
    independent = counts / compute_inefficiencies(selected)
    if len(undersampled := np.flatnonzero(independent < _MIN_INDEPENDENT_SAMPLES)):
        notes.append(
            f"Fewer than {_MIN_INDEPENDENT_SAMPLES} samples are independent in "
            f"{_format_windows(labels[window] for window in undersampled)}, which may not have "
            "reached equilibrium. Run those windows longer."
        )

    perturbations = make_perturbations(
        selected.relative_times, min(n_resamples, int(np.median(counts)) - 1)
    )
    weights = np.zeros((1 + len(perturbations), len(samples)))
    weights[0, is_selected] = softmax(mixture.log_weights)
    for row, multiplicities in enumerate(
        create_progress_bar(perturbations, label="Error bars", show=progress), 1
    ):
        log_weights = mixture.solve_resample(multiplicities) + np.log(multiplicities)
        weights[row, is_selected] = softmax(log_weights)

    index = pd.Index(window_indices, name="window")
    table = pd.DataFrame(selected.windows.centers, index, list(samples.windows.names)).assign(
        samples=counts,
        independent=independent,
        free_energy=BOLTZMANN * samples.temperature * (mixture.energies - mixture.energies.min()),
        overlap=(mixture.overlap_counts / np.minimum.outer(counts, counts)).max(axis=1),
    )
    for note in notes:
        emit_warning(note)
    return Equilibrium(samples, weights, is_selected, table, tuple(notes))


def solve_windows(samples: UmbrellaSamples) -> mbar.Mixture:
    """Solve MBAR for windows that all have samples."""
    rows = np.split(np.arange(len(samples)), np.cumsum(samples.counts)[:-1])
    initial_energies = _estimate_initial_energies(samples, rows) / (BOLTZMANN * samples.temperature)
    return mbar.Mixture.solve(samples, initial_energies)


def compute_inefficiencies(samples: UmbrellaSamples) -> np.ndarray:
    """Compute each window's largest statistical inefficiency among the biased coordinates."""
    series = np.split(samples.values, np.cumsum(samples.counts)[:-1])
    offsets = (samples.windows.compute_offsets(values, k) for k, values in enumerate(series))
    return np.array([max(map(mbar.compute_inefficiency, values.T)) for values in offsets])


def _select_samples(
    samples: UmbrellaSamples, is_selected: np.ndarray
) -> tuple[UmbrellaSamples, np.ndarray]:
    """Return the selected samples without frames, and the indices of the windows that remain."""
    indices, window = np.unique(samples.window[is_selected], return_inverse=True)
    windows = samples.windows
    windows = replace(
        windows, centers=windows.centers[indices], stiffness=windows.stiffness[indices]
    )
    values = samples.values[is_selected]
    return UmbrellaSamples(windows, window, values, samples.temperature, samples.interval), indices


def _check_trapping(samples: UmbrellaSamples, is_selected: np.ndarray) -> list[str]:
    """Return a note on the windows that spend their whole second half in the excluded region."""
    counts = np.bincount(samples.window, is_selected)
    late_counts = np.bincount(samples.window, is_selected & (samples.relative_times > 0.5))
    trapped = np.flatnonzero((late_counts == 0) | (counts < _MIN_SELECTED_SAMPLES)).tolist()
    if not trapped:
        return []
    return [
        f"{len(trapped)} window(s) are trapped in the region that where= excludes, and contribute "
        f"few or no samples: {_format_windows(map(samples.windows.format_label, trapped))}. If "
        "the result needs them, run them again from frames that satisfy where=."
    ]


def _estimate_initial_energies(samples: UmbrellaSamples, rows: list[np.ndarray]) -> np.ndarray:
    """Estimate free energies from mean biases, summed along a spanning tree of similar windows."""
    subsamples = (
        samples.values[select_evenly_spaced(window_rows, _INITIAL_GUESS_SAMPLES)]
        for window_rows in rows
    )
    mean = np.column_stack(
        [samples.windows.compute_bias_energies(values).mean(axis=1) for values in subsamples]
    )
    # Element [j, i] is the mean energy change of moving the samples of window i to window j.
    energy_change = mean - mean.diagonal()
    first, second = minimum_spanning_tree(np.abs(energy_change + energy_change.T) + 1).nonzero()
    incidence = np.eye(len(energy_change))[second] - np.eye(len(energy_change))[first]
    return np.linalg.lstsq(
        incidence, (energy_change - energy_change.T)[second, first] / 2, rcond=None
    )[0]


def _check_overlap(samples: UmbrellaSamples, overlap: np.ndarray, labels: list[str]) -> list[str]:
    """Return notes on poor overlaps in the best spanning tree, and raise if it is disconnected."""
    windows, counts = samples.windows, samples.counts
    distances = windows.compute_bias_energies(windows.centers)

    def format_gaps(is_connected: np.ndarray) -> str:
        component = connected_components(is_connected, directed=False)[1]
        is_separated = component[:, None] != component
        tree = minimum_spanning_tree(1 + is_separated * (1 + distances + distances.T))
        gaps = [sorted(pair) for pair in zip(*tree.nonzero(), strict=True) if is_separated[pair]]
        return _format_windows(f"{labels[first]} and {labels[second]}" for first, second in gaps)

    hint = "Add windows between them, by running again on the same file with more centers."
    if gaps := format_gaps(overlap >= 0.5):
        raise InsufficientDataError(
            f"No samples overlap between {gaps}, so their free energy difference is "
            f"undetermined. {hint}"
        )
    if gaps := format_gaps(overlap >= MIN_OVERLAP * np.minimum.outer(counts, counts)):
        return [f"Less than {MIN_OVERLAP:.0%} of the samples overlap between {gaps}. {hint}"]
    return []


def _format_windows(items: Iterable[str]) -> str:
    return format_list(list(items), _MAX_LISTED_WINDOWS, "; ", overflow_format="; and {} more")
