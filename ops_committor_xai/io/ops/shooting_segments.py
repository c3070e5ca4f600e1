"""The segments of a shooting move's trial that are committor shots."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.io.ops.modifiers import find_exclusion_reason
from ops_committor_xai.io.ops.moves import Move
from ops_committor_xai.io.ops.records import Record
from ops_committor_xai.io.ops.simulations import Simulation

_ONE_WAY = "one-way shooting, which inherits its velocities"


@dataclass(frozen=True)
class MoverInfo:
    """What a mover does within one simulation.

    Attributes
    ----------
    order : int
        The direction of its first or only half: +1, -1, or 0 where its class does not tell.
    exclusion_reason : str or None
        Why its outcomes are not committor data.
    modifier, engine : Record or None
        What draws its velocities, and what runs its dynamics.
    counts_second_half : bool
        Whether the second half of a two-way shot is committor data too.
    """

    two_way: bool
    order: int
    exclusion_reason: str | None
    modifier: Record | None = None
    engine: Record | None = None
    counts_second_half: bool = False


@dataclass(slots=True)
class Segment:
    """One shot, as the snapshots from its start onward."""

    direction: int
    frames: list[str]


def classify_mover(
    file: OpsFile, mover: Record | None, simulation: Simulation, randomizers: Collection[str]
) -> MoverInfo | None:
    """Classify a mover. None is for one that only extends paths, as in a minus move."""
    cls, fields = (mover.cls, mover.fields) if mover else ("", {})
    order = ("Forward" in cls) - ("Backward" in cls)
    engine = file.resolve_record(fields.get("engine"))
    if engine is None and simulation.record:
        engine = file.resolve_record(simulation.record.fields.get("engine"))
    if simulation.randomizer:
        reason = find_exclusion_reason(file, simulation.randomizer, engine, randomizers)
        return MoverInfo(False, order, reason, simulation.randomizer, engine)
    if "Extend" in cls:
        return None
    if mover is None or "TwoWay" not in cls:
        return MoverInfo(False, order, _ONE_WAY)
    modifier = file.resolve_record(fields.get("modifier"))
    reason = find_exclusion_reason(file, modifier, engine, randomizers)
    is_unbiased = simulation.is_second_half_unbiased(
        order, is_even_mix=_is_in_even_mix(file, mover)
    )
    return MoverInfo(True, order, reason, modifier, engine, is_unbiased)


def split_trial(file: OpsFile, move: Move, mover: MoverInfo) -> list[Segment]:
    """Split a trial into its halves. A skipped half consists of its first frame."""
    trial = move.trial
    if "stopping_reason" in move.details:
        # An overlong or failed trial is only the half that stopped it, as the engine made it.
        return [Segment(_infer_direction(file, move) if mover.two_way else mover.order, trial)]
    if not mover.two_way:
        return [Segment(1, trial) if trial[0] == move.point else Segment(-1, trial[::-1])]
    start = trial.index(
        file.parse_reference(move.details.get("modified_shooting_snapshot")) or move.point
    )
    return [Segment(1, trial[start:]), Segment(-1, trial[start::-1])]


def _infer_direction(file: OpsFile, move: Move) -> int:
    """Infer the direction: a new snapshot has an even UUID, and its reverse the next one."""
    start, point = file.parse_uuid(move.trial[0]), file.parse_uuid(move.point)
    backward = start != point if start >> 1 == point >> 1 else start & 1
    return -1 if backward else 1


def _is_in_even_mix(file: OpsFile, mover: Record) -> bool:
    """Return whether the mover is part of OPS's own mix of forward-first and backward-first."""
    return any(
        mover in map(file.resolve_record, parent.fields["movers"])
        for parent in file.get_records("mover")
        if parent.cls == "TwoWayShootingMover"
    )
