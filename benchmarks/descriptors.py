"""The descriptors' speed against DScribe, MDTraj and NumPy, and how it scales.

Run as ``python -m benchmarks.descriptors [peers] [snapshot] [scaling] [startup]``.
"""

import subprocess
import sys
import tracemalloc

import mdtraj as md
import numpy as np
import openmm
from openmm import app

import ops_committor_xai as ocx
from benchmarks.reference import plain_sums as plain
from benchmarks.reference.solutions import build_peptide, build_solution, build_topology
from benchmarks.timing import measure_cpu_seconds, report_ratio
from ops_committor_xai.frames.frames import Frames, as_frames

PAIR = {"cation": "element Na", "anion": "element Cl"}


def simulate_salt_water(n_frames):
    """Simulate NaCl in a 2.1 nm cube of TIP4P-Ew, and return frames and the OpenMM context."""
    ions = build_topology([("NA", [("NA", "Na")]), ("CL", [("CL", "Cl")])]).to_openmm()
    force_field = app.ForceField("amber14/tip4pew.xml")
    model = app.Modeller(
        ions, [openmm.Vec3(0, 0, 0), openmm.Vec3(0.36, 0, 0)] * openmm.unit.nanometer
    )
    model.addSolvent(force_field, "tip4pew", boxSize=openmm.Vec3(2.1, 2.1, 2.1), neutralize=False)
    system = force_field.createSystem(model.topology, app.PME, 0.9, rigidWater=True)
    context = openmm.Context(system, openmm.LangevinMiddleIntegrator(300, 5, 0.002))
    context.setPositions(model.positions)
    openmm.LocalEnergyMinimizer.minimize(context, maxIterations=30)
    context.getIntegrator().step(300)
    xyz = []
    for _ in range(n_frames):
        context.getIntegrator().step(10)
        xyz.append(context.getState(getPositions=True).getPositions(asNumpy=True)._value)
    boxes = np.tile(2.1 * np.eye(3), (n_frames, 1, 1))
    return Frames(np.array(xyz), boxes, md.Topology.from_openmm(model.topology)), context


def repeat_frames(frames, count):
    """Repeat `frames` into a stock MDTraj trajectory of `count` frames."""
    trajectory = frames[np.arange(count) % len(frames)].to_mdtraj()
    return md.Trajectory(
        trajectory.xyz,
        trajectory.top,
        None,
        trajectory.unitcell_lengths,
        trajectory.unitcell_angles,
    )


def compare_with_dscribe(frames):
    import ase
    from dscribe.descriptors import ACSF

    topology = frames.topology
    cv = ocx.ACSFCV.ion_pair("acsf", topology, **PAIR)
    trajectory = repeat_frames(frames, 1000)
    expected = plain.map_frames(
        plain.compute_ion_pair_functions,
        as_frames(trajectory[:10]),
        0,
        1,
        plain.get_waters(topology),
    )
    max_error = (
        abs(cv.compute(trajectory[:10]) - expected) / plain.compute_ion_pair_tolerance(expected)
    ).max()
    print(f"symmetry functions: the largest error is {max_error:.2f} of the tolerance")

    # DScribe's G5 has no R_s, so nine values of η give the same number of functions per shell.
    g5 = [[eta, zeta, sign] for eta in plain.SHIFTS for sign in (1, -1) for zeta in plain.ZETAS]
    g2 = [[2.0, 10 * shift] for shift in plain.SHIFTS]
    peer = ACSF(10.0, g2_params=g2, g5_params=g5, species=["H", "O", "Na", "Cl"], periodic=True)
    real_atoms = [atom for atom in topology.atoms if atom.element.atomic_number]
    atoms = ase.Atoms(
        [atom.element.symbol for atom in real_atoms],
        10 * frames.xyz[0, [atom.index for atom in real_atoms]],
        cell=10 * frames.box[0],
        pbc=True,
    )
    peer_seconds = measure_cpu_seconds(lambda: peer.create(atoms, centers=[0, 1]))
    our_seconds = measure_cpu_seconds(lambda: cv.compute(trajectory), 5) / len(trajectory)
    report_ratio("1,296 symmetry functions, per frame, against DScribe", our_seconds, peer_seconds)
    column_cv = cv.column(57)
    column_cv.compute(trajectory[0])
    column_seconds = measure_cpu_seconds(lambda: column_cv.compute(trajectory)) / len(trajectory)
    report_ratio(f"{column_cv.name} alone, against all", column_seconds, our_seconds)


