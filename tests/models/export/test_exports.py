"""A model's gradient, OpenMM force and PLUMED input, against finite differences and each other."""

import copy
import shutil
import subprocess

import mdtraj as md
import numpy as np
import openmm
import openpathsampling as paths
import pytest
from numpy.testing import assert_allclose
from openmm import app, unit
from torch import nn

import ops_committor_xai as ocx
from benchmarks.reference.random_models import build_random_model
from benchmarks.reference.solutions import BOXES, build_peptide, build_solution, wrap_atoms
from ops_committor_xai.cvs.base import NoGradientError
from ops_committor_xai.cvs.symmetrized import SymmetrizedCV
from ops_committor_xai.frames.frames import Frames, as_frames
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.units import strip_units
from tests.cvs.test_geometry import load_as_version_1
from tests.cvs.test_gradients import build_potentials

REFERENCE = openmm.Platform.getPlatformByName("Reference")
requires_plumed = pytest.mark.skipif(not shutil.which("plumed"), reason="PLUMED is not installed")


def build_empty_system(frames):
    system = openmm.System()
    for _ in range(frames.n_atoms):
        system.addParticle(1)
    system.setDefaultPeriodicBoxVectors(*frames.box[0])
    force = openmm.CustomBondForce("r")
    force.setUsesPeriodicBoundaryConditions(frames.is_periodic is not False)
    system.addForce(force)
    return system


def evaluate_in_openmm(force, system, frames):
    system = copy.deepcopy(system)
    system.addForce(force)
    context = openmm.Context(system, openmm.VerletIntegrator(0.001), REFERENCE)
    q, gradient = [], []
    for xyz, box in zip(frames.xyz, frames.box, strict=True):
        context.setPeriodicBoxVectors(*box)
        context.setPositions(xyz)
        state = context.getState(energy=True, forces=True)
        q.append(strip_units(state.getPotentialEnergy()))
        gradient.append(-strip_units(state.getForces(asNumpy=True)))
    return np.array(q), np.array(gradient)


