"""NumPy files: an array of features, or the arrays of an archive as the columns of a table."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from tokenize import TokenError

import numpy as np
import pandas as pd

from ops_committor_xai.io.tables.cells import check_size
from ops_committor_xai.utils.exceptions import CorruptFileError
from ops_committor_xai.utils.zip_archives import read_npz

_NAME_ARRAY_KEYS = ("names", "feature_names", "columns")


def read_npy(path: Path) -> np.ndarray:
    """Read an array of feature values."""
    try:
        return np.array(np.lib.format.open_memmap(path, mode="r")).astype(
            float, casting="same_kind"
        )
    except (ValueError, TypeError, SyntaxError, TokenError) as error:
        raise CorruptFileError(
            f"Cannot read {path} as an array of numbers ({error}). Save an array of shape "
            "(n_frames, n_features) with numpy.save, in one file for each trajectory."
        ) from error


def read_arrays(
    path: Path, requested_names: Collection[str]
) -> tuple[pd.DataFrame, dict[str, list[str]]]:
    """Join the arrays into one table, and return the column names of each array.

    If the arrays differ in length, only those as long as ``requested_names`` are read.
    """
    check_size(path)
    arrays = read_npz(path)
    feature_names = next(
        (arrays.pop(key).astype(str) for key in _NAME_ARRAY_KEYS if key in arrays), None
    )
    arrays.pop("state_names", None)
    arrays = {key: array for key, array in arrays.items() if array.ndim in (1, 2)}

    lengths = {len(arrays[key]) for key in arrays.keys() & set(requested_names) or arrays}
    if len(lengths) != 1:
        shapes = ", ".join(f"{key} {array.shape}" for key, array in arrays.items()) or "none"
        raise ValueError(
            f"{path} must have arrays with one row per configuration, but has: {shapes}. "
            "Name those to use with counts= and features= (--counts, --feature)."
        )
    arrays = {key: array for key, array in arrays.items() if len(array) in lengths}

    columns = {
        key: [key] if array.ndim == 1 else [f"{key}{i}" for i in range(array.shape[1])]
        for key, array in arrays.items()
    }
    if feature_names is not None:
        matching_keys = [
            key for key, names in columns.items() if (len(names),) == feature_names.shape
        ]
        matching_keys = [key for key in matching_keys if arrays[key].ndim == 2 and key != "counts"]
        if not matching_keys:
            raise ValueError(
                f"{path} lists {feature_names.size} names, but no array has that many columns. "
                "Store one name per feature."
            )
        columns[matching_keys[0]] = feature_names.tolist()
    table = pd.concat([pd.DataFrame(arrays[key], columns=columns[key]) for key in arrays], axis=1)
    if table.columns.has_duplicates:
        duplicate_name = table.columns[table.columns.duplicated()][0]
        raise ValueError(f"Several columns of {path} are named {duplicate_name!r}. Rename one.")
    return table.rename_axis("row"), columns
