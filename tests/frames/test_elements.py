import mdtraj as md
import numpy as np
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.frames.composition import as_topology, get_element_symbol
from ops_committor_xai.frames.selections import select_atoms

RESIDUES = {
    "SER": {"N": "N", "CA": "C", "CB": "C", "OG": "O", "HG1": "H", "1HB": "H", "C": "C", "O": "O"},
    "ARG": {"N": "N", "CA": "C", "CD": "C", "NE": "N", "HE": "H", "HH11": "H", "C": "C"},
    "LIG": {"C1": "C", "CL1": "Cl", "BR": "Br", "F2": "F", "CD1": "C", "HO1": "H", "NA12": "N"},
    "HEM": {"FE": "Fe", "NA": "N", "NB": "N", "CAA": "C"},
    "ATP": {"PA": "P", "PB": "P", "O1A": "O", "C1'": "C", "O4'": "O", "H2'1": "H"},
    "CA": {"CA": "Ca"},
    "CLA": {"CLA": "Cl"},
}
ATOMS = [
    (number, residue, name, symbol)
    for number, (residue, symbols) in enumerate(RESIDUES.items(), start=1)
    for name, symbol in symbols.items()
]
EXPECTED_SYMBOLS = [symbol for *_, symbol in ATOMS]


def write_structure(directory, style, atoms=ATOMS):
    lines = []
    for index, (number, residue, name, symbol) in enumerate(atoms, start=1):
        x, y, z = 1.5 * index, index % 2, index % 3
        if style == "gro":
            xyz = f"{x / 10:8.3f}{y / 10:8.3f}{z / 10:8.3f}"
            lines.append(f"{number:5}{residue:<5}{name:>5}{index:5}{xyz}")
            continue
        field = f" {name}" if style == "aligned" and len(name) < 4 else name
        lines.append(
            f"ATOM  {index:5} {field:<4} {residue:<4} {number:4}    {x:8.3f}{y:8.3f}{z:8.3f}  1.00"
            f"  0.00      PROA{symbol if style == 'declared' else '':>2}"
        )
    if style == "gro":
        lines = ["title", str(len(lines)), *lines, "9 9 9"]
    path = directory / f"{style}.{'gro' if style == 'gro' else 'pdb'}"
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.mark.parametrize("style", ["left", "aligned", "declared", "gro"])
def test_as_topology_infers_elements(tmp_path, style):
    topology = as_topology(write_structure(tmp_path, style))
    assert [atom.element.symbol for atom in topology.atoms] == EXPECTED_SYMBOLS


def test_as_topology_keeps_declared_metals(tmp_path):
    atoms = [
        (1, "MMC", "HG", "Hg"),
        (1, "MMC", "C", "C"),
        (2, "CPT", "PT", "Pt"),
        (2, "CPT", "N", "N"),
    ]
    topology = as_topology(write_structure(tmp_path, "declared", atoms))
    assert [atom.element.symbol for atom in topology.atoms] == ["Hg", "C", "Pt", "N"]


def test_get_element_symbol_corrects_topology_loaded_by_mdtraj(tmp_path):
    topology = md.load(write_structure(tmp_path, "gro")).topology
    assert list(map(get_element_symbol, topology.atoms)) == EXPECTED_SYMBOLS
    assert len(select_atoms(topology, "element Cl", "selection")) == 2


def test_features_do_not_depend_on_element_column(tmp_path):
    peptide = [(number, "SER", *atom) for number in (1, 2, 3) for atom in RESIDUES["SER"].items()]
    plain, declared = (md.load(write_structure(tmp_path, s, peptide)) for s in ("left", "declared"))
    assert md.element.mercury in {atom.element for atom in plain.topology.atoms}
    names = [[cv.name for cv in ocx.choose_features(frames)] for frames in (plain, declared)]
    assert names[0] == names[1]
    centers = [ocx.ResiduePositionsCV("p", frames).compute(frames) for frames in (plain, declared)]
    np.testing.assert_allclose(*centers, atol=1e-6)
