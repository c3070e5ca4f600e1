"""Plain NumPy versions of the cluster and binding descriptors, for one frame in a cubic box."""

import numpy as np
from scipy.sparse import csgraph
from scipy.special import sph_harm_y

from benchmarks.reference.solutions import build_topology
from ops_committor_xai.frames.frames import Frames


def build_fcc_crystal(cell_count, noise, frame_count=2, seed=0):
    """Build periodic argon with a lattice constant of 0.53 nm and Gaussian displacements."""
    corners = np.indices((cell_count,) * 3).reshape(3, -1, 1).transpose(1, 2, 0)
    sites = 0.53 * (corners + np.vstack([np.zeros(3), (1 - np.eye(3)) / 2])).reshape(-1, 3)
    xyz = sites + np.random.default_rng(seed).normal(0, noise, (frame_count, *sites.shape))
    box = np.tile(0.53 * cell_count * np.eye(3), (frame_count, 1, 1))
    return Frames(xyz, box, build_topology([("Ar", [("Ar", "Ar")])] * len(sites)))


def wrap_vectors(vectors, box):
    return vectors - box[0, 0] * np.rint(vectors / box[0, 0])


def compute_pair_vectors(xyz, box):
    """Return all minimum-image vectors, and their lengths with infinity on the diagonal."""
    vectors = wrap_vectors(xyz - xyz[:, None], box)
    return vectors, np.linalg.norm(vectors, axis=2) + np.diag(np.full(len(xyz), np.inf))


def compute_switch(distances, radius, steepness=30):
    return (1 - np.tanh(steepness * (distances - radius))) / 2


def compute_coordination_moments(xyz, box, radius):
    counts = compute_switch(compute_pair_vectors(xyz, box)[1], radius).sum(axis=1)
    return counts.mean(), counts.var(), ((counts - counts.mean()) ** 3).mean()


def compute_harmonics(xyz, box, cutoff, degree):
    """Return the adjacency matrix, and each particle's q_lm scaled so that its norm is q_l."""
    vectors, distances = compute_pair_vectors(xyz, box)
    adjacency = distances < cutoff
    x, y, z = vectors[adjacency].T
    orders = np.arange(-degree, degree + 1)[:, None]
    bonds = sph_harm_y(degree, orders, np.arccos(z / distances[adjacency]), np.arctan2(y, x))
    sums = np.zeros((len(xyz), len(orders)), complex)
    np.add.at(sums, np.nonzero(adjacency)[0], bonds.T)
    counts = np.maximum(adjacency.sum(axis=1, keepdims=True), 1)
    return adjacency, np.sqrt(4 * np.pi / len(orders)) * sums / counts


def compute_largest_component(adjacency, is_member):
    labels = csgraph.connected_components(adjacency[is_member][:, is_member])[1]
    return np.bincount(labels).max(initial=0)


def compute_pose(host, guest, box):
    """Return the columns of `BindingPoseCV` for two whole groups."""
    offset = wrap_vectors(guest.mean(axis=0) - host.mean(axis=0), box)
    direction = offset / np.linalg.norm(offset)
    a, b = (np.cov(x.T) / np.trace(np.cov(x.T)) for x in (host, guest))
    orientations = (direction @ tensor @ direction for tensor in (a, b))
    return np.linalg.norm(offset), *orientations, np.trace(a @ b)
