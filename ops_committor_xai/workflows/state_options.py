"""The choice of states that the commands share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ops_committor_xai.cvs.volumes import StatesLike
from ops_committor_xai.io.states_file import load_states_file


@dataclass(frozen=True)
class StateOptions:
    """Where a command takes its states from. By default they are the campaign's.

    Attributes
    ----------
    names : sequence of str, optional
        Names of volumes in ``states_file``, or else of stored ones (``--state``).
    states_file : Path, optional
        A Python file that defines the states (``--states-file``).
    trust : bool
        Whether code stored in an OPS file may run (``--trust``).
    """

    names: Sequence[str] | None = None
    states_file: Path | None = None
    trust: bool = False

    @property
    def flags(self) -> dict[str, object]:
        """The values by their command-line flags."""
        return {"--state": self.names, "--states-file": self.states_file, "--trust": self.trust}

    def load_states(self, files: Sequence[Path]) -> StatesLike | None:
        """Return the ``states`` argument. A states file is checked against each OPS file."""
        if self.states_file is None:
            return self.names
        return load_states_file(self.states_file, files, self.names)
