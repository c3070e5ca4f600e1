"""The order in which the segments of umbrella windows run, and the exchanges between them."""

from __future__ import annotations

from collections import deque

import numpy as np

from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.umbrella_file import UmbrellaStore
from ops_committor_xai.sampling.umbrella.exchange import draw_permutation
from ops_committor_xai.sampling.umbrella.segments import Segment
from ops_committor_xai.utils.units import BOLTZMANN

_ATOMS_PER_SEGMENT = 40_000
_MIN_SAMPLES_PER_SEGMENT = 10


class SegmentScheduler:
    """Schedules segments round-robin, so that an interrupted run samples all windows evenly.

    ``totals`` and ``starts`` map a window's index in ``store`` to its final number of samples and
    to its starting frame. With ``samples_per_exchange``, windows run in rounds, and exchange
    configurations after each.
    """

    def __init__(
        self,
        store: UmbrellaStore,
        totals: dict[int, int],
        starts: dict[int, Frames],
        n_equilibration: int,
        samples_per_exchange: int | None,
    ) -> None:
        self.store, self.totals, self.starts = store, totals, starts
        self.n_equilibration, self.samples_per_exchange = n_equilibration, samples_per_exchange
        self._queue: deque[int] = deque()
        self._round: list[int] = []
        self._running_count = 0

    def count_pending_samples(self) -> int:
        return sum(map(self._count_pending, self.totals))

    def create_next_segment(self) -> Segment | None:
        if not self._queue and not self._running_count:
            self._start_round()
        if not self._queue:
            return None
        window, store = self._queue.popleft(), self.store
        self._running_count += 1
        if store.counts[window]:
            positions, velocities, box = store.read_state(window)
        else:
            start = self.starts[window]
            positions, velocities, box = start.xyz[0], None, start.get_box_or_zeros()[0]
        max_samples = self.samples_per_exchange or max(
            _ATOMS_PER_SEGMENT // len(positions), _MIN_SAMPLES_PER_SEGMENT
        )
        rng = np.random.default_rng([store.header["entropy"], window, len(store.segments[window])])
        center, stiffness = np.array(store.biases[window])
        return Segment(
            window,
            center,
            stiffness,
            positions,
            velocities,
            box,
            self.n_equilibration,
            min(self._count_pending(window), max_samples),
            int(rng.integers(1, 2**31)),
        )

    def record_segment(self, segment: Segment, record: bytes) -> None:
        self.store.append(b"SEGM", record)
        self._running_count -= 1
        if self.samples_per_exchange is None:
            if self._count_pending(segment.window):
                self._queue.append(segment.window)
        elif not self._queue and not self._running_count:
            self._exchange_replicas()

    def _start_round(self) -> None:
        counts = self.store.counts
        pending = sorted(filter(self._count_pending, self.totals), key=counts.__getitem__)
        if pending and self.samples_per_exchange:  # New and interrupted windows catch up first.
            limit = counts[pending[0]] + self.samples_per_exchange
            pending = [window for window in pending if counts[window] < limit]
        self._round = pending
        self._queue.extend(pending)

    def _exchange_replicas(self) -> None:
        # After an interruption, a round includes the windows that had already finished it.
        store, counts = self.store, {self.store.counts[window] for window in self._round}
        indices = np.array([window for window in self.totals if store.counts[window] in counts])
        sources = draw_permutation(
            store.get_windows(indices),
            np.array([store.get_state_values(window) for window in indices]),
            BOLTZMANN * store.header["temperature"],
            np.random.default_rng([store.header["entropy"], 2**32 - 1, sum(store.counts)]),
        )
        store.append_exchange(indices, indices[sources])

    def _count_pending(self, window: int) -> int:
        return max(self.totals[window] - self.store.counts[window], 0)
