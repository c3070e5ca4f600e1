"""The committor shots in an OPS file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, compress, pairwise

import numpy as np
import pandas as pd

from ops_committor_xai.cvs.volumes import StatesLike, get_state_names
from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.data.shots import FAILED, UNCOMMITTED, Shots, compute_path_id
from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.io.ops.lazy_reading import DistinctFrames
from ops_committor_xai.io.ops.modifiers import (
    are_redrawn,
    describe_unknown_modifier,
    get_velocity_temperature,
)
from ops_committor_xai.io.ops.moves import Move, Step, read_shooting_moves, read_steps
from ops_committor_xai.io.ops.opening import CampaignLike, open_ops
from ops_committor_xai.io.ops.records import Record
from ops_committor_xai.io.ops.shooting_segments import MoverInfo, classify_mover, split_trial
from ops_committor_xai.io.ops.simulations import Simulation, read_simulation
from ops_committor_xai.io.ops.state_frames import StateFrameSampler
from ops_committor_xai.io.ops.states import StateLabeler
from ops_committor_xai.io.ops.stored_cvs import OpsCampaignCVs
from ops_committor_xai.utils.exceptions import (
    IncompatibleDataError,
)
from ops_committor_xai.utils.progress import create_progress_bar

_STEPS_PER_BATCH = 1000
_MAX_VELOCITY_PAIRS = 20


@dataclass(frozen=True)
class ShotReading:
    """A file's shots, None if it has no committor data, and sentences on what was left out."""

    shots: Shots | None
    omissions: tuple[str, ...]
    campaign: OpsCampaignCVs


@dataclass(slots=True)
class _Shot:
    point: str
    trial: int
    step: int
    source_path: int
    direction: int
    outcome: int = UNCOMMITTED
    length: int = -1


def read_ops_shots(
    source: CampaignLike,
    states: StatesLike | None,
    trust: bool,
    randomizers: Collection[str],
    progress: bool,
) -> ShotReading:
    """Read the committor shots of one path or open storage."""
    with open_ops(source) as file:
        steps = read_steps(file)
        with (
            closing(_ShotReader(file, steps, states, trust, randomizers)) as reader,
            create_progress_bar(
                label=f"Reading {file.path.name}", show=progress, total=len(steps)
            ) as bar,
        ):
            for start in range(0, len(steps), _STEPS_PER_BATCH):
                reader.read(batch := steps[start : start + _STEPS_PER_BATCH])
                bar.update(len(batch))
            return reader.finish(source)


