import copy
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mdtraj as md
import numpy as np
import openmm
import pytest
from openpathsampling.engines import openmm as ops_openmm

import ops_committor_xai as ocx
from benchmarks.reference import tilted
from ops_committor_xai.frames.frames import as_frames


def test_run_resumes_truncated_file_and_adds_windows(tmp_path):
    path = tmp_path / "windows.umbrella"
    first = tilted.sample_windows([-0.1, 0.0], 20, path=path)
    longer = tilted.sample_windows([-0.1, 0.0], 50, path=path)
    assert longer.counts.tolist() == [50, 50]
    assert np.array_equal(longer.values[:20], first.values[:20])

    path.write_bytes(path.read_bytes()[:-100])  # as a kill in the middle of a write leaves it
    assert ocx.read_umbrella(path).counts.tolist() == [50, 20]
    resumed = tilted.sample_windows([0.1, 0.0, -0.1], 50, path=path)
    assert resumed.windows.centers.ravel().tolist() == [-0.1, 0.0, 0.1]
    assert np.array_equal(resumed.values[:100], longer.values)


def test_samples_read_configurations_lazily(tmp_path):
    path, u = tmp_path / "windows.umbrella", tilted.Projection("u", tilted.U)
    for n_samples in (7, 12, 30):
        samples = tilted.sample_windows([-0.1, 0.0], n_samples, path=path)
    stale = ocx.read_umbrella(shutil.copy(path, tmp_path / "copy"))
    (tmp_path / "copy").write_bytes(bytes(path.stat().st_size))
    with pytest.raises(ValueError, match="overwritten"):
        stale.evaluate_cv(u)

    path.unlink()
    values = samples.values[:, 0]
    for rows in (-1, [59, 3, 3, 31, -50], slice(50, 2, -7), values > -0.05, slice(0)):
        assert u(samples.frames[rows]) == pytest.approx(np.atleast_1d(values[rows]), abs=1e-6)
    assert pickle.loads(pickle.dumps(samples)).evaluate_cv(u) == pytest.approx(values, abs=1e-6)


def test_run_rejects_and_preserves_file_of_other_dynamics(tmp_path):
    path = tmp_path / "windows.umbrella"
    tilted.sample_windows([0.0], 5, path=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="another temperature"):
        tilted.sample_windows(
            [0.0], 9, path=path, engine=tilted.build_engine(tilted.build_integrator(350))
        )
    with pytest.raises(ValueError, match="coordinates"):
        tilted.sample_windows([0.0], 9, path=path, on="x")
    for integrator in (
        openmm.LangevinMiddleIntegrator(300, 1, 0.008),
        openmm.BrownianIntegrator(300, 10, 0.008),
    ):
        with pytest.raises(ocx.IncompatibleDataError, match="other dynamics"):
            tilted.sample_windows([0.0], 9, path=path, engine=tilted.build_engine(integrator))
    with pytest.raises(ocx.IncompatibleDataError, match="other dynamics or restraints"):
        tilted.sample_windows([0.0], 9, path=path, restraints=[tilted.build_bias("z^2").force])
    same_name = ocx.BiasCoordinate("u", tilted.build_bias("x").force)
    with pytest.raises(ocx.IncompatibleDataError, match="other coordinates"):
        ocx.UmbrellaSampler(tilted.build_engine(), same_name, path, steps_per_sample=15).run(
            ocx.read_umbrella(path).frames, [0.0], 8000, 9
        )
    assert path.read_bytes() == before


def test_read_umbrella_reads_version_1():
    samples = ocx.read_umbrella(Path(__file__).with_name("version1.umbrella"))
    assert samples.counts.tolist() == [4, 4]
    assert samples.evaluate_cv(tilted.Projection("u", tilted.U)) == pytest.approx(
        samples.values[:, 0]
    )


def test_run_resumes_version_1_file_and_then_checks_integrator(tmp_path):
    path = shutil.copy(Path(__file__).with_name("version1.umbrella"), tmp_path)
    before = ocx.read_umbrella(path)
    with pytest.raises(ocx.IncompatibleDataError, match="another system"):
        tilted.sample_windows([-0.1], 6, path=path, restraints=[tilted.build_bias("z^2").force])
    after = tilted.sample_windows([-0.1, -0.08], 6, path=path)
    assert np.array_equal(after.values.reshape(2, 6)[:, :4], before.values.reshape(2, 4))
    engine = tilted.build_engine(openmm.LangevinMiddleIntegrator(300, 1, 0.008))
    with pytest.raises(ocx.IncompatibleDataError, match="friction"):
        tilted.sample_windows([-0.1], 9, path=path, engine=engine)


def test_run_uses_temperature_and_parameters_of_context():
    system, force = openmm.System(), openmm.CustomExternalForce("k / 2 * (x^2 + y^2 + z^2)")
    force.addGlobalParameter("k", 100)
    force.addParticle(system.addParticle(12))
    system.addForce(force)
    system.addForce(openmm.AndersenThermostat(600, 10))
    base = tilted.build_engine()
    engine = ops_openmm.Engine(
        base.topology, system, openmm.VerletIntegrator(0.008), options=base.options
    )
    engine.initialize("Reference")
    engine.simulation.context.setParameter("k", 2000)
    engine.simulation.context.setParameter(openmm.AndersenThermostat.Temperature(), 300)
    samples = tilted.sample_windows([0.0], 3000, stiffness=1000, engine=engine)
    assert samples.temperature == 300
    assert samples.values.var() == pytest.approx(tilted.KT / 3000, rel=0.15)


