"""Each descriptor straight from its formula, in double precision, for one frame.

`x` is (atoms, 3), `box` (3, 3) or None, and `waters` has rows of O, H and H.
"""

import itertools

import numpy as np
from scipy import special

SHIFTS = np.arange(1, 10) / 10
ZETAS = [1, 2, 4, 8, 16, 32, 64]


def map_frames(function, frames, *args, **kwargs):
    boxes = [None] * len(frames) if frames.box is None else frames.box
    pairs = zip(frames.xyz.astype(float), boxes, strict=True)
    return np.array([np.ravel(function(x, box, *args, **kwargs)) for x, box in pairs])


def get_waters(topology):
    return np.array([[a.index for a in r.atoms][:3] for r in topology.residues if r.is_water])


def compute_norm(vectors):
    return np.linalg.norm(vectors, axis=-1)


def enumerate_images(d, box, max_offset=2):
    if box is None:
        return d[..., None, :]
    d = d - np.round(d @ np.linalg.inv(box)) @ box
    steps = np.array(list(itertools.product(range(-max_offset, max_offset + 1), repeat=3)))
    return d[..., None, :] + steps @ box


def find_minimum_image(d, box):
    images = enumerate_images(d, box)
    nearest = compute_norm(images).argmin(axis=-1)
    return np.take_along_axis(images, nearest[..., None, None], axis=-2)[..., 0, :]


def find_neighbors_within(x, box, center, atoms, cutoff):
    d = enumerate_images(x[atoms] - x[center], box).reshape(-1, 3)
    return d[(compute_norm(d) < cutoff) & (compute_norm(d) > 1e-9)]


def compute_radial_weights(d, eta, shift, cutoff):
    r = compute_norm(d)
    return np.exp(-eta * (r - shift) ** 2) * (np.cos(np.pi * r / cutoff) + 1) / 2


def compute_g2(x, box, center, atoms, functions, cutoff=1.0):
    d = find_neighbors_within(x, box, center, atoms, cutoff)
    return [compute_radial_weights(d, eta, shift, cutoff).sum() for eta, shift in functions]


def compute_g5(x, box, center, first, second, functions, cutoff=1.0):
    a, b = (find_neighbors_within(x, box, center, atoms, cutoff) for atoms in (first, second))
    cosines = np.clip(a @ b.T / np.outer(compute_norm(a), compute_norm(b)), -1, 1)
    pairs = np.triu(np.ones_like(cosines), 1) if np.array_equal(first, second) else 1
    angular = {
        (sign, zeta): 2.0 ** (1 - zeta) * (1 + sign * cosines) ** zeta * pairs
        for sign, zeta in {function[2:] for function in functions}
    }
    return [
        compute_radial_weights(a, eta, shift, cutoff)
        @ angular[sign, zeta]
        @ compute_radial_weights(b, eta, shift, cutoff)
        for eta, shift, sign, zeta in functions
    ]


def compute_ion_pair_functions(x, box, na, cl, waters):
    o, h = waters[:, 0], waters[:, 1:].ravel()
    values = []
    for center, atoms in itertools.product((na, cl), (o, h)):
        values += compute_g2(x, box, center, atoms, [(200, shift) for shift in SHIFTS])
    functions = list(itertools.product([120], SHIFTS, [1, -1], ZETAS))
    for center, other in ((na, cl), (cl, na)):
        for first, second in ((o, o), (o, h), (h, h), ([other], h), ([other], o)):
            values += compute_g5(x, box, center, first, second, functions)
    return values


def compute_ion_pair_tolerance(exact):
    """Return 1e-5 of the largest value with the same center, species and R_s, at least 1e-7."""
    largest = exact[:, 36:].reshape(len(exact), -1, 14).max(axis=2).repeat(14, axis=1)
    return np.maximum(1e-5 * np.hstack([exact[:, :36], largest]), 1e-7)


def compute_water_density(x, box, cation, anion, waters):
    axis = find_minimum_image(x[anion] - x[cation], box)
    bonds = find_minimum_image(x[waters[:, 1:]] - x[waters[:, :1]], box)
    centers = x[waters[:, 0]] + bonds.sum(axis=1) * 1.007947 / 18.015324
    r, sigma = (
        compute_norm(find_minimum_image(centers - x[cation] - axis / 2, box)),
        compute_norm(axis) / 2,
    )
    return np.exp(-(r**2) / (2 * sigma**2)).sum() / (2 * np.pi * sigma**2) ** 1.5


