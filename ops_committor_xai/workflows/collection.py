"""The pipeline of ``committor-xai collect``: shots with the engine and states of a campaign."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal

from ops_committor_xai.data.campaign_features import bind_features
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.frames.frames import as_frames
from ops_committor_xai.io.campaign_setup import load_setup
from ops_committor_xai.io.ops.stored_cvs import OpsCampaignCVs
from ops_committor_xai.sampling.collector.active_learning import LearningResult
from ops_committor_xai.sampling.collector.collector import CommittorCollector
from ops_committor_xai.sampling.collector.starting_points import starting_points
from ops_committor_xai.utils.atomic_files import require_writable
from ops_committor_xai.utils.extras import import_optional
from ops_committor_xai.workflows.state_options import StateOptions

type CollectionMode = Literal["run", "learn", "aimless"]
"""The method of `CommittorCollector` that is called."""

_DEFAULT_FRAME_COUNTS = {"run": 500, "learn": 2000, "aimless": 16}
_DEFAULT_SHOTS_PER_FRAME = 4


def open_executor(workers: int | None, scheduler: str | None) -> AbstractContextManager[Any]:
    """Connect to the Dask scheduler at the address ``scheduler``, or else use local ``workers``."""
    if scheduler:
        return import_optional("distributed", extra="cluster").Client(scheduler)
    return nullcontext(workers)


def collect_shots(
    campaign: Path,
    shot_file: Path,
    mode: CollectionMode,
    state_options: StateOptions,
    *,
    n_frames: int | None = None,
    sources: Sequence[Path] = (),
    top: Path | None = None,
    window: tuple[str, float, float] | None = None,
    n_shots: int | None = None,
    hours: float | None = None,
    target_error: float | None = None,
    pairs: bool | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    seed: int | None = None,
    progress: bool = True,
    **collector_options: Any,
) -> Shots | LearningResult:
    """Select starting frames and shoot from them, resuming ``shot_file`` if it exists.

    The frames come from ``sources``, or else from ``campaign``. ``window`` names a CV stored in
    ``campaign``. ``n_shots`` is per frame in mode ``"run"``, and otherwise the total budget.
    ``scheduler`` is the address of a Dask scheduler, which replaces the local ``workers``.
    """
    require_writable(shot_file, in_place=True)
    states, trust = state_options.load_states([campaign]), state_options.trust
    setup = load_setup(campaign, states, trust, sampling=False)
    cv_window = None
    if window:
        cv, _ = bind_features([window[0]], as_frames([]), [OpsCampaignCVs(campaign, trust)])
        cv_window = (cv, window[1], window[2])
    frames = starting_points(
        list(sources or [campaign]),
        n_frames or _DEFAULT_FRAME_COUNTS[mode],
        window=cv_window,
        top=top or getattr(getattr(setup.engine, "topology", None), "mdtraj", None),
        states=states,
        trust=trust,
        seed=seed or 0,
        progress=progress,
    )
    volumes = [v.named(name) for v, name in zip(setup.states, setup.state_names, strict=True)]
    pair_options = {} if pairs is None else {"pairs": pairs}
    with open_executor(workers, scheduler) as executor:
        collector_options |= {"seed": seed, "progress": progress}
        collector = CommittorCollector(
            setup.engine, volumes, shot_file, executor, **collector_options
        )
        if mode == "aimless":
            assert n_shots is not None
            return collector.aimless(frames, n_shots)
        if mode == "run":
            return collector.run(frames, n_shots or _DEFAULT_SHOTS_PER_FRAME, **pair_options)
        return collector.learn(
            frames, shots=n_shots, hours=hours, target_error=target_error, **pair_options
        )
