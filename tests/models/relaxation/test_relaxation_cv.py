import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mdtraj as md
import numpy as np
import openmm
import openpathsampling as paths
import pytest
from openmm import app, unit
from openpathsampling.engines import openmm as ops_openmm
from openpathsampling.engines import toy

import ops_committor_xai as ocx
from ops_committor_xai.frames.frames import Frames, as_frames
from ops_committor_xai.models.relaxation.runs import RelaxationRunner
from ops_committor_xai.systems import toys
from ops_committor_xai.systems.alanine import DIHEDRALS

PLATFORMS = [
    openmm.Platform.getPlatform(i).getName() for i in range(openmm.Platform.getNumPlatforms())
]


def build_engine(topology, system, integrator, platform=None):
    topology = paths.engines.MDTrajTopology(md.Topology.from_openmm(topology))
    engine = ops_openmm.Engine(topology, system, integrator, options={"n_steps_per_frame": 5})
    if platform:
        engine.initialize(platform)
    return engine


def build_oscillator(integrator, force=None):
    """Two atoms of mass 2, whose bond oscillates about 0.3 nm at sqrt(k) rad/ps."""
    topology, system = app.Topology(), openmm.System()
    for _ in range(2):
        topology.addAtom("C", app.element.carbon, topology.addResidue("X", topology.addChain()))
        system.addParticle(2.0)
    if force is None:
        force = openmm.CustomBondForce("k/2*(r - 0.3)^2")
        force.addGlobalParameter("k", 100.0)
        force.addBond(0, 1)
    system.addForce(force)
    system.addForce(openmm.AndersenThermostat(300, 500))
    engine = build_engine(topology, system, integrator, "Reference")
    frames = Frames(np.array([[[0, 0, 0], [0.35, 0, 0]]], dtype=float), None, engine.topology)
    return engine, ocx.DistancesCV("r", engine.topology, [(0, 1)]), frames


@pytest.fixture(scope="module")
def system():
    return ocx.alanine_dipeptide(seed=0)


@pytest.fixture(scope="module")
def frames(system):
    system.engine.current_snapshot = system.snapshot
    return as_frames([system.engine.generate_next_frame() for _ in range(6)])


@pytest.fixture
def relaxed_counts(monkeypatch):
    """The number of frames in each forward task of this process."""
    counts, run_forward = [], RelaxationRunner.run_forward

    def count_and_run(self, task):
        counts.append(len(task.xyz))
        return run_forward(self, task)

    monkeypatch.setattr(RelaxationRunner, "run_forward", count_and_run)
    return counts


def test_toy_relaxation_matches_closed_form():
    omega, masses, x = np.array([1.0, 3.0]), [1.0, 4.0], np.array([[[0.5, -0.2]]])
    topology = toy.Topology(2, masses, toy.HarmonicOscillator([1, 1], omega, [0, 0]))
    engine = toy.Engine({"integ": toy.LangevinBAOABIntegrator(0.005, 1.0, 9.0)}, topology)
    times = [0.7, 0.0, 0.2]
    cv = ocx.RelaxationCV("relaxed", engine, ocx.CoordinatesCV("x", 2), times)
    cosines = np.cos(np.outer(omega, times))
    assert cv.names[:2] == ["x0 at t = 0.7", "x0 at t = 0"]
    for copy in (cv, ocx.RelaxationCV.from_dict(cv.to_dict())):
        assert copy.compute(Frames(x))[0] == pytest.approx((x[0].T * cosines).ravel(), abs=1e-5)
    assert cv.compute_vjp(Frames(x), 1.0)[0, 0] == pytest.approx(cosines.sum(axis=1), abs=1e-4)


