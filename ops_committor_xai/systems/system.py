"""A reaction that is ready for path sampling, and a stock OPS campaign on it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property

import openpathsampling as paths
from openmm import unit

from ops_committor_xai.utils.atomic_files import require_writable
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.progress import create_progress_bar
from ops_committor_xai.utils.seeding import seed_ops
from ops_committor_xai.utils.types import FilePath, QuantityLike


@dataclass(frozen=True, repr=False)
class System(DisplayMixin):
    """An engine, two states, and a snapshot on the barrier between them.

    Attributes
    ----------
    engine : DynamicsEngine
        The initialized OPS engine.
    states : tuple of Volume
        States A and B.
    snapshot : BaseSnapshot
        A configuration on the barrier.
    temperature : QuantityLike
        An OpenMM quantity, or kT for a toy engine.
    """

    engine: paths.engines.DynamicsEngine
    states: tuple[paths.Volume, paths.Volume]
    snapshot: paths.BaseSnapshot
    temperature: QuantityLike

    @property
    def topology(self) -> paths.engines.topology.Topology:
        """The engine's OPS topology."""
        return self.engine.topology

    @cached_property
    def network(self) -> paths.TPSNetwork:
        """The network of flexible-length paths from the first state to the second."""
        return paths.TPSNetwork(*self.states)

    @cached_property
    def randomizer(self) -> paths.RandomVelocities:
        """Stock OPS's modifier that draws Maxwell–Boltzmann velocities."""
        if unit.is_quantity(self.temperature):
            beta = 1 / (self.temperature * unit.BOLTZMANN_CONSTANT_kB)
            return paths.RandomVelocities(beta=beta, engine=self.engine)
        return paths.RandomVelocities(beta=1 / self.temperature)

    def initial_path(self, seed: int | None = None) -> paths.Trajectory:
        """Shoot forward and backward from ``snapshot`` until a path connects the states.

        Parameters
        ----------
        seed : int, optional
            Random seed of the initial velocities.

        Returns
        -------
        openpathsampling.Trajectory
            A transition path from A to B.
        """
        outside = paths.AllOutXEnsemble(paths.join_volumes(self.states))
        ensemble = self.network.sampling_ensembles[0]
        with seed_ops(seed):
            while True:
                start = self.randomizer(self.snapshot)
                forward = self.engine.generate(start, [outside.can_append])
                backward = self.engine.generate(start.reversed, [outside.can_append])
                path = backward.reversed + forward[1:]
                for candidate in (path, path.reversed):
                    if ensemble(candidate):
                        return candidate

    def build_two_way_scheme(self) -> paths.MoveScheme:
        """Build a stock two-way shooting scheme, with uniform selection and new velocities."""
        scheme = paths.MoveScheme(self.network)
        shooting = paths.strategies.TwoWayShootingStrategy(self.randomizer, engine=self.engine)
        scheme.append([shooting, paths.strategies.OrganizeByMoveGroupStrategy()])
        return scheme

    def run_tps(
        self,
        path: FilePath,
        n_steps: int,
        *,
        seed: int | None = None,
        progress: bool = True,
    ) -> None:
        """Write a two-way TPS campaign to a new ``.nc`` file, using only stock OPS.

        Parameters
        ----------
        path : FilePath
            The file to create.
        n_steps : int
            Number of Monte Carlo steps.
        seed : int, optional
            Random seed of the shooting points and velocities.
        progress : bool
            Whether to show a progress bar.

        Raises
        ------
        FileExistsError
            If ``path`` exists.
        """
        if os.path.lexists(path):
            raise FileExistsError(
                f"{path} already exists. Choose another path, or remove the file."
            )
        require_writable(path)
        scheme = self.build_two_way_scheme()
        first_path = self.initial_path(seed)
        ensemble = self.network.sampling_ensembles[0]
        samples = paths.SampleSet([paths.Sample(0, first_path, ensemble)])
        storage = paths.Storage(os.fspath(path), "w", template=first_path[0])
        try:
            sampler = paths.PathSampling(storage, scheme, samples)
            sampler.allow_refresh = False
            sampler.save_frequency = 50
            with (
                open(os.devnull, "w") as sampler.output_stream,  # noqa: PTH123
                create_progress_bar(label="Path sampling", show=progress, total=n_steps) as bar,
                seed_ops(None if seed is None else seed + 1),
            ):
                sampler.attach_hook(lambda **_: bar.update(), hook_for="after_step")
                sampler.run(n_steps)
        finally:
            storage.close()
