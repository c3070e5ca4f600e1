"""Automatic feature selection, used when ``features`` is not specified."""

from __future__ import annotations

from collections.abc import Iterator

import mdtraj as md
import numpy as np
from openpathsampling.engines.toy import Topology as ToyTopology

from ops_committor_xai.cvs.automatic_binding import exclude_symmetric_host, iter_binding_cvs
from ops_committor_xai.cvs.automatic_clusters import find_species, is_bulk_species, iter_cluster_cvs
from ops_committor_xai.cvs.automatic_folding import iter_folding_cvs
from ops_committor_xai.cvs.automatic_ions import iter_ion_pair_cvs, iter_metal_site_cvs
from ops_committor_xai.cvs.automatic_solute import iter_solute_cvs
from ops_committor_xai.cvs.coordinates import CoordinatesCV
from ops_committor_xai.cvs.descriptor import DescriptorCV, KernelCV
from ops_committor_xai.cvs.force_field import SystemLike
from ops_committor_xai.frames.composition import find_ions, find_solute, find_waters
from ops_committor_xai.frames.equivalence import AtomEquivalence
from ops_committor_xai.frames.frames import Frames, FramesLike, as_frames, iter_chunks
from ops_committor_xai.frames.vacuum import VacuumDetector
from ops_committor_xai.utils.exceptions import InsufficientDataError

MAX_COLUMNS = 500
MAX_EXAMPLES = 200


def choose_features(frames: FramesLike, system: SystemLike | None = None) -> list[DescriptorCV]:
    """Choose CVs that suit a system, with at most 500 columns in total for a molecular system.

    The features do not change when equivalent atoms are renumbered: the hydrogens on one atom,
    carboxylate oxygens, the two sides of a planar ring, or identical molecules.

    Parameters
    ----------
    frames : FramesLike
        Example frames from the whole transition. Their topology determines the kind of system, and
        their coordinates determine which ions are relevant and which parts of a large solute move.
    system : SystemLike, optional
        OpenMM system or OPS OpenMM engine. If given, it determines periodicity, and a small solute
        in water gets a `SolventPotentialsCV` instead of hydration numbers.

    Returns
    -------
    list of DescriptorCV
        CVs to pass as ``features=`` or to `Features`.

    Raises
    ------
    InsufficientDataError
        If no frame has finite coordinates.
    ValueError
        If the frames have no molecular topology, or no solute or ion.

    Examples
    --------
    >>> system = ocx.alanine_dipeptide()
    >>> [cv.name for cv in ocx.choose_features(system.snapshot)]
    ['dihedrals']
    """
    frames = as_frames(frames)
    topology = frames.topology
    if not len(frames):
        raise InsufficientDataError(
            "frames is empty. Choosing features requires at least one frame."
        )
    if frames.n_atoms == 1 or isinstance(topology, ToyTopology):
        return [CoordinatesCV("coordinates", frames[:1].xyz.size)]
    if not isinstance(topology, md.Topology):
        raise ValueError(
            "frames has no molecular topology to choose features from. Specify the CVs with "
            "features= (--feature)."
        )
    frames = frames[:: -(-len(frames) // MAX_EXAMPLES)]
    is_finite = [np.isfinite(chunk.xyz).all(axis=(1, 2)) for chunk in iter_chunks(frames)]
    finite_indices = np.flatnonzero(np.concatenate(is_finite))
    if not len(finite_indices):
        raise InsufficientDataError(
            "Every example frame has NaN or infinite coordinates, so the dynamics were unstable. "
            "Pass frames with finite coordinates."
        )
    if len(finite_indices) < len(frames):
        frames = frames[finite_indices]

    is_periodic = _is_periodic(frames, system)
    selected_cvs: list[DescriptorCV] = []
    remaining_columns = MAX_COLUMNS
    for cv in _iter_candidate_cvs(frames if is_periodic else frames.replace(box=None), system):
        cv = cv if is_periodic else cv.ignoring_box()
        if remaining_columns > 0:
            selected_cvs.append(
                cv
                if len(cv.columns) <= remaining_columns
                else cv.take(range(remaining_columns), cv.name)
            )
        remaining_columns -= len(cv.columns)
    if not selected_cvs:
        raise ValueError(
            "The system has no solute or ion from which to derive features. Specify the CVs with "
            "features= (--feature)."
        )
    return selected_cvs


def describe_choice(cvs: list[DescriptorCV]) -> str:
    """Describe the automatically chosen CVs in one sentence."""
    parts = [
        cv.name if len(cv.columns) == 1 else f"{cv.name} ({len(cv.columns)} columns)" for cv in cvs
    ]
    return f"Features chosen automatically: {', '.join(parts)}."


def _is_periodic(frames: Frames, system: SystemLike | None) -> bool:
    if system is not None:
        return getattr(system, "system", system).usesPeriodicBoundaryConditions()
    if frames.is_periodic is not None:
        return frames.is_periodic
    detector = VacuumDetector(frames.topology)
    return not all(detector(chunk).all() for chunk in iter_chunks(frames))


def _iter_candidate_cvs(frames: Frames, system: SystemLike | None) -> Iterator[KernelCV]:
    """Yield CVs in order of priority for the column limit."""
    topology = frames.topology
    solute, waters = find_solute(topology), find_waters(topology)
    if solute or len(waters):
        yield from iter_metal_site_cvs(frames, solute, waters)
    if not solute and len(waters):
        yield from iter_ion_pair_cvs(frames, waters)
        return
    species = find_species(topology, solute or list(find_ions(topology)))
    individual = [molecules for molecules in species if not is_bulk_species(molecules)]
    atoms = sorted(atom for molecules in individual for molecule in molecules for atom in molecule)
    if atoms:
        equivalence = AtomEquivalence(topology, atoms, individual)
        labeled_atoms = exclude_symmetric_host(individual, equivalence)
        yield from iter_solute_cvs(frames, equivalence, labeled_atoms, waters, system)
        yield from iter_binding_cvs(frames, individual, waters)
        yield from iter_folding_cvs(frames, individual)
    yield from iter_cluster_cvs(frames, species, atoms)
