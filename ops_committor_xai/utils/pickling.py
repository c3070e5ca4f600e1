"""Serialization of engines, volumes and CVs for the workers of one run, never for storage.

OPS's ``to_dict`` rejects functions that use a global name, and standard pickle fails on caches,
open storages and running simulations. This pickler omits those from the copy.
"""

from __future__ import annotations

import io
from typing import Any

import cloudpickle
import openmm
import openmm.app
import openpathsampling as paths
from openpathsampling.engines import openmm as ops_openmm
from openpathsampling.netcdfplus import LoaderProxy, ObjectStore, WeakKeyCache, chaindict


def serialize_for_workers(value: object) -> bytes:
    """Serialize ``value``, including lambdas, to bytes that ``pickle.loads`` can read."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is LoaderProxy:
            return _return_unchanged, (value.__subject__,)
        if issubclass(cls, ObjectStore | openmm.app.Simulation | openmm.Context):
            return _return_unchanged, (None,)
        if cls is WeakKeyCache:
            return cls, ()
        if cls is chaindict.StoredDict:
            return chaindict.ChainDict, (), {"_post": value._post}
        if cls is ops_openmm.Snapshot:
            parts = value.coordinates, value.box_vectors, value.velocities, None, None, value.engine
            return cls.construct, parts
        if issubclass(cls, paths.engines.DynamicsEngine):
            # An engine's __getattr__ recurses infinitely until its attributes are set.
            state = {**vars(value), "_current_snapshot": None}
            state.pop("proc", None)
            return object.__new__, (cls,), state, None, None, _restore_state
        if issubclass(cls, paths.netcdfplus.StorableObject) and hasattr(value, "_handlers"):
            # A SimStore CV references its open storages.
            return _rebuild_storable, (cls, value.to_dict(), value.name)
        return super().reducer_override(value)


def _return_unchanged(value: object) -> object:
    return value


def _restore_state(value: object, state: dict[str, Any]) -> None:
    vars(value).update(state)


def _rebuild_storable(
    cls: type[paths.netcdfplus.StorableObject], fields: dict[str, Any], name: str
) -> object:
    return cls.from_dict(fields).named(name)
