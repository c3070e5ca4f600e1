"""A toy with two channels and short paths, whose path ensemble unbiased dynamics can sample."""

import io
import math
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import mdtraj as md
import numpy as np
import openmm
import openpathsampling as paths
import pandas as pd
from openmm import unit
from openpathsampling.engines import openmm as ops_openmm
from openpathsampling.engines import toy

import ops_committor_xai as ocx
from ops_committor_xai.cvs.coordinates import CoordinatesCV
from ops_committor_xai.systems.system import System
from ops_committor_xai.utils.seeding import seed_ops
from ops_committor_xai.utils.units import BOLTZMANN

DT, STEPS_PER_FRAME, EDGE, CHANNEL_BOUNDARY = 0.05, 4, 0.8, 0.06
ENERGY = "2.5*(x^2-1)^2 + 4*y^2 + 2*exp(-6*x^2-12*(y-0.06)^2) + z^2"


def compute_gradient(x, y, exp=np.exp):
    bump = 2 * exp(-6 * x * x - 12 * (y - CHANNEL_BOUNDARY) ** 2)
    return 10 * x * (x * x - 1) - 12 * x * bump, 8 * y - 24 * (y - CHANNEL_BOUNDARY) * bump


class ChannelsPES(toy.PES):
    def dVdx(self, sys):
        return np.array(compute_gradient(*sys.positions.tolist(), math.exp))


class WrongModel:
    """A model whose dividing line is tilted and shifted toward state A."""

    def committor(self, x):
        return (1 + np.tanh(x[:, 0] - 0.5 * x[:, 1] + 0.6)) / 2


def build_channel_system(friction, leapfrog=False):
    """Build the toy in OPS's toy engine, or as one OpenMM particle with kT = 1 kJ/mol."""
    options = {"n_steps_per_frame": STEPS_PER_FRAME, "n_frames_max": 500}
    if leapfrog:
        temperature = 1 / BOLTZMANN * unit.kelvin
        system, force = openmm.System(), openmm.CustomExternalForce(ENERGY)
        force.addParticle(system.addParticle(1.0), [])
        system.addForce(force)
        integrator = openmm.LangevinMiddleIntegrator(temperature, friction, DT)
        integrator.setRandomNumberSeed(1)
        atoms = md.Topology()
        atoms.add_atom("H", md.element.hydrogen, atoms.add_residue("H", atoms.add_chain()))
        topology = paths.engines.MDTrajTopology(atoms)
        engine = ops_openmm.Engine(topology, system, integrator, options=options)
        engine.initialize("Reference")
        engine.simulation.context.setPositions([[0, -0.4, 0]])
        snapshot = engine.current_snapshot
    else:
        temperature = 1.0
        options["integ"] = toy.LangevinBAOABIntegrator(DT, temperature, friction)
        engine = toy.Engine(options, toy.Topology(2, [1.0, 1.0], ChannelsPES()))
        start = np.array([[0, -0.4]])
        snapshot = toy.Snapshot(coordinates=start, velocities=0 * start, engine=engine)
    x = paths.CoordinateFunctionCV("x", lambda frame: float(frame.xyz[0][0]))
    a = paths.CVDefinedVolume(x, -np.inf, -EDGE).named("A")
    b = paths.CVDefinedVolume(x, EDGE, np.inf).named("B")
    return System(engine, (a, b), snapshot, temperature)


def build_coordinates_cv(system):
    return ocx.Features([CoordinatesCV("xy", system.snapshot.xyz.size)])


def compute_observables(xy):
    """Return a path's frame count between the states, whether it exceeds 5 and 10, its channel."""
    length = np.count_nonzero(np.abs(xy[:, 0]) < EDGE)
    return length, length > 5, length > 10, xy[np.abs(xy[:, 0]).argmin(), 1] > CHANNEL_BOUNDARY


OBSERVABLES = ["length", "over 5", "over 10", "channel"]


