"""A CV whose values come from the campaigns that store it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
import openmm

from ops_committor_xai.cvs.base import FramesCV
from ops_committor_xai.frames.frames import Frames, FramesLike, as_frames
from ops_committor_xai.utils.exceptions import UntrustedCodeError


class CampaignCVs(Protocol):
    """The CVs that one campaign stores. ``io.ops.stored_cvs`` implements this for OPS files."""

    trust: bool

    @property
    def rebuilt_cvs(self) -> dict[str, FramesCV | None]:
        """Every stored CV by name, with None for those that cannot be rebuilt from data."""

    def read_openmm_system(self, n_atoms: int) -> openmm.System | None:
        """Read the campaign's OpenMM System of ``n_atoms`` particles, if it contains no code."""

    def read_cached_values(self, name: str, keys: Sequence[str], *, search: bool) -> np.ndarray:
        """Read the cached values for these frame fingerprints, with NaN where there are none."""

    def evaluate(self, name: str, frames: Frames) -> np.ndarray:
        """Run the CV's stored code on ``frames`` in a subprocess."""

    def has_function(self, name: str) -> bool:
        """Return whether the CV is stored with its function, as opposed to values alone."""


class StoredCV:
    """A CV that a campaign stores as code or as values alone. Models save it by name only."""

    cv_time_reversible = True

    def __init__(self, name: str, campaigns: Iterable[CampaignCVs]) -> None:
        self.name = name
        self._campaigns: list[CampaignCVs] = []
        self.add_campaigns(campaigns)

    def add_campaigns(self, campaigns: Iterable[CampaignCVs]) -> None:
        """Add campaigns in which to look up values. They take precedence over earlier ones."""
        self._campaigns[:0] = [
            campaign
            for campaign in campaigns
            if campaign not in self._campaigns and self.name in campaign.rebuilt_cvs
        ]

    def __call__(self, snapshots: FramesLike) -> np.ndarray:
        frames = as_frames(snapshots)
        keys = frames.compute_fingerprints()
        values: dict[str, np.ndarray] = {}
        for search in (False, True):
            for campaign in self._campaigns:
                if missing_keys := [key for key in keys if key not in values]:
                    cached = campaign.read_cached_values(self.name, missing_keys, search=search)
                    for key, value in zip(missing_keys, cached, strict=True):
                        if not np.isnan(value).any():
                            values[key] = value
            rows = [row for row, key in enumerate(keys) if key not in values]
            if rows and (trusted := self._find_trusted_campaign()):
                computed = trusted.evaluate(self.name, frames[rows])
                values.update(zip([keys[row] for row in rows], computed, strict=True))
            elif rows and search:
                raise UntrustedCodeError(
                    f"The CV {self.name!r} cannot be rebuilt from data, and its campaign has no "
                    f"cached value for {len(rows)} of these {len(keys)} frames. Pass the CV itself "
                    "instead of its name, or, if the file contains its code and you trust it, pass "
                    "trust=True (--trust)."
                )
        return np.array([values[key] for key in keys])

    def _find_trusted_campaign(self) -> CampaignCVs | None:
        trusted = (campaign for campaign in self._campaigns if campaign.trust)
        return next((campaign for campaign in trusted if campaign.has_function(self.name)), None)

    def __repr__(self) -> str:
        return f"<StoredCV {self.name!r}>"
