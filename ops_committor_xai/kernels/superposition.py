"""Making molecules whole, superposing them, and taking centers of mass."""

from __future__ import annotations

import numpy as np

from ops_committor_xai.kernels.cell import add_scaled, compute_displacement, get_row, set_row
from ops_committor_xai.kernels.compilation import compile_kernel


@compile_kernel
def make_molecules_whole(
    xyz: np.ndarray, cell: np.ndarray, links: np.ndarray, out: np.ndarray
) -> None:
    """Move each atom to its periodic image nearest to the earlier atom that it is linked to.

    `links` has rows (atom, earlier atom). A root is linked to itself, before its other links.
    """
    for k in range(len(links)):
        atom, anchor = links[k, 0], links[k, 1]
        if atom == anchor:
            set_row(out, atom, get_row(xyz, atom))
            continue
        set_row(
            out,
            atom,
            add_scaled(get_row(out, anchor), 1.0, compute_displacement(xyz, anchor, atom, cell)),
        )


@compile_kernel
def _compute_moments(
    xyz: np.ndarray,
    cells: np.ndarray,
    links: np.ndarray,
    fitted: np.ndarray,
    target: np.ndarray,
    members: np.ndarray,
    mass_fractions: np.ndarray,
    starts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    centers = np.empty((len(xyz), len(starts) - 1, 3))
    covariances = np.empty((len(xyz), 3, 3))
    unwrapped = np.zeros((xyz.shape[1], 3))
    zero = (0.0, 0.0, 0.0)
    for frame in range(len(xyz)):
        make_molecules_whole(xyz[frame], cells[frame], links, unwrapped)
        position_sum = covariance_x = covariance_y = covariance_z = zero
        for k in range(len(fitted)):
            position, target_position = get_row(unwrapped, fitted[k]), get_row(target, k)
            position_sum = add_scaled(position_sum, 1.0, position)
            # The target is centered, so the frame need not be.
            covariance_x = add_scaled(covariance_x, position[0], target_position)
            covariance_y = add_scaled(covariance_y, position[1], target_position)
            covariance_z = add_scaled(covariance_z, position[2], target_position)
        for axis, values in enumerate((covariance_x, covariance_y, covariance_z)):
            set_row(covariances[frame], axis, values)
        for group in range(len(starts) - 1):
            center = add_scaled(zero, -1 / len(fitted), position_sum)
            for k in range(starts[group], starts[group + 1]):
                center = add_scaled(center, mass_fractions[k], get_row(unwrapped, members[k]))
            set_row(centers[frame], group, center)
    return centers, covariances


def compute_superposed_centers(
    xyz: np.ndarray,
    cells: np.ndarray,
    links: np.ndarray,
    fitted: np.ndarray,
    target: np.ndarray,
    members: np.ndarray,
    mass_fractions: np.ndarray,
    starts: np.ndarray,
    *,
    cotangents: np.ndarray | None = None,
    gradient: np.ndarray | None = None,
) -> np.ndarray:
    """Compute centers of mass (frames, groups, 3) after fitting the atoms `fitted` to `target`.

    Group g is ``members[starts[g]:starts[g + 1]]``, weighted by `mass_fractions`. A center of mass
    rotates with its atoms, so only the centers are rotated (Kabsch's least-squares method).
    """
    centroid = target.mean(axis=0)
    centers, covariances = _compute_moments(
        xyz, cells, links, fitted, target - centroid, members, mass_fractions, starts
    )
    u, singular_values, vt = np.linalg.svd(np.nan_to_num(covariances))
    signs = np.sign(np.linalg.det(u @ vt))[:, None]  # a rotation, never a reflection
    u[:, :, 2] *= signs
    rotations = u @ vt
    if cotangents is not None and gradient is not None:
        center_cotangents = cotangents @ rotations.swapaxes(1, 2)
        member_cotangents = np.repeat(center_cotangents, np.diff(starts), axis=1)
        member_cotangents *= mass_fractions[:, None]
        np.add.at(gradient.swapaxes(0, 1), members, member_cotangents.swapaxes(0, 1))
        # In the singular basis, the rotation changes by (dH_ij - dH_ji) / (s_i + s_j).
        singular_values[:, 2:] *= signs
        torque = (centers @ u).swapaxes(1, 2) @ cotangents @ vt.swapaxes(1, 2)
        sums = singular_values[:, :, None] + singular_values[:, None]
        covariance_cotangents = u @ ((torque - torque.swapaxes(1, 2)) / (sums + np.eye(3))) @ vt
        gradient[:, fitted] += (target - centroid) @ covariance_cotangents.swapaxes(1, 2)
        gradient[:, fitted] -= center_cotangents.sum(axis=1, keepdims=True) / len(fitted)
    return centers @ rotations + centroid