def compute_mdtraj_distances(trajectory, center, atoms):
    return md.compute_distances(trajectory, [(center, atom) for atom in atoms])


def compute_mdtraj_vectors(trajectory, first, second):
    return md.compute_displacements(trajectory, np.column_stack(np.broadcast_arrays(first, second)))


def compute_numpy_vectors(trajectory, first, second):
    """Compute displacements in a rectangular box, without MDTraj's Python loop over boxes."""
    d = trajectory.xyz[:, second] - trajectory.xyz[:, np.atleast_1d(first)]
    lengths = trajectory.unitcell_lengths[:, None]
    return d - lengths * np.rint(d / lengths)


def compute_numpy_distances(trajectory, center, atoms):
    d = compute_numpy_vectors(trajectory, center, atoms)
    return np.sqrt(np.einsum("fad,fad->fa", d, d))


def build_peer_descriptors(waters, distances, vectors):
    """Build the four descriptors, each with the minimum number of library calls."""
    oxygens, hydrogens, count = waters[:, 0], waters[:, 1:].T.ravel(), len(waters)

    def compute_density(trajectory):
        d = vectors(trajectory, [0] * (count + 1) + [*oxygens] * 2, [1, *oxygens, *hydrogens])
        axis, to_oxygen, first, second = np.split(d, [1, count + 1, 2 * count + 1], axis=1)
        d = to_oxygen + 0.05595 * (first + second) - axis / 2
        d -= trajectory.unitcell_lengths[:, None] * np.rint(
            d / trajectory.unitcell_lengths[:, None]
        )
        width = np.einsum("fad,fad->fa", axis, axis) / 2
        return (np.exp(-np.einsum("fad,fad->fa", d, d) / width) / (np.pi * width) ** 1.5).sum(1)

    def count_bridging_waters(trajectory):
        to_hydrogen = (
            distances(trajectory, 1, hydrogens).reshape(len(trajectory), 2, count).min(axis=1)
        )
        return plain.compute_switch(np.maximum(distances(trajectory, 0, oxygens), to_hydrogen)).sum(
            axis=1
        )

    def compute_s6(trajectory):
        return np.partition(distances(trajectory, 0, oxygens), 5, axis=1)[:, :6].sum(axis=1)

    def compute_exchange_coordinate(trajectory):
        r = distances(trajectory, 0, [1, *oxygens])
        return np.arctan2(np.partition(r[:, 1:], 5, axis=1)[:, :6].sum(1) - 1.18, r[:, 0] - 0.18)

    return [compute_density, count_bridging_waters, compute_s6, compute_exchange_coordinate]


def build_scalar_cvs(topology):
    return [
        ocx.WaterDensityCV("ρ", topology, **PAIR),
        ocx.BridgingWatersCV("N_B", topology, **PAIR),
        ocx.HydrationDistanceCV("s6", topology, ion=0),
        ocx.ExchangeCoordinateCV("λ", topology, ion=0, ligand=1),
    ]


def compare_with_mdtraj_and_numpy(frames):
    trajectory, waters = repeat_frames(frames, 2000), plain.get_waters(frames.topology)
    for label, *tools in (
        ("MDTraj and NumPy", compute_mdtraj_distances, compute_mdtraj_vectors),
        ("NumPy alone", compute_numpy_distances, compute_numpy_vectors),
    ):
        peers = build_peer_descriptors(waters, *tools)
        for cv, peer in zip(build_scalar_cvs(frames.topology), peers, strict=True):
            np.testing.assert_allclose(cv(trajectory[:20]), peer(trajectory[:20]), 1e-4, 1e-5)
            our_seconds = measure_cpu_seconds(lambda cv=cv: cv(trajectory), 7)
            peer_seconds = measure_cpu_seconds(lambda peer=peer: peer(trajectory))
            report_ratio(f"{cv.name}, 2,000 frames, against {label}", our_seconds, peer_seconds)


