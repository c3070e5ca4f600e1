import numpy as np
import openmm
import openpathsampling as paths
import pytest
from openmm import unit

from ops_committor_xai.sampling.engines.temperature import resolve_temperature
from ops_committor_xai.sampling.engines.velocities import MaxwellBoltzmann
from ops_committor_xai.systems.alanine import alanine_dipeptide
from ops_committor_xai.systems.toys import two_wells
from ops_committor_xai.utils.progress import CommittorWarning
from ops_committor_xai.utils.units import BOLTZMANN, strip_units


@pytest.fixture(scope="module")
def peptide():
    return alanine_dipeptide()


def make_engine(peptide, integrator):
    engine = peptide.engine.from_new_options(integrator, options={"n_steps_per_frame": 1})
    engine.initialize("Reference")
    return engine


def test_kinetic_energy_is_half_kT_for_each_free_degree_of_freedom(peptide):
    maxwell, rng = MaxwellBoltzmann(peptide.engine), np.random.default_rng(0)
    pairs = [maxwell.draw_snapshot_pair(peptide.snapshot, rng) for _ in range(150)]
    on_step = np.array(
        [strip_units(forward.velocities - backward.velocities) / 2 for forward, backward in pairs]
    )
    system, xyz = peptide.engine.system, peptide.snapshot.xyz
    n_free = 3 * 22 - system.getNumConstraints()
    kinetic = (maxwell.masses * on_step**2).sum(axis=(1, 2)).mean() / 2
    assert kinetic == pytest.approx(n_free * BOLTZMANN * 300 / 2, rel=0.05)
    for constraint in range(system.getNumConstraints()):
        i, j, _ = system.getConstraintParameters(constraint)
        assert np.abs((on_step[:, i] - on_step[:, j]) @ (xyz[i] - xyz[j])).max() < 1e-4


@pytest.mark.parametrize(
    "integrator",
    [
        lambda: openmm.VerletIntegrator(0.002),
        lambda: openmm.LangevinMiddleIntegrator(300, 0, 0.002),
    ],
)
def test_snapshot_pair_forms_one_leapfrog_path(peptide, integrator):
    engine = make_engine(peptide, integrator())
    forward, backward = MaxwellBoltzmann(engine, 300).draw_snapshot_pair(
        peptide.snapshot, np.random.default_rng(1)
    )

    def integrate_one_step(start):
        engine.current_snapshot = start
        return engine.generate_next_frame().xyz

    future, past = integrate_one_step(forward), integrate_one_step(backward)
    arriving = (peptide.snapshot.xyz - past) / 0.002 * unit.nanometer / unit.picosecond
    continued = integrate_one_step(peptide.snapshot.copy_with_replacement(velocities=arriving))
    assert np.abs(continued - future).max() < 5e-6
    naive = (peptide.snapshot.xyz - integrate_one_step(forward.reversed)) / 0.002 * arriving.unit
    broken = integrate_one_step(peptide.snapshot.copy_with_replacement(velocities=naive))
    assert np.abs(broken - future).max() > 2e-5


def test_toy_velocities_scale_with_mass_per_dimension():
    toy = two_wells(n_spectators=0, friction=1.0)
    toy.engine.mass = np.array([1.0, 4.0])
    maxwell = MaxwellBoltzmann(toy.engine)
    standard_deviations = np.std([maxwell.draw_velocities(seed)[0] for seed in range(4000)], axis=0)
    assert standard_deviations == pytest.approx([1.0, 0.5], rel=0.05)


def test_resolve_temperature_requires_value_without_thermostat(peptide):
    engine = peptide.engine.from_new_options(openmm.VerletIntegrator(0.002))
    with pytest.raises(ValueError, match="Pass temperature="):
        resolve_temperature(engine)
    assert resolve_temperature(engine, 310 * unit.kelvin) == 310
    toy = two_wells().engine
    newtonian = paths.engines.toy.LeapfrogVerletIntegrator(0.01)
    with pytest.raises(ValueError, match="no thermostat"):
        resolve_temperature(paths.engines.toy.Engine({"integ": newtonian}, toy.topology))


def test_resolve_temperature_warns_on_thermostat_mismatch(peptide):
    with pytest.warns(CommittorWarning, match="thermostat is at 300"):
        assert resolve_temperature(peptide.engine, 350) == 350
