"""Writing a CV back into a campaign, and reading it again."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import openpathsampling as paths

from ops_committor_xai.cvs.base import FramesCV, find_package_cv_class
from ops_committor_xai.cvs.features import Features
from ops_committor_xai.cvs.library import LibraryCV
from ops_committor_xai.data.campaign_features import attach_campaigns
from ops_committor_xai.io.campaign_editing import edit_copy, require_editable
from ops_committor_xai.io.ops.appending import NetCDFAppender, SimStoreAppender
from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.io.ops.objects import ObjectBuilder
from ops_committor_xai.io.ops.opening import CampaignLike, get_file_path, is_simstore, open_ops
from ops_committor_xai.io.ops.stored_cvs import OpsCampaignCVs
from ops_committor_xai.utils.atomic_files import replace_atomically
from ops_committor_xai.utils.exceptions import (
    CorruptFileError,
    UnsupportedSourceError,
)
from ops_committor_xai.utils.formats import require_version
from ops_committor_xai.utils.progress import create_progress_bar, log_info
from ops_committor_xai.utils.subprocess_worker import run_in_subprocess
from ops_committor_xai.utils.types import FilePath

DEFINITION_VERSION = 1


def write_cv(
    path: CampaignLike,
    cv: paths.CollectiveVariable,
    out: FilePath | None = None,
    trust: bool = False,
    *,
    progress: bool = True,
) -> Path:
    """Add a CV, with its value for every stored frame, to an OPS file.

    Stock OPS then reads the values by the CV's name, without this package, and `load_cv` gives the
    CV back. The change is made in a copy, which replaces the file only once it is complete.
    The original stays beside it, as ``<name>.bak``.

    If this function has written a CV of the same name before, the new one takes the name, and the
    earlier one is kept as ``q_v1``, then ``q_v2`` and so on.

    Parameters
    ----------
    path : CampaignLike
        OPS ``.nc`` or ``.db`` file.
    cv : openpathsampling.CollectiveVariable
        Usually ``model.to_cv(name)``. Of a CV that is your own code, only the values are kept.
    out : FilePath, optional
        Write a small companion file instead, ``.nc`` or ``.db``, and leave the campaign as it is.
    trust : bool
        Whether the campaign's stored CVs, where they are features of the model, may be run for
        frames that have no cached value.
    progress : bool
        Whether to show progress.

    Returns
    -------
    Path
        The file that now holds the CV.

    Raises
    ------
    ValueError
        If OPS itself stored the name, the file is in use, or the CV changes under time reversal.
    OSError
        If the file is read-only, the disk is full, or ``out`` is an unrelated file.

    Examples
    --------
    >>> ocx.write_cv("tps.nc", model.to_cv("q"))
    >>> cv = ocx.load_cv("tps.nc", "q")
    """
    if not isinstance(getattr(cv, "name", None), str) or not callable(cv):
        raise TypeError(
            f"write_cv takes a CV, as from model.to_cv('q'), not a {type(cv).__name__}."
        )
    campaign = get_file_path(path)
    if out is None and campaign.is_file():
        require_editable(campaign)
    with open_ops(path) as file:
        _require_writable_name(file, cv.name)
    if features := getattr(getattr(cv, "model", None), "features", None):
        attach_campaigns(features, [OpsCampaignCVs(path, trust)])

    if out is None:
        with edit_copy(campaign) as edit:
            _append_cv(path, cv, edit.copy, progress)
        log_info(
            f"Wrote {cv.name!r} into {campaign}. The original is {edit.backup}.", show=progress
        )
        return campaign
    companion = Path(out).expanduser()
    if companion.exists():
        _require_companion(companion, cv.name)
        with edit_copy(companion, backup=False) as edit:
            _append_cv(path, cv, edit.copy, progress)
    else:
        with replace_atomically(companion) as temporary_path:
            # A closed netCDF storage prints errors when Python exits, and SimStore patches OPS.
            run_in_subprocess(
                _create_empty_storage, temporary_path, description=f"creating {companion}"
            )
            _append_cv(path, cv, temporary_path, progress)
    return companion


def check_cv_writable(path: Path, name: str) -> None:
    """Raise the errors that `write_cv` would, before the CV has been trained."""
    require_editable(path)
    with open_ops(path) as file:
        _require_writable_name(file, name)


def read_cv(path: CampaignLike, name: str) -> FramesCV:
    """Read the CV of that name that `write_cv`, or OPS's ``save``, stored in a file."""
    with open_ops(path) as file:
        if name not in file.cvs:
            raise ValueError(f"{file.path} has no CV named {name!r}. It has {sorted(file.cvs)}.")
        definition = json.loads(file.read_cv_definitions().get(name, "{}"))
        require_version(definition.get("version", 0), DEFINITION_VERSION, f"The CV {name!r}")
        if cls := find_package_cv_class(definition.get("class", "")):
            # The definition of an earlier version has the name that it was written with.
            return cls.from_dict(definition["dict"] | {"name": name})
        if cv := file.rebuild_cv(file.cvs[name]):
            return cv
    raise ValueError(
        f"The CV {name!r} in {file.path} is stored as code or as values alone, so it cannot be "
        f"rebuilt here. Define it again in Python, or read it in OPS as storage.cvs[{name!r}]."
    )