def evaluate_in_plumed(text, frames, directory):
    lines = [
        f"{frames.n_atoms}\n{' '.join(map(str, box.ravel()))}\n"
        + "".join(f"X {x} {y} {z}\n" for x, y, z in xyz)
        for xyz, box in zip(frames.xyz, frames.box, strict=True)
    ]
    (directory / "frames.xyz").write_text("".join(lines))
    (directory / "plumed.dat").write_text(
        f"{text}BIASVALUE ARG=q\nPRINT ARG=q FILE=COLVAR FMT=%.10f\n", encoding="utf-8"
    )
    command = (
        "plumed --no-mpi driver --ixyz frames.xyz --dump-forces forces --dump-forces-fmt %.10f"
    )
    result = subprocess.run(command.split(), cwd=directory, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr[-1000:]
    rows = [line.split() for line in (directory / "forces").read_text().splitlines()]
    forces = np.array([row[1:] for row in rows if row[0] == "X"], float)
    return np.loadtxt(directory / "COLVAR", ndmin=2)[:, 1], -forces.reshape(frames.xyz.shape)


def assert_matches_model(model, frames, q, gradient):
    assert_allclose(q, model.q(frames), atol=2e-4)
    expected = model.compute_gradient(frames)
    assert np.abs(expected).max() > 0.1
    assert_allclose(gradient, expected, atol=1e-5 * np.abs(expected).max())


@pytest.fixture(scope="module")
def peptides():
    """Two whole chains, each longer than half of a triclinic box."""
    whole = build_peptide([20, 20])
    xyz = whole.xyz.copy()
    xyz[:, 100:] += 3.5 * BOXES["triclinic"][1]
    return Frames(xyz, np.tile(3.5 * BOXES["triclinic"], (3, 1, 1)), whole.topology, True)


def build_geometric_cvs(topology):
    ops_topology = paths.engines.MDTrajTopology(topology)
    return [
        ocx.DistancesCV("r", topology, [(0, 99), (0, 100)]),
        ocx.AnglesCV("angle", topology, [(0, 1, 2), (0, 50, 99)]),
        ocx.DihedralsCV("dihedrals", topology, quadruples=[(2, 5, 6, 7), (0, 31, 62, 93)]),
        SymmetrizedCV(ocx.DistancesCV("mean", topology, [(3, 104), (4, 104)]), [[0, 1]], -6),
        paths.MDTrajFunctionCV("folded", md.compute_distances, ops_topology, atom_pairs=[[0, 98]]),
        paths.MDTrajFunctionCV(
            "plain", md.compute_distances, ops_topology, atom_pairs=[[0, 101]], periodic=False
        ),
        paths.MDTrajFunctionCV("bend", md.compute_angles, ops_topology, angle_indices=[[0, 97, 5]]),
        load_as_version_1(ocx.DistancesCV("version 1", topology, [(1, 96)])),
    ]


@pytest.fixture(scope="module")
def solution():
    return wrap_atoms(build_solution("triclinic", side=5, sites=4), np.random.default_rng(0))


def build_pair_sum_cvs(topology):
    return [
        ocx.CoordinationCV("n", topology, [0, 2], "name O", 0.32),
        ocx.ACSFCV.ion_pair("g2", topology, 0, 1, g2=[(200, 0.3)], g5=[]),
        build_potentials(topology),
    ]


def build_solvent_cvs(topology):
    shell = ocx.HydrationShellCV("shell", topology, 0, 1, n_waters=2)
    return [
        ocx.WaterDensityCV("rho", topology, 0, 1),
        ocx.BridgingWatersCV("N_B", topology, 0, 1, radius=0.36),
        ocx.HydrationDistanceCV("s6", topology, 0, exchanging=90),
        ocx.ExchangeCoordinateCV("lambda", topology, 0, 1),
        ocx.ExchangeAngleCV("alpha", topology, 0, 1, exchanging=90),
        ocx.Features([shell]).select_differentiable(),
    ]


@pytest.mark.parametrize("activation", [nn.Tanh, nn.LeakyReLU, nn.SELU, nn.Softplus, nn.SiLU])
@pytest.mark.parametrize("state_names", ["AB", "ABC"])
def test_compute_gradient_matches_finite_differences_of_q(peptides, activation, state_names):
    cvs = build_geometric_cvs(peptides.topology)[:4]
    model = build_random_model(cvs, peptides, (5, 3), activation, state_names)
    direction = np.random.default_rng(0).normal(size=peptides.xyz.shape)
    forward, backward = (
        model.q(Frames(peptides.xyz + step * direction, peptides.box)).reshape(3, -1)[
            :, len(state_names) - 2
        ]
        for step in (2e-5, -2e-5)
    )
    gradient = model.compute_gradient(peptides, state="B")
    assert_allclose((gradient * direction).sum(axis=(1, 2)), (forward - backward) / 4e-5, atol=0.05)
    assert np.abs(forward - backward).max() > 1e-4


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("is_periodic", [True, False])
def test_to_openmm_matches_geometric_model(peptides, is_periodic, native):
    frames = peptides
    if not is_periodic:
        frames = Frames(frames.xyz, np.tile(2 * np.eye(3), (3, 1, 1)), frames.topology, False)
    model = build_random_model(build_geometric_cvs(frames.topology), frames, (2,), nn.Softplus)
    system = build_empty_system(frames)
    for first, second in frames.topology.bonds:
        system.getForce(0).addBond(first.index, second.index, [])
    system.getForce(0).setEnergyFunction("0")
    force = model.to_openmm(system, native=native)
    assert isinstance(force, openmm.PythonForce) != native
    assert force.usesPeriodicBoundaryConditions() == is_periodic
    assert_matches_model(model, frames, *evaluate_in_openmm(force, system, frames))


@pytest.mark.parametrize(
    ("build_cvs", "is_native"),
    [
        (build_pair_sum_cvs, True),
        (build_solvent_cvs, False),
        (lambda topology: ocx.CoordinationCV("n", topology, 0, "name O", 0.7), False),
    ],
    ids=["pair sums", "solvent", "cutoff beyond half the box"],
)
def test_to_openmm_matches_solvent_model(solution, build_cvs, is_native):
    model = build_random_model(build_cvs(solution.topology), solution)
    system = build_empty_system(solution)
    force = model.to_openmm(system)
    assert isinstance(force, openmm.PythonForce) != is_native
    # OpenMM copies a force through its XML, as worker processes do.
    q, gradient = evaluate_in_openmm(copy.deepcopy(force), system, solution)
    assert_matches_model(model, solution, q, gradient)
    bias = model.to_openmm(system, "k*(q - q0)^2/2", k=10, q0=0.5)
    assert_allclose(evaluate_in_openmm(bias, system, solution)[0], 5 * (q - 0.5) ** 2, rtol=1e-6)


@requires_plumed
@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.SELU, nn.Softplus])
def test_to_plumed_matches_geometric_model_of_split_molecules(peptides, activation, tmp_path):
    frames = wrap_atoms(peptides, np.random.default_rng(0))
    # WHOLEMOLECULES must not change the distance that ignores the box.
    model = build_random_model(build_geometric_cvs(frames.topology), frames, (4, 3), activation)
    assert_matches_model(model, frames, *evaluate_in_plumed(model.to_plumed(), frames, tmp_path))


