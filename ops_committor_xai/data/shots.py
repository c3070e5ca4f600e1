"""Configurations with the outcome of every shot from them."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import coo_matrix, csgraph

from ops_committor_xai.cvs.features import FeaturesLike
from ops_committor_xai.cvs.volumes import StateProbes, find_redefined_cv, translate_state_keys
from ops_committor_xai.data.blocks import find_blocks
from ops_committor_xai.data.campaign_features import bind_features
from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.data.conditions import (
    Conditions,
    append_conditions,
    concatenate_conditions,
    merge_dynamics,
)
from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.data.merging import merge_shot_tables, merge_state_frames
from ops_committor_xai.data.state_samples import compute_state_samples
from ops_committor_xai.data.stored_cv import CampaignCVs
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.splits import make_consecutive_blocks
from ops_committor_xai.utils.units import strip_units

if TYPE_CHECKING:
    import mdtraj as md
    from openpathsampling.engines.topology import Topology

UNCOMMITTED = -1
"""The outcome of a shot that entered no state."""

FAILED = -2
"""The outcome of a shot whose dynamics became numerically unstable."""

_NON_STATE_OUTCOMES = ("failed", "uncommitted")
_MAX_UNCOMMITTED_FRACTION = 0.05
_MAX_BLOCKS_WITHOUT_PATHS = 100


def compute_path_id(uuid: int) -> int:
    """Hash an OPS object's UUID to an int64 that is the same in every file with that object."""
    return _hash_text(str(uuid))


