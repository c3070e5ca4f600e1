"""States from the user's Python file, for campaigns whose stored states cannot be run."""

from __future__ import annotations

import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import openpathsampling as paths

from ops_committor_xai.cvs.volumes import get_state_names
from ops_committor_xai.io.ops.moves import read_steps
from ops_committor_xai.io.ops.opening import CampaignLike, is_ops_file, open_ops
from ops_committor_xai.io.ops.simulations import read_simulations
from ops_committor_xai.io.ops.state_checks import check_states
from ops_committor_xai.io.ops.states import get_default_states
from ops_committor_xai.utils.types import FilePath


def load_states_file(
    path: FilePath, campaigns: Sequence[CampaignLike] = (), names: Sequence[str] | None = None
) -> list[paths.Volume]:
    """Run a Python file, and return the states that it defines, checked against campaigns.

    This makes a campaign usable whose states are stored as bytecode of another Python version.
    The file may import modules from its own directory. Code under
    ``if __name__ == "__main__":`` is not run, and the rest may not write an OPS storage.

    Parameters
    ----------
    path : FilePath
        Python file that defines OPS volumes at its top level.
    campaigns : sequence of CampaignLike
        OPS files that ran with these states. Each is checked on up to 200 evenly spaced steps per
        simulation, against its cached CV values and its finished trials, without loading its
        code. Sources that are not OPS files are ignored.
    names : sequence of str, optional
        Variable or volume names of the states, in order. By default, the states are the file's
        list ``states``, or else the volumes that are named like the first campaign's states.

    Returns
    -------
    list of openpathsampling.Volume
        The states, for the ``states`` parameter of any other call.

    Raises
    ------
    ValueError
        If the file raises an exception or does not define the states.
    IncompatibleDataError
        If the states contradict a campaign.

    Examples
    --------
    >>> states = ocx.load_states_file("states.py", ["tps.nc"])
    >>> shots = ocx.read_shots("tps.nc", states=states)
    """
    path = Path(path).expanduser()
    campaigns = [campaign for campaign in campaigns if is_ops_file(campaign)]
    namespace = _run_file(path)
    states: Any = namespace.get("states")
    if names or not _is_volume_list(states):
        states = _select_volumes(path, namespace, names or _read_state_names(campaigns))
    if len(states) < 2:
        raise ValueError(
            f"At least two states are required, but {len(states)} was selected from {path}. List "
            "them in `states = [A, B]`, or select them with names= (--state)."
        )
    for campaign in campaigns:
        with open_ops(campaign) as file:
            check_states(file, states, str(path))
    return list(states)


def _run_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Check the path (--states-file).")
    # The entry stays: CV functions and worker processes may import from the directory later.
    if (directory := str(path.resolve().parent)) not in sys.path:
        sys.path.append(directory)
    try:
        with _forbid_storage_writes():
            return runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        stack = traceback.extract_tb(error.__traceback__)
        lines = [f" at line {frame.lineno}" for frame in stack if frame.filename == str(path)]
        raise ValueError(
            f"The states file {path} failed{''.join(lines[-1:])}: {type(error).__name__}: {error}"
        ) from error


@contextmanager
def _forbid_storage_writes() -> Iterator[None]:
    """Protect the campaign: the script that ran it would open it with mode "w" and erase it."""

    def guard(initialize: Callable[..., None], default_mode: str) -> Callable[..., None]:
        def initialize_read_only(
            self: object, filename: str, mode: str | None = None, *args: Any, **kwargs: Any
        ) -> None:
            if (mode or default_mode) != "r":
                raise PermissionError(
                    f"A states file may not open {filename} for writing. Move the simulation "
                    'under `if __name__ == "__main__":`, or copy the states to a separate file.'
                )
            initialize(self, filename, "r", *args, **kwargs)

        return initialize_read_only

    default_modes = {paths.netcdfplus.NetCDFPlus: "a"}
    with suppress(ImportError):  # SimStore needs SQLAlchemy, which is optional.
        from openpathsampling.experimental.simstore import SQLStorageBackend

        default_modes[SQLStorageBackend] = "r"
    with ExitStack() as stack:
        for cls, mode in default_modes.items():
            stack.enter_context(patch.object(cls, "__init__", guard(cls.__init__, mode)))
        yield


def _is_volume_list(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(v, paths.Volume) for v in value)


def _read_state_names(campaigns: Sequence[CampaignLike]) -> Sequence[str]:
    for campaign in campaigns:
        with open_ops(campaign) as file:
            simulations = read_simulations(file, read_steps(file))
        if states := get_default_states([*simulations.values()]):
            return get_state_names(states)
    return ()


def _select_volumes(
    path: Path, namespace: dict[str, Any], names: Sequence[str]
) -> list[paths.Volume]:
    variables = {key: value for key, value in namespace.items() if isinstance(value, paths.Volume)}
    listed = namespace["states"] if _is_volume_list(namespace.get("states")) else []
    volumes = variables | {v.name: v for v in [*variables.values(), *listed] if v.is_named}
    missing = [name for name in names if name not in volumes]
    if missing or not names:
        problem = f"no volume named {missing[0]!r}" if names else "no list of OPS volumes `states`"
        raise ValueError(
            f"{path} defines {problem}. Add `states = [A, B]` to it, or select among its volumes "
            f"with names= (--state); it has {sorted(volumes) or 'none'}."
        )
    return [volumes[n] if volumes[n].is_named else volumes[n].named(n) for n in names]
