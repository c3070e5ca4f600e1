"""Small campaigns, run by stock OPS in a process of their own because SimStore patches OPS.

``python campaigns.py DIRECTORY SUFFIX NAME[:STEPS]...`` writes each named campaign. Next to it, a
JSON file logs every call of the engine: the reference against which the readers are tested.
"""

import io
import json
import sys
from pathlib import Path

import mdtraj as md
import numpy as np
import openmm
import openpathsampling as paths
from openmm import app, unit
from openpathsampling.engines import openmm as ops_openmm
from openpathsampling.engines import toy

ALANINE = Path(__file__).parents[2] / "ops_committor_xai" / "systems" / "alanine.pdb"


def use_simstore():
    from openpathsampling.experimental import storage
    from openpathsampling.experimental.storage import collective_variables

    storage.monkey_patch_all(paths)
    return storage.Storage, collective_variables


class Toy:
    """A low double well along x, with states on a lambda whose values are cached."""

    def __init__(self, suffix, n_frames_max=2000, cached=True, edge=0.6):
        pes = toy.DoubleWell([2.0, 0.0], [1.0, 0.0]) + toy.HarmonicOscillator(
            [0, 2], [1, 1], [0, 0]
        )
        integrator = toy.LangevinBAOABIntegrator(dt=0.1, temperature=1.0, gamma=2.0)
        options = {"integ": integrator, "n_steps_per_frame": 2, "n_frames_max": n_frames_max}
        self.engine = toy.Engine(options, toy.Topology(2, [1.0, 1.0], pes)).named("engine")
        self.suffix, self.cached = suffix, cached
        self.x = self.create_cv("x", lambda snapshot: float(snapshot.xyz[0][0]))
        self.states = [
            paths.CVDefinedVolume(self.x, -np.inf, -edge).named("left"),
            paths.CVDefinedVolume(self.x, edge, np.inf).named("right"),
        ]
        self.randomizer = paths.RandomVelocities(beta=1.0)
        self.points = [self.create_snapshot(x) for x in (-0.2, 0.0, 0.2)]

    def create_cv(self, name, function):
        if self.suffix == ".nc":
            cv = paths.CoordinateFunctionCV(name, function)
            return cv.with_diskcache() if self.cached else cv
        cv = use_simstore()[1].CoordinateFunctionCV(function).named(name)
        cv.mode = "production"
        return cv

    def create_snapshot(self, x, y=0.0):
        return toy.Snapshot(
            coordinates=np.array([[x, y]]), velocities=np.array([[1.0, 0.0]]), engine=self.engine
        )

    def path(self, xs=(-0.9, -0.4, -0.2, 0.0, 0.2, 0.4, 0.9)):
        return paths.Trajectory([self.create_snapshot(x) for x in xs])


class Alanine:
    """Alanine dipeptide in OpenMM, with states on an MDTraj function that is stored by name."""

    def __init__(self, suffix):
        pdb = app.PDBFile(str(ALANINE))
        forces = app.ForceField("amber14/protein.ff14SB.xml")
        system = forces.createSystem(pdb.topology, constraints=app.HBonds)
        integrator = openmm.LangevinMiddleIntegrator(300.0, 1.0, 0.002)
        integrator.setRandomNumberSeed(1)
        topology = paths.engines.MDTrajTopology(md.Topology.from_openmm(pdb.topology))
        options = {"n_steps_per_frame": 25, "n_frames_max": 500}
        self.engine = ops_openmm.Engine(topology, system, integrator, options=options)
        self.engine.named("engine").initialize("Reference")
        self.engine.simulation.context.setPositions(pdb.positions)
        self.suffix, self.topology = suffix, topology
        phi = self.create_cv("phi", md.compute_dihedrals, indices=[[4, 6, 8, 14]])
        self.cvs = [self.create_cv("ends", md.compute_distances, atom_pairs=np.array([[1, 18]]))]
        self.states = [
            paths.PeriodicCVDefinedVolume(phi, -3.0, -0.5, -np.pi, np.pi).named("A"),
            paths.CVDefinedVolume(phi, 0.5, 2.3).named("B"),
        ]
        beta = 1 / (300 * unit.kelvin * unit.BOLTZMANN_CONSTANT_kB)
        self.randomizer = paths.RandomVelocities(beta=beta, engine=self.engine)
        self.points = [self.engine.current_snapshot]

    def create_cv(self, name, function, **kwargs):
        if self.suffix == ".nc":
            return paths.MDTrajFunctionCV(name, function, self.topology, **kwargs)
        return use_simstore()[1].MDTrajFunctionCV(function, self.topology, **kwargs).named(name)

    def path(self):
        outside = paths.AllOutXEnsemble(paths.join_volumes(self.states)).can_append
        while True:
            start = self.randomizer(self.points[0])
            backward = self.engine.generate(start.reversed, [outside])
            path = backward.reversed + self.engine.generate(start, [outside])[1:]
            if self.states[0](path[0]) and self.states[1](path[-1]):
                return path


