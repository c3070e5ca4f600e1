"""OPS files whose set-up is stored incompletely, ambiguously or for other kinds of runs."""

import base64
import marshal
import re
from collections import Counter

import mdtraj as md
import netCDF4
import numpy as np
import openmm
import openpathsampling as paths
import pytest
from openmm import app, unit
from openpathsampling.engines import openmm as ops_openmm
from openpathsampling.engines import toy
from openpathsampling.high_level.interface_set import _cv_max_func

import ops_committor_xai as ocx
from benchmarks.reference import campaigns
from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.io.ops.hdf5 import map_file, map_repaired_file
from ops_committor_xai.io.ops.objects import ObjectBuilder, describe_stored_code
from ops_committor_xai.io.ops.records import decode_netcdf
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.seeding import seed_ops
from tests.io.conftest import read_engine_log, run_script


@pytest.fixture
def system():
    with seed_ops(0):
        yield campaigns.Toy(".nc")


@pytest.fixture
def storage(tmp_path):
    storage = paths.Storage(str(tmp_path / "run.nc"), "w")
    yield storage
    if storage.isopen():
        storage.close()


def run_simulation(system, storage, step_count, create=campaigns.create_committor_run):
    """Run a stock simulation, and count the states that the engine's trajectories entered."""
    storage.save(system.points[0])
    simulation, log = create(system, storage)[0], []
    campaigns.attach_engine_log(system, simulation, log)
    campaigns.run_quietly(simulation, step_count)
    return Counter(half["state"] for step in log for half in step["halves"] if half["frames"] > 1)


def close_storage(storage):
    storage.close()
    return storage.filename


def count_outcomes(*arguments, **keywords):
    return Counter(ocx.read_shots(*arguments, **keywords).table["outcome"])


def compute_contact_fraction(snapshot):
    return max(min(round(5 + 4 * float(snapshot.xyz[0][0])), 10), 0) / 10


@pytest.mark.parametrize("relabel", [False, True], ids=["by last frame", "by first entry"])
def test_read_shots_labels_values_that_float32_rounds_across_a_bound(system, storage, relabel):
    # In single precision, 0.7 and 0.9 round down, and 0.3 rounds up.
    cv = system.create_cv("Q", compute_contact_fraction)
    system.states = [
        paths.CVDefinedVolume(cv, -np.inf, 0.3).named("A"),
        paths.CVDefinedVolume(cv, 0.7, np.inf).named("B"),
    ]
    system.points = [system.create_snapshot(0.0)]
    expected = run_simulation(system, storage, 12)
    storage.save(paths.CVDefinedVolume(cv, 0.7, 5.0).named("bounded B"))
    states = ["A", "bounded B"] if relabel else None
    shots = ocx.read_shots(close_storage(storage), states)
    assert shots.counts.tolist() == [[expected["A"], expected["B"]]]
    assert min(expected.values()) > 0


def test_states_argument_replaces_bounds_that_are_stored_as_null(system, storage):
    system.states = [
        paths.PeriodicCVDefinedVolume(system.x, *np.array(bounds), -np.pi, np.pi).named(name)
        for name, bounds in (("A", [-3.0, -0.6]), ("B", [0.6, 3.0]))
    ]
    expected = run_simulation(system, storage, 8, campaigns.create_path_sampling)
    file = close_storage(storage)
    for read in (ocx.read_shots, ocx.load_setup):
        with pytest.raises(ValueError, match=r"lacks the bounds of the volume '[AB]'.*states="):
            read(file, trust=True)
    assert count_outcomes(file, system.states) == expected
    assert ocx.read_paths(file, system.states).weights.sum() == 9
    assert ocx.extend_campaign(file, 2, states=system.states, progress=False).last_step == 10