@pytest.mark.parametrize(
    "integrator",
    [
        openmm.LangevinMiddleIntegrator(300, 50, 0.001),
        openmm.NoseHooverIntegrator(300, 10, 0.001),
        openmm.VariableLangevinIntegrator(300, 50, 1e-4),
        openmm.MTSIntegrator(0.004, [(1, 1), (0, 4)]),
    ],
    ids=lambda integrator: type(integrator).__name__,
)
def test_openmm_relaxation_uses_context_parameters_and_no_thermostat(integrator):
    engine, distance, frames = build_oscillator(integrator)
    engine.simulation.context.setParameter("k", 400.0)
    cv = ocx.RelaxationCV("relaxed", engine, distance, [50, 130] * unit.femtosecond)
    assert cv.step_count == 130
    assert cv(frames)[0] == pytest.approx(0.3 + 0.05 * np.cos([1.0, 2.6]), abs=1e-5)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_relaxation_matches_velocity_verlet_on_each_platform(system, frames, platform):
    from openmmtools.integrators import VelocityVerletIntegrator

    integrator = VelocityVerletIntegrator(0.002)
    integrator.setConstraintTolerance(1e-8)
    reference = openmm.Platform.getPlatformByName("Reference")
    context = openmm.Context(system.engine.system, integrator, reference)
    context.setPositions(frames.xyz[0])
    context.applyConstraints(1e-8)
    integrator.step(40)
    xyz = context.getState(positions=True).getPositions(asNumpy=True)._value
    expected = md.compute_dihedrals(md.Trajectory(xyz, None), [DIHEDRALS["phi"]]).item()
    engine = ocx.alanine_dipeptide(platform=platform).engine
    cv = ocx.RelaxationCV("relaxed", engine, system.phi, [0.08])
    assert cv(frames)[0] == pytest.approx(expected, abs=1e-3)


def test_relaxation_ignores_velocities_and_leaves_engine_unchanged(system):
    cv = ocx.RelaxationCV("relaxed", system.engine, [system.phi, system.psi], [0.02, 0.04])
    before = system.engine.current_snapshot
    values = cv(system.randomizer(system.snapshot))
    assert np.array_equal(values, ocx.RelaxationCV.from_dict(cv.to_dict())(system.snapshot))
    state = system.engine.simulation.context.getState(positions=True)
    assert np.array_equal(state.getPositions(asNumpy=True)._value, before.xyz)


@pytest.fixture(scope="module")
def water():
    """Four-site water with a barostat, and a CV that involves a virtual site."""
    force_field, modeller = app.ForceField("tip4pew.xml"), app.Modeller(app.Topology(), [])
    modeller.addSolvent(force_field, "tip4pew", boxSize=openmm.Vec3(1.0, 1.0, 1.0))
    system = force_field.createSystem(modeller.topology, app.CutoffPeriodic, 0.45)
    system.addForce(openmm.MonteCarloBarostat(1, 300, 1))
    integrator = openmm.LangevinMiddleIntegrator(300, 1, 0.002)
    engine = build_engine(modeller.topology, system, integrator, "Reference")
    engine.simulation.context.setPositions(modeller.positions)
    engine.simulation.minimizeEnergy(maxIterations=10)
    distances = ocx.DistancesCV("r", engine.topology, [(0, 4), (3, 9)])
    return ocx.RelaxationCV("relaxed", engine, distances, [0, 0.01, 0.02]), as_frames(
        engine.current_snapshot
    )


def test_relaxation_is_invariant_to_wrapping(water):
    cv, frames = water
    wrapped = frames.replace(xyz=(frames.xyz + 0.37) % 1.0)
    assert cv(wrapped) == pytest.approx(cv(frames), abs=1e-6)


def assert_gradient_matches_differences(cv, frames, tolerance):
    generator = np.random.default_rng(0)
    cotangents = generator.normal(size=len(cv.columns))
    gradient = cv.compute_vjp(frames, cotangents)
    for direction in (generator.normal(size=frames.shape), gradient / np.abs(gradient).max()):
        plus, minus = (
            cv.compute(frames.replace(xyz=frames.xyz + h * direction)) for h in (1e-5, -1e-5)
        )
        expected = (plus - minus) @ cotangents / 2e-5
        error = (gradient * direction).sum(axis=(1, 2)) - expected
        assert np.abs(error).max() < tolerance * np.linalg.norm(gradient[0])


def test_backward_run_matches_finite_differences_with_constraints(system, frames):
    dihedrals = ocx.DihedralsCV("dihedrals", system.topology, quadruples=list(DIHEDRALS.values()))
    cv = ocx.RelaxationCV("relaxed", system.engine, dihedrals, [0, 0.03, 0.1])
    assert_gradient_matches_differences(cv, frames, 2e-3)


def test_backward_run_matches_finite_differences_with_virtual_sites(water):
    assert_gradient_matches_differences(*water, 2e-3)


@pytest.mark.parametrize("platform", PLATFORMS[1:])
def test_backward_run_agrees_between_platforms(system, frames, platform):
    expected, actual = (
        ocx.RelaxationCV("relaxed", engine, system.phi, [0.04, 0.1]).compute_vjp(frames[:1], 1.0)
        for engine in (system.engine, ocx.alanine_dipeptide(platform=platform).engine)
    )
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


