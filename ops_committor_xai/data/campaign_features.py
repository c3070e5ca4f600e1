"""Features for a campaign's shots: the user's, or an automatic choice with its stored CVs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import mdtraj as md
import numpy as np

from ops_committor_xai.cvs.automatic import MAX_EXAMPLES, choose_features, describe_choice
from ops_committor_xai.cvs.base import FramesCV
from ops_committor_xai.cvs.features import Features, FeaturesLike, as_features
from ops_committor_xai.data.stored_cv import CampaignCVs, StoredCV
from ops_committor_xai.frames.composition import find_waters
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.text_formatting import format_list

_TEST_FRAME_COUNT = 20


def bind_features(
    features: FeaturesLike | None, frames: Frames, campaigns: Sequence[CampaignCVs]
) -> tuple[Features, list[str]]:
    """Resolve stored CV names or choose default features. Also return notes on any choice."""
    if features is None:
        return _choose_default_features(frames, campaigns)
    features = as_features(features)
    attach_campaigns(features, campaigns)
    return features.resolve(lambda name: _find_stored_cv(name, campaigns)), []


def attach_campaigns(features: Features, campaigns: Sequence[CampaignCVs]) -> None:
    """Add ``campaigns`` to those in which the stored CVs of ``features`` look up values."""
    for cv in features.cvs:
        if isinstance(cv, StoredCV):
            cv.add_campaigns(campaigns)


def _collect_stored_cvs(campaigns: Sequence[CampaignCVs]) -> dict[str, FramesCV | None]:
    """Collect the campaigns' CVs by name. For a repeated name, the first takes precedence."""
    stored_cvs: dict[str, FramesCV | None] = {}
    for campaign in campaigns:
        for name, cv in campaign.rebuilt_cvs.items():
            stored_cvs.setdefault(name, cv)
    return stored_cvs


def _find_stored_cv(name: str, campaigns: Sequence[CampaignCVs]) -> FramesCV | StoredCV:
    stored_cvs = _collect_stored_cvs(campaigns)
    if name not in stored_cvs:
        hint = f"The campaign has {sorted(stored_cvs)}" if stored_cvs else "The sources store none"
        raise ValueError(
            f"There is no stored CV named {name!r}. {hint}. In features= (--feature), pass the "
            "name of a CV in an OPS file among the sources, or the CV itself."
        )
    return stored_cvs[name] or StoredCV(name, campaigns)


def _choose_default_features(
    frames: Frames, campaigns: Sequence[CampaignCVs]
) -> tuple[Features, list[str]]:
    has_water = isinstance(frames.topology, md.Topology) and len(find_waters(frames.topology)) > 0
    systems = (campaign.read_openmm_system(frames.n_atoms) for campaign in campaigns if has_water)
    examples = frames[:: max(math.ceil(len(frames) / MAX_EXAMPLES), 1)]
    default_cvs = choose_features(examples, next(filter(None, systems), None))
    default_names = {cv.name for cv in default_cvs}
    candidates = {
        name: cv for name, cv in _collect_stored_cvs(campaigns).items() if name not in default_names
    }
    campaign_cvs = {name: cv for name, cv in candidates.items() if cv and _is_usable(cv, frames)}
    notes = [describe_choice(default_cvs)]
    if campaign_cvs:
        notes.append(f"The campaign's stored CVs are features too: {format_list([*campaign_cvs])}.")
    if excluded_names := [name for name in candidates if name not in campaign_cvs]:
        notes.append(
            "Stored CVs that were excluded, since they are code, values alone or learned: "
            f"{format_list(excluded_names)}. To use one, pass its name in features= (--feature)."
        )
    return Features([*default_cvs, *campaign_cvs.values()]), notes


def _is_usable(cv: FramesCV, frames: Frames) -> bool:
    # A coordinate that was learned from these shots would leak their outcomes, and a relaxation
    # would make the structural model run dynamics.
    if hasattr(type(cv), "model") or type(cv).__name__ in ("GraphCV", "RelaxationCV"):
        return False
    try:
        return bool(np.isfinite(cv.compute(frames[:_TEST_FRAME_COUNT])).all())
    except (ValueError, TypeError, IndexError):  # A library function rejects these frames.
        return False
