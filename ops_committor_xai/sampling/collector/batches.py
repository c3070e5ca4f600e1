"""Batches of shots that supply what a model and its grade still lack."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np
import pandas as pd

from ops_committor_xai.data.path_frames import PathFrames
from ops_committor_xai.data.shots import UNCOMMITTED, Shots
from ops_committor_xai.frames.frames import Frames, iter_chunks
from ops_committor_xai.io.source_types import Source
from ops_committor_xai.models.committor import histogram
from ops_committor_xai.models.committor.metrics import is_near_barrier
from ops_committor_xai.models.committor.validation import Validation
from ops_committor_xai.sampling.collector.aimless import shoot_aimlessly
from ops_committor_xai.sampling.collector.collector import CommittorCollector
from ops_committor_xai.sampling.collector.completion import Completion
from ops_committor_xai.sampling.collector.frame_checks import prepare_starting_frames
from ops_committor_xai.sampling.collector.locator import StateLocator
from ops_committor_xai.sampling.collector.progress import ShotProgress
from ops_committor_xai.sampling.collector.session import Session
from ops_committor_xai.sampling.collector.starting_points import starting_points
from ops_committor_xai.sampling.collector.tasks import ShootingConfig
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.progress import CommittorWarning

_MIN_BATCH_SIZE = 600
_BATCH_GROWTH = 0.5
_MAX_REPEAT_FRACTION = 0.65
_HISTOGRAM_CONFIGURATIONS = 3 * histogram.MIN_CONFIGURATIONS
# Further frames of one path add little that is independent.
_FRAMES_PER_PATH, _MIN_FRAME_LIMIT = 10, 100
_CANDIDATE_COUNT_WITHOUT_PATHS = 5000
# With fewer independent blocks, new configurations are generated instead of drawn.
_MIN_BLOCK_COUNT = 20
_MIN_CHAIN_COUNT = 16
_OFFSETS_PER_SHOT = 8


class BatchCollector(CommittorCollector):
    """A collector that keeps its file and workers open while the caller trains between batches."""

    @contextmanager
    def open_batches(self, campaign: Source, seed: int) -> Iterator[BatchRunner]:
        """Lock the shot file, and yield the runner of batches from the frames of ``campaign``."""
        supply = _FrameSupply(campaign, self.config, seed)
        with self._open_session(supply.draw_frames(1)[0]) as session:
            yield BatchRunner(session, supply, self._create_completion(session, None, None))


class BatchRunner:
    """Runs batches, each half as large as all earlier ones together.

    A batch has pairs of shots from new configurations, which train the model, and independent
    shots from configurations near the barrier, which measure its error.
    """

    def __init__(self, session: Session, supply: _FrameSupply, completion: Completion) -> None:
        self.session, self._supply, self._completion = session, supply, completion

    def read_shots(self) -> Shots | None:
        """Return the shots in the file, if there are any."""
        return self.session.store.to_shots() if len(self.session.store.shots) else None

    def run_batch(
        self, shots: Shots | None, validation: Validation | None, deadline: float
    ) -> None:
        """Run one batch until ``deadline``.

        ``shots`` are those of all sources, or None if no model could be fitted to them.
        ``validation`` is that model's.
        """
        session = self.session
        session.deadline, initial_count = deadline, len(session.store.shots)
        size = max(int(_BATCH_GROWTH * initial_count), _MIN_BATCH_SIZE)
        with closing(ShotProgress(size, self._completion.show_progress, deadline)) as progress_bar:
            # A pair that a kill or a deadline interrupted is completed first.
            session.resume_batch(progress_bar.update)
            if shots is not None and validation is not None and validation.has_signal:
                rows = select_repeated_rows(validation, int(_MAX_REPEAT_FRACTION * size))
                progress_bar.set_status("near the barrier")
                self._repeat_shots(shots, rows, progress_bar)
            progress_bar.set_status("new frames")
            is_correlated = shots is not None and (
                validation is None or validation.blocks.max() < _MIN_BLOCK_COUNT
            )
            remaining_count = initial_count + size - len(session.store.shots)
            # Aimless shooting starts from configurations that are in the file already.
            if remaining_count > 1 and not (is_correlated and initial_count):
                self._shoot_new_frames(remaining_count // 2, progress_bar)
            if (remaining_count := initial_count + size - len(session.store.shots)) > size // 10:
                self._generate_frames(remaining_count, progress_bar)
        self._completion.run()

    def _repeat_shots(self, shots: Shots, rows: np.ndarray, progress_bar: ShotProgress) -> None:
        if not len(rows):
            return
        config, store = self.session.config, self.session.store
        source_paths = shots.table.groupby("configuration")["source_path"].max().to_numpy()[rows]
        frames = PathFrames(shots.frames[rows], source_paths)
        configurations = np.unique(
            self.session.register_frames(
                *prepare_starting_frames(frames, config.engine, config.dynamics)
            )
        )
        paired = store.shots["configuration"][store.shots["direction"] != 0]
        totals = np.bincount(paired, minlength=len(store.source_paths))[configurations]
        totals += histogram.MIN_SHOTS
        self._shoot(configurations, totals, False, progress_bar)

    def _shoot_new_frames(self, frame_count: int, progress_bar: ShotProgress) -> None:
        session = self.session
        used_count = session.store.metadata.get("campaign_frames", 0)
        if used_count >= self._supply.limit or time.monotonic() >= session.deadline:
            return
        count = min(used_count + frame_count, self._supply.limit)
        configurations = np.unique(session.register_frames(*self._supply.draw_frames(count)))
        self._shoot(configurations, np.full(len(configurations), 2), True, progress_bar)
        session.recorder.store_metadata(campaign_frames=count)

    def _shoot(
        self, configurations: np.ndarray, totals: np.ndarray, pairs: bool, bar: ShotProgress
    ) -> None:
        # After the deadline, a new plan would replace the one that is still incomplete.
        if time.monotonic() < self.session.deadline:
            self.session.run_batch(configurations, totals, np.full(len(totals), pairs), bar.update)

    def _generate_frames(self, shot_count: int, progress_bar: ShotProgress) -> None:
        """Create new configurations by aimless shooting, where the campaign's do not suffice."""
        session, store = self.session, self.session.store
        if time.monotonic() >= session.deadline or not len(store.shots):
            return
        target_count, configurations = len(store.shots) + shot_count, store.shots["configuration"]
        configurations, counts = np.unique(configurations), store.to_shots().counts
        minority_counts = counts.sum(axis=1) - counts.max(axis=1)
        if not minority_counts.any():
            # No configuration is known to lie on the barrier, so all are shot from again.
            totals = session.recorder.count_completed_shots()[configurations]
            totals += 2 * max(shot_count // (2 * len(totals)), 1)
            self._shoot(configurations, totals, True, progress_bar)
            return
        chains = [chain for chain in store.metadata.get("chains", ()) if len(chain) > 1]
        order = np.argsort(-minority_counts / (counts.sum(axis=1) + 2), kind="stable")
        starts = configurations[order[: np.count_nonzero(minority_counts)]]
        starts = starts[~np.isin(starts, [point for chain in chains for point in chain])]
        missing_count = max(max(_MIN_CHAIN_COUNT, 2 * session.worker_count) - len(chains), 0)
        chains += [[start] for start in starts[:missing_count].tolist()]
        session.recorder.store_metadata(chains=chains)
        is_barrier = np.isin(store.shots["configuration"], configurations[minority_counts > 0])
        offset = max(round(np.median(store.shots["length"][is_barrier]) / _OFFSETS_PER_SHOT), 1)
        shoot_aimlessly(session, starts, target_count, offset, progress_bar)


def select_repeated_rows(validation: Validation, shot_count: int) -> np.ndarray:
    """Select the rows that get about ``shot_count`` independent shots, to measure the error.

    The choice uses held-out predictions, which are independent of a row's own outcomes. It covers
    the histogram test first, and then takes one row from each block in turn.
    """
    is_tested = validation.shots - validation.pairs.sum(axis=(1, 2)) >= histogram.MIN_SHOTS
    is_central = np.abs(validation.q) < histogram.BARRIER_HALF_WIDTH
    candidates = np.flatnonzero(~is_tested & is_near_barrier(validation.probabilities))
    candidates = np.random.default_rng(len(validation.rows)).permutation(candidates)
    blocks = validation.blocks[candidates]
    ranks = pd.Series(blocks).groupby(blocks).cumcount().to_numpy()
    tested_counts = np.bincount(validation.blocks, is_tested)
    candidates = candidates[np.argsort(ranks + tested_counts[blocks], kind="stable")]
    missing_count = max(_HISTOGRAM_CONFIGURATIONS - np.count_nonzero(is_tested & is_central), 0)
    candidates = pd.unique(
        np.append(candidates[is_central[candidates]][:missing_count], candidates)
    )
    return np.sort(validation.rows[candidates[: shot_count // histogram.MIN_SHOTS]])


class _FrameSupply:
    """Draws frames of a campaign. A larger draw contains every smaller one.

    Attributes
    ----------
    limit : int
        The largest useful number of frames.
    """

    def __init__(self, campaign: Source, config: ShootingConfig, seed: int) -> None:
        self._config, self._seed = config, seed
        try:
            self._paths = campaign.read_transition_paths()
        except InsufficientDataError:  # The file has trajectories or snapshots, but no TPS steps.
            self._frames: PathFrames | None = self._select_frames_outside_states(campaign)
            self.limit = min(len(self._frames), _MIN_FRAME_LIMIT)
        else:
            self._frames = None
            self.limit = max(_FRAMES_PER_PATH * len(self._paths), _MIN_FRAME_LIMIT)

    def draw_frames(self, count: int) -> tuple[Frames, np.ndarray]:
        """Return up to ``count`` validated frames, and their source path IDs."""
        if self._frames is None:
            sample = self._paths.sample(count, self._seed)
        else:
            rows = np.random.default_rng(self._seed).permutation(len(self._frames))[:count]
            rows.sort()
            sample = PathFrames(self._frames.frames[rows], self._frames.source_path[rows])
        return prepare_starting_frames(sample, self._config.engine, self._config.dynamics)

    def _select_frames_outside_states(self, campaign: Source) -> PathFrames:
        campaign.has_transition_paths = False
        with warnings.catch_warnings(action="ignore", category=CommittorWarning):
            sample = starting_points(
                campaign, _CANDIDATE_COUNT_WITHOUT_PATHS, seed=self._seed, progress=False
            )
        locator = StateLocator(self._config.states, self._config.engine)
        states = [locator.locate(chunk.xyz, chunk.box) for chunk in iter_chunks(sample.frames)]
        if not len(rows := np.flatnonzero(np.concatenate(states) == UNCOMMITTED)):
            raise InsufficientDataError(
                f"{campaign.description} whose frames all lie inside the states, so there is "
                "none to shoot from. Pass a file with a path from one state to another."
            )
        return PathFrames(sample.frames[rows], sample.source_path[rows])
