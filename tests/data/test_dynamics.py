import json
import re
from dataclasses import replace

import mdtraj as md
import numpy as np
import openmm
import openpathsampling as paths
import pytest
from openmmtools import integrators
from openpathsampling.engines import openmm as ops_openmm
from openpathsampling.engines import toy

from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.data.engines.platforms import select_properties
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.exceptions import IncompatibleDataError, UntrustedCodeError

POSITIONS = np.array([[0, 0, 0], [0.15, 0, 0], [0.2, 0.14, 0], [1, 1, 1]])


def build_bonds(stiffness=1000.0, pairs=((0, 1), (1, 2))):
    bonds = openmm.HarmonicBondForce()
    for pair in pairs:
        bonds.addBond(*pair, 0.15, stiffness)
    return bonds


def build_field(default=1.0):
    force = openmm.CustomExternalForce("k*x^2")
    force.addGlobalParameter("k", default)
    force.addParticle(3)
    return force


def build_nonbonded(method=openmm.NonbondedForce.CutoffPeriodic):
    force = openmm.NonbondedForce()
    force.setNonbondedMethod(method)
    for _ in POSITIONS:
        force.addParticle(0, 0.1, 0.1)
    return force


def build_engine(*forces, integrator=None, mass=12.0, properties=None, context=None, steps=10):
    system, topology = openmm.System(), md.Topology()
    system.setDefaultPeriodicBoxVectors(*3 * np.eye(3))
    residue = topology.add_residue("LIG", topology.add_chain())
    for index in range(len(POSITIONS)):
        system.addParticle(mass)
        topology.add_atom(f"C{index}", md.element.carbon, residue)
    for force in forces or [build_bonds()]:
        system.addForce(force)
    engine = ops_openmm.Engine(
        paths.engines.MDTrajTopology(topology),
        system,
        integrator or openmm.LangevinMiddleIntegrator(300, 1, 0.002),
        properties,
        {"n_steps_per_frame": steps},
    )
    if context is not None:
        engine.initialize("Reference")
        engine.simulation.context.setPositions(POSITIONS)
        for name, value in context.items():
            engine.simulation.context.setParameter(name, value)
    return engine


def describe(*forces, **options):
    return round_trip(Dynamics.from_engine(build_engine(*forces, **options)))


def round_trip(dynamics):
    return Dynamics.from_dict(json.loads(json.dumps(dynamics.to_dict())))


def build_compound(current):
    integrator = openmm.CompoundIntegrator()
    integrator.addIntegrator(openmm.LangevinMiddleIntegrator(600, 1, 0.002))
    integrator.addIntegrator(openmm.LangevinMiddleIntegrator(300, 1, 0.002))
    integrator.setCurrentIntegrator(current)
    return integrator


@pytest.mark.parametrize(
    ("build_other", "expected"),
    [
        (lambda: describe(integrator=build_compound(0)), "temperature is 300 in one and 600"),
        (
            lambda: describe(integrator=openmm.LangevinMiddleIntegrator(300, 5, 0.002)),
            "friction is 1 in one and 5",
        ),
        (lambda: describe(integrator=openmm.VerletIntegrator(0.002)), "VerletIntegrator"),
        (lambda: describe(build_bonds(1001.0)), "HarmonicBondForce .* k is 1000 in one and 1001"),
        (lambda: describe(build_bonds(pairs=[(0, 1), (1, 3)])), "p2 is 2 in one and 3"),
        (lambda: describe(build_bonds(), build_field()), "CustomExternalForces is 0 in one and 1"),
        (lambda: describe(mass=13.0), "mass is 12 in one and 13"),
    ],
)
def test_require_same_names_the_difference(build_other, expected):
    with pytest.raises(IncompatibleDataError, match=expected):
        describe().require_same(build_other(), "The files")


def test_find_difference_ignores_order_seeds_groups_and_versions():
    field, bonds = build_field(), build_bonds(1000.0000001, [(2, 1), (1, 0)])
    field.setForceGroup(3)
    field.setName("wall")
    other = describe(field, bonds, integrator=build_compound(1), steps=5)
    # Earlier versions of OpenMM wrote neither force names nor periodicity flags.
    old_xml = re.sub(r' name="HarmonicBondForce"', "", other.definition["system"])
    old_xml = old_xml.replace(' usesPeriodic="0" version="2"', ' version="1"')
    other = replace(other, definition={**other.definition, "system": old_xml})
    reference = describe(build_bonds(), build_field())
    assert reference.find_difference(other) is None
    assert "steps per frame is 10 in one and 5" in reference.find_difference(other, resuming=True)


@pytest.mark.parametrize(
    "build_integrator",
    [
        lambda: openmm.VariableLangevinIntegrator(300, 1, 1e-3),
        lambda: openmm.NoseHooverIntegrator(300, 1, 0.001),
        lambda: integrators.GHMCIntegrator(300 * openmm.unit.kelvin),
        lambda: integrators.LangevinIntegrator(300 * openmm.unit.kelvin, measure_heat=True),
        lambda: openmm.MTSLangevinIntegrator(300, 1, 0.002, [(0, 2)]),
    ],
)
def test_find_difference_ignores_integrator_state(build_integrator):
    engine = build_engine(integrator=build_integrator(), context={})
    before = Dynamics.from_engine(engine)
    engine.simulation.context.setVelocitiesToTemperature(300, 1)
    engine.integrator.step(5)
    assert before.temperature == pytest.approx(300, rel=1e-5)
    assert before.find_difference(round_trip(Dynamics.from_engine(engine)), resuming=True) is None


