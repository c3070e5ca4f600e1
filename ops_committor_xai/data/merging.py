"""Pooling the configurations and shot tables of several sources."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.exceptions import IncompatibleDataError


def merge_shot_tables(
    parts: Sequence[tuple[Frames, pd.DataFrame]], conditions: np.ndarray | None = None
) -> tuple[Frames, np.ndarray, pd.DataFrame, int]:
    """Pool configurations, each set with its table of shots in the format of `Shots.table`.

    ``conditions`` has a row for each configuration of all parts. Equal coordinates under different
    conditions are different configurations.

    Returns the distinct configurations, their indices among those of all parts, the table of
    distinct shots with its ``configuration`` and ``pair`` columns renumbered, and the number of
    duplicate shots that were dropped.
    """
    if len(shapes := {frames.shape[1:] for frames, _ in parts}) > 1:
        raise IncompatibleDataError(
            f"The sources' topologies do not match: their (atoms, dimensions) are "
            f"{sorted(shapes)}. Merge only shots of one system."
        )
    all_frames = Frames.concatenate(frames for frames, _ in parts)
    keys = all_frames.compute_fingerprints()
    if conditions is not None:
        keys = [f"{key} {row}" for key, row in zip(keys, conditions.tolist(), strict=True)]
    merged_indices, _ = pd.factorize(np.array(keys, dtype=object))

    tables, frame_offset, pair_offset = [], 0, 0
    for frames, table in parts:
        configurations = merged_indices[frame_offset + table["configuration"].to_numpy()]
        pairs = table["pair"].to_numpy()
        pairs = np.where(pairs < 0, -1, pair_offset + np.unique(pairs, return_inverse=True)[1])
        tables.append(table.assign(configuration=configurations, pair=pairs))
        frame_offset, pair_offset = frame_offset + len(frames), pair_offset + len(pairs)
    table = pd.concat(tables, ignore_index=True)

    is_duplicate = _find_duplicates(table, [] if conditions is None else ["configuration"])
    rows = np.unique(merged_indices, return_index=True)[1]
    return (
        all_frames[rows],
        rows,
        table[~is_duplicate].reset_index(drop=True),
        int(is_duplicate.sum()),
    )


def merge_state_frames(
    parts: Sequence[tuple[Frames | None, np.ndarray]],
) -> tuple[Frames | None, np.ndarray]:
    """Pool frames inside the states, each set with its state indices, without duplicates."""
    non_empty_parts = [(frames, labels) for frames, labels in parts if frames]
    if not non_empty_parts:
        return None, np.empty(0, dtype=np.int64)
    frames = Frames.concatenate(frames for frames, _ in non_empty_parts)
    is_first = ~pd.Index(frames.compute_fingerprints()).duplicated()
    return frames[is_first], np.concatenate([labels for _, labels in non_empty_parts])[is_first]


def _find_duplicates(table: pd.DataFrame, extra_columns: list[str]) -> np.ndarray:
    """Mark the repeats of a shot. The last version of a continued shot replaces its first row."""
    columns = ["trial", "direction", *extra_columns]
    is_duplicate = (table.duplicated(columns) & (table["trial"] >= 0)).to_numpy()
    if is_duplicate.any():
        identified = table[table["trial"] >= 0]
        is_capped = identified["outcome"] == "uncommitted"
        progress = identified["length"].where(is_capped, np.iinfo(np.int64).max)
        latest = progress.groupby([identified[name] for name in columns]).transform("idxmax")
        for name in ("outcome", "length"):
            table.loc[identified.index, name] = table[name].array[latest.to_numpy()]
    return is_duplicate
