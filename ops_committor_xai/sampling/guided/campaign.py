"""Loading the final state of a stored campaign: its last path, model and shots."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import openpathsampling as paths

from ops_committor_xai.cvs.features import Features, FeaturesLike
from ops_committor_xai.cvs.volumes import get_state_names
from ops_committor_xai.data.campaign_features import bind_features
from ops_committor_xai.frames.frames import Frames, as_frames
from ops_committor_xai.io.campaign_setup import Setup, has_complete_step, load_setup
from ops_committor_xai.io.ops.moves import read_shooting_moves, read_steps
from ops_committor_xai.io.ops.opening import open_ops
from ops_committor_xai.io.ops.outcomes import read_ops_shots
from ops_committor_xai.io.ops.stored_cvs import OpsCampaignCVs
from ops_committor_xai.sampling.guided.logbook import GuidedRunState, LogbookStore
from ops_committor_xai.sampling.guided.logbook_lookup import find_logbook
from ops_committor_xai.utils.exceptions import IncompatibleDataError, UnsupportedSourceError
from ops_committor_xai.utils.file_locks import find_writing_processes, is_locked
from ops_committor_xai.utils.progress import emit_warning, log_info

_RECENT_STEP_COUNT = 100


@dataclass(frozen=True)
class Campaign:
    """The file whose last step is continued, its OPS objects, and its logbook, if it has one."""

    path: Path
    setup: Setup
    store: LogbookStore | None
    has_lost_steps: bool = False
    """Whether the logbook is that of a later file, none of whose steps can be read."""


def is_in_use(path: Path) -> bool:
    """Return whether a run has the file open."""
    return path.is_file() and bool(is_locked(path) or find_writing_processes(path))


def load_campaign(path: Path, states: Sequence[paths.Volume] | None, trust: bool) -> Campaign:
    """Load a stock or a guided campaign or, if it has no readable step, the one that it extends."""
    if is_in_use(path):
        raise ValueError(
            f"A run still has {path} open. Close its storage, or wait for it to finish."
        )
    store = find_logbook(path)
    if store and (parent := store.header["origin"].get("extends")) and not has_complete_step(path):
        if not (path.parent / parent).exists():
            raise FileNotFoundError(
                f"No step of {path} can be read, and {parent}, which it extends, is not next to "
                "it. Put that file back to continue from its last step."
            )
        emit_warning(
            f"No step of {path} can be read, so the run continues from the end of {parent}, with "
            "the model and shots of the logbook."
        )
        campaign = load_campaign(path.parent / parent, states, trust)
        return replace(campaign, store=store, has_lost_steps=True)
    setup = load_setup(path, states, trust)
    if setup.active is None:
        raise UnsupportedSourceError(
            f"{path} holds no finished step of path sampling, so there is no path to continue "
            "from. Pass a TPS campaign."
        )
    return Campaign(path, setup, store)


def was_guided(path: Path) -> bool:
    """Return whether the last shooting move of a campaign was a guided one."""
    with open_ops(path) as file:
        moves, _ = read_shooting_moves(file, read_steps(file)[-_RECENT_STEP_COUNT:])
    return bool(moves) and "model_version" in moves[-1].details


def create_run_state(
    campaign: Campaign,
    features: FeaturesLike | None,
    states: Sequence[paths.Volume] | None,
    trust: bool,
    progress: bool,
) -> GuidedRunState:
    """Start learning from the shots in the campaign's file."""
    reading = read_ops_shots(campaign.path, states, trust, (), progress)
    shots = reading.shots
    bound_features, choices = bind_features(
        features, shots.frames if shots else _get_last_path(campaign.setup), [reading.campaign]
    )
    for choice in choices:
        log_info(choice, show=progress)
    logbook = GuidedRunState(bound_features)
    logbook.state_names = list(get_state_names(campaign.setup.states))
    if shots is None:
        log_info(
            "The campaign has no shots with fresh velocities, so learning starts here.",
            show=progress,
        )
    else:
        data = replace(shots, campaigns=(reading.campaign,)).featurize(bound_features)
        logbook.initial_data = data.with_state_order(logbook.state_names)
    return logbook


def restore_run_state(
    campaign: Campaign, features: FeaturesLike | None, trust: bool, progress: bool
) -> GuidedRunState:
    """Decode the logbook. CVs that it stores by name only come from the user or the campaign."""
    assert campaign.store is not None
    requested_cvs = () if features is None else Features(features).cvs
    by_name = {getattr(cv, "name", cv): cv for cv in requested_cvs}
    entries = campaign.store.header["features"]["cvs"]
    if by_name and list(by_name) != (names := [entry["name"] for entry in entries]):
        raise IncompatibleDataError(
            f"{campaign.path} was guided with the features {names}, not {list(by_name)}. Pass "
            "those, omit features=, or pass restart=True (--restart) to learn anew from this "
            "file's shots."
        )
    user_cvs = [
        by_name.get(entry["name"], entry["name"]) for entry in entries if "class" not in entry
    ]
    if user_cvs:
        stored_cvs = [OpsCampaignCVs(campaign.path, trust)]
        user_cvs = list(bind_features(user_cvs, _get_last_path(campaign.setup), stored_cvs)[0].cvs)
    logbook = GuidedRunState.from_store(campaign.store, user_cvs)
    if not campaign.has_lost_steps:
        logbook.discard_shots_after(campaign.setup.step)
    log_info(f"Resuming with the stored model and {len(logbook):,} points.", show=progress)
    return logbook


def _get_last_path(setup: Setup) -> Frames:
    assert setup.active is not None
    return as_frames(setup.active.samples[0].trajectory)