def test_context_parameters_are_used_and_compared_by_value():
    def describe_npt(pressure, k, temperature, **options):
        forces = build_nonbonded(), build_field(k), openmm.MonteCarloBarostat(pressure, 300)
        thermostat = openmm.AndersenThermostat(temperature, 10)
        return describe(*forces, thermostat, integrator=openmm.VerletIntegrator(0.002), **options)

    values = {"MonteCarloPressure": 2000, "k": 7, "AndersenTemperature": 300}
    dynamics = describe_npt(1, 1, 500, context=values)
    assert dynamics.temperature == 300
    assert values.items() <= dict(dynamics.create_context().getParameters()).items()
    assert dynamics.find_difference(describe_npt(2000, 7, 300)) is None
    assert "MonteCarloPressure is 2000 in one and 1" in dynamics.find_difference(
        describe_npt(1, 7, 300)
    )


@pytest.mark.parametrize("name", ["Threads", "CpuThreads"])
def test_create_context_uses_properties_of_uninitialized_engine(name):
    context = describe(properties={name: "3", "DeterministicForces": "true"}).create_context()
    platform = context.getPlatform()
    assert platform.getName() == "CPU"
    assert platform.getPropertyValue(context, "Threads") == "3"
    assert platform.getPropertyValue(context, "DeterministicForces") == "true"


def test_select_properties_keeps_precision_and_device(monkeypatch):
    class CudaPlatform:
        def getPropertyNames(self):
            return "DeviceIndex", "Precision"

    monkeypatch.setattr(openmm.Platform, "getPlatformByName", lambda _: CudaPlatform())
    properties = {"CudaPrecision": "mixed", "DeviceIndex": 1}
    assert select_properties("CUDA", properties) == {"Precision": "mixed", "DeviceIndex": "1"}


def compute_zero_energy(state):
    return 0.0, np.zeros(POSITIONS.shape)


@pytest.mark.skipif(not hasattr(openmm, "PythonForce"), reason="needs OpenMM 8.5")
def test_python_force_is_stored_without_its_pickle():
    live = Dynamics.from_engine(build_engine(openmm.PythonForce(compute_zero_energy)))
    stored = round_trip(live)
    assert b"compute_zero_energy".hex() not in json.dumps(stored.to_dict())
    assert live.create_system().getNumForces() == 1
    assert stored.find_difference(live) is None
    assert stored.find_difference(describe(openmm.PythonForce(print)))
    with pytest.raises(UntrustedCodeError, match="engine="):
        stored.create_context()


@pytest.mark.parametrize("method", range(5))
def test_is_periodic_agrees_with_openmm(method):
    dynamics = describe(build_bonds(), build_nonbonded(method))
    assert dynamics.is_periodic == dynamics.create_system().usesPeriodicBoundaryConditions()


def test_make_molecules_whole_uses_bonds_and_constraints_of_system():
    engine = build_engine(build_bonds(pairs=[(0, 1)]), build_nonbonded())
    engine.system.addConstraint(1, 2, 0.15)
    split = Frames((POSITIONS[None] - 0.1) % 3, 3 * np.eye(3)[None])
    whole = Dynamics.from_engine(engine).make_molecules_whole(split).xyz[0]
    np.testing.assert_allclose(whole[:3] - whole[0], POSITIONS[:3], atol=1e-6)


def test_toy_potentials_are_compared_by_meaning():
    def describe_toy(potential):
        options = {"integ": toy.LangevinBAOABIntegrator(0.01, 1.0, 1.0)}
        return round_trip(
            Dynamics.from_engine(toy.Engine(options, toy.Topology(1, [1], potential)))
        )

    well = toy.DoubleWell([8.0], [1.0])
    reference = describe_toy(well + toy.LinearSlope([3.0], 0.0))
    assert reference.find_difference(describe_toy(toy.LinearSlope([3], 0) + well)) is None
    assert "3 in one and 2" in reference.find_difference(
        describe_toy(well + toy.LinearSlope([2], 0))
    )


def test_user_defined_engine_is_compared_by_its_stored_fields():
    class ScriptEngine(paths.engines.DynamicsEngine):
        def __init__(self, script, base_dir):
            super().__init__({})
            self.script, self.base_dir = script, base_dir

        def to_dict(self):
            return {"options": self.options, "script": self.script, "base_dir": self.base_dir}

    first, moved, other = (
        round_trip(Dynamics.from_engine(ScriptEngine(*arguments)))
        for arguments in (("fix nvt", "a"), ("fix nvt", "b"), ("fix nve", "a"))
    )
    assert first.find_difference(moved) is None
    assert "script is fix nvt in one and fix nve" in first.find_difference(other)