@requires_plumed
@pytest.mark.parametrize("build_cvs", [build_pair_sum_cvs, build_solvent_cvs])
def test_to_plumed_matches_solvent_model(solution, build_cvs, tmp_path):
    model = build_random_model(build_cvs(solution.topology), solution)
    assert_matches_model(
        model, solution, *evaluate_in_plumed(model.to_plumed(), solution, tmp_path)
    )


@requires_plumed
def test_to_plumed_matches_one_state_of_three(peptides, tmp_path):
    model = build_random_model(
        build_geometric_cvs(peptides.topology)[:2], peptides, state_names="ABC"
    )
    q, gradient = evaluate_in_plumed(model.to_plumed(state="A"), peptides, tmp_path)
    assert_allclose(q, model.q(peptides)[:, 0], atol=1e-4)
    assert_allclose(gradient, model.compute_gradient(peptides, state="A"), atol=1e-5)


@requires_plumed
def test_to_plumed_is_not_finite_in_box_below_twice_the_cutoff(solution, tmp_path):
    model = build_random_model(
        ocx.CoordinationCV("n", solution.topology, 0, "name O", 0.7), solution
    )
    assert not np.isfinite(evaluate_in_plumed(model.to_plumed(), solution, tmp_path)[0]).any()


def test_exports_name_unsupported_features_and_accept_model_without_them(solution):
    topology = solution.topology
    shell = ocx.HydrationShellCV("shell", topology, 0).take(["s6 Na", "q4 Na first shell"], "shell")
    g5 = ocx.ACSFCV("acsf", topology, 0, ["O"], g2=[], g5=[(120, 0.3, 1, 1)])
    model = build_random_model([shell, g5], solution)
    system = build_empty_system(solution)
    for export in (lambda: model.compute_gradient(solution), lambda: model.to_openmm(system)):
        with pytest.raises(
            NoGradientError, match=r"'q4 Na first shell' have no.*select_differentiable"
        ):
            export()
    model = build_random_model(model.features.select_differentiable(), solution)
    with pytest.raises(ValueError, match=r"cannot compute the features 'O-Na-O.*drop") as error:
        model.to_plumed()
    assert (
        "SORT" in build_random_model(model.features.drop(error.value.names), solution).to_plumed()
    )
    with pytest.raises(IncompatibleDataError, match="has 22 particles"):
        model.to_openmm(ocx.alanine_dipeptide().engine.system)


def test_exports_reject_raw_dihedral_that_wraps_and_table_model(alanine, curved_model):
    topology = paths.engines.MDTrajTopology(alanine.topology)
    omega = paths.MDTrajFunctionCV("omega", md.compute_dihedrals, topology, indices=[[1, 4, 6, 8]])
    with pytest.raises(IncompatibleDataError, match="'omega' wraps"):
        build_random_model(omega, as_frames(alanine)).to_plumed()
    with pytest.raises(IncompatibleDataError, match="trained on a table"):
        curved_model.compute_gradient(alanine)