def compute_switch(r, radius=0.32, steepness=30):
    return (1 - np.tanh(steepness * (r - radius))) / 2


def count_bridging_waters(x, box, cation, anion, waters):
    to_oxygen = compute_norm(find_minimum_image(x[waters[:, 0]] - x[cation], box))
    to_hydrogen = compute_norm(find_minimum_image(x[waters[:, 1:]] - x[anion], box)).min(axis=1)
    return np.minimum(compute_switch(to_oxygen), compute_switch(to_hydrogen)).sum()


def compute_angle(a, b):
    return np.arccos((a * b).sum(axis=-1) / compute_norm(a) / compute_norm(b))


def compute_exchange_coordinates(x, box, ion, ligand, waters, exchanging=None):
    """Compute s6, λ and the exchange angle. `exchanging` is a row index of `waters`."""
    d, to_ligand = (
        find_minimum_image(x[waters[:, 0]] - x[ion], box),
        find_minimum_image(x[ligand] - x[ion], box),
    )
    r = compute_norm(d)
    exchanging = np.argsort(r)[5] if exchanging is None else exchanging
    s6 = np.sort(np.delete(r, exchanging))[:5].sum() + r[exchanging]
    return (
        s6,
        np.arctan2(s6 - 1.18, compute_norm(to_ligand) - 0.18),
        compute_angle(d[exchanging], to_ligand),
    )


def compute_steinhardt_order(d, degree):
    polar, azimuth = np.arccos(d[:, 2] / compute_norm(d)), np.arctan2(d[:, 1], d[:, 0])
    total = 0
    for m in range(-degree, degree + 1):
        norm = special.factorial(degree - m) / special.factorial(degree + m)
        harmonics = special.lpmv(m, degree, np.cos(polar)) * np.exp(1j * m * azimuth)
        total += norm * abs(harmonics.mean()) ** 2
    return np.sqrt(total)


def compute_tetrahedral_order(x, box, oxygen, oxygens):
    d = find_minimum_image(x[oxygens] - x[oxygen], box)
    pairs = itertools.combinations(d[np.argsort(compute_norm(d))[1:5]], 2)
    return 1 - 3 / 8 * sum((np.cos(compute_angle(a, b)) + 1 / 3) ** 2 for a, b in pairs)


def count_donated_bonds(x, box, donors, acceptors):
    """Count hydrogen bonds from rows (donor, its hydrogens…) to a list of atoms."""
    count = 0
    for donor, *hydrogens in donors:
        d = find_minimum_image(x[acceptors] - x[donor], box)
        d = d[(compute_norm(d) < 0.35) & (compute_norm(d) > 0)]
        for hydrogen in hydrogens:
            count += (
                compute_angle(d, find_minimum_image(x[hydrogen] - x[donor], box)) < np.radians(30)
            ).sum()
    return count


def compute_hydration_shell(x, box, ion, ligand, waters):
    """Compute the shell descriptors for an ionic ligand and no solute."""
    d, to_ligand = (
        find_minimum_image(x[waters[:, 0]] - x[ion], box),
        find_minimum_image(x[ligand] - x[ion], box),
    )
    order = np.argsort(compute_norm(d))
    d, waters = d[order], waters[order]
    r = compute_norm(d)
    values = [*r[:20], *compute_angle(d[:20], to_ligand), compute_norm(to_ligand)]
    values += [r[:6].sum(), compute_norm(to_ligand) - r[5]]
    for shell in (slice(6), slice(6, 18)):
        values += [compute_steinhardt_order(d[shell], degree) for degree in (3, 4, 6)]
        values.append(
            np.mean([compute_tetrahedral_order(x, box, o, waters[:, 0]) for o in waters[shell, 0]])
        )
    first, second = waters[:6], waters[6:18]
    values += [count_donated_bonds(x, box, shell, shell[:, 0]) for shell in (first, second)]
    for a, b in ((first, second), (waters[5:6], waters)):
        values.append(
            count_donated_bonds(x, box, a, b[:, 0]) + count_donated_bonds(x, box, b, a[:, 0])
        )
    return values
