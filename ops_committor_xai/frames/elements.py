"""Elements that MDTraj guesses incorrectly where a file declares none."""

from __future__ import annotations

import gzip
import re
from functools import lru_cache
from pathlib import Path

import mdtraj as md
from mdtraj.core.topology import Atom

_ORGANIC_ELEMENTS = frozenset("HCNOSP")
_AMINO_ACID = re.compile(
    r"[NC]?(ALA|ARG|AS[NPH]|CY[SXM]|GL[NUYH]|HI[SDEP]|HS[DEP]|ILE|LEU|LY[SN]|MET|PHE|PRO|SER|THR"
    r"|TRP|TYR|VAL)|ACE|NME|ALAD"
)
_NUCLEOTIDE = re.compile(r"[DR]?[ACGTU][35N]?|ADE|CYT|GUA|THY|URA")
_MIN_NUCLEOTIDE_ATOMS = 10
# In a molecule, these prefixes are elements. CA, CD, CO, HG, NA, NE and PB are labeled positions.
_TWO_LETTER_NAME = re.compile(r"(CL|BR|FE|ZN|MG|CU|SE|SI|AS)([A-Z]?\d*)")


def correct_element_symbol(atom: Atom) -> str:
    """Return the symbol of an atom in a molecule, or "" for a virtual site.

    The name overrides ``atom.element`` only where that contradicts the residue, as mercury does in
    serine, or is the first letter of a name such as CL1 or BR.
    """
    element, residue = atom.element, atom.residue
    symbol = "" if element is None or element.atomic_number == 0 else element.symbol
    is_large = residue.n_atoms >= _MIN_NUCLEOTIDE_ATOMS
    corrected_symbol = _correct_symbol(symbol, atom.name, residue.name, is_large)
    # CL is also a name of carbon atoms, which a topology with bonds can tell apart.
    if symbol == "C" and corrected_symbol == "Cl" and atom.n_bonds > 1:
        return symbol
    return corrected_symbol


@lru_cache(maxsize=8192)
def _correct_symbol(symbol: str, atom_name: str, residue_name: str, is_large: bool) -> str:
    name = atom_name.lstrip("0123456789").upper()
    is_standard = _AMINO_ACID.fullmatch(residue_name) or (
        is_large and _NUCLEOTIDE.fullmatch(residue_name)
    )
    # In a GRO file, MDTraj reads C1' and 1HB as virtual sites, and may then rename 1HB to HB2.
    has_marks = "'" in name or "*" in name or atom_name[:1].isdigit()
    if (
        not symbol
        and name[:1] in _ORGANIC_ELEMENTS
        and (has_marks or (is_standard and name[0] == "H"))
    ):
        return name[0]
    if is_standard:
        return name[0] if symbol and symbol != "Se" and name[:1] in _ORGANIC_ELEMENTS else symbol
    if symbol in ("", name[:1]) and _TWO_LETTER_NAME.fullmatch(name):
        return name[:2].title()
    return symbol


def infer_undeclared_elements(topology: md.Topology, path: Path) -> None:
    """Replace the elements that MDTraj guessed for the molecules in ``path``, in place."""
    name = path.name.lower()
    if name.endswith((".pdb", ".pdb.gz")):
        ambiguous_names = _read_ambiguous_pdb_names(path)
    elif name.endswith(".psf") and any(a.element is md.element.helium for a in topology.atoms):
        # MDTraj takes elements from masses, so it reads a repartitioned hydrogen as helium.
        ambiguous_names = {atom.name for atom in topology.atoms}
    else:
        return
    for atom in topology.atoms:
        if atom.name in ambiguous_names and atom.residue.n_atoms > 1:
            letters = atom.name.lstrip("0123456789")
            is_metal = letters[1:2].islower() or _TWO_LETTER_NAME.fullmatch(letters)
            is_virtual = atom.element is md.element.virtual
            if letters[:1] in _ORGANIC_ELEMENTS and not (is_metal or is_virtual):
                atom.element = md.element.get_by_symbol(letters[0])


def _read_ambiguous_pdb_names(path: Path) -> set[str]:
    """Read the atom names that have neither an element nor the alignment that would imply one."""
    with gzip.open(path, "rt") if path.suffix.lower() == ".gz" else path.open() as file:
        records = (line for line in file if line.startswith(("ATOM", "HETATM")))
        fields = {line[12:16] for line in records if not line[76:78].strip().isalpha()}
    # In an aligned file, only two-letter elements and four-character names start in column 13.
    is_aligned = any(field.startswith(" ") for field in fields)
    return {field.strip() for field in fields if not is_aligned or " " not in field}