def test_executors_give_the_values_of_one_process():
    system = toys.curved_wells(friction=1.0, n_spectators=0)
    frames = Frames(np.random.default_rng(0).normal(0, 0.3, (300, 1, 2)))
    arguments = "relaxed", system.engine, ocx.CoordinatesCV("x", 2), [0.1, 0.2]
    expected = ocx.RelaxationCV(*arguments)(frames)
    with ThreadPoolExecutor(2) as threads:
        for executor in (threads, 2):
            cv = ocx.RelaxationCV(*arguments, executor=executor)
            assert np.array_equal(cv(frames), expected)
            cv.configure()


def test_cache_file_resumes_after_truncation(system, frames, tmp_path, relaxed_counts):
    def evaluate(frames, times=(0.02,)):
        return ocx.RelaxationCV("relaxed", system.engine, system.phi, times, cache=path)(frames)

    path = tmp_path / "cache"
    evaluate(frames[[0, 1, 1, 0]])
    expected = evaluate(frames)
    assert np.array_equal(evaluate(frames), expected) and relaxed_counts == [2, 4]
    path.write_bytes(path.read_bytes()[:-3])
    assert np.array_equal(evaluate(frames), expected) and relaxed_counts == [2, 4, 4]
    assert not np.allclose(evaluate(frames, [0.04]), expected)


def test_cache_distinguishes_functions_of_one_name(system, frames, tmp_path):
    first, second = (
        ocx.RelaxationCV(
            "relaxed",
            system.engine,
            paths.FunctionCV("f", function),
            [0.02],
            cache=tmp_path / "cache",
        )(frames)
        for function in (lambda s: s.xyz[0], lambda s: 2 * s.xyz[0])
    )
    assert first.shape == (6, 3) and second == pytest.approx(2 * first)


def test_take_keeps_values_and_shortens_the_run(system, frames, relaxed_counts):
    cv = ocx.RelaxationCV("relaxed", system.engine, [system.phi, system.psi], [0.02, 0.04, 0.06])
    expected = cv(frames)[:, [4, 3]]
    subset = cv.take(["psi at 0.04 ps", 3], "subset")
    assert np.array_equal(subset(frames), expected) and relaxed_counts == [6]
    assert subset.step_count == 20 and subset.followed_features.names == ["psi"]
    assert np.array_equal(ocx.RelaxationCV.from_dict(subset.to_dict())(frames), expected)


def test_stored_definition_omits_python_force():
    engine, distance, frames = build_oscillator(
        openmm.VerletIntegrator(0.001), openmm.PythonForce(compute_harmonic_force)
    )
    cv = ocx.RelaxationCV("relaxed", engine, distance, [0.1])
    assert cv(frames) == pytest.approx(0.35 * np.cos(0.1 * 50**0.5), abs=1e-5)
    stored = ocx.RelaxationCV.from_dict(cv.to_dict())
    with pytest.raises(ValueError, match="Python code"):
        stored(frames)
    assert stored.configure(engine=engine)(frames) == cv(frames)


def compute_harmonic_force(state):
    x = state.getPositions(asNumpy=True)._value
    return 50 * (x**2).sum(), -100 * x


def test_ops_storage_restores_cv_without_torch(system, tmp_path):
    cv = ocx.RelaxationCV("relaxed", system.engine, system.phi, [0.04])
    storage = paths.Storage(str(tmp_path / "cv.nc"), "w", template=system.snapshot)
    storage.save([system.snapshot, cv])
    storage.close()
    script = (
        "import sys, ops_committor_xai, openpathsampling as paths; s = paths.Storage('cv.nc', 'r');"
        "print(s.cvs['relaxed'](s.snapshots[0]), 'torch' in sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    value, has_torch = result.stdout.split()[-2:]
    assert float(value) == pytest.approx(cv(system.snapshot), abs=1e-4) and has_torch == "False"


@pytest.mark.parametrize("times", [[], [-0.1], [np.nan], [1e6], [0.0201, 0.0202]])
def test_invalid_times_are_refused(system, times):
    with pytest.raises(ValueError, match="times"):
        ocx.RelaxationCV("relaxed", system.engine, system.phi, times)


def test_frames_of_another_system_or_unit_are_refused(system, frames):
    cv = ocx.RelaxationCV("relaxed", system.engine, system.phi, [0.04])
    with pytest.raises(ValueError, match=r"\(22, 3\), but these frames have \(10, 3\)"):
        cv(Frames(frames.xyz[:, :10]))
    with pytest.raises(ValueError, match=r"unstable.*nm"):
        cv(frames.replace(xyz=10 * frames.xyz))
