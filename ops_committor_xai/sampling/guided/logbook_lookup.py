"""Finding a campaign's logbook: the file next to it, or the copy inside it."""

from __future__ import annotations

import tempfile
from contextlib import suppress
from pathlib import Path

from ops_committor_xai.io.ops.opening import get_file_path, open_ops
from ops_committor_xai.sampling.guided.embedding import read_embedded_logbooks
from ops_committor_xai.sampling.guided.logbook import LogbookStore, get_logbook_path
from ops_committor_xai.utils.exceptions import CorruptFileError, UnsupportedVersionError
from ops_committor_xai.utils.progress import emit_warning
from ops_committor_xai.utils.types import FilePath


def find_logbook(campaign: FilePath) -> LogbookStore | None:
    """Read the most complete logbook of the campaign's last guided run, or return None."""
    embedded, simulations = _inspect_campaign(get_file_path(campaign))
    if not (path := get_logbook_path(campaign)).exists():
        return embedded
    try:
        separate = LogbookStore.read_complete(path)
    except CorruptFileError:
        if embedded is None:
            raise
        return embedded
    sampler = separate.header["origin"].get("sampler")
    if simulations and sampler not in simulations:
        # A run that was killed before it saved a step has only the separate file.
        if (
            embedded
            and separate.shot_payloads[: len(embedded.shot_payloads)]
            == embedded.shot_payloads
            != []
        ):
            return separate
        emit_warning(f"{path} belongs to no run in {campaign}, and is ignored.")
        return embedded
    # The two files may have been copied at different times.
    return embedded if embedded and embedded.progress > separate.progress else separate


def _inspect_campaign(path: Path) -> tuple[LogbookStore | None, set[str]]:
    """Read the embedded logbook, and the UUIDs of the simulations that have steps."""
    try:
        with open_ops(path) as file:
            contents = read_embedded_logbooks(file)
            ids = {id for (id,) in file.read_rows("steps", ["simulation"]).values()}
            simulations = {str(record.uuid) for id in ids if (record := file.get_record(id))}
    except UnsupportedVersionError:
        raise
    except (ValueError, FileNotFoundError):  # It is missing, destroyed, or locked by its run.
        return None, set()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for content in contents:
            (copy := Path(temporary_directory, path.name)).write_bytes(content)
            with suppress(CorruptFileError):
                return LogbookStore.read_complete(copy), simulations
    return None, simulations
