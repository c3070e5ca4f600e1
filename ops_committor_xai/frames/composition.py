"""Identification of water, ions and solute under the naming conventions of any force field."""

from __future__ import annotations

import os
import re
from collections import Counter
from functools import lru_cache
from pathlib import Path

import mdtraj as md
import numpy as np
from mdtraj.core.topology import Atom, Residue
from openmm import app
from openpathsampling.engines.topology import MDTrajTopology

from ops_committor_xai.frames.elements import correct_element_symbol, infer_undeclared_elements
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.exceptions import CorruptFileError
from ops_committor_xai.utils.text_formatting import format_list
from ops_committor_xai.utils.types import FilePath

_WATER_NAME = re.compile(
    r"HOH|H2O|DOD|WAT|SOL|OH2|SPCE?|OPC3?|TIP[2-5]?P?|TP[345]M?|T[345]P|T4E|FB[34]|SWM4"
)
_CHARMM_IONS = {
    "LIT": "Li",
    "SOD": "Na",
    "POT": "K",
    "RUB": "Rb",
    "CES": "Cs",
    "CAL": "Ca",
    "BAR": "Ba",
    "CLA": "Cl",
}
ANIONS = frozenset({"F", "Cl", "Br", "I"})
MONOVALENT_CATIONS = frozenset({"Li", "Na", "K", "Rb", "Cs"})
METALS = frozenset(
    {"Be", "Mg", "Ca", "Sr", "Ba", "Al", "Pb", "La", "Eu", "Gd", "Tb"}
    | {"Cr", "Mn", "Fe", "Co", "Ni", "Cu", "Zn", "Cd", "Hg"}
)
_ION_NAMES = _CHARMM_IONS | {
    "IOD": "I",
    **{symbol.upper(): symbol for symbol in ANIONS | MONOVALENT_CATIONS | METALS},
}


type TopologyLike = md.Topology | MDTrajTopology | app.Topology | md.Trajectory | Frames | FilePath
"""An MDTraj, OPS or OpenMM topology, frames that have one, or the path of a structure file."""


def as_topology(topology: TopologyLike) -> md.Topology:
    """Convert an OPS or OpenMM topology, a trajectory or a structure file to an MDTraj topology."""
    if isinstance(topology, str | os.PathLike):
        return _load_topology(Path(topology).expanduser())
    if isinstance(topology, app.Topology):
        return md.Topology.from_openmm(topology)
    converted = getattr(topology, "topology", topology)
    converted = getattr(converted, "mdtraj", converted)
    if not isinstance(converted, md.Topology):
        raise TypeError(
            "topology must be an MDTraj, OPS or OpenMM molecular topology, a trajectory or the "
            f"path of a structure file, got {type(topology).__name__}."
        )
    return converted


def _load_topology(path: Path) -> md.Topology:
    try:
        if path.suffix.lower() in (".h5", ".hdf5"):  # md.load_topology knows only the first.
            topology = md.load_hdf5(str(path), frame=0).topology
        elif path.suffix in (".gro", ".arc"):  # md.load_topology would parse every frame.
            with md.open(str(path)) as file:
                file.read(n_frames=1)
                topology = file.topology
        else:
            topology = md.load_topology(str(path))
    except (OSError, ImportError):
        raise
    except Exception as error:  # MDTraj's parsers raise many different exception types.
        raise CorruptFileError(
            f"Cannot read {path} as a topology ({error}). Pass a complete structure file of the "
            "system, such as a PDB, PSF or GRO file."
        ) from error
    infer_undeclared_elements(topology, path)
    for atom in topology.atoms:
        symbol = get_element_symbol(atom)
        if symbol != "H" or atom.element is not md.element.deuterium:
            atom.element = md.element.get_by_symbol(symbol or "VS")
    return topology


def is_water(residue: Residue) -> bool:
    return _is_water_name(residue.name)


@lru_cache(maxsize=1024)
def _is_water_name(name: str) -> bool:
    return bool(_WATER_NAME.fullmatch(name.upper()))


@lru_cache(maxsize=1024)
def _get_water_site_element(name: str) -> str:
    if name.upper() == "OM":  # CHARMM's name for the fourth site
        return ""
    return {"O": "O", "H": "H", "D": "H"}.get(name.lstrip("0123456789")[:1].upper(), "")