def _require_writable_name(file: OpsFile, name: str) -> None:
    if name in file.cvs and name not in file.read_cv_definitions():
        unused_name = _find_unused_name(file, f"{name}_")
        raise ValueError(
            f"{file.path} already has a CV named {name!r}, which OPS stored and which cannot be "
            f"replaced. Choose another name, such as {unused_name!r} (--write-cv {unused_name})."
        )


def _find_unused_name(file: OpsFile, prefix: str) -> str:
    return next(name for number in count(1) if (name := f"{prefix}{number}") not in file.cvs)


def _require_companion(companion: Path, name: str) -> None:
    """Raise unless the existing ``out`` is a companion file, which holds no other data."""
    try:
        with open_ops(companion) as file:
            is_companion = file.read_cv_definitions() and not file.read_rows("trajectories", [])
    except (CorruptFileError, UnsupportedSourceError):
        is_companion = False
    if not is_companion:
        raise FileExistsError(f"{companion} exists and is no companion file. Choose another out=.")
    with open_ops(companion) as file:
        _require_writable_name(file, name)


def _create_empty_storage(path: Path) -> None:
    if path.suffix.lower() != ".db":
        paths.Storage(str(path), "w").close()
        return
    from openpathsampling.experimental.storage import Storage, monkey_patch_all

    monkey_patch_all(paths)
    Storage(str(path), "w").close()


def _append_cv(
    source: CampaignLike, cv: paths.CollectiveVariable, target: Path, progress: bool
) -> None:
    vectorized_cv = LibraryCV.from_ops(cv) or cv
    definition: dict[str, Any] = {"version": DEFINITION_VERSION}
    if find_package_cv_class(type(vectorized_cv).__name__) is type(vectorized_cv):
        definition |= {"class": type(vectorized_cv).__name__, "dict": vectorized_cv.to_dict()}
    appender_class = SimStoreAppender if is_simstore(target) else NetCDFAppender
    with open_ops(target) as file:
        archive_name = _find_unused_name(file, f"{cv.name}_v") if cv.name in file.cvs else None
    with open_ops(source) as file:
        batches = _iter_cv_values(file, vectorized_cv, progress)
        if (first_batch := next(batches, None)) is None:
            raise UnsupportedSourceError(
                f"{file.path} holds no frames. Pass the file that has the snapshots."
            )
        try:
            with closing(appender_class(target, cv.name, json.dumps(definition))) as appender:
                if archive_name:
                    appender.rename_existing(archive_name)
                appender.begin(first_batch[1].shape[1:])
                for uuids, values in chain([first_batch], batches):
                    appender.add(uuids, values)
        except (RuntimeError, sqlite3.OperationalError) as error:
            if isinstance(error, RuntimeError) and "NetCDF" not in str(error):
                raise
            raise OSError(
                f"Writing in {target.parent} failed ({error}), and nothing was changed. If the "
                "disk is full, free some space, or pass out= with a file on another disk."
            ) from error
    with open_ops(target) as written:
        ids = [written.format_uuid(uuid) for uuid in first_batch[0]]
        if not np.array_equal(
            written.read_cached_values(written.cvs[cv.name], ids).ravel(),
            first_batch[1].ravel(),
            equal_nan=True,
        ):
            raise OSError(f"The values of {cv.name!r} did not read back, so nothing was changed.")
    if archive_name:
        log_info(f"The earlier {cv.name!r} is kept as {archive_name!r}.", show=progress)


def _iter_cv_values(
    file: OpsFile, cv: paths.CollectiveVariable, progress: bool
) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yield the UUIDs and CV values of all snapshots, chunk by chunk."""
    features = Features([cv])
    with create_progress_bar(label=f"Computing {cv.name}", show=progress, unit=" frames") as bar:
        for ids in file.iter_snapshot_ids():
            stored = [
                id for id, table in zip(ids, file.find_snapshot_tables(ids), strict=True) if table
            ]
            for chunk in file.iter_id_chunks(stored):
                values = _compute_cv_values(file, features, chunk)
                yield (
                    [*map(file.parse_uuid, chunk)],
                    values[:, 0] if values.shape[1] == 1 else values,
                )
                bar.update(len(chunk))


def _compute_cv_values(file: OpsFile, features: Features, ids: Sequence[str]) -> np.ndarray:
    if features.time_reversible and isinstance(features.cvs[0], FramesCV):
        return features.compute(file.read_frames(ids))
    snapshots = ObjectBuilder().build_snapshots(file.read_snapshots(ids))
    values = features.compute(snapshots)
    subset = slice(0, None, max(len(ids) // 10, 1))
    backward = features.compute([snapshot.reversed for snapshot in snapshots[subset]])
    if not np.allclose(values[subset], backward, rtol=1e-4, atol=1e-5, equal_nan=True):
        raise ValueError(
            f"The CV {features.cvs[0].name!r} changes when velocities are reversed, and a frame "
            "and its reverse share one stored value. Leave out the features that do so."
        )
    return values
