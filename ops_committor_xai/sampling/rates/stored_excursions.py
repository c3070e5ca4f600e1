"""The excursions in a rate file, with the bias of each in every window."""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy import sparse

from ops_committor_xai.cvs.features import as_features
from ops_committor_xai.cvs.scalars import CoordinateLike, compute_cv_values, get_cv_name
from ops_committor_xai.data.excursions import EXCURSION, FREE, STAY, Excursions
from ops_committor_xai.frames.frames import Frames, get_chunk_size
from ops_committor_xai.io.rate_file import (
    FREE_WINDOW,
    STAY_WINDOW,
    RateStore,
    Round,
    concatenate_records,
)
from ops_committor_xai.sampling.rates.windows import Windows
from ops_committor_xai.utils.exceptions import InsufficientDataError

COORDINATE_NAME = "q"
_SEGMENTS_PER_CHUNK = 20_000


def get_production_windows(store: RateStore) -> dict[int, Windows]:
    """Return the windows of the stages that use the final coordinate, by stage index."""
    return {
        index: Windows.from_dict(stage.windows)
        for index, stage in enumerate(store.stages)
        if stage.n_discarded is not None and index >= store.model_stage
    }


def select_production_rounds(store: RateStore) -> list[Round]:
    """Select the rounds that follow learning and equilibration."""
    return [
        record
        for record in store.rounds
        if (n_discarded := store.stages[record.stage].n_discarded) is not None
        and record.index >= n_discarded
        and record.stage >= store.model_stage
    ]


def build_excursions(store: RateStore) -> Excursions:
    """Collect the production rounds of ``store``."""
    if not (rounds := select_production_rounds(store)):
        raise InsufficientDataError(
            f"The {len(store.shots) // 2:,} shots so far went into learning the committor and "
            "equilibrating. Continue with a larger n_shots= (--shots) or hours= (--hours)."
        )
    settings, windows = store.header["rates"], get_production_windows(store)
    first_ensembles = dict(zip(windows, np.cumsum([1, *map(len, windows.values())]), strict=False))
    segments = concatenate_records([record.segments for record in rounds])
    values = np.concatenate([record.values for record in rounds])
    chains = np.array([record.chain for record in rounds])
    steps = np.cumsum(chains[:, None] == np.arange(settings["n_chains"]), axis=0) - 1
    owners = np.repeat(np.arange(len(rounds)), [len(record.segments) for record in rounds])

    table = np.zeros(len(segments), EXCURSION)
    table["segment"], table["count"] = np.arange(len(segments)), 1
    table["chain"], table["step"] = chains[owners], steps[np.arange(len(rounds)), chains][owners]
    for name in ("start", "end", "lineage"):
        table[name] = segments[name]
    ensembles = np.array([first_ensembles[record.stage] for record in rounds])[owners]
    table["ensemble"] = np.where(segments["window"] < 0, FREE, ensembles + segments["window"])

    is_stay = segments["window"] == STAY_WINDOW
    stays = np.zeros(np.count_nonzero(is_stay), STAY)
    for name in ("segment", "chain", "step"):
        stays[name] = table[name][is_stay]
    stays["state"] = segments["start"][is_stay]
    is_exit = (segments["window"] == FREE_WINDOW) & (segments["end"] >= 0)
    stays["n_exits"] = np.bincount(np.cumsum(is_stay)[is_exit] - 1, minlength=len(stays))

    rows, coordinate = table[~is_stay], np.ascontiguousarray(values[:, 0])
    path_coordinate = coordinate[np.repeat(~is_stay, segments["length"])]
    return Excursions(
        state_names=tuple(store.header["state_names"]),
        rows=rows,
        sums=_compute_sums(list(windows.values()), path_coordinate, segments["length"][~is_stay]),
        stays=stays,
        offsets=np.append(0, np.cumsum(segments["length"], dtype=np.int64)),
        coordinate=coordinate,
        coordinate_names=(COORDINATE_NAME,) * 2,
        directions=(1, -1),
        evaluate_cv=partial(_evaluate_cv, store, rounds, values),
        cv_names=tuple(dict.fromkeys([COORDINATE_NAME, *settings["cv_names"]])),
        frame_time=settings["frame_time"],
        kT=settings["kT"],
        is_two_way=True,
        fluxes={},
        notes=_describe_channel_search(rows),
    )


