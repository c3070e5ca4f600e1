"""A copy of the logbook inside the campaign's OPS file, so that the file alone resumes the run.

The logbook's bytes are appended in pieces, each a stock ``Details`` object that no step refers
to. OPS saves them together with the steps, in both formats, and reads them without this package.
"""

from __future__ import annotations

import base64
import json
import secrets
from contextlib import suppress
from pathlib import Path

import openpathsampling as paths

from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.utils.formats import require_version

FORMAT_VERSION = 1
_KEY = "ops_committor_xai_logbook"
_PIECE_BYTES = 1 << 20
_DETAILS_PER_BATCH = 200


class LogbookEmbedder:
    """Copies what has been appended to one logbook file into one OPS storage."""

    def __init__(self, logbook_path: Path, storage: paths.Storage) -> None:
        self.logbook_path, self.storage = logbook_path, storage
        self._copy_id, self._offset = secrets.token_hex(8), 0

    def save_new_bytes(self) -> None:
        """Pass the new bytes to the storage, which writes them when it is next synced."""
        save = getattr(self.storage, "stash", self.storage.save)
        with self.logbook_path.open("rb") as file:
            file.seek(self._offset)
            while piece := file.read(_PIECE_BYTES):
                entry = {"version": FORMAT_VERSION, "copy": self._copy_id, "offset": self._offset}
                save(paths.Details(**{_KEY: entry | {"data": base64.b64encode(piece).decode()}}))
                self._offset += len(piece)


def read_embedded_logbooks(file: OpsFile) -> list[bytes]:
    """Read each run's logbook up to its first missing piece, with the latest run first."""
    copies: dict[str, dict[int, bytes]] = {}
    ids = [*file.read_rows("details", [])]
    for start in range(0, len(ids), _DETAILS_PER_BATCH):
        rows = file.read_rows("details", ["json"], ids[start : start + _DETAILS_PER_BATCH])
        for (text,) in rows.values():
            if _KEY in text:
                with suppress(json.JSONDecodeError, KeyError):  # A failed write damaged it.
                    entry = file.parse_details(text)[_KEY]
                    require_version(entry["version"], FORMAT_VERSION, f"The logbook in {file.path}")
                    pieces = copies.setdefault(entry["copy"], {})
                    pieces[entry["offset"]] = base64.b64decode(entry["data"])
    return [_join_pieces(pieces) for pieces in reversed(copies.values())]


def _join_pieces(pieces: dict[int, bytes]) -> bytes:
    content = bytearray()
    while piece := pieces.get(len(content)):
        content += piece
    return bytes(content)
