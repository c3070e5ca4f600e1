"""The JSON in which OPS describes its objects, decoded to inert records.

The two formats encode the same objects differently. Decoding imports nothing and runs nothing.
"""

from __future__ import annotations

import base64
import pickletools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from openmm import unit

CV_MAX_FUNCTION = ("openpathsampling.high_level.interface_set", "_cv_max_func")
"""The module and name of the function that OPS stores with every set of TIS interfaces."""


@dataclass(frozen=True)
class Reference:
    """A pointer to another stored object, by its UUID as the file writes it."""

    id: str


@dataclass(frozen=True)
class ClassName:
    """A storable class itself, as a snapshot descriptor holds one."""

    name: str


@dataclass(frozen=True, eq=False)
class Function:
    """A stored function: by ``module`` and ``name``, or else as bytecode in ``stored``."""

    module: str
    name: str
    stored: dict[str, Any] = field(repr=False)


@dataclass(frozen=True, eq=False)
class Record:
    """A stored object: its class's name and what its ``to_dict`` gave.

    Only SimStore records a ``module``. ``uuid`` is None for an object that has none of its own.
    """

    cls: str
    fields: dict[str, Any] = field(repr=False)
    name: str = ""
    module: str = ""
    uuid: int | None = None

    @property
    def is_named(self) -> bool:
        return bool(self.name)

    @property
    def function(self) -> Function | None:
        """The function that a stock CV calls."""
        return next((value for value in self.fields.values() if isinstance(value, Function)), None)


def format_dashed_uuid(digits: str) -> str:
    """Format hexadecimal digits as netCDF files write a UUID."""
    padded = digits.removeprefix("0x").rstrip("L").zfill(32)
    return f"{padded[:8]}-{padded[8:12]}-{padded[12:16]}-{padded[16:20]}-{padded[20:]}"


def decode_netcdf(raw: Any) -> Any:
    """Decode parsed JSON from a netCDF file."""
    match raw:
        case list():
            return [decode_netcdf(item) for item in raw]
        case {"_tuple": items}:
            return tuple(decode_netcdf(items))
        case {"_hex_uuid": digits}:
            return Reference(format_dashed_uuid(digits))
        case {"_obj_uuid": text, "_store": _}:
            return Reference(text)
        case {"_cls": cls, "_dict": fields}:
            uuid = int(raw["_obj_uuid"].replace("-", ""), 16) if "_obj_uuid" in raw else None
            return Record(cls, decode_netcdf(fields), uuid=uuid)
        case {"_dict": pairs}:
            return dict(decode_netcdf(pairs))
        case {"_type": str(name)}:
            return ClassName(name)
        case {"_float": text}:
            return float(text)
        case {"_slice": bounds}:
            return slice(*bounds)
        case {"_numpy": shape, "_dtype": dtype, "_data": data}:
            return np.frombuffer(base64.b64decode(data), dtype).reshape(decode_netcdf(shape))
        case {"_value": value, "_units": powers}:
            return unit.Quantity(decode_netcdf(value), _build_unit(powers))
        case dict():
            return _decode_function(raw) or {key: decode_netcdf(item) for key, item in raw.items()}
    return raw


def decode_simstore(raw: Any) -> Any:
    """Decode parsed JSON from a SimStore file."""
    match raw:
        case str() if raw.startswith("UUID(") and raw.endswith(")"):
            return Reference(raw[5:-1])
        case list():
            return [decode_simstore(item) for item in raw]
        case {"__class__": "bytes", "bytes": text}:
            return text.encode("latin-1")
        case {"__class__": "tuple" | "set", "as_list": items}:
            return tuple(decode_simstore(items))
        case {"__class__": "ndarray", "string": data, "dtype": dtype, "shape": shape}:
            return np.frombuffer(decode_simstore(data), dtype).reshape(decode_simstore(shape))
        case {"__simtk_unit__": powers, "value": value}:
            return unit.Quantity(decode_simstore(value), _build_unit(powers))
        case {"__class__": cls, "__module__": module}:
            fields = {
                k: decode_simstore(raw[k]) for k in raw if k not in ("__class__", "__module__")
            }
            return Record(cls, fields, str(fields.get("name") or ""), module)
        case dict():
            decoded = {decode_simstore(key): decode_simstore(item) for key, item in raw.items()}
            return _decode_function(decoded) or _restore_tuple_keys(decoded)
    return raw


def iter_stored_objects(value: Any) -> Iterator[Any]:
    """Yield every record, function and reference within a decoded value."""
    pending, visited = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending.extend([*item.keys(), *item.values()])
        elif isinstance(item, list | tuple):
            pending.extend(item)
        elif isinstance(item, Record | Function | Reference) and item not in visited:
            visited.add(item)
            yield item
            pending.append(getattr(item, "fields", None))


def _decode_function(raw: dict[str, Any]) -> Function | None:
    match raw:
        case {"_dilled": pickled}:
            return Function(*_parse_pickled_name(pickled), raw)
        case {"_marshal": code}:
            # Before Python 3.11, OPS stores even its own function as bytecode.
            names = (b"interface_set.py", CV_MAX_FUNCTION[1].encode())
            is_cv_max = all(name in base64.b64decode(code) for name in names)
            return Function(*(CV_MAX_FUNCTION if is_cv_max else ("", "")), raw)
        case {"_module": module, "_name": name} | {"__module__": module, "__callable_name__": name}:
            return Function(module, name, raw)
    return None


def _parse_pickled_name(pickled: str | bytes) -> tuple[str, str]:
    """Parse a pickle that is only a module and a name, as SimStore stores MDTraj's functions."""
    data = pickled if isinstance(pickled, bytes) else base64.b64decode(pickled)
    padding = ("PROTO", "FRAME", "MEMOIZE", "BINPUT", "STOP")
    try:
        operations = [
            (op.name, arg) for op, arg, _ in pickletools.genops(data) if op.name not in padding
        ]
    except ValueError:
        return "", ""
    match operations:
        case [(_, str(module)), (_, str(name)), ("STACK_GLOBAL", _)]:
            return module, name
        case [("GLOBAL", str(qualified_name))]:
            module, _, name = qualified_name.partition(" ")
            return module, name
    return "", ""


def _restore_tuple_keys(decoded: dict[Any, Any]) -> dict[Any, Any]:
    """Undo the two lists in which SimStore's patch keeps a network's transitions."""
    for key, pairs in decoded.items():
        if isinstance(key, str) and key.endswith("_tuple_keys"):
            values = decoded[key.removesuffix("tuple_keys") + "values"]
            keys = [tuple(pair) if isinstance(pair, list) else pair for pair in pairs]
            # OPS 1.5 encodes once more each time that the patch is applied.
            return _restore_tuple_keys(dict(zip(keys, values, strict=True)))
    return decoded


def _build_unit(powers: dict[str, int]) -> unit.Unit:
    product = unit.dimensionless
    for name, power in powers.items():
        product *= getattr(unit, name.replace(" ", "_")) ** power
    return product
