"""Joining molecules by whole lattice translations, which leave other atoms bit for bit."""

from __future__ import annotations

import numpy as np

from ops_committor_xai.kernels.compilation import compile_kernel


@compile_kernel
def shift_linked_atoms(
    xyz: np.ndarray, boxes: np.ndarray, inverse_boxes: np.ndarray, links: np.ndarray
) -> int:
    """Move atoms in place to the image nearest to their parents, and return how many moved.

    ``links`` has rows (atom, parent), with parents first. A link is far shorter than half the box,
    so rounding its fractional components gives the nearest image in a triclinic box too.
    """
    moved_count = 0
    for frame in range(len(xyz)):
        x, box, inverse = xyz[frame], boxes[frame], inverse_boxes[frame]
        for k in range(len(links)):
            atom, parent = links[k, 0], links[k, 1]
            dx = x[atom, 0] - x[parent, 0]
            dy = x[atom, 1] - x[parent, 1]
            dz = x[atom, 2] - x[parent, 2]
            a = np.rint(dx * inverse[0, 0] + dy * inverse[1, 0] + dz * inverse[2, 0])
            b = np.rint(dx * inverse[0, 1] + dy * inverse[1, 1] + dz * inverse[2, 1])
            c = np.rint(dx * inverse[0, 2] + dy * inverse[1, 2] + dz * inverse[2, 2])
            if a != 0 or b != 0 or c != 0:
                moved_count += 1
                for axis in range(3):
                    x[atom, axis] -= a * box[0, axis] + b * box[1, axis] + c * box[2, axis]
    return moved_count