@lru_cache(maxsize=2)
def simulate_plain_dynamics(friction, n_walkers):
    """Simulate independent BAOAB runs, and return equilibrated frames (walkers, time, 2)."""
    rng = np.random.default_rng(0)
    position = np.stack([rng.choice([-1.0, 1.0], n_walkers), rng.normal(0, 0.35, n_walkers)])
    velocity, damping = rng.normal(size=position.shape), math.exp(-friction * DT)
    frames = np.empty((900, 2, n_walkers), dtype=np.float32)
    for frame in frames:
        for _ in range(STEPS_PER_FRAME):
            velocity -= DT * np.array(compute_gradient(*position))
            position += DT / 2 * velocity
            velocity = damping * velocity + math.sqrt(1 - damping**2) * rng.normal(
                size=position.shape
            )
            position += DT / 2 * velocity
        frame[:] = position
    return frames[100:].transpose(2, 0, 1)


@cache
def compute_reference_ensemble(friction, max_length=500, fixed_length=None, n_walkers=1000):
    """Extract the A→B paths of unbiased dynamics, with observables and independent batches."""
    rows = []
    for walker, xy in enumerate(simulate_plain_dynamics(friction, n_walkers)):
        side = np.sign(xy[:, 0]) * (np.abs(xy[:, 0]) >= EDGE)
        starts = np.flatnonzero(side)
        ends = starts + fixed_length - 1 if fixed_length else np.roll(starts, -1)
        # Select paths by start time, since the end of the run would truncate the long ones.
        is_eligible = (starts < len(xy) - 150) & (ends - starts < max_length)
        starts, ends = starts[is_eligible], ends[is_eligible]
        reactive = (side[starts] < 0) & (side[ends] > 0)
        for start, end in zip(starts[reactive], ends[reactive], strict=True):
            path = xy[start : end + 1].copy()
            rows.append((*map(float, compute_observables(path)), walker % 100, 1.0, path))
    return pd.DataFrame(rows, columns=[*OBSERVABLES, "batch", "weight", "xy"])


def build_sampler(scheme, path, storage=None):
    """Build a silent sampler that starts from ``path`` and stores its steps in ``.steps``."""
    sample = paths.Sample(0, path, scheme.network.sampling_ensembles[0])
    sampler = paths.PathSampling(storage, scheme, paths.SampleSet([sample]))
    sampler.output_stream, sampler.allow_refresh = io.StringIO(), False
    sampler.status_update_frequency = 10**9
    sampler.steps = []
    sampler.attach_hook(lambda results, **_: sampler.steps.append(results), hook_for="after_step")
    return sampler


def build_path_through_channel(system, xy):
    xyz = np.zeros((len(xy), *system.snapshot.xyz.shape))
    xyz[:, 0, :2] = xy
    if isinstance(system.engine, ops_openmm.Engine):
        xyz = xyz * unit.nanometer
    return paths.Trajectory([system.snapshot.copy_with_replacement(coordinates=x) for x in xyz])


@cache
def train_model():
    system = build_channel_system(friction=2.0)
    frames = build_path_through_channel(
        system, np.random.default_rng(0).uniform(-0.6, 0.6, (200, 2))
    )
    collector = ocx.CommittorCollector(system.engine, system.states, seed=0, progress=False)
    trainer = ocx.CommittorTrainer(build_coordinates_cv(system), progress=False)
    return trainer.fit(collector.run(frames, n_shots=2), validate=False)