def test_run_joins_molecule_by_bonds_of_system():
    base = ocx.alanine_dipeptide()
    system, topology = copy.deepcopy(base.engine.system), base.topology.mdtraj.copy()
    topology._bonds.clear()
    nonbonded = next(f for f in system.getForces() if isinstance(f, openmm.NonbondedForce))
    nonbonded.setNonbondedMethod(nonbonded.CutoffPeriodic)
    system.setDefaultPeriodicBoxVectors(*3 * np.eye(3))
    integrator = openmm.LangevinMiddleIntegrator(300, 1, 0.002)
    engine = ops_openmm.Engine(
        type(base.topology)(topology), system, integrator, options=base.engine.options
    )
    xyz = as_frames(base.snapshot).xyz
    split = md.Trajectory((xyz - xyz.mean(axis=1)) % 3, topology, [0], [[3] * 3], [[90] * 3])
    phi = ocx.BiasCoordinate.dihedral("phi", [4, 6, 8, 14])
    samples = ocx.UmbrellaSampler(engine, phi, seed=0).run(split, [0.0], 500, 10, equilibration=0.3)
    assert np.ptp(samples.frames.xyz, axis=1).max() < 1.2
    assert np.abs(samples.values).max() < 0.5


def test_executor_gives_windows_independent_noise():
    with ThreadPoolExecutor(2) as executor:
        samples = tilted.sample_windows([0.1, 0.1], 200, executor=executor)
    first, second = samples.values.reshape(2, -1)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.3
    assert first.mean() == pytest.approx(0.1, abs=0.01)


def test_dihedral_window_is_periodic_and_preserves_engine():
    system = ocx.alanine_dipeptide()
    before = openmm.XmlSerializer.serialize(system.engine.system)
    psi = ocx.BiasCoordinate.dihedral("psi", [6, 8, 14, 16])
    samples = ocx.UmbrellaSampler(system.engine, psi, seed=0).run(system.snapshot, [np.pi], 500, 60)
    values = samples.evaluate_cv("psi")
    assert values.min() < -3 and values.max() > 3
    assert samples.windows.compute_bias_energies(samples.values).max() < 30
    assert samples.evaluate_cv(system.psi) == pytest.approx(values, abs=1e-4)
    assert openmm.XmlSerializer.serialize(system.engine.system) == before


def test_run_biases_exported_formula(alanine_campaign):
    system = ocx.alanine_dipeptide()
    features = [ocx.DihedralsCV("dihedrals", system.topology)]
    model = ocx.CommittorTrainer(features, "linear", progress=False).fit(alanine_campaign)
    formula = ocx.Explainer(model, alanine_campaign).distill(2, exportable=True).best
    q = ocx.BiasCoordinate("q", formula.to_openmm(system.engine.system))
    sampler = ocx.UmbrellaSampler(system.engine, q, seed=0)
    samples = sampler.run(system.snapshot, [0.0], 300, 40, equilibration=1)
    assert samples.evaluate_cv("q") == pytest.approx(formula.q(samples.frames), abs=1e-3)
    assert np.abs(samples.values).max() < 0.6


def test_hydration_restraint_is_zero_while_named_waters_are_nearest():
    def compute_energy(distances):
        system = openmm.System()
        for _ in range(8):
            system.addParticle(16)
        for force in ocx.hydration_restraint(0, range(1, 6), 6, range(1, 8)):
            system.addForce(copy.copy(force))
        platform = openmm.Platform.getPlatformByName("Reference")
        context = openmm.Context(system, openmm.VerletIntegrator(1), platform)
        context.setPositions(np.outer([0, *distances], [1, 0, 0]))
        return context.getState(getEnergy=True).getPotentialEnergy()._value

    assert compute_energy([0.2] * 5 + [0.35, 0.36]) == 0
    assert compute_energy([0.2] * 5 + [0.35, 0.30]) > 10
    assert compute_energy([0.2] * 4 + [0.3, 0.35, 0.36]) > 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"centers": [0.0], "on": "xy"}, "a value for each of x, y"),
        ({"centers": [0.0, 0.1], "stiffness": [1, 2, 3]}, "stiffness has shape"),
        ({"centers": [np.nan]}, "must be finite"),
        ({"centers": [0.1], "stiffness": 1e9}, "Lower the stiffness"),
    ],
)
def test_run_rejects_invalid_windows(options, message):
    with pytest.raises(ValueError, match=message):
        tilted.sample_windows(n_samples=5, **options)


def test_sampler_requires_thermostat():
    with pytest.raises(ValueError, match="need a thermostat"):
        tilted.sample_windows([0.0], 5, engine=tilted.build_engine(openmm.VerletIntegrator(0.001)))
