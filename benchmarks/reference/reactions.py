"""Committor shots of a cluster rearrangement and of a binding reaction, with OpenMM."""

import mdtraj as md
import numpy as np
import openmm
import openpathsampling as paths
from openmm import app
from openmmtools.testsystems import get_data_filename
from scipy.spatial.distance import pdist

import ops_committor_xai as ocx
from benchmarks.reference.solutions import build_topology

ARGON_SIGMA = 0.34


def collect_shots(topology, system, xyz, settings, order_parameter, bounds, counts):
    """Shoot from those frames of a plain run whose `order_parameter` is between `bounds`.

    `settings` are the Langevin integrator's arguments. `counts` are the numbers of starting
    frames and of shots per frame. Return the shots and the order parameter as a CV.
    """
    integrator = openmm.LangevinMiddleIntegrator(*settings)
    integrator.setRandomNumberSeed(1)
    context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName("Reference"))
    context.setPositions(xyz)
    openmm.LocalEnergyMinimizer.minimize(context)
    frames, last_index = [], -np.inf
    for index in range(200 * counts[0]):
        integrator.step(25)
        xyz = context.getState(getPositions=True).getPositions(asNumpy=True)._value
        if bounds[0] < order_parameter(xyz) < bounds[1] and index - last_index >= 8:
            frames.append(xyz - xyz.mean(axis=0))
            last_index = index
        if len(frames) == counts[0]:
            break
    else:
        raise RuntimeError(f"The run has only {len(frames)} frames within bounds={bounds}.")
    engine = paths.engines.openmm.Engine(
        paths.engines.MDTrajTopology(topology),
        system,
        openmm.LangevinMiddleIntegrator(*settings),
        options={"n_steps_per_frame": 20, "n_frames_max": 1000},
    )
    engine.initialize("Reference")
    cv = paths.CoordinateFunctionCV("order parameter", lambda s: float(order_parameter(s.xyz)))
    states = [
        paths.CVDefinedVolume(cv, 0, bounds[0]).named("A"),
        paths.CVDefinedVolume(cv, bounds[1], 99).named("B"),
    ]
    collector = ocx.CommittorCollector(engine, states, seed=0)
    return collector.run(md.Trajectory(np.array(frames), topology), counts[1], progress=False), cv


def collect_lj7_shots(frame_count=200, shots_per_frame=4):
    """Seven argon atoms: the pentagonal bipyramid (16 contacts) against the 15-contact isomers."""
    system, force = openmm.System(), openmm.NonbondedForce()
    for _ in range(7):
        system.addParticle(39.9)
        force.addParticle(0, ARGON_SIGMA, 1.0)
    system.addForce(force)
    angles = 2 * np.pi / 5 * np.arange(5)
    ring = 0.325 * np.column_stack([np.cos(angles), np.sin(angles), np.zeros(5)])
    return collect_shots(
        build_topology([("Ar", [("Ar", "Ar")])] * 7),
        system,
        np.vstack([ring, [[0, 0, 0.195], [0, 0, -0.195]]]),
        (22, 2, 0.02),
        lambda xyz: np.sort(pdist(xyz))[15] / ARGON_SIGMA,
        (1.27, 1.63),
        (frame_count, shots_per_frame),
    )


def collect_binding_shots(frame_count=150, shots_per_frame=3):
    """Benzene and toluene in vacuum, with a wall that limits their separation to about 1 nm."""
    prefix = "data/benzene-toluene-implicit/complex"
    prmtop = app.AmberPrmtopFile(get_data_filename(f"{prefix}.prmtop"))
    xyz = app.AmberInpcrdFile(get_data_filename(f"{prefix}.inpcrd")).getPositions(asNumpy=True)
    xyz = np.array(xyz.value_in_unit(openmm.unit.nanometer))
    xyz[12:] += [0, 0, 0.8]  # The file's molecules overlap.
    system = prmtop.createSystem(constraints=app.HBonds, hydrogenMass=3 * openmm.unit.amu)
    topology = md.Topology.from_openmm(prmtop.topology)
    groups = [topology.select(f"resid {index} and element C") for index in (0, 1)]
    wall = openmm.CustomCentroidBondForce(2, "500 * max(0, distance(g1, g2) - 0.95)^2")
    wall.addBond([wall.addGroup(group.tolist()) for group in groups])
    system.addForce(wall)
    return collect_shots(
        topology,
        system,
        xyz,
        (300, 2, 0.003),
        lambda x: np.linalg.norm(x[groups[0]].mean(axis=0) - x[groups[1]].mean(axis=0)),
        (0.52, 0.9),
        (frame_count, shots_per_frame),
    )