@pytest.mark.parametrize("kind", ["reactive flux", "S-shooting"])
def test_read_paths_keeps_only_trajectories_that_join_the_states(system, storage, kind):
    storage.save(point := system.points[1])
    shared = {"randomizer": system.randomizer, "initial_snapshots": [point]}
    if kind == "reactive flux":
        run = paths.ReactiveFluxSimulation(
            storage, system.engine, system.states, rc=system.x, **shared
        )
    else:
        region = paths.CVDefinedVolume(system.x, -0.1, 0.1)
        run = paths.SShootingSimulation(
            storage, system.engine, region, trajectory_length=8, **shared
        )
    campaigns.run_quietly(run, 25)
    ends = np.array([step.active[0].trajectory.xyz[[0, -1], 0, 0] for step in storage.steps])
    expected = ends[(abs(ends) >= 0.6).all(axis=1) & (ends.prod(axis=1) < 0)]
    file = close_storage(storage)
    transitions = ocx.read_paths(file, None if kind == "reactive flux" else system.states)
    assert np.allclose([frames.xyz[[0, -1], 0, 0] for frames in transitions], expected)
    assert 0 < len(expected) < len(ends)
    if kind == "S-shooting":
        with pytest.raises(ValueError, match="does not define two states"):
            ocx.read_paths(file)


def test_starting_points_come_from_trajectory_of_file_without_steps(system, storage):
    storage.save(system.path(xs := np.linspace(-1, 1, 20)))
    frames = ocx.starting_points(close_storage(storage), 5, progress=False).frames
    assert len(frames) == 5
    assert np.isin(frames.xyz[:, 0, 0], xs.astype(np.float32)).all()


@pytest.mark.parametrize("base", [paths.NoModification, paths.RandomVelocities])
@pytest.mark.parametrize("create", [campaigns.create_committor_run, campaigns.create_path_sampling])
def test_read_shots_does_not_trust_modifier_by_name(system, storage, base, create, monkeypatch):
    # A real subclass would replace OPS's own class for the rest of the test session.
    system.randomizer = base()
    monkeypatch.setattr(base, "__call__", lambda _, snapshot: snapshot.copy())
    expected = run_simulation(system, storage, 3, create)
    for store in ("pathsimulators", "pathmovers"):
        variable = storage.variables[f"{store}_json"]
        for row, text in enumerate(variable[:]):
            variable[row] = text.replace("NoModification", "RandomVelocities")
    file = close_storage(storage)
    with pytest.raises(ValueError, match="user-defined modifier RandomVelocities"):
        ocx.read_shots(file)
    assert count_outcomes(file, randomizers=["RandomVelocities"]) == expected


class FourSiteWater:
    """Four TIP4P-Ew molecules in vacuum, with states on the distance between two of them."""

    def __init__(self, temperature=300, properties=None):
        force_field = app.ForceField("tip4pew.xml")
        modeller = app.Modeller(app.Topology(), [])
        modeller.addSolvent(force_field, model="tip4pew", numAdded=4)
        system = force_field.createSystem(modeller.topology)
        topology = paths.engines.MDTrajTopology(md.Topology.from_openmm(modeller.topology))
        integrator = openmm.LangevinMiddleIntegrator(temperature, 1, 0.002)
        integrator.setRandomNumberSeed(1)
        self.engine = ops_openmm.Engine(topology, system, integrator)
        self.engine.initialize("Reference")
        self.engine.openmm_properties = properties or {}
        self.engine.simulation.context.setPositions(modeller.positions)
        self.points = [self.engine.current_snapshot]
        cv = paths.MDTrajFunctionCV(
            "d", md.compute_distances, topology, atom_pairs=[[0, 4]], periodic=False
        )
        start = float(cv(self.points[0]))
        self.states = [
            paths.CVDefinedVolume(cv, 0, start - 0.005).named("A"),
            paths.CVDefinedVolume(cv, start + 0.005, 99).named("B"),
        ]
        self.real_atoms = [index for index in range(16) if not system.isVirtualSite(index)]
        self.beta = 1 / (temperature * unit.kelvin * unit.BOLTZMANN_CONSTANT_kB)
        self.randomizer = paths.RandomVelocities(self.beta, self.engine, self.real_atoms)