def get_ion_element(residue: Residue) -> str | None:
    """Return the element of a monatomic ion residue (NA, Na+, SOD, MG2), otherwise None."""
    if residue.n_atoms != 1:
        return None
    # The residue name decides, because a single atom named CA may belong to a Cα trace.
    name = residue.atom(0).name if residue.name.upper() == "ION" else residue.name
    if symbol := _ION_NAMES.get(name.upper().rstrip("+-0123456789")):
        return symbol
    declared_symbol = getattr(residue.atom(0).element, "symbol", "")
    return (
        declared_symbol
        if declared_symbol in _ION_NAMES.values() and not residue.is_protein
        else None
    )


def get_element_symbol(atom: Atom) -> str:
    """Return an atom's element symbol, or an empty string for a virtual site.

    Names take precedence where file readers guess incorrectly: for ions, water, and names such as
    HG1, CA and CL1.
    """
    residue = atom.residue
    if _is_water_name(residue.name):
        return _get_water_site_element(atom.name)
    symbol = get_ion_element(residue) or correct_element_symbol(atom)
    return "H" if symbol == "D" else symbol


def get_element_initials(topology: md.Topology) -> str:
    """Return one letter per atom, which suffices to detect a different atom order."""
    return "".join([get_element_symbol(atom)[:1] or "-" for atom in topology.atoms])


def find_waters(topology: md.Topology) -> np.ndarray:
    """Return one row of atom indices (O, H, H) per water, with -1 for missing hydrogens."""
    rows: list[tuple[int, int, int]] = []
    for residue in filter(is_water, topology.residues):
        sites = [(get_element_symbol(atom), atom.index) for atom in residue.atoms]
        oxygens = [index for element, index in sites if element == "O"]
        hydrogens = [index for element, index in sites if element == "H"]
        # Readers merge neighboring waters that a file gives the same residue number.
        if len(hydrogens) != 2 * len(oxygens):
            hydrogens = [-1] * (2 * len(oxygens))
        rows += zip(oxygens, hydrogens[::2], hydrogens[1::2], strict=True)
    return np.array(rows, dtype=np.int64).reshape(-1, 3)


def require_waters(topology: md.Topology, *, hydrogens: bool, min_count: int = 1) -> np.ndarray:
    """Return `find_waters`, or raise if waters or the required hydrogens are missing."""
    waters = find_waters(topology)
    if len(waters) < min_count:
        raise ValueError(
            f"This descriptor requires at least {min_count} water molecules (residues named HOH, "
            f"WAT, SOL, TIP3 or similar), but the topology has {len(waters)}. "
            f"{describe_composition(topology)}"
        )
    if hydrogens and (waters < 0).any():
        raise ValueError(
            "This descriptor requires water hydrogens, but the topology lacks some. Use a "
            "topology and frames that include all water atoms."
        )
    return waters


def find_ions(topology: md.Topology) -> dict[int, str]:
    """Map the atom index of each monatomic ion to its element."""
    elements = ((residue, get_ion_element(residue)) for residue in topology.residues)
    return {residue.atom(0).index: element for residue, element in elements if element}


def find_solute(topology: md.Topology) -> list[int]:
    """Return the indices of the atoms that are not water, ions or virtual sites."""
    return [
        atom.index
        for residue in topology.residues
        if not is_water(residue) and not get_ion_element(residue)
        for atom in residue.atoms
        if get_element_symbol(atom)
    ]


def select_heavy_atoms(topology: md.Topology, atoms: list[int]) -> list[int]:
    """Return those of `atoms` that are not hydrogens, or all of them if there is no other."""
    return [atom for atom in atoms if get_element_symbol(topology.atom(atom)) != "H"] or atoms


def describe_composition(topology: md.Topology) -> str:
    """Describe the residues, ions and solute atoms of a topology, for selection errors."""
    counts = Counter(residue.name for residue in topology.residues)
    residues = [f"{count} {name}" for name, count in counts.items()]
    text = f"This topology contains {_format_truncated(residues, 30)}."
    ions = {topology.atom(atom).name: element for atom, element in find_ions(topology).items()}
    if ions:
        selections = " or ".join(f"'element {element}'" for element in dict.fromkeys(ions.values()))
        text += f" Its ions are named {', '.join(map(repr, ions))}: try {selections}."
    if names := list(dict.fromkeys(topology.atom(atom).name for atom in find_solute(topology))):
        text += f" The solute's atoms are named {_format_truncated(names, 40)}."
    return text


def _format_truncated(items: list[str], limit: int) -> str:
    return format_list(items, limit, overflow_format=", …")
