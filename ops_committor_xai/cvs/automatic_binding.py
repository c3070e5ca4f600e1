"""Automatic features of the binding of smaller molecules, the guests, to the largest, the host."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ops_committor_xai.cvs.automatic_clusters import Species
from ops_committor_xai.cvs.automatic_solute import MAX_SMALL_SOLUTE_ATOMS, MIN_CHAIN_RESIDUES
from ops_committor_xai.cvs.binding import BindingPoseCV, CavityWatersCV
from ops_committor_xai.cvs.descriptor import KernelCV
from ops_committor_xai.cvs.folding import RadiusOfGyrationCV
from ops_committor_xai.cvs.geometry import CoordinationCV
from ops_committor_xai.frames.composition import select_heavy_atoms
from ops_committor_xai.frames.equivalence import AtomEquivalence
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.frames.labels import Labels

_MAX_GUESTS = 3
_CONTACT_RADIUS = 0.45


def exclude_symmetric_host(species: list[Species], equivalence: AtomEquivalence) -> list[int]:
    """Return the atoms of `species`, without a large symmetric host such as a cucurbituril.

    Distances and dihedrals would distinguish its equivalent repeat units.
    """
    host = species[0][0]
    if len(species) > 1 and len(host) > MAX_SMALL_SOLUTE_ATOMS and equivalence.is_symmetric(host):
        species = species[1:]
    return sorted(atom for molecules in species for molecule in molecules for atom in molecule)


def iter_binding_cvs(
    frames: Frames, species: list[Species], waters: np.ndarray
) -> Iterator[KernelCV]:
    """Yield contacts, and the pose and cavity waters where host and guest are unambiguous."""
    topology, hosts = frames.topology, species[0]
    labels = Labels(topology)

    def select_atoms(molecules: Species) -> list[int]:
        return select_heavy_atoms(topology, [atom for molecule in molecules for atom in molecule])

    def build_contacts(name: str, centers: list[int], neighbors: list[int]) -> CoordinationCV:
        return CoordinationCV(name, topology, centers, neighbors, _CONTACT_RADIUS, total=True)

    if len(hosts) == 2 and len(hosts[0]) > 1:
        first, second = select_atoms(hosts[:1]), select_atoms(hosts[1:])
        yield BindingPoseCV("dimer", topology, first, second).take([0, 3], "dimer")
        yield build_contacts("dimer contacts", first, second)
    host = select_atoms(hosts)
    for guests in species[1 : 1 + _MAX_GUESTS] if len(hosts[0]) > 1 else ():
        guest = select_atoms(guests)
        ends = (topology.atom(guests[0][index]).residue for index in (0, -1))
        name = " to ".join(dict.fromkeys(map(labels.get_residue_label, ends)))
        contacts = build_contacts(f"{name} contacts", guest, host)
        yield contacts
        if len(hosts) > 1 or len(guests) > 1:
            continue
        bound_frame = frames[[int(contacts.compute(frames).argmax())]]
        site = _find_binding_site(bound_frame, host, guest)
        pose = BindingPoseCV(name, topology, site, guest)
        yield pose if len(guest) > 1 else pose.take([0, 1], name)
        if len(waters):
            size = RadiusOfGyrationCV("size", topology, guest).compute(bound_frame).item()
            radius = round(float(np.clip(size + 0.15, 0.35, 0.8)), 2)
            yield CavityWatersCV(f"waters in site of {name}", topology, site, radius)


def _find_binding_site(frame: Frames, host: list[int], guest: list[int]) -> list[int]:
    """Return a polymer's residues that are in contact with `guest`, or else the whole `host`."""
    topology = frame.topology
    residues = np.array([topology.atom(atom).residue.index for atom in host])
    if len(set(residues)) < MIN_CHAIN_RESIDUES:
        return host
    counts = CoordinationCV("n", topology, host, guest, _CONTACT_RADIUS + 0.1).compute(frame)[0]
    return np.array(host)[np.isin(residues, residues[counts > 0.5])].tolist() or host
