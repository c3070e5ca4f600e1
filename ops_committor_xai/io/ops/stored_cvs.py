"""A campaign's stored CVs as features: rebuilt from data, or else read from the file's cache."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
import openmm

from ops_committor_xai.cvs.base import FramesCV
from ops_committor_xai.cvs.features import Features
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.ops.evaluation import TrustedEvaluator
from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.io.ops.objects import (
    ObjectBuilder,
    StoredSnapshots,
    describe_stored_code,
)
from ops_committor_xai.io.ops.opening import CampaignLike, get_file_path, open_ops
from ops_committor_xai.io.ops.records import Record


class OpsCampaignCVs:
    """The CVs of one OPS file, which is opened again only when they are asked for.

    ``ids_by_key`` maps the fingerprints of the shooting points to their snapshot ids, and
    ``state_ids_by_key`` those of the frames inside states.
    """

    def __init__(
        self,
        source: CampaignLike,
        trust: bool,
        ids_by_key: dict[str, str] | None = None,
        state_ids_by_key: dict[str, str] | None = None,
    ) -> None:
        self.path = get_file_path(source).resolve()
        self.trust = trust
        self._storage: Any = source if hasattr(source, "isopen") else None
        self._state_snapshots = state_ids_by_key or {}
        self._snapshots = self._state_snapshots | (ids_by_key or {})
        self._searched = False
        self._evaluator = TrustedEvaluator(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpsCampaignCVs, (self.path, self.trust, self._snapshots, self._state_snapshots)

    def _open(self) -> AbstractContextManager[OpsFile]:
        return open_ops(self.path if self._storage is None else self._storage)

    @cached_property
    def rebuilt_cvs(self) -> dict[str, FramesCV | None]:
        """Every stored CV by name, with None for those that cannot be rebuilt from data."""
        with self._open() as file:
            return {name: file.rebuild_cv(cv) for name, cv in file.cvs.items()}

    def read_openmm_system(self, n_atoms: int) -> openmm.System | None:
        """Read the campaign's OpenMM system, if it has one without code."""
        with self._open() as file:
            engines = [e for e in file.get_records("engine") if not describe_stored_code(e)]
        texts = filter(None, (engine.fields.get("system_xml") for engine in reversed(engines)))
        try:
            systems = map(openmm.XmlSerializer.deserialize, texts)
            return next((s for s in systems if s.getNumParticles() == n_atoms), None)
        except (ValueError, openmm.OpenMMException):  # It needs a plugin or a later OpenMM.
            return None

    def read_cached_values(self, name: str, keys: Sequence[str], *, search: bool) -> np.ndarray:
        """Read the cached values of these configurations, with NaN where there are none.

        With ``search``, configurations that were not shot from are looked for as well.
        """
        with self._open() as file:
            # Frames inside states are optional, and do not justify reading the whole file.
            if search and not self._searched and not self._state_snapshots.keys() >= {*keys}:
                for ids in file.iter_snapshot_ids():
                    types = file.find_snapshot_tables(ids)
                    for chunk in file.iter_id_chunks(
                        [id for id, t in zip(ids, types, strict=True) if t]
                    ):
                        pairs = zip(
                            file.read_frames(chunk).compute_fingerprints(), chunk, strict=True
                        )
                        self._add_snapshot_ids(pairs)
                self._searched = True
            candidate_ids = [self._snapshots.get(key, "").split() for key in keys]
            key_indices = np.repeat(np.arange(len(keys)), [len(ids) for ids in candidate_ids])
            stored = file.read_cached_values(
                file.cvs[name], [i for ids in candidate_ids for i in ids], unitless=True
            )
        values = np.full((len(keys), stored.shape[1]), np.nan)
        is_valid = ~np.isnan(stored).any(axis=1)
        values[key_indices[is_valid]] = stored[is_valid]
        return values

    def _add_snapshot_ids(self, pairs: Iterable[tuple[str, str]]) -> None:
        # Several snapshots may share a configuration, and only some of them have cached values.
        for key, id in pairs:
            self._snapshots[key] = f"{self._snapshots[key]} {id}" if key in self._snapshots else id

    def evaluate(self, name: str, frames: Frames) -> np.ndarray:
        """Run the CV's stored code on any frames, in a subprocess."""
        with self._open() as file:
            cv = file.resolve_references(file.cvs[name])
            engine = file.resolve_references(next(iter(file.get_records("engine")), None))
        hint = f"Pass Features the CV {name!r} itself, instead of its name"
        return self._evaluator.evaluate(
            _compute_values, cv, StoredSnapshots(frames, engine=engine), hint
        )

    def has_function(self, name: str) -> bool:
        with self._open() as file:
            return file.cvs[name].function is not None


def _compute_values(build: ObjectBuilder, cv: Record, stored: StoredSnapshots) -> np.ndarray:
    return Features([build(cv)]).compute(build.build_snapshots(stored))
