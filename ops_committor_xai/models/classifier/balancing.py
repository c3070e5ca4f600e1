"""Methods that correct class imbalance. They are applied to the training frames only."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.extras import import_optional

BALANCING_METHODS = (
    "none",
    "weights",
    "oversample",
    "undersample",
    "smote",
    "adasyn",
    "smoteenn",
    "nearmiss",
)
_MAX_ROWS_PER_CLASS = 10_000
_NEIGHBOR_COUNT = 5


@dataclass(frozen=True)
class BalancedData:
    """Training rows after balancing, and the weight of each class in the loss."""

    z: np.ndarray
    codes: np.ndarray
    weights: np.ndarray
    notes: tuple[str, ...] = ()


def balance_classes(
    method: str, z: np.ndarray, codes: np.ndarray, classes: list[str], seed: int | None
) -> BalancedData:
    """Apply one of ``BALANCING_METHODS`` to standardized rows."""
    unit_weights = np.ones(len(classes))
    if method == "none":
        return BalancedData(z, codes, unit_weights)
    if method == "weights":
        return BalancedData(z, codes, 1 - np.bincount(codes) / len(codes))

    imblearn = import_resampling_library(method)
    assert imblearn is not None
    over_sampling, under_sampling = imblearn.over_sampling, imblearn.under_sampling
    generator = np.random.default_rng(seed)
    random_state = int(generator.integers(2**31))
    notes: list[str] = []
    if method in ("smote", "adasyn", "smoteenn") and np.bincount(codes).max() > _MAX_ROWS_PER_CLASS:
        rows = sample_rows_per_class(codes, _MAX_ROWS_PER_CLASS, generator)
        z, codes = z[rows], codes[rows]
        notes.append(
            f"{method} used at most {_MAX_ROWS_PER_CLASS:,} frames per class, since its neighbor "
            "search takes quadratic time."
        )
    neighbor_count = min(_NEIGHBOR_COUNT, int(np.bincount(codes).min()) - 1)
    smote = over_sampling.SMOTE(k_neighbors=neighbor_count, random_state=random_state)
    if method == "adasyn":
        z, codes = _apply_adasyn(
            over_sampling, z, codes, classes, neighbor_count, random_state, notes
        )
    else:
        sampler = {
            "oversample": over_sampling.RandomOverSampler(random_state=random_state),
            "undersample": under_sampling.RandomUnderSampler(random_state=random_state),
            "smote": smote,
            "smoteenn": imblearn.combine.SMOTEENN(smote=smote),
            "nearmiss": under_sampling.NearMiss(),
        }[method]
        z, codes = sampler.fit_resample(z, codes)
    for code in set(range(len(classes))) - set(np.unique(codes)):
        raise InsufficientDataError(
            f"balance={method!r} (--balance) removed every frame of class {classes[code]!r}, "
            "which other classes surround. Choose another balancing method."
        )
    return BalancedData(z.astype(np.float32, copy=False), codes, unit_weights, tuple(notes))


def import_resampling_library(method: str) -> ModuleType | None:
    """Import imbalanced-learn if ``method`` resamples, or raise ImportError if it is missing."""
    return None if method in ("none", "weights") else import_optional("imblearn", extra="imbalance")


def sample_rows_per_class(
    codes: np.ndarray, max_rows: int, generator: np.random.Generator
) -> np.ndarray:
    """Sample at most ``max_rows`` row indices per class, in ascending order."""
    class_rows = (np.flatnonzero(codes == code) for code in np.unique(codes[codes >= 0]))
    return np.sort(np.concatenate([generator.permutation(rows)[:max_rows] for rows in class_rows]))


def _apply_adasyn(
    over_sampling: ModuleType,
    z: np.ndarray,
    codes: np.ndarray,
    classes: list[str],
    neighbor_count: int,
    random_state: int,
    notes: list[str],
) -> tuple[np.ndarray, np.ndarray]:
    """Apply ADASYN per class, since it is undefined for a class that borders on no other."""
    counts = np.bincount(codes)
    parts = [(z, codes)]
    for code in np.flatnonzero(counts < counts.max()):
        options = {"sampling_strategy": {code: counts.max()}, "random_state": random_state}
        try:
            resampled, labels = over_sampling.ADASYN(
                n_neighbors=neighbor_count, **options
            ).fit_resample(z, codes)
        except (RuntimeError, ValueError):
            resampled, labels = over_sampling.SMOTE(
                k_neighbors=neighbor_count, **options
            ).fit_resample(z, codes)
            notes.append(
                f"ADASYN found too few frames of {classes[code]!r} next to another class, so "
                "SMOTE filled that class."
            )
        parts.append((resampled[len(z) :], labels[len(z) :]))
    rows, labels = zip(*parts, strict=True)
    return np.concatenate(rows), np.concatenate(labels)
