"""Checks that each prevent a confident rate, and name the fix."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from scipy import special

from ops_committor_xai.data.excursions import FREE, Excursions
from ops_committor_xai.data.shots import FAILED, UNCOMMITTED
from ops_committor_xai.sampling.rates.kinetics import Kinetics, compute_tail_sums

type ProblemKind = Literal[
    "few exits",
    "few transitions",
    "gap",
    "trapped chain",
    "third basin",
    "unstable dynamics",
    "chains disagree",
    "coarse frames",
]

_MIN_EXITS = 30
_MIN_MINUS_PATHS = 5
_MIN_EFFECTIVE_TRANSITIONS = 10
_MIN_EFFECTIVE_PATHS = 3
_MIN_TRAPPED_STEPS = 50
_MIN_TRAPPED_FRACTION = 0.5
_MAX_INCOMPLETE_FRACTION = 0.002
_LONG_PATH_FACTOR = 30
_MAX_LONG_FRAME_FRACTION = 0.3
_N_DENSITY_BINS = 12
_MAX_DENSITY_RATIO = 15
_N_BLOCKS_PER_CHAIN = 6
_SIGNIFICANCE = 1e-3
_MIN_STEPS_TO_COMPARE = 24
_MAX_COMPARED_CVS = 10
_MAX_SHORT_TRANSITION_FRACTION = 0.4
_SAMPLE_LONGER = "Sample longer, with a larger n_shots= (--shots) or more TIS steps"


@dataclass(frozen=True)
class Problem:
    """A reason to distrust a rate.

    Attributes
    ----------
    kind : str
        Short name of the check that failed.
    message : str
        The evidence and the fix.
    """

    kind: ProblemKind
    message: str


def find_problems(kinetics: Kinetics) -> tuple[Problem, ...]:
    """Run every check, with causes before their symptoms."""
    excursions = kinetics.excursions
    return (
        *_check_exits(kinetics),
        *_check_stability(excursions),
        *_check_path_lengths(excursions),
        *_check_trapping(excursions),
        *_check_overlap(kinetics),
        *_check_agreement(kinetics),
        *_check_frame_spacing(kinetics),
    )


def _check_exits(kinetics: Kinetics) -> Iterator[Problem]:
    excursions = kinetics.excursions
    for state, name in enumerate(excursions.state_names):
        stays = excursions.stays[excursions.stays["state"] == state]
        n_exits = stays["n_exits"].sum()
        if excursions.is_two_way and n_exits < _MIN_EXITS:
            n_frames = excursions.segment_lengths[stays["segment"]].sum()
            yield Problem(
                "few exits",
                f"Plain runs left {name} only {n_exits} times in {n_frames:,} frames. Unless the "
                f"run was merely short, define {name} as a smaller core around its minimum, which "
                "plain dynamics leaves often, and start a new file.",
            )
        elif (
            state in kinetics.ensembles
            and state not in excursions.fluxes
            and n_exits < _MIN_MINUS_PATHS
        ):
            yield Problem(
                "few exits",
                f"The flux out of {name} rests on {n_exits} paths of the minus move. Sample longer "
                f"with that move, or pass the flux through the first interface: flux={{{name!r}: "
                "...} (--flux).",
            )


def _check_stability(excursions: Excursions) -> Iterator[Problem]:
    rows = excursions.rows
    n_failed = np.count_nonzero((rows["start"] == FAILED) | (rows["end"] == FAILED))
    if n_failed > _MAX_INCOMPLETE_FRACTION * np.count_nonzero(rows["ensemble"] != FREE):
        yield Problem(
            "unstable dynamics",
            f"{n_failed:,} paths were numerically unstable, and are missing from the ensemble. "
            "Reduce the time step, and start a new file.",
        )


def _check_path_lengths(excursions: Excursions) -> Iterator[Problem]:
    rows, lengths = excursions.rows, excursions.lengths
    is_biased = rows["ensemble"] != FREE
    if not is_biased.any():
        return
    is_capped = (rows["start"] == UNCOMMITTED) | (rows["end"] == UNCOMMITTED)
    short_length = max(np.quantile(lengths[is_biased], 0.25), 1)
    is_long = is_biased & (lengths > _LONG_PATH_FACTOR * short_length)
    frame_counts = lengths * rows["count"]
    long_fraction = frame_counts[is_long].sum() / frame_counts[is_biased].sum()
    alternative = ""
    if is_capped.sum() > _MAX_INCOMPLETE_FRACTION * is_biased.sum():
        evidence = f"{is_capped.sum():,} paths reached no state within max_length="
        is_long, alternative = (
            is_capped,
            " If there is none, raise max_length= (--max-length) in a new file.",
        )
    elif long_fraction > _MAX_LONG_FRAME_FRACTION:
        evidence = (
            f"Paths of over {_LONG_PATH_FACTOR * short_length:,.0f} frames, {_LONG_PATH_FACTOR} "
            f"times the lower quartile, hold {long_fraction:.0%} of the sampled frames"
        )
    elif (ratio := _compute_dwell_ratio(excursions)) > _MAX_DENSITY_RATIO:
        evidence = (
            f"Transition paths spend {ratio:.0f} times as long at one value of q as at others"
        )
        is_long = excursions.is_transition
    else:
        return
    frames = excursions.get_frame_indices(rows["segment"][is_long])
    names = excursions.cv_names[:4] if excursions.is_two_way else ()
    values = {excursions.coordinate_names[0]: excursions.coordinate}
    values |= {name: excursions.evaluate_cv(name) for name in names}
    location = ", ".join(f"{name} = {np.median(x[frames]):.3g}" for name, x in values.items())
    yield Problem(
        "third basin",
        f"{evidence}, which indicates a third basin near {location}. Include it in a state, or "
        f"make it a state and compute each step's rate separately.{alternative}",
    )


def _compute_dwell_ratio(excursions: Excursions) -> float:
    """Compare the highest density of transition-path frames along q with a typical low one."""
    segments = excursions.rows["segment"][excursions.is_transition & (excursions.lengths > 0)]
    if not excursions.is_two_way or len(segments) < _MIN_EFFECTIVE_TRANSITIONS:
        return 1.0
    q = excursions.coordinate
    ends = np.sort([q[excursions.offsets[segments]], q[excursions.offsets[segments + 1] - 1]], 0)
    frames = excursions.get_frame_indices(segments)
    counts, _ = np.histogram(q[frames], _N_DENSITY_BINS, tuple(np.median(ends, axis=1)))
    # A model may saturate next to a state, so the outer bins cannot be the peak.
    return counts[1:-1].max() / max(np.quantile(counts, 0.3), len(segments))


def _check_trapping(excursions: Excursions) -> Iterator[Problem]:
    table = pd.DataFrame(excursions.rows)
    if excursions.is_two_way:
        table = table[table["ensemble"] != FREE]
    keys = ["chain", "ensemble"]
    table = table.assign(is_new=table.groupby(keys)["lineage"].diff().ne(0))
    table["run"] = table.groupby(keys)["is_new"].cumsum()
    runs = table.groupby([*keys, "run"])["count"].sum().groupby(keys)
    longest, total = runs.max(), runs.sum()
    is_trapped = (longest >= _MIN_TRAPPED_STEPS) & (longest > _MIN_TRAPPED_FRACTION * total)
    if not is_trapped.any():
        return
    chain, ensemble = key = longest[is_trapped].idxmax()
    is_member = (excursions.rows["chain"] == chain) & (excursions.rows["ensemble"] == ensemble)
    frames = excursions.get_frame_indices(excursions.rows["segment"][is_member])
    name = excursions.coordinate_names[max(excursions.rows["start"][is_member][0], 0)]
    fix = (
        "Add features= (--feature) that describe that region, or include it in a state"
        if excursions.is_two_way
        else "Sample longer, or use moves that are accepted more often there"
    )
    yield Problem(
        "trapped chain",
        f"Chain {chain} is trapped near {name} = {np.median(excursions.coordinate[frames]):.3g}: "
        f"an ensemble kept one replica for {longest[key]:,.0f} of its {total[key]:,.0f} steps. "
        f"{fix}.",
    )


def _check_overlap(kinetics: Kinetics) -> Iterator[Problem]:
    """Find the level at which the fewest effective paths determine the crossing probability."""
    excursions = kinetics.excursions
    for state, ensemble in kinetics.ensembles.items():
        peaks, order = kinetics.compute_crossing_curve(state)
        # A path that was sampled repeatedly counts once, with the sum of its weights.
        paths, _ = pd.factorize(excursions.rows["segment"][ensemble.indices][order])
        weights = np.bincount(paths, ensemble.weights[order])
        peaks = peaks[np.unique(paths, return_index=True)[1]]
        effective_counts = compute_tail_sums(weights) ** 2 / compute_tail_sums(weights**2 + 1e-300)
        n_returning = np.count_nonzero(np.isfinite(peaks))
        n_transitions = effective_counts[n_returning] if n_returning < len(peaks) else 0
        name = excursions.state_names[state]
        if n_transitions < _MIN_EFFECTIVE_TRANSITIONS:
            yield Problem(
                "few transitions",
                f"The rate out of {name} rests on {n_transitions:.0f} effective transition paths. "
                f"{_SAMPLE_LONGER}. If they stay rare, the coordinate misses part of the reaction.",
            )
        elif n_returning and effective_counts[:n_returning].min() < _MIN_EFFECTIVE_PATHS:
            level = excursions.directions[state] * peaks[effective_counts[:n_returning].argmin()]
            fix = (
                "Resume with a larger n_shots= (--shots), which moves the ensembles to the gap"
                if excursions.is_two_way
                else "Add an interface there"
            )
            yield Problem(
                "gap",
                f"The ensembles from {name} have a gap at {excursions.coordinate_names[state]} = "
                f"{level:.3g}: fewer than {_MIN_EFFECTIVE_PATHS} effective paths connect them. "
                f"{fix}.",
            )


def _check_agreement(kinetics: Kinetics) -> Iterator[Problem]:
    """Compare the variance between chains with that between blocks of one chain, by F-tests."""
    excursions = kinetics.excursions
    n_chains, n_blocks = excursions.n_chains, _N_BLOCKS_PER_CHAIN
    if n_chains < 2 or excursions.n_steps < _MIN_STEPS_TO_COMPARE:
        return
    times = np.concatenate([*map(excursions.compute_times, (excursions.rows, excursions.stays))])
    blocks, series = (times * n_chains * n_blocks).astype(int), dict(_iter_series(kinetics))
    dof = n_chains - 1, n_chains * (n_blocks - 1)
    for subject, values in series.items():
        sums = np.bincount(blocks[: len(values)], values, n_chains * n_blocks).reshape(n_chains, -1)
        between, within = n_blocks * sums.mean(axis=1).var(ddof=1), sums.var(axis=1, ddof=1).mean()
        if within > 0 and special.fdtrc(*dof, between / within) < _SIGNIFICANCE / len(series):
            yield Problem(
                "chains disagree",
                f"The chains disagree on {subject}, by {np.sqrt(between / within):.1f} times their "
                "noise, so they sample different channels or a slower motion. "
                f"{_SAMPLE_LONGER}, or add features= (--feature) that describe that motion.",
            )
            return


def _iter_series(kinetics: Kinetics) -> Iterator[tuple[str, np.ndarray]]:
    """Yield what all chains must agree on, with the contribution of each row, then of each stay."""
    excursions = kinetics.excursions
    for state in kinetics.ensembles:
        subject = f"the rate out of {excursions.state_names[state]}"
        yield subject, np.concatenate(kinetics.compute_influences(state))
    is_transition = excursions.is_transition & (excursions.lengths > 0)
    if not is_transition.any():
        return
    yield "the number of transition paths", is_transition.astype(float)
    lengths = excursions.lengths[is_transition]
    frames = excursions.get_frame_indices(excursions.rows["segment"][is_transition])
    for name in excursions.cv_names[:_MAX_COMPARED_CVS]:
        values = excursions.evaluate_cv(name)[frames]
        means = np.add.reduceat(values, np.cumsum(lengths) - lengths) / lengths
        deviations = np.zeros(len(is_transition))
        deviations[is_transition] = means - means.mean()
        yield f"{name} along the transition paths", deviations


def _check_frame_spacing(kinetics: Kinetics) -> Iterator[Problem]:
    if not kinetics.excursions.is_two_way:
        return
    indices, weights = kinetics.compute_transition_weights((0, 1))
    short_fraction = weights[0] @ (kinetics.excursions.lengths[indices] <= 1)
    if short_fraction > _MAX_SHORT_TRANSITION_FRACTION:
        yield Problem(
            "coarse frames",
            f"{short_fraction:.0%} of the transitions have at most one frame between the states, "
            "and shooting misses those with none. Reduce the engine's n_steps_per_frame.",
        )