def test_read_shots_counts_redraw_of_all_atoms_but_virtual_sites(storage):
    system = FourSiteWater()
    expected = run_simulation(system, storage, 3)
    system.randomizer = paths.RandomVelocities(system.beta, system.engine, system.real_atoms[1:])
    run_simulation(system, storage, 2)
    with pytest.warns(UserWarning, match="2 moves.*only some of the atoms"):
        shots = ocx.read_shots(close_storage(storage))
    assert Counter(shots.table["outcome"]) == expected
    assert shots.dynamics.velocity_temperature == pytest.approx(300)
    assert shots.frames.is_periodic is False


def test_read_shots_refuses_different_temperatures_within_and_across_files(storage, tmp_path):
    first, same, hotter = FourSiteWater(300), FourSiteWater(300), FourSiteWater(600)
    same.states = hotter.states = first.states
    run_simulation(first, storage, 1)
    other_storage = paths.Storage(str(tmp_path / "other.nc"), "w")
    run_simulation(hotter, other_storage, 1)
    with pytest.raises(IncompatibleDataError, match="temperature is 300 in one and 600"):
        ocx.read_shots([storage, close_storage(other_storage)])
    run_simulation(same, storage, 1)
    assert len(ocx.read_shots(storage).table) == 2
    run_simulation(hotter, storage, 1)
    with pytest.raises(IncompatibleDataError, match=r"runs in.*temperature is 300 in one and 600"):
        ocx.read_shots(storage)


def test_read_shots_refuses_temperature_changed_on_stored_engine(system, storage):
    run_simulation(system, storage, 1)
    # OPS stores an engine once, so only the new randomizer shows the change.
    system.engine.options["integ"] = toy.LangevinBAOABIntegrator(0.1, temperature=2.0, gamma=2.0)
    system.randomizer = paths.RandomVelocities(beta=0.5)
    run_simulation(system, storage, 1)
    with pytest.raises(IncompatibleDataError, match="temperature is 1 in one and 2"):
        ocx.read_shots(storage)


def test_load_setup_keeps_stored_platform_and_properties(storage, monkeypatch):
    system = FourSiteWater(properties={"CpuThreads": "3"})
    # OPS's development branch stores this entry.
    to_dict = system.engine.to_dict
    monkeypatch.setattr(system.engine, "to_dict", lambda: to_dict() | {"platform": "CPU"})
    run_simulation(system, storage, 1)
    context = Dynamics.from_engine(ocx.load_setup(storage).engine).create_context()
    assert context.getPlatform().getPropertyValue(context, "Threads") == "3"
    assert context.getPlatform().getName() == "CPU"


@pytest.mark.parametrize("name", ["tis.nc", "tis.db"])
def test_load_setup_needs_no_trust_for_maximum_of_interface_cv(get_campaign, name):
    x = paths.FunctionCV("x", lambda snapshot: float(snapshot.xyz[0][0]))
    states = [paths.CVDefinedVolume(x, -np.inf, -0.6), paths.CVDefinedVolume(x, 0.6, np.inf)]
    sample = ocx.load_setup(get_campaign(name), states).active.samples[-1]
    assert sample.ensemble.cv_max.f is _cv_max_func
    assert sample.ensemble.cv_max(sample.trajectory) == sample.trajectory.xyz[:, 0, 0].max()


def test_bytecode_of_interface_maximum_is_replaced_by_ops_function():
    """Before Python 3.11, OPS stores the function as bytecode."""
    stored, other = (
        decode_netcdf({"_marshal": base64.b64encode(marshal.dumps(function.__code__)).decode()})
        for function in (_cv_max_func, compute_contact_fraction)
    )
    assert ObjectBuilder()(stored) is _cv_max_func
    assert describe_stored_code(other) == "Python bytecode"