class _ShotReader:
    def __init__(
        self,
        file: OpsFile,
        steps: Sequence[Step],
        states: StatesLike | None,
        trust: bool,
        randomizers: Collection[str],
    ) -> None:
        self._file, self._n_steps, self._trust = file, len(steps), trust
        self._get_simulation = cache(lambda id: read_simulation(file, id))
        simulations = [
            self._get_simulation(id) for id in dict.fromkeys(s.simulation for s in steps)
        ]
        # Only a file with usable shots needs states.
        self._get_labeler = cache(lambda: StateLabeler(file, simulations, states, trust))
        self._has_same_states = cache(lambda run: self._get_labeler().matches_simulation(run))
        self._get_state_index = cache(lambda state: self._get_labeler().get_index(state))
        self._randomizers = randomizers
        self._movers: dict[tuple[str, str | None], MoverInfo | None] = {}
        self._shots: list[_Shot] = []
        self._state_frames = StateFrameSampler(file)
        self._exclusions: Counter[tuple[str, bool]] = Counter()
        self._first_steps: dict[tuple[Record | None, Record | None], int] = {}
        """The first step with each engine and modifier."""
        self._incomplete_count = self._overwritten_count = self._dependent_count = 0

    def close(self) -> None:
        if self._get_labeler.cache_info().currsize:
            self._get_labeler().close()

    def read(self, steps: Sequence[Step]) -> None:
        moves, incomplete_steps = read_shooting_moves(self._file, steps)
        self._incomplete_count += len(incomplete_steps)
        by_end: list[tuple[_Shot, list[str]]] = []
        by_scan: list[tuple[_Shot, list[str]]] = []
        is_labeled_by_end = cache(lambda id: self._is_labeled_by_end(self._get_simulation(id)))
        for move in self._remove_overwritten(moves):
            simulation = self._get_simulation(move.step.simulation)
            if (mover := self._classify_mover(move, moves)) is None:
                continue
            if mover.exclusion_reason:
                self._exclusions[mover.exclusion_reason, not simulation.randomizer] += 1
                continue
            self._first_steps.setdefault((mover.engine, mover.modifier), move.step.mccycle)
            is_by_end = is_labeled_by_end(move.step.simulation)
            self._state_frames.add_trial(move, stops_at_states=is_by_end)
            if "shot_outcomes" in move.details:
                self._add_recorded(move)
            else:
                self._add_stock_move(move, mover, by_end if is_by_end else by_scan)
        if by_end:
            ends = [frames[-1] for _, frames in by_end]
            labels = self._get_labeler().label_snapshots(ends, are_ends=True)
            for (shot, frames), label in zip(by_end, labels.tolist(), strict=True):
                if label != UNCOMMITTED:
                    shot.outcome = label
                else:
                    by_scan.append((shot, frames))
        if by_scan:
            labels, frame_indices = self._get_labeler().find_first_entries(
                [frames for _, frames in by_scan]
            )
            for (shot, _), label, frame_index in zip(by_scan, labels, frame_indices, strict=True):
                if label != UNCOMMITTED:
                    shot.outcome, shot.length = int(label), int(frame_index)

    def _remove_overwritten(self, moves: list[Move]) -> list[Move]:
        is_overwritten = self._file.find_overwritten_frames([move.point for move in moves])
        self._overwritten_count += int(is_overwritten.sum())
        return [*compress(moves, ~is_overwritten)]

    def _classify_mover(self, move: Move, batch: list[Move]) -> MoverInfo | None:
        if (key := (move.mover, move.step.simulation)) not in self._movers:
            file, simulation = self._file, self._get_simulation(move.step.simulation)
            mover = classify_mover(file, file.get_record(move.mover), simulation, self._randomizers)
            if mover and mover.engine is None:
                mover = replace(mover, engine=file.read_engine(move.trial[-1]))
            if mover and not self._is_modifier_verified(mover, move, batch):
                mover = replace(
                    mover, exclusion_reason=describe_unknown_modifier("RandomVelocities")
                )
            self._movers[key] = mover
        return self._movers[key]

    def _is_modifier_verified(self, mover: MoverInfo, move: Move, batch: list[Move]) -> bool:
        """Test the stored velocities of a modifier that is known only by its class's name."""
        modifier, file = mover.modifier, self._file
        is_ambiguous = modifier and modifier.cls == "RandomVelocities" and not modifier.module
        is_ours = move.details.keys() & {"shot_outcomes", "collector_shot"}
        if not is_ambiguous or is_ours or mover.exclusion_reason or file.has_external_frames:
            return True
        moves = [other for other in batch if other.mover == move.mover]
        if mover.two_way:
            starts = (m.details.get("modified_shooting_snapshot") for m in moves)
            pairs = [*zip((m.point for m in moves), map(file.parse_reference, starts), strict=True)]
        else:
            pairs = [*pairwise(m.point for m in moves)]
        complete_pairs = [(first, second) for first, second in pairs if second]
        return "RandomVelocities" in self._randomizers or are_redrawn(
            file, complete_pairs[:_MAX_VELOCITY_PAIRS], two_way=mover.two_way
        )

    def _is_labeled_by_end(self, simulation: Simulation) -> bool:
        return simulation.stops_at_states and self._has_same_states(simulation)

    def _create_shot(self, move: Move, direction: int, on_path: bool = True) -> _Shot:
        path = (
            self._file.parse_reference(move.details.get("initial_trajectory")) if on_path else None
        )
        source = compute_path_id(self._file.parse_uuid(path)) if path else -1
        trial = compute_path_id(self._file.parse_uuid(move.id))
        return _Shot(move.point, trial, move.step.mccycle, source, direction)

    def _add_stock_move(
        self, move: Move, mover: MoverInfo, unlabeled: list[tuple[_Shot, list[str]]]
    ) -> None:
        """Add a stock move's shots, and queue those whose outcome must be read off their frames."""
        simulation = self._get_simulation(move.step.simulation)
        stopped = move.details.get("stopping_reason")
        halves = split_trial(self._file, move, mover)
        run_halves = [half for half in halves if len(half.frames) > 1 or stopped]
        base = self._create_shot(move, 0, on_path=mover.two_way)
        if run_halves and (collected := move.details.get("collector_shot")):
            # The collector's shot file holds the same shot, under this trial and direction.
            trial, run_halves[0].direction = self._file.decode_json(collected)
            base.trial = int(trial)
        for half in run_halves:
            is_second_half = mover.two_way and half.direction == -mover.order
            if stopped and is_second_half:
                self._add_unstored(replace(base, direction=mover.order), simulation)
            if is_second_half and not mover.counts_second_half:
                self._dependent_count += 1
                continue
            shot = _Shot(
                *(base.point, base.trial, base.step, base.source_path, half.direction),
                outcome=FAILED if stopped == "nan" else UNCOMMITTED,
                length=len(half.frames) - 1,
            )
            self._shots.append(shot)
            if not (stopped and self._is_labeled_by_end(simulation)):
                unlabeled.append((shot, half.frames))

    def _add_unstored(self, first: _Shot, simulation: Simulation) -> None:
        """Add the first half that OPS drops from a trial whose second half runs too long.

        Where its outcome is unknown, it counts as uncommitted: omitting it would select shots by
        the length of their other half.
        """
        state = simulation.infer_first_outcome(first.direction)
        if state and self._has_same_states(simulation):
            first.outcome = self._get_state_index(state)
        self._shots.append(first)

    def _add_recorded(self, move: Move) -> None:
        """Add the shots of a guided step, which records its own outcomes."""
        simulation = self._get_simulation(move.step.simulation)
        if not self._has_same_states(simulation):
            raise IncompatibleDataError(
                f"The guided steps in {self._file.path} record their outcomes for its own states, "
                f"{list(get_state_names(simulation.states))}. Omit states=, or pass those."
            )
        names, outcomes, lengths = (
            self._file.decode_json(move.details[key])
            for key in ("shot_states", "shot_outcomes", "shot_lengths")
        )
        for direction, outcome, length in zip((1, -1), outcomes, lengths, strict=True):
            if outcome != "":
                shot = self._create_shot(move, direction)
                shot.length = length
                if outcome is not None:
                    shot.outcome = self._get_state_index(simulation.states[names.index(outcome)])
                elif move.details.get("stopping_reason") == "nan":
                    shot.outcome = FAILED
                self._shots.append(shot)

    def finish(self, source: CampaignLike) -> ShotReading:
        name = self._file.path.name
        omissions = [
            _describe_exclusion(name, *exclusion_reason, n)
            for exclusion_reason, n in self._exclusions.items()
        ]
        notes = []
        if self._incomplete_count:
            notes.append(
                f"{self._incomplete_count:,} of the {self._n_steps:,} steps in {name} are only "
                "partly written, as a kill, a full disk or a running simulation leaves them, and "
                "were skipped."
            )
        if self._overwritten_count:
            omissions.append(
                f"{self._overwritten_count:,} moves in {name} were skipped: the trajectory files "
                "with their shooting points were overwritten, as happens when a GROMACS engine is "
                "restarted. Restore the files from GROMACS's backups (#*.trr.1#) to use them."
            )
        if not self._shots:
            empty = f"{name} has {self._n_steps:,} steps, and none of them is a shooting move."
            reasons = (*omissions, *notes) or (empty,)
            return ShotReading(None, reasons, OpsCampaignCVs(source, self._trust))
        shots = self._shots
        if self._dependent_count:
            notes.append(
                f"Of {self._dependent_count:,} two-way shots in {name}, only first halves count: "
                "OPS runs their second half only after certain outcomes of the first."
            )
        if inside_count := sum(shot.length == 0 and shot.outcome >= 0 for shot in shots):
            notes.append(
                f"{inside_count:,} shots in {name} start inside a state, and count for it."
            )
        return self._build_reading(source, shots, omissions, notes)

    def _read_dynamics(self) -> Dynamics | None:
        """Describe the dynamics of the shots, and require that all have the same."""
        described = [
            (replace(dynamics, velocity_temperature=get_velocity_temperature(modifier)), step)
            for (engine, modifier), step in self._first_steps.items()
            if engine
            and (dynamics := Dynamics.from_stored_engine(self._file.resolve_references(engine)))
        ]
        for (first, first_step), (second, second_step) in combinations(described, 2):
            if difference := first.find_difference(second):
                raise IncompatibleDataError(
                    f"The runs in {self._file.path} that begin at steps {first_step} and "
                    f"{second_step} have different dynamics: {difference}. Their shots cannot be "
                    "pooled. Save the steps of each run to a file of its own, with OPS."
                )
        # A known temperature of the velocities makes comparisons with other files stricter.
        return max(
            (d for d, _ in described), key=lambda d: d.velocity_temperature or 0, default=None
        )

    def _build_reading(
        self, source: CampaignLike, shots: list[_Shot], omissions: list[str], notes: list[str]
    ) -> ShotReading:
        dynamics, states = self._read_dynamics(), self._get_labeler()
        # The collector stores a shot again when it continues it. The last version counts.
        shots = [*{(shot.trial, shot.direction): shot for shot in shots}.values()]
        points, state_frames = DistinctFrames(self._file), DistinctFrames(self._file)
        rows = points.add_snapshots([shot.point for shot in shots])
        state_ids, labels = self._state_frames.select_frames(states, shots[0].point)
        first_indices = np.unique(state_frames.add_snapshots(state_ids), return_index=True)[1]
        columns = {
            field: np.array([getattr(shot, field) for shot in shots], dtype=np.int64)
            for field in ("trial", "step", "source_path", "direction", "length", "outcome")
        }
        trials = pd.Series(columns["trial"])
        paired = trials.duplicated(keep=False).to_numpy()
        pair = np.where(paired, pd.factorize(trials)[0], -1)
        frames = points.get_frames()
        result = Shots.from_outcomes(
            frames,
            states.names,
            rows,
            state_keys=states.keys,
            state_probes=states.probe_cvs(frames[:1]),
            dynamics=dynamics,
            state_frames=state_frames.get_frames() if state_ids else None,
            state_labels=labels[first_indices],
            notes=notes,
            pair=pair,
            **columns,
        )
        campaign = OpsCampaignCVs(source, self._trust, points.ids_by_key, state_frames.ids_by_key)
        return ShotReading(result, tuple(omissions), campaign)


def _describe_exclusion(name: str, exclusion_reason: str, on_paths: bool, count: int) -> str:
    certainty = "may not be" if "unknown" in exclusion_reason else "are not"
    sentence = (
        f"{count:,} moves in {name} used {exclusion_reason}. Their outcomes {certainty} "
        "committor data, and are left out."
    )
    return (
        f"{sentence} Their paths are still good sources of shooting points."
        if on_paths
        else sentence
    )