class Gromacs(Alanine):
    """Two free atoms, from a.gro, a.mdp and a.top in the working directory."""

    def __init__(self, suffix):
        from openpathsampling.engines import gromacs

        options = {"mdrun_args": "-nt 1", "snapshot_timestep": 0.02}
        self.engine = gromacs.Engine("a.gro", "a.mdp", "a.top", options, prefix=suffix[1:])
        self.suffix, self.topology = suffix, self.engine.topology
        r = self.create_cv("r", md.compute_distances, atom_pairs=[[0, 1]])
        self.states = [paths.CVDefinedVolume(r, 0, 0.78), paths.CVDefinedVolume(r, 0.82, 2)]
        self.randomizer = paths.NoModification(as_copy=False)  # GROMACS draws the velocities.
        self.points = [self.engine.template]


class OwnVelocities(paths.RandomVelocities):
    pass


def create_mixed_committor_run(system, storage):
    """Create a committor run in a file that also holds a second engine and its kind of snapshot."""
    storage.save(paths.Trajectory(Alanine(".nc").points))
    return create_committor_run(system, storage)


def create_committor_run(system, storage, points=None):
    points = points or system.points
    run = paths.CommittorSimulation(
        storage, system.engine, system.states, system.randomizer, points
    )
    return run, len(points)


def create_path_sampling(system, storage, network=None, mover=None, path=None):
    network = network or paths.TPSNetwork(*system.states)
    path = path or system.path()
    if mover is None:
        scheme = paths.MoveScheme(network)
        shooting = paths.strategies.TwoWayShootingStrategy(system.randomizer, engine=system.engine)
        scheme.append([shooting, paths.strategies.OrganizeByMoveGroupStrategy()])
    else:
        scheme = paths.LockedMoveScheme(mover(network.sampling_ensembles[0]), network)
    samples = [
        paths.Sample(i, path if ensemble(path) else path.reversed, ensemble)
        for i, ensemble in enumerate(network.sampling_ensembles)
    ]
    return paths.PathSampling(storage, scheme, paths.SampleSet(samples)), 1


def create_system(name, suffix):
    """Create a campaign's system, and a function that creates its simulation from a storage."""
    system = {"alanine": Alanine, "gromacs": Gromacs}.get(name.partition("_")[0], Toy)(suffix)
    options = {}
    if name in ("capped", "capped_committor"):
        system = Toy(suffix, n_frames_max=6)
    elif name == "uncached":
        system = Toy(suffix, cached=False)
    elif name == "wider":
        system = Toy(suffix, edge=0.7)
    elif name == "three_states":
        y = system.create_cv("y", lambda snapshot: float(snapshot.xyz[0][1]))
        middle = paths.CVDefinedVolume(system.x, -0.6, 0.6)
        system.states.append((middle & paths.CVDefinedVolume(y, 0.4, np.inf)).named("up"))
    elif name == "both_ways":
        options["network"] = paths.TPSNetwork.from_states_all_to_all(system.states)
    elif name == "fixed":
        options["network"] = paths.FixedLengthTPSNetwork(*system.states, length=15)
        options["path"] = system.path(np.linspace(-0.9, 0.9, 15))
    elif name == "tis":
        interfaces = paths.VolumeInterfaceSet(system.x, -np.inf, [-0.6, -0.3])
        transition = (system.states[0], interfaces, system.states[1])
        options["network"] = paths.MISTISNetwork([transition])
    elif name == "mstis":
        sides = [(-np.inf, [-0.6, -0.3]), ([0.6, 0.3], np.inf)]
        interfaces = [paths.VolumeInterfaceSet(system.x, *side) for side in sides]
        options["network"] = paths.MSTISNetwork(list(zip(system.states, interfaces, strict=True)))
    elif name == "blowing_up":
        system.engine.is_valid_snapshot = lambda _: np.random.random() > 0.08
    elif name == "overdamped_committor":
        overdamped = toy.integrators.OverdampedLangevinIntegrator(dt=0.02, temperature=1.0, D=1.0)
        system.engine.options["integ"] = overdamped
        system.randomizer = paths.NoModification()
    elif name == "one_way":
        options["mover"] = lambda ensemble: paths.OneWayShootingMover(
            ensemble, paths.UniformSelector(), system.engine
        )
    elif name == "kicks":
        system.engine.topology.masses = np.ones(1)  # This modifier requires one mass per atom.
        system.randomizer = paths.VelocityDirectionModifier(0.1, remove_linear_momentum=False)
    elif name == "forward_first":
        options["mover"] = lambda ensemble: paths.ForwardFirstTwoWayShootingMover(
            ensemble, paths.UniformSelector(), system.randomizer, system.engine
        )
    elif name == "own_modifier":
        system.randomizer = OwnVelocities(beta=1.0)
    elif name == "vectors":
        x = system.create_cv("x1", lambda snapshot: snapshot.xyz[0][:1])
        system.cvs = [system.create_cv("both", lambda snapshot: snapshot.xyz[0] * 2)]
        system.states = [paths.CVDefinedVolume(x, -9, -0.6), paths.CVDefinedVolume(x, 0.6, 9)]
    elif name == "two_types":
        return system, lambda storage: create_mixed_committor_run(system, storage)
    elif name == "single":
        return system, lambda storage: create_committor_run(system, storage, system.points[:1])
    if name.endswith("committor") or name in ("three_states", "wider", "uncached", "vectors"):
        return system, lambda storage: create_committor_run(system, storage)
    return system, lambda storage: create_path_sampling(system, storage, **options)