def measure_energy_fluctuation(system, positions, step_count, time_step):
    """Return the ranges of the total energy and of the last force's energy, at constant energy."""
    system.getForces()[-1].setForceGroup(31)
    integrator = openmm.VerletIntegrator(time_step)
    integrator.setConstraintTolerance(1e-9)
    context = openmm.Context(system, integrator, REFERENCE)
    context.setPositions(positions)
    context.applyConstraints(1e-9)
    context.computeVirtualSites()
    context.setVelocitiesToTemperature(300, 1)
    energies = []
    for _ in range(20):
        integrator.step(step_count // 20)
        state = context.getState(energy=True)
        bias = context.getState(energy=True, groups={31}).getPotentialEnergy()
        energies.append(
            [strip_units(state.getPotentialEnergy() + state.getKineticEnergy()), strip_units(bias)]
        )
    return np.ptp(energies, axis=0)


@pytest.fixture(scope="module")
def droplet():
    """NaCl with its 16 nearest four-site waters, in vacuum."""
    trajectory = as_frames(ocx.nacl_in_water(platform="Reference").snapshot).to_mdtraj()
    ions = [trajectory.topology.residue(k).atoms for k in (0, 1)]
    molecules = [set(residue.atoms) for residue in trajectory.topology.residues]
    trajectory.image_molecules(
        inplace=True,
        anchor_molecules=list(map(set, ions)),
        other_molecules=molecules[2:],
        make_whole=False,
    )
    oxygens = trajectory.topology.select("water and name O")
    distances = np.linalg.norm(
        trajectory.xyz[0, oxygens] - trajectory.xyz[0, :2].mean(axis=0), axis=1
    )
    waters = np.sort(oxygens[np.argsort(distances)[:16]])
    trajectory = trajectory.atom_slice([0, 1, *(waters[:, None] + np.arange(4)).ravel()])
    topology = trajectory.topology.to_openmm()
    system = app.ForceField("amber14/tip4pew.xml").createSystem(topology, removeCMMotion=False)
    return system, Frames(trajectory.xyz.astype(float), None, trajectory.topology)


def test_bias_on_solvent_model_conserves_energy_with_virtual_sites(droplet):
    system, frames = droplet
    assert system.isVirtualSite(5)
    cvs = [*ocx.choose_features(frames), ocx.SolventPotentialsCV("v", frames.topology, system, [0])]
    model = build_random_model(cvs, frames)
    biased = copy.deepcopy(system)
    biased.addForce(model.to_openmm(system, "3*q"))
    plain_range, _ = measure_energy_fluctuation(copy.deepcopy(system), frames.xyz[0], 400, 0.0005)
    total_range, bias_range = measure_energy_fluctuation(biased, frames.xyz[0], 400, 0.0005)
    assert total_range < 3 * plain_range
    assert bias_range > 20 * total_range


@pytest.mark.parametrize("native", [True, False])
def test_metadynamics_deposits_bias_along_model(native):
    alanine = ocx.alanine_dipeptide()
    frames, system = as_frames(alanine.snapshot), copy.deepcopy(alanine.engine.system)
    dihedrals = ocx.DihedralsCV("dihedrals", frames.topology).take(
        ["sin phi ALA2", "sin theta ALA2"], "d"
    )
    model = build_random_model(dihedrals, frames)
    variable = app.BiasVariable(model.to_openmm(system, native=native), -8, 8, 0.3)
    metadynamics = app.Metadynamics(
        system, [variable], 300 * unit.kelvin, 5, unit.kilojoule_per_mole * 1, 20
    )
    simulation = app.Simulation(
        frames.topology.to_openmm(), system, openmm.VerletIntegrator(0.001), REFERENCE
    )
    simulation.context.setPositions(frames.xyz[0])
    metadynamics.step(simulation, 20)
    xyz = strip_units(simulation.context.getState(positions=True).getPositions(asNumpy=True))
    (q,) = model.q(Frames(xyz[None]))
    assert metadynamics.getCollectiveVariables(simulation) == pytest.approx([q], abs=1e-4)
    profile = strip_units(metadynamics.getFreeEnergy())
    assert np.linspace(-8, 8, len(profile))[profile.argmin()] == pytest.approx(q, abs=0.06)


@pytest.mark.filterwarnings("ignore:.*training domain")
def test_windows_run_python_force_on_executor_and_store_no_code(tmp_path):
    alanine, path = ocx.alanine_dipeptide(), tmp_path / "q.umbrella"
    frames = as_frames(alanine.snapshot)
    model = build_random_model(ocx.DihedralsCV("dihedrals", frames.topology), frames, (16,))
    assert isinstance(model.to_openmm(alanine.engine.system), openmm.PythonForce)
    sampler = ocx.UmbrellaSampler(alanine.engine, ocx.BiasCoordinate("q", model), path, 2, seed=0)
    samples = sampler.run(alanine.snapshot, [-0.5, 0.5], 20, 10, equilibration=1, progress=False)
    assert_allclose(samples.evaluate_cv("q"), model.q(samples.frames), atol=1e-2)
    assert b"PythonForce" not in path.read_bytes()
