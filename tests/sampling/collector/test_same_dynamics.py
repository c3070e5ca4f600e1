import io
import shutil
from pathlib import Path

import mdtraj as md
import numpy as np
import openmm
import openpathsampling as paths
import pytest
from openmm import app, unit
from openpathsampling.engines import openmm as ops_openmm

from ops_committor_xai import CommittorCollector, load_setup, read_shots
from ops_committor_xai.cvs.volumes import compute_state_key, upgrade_state_key
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.sampling.collector.collector import create_shooter
from ops_committor_xai.sampling.engines.velocities import MaxwellBoltzmann
from ops_committor_xai.systems.toys import two_wells
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.units import BOLTZMANN, strip_units
from tests.data.test_dynamics import POSITIONS, build_bonds, build_engine, build_nonbonded

VERSION_1 = Path(__file__).parents[2] / "io" / "version_1.shots"


def collect(engine, states, frames, path=None, n_shots=2, **options):
    return CommittorCollector(engine, states, path, **options).run(frames, n_shots)


def with_langevin(peptide, temperature=300, friction=1):
    integrator = openmm.LangevinMiddleIntegrator(temperature, friction, 0.002)
    return peptide.engine.from_new_options(integrator)


def build_x_states(name, function):
    cv = paths.CoordinateFunctionCV(name, function)
    return [paths.CVDefinedVolume(cv, -np.inf, -0.8), paths.CVDefinedVolume(cv, 0.8, np.inf)]


def record_frames(engine, n_shots, length, positions=POSITIONS, **options):
    """Return the frames of shots that never commit, with shape (shots, frames, atoms, 3)."""
    frames = []
    cv = paths.FunctionCV("x", lambda snapshot: frames.append(snapshot.xyz) or 0.0)
    states = [paths.CVDefinedVolume(cv, -2, -1), paths.CVDefinedVolume(cv, 1, 2)]
    options = {"max_length": length, "max_failures": 1, "state_fraction": 0, "seed": 0, **options}
    with pytest.warns(UserWarning, match="entered no state"):
        shots = collect(
            engine, states, Frames(positions[None], 3 * np.eye(3)[None]), None, n_shots, **options
        )
    assert (shots.table["outcome"] == "uncommitted").all()
    return np.reshape(frames[-n_shots * length :], (n_shots, length, -1, 3))


def test_merge_rejects_other_temperature_unless_it_is_a_feature(peptide, tmp_path):
    cold, hot = (
        collect(
            with_langevin(peptide, t), peptide.states, [peptide.snapshot], tmp_path / f"{t}.shots"
        )
        for t in (300, 600)
    )
    with pytest.raises(IncompatibleDataError, match="temperature is 300 in one and 600"):
        read_shots([tmp_path / "300.shots", tmp_path / "600.shots"])
    labeled = cold.with_conditions(temperature=300)
    data = read_shots([labeled, hot.with_conditions(temperature=600)]).featurize([peptide.phi])
    assert data.x[:, -1].tolist() == [300, 600]
    assert data.counts.tolist() == [*cold.counts.tolist(), *hot.counts.tolist()]
    with pytest.raises(IncompatibleDataError, match="different dynamics"):
        labeled + hot.with_conditions(temperature=300)
    with pytest.raises(IncompatibleDataError, match="different conditions"):
        labeled + hot


def test_merge_rejects_other_potential(wells, well_frames):
    steeper = two_wells(n_spectators=0, friction=2.5, barrier=12).engine
    first, second = (collect(e, wells.states, well_frames) for e in (wells.engine, steeper))
    with pytest.raises(IncompatibleDataError, match=r"potential .* 11 in one and 12"):
        first + second


def test_states_are_compared_by_their_functions(wells, well_frames, tmp_path):
    definitions = {
        "first": build_x_states("op", lambda s: s.xyz[0][0]),
        "renamed": build_x_states("x", lambda s: float(s.coordinates[0, 0])),
        "redefined": build_x_states("op", lambda s: 2 * s.xyz[0][0] + 0.7),
    }
    for name, states in definitions.items():
        collect(wells.engine, states, well_frames, tmp_path / name)
    assert read_shots([tmp_path / "first", tmp_path / "renamed"]).n_shots == 16
    assert (
        collect(wells.engine, definitions["renamed"], well_frames, tmp_path / "first").n_shots == 8
    )
    with pytest.raises(IncompatibleDataError, match="op is not the same function"):
        read_shots([tmp_path / "first", tmp_path / "redefined"])
    with pytest.raises(IncompatibleDataError, match="op is not the same function"):
        read_shots(tmp_path / "first", states=definitions["redefined"])


