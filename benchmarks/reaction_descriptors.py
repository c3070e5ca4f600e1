"""Speed of the cluster, folding and binding descriptors against MDTraj, freud and NumPy."""

import os

os.environ["NUMBA_NUM_THREADS"] = "1"

import freud
import mdtraj as md
import numpy as np
from numpy.testing import assert_allclose

import ops_committor_xai as ocx
from benchmarks.reference import collective
from benchmarks.reference.solutions import build_solution
from benchmarks.timing import measure_cpu_seconds, report_ratio
from ops_committor_xai.frames.frames import as_frames
from ops_committor_xai.systems.planted import villin


def compare_with_peer(label, cv, frames, compute_peer):
    """Check that the values agree, and print the ratio of the times."""
    frames = as_frames(frames)
    values = cv.compute(frames)
    assert_allclose(values, np.reshape(compute_peer(), values.shape), rtol=1e-3, atol=1e-3)
    report_ratio(label, *map(measure_cpu_seconds, (lambda: cv.compute(frames), compute_peer)))


def compare_cluster_descriptors():
    frames = collective.build_fcc_crystal(7, 0.035, frame_count=10)
    box = freud.Box.cube(frames.box[0, 0, 0])
    systems = [(box, box.wrap(xyz)) for xyz in frames.xyz]
    query = {"r_max": 0.45, "exclude_ii": True}

    def compute_steinhardt():
        order = freud.order.Steinhardt([4, 6])
        return [order.compute(system, query).particle_order.mean(axis=0) for system in systems]

    def compute_crystallite():
        order = freud.order.SolidLiquid(6, 0.7, 6)
        return [order.compute(system, query).largest_cluster_size for system in systems]

    def compute_cluster():
        cluster = freud.cluster.Cluster()
        return [np.bincount(cluster.compute(s, neighbors=query).cluster_idx).max() for s in systems]

    def compute_moments(system):
        bonds = freud.AABBQuery(*system).query(system[1], query | {"r_max": 0.65}).toNeighborList()
        counts = np.bincount(
            bonds.query_point_indices, collective.compute_switch(bonds.distances, 0.45, 50)
        )
        return counts.mean(), counts.var(), ((counts - counts.mean()) ** 3).mean()

    arguments = frames.topology, "all", 0.45
    for label, cv, peer in [
        (
            "local q4, q6",
            ocx.SteinhardtCV("q", *arguments).take([0, 3], "q"),
            compute_steinhardt,
        ),
        ("largest cluster", ocx.LargestClusterCV("n", *arguments), compute_cluster),
        (
            "largest crystallite",
            ocx.LargestClusterCV("n", *arguments, min_neighbors=6, min_q6_product=0.7),
            compute_crystallite,
        ),
        (
            "coordination moments",
            ocx.CoordinationMomentsCV("n", *arguments, steepness=50),
            lambda: list(map(compute_moments, systems)),
        ),
    ]:
        compare_with_peer(f"{label}, 1,372 atoms (freud)", cv, frames, peer)

    cluster = collective.build_fcc_crystal(2, 0.03, frame_count=2000).to_mdtraj()
    pairs = cluster.topology.select_pairs("all", "all")
    compare_with_peer(
        "sorted distances, 32 atoms (MDTraj)",
        ocx.SortedDistancesCV("d", cluster, "all"),
        cluster,
        lambda: np.sort(md.compute_distances(cluster, pairs), axis=1),
    )


def compare_folding_descriptors():
    protein = villin()
    protein = protein.atom_slice(protein.topology.select("not element H"))
    noise = np.random.default_rng(0).normal(0, 0.05, (2000, protein.n_atoms, 3))
    frames = md.Trajectory(protein.xyz + noise, protein.topology)
    contacts = ocx.NativeContactsCV("Q", protein)
    bonds = ocx.BackboneHydrogenBondsCV("hb", protein)
    radii = 1.8 * md.compute_distances(protein, contacts.terms[0])
    sites = bonds.parameters["donors"], bonds.parameters["acceptors"]
    pair_lists = protein.topology.select_pairs(*sites), *(pairs for _, pairs in bonds.terms)

    def compute_contacts():
        distances = md.compute_distances(frames, contacts.terms[0])
        return (1 / (1 + np.exp(50 * (distances - radii)))).mean(axis=1)

    def compute_bonds():
        total, local, helical = (
            collective.compute_switch(md.compute_distances(frames, pairs), 0.35, 40).sum(axis=1)
            for pairs in pair_lists
        )
        return np.column_stack([total - local, helical])

    for label, cv, peer in [
        ("native contacts", contacts, compute_contacts),
        ("RMSD", ocx.RMSDCV("rmsd", protein), lambda: md.rmsd(frames, protein, parallel=False)),
        (
            "radius of gyration",
            ocx.RadiusOfGyrationCV("r", protein),
            lambda: md.compute_rg(frames),
        ),
        ("backbone H-bonds", bonds, compute_bonds),
    ]:
        compare_with_peer(f"{label}, villin (MDTraj)", cv, frames, peer)

    pose = ocx.BindingPoseCV("pose", protein, range(126), range(250, 280))
    xyz, box = frames.xyz, 99 * np.eye(3)
    compare_with_peer(
        "binding pose, 126 and 30 atoms (NumPy, frame by frame)",
        pose,
        frames,
        lambda: [collective.compute_pose(x[:126], x[250:280], box) for x in xyz],
    )


def compare_cavity_waters():
    frames = build_solution(n_frames=200, side=10).to_mdtraj()
    pairs = frames.topology.select_pairs([0], "name O")
    compare_with_peer(
        "cavity waters, 998 waters (MDTraj)",
        ocx.CavityWatersCV("waters", frames, 0),
        frames,
        lambda: collective.compute_switch(md.compute_distances(frames, pairs), 0.4).sum(axis=1),
    )


if __name__ == "__main__":
    freud.set_num_threads(1)
    compare_cluster_descriptors()
    compare_folding_descriptors()
    compare_cavity_waters()