def test_read_shots_samples_frames_throughout_the_states(system, storage):
    storage.save(system.path(np.linspace(-1.5, 1.5, 61)))
    shot_count = run_simulation(system, storage, 4).total()
    shots = ocx.read_shots(close_storage(storage))
    x = shots.state_frames.xyz[:, 0, 0]
    assert (abs(x) >= 0.6).all()
    assert np.array_equal(shots.state_labels, x > 0)
    assert (x.min(), x.max()) == pytest.approx((-1.45, 1.45))
    assert len(x) >= shot_count + 2 * 17
    assert np.allclose(shots.featurize(["x"]).state_samples.x[:, 0], x)


def test_read_shots_ignores_swaps_reversals_and_minus_moves(system, storage):
    left, right = system.states
    interfaces = paths.VolumeInterfaceSet(system.x, -np.inf, [-0.6, -0.3])
    scheme = paths.DefaultScheme(paths.MISTISNetwork([(left, interfaces, right)]), system.engine)
    two_way = paths.strategies.TwoWayShootingStrategy(system.randomizer, engine=system.engine)
    weights = paths.strategies.OrganizeByMoveGroupStrategy()
    weights.group_weights["minus"] = 1.0
    scheme.append([two_way, weights])
    minus_path = system.path([-0.7, -0.5, -0.7, -1.4, -0.7, -0.5, -0.7])
    samples = scheme.initial_conditions_from_trajectories([system.path(), minus_path])
    storage.save(system.points[0])
    sampler, log = paths.PathSampling(storage, scheme, samples), []
    sampler.save_frequency = 100
    campaigns.attach_engine_log(system, sampler, log)
    campaigns.run_quietly(sampler, 30)
    movers = [type(step.change.canonical.mover).__name__ for step in storage.steps[1:]]
    assert {"MinusMover", "ReplicaExchangeMover", "PathReversalMover"} <= {*movers}
    expected = [
        half["state"]
        for mover, step in zip(movers, log, strict=True)
        for half in step["halves"][: 2 if step["forward_first"] else 1]
        if "TwoWay" in mover
    ]
    shots = ocx.read_shots(close_storage(storage))
    assert Counter(shots.table["outcome"]) == Counter(expected)
    assert not any("partly written" in note for note in shots.notes)
    assert shots.state_frames.xyz[:, 0, 0].min() <= np.float32(-1.4)


def test_read_shots_counts_first_halves_if_a_third_state_can_end_a_trial(system, storage):
    y = system.create_cv("y", lambda snapshot: float(snapshot.xyz[0][1]))
    middle = paths.CVDefinedVolume(system.x, -0.6, 0.6)
    system.states.append((middle & paths.CVDefinedVolume(y, 0.4, np.inf)).named("up"))
    network = paths.TPSNetwork(system.states[0], system.states[1:])
    storage.save(system.points[0])
    sampler, log = campaigns.create_path_sampling(system, storage, network)[0], []
    campaigns.attach_engine_log(system, sampler, log)
    campaigns.run_quietly(sampler, 12)
    expected = Counter(step["halves"][0]["state"] for step in log)
    assert count_outcomes(close_storage(storage)) == expected


def test_read_shots_counts_every_step_lost_on_a_full_disk(tmp_path):
    run_script("full_disk.py", file := tmp_path / "full.nc", 20_000)
    with netCDF4.Dataset("image", memory=map_repaired_file(file) or map_file(file)) as dataset:
        step_count = len(dataset.dimensions["steps"])
    shots, log = ocx.read_shots(file), read_engine_log(file)
    skipped = re.search(rf"(\d+) of the {step_count} steps", " ".join(shots.notes))
    assert len(shots.table) + int(skipped[1] if skipped else 0) == step_count
    for shot in shots.table.itertuples():
        (half,) = log[shot.step]["halves"]
        assert (shot.outcome, shot.length) == (half["state"], half["frames"] - 1)
        assert np.allclose(shots.coordinates[shot.configuration].ravel(), half["start"], atol=1e-6)
