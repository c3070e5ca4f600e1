"""The new file of an extension: its name, and what an interrupted attempt left under it."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from ops_committor_xai.io.campaign_editing import create_backup
from ops_committor_xai.io.campaign_setup import has_complete_step
from ops_committor_xai.io.ops.opening import get_file_path, is_simstore
from ops_committor_xai.io.ops.simstore import get_journal_path
from ops_committor_xai.sampling.guided.campaign import is_in_use
from ops_committor_xai.sampling.guided.logbook import LogbookStore, get_logbook_path
from ops_committor_xai.utils.atomic_files import require_writable
from ops_committor_xai.utils.exceptions import CorruptFileError
from ops_committor_xai.utils.progress import emit_warning
from ops_committor_xai.utils.types import FilePath

# A step's shot is recorded before OPS saves the step, so one shot implies no saved step.
_MAX_UNSAVED_SHOTS = 1


def resolve_output_path(source: Path, out: FilePath | None) -> Path:
    """Return the new file's path. It may exist only if an attempt left it without a step."""
    suffix = ".db" if source.suffix.lower() == ".db" or is_simstore(source) else ".nc"
    if out is None:
        part_match = re.fullmatch(r"(.*)_part(\d+)", source.stem)
        stem, part = part_match.groups() if part_match else (source.stem, 1)
        out = source.with_name(f"{stem}_part{int(part) + 1}{suffix}")
    path = get_file_path(out)
    if is_in_use(path) or is_in_use(get_logbook_path(path)):
        raise FileExistsError(
            f"A run is writing {path}. Wait for it, or choose another out= (--out)."
        )
    if os.path.lexists(path) and not _is_abandoned(path, source):
        raise FileExistsError(
            f"{path} already exists, and was not modified. To resume from its last step, extend "
            "that file. Otherwise choose another out= (--out)."
        )
    if path.suffix.lower() != suffix:
        raise ValueError(
            f"out= (--out) must be a {suffix} file like {source.name}, got {path.name}: the "
            "two formats store different kinds of CVs."
        )
    require_writable(path)
    return path


def has_lost_steps(path: Path) -> bool:
    """Return whether the logbook of an abandoned file has shots whose steps were once saved."""
    store = _read_logbook(path) if path.exists() else None
    first_step = store.header["origin"].get("first_step", 0) if store else 0
    return store is not None and store.count_shots_from(first_step) > _MAX_UNSAVED_SHOTS


def remove_abandoned_file(path: Path) -> None:
    """Remove a file without readable steps. One that once had steps is kept as a backup."""
    if has_lost_steps(path):
        emit_warning(f"The damaged {path.name} is kept as {create_backup(path).name}.")
    get_journal_path(path).unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def _is_abandoned(path: Path, source: Path) -> bool:
    if not path.is_file():
        return False
    store = _read_logbook(path)
    parent = store and store.header["origin"].get("extends")
    extends_source = parent and (path.parent / parent).resolve() == source.resolve()
    return not has_complete_step(path) if extends_source else path.stat().st_size == 0


def _read_logbook(path: Path) -> LogbookStore | None:
    with suppress(FileNotFoundError, CorruptFileError):
        return LogbookStore.read_complete(get_logbook_path(path))
    return None
