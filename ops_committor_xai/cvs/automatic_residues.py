"""Default classifier features: residue positions in a coordinate frame fixed to the protein."""

from __future__ import annotations

import mdtraj as md
import numpy as np

from ops_committor_xai.cvs.automatic import choose_features
from ops_committor_xai.cvs.descriptor import DescriptorCV
from ops_committor_xai.cvs.residues import ResiduePositionsCV
from ops_committor_xai.frames.frames import Frames, FramesLike, as_frames
from ops_committor_xai.frames.residue_ranges import select_residues
from ops_committor_xai.frames.selections import AtomSelection

_MIN_RESIDUES = 5


def choose_classifier_features(frames: Frames) -> list[DescriptorCV]:
    """Choose residue positions for a protein, and `choose_features` for any smaller system."""
    topology = frames.topology
    residues = topology.residues if isinstance(topology, md.Topology) else ()
    if sum(residue.is_protein for residue in residues) < _MIN_RESIDUES:
        return choose_features(frames)
    return [residue_positions(frames, "protein")]


def residue_positions(
    reference: FramesLike,
    selection: AtomSelection | None = None,
    align: AtomSelection | None = None,
) -> ResiduePositionsCV:
    """Build a `ResiduePositionsCV` that does not depend on the orientation of ``reference``.

    Superposition removes the orientation of each frame but keeps that of the reference, and
    training on rotated axes gives a slightly different model. Three atoms of the reference
    therefore define the axes.

    Parameters
    ----------
    reference : FramesLike
        Frames whose first frame is the reference, and whose topology is the CV's.
    selection : AtomSelection, optional
        Atoms whose residues get columns, or residue ranges such as ``"D:30-340"``. By default, all
        atoms except water and ions.
    align : AtomSelection, optional
        Atoms or residue ranges to superpose, with equal weights. By default, ``selection``.

    Returns
    -------
    ResiduePositionsCV
        A CV named ``residues``.

    Raises
    ------
    ValueError
        If a selection is empty or ambiguous, or ``align`` has fewer than three atoms.

    Examples
    --------
    >>> reference = mdtraj.load("receptor.pdb")
    >>> cv = ocx.residue_positions(reference, "D:30-340", align="name CA")
    """
    from ops_committor_xai.kernels.cell import build_cells
    from ops_committor_xai.kernels.superposition import make_molecules_whole

    frame = as_frames(reference)[:1]
    selection, align = (
        None if atoms is None else select_residues(frame.topology, atoms, keyword)
        for atoms, keyword in ((selection, "selection"), (align, "align"))
    )
    parameters = ResiduePositionsCV("residues", frame, selection, align).parameters
    xyz = frame.xyz[0].astype(float)
    cell = build_cells(frame.get_box_or_zeros().astype(float))[0]
    make_molecules_whole(xyz.copy(), cell, np.array(parameters["links"]), xyz)

    fitted = np.array(parameters["fitted"])
    xyz -= xyz[fitted].mean(axis=0)
    first, second, third = xyz[fitted[[0, len(fitted) // 3, 2 * len(fitted) // 3]]]
    axes, triangle = np.linalg.qr(np.stack([second - first, third - first], axis=1))
    x, y = (axes * np.copysign(1, triangle.diagonal())).T
    rotated = xyz @ np.stack([x, y, np.cross(x, y)], axis=1)
    oriented_reference = Frames(rotated[None], None, frame.topology)
    return ResiduePositionsCV("residues", oriented_reference, selection, align)
