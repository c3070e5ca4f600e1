"""A two-way TPS campaign of any size, written at the speed of the disk.

An ion pair in a double well is surrounded by water that exerts no force. Stock OPS writes the
set-up and one step. That step's rows are then repeated with new UUIDs, shooting points and
outcomes, and all trials share their end frames. Stock OPS opens the result.
"""

import re

import mdtraj as md
import netCDF4
import numpy as np
import openmm
import openpathsampling as paths
from openmm import unit
from openpathsampling.engines import openmm as ops_openmm
from openpathsampling.netcdfplus import StorableObject
from scipy.special import expit

from ops_committor_xai.io.ops.records import format_dashed_uuid

BARRIER_DISTANCE = 0.4
_UUID_STRIDE = 1 << 12


def compute_committor(distances):
    """Return the probability with which outcomes are drawn."""
    return expit((distances - BARRIER_DISTANCE) / 0.02)


def build_system(atom_count):
    """Return the engine, the coordinates and the box of NaCl among heavy, free water atoms."""
    topology, water_count = md.Topology(), (atom_count - 2) // 3
    chain = topology.add_chain()
    for name, element in (("NA", md.element.sodium), ("CL", md.element.chlorine)):
        topology.add_atom(name, element, topology.add_residue(name, chain))
    for _ in range(water_count):
        residue = topology.add_residue("HOH", chain)
        oxygen = topology.add_atom("O", md.element.oxygen, residue)
        for name in ("H1", "H2"):
            topology.add_bond(oxygen, topology.add_atom(name, md.element.hydrogen, residue))
    side = int(np.ceil(water_count ** (1 / 3)))
    oxygens = 0.31 * np.indices([side] * 3).reshape(3, -1).T[:water_count]
    waters = oxygens[:, None] + [[0, 0, 0], [0.096, 0, 0], [-0.024, 0.093, 0]]
    xyz = np.concatenate([np.full((2, 3), 0.46), waters.reshape(-1, 3)]).astype(np.float32)
    box = 0.31 * side * np.eye(3)

    system = openmm.System()
    for index in range(len(xyz)):
        system.addParticle(25.0 if index < 2 else 1e6)
    system.setDefaultPeriodicBoxVectors(*box)
    well = openmm.CustomBondForce(f"10 * (((r - {BARRIER_DISTANCE}) / 0.1)^2 - 1)^2")
    well.addBond(0, 1)
    well.setUsesPeriodicBoundaryConditions(True)
    system.addForce(well)
    integrator = openmm.LangevinMiddleIntegrator(300, 5, 0.02)
    options = {"n_steps_per_frame": 3, "n_frames_max": 100}
    engine = ops_openmm.Engine(
        paths.engines.MDTrajTopology(topology), system, integrator, {}, options
    )
    return engine, xyz, box


def write_campaign(path, point_count, atom_count, seed=0):
    """Write the campaign, and return its shooting points' ion distances and their shots into B."""
    rng = np.random.default_rng(seed)
    engine, xyz, box = build_system(atom_count)
    first_uuid, lengths, end_ids = _write_first_step(path, engine, xyz, box, rng)
    distances = rng.normal(BARRIER_DISTANCE, 0.025, point_count).clip(0.33, 0.47)
    is_b = rng.random((point_count, 2)) < compute_committor(distances)[:, None]
    with netCDF4.Dataset(path, "a") as dataset:
        dataset.set_auto_maskandscale(False)
        _repeat_rows(dataset, lengths, first_uuid, point_count)
        dataset["steps_mccycle"][:] = np.arange(len(dataset["steps_mccycle"]))
        trials = dataset["trajectories_snapshots"]
        trial_rows = slice(lengths["trajectories"], lengths["trajectories"] + point_count)
        trials[trial_rows] = np.array(
            [
                end_ids[backward] + trial[36:72] + end_ids[forward]
                for trial, (forward, backward) in zip(
                    trials[trial_rows], is_b.tolist(), strict=True
                )
            ],
            dtype=object,
        )
        coordinates = dataset["snapshot0statics_coordinates"]
        for row, distance in enumerate(distances, start=lengths["snapshot0statics"]):
            frame = xyz.copy()
            frame[:300] += rng.normal(0, 0.01, frame[:300].shape)
            frame[1] = frame[0] + [distance, 0, 0]
            coordinates[row] = frame
    return distances, is_b.sum(axis=1)