def benchmark_single_snapshots(frames, context):
    md_seconds = measure_cpu_seconds(lambda: context.getIntegrator().step(10))
    print(f"ten MD steps of {frames.n_atoms} sites: {1e3 * md_seconds:.1f} ms")
    topology = frames.topology
    cvs = [*build_scalar_cvs(topology), ocx.ACSFCV.ion_pair("symmetry functions", topology, **PAIR)]
    for cv in [*cvs, ocx.HydrationShellCV("hydration shell", topology, 0, 1)]:
        first, *snapshots = frames[np.arange(101) % len(frames)].to_snapshots()
        cv(first)
        cost = measure_cpu_seconds(lambda cv=cv, new=snapshots: list(map(cv, new)), 1) / len(
            snapshots
        )
        print(f"{cv.name} per snapshot: {1e6 * cost:.0f} µs, {cost / md_seconds:.2%} of ten steps")


def build_point_charge_system(n_atoms):
    system, force = openmm.System(), openmm.NonbondedForce()
    force.setNonbondedMethod(force.CutoffPeriodic)
    for _ in range(n_atoms):
        system.addParticle(1.0)
        force.addParticle(0.1, 0.2, 0.1)
    system.addForce(force)
    return system


def print_costs(cvs, frames):
    batch = frames[np.arange(500_000 // frames.n_atoms) % len(frames)]
    batch = Frames(batch.xyz.astype(np.float32), batch.box, batch.topology)
    costs = []
    for cv in cvs:
        cv.compute(batch[:1])
        cost = measure_cpu_seconds(lambda cv=cv: cv.compute(batch), 2)
        costs.append(f"{cv.name} {1e9 * cost / batch.xyz[..., 0].size:.1f}")
    print(f"{frames.n_atoms:>7} atoms:", ", ".join(costs))


def benchmark_scaling():
    print("time per frame and atom, in ns; then peak memory beyond the result")
    for length in (200, 2000, 20_000):
        chain = build_peptide([length])
        backbone = ocx.DihedralsCV("dihedrals", chain.topology)
        print_costs([ocx.ResiduePositionsCV("residues", chain), backbone], chain)
    for side in (7, 15, 33):
        frames = build_solution("cubic", 2, side)
        topology, oxygens = frames.topology, plain.get_waters(frames.topology)[:, 0]
        cvs = [
            *build_scalar_cvs(topology),
            ocx.ACSFCV.ion_pair("symmetry", topology, **PAIR),
            ocx.HydrationShellCV("shell", topology, 0, 1),
            ocx.SolventPotentialsCV(
                "potentials", topology, build_point_charge_system(frames.n_atoms), [0, 1]
            ),
            ocx.CoordinationCV("every O-O", topology, oxygens, oxygens, 0.32, total=True),
        ]
        print_costs(cvs, frames)
    features = ocx.Features(cvs[:-1])
    snapshot = frames[:1].to_snapshots()[0]
    features.compute(snapshot)
    for count in (20, 200):
        tracemalloc.start()
        values = features.compute([snapshot] * count)
        peak = tracemalloc.get_traced_memory()[1] - values.nbytes
        tracemalloc.stop()
        print(f"{count:>7} snapshots of {frames.n_atoms} atoms: {peak / 1e6:.0f} MB")


def benchmark_startup():
    script = """
import time, ops_committor_xai as ocx
from benchmarks.reference.solutions import build_solution
frames = build_solution()
cv = ocx.ACSFCV.ion_pair("acsf", frames.topology, 0, 1)
start = time.process_time()
cv.compute(frames)
print(f"a new process's first symmetry functions: {time.process_time() - start:.2f} s")
"""
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script], check=True)


if __name__ == "__main__":
    parts = sys.argv[1:] or ["peers", "snapshot", "scaling", "startup"]
    if {"peers", "snapshot"} & set(parts):
        frames, context = simulate_salt_water(10)
    if "peers" in parts:
        compare_with_dscribe(frames)
        compare_with_mdtraj_and_numpy(frames)
    if "snapshot" in parts:
        benchmark_single_snapshots(frames, context)
    if "scaling" in parts:
        benchmark_scaling()
    if "startup" in parts:
        benchmark_startup()