@dataclass(frozen=True, eq=False, repr=False)
class Shots(DisplayMixin):
    """Committor shots, as `read_shots` and `CommittorCollector` return them.

    Attributes
    ----------
    frames : Frames
        The shooting points.
    state_names : tuple of str
        The columns of `counts`. With two states, the second is B.
    table : DataFrame
        One row per shot. ``configuration`` indexes `frames`. ``source_path`` identifies the
        path that the configuration came from, and ``trial`` the draw of velocities. ``pair`` is
        shared by a forward and a backward shot (``direction`` +1 and -1). ``outcome`` is a
        state's name, ``uncommitted`` or ``failed``. ``length`` counts the frames after the
        start. ``step`` is the Monte Carlo step and ``seed`` the random seed. A value that does
        not apply is -1.
    state_keys : tuple of str
        Fingerprints of the states' definitions, or empty where they are unknown.
    campaigns : tuple
        The CVs stored in each OPS file that these shots come from.
    remarks : tuple of str
        Messages from reading or collecting these shots. `notes` includes them.
    dynamics : Dynamics or None
        The dynamics of the shots, or None if they are unknown or depend on ``conditions``.
    state_probes : dict
        The values of the states' CVs on fixed configurations, which identify their functions.
    state_frames : Frames or None
        Frames inside the states, whose committor is known without shots.
    state_labels : ndarray of int
        Each state frame's index in ``state_names``.
    conditions : Conditions or None
        The values of `with_conditions` for each configuration.
    """

    frames: Frames
    state_names: tuple[str, ...]
    table: pd.DataFrame
    state_keys: tuple[str, ...] = ()
    campaigns: tuple[CampaignCVs, ...] = ()
    remarks: tuple[str, ...] = ()
    dynamics: Dynamics | None = None
    state_probes: StateProbes = field(default_factory=dict)
    state_frames: Frames | None = None
    state_labels: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    conditions: Conditions | None = None

    @classmethod
    def from_outcomes(
        cls,
        frames: Frames,
        state_names: Sequence[str],
        configuration: ArrayLike,
        outcome: ArrayLike,
        *,
        state_keys: Sequence[str] = (),
        notes: Iterable[str] = (),
        dynamics: Dynamics | None = None,
        state_probes: StateProbes | None = None,
        state_frames: Frames | None = None,
        state_labels: ArrayLike = (),
        **columns: ArrayLike,
    ) -> Shots:
        """Create shots from arrays with one entry per shot.

        Parameters
        ----------
        frames : Frames
            The shooting points.
        state_names : sequence of str
            The states. The last of two is B.
        configuration : array_like of int
            Each shot's index in ``frames``.
        outcome : array_like of int
            Each shot's index in ``state_names``, or -1 if uncommitted, or -2 if failed.
        state_keys : sequence of str
            Fingerprints of the states' definitions, where they are known.
        notes : iterable of str
            The initial ``remarks``.
        dynamics, state_probes, state_frames, state_labels : optional
            The attributes of these names.
        **columns : array_like of int
            Other columns of ``table``.

        Returns
        -------
        Shots

        Raises
        ------
        ValueError
            If a state name is repeated or reserved.
        """
        names = [*_NON_STATE_OUTCOMES, *state_names]
        if len(set(names)) < len(names):
            raise ValueError(
                f"state_names is {list(state_names)}. Give each state a unique name, other than "
                "'failed' and 'uncommitted', with volume.named(...)."
            )
        defaults = {"source_path": -1, "pair": -1, "direction": 1, "length": -1, "seed": -1}
        values = {"configuration": configuration, **defaults, "step": -1, "trial": -1, **columns}
        codes = np.asarray(outcome, dtype=np.int64)
        table = pd.DataFrame(
            {key: np.broadcast_to(value, codes.shape).astype("i8") for key, value in values.items()}
        )
        table.insert(4, "outcome", pd.Categorical.from_codes(codes - FAILED, names))
        if "trial" not in columns and "seed" in columns:
            keys = frames.compute_fingerprints()
            draws = zip(table["configuration"].tolist(), table["seed"].tolist(), strict=True)
            trials = [_hash_text(f"{keys[index]} {seed}") for index, seed in draws]
            table["trial"] = np.array(trials, dtype="i8")
        return cls(
            frames,
            tuple(state_names),
            table,
            tuple(state_keys),
            remarks=tuple(notes),
            dynamics=dynamics,
            state_probes=state_probes or {},
            state_frames=state_frames,
            state_labels=np.asarray(state_labels, dtype=np.int64),
        )

    @property
    def coordinates(self) -> np.ndarray:
        """Positions in nm, with shape (configurations, atoms, dimensions)."""
        return self.frames.xyz

    @property
    def box_vectors(self) -> np.ndarray | None:
        """Box vectors in nm, with shape (configurations, 3, 3), or None without a box."""
        return self.frames.box

    @property
    def topology(self) -> md.Topology | Topology | None:
        """The topology of the configurations, or None."""
        return self.frames.topology

    @property
    def outcomes(self) -> np.ndarray:
        """Each shot's index in ``state_names``, or -1 if uncommitted, or -2 if failed."""
        return self.table["outcome"].cat.codes.to_numpy(dtype=np.int64) + FAILED

    @cached_property
    def _outcome_counts(self) -> np.ndarray:
        counts = np.zeros((len(self), len(self.state_names) - FAILED), dtype=np.int64)
        np.add.at(counts, (self.table["configuration"].to_numpy(), self.outcomes - FAILED), 1)
        return counts

    @property
    def counts(self) -> np.ndarray:
        """Shots that ended in each state, with shape (configurations, states)."""
        return self._outcome_counts[:, -FAILED:]

    @property
    def uncommitted(self) -> np.ndarray:
        """Each configuration's shots that entered no state, failed ones included."""
        return self._outcome_counts[:, :-FAILED].sum(axis=1)

    @property
    def n_shots(self) -> int:
        """The number of shots that ended in a state."""
        return int(self.counts.sum())

    @cached_property
    def pairs(self) -> np.ndarray:
        """Pairs by the outcomes of both halves, with shape (configurations, states, states)."""
        halves = self.table[["configuration", "pair", "direction"]].assign(state=self.outcomes)
        halves = halves[(halves["pair"] >= 0) & (halves["state"] >= 0)]
        complete_pairs = halves[halves["direction"] > 0].merge(
            halves[halves["direction"] < 0], on=["configuration", "pair"]
        )
        pairs = np.zeros((len(self), *2 * [len(self.state_names)]), dtype=np.int64)
        indices = complete_pairs[["configuration", "state_x", "state_y"]].to_numpy()
        np.add.at(pairs, tuple(indices.T), 1)
        return pairs

    @cached_property
    def blocks(self) -> np.ndarray:
        """A label for each configuration, shared by those that may be correlated.

        These are the frames of one source path. Where the path is unknown, they are runs of
        consecutive configurations, since those often come from one trajectory.
        """
        with_path = self.table[self.table["source_path"] >= 0]
        configurations = with_path["configuration"].to_numpy()
        path_indices = np.unique(with_path["source_path"], return_inverse=True)[1]
        without_path = np.setdiff1d(np.arange(len(self)), configurations)
        run_indices = make_consecutive_blocks(len(without_path), _MAX_BLOCKS_WITHOUT_PATHS)
        rows = np.concatenate([configurations, without_path])
        groups = len(self) + np.concatenate([path_indices, len(path_indices) + run_indices])
        size = groups.max(initial=0) + 1
        adjacency = coo_matrix((np.ones(len(rows)), (rows, groups)), shape=(size, size))
        return csgraph.connected_components(adjacency, directed=False)[1][: len(self)].astype(
            np.int64
        )

    @property
    def notes(self) -> tuple[str, ...]:
        """Caveats on the reliability of these shots."""
        uncommitted, total = int(self.uncommitted.sum()), len(self.table)
        if uncommitted <= _MAX_UNCOMMITTED_FRACTION * total:
            return self.remarks
        last_state_count = int(self.counts[:, -1].sum())
        return (
            *self.remarks,
            f"{uncommitted:,} of {total:,} shots ({uncommitted / total:.0%}) entered no state. "
            "The fraction that ends in "
            f"{self.state_names[-1]} lies between {last_state_count / total:.2f} and "
            f"{(last_state_count + uncommitted) / total:.2f}. Continue them with "
            "CommittorCollector.continue_capped_shots to narrow this range.",
        )

    def featurize(self, features: FeaturesLike | None = None) -> CommittorData:
        """Compute features of the configurations.

        Parameters
        ----------
        features : Features, CVs or names of stored CVs, optional
            By default, they are chosen from the topology and the campaign's stored CVs.

        Returns
        -------
        CommittorData

        Examples
        --------
        >>> data = ocx.read_shots("tps.nc").featurize(["phi", "psi"])
        """
        features, choices = bind_features(features, self.frames, self.campaigns)
        x, has_paths = features.compute(self.frames), (self.table["source_path"] >= 0).any()
        data = CommittorData(
            x,
            self.counts,
            features.columns,
            find_blocks(x, self.blocks) if has_paths else None,
            state_names=self.state_names,
            features=features,
            uncommitted=self.uncommitted,
            pairs=self.pairs,
            state_samples=compute_state_samples(features, self.state_frames, self.state_labels),
            notes=(*self.notes, *choices),
        )
        return append_conditions(data, self.conditions)

    def with_state_order(self, state_names: Sequence[str]) -> Shots:
        """Reorder the states.

        Parameters
        ----------
        state_names : sequence of str
            A permutation of the current names. The last of two is B.

        Returns
        -------
        Shots

        Raises
        ------
        IncompatibleDataError
            If ``state_names`` names other states.
        """
        if sorted(state_names) != sorted(self.state_names):
            raise IncompatibleDataError(
                f"These shots ended in the states {list(self.state_names)}, not "
                f"{list(state_names)}. Pass the same states for every source."
            )
        order = [self.state_names.index(name) for name in state_names]
        outcome = self.table["outcome"].cat.reorder_categories([*_NON_STATE_OUTCOMES, *state_names])
        return replace(
            self,
            state_names=tuple(state_names),
            state_keys=tuple(self.state_keys[i] for i in order if self.state_keys),
            table=self.table.assign(outcome=outcome),
            state_labels=np.argsort(order)[self.state_labels],
        )

    def with_conditions(self, **values: float) -> Shots:
        """Label these shots with their conditions, which become features.

        Shots of different dynamics can be merged if their conditions differ.

        Parameters
        ----------
        **values : float
            The value of each condition, such as ``temperature=300`` or ``mutant=1``.

        Returns
        -------
        Shots

        Raises
        ------
        ValueError
            If there is no value, a value is not a finite number, or the shots have conditions.

        Examples
        --------
        >>> cold = ocx.read_shots("cold.shots").with_conditions(temperature=300)
        >>> hot = ocx.read_shots("hot.shots").with_conditions(temperature=350)
        >>> model = ocx.CommittorTrainer().fit([cold, hot])
        """
        names = tuple(sorted(values))
        row = tuple(strip_units(values[name]) for name in names)
        if not row or not all(isinstance(value, Real) and math.isfinite(value) for value in row):
            raise ValueError(f"Conditions must be finite numbers, like temperature=300: {values}.")
        if self.conditions:
            raise ValueError(
                f"These shots already have the conditions {self.conditions.names}. Pass all "
                "conditions in one call, before merging."
            )
        rows = np.tile(np.array(row, dtype=float), (len(self), 1))
        return replace(self, conditions=Conditions(names, rows, {row: self.dynamics}))

    def with_states(
        self, names: Sequence[str], keys: Sequence[str], probes: StateProbes | None = None
    ) -> Shots:
        """Rename and reorder the states, matching them by the fingerprints of their definitions.

        Parameters
        ----------
        names : sequence of str
            The new names, in the new order.
        keys : sequence of str
            The fingerprint of each state. Without fingerprints, states are matched by name.
        probes : dict, optional
            The values of the states' CVs, as in ``state_probes``.

        Returns
        -------
        Shots

        Raises
        ------
        IncompatibleDataError
            If the states are defined differently.
        """
        if not (keys and self.state_keys):
            return self.with_state_order(names)
        if cv := find_redefined_cv(probes or {}, self.state_probes):
            raise IncompatibleDataError(
                f"The states are defined differently: their CV {cv} is not the same function in "
                "all sources. Outcomes for different states cannot be pooled. Analyze the sources "
                "separately."
            )
        own_keys = translate_state_keys(self.state_keys, self.state_probes, probes or {})
        if sorted(keys) != sorted(own_keys):
            raise IncompatibleDataError(
                f"The states are defined differently: {_format_states(names, keys)} in one source, "
                f"and {_format_states(self.state_names, self.state_keys)} in another. Outcomes for "
                "different states cannot be pooled. Pass states= (--state) to label OPS files "
                "consistently, or analyze the sources separately."
            )
        if len(set(keys)) < len(keys):
            return self.with_state_order(names)
        renamed = tuple(names[list(keys).index(key)] for key in own_keys)
        outcome = self.table["outcome"].cat.rename_categories([*_NON_STATE_OUTCOMES, *renamed])
        table, probes = self.table.assign(outcome=outcome), {**(probes or {}), **self.state_probes}
        shots = replace(
            self, state_names=renamed, table=table, state_keys=own_keys, state_probes=probes
        )
        return shots.with_state_order(names)

    @classmethod
    def merge(cls, parts: Sequence[Shots]) -> Shots:
        """Pool shots that have the same states and the same dynamics.

        Equal configurations are merged, and a shot that several parts contain counts once.

        Parameters
        ----------
        parts : sequence of Shots
            The shots to pool. The result has the state names of the first.

        Returns
        -------
        Shots

        Raises
        ------
        IncompatibleDataError
            If the parts differ in their states or topologies, or in their dynamics without
            differing in their conditions.
        """
        first = parts[0]
        if len(parts) == 1:
            return first
        reference = next((part for part in parts if part.state_keys), first)
        keys = reference.with_state_order(first.state_names).state_keys
        probes, parts = dict(reference.state_probes), list(parts)
        for index, part in enumerate(parts):
            parts[index] = part.with_states(first.state_names, keys, probes)
            probes |= part.state_probes
        non_empty_parts = [part for part in parts if len(part)] or [first]
        conditions = concatenate_conditions([part.conditions for part in non_empty_parts])
        frames, rows, table, duplicate_count = merge_shot_tables(
            [(part.frames, part.table) for part in non_empty_parts],
            None if conditions is None else conditions.values,
        )
        dynamics = None if conditions else merge_dynamics([p.dynamics for p in non_empty_parts])
        conditions = conditions and replace(conditions, values=conditions.values[rows])
        state_frames, state_labels = merge_state_frames(
            [(part.state_frames, part.state_labels) for part in parts]
        )
        remarks = list(dict.fromkeys(remark for part in parts for remark in part.remarks))
        if duplicate_count:
            remarks.append(
                f"{duplicate_count:,} shots are in more than one source, and count once."
            )
        campaigns = tuple(campaign for part in parts for campaign in part.campaigns)
        return cls(
            frames,
            first.state_names,
            table,
            keys,
            campaigns,
            tuple(remarks),
            dynamics,
            probes,
            state_frames,
            state_labels,
            conditions,
        )

    def __add__(self, other: Shots) -> Shots:
        return self.merge([self, other])

    def __len__(self) -> int:
        return len(self.frames)

    def _get_display_parts(self) -> list[str]:
        totals = zip(self.counts.sum(axis=0), self.state_names, strict=True)
        outcomes = ", ".join(f"{total:,} to {name}" for total, name in totals)
        summary = (
            f"<Shots: {len(self.table):,} from {len(self):,} configurations; {outcomes}, "
            f"{self.uncommitted.sum():,} uncommitted>"
        )
        return [summary, *self.notes]


def _format_states(names: Sequence[str], keys: Sequence[str]) -> str:
    return " and ".join(f"{name} as {key}" for name, key in zip(names, keys, strict=True))


def _hash_text(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1
