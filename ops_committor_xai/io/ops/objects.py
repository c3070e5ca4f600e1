"""Building OPS objects from records. This is the only module that loads a file's code."""

from __future__ import annotations

import builtins
import importlib
import inspect
import io
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mdtraj as md
import numpy as np
import openpathsampling as paths
import pandas as pd
from openmm import unit
from openpathsampling.engines import openmm as ops_openmm
from openpathsampling.engines import toy
from openpathsampling.netcdfplus import ObjectJSON, StorableObject

from ops_committor_xai.cvs.library import find_library_function
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.frames.topologies import build_topology_from_dict
from ops_committor_xai.io.ops.records import (
    CV_MAX_FUNCTION,
    ClassName,
    Function,
    Record,
    iter_stored_objects,
)
from ops_committor_xai.utils.exceptions import (
    UntrustedCodeError,
)

_SAFE_PACKAGES = ("openpathsampling", "ops_committor_xai")
_MDTRAJ_DATA = ("Trajectory", "Topology")


class UnbuildableObjectError(ValueError):
    """A stored object is of a class that has not been imported, or lacks required values."""


@dataclass(frozen=True, eq=False)
class StoredSnapshots:
    """Snapshots as data. ``single`` marks one snapshot, as opposed to a trajectory of one."""

    frames: Frames
    velocities: np.ndarray | None = None
    engine: Record | None = None
    uuids: list[int] | None = None
    single: bool = False


def describe_stored_code(value: Any) -> str | None:
    """Describe the first part of a decoded value that could run what the file's author chose."""
    return next(filter(None, map(_describe_code, iter_stored_objects(value))), None)


def _describe_code(item: Any) -> str | None:
    match item:
        case Function(module, name) if not (
            find_library_function(module, name)
            or _is_storable(module, name)
            or (module, name) == CV_MAX_FUNCTION
        ):
            return f"the function {module}.{name}" if module else "Python bytecode"
        case Record(fields={"gro_contents": _} | {"options": {"engine_sleep": _}}):
            return "an engine that runs shell commands"
        case Record(fields={"system_xml": str(xml)}) if "PythonForce" in xml:
            return "a force that is pickled Python"
        case Record(module=module) if module and not _is_safe_class(item):
            return f"a class from the module {module}"
    return None


