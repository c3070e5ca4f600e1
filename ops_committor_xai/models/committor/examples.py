"""Training examples with coordinates: shots, and a teacher's soft labels on any frames."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.source_types import Source
from ops_committor_xai.models.committor.fitting import FitResult, FitTask
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.splits import make_consecutive_blocks

# A soft label with an error of 0.1 near the barrier is as precise as this many shots.
_SHOTS_PER_SOFT_LABEL = 20.0
_TEST_SPLIT = 4, 1
_MAX_UNSHOT_BLOCKS = 100


@dataclass(frozen=True, eq=False)
class Examples:
    """Frames with real or fractional ``counts``, without the rows ``held_out`` of the shots."""

    frames: Frames
    counts: np.ndarray
    blocks: np.ndarray
    held_out: np.ndarray

    @classmethod
    def from_shots(cls, task: FitTask, shots: Shots, is_seen: np.ndarray) -> Examples:
        """Hold out a fifth of the blocks or, if a teacher has seen some rows, the other blocks."""
        blocks, rows = task.data.blocks, task.rows
        held_out = task.split_test_rows(_TEST_SPLIT)[1]
        if task.validate and is_seen.any():
            # The teacher passes on what it has learned, so its shots cannot test the student.
            new_rows = rows[~np.isin(blocks[rows], blocks[is_seen])]
            held_out = new_rows if len(np.unique(blocks[new_rows])) >= 3 else rows[:0]
        rows = np.setdiff1d(rows, held_out)
        block_indices = np.unique(blocks[rows], return_inverse=True)[1]
        return cls(shots.frames[rows], task.data.counts[rows], block_indices, held_out)

    def add_unshot_frames(self, sources: Sequence[Source], shots: Shots) -> Examples:
        """Add the frames that are neither shooting points nor on the path of a held-out shot."""
        table = shots.table
        held_out_paths = table["source_path"][table["configuration"].isin(self.held_out)]
        known_keys, parts = set(shots.frames.compute_fingerprints()), []
        for chunk in (chunk for source in sources for chunk in source.iter_frames()):
            path_ids = np.broadcast_to(chunk.path_ids, len(chunk.frames))
            is_used = (path_ids < 0) | ~np.isin(path_ids, held_out_paths)
            for row, key in enumerate(chunk.frames.compute_fingerprints()):
                is_used[row] &= key not in known_keys
                known_keys.add(key)
            parts.append(chunk.frames[is_used])
        frames = Frames.concatenate([self.frames, *parts])
        added_count = len(frames) - len(self.frames)
        blocks = len(self.blocks) + make_consecutive_blocks(added_count, _MAX_UNSHOT_BLOCKS)
        counts = np.pad(self.counts, ((0, added_count), (0, 0)))
        return replace(self, frames=frames, counts=counts, blocks=np.append(self.blocks, blocks))

    def add_soft_labels(self, p: np.ndarray) -> Examples:
        """Add a teacher's probabilities ``p`` of each state to the counts."""
        return replace(self, counts=self.counts + _SHOTS_PER_SOFT_LABEL * p)


def get_state_order(teacher: CommittorModel, state_names: Sequence[str]) -> list[int]:
    """Return the index in the teacher's states of each of ``state_names``."""
    if sorted(teacher.state_names) != sorted(state_names):
        raise IncompatibleDataError(
            f"teacher has the states {list(teacher.state_names)}, but the shots have "
            f"{list(state_names)}. Train both on the same states."
        )
    return [teacher.state_names.index(name) for name in state_names]


def fit_to_examples(
    task: FitTask, examples: Examples, run_task: Callable[[FitTask], FitResult]
) -> FitResult:
    """Fit the task's features to ``examples`` with ``run_task``, and predict the held-out rows."""
    data = task.data
    assert data.features is not None
    x = data.features.compute(examples.frames)
    labeled_data = CommittorData(
        x, examples.counts, data.columns, examples.blocks, state_names=data.state_names, pairs=False
    )
    fit = run_task(replace(task, data=labeled_data, rows=np.arange(len(x)), validate=False))
    outputs = task.predict(fit.scaler, fit.network, examples.held_out)
    return replace(fit, held_out=examples.held_out, outputs=outputs)
