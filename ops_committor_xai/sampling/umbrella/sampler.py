"""Umbrella sampling on any executor, with a resumable output file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import openmm
from numpy.typing import ArrayLike
from openpathsampling.engines.openmm.engine import OpenMMEngine

from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.data.umbrella_samples import UmbrellaSamples, select_evenly_spaced
from ops_committor_xai.data.umbrella_windows import Windows
from ops_committor_xai.frames.frames import Frames, as_frames, is_frames
from ops_committor_xai.io.sources import SourceLike
from ops_committor_xai.io.umbrella_file import VERSION, UmbrellaStore
from ops_committor_xai.sampling.collector.frame_checks import prepare_starting_frames
from ops_committor_xai.sampling.collector.starting_points import starting_points
from ops_committor_xai.sampling.umbrella import placement
from ops_committor_xai.sampling.umbrella.bias import build_biased_system, build_restrained_system
from ops_committor_xai.sampling.umbrella.coordinates import BiasCoordinate
from ops_committor_xai.sampling.umbrella.domain import check_domain
from ops_committor_xai.sampling.umbrella.resuming import prepare_resuming
from ops_committor_xai.sampling.umbrella.run import WindowRun
from ops_committor_xai.sampling.umbrella.segments import SegmentRunner
from ops_committor_xai.utils.executors import ExecutorLike, Workers
from ops_committor_xai.utils.formats import to_json
from ops_committor_xai.utils.progress import emit_warning
from ops_committor_xai.utils.silencing import suppress_library_output
from ops_committor_xai.utils.types import FilePath, QuantityLike
from ops_committor_xai.utils.units import BOLTZMANN, strip_units

_MAX_STARTING_FRAMES = 1000
_PROBE_COUNT = 20
_MIN_PILOT_SAMPLES = 50
_PILOT_FRACTION = 0.2


class UmbrellaSampler:
    """Sample harmonic windows on one or two coordinates with an OpenMM engine's dynamics.

    Parameters
    ----------
    engine : OpenMMEngine
        OPS engine that provides the system, thermostat and platform. It is not modified.
    coordinates : BiasCoordinate or sequence of BiasCoordinate
        Biased coordinates.
    path : path, optional
        File to which samples are appended, and from which a later `run` resumes. By default,
        samples are kept in memory only.
    executor : Executor, Dask Client or int, optional
        Executor on which windows run in parallel. An integer starts that many processes. By
        default, windows run in this process.
    restraints : sequence of openmm.Force
        Forces added to every window. They define the ensemble, and reweighting does not remove
        them.
    steps_per_sample : int, optional
        Time steps between samples, by default the engine's steps per frame. Every sample stores its
        configuration.
    seed : int, optional
        Seed of the velocities and the noise. A resumed file keeps its original seed.

    Raises
    ------
    TypeError
        If ``engine`` is not an OpenMM engine, or a coordinate is not a `BiasCoordinate`.
    ValueError
        If ``engine`` has no thermostat, or a variable time step.

    Examples
    --------
    >>> system = ocx.alanine_dipeptide()
    >>> phi = ocx.BiasCoordinate.dihedral("phi", [4, 6, 8, 14])
    >>> sampler = ocx.UmbrellaSampler(system.engine, phi, "phi.umbrella")
    >>> samples = sampler.run(system.snapshot, [-0.2, 0.0, 0.2], 300, n_samples=500)
    """

    def __init__(
        self,
        engine: OpenMMEngine,
        coordinates: BiasCoordinate | Sequence[BiasCoordinate],
        path: FilePath | None = None,
        executor: ExecutorLike | None = None,
        *,
        restraints: Sequence[openmm.Force] = (),
        steps_per_sample: int | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(engine, OpenMMEngine):
            raise TypeError(f"Umbrella windows need an OpenMM engine, not {type(engine).__name__}.")
        self.coordinates = list(coordinates) if isinstance(coordinates, Sequence) else [coordinates]
        if not all(isinstance(coordinate, BiasCoordinate) for coordinate in self.coordinates):
            raise TypeError(
                "A biased coordinate needs forces, which an OPS CV does not have. Use "
                "BiasCoordinate.distance, .dihedral, or BiasCoordinate(name, model_or_force)."
            )
        restrained = build_restrained_system(engine.system, restraints)
        dynamics = Dynamics.from_engine(engine).with_system(restrained)
        if dynamics.temperature is None:
            raise ValueError("Umbrella windows need a thermostat. Use a Langevin integrator.")
        if dynamics.time_step is None:
            raise ValueError(
                f"Umbrella windows need a fixed time step, which a "
                f"{type(engine.integrator).__name__} lacks. Use a LangevinMiddleIntegrator."
            )
        steps = engine.n_steps_per_frame if steps_per_sample is None else steps_per_sample
        if steps < 1:
            raise ValueError(f"steps_per_sample must be at least 1, not {steps}.")
        self.engine, self.path, self.executor, self.seed = engine, path, executor, seed
        periods = np.array([coordinate.period for coordinate in self.coordinates], dtype=float)
        # A resumed run must not repeat the noise of the run that began the file.
        file_size = (
            Path(path).expanduser().stat().st_size
            if path and Path(path).expanduser().exists()
            else 0
        )
        context_seed = int(
            np.random.default_rng(None if seed is None else [seed, file_size]).integers(1, 2**31)
        )
        biased = build_biased_system(restrained, self.coordinates)
        self._runner = SegmentRunner(dynamics, biased, periods, steps, context_seed)

    def run(
        self,
        frames: SourceLike,
        centers: ArrayLike | openmm.unit.Quantity,
        stiffness: ArrayLike | openmm.unit.Quantity,
        n_samples: int | Sequence[int] | np.ndarray,
        *,
        equilibration: QuantityLike = 5.0,
        samples_per_exchange: int | None = None,
        progress: bool = True,
    ) -> UmbrellaSamples:
        """Sample until each window has ``n_samples`` samples, including those in the file.

        Parameters
        ----------
        frames : SourceLike
            Starting configurations: frames, or a file or paths from which 1,000 are drawn. A new
            window starts from the one with the lowest bias energy.
        centers : array_like, shape (n_windows,) or (n_windows, n_coordinates)
            Window centers. A repeated center gives independent runs.
        stiffness : float or array_like
            k in ½ k (x - center)², in kJ/mol per squared unit of the coordinate: a scalar, one
            value per coordinate, or an array shaped like ``centers``.
        n_samples : int or sequence of int
            Total number of samples, for all windows or per window.
        equilibration : float or Quantity
            Unrecorded time in ps at the start of a new window. During its first third, the system
            is pulled to the center.
        samples_per_exchange : int, optional
            Samples between attempts to exchange configurations with neighboring windows. By
            default, windows are independent.
        progress : bool
            Whether to show a progress bar.

        Returns
        -------
        UmbrellaSamples
            All windows in the file, including those of earlier calls.

        Raises
        ------
        IncompatibleDataError
            If ``frames`` do not match the engine, or the file was written with other settings.
        ValueError
            If an argument is invalid, or a window's dynamics is unstable.
        """
        windows = Windows.from_coordinates(
            self.coordinates, strip_units(centers), strip_units(stiffness)
        )
        if np.size(n_samples) not in (1, len(windows)) or np.min(n_samples) < 1:
            raise ValueError(
                f"n_samples must be a positive integer or {len(windows)} of them, got {n_samples}."
            )
        candidates = self._read_candidates(frames, progress)
        with self._open_run(candidates, equilibration, samples_per_exchange, progress) as run:
            run.sample(run.store.register_windows(windows), n_samples)
        return self._collect_samples(run.store)

    def run_adaptive(
        self,
        frames: SourceLike,
        n_samples: int,
        *,
        span: tuple[QuantityLike, QuantityLike] | None = None,
        n_windows: int = 10,
        max_windows: int = 50,
        equilibration: QuantityLike = 5.0,
        samples_per_exchange: int | None = 10,
        progress: bool = True,
    ) -> UmbrellaSamples:
        """Place windows along one coordinate, exchange replicas, and add windows in the gaps.

        Gaps are sought after a fifth of the samples and again at the end. A window that straddles
        a barrier is replaced by a stiffer one. The same call resumes from the file.

        Parameters
        ----------
        frames : SourceLike
            Starting configurations, ideally transition paths or their campaign, as in `run`.
        n_samples : int
            Total number of samples in each window, at least 20.
        span : (low, high), optional
            Range of the coordinate to cover. By default that of ``frames``, extended at each end
            until the free energy has risen by 2 kT above the basin there.
        n_windows : int
            Number of evenly spaced windows to begin with, at least 2.
        max_windows : int
            Number of windows beyond which none are added.
        equilibration : float or Quantity
            Unrecorded time in ps at the start of a new window.
        samples_per_exchange : int or None
            Samples between exchange attempts, or None for independent windows.
        progress : bool
            Whether to show progress bars.

        Returns
        -------
        UmbrellaSamples
            All windows in the file. A warning is emitted if gaps remain, or a basin is not covered.

        Raises
        ------
        IncompatibleDataError
            If ``frames`` do not match the engine, or the file was written with other settings.
        ValueError
            If there are two coordinates, the range is empty, or a window's dynamics is unstable.

        Examples
        --------
        >>> sampler = ocx.UmbrellaSampler(engine, ocx.BiasCoordinate("q", model), "q.umbrella")
        >>> profile = ocx.free_energy(sampler.run_adaptive("tps.nc", n_samples=500))
        """
        if len(self.coordinates) != 1:
            raise ValueError(
                f"run_adaptive takes one coordinate, but there are {len(self.coordinates)}. Pass "
                "centers to run instead."
            )
        if n_samples < 20 or not 2 <= n_windows <= max_windows:
            raise ValueError(
                "n_samples must be at least 20, and n_windows between 2 and max_windows, got "
                f"n_samples={n_samples}, n_windows={n_windows} and max_windows={max_windows}."
            )
        candidates = self._read_candidates(frames, progress)
        values, name = candidates[1], self.coordinates[0].name
        low, high = (values.min(), values.max()) if span is None else map(strip_units, span)
        if not -np.inf < low < high < np.inf:
            raise ValueError(
                f"The range of {name} from {low:g} to {high:g} is empty or infinite. Pass frames "
                "from both sides of the barrier, or span=(low, high)."
            )
        probes = candidates[0][select_evenly_spaced(np.argsort(values[:, 0]), _PROBE_COUNT)]
        max_stiffness = self._runner.compute_max_stiffness(probes)
        pilot_count = min(max(round(_PILOT_FRACTION * n_samples), _MIN_PILOT_SAMPLES), n_samples)
        with self._open_run(candidates, equilibration, samples_per_exchange, progress) as run:
            store = run.store
            kT, existing = (
                BOLTZMANN * store.header["temperature"],
                np.reshape(store.biases, (-1, 2)),
            )
            biases = placement.place_windows(low, high, n_windows, kT, existing[:, 0])
            biases[:, 1] = biases[:, 1].clip(max=max_stiffness)
            run = replace(run, starts_from_windows=not len(biases))
            for count in (pilot_count, n_samples):
                run, missing = self._refine_windows(
                    run, biases, count, max_windows, max_stiffness, span is None
                )
                biases = biases[:0]
        if len(missing):
            emit_warning(
                f"With {len(store.biases)} windows, samples are still missing near {name} = "
                f"{', '.join(f'{x:.4g}' for x in missing)}. Raise max_windows={max_windows}, or "
                "pass span= if the coordinate is unbounded."
            )
        return self._collect_samples(store)

    def _refine_windows(
        self,
        run: WindowRun,
        biases: np.ndarray,
        n_samples: int,
        max_windows: int,
        max_stiffness: float,
        extend: bool,
    ) -> tuple[WindowRun, np.ndarray]:
        """Add ``biases``, sample, and repeat with further windows. Return the remaining gaps."""
        store, bistable = run.store, np.empty(0, int)
        while True:
            if len(biases):
                store.register_windows(Windows.from_coordinates(self.coordinates, *biases.T))
            if len(bistable):
                store.retire_windows(bistable)
            indices = [i for i, count in enumerate(store.counts) if count or i < max_windows]
            run.sample([index for index in indices if index not in store.retired], n_samples)
            run, samples = replace(run, starts_from_windows=True), store.to_samples()
            capacity = max(max_windows - len(store.biases), 0)
            rows, successors = placement.replace_bistable_windows(samples, max_stiffness)
            bistable, biases = store.get_sampled_indices()[rows[:capacity]], successors[:capacity]
            if len(bistable):
                continue
            gaps = placement.find_gaps(samples)
            ends = placement.extend_ends(samples) if extend else np.empty((0, 2))
            biases = np.concatenate([placement.fill_gaps(samples, gaps, max_stiffness), ends])
            # Unchanged samples would propose the same window forever.
            existing = np.reshape(store.biases, (-1, 2))[store.get_sampled_indices()]
            biases = biases[~np.isclose(biases[:, None], existing).all(axis=2).any(axis=1)]
            if not len(biases := biases[:capacity]):
                return run, np.concatenate([successors[:, 0], gaps, ends[:, 0]])

    def _read_candidates(self, source: SourceLike, progress: bool) -> tuple[Frames, np.ndarray]:
        """Return the frames from which windows may start, and their biased coordinates."""
        if is_frames(source):
            frames = as_frames(source)
        else:
            with suppress_library_output():  # Fewer frames than requested are no problem.
                frames = starting_points(source, _MAX_STARTING_FRAMES, progress=progress).frames
        dynamics = self._runner.dynamics
        frames = prepare_starting_frames(frames, self.engine, dynamics)[0]
        frames = frames if dynamics.is_periodic else frames.replace(box=None)
        return frames, self._runner.compute_values(frames)

    @contextmanager
    def _open_run(
        self,
        candidates: tuple[Frames, np.ndarray],
        equilibration: QuantityLike,
        samples_per_exchange: int | None,
        progress: bool,
    ) -> Iterator[WindowRun]:
        """Validate the settings, lock and check the file, and start the workers."""
        runner, time_step = self._runner, strip_units(self.engine.integrator.getStepSize())
        if (n_equilibration := round(strip_units(equilibration) / time_step)) < 0:
            raise ValueError(f"equilibration is a time in ps, and cannot be {equilibration}.")
        if samples_per_exchange is not None and samples_per_exchange < 1:
            raise ValueError(
                f"samples_per_exchange must be at least 1 or None, got {samples_per_exchange}."
            )
        # A copy has no context, and so can be sent to workers.
        worker_runner = runner if self.executor in (None, 1) else replace(runner)
        topology = self.engine.topology
        header: dict[str, Any] = {
            "version": VERSION,
            "names": [coordinate.name for coordinate in self.coordinates],
            "periods": runner.periods.tolist(),
            "temperature": runner.dynamics.temperature,
            "interval": runner.steps_per_sample * time_step,
            "dynamics": runner.dynamics.to_dict(),
            "topology": topology.to_dict() if hasattr(topology, "mdtraj") else None,
            "entropy": int(np.random.default_rng(self.seed).integers(2**63)),
        }
        with (
            closing(UmbrellaStore.open(self.path, to_json(header).encode())) as store,
            Workers(lambda: worker_runner, self.executor) as workers,
        ):
            prepare_resuming(store, header, runner, self.engine)
            yield WindowRun(
                store, workers, *candidates, n_equilibration, samples_per_exchange, progress
            )

    def _collect_samples(self, store: UmbrellaStore) -> UmbrellaSamples:
        """Return the samples, with a warning on windows outside a model's training domain."""
        samples = store.to_samples()
        for coordinate in self.coordinates:
            if hasattr(model := coordinate.force, "is_novel"):
                for note in check_domain(samples, model).notes:  # type: ignore[arg-type]
                    emit_warning(note)
        return samples
