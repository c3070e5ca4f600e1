"""Patch OpenPathSampling (OPS) 1.7.0 in memory for current Python, NumPy and pandas.

``_ops_compatibility.pth`` imports this module at interpreter start-up, so the patches also apply
where a script imports OPS first, in worker processes, and under the ``openpathsampling`` command.
For that reason it lies outside the package, and imports nothing until an affected OPS module is
imported. Each patch is a text substitution in that module's source. No installed file changes.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import CodeType, ModuleType


def _is_after_python_312(_spec: "ModuleSpec") -> bool:
    return sys.version_info >= (3, 13)


def _rejects_array_as_float(_spec: "ModuleSpec") -> bool:
    """Return whether NumPy refuses to convert an array of shape (1,) to a float."""
    import warnings

    import numpy as np

    try:
        with warnings.catch_warnings(action="ignore"):
            float(np.zeros(1))
    except TypeError:
        return True
    return False


def _lacks_applymap(_spec: "ModuleSpec") -> bool:
    import pandas as pd

    return not hasattr(pd.DataFrame, "applymap")


def _lacks_bytecode(spec: "ModuleSpec") -> bool:
    """Return whether the module will be compiled, which is when a SyntaxWarning is emitted."""
    from pathlib import Path

    return not (spec.cached and Path(spec.cached).exists())


_APPLYMAP = _lacks_applymap, {".applymap(": ".map("}

# For each module: the condition under which it is broken, and the substitutions that repair it.
_PATCHES = {
    # Each call of locals() in a function gives a new dictionary (PEP 667).
    "openpathsampling.engines.features.base": (
        _is_after_python_312,
        {
            "exec_(cc, locals())": "namespace = dict(locals()); exec_(cc, namespace)",
            "locals()[name]": "namespace[name]",
        },
    ),
    # The deallocator of netCDF4.Dataset looks up an attribute, and segfaults at exit if a storage's
    # class has been cleared before it. A leaked reference keeps each storage class intact.
    "openpathsampling.netcdfplus.netcdfplus": (
        _is_after_python_312,
        {
            "import netCDF4\n": "import netCDF4; from ctypes import py_object, pythonapi\n",
            "\n    def __setattr__(": (
                "    def __init_subclass__(cls): pythonapi.Py_IncRef(py_object(cls))"
                "\n    def __setattr__("
            ),
        },
    ),
    "openpathsampling.volume": (
        _rejects_array_as_float,
        {
            f"{name}.__float__()": f"({name}.item() if getattr({name}, 'ndim', 0) else {name})"
            ".__float__()"
            for name in ("val", "lambda_min", "lambda_max")
        },
    ),
    "openpathsampling.experimental.simstore.storable_functions": (
        _rejects_array_as_float,
        {"values.__float__()": "float(values.item())"},
    ),
    "openpathsampling.numerics.wham": _APPLYMAP,
    "openpathsampling.numerics.resampling_statistics": _APPLYMAP,
    "openpathsampling.range_logic": (_lacks_bytecode, {r"A \ B": r"A \\ B"}),
}

patched_modules: list[str] = []
"""The names of the OPS modules that have been patched in this process."""


def _is_affected_release() -> bool:
    # OPS imports its version module before any other.
    return getattr(sys.modules.get("openpathsampling.version"), "short_version", None) == "1.7.0"


class _PatchingFinder:
    """A meta path finder that compiles the broken OPS modules from patched source."""

    @staticmethod
    def find_spec(
        name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _PATCHES or not _is_affected_release():
            return None
        from importlib.machinery import PathFinder, SourceFileLoader

        is_broken, substitutions = _PATCHES[name]
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.origin is None or not is_broken(spec):
            return None

        class PatchingLoader(SourceFileLoader):
            def get_code(self, fullname: str) -> "CodeType":
                """Compile the patched source, without reading or writing cached bytecode."""
                source = self.get_source(fullname) or ""
                for old, new in substitutions.items():
                    source = source.replace(old, new)
                patched_modules.append(fullname)
                return compile(source, self.path, "exec", dont_inherit=True)

        spec.loader = PatchingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _PatchingFinder)
