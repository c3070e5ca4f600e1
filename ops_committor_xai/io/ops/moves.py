"""Monte Carlo steps, and the shooting moves and trajectories in them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.io.ops.records import Record

_MAX_MOVE_DEPTH = 100


class Step(NamedTuple):
    """A Monte Carlo step. All fields but its number, ``mccycle``, are ids."""

    change: str
    active: str
    simulation: str | None
    mccycle: int
    id: str


class Move(NamedTuple):
    """A move that ran dynamics from the snapshot ``point``, and the snapshots of its trial."""

    id: str
    step: Step
    mover: str
    details: dict[str, Any]
    point: str
    trial: list[str]
    trajectory: str


def read_steps(file: OpsFile) -> list[Step]:
    """Read all steps, including those that are only partly written."""
    rows = file.read_rows("steps", Step._fields[:-1])
    return [Step._make((*row, id)) for id, row in rows.items()]


def iter_active_trajectories(file: OpsFile, steps: Sequence[Step]) -> Iterator[tuple[Step, str]]:
    """Yield each step with the id of each trajectory that is current after it."""
    sample_sets = file.read_rows("samplesets", ["samples"], [step.active or "" for step in steps])
    members = {id: file.parse_references(field) for id, (field,) in sample_sets.items()}
    sample_ids = [*{id for ids in members.values() for id in ids}]
    samples = file.read_rows("samples", ["trajectory"], sample_ids)
    for step in steps:
        yield from ((step, samples[id][0]) for id in members.get(step.active, ()) if id in samples)


def read_shooting_moves(file: OpsFile, steps: Sequence[Step]) -> tuple[list[Move], set[Step]]:
    """Read the shooting moves of these steps, and find the incompletely written steps."""
    incomplete_steps: set[Step] = set()
    leaves = _find_leaf_changes(file, steps, incomplete_steps)
    changes = file.read_rows("changes", ["mover", "details", "samples", "cls"], [*leaves])
    sampled = {}
    for id, (mover, _, field, cls) in changes.items():
        if sample_ids := file.parse_references(field):
            sampled[id] = sample_ids[0]
        elif not _may_lack_samples(cls, file.get_record(mover)):
            incomplete_steps.add(leaves[id])
    details = file.read_rows("details", ["json"], [changes[id][1] or "" for id in sampled])
    samples = file.read_rows("samples", ["trajectory"], [*sampled.values()])
    trials = file.read_rows("trajectories", ["snapshots"], [path for (path,) in samples.values()])

    moves = []
    for id, sample in sampled.items():
        mover, details_id, *_ = changes[id]
        if not _is_set(details_id):
            continue
        try:
            (text,) = details[details_id]
            if not text or (_is_set(mover) and file.get_record(mover) is None):
                incomplete_steps.add(leaves[id])
            if "shooting_snapshot" in text or "collector_shot" in text:
                entries = file.parse_details(text)
                point = file.parse_reference(entries.get("shooting_snapshot"))
                (trajectory,) = samples[sample]
                if not (trial := file.parse_references(trials[trajectory][0])):
                    raise KeyError(trajectory)
                if "collector_shot" in entries:
                    point = trial[0]  # Unfinished shots omit it, for stock OPS.
                if point:
                    moves.append(Move(id, leaves[id], mover, entries, point, trial, trajectory))
        except (KeyError, json.JSONDecodeError):
            incomplete_steps.add(leaves[id])

    # SimStore writes whole tables one after another, so three frames prove that all exist.
    tables = file.find_snapshot_tables(
        [id for m in moves for id in (m.point, m.trial[0], m.trial[-1])]
    )
    incomplete_steps.update(moves[i // 3].step for i, table in enumerate(tables) if table is None)
    step_indices = {step: i for i, step in enumerate(steps)}
    complete_moves = [move for move in moves if move.step not in incomplete_steps]
    return sorted(complete_moves, key=lambda move: step_indices[move.step]), incomplete_steps


def _may_lack_samples(cls: str, mover: Record | None) -> bool:
    """Return whether a change without subchanges and samples is complete."""
    runs_dynamics = mover is not None and "engine" in mover.fields
    return cls == "EmptyMoveChange" or ("SampleMoveChange" in cls and not runs_dynamics)


def _is_set(id: str | None) -> bool:
    """SimStore writes no object as NULL, and netCDF as dashes."""
    return id is not None and not id.startswith("-")


def _find_leaf_changes(
    file: OpsFile, steps: Sequence[Step], incomplete_steps: set[Step]
) -> dict[str, Step]:
    """Find the changes that have no subchanges, each with its step."""
    leaves = {}
    # netCDF reads a string that was not written as empty.
    incomplete_steps.update(step for step in steps if "" in (step.change, step.simulation))
    level = {s.change: s for s in steps if _is_set(s.change) and s not in incomplete_steps}
    for _ in range(_MAX_MOVE_DEPTH):
        if not level:
            break
        changes = file.read_rows("changes", ["subchanges"], [*level])
        next_level = {}
        for id, step in level.items():
            if id not in changes:
                incomplete_steps.add(step)
            elif subchanges := file.parse_references(changes[id][0]):
                for subchange in subchanges:
                    next_level[subchange] = step
            else:
                leaves[id] = step
        level = next_level
    return leaves