def _compute_sums(stages: list[Windows], q: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Sum the weights of every window over each path. The first column is the free ensemble's."""
    offsets = np.append(0, np.cumsum(lengths, dtype=np.int64))
    sums = np.ones((len(lengths), 1 + sum(map(len, stages))), np.float32)
    for start in range(0, len(lengths), _SEGMENTS_PER_CHUNK):
        bounds = offsets[start : start + _SEGMENTS_PER_CHUNK + 1]
        chunk = q[bounds[0] : bounds[-1]]
        membership = sparse.csr_array(
            (np.ones(len(chunk), np.float32), np.arange(len(chunk)), bounds - bounds[0]),
            shape=(len(bounds) - 1, len(chunk)),
        )
        parts = [membership @ np.exp(windows.compute_log_weights(chunk)) for windows in stages]
        sums[start : start + _SEGMENTS_PER_CHUNK, 1:] = np.hstack(parts)
    return sums


def _describe_channel_search(rows: np.ndarray) -> tuple[str, ...]:
    is_transition = rows["start"] + rows["end"] == 1
    is_new = is_transition & ((rows["ensemble"] == FREE) | (rows["lineage"] > 0))
    if is_new.any() or not is_transition.any():
        return ()
    return (
        "Every transition path descends from first_path, and none yet from a free excursion. If "
        "the reaction has another channel, the rates are lower bounds. A longer run searches on.",
    )


def _evaluate_cv(
    store: RateStore, rounds: list[Round], values: np.ndarray, cv: CoordinateLike | str
) -> np.ndarray:
    names = [COORDINATE_NAME, *store.header["rates"]["cv_names"]]
    if isinstance(cv, str):
        columns = [index for index, name in enumerate(names) if name == cv]
    else:  # A CV is recognized by its values, since two different CVs can have the same name.
        probes = compute_cv_values(cv, store.frames[store.stages[-1].probe_points])
        is_equal = compare_probes(np.array(store.stages[-1].probe_values), probes[:, None])
        columns = np.flatnonzero(is_equal).tolist()
    if columns:
        return values[:, columns[-1]].astype(float)
    if isinstance(cv, str) or not store.header["rates"]["stores_frames"]:
        fix = (
            "Pass the CV itself instead of its name"
            if store.header["rates"]["stores_frames"]
            else "The frames were not stored, so sample again into a new file, either with this CV "
            "in cvs=[...] (--cv), or with trajectories=True (--trajectories), which allows any CV"
        )
        raise InsufficientDataError(
            f"The CV {get_cv_name(cv)!r} was not recorded, only {', '.join(names)}. {fix}."
        )
    cv = cv if hasattr(cv, "q") else as_features(cv)
    n_frames = np.cumsum([len(record.values) for record in rounds])
    chunks = n_frames // get_chunk_size(store.frames.n_atoms)
    parts = []
    for indices in np.split(np.arange(len(rounds)), np.flatnonzero(np.diff(chunks)) + 1):
        frames = Frames.concatenate(store.read_trajectory(rounds[index]) for index in indices)
        parts.append(compute_cv_values(cv, frames))
    return np.concatenate(parts)


def compare_probes(stored: np.ndarray, current: np.ndarray) -> np.ndarray:
    """Return, for each column, whether the values on the probe configurations agree."""
    tolerance = 1e-3 * np.ptp(stored, axis=0) + 1e-5 * np.abs(stored)
    return (np.abs(stored - current) <= tolerance).all(axis=0)
