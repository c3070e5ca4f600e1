"""Build the three solvated starting structures from force fields and templates alone.

``python -m tools.build_structures NAME`` rewrites the package's
``systems/NAME.pdb``. It takes about a minute, and the dinucleotide needs PDBFixer's templates.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click
import mdtraj as md
import numpy as np
import openmm
from openmm import app, unit

from ops_committor_xai.sampling.umbrella.bias import (
    build_biased_system,
    pull_to_target,
    read_coordinate_values,
    set_bias_parameters,
)
from ops_committor_xai.sampling.umbrella.coordinates import BiasCoordinate
from ops_committor_xai.systems import alanine, alanine_water, magnesium, nacl, solvated
from ops_committor_xai.utils.extras import import_optional
from ops_committor_xai.utils.units import strip_units

# The torsions of A-form RNA, in degrees. A digit after an atom's name is its residue.
_A_FORM_TORSIONS = {
    "O5'0 C5'0 C4'0 C3'0": 54,
    "C5'0 C4'0 C3'0 O3'0": 82,
    "C4'0 C3'0 O3'0 P1": -153,
    "C3'0 O3'0 P1 O5'1": -71,
    "O3'0 P1 O5'1 C5'1": -68,
    "P1 O5'1 C5'1 C4'1": 178,
    "O5'1 C5'1 C4'1 C3'1": 54,
    "C5'1 C4'1 C3'1 O3'1": 82,
    "O4'0 C1'0 N90 C40": -158,
    "O4'1 C1'1 N91 C41": -158,
}
# Each chiral carbon of ribose, and its three heavy neighbors.
_CHIRAL_CENTERS = ("C1' O4' N9 C2'", "C2' C1' O2' C3'", "C3' C2' O3' C4'", "C4' C3' O4' C5'")


def build_nacl() -> app.Modeller:
    """Build the ion pair, 0.36 nm apart, in a rhombic dodecahedron that holds a sphere of 1 nm."""
    box = app.Modeller(app.Topology(), [] * unit.nanometer)
    _add_ion(box, "Na", [0, 0, 0])
    _add_ion(box, "Cl", [0.36, 0, 0])
    _add_water(box, nacl.FORCE_FIELDS, 198, "dodecahedron", model="tip4pew")
    system = solvated.build_solvated_system(box.topology, *nacl.FORCE_FIELDS)
    _equilibrate(box, system, [BiasCoordinate.distance("r", 0, 1)], [0.36], [5000])
    return box


def build_alanine_water() -> app.Modeller:
    """Build the dipeptide at φ = 0, in a cube as wide as its length plus the cutoff."""
    solute = app.PDBFile(str(alanine.STRUCTURE))
    box = app.Modeller(solute.topology, solute.positions)
    _add_water(box, alanine_water.FORCE_FIELDS, 155, "cube")
    system = solvated.build_solvated_system(box.topology, *alanine_water.FORCE_FIELDS)
    _equilibrate(
        box, system, [BiasCoordinate.dihedral("phi", alanine.DIHEDRALS["phi"])], [0.0], [1000]
    )
    return box


def build_magnesium() -> app.Modeller:
    """Build GG with Mg²⁺ on OP1 and one Cl⁻, and pull the ion between its two ligands."""
    box = _build_dinucleotide()
    atom_indices = {atom.name: atom.index for atom in box.topology.atoms()}
    oxygen, phosphorus = np.array(strip_units(box.positions))[
        [atom_indices["OP1"], atom_indices["P"]]
    ]
    outward = (oxygen - phosphorus) / np.linalg.norm(oxygen - phosphorus)
    _add_ion(box, "Mg", oxygen + 0.19 * outward)
    _add_ion(box, "Cl", oxygen + 1.0 * outward)
    _add_water(box, magnesium.FORCE_FIELDS, 262, "dodecahedron")
    exchange = magnesium.ExchangeAtoms.from_frame(_convert_to_mdtraj(box))
    system = magnesium.build_magnesium_system(box.topology)
    _equilibrate(box, system, exchange.coordinates[:1], [0.19], [5000])

    exchange = magnesium.ExchangeAtoms.from_frame(_convert_to_mdtraj(box))
    system = magnesium.build_magnesium_system(box.topology)
    context = _create_context(
        box, build_biased_system(system, exchange.coordinates, exchange.restraints)
    )
    context.setVelocitiesToTemperature(solvated.TEMPERATURE)
    pull_to_target(context, np.array([0.32, 1.315]), np.array([50_000.0, 20_000.0]), 1500)
    context.getIntegrator().step(500)
    _copy_state(box, context)
    return box


def _build_dinucleotide() -> app.Modeller:
    """Join two guanosine templates, and relax them to A-form torsions."""
    pdbfixer = import_optional("pdbfixer", extra="test")
    template = app.PDBFile(str(Path(pdbfixer.__file__ or "").parent / "templates" / "G.pdb"))
    xyz = template.getPositions(asNumpy=True).value_in_unit(unit.nanometer)
    atom_xyz = {atom.name: xyz[atom.index] for atom in template.topology.atoms()}
    # The translation between the residues puts P trans to C4'.
    shift = atom_xyz["O3'"] + 1.5 * (atom_xyz["C3'"] - atom_xyz["C4'"]) - atom_xyz["P"]
    topology, positions = app.Topology(), []
    chain = topology.addChain()
    for residue_index in range(2):
        residue = topology.addResidue("G", chain)
        for atom in template.topology.atoms():
            if residue_index or "P" not in atom.name:
                topology.addAtom(atom.name, atom.element, residue)
                positions.append(openmm.Vec3(*(atom_xyz[atom.name] + residue_index * shift)))
    topology.createStandardBonds()
    molecule = app.Modeller(topology, positions * unit.nanometer)
    molecule.addHydrogens()

    system = app.ForceField(magnesium.FORCE_FIELDS[0]).createSystem(molecule.topology)
    atom_indices = {f"{a.name}{a.residue.index}": a.index for a in molecule.topology.atoms()}
    xyz = np.array(strip_units(molecule.positions))
    chiral = [
        [f"{name}{number}" for name in atoms.split()]
        for atoms in _CHIRAL_CENTERS
        for number in "01"
    ]
    for names in chiral:  # Modeller may put a hydrogen on the wrong side, which inverts the sugar.
        carbon, *neighbors = xyz[[atom_indices[name] for name in names]]
        bond_direction = carbon - np.mean(neighbors, axis=0)
        xyz[atom_indices[f"H{names[0][1:]}"]] = carbon + 0.109 * bond_direction / np.linalg.norm(
            bond_direction
        )
    molecule.positions = xyz * unit.nanometer

    torsions = [
        BiasCoordinate.dihedral(" ".join(names), [atom_indices[name] for name in names])
        for names in [*map(str.split, _A_FORM_TORSIONS), *chiral]
    ]
    context = _create_context(molecule, build_biased_system(system, torsions), "Reference")
    context.getIntegrator().setStepSize(0.0005)
    target, stiffness = read_coordinate_values(context), np.full(len(torsions), 1000.0)
    set_bias_parameters(
        context, target, stiffness * (np.arange(len(torsions)) >= len(_A_FORM_TORSIONS))
    )
    openmm.LocalEnergyMinimizer.minimize(context)
    target[: len(_A_FORM_TORSIONS)] = np.radians(list(_A_FORM_TORSIONS.values()))
    pull_to_target(context, target, stiffness, 10_000, 2 * np.pi)
    openmm.LocalEnergyMinimizer.minimize(context)
    molecule.positions = context.getState(getPositions=True).getPositions()
    return molecule


def _add_ion(box: app.Modeller, symbol: str, position: Sequence[float]) -> None:
    ion = app.Topology()
    residue = ion.addResidue(symbol.upper(), ion.addChain())
    ion.addAtom(symbol.upper(), app.Element.getBySymbol(symbol), residue)
    box.add(ion, [openmm.Vec3(*position)] * unit.nanometer)


def _add_water(
    box: app.Modeller,
    force_fields: Sequence[str],
    water_count: int,
    shape: str,
    model: str = "tip3p",
) -> None:
    force_field = app.ForceField(*force_fields)
    box.addSolvent(force_field, model=model, numAdded=water_count, boxShape=shape, neutralize=False)


def _equilibrate(
    box: app.Modeller,
    system: openmm.System,
    coordinates: list[BiasCoordinate],
    center: list[float],
    stiffness: list[float],
) -> None:
    """Minimize, run 30 ps at 1 bar, and stop when the volume is within 0.2% of its mean."""
    system.addForce(openmm.MonteCarloBarostat(1.0, solvated.TEMPERATURE, 10))
    context = _create_context(box, build_biased_system(system, coordinates))
    set_bias_parameters(context, np.array(center), np.array(stiffness))
    openmm.LocalEnergyMinimizer.minimize(context, 50, 200)
    context.setVelocitiesToTemperature(solvated.TEMPERATURE)

    def advance_and_get_volume(n_steps: int) -> float:
        context.getIntegrator().step(n_steps)
        return strip_units(context.getState().getPeriodicBoxVolume())

    advance_and_get_volume(3500)
    mean = np.mean([advance_and_get_volume(50) for _ in range(80)])
    while abs(advance_and_get_volume(10) / mean - 1) > 0.002:
        pass
    _copy_state(box, context)


def _create_context(
    box: app.Modeller, system: openmm.System, platform: str | None = None
) -> openmm.Context:
    platforms = [openmm.Platform.getPlatformByName(platform)] if platform else []
    context = openmm.Context(system, solvated.build_langevin_integrator(), *platforms)
    context.setPositions(box.positions)
    return context


def _copy_state(box: app.Modeller, context: openmm.Context) -> None:
    state = context.getState(getPositions=True, enforcePeriodicBox=True)
    box.positions = state.getPositions()
    box.topology.setPeriodicBoxVectors(state.getPeriodicBoxVectors())


def _convert_to_mdtraj(box: app.Modeller) -> md.Trajectory:
    frame = md.Trajectory(
        np.array(strip_units(box.positions)), md.Topology.from_openmm(box.topology)
    )
    frame.unitcell_vectors = np.array([strip_units(box.topology.getPeriodicBoxVectors())])
    return frame


BUILDERS = {"nacl": build_nacl, "alanine_water": build_alanine_water, "magnesium": build_magnesium}


@click.command()
@click.argument("name", type=click.Choice(list(BUILDERS)))
@click.option("--out", type=click.Path(path_type=Path), help="[default: the package's file]")
def main(name: str, out: Path | None) -> None:
    """Build the starting structure NAME, and write it as a PDB file."""
    box = BUILDERS[name]()
    with (out or Path(solvated.__file__).with_name(f"{name}.pdb")).open("w") as file:
        app.PDBFile.writeFile(box.topology, box.positions, file)


if __name__ == "__main__":
    main()
