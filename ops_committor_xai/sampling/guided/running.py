"""Running a sampler into a new OPS file that stays valid after a signal or on a full disk."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import openpathsampling as paths
from openpathsampling.beta.hooks import PathSamplingOutputHook, StorageHook
from openpathsampling.engines.delayedinterrupt import DelayedInterrupt
from openpathsampling.high_level.network import GeneralizedTPSNetwork
from openpathsampling.netcdfplus import WeakLRUCache

from ops_committor_xai.io.campaign_setup import Setup
from ops_committor_xai.utils.full_disk import require_free_space
from ops_committor_xai.utils.progress import create_progress_bar
from ops_committor_xai.utils.seeding import seed_ops

_MAX_CACHED_ATOMS = 2_000_000
# netCDF allocates coordinates and velocities 256 frames at a time, and strings by the megabyte.
_FRAMES_PER_ALLOCATION = 256
_BYTES_PER_ATOM = 24
_RESERVED_BYTES = 16 << 20


@contextmanager
def create_storage(path: Path, setup: Setup) -> Iterator[paths.Storage]:
    """Create a stock storage in the suffix's format."""
    assert setup.active is not None and setup.network is not None
    template = setup.active.samples[0].trajectory[0]
    if path.suffix.lower() == ".nc":
        storage = paths.Storage(str(path), "w", template=template)
        _limit_caches(storage, len(template.xyz))
    else:
        from openpathsampling.experimental.simstore import dict_serialization_helpers as helpers
        from openpathsampling.experimental.storage import Storage

        # Saving needs only this part of SimStore's monkey patch, which would change OPS globally.
        to_dict = helpers.tuple_keys_to_dict(GeneralizedTPSNetwork.to_dict, "transitions")
        setup.network.to_dict = partial(to_dict, setup.network)
        storage = Storage(str(path), "w")
    try:
        yield storage
    except BaseException:
        with suppress(Exception):  # After a failed write, closing fails too.
            storage.close()
        raise
    storage.close()


def run_steps(sampler: paths.PathSampling, n_steps: int, *, seed: int, progress: bool) -> None:
    """Run with a progress bar instead of OPS's output, and defer signals while saving."""
    for name, methods in sampler.hooks.items():
        save = _save_step if name == "after_step" else _call_uninterrupted
        sampler.hooks[name] = [
            partial(save, method) if isinstance(method.__self__, StorageHook) else method
            for method in methods
            if not isinstance(method.__self__, PathSamplingOutputHook)
        ]
    # A batch system ends a job with SIGTERM, which then acts as Ctrl-C does.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            create_progress_bar(label="Guided shooting", show=progress, total=n_steps) as bar,
            seed_ops(seed),
        ):
            sampler.attach_hook(lambda **_: bar.update(), hook_for="after_step")
            sampler.run(n_steps)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def defer_signals() -> Iterator[None]:
    """Delay Ctrl-C and SIGTERM until the end of the block."""
    # One DelayedInterrupt would mix up two signals.
    with DelayedInterrupt(signal.SIGINT), DelayedInterrupt(signal.SIGTERM):
        yield


def _call_uninterrupted(method: Callable[..., object], **arguments: Any) -> object:
    with defer_signals():
        return method(**arguments)


def _save_step(method: Callable[..., object], **arguments: Any) -> None:
    storage, step = arguments["sim"].storage, arguments["results"]
    trials = step.change.trials
    if isinstance(storage, paths.Storage) and len(storage.steps):
        # A failed write to HDF5 also destroys earlier steps. SQLite would roll it back.
        frame_count = _FRAMES_PER_ALLOCATION + sum(len(trial.trajectory) for trial in trials)
        size = frame_count * len(trials[0].trajectory[-1].xyz) * _BYTES_PER_ATOM
        require_free_space(storage.filename, size + _RESERVED_BYTES)
    _call_uninterrupted(method, **arguments)
    if not isinstance(storage, paths.Storage):
        # SimStore's cache and each sample's ancestors would keep every path in memory.
        storage.cache.clear()
        for trial in trials:
            trial.parent = None


def _limit_caches(storage: paths.Storage, atom_count: int) -> None:
    """Bound OPS's caches, which by default keep 10,000 snapshots of any size in memory."""
    limit = max(_MAX_CACHED_ATOMS // atom_count, 10)
    for store in storage.objects.values():
        if isinstance(store.cache, WeakLRUCache) and store.cache.size_limit > limit:
            store.set_caching(WeakLRUCache(limit))