@dataclass(frozen=True)
class Case:
    """One sampling configuration, to compare with unbiased dynamics."""

    model: str | None = "trained"
    friction: float = 2.0
    max_length: int | None = None
    fixed_length: int | None = None
    leapfrog: bool = False
    walker: bool = False
    with_ratio: bool = True

    def with_options(self, **changes):
        return replace(self, **changes)

    def compare(self, n_chains, n_steps, seed=0, n_walkers=1000):
        """Compute each observable's sampled and unbiased mean, and the z-score between them.

        Every chain starts from another path of plain dynamics, so that the chains are independent
        and the errors hold however slowly the channel changes. A biased move drifts away.
        """
        plain = compute_reference_ensemble(
            self.friction, self.max_length or 500, self.fixed_length, n_walkers
        )
        # Evenly spaced quantiles, so that the chains start with the correct channel fractions.
        ranks = ((np.arange(n_chains) + 0.5) / n_chains * len(plain)).astype(int)
        starts = plain.sort_values(["channel", "length"])["xy"].iloc[ranks]
        steps = self._run(starts.sample(frac=1, random_state=seed), n_steps, seed)
        assert np.mean([step.change.accepted for step in steps]) > 0.1
        rows = [(step.mccycle, step.active[0].trajectory, 1.0) for step in steps]
        active = pd.DataFrame(rows, columns=["step", "trajectory", "weight"])
        get_observables = cache(
            lambda path: compute_observables(np.array([frame.xyz[0] for frame in path]))
        )
        reference_mean, reference_error = _compute_batch_means(plain)
        results = {}
        for label, table in (("active", active), ("weighted", ocx.weighted_paths(steps))):
            table[OBSERVABLES] = np.array(
                [get_observables(path) for path in table["trajectory"]], dtype=float
            )
            table["batch"], chain_step = divmod(table["step"] - 1, n_steps)
            sampled_mean, sampled_error = _compute_batch_means(table[chain_step >= n_steps // 4])
            z = (sampled_mean - reference_mean) / np.hypot(sampled_error, reference_error)
            results[label] = pd.DataFrame(
                {"sampled": sampled_mean, "plain": reference_mean, "z": z}
            )
        return pd.concat(results)

    def _run(self, starts, n_steps, seed):
        system = build_channel_system(self.friction, self.leapfrog)
        network = system.network
        if self.fixed_length:
            network = paths.FixedLengthTPSNetwork(*system.states, self.fixed_length)
        model = {"trained": train_model, "wrong": WrongModel}[self.model]() if self.model else None
        selector = ocx.CommittorSelector(build_coordinates_cv(system), model, seed=seed)
        if not self.with_ratio:
            selector.probability_ratio = lambda *_: 1.0
        options = {"max_length": self.max_length, "walker": self.walker, "seed": seed}
        scheme = ocx.GuidedShootingMoveScheme(network, selector, system.engine, **options)
        starts = [build_path_through_channel(system, xy) for xy in starts]
        sampler = build_sampler(scheme, starts[0])
        sampler.save_frequency = 100  # OPS checks the ensemble this often.
        if model is None:
            sampler.attach_hook(ocx.CommittorTrainingHook(selector, progress=False))
        sampler.run_hooks("before_simulation", sim=sampler)
        with seed_ops(seed):
            for start in starts:
                sample = paths.Sample(0, start, network.sampling_ensembles[0])
                sampler.sample_set = paths.SampleSet([sample])
                for _ in range(n_steps):
                    sampler.run_one_step((0, 1))
        return sampler.steps


CASES = {
    "trained": Case(),
    "learning": Case(model=None),
    "wrong": Case(model="wrong"),
    "low friction": Case(friction=0.3),
    "high friction": Case(friction=8.0),
    "capped": Case(max_length=8),
    "fixed length": Case(fixed_length=14),
    "leapfrog": Case(model=None, leapfrog=True),
    "walker": Case(model=None, walker=True),
}


def _compute_batch_means(table):
    """Compute weighted means, and their standard errors from the variance between batches."""
    fractions = table["weight"] / table["weight"].sum()
    means = table[OBSERVABLES].mul(fractions, axis=0).sum()
    batches = (table[OBSERVABLES] - means).mul(fractions, axis=0).groupby(table["batch"]).sum()
    return means, batches.std() * math.sqrt(len(batches))