@pytest.mark.parametrize(
    "bounds",
    [
        (-np.pi, -0.2, -np.pi, np.pi),
        (2, np.pi, -np.pi, np.pi),
        (-180, 0, -180, 180),
        (0, 90, 0, 360),
    ],
)
def test_state_key_survives_reloading_a_bound_at_the_period_edge(peptide, bounds):
    volume = paths.PeriodicCVDefinedVolume(peptide.phi, *bounds)
    expected = compute_state_key(volume)
    for _ in range(2):
        volume = type(volume).from_dict(volume.to_dict())
        assert compute_state_key(volume) == expected
        cv = expected.split(" <= ")[1].rpartition(" < ")[0]
        version_1_key = f"{volume.lambda_min:.7g} <= {cv} < {volume.lambda_max:.7g}"
        assert upgrade_state_key(version_1_key) == expected


def test_version_1_file_resumes_and_merges_only_with_its_dynamics(peptide, tmp_path):
    path, old = shutil.copy(VERSION_1, tmp_path), read_shots(VERSION_1)
    other = with_langevin(peptide, friction=7)
    with pytest.raises(IncompatibleDataError, match="integrator"):
        collect(other, peptide.states, old.frames, path)
    with pytest.raises(IncompatibleDataError, match="integrator"):
        old + collect(other, peptide.states, old.frames)
    assert (old + collect(peptide.engine, peptide.states, old.frames)).n_shots == 14
    assert collect(peptide.engine, peptide.states, old.frames, path, 8).n_shots == 16
    resumed = read_shots(path)
    assert resumed.dynamics.kind == "openmm"
    assert (old + resumed).n_shots == 16


def test_variable_integrator_resumes_after_it_has_run(peptide, tmp_path):
    engine = peptide.engine.from_new_options(openmm.VariableLangevinIntegrator(300, 1, 1e-3))
    engine.initialize("Reference")
    collect(engine, peptide.states, [peptide.snapshot], tmp_path / "a.shots", 1)
    engine.current_snapshot = peptide.snapshot
    engine.generate_next_frame()
    assert collect(engine, peptide.states, [peptide.snapshot], tmp_path / "a.shots").n_shots == 2


def build_drift_engine(**options):
    """An engine that moves x by its parameter ``shift`` per step, and then adds 1 to ``shift``."""
    field = openmm.CustomExternalForce("0*shift")
    field.addGlobalParameter("shift", 0)
    integrator = openmm.CustomIntegrator(0.001)
    integrator.addGlobalVariable("step_count", 0)
    integrator.addComputePerDof("x", "x + 0.001*(shift + step_count)")
    integrator.addComputeGlobal("shift", "shift + 1")
    integrator.addComputeGlobal("step_count", "step_count + 1")
    return build_engine(field, integrator=integrator, steps=1, **options)


def test_each_shot_starts_with_the_contexts_parameters_and_integrator_variables():
    frames = record_frames(build_drift_engine(context={"shift": 5}), 3, 2, temperature=300)
    np.testing.assert_allclose(frames[:, :, 0, 0], [[0.005, 0.012]] * 3)


def test_collector_adopts_parameter_changed_between_calls(peptide, tmp_path):
    engine = with_langevin(peptide)
    collector = CommittorCollector(engine, peptide.states, tmp_path / "a.shots")
    collector.run([peptide.snapshot], 1)
    engine.integrator.setTemperature(350)
    with pytest.raises(IncompatibleDataError, match="temperature is 300 in one and 350"):
        collector.run([peptide.snapshot], 2)


def test_integrator_with_python_step_method_is_not_copied(peptide):
    class CountingIntegrator(openmm.LangevinMiddleIntegrator):
        step_count = 0

        def step(self, steps):
            self.step_count += steps
            super().step(steps)

    engine = peptide.engine.from_new_options(CountingIntegrator(300, 1, 0.002))
    shots = collect(engine, peptide.states, [peptide.snapshot], state_fraction=0)
    assert engine.integrator.step_count == shots.table["length"].sum() * engine.n_steps_per_frame


def test_velocities_ignore_forces_that_are_not_integrated():
    def run_shots(*forces):
        integrator = openmm.CompoundIntegrator()
        integrator.addIntegrator(openmm.VerletIntegrator(0.002))
        integrator.getIntegrator(0).setIntegrationForceGroups({0})
        engine = build_engine(build_bonds(), *forces, integrator=integrator)
        return record_frames(engine, 2, 1, temperature=300)

    monitor = build_bonds(1e6, [(0, 3)])
    monitor.setForceGroup(1)
    np.testing.assert_allclose(run_shots(monitor), run_shots(), atol=1e-9)