def _write_first_step(path, engine, xyz, box, rng):
    """Return the step's first UUID, the stores' lengths before it, and the ids of its ends."""

    def create_kinetics():
        velocities = rng.normal(0, 1e-3, xyz.shape) * unit.nanometer / unit.picosecond
        return ops_openmm.Snapshot.KineticContainer(velocities, engine)

    def create_snapshot(distance):
        coordinates = xyz.astype(float)
        coordinates[1, 0] += distance
        return ops_openmm.Snapshot.construct(
            coordinates=unit.Quantity(coordinates, unit.nanometer),
            box_vectors=unit.Quantity(box, unit.nanometer),
            kinetics=old_kinetics,
            engine=engine,
        )

    old_kinetics, new_kinetics = create_kinetics(), create_kinetics()
    r = paths.MDTrajFunctionCV("r", md.compute_distances, engine.topology, atom_pairs=[[0, 1]])
    states = [
        paths.CVDefinedVolume(r, 0.0, 0.32).named("A"),
        paths.CVDefinedVolume(r, 0.48, 9.0).named("B"),
    ]
    network = paths.TPSNetwork.from_states_all_to_all(states)
    (ensemble,) = network.sampling_ensembles
    beta = 1 / (300 * unit.kelvin * unit.BOLTZMANN_CONSTANT_kB)
    mover = paths.TwoWayShootingMover(
        ensemble, paths.UniformSelector(), paths.RandomVelocities(beta, engine), engine
    )
    first, middle, last = map(create_snapshot, (0.3, BARRIER_DISTANCE, 0.5))
    active = paths.SampleSet([paths.Sample(0, paths.Trajectory([first, middle, last]), ensemble)])
    storage = paths.Storage(str(path), "w", template=first)
    sampler = paths.PathSampling(storage, paths.LockedMoveScheme(mover, network), active)
    storage.save(middle.copy_with_replacement(velocities=new_kinetics.velocities))
    new_kinetics = storage.snapshots[-2].kinetics
    lengths = {name: len(size) for name, size in storage.dimensions.items() if size.isunlimited()}

    first_uuid = StorableObject.get_uuid()
    point = create_snapshot(BARRIER_DISTANCE)
    start = ops_openmm.Snapshot(statics=point.statics, kinetics=new_kinetics, engine=engine)
    trial = paths.Trajectory([first, start, last])
    details = paths.Details(
        initial_trajectory=trial, shooting_snapshot=point, modified_shooting_snapshot=start
    )
    change = paths.RejectedSampleMoveChange(
        [paths.Sample(0, trial, ensemble)], mover.movers[0], details
    )
    storage.save(paths.MCStep(sampler, 1, active, active, change))
    storage.close()
    return first_uuid, lengths, [format_dashed_uuid(f"{end.__uuid__:x}") for end in (first, last)]


def _repeat_rows(dataset, lengths, first_uuid, count):
    """Repeat the rows after ``lengths``, and shift the UUIDs from ``first_uuid`` on."""
    dashed, hexadecimal = format_dashed_uuid(f"{first_uuid:x}"), f"{first_uuid:x}"
    pattern = re.compile(f"({dashed[:-12]}|{hexadecimal[:-12]})([0-9a-f]{{12}})")

    def shift_uuids(text, repeat):
        def shift(match):
            number = int(match[2], 16)
            is_new = number >= first_uuid % 16**12
            return f"{match[1]}{number + is_new * repeat * _UUID_STRIDE:012x}"

        return pattern.sub(shift, text)

    stops = {name: len(dataset.dimensions[name]) for name in lengths}
    for name, variable in dataset.variables.items():
        store = variable.dimensions[0] if variable.dimensions else None
        if store not in lengths or stops[store] == lengths[store] or name.endswith("coordinates"):
            continue
        rows = variable[lengths[store] : stops[store]]
        if variable.dtype is str:
            repeats = [[shift_uuids(text, k) for text in rows] for k in range(count)]
            values = np.array(repeats, dtype=object).ravel()
        elif name == "snapshot0_index":
            values = rows[0] + np.arange(count * len(rows))
        else:
            values = np.concatenate([rows] * count)
        variable[lengths[store] : lengths[store] + len(values)] = values