def attach_engine_log(system, simulation, log):
    """Record each step's halves as the engine generates them: first state entered, and length."""
    generate, halves = system.engine.generate, []

    def record_half(trajectory, overlong):
        entered = (state.name for frame in trajectory for state in system.states if state(frame))
        start = np.ravel(trajectory[0].xyz).tolist()
        halves.append(
            {"start": start, "state": next(entered, None), "frames": len(trajectory)}
            | {"overlong": overlong, "from_state": any(s(trajectory[0]) for s in system.states)}
        )
        return trajectory

    def generate_and_log(*args, **kwargs):
        try:
            return record_half(generate(*args, **kwargs), False)
        except paths.engines.EngineMaxLengthError as error:
            record_half(error.last_trajectory, True)
            raise
        except paths.engines.EngineNaNError as error:
            record_half(error.last_trajectory, False)
            halves[-1].update(state="failed", frames=len(error.last_trajectory) + 1)
            raise

    def after_step(results, **_):
        active = [len(sample.trajectory) for sample in results.active]
        is_forward_first = "ForwardFirst" in type(results.change.canonical.mover).__name__
        log.append({"halves": halves[:], "active": active, "forward_first": is_forward_first})
        halves.clear()

    system.engine.generate = generate_and_log
    simulation.attach_hook(after_step, hook_for="after_step")


def create_simulation(name, file):
    """Open a campaign's storage, and create its simulation."""
    np.random.seed(sum(name.encode()))
    paths.default_rng().bit_generator.state = np.random.default_rng(1).bit_generator.state
    if file.suffix == ".db":
        storage = use_simstore()[0](str(file), "w")
    system, create_run = create_system(name, file.suffix)
    if file.suffix == ".nc":
        storage = paths.Storage(str(file), "w")
        storage.snapshots.treat_missing_snapshot_type = "create"
        storage.save(system.points[0])
    for cv in getattr(system, "cvs", []):
        storage.save(cv)
    simulation, steps_per_cycle = create_run(storage)
    simulation.allow_refresh = False
    simulation.output_stream = io.StringIO()
    return system, storage, simulation, steps_per_cycle


def run_quietly(simulation, n_steps):
    simulation.allow_refresh, simulation.output_stream = False, io.StringIO()
    simulation.run(n_steps)


def run_campaign(name, file, n_steps):
    system, storage, simulation, steps_per_cycle = create_simulation(name, file)
    log = []
    attach_engine_log(system, simulation, log)
    simulation.save_frequency = 500
    simulation.run(n_steps // steps_per_cycle)
    storage.close()
    file.with_name(file.name + ".json").write_text(json.dumps(log))


if __name__ == "__main__":
    directory, suffix, *entries = sys.argv[1:]
    for entry in entries:
        name, _, steps = entry.partition(":")
        run_campaign(name, Path(directory, name + suffix), int(steps or 30))
