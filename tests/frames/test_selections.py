"""Selection of ions and waters under the naming conventions of force fields."""

import mdtraj as md
import pytest
from numpy.testing import assert_allclose
from openmm import unit

import ops_committor_xai as ocx
from benchmarks.reference.solutions import build_solution, build_topology
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.exceptions import IncompatibleDataError

NAMING_CONVENTIONS = {
    "Amber": ("Na+", "Cl-", "WAT", ["O", "H1", "H2"]),
    "Amber, four sites": ("Na+", "Cl-", "WAT", ["O", "H1", "H2", "EPW"]),
    "CHARMM": ("SOD", "CLA", "TIP3", ["OH2", "H1", "H2"]),
    "CHARMM, four sites": ("SOD", "CLA", "TIP4", ["OH2", "H1", "H2", "OM"]),
    "GROMACS": ("NA", "CL", "SOL", ["OW", "HW1", "HW2"]),
    "GROMACS, four sites": ("NA", "CL", "SOL", ["OW", "HW1", "HW2", "MW"]),
    "SPC/E": ("Na", "Cl", "SPCE", ["OW", "HW1", "HW2"]),
}


def build_features(topology):
    pair = {"cation": "element Na", "anion": "element Cl"}
    return ocx.Features(
        [
            ocx.ACSFCV.ion_pair("acsf", topology, **pair),
            ocx.WaterDensityCV("rho", topology, **pair),
            ocx.HydrationShellCV("shell", topology, "element Na", "element Cl"),
            ocx.CoordinationCV("n", topology, "element Na", "water and element O", 0.32),
        ]
    )


@pytest.mark.parametrize("convention", NAMING_CONVENTIONS)
def test_descriptors_do_not_depend_on_naming_convention(convention, tmp_path):
    cation, anion, water, sites = NAMING_CONVENTIONS[convention]
    frames = build_solution(n_frames=1, side=3, sites=len(sites))
    residues = [(ion, [(ion, None)]) for ion in (cation, anion)]
    residues += [(water, [(site, None) for site in sites])] * 25
    # A GRO file has no elements, so MDTraj guesses them, and takes SOD for sulfur.
    Frames(frames.xyz, frames.box, build_topology(residues)).to_mdtraj().save(
        str(tmp_path / "a.gro")
    )
    loaded = md.load(tmp_path / "a.gro")
    actual, expected = build_features(loaded.topology), build_features(frames.topology)
    assert actual.names == expected.names
    assert_allclose(actual.compute(loaded), expected.compute(loaded))


@pytest.mark.parametrize(
    ("cation", "message"),
    [
        ("name Na", r"selects no atom.*1 NA, 1 CL, 123 HOH.*'element Na'"),
        ("element O", r"selects 123 atoms where one is needed: HOH3-O \(index 2\)"),
        ("resname Na+", r"not an MDTraj selection.*'element Na'"),
        (371, "from 0 to 370"),
        (-1, "from 0 to 370"),
        (1, "two distinct atoms"),
    ],
)
def test_invalid_selection_error_describes_topology(cation, message):
    with pytest.raises(ValueError, match=message):
        ocx.WaterDensityCV("rho", build_solution().topology, cation=cation, anion=1)


def test_missing_water_error_lists_residues(alanine):
    with pytest.raises(ValueError, match=r"water molecules.*1 ACE, 1 ALA, 1 NME"):
        ocx.HydrationDistanceCV("s6", alanine.topology, ion=0)


def test_descriptor_rejects_frames_of_other_system():
    cv = ocx.WaterDensityCV("rho", build_solution().topology, 0, 1)
    with pytest.raises(IncompatibleDataError, match="371 atoms, but these frames have 494"):
        cv(build_solution(sites=4))
    with pytest.raises(IncompatibleDataError, match="atom 0 is K1-K here"):
        cv(build_solution(cation="K"))


def test_descriptor_converts_quantities():
    frames = build_solution()
    in_angstrom = {"radius": 3.2 * unit.angstrom, "steepness": 3 / unit.angstrom}
    assert_allclose(
        ocx.BridgingWatersCV("N_B", frames.topology, 0, 1, **in_angstrom)(frames),
        ocx.BridgingWatersCV("N_B", frames.topology, 0, 1)(frames),
    )


def test_unknown_column_error_lists_similar_names(alanine):
    with pytest.raises(ValueError, match="sin phi ALA2"):
        ocx.DihedralsCV("dihedrals", alanine.topology).column("sin phi")