def test_shots_use_the_thermostat_temperature_of_the_context(peptide):
    thermostat = openmm.AndersenThermostat(500, 10)
    options = {
        "integrator": openmm.VerletIntegrator(0.002),
        "context": {"AndersenTemperature": 300},
    }
    config = CommittorCollector(build_engine(thermostat, **options), peptide.states).config
    assert create_shooter(config).maxwell.temperature == 300
    assert config.dynamics.create_context().getParameter("AndersenTemperature") == 300


def test_molecule_without_topology_bonds_is_joined():
    engine = build_engine(build_bonds(3e5), build_nonbonded())
    frames = record_frames(engine, 1, 2, (POSITIONS - 0.1) % 3)
    np.testing.assert_allclose(
        np.linalg.norm(np.diff(frames[0, -1, :3], axis=0), axis=1), 0.15, atol=0.02
    )


@pytest.mark.parametrize("forces", [[build_bonds], [build_nonbonded]])
def test_run_rejects_angstroms(peptide, forces):
    engine = build_engine(*(build() for build in forces))
    with pytest.raises(IncompatibleDataError, match="Å"):
        collect(engine, peptide.states, Frames(10 * POSITIONS[None], 30 * np.eye(3)[None]))


def test_shots_of_a_nonperiodic_system_are_marked(peptide, tmp_path):
    collect(peptide.engine, peptide.states, [peptide.snapshot], tmp_path / "a.shots")
    assert read_shots(tmp_path / "a.shots").frames.is_periodic is False


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_drude_nose_hoover_pairs_start_at_drude_temperature(is_reloaded):
    force_field, box = app.ForceField("swm4ndp.xml"), app.Modeller(app.Topology(), [])
    box.addSolvent(app.ForceField("tip3p.xml"), boxSize=openmm.Vec3(1.2, 1.2, 1.2))
    box.addExtraParticles(force_field)
    system = force_field.createSystem(box.topology)
    integrator = openmm.DrudeNoseHooverIntegrator(300, 1, 1, 10, 0.0005)
    integrator = openmm.XmlSerializer.clone(integrator) if is_reloaded else integrator
    topology = paths.engines.MDTrajTopology(md.Topology.from_openmm(box.topology))
    engine = ops_openmm.Engine(topology, system, integrator)
    engine.initialize("Reference")
    engine.simulation.context.setPositions(box.positions)
    maxwell = MaxwellBoltzmann(engine)
    velocities = strip_units(maxwell.randomize_snapshot(engine.current_snapshot, 1).velocities)
    drude = next(force for force in system.getForces() if isinstance(force, openmm.DrudeForce))
    pairs = np.array([drude.getParticleParameters(i)[:2] for i in range(drude.getNumParticles())])
    reduced_masses = 1 / (1 / maxwell.masses[pairs]).sum(axis=1)
    energies = reduced_masses * (velocities[pairs[:, 0]] - velocities[pairs[:, 1]]) ** 2
    assert energies.mean() / BOLTZMANN == pytest.approx(1, abs=0.6)


def test_campaign_with_bound_at_minus_pi_merges_with_its_shots(peptide, tmp_path):
    states = [
        paths.PeriodicCVDefinedVolume(peptide.phi, *bounds, -np.pi, np.pi).named(name)
        for name, bounds in {"A": (-np.pi, -0.2), "B": (0.2, 2.2)}.items()
    ]
    engine, campaign = with_langevin(peptide), tmp_path / "run.nc"
    engine.initialize("Reference")
    storage = paths.Storage(str(campaign), "w", template=peptide.snapshot)
    randomizer = paths.RandomVelocities(
        1 / (300 * unit.kelvin * unit.BOLTZMANN_CONSTANT_kB), engine
    )
    simulation = paths.CommittorSimulation(storage, engine, states, randomizer, [peptide.snapshot])
    simulation.output_stream = io.StringIO()
    simulation.run(2)
    storage.close()
    setup = load_setup(campaign)
    shots = collect(setup.engine, setup.states, [peptide.snapshot])
    assert read_shots([campaign, shots, collect(engine, states, [peptide.snapshot])]).n_shots == 6
    with pytest.raises(IncompatibleDataError, match="friction is 1 in one and 7"):
        read_shots(
            [campaign, collect(with_langevin(peptide, friction=7), states, [peptide.snapshot])]
        )
    campaign.unlink()
