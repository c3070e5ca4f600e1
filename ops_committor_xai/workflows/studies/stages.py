"""The stages that the studies' simulations share, each of which resumes from its file."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openmm

from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.data.path_frames import PathFrames
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.data.umbrella_samples import UmbrellaSamples
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.models.committor.trainer import CommittorTrainer
from ops_committor_xai.sampling.collector.collector import CommittorCollector
from ops_committor_xai.sampling.umbrella.coordinates import BiasCoordinate
from ops_committor_xai.sampling.umbrella.sampler import UmbrellaSampler
from ops_committor_xai.systems.system import System
from ops_committor_xai.utils.atomic_files import replace_atomically
from ops_committor_xai.utils.executors import ExecutorLike
from ops_committor_xai.workflows.studies.data import get_source_paths

_HISTOGRAM_TEST_SHOTS = 10
"""Independent shots from each configuration of a histogram test."""

_MIN_SAMPLES_PER_WINDOW = 40  # With fewer, neighboring windows may not overlap at all.


@dataclass(frozen=True)
class StageRunner:
    """Runs the stages of a study. Each stage resumes from its file in ``directory``.

    Attributes
    ----------
    effort : float
        Scales every number of samples and configurations. 1 is the bundled study.
    """

    directory: Path
    effort: float = 1.0
    executor: ExecutorLike | None = None
    seed: int = 0
    progress: bool = True

    def scale_count(self, count: float) -> int:
        """Scale a number of samples or configurations by ``effort``."""
        return math.ceil(count * self.effort)

    def run_windows(
        self,
        system: System,
        coordinates: Sequence[BiasCoordinate],
        layout: Sequence[Sequence[float]],
        steps_per_sample: int,
        restraints: Sequence[openmm.Force] = (),
    ) -> UmbrellaSamples:
        """Run umbrella windows. A row of ``layout`` has centers, stiffnesses and a sample count."""
        centers, stiffness, counts = np.hsplit(
            np.array(layout), [len(coordinates), 2 * len(coordinates)]
        )
        sampler = UmbrellaSampler(
            system.engine,
            coordinates,
            self.directory / "windows.umbrella",
            self.executor,
            restraints=restraints,
            steps_per_sample=steps_per_sample,
            seed=self.seed,
        )
        n_samples = [
            max(self.scale_count(count), _MIN_SAMPLES_PER_WINDOW) for count in counts[:, 0]
        ]
        return sampler.run(system.snapshot, centers, stiffness, n_samples, progress=self.progress)

    def sample_rows(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Sample from ``rows``. The sample at a greater ``effort`` is a superset."""
        return np.sort(
            np.random.default_rng(self.seed).permutation(rows)[: self.scale_count(count)]
        )

    def run_survey(
        self, system: System, name: str, samples: UmbrellaSamples, rows: np.ndarray
    ) -> Shots:
        """Shoot one forward and backward pair from each umbrella sample in ``rows``."""
        starting_frames = PathFrames(samples.require_frames()[rows], samples.blocks[rows])
        return self.create_collector(system, name).run(starting_frames, 2, pairs=True)

    def fit_model(self, data: CommittorData) -> tuple[CommittorModel, np.ndarray]:
        """Return the default model, and each configuration's held-out q."""
        model = CommittorTrainer(seed=self.seed, progress=self.progress).fit(data)
        held_out_q = np.full(len(data), np.inf)
        if model.validation is not None:
            held_out_q[model.validation.rows] = model.validation.q
        return model, held_out_q

    def run_histogram_test(
        self, system: System, name: str, survey: Shots, distance: np.ndarray, count: int
    ) -> Shots:
        """Run ten shots from each of the survey's configurations nearest to a dividing surface.

        The distances are stored, since a retrained model might select other configurations.
        """
        distance_path = self.directory / f"{name}.npy"
        if not distance_path.exists() or len(np.load(distance_path)) != len(survey):
            with replace_atomically(distance_path) as temporary_path:
                np.save(temporary_path, np.abs(distance))
        rows = np.sort(np.argsort(np.load(distance_path))[: self.scale_count(count)])
        starting_frames = PathFrames(survey.frames[rows], get_source_paths(survey)[rows])
        return self.create_collector(system, name).run(starting_frames, _HISTOGRAM_TEST_SHOTS)

    def create_collector(self, system: System, name: str) -> CommittorCollector:
        """Create a collector whose file and seed depend on ``name``."""
        return CommittorCollector(
            system.engine,
            system.states,
            self.directory / f"{name}.shots",
            self.executor,
            seed=zlib.crc32(name.encode(), self.seed),
            progress=self.progress,
        )