class ObjectBuilder:
    """Builds linked records into objects, each once.

    Parameters
    ----------
    trust : bool
        Whether to load stored code. Without it, such code raises `UntrustedCodeError`.
    get_substitute : callable, optional
        Returns the object that replaces a record, or None to build it.
    """

    def __init__(
        self, trust: bool = False, get_substitute: Callable[[Record], Any] | None = None
    ) -> None:
        self._trust = trust
        self._get_substitute = get_substitute
        self._built: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        match value:
            case Record():
                if value.uuid is None:
                    return self._build_object(value)
                if value.uuid not in self._built:
                    self._built[value.uuid] = self._build_object(value)
                return self._built[value.uuid]
            case ClassName(name):
                return self._classes.get(name)
            case Function():
                return self._load_function(value)
            case StoredSnapshots():
                snapshots = self.build_snapshots(value)
                return snapshots[0] if value.single else paths.Trajectory(snapshots)
            case dict():
                return {self(key): self(item) for key, item in value.items()}
            case list() | tuple():
                return type(value)(self(item) for item in value)
        return value

    def build_snapshots(self, stored: StoredSnapshots, engine: Any = None) -> list[Any]:
        """Build snapshots with their velocities, and ``engine`` or else their own, if possible."""
        snapshots = stored.frames.to_snapshots(engine or self._build_engine(stored))
        if stored.velocities is not None:
            for snapshot, velocities in zip(
                snapshots, stored.velocities.astype(float), strict=True
            ):
                if not isinstance(snapshot, ops_openmm.Snapshot):
                    snapshot.velocities = velocities
                else:
                    snapshot.kinetics = ops_openmm.Snapshot.KineticContainer(
                        unit.Quantity(velocities, unit.nanometer / unit.picosecond), snapshot.engine
                    )
        for snapshot, uuid in zip(snapshots, stored.uuids or (), strict=False):
            snapshot.__uuid__ = uuid
        return snapshots

    def _build_engine(self, stored: StoredSnapshots) -> Any:
        # GROMACS's engines need their input files.
        if not (stored.engine and stored.frames.has_units) or describe_stored_code(stored.engine):
            return None
        # An OpenMM engine takes seconds to build, and few CVs need more than its topology.
        if "system_xml" in stored.engine.fields and not self._trust:
            return self._built.get(stored.engine.uuid or 0)
        try:
            return self(stored.engine)
        except UnbuildableObjectError:
            return None

    def _load_function(self, function: Function) -> Any:
        if find_library_function(function.module, function.name):
            return getattr(md, function.name)
        self._require_trust(function)
        if function.module:
            return getattr(importlib.import_module(function.module), function.name)
        loaded = ObjectJSON.callable_from_dict(function.stored)
        if "_dilled" in function.stored:
            # dill lists the builtins that it needs as globals, which OPS would refuse to save.
            namespace = getattr(loaded, "__globals__", {})
            for name in [
                n
                for n in namespace
                if namespace[n] is vars(builtins).get(n, namespace) and "__" not in n
            ]:
                del namespace[name]
        return loaded

    def _build_object(self, record: Record) -> Any:
        if self._get_substitute and (substitute := self._get_substitute(record)) is not None:
            return substitute
        self._require_trust(record)
        require_complete(record)
        fields = self(record.fields)
        if _is_mdtraj(record):
            return _build_mdtraj_object(record.cls, fields)
        cls = self._find_class(record)
        if isinstance(key_class := fields.get("key_class"), str):  # SimStore stores its full name.
            fields["key_class"] = self._classes.get(key_class.rpartition(".")[2])
        if record.module and "name" not in inspect.signature(cls).parameters:
            fields.pop("name", None)
        if issubclass(cls, paths.engines.toy.integrators.ToyIntegrator):
            # OPS stores a NumPy scalar as null, which would replace what the constructor derives.
            fields = {k: v for k, v in fields.items() if v is not None or k in cls.args()}
        # SimStore's patch, if the user has applied it, expects fields that we have decoded already.
        patches = sys.modules.get("openpathsampling.experimental.storage.monkey_patches")
        stock = getattr(patches, "_PREPATCH", {}).get(cls)
        built = (stock["from"] if stock else cls.from_dict)(fields)
        if record.uuid is not None:
            built.__uuid__ = record.uuid
        if record.name and not getattr(built, "is_named", True):
            built.name = record.name
        return built

    @cached_property
    def _classes(self) -> dict[str, Any]:
        return StorableObject.objects()

    def _find_class(self, record: Record) -> Any:
        if record.module:
            try:
                cls = getattr(importlib.import_module(record.module), record.cls, None)
            except ImportError:
                cls = None
        else:
            cls = self._classes.get(record.cls)
        if not (isinstance(cls, type) and issubclass(cls, StorableObject)):
            raise UnbuildableObjectError(
                f"The file holds an object of the class {record.cls}, which is not defined here. "
                "Import the module that defines it first. Or pass states= (--states-file), if it "
                "is part of a state."
            )
        return cls

    def _require_trust(self, item: Record | Function) -> None:
        if not self._trust and (code := _describe_code(item)):
            raise UntrustedCodeError(
                f"The file holds {code}. If you trust it, pass trust=True (--trust)."
            )


def require_complete(record: Record) -> None:
    """Raise if a volume's bounds or a CV's atom indices are null, as NumPy scalars are stored."""
    bounds = [record.fields.get(key, 0) for key in ("lambda_min", "lambda_max")]
    keywords = record.fields.get("kwargs") if record.cls == "MDTrajFunctionCV" else None
    if any(bound is None for bound in bounds):
        missing = "bounds of the volume"
    elif any(isinstance(v, list | tuple) and _contains_null(v) for v in (keywords or {}).values()):
        missing = "keywords of the CV"
    else:
        return
    raise UnbuildableObjectError(
        f"The file lacks the {missing} {record.name or record.cls!r}, because OPS stores NumPy "
        "scalars in a .nc file as null. Define the states again, and pass them as states= "
        "(--states-file)."
    )


def _contains_null(value: object) -> bool:
    return any(map(_contains_null, value)) if isinstance(value, list | tuple) else value is None


def build_topology(record: Record) -> Any:
    """Build MDTraj's topology, or the toy engine's without its potential, which may be code."""
    if "mdtraj" in record.fields:
        return build_topology_from_dict(record.fields)
    if "pes" not in record.fields:
        return None
    return toy.Topology(record.fields["n_spatial"], record.fields["masses"], pes=None)


def _is_mdtraj(record: Record) -> bool:
    return record.module.startswith("mdtraj.") and record.cls in _MDTRAJ_DATA


def _is_safe_class(record: Record) -> bool:
    """Return whether a SimStore record names a storable class that needs no foreign import."""
    if _is_mdtraj(record):
        return True
    if record.module.split(".")[0] in _SAFE_PACKAGES and record.module not in sys.modules:
        return "test" not in record.module and "__main__" not in record.module
    return _is_storable(record.module, record.cls)


def _is_storable(module: str, name: str) -> bool:
    cls = getattr(sys.modules.get(module), name, None)
    return isinstance(cls, type) and issubclass(cls, StorableObject)


def _build_mdtraj_object(cls: str, fields: dict[str, Any]) -> Any:
    if cls == "Trajectory":
        return md.Trajectory(**fields)
    return md.Topology.from_dataframe(pd.read_json(io.StringIO(fields["atoms"])), fields["bonds"])
