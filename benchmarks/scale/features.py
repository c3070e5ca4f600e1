"""Scaling of each descriptor in frames and atoms, on single snapshots, and per input type."""

from functools import partial

import mdtraj as md
import numpy as np
import openpathsampling as paths

import ops_committor_xai as ocx
from benchmarks.descriptors import build_point_charge_system, repeat_frames
from benchmarks.reference.solutions import build_peptide, build_solution
from benchmarks.scale.cases import register_case
from ops_committor_xai.frames.frames import Frames


def build_salt_solution(n_atoms):
    return build_solution("triclinic", 5, round((n_atoms / 3) ** (1 / 3)), cation="Mg")


def build_protein(n_atoms):
    return build_peptide([n_atoms // 20] * 4, n_frames=5)


def build_potentials_cv(frames):
    return ocx.SolventPotentialsCV(
        "cv", frames.topology, build_point_charge_system(frames.n_atoms), [0, 1]
    )


def get_consecutive_atoms(frames, size):
    return np.arange(0, frames.n_atoms - size, 5)[:, None] + np.arange(size)


ION = "element Mg"
PAIR = ION, "element Cl"
DESCRIPTORS = {
    "ACSFCV": (build_salt_solution, lambda f: ocx.ACSFCV.ion_pair("cv", f.topology, *PAIR)),
    "WaterDensityCV": (build_salt_solution, lambda f: ocx.WaterDensityCV("cv", f.topology, *PAIR)),
    "BridgingWatersCV": (
        build_salt_solution,
        lambda f: ocx.BridgingWatersCV("cv", f.topology, *PAIR),
    ),
    "HydrationDistanceCV": (
        build_salt_solution,
        lambda f: ocx.HydrationDistanceCV("cv", f.topology, ION),
    ),
    "ExchangeCoordinateCV": (
        build_salt_solution,
        lambda f: ocx.ExchangeCoordinateCV("cv", f.topology, *PAIR),
    ),
    "ExchangeAngleCV": (
        build_salt_solution,
        lambda f: ocx.ExchangeAngleCV("cv", f.topology, *PAIR),
    ),
    "HydrationShellCV": (
        build_salt_solution,
        lambda f: ocx.HydrationShellCV("cv", f.topology, *PAIR),
    ),
    "CoordinationCV": (
        build_salt_solution,
        lambda f: ocx.CoordinationCV("cv", f.topology, ION, "name O", 0.3),
    ),
    "SolventPotentialsCV": (build_salt_solution, build_potentials_cv),
    "DihedralsCV": (build_protein, lambda f: ocx.DihedralsCV("cv", f.topology)),
    "DistancesCV": (
        build_protein,
        lambda f: ocx.DistancesCV("cv", f.topology, get_consecutive_atoms(f, 2)),
    ),
    "AnglesCV": (
        build_protein,
        lambda f: ocx.AnglesCV("cv", f.topology, get_consecutive_atoms(f, 3)),
    ),
    "ResiduePositionsCV": (build_protein, lambda f: ocx.ResiduePositionsCV("cv", f)),
}


def prepare_frame_scaling(build_frames, build_cv, n_frames):
    frames = build_frames(1000)
    cv, trajectory = build_cv(frames), repeat_frames(frames, n_frames)
    return lambda: cv(trajectory)


def prepare_atom_scaling(build_frames, build_cv, n_atoms):
    frames = build_frames(n_atoms)
    trajectory = repeat_frames(frames, 100)
    return lambda: build_cv(frames)(trajectory)


def make_snapshots(frames, count):
    return frames[np.arange(count) % len(frames)].to_snapshots()


def prepare_single_snapshots(build_frames, build_cv, n_atoms):
    frames = build_frames(n_atoms)
    cv, (first, *snapshots) = build_cv(frames), make_snapshots(frames, 201)
    cv(first)
    return lambda: list(map(cv, snapshots))


for name, factories in DESCRIPTORS.items():
    register_case(f"{name}, 1,000 atoms, MDTraj", 1000, "frames")(
        partial(prepare_frame_scaling, *factories)
    )
    register_case(f"{name}, built, 100 frames", 10_000, "atoms")(
        partial(prepare_atom_scaling, *factories)
    )
    register_case(f"{name}, 200 single snapshots", 1000, "atoms", 1000)(
        partial(prepare_single_snapshots, *factories)
    )


def build_bridging_cv(frames):
    return ocx.BridgingWatersCV("cv", frames.topology, *PAIR)


@register_case("N_B, 1,000 atoms, OPS trajectory", 1000, "frames")
def prepare_ops_trajectory(n_frames):
    frames = build_salt_solution(1000)
    cv, trajectory = build_bridging_cv(frames), paths.Trajectory(make_snapshots(frames, n_frames))
    return lambda: cv(trajectory)


def store_trajectory(frames, n_frames, name):
    storage = paths.Storage(name, "w")
    storage.save(paths.Trajectory(make_snapshots(frames, n_frames)))
    storage.close()


@register_case("N_B, 1,000 atoms, stored OPS trajectory", 100, "frames")
def prepare_stored_trajectory(n_frames):
    frames = build_salt_solution(1000)
    store_trajectory(frames, n_frames, "frames.nc")
    cv, storage = build_bridging_cv(frames), paths.Storage("frames.nc", "r")
    return lambda: cv(storage.trajectories[0])


def prepare_trajectory_file(name, n_frames):
    frames = build_salt_solution(1000)
    if name.endswith(".nc"):
        store_trajectory(frames, n_frames, name)
    else:
        repeat_frames(frames, n_frames).save(name)
    cv = build_bridging_cv(frames)
    return lambda: ocx.read_trajectories(name, [cv], top=frames.topology, progress=False)


for name, base_size in {"run.xtc": 1000, "run.dcd": 1000, "ops.nc": 500}.items():
    label = f"read_trajectories, N_B, 1,000 atoms, {name}"
    register_case(label, base_size, "frames")(partial(prepare_trajectory_file, name))


@register_case("Features, user-defined MDTraj and snapshot CVs", 1000, "frames")
def prepare_user_cvs(n_frames):
    frames = build_salt_solution(1000)
    topology = paths.engines.MDTrajTopology(frames.topology)
    distance = paths.MDTrajFunctionCV("r", md.compute_distances, topology, atom_pairs=[[0, 1]])
    height = paths.FunctionCV("height", lambda snapshot: snapshot.xyz[0, 2])
    features, trajectory = ocx.Features([distance, height]), repeat_frames(frames, n_frames)
    return lambda: features.compute(trajectory)


def prepare_choose_features(build_frames, n_atoms):
    trajectory = repeat_frames(build_frames(n_atoms), 200)
    return lambda: ocx.choose_features(trajectory)


def build_solvated_protein(n_atoms):
    """A tenth of the atoms are protein, and one in a hundred waters is a sodium ion."""
    solute, water = (
        build_protein(n_atoms // 10),
        build_solution("cubic", 5, round((n_atoms * 0.3) ** (1 / 3))),
    )
    topology = solute.topology.join(water.topology)
    chain, n_ions = topology.add_chain(), n_atoms // 300
    for _ in range(n_ions):
        topology.add_atom("NA", md.element.sodium, topology.add_residue("NA", chain))
    ions = np.random.default_rng(0).random((5, n_ions, 3)) @ water.box
    return Frames(np.concatenate([solute.xyz, water.xyz, ions], axis=1), water.box, topology)


for name, build_frames in {
    "salt": build_salt_solution,
    "protein": build_protein,
    "protein in brine": build_solvated_protein,
}.items():
    register_case(f"choose_features, {name}", 5000, "atoms", 2000)(
        partial(prepare_choose_features, build_frames)
    )
