"""Aimless shooting: finding configurations near the barrier while shooting from them."""

from __future__ import annotations

import time
from collections import defaultdict

import numpy as np

from ops_committor_xai.data.shots import compute_path_id
from ops_committor_xai.sampling.collector.progress import ShotProgress
from ops_committor_xai.sampling.collector.session import Session
from ops_committor_xai.sampling.collector.tasks import Frame, TaskResult, stack_frames
from ops_committor_xai.utils.progress import emit_warning

_ROUNDS_PER_BLOCK = 25


def shoot_aimlessly(
    session: Session, starts: np.ndarray, n_shots: int, offset: int, progress_bar: ShotProgress
) -> None:
    """Advance one chain per start, in lockstep, until the file has ``n_shots``.

    A chain's state is its last point that produced a transition path, and that path's frames at
    ±``offset``. Each round shoots a pair from one of the three, chosen at random.
    """
    store = session.store
    session.resume_batch(progress_bar.update)
    chains = store.metadata.get("chains") or [[start] for start in np.unique(starts).tolist()]
    n_rounds = store.metadata.get("rounds", 0)
    while (n_pairs := min((n_shots - len(store.shots) + 1) // 2, len(chains))) > 0:
        if time.monotonic() >= session.deadline:
            return
        rng = np.random.default_rng([store.header["entropy"], len(store.shots)])
        points = np.array([chain[rng.integers(len(chain))] for chain in chains[:n_pairs]])
        halves = _shoot_pairs(session, points, offset, progress_bar)
        for index, point in enumerate(points.tolist()):
            outcomes = {int(shot["outcome"]) for shot, _ in halves[point]}
            if len(outcomes) == 2 and min(outcomes) >= 0:
                neighbors = [
                    frames[offset] for shot, frames in halves[point] if shot["length"] > offset
                ]
                block = (store.header["entropy"], index, n_rounds // _ROUNDS_PER_BLOCK)
                chains[index] = [
                    point,
                    *_register_frames(session, neighbors, compute_path_id(hash(block))),
                ]
        n_rounds += 1
        session.recorder.store_metadata(chains=chains, rounds=n_rounds)
        progress_bar.set_status(f"{len(store.source_paths):,} configurations")
    if all(len(chain) == 1 for chain in chains):
        emit_warning(
            "No chain has moved, since no pair of shots gave a long enough transition path. Start "
            "from frames nearer the barrier, or use a smaller offset."
        )


def _shoot_pairs(
    session: Session, points: np.ndarray, offset: int, progress_bar: ShotProgress
) -> dict[int, list[tuple[np.void, list[Frame]]]]:
    """Shoot a pair from each point, and return the shots with their first frames."""
    halves = defaultdict(list)

    def collect_result(result: TaskResult) -> None:
        progress_bar.update(result)
        for shot, frames in zip(result.shots, result.trajectories, strict=True):
            halves[int(shot["configuration"])].append((shot, frames))

    totals = session.recorder.count_completed_shots()[points] + 2
    session.run_batch(
        points,
        totals,
        np.ones(len(points), dtype=bool),
        collect_result,
        n_returned_frames=offset + 1,
    )
    return halves


def _register_frames(session: Session, frames: list[Frame], block: int) -> list[int]:
    if not frames:
        return []
    new_frames, _ = stack_frames(frames)
    return session.recorder.register_frames(new_frames, np.full(len(frames), block)).tolist()
