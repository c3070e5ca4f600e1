"""Automatic features of the folding of a protein."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ops_committor_xai.cvs.automatic_clusters import Species
from ops_committor_xai.cvs.automatic_solute import MIN_CHAIN_RESIDUES
from ops_committor_xai.cvs.descriptor import KernelCV
from ops_committor_xai.cvs.folding import (
    RMSDCV,
    BackboneHydrogenBondsCV,
    NativeContactsCV,
    NoNativeContactsError,
    RadiusOfGyrationCV,
    find_backbone_sites,
)
from ops_committor_xai.cvs.geometry import CoordinationCV
from ops_committor_xai.frames.frames import Frames

_CONTACT_CUTOFF, _CONTACT_TOLERANCE = 0.8, 1.2


def iter_folding_cvs(frames: Frames, species: list[Species]) -> Iterator[KernelCV]:
    """Yield folding CVs for the largest molecule, if it is a protein.

    The example frame with the most Cα contacts stands in for the native structure. Identical chains
    get only hydrogen bonds, because a reference would distinguish them.
    """
    topology, molecules = frames.topology, species[0]
    chain = map(topology.atom, molecules[0])
    trace = [atom.index for atom in chain if atom.name in ("CA", "BB") and atom.residue.is_protein]
    if len(trace) < MIN_CHAIN_RESIDUES:
        return
    atoms = [atom for molecule in molecules for atom in molecule]
    if all(find_backbone_sites(topology, atoms)):
        yield BackboneHydrogenBondsCV("backbone H-bonds", topology, atoms)
    if len(molecules) > 1:
        return
    yield RadiusOfGyrationCV("radius of gyration", topology, trace)
    contacts = CoordinationCV("contacts", topology, trace, trace, _CONTACT_CUTOFF, total=True)
    reference = frames[[int(contacts.compute(frames).argmax())]]
    yield RMSDCV("RMSD from compact frame", reference, trace)
    with contextlib.suppress(NoNativeContactsError):
        yield NativeContactsCV(
            "native contacts of compact frame",
            reference,
            trace,
            cutoff=_CONTACT_CUTOFF,
            tolerance=_CONTACT_TOLERANCE,
        )
