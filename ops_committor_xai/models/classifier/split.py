"""Stratified splitting of frames, without correlation between training and held-out frames."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.ndimage import maximum_filter1d

from ops_committor_xai.io.trajectories import Trajectories
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.splits import sample_rows
from ops_committor_xai.utils.text_formatting import format_list

_MIN_CLASS_FRAMES = 10
_MAX_CLASSES = 100
_MIN_TRAINING_FRAMES = 3
_HELD_OUT_FRACTION = 0.2
_SEGMENT_COUNT = 20
_MAX_AUTOCORRELATION = 0.2


@dataclass(frozen=True)
class Split:
    """Training and held-out row indices, each row's block, and a description of the blocks."""

    training: np.ndarray
    held_out: np.ndarray
    blocks: np.ndarray
    unit: str
    notes: tuple[str, ...] = ()
    is_independent: bool = True


def split_frames(
    data: Trajectories, labels: pd.Categorical, blocks: np.ndarray | None, seed: int | None
) -> Split:
    """Hold out about a fifth of each class, in the largest blocks that allow it.

    The blocks are ``blocks``, if given. Otherwise they are whole trajectories, or segments that
    keep each visit to a class whole, or as a last resort shorter segments.
    """
    codes = _unlabel_duplicates(data, labels.codes)
    counts = _check_classes(codes, labels.categories)
    generator = np.random.default_rng(seed)
    source_indices = np.repeat(data.origins, data.lengths)
    if blocks is not None:
        blocks = pd.factorize(blocks, use_na_sentinel=False)[0]
        is_held_out = _select_held_out(blocks, codes, generator)
        return _build_split(
            is_held_out, ~is_held_out, blocks, codes, labels.categories, "the given blocks"
        )
    if data.origins[-1] >= 2 and _is_stratified(
        is_held_out := _select_held_out(source_indices, codes, generator), codes
    ):
        return _build_split(
            is_held_out,
            ~is_held_out,
            source_indices,
            codes,
            labels.categories,
            "whole trajectories",
        )

    notes = []
    segment_size = max(len(codes) // _SEGMENT_COUNT, 2)
    blocks = _label_segments(source_indices, segment_size, np.flatnonzero(np.diff(codes)) + 1)
    if not _is_stratified(is_held_out := _select_held_out(blocks, codes, generator), codes):
        segment_size = max(min(segment_size, counts.min() // 4), 2)
        blocks = _label_segments(source_indices, segment_size, np.arange(len(codes)))
        is_held_out = _select_held_out(blocks, codes, generator)
        notes.append(
            "A class is visited too rarely to hold out whole visits, so the scores apply to these "
            "visits alone. Independent trajectories would test new ones."
        )
    correlation_time = _estimate_correlation_time(data.x, codes, segment_size, generator)
    gap = min(correlation_time, segment_size // 2)
    if correlation_time > gap:
        notes.append(
            f"Frames stay correlated for longer than the gap of {gap} between training and "
            "held-out frames. Longer or independent trajectories would give a test."
        )
    is_beyond_gap = ~maximum_filter1d(is_held_out, 2 * gap + 1)
    unit = f"trajectory segments, with a gap of {gap} frame(s) on each side"
    split = _build_split(is_held_out, is_beyond_gap, blocks, codes, labels.categories, unit)
    return replace(split, notes=tuple(notes), is_independent=correlation_time <= gap)


def _unlabel_duplicates(data: Trajectories, codes: np.ndarray) -> np.ndarray:
    """Unlabel all but the first occurrence of a frame that several paths of an OPS file contain."""
    if len(data.lengths) == len(data.sources):
        return codes
    sample = pd.DataFrame(data.x[:, :: max(data.x.shape[1] // 16, 1)])
    return np.where(sample.duplicated(), -1, codes)


def _check_classes(codes: np.ndarray, classes: pd.Index) -> np.ndarray:
    if len(classes) < 2:
        raise InsufficientDataError(
            f"labels must contain at least two classes, got {list(classes)}."
        )
    if len(classes) > _MAX_CLASSES:
        raise ValueError(
            f"labels has {len(classes):,} distinct values, but the limit is {_MAX_CLASSES} "
            "classes. If they are values of a CV, bin them with Thresholds."
        )
    counts = np.bincount(codes[codes >= 0], minlength=len(classes))
    rare_classes = [
        f"{str(name)!r} has {count or 'none'}"
        for name, count in zip(classes, counts, strict=True)
        if count < _MIN_CLASS_FRAMES
    ]
    if rare_classes:
        raise InsufficientDataError(
            f"Each class needs at least {_MIN_CLASS_FRAMES} frames, but "
            f"{format_list(rare_classes, 8)}. Add frames, move the thresholds, or merge classes."
        )
    return counts


def _label_segments(
    source_indices: np.ndarray, segment_size: int, allowed_cuts: np.ndarray
) -> np.ndarray:
    """Label blocks that end at the first allowed cut after each ``segment_size``, or a source."""
    cut_indices = np.searchsorted(
        allowed_cuts, np.arange(segment_size, len(source_indices), segment_size)
    )
    cuts = np.union1d(
        allowed_cuts[cut_indices[cut_indices < len(allowed_cuts)]],
        np.flatnonzero(np.diff(source_indices)) + 1,
    )
    return np.searchsorted(cuts, np.arange(len(source_indices)), side="right")


def _select_held_out(
    blocks: np.ndarray, codes: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Return the held-out mask of the best stratified of many random sets of blocks."""
    counts = np.zeros((blocks.max() + 1, codes.max() + 1))
    np.add.at(counts, (blocks[codes >= 0], codes[codes >= 0]), 1)
    n_trials = int(np.clip(1e6 // len(counts), 4, 2000))
    trials = generator.random((n_trials, len(counts))) < generator.uniform(0.15, 0.4, (n_trials, 1))
    trials[: n_trials // 2] = generator.random((n_trials // 2, len(counts))) < _HELD_OUT_FRACTION
    fractions = (trials @ counts / counts.sum(axis=0)).clip(1e-9, 1 - 1e-9)
    imbalance = (
        np.log(fractions / (1 - fractions) * (1 - _HELD_OUT_FRACTION) / _HELD_OUT_FRACTION) ** 2
    )
    return trials[imbalance.sum(axis=1).argmin()][blocks]


def _is_stratified(is_held_out: np.ndarray, codes: np.ndarray) -> bool:
    fractions = np.bincount(codes[codes >= 0], is_held_out[codes >= 0]) / np.bincount(
        codes[codes >= 0]
    )
    return bool(np.all((fractions >= 0.05) & (fractions <= 0.55)))


def _estimate_correlation_time(
    x: np.ndarray, codes: np.ndarray, max_lag: int, generator: np.random.Generator
) -> int:
    """Return the first power of two at which the within-class autocorrelation has decayed."""
    lag = 1
    while lag < max_lag:
        rows = sample_rows(len(x) - lag, 1000, generator)
        instantaneous, lagged = (
            (table := pd.DataFrame(x[indices]))
            .sub(table.groupby(codes[indices]).transform("mean"))
            .to_numpy()
            for indices in (rows, rows + lag)
        )
        norms = np.linalg.norm(instantaneous, axis=0) * np.linalg.norm(lagged, axis=0)
        if (
            np.mean((instantaneous * lagged).sum(axis=0) / np.maximum(norms, 1e-30))
            < _MAX_AUTOCORRELATION
        ):
            break
        lag *= 2
    return lag


def _build_split(
    is_held_out: np.ndarray,
    is_training: np.ndarray,
    blocks: np.ndarray,
    codes: np.ndarray,
    classes: pd.Index,
    unit: str,
) -> Split:
    for code, name in enumerate(classes):
        in_class = codes == code
        n_training, n_held_out = np.sum(in_class & is_training), np.sum(in_class & is_held_out)
        if n_training < _MIN_TRAINING_FRAMES or not n_held_out:
            raise InsufficientDataError(
                f"Class {str(name)!r} lies in only {len(np.unique(blocks[in_class]))} block(s), "
                f"which leaves {n_training} of its frames for training and {n_held_out} for "
                "testing. Add trajectories that visit it, or pass finer blocks=."
            )
    training, held_out = (
        np.flatnonzero(part & (codes >= 0)) for part in (is_training, is_held_out)
    )
    return Split(training, held_out, blocks, unit)
