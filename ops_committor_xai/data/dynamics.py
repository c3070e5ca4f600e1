"""One description of an engine's dynamics, for creating contexts, storing and comparing."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import openmm
from openpathsampling.engines import DynamicsEngine
from openpathsampling.engines.gromacs.engine import GromacsEngine
from openpathsampling.engines.openmm.engine import OpenMMEngine

from ops_committor_xai.data.engines import digests, generic, gromacs, openmm_settings, platforms
from ops_committor_xai.data.engines.comparison import find_difference, format_difference
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.frames.molecules import MoleculeJoiner
from ops_committor_xai.utils.exceptions import IncompatibleDataError, UntrustedCodeError

# Temperatures also come from kT or beta, with Boltzmann constants of different vintages.
_TEMPERATURE_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False, repr=False)
class Dynamics:
    """The dynamics of an engine, as data.

    Attributes
    ----------
    kind : {"openmm", "gromacs", "generic", "digest"}
        The kind of engine. A version 1 shot file has only the digests of its dynamics.
    definition : dict
        For OpenMM, the XML of ``system`` and ``integrator``. For GROMACS, the preprocessed inputs.
        For other engines, the classes and fields of their parts.
    temperature : float or None
        The thermostat's temperature, in K or as the toy engine's kT.
    velocity_temperature : float or None
        The temperature at which the shots' velocities were drawn, where it is known.
    steps_per_frame : int or None
        The number of time steps between frames.
    parameters : dict
        The values of an OpenMM context's parameters. Empty if the engine had no context.
    platform : str or None
        The OpenMM platform that the user chose.
    properties : dict
        The platform's properties, such as ``Precision``.
    digests : dict
        The hashes by which a version 1 shot file identifies these dynamics.
    """

    kind: Literal["openmm", "gromacs", "generic", "digest"]
    definition: Mapping[str, Any]
    temperature: float | None = None
    velocity_temperature: float | None = None
    steps_per_frame: int | None = None
    parameters: Mapping[str, float] = field(default_factory=dict)
    platform: str | None = None
    properties: Mapping[str, str] = field(default_factory=dict)
    digests: Mapping[str, list[str]] = field(default_factory=dict)
    # A System that contains code is available only in the run that created it.
    _code_system: openmm.System | None = None

    @classmethod
    def from_engine(cls, engine: DynamicsEngine, platform: str | None = None) -> Dynamics:
        """Describe an OPS engine. ``platform`` replaces an OpenMM engine's platform."""
        if isinstance(engine, GromacsEngine):
            definition = gromacs.preprocess_inputs(engine)
            return cls._from_gromacs(definition, engine.top_contents)
        if not isinstance(engine, OpenMMEngine):
            return cls._from_generic(engine)
        context = None if engine._simulation is None else engine.simulation.context
        engine_platform, properties = platforms.get_engine_platform(engine)
        dynamics = cls(
            "openmm",
            {"integrator": openmm_settings.serialize_integrator(engine.integrator)},
            openmm_settings.get_engine_temperature(engine),
            steps_per_frame=int(engine.n_steps_per_frame),
            parameters={} if context is None else dict(context.getParameters()),
            platform=platform or engine_platform,
            properties=properties,
        )
        return dynamics.with_system(engine.system)

    @classmethod
    def from_stored_engine(cls, record: Any) -> Dynamics | None:
        """Describe the resolved record of an OPS file's engine, without running its code.

        Returns None for an engine that has no dynamics, such as that of snapshots from a PDB file.
        """
        stored = record.fields
        if "mdp_contents" in stored:
            definition = gromacs.parse_inputs(stored["mdp_contents"], stored["top_contents"])
            return cls._from_gromacs(definition, stored["top_contents"])
        if "system_xml" not in stored:
            return cls._from_generic(record) if generic.has_dynamics(record) else None
        system = openmm_settings.remove_code(stored["system_xml"])
        return cls(
            "openmm",
            {"system": system, "integrator": stored["integrator_xml"]},
            openmm_settings.find_temperature(system, stored["integrator_xml"], {}),
            steps_per_frame=stored["options"].get("n_steps_per_frame"),
            platform=stored.get("platform"),
            properties=dict(stored.get("properties") or stored.get("openmm_properties") or {}),
        )

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Dynamics:
        """Invert `to_dict`."""
        return cls(**{name: stored[name] for name in _get_stored_field_names()})

    def to_dict(self) -> dict[str, Any]:
        """Return JSON data. The code of a ``PythonForce`` is replaced by its digest."""
        return {name: getattr(self, name) for name in _get_stored_field_names()}

    def with_system(self, system: openmm.System) -> Dynamics:
        """Return the dynamics of another System, such as a biased one, with this integrator."""
        xml = openmm.XmlSerializer.serialize(system)
        has_code = openmm_settings.contains_code(xml)
        dynamics = replace(
            self,
            definition={**self.definition, "system": openmm_settings.remove_code(xml)},
            digests=self._compute_openmm_digests(xml) if has_code else {},
            _code_system=system if has_code else None,
        )
        vars(dynamics)["is_periodic"] = system.usesPeriodicBoundaryConditions()
        return dynamics

    @cached_property
    def is_periodic(self) -> bool | None:
        """Whether the forces use periodic boundary conditions, or None if that is unknown."""
        if self.kind == "gromacs":
            return self.definition["mdp"].get("pbc", "xyz").lower() != "no"
        if self.kind == "openmm":
            return openmm_settings.is_periodic(self.definition["system"])
        return None

    @property
    def time_step(self) -> float | None:
        """The time step in ps or the toy engine's unit, or None if it is unknown or variable."""
        if self.kind == "openmm":
            return openmm_settings.find_time_step(self.definition["integrator"])
        if self.kind == "gromacs":
            return float(self.definition["mdp"].get("dt", 0.001))
        return (self.definition.get("integrator") or {}).get("dt")

    @cached_property
    def bonds(self) -> np.ndarray:
        """Pairs of atoms, shape (n, 2), that OpenMM requires in the same periodic image."""
        if self.kind != "openmm":
            return np.empty((0, 2), dtype=int)
        return openmm_settings.find_bonds(self.definition["system"])

    def make_molecules_whole(self, frames: Frames) -> Frames:
        """Join the molecules that the box splits, since OpenMM's bonded forces ignore the box."""
        if not self.is_periodic or not len(self.bonds):
            return frames
        return self._molecule_joiner.join(frames)

    def create_system(self) -> openmm.System:
        """Create a copy of the OpenMM System."""
        xml = self._get_openmm_definition("system")
        if self._code_system is not None:
            return openmm.XmlSerializer.clone(self._code_system)
        if openmm_settings.contains_code(xml):
            raise UntrustedCodeError(
                "The System has a force that is Python code, which is not loaded from a "
                "description of the dynamics. Pass the engine itself as engine=."
            )
        return openmm.XmlSerializer.deserialize(xml)

    def create_integrator(self) -> openmm.Integrator:
        """Create a copy of the OpenMM integrator."""
        return openmm_settings.deserialize_integrator(self._get_openmm_definition("integrator"))

    def get_platform_name(self) -> str | None:
        """Return the OpenMM platform to run on, or None if OpenMM should choose the fastest."""
        atom_count = openmm_settings.count_particles(self._get_openmm_definition("system"))
        return platforms.choose_platform(self.platform, self.properties, atom_count)

    def get_platform_properties(self) -> dict[str, str]:
        """Return the properties for the platform of `get_platform_name`."""
        return platforms.select_properties(self.get_platform_name(), self.properties)

    def create_context(
        self,
        seed: int = 1,
        system: openmm.System | None = None,
        integrator: openmm.Integrator | None = None,
    ) -> openmm.Context:
        """Create an OpenMM context with these parameters, platform and properties.

        It runs on copies of ``system`` and ``integrator``, by default those of the description, in
        which ``seed`` replaces every random seed.
        """
        system = self.create_system() if system is None else openmm.XmlSerializer.clone(system)
        integrator = (
            self.create_integrator()
            if integrator is None
            else openmm_settings.deserialize_integrator(
                openmm_settings.serialize_integrator(integrator)
            )
        )
        openmm_settings.set_random_seeds(system, integrator, seed)
        arguments: tuple[object, ...] = ()
        if name := self.get_platform_name():
            arguments = openmm.Platform.getPlatformByName(name), self.get_platform_properties()
        context = openmm.Context(system, integrator, *arguments)
        for name in self.parameters.keys() & context.getParameters().keys():
            context.setParameter(name, self.parameters[name])
        return context

    def find_difference(self, other: Dynamics, *, resuming: bool = False) -> str | None:
        """Describe the first difference in meaning from ``other``, or return None.

        Platforms, seeds, the order of forces and terms, library versions and an integrator's
        internal state do not count. The steps per frame count only if ``resuming``.
        """
        for label, first, second in (
            ("the temperature", self.temperature, other.temperature),
            ("the velocities' temperature", self.velocity_temperature, other.velocity_temperature),
        ):
            if first and second and not math.isclose(first, second, rel_tol=_TEMPERATURE_TOLERANCE):
                return format_difference(label, first, second)
        if "digest" in (self.kind, other.kind):
            return digests.find_digest_difference(self._get_digests(), other._get_digests())
        if self.kind != other.kind:
            return format_difference("the kind of engine", self.kind, other.kind)
        if resuming and self.steps_per_frame != other.steps_per_frame:
            label = "the number of steps per frame"
            return format_difference(label, self.steps_per_frame, other.steps_per_frame)
        if (self.definition, self.parameters) == (other.definition, other.parameters):
            return None
        if self.kind == "gromacs":
            return gromacs.find_input_difference(self.definition, other.definition)
        if self.kind == "openmm":
            return openmm_settings.find_openmm_difference(
                (self.definition, self.parameters), (other.definition, other.parameters)
            )
        return find_difference(self.definition, other.definition, "the engine")

    def require_same(self, other: Dynamics, subject: str, *, resuming: bool = False) -> None:
        """Raise `IncompatibleDataError` if ``other`` differs. ``subject`` names the two."""
        if difference := self.find_difference(other, resuming=resuming):
            hint = (
                "Restore the earlier settings, or write to a new file."
                if resuming
                else "Analyze them separately, or make the condition a feature by labeling the "
                "shots of each, as in read_shots(file).with_conditions(temperature=300)."
            )
            raise IncompatibleDataError(f"{subject} have different dynamics: {difference}. {hint}")

    def __repr__(self) -> str:
        temperature = self.velocity_temperature or self.temperature
        return f"<Dynamics: {self.kind}, temperature {temperature and round(temperature, 6)}>"

    @classmethod
    def _from_gromacs(cls, definition: dict[str, Any], top_contents: str) -> Dynamics:
        mdp = definition["mdp"]
        return cls(
            "gromacs",
            definition,
            gromacs.get_thermostat_temperature(mdp),
            steps_per_frame=int(mdp.get("nstxout", 0)),
            digests=digests.compute_gromacs_digests(top_contents, mdp),
        )

    @classmethod
    def _from_generic(cls, engine: Any) -> Dynamics:
        steps = generic.get_options(engine).get("n_steps_per_frame")
        return cls(
            "generic",
            generic.describe_engine(engine),
            generic.get_temperature(engine),
            steps_per_frame=None if steps is None else int(steps),
            digests=digests.compute_generic_digests(engine),
        )

    @cached_property
    def _molecule_joiner(self) -> MoleculeJoiner:
        return MoleculeJoiner(
            openmm_settings.count_particles(self.definition["system"]), self.bonds
        )

    def _get_openmm_definition(self, part: str) -> str:
        if self.kind != "openmm":
            raise TypeError(
                f"These dynamics ({self.kind}) have no OpenMM {part}. Pass an OpenMM engine."
            )
        return self.definition[part]

    def _get_digests(self) -> Mapping[str, list[str]]:
        if self.digests or self.kind != "openmm":
            return self.digests
        xml = self.definition["system"]
        return {} if openmm_settings.contains_code(xml) else self._compute_openmm_digests(xml)

    def _compute_openmm_digests(self, system_xml: str) -> dict[str, list[str]]:
        changed = openmm_settings.find_changed_parameters(system_xml, self.parameters)
        return digests.compute_openmm_digests(
            system_xml, changed, self.create_integrator(), self.steps_per_frame
        )


def get_thermostat_temperature(engine: DynamicsEngine) -> float | None:
    """Return the temperature of the engine's thermostat, or None if it has none."""
    if isinstance(engine, GromacsEngine):
        return gromacs.get_thermostat_temperature(gromacs.parse_mdp(engine.mdp_contents))
    if isinstance(engine, OpenMMEngine):
        return openmm_settings.get_engine_temperature(engine)
    return generic.get_temperature(engine)


def _get_stored_field_names() -> list[str]:
    return [item.name for item in fields(Dynamics) if not item.name.startswith("_")]
