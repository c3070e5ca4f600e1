"""Sampling the windows of an open umbrella file on workers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import openmm

from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.umbrella_file import UmbrellaStore
from ops_committor_xai.sampling.umbrella.scheduler import SegmentScheduler
from ops_committor_xai.utils.executors import Workers
from ops_committor_xai.utils.progress import create_progress_bar


@dataclass(frozen=True)
class WindowRun:
    """An open file and its workers, with the candidate starting frames and their coordinates."""

    store: UmbrellaStore
    workers: Workers
    frames: Frames
    values: np.ndarray
    n_equilibration: int
    samples_per_exchange: int | None
    progress: bool
    starts_from_windows: bool = False
    """Whether the current configurations of other windows are candidates too."""

    def sample(self, indices: Sequence[int], n_samples: int | Sequence[int] | np.ndarray) -> None:
        """Run the windows with the given ``indices`` until they have ``n_samples`` samples."""
        totals = dict(
            zip(indices, np.broadcast_to(n_samples, len(indices)).astype(int).tolist(), strict=True)
        )
        starts = {
            index: self._select_start(index) for index in indices if not self.store.counts[index]
        }
        scheduler = SegmentScheduler(
            self.store, totals, starts, self.n_equilibration, self.samples_per_exchange
        )
        if not (total := scheduler.count_pending_samples()):
            return
        with create_progress_bar(label="Umbrella windows", show=self.progress, total=total) as bar:
            try:
                for segment, record in self.workers.run(scheduler.create_next_segment):
                    scheduler.record_segment(segment, record)
                    bar.update(segment.n_samples)
            except openmm.OpenMMException as error:
                raise ValueError(
                    f"A window's dynamics failed: {error} Finished segments are kept. Lower "
                    "the stiffness (n_windows or max_windows of run_adaptive) or the time step, or "
                    "start from nearer frames."
                ) from error

    def _select_start(self, index: int) -> Frames:
        """Select the candidate with the lowest bias energy in the window ``index``."""
        store = self.store
        others: list[int] = (
            np.flatnonzero(store.counts).tolist() if self.starts_from_windows else []
        )
        values = np.vstack([self.values, *map(store.get_state_values, others)])
        row = store.get_windows(np.array([index])).compute_bias_energies(values).argmin()
        if row < len(self.frames):
            return self.frames[row]
        positions, _, box = store.read_state(others[row - len(self.frames)])
        return Frames(positions[None], box[None])
